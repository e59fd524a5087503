//! Tells the user what may surprise them about a namespace that was just offloaded.
//!
//! A tie is something about a pod that would fail or leak on a peer, and so keeps it off that peer. The tests are the
//! operator's: whether home reaches the peer's pods, and whether the peer enforces NetworkPolicies.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::networking::v1::NetworkPolicy;

use crate::api::condition::{PODS_REACHABLE, POLICIES_ENFORCED};
use crate::api::{ForeignCluster, NamespaceOffloading};
use crate::cli::access::Access;
use crate::cli::output::{Tone, say};
use crate::cli::progress::{Progress, until};
use crate::cli::staying::HomeSnapshot;
use crate::cli::workloads;
use crate::k8s::Cluster;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::k8s::resources::Resources;
use crate::model::test_result::{TestResult, test_result};

/// A test that fails takes some 20 s.
const TEST_PATIENCE: Duration = Duration::from_secs(30);

/// How long to wait for the tests. A `timeout` of zero means that the user set no limit.
fn patience(timeout: Duration) -> Duration {
    if timeout.is_zero() { TEST_PATIENCE } else { TEST_PATIENCE.min(timeout) }
}

pub fn note_foreign_names(offloading: &NamespaceOffloading) {
    let namespace = offloading.metadata.namespace();
    let Some(status) = &offloading.status else { return };
    for peer_status in &status.peers {
        let peer = &peer_status.name;
        if let Some(foreign) = &peer_status.foreign_namespace
            && foreign != namespace
        {
            say(
                Tone::Note,
                &format!(
                    "On {peer} this namespace is {foreign}. Pods there find its Services as NAME or NAME.{foreign}; NAME.{namespace} means the peer's own namespace in DNS."
                ),
            );
        }
    }
}

/// Says which workloads would stay home, and why.
pub async fn warn_of_ties(access: &Access, api: &Cluster, offloading: &NamespaceOffloading) -> Result<()> {
    let peers = await_tests(api, offloading, patience(access.timeout)).await?;
    for peer in &peers {
        let why = match test_result(peer, PODS_REACHABLE) {
            TestResult::Passed => continue,
            TestResult::Pending => "Its test is still running; `spillway doctor` says how it ends.".to_owned(),
            TestResult::Inconclusive(why) | TestResult::Failed(why) => why,
        };
        say(
            Tone::Warning,
            &format!("No pod behind a Service is sent to {} until home reaches its pods. {why}", peer.metadata.name()),
        );
    }
    let snapshot = HomeSnapshot::take(api, &access.operator_namespace, Some(offloading.metadata.namespace())).await?;
    for paragraph in snapshot.staying_home(offloading, &peers).await? {
        say(Tone::Warning, &paragraph);
    }
    Ok(())
}

/// Gives the namespace's peers once the operator has tested their networks, or once `patience` has run out.
async fn await_tests(
    api: &Cluster,
    offloading: &NamespaceOffloading,
    patience: Duration,
) -> Result<Vec<ForeignCluster>> {
    let policies = api.namespaced::<NetworkPolicy>(offloading.metadata.namespace()).list_metadata().await?;
    let mut tests = vec![PODS_REACHABLE];
    if !policies.is_empty() {
        tests.push(POLICIES_ENFORCED);
    }
    let started = Instant::now();
    until(Duration::ZERO, async || {
        let mut peers: Vec<ForeignCluster> = api.all::<ForeignCluster>().list_as().await?;
        peers.retain(|peer| offloading.foreign_namespace(peer.metadata.name()).is_some());
        let untested =
            peers.iter().find(|peer| tests.iter().any(|test| test_result(peer, test) == TestResult::Pending));
        Ok(match untested {
            Some(peer) if started.elapsed() < patience => {
                Progress::Waiting(format!("The operator is testing the network of {}.", peer.metadata.name()))
            }
            _ => Progress::Done(peers),
        })
    })
    .await
}

pub async fn warn_of_missing_requests(api: &Cluster, namespace: &str) {
    let mut workloads = workloads::list(api, Some(namespace)).await;
    workloads.retain(|workload| workload.pod.spec.as_ref().is_some_and(Resources::are_all_zero_in));
    let names: Vec<_> = workloads.into_iter().map(|workload| workload.name).collect();
    if !names.is_empty() {
        say(
            Tone::Warning,
            &format!(
                "These have no resource requests, so home always seems to have room and they never overflow: {}. Set requests, or use --strategy anywhere.",
                enumerate(names)
            ),
        );
    }
}
