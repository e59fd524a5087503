//! The ForeignCluster controller. For each peer whose Lease this replica holds, it runs one session
//! for each generation of the ForeignCluster.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::join_all;
use kube::Resource;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::leases::Leases;
use super::session;
use crate::api::{ForeignCluster, keys};
use crate::cluster::{Home, Peers};
use crate::k8s::error::Absence;
use crate::k8s::object::Key;
use crate::k8s::{Again, Collection, Error, Queue, kind};
use crate::kubelet::Kubelet;
use crate::telemetry::metrics::METRICS;

#[derive(Clone)]
pub(super) struct Shared {
    pub home: Arc<Home>,
    pub peers: Arc<Peers>,
    pub kubelet: Arc<Kubelet>,
    pub leases: Arc<Leases>,
}

/// Dropping the sender asks the task to release its Lease and end.
type Steward = (watch::Sender<Arc<ForeignCluster>>, AbortOnDropHandle<()>);

/// Returns after `stop`, once every Lease is released.
pub(super) async fn run(shared: Shared, stop: impl Future<Output = ()>) {
    let (queue, stewards) = (Queue::new("", "foreignclusters"), Mutex::<HashMap<String, Steward>>::default());
    let on_change = queue.clone();
    let _trigger = shared.home.foreign_clusters.subscribe(move |change| on_change.add(change.key.clone()));
    queue.extend(shared.home.foreign_clusters.keys(None));
    tokio::select! {
        () = queue.run(8, |key| reconcile(&shared, &stewards, key)) => {}
        () = stop => {}
    }
    let tasks: Vec<_> = stewards.lock().drain().map(|(_, (_, task))| task).collect();
    tokio::join!(shared.leases.withdraw(), join_all(tasks));
}

pub fn is_held(resource: &impl Resource) -> bool {
    resource.meta().finalizers.iter().flatten().any(|finalizer| finalizer == keys::FINALIZER)
}

/// Adds or removes our finalizer.
pub async fn set_held(objects: &Collection, resource: &impl Resource, held: bool) -> Result<(), Error> {
    let mut metadata = resource.meta().clone();
    let finalizers = metadata.finalizers.get_or_insert_default();
    finalizers.retain(|finalizer| finalizer != keys::FINALIZER);
    finalizers.extend(held.then(|| keys::FINALIZER.to_owned()));
    objects.change(None, &json!({"metadata": resource.meta()}), &json!({"metadata": metadata})).await.found().map(drop)
}

async fn reconcile(shared: &Shared, stewards: &Mutex<HashMap<String, Steward>>, key: Key) -> Result<Again, Error> {
    let resource = shared.home.foreign_clusters.get(&key);
    if let Some(unheld) =
        resource.as_deref().filter(|resource| !is_held(*resource) && resource.metadata.deletion_timestamp.is_none())
    {
        return set_held(&shared.home.api.all(kind::FOREIGN_CLUSTERS), unheld, true).await.map(|()| None);
    }
    let (resource, steward) = (resource.filter(|resource| is_held(&**resource)), stewards.lock().remove(&key.name));
    if let Some((editions, task)) = steward {
        let uid = editions.borrow().metadata.uid.clone();
        if let Some(resource) = resource.as_ref().filter(|resource| resource.metadata.uid == uid) {
            editions.send_if_modified(|served| {
                std::mem::replace(served, resource.clone()).metadata.generation != resource.metadata.generation
            });
            stewards.lock().insert(key.name, (editions, task));
            return Ok(None);
        }
        drop(editions);
        task.await.ok();
    }
    if let Some(resource) = resource {
        let (editions, received) = watch::channel(resource);
        let task =
            tokio::spawn(serve(shared.clone(), received).instrument(tracing::error_span!("peer", name = key.name)));
        stewards.lock().insert(key.name, (editions, AbortOnDropHandle::new(task)));
    }
    Ok(None)
}

async fn serve(shared: Shared, mut editions: watch::Receiver<Arc<ForeignCluster>>) {
    let first = editions.borrow().clone();
    while editions.has_changed().is_ok() {
        let mut term = tokio::select! {
            term = shared.leases.acquire(&first) => term,
            _ = editions.wait_for(|_| false) => return,
        };
        tracing::info!("serving this peer");
        let fence = term.fence.clone();
        let sessions = async {
            loop {
                let resource = editions.borrow_and_update().clone();
                tokio::select! {
                    () = session::run(&shared, resource, &fence) => {}
                    changed = editions.changed() => if changed.is_err() { return },
                }
            }
        };
        tokio::select! {
            () = sessions => {}
            () = shared.leases.keep(&mut term) => {}
        }
        shared.leases.release(term).await;
        METRICS.forget_peer(first.metadata.name.as_deref().unwrap_or_default());
    }
}
