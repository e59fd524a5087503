//! Waits until the operator has connected to a peer with the credential that was just stored.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::account::credential::{Credential, DEFAULT_KEY, KubeconfigRules, kept_secret, secret_value};
use crate::api::foreign_cluster::NetworkMode;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, condition, keys};
use crate::cli::access::Access;
use crate::cli::progress::{Progress, current_readiness, until, waiting_on};
use crate::k8s::Cluster;
use crate::k8s::object::MetaExt;

/// A fault must stand for this long to count, since it may be that of the credential that we just replaced.
const SETTLING: Duration = Duration::from_secs(15);

pub async fn await_ready(access: &Access, api: &Cluster, name: &str, secret: &Secret) -> Result<ForeignCluster> {
    let kubeconfig = secret_value(secret, DEFAULT_KEY).unwrap_or_default();
    let rules = KubeconfigRules { allow_loopback: true, ..KubeconfigRules::default() };
    let digest = Credential::parse(kubeconfig, &rules)?.digest();
    let peers = api.all::<ForeignCluster>();
    let secrets = api.namespaced::<Secret>(&access.operator_namespace);
    let mut failing_since = None;
    until(access.timeout, async || {
        let peer: ForeignCluster = peers.get_as(name).await?.context("the ForeignCluster was deleted meanwhile")?;
        // Once a credential works, the operator copies it into its own Secret, whose label `SOURCE_UID` holds the
        // original's digest. Until then, the status may be about an earlier credential.
        let kept = secrets.metadata(&kept_secret(name)).await?.unwrap_or_default();
        let is_kept = kept.label(keys::SOURCE_UID) == Some(&digest);
        let conditions = peer.status.clone().unwrap_or_default().conditions;
        let is_connected = condition::holds(&conditions, condition::CONNECTED);
        if is_connected && !is_kept {
            return Ok(Progress::Waiting("The operator is trying the new credential.".to_owned()));
        }
        if is_connected && let Some(message) = wait_for_tunnel(&peer, &conditions)? {
            return Ok(Progress::Waiting(message));
        }
        let Some(ready) = current_readiness(&conditions, peer.metadata.generation) else { return Ok(waiting_on(None)) };
        // A peer that is being unpeered never becomes Ready, and needed only a credential that works.
        if ready.status == "True" || (is_connected && peer.metadata.is_deleting()) {
            return Ok(Progress::Done(peer));
        }
        if !is_connected && failing_since.get_or_insert_with(Instant::now).elapsed() > SETTLING {
            bail!("{} The ForeignCluster stays, and connects by itself once that is mended", ready.message);
        }
        Ok(waiting_on(Some(ready)))
    })
    .await
}

/// Says why the peer's tunnel is not up yet, if it has one. Fails if waiting would not help.
fn wait_for_tunnel(peer: &ForeignCluster, conditions: &[Condition]) -> Result<Option<String>> {
    if peer.spec.network.mode != NetworkMode::Tunnel {
        return Ok(None);
    }
    let Some(network) = condition::find(conditions, condition::NETWORK_READY) else { return Ok(None) };
    if network.observed_generation == peer.metadata.generation {
        if network.status == "True" {
            return Ok(None);
        }
        ensure!(network.reason != Reason::RangesUnknown, "{}", network.message);
    }
    Ok(Some(network.message.clone()))
}
