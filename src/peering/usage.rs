//! Measures what each namespace uses on one peer, by sampling.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::cluster::BoundPods;
use crate::cluster::Home;
use crate::k8s::Store;
use crate::k8s::resources::Resources;
use crate::pods::plan::Phase;
use crate::pods::plan::home::HomePod;
use crate::telemetry::metrics::METRICS;

pub(super) struct Meter {
    sampled: Instant,
    /// The resources that each namespace has series for.
    known: BTreeMap<String, Resources>,
}

impl Meter {
    pub fn new() -> Self {
        Self { sampled: Instant::now(), known: BTreeMap::new() }
    }

    pub fn sample(&mut self, home: &Home, peer: &str, pods: &BoundPods) {
        let seconds = std::mem::replace(&mut self.sampled, Instant::now()).elapsed().as_secs_f64();
        // For each namespace, what its unfinished pods request and what its running ones do.
        let mut sums = BTreeMap::<String, [Resources; 2]>::new();
        pods.select(|key, pod| {
            if !sums.contains_key(&key.namespace) {
                sums.insert(key.namespace.clone(), Default::default());
            }
            let counted = [!pod.phase.is_final(), pod.phase == Phase::Running];
            let own = sums.get_mut(&key.namespace)?.iter_mut().zip(counted);
            own.filter(|(_, is_counted)| *is_counted).for_each(|(sum, _)| sum.add(&pod.requests));
            None::<()>
        });
        for (namespace, [requested, _]) in &sums {
            self.known.entry(namespace.clone()).or_default().adjust(requested, 0);
        }
        self.known.retain(|namespace, known| {
            let [requested, running] = sums.remove(namespace).unwrap_or_default();
            let is_kept = requested != Resources::default() || home.is_offloaded(namespace);
            for (resource, _) in known.iter() {
                let (labels, units) =
                    ([peer, namespace, resource], |sum: &Resources| sum.get(resource) as f64 / 1000.0);
                if is_kept {
                    METRICS.requests.with_label_values(&labels).set(units(&requested));
                    METRICS.resource_seconds.with_label_values(&labels).inc_by(units(&running) * seconds);
                } else {
                    METRICS.requests.remove_label_values(&labels).ok();
                    METRICS.resource_seconds.remove_label_values(&labels).ok();
                }
            }
            is_kept
        });
    }
}
