//! Lets go of a deleted ForeignCluster once the other controllers have emptied both sides, or when forced.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;

use super::credentials;
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{condition, keys};
use crate::cluster::{Config, Home, Peer};
use crate::k8s::events::Recorder;
use crate::k8s::names::enumerate;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Cluster, Error, RequeueAfter, Store, WorkQueue, finalizer};
use crate::namespaces::bindings::Bindings;
use crate::ownership::plan::peer_selector;
use crate::pods::plan::home::HomePod;
use crate::pods::plan::lifecycle::{Ending, Observed};
use crate::pods::plan::status;

const RECHECK: Duration = Duration::from_millis(500);
const FORCED: &str = "the peer is let go by force";

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_api: Cluster,
    pub home_pods: Arc<Store<HomePod>>,
    pub bindings: Arc<Bindings>,
    pub recorder: Arc<Recorder>,
}

impl Context {
    pub async fn run(self) {
        self.peer.until_config(Config::is_leaving).await;
        self.home_pods.listed("").await;
        let queue = WorkQueue::new(&self.peer.name, "teardown");
        queue.add(());
        queue.run(1, |()| self.step()).await;
    }

    async fn step(&self) -> Result<RequeueAfter, Error> {
        let (Self { home, peer, home_api, .. }, latest) = (self, self.peer.latest());
        let was_connected = latest.status.as_ref().is_some_and(|status| status.cluster_id.is_some());
        match self.blocker(was_connected) {
            Some(_) if latest.metadata.annotation(keys::FORCE).is_some_and(keys::is_yes) => {
                // A node whose pods are not yet gone is made again, so this goes on until a pass finds nothing.
                let is_clear = home.nodes_of(&peer.name).is_empty() && self.lingering_pods().is_empty();
                self.abandon().await?;
                if !is_clear {
                    return Ok(Some(RECHECK));
                }
            }
            Some(blocker) => {
                peer.set_condition(condition::READY, Err(blocker), &peer.config());
                return Ok(Some(RECHECK));
            }
            None => {}
        }
        // A test may have been under way. Its pods end by themselves, so a failure here holds nothing up.
        if peer.is_up() {
            crate::canary::remove_leftovers(home, peer, &self.peer_api).await.ok();
        }
        crate::network::link::cancel(home, home_api, &peer.name).await?;
        credentials::Secrets { home, home_api, peer }.discard().await?;
        finalizer::toggle(&kube::Api::all(home_api.kube()), keys::FINALIZER, latest).await?;
        tracing::info!("unpeered");
        Ok(None)
    }

    /// A pod that only someone's finalizer keeps is no longer ours to wait for.
    fn lingering_pods(&self) -> Vec<Key> {
        self.home_pods.select(|key, pod| (!(pod.is_deleting() && pod.phase.is_final())).then(|| key.clone()))
    }

    fn blocker(&self, was_connected: bool) -> Option<Cause> {
        let Self { home, peer, bindings, .. } = self;
        let waiting = |message: String| Some(Cause::new(Reason::Draining, message));
        let (namespaces, pods, health) = (
            bindings.remaining(),
            self.lingering_pods(),
            peer.state.borrow().condition(condition::SCHEDULABLE).cloned(),
        );
        if let Some(Err(down)) = health.filter(|_| was_connected)
            && down.reason != Reason::NoticeGiven
        {
            let force =
                format!("run `spillway unpeer {} --force` or set the annotation {}=true", peer.name, keys::FORCE);
            Some(Cause::new(Reason::PeerUnavailable, format!("{down} To let go without cleaning up there, {force}.")))
        } else if was_connected && !bindings.is_complete() {
            waiting("Reading the peer.".to_owned())
        } else if !namespaces.is_empty() {
            let explained = namespaces
                .iter()
                .filter_map(|(_, why)| why.clone())
                .max_by_key(|why| why.reason == Reason::VolumesRemain);
            explained.or_else(|| {
                waiting(format!("Closing namespaces {}.", enumerate(namespaces.iter().map(|(name, _)| name))))
            })
        } else if !pods.is_empty() {
            waiting(format!("Waiting for pods {}.", enumerate(pods)))
        } else {
            home.nodes_of(&peer.name).first().and_then(|(node, _)| waiting(format!("Removing node {node}.")))
        }
    }

    /// Clears home without the peer's help, and says what stays there.
    async fn abandon(&self) -> Result<(), Error> {
        let Self { home, peer, home_api, .. } = self;
        for (name, uid) in home.nodes_of(&peer.name) {
            home_api.all::<Node>().delete(&name, &uid, FORCED).await?;
        }
        for (key, summary) in self.home_pods.entries(None) {
            let (pods, pod, lost) =
                (home_api.namespaced(&key.namespace), summary.object.open(), Observed::Ended(None, Ending::Disrupted));
            pods.change(Some("status"), &pod, &status::report(&pod, &lost, None, &peer.addressing(), Timestamp::now()))
                .await?;
            pods.delete_within(&key.name, summary.uid(), Some(0), FORCED).await?;
        }
        let selector = peer_selector(peer.home_id(), &peer.name);
        let message = format!(
            "Let go by force. Our namespaces, with any pods and data in them, are still on the peer. Claims of retained volumes hold theirs until `spillway invite ACCOUNT --revoke --delete-data`. There, run: kubectl delete namespaces -l {selector}"
        );
        tracing::warn!("{message}");
        self.recorder.write_now(peer.warning(&Cause::new(Reason::Abandoned, message))).await
    }
}
