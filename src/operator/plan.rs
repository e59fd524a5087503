//! How replicas divide the work: one Lease per peer, one for placement, and one per replica to show that it lives.
//!
//! No clock is compared with another's. A Lease has expired when we have not seen it change for its duration.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::coordination::v1::LeaseSpec;
use serde::de::IgnoredAny;

use crate::k8s::object::MetaExt;
use crate::k8s::raw::{Projection, Raw, Unreadable};

pub const LEASE_DURATION: Duration = Duration::from_secs(15);
/// A holder that has not renewed for this long stops writing, well before another may start.
pub const RENEW_DEADLINE: Duration = Duration::from_secs(10);
pub const RENEW_PERIOD: Duration = Duration::from_secs(3);
/// How long a busier replica leaves a free Lease to an idler one.
const COURTESY: Duration = Duration::from_secs(1);

pub const PEER_PREFIX: &str = "spillway-peer-";
pub const REPLICA_PREFIX: &str = "spillway-replica-";

/// Operators that are given different home IDs are different homes, each with a decider of its own.
pub fn placement_lease(home_id: &str, cluster_id: &str) -> String {
    if home_id == cluster_id { "spillway-placement".to_owned() } else { format!("spillway-placement-{home_id}") }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LeaseInfo {
    pub uid: String,
    pub version: Option<String>,
    /// Empty once released.
    pub holder: String,
}

impl Projection for LeaseInfo {
    fn read(lease: &Raw) -> Result<Self, Unreadable> {
        let (spec, _) = lease.spec_and_status::<LeaseSpec, IgnoredAny>()?;
        let (uid, version) = (lease.metadata.uid().to_owned(), lease.metadata.resource_version.clone());
        Ok(Self { uid, version, holder: spec.holder_identity.unwrap_or_default() })
    }
}

pub struct Replicas<'a> {
    pub me: &'a str,
    /// The other replicas that we have seen renew lately.
    pub others: Vec<String>,
    /// The holder of each peer's Lease.
    pub holders: BTreeMap<String, String>,
}

impl Replicas<'_> {
    fn load(&self, replica: &str) -> usize {
        self.holders.values().filter(|holder| *holder == replica).count()
    }

    fn least_other_load(&self) -> Option<usize> {
        self.others.iter().map(|other| self.load(other)).min()
    }

    /// For how long the Lease must have been unchanged before we take it.
    pub fn timeout(&self, holder: &str) -> Duration {
        match holder {
            // An earlier process in our own pod, which has ended.
            _ if holder == self.me => Duration::ZERO,
            "" if self.least_other_load().is_some_and(|least| least < self.load(self.me)) => COURTESY,
            "" => Duration::ZERO,
            _ => LEASE_DURATION,
        }
    }

    /// One peer moves at a time, and only if that evens things out.
    pub fn should_hand_over(&self, peer: &str) -> bool {
        let is_settled = self.holders.values().all(|holder| holder == self.me || self.others.contains(holder));
        let last_of_mine = self.holders.iter().rfind(|(_, holder)| *holder == self.me).map(|(name, _)| name.as_str());
        is_settled
            && last_of_mine == Some(peer)
            && self.least_other_load().is_some_and(|least| least + 2 <= self.load(self.me))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::{seeded, typed};

    #[test]
    fn a_held_lease_is_taken_only_after_its_holder_has_stopped() {
        let replicas = Replicas { me: "a", others: vec!["b".into()], holders: typed("{one: a}") };
        assert_eq!(["a", "", "b"].map(|holder| replicas.timeout(holder)), [Duration::ZERO, COURTESY, LEASE_DURATION]);
        assert!(RENEW_DEADLINE < LEASE_DURATION);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn any_division_evens_out_and_then_rests(start in prop::collection::vec(0..3_usize, 0..12)) {
            let replicas = ["a", "b", "c"];
            let mut holders: BTreeMap<_, _> = start.iter().enumerate().map(|(peer, holder)| (peer.to_string(), replicas[*holder].to_owned())).collect();
            let seen_by = |me, holders: &BTreeMap<_, _>| Replicas { me, others: replicas.iter().filter(|other| **other != me).map(ToString::to_string).collect(), holders: holders.clone() };
            let mut moves = 0;
            while let Some(peer) = holders.keys().find(|peer| replicas.iter().any(|me| seen_by(me, &holders).should_hand_over(peer))).cloned() {
                holders.insert(peer.clone(), String::new());
                let taker = replicas.iter().min_by_key(|me| seen_by(me, &holders).timeout("")).unwrap();
                holders.insert(peer, (*taker).to_owned());
                moves += 1;
                prop_assert!(moves <= start.len());
            }
            let loads = replicas.map(|replica| seen_by(replica, &holders).load(replica));
            prop_assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
        }
    }
}
