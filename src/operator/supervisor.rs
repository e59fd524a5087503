//! The ForeignCluster controller: one session for each generation of each ForeignCluster.

use std::collections::HashMap;
use std::sync::Arc;

use kube::Resource;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::session;
use crate::api::{ForeignCluster, keys};
use crate::engine::client::Collection;
use crate::engine::error::Absence;
use crate::engine::{Again, Error, Queue, kind};
use crate::kubelet::Kubelet;
use crate::peer::{Home, Peers};
use crate::plan::object::Key;
use crate::telemetry::metrics::METRICS;

/// The UID and generation that a session serves.
type Edition = (Option<String>, Option<i64>);

struct Supervisor {
    home: Arc<Home>,
    peers: Arc<Peers>,
    kubelet: Arc<Kubelet>,
    sessions: Mutex<HashMap<String, (Edition, AbortOnDropHandle<()>)>>,
}

pub(super) async fn run(home: Arc<Home>, peers: Arc<Peers>, kubelet: Arc<Kubelet>) {
    let queue = Queue::new("", "foreignclusters");
    let on_change = queue.clone();
    let _trigger = home.foreign_clusters.subscribe(move |change| on_change.add(change.key.clone()));
    queue.extend(home.foreign_clusters.keys(None));
    let supervisor = Supervisor { home, peers, kubelet, sessions: Mutex::default() };
    queue.run(8, |key| supervisor.reconcile(key)).await;
}

pub(super) fn is_held(resource: &impl Resource) -> bool {
    resource.meta().finalizers.iter().flatten().any(|finalizer| finalizer == keys::FINALIZER)
}

/// Adds or removes our finalizer.
pub(super) async fn set_held(objects: &Collection, resource: &impl Resource, held: bool) -> Result<(), Error> {
    let mut metadata = resource.meta().clone();
    let finalizers = metadata.finalizers.get_or_insert_default();
    finalizers.retain(|finalizer| finalizer != keys::FINALIZER);
    finalizers.extend(held.then(|| keys::FINALIZER.to_owned()));
    objects.change(None, &json!({"metadata": resource.meta()}), &json!({"metadata": metadata})).await.found().map(drop)
}

fn edition(resource: &ForeignCluster) -> Edition {
    (resource.metadata.uid.clone(), resource.metadata.generation)
}

impl Supervisor {
    async fn reconcile(&self, key: Key) -> Result<Again, Error> {
        let resource = self.home.foreign_clusters.get(&key);
        if let Some(unheld) =
            resource.as_deref().filter(|resource| !is_held(*resource) && resource.metadata.deletion_timestamp.is_none())
        {
            return set_held(&self.home.api.all(kind::FOREIGN_CLUSTERS), unheld, true).await.map(|()| None);
        }
        let resource = resource.filter(|resource| is_held(&**resource));
        if self.sessions.lock().get(&key.name).map(|(served, _)| served.clone()) == resource.as_deref().map(edition) {
            return Ok(None);
        }
        let old = self.sessions.lock().remove(&key.name);
        if let Some((_, old)) = old {
            old.abort();
            old.await.ok();
        }
        match resource {
            Some(resource) => {
                let session =
                    session::run(self.home.clone(), self.peers.clone(), self.kubelet.clone(), resource.clone());
                let task = tokio::spawn(session.instrument(tracing::error_span!("peer", name = key.name)));
                self.sessions.lock().insert(key.name, (edition(&resource), AbortOnDropHandle::new(task)));
            }
            None => METRICS.forget_peer(&key.name),
        }
        Ok(None)
    }
}
