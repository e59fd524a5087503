//! The single-replica ReplicaSet that keeps a foreign pod alive while home is away.

use serde_json::{Value, json};

use super::foreign::is_gated;
use crate::api::{StringMap, keys};
use crate::k8s::names;
use crate::k8s::object::{Detail, PartialMetadata, Projection, condition_of, label, name_of, text};
use crate::ownership::plan::Owner;

#[derive(Clone, Debug, PartialEq)]
pub struct ReplicaSet {
    pub meta: PartialMetadata,
    /// Its template has our scheduling gate.
    pub gated: bool,
    /// The peer refuses its pods.
    pub refused: bool,
    /// Someone has changed its number of replicas.
    pub scaled: bool,
}

impl ReplicaSet {
    /// Whether they differ in nothing but their version.
    pub fn is_like(&self, other: &Self) -> bool {
        *other == Self { meta: PartialMetadata { version: other.meta.version, ..self.meta.clone() }, ..*self }
    }
}

impl Projection for ReplicaSet {
    const DETAIL: Detail = Detail::Outline;

    fn weight(&self) -> usize {
        self.meta.weight()
    }

    fn project(set: Value) -> Option<Self> {
        let refused =
            condition_of(&set, "ReplicaFailure").is_some_and(|failure| text(&failure["reason"]) == "FailedCreate");
        // Its selector cannot be edited, unlike its label.
        let mut meta = PartialMetadata::of(&set);
        if let Some(source) = source_of(&set) {
            meta.ownership.get_or_insert_default().source = source.into();
        }
        Some(Self {
            meta,
            gated: is_gated(&set["spec"]["template"]["spec"]),
            refused,
            scaled: set["spec"]["replicas"] != 1,
        })
    }
}

/// The UID of the home pod that a ReplicaSet was made for.
pub fn source_of(set: &Value) -> Option<&str> {
    set["spec"]["selector"]["matchLabels"][keys::SOURCE_UID].as_str()
}

pub fn scheduling_gates() -> Value {
    json!([{"name": keys::HOLD_GATE}])
}

/// Tells whether a ReplicaSet's template is still that of `pod`, the gate aside.
pub fn digest(pod: &Value) -> String {
    names::digest(pod)
}

pub fn build(owner: &Owner, pod: &Value, gated: bool) -> Value {
    let source = label(pod, keys::SOURCE_UID).unwrap_or_default();
    let mut template = json!({"metadata": {"labels": pod["metadata"]["labels"], "annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]});
    if gated {
        template["spec"]["schedulingGates"] = scheduling_gates();
    }
    json!({
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": owner.metadata(name_of(pod), source, StringMap::new(), [(keys::DIGEST.to_owned(), digest(pod))].into()),
        "spec": {"replicas": 1, "selector": {"matchLabels": {keys::SOURCE_UID: source}}, "template": template},
    })
}
