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
use crate::k8s::{Collection, Error, RequeueAfter, WorkQueue, kind};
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
type Worker = (watch::Sender<Arc<ForeignCluster>>, AbortOnDropHandle<()>);

/// Returns after `stop`, once every Lease is released.
pub(super) async fn run(shared: Shared, stop: impl Future<Output = ()>) {
    let (queue, workers) = (WorkQueue::new("", "foreignclusters"), Mutex::<HashMap<String, Worker>>::default());
    let on_change = queue.clone();
    let _trigger = shared.home.foreign_clusters.subscribe(move |change| on_change.add(change.key.clone()));
    queue.extend(shared.home.foreign_clusters.keys(None));
    tokio::select! {
        () = queue.run(8, |key| reconcile(&shared, &workers, key)) => {}
        () = stop => {}
    }
    let tasks: Vec<_> = workers.lock().drain().map(|(_, (_, task))| task).collect();
    tokio::join!(shared.leases.withdraw(), join_all(tasks));
}

pub fn has_finalizer(resource: &impl Resource) -> bool {
    resource.meta().finalizers.iter().flatten().any(|finalizer| finalizer == keys::FINALIZER)
}

/// Adds or removes our finalizer.
pub async fn set_finalizer(objects: &Collection, resource: &impl Resource, held: bool) -> Result<(), Error> {
    let mut metadata = resource.meta().clone();
    let finalizers = metadata.finalizers.get_or_insert_default();
    finalizers.retain(|finalizer| finalizer != keys::FINALIZER);
    finalizers.extend(held.then(|| keys::FINALIZER.to_owned()));
    objects.change(None, &json!({"metadata": resource.meta()}), &json!({"metadata": metadata})).await.found().map(drop)
}

async fn reconcile(shared: &Shared, workers: &Mutex<HashMap<String, Worker>>, key: Key) -> Result<RequeueAfter, Error> {
    let resource = shared.home.foreign_clusters.get(&key);
    if let Some(unheld) = resource
        .as_deref()
        .filter(|resource| !has_finalizer(*resource) && resource.metadata.deletion_timestamp.is_none())
    {
        return set_finalizer(&shared.home.api.all(kind::FOREIGN_CLUSTERS), unheld, true).await.map(|()| None);
    }
    let (resource, worker) = (resource.filter(|resource| has_finalizer(&**resource)), workers.lock().remove(&key.name));
    if let Some((generations, task)) = worker {
        let uid = generations.borrow().metadata.uid.clone();
        if let Some(resource) = resource.as_ref().filter(|resource| resource.metadata.uid == uid) {
            generations.send_if_modified(|served| {
                std::mem::replace(served, resource.clone()).metadata.generation != resource.metadata.generation
            });
            workers.lock().insert(key.name, (generations, task));
            return Ok(None);
        }
        drop(generations);
        task.await.ok();
    }
    if let Some(resource) = resource {
        let (generations, received) = watch::channel(resource);
        let task =
            tokio::spawn(serve(shared.clone(), received).instrument(tracing::error_span!("peer", name = key.name)));
        workers.lock().insert(key.name, (generations, AbortOnDropHandle::new(task)));
    }
    Ok(None)
}

async fn serve(shared: Shared, mut generations: watch::Receiver<Arc<ForeignCluster>>) {
    let first = generations.borrow().clone();
    while generations.has_changed().is_ok() {
        let mut term = tokio::select! {
            term = shared.leases.acquire(&first) => term,
            _ = generations.wait_for(|_| false) => return,
        };
        tracing::info!("serving this peer");
        let fence = term.fence.clone();
        let sessions = async {
            loop {
                let resource = generations.borrow_and_update().clone();
                tokio::select! {
                    () = session::run(&shared, resource, &fence) => {}
                    changed = generations.changed() => if changed.is_err() { return },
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
