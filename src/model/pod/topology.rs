//! A pod's rules about where it runs relative to other pods.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, PodAffinityTerm, PodSpec, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::k8s::object::MetaExt;
use crate::k8s::selector;

const JOBSET_EXCLUSIVE: &str = "alpha.jobset.sigs.k8s.io/exclusive-topology";
/// With this annotation JobSet selects nodes that were labelled for it, and reads no Node.
const JOBSET_NODE_SELECTOR: &str = "alpha.jobset.sigs.k8s.io/node-selector";
const LEADER_WORKER_SET_EXCLUSIVE: [&str; 2] =
    ["leaderworkerset.sigs.k8s.io/exclusive-topology", "leaderworkerset.sigs.k8s.io/subgroup-exclusive-topology"];

/// The terms of the pod's required affinity to other pods.
pub fn required_pod_affinity(spec: &PodSpec) -> &[PodAffinityTerm] {
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.pod_affinity.as_ref());
    affinity.and_then(|pods| pods.required_during_scheduling_ignored_during_execution.as_deref()).unwrap_or_default()
}

/// The terms of the pod's required anti-affinity to other pods.
pub fn required_pod_anti_affinity(spec: &PodSpec) -> &[PodAffinityTerm] {
    let affinity = spec.affinity.as_ref().and_then(|affinity| affinity.pod_anti_affinity.as_ref());
    affinity.and_then(|pods| pods.required_during_scheduling_ignored_during_execution.as_deref()).unwrap_or_default()
}

/// The requirements on labels in all terms of the pod's required node affinity.
pub fn required_node_rules(spec: &PodSpec) -> impl Iterator<Item = &NodeSelectorRequirement> {
    let terms = selector::required_terms(spec).into_iter().flatten();
    terms.flat_map(|term| &term.match_expressions).flatten()
}

/// The topology spread constraints that the scheduler must satisfy.
pub fn required_spread(spec: &PodSpec) -> impl Iterator<Item = &TopologySpreadConstraint> {
    spec.topology_spread_constraints.iter().flatten().filter(|spread| spread.when_unsatisfiable == "DoNotSchedule")
}

/// The topology keys of the pod's required affinity and spread. A node that lacks one of them cannot take the pod.
pub fn required_node_keys(spec: &PodSpec) -> impl Iterator<Item = &str> {
    let by_affinity = required_pod_affinity(spec).iter().map(|term| term.topology_key.as_str());
    by_affinity.chain(required_spread(spec).map(|spread| spread.topology_key.as_str()))
}

/// The topology keys of the pod's required anti-affinity.
pub fn anti_affinity_keys(spec: &PodSpec) -> impl Iterator<Item = &str> {
    required_pod_anti_affinity(spec).iter().map(|term| term.topology_key.as_str())
}

/// The labels that the pod's controller reads from the leader's Node, to send the other pods after it.
pub fn exclusive_topologies(metadata: &ObjectMeta) -> Box<[Box<str>]> {
    let of_jobset =
        metadata.annotation(JOBSET_EXCLUSIVE).filter(|_| metadata.annotation(JOBSET_NODE_SELECTOR).is_none());
    let of_leader_worker_set = LEADER_WORKER_SET_EXCLUSIVE.iter().filter_map(|name| metadata.annotation(name));
    of_jobset.into_iter().chain(of_leader_worker_set).map(Box::from).collect()
}

/// A port that a pod takes on its node.
#[derive(Clone, Debug, PartialEq)]
pub struct HostPort {
    /// This is `None` for every address of the node.
    address: Option<Box<str>>,
    protocol: Box<str>,
    port: i32,
}

impl HostPort {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let shares_address = self.address.is_none() || other.address.is_none() || self.address == other.address;
        self.port == other.port && self.protocol == other.protocol && shares_address
    }
}

/// The host ports of the pod's containers and sidecars. On the host's network, every port is one.
pub fn host_ports(spec: &PodSpec) -> Box<[HostPort]> {
    let sidecars =
        spec.init_containers.iter().flatten().filter(|init| init.restart_policy.as_deref() == Some("Always"));
    let mut taken = Vec::new();
    for port in spec.containers.iter().chain(sidecars).flat_map(|container| &container.ports).flatten() {
        let number = if spec.host_network == Some(true) { port.container_port } else { port.host_port.unwrap_or(0) };
        if number > 0 {
            let address = port.host_ip.as_deref().filter(|address| !matches!(*address, "" | "0.0.0.0"));
            let protocol = port.protocol.as_deref().unwrap_or("TCP");
            taken.push(HostPort { address: address.map(Box::from), protocol: protocol.into(), port: number });
        }
    }
    taken.into()
}
