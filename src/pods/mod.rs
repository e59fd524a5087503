//! Runs the pods of one peer's virtual nodes there, and brings their status home.

mod adoption;
pub mod events;
mod prerequisites;
mod reconcile;
mod steps;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::engine::Queue;
use crate::engine::cache::Change;
use crate::engine::signal::Subscription;
use crate::peer::Peer;
use crate::plan::object::Key;
use crate::plan::pods::Phase;
use crate::plan::pods::foreign::ForeignPod;
use crate::plan::pods::home::HomePod;
use crate::plan::pods::lifecycle::Departed;
use crate::telemetry::metrics::METRICS;

const WORKERS: usize = 32;

struct Pods {
    peer: Arc<Peer>,
    queue: Arc<Queue<Key>>,
    adoption: adoption::Adoption,
    lookups: prerequisites::Lookups,
    /// When we first saw each pod that has yet to be Ready.
    arrivals: Mutex<HashMap<Key, Instant>>,
    departed: Mutex<HashMap<Key, Departed>>,
    /// Pods that wait for a copy or a claim, by namespace.
    waiting: Mutex<HashMap<String, HashSet<Key>>>,
}

pub async fn run(peer: Arc<Peer>) {
    peer.home_pods_listed().await;
    let pods = Arc::new(Pods {
        queue: Queue::new(&peer.name, "pods"),
        adoption: adoption::Adoption::new(&peer.name),
        lookups: prerequisites::Lookups::default(),
        arrivals: Mutex::default(),
        departed: Mutex::default(),
        waiting: Mutex::default(),
        peer,
    });
    let _triggers = subscribe(&pods);
    pods.revisit(None);
    tokio::join!(
        pods.queue.run(WORKERS, |key| pods.reconcile(key)),
        pods.adoption.run(&pods.queue, pods.peer.spec().replica_sets_per_second)
    );
}

fn subscribe(pods: &Arc<Pods>) -> Vec<Subscription> {
    let peer = &pods.peer;
    let [on_home, on_foreign, on_carrier, on_secret, on_revisit, on_copy, on_claim, on_volume] =
        std::array::from_fn(|_| pods.clone());
    vec![
        peer.home_pods.subscribe(move |change| on_home.home_changed(change)),
        peer.ours.pods.subscribe(move |change| on_foreign.foreign_changed(change)),
        peer.ours.carriers.subscribe(move |change| on_carrier.queue.add(change.key.clone())),
        peer.ours.secrets.subscribe(move |change| {
            let name = change.new.as_ref().or(change.old.as_ref()).and_then(|secret| secret.home_name());
            on_secret.queue.extend(name.map(|name| Key::new(&change.key.namespace, name)));
        }),
        peer.revisit.subscribe(move |namespace| on_revisit.revisit(namespace.as_deref())),
        peer.ledger.changes.subscribe(move |(_, key)| on_copy.wake_waiting(Some(&key.namespace))),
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
        let Some(pod) = change.new.as_ref().or(change.old.as_ref()) else { return };
        let key = Key::new(&change.key.namespace, pod.home_name());
        if let Some(old) = change
            .old
            .as_ref()
            .filter(|old| old.node.is_some() && change.new.as_ref().is_none_or(|new| new.uid() != old.uid()))
        {
            // A pod that had finished before anyone deleted it is remembered so.
            let last = change.last.as_ref().filter(|_| old.is_deleting() || !old.phase.is_final()).unwrap_or(old);
            self.departed.lock().insert(key.clone(), Departed { pod: last.clone(), at: Timestamp::now() });
        }
        self.queue.add(key);
    }

    fn revisit(&self, namespace: Option<&str>) {
        let ours = &self.peer.ours;
        self.queue.extend(self.peer.home_pods.keys(namespace));
        self.queue.extend(ours.carriers.keys(namespace));
        let of_home = |key: &Key, name: Option<&str>| {
            name.filter(|_| namespace.is_none_or(|only| only == key.namespace))
                .map(|name| Key::new(&key.namespace, name))
        };
        self.queue.extend(ours.pods.select(|key, pod| of_home(key, Some(pod.home_name()))));
        self.queue.extend(ours.secrets.select(|key, secret| of_home(key, secret.home_name())));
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
