//! What the watches on one cluster cannot read at present. Conditions and metrics are made from it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;

use super::object::Key;
use super::signal::{Signal, Subscription};
use super::{Error, Kind};
use crate::api::condition::Cause;
use crate::telemetry::metrics::METRICS;

#[derive(Clone, Debug)]
pub struct Problem {
    pub kind: Kind,
    /// The namespace under which the watch files its objects, if it serves only one.
    pub namespace: Option<String>,
    pub fault: Fault,
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// The watch has just failed, which most often passes.
    Interrupted(Error),
    /// The watch keeps failing, so its cache is out of date.
    Stale(Error),
    /// The object exists, but its cache has only an earlier version of it, or none.
    Unreadable(Key, String),
}

impl Problem {
    pub fn error(&self) -> Option<&Error> {
        if let Fault::Interrupted(error) | Fault::Stale(error) = &self.fault { Some(error) } else { None }
    }

    pub fn is_stale(&self) -> bool {
        matches!(self.fault, Fault::Stale(_))
    }
}

pub fn unreadable(kind: Kind, key: &Key, why: &str) -> Cause {
    let fix = "Correct it, or upgrade Spillway if it was written for a newer version.";
    Cause::new("ObjectUnreadable", format!("{} {key} cannot be read: {why}. {fix}", kind.name))
}

pub struct Problems {
    peer: String,
    /// The cluster, as messages name it.
    cluster: String,
    entries: RwLock<BTreeMap<u64, Problem>>,
    changes: Signal<Problem>,
}

/// The problem is over when this is dropped.
pub(super) struct Reported {
    problems: Arc<Problems>,
    id: u64,
    gauge: Option<prometheus::IntGauge>,
}

impl Problems {
    pub(super) fn new(peer: &str, cluster: &str) -> Arc<Self> {
        let (peer, cluster) = (peer.to_owned(), cluster.to_owned());
        Arc::new(Self { peer, cluster, entries: RwLock::default(), changes: Signal::default() })
    }

    pub(super) fn report(self: &Arc<Self>, problem: Problem) -> Reported {
        let gauges = match problem.fault {
            Fault::Interrupted(_) => None,
            Fault::Stale(_) => Some(&METRICS.failing_watches),
            Fault::Unreadable(..) => Some(&METRICS.unreadable_objects),
        };
        let gauge = gauges.map(|gauges| gauges.with_label_values(&[self.peer.as_str(), problem.kind.name]));
        gauge.iter().for_each(prometheus::IntGauge::inc);
        if let Some(cause) = self.describe(&problem) {
            tracing::warn!("{cause}");
        }
        let id = {
            let mut entries = self.entries.write();
            let id = entries.last_key_value().map_or(0, |(last, _)| last + 1);
            entries.insert(id, problem.clone());
            id
        };
        self.changes.emit(&problem);
        Reported { problems: self.clone(), id, gauge }
    }

    /// The callback gets each problem that begins or ends.
    pub fn subscribe(&self, callback: impl Fn(&Problem) + Send + Sync + 'static) -> Subscription {
        self.changes.subscribe(callback)
    }

    pub fn any(&self, test: impl Fn(&Problem) -> bool) -> bool {
        self.entries.read().values().any(test)
    }

    /// The oldest problem that passes the test and that a user should know of.
    pub fn find(&self, test: impl Fn(&Problem) -> bool) -> Option<Cause> {
        self.entries.read().values().filter(|problem| test(problem)).find_map(|problem| self.describe(problem))
    }

    /// A watch that serves all namespaces and keeps failing.
    pub fn stale_everywhere(&self) -> Option<Cause> {
        self.find(|problem| problem.namespace.is_none() && problem.is_stale())
    }

    /// Why the first such object whose key passes the test cannot be read.
    pub fn unreadable(&self, kind: Kind, test: impl Fn(&Key) -> bool) -> Option<Cause> {
        self.find(|problem| problem.kind == kind && matches!(&problem.fault, Fault::Unreadable(key, _) if test(key)))
    }

    pub fn unreadable_keys(&self, kind: Kind) -> Vec<Key> {
        let key = |problem: &Problem| match &problem.fault {
            Fault::Unreadable(key, _) if problem.kind == kind => Some(key.clone()),
            _ => None,
        };
        self.entries.read().values().filter_map(key).collect()
    }

    fn describe(&self, Problem { kind, namespace, fault }: &Problem) -> Option<Cause> {
        match fault {
            Fault::Interrupted(_) => None,
            Fault::Unreadable(key, why) => Some(unreadable(*kind, key, why)),
            Fault::Stale(error) => {
                let within = namespace.as_ref().map(|name| format!(" for namespace {name}")).unwrap_or_default();
                let fix = match error {
                    Error::Status { code: 403, .. } => "Grant the right to list and watch them.",
                    Error::TooLarge => "One of them is that large by itself: remove it.",
                    _ => "Check that cluster's API server.",
                };
                let message = format!("The {}{within} cannot be watched {}: {error}. {fix}", kind.plural, self.cluster);
                Some(Cause::new("WatchFailing", message))
            }
        }
    }
}

impl Drop for Reported {
    fn drop(&mut self) {
        self.gauge.iter().for_each(prometheus::IntGauge::dec);
        let ended = self.problems.entries.write().remove(&self.id);
        ended.iter().for_each(|problem| self.problems.changes.emit(problem));
    }
}
