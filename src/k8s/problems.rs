//! What the watches on one cluster cannot read at present. Conditions and metrics are made from it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;

use super::object::Key;
use super::signal::{Signal, Subscription};
use super::{Error, Kind};
use crate::api::condition::Finding;
use crate::telemetry::metrics::METRICS;

#[derive(Clone, Debug)]
pub struct Trouble {
    pub kind: Kind,
    /// The namespace under which the watch files its objects, if it serves only one.
    pub namespace: Option<String>,
    pub cause: Cause,
}

#[derive(Clone, Debug)]
pub enum Cause {
    /// The watch has just failed, which most often passes.
    Interrupted(Error),
    /// The watch keeps failing, so its cache is out of date.
    Stale(Error),
    /// The object exists, but its cache has only an earlier version of it, or none.
    Unreadable(Key, String),
}

impl Trouble {
    pub fn error(&self) -> Option<&Error> {
        if let Cause::Interrupted(error) | Cause::Stale(error) = &self.cause { Some(error) } else { None }
    }

    pub fn is_stale(&self) -> bool {
        matches!(self.cause, Cause::Stale(_))
    }
}

pub fn unreadable(kind: Kind, key: &Key, why: &str) -> Finding {
    let fix = "Correct it, or upgrade Spillway if it was written for a newer version.";
    Finding::new("ObjectUnreadable", format!("{} {key} cannot be read: {why}. {fix}", kind.name))
}

pub struct Troubles {
    peer: String,
    /// The cluster, as messages name it.
    cluster: String,
    entries: RwLock<BTreeMap<u64, Trouble>>,
    changes: Signal<Trouble>,
}

/// The trouble is over when this is dropped.
pub(super) struct Reported {
    troubles: Arc<Troubles>,
    id: u64,
    gauge: Option<prometheus::IntGauge>,
}

impl Troubles {
    pub(super) fn new(peer: &str, cluster: &str) -> Arc<Self> {
        let (peer, cluster) = (peer.to_owned(), cluster.to_owned());
        Arc::new(Self { peer, cluster, entries: RwLock::default(), changes: Signal::default() })
    }

    pub(super) fn report(self: &Arc<Self>, trouble: Trouble) -> Reported {
        let gauges = match trouble.cause {
            Cause::Interrupted(_) => None,
            Cause::Stale(_) => Some(&METRICS.failing_watches),
            Cause::Unreadable(..) => Some(&METRICS.unreadable_objects),
        };
        let gauge = gauges.map(|gauges| gauges.with_label_values(&[self.peer.as_str(), trouble.kind.name]));
        gauge.iter().for_each(prometheus::IntGauge::inc);
        if let Some(finding) = self.describe(&trouble) {
            tracing::warn!("{finding}");
        }
        let id = {
            let mut entries = self.entries.write();
            let id = entries.last_key_value().map_or(0, |(last, _)| last + 1);
            entries.insert(id, trouble.clone());
            id
        };
        self.changes.emit(&trouble);
        Reported { troubles: self.clone(), id, gauge }
    }

    /// The callback gets each trouble that begins or ends.
    pub fn subscribe(&self, callback: impl Fn(&Trouble) + Send + Sync + 'static) -> Subscription {
        self.changes.subscribe(callback)
    }

    pub fn any(&self, test: impl Fn(&Trouble) -> bool) -> bool {
        self.entries.read().values().any(test)
    }

    /// The oldest trouble that passes the test and that a user should know of.
    pub fn find(&self, test: impl Fn(&Trouble) -> bool) -> Option<Finding> {
        self.entries.read().values().filter(|trouble| test(trouble)).find_map(|trouble| self.describe(trouble))
    }

    /// A watch that serves all namespaces and keeps failing.
    pub fn stale_everywhere(&self) -> Option<Finding> {
        self.find(|trouble| trouble.namespace.is_none() && trouble.is_stale())
    }

    /// Why the first such object whose key passes the test cannot be read.
    pub fn unreadable(&self, kind: Kind, test: impl Fn(&Key) -> bool) -> Option<Finding> {
        self.find(|trouble| trouble.kind == kind && matches!(&trouble.cause, Cause::Unreadable(key, _) if test(key)))
    }

    pub fn unreadable_keys(&self, kind: Kind) -> Vec<Key> {
        let key = |trouble: &Trouble| match &trouble.cause {
            Cause::Unreadable(key, _) if trouble.kind == kind => Some(key.clone()),
            _ => None,
        };
        self.entries.read().values().filter_map(key).collect()
    }

    fn describe(&self, Trouble { kind, namespace, cause }: &Trouble) -> Option<Finding> {
        match cause {
            Cause::Interrupted(_) => None,
            Cause::Unreadable(key, why) => Some(unreadable(*kind, key, why)),
            Cause::Stale(error) => {
                let within = namespace.as_ref().map(|name| format!(" for namespace {name}")).unwrap_or_default();
                let fix = match error {
                    Error::Status { code: 403, .. } => "Grant the right to list and watch them.",
                    Error::TooLarge => "One of them is that large by itself: remove it.",
                    _ => "Check that cluster's API server.",
                };
                let message = format!("The {}{within} cannot be watched {}: {error}. {fix}", kind.plural, self.cluster);
                Some(Finding::new("WatchFailing", message))
            }
        }
    }
}

impl Drop for Reported {
    fn drop(&mut self) {
        self.gauge.iter().for_each(prometheus::IntGauge::dec);
        let ended = self.troubles.entries.write().remove(&self.id);
        ended.iter().for_each(|trouble| self.troubles.changes.emit(trouble));
    }
}
