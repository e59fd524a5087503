//! A pod's claims as a dependency: the pod waits until each has its data on this peer.
//!
//! On a peer, a pod mounts one of three things for a home claim: the claim behind its *own* volume, a claim that its
//! annotation says holds the *same data*, or a *cache*, which starts empty. A claim is *unfinished* while `spillway
//! volume copy` has yet to fill it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolume, PodSpec};

use super::plan;
use super::plan::Need;
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::{ForeignObjects, HomeStorage, LocatedClaim};
use crate::k8s::Handlers;
use crate::k8s::object::{Key, MetaExt, StringMap};
use crate::model::claim::location::cache_name;
use crate::model::claim::location::{ClaimState, Source};
use crate::pods::Controller;
use crate::pods::dependency::{BoundPod, PodDependency, Unready};

/// Gives each of a pod's claims its name on the peer.
pub struct Claims {
    pub home_storage: Arc<HomeStorage>,
    pub foreign: Arc<ForeignObjects>,
}

/// The state of a claim on the peer that is said to hold the same data as a claim at home.
pub fn same_data_state(home_storage: &HomeStorage, foreign: &ForeignObjects, key: &Key) -> ClaimState {
    // A namespace's claims may not be watched until their store is woken.
    foreign.claims.wake(&key.namespace);
    let is_unfinished = |name: &str| {
        home_storage.locate_claim(&Key::new(&key.namespace, name)).is_some_and(|found| found.location.is_unfinished)
    };
    match foreign.claims.get(key).filter(|claim| !claim.meta.deleting) {
        None => ClaimState::Missing,
        Some(claim) if claim.meta.home_name().is_some_and(is_unfinished) => ClaimState::Unfinished,
        Some(claim) if claim.is_bound => ClaimState::Bound,
        Some(_) => ClaimState::Unbound,
    }
}

/// Each method gives a claim's name on the peer, or makes the pod wait.
impl Claims {
    fn resolve(&self, bound: BoundPod, claim: &str) -> Result<String, Unready> {
        let owner = &bound.binding.owner;
        let key = Key::new(&owner.namespace, claim);
        let Some(LocatedClaim { location, volume }) = self.home_storage.locate_claim(&key) else {
            return Err(waiting(plan::missing(claim)));
        };
        // Only the pod that fills a copy may mount it before it is finished.
        if location.is_unfinished && bound.pod.metadata.label(keys::COPY_HELPER).is_none() {
            let message = format!(
                "persistentVolumeClaim {claim} is a copy that is not finished. Run its `spillway volume copy` again."
            );
            return Err(waiting(Cause::new(Reason::CopyUnfinished, message)));
        }
        match location.on(&owner.peer) {
            None => Err(waiting(plan::elsewhere(claim, &location.site))),
            Some(Source::SameData(name)) => self.same_data(&owner.peer, &key, name),
            Some(Source::Cache) => self.cache(&key),
            Some(Source::Own) => self.own(&owner.namespace, &volume.ok_or(NOT_YET)?),
        }
    }

    fn same_data(&self, peer: &str, claim: &Key, name: &str) -> Result<String, Unready> {
        let state = same_data_state(&self.home_storage, &self.foreign, &Key::new(&claim.namespace, name));
        if let Some(fault) = state.fault(&claim.name, name) {
            return Err(waiting(Cause::new(Reason::SameDataMissing, format!("This pod waits for {peer}: {fault}."))));
        }
        Ok(name.to_owned())
    }

    fn cache(&self, claim: &Key) -> Result<String, Unready> {
        let at_home = self.home_storage.claims.get(claim).ok_or(NOT_YET)?;
        let name = cache_name(&at_home.meta.uid);
        match self.foreign.claims.get(&Key::new(&claim.namespace, &name)) {
            Some(cache) if cache.is_cache && !cache.meta.deleting => Ok(name),
            _ => Err(NOT_YET),
        }
    }

    /// The foreign claim behind a volume of our StorageClass is usable once the volume has recorded its UID.
    fn own(&self, namespace: &str, volume: &PersistentVolume) -> Result<String, Unready> {
        let name = plan::foreign_name(volume);
        let found = self.foreign.claims.get(&Key::new(namespace, name));
        let claim = found.as_ref().map(|claim| &claim.meta).filter(|claim| plan::stands_for(volume, claim));
        match plan::need(volume, claim) {
            Need::Nothing if volume.metadata.annotation(keys::FOREIGN_CLAIM).is_some() => Ok(name.to_owned()),
            Need::Lost(cause) => Err(waiting(cause)),
            _ => Err(NOT_YET),
        }
    }
}

/// A wait that the storage controller will end by itself, so that the pod's owner need not be told.
const NOT_YET: Unready = Unready::Waiting(None);

fn waiting(why: Cause) -> Unready {
    Unready::Waiting(Some(why))
}

impl PodDependency for Claims {
    fn rewrite(&self, bound: BoundPod, spec: &mut PodSpec) -> Result<(), Unready> {
        let mut foreign_names = StringMap::new();
        for claim in bound.home.claims() {
            foreign_names.insert(claim.to_owned(), self.resolve(bound, claim)?);
        }
        plan::rewrite(bound.pod, &foreign_names, spec);
        Ok(())
    }

    fn watch(&self, handlers: Handlers<Controller>) -> Handlers<Controller> {
        handlers
            .on(&self.home_storage.claims.changes, |pods, change| pods.wake_waiting(Some(&change.key.namespace)))
            .on(&self.home_storage.volumes.changes, |pods, _| pods.wake_waiting(None))
            .on(&self.foreign.claims.changes, |pods, change| pods.wake_waiting(Some(&change.key.namespace)))
    }
}
