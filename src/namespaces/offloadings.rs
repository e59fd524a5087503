//! The NamespaceOffloading controller: its finalizer, its Ready condition and its namespace's label.
//! Each peer's session writes its own entry in the status.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::json;

use super::plan;
use crate::api::{condition, keys};
use crate::cluster::Home;
use crate::k8s::error::Absence;
use crate::k8s::object::Key;
use crate::k8s::{Error, RequeueAfter, WorkQueue, kind};
use crate::operator::supervisor::{has_finalizer, set_finalizer};

pub async fn run(home: Arc<Home>) {
    let queue = WorkQueue::new("", "offloadings");
    let [on_offloading, on_namespace, on_peer] = std::array::from_fn(|_| queue.clone());
    let watched = home.clone();
    let everything = move || on_peer.extend(watched.offloadings.keys(None).into_iter().map(|key| key.namespace));
    everything();
    let on_trouble = everything.clone();
    let _triggers = [
        home.offloadings.subscribe(move |change| on_offloading.add(change.key.namespace.clone())),
        home.namespaces.subscribe(move |change| on_namespace.add(change.key.name.clone())),
        home.foreign_clusters.subscribe(move |_| everything()),
        home.informers.problems.subscribe(move |problem| {
            if [kind::FOREIGN_CLUSTERS, kind::OFFLOADINGS].contains(&problem.kind) {
                on_trouble();
            }
        }),
    ];
    queue.run(4, |namespace| reconcile(&home, namespace)).await;
}

async fn reconcile(home: &Home, name: String) -> Result<RequeueAfter, Error> {
    let readable = home.offloading(&name).filter(|_| home.unreadable_offloading(&name).is_none());
    let Some((old, namespace)) = readable.zip(home.namespaces.get(&Key::global(&name))) else {
        return Ok(None);
    };
    let (offloadings, is_deleted) = (home.api.of(kind::OFFLOADINGS, &name), old.metadata.deletion_timestamp.is_some());
    if !has_finalizer(&*old) && !is_deleted {
        return set_finalizer(&offloadings, &*old, true).await.map(|()| None);
    }
    let label = plan::placement_label(&old).filter(|_| name != home.settings.namespace);
    if namespace.labels.get(keys::PLACEMENT).map(String::as_str) != label {
        home.api
            .all(kind::NAMESPACES)
            .merge(&name, None, &json!({"metadata": {"labels": {keys::PLACEMENT: label}}}))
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
        return set_finalizer(&offloadings, &*old, false).await.map(|()| None);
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
    let condition_status = unreadable.map_or_else(|| plan::readiness(&selected, &refusals, &current), Err);
    status.observed_generation = old.metadata.generation;
    condition::set(
        &mut status.conditions,
        condition::READY,
        &condition_status,
        old.metadata.generation,
        Timestamp::now(),
    );
    let written = offloadings.change(Some("status"), &json!(*old), &json!(new)).await.found()?;
    written.flatten().into_iter().for_each(|written| home.offloadings.note("", Key::of(&written), written));
    Ok(None)
}
