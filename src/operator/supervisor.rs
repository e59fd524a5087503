//! The ForeignCluster controller. It keeps one session running for each ForeignCluster.
//!
//! The *home ID* labels all that this home has on a peer. It is `--home-id`, or else the UID of home's kube-system.
//! It is recorded in an annotation on the ForeignCluster before the session starts, so that a home restored from a
//! backup still owns its objects. A change of that annotation restarts the session.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::leader::Leader;
use super::session;
use crate::api::{ForeignCluster, keys};
use crate::cluster::Peer;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Error, Handlers, NotFoundExt, RequeueAfter, WorkQueue, finalizer};

const WORKERS: usize = 8;

struct Session {
    /// The UID of its ForeignCluster.
    uid: String,
    home_id: String,
    task: AbortOnDropHandle<()>,
}

struct Supervisor {
    leader: Arc<Leader>,
    /// By the peer's name.
    sessions: Mutex<HashMap<String, Session>>,
}

pub(super) async fn run(leader: Arc<Leader>) {
    let resources = &leader.home.foreign_clusters;
    // The first argument names a peer in metrics and logs. This queue belongs to no one peer.
    let queue = Arc::new(WorkQueue::new("", "foreignclusters"));
    // Each change queues its ForeignCluster for as long as `_handlers` lives.
    let _handlers = Handlers::of(&queue).on(&resources.changes, |queue, change| queue.add(change.key.clone()));
    queue.extend(resources.keys(None));
    let supervisor = Supervisor { leader: leader.clone(), sessions: Mutex::default() };
    queue.run(WORKERS, |key| supervisor.reconcile(key)).await;
}

impl Supervisor {
    async fn reconcile(&self, key: Key) -> Result<RequeueAfter, Error> {
        let Some(resource) = self.leader.home.foreign_clusters.get(&key) else {
            self.stop(&key.name).await;
            return Ok(None);
        };
        // A deleted ForeignCluster keeps its session, which cleans up the peer and then removes the finalizer.
        // On a live one `toggle` adds the finalizer. That write, like the home ID's below, brings the next pass.
        if !finalizer::is_on(&*resource, keys::FINALIZER) {
            if resource.metadata.is_deleting() {
                self.stop(&key.name).await;
            } else {
                finalizer::toggle(&kube::Api::all(self.leader.api.kube()), keys::FINALIZER, resource).await?;
            }
            return Ok(None);
        }
        let in_use = self.home_id_in_use(&resource);
        match Peer::recorded_home_id(&resource) {
            None => self.record_home_id(&resource, in_use.as_deref()).await?,
            Some(recorded) if Some(recorded) == in_use.as_deref() => {}
            Some(recorded) => {
                self.stop(&key.name).await;
                self.start(&resource, recorded);
            }
        }
        Ok(None)
    }

    /// The home ID of this ForeignCluster's session. `None` if it has no session.
    fn home_id_in_use(&self, resource: &ForeignCluster) -> Option<String> {
        let sessions = self.sessions.lock();
        let session = sessions.get(resource.metadata.name())?;
        (session.uid == resource.metadata.uid()).then(|| session.home_id.clone())
    }

    /// Writes the home ID annotation. If it was removed or is not a DNS label, the ID that is in use is put back.
    async fn record_home_id(&self, resource: &ForeignCluster, in_use: Option<&str>) -> Result<(), Error> {
        let annotations = json!({keys::HOME_ID: in_use.unwrap_or(&self.leader.home.settings.id)});
        let patch =
            json!({"metadata": {"resourceVersion": resource.metadata.resource_version, "annotations": annotations}});
        self.leader.api.all::<ForeignCluster>().merge(resource.metadata.name(), None, patch).await.found()?;
        Ok(())
    }

    fn start(&self, resource: &Arc<ForeignCluster>, home_id: &str) {
        let name = resource.metadata.name();
        let span = tracing::error_span!(parent: None, "peer", name);
        let task = tokio::spawn(session::run(self.leader.clone(), resource.clone()).instrument(span));
        let session = Session {
            uid: resource.metadata.uid().to_owned(),
            home_id: home_id.to_owned(),
            task: AbortOnDropHandle::new(task),
        };
        self.sessions.lock().insert(name.to_owned(), session);
    }

    async fn stop(&self, peer: &str) {
        let session = self.sessions.lock().remove(peer);
        if let Some(Session { task, .. }) = session {
            task.abort();
            task.await.ok();
        }
    }
}
