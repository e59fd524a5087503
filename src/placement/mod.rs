//! Places unbound pods, over all peers and home. One replica runs this at a time, with watches of its own.

mod commit;
mod events;
mod limits;
mod pacing;
mod peers;
pub mod plan;
mod sizes;
mod snapshot;
mod ties;
pub mod webhook;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
pub use limits::Limits;
use parking_lot::Mutex;
use plan::pod_info::PodInfo;
use plan::returning::Returns;

use crate::cluster::Home;
use crate::k8s::events::Recorder;
use crate::k8s::fence::Fence;
use crate::k8s::object::Key;
use crate::k8s::store::Change;
use crate::k8s::{Cluster, Error, Handlers, RequeueAfter, Store, WorkQueue};
use crate::nodes::plan::HomeNode;
use crate::telemetry::metrics::METRICS;
use crate::ties::configuration::Configuration;

/// How long a virtual node gets no more pods of a workload whose pod it handed back.
const AVOIDANCE: Duration = Duration::from_mins(10);
/// How often a decision that waits for the watch on pods is tried again.
const WATCH_RECHECK: Duration = Duration::from_millis(250);

/// Asks for decisions. There is one key, since each offer changes the room for the next.
struct Trigger {
    queue: WorkQueue<()>,
    watches_room: AtomicBool,
}

impl Trigger {
    fn room_changed(&self) {
        self.queue.extend(self.watches_room.load(SeqCst).then_some(()));
    }
}

struct Controller {
    home: Arc<Home>,
    api: Cluster,
    trigger: Arc<Trigger>,
    pods: Store<PodInfo>,
    devices: crate::devices::Inventory,
    peers: peers::PeerWatches,
    sizes: sizes::Sizes,
    identities: crate::ties::Identities,
    configuration: Configuration,
    /// Until when each virtual node is avoided for each workload.
    hand_backs: Mutex<HashMap<(Key, Box<str>), Instant>>,
    /// Until when each pod is left alone, by its UID.
    paused: Mutex<HashMap<Box<str>, Instant>>,
    returns: Mutex<Returns>,
    pacing: Mutex<pacing::Pacing>,
    announcer: events::Announcer,
    recorder: Recorder,
}

pub async fn run(home: Arc<Home>, fence: Fence) {
    let api = home.api.fenced(&fence);
    let this = Arc::new(Controller {
        home: home.clone(),
        trigger: Arc::new(Trigger { queue: WorkQueue::new("", "placement"), watches_room: AtomicBool::new(true) }),
        pods: Store::default(),
        devices: crate::devices::Inventory::default(),
        peers: peers::PeerWatches::default(),
        sizes: sizes::Sizes::default(),
        identities: crate::ties::Identities::default(),
        configuration: Configuration::default(),
        hand_backs: Mutex::default(),
        paused: Mutex::default(),
        returns: Mutex::default(),
        pacing: Mutex::default(),
        announcer: events::Announcer::default(),
        recorder: Recorder::new(&api),
        api,
    });
    let _on_pods = Handlers::of(&this).on(&this.pods.changes, Controller::pod_changed);
    let _on_the_rest = Handlers::of(&this.trigger)
        .on(&home.foreign_clusters.changes, |trigger, _| trigger.queue.add(()))
        .on(&home.offloadings.changes, |trigger, _| trigger.queue.add(()))
        .on(&home.namespaces.changes, |trigger, change| {
            if change.old.as_ref().map(|old| &old.labels) != change.new.as_ref().map(|new| &new.labels) {
                trigger.room_changed();
            }
        })
        .on(&home.nodes.changes, |trigger, change| {
            if change.old.as_deref().map(HomeNode::summary) != change.new.as_deref().map(HomeNode::summary) {
                trigger.room_changed();
            }
        })
        .on(&home.claims.changes, |trigger, _| trigger.room_changed())
        .on(&home.volumes.changes, |trigger, _| trigger.room_changed());
    let _on_devices = this.devices.on_change(Handlers::of(&this.trigger), Trigger::room_changed);
    let _on_ties = this.on_changed_ties();
    let watch = home.informers.of::<Pod>().fields("status.phase!=Succeeded,status.phase!=Failed").fill(&this.pods);
    let decide = async {
        this.peers.follow(&home, &this.trigger);
        tokio::join!(this.pods.listed(""), this.devices.listed(), this.identities.listed());
        this.trigger.queue.add(());
        this.trigger.queue.run(1, |()| this.pass()).await;
    };
    tokio::join!(
        watch,
        this.devices.watch(&home.informers),
        this.identities.watch(&home.informers),
        decide,
        this.recorder.run()
    );
}

