//! *Reprieves* possible victims: puts back on the site every unit (a lone pod, or a whole group) that still fits beside
//! the *members*, the pods that preempt.
//!
//! A *packing* is a site with all members counted on it. A site's *node* is a virtual node, which is then `shown`, or
//! stands for all of home's real nodes. *Pod rules* are host ports, and required affinity, anti-affinity and spread.

use std::collections::HashMap;

use super::budget::{Budget, Disruptions};
use super::unit::{Unit, reprieve_order};
use crate::k8s::resources::Resources;
use crate::model::pod::topology::required_spread;
use crate::placement::plan::candidate::Candidate;
use crate::placement::plan::host_filter::HostFilter;
use crate::placement::plan::node_info::HostId;
use crate::placement::plan::packing::packing_order;
use crate::placement::plan::site::{Packing, PlacedPod, Site};

/// A packing, and the units that must go for it. Those units are not counted on `packing.site`.
pub struct Eviction<'u, 'a> {
    pub packing: Packing<'a>,
    pub units: Vec<&'u Unit<'a>>,
}

/// Puts back the units that can stay, and gives the rest. The caller must have taken all `units` off `packing.site`.
pub fn reprieve<'u, 'a>(
    mut packing: Packing<'a>,
    members: &[Candidate<'a>],
    units: &[&'u Unit<'a>],
    budgets: &[Budget],
) -> Eviction<'u, 'a> {
    let needs = Needs::new(&packing, members);
    let positions: Vec<_> = (0..units.len()).collect();
    let mut victims = Vec::new();
    for position in reprieve_order(units, &positions, &Disruptions::new(budgets)) {
        let unit = units[position];
        let site = &mut packing.site;
        if unit.pods.iter().any(|placed| needs.conflicts_with(site, placed)) {
            victims.push(unit);
            continue;
        }
        unit.add_to(site);
        if unit.pods.iter().any(|placed| needs.is_crowded_by(site, placed)) || needs.is_skewed_by(site, unit) {
            unit.remove_from(site);
            victims.push(unit);
        }
    }
    Eviction { packing, units: victims }
}

/// What the members need of the site.
struct Needs<'m, 'a> {
    /// The members are of one namespace, so any of them tells its limits.
    first: &'m Candidate<'a>,
    /// The members, in the order of packing.
    placed: Vec<PlacedPod<'a>>,
    has_pod_rules: bool,
    in_all: Resources,
    by_node: HashMap<usize, Resources>,
    by_host: HashMap<HostId, Resources>,
}

impl<'m, 'a> Needs<'m, 'a> {
    fn new(packing: &Packing<'a>, members: &'m [Candidate<'a>]) -> Self {
        let mut needs = Self {
            first: &members[0],
            placed: Vec::new(),
            has_pod_rules: members.iter().any(|member| member.shape.has_pod_rules),
            in_all: Resources::default(),
            by_node: HashMap::new(),
            by_host: HashMap::new(),
        };
        for index in packing_order(members) {
            let placed = packing.fits[index].place(&members[index]);
            let requests = &members[index].shape.requests;
            needs.in_all.add(requests);
            needs.by_node.entry(placed.node).or_default().add(requests);
            if let Some(host) = placed.host {
                needs.by_host.entry(host).or_default().add(requests);
            }
            needs.placed.push(placed);
        }
        needs
    }

    /// Whether a pod that is not on the site clashes with a member, over devices, anti-affinity or a host port.
    fn conflicts_with(&self, site: &Site<'a>, other: &PlacedPod<'a>) -> bool {
        if let Some(host) = other.host
            && self.by_host.contains_key(&host)
            && site.nodes[host.node].allocation(other.pod, site.host(host)).is_none()
        {
            return true;
        }
        let conflicts =
            |member: &PlacedPod<'a>| member.host.is_some_and(|host| site.conflicts(member.pod, host, other));
        (self.has_pod_rules || other.pod.info.shape.has_pod_rules) && self.placed.iter().any(conflicts)
    }

    /// Whether a pod that is back on the site overdraws something that the members need.
    fn is_crowded_by(&self, site: &Site<'a>, other: &PlacedPod<'a>) -> bool {
        let pod = other.pod.info;
        let overdraws = |free: &Resources, needed: Option<&Resources>| {
            let is_needed = |name: &str| needed.is_some_and(|needed| needed.get(name) > 0);
            pod.shape.requests.iter().any(|(name, amount)| amount > 0 && is_needed(name) && free.get(name) < 0)
        };
        let node = &site.nodes[other.node];
        let exceeds_limits = pod.key.namespace == self.first.pod.key.namespace
            && site.allowance(self.first).is_some_and(|left| overdraws(&left, Some(&self.in_all)));
        let exceeds_capacity = node.shown.is_some() && overdraws(&node.free, self.by_node.get(&other.node));
        let overfills_host = other.host.is_some_and(|host| overdraws(&site.host(host).free, self.by_host.get(&host)));
        exceeds_limits || exceeds_capacity || overfills_host
    }

    /// Whether a unit that is back on the site breaks a member's spread. Skew depends on the order in which pods come, so
    /// the members are placed again.
    fn is_skewed_by(&self, site: &mut Site<'a>, unit: &Unit<'a>) -> bool {
        let counts_unit = |member: &PlacedPod<'a>| {
            let mut constraints = required_spread(&member.pod.info.shape.spec);
            constraints.any(|spread| unit.pods.iter().any(|other| member.pod.spread_counts(spread, other.pod)))
        };
        if !self.has_pod_rules || !self.placed.iter().any(counts_unit) {
            return false;
        }
        for member in self.placed.iter().rev() {
            site.remove_pod(member);
        }
        let mut is_skewed = false;
        for member in &self.placed {
            if !is_skewed && let Some(host) = member.host {
                is_skewed = !HostFilter::new(site, host.node, member.pod).allows(host.host);
            }
            site.add_pod(*member);
        }
        is_skewed
    }
}
