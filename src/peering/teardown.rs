//! Lets go of a deleted ForeignCluster once the features have emptied both sides, or when forced.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::credentials;
use crate::api::condition::{self, Cause};
use crate::api::keys;
use crate::cluster::Peer;
use crate::k8s::error::Absence;
use crate::k8s::events::Notice;
use crate::k8s::names::enumerate;
use crate::k8s::object::{Key, is_yes};
use crate::k8s::{Error, RequeueAfter, WorkQueue, kind};
use crate::operator::supervisor::set_finalizer;
use crate::ownership::plan::peer_selector;
use crate::pods::plan::lifecycle::{Ending, Observed};
use crate::pods::plan::status;

const RECHECK: Duration = Duration::from_millis(500);

pub async fn run(peer: Arc<Peer>) {
    peer.home_pods_listed().await;
    let queue = WorkQueue::new(&peer.name, "teardown");
    queue.add(());
    queue.run(1, |()| step(&peer)).await;
}

async fn step(peer: &Peer) -> Result<RequeueAfter, Error> {
    let latest = peer.latest();
    let is_forced = latest
        .metadata
        .annotations
        .as_ref()
        .and_then(|annotations| annotations.get(keys::FORCE))
        .is_some_and(|value| is_yes(value));
    let was_connected = latest.status.as_ref().is_some_and(|status| status.cluster_id.is_some());
    match blocker(peer, was_connected) {
        Some(_) if is_forced => {
            // A node whose pods are not yet gone is made again, so this goes on until a pass finds nothing.
            let is_clear = nodes(peer).is_empty() && lingering_pods(peer).is_empty();
            abandon(peer).await?;
            if !is_clear {
                return Ok(Some(RECHECK));
            }
        }
        Some(blocker) => {
            peer.set_condition(condition::READY, Err(blocker));
            return Ok(Some(RECHECK));
        }
        None => {}
    }
    crate::network::link::cancel(peer).await?;
    credentials::discard(peer).await?;
    set_finalizer(&peer.home_api.all(kind::FOREIGN_CLUSTERS), &*latest, false).await?;
    tracing::info!("unpeered");
    Ok(None)
}

fn nodes(peer: &Peer) -> Vec<(String, String)> {
    peer.home
        .nodes
        .select(|key, node| node.of_peer(&peer.name).map(|node| (key.name.clone(), node.object.meta.uid.to_string())))
}

/// A pod that only someone's finalizer keeps is no longer ours to wait for.
fn lingering_pods(peer: &Peer) -> Vec<Key> {
    peer.home_pods.select(|key, pod| (!(pod.is_deleting() && pod.phase.is_final())).then(|| key.clone()))
}

fn blocker(peer: &Peer, was_connected: bool) -> Option<Cause> {
    let waiting = |message: String| Some(Cause::new("Draining", message));
    let (namespaces, health) = (peer.bindings.remaining(), peer.state.borrow().health().cloned());
    let pods = lingering_pods(peer);
    if let Some(Err(down)) = health.filter(|_| was_connected) {
        let force = format!(
            "To let go without cleaning up there, run `spillway unpeer {} --force` or set the annotation {}=true.",
            peer.name,
            keys::FORCE
        );
        Some(Cause::new("PeerUnavailable", format!("{down} {force}")))
    } else if was_connected && !peer.bindings.is_complete() {
        waiting("Reading the peer.".to_owned())
    } else if !namespaces.is_empty() {
        let explained =
            namespaces.iter().filter_map(|(_, why)| why.clone()).max_by_key(|why| why.reason == "VolumesRemain");
        explained
            .or_else(|| waiting(format!("Closing namespaces {}.", enumerate(namespaces.iter().map(|(name, _)| name)))))
    } else if !pods.is_empty() {
        waiting(format!("Waiting for pods {}.", enumerate(pods)))
    } else {
        nodes(peer).first().and_then(|(node, _)| waiting(format!("Removing node {node}.")))
    }
}

/// Clears home without the peer's help, and says what stays there.
async fn abandon(peer: &Peer) -> Result<(), Error> {
    for (name, uid) in nodes(peer) {
        peer.home_api.all(kind::NODES).delete(&name, &uid, None).await?;
    }
    for (key, home) in peer.home_pods.select(|key, pod| Some((key.clone(), pod.clone()))) {
        let (pods, pod) = (peer.home_api.of(kind::PODS, &key.namespace), home.object.open());
        let failed =
            status::report(&pod, &Observed::Ended(None, Ending::Disrupted), None, &peer.addressing(), Timestamp::now());
        pods.change(Some("status"), &json!(pod), &json!(failed)).await.found()?;
        pods.delete(&key.name, home.uid(), Some(0)).await?;
    }
    let selector = peer_selector(&peer.home.settings.id, &peer.name);
    let message = format!(
        "Let go by force. Our namespaces, with any pods and data in them, are still on the peer. There, run: kubectl delete namespaces -l {selector}"
    );
    tracing::warn!("{message}");
    let uid = peer.resource.metadata.uid.as_deref().unwrap_or_default();
    let notice =
        Notice::warning(kind::FOREIGN_CLUSTERS, &Key::global(&peer.name), uid, &Cause::new("Abandoned", message));
    peer.recorder.write_now(&peer.home_api, notice).await
}