impl Controller {
    fn pod_changed(&self, change: &Change<PodInfo>) {
        for pod in change.new.iter().chain(&change.last).filter(|pod| pod.is_handed_back) {
            if let Some((workload, node)) = pod.workload().zip(pod.node.clone()) {
                self.hand_backs
                    .lock()
                    .insert((Key::new(&pod.key.namespace, workload), node), Instant::now() + AVOIDANCE);
            }
        }
        let is_unpriced =
            |pod: &PodInfo| pod.deletion_cost.is_none() && pod.offer.as_ref().is_some_and(|offer| offer.owns_cost);
        let is_placed_here =
            |pod: &PodInfo| pod.is_gated() || pod.is_asked || self.home.offloading(&pod.key.namespace).is_some();
        let is_newly_bound = change.old.as_ref().is_none_or(|old| old.node.is_none());
        if change.old == change.new {
            return;
        }
        if change
            .versions()
            .any(|pod| (pod.is_waiting() && is_placed_here(pod)) || (is_newly_bound && is_unpriced(pod)))
        {
            self.trigger.queue.add(());
        } else {
            self.trigger.room_changed();
        }
    }

    async fn pass(&self) -> Result<RequeueAfter, Error> {
        self.peers.follow(&self.home, &self.trigger);
        // Members of a group that came during a gap in the watch would be taken for missing.
        let is_failing = self.home.informers.problems.any(|it| it.is_of::<Pod>() && it.failure().is_some());
        if is_failing || self.pods.is_listing("") {
            return Ok(Some(WATCH_RECHECK));
        }
        // A change that comes during the decision may be the one that it finds itself waiting for.
        self.trigger.watches_room.store(true, SeqCst);
        let pods = self.pods.values();
        let sizes = self.sizes.of(&self.home, &self.api, &pods).await;
        let alike = self.pods_that_may_have_ties(&pods);
        let unread = self.read_configuration(&alike).await.inspect_err(|error| error.count("")).is_err();
        let began = Instant::now();
        let mut decision = plan::decide(&self.snapshot(pods, &alike, sizes));
        let taken = began.elapsed();
        METRICS.decision_seconds.with_label_values::<&str>(&[]).observe(taken.as_secs_f64());
        self.trigger.watches_room.store(decision.watches_room, SeqCst);
        *self.returns.lock() = std::mem::take(&mut decision.returns);
        self.announcer.announce(&decision, &self.recorder);
        let commits: Vec<_> = decision.changes.iter().map(|changes| self.commit(changes)).collect();
        let mut retries: Vec<_> = stream::iter(commits).buffer_unordered(commit::WRITERS).collect().await;
        for (pod, verdict) in decision.verdicts.iter().filter(|(pod, _)| pod.is_asked) {
            retries.push(self.answer(pod, verdict).await);
        }
        let next = self.pacing.lock().next_after(began, taken, self.pods.len());
        if !decision.is_partial {
            tokio::time::sleep_until(next.into()).await;
        }
        let timer =
            decision.wake_at.map(|moment| moment.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        let is_waiting = decision.watches_room || !decision.verdicts.is_empty();
        retries.extend([
            timer,
            unread.then_some(commit::FAILURE_PAUSE),
            decision.is_partial.then_some(Duration::ZERO),
            is_waiting.then(|| pacing::recheck_after(taken)),
        ]);
        Ok(retries.into_iter().flatten().min())
    }
}
