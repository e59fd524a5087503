//! The rules that keep a pod off a virtual node.

use super::Trial;
use crate::api::keys;
use crate::k8s::selector;
use crate::storage::plan::Site;

type Passes = fn(&Trial) -> bool;

/// Each rule, and what an Event says of a node that fails it. Only the first failure is told.
const FILTERS: [(Passes, &str); 10] = [
    (|trial| trial.candidate.pod.obstacle(trial.peer).is_none(), "does not allow host namespaces"),
    (has_the_data, "does not have the pod's data"),
    (|trial| !trial.has_handed_back, "recently could not schedule, or refused, a pod like this"),
    (|trial| trial.node.summary.schedulable, "not ready, or cordoned"),
    (is_tolerated, "suspended, or has a taint that the pod does not tolerate"),
    (is_selected, "does not match the pod's node selector or affinity"),
    (has_the_topology, "lacks a label over which the pod must spread or keep together; set it in node.labels"),
    (
        can_be_bound,
        "cannot combine the pod's rule about hosts with its own scheduler, or with a required rule about another topology",
    ),
    (|trial| trial.node.free.covers(&trial.candidate.pod.requests), "too little is free"),
    (fits_a_real_node, "no single node behind it fits the pod"),
];

pub(super) fn objection(trial: &Trial) -> Option<&'static str> {
    FILTERS.iter().find(|(passes, _)| !passes(trial)).map(|(_, objection)| *objection)
}

fn has_the_data(Trial { candidate, owner, .. }: &Trial) -> bool {
    !candidate.data.iter().any(|site| matches!(site, Site::Peer(holder) if *holder != owner.peer))
}

fn is_tolerated(Trial { candidate, node, .. }: &Trial) -> bool {
    let tolerations = candidate.spec.tolerations.as_deref().unwrap_or_default();
    node.summary.taints.iter().all(|taint| taint.key == keys::VIRTUAL_NODE || selector::lets_in(taint, tolerations))
}

fn is_selected(Trial { candidate, node, .. }: &Trial) -> bool {
    selector::allows_node(candidate.spec, &node.summary.name, &node.summary.labels)
}

/// Whether one real node can take the pod. A fixed capacity passes, since it may stand for nodes that do not exist yet.
fn fits_a_real_node(Trial { candidate, node, .. }: &Trial) -> bool {
    node.spec.is_fixed() || node.host_for(candidate).is_some()
}

fn can_be_bound(Trial { candidate, node, .. }: &Trial) -> bool {
    candidate.has_data_abroad()
        || !node.needs_our_binding(candidate)
        || super::hosts::can_bind(candidate.spec, &node.summary)
}

fn has_the_topology(Trial { candidate, node, .. }: &Trial) -> bool {
    candidate.has_data_abroad() || !super::hosts::lacks_topology(candidate.spec, &node.summary)
}
