//! Runs the pods of one peer's virtual nodes there, and brings their status home.
//!
//! The queue's key is a home pod's name. For each, `reconcile` gathers what exists, has `plan::lifecycle` decide, and
//! has `execute` write. A *dependency* puts something on the peer that a pod needs: copies, claims or tokens. A
//! *resync* queues every pod name of a namespace, or of all.

mod adoption;
mod answer;
pub mod dependency;
pub mod events;
mod eviction;
mod execute;
mod gather;
mod hand_back;
pub mod news;
mod outage;
pub mod owners;
pub mod plan;
mod reconcile;
pub mod release;
mod report;
mod up_to_date;
mod write_back;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dependency::PodDependency;
pub use eviction::{evict, try_eviction};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use parking_lot::Mutex;
use plan::backoff::Backoff;
use plan::lifecycle::{Departed, was_discarded};
use up_to_date::UpToDate;

use crate::api::keys;
use crate::cluster::answers::Answers;
use crate::cluster::handles::NamespaceHandles;
use crate::cluster::{ForeignObjects, Home, HomeStorage, Peer, PeerNodes, SessionPods};
use crate::k8s::contention::Contention;
use crate::k8s::events::Recorder;
use crate::k8s::object::Key;
use crate::k8s::problems::Problems;
use crate::k8s::store::Change;
use crate::k8s::ttl_set::TtlSet;
use crate::k8s::{Cluster, Handlers, RequeueAfter, WorkQueue};
use crate::model::pod::Phase;
use crate::model::pod::foreign::ForeignPod;
use crate::model::pod::home::HomePod;
use crate::model::pod::replica_set::ForeignReplicaSet;
use crate::ownership::plan::Serialized;
use crate::telemetry::metrics::METRICS;

/// This many workers keep an API server busy. More would only wait there, ahead of everyone else's calls.
const WORKERS: usize = 8;
/// A peer gets one more worker for each 4 ms of its round trip, since workers spend most of a call to a distant peer
/// waiting for the network.
const DISTANCE_PER_WORKER: Duration = Duration::from_millis(4);
const MOST_WORKERS: usize = 64;

/// What the pods' controller uses.
pub struct Context {
    pub home: Arc<Home>,
    pub home_storage: Arc<HomeStorage>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_problems: Arc<Problems>,
    pub peer_nodes: Arc<PeerNodes>,
    pub home_pods: Arc<SessionPods>,
    pub foreign: Arc<ForeignObjects>,
    pub handles: Arc<NamespaceHandles>,
    pub recorder: Arc<Recorder>,
    /// What the peer's Events say about the foreign pods that have not run yet.
    pub news: Arc<news::News>,
    pub answers: Arc<Answers>,
    pub dependencies: Arc<[Box<dyn PodDependency>]>,
}

/// The controller of one peer's pods. All that it remembers here is safe to lose.
pub struct Controller {
    cx: Context,
    queue: WorkQueue<Key>,
    adoption: adoption::Adoption,
    /// Counts repeated writes, to pause those that something on the peer keeps undoing.
    contention: Contention,
    /// When we first saw each pod that has yet to be Ready.
    arrivals: Mutex<HashMap<Key, Instant>>,
    /// The foreign pod that disappeared most recently under each home pod's name.
    departed: Mutex<HashMap<Key, Departed>>,
    backoffs: Mutex<HashMap<Key, PodBackoff>>,
    /// The inputs with which each pod last needed no write on the peer, so that its foreign pod is not worked out
    /// again.
    up_to_date: UpToDate,
    /// The images that the peer has pulled, each with the namespace for which it did.
    pulled_images: TtlSet<Key>,
    /// The ConfigMaps of reservations that the peer has accepted in a dry run.
    accepted_holds: TtlSet<Key>,
    /// Pods that wait for a dependency, or for the peer to show that it can pull an image, by namespace.
    waiting: Mutex<HashMap<String, HashSet<Key>>>,
}

/// The pause before one home pod's next foreign pod, which grows as the peer loses them.
struct PodBackoff {
    home_uid: Box<str>,
    backoff: Backoff,
}

impl PodBackoff {
    /// The backoff, unless it belongs to another home pod of the same name.
    fn of(&self, home_uid: &str) -> Option<Backoff> {
        (*self.home_uid == *home_uid).then_some(self.backoff)
    }
}

