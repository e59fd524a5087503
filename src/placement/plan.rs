//! Which virtual node to offer a pod that is not bound yet.
//!
//! An offer is a toleration for that node's taint; home's scheduler still does the binding.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::{Value, json};

use crate::api::{Strategy, keys};
use crate::k8s::object::{Projection, annotation, condition_of, items, text};
use crate::k8s::resources::Resources;
use crate::k8s::selector;
use crate::nodes::plan::partition::{RealNode, VirtualNodeSpec};
use crate::ownership::plan::Owner;
use crate::pods::plan::home::HomePod;
use crate::pods::plan::scheduling;

/// How long home's scheduler gets to take up an offer before the next node is tried.
pub const OFFER_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

pub struct Unbound {
    pub pod: HomePod,
    pub created: Timestamp,
    pub priority: i64,
    /// Our webhook has gated it under this strategy.
    pub gate: Option<Strategy>,
    pub other_gates: bool,
    /// The scheduler found no room, and is not making any by preemption.
    pub unschedulable: bool,
    pub offered_at: Option<Timestamp>,
}

fn strategy_of(gate: &Value) -> Option<Strategy> {
    [(keys::ANYWHERE_GATE, Strategy::Anywhere), (keys::REMOTE_GATE, Strategy::Remote)]
        .into_iter()
        .find_map(|(name, strategy)| (gate["name"] == name).then_some(strategy))
}

/// A pod can opt out of its namespace's strategy.
fn places_itself(pod: &Value) -> bool {
    annotation(pod, keys::OWN_PLACEMENT).is_some_and(crate::k8s::object::is_yes)
}

impl Projection for Unbound {
    fn project(pod: Value) -> Option<Self> {
        let gates = items(&pod["spec"]["schedulingGates"]);
        Some(Self {
            created: text(&pod["metadata"]["creationTimestamp"]).parse().ok()?,
            priority: pod["spec"]["priority"].as_i64().unwrap_or(0),
            gate: gates.iter().find_map(strategy_of),
            other_gates: gates.iter().any(|gate| strategy_of(gate).is_none()),
            unschedulable: condition_of(&pod, "PodScheduled")
                .is_some_and(|scheduled| scheduled["reason"] == "Unschedulable")
                && pod["status"]["nominatedNodeName"].is_null()
                && !places_itself(&pod),
            offered_at: annotation(&pod, keys::OFFERED_AT).and_then(|time| time.parse().ok()),
            pod: HomePod::project(pod)?,
        })
    }
}

/// The JSON patch with which the webhook holds a new pod until placement has seen it.
pub fn admission_patch(pod: &Value, gate: &str) -> Option<Value> {
    let gates = items(&pod["spec"]["schedulingGates"]);
    let stays = places_itself(pod)
        || !text(&pod["spec"]["nodeName"]).is_empty()
        || HomePod::project(pod.clone())?.lasting_obstacle().is_some();
    let gates: Vec<_> =
        gates.iter().filter(|gate| strategy_of(gate).is_none()).cloned().chain([json!({"name": gate})]).collect();
    (!stays).then(|| json!([{"op": "add", "path": "/spec/schedulingGates", "value": gates}]))
}

/// A virtual node, and what is left on it and on each real node behind it.
pub struct NodeInfo {
    pub node_spec: VirtualNodeSpec,
    pub node: RealNode,
    pub free: Resources,
    pub real: Vec<(Arc<RealNode>, Resources)>,
}

impl NodeInfo {
    /// Among the real nodes that fit, the emptiest, which the peer's scheduler would choose too.
    fn real_node_for(&self, spec: &PodSpec, requests: &Resources, owner: &Owner) -> Option<usize> {
        // The nodes of other pools are not among `real`.
        let abroad = scheduling::abroad(spec, &self.node_spec, &self.node.labels, owner, &[]);
        let fits = |(node, free): &(Arc<RealNode>, Resources)| {
            free.covers(requests)
                && node.lets_in(abroad.tolerations.as_deref().unwrap_or_default(), requests)
                && selector::allows_node(&abroad, &node.name, &node.labels)
        };
        let fitting = self.real.iter().enumerate().filter(|(_, entry)| fits(entry));
        fitting
            .max_by_key(|(_, (_, free))| (free.get("cpu"), free.get("memory"), free.get("pods")))
            .map(|(index, _)| index)
    }

