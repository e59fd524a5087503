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

#[derive(Clone, Debug)]
pub struct Problem {
    pub kind: String,
    /// The namespace under which the watch files its objects, if it serves only one.
    pub namespace: Option<String>,
    pub fault: Fault,
    /// Names the fault and its fix, for a user.
    pub message: String,
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// The watch has just failed, which most often passes.
    Interrupted(Failure),
    /// The watch keeps failing, so its store is out of date.
    Stale(Failure),
    /// The object exists, but its store has only an earlier version of it, or none.
    Unreadable(Key, Unreadable),
}

impl Problem {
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

    /// Whether a user should know of it.
    pub fn is_lasting(&self) -> bool {
        !matches!(self.fault, Fault::Interrupted(_))
    }
}

pub fn describe_unreadable(kind: &str, key: &Key, why: &Unreadable) -> String {
    format!(
        "{kind} {key} cannot be read: {why}. Correct it, or upgrade Spillway if it was written for a newer version."
    )
}

pub struct Problems {
    peer: String,
    /// Where the cluster is, as messages say it.
    place: String,
    entries: RwLock<BTreeMap<u64, Problem>>,
    /// Each problem, as it begins and as it ends.
    pub changes: Signal<Problem>,
}

/// The problem is over when this is dropped.
pub(super) struct Reported {
    problems: Arc<Problems>,
    id: u64,
    gauge: Option<prometheus::IntGauge>,
}

impl Problems {
    pub(super) fn new(cluster: &Cluster) -> Arc<Self> {
        let (peer, place) = (cluster.peer().to_owned(), cluster.place());
        Arc::new(Self { peer, place, entries: RwLock::default(), changes: Signal::default() })
    }

    pub(super) fn report(
        self: &Arc<Self>,
        resource: &ApiResource,
        namespace: Option<String>,
        fault: Fault,
    ) -> Reported {
        let (gauges, message) = match &fault {
            Fault::Interrupted(_) => (None, String::new()),
            Fault::Unreadable(key, why) => (Some(&UNREADABLE_OBJECTS), describe_unreadable(&resource.kind, key, why)),
            Fault::Stale(failure) => {
                let within = namespace.as_ref().map(|name| format!(" for namespace {name}")).unwrap_or_default();
                let fix = match failure {
                    Failure::Status { code: 403, .. } => "Grant the right to list and watch them.",
                    Failure::TooLarge => "One of them is that large by itself: remove it.",
                    _ => "Check that cluster's API server.",
                };
                let (plural, place) = (&resource.plural, &self.place);
                (Some(&FAILING_WATCHES), format!("The {plural}{within} cannot be watched {place}: {failure}. {fix}"))
            }
        };
        let gauge = gauges.map(|gauges| gauges.with_label_values(&[&self.peer, &resource.kind]));
        if let Some(gauge) = &gauge {
            gauge.inc();
            tracing::warn!("{message}");
        }
        let problem = Problem { kind: resource.kind.clone(), namespace, fault, message };
        let id = {
            let mut entries = self.entries.write();
            let id = entries.last_key_value().map_or(0, |(last, _)| last + 1);
            entries.insert(id, problem.clone());
            id
        };
        self.changes.emit(&problem);
        Reported { problems: self.clone(), id, gauge }
    }

    pub fn any(&self, test: impl Fn(&Problem) -> bool) -> bool {
        self.entries.read().values().any(test)
    }

    /// The oldest lasting problem that passes the test.
    pub fn find<T: From<Problem>>(&self, test: impl Fn(&Problem) -> bool) -> Option<T> {
        self.entries.read().values().find(|problem| problem.is_lasting() && test(problem)).cloned().map(T::from)
    }

    /// A watch that serves all namespaces and keeps failing.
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
        self.gauge.iter().for_each(prometheus::IntGauge::dec);
        let ended = self.problems.entries.write().remove(&self.id);
        if let Some(problem) = ended {
            self.problems.changes.emit(&problem);
        }
    }
}
