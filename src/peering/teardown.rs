//! Lets go of a deleted ForeignCluster once the other controllers have emptied both sides, or when forced.
//!
//! To *let go* is to remove our finalizer. Until then, the Ready condition shows the *blocker*, which is what the
//! teardown waits for. A forced teardown *abandons* the peer: it clears home, and leaves our namespaces there.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;

use super::credentials;
use crate::api::condition::{self, Cause};
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::RegisteredNode;
use crate::cluster::handles::NamespaceHandles;
use crate::cluster::{Config, Home, Peer, SessionPods};
use crate::k8s::events::Recorder;
use crate::k8s::names::enumerate;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Cluster, Error, RequeueAfter, WorkQueue, finalizer};
use crate::ownership::plan::peer_selector;
use crate::pods::plan::lifecycle::{Ending, Observed};
use crate::pods::plan::status;

const RECHECK: Duration = Duration::from_millis(500);
/// The reason that is logged with each forced delete.
const FORCED: &str = "the peer is let go by force";

/// What the teardown of one peer uses.
pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_api: Cluster,
    pub home_pods: Arc<SessionPods>,
    pub handles: Arc<NamespaceHandles>,
    pub recorder: Arc<Recorder>,
}

impl Context {
    pub async fn run(self) {
        // The teardown begins once the ForeignCluster is being deleted.
        self.peer.until_config(Config::is_leaving).await;
        self.home_pods.listed().await;
        let queue = WorkQueue::new(&self.peer.name, "teardown");
        queue.add(());
        queue.run(1, |()| self.step()).await;
    }

    async fn step(&self) -> Result<RequeueAfter, Error> {
        let Self { home, peer, home_api, .. } = self;
        let latest = peer.latest();
        let was_connected = latest.status.as_ref().is_some_and(|status| status.cluster_id.is_some());
        if let Some(blocker) = self.blocker(was_connected) {
            let is_forced = latest.metadata.annotation(keys::FORCE).is_some_and(keys::is_yes);
            if !is_forced {
                peer.set_condition(condition::READY, Err(blocker), &peer.config());
                return Ok(Some(RECHECK));
            }
            // The operator makes a deleted virtual node again while it still has pods, so `abandon` is repeated until a
            // pass finds neither nodes nor pods.
            let was_clear = home.nodes_of(&peer.name).is_empty() && self.remaining_pods().is_empty();
            self.abandon().await?;
            if !was_clear {
                return Ok(Some(RECHECK));
            }
        }
        // A test of the peer's network or policies may have been under way. Its pods end by themselves, so a failure
        // here holds nothing up.
        if peer.is_up() {
            crate::canary::remove_leftovers(home, peer, &self.peer_api).await.ok();
        }
        // The link is the tunnel between home's gateway and this peer's, if there is one.
        crate::network::link::cancel(home, home_api, &peer.name).await?;
        credentials::Secrets { home, home_api, peer }.discard().await?;
        finalizer::toggle(&kube::Api::all(home_api.kube()), keys::FINALIZER, latest).await?;
        tracing::info!("unpeered");
        Ok(None)
    }

    /// The pods that we still wait for. A finished pod that only someone's finalizer keeps is not among them.
    fn remaining_pods(&self) -> Vec<Key> {
        self.home_pods.select(|key, pod| {
            let is_done = pod.is_deleting() && pod.phase.is_final();
            (!is_done).then(|| key.clone())
        })
    }

    /// What the teardown is waiting for, if anything. We have nothing on a peer that was never connected.
    fn blocker(&self, was_connected: bool) -> Option<Cause> {
        let Self { home, peer, handles, .. } = self;
        let draining = |message: String| Cause::new(Reason::Draining, message);
        let namespaces = handles.remaining();
        let pods = self.remaining_pods();
        if was_connected && let Some(unavailable) = self.unavailability() {
            return Some(unavailable);
        }
        // Until all our foreign namespaces are known, an empty `namespaces` proves nothing.
        if was_connected && !handles.is_complete() {
            return Some(draining("Reading the peer.".to_owned()));
        }
        if !namespaces.is_empty() {
            // Volumes that remain need the user to act, so they are named before any other cause.
            let causes = namespaces.iter().filter_map(|remaining| remaining.blocker.as_ref());
            if let Some(cause) = causes.max_by_key(|cause| cause.reason == Reason::VolumesRemain) {
                return Some(cause.clone());
            }
            let names = namespaces.iter().map(|remaining| &remaining.namespace);
            return Some(draining(format!("Closing namespaces {}.", enumerate(names))));
        }
        if !pods.is_empty() {
            return Some(draining(format!("Waiting for pods {}.", enumerate(pods))));
        }
        let nodes = home.nodes_of(&peer.name);
        let node = &nodes.first()?.name;
        Some(draining(format!("Removing node {node}.")))
    }

    /// Why we cannot clean up on the peer, if we cannot. A notice that the account will be revoked does not count,
    /// since it stops only new pods.
    fn unavailability(&self) -> Option<Cause> {
        let schedulable = self.peer.state.borrow().condition(condition::SCHEDULABLE).cloned()?;
        let down = schedulable.err().filter(|cause| cause.reason != Reason::NoticeGiven)?;
        let force =
            format!("run `spillway unpeer {} --force` or set the annotation {}=true", self.peer.name, keys::FORCE);
        Some(Cause::new(Reason::PeerUnavailable, format!("{down} To let go without cleaning up there, {force}.")))
    }

    /// Clears home without the peer's help, and says what stays there.
    async fn abandon(&self) -> Result<(), Error> {
        let Self { home, peer, home_api, .. } = self;
        for RegisteredNode { name, uid } in home.nodes_of(&peer.name) {
            home_api.all::<Node>().delete(&name, &uid, FORCED).await?;
        }
        for (key, summary) in self.home_pods.entries(None) {
            let pods = home_api.namespaced(&key.namespace);
            let pod = summary.object.open();
            // The pod fails with `DisruptionTarget`, as it would if the peer had lost it.
            let lost = Observed::Ended(None, Ending::Disrupted);
            let ended = status::report(&pod, &lost, None, &peer.addressing(), Timestamp::now());
            pods.change(Some("status"), &pod, &ended).await?;
            pods.delete_with_grace(&key.name, summary.uid(), Some(0), FORCED).await?;
        }
        let selector = peer_selector(peer.home_id(), &peer.name);
        let message = format!(
            "Let go by force. Our namespaces, with any pods and data in them, may still be on the peer. Claims of retained volumes hold theirs until `spillway invite ACCOUNT --revoke --delete-data`. There, run: kubectl delete namespaces -l {selector}"
        );
        tracing::warn!("{message}");
        self.recorder.write_now(peer.warning(&Cause::new(Reason::Abandoned, message))).await
    }
}
