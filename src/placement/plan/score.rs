//! The rules that order the places where a pod fits.

use super::filter::Trial;
use super::node_info::Host;
use crate::k8s::selector;

/// Higher is better. A later score only breaks the ties of those before it.
pub type Rank = [i128; SCORES.len()];

const SCORES: [fn(&Trial) -> i128; 8] = [
    preference,
    |trial| trial.node.spec.priority.into(),
    // Home, which wins a tie, has 1 here.
    |_| 0,
    |trial| host(trial).is_some_and(Host::is_real).into(),
    // Devices and pools are spared for the pods that need them.
    |trial| (wants_devices(trial) || !has_devices(trial)).into(),
    |trial| (wants_devices(trial) || trial.node.spec.pool.is_none()).into(),
    |trial| -spare_devices(trial),
    |trial| trial.room.free.get("cpu"),
];

pub fn rank(trial: &Trial) -> Rank {
    SCORES.map(|score| score(trial))
}

/// The rank of home, given the pod's preference for its node there.
pub fn home(preference: i128) -> Rank {
    let mut rank = Rank::default();
    (rank[0], rank[2]) = (preference, 1);
    rank
}

/// The scores that users state. Only they are worth moving a pod for.
pub fn stated(rank: &Rank) -> [i128; 2] {
    [rank[0], rank[1]]
}

fn preference(Trial { candidate, node, .. }: &Trial) -> i128 {
    selector::preference(&candidate.shape.spec, &node.summary.name, &node.summary.labels)
}

fn host<'t, 'a>(trial: &Trial<'t, 'a>) -> Option<&'t Host<'a>> {
    trial.host().map(|index| &trial.room.hosts[index])
}

fn wants_devices(trial: &Trial) -> bool {
    trial.candidate.resident().wants_devices()
}

fn has_devices(trial: &Trial) -> bool {
    host(trial).map_or_else(|| trial.node.summary.allocatable.devices().next().is_some(), |host| host.has_devices)
}

fn spare_devices(trial: &Trial) -> i128 {
    let requests = &trial.candidate.shape.requests;
    let of_the_whole = || requests.devices().map(|(name, amount)| trial.room.free.get(name) - amount).sum();
    host(trial).map_or_else(of_the_whole, |host| host.spare_devices(trial.candidate.resident()))
}
