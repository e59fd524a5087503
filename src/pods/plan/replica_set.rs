//! The single-replica ReplicaSet that keeps a foreign pod alive while home is away.

use serde_json::{Value, json};

use super::foreign::is_held;
use crate::api::{Labels, keys};
use crate::k8s::names;
use crate::k8s::object::{Detail, Slim, Stub, condition_of, label, name_of, text};
use crate::ownership::plan::Owner;

#[derive(Clone, Debug, PartialEq)]
pub struct Carrier {
    pub stub: Stub,
    /// Its template has our scheduling gate.
    pub held: bool,
    /// The peer refuses its pods.
    pub refused: bool,
    /// Someone has changed its number of replicas.
    pub scaled: bool,
}

impl Carrier {
    /// Whether they differ in nothing but their version.
    pub fn is_like(&self, other: &Self) -> bool {
        *other == Self { stub: Stub { version: other.stub.version, ..self.stub.clone() }, ..*self }
    }
}

impl Slim for Carrier {
    const DETAIL: Detail = Detail::Outline;

    fn weight(&self) -> usize {
        self.stub.weight()
    }

    fn slim(set: Value) -> Option<Self> {
        let refused =
            condition_of(&set, "ReplicaFailure").is_some_and(|failure| text(&failure["reason"]) == "FailedCreate");
        // Its selector cannot be edited, unlike its label.
        let mut stub = Stub::of(&set);
        if let Some(source) = source_of(&set) {
            stub.marks.get_or_insert_default().source = source.into();
        }
        Some(Self {
            stub,
            held: is_held(&set["spec"]["template"]["spec"]),
            refused,
            scaled: set["spec"]["replicas"] != 1,
        })
    }
}

/// The UID of the home pod that a ReplicaSet was made for.
pub fn source_of(set: &Value) -> Option<&str> {
    set["spec"]["selector"]["matchLabels"][keys::SOURCE_UID].as_str()
}

pub fn hold_gates() -> Value {
    json!([{"name": keys::HOLD_GATE}])
}

/// Tells whether a carrier's template is still that of `pod`, the gate aside.
pub fn digest(pod: &Value) -> String {
    names::digest(pod)
}

pub fn build(owner: &Owner, pod: &Value, held: bool) -> Value {
    let source = label(pod, keys::SOURCE_UID).unwrap_or_default();
    let mut template = json!({"metadata": {"labels": pod["metadata"]["labels"], "annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]});
    if held {
        template["spec"]["schedulingGates"] = hold_gates();
    }
    json!({
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": owner.metadata(name_of(pod), source, Labels::new(), [(keys::DIGEST.to_owned(), digest(pod))].into()),
        "spec": {"replicas": 1, "selector": {"matchLabels": {keys::SOURCE_UID: source}}, "template": template},
    })
}
