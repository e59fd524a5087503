//! Finds, takes and gives up foreign namespaces. We make our own, or mark one that the peer's admin reserved.
//!
//! The *marker* is a ConfigMap in a reserved namespace that says which home namespace uses it. An `Owner` names one
//! home namespace on one peer. The *terms* are what the peer's admin has granted to our account, and the *tenant* label
//! names that account. A *cache* is a claim that starts empty on the peer, in place of a home claim, and may be
//! dropped. To *release* a namespace is to delete it, or what is ours in it. An *unmarked* namespace is free to
//! take: it is reserved and has no marker, or the same home namespace released it earlier and it was kept.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::ApiResource;
use parking_lot::Mutex;
use serde_json::json;

use super::plan;
use super::plan::lifecycle::Found;
use crate::api::keys;
use crate::cluster::Peer;
use crate::copies::plan::KINDS;
use crate::k8s::informer::Informers;
use crate::k8s::object::{Key, MetaExt, StringMap};
use crate::k8s::raw::Raw;
use crate::k8s::selector::has_all;
use crate::k8s::store::WHOLE_STORE;
use crate::k8s::{Cluster, Error, Store};
use crate::model::claim::location::cache_name;
use crate::model::namespace::NamespaceInfo;
use crate::ownership::plan::{Owner, is_owned_by, peer_selector};
use crate::reflection::leftovers;

/// The namespaces on one peer whose labels or marker say that they are ours.
pub(super) struct ForeignNamespaces {
    peer: Arc<Peer>,
    api: Cluster,
    /// The namespaces that have our labels, whoever put them there, indexed by the home namespace that they name.
    pub labelled: Store<NamespaceInfo>,
    /// For each home namespace, the reserved namespace whose marker names it.
    marked: Mutex<HashMap<String, String>>,
}

/// The claims that would be deleted with a namespace, apart from caches.
#[derive(Default)]
pub(super) struct Claims {
    /// The names of the claims that must be gone before home releases the namespace.
    pub blocking: Vec<String>,
    /// Some claims hold data of the peer's own, so the namespace must stay when home releases it.
    pub has_peers_own: bool,
}

/// The home namespace that a foreign namespace's labels name.
pub(super) fn home_namespace_of(foreign: &NamespaceInfo) -> Option<String> {
    foreign.labels.get(keys::NAMESPACE).cloned()
}

/// Asks the peer itself for the namespace that has the owner's foreign name.
pub async fn look_up(peer: &Peer, api: &Cluster, owner: &Owner) -> Result<Option<Found>, Error> {
    let name = &owner.foreign_namespace;
    let Some(namespace) = api.all::<Namespace>().metadata(name).await? else { return Ok(None) };
    let mut found = describe(peer, owner, &NamespaceInfo::of(&namespace));
    if reserved_on(peer).contains(name) && found.has_our_tenant && !found.deleting {
        let marker = marker_in(api, name).await?;
        found.is_unmarked = marker.is_none();
        found.has_our_labels = marker.is_some_and(|marker| is_owned_by(&marker, &owner.labels()));
    }
    Ok(Some(found))
}

/// What a namespace's own labels say of it. For a reserved namespace, the marker overrides that.
fn describe(peer: &Peer, owner: &Owner, namespace: &NamespaceInfo) -> Found {
    let has_our_tenant = namespace.labels.get(keys::TENANT) == peer.tenant().as_ref();
    let mut labels_after_release = owner.labels();
    labels_after_release.remove(keys::PEER);
    let was_released = has_all(&labels_after_release, &namespace.labels) && !namespace.labels.contains_key(keys::PEER);
    Found {
        uid: namespace.meta.uid.to_string(),
        deleting: namespace.meta.deleting,
        has_our_labels: has_all(&owner.labels(), &namespace.labels),
        has_our_tenant,
        is_unmarked: has_our_tenant && was_released,
    }
}

fn reserved_on(peer: &Peer) -> Vec<String> {
    peer.terms().map(|terms| terms.reserved).unwrap_or_default()
}

