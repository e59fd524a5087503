//! What placement keeps of each unfinished pod at home. There may be many, so those of one workload share their shape.
//!
//! A pod's *shape* is what it asks of the place where it runs. An *offer* is placement's decision for a pod: a
//! toleration for one virtual node, and an annotation that records it. *Abroad* means on a peer.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, OnceLock, Weak};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use parking_lot::Mutex;

use super::cloud::tie_to_home;
use super::facts::PodFacts;
use super::home::{Obstacles, read_pod};
use super::membership::Membership;
use super::offer::{DELETION_COST, Offer};
use super::references;
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::object::{Key, MetaExt, StringMap};
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::k8s::resources::Resources;
use crate::model::node::partition;
use crate::model::pod::handed_back::is_handed_back;
use crate::model::pod::references::claims_of;

/// The value of `keys::EXPLAIN` that asks for an answer.
pub const QUESTION: &str = "?";
const OUR_GATES: [&str; 3] = [keys::OVERFLOW_GATE, keys::ANYWHERE_GATE, keys::REMOTE_GATE];

/// What a pod asks of the place where it runs.
#[derive(Debug, PartialEq)]
pub struct Shape {
    /// Only the fields that a scheduler reads, apart from the requests.
    pub spec: PodSpec,
    pub requests: Resources,
    pub priority: i32,
    pub may_preempt: bool,
    pub runs_once: bool,
    pub has_hostname_rules: bool,
    /// Why the pod cannot run on a peer at all, such as a hostPath volume.
    pub obstacles: Obstacles,
    /// Why the pod would start on a peer but not work there, such as EKS Pod Identity.
    pub tie: Option<Cause>,
    /// What the pod uses that may keep it off some peers: its account, inline volumes, sidecar and so on.
    /// This is empty once the pod is bound to a real node at home.
    pub facts: PodFacts,
}

fn is_at_home(node: &str) -> bool {
    partition::peer_in_name(node).is_none()
}

impl Shape {
    fn of(pod: &Pod, spec: &PodSpec) -> Self {
        let is_at_home = spec.node_name.as_deref().is_some_and(is_at_home);
        Self {
            facts: if is_at_home { PodFacts::default() } else { PodFacts::of(pod, spec) },
            spec: PodSpec {
                node_selector: spec.node_selector.clone(),
                affinity: spec.affinity.clone(),
                tolerations: spec.tolerations.clone(),
                topology_spread_constraints: spec.topology_spread_constraints.clone(),
                scheduler_name: spec.scheduler_name.clone(),
                ..PodSpec::default()
            },
            requests: Resources::requested_by(spec),
            priority: spec.priority.unwrap_or(0),
            may_preempt: spec.preemption_policy.as_deref() != Some("Never"),
            runs_once: crate::model::pod::runs_once(spec),
            has_hostname_rules: crate::model::pod::topology::has_hostname_rules(spec),
            obstacles: Obstacles::of(&pod.metadata, spec),
            tie: tie_to_home(pod),
        }
    }

    /// The virtual nodes that the pod tolerates by name. Each offer adds such a toleration.
    pub fn offers(&self) -> impl Iterator<Item = &str> {
        let tolerations = self.spec.tolerations.iter().flatten();
        tolerations.filter(|own| own.key.as_deref() == Some(keys::VIRTUAL_NODE)).filter_map(|own| own.value.as_deref())
    }

    pub fn tolerates_all(&self) -> bool {
        self.spec.tolerations.iter().flatten().any(|own| own.key.as_deref().is_none_or(str::is_empty))
    }

    /// Whether the pod tolerates at least one virtual node.
    pub fn may_go_abroad(&self) -> bool {
        let mut tolerations = self.spec.tolerations.iter().flatten();
        self.tolerates_all() || tolerations.any(|own| own.key.as_deref() == Some(keys::VIRTUAL_NODE))
    }
}

/// The latest shape for each controller, offered node and set of requests, by a hash of those.
#[derive(Default)]
pub struct Shapes(Mutex<HashMap<u64, Weak<Shape>>>);

