//! Shows where a group stands: in its GroupPlacement, to its members, and to its workload.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};

use super::demand::Demand;
use super::{Group, Position};
use crate::api::GroupPlacement;
use crate::api::group_placement::{GroupSpec, GroupState, GroupStatus};
use crate::k8s::object::owner_reference;
use crate::placement::plan::change::Change;
use crate::placement::plan::decider::Decider;
use crate::placement::plan::{GroupVerdict, Notice, Verdict};

/// A GroupPlacement lists what at most this many virtual nodes said.
const MOST_SITES: usize = 100;

impl Group<'_> {
    /// The workload: the group's parent, or else its first member's controller, or else that member.
    fn owner(&self) -> Option<OwnerReference> {
        let recorded = self.stored.and_then(|stored| stored.metadata.owner_references.as_ref()?.first());
        if let Some(info) = self.workload {
            return Some(info.workload.owner.clone());
        }
        // A parent is not read while its group just runs.
        if self.is_detected && recorded.is_some() {
            return recorded.cloned();
        }
        let Some(first) = self.members().min_by_key(|pod| (pod.created, &pod.key)) else { return recorded.cloned() };
        Some(first.member_of.as_deref().cloned().unwrap_or_else(|| owner_reference::<Pod>(&first.key.name, &first.uid)))
    }
}

impl<'a> Decider<'a> {
    pub(super) fn record(&mut self, group: &'a Group<'a>, demand: &Demand<'a>, position: &Position) {
        // The members of a running group have each been told about their own wait.
        if position.state != GroupState::Running {
            self.tell_all(&group.waiting, &position.verdict);
            self.tell_all(&group.reserved, &position.verdict);
        }
        if matches!(position.state, GroupState::Gathering | GroupState::Waiting | GroupState::Reserving) {
            self.decision.waiting_groups += 1;
        }
        let placement = self.placement(group, demand, position);
        self.tell_workload(group, &position.verdict);
        if group.stored.is_none_or(|stored| **stored != placement) {
            self.decision.records.push(placement);
        }
    }

    pub(super) fn tell_workload(&mut self, group: &Group<'a>, verdict: &Arc<Verdict>) {
        if verdict.notice != Notice::None
            && let Some(workload) = group.owner().filter(|owner| owner.kind != "Pod")
        {
            let namespace = group.key.namespace.clone();
            self.decision.group_verdicts.push(GroupVerdict { namespace, workload, verdict: verdict.clone() });
        }
    }

    /// The GroupPlacement as it should be. It is then not deleted at the end of this decision.
    pub(super) fn placement(&mut self, group: &Group<'a>, demand: &Demand, position: &Position) -> GroupPlacement {
        self.recorded.insert(group.key.clone());
        // The API server keeps whole seconds.
        let now = jiff::Timestamp::from_second(self.snapshot.now.as_second()).unwrap_or_default();
        let spec = GroupSpec { group: group.name.to_owned() };
        let mut placement =
            group.stored.map_or_else(|| GroupPlacement::new(&group.key.name, spec), |stored| (**stored).clone());
        placement.metadata.namespace = Some(group.key.namespace.clone());
        placement.metadata.owner_references = group.owner().map(|owner| vec![owner]);
        placement.status = Some(GroupStatus {
            state: position.state,
            since: Some(Time(group.since(position.state).unwrap_or(now))),
            site: position.site.map(|site| self.snapshot.site_name(site).to_owned()),
            members: group.members().count() as u32,
            size: demand.size.map(|size| size as u32),
            has_later_stages: !demand.later_stages.is_empty(),
            reason: position.verdict.cause.reason.name().to_owned(),
            message: position.verdict.cause.message.clone(),
            sites: position.verdict.sites.iter().take(MOST_SITES).cloned().collect(),
            degraded_since: position.is_degraded.then(|| Time(group.degraded_since().unwrap_or(now))),
        });
        placement
    }

    /// Deletes the GroupPlacements whose groups are over.
    pub fn delete_unused_placements(&mut self) {
        let placements = self.snapshot.placements.iter();
        let unused = placements.filter(|(key, _)| !self.recorded.contains(*key));
        let changes = unused.map(|(_, placement)| Change::DeletePlacement(placement.clone())).collect();
        self.write(changes);
    }
}
