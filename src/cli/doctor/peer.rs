//! The checks of one peer: its conditions, and then what a pod there can do.

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;

use serde_json::json;

use super::canary::Canary;
use super::{Doctor, plan};
use crate::api::condition::{
    self, CONNECTED, KUBELET_API_READY, METRICS_AVAILABLE, NETWORK_READY, NODES_READY, PODS_REACHABLE,
    POLICIES_ENFORCED, SYNCED,
};
use crate::api::foreign_cluster::NetworkMode;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, keys};
use crate::canary::plan::{Proof, proof};
use crate::cli::output::Tone;
use crate::cli::progress::{NO_WORD, Progress, TimedOut, until};
use crate::cli::status::tunnel_report;
use crate::k8s::object::MetaExt;
use crate::nodes::plan::partition::main_node_name;

/// The message of one of the peer's conditions, as an error unless it is true.
fn stated(peer: &ForeignCluster, kind: &str) -> Result<String, String> {
    match peer.status.as_ref().and_then(|status| condition::find(&status.conditions, kind)) {
        Some(found) if found.status == "True" && found.reason != Reason::RangesUnknown => Ok(found.message.clone()),
        found => Err(found.map_or(NO_WORD, |found| &found.message).to_owned()),
    }
}

impl Doctor<'_> {
    /// Has the operator repeat the tests that did not pass, and gives the peer as it is then.
    pub(super) async fn retest(&self, peer: &ForeignCluster) -> Result<ForeignCluster> {
        let has_failed = |kind| matches!(proof(peer, kind), Proof::Failed(_) | Proof::Inconclusive(_));
        if !(has_failed(PODS_REACHABLE) || has_failed(POLICIES_ENFORCED)) || stated(peer, CONNECTED).is_err() {
            return Ok(peer.clone());
        }
        let name = peer.metadata.name();
        let peers = self.api.all::<ForeignCluster>();
        peers.merge(name, None, json!({"metadata": {"annotations": {keys::RETEST: "true"}}})).await?;
        let tested = until(self.access.timeout, async || {
            let peer: ForeignCluster = peers.get_as(name).await?.context("the ForeignCluster was deleted meanwhile")?;
            Ok(match peer.metadata.annotation(keys::RETEST) {
                Some(_) => Progress::Waiting(format!("The operator is testing the network of {name}.")),
                None => Progress::Done(peer),
            })
        });
        // The earlier results stand, and the checks that follow show what is wrong.
        tested.await.or_else(|error| if error.is::<TimedOut>() { Ok(peer.clone()) } else { Err(error) })
    }

    /// Without an image, no canary runs.
    pub(super) async fn peer(&mut self, peer: &ForeignCluster, image: Option<&str>) -> Result<()> {
        let (name, status) = (peer.metadata.name(), peer.status.clone().unwrap_or_default());
        let connected = stated(peer, CONNECTED)
            .and_then(|_| stated(peer, condition::SCHEDULABLE))
            .map(|_| "The peer accepts the credential, which has the rights that it needs.".to_owned());
        if !self.report(&format!("{name} credential and rights"), Tone::Bad, connected)?
            || !self.report(&format!("{name} nodes"), Tone::Bad, stated(peer, NODES_READY))?
        {
            return Ok(());
        }
        let version = plan::version(status.version.as_deref().unwrap_or_default(), Some(&self.version));
        self.report(&format!("{name} version"), Tone::Warning, version)?;
        self.report(&format!("{name} watches"), Tone::Bad, stated(peer, SYNCED))?;
        if !peer.spec.reflect.is_empty() {
            self.report(&format!("{name} further kinds"), Tone::Bad, stated(peer, condition::KINDS_REFLECTED))?;
        }
        self.report(&format!("{name} metrics"), Tone::Warning, stated(peer, METRICS_AVAILABLE))?;
        let publishes = condition::holds(&status.conditions, NETWORK_READY);
        self.report(
            &format!("{name} addresses"),
            if publishes { Tone::Warning } else { Tone::Bad },
            stated(peer, NETWORK_READY),
        )?;
        for (kind, check) in [(PODS_REACHABLE, "network test"), (POLICIES_ENFORCED, "policy test")] {
            if proof(peer, kind) != Proof::Pending {
                self.report(&format!("{name} {check}"), Tone::Warning, stated(peer, kind))?;
            }
        }
        if let Some(mistake) = condition::find(&status.conditions, condition::VALID) {
            self.report(&format!("{name} settings"), Tone::Bad, Err(mistake.message.clone()))?;
        }
        let lease =
            self.api.namespaced::<Lease>("kube-node-lease").metadata(&main_node_name(name)).await?.unwrap_or_default();
        if let Some(tunnel) = tunnel_report(&lease, &status.conditions).filter(|tunnel| tunnel.transport.is_some()) {
            self.report(&format!("{name} tunnel"), Tone::Bad, Ok(format!("It runs {tunnel}.")))?;
        }
        let mut nodes = self.api.all::<Node>().labels(&format!("{}={name}", keys::PEER)).list_metadata().await?;
        nodes.retain(|node| node.annotation(keys::NO_REAL_ROOM).is_none());
        let nodes: Vec<_> = nodes.iter().map(MetaExt::name).collect();
        let untried = match image {
            _ if peer.spec.suspend => format!("the peer is suspended. Run: spillway resume {name}"),
            _ if status.scheduling.as_deref() == Some("Cordoned") => "its nodes are cordoned.".to_owned(),
            _ if nodes.is_empty() => "no node there has room, and a pod might make the peer add one.".to_owned(),
            _ if self.access.namespace.is_none() && !status.reserved_namespaces.is_empty() => {
                format!(
                    "the account has only reserved namespaces. Offload one, then run: spillway doctor {name} -n NAMESPACE"
                )
            }
            Some(image) => {
                return self
                    .canary(peer, &nodes, image, publishes && peer.spec.network.mode != NetworkMode::None)
                    .await;
            }
            None => format!("no canary was asked for. Run: spillway doctor {name}"),
        };
        let untried = format!("Pods, logs, the network and home's API were not tried, since {untried}");
        self.report(&format!("{name} canary pod"), Tone::Warning, Err(untried)).map(drop)
    }

    async fn canary(
        &mut self,
        peer: &ForeignCluster,
        nodes: &[&str],
        image: &str,
        expects_network: bool,
    ) -> Result<()> {
        let (name, namespace) = (peer.metadata.name(), self.access.namespace.as_deref());
        let results = Canary { api: self.api, peer: name, nodes, namespace, image, timeout: self.access.timeout }
            .run(expects_network)
            .await;
        let runs = results.as_ref().map(|_| "It runs on the peer.".to_owned()).map_err(|error| format!("{error:#}"));
        self.report(&format!("{name} canary pod"), Tone::Bad, runs)?;
        let Ok(results) = results else { return Ok(()) };

        let node = self.api.all::<Node>().get(&main_node_name(name)).await?.unwrap_or_default();
        let (port, certificate) =
            (crate::nodes::plan::kubelet_port(&node).unwrap_or_default(), stated(peer, KUBELET_API_READY).err());
        let logs = results.logs.map(|()| "Its logs can be read.".to_owned());
        let logs = logs.map_err(|error| {
            plan::kubelet_api(&error.failure.to_string(), &self.version, certificate.as_deref(), port)
        });
        self.report(&format!("{name} kubelet API"), Tone::Bad, logs)?;
        let unreachable = "It does not answer from the peer. Set spec.homeApi.server to an address that the peer's pods can reach, or use --network tunnel.";
        let home_api =
            if results.home_api { Ok("It answers from the peer.".to_owned()) } else { Err(unreachable.to_owned()) };
        self.report(&format!("{name} home API"), Tone::Bad, home_api)?;
        if expects_network {
            let network = plan::pod_network(peer.spec.network.mode, results.home_to_peer, results.peer_to_home);
            self.report(&format!("{name} pod network"), Tone::Bad, network)?;
        }
        Ok(())
    }
}
