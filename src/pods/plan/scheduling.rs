//! Which of a pod's scheduling constraints apply on the peer, and those that its pool adds.
//!
//! A *virtual-only* label exists only on the virtual node, so a rule about it is dropped on the peer. `pool_terms` are
//! the node affinity terms that keep a pod off the real nodes of other pools.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    Affinity, NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Pod, PodAffinityTerm, PodSpec,
    PreferredSchedulingTerm, Toleration, TopologySpreadConstraint, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::pools::Term;
use crate::k8s::object::{StringMap, non_empty};
use crate::k8s::resources::Resources;
use crate::k8s::selector;
use crate::model::namespace::{ForeignNamesOf, NAME_LABEL};
use crate::model::node::partition::{NodeSummary, VirtualNodeSpec};
use crate::model::node::{HOSTNAME, is_virtual_only};
use crate::model::pod::topology::{anti_affinity_keys, required_node_keys, required_node_rules};
use crate::ownership::plan::is_our_key;

/// A spec that holds only the constraints for the peer's scheduler. A node must match one of `pool_terms`, if any.
pub fn constraints_on_peer(
    home: &PodSpec,
    node_spec: &VirtualNodeSpec,
    node_labels: &StringMap,
    namespaces: ForeignNamesOf,
    pool_terms: &[Term],
) -> PodSpec {
    let mut node_selector = home.node_selector.clone().unwrap_or_default();
    node_selector.retain(|key, _| !is_virtual_only(key, node_spec));
    node_selector.extend(node_spec.selector.clone());

    let mut affinity = home.affinity.clone().unwrap_or_default();
    let required = required_terms(home, node_spec, node_labels, pool_terms);
    affinity.node_affinity = node_affinity(affinity.node_affinity.take(), required, node_spec);
    if let Some(pods) = &mut affinity.pod_affinity {
        translate_pod_terms(
            &mut pods.required_during_scheduling_ignored_during_execution,
            &mut pods.preferred_during_scheduling_ignored_during_execution,
            node_spec,
            namespaces,
        );
    }
    if let Some(pods) = &mut affinity.pod_anti_affinity {
        translate_pod_terms(
            &mut pods.required_during_scheduling_ignored_during_execution,
            &mut pods.preferred_during_scheduling_ignored_during_execution,
            node_spec,
            namespaces,
        );
    }

    let own_tolerations = home.tolerations.iter().flatten().filter(|toleration| travels(toleration, node_spec));
    let tolerations = own_tolerations.chain(&node_spec.tolerations).cloned().collect();
    let spread = home.topology_spread_constraints.iter().flatten();
    let spread = spread.filter(|spread| is_real_topology(&spread.topology_key, node_spec));
    PodSpec {
        node_selector: Some(node_selector).filter(|selector| !selector.is_empty()),
        affinity: Some(affinity).filter(|affinity| *affinity != Affinity::default()),
        tolerations: non_empty(tolerations),
        topology_spread_constraints: non_empty(spread.map(without_merged_keys).collect()),
        ..PodSpec::default()
    }
}

/// The node affinity on the peer: these required terms, and those of home's preferences that are about real nodes.
fn node_affinity(
    home: Option<NodeAffinity>,
    required: Vec<NodeSelectorTerm>,
    node_spec: &VirtualNodeSpec,
) -> Option<NodeAffinity> {
    let preferred = home.and_then(|home| home.preferred_during_scheduling_ignored_during_execution);
    let mut preferred = preferred.unwrap_or_default();
    for term in &mut preferred {
        strip_virtual(&mut term.preference, node_spec);
    }
    preferred.retain(|term| term.preference.match_expressions.is_some());
    if required.is_empty() && preferred.is_empty() {
        return None;
    }
    let required = non_empty(required).map(|node_selector_terms| NodeSelector { node_selector_terms });
    Some(NodeAffinity {
        required_during_scheduling_ignored_during_execution: required,
        preferred_during_scheduling_ignored_during_execution: non_empty(preferred),
    })
}

/// Has the peer's scheduler choose the host on which placement counted the pod, unless that has filled up since.
pub fn prefer_host(spec: &mut PodSpec, host: &str) {
    let preference = NodeSelectorTerm {
        match_fields: Some(vec![selector::requirement("metadata.name", "In", Some(host))]),
        match_expressions: None,
    };
    let nodes = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let terms = nodes.preferred_during_scheduling_ignored_during_execution.get_or_insert_default();
    terms.push(PreferredSchedulingTerm { preference, weight: 100 });
}

