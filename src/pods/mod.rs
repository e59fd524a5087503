//! Runs the pods of one peer's virtual nodes there, and brings their status home.

mod adoption;
pub mod dependency;
pub mod events;
mod execute;
mod group;
pub mod plan;
mod reconcile;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::Eviction;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, Preconditions};
use parking_lot::Mutex;
use plan::Phase;
use plan::backoff::Backoff;
use plan::foreign::ForeignPod;
use plan::home::HomePod;
use plan::lifecycle::Departed;

use crate::api::reason::Reason;
use crate::cluster::{ForeignObjects, Home, Peer, PeerNodes};
use crate::k8s::contention::Contention;
use crate::k8s::events::Recorder;
use crate::k8s::object::{Key, named};
use crate::k8s::problems::Problems;
use crate::k8s::store::Change;
use crate::k8s::ttl_set::TtlSet;
use crate::k8s::{Absence, Cluster, Error, Handlers, Store, WorkQueue};
use crate::namespaces::bindings::Bindings;
use crate::pods::dependency::PodDependency;
use crate::pods::plan::replica_set::ForeignReplicaSet;
use crate::telemetry::metrics::METRICS;

/// This many workers keep an API server busy. More would only wait there, ahead of everyone else's calls.
const WORKERS: usize = 8;
/// A peer gets one more worker for each 4 ms of its round trip, since calls to a distant one are mostly under way.
const DISTANCE_PER_WORKER: Duration = Duration::from_millis(4);
const MOST_WORKERS: usize = 64;

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_problems: Arc<Problems>,
    pub peer_nodes: Arc<PeerNodes>,
    pub home_pods: Arc<Store<HomePod>>,
    pub foreign: Arc<ForeignObjects>,
    pub bindings: Arc<Bindings>,
    pub recorder: Arc<Recorder>,
    pub scale_ups: Arc<events::ScaleUps>,
    pub dependencies: Arc<[Box<dyn PodDependency>]>,
}

pub struct Controller {
    cx: Context,
    queue: WorkQueue<Key>,
    adoption: adoption::Adoption,
    contention: Contention,
    /// When we first saw each pod that has yet to be Ready.
    arrivals: Mutex<HashMap<Key, Instant>>,
    departed: Mutex<HashMap<Key, Departed>>,
    /// With the UID of the home pod whose foreign pods were lost.
    backoffs: Mutex<HashMap<Key, (Box<str>, Backoff)>>,
    /// The UIDs of the Jobs that would count a hand-back as a failure.
    unwilling_jobs: TtlSet<Box<str>>,
    /// Pods that wait for a dependency, by namespace.
    waiting: Mutex<HashMap<String, HashSet<Key>>>,
}

impl Context {
    pub async fn run(self) {
        self.home_pods.listed("").await;
        let this = Arc::new(Controller {
            queue: WorkQueue::new(&self.peer.name, "pods"),
            adoption: adoption::Adoption::new(&self.peer.name),
            contention: Contention::default(),
            arrivals: Mutex::default(),
            departed: Mutex::default(),
            backoffs: Mutex::default(),
            unwilling_jobs: TtlSet::new(Duration::from_hours(1)),
            waiting: Mutex::default(),
            cx: self,
        });
        let Self { peer, peer_problems, home_pods, foreign, bindings, dependencies, .. } = &this.cx;
        let mut handlers = Handlers::of(&this)
            .on(&home_pods.changes, Controller::home_changed)
            .on(&foreign.pods.changes, Controller::foreign_changed)
            .on(&foreign.replica_sets.changes, Controller::replica_set_changed)
            .on(&this.cx.scale_ups.changes, |this, key| this.queue.add(key.clone()))
            .on(&peer.resync, |this, namespace| this.resync(namespace.as_deref()))
            .on(&peer_problems.changes, |this, problem| {
                if problem.is_lasting() {
                    this.resync(problem.namespace.as_deref());
                }
            });
        for dependency in dependencies.iter() {
            handlers = dependency.watch(handlers);
            if let Some(per_pod) = dependency.per_pod() {
                handlers = handlers.on(&per_pod.store.changes, |this, change| {
                    let names = change.versions().filter_map(|object| object.meta.home_name());
                    names.for_each(|name| this.changed_abroad(Key::new(&change.key.namespace, name)));
                });
            }
        }
        this.resync(None);
        let workers =
            || MOST_WORKERS.min(WORKERS + bindings.round_trip().div_duration_f64(DISTANCE_PER_WORKER) as usize);
        tokio::join!(this.queue.run_within(workers, |key| this.reconcile(key)), this.adoption.run(&this.queue, peer));
    }
}

