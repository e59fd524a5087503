//! Fits pods into room that others of ours would have to leave first.

use std::sync::Arc;

use super::candidate::Candidate;
use super::hosts::Resident;
use super::site::{Packing, Site};
use crate::k8s::resources::Resources;
use crate::model::pod::info::PodInfo;

/// A pod, with its virtual node and its host.
type Placed<'a> = (Resident<'a>, usize, Option<usize>);

impl<'a> Site<'a> {
    /// Packs the members as if the pods that pass the test were gone, and gives the fewest of those that are in the way.
    /// They are still counted in the packing, so nothing else fits into the room that is held.
    pub fn pack_displacing(
        &self,
        members: &[Candidate<'a>],
        may_go: impl Fn(&PodInfo) -> bool,
    ) -> Option<(Packing<'a>, Vec<&'a Arc<PodInfo>>)> {
        let all = self
            .nodes
            .iter()
            .enumerate()
            .flat_map(|(node, room)| room.pods.iter().map(move |(pod, host)| (*pod, node, *host)));
        let mut movable: Vec<Placed> = all.filter(|(resident, ..)| may_go(resident.pod)).collect();
        if movable.is_empty() {
            return None;
        }
        let mut emptied = self.clone();
        for placed in &movable {
            emptied.shift(placed, 1);
        }
        let mut packing = emptied.pack(members).ok()?;
        let mut wanted = Resources::default();
        for member in members {
            wanted.add(&member.shape.requests);
        }
        // The most important are the first to be spared, and one that is leaving anyway is the last.
        movable.sort_by_key(|(resident, ..)| (resident.pod.is_deleting, resident.pod.turn()));
        movable.retain(|placed| {
            let is_in_the_way = packing.is_in_the_way(placed, &wanted, &members[0]);
            if !is_in_the_way {
                packing.site.shift(placed, -1);
            }
            is_in_the_way
        });
        for placed in &movable {
            packing.site.shift(placed, -1);
        }
        for host in packing.site.nodes.iter_mut().flat_map(|node| &mut node.hosts) {
            host.displaced = None;
        }
        (!movable.is_empty()).then(|| (packing, movable.into_iter().map(|(resident, ..)| resident.pod).collect()))
    }

    /// Frees a pod's room with the sign 1, and takes it again with -1.
    fn shift(&mut self, (resident, node, host): &Placed<'a>, sign: i128) {
        let requests = &resident.pod.shape.requests;
        let node = &mut self.nodes[*node];
        node.free.adjust(requests, sign);
        if let Some(host) = host.map(|host| &mut node.hosts[host]) {
            host.free.adjust(requests, sign);
            host.displaced.get_or_insert_default().adjust(requests, sign);
        }
        if let Some(allowance) = self.allowances.get_mut(resident.pod.key.namespace.as_str()) {
            allowance.adjust_named(requests, sign);
        }
    }
}

impl Packing<'_> {
    fn is_in_the_way(&self, (resident, node, host): &Placed, wanted: &Resources, member: &Candidate) -> bool {
        let pod = resident.pod;
        let room = &self.site.nodes[*node];
        let contested = || pod.shape.requests.iter().filter(|(name, amount)| *amount > 0 && wanted.get(name) > 0);
        let overfills = |free: &Resources| contested().any(|(name, amount)| amount > free.get(name));
        let mut spots = self.spots.iter().filter(|spot| spot.node == *node).peekable();
        let allowance = self.site.allowance(member).filter(|_| pod.key.namespace == member.pod.key.namespace);
        allowance.is_some_and(|left| contested().any(|(name, amount)| left.contains(name) && amount > left.get(name)))
            || (spots.peek().is_some() && overfills(&room.free))
            || host.is_some_and(|host| spots.any(|spot| spot.host == Some(host)) && overfills(&room.hosts[host].free))
    }
}
