//! Says on each ForeignCluster that no operator keeps its status any longer.
//!
//! To *mark* a ForeignCluster is to set its Ready condition to Unknown. The last leader does so as it stops, and the
//! chart's hook does so at an uninstall.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::core::ApiResource;
use serde_json::json;

use crate::api::ForeignCluster;
use crate::api::condition::{self, Cause};
use crate::api::reason::Reason;
use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Error};

/// At an uninstall, Helm removes the operator's rights while it stops the replicas. So the chart's hook marks the
/// ForeignClusters earlier, while the replicas still run, and those leave the mark alone for this long.
const TIME_TO_UNINSTALL: Duration = Duration::from_secs(30);
/// How often a mark is written before a conflict counts as a failure.
const ATTEMPTS: u32 = 5;

pub fn stopped() -> Cause {
    Cause::new(Reason::OperatorStopped, "No operator runs, so the peer's state is not known. Start the operator.")
}

pub fn uninstalled() -> Cause {
    Cause::new(Reason::OperatorUninstalled, "Spillway is uninstalled, so the peer's state is not known.")
}

/// Sets the Ready condition to Unknown. The other conditions stay, since the next operator goes on from them.
pub fn mark(conditions: &mut Vec<Condition>, cause: &Cause, generation: Option<i64>, now: Timestamp) {
    conditions.retain(|condition| condition.type_ != condition::READY);
    let ready = Condition {
        type_: condition::READY.to_owned(),
        status: "Unknown".to_owned(),
        reason: cause.reason.name().to_owned(),
        message: cause.message.clone(),
        observed_generation: generation,
        last_transition_time: Time(now),
    };
    conditions.insert(0, ready);
}

/// For how much longer an operator must leave these conditions as they are, after an uninstall marked them.
/// An operator that started after the mark is a new install, and need not wait.
pub fn time_to_leave_alone(conditions: &[Condition], started: Timestamp, now: Timestamp) -> Option<Duration> {
    let ready = condition::find(conditions, condition::READY)?;
    let marked = ready.last_transition_time.0;
    if ready.reason != Reason::OperatorUninstalled || marked < started {
        return None;
    }
    TIME_TO_UNINSTALL.checked_sub(now.duration_since(marked).unsigned_abs())
}

/// Marks every ForeignCluster, and then gives the first error, if there was one.
pub async fn mark_all(api: &Cluster, cause: &Cause) -> Result<(), Error> {
    let peers = api.all::<ForeignCluster>().list_metadata().await?;
    let outcomes = join_all(peers.iter().map(|peer| mark_one(api, peer.name(), cause))).await;
    outcomes.into_iter().collect()
}

/// Marks one ForeignCluster. It is read untyped, since this release may be unable to parse its spec.
async fn mark_one(api: &Cluster, name: &str, cause: &Cause) -> Result<(), Error> {
    let peers = api.dynamic(&ApiResource::erase::<ForeignCluster>(&()), None);
    let mut attempt = 1;
    loop {
        let Some(old) = peers.get(name).await? else { return Ok(()) };
        let mut conditions = condition::readable(&old.data["status"]["conditions"]).unwrap_or_default();
        mark(&mut conditions, cause, old.metadata.generation, Timestamp::now());
        let mut new = old.clone();
        new.data["status"]["conditions"] = json!(conditions);
        match peers.change(Some("status"), &old, &new).await {
            Err(error) if error.is_conflict() && attempt < ATTEMPTS => attempt += 1,
            Err(error) => return Err(error),
            Ok(_) => return Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::at;

    #[test]
    fn only_a_recent_uninstall_holds_an_operator_back() {
        for (cause, started, now, held) in [
            (uninstalled(), 0, 110, Some(20)),
            (uninstalled(), 0, 131, None),
            (uninstalled(), 105, 110, None),
            (stopped(), 0, 110, None),
        ] {
            let mut conditions = Vec::new();
            mark(&mut conditions, &cause, None, at(100));
            assert_eq!(
                time_to_leave_alone(&conditions, at(started), at(now)),
                held.map(Duration::from_secs),
                "{cause}"
            );
        }
    }
}
