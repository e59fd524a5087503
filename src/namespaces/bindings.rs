//! The state of each home namespace on one peer. Controllers reach a foreign namespace only through its binding.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use kube::core::{ApiResource, DynamicObject};
use parking_lot::RwLock;
use serde_json::json;

use super::plan::lifecycle::State;
use crate::api::condition::Cause;
use crate::api::{NamespaceOffloading, keys};
use crate::cluster::{Home, Peer};
use crate::k8s::api::{Deletes, Updates};
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::raw::{Projection, Raw};
use crate::k8s::{Absence, Api, Cluster, Error, Store};
use crate::namespaces::plan::Eligibility;
use crate::ownership::plan::{Owner, is_owned_by};
use crate::pods::plan::replica_set;
use crate::storage::plan::Retention;

/// A foreign namespace whose stores are full, and the calls that its state allows. It serves for one pass.
pub struct Binding {
    pub owner: Arc<Owner>,
    pub eligibility: Eligibility,
    state: State,
    /// The namespace of this name is known to be the recorded one.
    is_confirmed: bool,
    api: Cluster,
}

/// The objects of one kind in a foreign namespace.
pub struct BoundObjects<'a, K>(&'a Binding, Api<K>);

impl<K> BoundObjects<'_, K> {
    pub fn writer(self) -> Option<Api<K>> {
        (self.0.state.may_create() && self.0.is_confirmed).then_some(self.1)
    }

    pub fn updater(self) -> Option<Api<K, Updates>> {
        self.0.state.may_update().then(|| self.1.cast())
    }

    pub fn cleaner(self) -> Api<K, Deletes> {
        self.1.cast()
    }
}

impl Binding {
    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn of<K: kube::Resource<DynamicType = ()>>(&self) -> BoundObjects<'_, K> {
        BoundObjects(self, self.api.namespaced(&self.owner.foreign_namespace))
    }

    pub fn dynamic(&self, resource: &ApiResource) -> BoundObjects<'_, DynamicObject> {
        BoundObjects(self, self.api.dynamic(resource, Some(&self.owner.foreign_namespace)))
    }

    /// Stores the answer to a write. One that lacks our labels is left out, since no watch would ever update it,
    /// and then this gives false.
    pub fn note<T: Projection>(&self, store: &Store<T>, answer: impl Into<Option<Raw>>) -> bool {
        let answer = answer.into();
        let is_labelled = answer.as_ref().is_none_or(|answer| is_owned_by(&answer.metadata, &self.owner.labels()));
        store.note(&self.owner.namespace, answer.filter(|_| is_labelled));
        is_labelled
    }

    /// Gates a ReplicaSet's template. That is part of deleting it, and sends nothing of home's.
    pub async fn gate_replica_set(&self, name: &str, uid: &str) -> Result<Option<Raw>, Error> {
        let template = json!({"spec": {"schedulingGates": replica_set::scheduling_gates()}});
        let patch = json!({"metadata": {"uid": uid}, "spec": {"template": template}});
        self.of::<ReplicaSet>().1.merge(name, None, patch).await.found()
    }

    /// Holds or releases a claim's data. That follows its volume in every state, and sends nothing of home's.
    pub async fn set_retention(&self, name: &str, uid: &str, change: Retention) -> Result<Option<Raw>, Error> {
        self.of::<PersistentVolumeClaim>().1.merge_strategically(name, None, change.patch(uid)).await.found()
    }

    /// Opens a stream to a subresource of a foreign pod.
    pub async fn relay(
        &self,
        (pod, subresource, query): (&str, &str, &str),
        request: http::request::Builder,
    ) -> Result<http::Response<hyper::body::Incoming>, Error> {
        let request = request.uri(format!("{}?{query}", self.of::<Pod>().1.path(pod, subresource)?));
        self.api.relay(request.body(kube::client::Body::empty()).map_err(tower::BoxError::from)?).await
    }
}

#[derive(Clone)]
struct Entry {
    owner: Arc<Owner>,
    state: State,
    /// What keeps an unwanted namespace on the peer.
    blocker: Option<Cause>,
    /// When its watches last began to tell what happens there.
    watched_since: Timestamp,
    /// The count of interruptions when the peer last showed the recorded UID.
    confirmed: u64,
}

pub struct Bindings {
    home: Arc<Home>,
    peer: Arc<Peer>,
    home_api: Cluster,
    peer_api: Cluster,
    entries: RwLock<BTreeMap<String, Entry>>,
    /// Since when every foreign namespace of ours has had an entry.
    completed: RwLock<Option<Timestamp>>,
    /// Counts the gaps in the watch on the peer's namespaces. During one, a namespace may be replaced unseen.
    interruptions: AtomicU64,
}

