//! Finds, takes and gives up foreign namespaces. We make our own, or mark one that the peer's admin reserved.
//!
//! The *marker* is a ConfigMap in a reserved namespace that says which home namespace uses it.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::ApiResource;
use parking_lot::Mutex;
use serde_json::json;

use super::plan::lifecycle::Found;
use super::plan::{self, NamespaceInfo};
use crate::api::keys;
use crate::cluster::Peer;
use crate::k8s::informer::Informers;
use crate::k8s::object::{Key, MetaExt, StringMap};
use crate::k8s::raw::Raw;
use crate::k8s::selector::has_all;
use crate::k8s::{Cluster, Error, Store};
use crate::ownership::plan::{Owner, is_owned_by, peer_selector};
use crate::reflection::leftovers;
use crate::reflection::plan::KINDS;

pub(super) struct Tenancy {
    peer: Arc<Peer>,
    api: Cluster,
    /// The namespaces that have our labels, whoever put them there, indexed by the home namespace that they name.
    pub labelled: Store<NamespaceInfo>,
    /// The reserved namespace whose marker names each home namespace.
    marked: Mutex<HashMap<String, String>>,
}

/// The names of the claims that would go with a namespace, apart from caches.
#[derive(Default)]
pub(super) struct Claims {
    /// Home waits until these are gone.
    pub blocking: Vec<String>,
    /// Home leaves the namespace to these.
    pub spared: Vec<String>,
}

impl Tenancy {
    pub fn new(peer: Arc<Peer>, api: Cluster) -> Self {
        let named =
            |_: &Key, namespace: &NamespaceInfo| namespace.labels.get(keys::NAMESPACE).cloned().into_iter().collect();
        Self { labelled: Store::within(&peer.budget).indexed_by(named), marked: Mutex::default(), peer, api }
    }

    pub fn reserved(&self) -> Vec<String> {
        self.peer.terms().map(|terms| terms.reserved).unwrap_or_default()
    }

    pub async fn watch(&self, informers: &Informers) {
        let peer = &self.peer;
        let tenant = peer.tenant().map_or(format!("!{}", keys::TENANT), |own| format!("{}={own}", keys::TENANT));
        let selector = format!("{},{tenant}", peer_selector(peer.home_id(), &peer.name));
        informers.of::<Namespace>().labels(&selector).fill(&self.labelled).await;
    }

    pub async fn read_markers(&self) -> Result<(), Error> {
        for name in self.reserved() {
            let marker = match self.marker_in(&name).await {
                // Its admin has removed it, or our rights in it. That shows on the namespace that asks for it.
                Err(error) if error.is_refusal() => None,
                other => other?,
            };
            let Some(marker) = marker else { continue };
            let is_ours = |home: &&str| is_owned_by(&marker, &self.peer.owner(home, &name).labels());
            if let Some(home) = marker.label(keys::NAMESPACE).filter(is_ours) {
                self.marked.lock().insert(home.to_owned(), name);
            }
        }
        Ok(())
    }

    /// The home namespaces that some label or marker on the peer names.
    pub fn named(&self) -> Vec<String> {
        let labelled = self.labelled.select(|_, namespace| namespace.labels.get(keys::NAMESPACE).cloned());
        labelled.into_iter().chain(self.marked.lock().keys().cloned()).collect()
    }

    /// The foreign namespaces whose labels or marker name this home namespace, terminating ones last.
    pub fn labelled_for(&self, namespace: &str) -> Vec<String> {
        let mut found: Vec<_> = self
            .labelled
            .lookup(namespace)
            .into_iter()
            .map(|(key, foreign)| (foreign.meta.deleting, key.name))
            .collect();
        found.sort();
        found.into_iter().map(|(_, name)| name).chain(self.marked.lock().get(namespace).cloned()).collect()
    }

    /// The store is believed only where it shows the recorded namespace.
    pub fn cached(&self, owner: &Owner, recorded_uid: Option<&str>) -> Option<Found> {
        let cached = self.labelled.get(&Key::global(&owner.foreign_namespace))?;
        (Some(&*cached.meta.uid) == recorded_uid && self.reserved().is_empty()).then(|| self.found(owner, &cached))
    }

