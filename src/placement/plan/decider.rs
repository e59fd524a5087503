//! The state of one decision, and the steps that single pods and groups share.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::candidate::Candidate;
use super::release::Release;
use super::room::HOME;
use super::site::{Site, Spot, best};
use super::snapshot::{Access, Sight, Snapshot, VirtualNodeInfo};
use super::{Decision, Notice, PodChange, Verdict, room};
use crate::api::Strategy;
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::model::pod::info::{PodInfo, Shape};
use crate::model::pod::offer::TIMEOUT;
use crate::model::pod::offer::{Offer, PlacedGroup};
use crate::ties::plan::Certainty;

/// How long a pod waits for a namespace or a claim that was applied along with it.
pub const SET_UP_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);
/// A binding that has not shown by then was lost, as to a restart.
const BINDING_TIMEOUT: SignedDuration = SignedDuration::from_secs(2);
/// The deletion cost of a pod on a peer lies at least this far below that of one at home, at the default priority.
const COST_OF_HOME: i32 = 100;

/// What pods that fit alike share: their shape, namespace and template, and whether they are gated.
pub type Template<'a> = (*const Shape, &'a str, &'a str, bool);

pub struct Decider<'a> {
    pub snapshot: &'a Snapshot,
    /// Counted when the first pod needs room.
    sites: Vec<Site<'a>>,
    /// Room only shrinks during a decision, so what one pod of a template was told holds for the rest.
    pub misfits: HashMap<Template<'a>, Arc<Verdict>>,
    evicted: HashSet<&'a str>,
    changes: usize,
    pub decision: Decision,
}