impl Shapes {
    /// Replaces the pod's shape by an equal one that another pod has.
    pub fn share(&self, pod: &mut PodInfo) {
        let controller_or_namespace = pod.controller.as_deref().unwrap_or(&pod.key.namespace);
        // An offer appends its toleration, so the last one names the offered node, if there is one.
        let offered = pod.shape.spec.tolerations.iter().flatten().last().map(|toleration| &toleration.value);
        let is_at_home = pod.node.as_deref().is_some_and(is_at_home);
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let hash = hasher.hash_one((controller_or_namespace, offered, is_at_home, &pod.shape.requests));
        let mut shapes = self.0.lock();
        // When the map is full, unused shapes are dropped. Room for as many again as are left keeps that sweep rare.
        if shapes.len() == shapes.capacity() {
            shapes.retain(|_, known| known.strong_count() > 0);
            let live = shapes.len();
            shapes.reserve(live);
        }
        let slot = shapes.entry(hash).or_default();
        match slot.upgrade() {
            Some(known) if known == pod.shape => pod.shape = known,
            _ => *slot = Arc::downgrade(&pod.shape),
        }
    }
}

/// Few decisions read labels, so they are kept as JSON until one does.
#[derive(Clone, Debug)]
struct Labels {
    json: Box<str>,
    parsed: OnceLock<Box<StringMap>>,
}

impl PartialEq for Labels {
    fn eq(&self, other: &Self) -> bool {
        self.json == other.json
    }
}

/// What placement keeps of one pod.
#[derive(Clone, Debug, PartialEq)]
pub struct PodInfo {
    pub key: Key,
    pub uid: Box<str>,
    /// The pod's resourceVersion.
    pub version: u64,
    pub created: Timestamp,
    pub shape: Arc<Shape>,
    labels: Labels,
    /// The UID of the pod's controller.
    pub controller: Option<Box<str>>,
    pub is_of_replica_set: bool,
    /// The names of the pod's persistent volume claims.
    pub claims: Box<[Box<str>]>,
    /// The names of the pod's resource claims, or `None` until all have been generated.
    pub device_claims: Option<Box<[Box<str>]>>,
    /// The pod names an existing resource claim, which other pods may name too.
    pub shares_devices: bool,
    /// The group that the pod belongs to, if any.
    pub membership: Option<Box<Membership>>,
    pub node: Option<Box<str>>,
    pub nominated: Option<Box<str>>,
    pub gates: Box<[Box<str>]>,
    pub offer: Option<Box<Offer>>,
    pub deletion_cost: Option<i32>,
    /// The scheduler found no room, and is not making any by preemption.
    pub is_unschedulable: bool,
    pub is_ready: bool,
    pub is_deleting: bool,
    /// The pod could not start on its peer in time, so it is being deleted and its replacement can go elsewhere.
    pub is_handed_back: bool,
    /// The peer's quota refuses its foreign pod.
    pub is_over_quota: bool,
    /// The pod has opted out of its namespace's placement strategy.
    pub places_itself: bool,
    /// `spillway explain` waits for an answer.
    pub is_asked: bool,
}

