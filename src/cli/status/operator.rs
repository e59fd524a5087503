//! Finds out whether an operator runs. Without one, all that the custom resources say is out of date.

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;

use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Error};
use crate::model::lease::{LEASE_DURATION, RENEW_PERIOD};

/// A standby takes a released Lease within this time.
const HANDOVER: std::time::Duration = std::time::Duration::from_secs(1);

/// `status` ends with this error, which has an exit code of its own.
#[derive(Debug, thiserror::Error)]
#[error(
    "no operator runs in {namespace}, so nothing is offloaded and the state shown is out of date. See: kubectl -n {namespace} get pods. If it runs elsewhere, pass --operator-namespace"
)]
pub struct NoOperator {
    pub namespace: String,
}

/// Gives `None` to someone who may not read the operator's Leases.
pub async fn is_running(api: &Cluster, namespace: &str) -> Result<Option<bool>, Error> {
    let first = match renewals(api, namespace).await {
        Err(error) if error.code() == Some(403) => return Ok(None),
        other => other?,
    };
    if first.iter().any(|renewed| Timestamp::now().duration_since(*renewed).unsigned_abs() < LEASE_DURATION) {
        return Ok(Some(true));
    }
    // A standby may be about to take over. And this machine's clock may be wrong, so a renewal that is seen counts too.
    tokio::time::sleep(if first.is_empty() { HANDOVER } else { 2 * RENEW_PERIOD }).await;
    Ok(Some(renewals(api, namespace).await?.iter().any(|renewed| !first.contains(renewed))))
}

/// Tells when each Lease that an operator holds was last renewed.
async fn renewals(api: &Cluster, namespace: &str) -> Result<Vec<Timestamp>, Error> {
    let mut leases = api.namespaced::<Lease>(namespace).list().await?;
    leases.retain(|lease| lease.metadata.name().starts_with("spillway-"));
    let specs = leases.into_iter().filter_map(|lease| lease.spec);
    let held = specs.filter(|spec| spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty()));
    Ok(held.filter_map(|spec| Some(spec.renew_time?.0)).collect())
}
