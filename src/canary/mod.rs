//! Tests with real pods whether home reaches a peer's pods, and whether the peer enforces NetworkPolicies.
//!
//! The tests run once a strategy may send pods there. What has passed is on record in the ForeignCluster's status,
//! and is not tested again while the cluster and the network settings stay the same.

pub mod plan;
mod trial;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use plan::{Proof, not_tested, proof};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::Instant;
use trial::Trial;
pub use trial::remove_leftovers;

use crate::api::condition::{self, Cause, ConditionStatus, PODS_REACHABLE, POLICIES_ENFORCED};
use crate::api::foreign_cluster::NetworkMode;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, Strategy, keys};
use crate::cluster::{Config, Home, Peer, PeerNodes};
use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Error, Handlers};

/// The pause after a test that did not pass. It doubles each time.
const FIRST_PAUSE: Duration = Duration::from_mins(1);
const LONGEST_PAUSE: Duration = Duration::from_hours(1);
const WRITE_RETRY: Duration = Duration::from_millis(200);

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_api: Cluster,
    pub peer_nodes: Arc<PeerNodes>,
}

/// What a test depends on. After a change in it, a test that did not pass runs again at once.
#[derive(PartialEq)]
struct Circumstances {
    generation: Option<i64>,
    has_path: bool,
}

impl Context {
    pub async fn run(self) {
        let Self { home, peer, .. } = &self;
        let changed = Arc::new(Notify::new());
        let _handlers = Handlers::of(&changed)
            .on(&home.offloadings.changes, |changed, _| changed.notify_one())
            .on(&home.foreign_clusters.changes, |changed, _| changed.notify_one());
        let mut tried = None;
        let mut pause = FIRST_PAUSE;
        let mut retry_at = Instant::now();
        loop {
            let resource = peer.latest();
            let now = Circumstances { generation: resource.metadata.generation, has_path: peer.addressing().has_path };
            let is_asked = resource.metadata.annotation(keys::RETEST).is_some();
            if tried.as_ref() != Some(&now) {
                pause = FIRST_PAUSE;
                retry_at = Instant::now();
            }
            if self.is_ready(&resource) && (is_asked || (retry_at <= Instant::now() && self.is_needed())) {
                tokio::select! {
                    () = self.test(&resource, is_asked) => {}
                    // The result would be out of date.
                    () = peer.until_config(|config| is_superseded(&resource, config)) => {}
                }
                tried = Some(now);
                retry_at = Instant::now() + pause;
                pause = LONGEST_PAUSE.min(2 * pause);
                continue;
            }
            let wake_at = if retry_at > Instant::now() { retry_at } else { Instant::now() + FIRST_PAUSE };
            tokio::time::timeout_at(wake_at, changed.notified()).await.ok();
        }
    }

    /// Whether the status describes this generation of a peer that answers.
    fn is_ready(&self, resource: &ForeignCluster) -> bool {
        let is_current = resource.status.as_ref().is_some_and(|status| {
            status.observed_generation == resource.metadata.generation
                && status.cluster_id == self.peer.identity().map(|identity| identity.cluster_id)
        });
        is_current && self.peer.is_up() && self.peer_nodes.nodes.is_listed("") && !resource.metadata.is_deleting()
    }

    fn is_needed(&self) -> bool {
        let offloadings = self.home.offloadings.values();
        let mut placing = offloadings.iter().filter(|offloading| offloading.spec.strategy != Strategy::Manual);
        placing.any(|offloading| offloading.foreign_namespace(&self.peer.name).is_some())
    }

    async fn test(&self, resource: &ForeignCluster, is_asked: bool) {
        let mut tests_path = proof(resource, PODS_REACHABLE) != Proof::Passed;
        let tests_policies = match proof(resource, POLICIES_ENFORCED) {
            Proof::Passed => false,
            // A cluster's CNI seldom changes.
            Proof::Failed(_) => is_asked,
            Proof::Pending | Proof::Inconclusive(_) => true,
        };
        if let Some(lack) = self.lack_of_path(resource).filter(|_| tests_path) {
            self.record(resource, PODS_REACHABLE, Err(lack)).await;
            tests_path = false;
        }
        let due: Vec<_> = [(PODS_REACHABLE, tests_path), (POLICIES_ENFORCED, tests_policies)]
            .into_iter()
            .filter_map(|(kind, is_due)| is_due.then_some(kind))
            .collect();
        if !due.is_empty() {
            let trial = Trial::start(self, resource).await;
            for kind in due {
                let result = match &trial {
                    Ok(trial) if kind == PODS_REACHABLE => trial.test_path(resource).await,
                    Ok(trial) => trial.test_policies().await,
                    Err(why) => Err(not_tested(&self.peer.name, why)),
                };
                self.record(resource, kind, result).await;
            }
            if let Err(error) = remove_leftovers(&self.home, &self.peer, &self.peer_api).await {
                tracing::warn!(%error, "cannot remove the pods that tested the peer");
            }
        }
        if is_asked {
            self.retrying(|| self.take_request()).await;
        }
    }

    /// Why there is no path to test.
    fn lack_of_path(&self, resource: &ForeignCluster) -> Option<Cause> {
        if self.peer.addressing().has_path {
            return None;
        }
        let why = match resource.spec.network.mode {
            NetworkMode::Tunnel => return Some(not_tested(&self.peer.name, "the tunnel is down")),
            NetworkMode::Direct => "The clusters' pod ranges overlap.",
            NetworkMode::None => "The network mode is None.",
        };
        Some(Cause::new(Reason::NoNetwork, format!("{why} {}", plan::tunnel_advice(resource))))
    }

    async fn record(&self, resource: &ForeignCluster, kind: &str, result: ConditionStatus) {
        let tested = Some(plan::subject(resource));
        let write = || {
            self.home.change_status(&self.home_api, &self.peer, |status| {
                if status.tested != tested {
                    status.conditions.retain(|old| ![PODS_REACHABLE, POLICIES_ENFORCED].contains(&old.type_.as_str()));
                    status.tested.clone_from(&tested);
                }
                // A test that could not be run again does not undo what an earlier one found.
                let is_inconclusive = result.as_ref().is_err_and(|why| why.reason == Reason::NotTested);
                if !is_inconclusive
                    || condition::find(&status.conditions, kind).is_none_or(|old| old.reason == Reason::NotTested)
                {
                    condition::set(&mut status.conditions, kind, &result, None, Timestamp::now());
                }
            })
        };
        self.retrying(write).await;
    }

    async fn take_request(&self) -> Result<(), Error> {
        let patch = json!({"metadata": {"annotations": {keys::RETEST: null}}});
        let written = self.home_api.all::<ForeignCluster>().merge(&self.peer.name, None, patch).await?;
        self.home.foreign_clusters.note("", written);
        Ok(())
    }

    async fn retrying<F: Future<Output = Result<(), Error>>>(&self, write: impl Fn() -> F) {
        let mut failures = 0;
        while let Err(error) = write().await {
            error.count(&self.peer.name);
            failures += 1;
            tokio::time::sleep(WRITE_RETRY.max(crate::k8s::workqueue::backoff(failures, &error))).await;
        }
    }
}

fn is_superseded(tested: &ForeignCluster, config: &Config) -> bool {
    let is_newer = config.generation() > tested.metadata.generation;
    let spec = config.spec();
    is_newer
        && (config.is_leaving() || spec.network != tested.spec.network || spec.canary_image != tested.spec.canary_image)
}
