//! Takes and gives up foreign namespaces. We make our own, or claim one that the peer's admin reserved.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde_json::json;

use crate::api::condition::Finding;
use crate::api::{Labels, keys};
use crate::engine::error::Absence;
use crate::engine::{Cache, Error, kind};
use crate::peer::{Peer, kind_of};
use crate::plan::metadata::{Owner, is_owned_by, peer_selector};
use crate::plan::names::enumerate;
use crate::plan::namespaces::{self, Namespace};
use crate::plan::object::{Key, items, label, name_of, uid_of};
use crate::plan::reflect::Reflected;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Holding {
    pub name: String,
    /// Of the namespace, or of our claim on a reserved one.
    pub uid: String,
    pub deleting: bool,
    pub reserved: bool,
}

pub(super) struct Tenancy {
    pub made: Cache<Namespace>,
    claimed: Mutex<HashMap<String, Holding>>,
}

impl Tenancy {
    pub fn new(peer: &Peer) -> Self {
        Self { made: Cache::within(&peer.budget), claimed: Mutex::default() }
    }

    pub async fn watch(&self, peer: &Peer) {
        peer.feeds
            .of(kind::NAMESPACES)
            .labels(&peer_selector(&peer.home.settings.id, &peer.name))
            .fill(&self.made)
            .await;
    }

    /// The home namespaces that hold a foreign one.
    pub async fn survey(&self, peer: &Peer) -> Result<Vec<String>, Error> {
        self.made.listed("").await;
        for name in peer.terms().map(|terms| terms.reserved).unwrap_or_default() {
            let claim = match peer.api.of(kind::CONFIG_MAPS, &name).metadata(keys::NAMESPACE_CLAIM).await {
                // Its admin has removed the namespace, and our rights went with it.
                Err(error)
                    if error.code() == Some(403) && peer.api.all(kind::NAMESPACES).metadata(&name).await?.is_none() =>
                {
                    None
                }
                other => other?,
            };
            let Some(claim) = claim else { continue };
            if let Some(home) =
                label(&claim, keys::NAMESPACE).filter(|home| is_owned_by(&claim, &peer.owner(home, &name).labels()))
            {
                self.claimed.lock().insert(
                    home.to_owned(),
                    Holding { name, uid: uid_of(&claim).to_owned(), deleting: false, reserved: true },
                );
            }
        }
        let made = self.made.select(|_, namespace| namespace.labels.get(keys::NAMESPACE).cloned());
        Ok(made.into_iter().chain(self.claimed.lock().keys().cloned()).collect())
    }

    pub fn holding(&self, namespace: &str) -> Option<Holding> {
        let made = self.made.select(|key, made| {
            let holding = || Holding {
                name: key.name.clone(),
                uid: made.stub.uid.to_string(),
                deleting: made.stub.deleting,
                reserved: false,
            };
            made.labels.get(keys::NAMESPACE).is_some_and(|home| home == namespace).then(holding)
        });
        made.into_iter().min_by_key(|holding| holding.deleting).or_else(|| self.claimed.lock().get(namespace).cloned())
    }

    pub async fn acquire(&self, peer: &Peer, owner: &Owner) -> Result<Result<(), Finding>, Error> {
        let (name, terms) = (&owner.foreign_namespace, peer.terms());
        let rename = format!(
            "Set another in spec.foreignNames.{} of the NamespaceOffloading; `spillway offload` picks one.",
            peer.name
        );
        let taken = || {
            Err(Finding::new(
                "NamespaceTaken",
                format!("The namespace name {name} is taken on {}. {rename}", peer.name),
            ))
        };
        if let Some(reserved) = terms.as_ref().map(|terms| &terms.reserved).filter(|reserved| !reserved.is_empty()) {
            if !reserved.contains(name) {
                return Ok(Err(Finding::new(
                    "NamespaceNotReserved",
                    format!("{} allows only the namespaces [{}], not {name}. {rename}", peer.name, enumerate(reserved)),
                )));
            }
            let claims = peer.api.of(kind::CONFIG_MAPS, name);
            let claim = match claims.metadata(keys::NAMESPACE_CLAIM).await? {
                Some(claim) => claim,
                None => claims.create(&json!({"metadata": owner.metadata(keys::NAMESPACE_CLAIM, &owner.home, Labels::new(), Labels::new())})).await?,
            };
            if !is_owned_by(&claim, &owner.labels()) {
                return Ok(taken());
            }
            self.claimed.lock().insert(
                owner.namespace.clone(),
                Holding { name: name.clone(), uid: uid_of(&claim).to_owned(), deleting: false, reserved: true },
            );
            return Ok(Ok(()));
        }
        let namespaces = peer.api.all(kind::NAMESPACES);
        let namespace = match namespaces.metadata(name).await? {
            Some(namespace) => namespace,
            None => namespaces.create(&namespaces::foreign_namespace(owner, terms.as_ref())).await?,
        };
        if !is_owned_by(&namespace, &owner.labels()) {
            return Ok(taken());
        }
        self.made.note("", Key::global(name), namespace);
        Ok(Ok(()))
    }

    /// A scoped account gives itself its rights in each namespace that it made.
    pub async fn authorise(&self, peer: &Peer, holding: &Holding) -> Result<(), Error> {
        let Some(terms) = peer.terms().filter(|_| !holding.reserved && !holding.deleting) else { return Ok(()) };
        match peer.api.of(kind::CONFIG_MAPS, &holding.name).metadata(keys::HOME_API).await {
            Err(error) if error.code() == Some(403) => {}
            other => return other.map(drop),
        }
        match peer.api.of(kind::ROLE_BINDINGS, &holding.name).create(&terms.workload_binding(&holding.name)).await {
            Err(error) if error.is_conflict() => Ok(()),
            other => other.map(drop),
        }
    }

    /// The claims that would go with the namespace, whoever made them.
    pub async fn volumes_in(&self, peer: &Peer, owner: &Owner, holding: &Holding) -> Result<Vec<String>, Error> {
        let claims = peer.api.of(kind::CLAIMS, &holding.name).list_metadata(&[]).await?;
        Ok(claims
            .iter()
            .filter(|claim| !holding.reserved || is_owned_by(claim, &owner.labels()))
            .map(|claim| name_of(claim).to_owned())
            .collect())
    }

    pub async fn release(&self, peer: &Peer, owner: &Owner, holding: &Holding) -> Result<(), Error> {
        tracing::info!(namespace = holding.name, "giving up the foreign namespace");
        if !holding.reserved {
            let leaving = peer.api.all(kind::NAMESPACES).delete(&holding.name, &holding.uid, None).await?;
            leaving.into_iter().for_each(|namespace| self.made.note("", Key::global(&holding.name), namespace));
            return Ok(());
        }
        for kind in [kind::REPLICA_SETS, kind::PODS].into_iter().chain(Reflected::ALL.map(kind_of)) {
            let objects = peer.api.of(kind, &holding.name);
            for object in objects.list_metadata(&[("labelSelector", &owner.selector())]).await.found()?.iter().flatten()
            {
                // What a controller on the peer made for an object of ours goes with that object.
                if name_of(object) != keys::NAMESPACE_CLAIM && items(&object["metadata"]["ownerReferences"]).is_empty()
                {
                    objects.delete(name_of(object), uid_of(object), None).await?;
                }
            }
        }
        peer.api.of(kind::CONFIG_MAPS, &holding.name).delete(keys::NAMESPACE_CLAIM, &holding.uid, None).await?;
        self.claimed.lock().remove(&owner.namespace);
        Ok(())
    }
}
