//! Runs the pods of one peer's virtual nodes there, and brings their status home.

mod adoption;
mod dependencies;
pub mod events;
mod execute;
pub mod plan;
mod reconcile;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::cluster::Peer;
use crate::k8s::WorkQueue;
use crate::k8s::object::Key;
use crate::k8s::problems::Fault;
use crate::k8s::signal::Subscription;
use crate::k8s::store::Change;
use crate::telemetry::metrics::METRICS;
use plan::Phase;
use plan::foreign::ForeignPod;
use plan::home::HomePod;
use plan::lifecycle::Departed;
use plan::replica_set::ReplicaSet;

/// Enough to keep an API server busy. More would only wait there, ahead of everyone else's calls.
const WORKERS: usize = 8;
/// Calls to a distant peer are mostly under way, so it gets one more worker for each of these in its round trip.
const DISTANCE_PER_WORKER: Duration = Duration::from_millis(4);
const MOST_WORKERS: usize = 64;

struct Pods {
    peer: Arc<Peer>,
    queue: Arc<WorkQueue<Key>>,
    adoption: adoption::Adoption,
    lookups: dependencies::Lookups,
    /// When we first saw each pod that has yet to be Ready.
    arrivals: Mutex<HashMap<Key, Instant>>,
    departed: Mutex<HashMap<Key, Departed>>,
    /// Pods that wait for a copy or a claim, by namespace.
    waiting: Mutex<HashMap<String, HashSet<Key>>>,
}

pub async fn run(peer: Arc<Peer>) {
    peer.home_pods_listed().await;
    let pods = Arc::new(Pods {
        queue: WorkQueue::new(&peer.name, "pods"),
        adoption: adoption::Adoption::new(&peer.name),
        lookups: dependencies::Lookups::default(),
        arrivals: Mutex::default(),
        departed: Mutex::default(),
        waiting: Mutex::default(),
        peer,
    });
    let _triggers = subscribe(&pods);
    pods.resync(None);
    let workers = || MOST_WORKERS.min(WORKERS + pods.peer.round_trip().div_duration_f64(DISTANCE_PER_WORKER) as usize);
    tokio::join!(
        pods.queue.run_within(workers, |key| pods.reconcile(key)),
        pods.adoption.run(&pods.queue, pods.peer.spec().replica_sets_per_second)
    );
}

fn subscribe(pods: &Arc<Pods>) -> Vec<Subscription> {
    let peer = &pods.peer;
    let [on_home, on_foreign, on_replica_set, on_secret, on_resync, on_copy, on_claim, on_volume, on_trouble] =
        std::array::from_fn(|_| pods.clone());
    vec![
        peer.home_pods.subscribe(move |change| on_home.home_changed(change)),
        peer.ours.pods.subscribe(move |change| on_foreign.foreign_changed(change)),
        peer.ours.replica_sets.subscribe(move |change| on_replica_set.replica_set_changed(change)),
        peer.ours.secrets.subscribe(move |change| {
            let name = change.new.as_ref().or(change.old.as_ref()).and_then(|secret| secret.home_name());
            name.into_iter().for_each(|name| on_secret.changed_abroad(Key::new(&change.key.namespace, name)));
        }),
        peer.resync.subscribe(move |namespace| on_resync.resync(namespace.as_deref())),
        peer.informers.problems.subscribe(move |problem| {
            if !matches!(problem.fault, Fault::Interrupted(_)) {
                on_trouble.resync(problem.namespace.as_deref());
            }
        }),
        peer.sync_status.changes.subscribe(move |(_, key)| on_copy.wake_waiting(Some(&key.namespace))),
        peer.home.claims.subscribe(move |change| on_claim.wake_waiting(Some(&change.key.namespace))),
        peer.home.volumes.subscribe(move |_| on_volume.wake_waiting(None)),
    ]
}

impl Pods {
    fn home_changed(&self, change: &Change<HomePod>) {
        let mut arrivals = self.arrivals.lock();
        match &change.new {
            Some(new) if new.ready => {
                let waited = arrivals.remove(&change.key).map(|arrived| arrived.elapsed().as_secs_f64());
                waited
                    .into_iter()
                    .for_each(|seconds| METRICS.ready_seconds.with_label_values(&[&self.peer.name]).observe(seconds));
            }
            Some(new)
                if new.phase == Phase::Pending && change.old.as_ref().is_none_or(|old| old.uid() != new.uid()) =>
            {
                _ = arrivals.insert(change.key.clone(), Instant::now())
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
        change.old.iter().chain(&change.new).for_each(|pod| self.changed_abroad(home_key(pod)));
    }

    /// A ReplicaSet's status changes several times over, and that decides nothing.
    fn replica_set_changed(&self, change: &Change<ReplicaSet>) {
        if !change.old.as_ref().zip(change.new.as_ref()).is_some_and(|(old, new)| old.is_like(new)) {
            self.changed_abroad(change.key.clone());
        }
    }

    /// A namespace that is still being listed is resynced as a whole once its binding opens.
    fn changed_abroad(&self, key: Key) {
        self.queue.extend(self.peer.bindings.is_open(&key.namespace).then_some(key));
    }

    /// Pods that are starting or ending go first, so that thousands of running ones do not hold them up.
    fn resync(&self, namespace: Option<&str>) {
        let (ours, pods) = (&self.peer.ours, self.peer.home_pods.entries(namespace));
        let (settled, moving): (Vec<_>, Vec<_>) =
            pods.into_iter().partition(|(_, pod)| (pod.ready || pod.phase.is_final()) && !pod.is_deleting());
        self.queue.extend(moving.into_iter().map(|(key, _)| key));
        self.queue.extend_routinely(settled.into_iter().map(|(key, _)| key));
        self.queue.extend_routinely(ours.replica_sets.keys(namespace));
        let foreign = ours.pods.entries(namespace).into_iter();
        self.queue.extend_routinely(foreign.map(|(key, pod)| Key::new(key.namespace, pod.home_name())));
        let secrets = ours.secrets.entries(namespace).into_iter();
        self.queue
            .extend_routinely(secrets.filter_map(|(key, secret)| Some(Key::new(key.namespace, secret.home_name()?))));
    }

    fn wake_waiting(&self, namespace: Option<&str>) {
        let woken: Vec<_> = self
            .waiting
            .lock()
            .extract_if(|name, _| namespace.is_none_or(|only| only == name))
            .flat_map(|(_, keys)| keys)
            .collect();
        self.queue.extend(woken);
    }
}
