//! Which *hosts* (real nodes) of one *node* (a virtual node, or all of home) a pod fits on, and why it fits on none.

use std::cmp::Reverse;

use super::node_info::{Admission, Host, HostId, NodeInfo};
use super::pod_view::PodView;
use super::score::HostRank;
use super::site::Site;
use super::topology::PodRules;
use crate::k8s::resources::format_quantity;

/// One pod and the hosts of one node.
pub struct HostFilter<'s, 'a> {
    node: &'s NodeInfo<'a>,
    /// The node's index on its site.
    index: usize,
    pod: PodView<'a>,
    /// Tests a host against the pod's node selector, node affinity and tolerations.
    admission: Admission<'a>,
    /// Tests a host against the rules between this pod and the site's other pods, such as affinity and spread.
    rules: PodRules<'s, 'a>,
}

impl<'s, 'a> HostFilter<'s, 'a> {
    pub fn new(site: &'s Site<'a>, index: usize, pod: PodView<'a>) -> Self {
        let node = &site.nodes[index];
        Self { node, index, pod, admission: Admission::new(node, pod), rules: PodRules::new(site, index, pod) }
    }

    /// Like `new`, but `None` if no host has room for the pod, which saves counting its affinity and spread.
    pub fn if_any_has_room(site: &'s Site<'a>, index: usize, pod: PodView<'a>) -> Option<Self> {
        let has_room = site.nodes[index].hosts.iter().any(|host| host.free.covers(&pod.info.shape.requests));
        has_room.then(|| Self::new(site, index, pod))
    }

    fn id(&self, host: usize) -> HostId {
        HostId { node: self.index, host }
    }

    fn has_room(&self, host: &Host) -> bool {
        host.free.covers(&self.pod.info.shape.requests)
    }

    /// Whether the host passes every test but that for room. `allocation` finds devices for the pod's resource claims.
    pub fn allows(&self, index: usize) -> bool {
        let host = &self.node.hosts[index];
        self.admission.admits(host.node)
            && self.rules.allow(self.id(index))
            && self.node.allocation(self.pod, host).is_some()
    }

    /// The index of the best host that fits the pod and passes `is_allowed`. The first wins among equals.
    pub fn best(&self, is_allowed: impl Fn(&Host) -> bool) -> Option<usize> {
        let wants_devices = self.pod.wants_devices();
        let mut best = None;
        let mut best_rank = None;
        for (index, host) in self.node.hosts.iter().enumerate().filter(|(_, host)| self.has_room(host)) {
            // Ranking is cheaper than filtering, so only a host that would win is filtered.
            let rank = Some(HostRank::new(host, self.pod, &self.admission, wants_devices));
            if rank > best_rank && is_allowed(host) && self.allows(index) {
                best = Some(index);
                best_rank = rank;
            }
        }
        best
    }

    /// Every host that fits the pod and passes `is_allowed`, the best first.
    pub fn all(&self, is_allowed: impl Fn(&Host) -> bool) -> Vec<usize> {
        let hosts = &self.node.hosts;
        let wants_devices = self.pod.wants_devices();
        let fits = |index: &usize| self.has_room(&hosts[*index]) && is_allowed(&hosts[*index]) && self.allows(*index);
        let mut fitting: Vec<_> = (0..hosts.len()).filter(fits).collect();
        fitting.sort_by_cached_key(|index| {
            Reverse(HostRank::new(&hosts[*index], self.pod, &self.admission, wants_devices))
        });
        fitting
    }

    /// Why no host fits the pod.
    pub fn objection(&self) -> String {
        let requests = &self.pod.info.shape.requests;
        let hosts = &self.node.hosts;
        let admitted: Vec<_> = (0..hosts.len()).filter(|index| self.admission.admits(hosts[*index].node)).collect();
        let open = || admitted.iter().map(|index| &hosts[*index]);
        if admitted.is_empty() {
            return "has no ready node that the pod's node selector, affinity and tolerations allow".to_owned();
        }
        let mut shortages = Vec::new();
        for (name, amount) in requests.iter() {
            let most = open().map(|host| host.free.get(name)).max().unwrap_or(0).max(0);
            if amount > most {
                let wanted = format_quantity(name, amount);
                let most = format_quantity(name, most);
                shortages.push(format!("wants {wanted} {name}, and the most that one node has free is {most}"));
            }
        }
        if !shortages.is_empty() {
            return format!("the pod {}", shortages.join(", and "));
        }
        if open().all(|host| self.node.allocation(self.pod, host).is_none()) {
            let wanted: Vec<_> = self.pod.claims.iter().map(ToString::to_string).collect();
            let wanted = wanted.join(" and ");
            let most = open().map(Host::free_devices).max().unwrap_or(0);
            return format!(
                "the pod wants {wanted} as it selects them, and the most devices that one node has free is {most}"
            );
        }
        if !open().any(|host| self.has_room(host)) {
            return format!("no single node has {requests} free at once");
        }
        let missing: Option<Vec<_>> = admitted.iter().map(|index| self.rules.missing_key(self.id(*index))).collect();
        if let Some(keys) = missing {
            return format!("its nodes lack the label {}, over which the pod must spread or keep together", keys[0]);
        }
        let has_port_taken = |host: &Host| host.pods().any(|other| self.pod.shares_port_with(other));
        if open().filter(|host| self.has_room(host)).all(has_port_taken) {
            return "each node with room has one of the pod's host ports in use".to_owned();
        }
        "no node with room keeps the rules of spread, affinity, volumes and shared claims".to_owned()
    }
}
