//! Chooses the pods that must leave a site so that others fit, as kube-scheduler does.
//!
//! The pods that may go are taken off a copy of the site, those of the lowest priority first, until the members fit.
//! Each member then gets the host where it does the least harm. Last, every pod that can stay is *reprieved*.
//!
//! The *members* are the pods that need the room, even if there is only one. A *unit* is what is evicted as one: a lone
//! pod, or a whole group. A reprieved unit is put back on the site, and is no victim.
//!
//! An eviction's *harm* is the highest priority among its victims. If that is equal, the number of groups counts, then
//! the number of pods, then the sum of priorities. A *packing* is a site with each member counted on a host, and its
//! *rank* says how good those hosts are for the members.

mod budget;
mod hosts;
mod reprieve;
mod unit;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

pub use budget::{Budget, allows};
use reprieve::Eviction;
use unit::{Harm, Unit};

use super::candidate::Candidate;
use super::score::Rank;
use super::site::{Packing, Site};
use crate::model::pod::info::PodInfo;

/// How often one selection may look at a host, to see whether other hosts would spare a victim.
const MOST_HOST_VISITS: usize = 250_000;

/// Which pods may be evicted.
pub struct Victims<'v> {
    /// Whether a pod may be a victim. It is also called for pods that are being deleted.
    pub may_go: &'v dyn Fn(&PodInfo) -> bool,
    /// The name of the pod's group, which is unique within a namespace.
    pub group_of: &'v dyn Fn(&PodInfo) -> Option<&str>,
    pub budgets: &'v [Budget],
}

pub struct Preemption<'a> {
    /// Where the members go. The victims are still counted on `packing.site`, so that nothing else fits into the room.
    pub packing: Packing<'a>,
    pub victims: Vec<&'a Arc<PodInfo>>,
    pub cost: Cost,
}

/// The cost is lower for the better preemption: the one with less harm or, at equal harm, the higher rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    harm: Harm,
    rank: Reverse<Rank>,
}

/// The pods whose leaving lets all the members fit. This is `None` if there are no such pods, or if none need leave.
pub fn select_victims<'a>(site: &Site<'a>, members: &[Candidate<'a>], victims: &Victims) -> Option<Preemption<'a>> {
    let units = unit::units(site, members, victims);
    if units.is_empty() || members.is_empty() {
        return None;
    }
    let all: Vec<_> = units.iter().collect();
    let mut without_all = Some(without(site, &all).pack(members)?);
    let mut priorities: Vec<_> = units.iter().map(|unit| unit.harm.highest_priority).collect();
    priorities.sort_unstable();
    priorities.dedup();
    for highest in priorities {
        let eligible: Vec<_> = units.iter().filter(|unit| unit.harm.highest_priority <= highest).collect();
        let emptied = without(site, &eligible);
        let packing = if eligible.len() == units.len() { without_all.take() } else { emptied.pack(members) };
        let Some(packing) = packing else { continue };
        let gentle = hosts::pack_with_least_harm(emptied, members, &eligible, victims.budgets);
        for packing in gentle.into_iter().chain([packing]) {
            let eviction = reprieve::reprieve(packing, members, &eligible, victims.budgets);
            let eviction = spare_by_moving(site, members, eviction, victims.budgets);
            if allows(victims.budgets, eviction.units.iter().flat_map(|unit| unit.infos()).map(AsRef::as_ref)) {
                return conclude(eviction);
            }
        }
    }
    None
}

fn without<'a>(site: &Site<'a>, units: &[&Unit<'a>]) -> Site<'a> {
    let gone: HashSet<_> = units.iter().flat_map(|unit| unit.infos()).map(|pod| &*pod.uid).collect();
    let mut site = site.clone();
    site.forget(|pod| gone.contains(&*pod.uid));
    site
}

/// Tries to spare each victim by packing the members again on other hosts. A group that has to go for one member, for
/// example, may leave room for all.
fn spare_by_moving<'u, 'a>(
    site: &Site<'a>,
    members: &[Candidate<'a>],
    mut eviction: Eviction<'u, 'a>,
    budgets: &[Budget],
) -> Eviction<'u, 'a> {
    let attempts = MOST_HOST_VISITS / (members.len() * site.host_count() + site.pods().len()).max(1);
    for spared in eviction.units.clone().into_iter().take(attempts) {
        let others: Vec<_> = eviction.units.iter().copied().filter(|unit| !std::ptr::eq(*unit, spared)).collect();
        if others.len() < eviction.units.len()
            && let Some(packing) = without(site, &others).pack(members)
        {
            eviction = reprieve::reprieve(packing, members, &others, budgets);
        }
    }
    eviction
}

fn conclude<'a>(eviction: Eviction<'_, 'a>) -> Option<Preemption<'a>> {
    let Eviction { mut packing, units } = eviction;
    let mut harm = Harm::default();
    let mut victims = Vec::new();
    for unit in units {
        unit.add_to(&mut packing.site);
        harm.add(unit.harm);
        victims.extend(unit.infos());
    }
    let cost = Cost { harm, rank: Reverse(packing.rank) };
    (!victims.is_empty()).then_some(Preemption { packing, victims, cost })
}