/// What the admission plugin ExtendedResourceToleration would add, which is off on most self-built peers.
/// The pod tolerates the real nodes' taints that are named after a resource that it requests. It also tolerates the
/// taint for a resource that only nodes still to be added have, or the autoscaler would add none for it.
pub fn resource_tolerations(
    requests: &Resources,
    node_spec: &VirtualNodeSpec,
    nodes: impl FnOnce() -> Vec<Arc<NodeSummary>>,
) -> Vec<Toleration> {
    let asks_for_extended_resource = requests.iter().any(|(name, _)| name.contains('/'));
    if !asks_for_extended_resource {
        return Vec::new();
    }
    let nodes = nodes();
    let taints = nodes.iter().filter(|node| node_spec.includes(node)).flat_map(|node| node.resource_taints(requests));
    let mut distinct: BTreeSet<_> = taints.map(|taint| (taint.key.as_str(), taint.effect.as_str())).collect();
    let promised = Resources::parse(node_spec.autoscaling.as_ref().map(|autoscaling| &autoscaling.node_capacity));
    for (name, _) in requests.devices() {
        let exists = nodes.iter().any(|node| node_spec.includes(node) && node.allocatable.get(name) > 0);
        if promised.get(name) > 0 && !exists {
            distinct.insert((name, "NoSchedule"));
        }
    }
    let tolerations = distinct.into_iter().map(|(key, effect)| Toleration {
        key: Some(key.to_owned()),
        operator: Some("Exists".to_owned()),
        effect: Some(effect.to_owned()),
        ..Toleration::default()
    });
    tolerations.collect()
}

/// Newer API servers merge `matchLabelKeys` into the selector when a pod is made, and refuse to do so twice.
fn without_merged_keys(spread: &TopologySpreadConstraint) -> TopologySpreadConstraint {
    let rules = spread.label_selector.as_ref().and_then(|selector| selector.match_expressions.as_ref());
    let is_merged = |key: &String| rules.into_iter().flatten().any(|rule| rule.key == *key);
    let unmerged = spread.match_label_keys.iter().flatten().filter(|key| !is_merged(key));
    TopologySpreadConstraint { match_label_keys: non_empty(unmerged.cloned().collect()), ..spread.clone() }
}

/// Whether the foreign pod gets this toleration of the home pod's.
fn travels(toleration: &Toleration, node_spec: &VirtualNodeSpec) -> bool {
    let key = toleration.key.as_deref().unwrap_or_default();
    // At home these say how long to wait for the whole peer. The peer adds its own for its nodes.
    let is_about_outages = matches!(key, "node.kubernetes.io/not-ready" | "node.kubernetes.io/unreachable");
    !is_about_outages && !is_our_key(key) && !node_spec.extras.taints.iter().any(|taint| taint.key == key)
}

/// Whether the peer's real nodes can have this topology key.
fn is_real_topology(key: &str, node_spec: &VirtualNodeSpec) -> bool {
    key == HOSTNAME || !is_virtual_only(key, node_spec) || node_spec.real_topologies.contains(key)
}

/// Whether any real node behind the virtual node has this label.
pub fn has_real_label<'a>(
    node_spec: &VirtualNodeSpec,
    mut nodes: impl Iterator<Item = &'a NodeSummary>,
    key: &str,
) -> bool {
    nodes.any(|node| node.labels.contains_key(key) && node_spec.includes(node))
}

/// The topology keys of the pod's required rules that count as virtual-only, but that real nodes have too. Rules with
/// these keys are kept on the peer.
pub fn real_topologies(
    pod: &Pod,
    node_spec: &VirtualNodeSpec,
    nodes: impl Fn() -> Vec<Arc<NodeSummary>>,
) -> BTreeSet<String> {
    let keys = pod.spec.iter().flat_map(|spec| required_node_keys(spec).chain(anti_affinity_keys(spec)));
    let doubtful = keys.filter(|key| !is_real_topology(key, node_spec));
    let real = doubtful.filter(|key| has_real_label(node_spec, nodes().iter().map(AsRef::as_ref), key));
    real.map(str::to_owned).collect()
}

/// Removes the requirements that served only to choose the virtual node: its name and its virtual-only labels.
fn strip_virtual(term: &mut NodeSelectorTerm, node_spec: &VirtualNodeSpec) {
    term.match_fields = None;
    let mut rules = term.match_expressions.take().unwrap_or_default();
    rules.retain(|rule| !is_virtual_only(&rule.key, node_spec));
    term.match_expressions = non_empty(rules);
}