impl Context {
    pub async fn run(self) {
        self.home_pods.listed().await;
        let this = Arc::new(Controller {
            queue: WorkQueue::new(&self.peer.name, "pods"),
            adoption: adoption::Adoption::new(&self.peer.name),
            contention: Contention::default(),
            arrivals: Mutex::default(),
            departed: Mutex::default(),
            backoffs: Mutex::default(),
            up_to_date: UpToDate::default(),
            pulled_images: TtlSet::new(Duration::from_hours(1)),
            accepted_holds: TtlSet::new(Duration::from_hours(1)),
            waiting: Mutex::default(),
            cx: self,
        });
        let Self { peer, peer_problems, peer_nodes, home_pods, foreign, handles, dependencies, .. } = &this.cx;
        let mut handlers = Handlers::of(&this)
            .on(&home_pods.changes, Controller::home_changed)
            .on(&foreign.pods.changes, Controller::foreign_changed)
            .on(&foreign.replica_sets.changes, Controller::replica_set_changed)
            .on(&foreign.copies.of::<ConfigMap>().changes, Controller::config_map_changed)
            .on(&this.cx.news.changes, |this, key| this.queue.add(key.clone()))
            .on(&peer.resync, |this, namespace| this.resync(namespace.as_deref()))
            .on(&peer_problems.changes, |this, problem| {
                if problem.is_lasting() {
                    this.resync(problem.namespace.as_deref());
                }
            });
        // A ReplicaSet's template also depends on the peer's nodes and on the addresses of Services there.
        // `count_resync` queues nothing, but has each pod checked again at its next pass.
        handlers = handlers
            .on(&foreign.copies.of::<k8s_openapi::api::core::v1::Service>().changes, |this, _| {
                this.up_to_date.count_resync();
            })
            .on(&peer_nodes.nodes.changes, |this, change| {
                if change.old != change.new {
                    this.up_to_date.count_resync();
                }
            });
        for dependency in dependencies.iter() {
            handlers = dependency.watch(handlers);
            // Some dependencies make an object for each pod, such as the Secret with its tokens.
            if let Some(per_pod) = dependency.per_pod() {
                handlers = handlers.on(&per_pod.store.changes, Controller::dependency_object_changed);
            }
        }
        this.resync(None);
        let workers = || workers_for(handles.round_trip());
        let adopt = this.adoption.run(|key| this.queue.add(key), || peer.config().spec().replica_sets_per_second);
        tokio::join!(this.queue.run_within(workers, |key| this.reconcile(key)), adopt);
    }
}

fn workers_for(round_trip: Duration) -> usize {
    let for_distance = round_trip.div_duration_f64(DISTANCE_PER_WORKER) as usize;
    MOST_WORKERS.min(WORKERS + for_distance)
}

impl Controller {
    fn home_changed(&self, change: &Change<HomePod>) {
        self.time_arrival(change);
        self.queue.add(change.key.clone());
    }

    /// Measures the time from a pod's arrival to its first being Ready.
    fn time_arrival(&self, change: &Change<HomePod>) {
        let mut arrivals = self.arrivals.lock();
        let is_new = |pod: &HomePod| change.old.as_ref().is_none_or(|old| old.uid() != pod.uid());
        match &change.new {
            Some(pod) if pod.ready => {
                if let Some(arrived) = arrivals.remove(&change.key) {
                    let seconds = arrived.elapsed().as_secs_f64();
                    METRICS.ready_seconds.with_label_values(&[&self.cx.peer.name]).observe(seconds);
                }
            }
            Some(pod) if pod.phase == Phase::Pending && is_new(pod) => {
                arrivals.insert(change.key.clone(), Instant::now());
            }
            Some(pod) if !pod.phase.is_final() => {}
            _ => {
                arrivals.remove(&change.key);
            }
        }
    }

    fn foreign_changed(&self, change: &Change<ForeignPod>) {
        let home_key = |pod: &ForeignPod| Key::new(&change.key.namespace, pod.home_name());
        if let Some(old) = &change.old
            && change.new.as_ref().is_none_or(|new| new.uid() != old.uid())
        {
            self.note_departure(home_key(old), old, change.final_state.as_ref());
        }
        for pod in change.old_and_new() {
            self.changed_on_peer(home_key(pod));
        }
        if let Some(old) = &change.old
            && change.new.as_ref().is_none_or(|new| new.uid() != old.uid() || new.has_run)
        {
            self.cx.news.forget(old);
        }
    }

