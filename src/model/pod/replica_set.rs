//! The single-replica ReplicaSet that keeps a foreign pod alive while home is down or cannot be reached.
//!
//! The peer's controller sees pods and ReplicaSets on separate watches, and can make a spare pod during adoption or
//! deletion. So the template has a scheduling gate at first. That is later removed, unless the pod must never run twice.
//!
//! A `NamespacePair` names a home namespace and its foreign namespace, and gives the labels that mark our objects
//! there.

use k8s_openapi::api::apps::v1::{ReplicaSet, ReplicaSetSpec};
use k8s_openapi::api::core::v1::{Pod, PodSchedulingGate, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use serde::Deserialize;

use super::foreign::is_gated;
use crate::api::keys;
use crate::k8s::names;
use crate::k8s::object::{MetaExt, StringMap, string_map};
use crate::k8s::outline::{ConditionOutline, PodOutline};
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::ownership::plan::{NamespacePair, PartialMetadata};

/// What we keep of a foreign pod's ReplicaSet.
#[derive(Clone, Debug, PartialEq)]
pub struct ForeignReplicaSet {
    pub meta: PartialMetadata,
    /// The ReplicaSet's template has our scheduling gate.
    pub gated: bool,
    /// The peer refuses the ReplicaSet's pods.
    pub refused: bool,
    /// Someone has changed the number of replicas.
    pub scaled: bool,
    /// The peer's controller counts a pod in the ReplicaSet's status.
    pub counts_a_pod: bool,
}

impl ForeignReplicaSet {
    /// Whether the two differ in nothing that a pod's lifecycle depends on.
    pub fn is_equivalent_to(&self, other: &Self) -> bool {
        let meta = PartialMetadata { version: other.meta.version, ..self.meta.clone() };
        *other == Self { meta, counts_a_pod: other.counts_a_pod, ..*self }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SpecOutline {
    replicas: Option<i32>,
    selector: LabelSelector,
    template: TemplateOutline,
}

#[derive(Default, Deserialize)]
struct TemplateOutline {
    spec: Option<PodOutline>,
}

#[derive(Default, Deserialize)]
struct StatusOutline {
    replicas: Option<i32>,
    conditions: Option<Vec<ConditionOutline>>,
}

impl Projection for ForeignReplicaSet {
    fn read(set: &Raw) -> Result<Self, Unreadable> {
        let (spec, status): (SpecOutline, StatusOutline) = set.spec_and_status()?;
        let is_refusal = |found: &ConditionOutline| {
            found.r#type == "ReplicaFailure" && found.reason.as_deref() == Some("FailedCreate")
        };
        let mut meta = PartialMetadata::of(&set.metadata);
        // The home pod's UID is taken from the selector, since unlike the label that cannot be edited.
        if let Some(source) = spec.selector.match_labels.as_ref().and_then(|labels| labels.get(keys::SOURCE_UID)) {
            meta.ownership.get_or_insert_default().source = source.as_str().into();
        }
        Ok(Self {
            meta,
            gated: spec.template.spec.is_some_and(|outline| is_gated(&outline.into())),
            refused: status.conditions.iter().flatten().any(is_refusal),
            scaled: spec.replicas != Some(1),
            counts_a_pod: status.replicas.is_some_and(|replicas| replicas > 0),
        })
    }

    fn heap_bytes(&self) -> usize {
        self.meta.heap_bytes()
    }
}

/// Our one scheduling gate on a peer, as the list in a pod's spec. Held pods wait for a ConfigMap, not for this gate.
pub fn scheduling_gates() -> Vec<PodSchedulingGate> {
    vec![PodSchedulingGate { name: keys::FOREIGN_POD_GATE.to_owned() }]
}

/// The ReplicaSet for a foreign pod. It is annotated with a digest of `pod`, which later tells whether its template is
/// current. The digest does not cover the scheduling gate.
pub fn build(pair: &NamespacePair, pod: &Pod, gated: bool) -> ReplicaSet {
    let source = pod.metadata.label(keys::SOURCE_UID).unwrap_or_default();
    let mut spec = pod.spec.clone().unwrap_or_default();
    spec.scheduling_gates = gated.then(scheduling_gates);
    ReplicaSet {
        metadata: pair.metadata(
            pod.metadata.name(),
            source,
            StringMap::new(),
            string_map([(keys::DIGEST, &names::digest(pod))]),
        ),
        spec: ReplicaSetSpec {
            replicas: Some(1),
            selector: LabelSelector {
                match_labels: Some(string_map([(keys::SOURCE_UID, source)])),
                match_expressions: None,
            },
            template: Some(PodTemplateSpec {
                metadata: Some(ObjectMeta { name: None, ..pod.metadata.clone() }),
                spec: Some(spec),
            }),
            min_ready_seconds: None,
        },
        status: None,
    }
}