/// The terms of the required node affinity on the peer, each combined with each of `pool_terms`.
fn required_terms(
    home: &PodSpec,
    node_spec: &VirtualNodeSpec,
    node_labels: &StringMap,
    pool_terms: &[Term],
) -> Vec<NodeSelectorTerm> {
    let mut terms = selector::required_terms(home).cloned().unwrap_or_default();
    // Terms are alternatives. A term that does not match this virtual node must not widen the choice on the peer.
    if terms.iter().any(|term| selector::term_matches(term, &node_spec.name, node_labels)) {
        terms.retain(|term| selector::term_matches(term, &node_spec.name, node_labels));
    }
    for term in &mut terms {
        strip_virtual(term, node_spec);
    }
    let allows_any_node = terms.is_empty() || terms.iter().any(|term| term.match_expressions.is_none());
    if allows_any_node {
        terms = vec![NodeSelectorTerm::default()];
    }
    if !pool_terms.is_empty() {
        let both = |own: &NodeSelectorTerm, pools: &Term| NodeSelectorTerm {
            match_expressions: non_empty([own.match_expressions.as_deref().unwrap_or_default(), pools].concat()),
            match_fields: None,
        };
        terms = terms.iter().flat_map(|own| pool_terms.iter().map(|pools| both(own, pools))).collect();
    }
    terms.retain(|term| term.match_expressions.is_some());
    terms
}

/// Makes the terms of a pod affinity or anti-affinity fit the peer, and drops those about virtual nodes.
fn translate_pod_terms(
    required: &mut Option<Vec<PodAffinityTerm>>,
    preferred: &mut Option<Vec<WeightedPodAffinityTerm>>,
    node_spec: &VirtualNodeSpec,
    namespaces: ForeignNamesOf,
) {
    let translate = |term: &mut PodAffinityTerm| {
        term.match_label_keys = None;
        term.mismatch_label_keys = None;
        translate_namespaces(term, namespaces);
    };
    if let Some(terms) = required {
        terms.retain(|term| is_real_topology(&term.topology_key, node_spec));
        for term in terms {
            translate(term);
        }
    }
    if let Some(terms) = preferred {
        terms.retain(|weighted| is_real_topology(&weighted.pod_affinity_term.topology_key, node_spec));
        for weighted in terms {
            translate(&mut weighted.pod_affinity_term);
        }
    }
}

/// Whether a term that names or selects namespaces covers the one with these labels. `None` if it means the pod's own.
pub fn covers_namespace(term: &PodAffinityTerm, labels: &StringMap) -> Option<bool> {
    let listed = term.namespaces.as_deref().unwrap_or_default();
    let selector = term.namespace_selector.as_ref();
    if listed.is_empty() && selector.is_none() {
        return None;
    }
    let is_listed = labels.get(NAME_LABEL).is_some_and(|name| listed.contains(name));
    Some(is_listed || (selector.is_some() && selector::selects(selector, labels)))
}

/// Replaces a term's namespaces and selector with a list of foreign namespaces. A selector would not work: those lack
/// home's labels, and other namespaces on the peer may have them.
fn translate_namespaces(term: &mut PodAffinityTerm, namespaces: ForeignNamesOf) {
    if covers_namespace(term, &StringMap::new()).is_none() {
        return;
    }
    term.namespaces = non_empty(namespaces(&|labels| covers_namespace(term, labels) == Some(true)));
    term.namespace_selector = None;
    // Without either field, the term would mean the pod's own namespace.
    if term.namespaces.is_none() {
        let impossible =
            LabelSelectorRequirement { key: NAME_LABEL.to_owned(), operator: "DoesNotExist".to_owned(), values: None };
        term.namespace_selector = Some(LabelSelector { match_expressions: Some(vec![impossible]), match_labels: None });
    }
}