    /// Remembers that a foreign pod is gone. `last` is its final state, if the watch told it.
    fn note_departure(&self, key: Key, pod: &Arc<ForeignPod>, last: Option<&Arc<ForeignPod>>) {
        // A foreign pod that we deleted because its reservation was given up does not count as lost.
        if was_discarded(pod, self.cx.home_pods.get_with_reserved(&key).as_deref()) {
            return;
        }
        let now = Timestamp::now();
        if let Some(departed) = Departed::of(pod, last, now) {
            self.departed.lock().insert(key.clone(), departed);
        }
        // A spare is a ReplicaSet's pod that never left our scheduling gate, so its going is no loss.
        if !pod.is_spare() {
            let mut backoffs = self.backoffs.lock();
            // A foreign pod's `source` is the UID of its home pod.
            let earlier = backoffs.get(&key).and_then(|earlier| earlier.of(pod.source()));
            backoffs
                .insert(key, PodBackoff { home_uid: pod.source().into(), backoff: Backoff::after_loss(earlier, now) });
        }
    }

    /// Queues the pods of a reservation once it is released.
    fn config_map_changed(&self, change: &Change<Serialized>) {
        if change.old.is_none() && change.key.name.starts_with(keys::HOLD_PREFIX) {
            for (key, _) in self.cx.home_pods.members(&change.key) {
                self.changed_on_peer(key);
            }
        }
    }

    /// Queues the pod, unless its ReplicaSet's change decides nothing, as with most of the status updates.
    fn replica_set_changed(&self, change: &Change<ForeignReplicaSet>) {
        if change.new.as_ref().is_some_and(|new| new.counts_a_pod) {
            self.adoption.note_counted(&change.key);
        }
        if let Some(old) = &change.old
            && let Some(new) = &change.new
            && old.is_equivalent_to(new)
        {
            return;
        }
        self.changed_on_peer(change.key.clone());
    }

    fn dependency_object_changed(&self, change: &Change<Serialized>) {
        for name in change.old_and_new().filter_map(|object| object.meta.home_name()) {
            self.changed_on_peer(Key::new(&change.key.namespace, name));
        }
    }

    /// Queues the pod if its namespace's handle is open. A namespace that is still being listed is resynced as a whole
    /// once the handle opens.
    fn changed_on_peer(&self, key: Key) {
        if self.cx.handles.has_handle(&key.namespace) {
            self.queue.add(key);
        }
    }

    /// Queues each pod name under which anything exists. Pods that are starting or ending go first, so that thousands
    /// of running ones do not hold them up.
    fn resync(&self, namespace: Option<&str>) {
        self.up_to_date.count_resync();
        let mut urgent = Vec::new();
        let mut routine = Vec::new();
        for (key, pod) in self.cx.home_pods.entries_with_reserved(namespace) {
            let is_settled = (pod.ready || pod.phase.is_final()) && !pod.is_deleting();
            if is_settled {
                routine.push(key);
            } else {
                urgent.push(key);
            }
        }
        self.queue.extend(urgent);
        self.queue.extend_routinely(routine);
        self.queue.extend_routinely(self.cx.foreign.replica_sets.keys(namespace));
        let foreign_pods = self.cx.foreign.pods.entries(namespace).into_iter();
        self.queue.extend_routinely(foreign_pods.map(|(key, pod)| Key::new(key.namespace, pod.home_name())));
        for per_pod in self.cx.dependencies.iter().filter_map(|dependency| dependency.per_pod()) {
            let objects = per_pod.store.entries(namespace).into_iter();
            let keys = objects.filter_map(|(key, object)| Some(Key::new(key.namespace, object.meta.home_name()?)));
            self.queue.extend_routinely(keys);
        }
    }

    /// Has the pod looked at again when a dependency calls `wake_waiting`.
    fn start_waiting(&self, key: &Key) {
        self.waiting.lock().entry(key.namespace.clone()).or_default().insert(key.clone());
    }

    fn stop_waiting(&self, key: &Key) {
        if let Some(waiting) = self.waiting.lock().get_mut(&key.namespace) {
            waiting.remove(key);
        }
    }

    /// Queues the pods that wait for a dependency, in one namespace or in all.
    pub fn wake_waiting(&self, namespace: Option<&str>) {
        let woken: Vec<_> = self
            .waiting
            .lock()
            .extract_if(|name, _| namespace.is_none_or(|only| only == name))
            .flat_map(|(_, keys)| keys)
            .collect();
        self.queue.extend(woken);
    }
}

/// The shorter of two delays, where either is set.
fn sooner(one: RequeueAfter, other: RequeueAfter) -> RequeueAfter {
    one.into_iter().chain(other).min()
}
