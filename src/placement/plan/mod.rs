//! Where each waiting pod goes: one pure function of a snapshot, which filters, scores and reserves.
//!
//! # Glossary
//!
//! | Word | Meaning |
//! |---|---|
//! | `Snapshot` | All that one decision may know. |
//! | `Sight` | What the snapshot shows of a peer's nodes and pods, or why it shows nothing. |
//! | `NamespaceRules` | A namespace at home, with its NamespaceOffloading. |
//! | `Site` | Home or one peer, with the room that is left there. A site's index is `HOME`, or its peer's plus one. |
//! | `NodeInfo` | The room on one virtual node. All of home counts as one `NodeInfo` too. |
//! | `Host` | A real node within a `NodeInfo`, or one that an autoscaler would add (a *promised* host). |
//! | `Resident` | A home pod that takes room, because it is on a host or on its way there. |
//! | `Shape` | The parts of a pod's spec that decide where it fits. |
//! | `Candidate` | A pod for which a site is being looked for. |
//! | `Trial` | One candidate paired with one virtual node, to be filtered and scored. |
//! | `Spot` | The virtual node and host on which a candidate fits, with their `Rank`. |
//! | `Packing` | A site with a spot for every member of a group. |
//! | `Misfit` | The member of a group for which a site had no spot. |
//! | `Offer` | The annotation that records where a pod may go. A `Release` writes it, and takes our gate off. |
//! | `Verdict` | What an unbound pod is told, in an Event or by `spillway explain`. |
//! | allowance | What a namespace may still use on a peer under its limits. |
//! | closure | Why a whole site is closed to a pod. |
//! | company | The pods with which a pod's affinity makes it share a host. |
//! | survey | What each node of a site has against a pod, in words. |
//! | tie | A reason why a pod would not work on a peer, which keeps it off that peer. |
//! | turn | A pod's place in the queue: the most important first, and then the oldest. |

mod candidate;
mod decider;
mod displacement;
mod filter;
mod group;
mod hosts;
mod node_info;
#[cfg(test)]
mod property_tests;
mod recall;
pub mod release;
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
use group::Group;
use jiff::Timestamp;
use release::Release;
use serde::{Deserialize, Serialize};
use snapshot::{NamespaceRules, Snapshot};

use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{NamespaceOffloading, Strategy, keys};
use crate::k8s::object::Key;
use crate::model::pod::info::PodInfo;

/// A write to one pod that a decision asks for.
#[derive(Debug, PartialEq)]
pub enum PodChange {
    Release(Box<Release>),
    /// Finishes an offer that asks for our binding.
    Bind(Arc<PodInfo>),
    SetDeletionCost(Arc<PodInfo>, i32),
    Evict(Arc<PodInfo>, Cause),
}

impl PodChange {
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
    pub changes: Vec<Vec<PodChange>>,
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

/// What waits in the queue for a site.
enum Waiting<'a> {
    Pod(&'a Arc<PodInfo>),
    Group(Group<'a>),
}

impl<'a> Waiting<'a> {
    fn turn(&self) -> (i64, Timestamp, &'a Key) {
        match self {
            Self::Pod(pod) => pod.turn(),
            Self::Group(group) => group.turn(),
        }
    }
}

pub fn decide(snapshot: &Snapshot) -> Decision {
    let mut decider = Decider::new(snapshot);
    let (groups, singles) = group::gather(snapshot);
    let mut queue: Vec<_> = singles.into_iter().map(Waiting::Pod).collect();
    for group in groups {
        // A group that has begun on a site comes before all new work, which could otherwise take the rest of its room.
        if group.has_begun() {
            decider.follow(&group);
        } else {
            queue.push(Waiting::Group(group));
        }
    }
    queue.sort_by_cached_key(Waiting::turn);
    for waiting in queue {
        if decider.is_full() {
            break;
        }
        match waiting {
            Waiting::Pod(pod) => decider.place(pod),
            Waiting::Group(group) => decider.place_group(&group),
        }
    }
    decider.recall_tied();
    decider.bring_home();
    decider.update_deletion_costs();
    decider.decision
}

/// Whether the webhook holds a new pod behind this gate until placement has seen it.
pub fn needs_gate(pod: &PodInfo, gate: &str, offloading: Option<Arc<NamespaceOffloading>>) -> bool {
    let rules = NamespaceRules::new(Arc::default(), offloading);
    let is_placed = pod.node.is_none() && !pod.places_itself && rules.selects(pod);
    let is_member =
        pod.membership.as_ref().is_some_and(|membership| !membership.is_detected || rules.spec().groups.detect);
    // Home's scheduler could bind a pod that tolerates every taint to a virtual node before its ties are known.
    let is_special = is_member || pod.shares_devices || is_urgent(pod, &rules) || pod.shape.tolerates_all();
    is_placed && (gate != keys::OVERFLOW_GATE || is_special)
}

/// Whether the pod would preempt at home, and so must first be tried on the peers.
fn is_urgent(pod: &PodInfo, rules: &NamespaceRules) -> bool {
    /// The system's own classes lie above this.
    const HIGHEST_USER_PRIORITY: i32 = 1_000_000_000;
    let spec = rules.spec();
    let is_spared = spec.strategy == Strategy::Overflow && !spec.preempt_at_home;
    is_spared && pod.shape.may_preempt && (1..=HIGHEST_USER_PRIORITY).contains(&pod.shape.priority)
}
