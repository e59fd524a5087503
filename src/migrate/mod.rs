//! Brings what an earlier release stored up to date. No other code knows an old format.
//!
//! The first release gave a virtual node no owner, and recorded a foreign namespace by its name alone. Both releases
//! divided the work by Leases. Each migration can be repeated.

mod leases;
mod plan;

use k8s_openapi::api::core::v1::Node;

use crate::api::{ForeignCluster, NamespaceOffloading};
use crate::cluster::{Home, Peer, PeerState};
use crate::k8s::object::MetaExt;
use crate::k8s::store::WHOLE_STORE;
use crate::k8s::workqueue::backoff;
use crate::k8s::{Cluster, Error};
use crate::model::node::partition;
use crate::namespaces;

/// Waits for older replicas to end, and makes each ForeignCluster the owner of its virtual nodes. It retries until done.
///
/// Home's stores must have listed. No session may start before this ends, or it would take such a node for a stranger's.
pub async fn home(home: &Home, home_api: &Cluster) {
    for failures in 1.. {
        let Err(error) = migrate_home(home, home_api).await else { return };
        tracing::warn!(%error, "cannot migrate what an earlier release stored");
        tokio::time::sleep(backoff(failures, &error)).await;
    }
}

async fn migrate_home(home: &Home, home_api: &Cluster) -> Result<(), Error> {
    leases::remove(&home_api.namespaced(&home.settings.namespace)).await?;
    let candidates = home.nodes.select(|key, node| {
        let is_unowned = node.as_virtual().is_none();
        (is_unowned && partition::peer_in_name(&key.name).is_some()).then(|| key.name.clone())
    });
    for name in candidates {
        adopt_node(home, home_api, &name).await?;
    }
    Ok(())
}

async fn adopt_node(home: &Home, home_api: &Cluster, name: &str) -> Result<(), Error> {
    let nodes = home_api.all::<Node>();
    let Some(live) = nodes.get_raw(name).await? else { return Ok(()) };
    let node: Node = nodes.parse(&live)?;
    // An earlier leader may have adopted the node a moment ago, and the sessions go by the store.
    home.nodes.note(WHOLE_STORE, live);
    let Some(peer) = plan::missing_owner(&node) else { return Ok(()) };
    // The store lacks a ForeignCluster that cannot be read, and its nodes must be adopted too.
    let Some(foreign_cluster) = home_api.all::<ForeignCluster>().metadata(peer).await? else { return Ok(()) };
    let adopted = plan::with_owner(&node, &foreign_cluster);
    home.nodes.note(WHOLE_STORE, nodes.change(None, &node, &adopted).await?);
    tracing::info!(node = name, "gave the virtual node its owner");
    Ok(())
}

/// Adds the foreign namespace's UID to each of this peer's records that lacks it, and retries after a failure.
///
/// A record whose namespace cannot be shown to be ours stays as it is, and the namespace controller reports it.
pub async fn peer(home: &Home, peer: &Peer, home_api: &Cluster, peer_api: &Cluster) {
    for failures in 1.. {
        peer.until(PeerState::is_up).await;
        let Err(error) = complete_records(home, peer, home_api, peer_api).await else { return };
        error.count(&peer.name);
        tracing::warn!(%error, "cannot migrate the records of foreign namespaces");
        tokio::time::sleep(backoff(failures, &error)).await;
    }
}

async fn complete_records(home: &Home, peer: &Peer, home_api: &Cluster, peer_api: &Cluster) -> Result<(), Error> {
    for offloading in home.offloadings.values() {
        let namespace = offloading.metadata.namespace();
        let Some(foreign_name) = plan::name_without_uid(&offloading, &peer.name) else { continue };
        // The store may hold an earlier version of an object that cannot be read, and that must not be written.
        if home.unreadable_offloading(namespace).is_some() {
            continue;
        }
        let owner = peer.owner(namespace, foreign_name);
        let found = match namespaces::look_up(peer, peer_api, &owner).await {
            Ok(Some(found)) => found,
            Ok(None) => continue,
            // A refusal lasts until a person acts, and must not hold up the peer's other namespaces.
            Err(error) if error.is_refusal() => continue,
            Err(error) => return Err(error),
        };
        if !plan::may_record(&found, namespaces::is_recorded_for_another(home, &owner)) {
            continue;
        }
        let completed = plan::with_uid(&offloading, &peer.name, &found.uid);
        let offloadings = home_api.namespaced::<NamespaceOffloading>(namespace);
        home.offloadings.note(WHOLE_STORE, offloadings.change(Some("status"), &offloading, &completed).await?);
        tracing::info!(namespace, "recorded the foreign namespace's UID");
    }
    Ok(())
}