async fn marker_in(api: &Cluster, namespace: &str) -> Result<Option<ObjectMeta>, Error> {
    api.namespaced::<ConfigMap>(namespace).metadata(keys::NAMESPACE_MARKER).await
}

fn is_cache(claim: &ObjectMeta) -> bool {
    claim.label(keys::SOURCE_UID).is_some_and(|source| claim.name() == cache_name(source))
}

impl ForeignNamespaces {
    pub fn new(peer: Arc<Peer>, api: Cluster) -> Self {
        let index = |_: &Key, foreign: &NamespaceInfo| home_namespace_of(foreign).into_iter().collect();
        Self { labelled: Store::within(&peer.budget).indexed_by(index), marked: Mutex::default(), peer, api }
    }

    /// The namespaces that the peer's admin has reserved for the account. If there are any, it can use no others.
    pub fn reserved(&self) -> Vec<String> {
        reserved_on(&self.peer)
    }

    fn uses_reserved(&self) -> bool {
        !self.reserved().is_empty()
    }

    pub async fn watch(&self, informers: &Informers) {
        let tenant = match self.peer.tenant() {
            Some(tenant) => format!("{}={tenant}", keys::TENANT),
            None => format!("!{}", keys::TENANT),
        };
        let selector = format!("{},{tenant}", peer_selector(self.peer.home_id(), &self.peer.name));
        informers.of::<Namespace>().labels(&selector).fill(&self.labelled).await;
    }

    /// Learns which home namespace each reserved namespace is marked for.
    pub async fn read_markers(&self) -> Result<(), Error> {
        for name in self.reserved() {
            let marker = match marker_in(&self.api, &name).await {
                Ok(Some(marker)) => marker,
                Ok(None) => continue,
                // The peer's admin has removed the namespace, or our rights in it. The pass over the home namespace
                // that asks for this name reports that.
                Err(error) if error.is_refusal() => continue,
                Err(error) => return Err(error),
            };
            if let Some(namespace) = marker.label(keys::NAMESPACE)
                && is_owned_by(&marker, &self.peer.owner(namespace, &name).labels())
            {
                self.marked.lock().insert(namespace.to_owned(), name);
            }
        }
        Ok(())
    }

    /// The home namespaces that some label or marker on the peer names.
    pub fn home_namespaces(&self) -> Vec<String> {
        let mut names = self.labelled.select(|_, foreign| home_namespace_of(foreign));
        names.extend(self.marked.lock().keys().cloned());
        names
    }

    /// The foreign namespaces whose labels or marker name this home namespace. Terminating ones come after live ones.
    pub fn labelled_for(&self, namespace: &str) -> Vec<String> {
        let mut labelled = self.labelled.lookup(namespace);
        labelled.sort_by_key(|(key, foreign)| (foreign.meta.deleting, key.name.clone()));
        let mut names: Vec<_> = labelled.into_iter().map(|(key, _)| key.name).collect();
        if let Some(marked) = self.marked.lock().get(namespace) {
            names.push(marked.clone());
        }
        names
    }

    /// The foreign namespace as the store has it. The store is believed only where it shows the recorded UID.
    pub fn cached(&self, owner: &Owner, recorded_uid: Option<&str>) -> Option<Found> {
        let cached = self.labelled.get(&Key::cluster_scoped(&owner.foreign_namespace))?;
        if Some(&*cached.meta.uid) != recorded_uid || self.uses_reserved() {
            return None;
        }
        Some(describe(&self.peer, owner, &cached))
    }

    /// Asks the peer itself, and forgets a marker that is no longer ours.
    pub async fn look_up(&self, owner: &Owner) -> Result<Option<Found>, Error> {
        let found = look_up(&self.peer, &self.api, owner).await?;
        if found.as_ref().is_some_and(|found| !found.has_our_labels) {
            let mut marked = self.marked.lock();
            if marked.get(&owner.namespace) == Some(&owner.foreign_namespace) {
                marked.remove(&owner.namespace);
            }
        }
        Ok(found)
    }

