//! The rules that keep a pod off a virtual node.

use std::cell::OnceCell;

use super::candidate::{Candidate, Purpose};
use super::hosts;
use super::node_info::NodeInfo;
use super::site::Site;
use super::snapshot::{PeerInfo, VirtualNodeInfo};
use crate::account::rights::DEVICES_FLAG;
use crate::api::{Strategy, keys};
use crate::k8s::resources::{Shortfall, format_quantity};
use crate::k8s::selector;
use crate::model::claim::location::{ClaimState, Source};

/// One virtual node that the pod's namespace may use, and all that a rule may know about the two.
pub struct Trial<'t, 'a> {
    pub candidate: &'t Candidate<'a>,
    pub site: &'t Site<'a>,
    pub peer: &'a PeerInfo,
    pub node: &'a VirtualNodeInfo,
    pub room: &'t NodeInfo<'a>,
    pub host: OnceCell<Option<usize>>,
}

impl Trial<'_, '_> {
    pub fn host(&self) -> Option<usize> {
        *self.host.get_or_init(|| self.room.host_for(self.candidate.resident(), |_| true))
    }

    pub fn passes(&self) -> bool {
        FILTERS.iter().all(|(passes, _)| passes(self))
    }

    /// What the first rule that fails says.
    pub fn objection(&self) -> Option<String> {
        FILTERS.iter().find(|(passes, _)| !passes(self)).map(|(_, words)| words(self))
    }

    /// Whether the pod tolerates the node already.
    pub fn is_offered(&self) -> bool {
        let mut ours = self.node.summary.taints.iter().filter(|taint| taint.key == keys::VIRTUAL_NODE);
        ours.all(|taint| selector::lets_in(taint, self.candidate.shape.spec.tolerations.as_deref().unwrap_or_default()))
    }
}

type Filter = (fn(&Trial) -> bool, fn(&Trial) -> String);

/// Each rule, and what to say of a node that fails it. The words are made only if somebody will read them.
const FILTERS: [Filter; 15] = [
    (
        |trial| trial.candidate.shape.obstacles.on(&trial.peer.resource.spec).is_none(),
        |_| "does not allow host namespaces".to_owned(),
    ),
    (|trial| lacking_data(trial).is_none(), |trial| lacking_data(trial).unwrap_or_default()),
    (|trial| lacking_devices(trial).is_none(), |trial| lacking_devices(trial).unwrap_or_default()),
    (has_not_handed_back, |_| "recently could not schedule, or refused, a pod like this".to_owned()),
    (|trial| trial.node.summary.schedulable, |_| "not ready, or cordoned".to_owned()),
    (is_tolerated, |_| "suspended, or has a taint that the pod does not tolerate".to_owned()),
    (is_selected, |_| "does not match the pod's node selector or affinity".to_owned()),
    (has_the_topology, |_| {
        "lacks a label over which the pod must spread or keep together; set it in node.labels".to_owned()
    }),
    (can_be_bound, |_| {
        "needs Spillway to bind the pod, which it cannot for one with its own scheduler or a required rule about a topology other than hosts".to_owned()
    }),
    (has_the_company, |_| "the pods that this one must share a host with run elsewhere".to_owned()),
    (is_within_quota, |_| "its quota for this namespace is used up".to_owned()),
    (|trial| excess(trial).is_none(), |trial| excess(trial).unwrap_or_default()),
    // A fixed capacity may stand for nodes that do not exist yet.
    (|trial| trial.node.spec.is_fixed() || trial.host().is_some(), |trial| trial.room.lack(trial.candidate)),
    (|trial| trial.room.free.covers(&trial.candidate.shape.requests), shortfall),
    (is_open, |_| "has room, and is left to home's scheduler".to_owned()),
];

fn lacking_data(Trial { candidate, peer, .. }: &Trial) -> Option<String> {
    candidate.data.iter().find_map(|(claim, data)| match data.on(peer.name()) {
        None => Some(format!("does not have the data of claim {claim}")),
        Some(Source::SameData(name)) => {
            let status = candidate.rules.offloading.as_ref().and_then(|offloading| offloading.peer_status(peer.name()));
            ClaimState::parse(status.and_then(|status| status.claims.get(name))).fault(claim, name)
        }
        Some(Source::Own | Source::Cache) => None,
    })
}

