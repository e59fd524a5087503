//! The rules that order the virtual nodes on which a pod fits.

use super::Trial;
use crate::k8s::selector;

/// Higher is better. A later score only breaks the ties of those before it.
pub(super) const SCORES: [fn(&Trial) -> i128; 4] = [
    preference,
    // Pools are spared for the pods that need them.
    |trial| trial.node.spec.pool.is_none().into(),
    |trial| trial.node.free.get("cpu"),
    |trial| trial.node.free.get("pods"),
];

/// The weights of the pod's preferred node affinity that the node satisfies.
fn preference(Trial { candidate, node, .. }: &Trial) -> i128 {
    let affinity = candidate.spec.affinity.iter().flat_map(|affinity| &affinity.node_affinity);
    let terms = affinity.flat_map(|affinity| &affinity.preferred_during_scheduling_ignored_during_execution).flatten();
    let satisfied =
        terms.filter(|term| selector::term_matches(&term.preference, &node.summary.name, &node.summary.labels));
    satisfied.map(|term| i128::from(term.weight)).sum()
}
