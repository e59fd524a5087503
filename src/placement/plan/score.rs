//! The rules that order the places where a pod fits.

use super::filter::Trial;
use super::node_info::Host;
use crate::k8s::selector;

/// The scores that users state. Only they are worth moving a pod for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StatedRank {
    /// The weights of the pod's preferred node affinity that the node satisfies.
    pub preference: i128,
    /// The priority of the peer or pool.
    pub priority: i128,
}

/// How good a place is for a pod. Higher is better, and a later field only breaks the ties of those before it.
///
/// A group's rank is the sum of its members', so a field that says yes or no for one pod is a count.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub stated: StatedRank,
    /// Home wins a tie of the stated scores.
    at_home: i128,
    /// A node that exists is better than one that an autoscaler would add.
    on_real_host: i128,
    /// Nodes with devices are left to the pods that need them.
    spares_devices: i128,
    /// Pools are left to the pods that need devices too.
    spares_pools: i128,
    /// The fewer devices are left over, the higher this is.
    tightness: i128,
    free_cpu: i128,
}

impl Rank {
    pub fn add(&mut self, other: &Self) {
        self.stated.preference += other.stated.preference;
        self.stated.priority += other.stated.priority;
        self.at_home += other.at_home;
        self.on_real_host += other.on_real_host;
        self.spares_devices += other.spares_devices;
        self.spares_pools += other.spares_pools;
        self.tightness += other.tightness;
        self.free_cpu += other.free_cpu;
    }
}

/// The rank of a virtual node.
pub fn rank(trial: &Trial) -> Rank {
    let wants_devices = trial.candidate.resident().wants_devices();
    Rank {
        stated: StatedRank { preference: preference(trial), priority: trial.node.spec.priority.into() },
        at_home: 0,
        on_real_host: host(trial).is_some_and(Host::is_real).into(),
        spares_devices: (wants_devices || !has_devices(trial)).into(),
        spares_pools: (wants_devices || trial.node.spec.pool.is_none()).into(),
        tightness: -spare_devices(trial),
        free_cpu: trial.room.free.get("cpu"),
    }
}

/// The rank of home, given the pod's preference for its node there.
pub fn home(preference: i128) -> Rank {
    Rank { stated: StatedRank { preference, priority: 0 }, at_home: 1, ..Rank::default() }
}

fn preference(Trial { candidate, node, .. }: &Trial) -> i128 {
    selector::preference(&candidate.shape.spec, &node.summary.name, &node.summary.labels)
}

fn host<'t, 'a>(trial: &Trial<'t, 'a>) -> Option<&'t Host<'a>> {
    trial.host().map(|index| &trial.room.hosts[index])
}

fn has_devices(trial: &Trial) -> bool {
    host(trial).map_or_else(|| trial.node.summary.allocatable.devices().next().is_some(), |host| host.has_devices)
}

fn spare_devices(trial: &Trial) -> i128 {
    let requests = &trial.candidate.shape.requests;
    let of_the_whole = || requests.devices().map(|(name, amount)| trial.room.free.get(name) - amount).sum();
    host(trial).map_or_else(of_the_whole, |host| host.spare_devices(trial.candidate.resident()))
}