impl PodInfo {
    pub fn of(pod: &Pod) -> Self {
        let metadata = &pod.metadata;
        let status = pod.status.as_ref();
        let empty = PodSpec::default();
        let spec = pod.spec.as_ref().unwrap_or(&empty);
        let scheduled =
            crate::model::pod::condition(pod, "PodScheduled").and_then(|scheduled| scheduled.reason.as_deref());
        let nominated = status.and_then(|status| status.nominated_node_name.as_deref()).filter(|name| !name.is_empty());
        let refusal = status.filter(|status| status.reason.as_deref() == Some(Reason::ForeignRefused.name()));
        let labels = serde_json::to_string(&metadata.labels).unwrap_or_default();
        Self {
            key: metadata.key(),
            uid: metadata.uid().into(),
            version: metadata.version(),
            created: metadata.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0),
            shape: Arc::new(Shape::of(pod, spec)),
            labels: Labels { json: labels.as_str().into(), parsed: OnceLock::new() },
            controller: metadata.controller().map(|controller| controller.uid.as_str().into()),
            is_of_replica_set: metadata.controller().is_some_and(|controller| controller.kind == "ReplicaSet"),
            claims: references::claims(metadata.name(), spec).map(Box::from).collect(),
            device_claims: claims_of(pod).map(|claims| claims.into_iter().map(|(_, name)| name.into()).collect()),
            shares_devices: spec.resource_claims.iter().flatten().any(|claim| claim.resource_claim_name.is_some()),
            membership: Membership::of(pod).map(Box::new),
            node: spec.node_name.as_deref().filter(|name| !name.is_empty()).map(Box::from),
            nominated: nominated.map(Box::from),
            gates: spec.scheduling_gates.iter().flatten().map(|gate| gate.name.as_str().into()).collect(),
            offer: Offer::of(metadata).map(Box::new),
            deletion_cost: metadata.annotation(DELETION_COST).and_then(|cost| cost.parse().ok()),
            is_unschedulable: scheduled == Some("Unschedulable") && nominated.is_none(),
            is_ready: crate::model::pod::holds(pod, "Ready"),
            is_deleting: metadata.is_deleting(),
            is_handed_back: is_handed_back(pod),
            is_over_quota: refusal
                .and_then(|status| status.message.as_ref())
                .is_some_and(|why| why.contains("exceeded quota")),
            places_itself: metadata.annotation(keys::OWN_PLACEMENT).is_some_and(keys::is_yes),
            is_asked: metadata.annotation(keys::EXPLAIN) == Some(QUESTION),
        }
    }

    /// Whether the two differ in more than their resourceVersion.
    pub fn differs_from(&self, other: &Self) -> bool {
        *self != Self { version: self.version, ..other.clone() }
    }

    pub fn labels(&self) -> &StringMap {
        self.labels.parsed.get_or_init(|| serde_json::from_str(&self.labels.json).unwrap_or_default())
    }

    pub fn labels_as_json(&self) -> &str {
        &self.labels.json
    }

    /// Whether a replacement anywhere else would do as well.
    pub fn is_stateless(&self) -> bool {
        self.claims.is_empty() && !self.has_device_claims() && self.membership.is_none()
    }

    /// This is equal for pods of one template: the controller's UID, or the labels of a pod that has no controller.
    pub fn template_id(&self) -> &str {
        self.controller.as_deref().unwrap_or(&self.labels.json)
    }

    /// The group's name, or else the controller's UID. A virtual node that hands a pod back gets no pod of the same
    /// workload for a while.
    pub fn workload(&self) -> Option<&str> {
        self.membership.as_ref().map(|membership| membership.group.as_str()).or(self.controller.as_deref())
    }

    pub fn other_gates(&self) -> impl Iterator<Item = &str> {
        self.gates.iter().map(AsRef::as_ref).filter(|gate| !OUR_GATES.contains(gate))
    }

    /// Whether the pod is behind a scheduling gate that our webhook added.
    pub fn is_gated(&self) -> bool {
        self.gates.iter().any(|gate| OUR_GATES.contains(&&**gate))
    }

    pub fn has_device_claims(&self) -> bool {
        self.device_claims.as_ref().is_none_or(|claims| !claims.is_empty())
    }

    pub fn is_unbound(&self) -> bool {
        self.node.is_none() && !self.is_deleting
    }

    /// Whether placement may have something to do for the pod now.
    pub fn is_waiting(&self) -> bool {
        self.is_unbound()
            && (self.is_gated()
                || self.is_unschedulable
                || self.is_asked
                || self.offer.as_ref().is_some_and(|offer| offer.bind))
    }

    /// The key by which waiting pods are sorted: the highest priority first, and then the oldest.
    pub fn turn(&self) -> (i64, Timestamp, &Key) {
        (-i64::from(self.shape.priority), self.created, &self.key)
    }
}

impl Projection for PodInfo {
    fn read(pod: &Raw) -> Result<Self, Unreadable> {
        Ok(Self::of(&read_pod(pod)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;

    #[test]
    fn pods_of_one_size_share_a_shape_whatever_comes_between_them() {
        let pod = |number: usize| {
            let main = format!("{{name: main, resources: {{requests: {{cpu: '{}'}}}}}}", 1 + number % 100);
            PodInfo::of(&typed(&format!("{{metadata: {{namespace: mixed-sizes}}, spec: {{containers: [{main}]}}}}")))
        };
        let mut pods: Vec<_> = (0..300).map(pod).collect();
        let shared = Shapes::default();
        for pod in &mut pods {
            shared.share(pod);
        }
        let shapes: std::collections::HashSet<_> = pods.iter().map(|pod| Arc::as_ptr(&pod.shape)).collect();
        assert_eq!(shapes.len(), 100);
    }
}