    /// Asks the peer itself.
    pub async fn look_up(&self, owner: &Owner) -> Result<Option<Found>, Error> {
        let name = &owner.foreign_namespace;
        let Some(namespace) = self.api.all::<Namespace>().metadata(name).await? else { return Ok(None) };
        let mut found = self.found(owner, &NamespaceInfo::of(&namespace));
        if self.reserved().contains(name) && found.has_our_tenant && !found.deleting {
            let marker = self.marker_in(name).await?;
            found.is_unmarked = marker.is_none();
            found.has_our_labels = marker.is_some_and(|marker| is_owned_by(&marker, &owner.labels()));
        }
        if !found.has_our_labels {
            self.marked.lock().retain(|home, marked| (home, &*marked) != (&owner.namespace, name));
        }
        Ok(Some(found))
    }

    fn found(&self, owner: &Owner, namespace: &NamespaceInfo) -> Found {
        let (mut as_left, has_our_tenant) =
            (owner.labels(), namespace.labels.get(keys::TENANT) == self.peer.tenant().as_ref());
        as_left.remove(keys::PEER);
        Found {
            uid: namespace.meta.uid.to_string(),
            deleting: namespace.meta.deleting,
            has_our_labels: has_all(&owner.labels(), &namespace.labels),
            has_our_tenant,
            is_unmarked: has_our_tenant
                && has_all(&as_left, &namespace.labels)
                && !namespace.labels.contains_key(keys::PEER),
        }
    }

    async fn marker_in(&self, namespace: &str) -> Result<Option<ObjectMeta>, Error> {
        self.api.namespaced::<ConfigMap>(namespace).metadata(keys::NAMESPACE_MARKER).await
    }

    /// An answer that lacks our labels is not cached, since the watch would never update it.
    fn note(&self, owner: &Owner, namespace: Raw) {
        let found = self.found(owner, &NamespaceInfo::of(&namespace.metadata));
        if found.has_our_labels && found.has_our_tenant {
            self.labelled.note("", namespace);
        }
    }

    /// Makes the namespace or, if it was `found` reserved, marks it. Gives its UID.
    pub async fn acquire(&self, owner: &Owner, found: Option<&Found>) -> Result<String, Error> {
        let Some(found) = found else {
            let wanted = plan::foreign_namespace(owner, self.peer.terms().as_ref());
            let made = self.api.all::<Namespace>().create(&wanted).await?;
            let uid = made.metadata.uid().to_owned();
            self.note(owner, made);
            return Ok(uid);
        };
        if self.reserved().is_empty() {
            return self.restore_labels(owner, found).await.map(|_| found.uid.clone());
        }
        // Noted first, since the marker may be made although its answer is lost.
        self.marked.lock().insert(owner.namespace.clone(), owner.foreign_namespace.clone());
        let metadata = owner.metadata(keys::NAMESPACE_MARKER, &owner.home, StringMap::new(), StringMap::new());
        let marker = ConfigMap { metadata, ..ConfigMap::default() };
        self.api.namespaced::<ConfigMap>(&owner.foreign_namespace).create(&marker).await.map(|_| found.uid.clone())
    }

    /// Puts our labels back, and tells whether it could. A marker that has other labels may be another home's, and is left alone.
    pub async fn restore_labels(&self, owner: &Owner, found: &Found) -> Result<bool, Error> {
        if found.is_unmarked && !self.reserved().is_empty() {
            return Box::pin(self.acquire(owner, Some(found))).await.map(|_| true);
        }
        if !self.reserved().is_empty() {
            return Ok(false);
        }
        tracing::info!(namespace = owner.foreign_namespace, "putting our labels back on the foreign namespace");
        let patch = json!({"metadata": {"uid": found.uid, "labels": owner.labels()}});
        self.api.all::<Namespace>().merge(&owner.foreign_namespace, None, patch).await.map(|_| true)
    }

    /// A scoped account gives itself its rights in each namespace that it made.
    pub async fn authorise(&self, owner: &Owner, uid: &str) -> Result<(), Error> {
        let Some(terms) = self.peer.terms().filter(|terms| terms.reserved.is_empty()) else { return Ok(()) };
        let name = &owner.foreign_namespace;
        match self.api.namespaced::<ConfigMap>(name).metadata(keys::HOME_API).await {
            Err(error) if error.code() == Some(403) => {}
            other => return other.map(drop),
        }
        // A namespace that has been made again refuses us too, and the store may not show it yet.
        if self.look_up(owner).await?.is_none_or(|found| found.uid != uid) {
            return Ok(());
        }
        match self.api.namespaced(name).create(&terms.workload_binding(name)).await {
            Err(error) if error.is_conflict() => Ok(()),
            other => other.map(drop),
        }
    }

