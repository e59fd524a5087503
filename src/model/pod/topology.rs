//! A pod's rules about where it runs relative to other pods.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, PodAffinityTerm, PodSpec, TopologySpreadConstraint};

use crate::k8s::object::StringMap;
use crate::k8s::selector;
use crate::model::node::HOSTNAME;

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

/// Whether any required rule of the pod's is about the hostname label.
pub fn has_hostname_rules(spec: &PodSpec) -> bool {
    let by_selector = spec.node_selector.iter().flat_map(StringMap::keys);
    let by_node_affinity = required_node_rules(spec).map(|rule| &rule.key);
    let pod_terms = required_pod_affinity(spec).iter().chain(required_pod_anti_affinity(spec));
    let by_pod_affinity = pod_terms.map(|term| &term.topology_key);
    let by_spread = required_spread(spec).map(|spread| &spread.topology_key);
    by_selector.chain(by_node_affinity).chain(by_pod_affinity).chain(by_spread).any(|key| key == HOSTNAME)
}