impl<'a> Decider<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        Self {
            snapshot,
            sites: Vec::new(),
            misfits: HashMap::new(),
            evicted: HashSet::new(),
            changes: 0,
            decision: Decision::default(),
        }
    }

    pub fn sites(&mut self) -> &mut Vec<Site<'a>> {
        if self.sites.is_empty() {
            self.sites = room::sites(self.snapshot);
        }
        &mut self.sites
    }

    pub fn is_full(&mut self) -> bool {
        self.decision.is_partial |= self.changes >= self.snapshot.most_changes;
        self.decision.is_partial
    }

    /// Whether this much time has passed. If not, asks to be woken then.
    pub fn has_passed(&mut self, since: Timestamp, span: SignedDuration) -> bool {
        let Ok(moment) = since.checked_add(span) else { return false };
        if moment > self.snapshot.now {
            self.decision.wake_at = Some(self.decision.wake_at.map_or(moment, |earlier| earlier.min(moment)));
        }
        moment <= self.snapshot.now
    }

    pub fn commit(&mut self, changes: Vec<PodChange>) {
        self.changes += changes.len();
        self.decision.changes.extend(Some(changes).filter(|changes| !changes.is_empty()));
    }

    pub fn tell(&mut self, pod: &Arc<PodInfo>, verdict: &Arc<Verdict>) {
        self.decision.verdicts.push((pod.clone(), verdict.clone()));
    }

    /// Leaves the pod to home's scheduler, or if it `is_remote` to wait for an offer.
    pub fn pass_over(&mut self, pod: &Arc<PodInfo>, is_remote: bool, verdict: &Arc<Verdict>) {
        if pod.is_gated() {
            let release = Release { is_remote, avoided_peers: self.avoided_peers(pod), ..Release::plain(pod) };
            self.commit(vec![PodChange::Release(Box::new(release))]);
        }
        self.tell(pod, verdict);
    }

    /// The peers that a pod is kept off, if their taint does not see to that.
    fn avoided_peers(&self, pod: &PodInfo) -> Vec<String> {
        if !pod.shape.tolerates_all() {
            return Vec::new();
        }
        let peers = self.snapshot.peers.iter().enumerate();
        let tied = peers.filter(|(index, _)| self.snapshot.tie(pod, *index).is_some());
        tied.map(|(_, peer)| peer.name().to_owned()).collect()
    }

    /// Tells a pod that cannot leave why. That is no fault for as long as home has room.
    pub fn keep_home(&mut self, candidate: &Candidate, why: Cause) {
        let pod = candidate.pod;
        let notice = match candidate.strategy {
            _ if pod.is_unschedulable => Notice::Warning,
            Strategy::Remote | Strategy::Anywhere if pod.is_gated() && why.reason == Reason::TiedToHome => {
                Notice::Warning
            }
            Strategy::Remote | Strategy::Anywhere if pod.is_gated() => Notice::Normal,
            _ => Notice::None,
        };
        self.pass_over(pod, false, &Verdict::new(why, notice));
    }

    /// The verdict on a pod with a claim that does not exist. Our gate keeps the scheduler from saying so.
    pub fn missing_claim(&mut self, pod: &PodInfo, cause: Cause) -> Arc<Verdict> {
        let is_due = pod.is_gated() && self.has_passed(pod.created, SET_UP_TIMEOUT);
        Verdict::new(cause, if is_due { Notice::Warning } else { Notice::None })
    }

    /// A pod's resource claims are made just after it.
    pub fn await_device_claims(&mut self, candidate: &Candidate) -> Option<Arc<Verdict>> {
        self.decision.watches_room |= candidate.lacks_device_claims();
        let is_early = candidate.lacks_device_claims() && !self.has_passed(candidate.pod.created, SET_UP_TIMEOUT);
        is_early.then(|| {
            Verdict::pending(format!("Waiting a moment for the resource claims of {}.", candidate.pod.key.name))
        })
    }

    /// Why the pod must wait before any peer is chosen, if it must. One that is passed over now might be the best.
    pub fn delay(&mut self, candidate: &Candidate<'a>) -> Option<Arc<Verdict>> {
        let snapshot = self.snapshot;
        let awaits_proof =
            |index| snapshot.tie(candidate.pod, index).is_some_and(|tie| tie.certainty == Certainty::Pending);
        let mut peers = snapshot.peers.iter().enumerate().zip(candidate.access());
        let ((_, unsettled), _) = peers.find(|((index, peer), access)| match access {
            Access::Pending => !self.has_passed(candidate.pod.created, SET_UP_TIMEOUT),
            Access::Open => matches!(peer.sight, Sight::Reading) || awaits_proof(*index),
            Access::Closed(_) | Access::Unselected(_) => false,
        })?;
        self.decision.watches_room = true;
        Some(Verdict::pending(format!("Waiting a moment for {} to be set up, read and tested.", unsettled.name())))
    }

    /// Why the pod must wait for home's autoscaler, if it must.
    pub fn overflow_delay(&mut self, candidate: &Candidate) -> Option<Arc<Verdict>> {
        let seconds = candidate
            .rules
            .spec()
            .overflow_after_seconds
            .filter(|seconds| *seconds > 0 && candidate.strategy == Strategy::Overflow)?;
        // A pod's time of creation is rounded down to the second.
        let is_over = self.has_passed(candidate.pod.created, SignedDuration::from_secs(seconds.saturating_add(1)));
        let message =
            format!("Home gets {seconds} s to make room before a peer is tried, as overflowAfterSeconds says.");
        (!is_over).then(|| Verdict::new(Cause::new(Reason::OverflowDelayed, message), Notice::Normal))
    }

    pub fn find_company(&mut self, candidate: &mut Candidate<'a>) {
        let pod = candidate.resident();
        candidate.has_company = pod.may_need_company() && self.sites().iter().any(|site| site.has_company_for(pod));
    }

    /// The best spot on any peer, with the index of its site.
    pub fn spot_abroad(&mut self, candidate: &Candidate<'a>) -> Option<(usize, Spot)> {
        let peers = self.sites().iter().enumerate().skip(HOME + 1).filter(|(_, site)| site.concerns(candidate));
        best(peers.filter_map(|(index, site)| Some((index, site.spot_for(candidate)?))), |(_, spot)| spot.rank)
    }

    /// The sites to speak of. Peers that the namespace does not use are among them only if it uses none.
    pub fn sites_to_survey(&mut self, candidate: &Candidate) -> Vec<usize> {
        let sites = self.sites();
        let uses_none = !sites.iter().skip(HOME + 1).any(|site| site.concerns(candidate));
        (0..sites.len()).filter(|index| sites[*index].concerns(candidate) || (uses_none && *index != HOME)).collect()
    }

    /// The change that sends the pod to a spot whose room has been taken.
    pub fn offer(
        &mut self,
        candidate: &Candidate<'a>,
        (site, spot): (usize, Spot),
        group: Option<PlacedGroup>,
    ) -> PodChange {
        let Candidate { pod, strategy, .. } = candidate;
        let at = self.snapshot.now;
        let room = &self.sites()[site].nodes[spot.node];
        let shown = room.shown;
        let host = spot.host.map(|host| &room.hosts[host]).filter(|host| host.is_real());
        let is_manual = *strategy == Strategy::Manual;
        let owns_cost = shown.is_some()
            && !is_manual
            && (pod.deletion_cost.is_none() || pod.offer.as_ref().is_some_and(|old| old.owns_cost));
        let offer = Offer {
            pod: pod.uid.clone(),
            at,
            node: shown.map(|node| node.spec.name.as_str().into()),
            host: host.map(|host| host.node.name.as_str().into()),
            steer: shown.is_some()
                && host.is_some()
                && (group.is_some() || room.hosts.iter().any(|host| host.has_devices)),
            bind: shown.is_some_and(|node| candidate.needs_our_binding(node)),
            owns_cost,
            untied: shown.is_some() && !is_manual,
            manual: is_manual,
            group: group.map(Box::new),
        };
        self.tell(pod, &on_its_way(&offer));
        // Under Anywhere the pod may yet stay home, so its cost is set once it is bound.
        let priced = shown.filter(|_| owns_cost && *strategy != Strategy::Anywhere);
        PodChange::Release(Box::new(Release {
            pod: (*pod).clone(),
            offer: Some(offer),
            is_remote: shown.is_some() && *strategy == Strategy::Remote,
            is_manual,
            avoided_peers: self.avoided_peers(pod),
            deletion_cost: priced.map(|node| self.deletion_cost(node, *strategy)),
        }))
    }

    /// Looks after a pod whose offer stands.
    pub fn await_binding(&mut self, pod: &Arc<PodInfo>, offer: &Offer) {
        let is_free = pod.gates.is_empty() && !self.snapshot.paused.contains(&pod.uid);
        if offer.bind && is_free && self.has_passed(offer.at, BINDING_TIMEOUT) {
            self.commit(vec![PodChange::Bind(pod.clone())]);
        }
        // The next node is tried as soon as this offer ends.
        self.has_passed(offer.at, TIMEOUT);
        self.decision.watches_room = true;
        self.tell(pod, &on_its_way(offer));
    }

    /// Evicts this home's pods of lower priority from one peer, and holds their room. Gives the verdict if that helps.
    pub fn preempt(&mut self, members: &[Candidate<'a>], sites: &[usize]) -> Option<Arc<Verdict>> {
        let first = members.first()?;
        let paused = &self.snapshot.paused;
        let priority = members.iter().map(|member| member.shape.priority).min().filter(|_| first.shape.may_preempt)?;
        let group = first.pod.membership.as_ref().map(|own| (&first.pod.key.namespace, &own.group));
        let is_fellow = |pod: &PodInfo| {
            group.is_some() && pod.membership.as_ref().map(|own| (&pod.key.namespace, &own.group)) == group
        };
        let may_go = |pod: &PodInfo| {
            pod.node.is_some() && pod.shape.priority < priority && !paused.contains(&pod.uid) && !is_fellow(pod)
        };
        let all = self.sites();
        let options = sites
            .iter()
            .filter(|site| **site != HOME)
            .filter_map(|site| Some((*site, all[*site].pack_displacing(members, may_go)?)));
        let (site, (packing, victims)) = options.min_by_key(|(_, (packing, victims))| {
            let staying = victims.iter().filter(|victim| !victim.is_deleting);
            (
                staying.clone().map(|victim| victim.shape.priority).max(),
                staying.count(),
                std::cmp::Reverse(packing.rank),
            )
        })?;
        let peer = packing.site.name();
        all[site] = packing.site;
        let why = Cause::new(
            Reason::Preempted,
            format!("Evicted from {peer} to make room for {}, whose priority is higher.", first.pod.key),
        );
        for victim in victims {
            if !victim.is_deleting && self.evicted.insert(&victim.uid) {
                self.commit(vec![PodChange::Evict(victim.clone(), why.clone())]);
            }
        }
        let message = format!("No site has room, so pods of lower priority are leaving {peer}.");
        Some(Verdict::new(Cause::new(Reason::Preempting, message), Notice::Normal))
    }

    fn deletion_cost(&self, node: &VirtualNodeInfo, strategy: Strategy) -> i32 {
        let priorities = self.snapshot.peers.iter().flat_map(|peer| &peer.nodes).map(|node| node.spec.priority);
        let home = if strategy == Strategy::Anywhere {
            0
        } else {
            COST_OF_HOME.max(priorities.max().unwrap_or(0).saturating_add(1))
        };
        node.spec.priority.saturating_sub(home)
    }

    /// Keeps the costs that we set in step with the priorities, so that the dearest place empties first.
    pub fn update_deletion_costs(&mut self) {
        let snapshot = self.snapshot;
        let mut costs = HashMap::new();
        for pod in snapshot
            .pods
            .iter()
            .filter(|pod| pod.is_of_replica_set && pod.offer.as_ref().is_some_and(|offer| offer.owns_cost))
        {
            let Some(node) = pod.node.as_deref().filter(|_| !pod.is_deleting && !snapshot.paused.contains(&pod.uid))
            else {
                continue;
            };
            let cost = *costs.entry((node, &pod.key.namespace)).or_insert_with(|| {
                let (peer, node) = snapshot.locate(node)?;
                Some(self.deletion_cost(
                    &snapshot.peers[peer].nodes[node],
                    snapshot.rules_for(pod).offloading.as_ref()?.spec.strategy,
                ))
            });
            if let Some(cost) = cost.filter(|cost| *cost != pod.deletion_cost.unwrap_or(0) && !self.is_full()) {
                self.commit(vec![PodChange::SetDeletionCost(pod.clone(), cost)]);
            }
        }
    }
}

fn on_its_way(offer: &Offer) -> Arc<Verdict> {
    let message = format!(
        "Room is kept on {}, and the pod is about to be bound.",
        offer.node.as_deref().unwrap_or("a node at home")
    );
    Verdict::new(Cause::new(Reason::Offered, message), Notice::None)
}
