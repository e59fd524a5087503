//! Where each waiting pod goes: one pure function of a snapshot, which filters, scores and reserves.

mod candidate;
mod decider;
mod displacement;
mod filter;
mod group;
mod hosts;
pub mod membership;
mod node_info;
pub mod offer;
pub mod pod_info;
#[cfg(test)]
mod property_tests;
mod recall;
pub mod returning;
mod room;
mod score;
mod single;
mod site;
pub mod snapshot;
#[cfg(test)]
mod table_tests;
#[cfg(test)]
mod world;

use std::sync::Arc;

use decider::Decider;
use jiff::Timestamp;
use offer::Release;
use pod_info::PodInfo;
use serde::{Deserialize, Serialize};
use snapshot::{Snapshot, Tenant};

use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{NamespaceOffloading, Strategy, keys};

#[derive(Debug, PartialEq)]
pub enum Change {
    Release(Box<Release>),
    /// Finishes an offer that asks for our binding.
    Bind(Arc<PodInfo>),
    SetDeletionCost(Arc<PodInfo>, i32),
    Evict(Arc<PodInfo>, Cause),
}

impl Change {
    pub fn pod(&self) -> &Arc<PodInfo> {
        match self {
            Self::Release(release) => &release.pod,
            Self::Bind(pod) | Self::SetDeletionCost(pod, _) | Self::Evict(pod, _) => pod,
        }
    }
}

/// Who is told of a verdict, besides whoever asks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notice {
    None,
    Normal,
    Warning,
}

/// What was decided about an unbound pod, and why.
#[derive(Debug, PartialEq)]
pub struct Verdict {
    pub cause: Cause,
    /// What each site has against the pod.
    pub sites: Vec<String>,
    pub notice: Notice,
}

impl Verdict {
    fn new(cause: Cause, notice: Notice) -> Arc<Self> {
        Arc::new(Self { cause, sites: Vec::new(), notice })
    }

    /// For a wait that is routine.
    fn pending(message: impl Into<String>) -> Arc<Self> {
        Self::new(Cause::new(Reason::Pending, message), Notice::None)
    }

    /// All of it in one line, for an Event.
    pub fn in_full(&self) -> Cause {
        let sites = if self.sites.is_empty() { String::new() } else { format!(" {}.", self.sites.join("; ")) };
        Cause::new(self.cause.reason, format!("{}{sites}", self.cause.message))
    }

    pub fn explanation(&self) -> Explanation {
        Explanation {
            reason: self.cause.reason.name().to_owned(),
            message: self.cause.message.clone(),
            sites: self.sites.clone(),
        }
    }
}

/// The answer to `spillway explain`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Explanation {
    pub reason: String,
    pub message: String,
    pub sites: Vec<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Decision {
    /// In each list, the first change must be written before the others are.
    pub changes: Vec<Vec<Change>>,
    pub verdicts: Vec<(Arc<PodInfo>, Arc<Verdict>)>,
    /// The groups that wait for a site.
    pub waiting_groups: usize,
    /// For the next snapshot.
    pub returns: returning::Returns,
    /// It stopped at the most changes, with pods still to be looked at.
    pub is_partial: bool,
    /// Something waits for room, so any change on any site calls for another decision.
    pub watches_room: bool,
    pub wake_at: Option<Timestamp>,
}

pub fn decide(snapshot: &Snapshot) -> Decision {
    let mut decider = Decider::new(snapshot);
    let (groups, singles) = group::gather(snapshot);
    // A group that has begun on a site comes before all new work, which could otherwise take the rest of its room.
    let (begun, new): (Vec<_>, Vec<_>) = groups.into_iter().partition(group::Group::has_begun);
    begun.into_iter().for_each(|group| decider.follow(&group));
    let singles = singles.into_iter().map(|pod| (pod.turn(), Ok(pod)));
    let mut queue: Vec<_> = singles.chain(new.into_iter().map(|group| (group.turn(), Err(group)))).collect();
    queue.sort_by_key(|(turn, _)| *turn);
    for (_, work) in queue {
        if decider.is_full() {
            break;
        }
        match work {
            Ok(pod) => decider.place(pod),
            Err(group) => decider.place_group(&group),
        }
    }
    decider.recall_tied();
    decider.bring_home();
    decider.update_deletion_costs();
    decider.decision
}

/// Whether the webhook holds a new pod behind this gate until placement has seen it.
pub fn needs_gate(pod: &PodInfo, gate: &str, offloading: Option<Arc<NamespaceOffloading>>) -> bool {
    let tenant = Tenant::new(Arc::default(), offloading);
    let is_placed = pod.node.is_none() && !pod.places_itself && tenant.selects(pod);
    let is_member =
        pod.membership.as_ref().is_some_and(|membership| !membership.is_detected || tenant.spec().groups.detect);
    // Home's scheduler could bind a pod that tolerates every taint to a virtual node before its ties are known.
    let is_special = is_member || pod.shares_devices || is_urgent(pod, &tenant) || pod.shape.tolerates_all();
    is_placed && (gate != keys::OVERFLOW_GATE || is_special)
}

/// Whether the pod would preempt at home, and so must first be tried on the peers.
fn is_urgent(pod: &PodInfo, tenant: &Tenant) -> bool {
    /// The system's own classes lie above this.
    const HIGHEST_USER_PRIORITY: i32 = 1_000_000_000;
    let spec = tenant.spec();
    let is_spared = spec.strategy == Strategy::Overflow && !spec.preempt_at_home;
    is_spared && pod.shape.may_preempt && (1..=HIGHEST_USER_PRIORITY).contains(&pod.shape.priority)
}
