//! Which of a pod's scheduling constraints apply on the peer, and those that its pool adds.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    Affinity, NodeAffinity, NodeSelector, NodeSelectorTerm, Pod, PodAffinityTerm, PodSpec, Toleration,
    TopologySpreadConstraint, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::pools::Term;
use crate::k8s::object::{StringMap, non_empty};
use crate::k8s::resources::Resources;
use crate::k8s::selector;
use crate::namespaces::plan::{NAME_LABEL, Namespaces};
use crate::nodes::plan::partition::{NodeSummary, VirtualNodeSpec};
use crate::nodes::plan::{HOSTNAME, is_virtual_only};
use crate::ownership::plan::is_our_key;

/// A spec that holds only the constraints for the peer's scheduler. A node must match one of `pool_terms`, if any.
pub fn abroad(
    home: &PodSpec,
    node_spec: &VirtualNodeSpec,
    node_labels: &StringMap,
    namespaces: Namespaces,
    pool_terms: &[Term],
) -> PodSpec {
    let mut node_selector = home.node_selector.clone().unwrap_or_default();
    node_selector.retain(|key, _| !is_virtual_only(key, node_spec));
    node_selector.extend(node_spec.selector.clone());

    let mut affinity = home.affinity.clone().unwrap_or_default();
    let mut nodes = affinity.node_affinity.take().unwrap_or_default();
    nodes.required_during_scheduling_ignored_during_execution =
        non_empty(required_terms(home, node_spec, node_labels, pool_terms))
            .map(|node_selector_terms| NodeSelector { node_selector_terms });
    let mut preferred = nodes.preferred_during_scheduling_ignored_during_execution.unwrap_or_default();
    preferred.retain_mut(|preferred| strip_virtual(&mut preferred.preference, node_spec));
    nodes.preferred_during_scheduling_ignored_during_execution = non_empty(preferred);
    affinity.node_affinity = Some(nodes).filter(|nodes| *nodes != NodeAffinity::default());
    if let Some(pods) = &mut affinity.pod_affinity {
        pod_terms(
            &mut pods.required_during_scheduling_ignored_during_execution,
            &mut pods.preferred_during_scheduling_ignored_during_execution,
            node_spec,
            namespaces,
        );
    }
    if let Some(pods) = &mut affinity.pod_anti_affinity {
        pod_terms(
            &mut pods.required_during_scheduling_ignored_during_execution,
            &mut pods.preferred_during_scheduling_ignored_during_execution,
            node_spec,
            namespaces,
        );
    }

    let spread = home
        .topology_spread_constraints
        .iter()
        .flatten()
        .filter(|spread| is_real_topology(&spread.topology_key, node_spec));
    PodSpec {
        node_selector: Some(node_selector).filter(|selector| !selector.is_empty()),
        affinity: Some(affinity).filter(|affinity| *affinity != Affinity::default()),
        tolerations: non_empty(
            home.tolerations
                .iter()
                .flatten()
                .filter(|toleration| travels(toleration, node_spec))
                .chain(&node_spec.tolerations)
                .cloned()
                .collect(),
        ),
        topology_spread_constraints: non_empty(spread.map(unmerged).collect()),
        ..PodSpec::default()
    }
}

/// Has the peer's scheduler choose the host on which placement counted the pod, unless that has filled up since.
pub fn prefer_host(spec: &mut PodSpec, host: &str) {
    let preference = NodeSelectorTerm {
        match_fields: Some(vec![selector::requirement("metadata.name", "In", Some(host))]),
        match_expressions: None,
    };
    let nodes = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let terms = nodes.preferred_during_scheduling_ignored_during_execution.get_or_insert_default();
    terms.push(k8s_openapi::api::core::v1::PreferredSchedulingTerm { preference, weight: 100 });
}

