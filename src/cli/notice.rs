//! Gives a home notice that its account will be revoked, and waits while it moves out.
//!
//! A notice is a deadline that the peer's admin writes on the account's own namespace, which holds its ServiceAccount.
//! Home's operator reads it there. The account's pods and claims are in other namespaces, its work namespaces.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim, Pod};
use serde_json::json;

use super::accounts::{own_namespace, work_namespaces};
use super::output::{Tone, say};
use super::progress::{Progress, until};
use crate::account;
use crate::api::keys;
use crate::cluster::RUNNING_PODS;
use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Error};

const DEFAULT_LENGTH: Duration = Duration::from_mins(5);
/// A volume can be copied only after its writers have stopped, so the notice outlasts the last pod by this much.
const TIME_TO_START_A_COPY: Duration = Duration::from_mins(1);
const POLL: Duration = Duration::from_secs(2);

/// What the account still has on this cluster, which a notice gives home time to move.
struct Work {
    /// Only unfinished pods that have a node count.
    pods: usize,
    has_volumes: bool,
}

impl Work {
    async fn of(api: &Cluster, account: &str) -> Result<Self, Error> {
        let mut work = Self { pods: 0, has_volumes: false };
        for namespace in work_namespaces(api, account).await? {
            work.pods += api.namespaced::<Pod>(namespace.name()).fields(RUNNING_PODS).list_metadata().await?.len();
            let claims = api.namespaced::<PersistentVolumeClaim>(namespace.name()).labels(keys::HOME).list().await?;
            if claims.iter().any(|claim| claim.spec.as_ref().is_some_and(|spec| spec.volume_name.is_some())) {
                work.has_volumes = true;
            }
        }
        Ok(work)
    }
}

/// Tells when a notice that is given now would end, unless none is needed. An earlier notice is kept if no length is stated.
pub async fn deadline(api: &Cluster, account: &str, length: Option<Duration>) -> Result<Option<Timestamp>> {
    let Some(own) = own_namespace(api, account).await? else { return Ok(None) };
    let work = Work::of(api, account).await?;
    let has_work = work.pods > 0 || work.has_volumes;
    if !has_work || length == Some(Duration::ZERO) || own.label(keys::ACCOUNT) != Some(account) {
        return Ok(None);
    }
    let fresh = Timestamp::now().checked_add(length.unwrap_or(DEFAULT_LENGTH)).context("--notice is too long")?;
    match account::notice_in(&own) {
        Some(earlier) if length.is_none() => Ok(Some(earlier)),
        _ => Ok(Some(fresh)),
    }
}

/// Gives notice if the account has work here, and returns when the notice is over.
pub async fn give(api: &Cluster, account: &str, length: Option<Duration>) -> Result<()> {
    let Some(deadline) = deadline(api, account, length).await? else { return Ok(()) };
    write(api, account, Some(deadline)).await?;
    say(
        Tone::Note,
        &format!(
            "Home has until {deadline:.0} to move its work and fetch its data. If you interrupt this, run it again to finish, or withdraw the notice: spillway invite {account}"
        ),
    );
    await_end(api, account).await
}

/// A notice ends at its deadline, or sooner once home has moved out.
async fn await_end(api: &Cluster, account: &str) -> Result<()> {
    let mut last_pod_seen = Instant::now();
    until(Duration::ZERO, async || {
        tokio::time::sleep(POLL).await;
        let Some(own) = own_namespace(api, account).await? else {
            return Ok(Progress::Done(()));
        };
        let deadline = account::notice_in(&own).context("the notice was withdrawn, so the account stays")?;
        let work = Work::of(api, account).await?;
        Ok(if Timestamp::now() >= deadline {
            Progress::Done(())
        } else if work.pods > 0 {
            last_pod_seen = Instant::now();
            Progress::Waiting(format!("Pods of the account that are left: {}.", work.pods))
        } else if work.has_volumes && last_pod_seen.elapsed() < TIME_TO_START_A_COPY {
            Progress::Waiting("No pod is left. Home has a minute to start copying its volumes.".to_owned())
        } else {
            Progress::Done(())
        })
    })
    .await
}

pub async fn withdraw(api: &Cluster, account: &str) -> Result<()> {
    let own = own_namespace(api, account).await?;
    if own.is_some_and(|own| own.annotation(keys::NOTICE).is_some()) {
        write(api, account, None).await?;
        say(Tone::Note, "The account's notice is withdrawn.");
    }
    Ok(())
}

async fn write(api: &Cluster, account: &str, deadline: Option<Timestamp>) -> Result<(), Error> {
    let value = deadline.map(|deadline| format!("{deadline:.0}"));
    let patch = json!({"metadata": {"annotations": {keys::NOTICE: value}}});
    api.all::<Namespace>().merge(&account::namespace_of(account), None, patch).await?;
    Ok(())
}
