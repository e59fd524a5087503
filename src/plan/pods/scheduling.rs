//! Which of a pod's scheduling constraints apply on the peer, and those that its pool adds.

use k8s_openapi::api::core::v1::{
    Affinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm, PodSpec, Toleration,
    TopologySpreadConstraint, WeightedPodAffinityTerm,
};

use super::non_empty;
use crate::api::Labels;
use crate::plan::metadata::{Owner, is_our_key};
use crate::plan::node::{HOSTNAME, is_virtual_only};
use crate::plan::selector;
use crate::plan::shape::Shape;

/// A spec that holds only the constraints for the peer's scheduler.
pub fn abroad(home: &PodSpec, shape: &Shape, node_labels: &Labels, owner: &Owner) -> PodSpec {
    let mut node_selector = home.node_selector.clone().unwrap_or_default();
    node_selector.retain(|key, _| !is_virtual_only(key, shape));
    node_selector.extend(shape.selector.clone());

    let mut affinity = home.affinity.clone().unwrap_or_default();
    let mut nodes = affinity.node_affinity.take().unwrap_or_default();
    nodes.required_during_scheduling_ignored_during_execution = non_empty(required_terms(home, shape, node_labels))
        .map(|node_selector_terms| NodeSelector { node_selector_terms });
    let mut preferred = nodes.preferred_during_scheduling_ignored_during_execution.unwrap_or_default();
    preferred.retain_mut(|preferred| strip_virtual(&mut preferred.preference, shape));
    nodes.preferred_during_scheduling_ignored_during_execution = non_empty(preferred);
    affinity.node_affinity = Some(nodes).filter(|nodes| *nodes != Default::default());
    if let Some(pods) = &mut affinity.pod_affinity {
        pod_terms(
            &mut pods.required_during_scheduling_ignored_during_execution,
            &mut pods.preferred_during_scheduling_ignored_during_execution,
            shape,
            owner,
        );
    }
    if let Some(pods) = &mut affinity.pod_anti_affinity {
        pod_terms(
            &mut pods.required_during_scheduling_ignored_during_execution,
            &mut pods.preferred_during_scheduling_ignored_during_execution,
            shape,
            owner,
        );
    }

    let spread = home
        .topology_spread_constraints
        .iter()
        .flatten()
        .filter(|spread| is_real_topology(&spread.topology_key, shape));
    PodSpec {
        node_selector: Some(node_selector).filter(|selector| !selector.is_empty()),
        affinity: Some(affinity).filter(|affinity| *affinity != Affinity::default()),
        tolerations: non_empty(
            home.tolerations
                .iter()
                .flatten()
                .filter(|toleration| travels(toleration, shape))
                .chain(&shape.tolerations)
                .cloned()
                .collect(),
        ),
        topology_spread_constraints: non_empty(spread.map(unmerged).collect()),
        ..PodSpec::default()
    }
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

fn is_about_outages(toleration: &Toleration) -> bool {
    matches!(toleration.key.as_deref(), Some("node.kubernetes.io/not-ready" | "node.kubernetes.io/unreachable"))
}

/// The home pod's tolerations, if any must be lengthened to outlast an outage of this many seconds.
pub fn outlasting(home: &PodSpec, seconds: i64) -> Option<Vec<Toleration>> {
    let mut tolerations = home.tolerations.clone()?;
    tolerations.iter_mut().filter(|toleration| is_about_outages(toleration)).for_each(|toleration| {
        toleration.toleration_seconds = toleration.toleration_seconds.map(|own| own.max(seconds))
    });
    (home.tolerations.as_ref() != Some(&tolerations)).then_some(tolerations)
}

fn travels(toleration: &Toleration, shape: &Shape) -> bool {
    let key = toleration.key.as_deref().unwrap_or_default();
    // At home these say how long to wait for the whole peer. The peer adds its own for its nodes.
    !is_about_outages(toleration) && !is_our_key(key) && !shape.extras.taints.iter().any(|taint| taint.key == key)
}

fn is_real_topology(key: &str, shape: &Shape) -> bool {
    key == HOSTNAME || !is_virtual_only(key, shape)
}

/// Removes what only chose the virtual node, and tells whether anything is left.
fn strip_virtual(term: &mut NodeSelectorTerm, shape: &Shape) -> bool {
    term.match_fields = None;
    term.match_expressions = non_empty(
        term.match_expressions.take().into_iter().flatten().filter(|rule| !is_virtual_only(&rule.key, shape)).collect(),
    );
    term.match_expressions.is_some()
}

fn required_terms(home: &PodSpec, shape: &Shape, node_labels: &Labels) -> Vec<NodeSelectorTerm> {
    let mut terms = selector::required_terms(home).cloned().unwrap_or_default();
    // Terms are alternatives. One that did not choose this virtual node must not widen the choice abroad.
    if terms.iter().any(|term| selector::term_matches(term, &shape.name, node_labels)) {
        terms.retain(|term| selector::term_matches(term, &shape.name, node_labels));
    }
    if !terms.iter_mut().all(|term| strip_virtual(term, shape)) || terms.is_empty() {
        terms = vec![NodeSelectorTerm::default()];
    }
    // A node is outside another pool if any one of that pool's labels differs.
    let may_overlap =
        |other: &&Labels| other.iter().all(|(key, value)| shape.selector.get(key).is_none_or(|ours| ours == value));
    for other in shape.excluded.iter().filter(may_overlap) {
        let differing = |term: &NodeSelectorTerm, (key, value): (&String, &String)| {
            let mut term = term.clone();
            term.match_expressions.get_or_insert_default().push(NodeSelectorRequirement {
                key: key.clone(),
                operator: "NotIn".to_owned(),
                values: Some(vec![value.clone()]),
            });
            term
        };
        terms = terms.iter().flat_map(|term| other.iter().map(|label| differing(term, label))).collect();
    }
    terms.retain(|term| term.match_expressions.is_some());
    terms
}

fn pod_terms(
    required: &mut Option<Vec<PodAffinityTerm>>,
    preferred: &mut Option<Vec<WeightedPodAffinityTerm>>,
    shape: &Shape,
    owner: &Owner,
) {
    let translate = |term: &mut PodAffinityTerm| {
        (term.match_label_keys, term.mismatch_label_keys) = (None, None);
        term.namespaces
            .iter_mut()
            .flatten()
            .filter(|name| **name == owner.namespace)
            .for_each(|name| name.clone_from(&owner.foreign_namespace));
        is_real_topology(&term.topology_key, shape)
    };
    required.iter_mut().for_each(|terms| terms.retain_mut(translate));
    preferred.iter_mut().for_each(|terms| terms.retain_mut(|weighted| translate(&mut weighted.pod_affinity_term)));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::api::ForeignClusterSpec;
    use crate::api::foreign_cluster::Pool;
    use crate::plan::fixtures::{owner, real_node, seeded, typed};
    use crate::plan::shape::shapes;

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
            assert_eq!(abroad(&required(&home), &Shape::default(), &labels, &owner()), foreign, "{home}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn pods_can_land_on_exactly_their_pools_nodes(
            selectors in prop::collection::vec(prop::collection::btree_map("[a-c]", "[pq]", 1..3), 0..4),
            labels in prop::collection::btree_map("[a-c]", "[pq]", 0..4),
        ) {
            let pools = selectors.into_iter().map(|node_selector| Pool { node_selector, ..Pool::default() }).collect();
            let shapes = shapes("farm", &ForeignClusterSpec { pools, ..ForeignClusterSpec::default() });
            let node = crate::plan::shape::RealNode { labels, ..real_node("one", "{}", "[]", "{}") };
            prop_assert_eq!(shapes.iter().filter(|shape| shape.includes(&node)).count(), 1);
            for shape in &shapes {
                let spec = abroad(&PodSpec::default(), shape, &Labels::new(), &owner());
                prop_assert_eq!(selector::allows_node(&spec, "one", &node.labels), shape.includes(&node));
            }
        }
    }
}
