//! Places the members of a group on one site, and with a size, all of them or none.
//!
//! A group has no object of its own. Its site is that of its members, so writing it on the first one commits the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::candidate::{Candidate, Purpose};
use super::decider::Decider;
use super::room::HOME;
use super::single::{SCHEDULERS_TURN, other_gates};
use super::site::{Packing, best};
use super::snapshot::{NamespaceRules, Snapshot};
use super::{Notice, Verdict};
use crate::api::condition::Cause;
use crate::api::offloading::WhenNoneFits;
use crate::api::reason::Reason;
use crate::api::{Strategy, keys};
use crate::k8s::names::{cut, enumerate};
use crate::k8s::object::Key;
use crate::model::pod::info::PodInfo;
use crate::model::pod::membership::{LARGEST_GROUP, Membership, Size};
use crate::model::pod::offer::{Offer, PlacedGroup};

/// Members come one by one and may differ, so a group that lacks some waits this long after the last for more.
const SETTLING: SignedDuration = SignedDuration::from_secs(3);
/// How long room is kept for members that their controller makes only once the first ones run.
const RESERVATION: SignedDuration = SignedDuration::from_mins(10);
/// After this long, later pods no longer get the room that a group is waiting for.
const PATIENCE: SignedDuration = SignedDuration::from_secs(10);

pub struct Group<'a> {
    name: &'a str,
    rules: &'a NamespaceRules,
    is_detected: bool,
    /// The members that have a site, the oldest first.
    placed: Vec<&'a Arc<PodInfo>>,
    /// The rest, in the same order.
    waiting: Vec<&'a Arc<PodInfo>>,
    /// How many members no strategy places.
    excluded: u32,
}

enum Extent {
    /// The members only keep together.
    Open,
    Sized(u32),
    /// The object that states the size cannot be read, so the members that exist are taken for all.
    Unknown,
}

/// The groups that need attention, and the unbound pods that belong to none.
pub fn gather(snapshot: &Snapshot) -> (Vec<Group<'_>>, Vec<&Arc<PodInfo>>) {
    let mut groups = BTreeMap::new();
    let mut singles = Vec::new();
    for pod in snapshot.pods.iter().filter(|pod| !pod.is_deleting && !pod.is_handed_back) {
        let Some((membership, rules)) = membership(snapshot, pod) else {
            if pod.is_waiting() {
                singles.push(pod);
            }
            continue;
        };
        let Membership { group: name, is_detected, .. } = membership;
        let new =
            || Group { name, rules, is_detected: *is_detected, placed: Vec::new(), waiting: Vec::new(), excluded: 0 };
        let group = groups.entry((&pod.key.namespace, name)).or_insert_with(new);
        if pod.places_itself || !rules.selects(pod) {
            group.excluded += 1;
            if pod.is_waiting() {
                singles.push(pod);
            }
        } else if pod.node.is_some() || pod.nominated.is_some() || record(pod).is_some() {
            group.placed.push(pod);
        } else {
            group.waiting.push(pod);
        }
    }
    let mut groups: Vec<_> =
        groups.into_values().filter(|group| group.has_begun() || !group.waiting.is_empty()).collect();
    for members in groups.iter_mut().flat_map(|group| [&mut group.placed, &mut group.waiting]) {
        members.sort_by_key(|pod| (pod.created, &pod.key));
    }
    (groups, singles)
}

/// `None` if the pod's namespace does not take it for a member. A detected group of one is none.
fn membership<'a>(snapshot: &'a Snapshot, pod: &'a PodInfo) -> Option<(&'a Membership, &'a NamespaceRules)> {
    let membership = pod.membership.as_deref()?;
    let rules = snapshot.rules_for(pod);
    let spec = &rules.offloading.as_ref()?.spec;
    let is_alone = match &membership.size {
        Size::Stated(size) => size == "1",
        Size::Of(parent) => snapshot.sizes.get(parent).is_some_and(|size| *size <= 1),
        Size::Unstated => false,
    };
    (spec.strategy != Strategy::Manual && (!membership.is_detected || (spec.groups.detect && !is_alone)))
        .then_some((membership, rules))
}

fn record(pod: &PodInfo) -> Option<(&Offer, &PlacedGroup)> {
    let offer = pod.offer.as_deref()?;
    Some((offer, offer.group.as_deref()?))
}