    /// Stores the answer to a write. An answer that lacks our labels is left out, since the watch would never update it.
    fn note(&self, owner: &Owner, namespace: Raw) {
        let found = describe(&self.peer, owner, &NamespaceInfo::of(&namespace.metadata));
        if found.has_our_labels && found.has_our_tenant {
            self.labelled.note(WHOLE_STORE, namespace);
        }
    }

    /// Makes the namespace, or takes the unmarked one that was `found`. Gives its UID.
    pub async fn acquire(&self, owner: &Owner, found: Option<&Found>) -> Result<String, Error> {
        let Some(found) = found else { return self.create(owner).await };
        if self.uses_reserved() {
            self.mark(owner).await?;
        } else {
            self.label(owner, found).await?;
        }
        Ok(found.uid.clone())
    }

    async fn create(&self, owner: &Owner) -> Result<String, Error> {
        let wanted = plan::foreign_namespace(owner, self.peer.terms().as_ref());
        let created = self.api.all::<Namespace>().create(&wanted).await?;
        let uid = created.metadata.uid().to_owned();
        self.note(owner, created);
        Ok(uid)
    }

    async fn mark(&self, owner: &Owner) -> Result<(), Error> {
        // The marker is noted first, since the peer may create it even if the answer is lost.
        self.marked.lock().insert(owner.namespace.clone(), owner.foreign_namespace.clone());
        let metadata = owner.metadata(keys::NAMESPACE_MARKER, &owner.home, StringMap::new(), StringMap::new());
        let marker = ConfigMap { metadata, ..ConfigMap::default() };
        self.api.namespaced::<ConfigMap>(&owner.foreign_namespace).create(&marker).await?;
        Ok(())
    }

    async fn label(&self, owner: &Owner, found: &Found) -> Result<(), Error> {
        tracing::info!(namespace = owner.foreign_namespace, "putting our labels back on the foreign namespace");
        let patch = json!({"metadata": {"uid": found.uid, "labels": owner.labels()}});
        self.api.all::<Namespace>().merge(&owner.foreign_namespace, None, patch).await?;
        Ok(())
    }

    /// Puts our labels back, and tells whether it did. A marker with other labels may be another home's, and is left alone.
    pub async fn restore_labels(&self, owner: &Owner, found: &Found) -> Result<bool, Error> {
        if self.uses_reserved() && !found.is_unmarked {
            return Ok(false);
        }
        self.acquire(owner, Some(found)).await?;
        Ok(true)
    }

    /// Creates the RoleBinding with which a scoped account gives itself its rights in a namespace that it made.
    pub async fn authorise(&self, owner: &Owner, uid: &str) -> Result<(), Error> {
        let Some(terms) = self.peer.terms().filter(|terms| terms.reserved.is_empty()) else { return Ok(()) };
        let name = &owner.foreign_namespace;
        // Any read shows whether the account has those rights already.
        match self.api.namespaced::<ConfigMap>(name).metadata(keys::HOME_API).await {
            Ok(_) => return Ok(()),
            Err(error) if error.code() == Some(403) => {}
            Err(error) => return Err(error),
        }
        // A namespace that someone has deleted and made again also answers 403, and the store may still show the old
        // one. So the UID is checked with the peer.
        if self.look_up(owner).await?.is_none_or(|found| found.uid != uid) {
            return Ok(());
        }
        match self.api.namespaced(name).create(&terms.workload_binding(name)).await {
            Err(error) if !error.is_conflict() => Err(error),
            _ => Ok(()),
        }
    }

