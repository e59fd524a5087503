//! The NamespaceOffloading controller: its finalizer, its Ready condition and its namespace's label.
//! Each peer's session writes its own entry in the status.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use serde_json::json;

use super::plan::{self, settings};
use crate::api::{condition, keys};
use crate::cluster::Home;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Error, Handlers, RequeueAfter, WorkQueue, finalizer};
use crate::nodes::plan::HomeNode;

pub async fn run(home: Arc<Home>) {
    let (queue, watched) = (Arc::new(WorkQueue::new("", "offloadings")), home.clone());
    let resync = move |queue: &WorkQueue<String>| {
        queue.extend(watched.offloadings.keys(None).into_iter().map(|key| key.namespace));
    };
    let (on_peer, on_node, on_problem) = (resync.clone(), resync.clone(), resync.clone());
    let _handlers = Handlers::of(&queue)
        .on(&home.offloadings.changes, |queue, change| queue.add(change.key.namespace.clone()))
        .on(&home.namespaces.changes, |queue, change| queue.add(change.key.name.clone()))
        .on(&home.foreign_clusters.changes, move |queue, _| on_peer(queue))
        .on(&home.nodes.changes, move |queue, change| {
            let count = |node: &Arc<HomeNode>| node.as_virtual().map(|node| node.summary.allocatable.iter().count());
            if change.old.as_ref().and_then(count) != change.new.as_ref().and_then(count) {
                on_node(queue);
            }
        })
        .on(&home.informers.problems.changes, move |queue, problem| {
            if Home::concerns_our_resources(problem) {
                on_problem(queue);
            }
        });
    resync(&queue);
    queue.run(4, |namespace| reconcile(&home, namespace)).await;
}

async fn reconcile(home: &Home, name: String) -> Result<RequeueAfter, Error> {
    let readable = home.offloading(&name).filter(|_| home.unreadable_offloading(&name).is_none());
    let Some((old, namespace)) = readable.zip(home.namespaces.get(&Key::global(&name))) else {
        return Ok(None);
    };
    let (offloadings, is_deleted) = (kube::Api::namespaced(home.api.kube(), &name), old.metadata.is_deleting());
    if !finalizer::is_on(&*old, keys::FINALIZER) && !is_deleted {
        return finalizer::toggle(&offloadings, keys::FINALIZER, old).await.map(|()| None);
    }
    let label = plan::placement_label(&old).filter(|_| name != home.settings.namespace);
    if namespace.labels.get(keys::PLACEMENT).map(String::as_str) != label {
        home.api
            .all::<Namespace>()
            .merge(&name, None, json!({"metadata": {"labels": {keys::PLACEMENT: label}}}))
            .await?;
    }

    let peers = home.foreign_clusters.select(|key, peer| {
        Some((key.name.clone(), plan::refusal(&old, &namespace.labels, peer, &home.settings.namespace)))
    });
    let mut new = (*old).clone();
    let status = new.status.get_or_insert_default();
    status.peers.retain(|peer_status| {
        home.unreadable_peer(&peer_status.name).is_some() || peers.iter().any(|(name, _)| *name == peer_status.name)
    });
    if is_deleted && status.peers.is_empty() {
        return finalizer::toggle(&offloadings, keys::FINALIZER, old).await.map(|()| None);
    }
    let selected: Vec<_> =
        peers.iter().filter(|(_, refusal)| refusal.is_none()).map(|(name, _)| name.as_str()).collect();
    let current: Vec<_> = status
        .peers
        .iter()
        .filter(|peer_status| peer_status.observed_generation == old.metadata.generation)
        .cloned()
        .collect();
    let refusals: Vec<_> = peers.iter().filter_map(|(_, refusal)| refusal.clone()).collect();
    let unreadable = status.peers.iter().find_map(|peer_status| home.unreadable_peer(&peer_status.name));
    let void_limit =
        selected.iter().find_map(|peer| settings::void_limit(&old.spec, peer, &|name| home.has_peer(name)));
    let condition_status =
        unreadable.or(void_limit).map_or_else(|| plan::readiness(&selected, &refusals, &current), Err);
    let mistake = settings::mistake(&old.spec, &|peer| home.has_peer(peer).then(|| home.offered_by(peer)));
    condition::set_valid(&mut status.conditions, mistake, old.metadata.generation, Timestamp::now());
    status.observed_generation = old.metadata.generation;
    condition::set(
        &mut status.conditions,
        condition::READY,
        &condition_status,
        old.metadata.generation,
        Timestamp::now(),
    );
    home.offloadings.note("", home.api.namespaced(&name).change(Some("status"), &*old, &new).await?);
    Ok(None)
}
