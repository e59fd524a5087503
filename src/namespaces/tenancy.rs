//! Finds, takes and gives up foreign namespaces. We make our own, or claim one that the peer's admin reserved.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::plan::lifecycle::Found;
use super::plan::{self, Namespace};
use crate::api::{StringMap, keys};
use crate::cluster::{Peer, kind_of};
use crate::k8s::error::Absence;
use crate::k8s::object::{Key, items, label, name_of, uid_of};
use crate::k8s::selector::has_all;
use crate::k8s::{Cluster, Error, Store, kind};
use crate::ownership::plan::{Owner, is_owned_by, peer_selector};
use crate::reflection::plan::Reflected;

pub(super) struct Tenancy {
    peer: Arc<Peer>,
    api: Cluster,
    /// The namespaces that have our labels, whoever put them there.
    pub labelled: Store<Namespace>,
    /// The reserved namespace whose claim names each home namespace.
    claimed: Mutex<HashMap<String, String>>,
}

impl Tenancy {
    pub fn new(peer: Arc<Peer>, api: Cluster) -> Self {
        Self { labelled: Store::within(&peer.budget), claimed: Mutex::default(), peer, api }
    }

    pub fn reserved(&self) -> Vec<String> {
        self.peer.terms().map(|terms| terms.reserved).unwrap_or_default()
    }

    pub async fn watch(&self) {
        let peer = &self.peer;
        let tenant = peer.tenant().map_or(format!("!{}", keys::TENANT), |own| format!("{}={own}", keys::TENANT));
        let selector = format!("{},{tenant}", peer_selector(&peer.home.settings.id, &peer.name));
        peer.informers.of(kind::NAMESPACES).labels(&selector).fill(&self.labelled).await;
    }

    pub async fn read_claims(&self) -> Result<(), Error> {
        for name in self.reserved() {
            let claim = match self.claim_in(&name).await {
                // Its admin has removed it, or our rights in it. That shows on the namespace that asks for it.
                Err(error) if error.is_refusal() => None,
                other => other?,
            };
            let Some(claim) = claim else { continue };
            let is_ours = |home: &&str| is_owned_by(&claim, &self.peer.owner(home, &name).labels());
            if let Some(home) = label(&claim, keys::NAMESPACE).filter(is_ours) {
                self.claimed.lock().insert(home.to_owned(), name);
            }
        }
        Ok(())
    }

    /// The home namespaces that some label or claim on the peer names.
    pub fn named(&self) -> Vec<String> {
        let labelled = self.labelled.select(|_, namespace| namespace.labels.get(keys::NAMESPACE).cloned());
        labelled.into_iter().chain(self.claimed.lock().keys().cloned()).collect()
    }

    /// The foreign namespaces whose labels or claim name this home namespace, terminating ones last.
    pub fn labelled_for(&self, namespace: &str) -> Vec<String> {
        let mut found = self.labelled.select(|key, foreign| {
            let is_named = foreign.labels.get(keys::NAMESPACE).is_some_and(|home| home == namespace);
            is_named.then(|| (foreign.meta.deleting, key.name.clone()))
        });
        found.sort();
        found.into_iter().map(|(_, name)| name).chain(self.claimed.lock().get(namespace).cloned()).collect()
    }

    /// The cache is believed only where it shows the recorded namespace.
    pub fn cached(&self, owner: &Owner, recorded_uid: Option<&str>) -> Option<Found> {
        let cached = self.labelled.get(&Key::global(&owner.foreign_namespace))?;
        (Some(&*cached.meta.uid) == recorded_uid && self.reserved().is_empty()).then(|| self.found(owner, &cached))
    }

    pub async fn look_up(&self, owner: &Owner, recorded_uid: Option<&str>) -> Result<Option<Found>, Error> {
        if let Some(found) = self.cached(owner, recorded_uid) {
            return Ok(Some(found));
        }
        let name = &owner.foreign_namespace;
        let Some(namespace) = self.namespace(name).await? else { return Ok(None) };
        let mut found = self.found(owner, &Namespace::of(&namespace));
        if self.reserved().contains(name) && found.has_our_tenant && !found.deleting {
            let claim = self.claim_in(name).await?;
            found.is_unclaimed = claim.is_none();
            found.has_our_labels = claim.is_some_and(|claim| is_owned_by(&claim, &owner.labels()));
        }
        if !found.has_our_labels {
            self.claimed.lock().retain(|home, claimed| (home, &*claimed) != (&owner.namespace, name));
        }
        Ok(Some(found))
    }

    fn found(&self, owner: &Owner, namespace: &Namespace) -> Found {
        Found {
            uid: namespace.meta.uid.to_string(),
            deleting: namespace.meta.deleting,
            has_our_labels: has_all(&owner.labels(), &namespace.labels),
            has_our_tenant: namespace.labels.get(keys::TENANT) == self.peer.tenant().as_ref(),
            is_unclaimed: false,
        }
    }