/// What the admission plugin ExtendedResourceToleration would add, which is off on most self-built peers.
/// Only taints that exist are tolerated, since the account's terms may refuse any other key.
pub fn resource_tolerations(
    requests: &Resources,
    node_spec: &VirtualNodeSpec,
    nodes: impl FnOnce() -> Vec<Arc<NodeSummary>>,
) -> Vec<Toleration> {
    let nodes = if requests.iter().any(|(name, _)| name.contains('/')) { nodes() } else { Vec::new() };
    let taints = nodes.iter().filter(|node| node_spec.includes(node)).flat_map(|node| node.resource_taints(requests));
    let toleration = |(key, effect): (&String, &String)| Toleration {
        key: Some(key.clone()),
        operator: Some("Exists".to_owned()),
        effect: Some(effect.clone()),
        ..Toleration::default()
    };
    taints.map(|taint| (&taint.key, &taint.effect)).collect::<BTreeSet<_>>().into_iter().map(toleration).collect()
}

/// The pod's required affinity and anti-affinity to other pods.
pub fn required_pod_terms(spec: &PodSpec) -> [&[PodAffinityTerm]; 2] {
    let affinity = spec.affinity.as_ref();
    [
        affinity
            .and_then(|all| all.pod_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_deref()),
        affinity.and_then(|all| {
            all.pod_anti_affinity.as_ref()?.required_during_scheduling_ignored_during_execution.as_deref()
        }),
    ]
    .map(Option::unwrap_or_default)
}

pub fn required_spread(spec: &PodSpec) -> impl Iterator<Item = &TopologySpreadConstraint> {
    spec.topology_spread_constraints.iter().flatten().filter(|spread| spread.when_unsatisfiable == "DoNotSchedule")
}

/// Whether any required rule of the pod's is about the hostname label.
pub fn has_host_rules(spec: &PodSpec) -> bool {
    let by_node =
        selector::required_terms(spec).into_iter().flatten().flat_map(|term| &term.match_expressions).flatten();
    let by_pod = required_pod_terms(spec).into_iter().flatten().map(|term| &term.topology_key);
    let selected = spec.node_selector.iter().flat_map(StringMap::keys).chain(by_node.map(|rule| &rule.key));
    selected.chain(by_pod).chain(required_spread(spec).map(|spread| &spread.topology_key)).any(|key| key == HOSTNAME)
}

/// Newer API servers merge these keys into the selector when a pod is made, and refuse to do so twice.
fn unmerged(spread: &TopologySpreadConstraint) -> TopologySpreadConstraint {
    let merged = |key: &String| {
        spread
            .label_selector
            .iter()
            .flat_map(|selector| selector.match_expressions.iter().flatten())
            .any(|rule| rule.key == *key)
    };
    let match_label_keys =
        non_empty(spread.match_label_keys.iter().flatten().filter(|key| !merged(key)).cloned().collect());
    TopologySpreadConstraint { match_label_keys, ..spread.clone() }
}

fn travels(toleration: &Toleration, node_spec: &VirtualNodeSpec) -> bool {
    let key = toleration.key.as_deref().unwrap_or_default();
    // At home these say how long to wait for the whole peer. The peer adds its own for its nodes.
    let is_about_outages = matches!(key, "node.kubernetes.io/not-ready" | "node.kubernetes.io/unreachable");
    !is_about_outages && !is_our_key(key) && !node_spec.extras.taints.iter().any(|taint| taint.key == key)
}

fn is_real_topology(key: &str, node_spec: &VirtualNodeSpec) -> bool {
    key == HOSTNAME || !is_virtual_only(key, node_spec)
}

/// Removes what only chose the virtual node, and tells whether anything is left.
fn strip_virtual(term: &mut NodeSelectorTerm, node_spec: &VirtualNodeSpec) -> bool {
    term.match_fields = None;
    term.match_expressions = non_empty(
        term.match_expressions
            .take()
            .into_iter()
            .flatten()
            .filter(|rule| !is_virtual_only(&rule.key, node_spec))
            .collect(),
    );
    term.match_expressions.is_some()
}

