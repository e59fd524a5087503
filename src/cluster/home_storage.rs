//! Home's claims, volumes and storage classes.
//!
//! The stores keep each object as JSON text (`Serialized`), which `open` parses.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;

use crate::api::keys;
use crate::k8s::Store;
use crate::k8s::informer::Informers;
use crate::k8s::object::Key;
use crate::k8s::store::WHOLE_STORE;
use crate::model::claim::bound_volume;
use crate::model::claim::location::{self, Location};
use crate::ownership::plan::Serialized;

pub struct HomeStorage {
    pub claims: Store<Serialized<PersistentVolumeClaim>>,
    /// Our volumes are indexed by their claim's namespace.
    pub volumes: Store<Serialized<PersistentVolume>>,
    pub storage_classes: Store<Serialized<StorageClass>>,
}

/// Where a claim's data is, and the volume at home that the claim is bound to.
pub struct LocatedClaim {
    pub location: Location,
    /// `None` until the claim is bound.
    pub volume: Option<PersistentVolume>,
}

fn index_by_namespace(_: &Key, volume: &Serialized<PersistentVolume>) -> Vec<String> {
    if volume.meta.ownership.is_none() {
        return Vec::new();
    }
    volume.open().metadata.labels.unwrap_or_default().remove(keys::NAMESPACE).into_iter().collect()
}

impl Default for HomeStorage {
    fn default() -> Self {
        Self {
            claims: Store::default(),
            volumes: Store::default().indexed_by(index_by_namespace),
            storage_classes: Store::default(),
        }
    }
}

impl HomeStorage {
    pub async fn watch(&self, informers: &Informers) {
        tokio::join!(
            informers.of::<PersistentVolumeClaim>().fill(&self.claims),
            informers.of::<PersistentVolume>().fill(&self.volumes),
            informers.of::<StorageClass>().fill(&self.storage_classes),
        );
    }

    pub async fn listed(&self) {
        tokio::join!(
            self.claims.listed(WHOLE_STORE),
            self.volumes.listed(WHOLE_STORE),
            self.storage_classes.listed(WHOLE_STORE)
        );
    }

    pub fn class_of(&self, claim: &PersistentVolumeClaim) -> Option<StorageClass> {
        let name = claim.spec.as_ref()?.storage_class_name.as_deref()?;
        Some(self.storage_classes.get(&Key::cluster_scoped(name))?.open())
    }

    /// The names of the claims on this peer that, by a `same-data` annotation, hold the data of a claim in the
    /// namespace.
    pub fn same_data(&self, peer: &str, namespace: &str) -> Vec<String> {
        let mut names = Vec::new();
        for (_, claim) in self.claims.under(namespace, "") {
            // Few claims have the annotation, so the others are not parsed.
            if claim.json().contains(keys::SAME_DATA)
                && let Ok(mut by_peer) = location::same_data(&claim.open().metadata)
            {
                names.extend(by_peer.remove(peer));
            }
        }
        names
    }

    /// Finds where a claim's data is. `None` if there is no such claim.
    pub fn locate_claim(&self, claim: &Key) -> Option<LocatedClaim> {
        let claim = self.claims.get(claim)?.open();
        let stored = bound_volume(&claim).and_then(|name| self.volumes.get(&Key::cluster_scoped(name)));
        let volume = stored.map(|volume| volume.open());
        let location = Location::of(&claim, self.class_of(&claim).as_ref(), volume.as_ref());
        Some(LocatedClaim { location, volume })
    }
}