    async fn namespace(&self, name: &str) -> Result<Option<Value>, Error> {
        self.api.all(kind::NAMESPACES).metadata(name).await
    }

    async fn claim_in(&self, namespace: &str) -> Result<Option<Value>, Error> {
        self.api.of(kind::CONFIG_MAPS, namespace).metadata(keys::NAMESPACE_CLAIM).await
    }

    /// An answer that lacks our labels is not cached, since the watch would never update it.
    fn note(&self, owner: &Owner, namespace: Value) {
        let found = self.found(owner, &Namespace::of(&namespace));
        if found.has_our_labels && found.has_our_tenant {
            self.labelled.note("", Key::of(&namespace), namespace);
        }
    }

    /// Makes the namespace or, if it was `found` reserved, claims it. Gives its UID.
    pub async fn acquire(&self, owner: &Owner, found: Option<&Found>) -> Result<String, Error> {
        let Some(found) = found else {
            let wanted = plan::foreign_namespace(owner, self.peer.terms().as_ref());
            let made = self.api.all(kind::NAMESPACES).create(&wanted).await?;
            let uid = uid_of(&made).to_owned();
            self.note(owner, made);
            return Ok(uid);
        };
        // Noted first, since the claim may be made although its answer is lost.
        self.claimed.lock().insert(owner.namespace.clone(), owner.foreign_namespace.clone());
        let claim =
            json!({"metadata": owner.metadata(keys::NAMESPACE_CLAIM, &owner.home, StringMap::new(), StringMap::new())});
        self.api.of(kind::CONFIG_MAPS, &owner.foreign_namespace).create(&claim).await.map(|_| found.uid.clone())
    }

    /// Tells whether it could. A claim that has other labels may be another home's, and is left alone.
    pub async fn restore_labels(&self, owner: &Owner, found: &Found) -> Result<bool, Error> {
        if found.is_unclaimed {
            return self.acquire(owner, Some(found)).await.map(|_| true);
        }
        if !self.reserved().is_empty() {
            return Ok(false);
        }
        tracing::info!(namespace = owner.foreign_namespace, "putting our labels back on the foreign namespace");
        let patch = json!({"metadata": {"uid": found.uid, "labels": owner.labels()}});
        self.api.all(kind::NAMESPACES).merge(&owner.foreign_namespace, None, &patch).await.map(|_| true)
    }

    /// A scoped account gives itself its rights in each namespace that it made.
    pub async fn authorise(&self, owner: &Owner) -> Result<(), Error> {
        let Some(terms) = self.peer.terms().filter(|terms| terms.reserved.is_empty()) else { return Ok(()) };
        let name = &owner.foreign_namespace;
        match self.api.of(kind::CONFIG_MAPS, name).metadata(keys::HOME_API).await {
            Err(error) if error.code() == Some(403) => {}
            other => return other.map(drop),
        }
        match self.api.of(kind::ROLE_BINDINGS, name).create(&terms.workload_binding(name)).await {
            Err(error) if error.is_conflict() => Ok(()),
            other => other.map(drop),
        }
    }

    /// The claims that would go with the namespace, whoever made them.
    pub async fn volumes_in(&self, owner: &Owner) -> Result<Vec<String>, Error> {
        let claims = self.api.of(kind::CLAIMS, &owner.foreign_namespace).list_metadata(&[]).await?;
        let is_made = self.reserved().is_empty();
        let at_stake = claims.iter().filter(|claim| is_made || is_owned_by(claim, &owner.labels()));
        Ok(at_stake.map(|claim| name_of(claim).to_owned()).collect())
    }

    pub async fn release(&self, owner: &Owner, found: &Found) -> Result<(), Error> {
        let name = &owner.foreign_namespace;
        tracing::info!(namespace = name, "giving up the foreign namespace");
        if self.reserved().is_empty() {
            let leaving = self.api.all(kind::NAMESPACES).delete(name, &found.uid, None).await?;
            leaving.into_iter().for_each(|left| self.note(owner, left));
            return Ok(());
        }
        for kind in [kind::REPLICA_SETS, kind::PODS].into_iter().chain(Reflected::ALL.map(kind_of)) {
            let objects = self.api.of(kind, name);
            for object in objects.list_metadata(&[("labelSelector", &owner.selector())]).await.found()?.iter().flatten()
            {
                // What a controller on the peer made for an object of ours goes with that object.
                if name_of(object) != keys::NAMESPACE_CLAIM && items(&object["metadata"]["ownerReferences"]).is_empty()
                {
                    objects.delete(name_of(object), uid_of(object), None).await?;
                }
            }
        }
        let claims = self.api.of(kind::CONFIG_MAPS, name);
        claims.delete_if(keys::NAMESPACE_CLAIM, |claim| is_owned_by(claim, &owner.labels())).await?;
        self.claimed.lock().remove(&owner.namespace);
        Ok(())
    }
}
