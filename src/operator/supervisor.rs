//! The ForeignCluster controller. It competes for each peer's Lease, and runs a session while it holds it.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::leases::Leases;
use super::plan::PEER_PREFIX;
use super::session;
use crate::api::{ForeignCluster, keys};
use crate::cluster::{Home, Peer};
use crate::k8s::object::{Key, MetaExt, owner_reference};
use crate::k8s::{Absence, Error, Handlers, RequeueAfter, WorkQueue, finalizer};
use crate::kubelet::Kubelet;

#[derive(Clone)]
pub(super) struct Shared {
    pub home: Arc<Home>,
    pub started: jiff::Timestamp,
    pub kubelet: Arc<Kubelet>,
    pub leases: Arc<Leases>,
}

struct Worker {
    uid: Option<String>,
    home_id: String,
    /// Dropping this asks the task to release its Lease and end.
    stop: DropGuard,
    task: AbortOnDropHandle<()>,
}

impl Worker {
    async fn stop(self) {
        drop(self.stop);
        self.task.await.ok();
    }
}

/// Returns after `stop`, once every Lease is released.
pub(super) async fn run(shared: Shared, stop: impl Future<Output = ()>) {
    let (queue, workers) = (Arc::new(WorkQueue::new("", "foreignclusters")), Mutex::default());
    let _handlers =
        Handlers::of(&queue).on(&shared.home.foreign_clusters.changes, |queue, change| queue.add(change.key.clone()));
    queue.extend(shared.home.foreign_clusters.keys(None));
    tokio::select! {
        () = queue.run(8, |key| reconcile(&shared, &workers, key)) => {}
        () = stop => {}
    }
    tokio::join!(shared.leases.withdraw(), join_all(workers.into_inner().into_values().map(Worker::stop)));
}

async fn reconcile(shared: &Shared, workers: &Mutex<HashMap<String, Worker>>, key: Key) -> Result<RequeueAfter, Error> {
    let resource = shared.home.foreign_clusters.get(&key);
    let has_finalizer = |resource: &Arc<ForeignCluster>| finalizer::is_on(&**resource, keys::FINALIZER);
    if let Some(new) = resource.clone().filter(|resource| !has_finalizer(resource) && !resource.metadata.is_deleting())
    {
        return finalizer::toggle(&kube::Api::all(shared.home.api.kube()), keys::FINALIZER, new).await.map(|()| None);
    }
    let resource = resource.filter(has_finalizer);
    if let Some(resource) = &resource {
        let in_use = workers
            .lock()
            .get(&key.name)
            .filter(|worker| worker.uid == resource.metadata.uid)
            .map(|worker| worker.home_id.clone());
        match Peer::recorded_home_id(resource) {
            None => return record_home_id(&shared.home, resource, in_use.as_deref()).await,
            recorded if recorded == in_use.as_deref() => return Ok(None),
            Some(_) => {}
        }
    }
    let earlier = workers.lock().remove(&key.name);
    if let Some(worker) = earlier {
        worker.stop().await;
    }
    if let Some(resource) = resource {
        let (uid, stop, span) = (
            resource.metadata.uid.clone(),
            CancellationToken::new(),
            tracing::error_span!(parent: None, "peer", name = key.name),
        );
        let home_id = Peer::recorded_home_id(&resource).unwrap_or_default().to_owned();
        let task = AbortOnDropHandle::new(tokio::spawn(serve(shared.clone(), resource, stop.clone()).instrument(span)));
        workers.lock().insert(key.name, Worker { uid, home_id, stop: stop.drop_guard(), task });
    }
    Ok(None)
}

/// An annotation that someone has removed or spoilt is put back as it was.
async fn record_home_id(home: &Home, resource: &ForeignCluster, in_use: Option<&str>) -> Result<RequeueAfter, Error> {
    let annotations = json!({keys::HOME_ID: in_use.unwrap_or(&home.settings.id)});
    let patch =
        json!({"metadata": {"resourceVersion": resource.metadata.resource_version, "annotations": annotations}});
    home.api.all::<ForeignCluster>().merge(resource.metadata.name(), None, patch).await.found().map(|_| None)
}

async fn serve(shared: Shared, resource: Arc<ForeignCluster>, stop: CancellationToken) {
    let [name, uid] = [resource.metadata.name(), resource.metadata.uid()];
    let (shared, resource, owner) = (&shared, &resource, owner_reference::<ForeignCluster>(name, uid));
    let serve = |fence| async move { session::run(shared, resource, &fence).await };
    shared.leases.hold(&format!("{PEER_PREFIX}{name}"), Some(owner), &stop, serve).await;
}
