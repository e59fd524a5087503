//! What the watches on one cluster cannot read at present. Conditions and metrics are made from it.

use std::collections::BTreeMap;
use std::sync::Arc;

use kube::core::ApiResource;
use parking_lot::RwLock;

use super::metrics::{FAILING_WATCHES, UNREADABLE_OBJECTS};
use super::object::Key;
use super::raw::Unreadable;
use super::signal::Signal;
use super::{Cluster, Failure};

/// Something that one watch cannot read.
#[derive(Clone, Debug)]
pub struct Problem {
    pub kind: String,
    /// The home namespace whose foreign namespace is watched, or `None` for any other watch.
    pub namespace: Option<String>,
    pub fault: Fault,
    /// The message names the fault and its fix, for a user. An interruption has none.
    pub message: String,
}

/// The way in which a watch falls short.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The watch has been failing for no longer than `informer::TOLERANCE`, and will most likely recover.
    Interrupted(Failure),
    /// The watch keeps failing, so its store is out of date.
    Stale(Failure),
    /// The object exists, but its store has only an earlier version of it, or none.
    Unreadable(Key, Unreadable),
}

impl Problem {
    /// Whether the watch is on this kind.
    pub fn is_of<K: kube::Resource<DynamicType = ()>>(&self) -> bool {
        self.kind == K::kind(&())
    }

    pub fn failure(&self) -> Option<&Failure> {
        if let Fault::Interrupted(failure) | Fault::Stale(failure) = &self.fault { Some(failure) } else { None }
    }

    pub fn unreadable_key(&self) -> Option<&Key> {
        if let Fault::Unreadable(key, _) = &self.fault { Some(key) } else { None }
    }

    pub fn is_stale(&self) -> bool {
        matches!(self.fault, Fault::Stale(_))
    }

    /// Whether the problem is more than an interruption, so that a user should know of it.
    pub fn is_lasting(&self) -> bool {
        !matches!(self.fault, Fault::Interrupted(_))
    }
}

pub fn describe_unreadable(kind: &str, key: &Key, why: &Unreadable) -> String {
    format!(
        "{kind} {key} cannot be read: {why}. Correct it, or upgrade Spillway if it was written for a newer version."
    )
}

/// The present problems of the watches on one cluster.
pub struct Problems {
    peer: String,
    /// The words "on PEER" or "in this cluster", for messages.
    place: String,
    /// The keys rise with each report, so the oldest problem comes first.
    entries: RwLock<BTreeMap<u64, Problem>>,
    /// Each problem is emitted as it begins and as it ends.
    pub changes: Signal<Problem>,
}

/// A guard for a reported problem, which is over when the guard is dropped.
pub(super) struct Reported {
    problems: Arc<Problems>,
    id: u64,
    gauge: Option<prometheus::IntGauge>,
}

impl Problems {
    pub(super) fn new(cluster: &Cluster) -> Arc<Self> {
        Arc::new(Self {
            peer: cluster.peer().to_owned(),
            place: cluster.place(),
            entries: RwLock::default(),
            changes: Signal::default(),
        })
    }

    pub(super) fn report(
        self: &Arc<Self>,
        resource: &ApiResource,
        namespace: Option<String>,
        fault: Fault,
    ) -> Reported {
        let message = match &fault {
            Fault::Interrupted(_) => String::new(),
            Fault::Unreadable(key, why) => describe_unreadable(&resource.kind, key, why),
            Fault::Stale(failure) => self.describe_stale(resource, namespace.as_deref(), failure),
        };
        let labels = [&self.peer, &resource.kind];
        let gauge = match &fault {
            Fault::Interrupted(_) => None,
            Fault::Unreadable(..) => Some(UNREADABLE_OBJECTS.with_label_values(&labels)),
            Fault::Stale(_) => Some(FAILING_WATCHES.with_label_values(&labels)),
        };
        if let Some(gauge) = &gauge {
            gauge.inc();
            tracing::warn!("{message}");
        }
        let problem = Problem { kind: resource.kind.clone(), namespace, fault, message };
        let id = self.insert(problem.clone());
        self.changes.emit(&problem);
        Reported { problems: self.clone(), id, gauge }
    }

    fn describe_stale(&self, resource: &ApiResource, namespace: Option<&str>, failure: &Failure) -> String {
        let within = namespace.map(|name| format!(" for namespace {name}")).unwrap_or_default();
        let fix = match failure {
            Failure::Status { code: 403, .. } => "Grant the right to list and watch them.",
            Failure::TooLarge => "One of them is that large by itself: remove it.",
            _ => "Check that cluster's API server.",
        };
        format!("The {}{within} cannot be watched {}: {failure}. {fix}", resource.plural, self.place)
    }

    fn insert(&self, problem: Problem) -> u64 {
        let mut entries = self.entries.write();
        let id = entries.last_key_value().map_or(0, |(last, _)| last + 1);
        entries.insert(id, problem);
        id
    }

    pub fn any(&self, test: impl Fn(&Problem) -> bool) -> bool {
        self.entries.read().values().any(test)
    }

    /// The oldest lasting problem that passes the test.
    pub fn find<T: From<Problem>>(&self, test: impl Fn(&Problem) -> bool) -> Option<T> {
        self.entries.read().values().find(|problem| problem.is_lasting() && test(problem)).cloned().map(T::from)
    }

    /// The problem of a watch that serves all namespaces and keeps failing, if there is one.
    pub fn stale_everywhere<T: From<Problem>>(&self) -> Option<T> {
        self.find(|problem| problem.namespace.is_none() && problem.is_stale())
    }

    pub fn unreadable_keys<K: kube::Resource<DynamicType = ()>>(&self) -> Vec<Key> {
        let entries = self.entries.read();
        entries.values().filter(|problem| problem.is_of::<K>()).filter_map(Problem::unreadable_key).cloned().collect()
    }
}

impl Drop for Reported {
    fn drop(&mut self) {
        if let Some(gauge) = &self.gauge {
            gauge.dec();
        }
        let ended = self.problems.entries.write().remove(&self.id);
        if let Some(problem) = ended {
            self.problems.changes.emit(&problem);
        }
    }
}