fn required_terms(
    home: &PodSpec,
    node_spec: &VirtualNodeSpec,
    node_labels: &StringMap,
    pool_terms: &[Term],
) -> Vec<NodeSelectorTerm> {
    let mut terms = selector::required_terms(home).cloned().unwrap_or_default();
    // Terms are alternatives. One that did not choose this virtual node must not widen the choice abroad.
    if terms.iter().any(|term| selector::term_matches(term, &node_spec.name, node_labels)) {
        terms.retain(|term| selector::term_matches(term, &node_spec.name, node_labels));
    }
    if !terms.iter_mut().all(|term| strip_virtual(term, node_spec)) || terms.is_empty() {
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

fn pod_terms(
    required: &mut Option<Vec<PodAffinityTerm>>,
    preferred: &mut Option<Vec<WeightedPodAffinityTerm>>,
    node_spec: &VirtualNodeSpec,
    namespaces: Namespaces,
) {
    let translate = |term: &mut PodAffinityTerm| {
        (term.match_label_keys, term.mismatch_label_keys) = (None, None);
        translate_namespaces(term, namespaces);
        is_real_topology(&term.topology_key, node_spec)
    };
    required.iter_mut().for_each(|terms| terms.retain_mut(translate));
    preferred.iter_mut().for_each(|terms| terms.retain_mut(|weighted| translate(&mut weighted.pod_affinity_term)));
}

/// Whether a term that names or selects namespaces covers the one with these labels. `None` if it means the pod's own.
pub fn covers_namespace(term: &PodAffinityTerm, labels: &StringMap) -> Option<bool> {
    let (listed, selector) = (term.namespaces.as_deref().unwrap_or_default(), term.namespace_selector.as_ref());
    let is_listed = labels.get(NAME_LABEL).is_some_and(|name| listed.contains(name));
    (!listed.is_empty() || selector.is_some())
        .then(|| is_listed || (selector.is_some() && selector::selects(selector, labels)))
}

/// Names the foreign namespaces one by one, since they lack home's labels and others on the peer may have them.
fn translate_namespaces(term: &mut PodAffinityTerm, namespaces: Namespaces) {
    if covers_namespace(term, &StringMap::new()).is_none() {
        return;
    }
    term.namespaces = non_empty(namespaces(&|labels| covers_namespace(term, labels) == Some(true)));
    // Without either field, the term would mean the pod's own namespace.
    let impossible =
        LabelSelectorRequirement { key: NAME_LABEL.to_owned(), operator: "DoesNotExist".to_owned(), values: None };
    term.namespace_selector = term
        .namespaces
        .is_none()
        .then(|| LabelSelector { match_expressions: Some(vec![impossible]), match_labels: None });
}

/// The labels that a bound pod requires, and that neither its virtual node nor any real node has. The virtual node had
/// them when the pod was bound, and a kubelet would not mind their going.
pub fn withdrawn_labels(
    pod: &Pod,
    node_labels: &StringMap,
    nodes: impl FnOnce() -> Vec<Arc<NodeSummary>>,
) -> StringMap {
    let Some(spec) = pod
        .spec
        .as_ref()
        .filter(|spec| !selector::allows_node(spec, spec.node_name.as_deref().unwrap_or_default(), node_labels))
    else {
        return StringMap::new();
    };
    let rules = selector::required_terms(spec).into_iter().flatten().flat_map(|term| &term.match_expressions).flatten();
    let required =
        rules.filter(|rule| !matches!(rule.operator.as_str(), "NotIn" | "DoesNotExist")).map(|rule| &rule.key);
    let nodes = nodes();
    let is_unknown = |key: &&String| {
        !nodes.is_empty() && !node_labels.contains_key(*key) && !nodes.iter().any(|node| node.labels.contains_key(*key))
    };
    spec.node_selector
        .iter()
        .flat_map(StringMap::keys)
        .chain(required)
        .filter(is_unknown)
        .map(|key| (key.clone(), String::new()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{home_pod, namespaces, real_node, typed};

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
                abroad(&required(&home), &VirtualNodeSpec::default(), &labels, &namespaces, &[]),
                foreign,
                "{home}"
            );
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