/// The labels that a bound pod requires, and that neither its virtual node nor any real node has. The virtual node had
/// them when the pod was bound, and a kubelet would keep the pod running after their removal.
pub fn withdrawn_labels(
    pod: &Pod,
    node_labels: &StringMap,
    nodes: impl FnOnce() -> Vec<Arc<NodeSummary>>,
) -> StringMap {
    let Some(spec) = &pod.spec else { return StringMap::new() };
    if selector::allows_node(spec, spec.node_name.as_deref().unwrap_or_default(), node_labels) {
        return StringMap::new();
    }
    let nodes = nodes();
    if nodes.is_empty() {
        return StringMap::new();
    }
    let needs_label = |rule: &&NodeSelectorRequirement| !matches!(rule.operator.as_str(), "NotIn" | "DoesNotExist");
    let by_affinity = required_node_rules(spec).filter(needs_label).map(|rule| &rule.key);
    let required = spec.node_selector.iter().flat_map(StringMap::keys).chain(by_affinity);
    let is_known = |key: &str| node_labels.contains_key(key) || nodes.iter().any(|node| node.labels.contains_key(key));
    required.filter(|key| !is_known(key)).map(|key| (key.clone(), String::new())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{home_pod, namespaces, real_node, resources, typed};

    #[test]
    fn a_pool_without_nodes_has_the_taints_of_its_resources_tolerated() {
        let autoscaling = Some(typed("{nodeCapacity: {x/gpu: '8', x/nic: '1'}, maxNodes: 2}"));
        let pool = VirtualNodeSpec { autoscaling, ..VirtualNodeSpec::default() };
        let requests = resources("{cpu: 1, x/gpu: 1, x/fpga: 1}");
        let expected: Vec<Toleration> = typed("[{key: x/gpu, operator: Exists, effect: NoSchedule}]");
        assert_eq!(resource_tolerations(&requests, &pool, Vec::new), expected);
        let untainted = || vec![Arc::new(real_node("n", "{}", "[]", "{x/gpu: 8}"))];
        assert_eq!(resource_tolerations(&requests, &pool, untainted), []);
    }

    #[test]
    fn only_terms_that_chose_the_virtual_node_apply() {
        let required = |terms: &str| {
            typed::<PodSpec>(&format!(
                "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{terms}]}}}}}}"
            ))
        };
        let (farm, other, gpu) = (
            "{key: spillway.dev/peer, operator: In, values: [farm]}",
            "{key: spillway.dev/peer, operator: In, values: [x]}",
            "{key: gpu, operator: Exists}",
        );
        let labels = typed("{spillway.dev/peer: farm, gpu: a100}");
        for (home, foreign) in [
            (
                format!("{{matchExpressions: [{farm}, {gpu}]}}, {{matchExpressions: [{other}]}}"),
                required(&format!("{{matchExpressions: [{gpu}]}}")),
            ),
            (format!("{{matchExpressions: [{farm}]}}, {{matchExpressions: [{gpu}]}}"), PodSpec::default()),
        ] {
            assert_eq!(
                constraints_on_peer(&required(&home), &VirtualNodeSpec::default(), &labels, &namespaces, &[]),
                foreign,
                "{home}"
            );
        }
    }

    #[test]
    fn a_rule_travels_if_the_real_nodes_have_its_key_although_the_virtual_node_sets_it() {
        let spread =
            "spec: {topologySpreadConstraints: [{topologyKey: rack, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}]}";
        let pod: Pod = serde_json::from_value(home_pod(spread)).unwrap();
        for (labels, travels) in [("{rack: a}", true), ("{}", false)] {
            let mut node_spec = VirtualNodeSpec { extras: typed("{labels: {rack: x}}"), ..VirtualNodeSpec::default() };
            node_spec.real_topologies =
                real_topologies(&pod, &node_spec, || vec![Arc::new(real_node("n", labels, "[]", "{}"))]);
            let foreign =
                constraints_on_peer(pod.spec.as_ref().unwrap(), &node_spec, &StringMap::new(), &namespaces, &[]);
            assert_eq!(foreign.topology_spread_constraints.is_some(), travels, "{labels}");
        }
    }

    #[test]
    fn namespaces_in_affinity_terms_are_homes() {
        let nothing =
            "namespaceSelector: {matchExpressions: [{key: kubernetes.io/metadata.name, operator: DoesNotExist}]}";
        for (home, foreign) in [
            ("labelSelector: {}", "labelSelector: {}"),
            ("namespaces: [shop, kube-system]", "namespaces: [shop-2]"),
            ("namespaceSelector: {matchLabels: {team: a}}", "namespaces: [shop-2]"),
            ("namespaceSelector: {}", "namespaces: [shop-2, db]"),
            ("namespaces: [kube-system]", nothing),
        ] {
            let [mut term, expected] =
                [home, foreign].map(|fields| typed::<PodAffinityTerm>(&format!("{{topologyKey: zone, {fields}}}")));
            translate_namespaces(&mut term, &namespaces);
            assert_eq!(term, expected, "{home}");
        }
    }

    #[test]
    fn a_label_taken_from_the_virtual_node_is_not_looked_for_abroad() {
        let pod = serde_json::from_value(home_pod("spec: {nodeSelector: {tier: cheap, arch: arm64}}")).unwrap();
        let nodes = || vec![Arc::new(real_node("n", "{arch: amd64}", "[]", "{}"))];
        assert_eq!(withdrawn_labels(&pod, &StringMap::new(), nodes), typed("{tier: ''}"));
    }
}