fn lacking_devices(Trial { candidate, peer, room, .. }: &Trial) -> Option<String> {
    let mut claims = Some(candidate.resident().claims).filter(|claims| !claims.is_empty())?.iter();
    let Some(devices) = room.devices else {
        let account = peer.resource.status.as_ref().and_then(|status| status.account.as_ref());
        let fix = account.map_or("Grant it those rights".to_owned(), |account| {
            format!("There, run: spillway invite {account} {DEVICES_FLAG}")
        });
        return Some(format!("our account may not use resource claims. {fix}"));
    };
    claims.find_map(|claim| devices.missing_class(claim)).map(|class| format!("has no DeviceClass {class}"))
}

fn has_not_handed_back(Trial { candidate, node, .. }: &Trial) -> bool {
    let Candidate { pod, snapshot, .. } = candidate;
    let mut here = snapshot.hand_backs.iter().filter(|(_, from)| **from == node.spec.name);
    !here.any(|(workload, _)| workload.namespace == pod.key.namespace && Some(&*workload.name) == pod.workload())
}

fn is_tolerated(Trial { candidate, node, .. }: &Trial) -> bool {
    let tolerations = candidate.shape.spec.tolerations.as_deref().unwrap_or_default();
    node.summary.taints.iter().all(|taint| taint.key == keys::VIRTUAL_NODE || selector::lets_in(taint, tolerations))
}

fn is_selected(Trial { candidate, node, .. }: &Trial) -> bool {
    selector::allows_node(&candidate.shape.spec, &node.summary.name, &node.summary.labels)
}

fn has_the_topology(Trial { candidate, node, .. }: &Trial) -> bool {
    candidate.has_data_abroad() || !hosts::lacks_topology(&candidate.shape.spec, &node.summary)
}

fn can_be_bound(Trial { candidate, node, .. }: &Trial) -> bool {
    candidate.has_data_abroad()
        || !candidate.needs_our_binding(node)
        || hosts::can_bind(&candidate.shape.spec, &node.summary)
}

fn has_the_company(Trial { candidate, site, room, .. }: &Trial) -> bool {
    let pod = candidate.resident();
    !pod.may_need_company() || room.has_company_for(pod) || !(candidate.has_company || site.has_company_for(pod))
}

/// A smaller pod than the one that was refused may yet fit the quota.
fn is_within_quota(Trial { candidate, site, .. }: &Trial) -> bool {
    let mut beside = site.over_quota.iter().filter(|refused| refused.key.namespace == candidate.pod.key.namespace);
    !beside.any(|refused| candidate.shape.requests.covers(&refused.shape.requests))
}

fn excess(Trial { candidate, site, .. }: &Trial) -> Option<String> {
    let Shortfall { name, wanted, left } = site.allowance(candidate)?.shortfall(&candidate.shape.requests)?;
    let wanted = format_quantity(name, wanted);
    let left = format_quantity(name, left.max(0));
    Some(format!("the pod wants {wanted} {name}, and the namespace's limits leave {left}"))
}

fn shortfall(Trial { candidate, room, .. }: &Trial) -> String {
    let short = candidate.shape.requests.iter().filter(|(name, amount)| *amount > room.free.get(name).max(0));
    let short = short.map(|(name, wanted)| {
        let wanted = format_quantity(name, wanted);
        let free = format_quantity(name, room.free.get(name).max(0));
        format!("wants {wanted} {name}, and {free} is left of its capacity")
    });
    format!("the pod {}", short.collect::<Vec<_>>().join(", and "))
}

/// Whether our choosing the node would change anything.
fn is_open(trial @ Trial { candidate, node, .. }: &Trial) -> bool {
    let must_bind = candidate.needs_our_binding(node);
    match (candidate.purpose, candidate.strategy) {
        (Purpose::Member | Purpose::Move, _) => true,
        (_, Strategy::Manual) => must_bind && trial.is_offered(),
        // Binding would take the choice from home's scheduler, so that gets the first turn.
        (_, Strategy::Anywhere) if must_bind => !candidate.pod.is_gated(),
        _ => must_bind || candidate.pod.is_gated() || !trial.is_offered(),
    }
}