impl Controller {
    fn home_changed(&self, change: &Change<HomePod>) {
        let mut arrivals = self.arrivals.lock();
        match &change.new {
            Some(new) if new.ready => {
                let waited = arrivals.remove(&change.key).map(|arrived| arrived.elapsed().as_secs_f64());
                waited.into_iter().for_each(|seconds| {
                    METRICS.ready_seconds.with_label_values(&[&self.cx.peer.name]).observe(seconds);
                });
            }
            Some(new)
                if new.phase == Phase::Pending && change.old.as_ref().is_none_or(|old| old.uid() != new.uid()) =>
            {
                _ = arrivals.insert(change.key.clone(), Instant::now());
            }
            Some(new) if !new.phase.is_final() => {}
            _ => _ = arrivals.remove(&change.key),
        }
        self.queue.add(change.key.clone());
    }

    fn foreign_changed(&self, change: &Change<ForeignPod>) {
        let home_key = |pod: &ForeignPod| Key::new(&change.key.namespace, pod.home_name());
        let is_gone = |old: &&Arc<ForeignPod>| change.new.as_ref().is_none_or(|new| new.uid() != old.uid());
        if let Some(old) = change.old.as_ref().filter(is_gone)
            && let Some(departed) = Departed::of(old, change.last.as_ref(), Timestamp::now())
        {
            self.departed.lock().insert(home_key(old), departed);
        }
        if let Some(lost) = change.old.as_ref().filter(|old| is_gone(old) && !old.is_spare()) {
            let (key, mut backoffs) = (home_key(lost), self.backoffs.lock());
            let earlier =
                backoffs.get(&key).filter(|(source, _)| **source == *lost.source()).map(|(_, backoff)| *backoff);
            backoffs.insert(key, (lost.source().into(), Backoff::after_loss(earlier, Timestamp::now())));
        }
        change.versions().for_each(|pod| self.changed_abroad(home_key(pod)));
        // The last member to reach the peer lets the others go.
        if let Some(key) = change.new.as_deref().filter(|new| new.gated && change.old.is_none()).map(home_key)
            && let Some(home) = self.cx.home_pods.get(&key).filter(|home| home.group.is_some())
            && self.assembly(&key, &home).is_none_or(|assembly| assembly.lacks_only_unbound)
        {
            self.queue
                .extend(self.members(&key, &home).into_iter().filter(|(_, member)| !member.ready).map(|(key, _)| key));
        }
    }

    /// A ReplicaSet's status changes several times over, and that decides nothing.
    fn replica_set_changed(&self, change: &Change<ForeignReplicaSet>) {
        if !change.old.as_ref().zip(change.new.as_ref()).is_some_and(|(old, new)| old.is_like(new)) {
            self.changed_abroad(change.key.clone());
        }
    }

    /// A namespace that is still being listed is resynced as a whole once its binding opens.
    fn changed_abroad(&self, key: Key) {
        self.queue.extend(self.cx.bindings.is_open(&key.namespace).then_some(key));
    }

    /// Pods that are starting or ending go first, so that thousands of running ones do not hold them up.
    fn resync(&self, namespace: Option<&str>) {
        let (ours, pods) = (&self.cx.foreign, self.cx.home_pods.entries(namespace));
        let (settled, moving): (Vec<_>, Vec<_>) =
            pods.into_iter().partition(|(_, pod)| (pod.ready || pod.phase.is_final()) && !pod.is_deleting());
        self.queue.extend(moving.into_iter().map(|(key, _)| key));
        self.queue.extend_routinely(settled.into_iter().map(|(key, _)| key));
        self.queue.extend_routinely(ours.replica_sets.keys(namespace));
        let foreign = ours.pods.entries(namespace).into_iter();
        self.queue.extend_routinely(foreign.map(|(key, pod)| Key::new(key.namespace, pod.home_name())));
        for per_pod in self.cx.dependencies.iter().filter_map(|dependency| dependency.per_pod()) {
            let objects = per_pod.store.entries(namespace).into_iter();
            self.queue.extend_routinely(
                objects.filter_map(|(key, object)| Some(Key::new(key.namespace, object.meta.home_name()?))),
            );
        }
    }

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

/// Evicts a home pod, unless its disruption budget forbids that.
pub async fn evict(api: &Cluster, key: &Key, uid: &str, why: Reason) -> Result<(), Error> {
    let preconditions = Some(Preconditions { uid: Some(uid.to_owned()), resource_version: None });
    let eviction = Eviction {
        metadata: named(&key.name),
        delete_options: Some(DeleteOptions { preconditions, ..DeleteOptions::default() }),
    };
    if api.namespaced::<Pod>(&key.namespace).post(&key.name, "eviction", &eviction).await.found()?.is_some() {
        tracing::info!(reason = why.name(), "evicted Pod {key}");
    }
    Ok(())
}