impl<'a> Group<'a> {
    pub fn has_begun(&self) -> bool {
        !self.placed.is_empty()
    }

    /// A group is as important as its least important member, and as old as its oldest.
    pub fn turn(&self) -> (i64, Timestamp, &'a Key) {
        let (_, created, key) = self.waiting[0].turn();
        (self.waiting.iter().map(|pod| pod.turn().0).max().unwrap_or(0), created, key)
    }

    fn falls_back_home(&self) -> bool {
        let spec = self.rules.spec();
        spec.strategy != Strategy::Remote
            && spec.groups.when_none_fits.map_or(self.is_detected, |stated| stated == WhenNoneFits::Home)
    }

    /// The error says what is wrong with the stated size.
    fn extent(&self, snapshot: &Snapshot) -> Result<Extent, String> {
        if self.name.is_empty() {
            return Err(format!(
                "The pod has the annotation {} but not the label {}. Add that.",
                keys::GROUP_SIZE,
                keys::GROUP
            ));
        }
        let mut stated = Vec::new();
        let mut unstated = Extent::Open;
        for membership in self.waiting.iter().filter_map(|pod| pod.membership.as_ref()) {
            match &membership.size {
                Size::Stated(size) => stated.push(size.trim().to_owned()),
                Size::Of(parent) if let Some(size) = snapshot.sizes.get(parent) => stated.push(size.to_string()),
                Size::Of(_) => unstated = Extent::Unknown,
                Size::Unstated => {}
            }
        }
        stated.sort_unstable();
        stated.dedup();
        let quoted = || enumerate(stated.iter().map(|size| format!("{:?}", cut(size, 20))));
        match &stated[..] {
            [] => Ok(unstated),
            [size] => match size.parse::<u32>() {
                Ok(size @ 1..=LARGEST_GROUP) => Ok(Extent::Sized(size.saturating_sub(self.excluded).max(1))),
                _ => Err(format!(
                    "The size of group {} is {}. State a whole number from 1 to {LARGEST_GROUP}.",
                    self.name,
                    quoted()
                )),
            },
            _ => Err(format!(
                "The members of group {} disagree on its size: {}. Give them all the same.",
                self.name,
                quoted()
            )),
        }
    }
}

/// The members, and stand-ins like the largest of them for those that do not exist yet.
fn padded<'a>(members: &[Candidate<'a>], count: usize) -> Vec<Candidate<'a>> {
    let largest = members.iter().max_by_key(|member| (member.resident().claims.len(), member.shape.requests.size()));
    members.iter().chain(largest.into_iter().cycle()).take(count).cloned().collect()
}

impl<'a> Decider<'a> {
    fn tell_all(&mut self, pods: &[&Arc<PodInfo>], verdict: &Arc<Verdict>) {
        self.decision.watches_room = true;
        for pod in pods {
            self.tell(pod, verdict);
        }
    }