    /// Divides the namespace's claims into those that block its release and those that are the peer's own. `same_data`
    /// names the claims on the peer that home claims' `spillway.dev/same-data` annotations point to. They count as the
    /// peer's own.
    pub async fn claims_in(&self, owner: &Owner, same_data: &[String]) -> Result<Claims, Error> {
        let listed = self.api.namespaced::<PersistentVolumeClaim>(&owner.foreign_namespace).list_metadata().await?;
        let mut claims = Claims::default();
        for claim in listed.iter().filter(|claim| !is_cache(claim)) {
            let name = claim.name().to_owned();
            let is_ours = is_owned_by(claim, &owner.labels());
            if !is_ours && self.uses_reserved() {
                continue;
            }
            // The claim of an ephemeral volume that the peer added to a pod is deleted with that pod, so it is waited
            // for.
            let is_ephemeral = claim.controller().is_some_and(|controller| controller.kind == "Pod");
            if (is_ours || is_ephemeral) && !same_data.contains(&name) {
                claims.blocking.push(name);
            } else {
                claims.has_peers_own = true;
            }
        }
        Ok(claims)
    }

    /// Deletes the namespace or, if it is reserved or has claims of the peer's own, only what is ours in it.
    pub async fn release(&self, owner: &Owner, found: &Found, has_peers_claims: bool, why: &str) -> Result<(), Error> {
        let name = &owner.foreign_namespace;
        let namespaces = self.api.all::<Namespace>();
        if !self.uses_reserved() && !has_peers_claims {
            if let Some(terminating) = namespaces.delete(name, &found.uid, why).await? {
                self.note(owner, terminating);
            }
            return Ok(());
        }
        self.delete_workloads_and_copies(owner, why).await?;
        self.delete_further_copies(owner, why).await?;
        self.delete_caches(owner, why).await?;
        if self.uses_reserved() {
            let markers = self.api.namespaced::<ConfigMap>(name);
            markers.delete_if(keys::NAMESPACE_MARKER, why, |marker| is_owned_by(marker, &owner.labels())).await?;
            self.marked.lock().remove(&owner.namespace);
        } else {
            // Without the peer label the namespace is no longer watched. Our other labels let home take it up again.
            let patch = json!({"metadata": {"uid": found.uid, "labels": {keys::PEER: null}}});
            namespaces.merge(name, None, patch).await?;
        }
        Ok(())
    }

    async fn delete_workloads_and_copies(&self, owner: &Owner, why: &str) -> Result<(), Error> {
        let mut kinds = vec![ApiResource::erase::<ReplicaSet>(&()), ApiResource::erase::<Pod>(&())];
        for copied in KINDS.values() {
            if self.peer.missing_term(copied).is_none() {
                kinds.push(copied.resource.clone());
            }
        }
        for kind in kinds {
            let objects = self.api.dynamic(&kind, Some(&owner.foreign_namespace)).labels(&owner.selector());
            let listed = match objects.list_metadata().await {
                Err(error) if error.code() == Some(404) => continue,
                listed => listed?,
            };
            for object in listed {
                // What a controller on the peer made for an object of ours goes with that object.
                let is_dependent = !object.owners().is_empty()
                    && object.owners().iter().all(|reference| reference.kind != "Namespace");
                if object.name() != keys::NAMESPACE_MARKER && !is_dependent {
                    objects.delete(object.name(), object.uid(), why).await?;
                }
            }
        }
        Ok(())
    }

    /// Deletes the copies of the kinds that the ForeignCluster's `spec.reflect` names, or once named.
    async fn delete_further_copies(&self, owner: &Owner, why: &str) -> Result<(), Error> {
        for kind in leftovers::kinds_with_copies(&self.peer) {
            let Some(resource) = leftovers::on_peer(&self.api, &kind).await? else { continue };
            let copies = self.api.dynamic(&resource, Some(&owner.foreign_namespace)).cast();
            match leftovers::remove(copies, owner, why).await {
                // The lack of rights to a kind must not hold up the namespace's release.
                Err(error) if error.code() == Some(403) => {}
                removed => removed?,
            }
        }
        Ok(())
    }

    async fn delete_caches(&self, owner: &Owner, why: &str) -> Result<(), Error> {
        let claims = self.api.namespaced::<PersistentVolumeClaim>(&owner.foreign_namespace).labels(&owner.selector());
        for claim in claims.list_metadata().await? {
            if is_cache(&claim) {
                claims.delete(claim.name(), claim.uid(), why).await?;
            }
        }
        Ok(())
    }
}
