//! How each home namespace stands on the peer. Features reach a foreign namespace only through its binding.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::RwLock;
use serde_json::{Value, json};

use crate::api::condition::Cause;
use crate::k8s::error::Absence;
use crate::k8s::{Cluster, Collection, Deletes, Error, Kind, Updates, kind};
use crate::namespaces::plan::Admission;
use crate::namespaces::plan::lifecycle::State;
use crate::ownership::plan::Owner;
use crate::pods::plan::replica_set;

/// A foreign namespace whose caches are full, and the calls that its state allows. It serves for one pass.
pub struct Binding {
    pub owner: Arc<Owner>,
    pub admission: Admission,
    state: State,
    api: Cluster,
}

impl Binding {
    pub(super) fn new(entry: Entry, admission: Admission, api: Cluster) -> Self {
        Self { owner: entry.owner, state: entry.state.within(&admission), admission, api }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn writer(&self, kind: Kind) -> Option<Collection> {
        self.state.may_create().then(|| self.objects(kind))
    }

    pub fn keeper(&self, kind: Kind) -> Option<Collection<Updates>> {
        self.state.may_update().then(|| self.objects(kind).limited())
    }

    pub fn cleaner(&self, kind: Kind) -> Collection<Deletes> {
        self.objects(kind).limited()
    }

    /// Gates a ReplicaSet's template. That is part of deleting it, and sends nothing of home's.
    pub async fn gate_replica_set(&self, name: &str, uid: &str) -> Result<Option<Value>, Error> {
        let patch = json!({"metadata": {"uid": uid}, "spec": {"template": {"spec": {"schedulingGates": replica_set::scheduling_gates()}}}});
        self.objects(kind::REPLICA_SETS).merge(name, None, &patch).await.found()
    }

    /// Opens a stream to a subresource of a foreign pod.
    pub async fn relay(
        &self,
        (pod, subresource, query): (&str, &str, &str),
        request: http::request::Builder,
    ) -> Result<http::Response<hyper::body::Incoming>, Error> {
        let request = request.uri(format!("{}?{query}", self.objects(kind::PODS).path(pod, Some(subresource))));
        self.api.relay(request.body(kube::client::Body::empty()).map_err(tower::BoxError::from)?).await
    }

    fn objects(&self, kind: Kind) -> Collection {
        self.api.of(kind, &self.owner.foreign_namespace)
    }
}

#[derive(Clone)]
pub(super) struct Entry {
    owner: Arc<Owner>,
    state: State,
    /// What keeps an unwanted namespace on the peer.
    blocker: Option<Cause>,
    /// When its watches last began to tell what happens there.
    watched_since: Timestamp,
}

#[derive(Default)]
pub struct Bindings {
    entries: RwLock<BTreeMap<String, Entry>>,
    /// Since when every foreign namespace of ours has had an entry.
    completed: RwLock<Option<Timestamp>>,
}

impl Bindings {
    /// `None` if the namespace has nothing on the peer and has not been asked for.
    pub fn state(&self, namespace: &str) -> Option<State> {
        // Entries are made before the set is complete, so this is read first.
        let unsurveyed = (!self.is_complete()).then_some(State::Syncing(None));
        self.entries.read().get(namespace).map(|entry| entry.state.clone()).or(unsurveyed)
    }

    pub(super) fn open(&self, namespace: &str) -> Option<Entry> {
        self.entries.read().get(namespace).filter(|entry| entry.state.is_open()).cloned()
    }

    pub fn is_open(&self, namespace: &str) -> bool {
        self.entries.read().get(namespace).is_some_and(|entry| entry.state.is_open())
    }

    pub fn all_open(&self) -> Vec<String> {
        self.entries.read().iter().filter(|(_, entry)| entry.state.is_open()).map(|(name, _)| name.clone()).collect()
    }

    /// A foreign pod that we did not see go was gone by this time.
    pub fn watched_since(&self, namespace: &str) -> Timestamp {
        let own = self.entries.read().get(namespace).map(|entry| entry.watched_since);
        own.or(*self.completed.read()).unwrap_or_else(Timestamp::now)
    }

    /// Tells whether the state is new.
    pub fn set(&self, owner: &Owner, state: State, blocker: Option<Cause>) -> bool {
        let mut entries = self.entries.write();
        let old = entries.get(&owner.namespace).filter(|old| *old.owner == *owner);
        let is_new = old.is_none_or(|old| old.state != state);
        let unbroken = old.filter(|old| !is_new || (old.state.is_open() && state.is_open()));
        let watched_since = unbroken.map_or_else(Timestamp::now, |old| old.watched_since);
        entries
            .insert(owner.namespace.clone(), Entry { owner: Arc::new(owner.clone()), state, blocker, watched_since });
        is_new
    }

    /// Tells whether there was an entry.
    pub fn remove(&self, namespace: &str) -> bool {
        self.entries.write().remove(namespace).is_some()
    }

    pub fn is_complete(&self) -> bool {
        self.completed.read().is_some()
    }

    pub fn mark_complete(&self) {
        *self.completed.write() = Some(Timestamp::now());
    }

    /// The namespaces that still have something on the peer, and what keeps it there.
    pub fn remaining(&self) -> Vec<(String, Option<Cause>)> {
        let remaining = |(namespace, entry): (&String, &Entry)| match &entry.state {
            State::Lost(_) => None,
            State::Syncing(why) => Some((namespace.clone(), why.clone())),
            _ => Some((namespace.clone(), entry.blocker.clone())),
        };
        self.entries.read().iter().filter_map(remaining).collect()
    }
}