impl Bindings {
    pub fn new(home: &Arc<Home>, peer: &Arc<Peer>, home_api: &Cluster, peer_api: &Cluster) -> Self {
        Self {
            home: home.clone(),
            peer: peer.clone(),
            home_api: home_api.clone(),
            peer_api: peer_api.clone(),
            entries: RwLock::default(),
            completed: RwLock::default(),
            interruptions: AtomicU64::new(0),
        }
    }

    pub fn get(&self, namespace: &str) -> Option<Binding> {
        let entry = self.entries.read().get(namespace).filter(|entry| entry.state.is_open())?.clone();
        let (eligibility, is_confirmed) = (self.eligibility(namespace), entry.confirmed == self.interruptions());
        let state = entry.state.within(&eligibility);
        Some(Binding { owner: entry.owner, eligibility, state, is_confirmed, api: self.peer_api.clone() })
    }

    pub fn eligibility(&self, namespace: &str) -> Eligibility {
        let Self { home, peer, .. } = self;
        match (home.unreadable_offloading(namespace), home.offloading(namespace)) {
            (Some(why), _) => Eligibility::Unknown(why),
            (None, None) => Eligibility::Refused(super::plan::not_offloaded(namespace)),
            (None, Some(offloading))
                if !offloading.metadata.is_deleting()
                    && let Some(why) = home.unreadable_peer(&peer.name) =>
            {
                Eligibility::Unknown(why)
            }
            (None, Some(offloading)) => {
                let at_home = home.namespaces.get(&Key::global(namespace));
                let labels = at_home.as_ref().map(|at_home| &at_home.labels);
                super::plan::eligibility(&offloading, labels, &peer.latest(), &home.settings.namespace)
            }
        }
    }

    /// Nothing is evicted or deleted on a store's word that the namespace has no NamespaceOffloading.
    pub async fn confirms_refusal(&self, namespace: &str) -> Result<bool, Error> {
        if self.home.is_offloaded(namespace) {
            return Ok(matches!(self.eligibility(namespace), Eligibility::Refused(_)));
        }
        Ok(self.home_api.namespaced::<NamespaceOffloading>(namespace).metadata(keys::OFFLOADING_NAME).await?.is_none())
    }

    pub fn round_trip(&self) -> Duration {
        self.peer_api.round_trip()
    }

    pub(super) fn interrupt(&self) {
        self.interruptions.fetch_add(1, SeqCst);
    }

    pub(super) fn interruptions(&self) -> u64 {
        self.interruptions.load(SeqCst)
    }

    pub(super) fn confirmed(&self, namespace: &str) -> u64 {
        self.entries.read().get(namespace).map_or(0, |entry| entry.confirmed)
    }

    /// Tells whether that is news.
    pub(super) fn confirm(&self, namespace: &str, interruptions: u64) -> bool {
        let mut entries = self.entries.write();
        entries
            .get_mut(namespace)
            .is_some_and(|entry| std::mem::replace(&mut entry.confirmed, interruptions) != interruptions)
    }

    /// `None` if the namespace has nothing on the peer and has not been asked for.
    pub fn state(&self, namespace: &str) -> Option<State> {
        // Entries are made before the set is complete, so this is read first.
        let unsurveyed = (!self.is_complete()).then_some(State::Syncing(None));
        self.entries.read().get(namespace).map(|entry| entry.state.clone()).or(unsurveyed)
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
    pub(super) fn set(&self, owner: &Owner, state: State, blocker: Option<Cause>) -> bool {
        let mut entries = self.entries.write();
        let old = entries.get(&owner.namespace).filter(|old| *old.owner == *owner);
        let is_new = old.is_none_or(|old| old.state != state);
        let unbroken = old.filter(|old| !is_new || (old.state.is_open() && state.is_open()));
        let watched_since = unbroken.map_or_else(Timestamp::now, |old| old.watched_since);
        let confirmed = old.map_or(0, |old| old.confirmed);
        let entry = Entry { owner: Arc::new(owner.clone()), state, blocker, watched_since, confirmed };
        entries.insert(owner.namespace.clone(), entry);
        is_new
    }

    /// Tells whether there was an entry.
    pub(super) fn remove(&self, namespace: &str) -> bool {
        self.entries.write().remove(namespace).is_some()
    }

    pub fn is_complete(&self) -> bool {
        self.completed.read().is_some()
    }

    pub(super) fn mark_complete(&self) {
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