    /// Gives what keeps any of the pods from being placed now, if something does.
    fn candidates(&mut self, pods: &[&'a Arc<PodInfo>]) -> Result<Vec<Candidate<'a>>, Arc<Verdict>> {
        let candidate = |pod: &&'a Arc<PodInfo>| {
            if self.snapshot.paused.contains(&pod.uid) {
                return Err(Verdict::pending(format!(
                    "The last change to {} failed, and will be tried again.",
                    pod.key.name
                )));
            }
            other_gates(pod).map_or(Ok(()), Err)?;
            let mut candidate =
                Candidate::new(self.snapshot, pod, Purpose::Member).map_err(|cause| self.missing_claim(pod, cause))?;
            self.await_device_claims(&candidate).map_or(Ok(()), Err)?;
            self.find_company(&mut candidate);
            Ok(candidate)
        };
        pods.iter().map(candidate).collect()
    }

    /// Finds a site for a group that has none.
    pub fn place_group(&mut self, group: &Group<'a>) {
        let Err(verdict) = self.try_group(group) else { return };
        let is_hopeless = matches!(verdict.cause.reason, Reason::NoPeerFits | Reason::InvalidGroup);
        if is_hopeless && group.falls_back_home() {
            self.decision.watches_room = true;
            for pod in &group.waiting {
                self.pass_over(pod, false, &verdict);
            }
        } else {
            self.tell_all(&group.waiting, &verdict);
        }
        self.decision.waiting_groups += 1;
    }

    fn try_group(&mut self, group: &Group<'a>) -> Result<(), Arc<Verdict>> {
        let invalid = |message| Verdict::new(Cause::new(Reason::InvalidGroup, message), Notice::Warning);
        let extent = group.extent(self.snapshot).map_err(invalid)?;
        let present = group.waiting.len();
        let size = match extent {
            Extent::Sized(size) => Some(size),
            Extent::Unknown => Some(present as u32),
            Extent::Open => None,
        };
        let may_grow = matches!(extent, Extent::Unknown) || size.is_some_and(|size| present < size as usize);
        if may_grow && !self.has_passed(group.waiting[present - 1].created, SETTLING) {
            return Err(Verdict::pending(format!("Waiting a moment for more members of group {}.", group.name)));
        }
        // Members beyond the size follow in the next decision.
        let members = self.candidates(&group.waiting[..present.min(size.map_or(present, |size| size as usize))])?;
        if members.iter().any(|member| !member.pod.is_gated() && !member.pod.is_unschedulable) {
            return Err(Verdict::pending(SCHEDULERS_TURN));
        }
        let all = padded(&members, size.map_or(present, |size| size as usize));
        let found = self.find_site(group, &all);
        // Members that only keep together need not all fit at once.
        let (chosen, packing) = found.or_else(|none| {
            if size.is_none() && present > 1 { self.find_site(group, &all[..1]).or(Err(none)) } else { Err(none) }
        })?;
        self.sites()[chosen] = packing.site;
        let together = members.len().min(packing.spots.len()) as u32;
        let record =
            PlacedGroup { name: group.name.to_owned(), size, together, cohort: Some(members[0].pod.uid.clone()) };
        let changes = members
            .iter()
            .zip(packing.spots)
            .map(|(member, spot)| self.offer(member, (chosen, spot), Some(record.clone())));
        let changes = changes.collect();
        self.commit(changes);
        self.decision.watches_room = true;
        Ok(())
    }

    fn find_site(
        &mut self,
        group: &Group<'a>,
        members: &[Candidate<'a>],
    ) -> Result<(usize, Packing<'a>), Arc<Verdict>> {
        let first = &members[0];
        let tie = members.iter().find_map(|member| Some((member.pod, member.tie()?)));
        let mut sites = if tie.is_some() { vec![HOME] } else { self.sites_to_survey(first) };
        // Home's scheduler has refused the members that are not gated.
        sites.retain(|site| *site != HOME || members.iter().all(|member| member.pod.is_gated()));
        let mut fitting = Vec::new();
        let mut misfits = Vec::new();
        for site in sites.iter().copied() {
            if site != HOME
                && let Some(wait) =
                    members.iter().find_map(|member| self.delay(member)).or_else(|| self.overflow_delay(first))
            {
                return Err(wait);
            }
            match self.sites()[site].clone().pack(members) {
                Ok(packing) if site == HOME && first.strategy == Strategy::Overflow => return Ok((site, packing)),
                Ok(packing) => fitting.push((site, packing)),
                Err(misfit) => misfits.push(misfit),
            }
        }
        if let Some(found) = best(fitting.into_iter(), |(_, packing)| packing.rank) {
            return Ok(found);
        }
        let mut lines: Vec<_> = misfits.iter().flat_map(|misfit| misfit.survey(members.len())).collect();
        if let Some((pod, tie)) = tie {
            lines.push(format!("peers: {} cannot leave. {}", pod.key.name, tie.message.trim_end_matches('.')));
            self.tell(pod, &Verdict::new(tie, Notice::Warning));
        }
        let message = format!("No site has room for all {} members of group {}.", members.len(), group.name);
        Err(self.make_room(members, &sites, message, lines))
    }

    /// Preempts if that helps. Otherwise, in time, holds the room that pods which end by themselves will leave.
    fn make_room(
        &mut self,
        members: &[Candidate<'a>],
        sites: &[usize],
        message: String,
        lines: Vec<String>,
    ) -> Arc<Verdict> {
        if let Some(preempting) = self.preempt(members, sites) {
            return preempting;
        }
        if self.has_passed(members[0].pod.created, PATIENCE) {
            let all = self.sites();
            let ends = |pod: &PodInfo| pod.shape.runs_once || pod.is_deleting;
            let peers = sites.iter().filter(|site| **site != HOME);
            let options = peers.filter_map(|site| Some((*site, all[*site].pack_displacing(members, ends)?)));
            if let Some((site, (packing, _))) =
                options.min_by_key(|(_, (packing, held))| (held.len(), std::cmp::Reverse(packing.rank)))
            {
                all[site] = packing.site;
            }
        }
        Arc::new(Verdict { cause: Cause::new(Reason::NoPeerFits, message), sites: lines, notice: Notice::Warning })
    }

    /// Sends the rest of a group after its first members, and keeps room for those that are still to come.
    pub fn follow(&mut self, group: &Group<'a>) {
        let first = group.placed.iter().find(|pod| record(pod).is_some()).unwrap_or(&group.placed[0]);
        let node =
            first.node.as_deref().or(first.nominated.as_deref()).or_else(|| first.offer.as_ref()?.node.as_deref());
        let chosen = node.and_then(|node| self.snapshot.locate(node)).map_or(HOME, |(peer, _)| peer + 1);
        for pod in group.placed.iter().filter(|pod| pod.is_unbound()) {
            if let Some(offer) = &pod.offer {
                self.await_binding(pod, offer);
            }
        }
        let size = match group.extent(self.snapshot) {
            Ok(Extent::Sized(size)) => Some(size),
            _ => record(first).and_then(|(_, record)| record.size),
        };
        let mut present = group.placed.len() as u32;
        let coming = present + group.waiting.len() as u32;
        for pod in &group.waiting {
            let record = PlacedGroup {
                name: group.name.to_owned(),
                size,
                together: coming.min(size.unwrap_or(1)),
                // A member that existed at the first decision was left out only by a restart.
                cohort: record(first)
                    .filter(|(offer, record)| pod.created <= offer.at && present < record.together)
                    .and_then(|(_, record)| record.cohort.clone()),
            };
            match self.join(pod, chosen, record) {
                Ok(()) => present += 1,
                Err(verdict) => self.tell_all(&[pod], &verdict),
            }
        }
        let most_seen = group.placed.iter().filter_map(|pod| Some(record(pod)?.1.together)).fold(coming, u32::max);
        let absent = size.filter(|size| most_seen < *size).map_or(0, |size| size - coming);
        if absent > 0 && record(first).is_some_and(|(offer, _)| !self.has_passed(offer.at, RESERVATION)) {
            self.reserve(group, chosen, absent);
        }
    }

    fn join(&mut self, pod: &'a Arc<PodInfo>, site: usize, record: PlacedGroup) -> Result<(), Arc<Verdict>> {
        let members = self.candidates(&[pod])?;
        let member = &members[0];
        let place = self.sites()[site].name();
        if site == HOME && !pod.is_gated() {
            let why = Cause::new(Reason::StaysHome, format!("The other members of group {} are at home.", record.name));
            return Err(Verdict::new(why, if pod.is_unschedulable { Notice::Warning } else { Notice::None }));
        }
        let tie = member.tie().filter(|_| site != HOME);
        let Some(spot) = self.sites()[site].spot_for(member).filter(|_| tie.is_none()) else {
            if site == HOME {
                // Only a pod that home's scheduler sees can make home's autoscaler add a node.
                self.pass_over(pod, false, &Verdict::pending(SCHEDULERS_TURN));
                return Ok(());
            }
            if let Some(wait) = self.delay(member) {
                return Err(wait);
            }
            let message = format!("The pod must join the other members of group {} on {place}.", record.name);
            if let Some(tie) = tie {
                // More room would not help a pod that cannot leave home, so no site is asked to make any.
                return Err(self.make_room(&members, &[], message, vec![tie.message]));
            }
            let lines = self.sites()[site].survey(member);
            return Err(self.make_room(&members, &[site], message, lines));
        };
        self.sites()[site].take(member, spot);
        let change = self.offer(member, (site, spot), Some(record));
        self.commit(vec![change]);
        Ok(())
    }

    fn reserve(&mut self, group: &Group<'a>, site: usize, absent: u32) {
        let largest = group.placed.iter().max_by_key(|pod| pod.shape.requests.size());
        let Some(stand_in) = largest.map(|pod| Candidate::without_claims(self.snapshot, pod, Purpose::Member)) else {
            return;
        };
        let site = &mut self.sites()[site];
        for _ in 0..absent {
            let Some(spot) = site.spot_for(&stand_in) else { break };
            site.take(&stand_in, spot);
        }
    }
}