    /// Why the pod does not fit, if it does not.
    pub fn objection(&self, spec: &PodSpec, requests: &Resources, owner: &Owner) -> Option<&'static str> {
        let tolerations = spec.tolerations.as_deref().unwrap_or_default();
        if !self.node.schedulable {
            Some("not ready, or cordoned")
        } else if !self
            .node
            .taints
            .iter()
            .all(|taint| taint.key == keys::VIRTUAL_NODE || selector::lets_in(taint, tolerations))
        {
            Some("suspended, or has a taint that the pod does not tolerate")
        } else if !selector::allows_node(spec, &self.node.name, &self.node.labels) {
            Some("does not match the pod's node selector or affinity")
        } else if !self.free.covers(requests) {
            Some("too little is free")
        } else if !self.node_spec.is_fixed() && self.real_node_for(spec, requests, owner).is_none() {
            Some("no single node behind it fits the pod")
        } else {
            None
        }
    }

    /// Counts a pod that is on its way to the peer.
    pub fn reserve(&mut self, spec: &PodSpec, requests: &Resources, owner: &Owner) {
        self.free.subtract(requests);
        if let Some(index) = self.real_node_for(spec, requests, owner) {
            self.real[index].1.subtract(requests);
        }
    }

    pub fn is_offered(&self, spec: &PodSpec) -> bool {
        self.node
            .taints
            .iter()
            .filter(|taint| taint.key == keys::VIRTUAL_NODE)
            .all(|taint| selector::lets_in(taint, spec.tolerations.as_deref().unwrap_or_default()))
    }

    /// Higher is better: the pod's own preference, then sparing the pools, then the most room.
    pub fn rank(&self, spec: &PodSpec) -> impl Ord + use<> {
        let preferences = spec
            .affinity
            .iter()
            .filter_map(|affinity| {
                affinity.node_affinity.as_ref()?.preferred_during_scheduling_ignored_during_execution.as_ref()
            })
            .flatten();
        let liking: i32 = preferences
            .filter(|term| selector::term_matches(&term.preference, &self.node.name, &self.node.labels))
            .map(|term| term.weight)
            .sum();
        (liking, self.node_spec.pool.is_none(), self.free.get("cpu"), self.free.get("pods"))
    }
}

/// The pod without our gate, offered to `node` if there is one, and kept off home's nodes if `pinned`.
pub fn placed(pod: &Pod, strategy: Strategy, node: Option<&str>, pinned: bool, now: Timestamp) -> Value {
    let mut placed = json!(pod);
    if let Some(gates) = placed["spec"].get_mut("schedulingGates").and_then(Value::as_array_mut) {
        gates.retain(|gate| strategy_of(gate).is_none());
    }
    if pinned {
        placed["spec"]["nodeSelector"][keys::VIRTUAL_NODE] = "true".into();
    }
    if let Some(node) = node {
        let offer = json!({"key": keys::VIRTUAL_NODE, "operator": "Equal", "value": node, "effect": "NoSchedule"});
        placed["spec"]["tolerations"] = items(&placed["spec"]["tolerations"]).iter().cloned().chain([offer]).collect();
        placed["metadata"]["annotations"][keys::OFFERED_AT] = format!("{now:.0}").into();
        if strategy == Strategy::Overflow && annotation(&placed, DELETION_COST).is_none() {
            placed["metadata"]["annotations"][DELETION_COST] = "-100".into();
        }
    }
    placed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{at, home_pod, owner, real_node, typed, yaml};

    fn info() -> NodeInfo {
        let real = (0..4)
            .map(|number| real_node(&number.to_string(), "{}", "[]", "{cpu: 4}"))
            .map(|node| (Arc::new(node.clone()), node.allocatable));
        let node = real_node(
            "spillway-farm",
            "{tier: a}",
            "[{key: spillway.dev/virtual-node, value: spillway-farm, effect: NoSchedule}]",
            "{cpu: 16}",
        );
        NodeInfo { node_spec: VirtualNodeSpec::default(), free: node.allocatable.clone(), node, real: real.collect() }
    }

    fn cpus(count: u8) -> Resources {
        Resources::parse(&json!({"cpu": count}))
    }

    #[test]
    fn summed_capacity_does_not_count_unless_it_is_fixed() {
        let (mut info, spec) = (info(), PodSpec::default());
        assert_eq!(info.objection(&spec, &cpus(7), &owner()), Some("no single node behind it fits the pod"));
        for _ in 0..4 {
            assert_eq!(info.objection(&spec, &cpus(3), &owner()), None);
            info.reserve(&spec, &cpus(3), &owner());
        }
        assert!(info.objection(&spec, &cpus(3), &owner()).is_some());
        info.node_spec.capacity = typed("fixed: {cpu: 16}");
        assert_eq!(
            [3, 5].map(|count| info.objection(&spec, &cpus(count), &owner())),
            [None, Some("too little is free")]
        );
    }

    #[test]
    fn an_offer_keeps_the_pods_own_constraints() {
        assert!(info().objection(&typed("nodeSelector: {tier: b}"), &cpus(1), &owner()).is_some());
        let pod = typed(
            "spec: {containers: [], nodeSelector: {tier: a}, tolerations: [{key: own}], schedulingGates: [{name: own}, {name: spillway.dev/remote}]}",
        );
        let placed = placed(&pod, Strategy::Overflow, Some("spillway-farm"), true, at(0));
        assert_eq!(
            (&placed["spec"]["schedulingGates"], &placed["spec"]["nodeSelector"]),
            (&yaml("[{name: own}]"), &yaml("{tier: a, spillway.dev/virtual-node: 'true'}"))
        );
        assert_eq!(
            (items(&placed["spec"]["tolerations"]).len(), annotation(&placed, DELETION_COST)),
            (2, Some("-100"))
        );
        assert!(info().is_offered(&serde_json::from_value(placed["spec"].clone()).unwrap()));
    }

    #[test]
    fn the_webhook_passes_over_pods_that_stay() {
        for (patch, gated) in [
            ("spec: {nodeName: null}", true),
            ("{}", false),
            ("spec: {nodeName: null, volumes: [{hostPath: {}}]}", false),
        ] {
            assert_eq!(admission_patch(&home_pod(patch), keys::REMOTE_GATE).is_some(), gated, "{patch}");
        }
    }
}
