//! The labels and features that a virtual node takes from the real nodes behind it.
//!
//! A virtual node *draws on* the real nodes that it selects and on which its ordinary pods may be scheduled. *Features*
//! are the names in a Node's `status.declaredFeatures`.

use std::collections::{BTreeMap, BTreeSet};

use crate::k8s::object::StringMap;
use crate::model::node::HOSTNAME;
use crate::model::node::partition::{NodeSummary, VirtualNodeSpec};
use crate::ownership::plan::falls_under;

/// With these labels, the node would count in the spread and the routing of workloads that stay home.
const TOPOLOGY: [&str; 3] = ["topology.kubernetes.io/", "failure-domain.beta.kubernetes.io/", "topology.gke.io/"];
/// This feature is never inherited. Our kubelet API relays an HTTP upgrade as it comes, so what the peer's kubelets
/// declare does not apply to it.
const WEB_SOCKETS: &str = "ExtendWebSocketsToKubelet";

/// Labels by which a controller at home would take the node for one of its own, or that admins trust for isolation.
const NOT_INHERITED: &[&str] = &[
    HOSTNAME,
    "agentpool",
    "cloud.google.com/gke-nodepool",
    "cluster.x-k8s.io/",
    "eks.amazonaws.com/",
    "eksctl.io/",
    "karpenter.sh/",
    "kubernetes.azure.com/agentpool",
    "kubernetes.azure.com/cluster",
    "node-restriction.kubernetes.io/",
    "node-role.kubernetes.io/",
    "spillway.dev/",
];

/// The labels that all real nodes share, and that are harmless at home. `present` has the virtual node's own labels.
pub fn inherited_labels<'a>(
    node_spec: &VirtualNodeSpec,
    nodes: impl IntoIterator<Item = &'a NodeSummary, IntoIter: Clone>,
    present: Option<&StringMap>,
) -> StringMap {
    let nodes = nodes.into_iter();
    let backing = nodes.clone().filter(|node| node_spec.draws_on(node));
    let mut labels = shared_labels(backing).unwrap_or_else(|| likeliest_system(&nodes, present));
    labels.retain(|key, _| !TOPOLOGY.iter().any(|pattern| falls_under(key, pattern)));
    labels.extend(node_spec.selector.clone());
    labels.retain(|key, _| !NOT_INHERITED.iter().any(|pattern| falls_under(key, pattern)));
    labels
}

/// The labels that have the same value on every node. `None` if there are no nodes.
fn shared_labels<'a>(mut nodes: impl Iterator<Item = &'a NodeSummary>) -> Option<StringMap> {
    let mut shared = nodes.next()?.labels.clone();
    for node in nodes {
        shared.retain(|key, value| node.labels.get(key) == Some(value));
    }
    Some(shared)
}

/// Guesses the system and architecture of a pool that is scaled to zero, so that it attracts the pods that scale it up.
fn likeliest_system<'a>(
    nodes: &(impl Iterator<Item = &'a NodeSummary> + Clone),
    present: Option<&StringMap>,
) -> StringMap {
    let mut labels = StringMap::new();
    for (key, usual) in [("kubernetes.io/os", "linux"), ("kubernetes.io/arch", "amd64")] {
        let known = present.and_then(|present| present.get(key)).or_else(|| commonest_value(nodes.clone(), key));
        labels.insert(key.to_owned(), known.map_or(usual, String::as_str).to_owned());
    }
    labels
}

fn commonest_value<'a>(nodes: impl Iterator<Item = &'a NodeSummary>, key: &str) -> Option<&'a String> {
    let mut counts = BTreeMap::<_, usize>::new();
    for value in nodes.filter_map(|node| node.labels.get(key)) {
        *counts.entry(value).or_default() += 1;
    }
    counts.into_iter().max_by_key(|(_, count)| *count).map(|(value, _)| value)
}

/// The features that every real node declares, sorted. The scheduler keeps a pod off nodes that lack one that it needs.
pub fn shared_features<'a>(
    node_spec: &VirtualNodeSpec,
    nodes: impl IntoIterator<Item = &'a NodeSummary>,
) -> Vec<String> {
    let mut backing = nodes.into_iter().filter(|node| node_spec.draws_on(node));
    let Some(first) = backing.next() else { return Vec::new() };
    let mut shared: BTreeSet<_> = first.features.iter().collect();
    for node in backing {
        let declared: BTreeSet<_> = node.features.iter().collect();
        shared.retain(|feature| declared.contains(feature));
    }
    shared.into_iter().filter(|feature| *feature != WEB_SOCKETS).cloned().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{real_node, typed, yaml};

    #[test]
    fn only_a_pool_that_selects_a_zone_shows_it() {
        let (zone, node) =
            ("{topology.kubernetes.io/zone: a}", "{topology.kubernetes.io/zone: a, topology.kubernetes.io/region: r}");
        let pool = VirtualNodeSpec { selector: typed(zone), ..VirtualNodeSpec::default() };
        let inherited = [VirtualNodeSpec::default(), pool]
            .map(|spec| inherited_labels(&spec, [&real_node("a", node, "[]", "{}")], None));
        assert_eq!(inherited, [StringMap::new(), typed(zone)]);
    }

    #[test]
    fn features_are_those_of_every_real_node() {
        let nodes = ["[C, B, A, ExtendWebSocketsToKubelet]", "[A, C, ExtendWebSocketsToKubelet]"]
            .map(|features| crate::fixtures::project(&json!({"status": {"declaredFeatures": yaml(features)}})));
        assert_eq!(shared_features(&VirtualNodeSpec::default(), &nodes), ["A", "C"]);
    }

    #[test]
    fn only_shared_and_harmless_labels_are_inherited() {
        let nodes = [
            real_node(
                "a",
                "{arch: arm, zone: a, karpenter.sh/nodepool: x, node-restriction.kubernetes.io/pci: x, a.node-restriction.kubernetes.io/b: x}",
                "[]",
                "{}",
            ),
            real_node(
                "b",
                "{arch: arm, zone: b, karpenter.sh/nodepool: x, node-restriction.kubernetes.io/pci: x, a.node-restriction.kubernetes.io/b: x}",
                "[]",
                "{}",
            ),
            real_node("control", "{arch: x86}", "[{key: control, effect: NoSchedule}]", "{}"),
        ];
        assert_eq!(inherited_labels(&VirtualNodeSpec::default(), &nodes, None), typed("{arch: arm}"));
    }

    #[test]
    fn a_pool_at_zero_has_the_system_that_it_had_or_else_the_peers() {
        let pool = VirtualNodeSpec { selector: typed("{gpu: a}"), ..VirtualNodeSpec::default() };
        let arm = [real_node("a", "{kubernetes.io/arch: arm64}", "[]", "{}")];
        let earlier = typed("{kubernetes.io/arch: s390x, other: x}");
        for (nodes, earlier, arch) in [(&arm[..], None, "arm64"), (&arm, Some(&earlier), "s390x"), (&[], None, "amd64")]
        {
            assert_eq!(
                inherited_labels(&pool, nodes, earlier),
                typed(&format!("{{gpu: a, kubernetes.io/os: linux, kubernetes.io/arch: {arch}}}"))
            );
        }
    }
}
