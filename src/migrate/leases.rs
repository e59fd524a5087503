//! Before 0.2.0, replicas divided the work by a Lease for each peer, one for placement and one for each replica.
//!
//! During a rolling upgrade such replicas still write, so the leader waits for them to end, and removes their Leases.

use std::time::{Duration, Instant};

use k8s_openapi::api::coordination::v1::Lease;

use crate::k8s::object::MetaExt;
use crate::k8s::{Api, Error};
use crate::model::lease::LEASE_DURATION;

const PREFIXES: [&str; 3] = ["spillway-peer-", "spillway-placement", "spillway-replica-"];
const POLL: Duration = Duration::from_millis(250);

fn is_held(lease: &Lease) -> bool {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).is_some_and(|holder| !holder.is_empty())
}

/// Waits until the old Leases are all released or have stopped being renewed, and then deletes them.
pub async fn remove(api: &Api<Lease>) -> Result<(), Error> {
    let mut seen = Vec::new();
    let mut changed_at = Instant::now();
    loop {
        let mut leases = api.list().await?;
        leases.retain(|lease| PREFIXES.iter().any(|prefix| lease.metadata.name().starts_with(prefix)));
        if leases != seen {
            seen = leases;
            changed_at = Instant::now();
        }
        if !seen.iter().any(is_held) || changed_at.elapsed() > LEASE_DURATION {
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    for lease in seen {
        api.delete(lease.metadata.name(), lease.metadata.uid(), "one leader now does all the work").await?;
    }
    Ok(())
}