    /// `same_data` are the claims that home's own name as holding the same data.
    pub async fn claims_in(&self, owner: &Owner, same_data: &[String]) -> Result<Claims, Error> {
        let listed = self.api.namespaced::<PersistentVolumeClaim>(&owner.foreign_namespace).list_metadata().await?;
        let mut claims = Claims::default();
        for claim in listed.iter().filter(|claim| !is_cache(claim)) {
            let name = claim.name().to_owned();
            let is_ours = is_owned_by(claim, &owner.labels());
            if !is_ours && !self.reserved().is_empty() {
                continue;
            }
            // The claim of an ephemeral volume that the peer added to a pod goes by itself.
            let is_ephemeral = claim.controller().is_some_and(|controller| controller.kind == "Pod");
            if (is_ours || is_ephemeral) && !same_data.contains(&name) {
                claims.blocking.push(name);
            } else {
                claims.spared.push(name);
            }
        }
        Ok(claims)
    }

    /// Deletes the namespace or, if it is reserved or `holds_data` of the peer's own, only what is ours in it.
    /// Gives false if the account may not let go of such a one.
    pub async fn release(&self, owner: &Owner, found: &Found, holds_data: bool, why: &str) -> Result<bool, Error> {
        let name = &owner.foreign_namespace;
        if self.reserved().is_empty() && !holds_data {
            if let Some(terminating) = self.api.all::<Namespace>().delete(name, &found.uid, why).await? {
                self.note(owner, terminating);
            }
            return Ok(true);
        }
        let workloads = [ApiResource::erase::<ReplicaSet>(&()), ApiResource::erase::<Pod>(&())];
        let copied = KINDS.values().filter(|kind| self.peer.missing_term(kind).is_none());
        let kinds: Vec<_> = workloads.into_iter().chain(copied.map(|kind| kind.resource.clone())).collect();
        for kind in kinds {
            let objects = self.api.dynamic(&kind, Some(name)).labels(&owner.selector());
            let listed = match objects.list_metadata().await {
                Err(error) if error.code() == Some(404) => Vec::new(),
                listed => listed?,
            };
            for object in listed {
                // What a controller on the peer made for an object of ours goes with that object.
                if object.name() != keys::NAMESPACE_MARKER
                    && object.owners().iter().all(|owner| owner.kind == "Namespace")
                {
                    objects.delete(object.name(), object.uid(), why).await?;
                }
            }
        }
        for kind in leftovers::kinds_with_copies(&self.peer) {
            let Some(resource) = leftovers::on_peer(&self.api, &kind).await? else { continue };
            match leftovers::remove(self.api.dynamic(&resource, Some(name)).cast(), owner, why).await {
                // A kind that the account was not granted must not keep the namespace.
                Err(error) if error.code() == Some(403) => {}
                removed => removed?,
            }
        }
        let claims = self.api.namespaced::<PersistentVolumeClaim>(name).labels(&owner.selector());
        for cache in claims.list_metadata().await?.iter().filter(|claim| is_cache(claim)) {
            claims.delete(cache.name(), cache.uid(), why).await?;
        }
        if self.reserved().is_empty() {
            // Without this label it is no longer watched, and the other two let home take it up again.
            let patch = json!({"metadata": {"uid": found.uid, "labels": {keys::PEER: null}}});
            return match self.api.all::<Namespace>().merge(name, None, patch).await {
                Err(error) if error.is_refusal() => Ok(false),
                left => left.map(|_| true),
            };
        }
        let markers = self.api.namespaced::<ConfigMap>(name);
        markers.delete_if(keys::NAMESPACE_MARKER, why, |marker| is_owned_by(marker, &owner.labels())).await?;
        self.marked.lock().remove(&owner.namespace);
        Ok(true)
    }
}

fn is_cache(claim: &ObjectMeta) -> bool {
    claim.label(keys::SOURCE_UID).is_some_and(|source| claim.name() == crate::storage::plan::cache_name(source))
}
