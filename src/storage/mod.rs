//! Provisions the claims of our StorageClass on the peer, and reclaims them as their policy says.
//! Also keeps the empty claims that stand for caches there.

mod dependency;
pub mod plan;

use std::sync::Arc;

pub use dependency::{Claims, state_of};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use plan::{ForeignClaim, Need, Retention, Source};
use serde_json::json;

use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::{ForeignObjects, Home, Peer};
use crate::k8s::events::Recorder;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Cluster, Error, Handlers, RequeueAfter, Store, WorkQueue};
use crate::namespaces::bindings::{Binding, Bindings};
use crate::ownership::plan::{PartialMetadata, is_owned_by};
use crate::pods::plan::home::HomePod;

const RECLAIMED: &str = "the volume is released, and its reclaim policy is Delete";

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Item {
    Claim(Key),
    Volume(String),
    /// A claim on the peer.
    Foreign(Key),
}

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub home_pods: Arc<Store<HomePod>>,
    pub foreign: Arc<ForeignObjects>,
    pub bindings: Arc<Bindings>,
    pub recorder: Arc<Recorder>,
}

impl Context {
    pub async fn run(self) {
        let (queue, home, foreign) =
            (Arc::new(WorkQueue::new(&self.peer.name, "claims")), self.home.clone(), self.foreign.clone());
        let resync = move |queue: &WorkQueue<Item>, namespace: &Option<String>| {
            queue.extend(home.claims.keys(namespace.as_deref()).into_iter().map(Item::Claim));
            queue.extend(foreign.claims.keys(namespace.as_deref()).into_iter().map(Item::Foreign));
            let volumes = namespace
                .as_ref()
                .map_or_else(|| home.volumes.entries(None), |namespace| home.volumes.lookup(namespace));
            queue.extend(
                volumes
                    .into_iter()
                    .filter(|(_, volume)| volume.meta.ownership.is_some())
                    .map(|(key, _)| Item::Volume(key.name)),
            );
        };
        let on_class = resync.clone();
        let on_peer = resync.clone();
        let _handlers =
            Handlers::of(&queue)
                .on(&self.home.claims.changes, |queue, change| {
                    queue.add(Item::Claim(change.key.clone()));
                    queue.extend(
                        change
                            .old
                            .iter()
                            .map(|old| Item::Foreign(Key::new(&change.key.namespace, plan::cache_name(&old.meta.uid)))),
                    );
                })
                .on(&self.home.volumes.changes, |queue, change| queue.add(Item::Volume(change.key.name.clone())))
                .on(&self.foreign.claims.changes, |queue, change| {
                    queue.extend([Item::Volume(change.key.name.clone()), Item::Foreign(change.key.clone())]);
                    queue.extend(change.versions().filter_map(|claim| {
                        Some(Item::Claim(Key::new(&change.key.namespace, claim.meta.home_name()?)))
                    }));
                })
                .on(&self.home_pods.changes, |queue, change| {
                    let claims = change.new.iter().filter(|pod| !pod.ready).flat_map(|pod| pod.claims());
                    queue.extend(claims.map(|claim| Item::Claim(Key::new(&change.key.namespace, claim))));
                })
                .on(&self.home.storage_classes.changes, move |queue, _| on_class(queue, &None))
                .on(&self.home.foreign_clusters.changes, move |queue, change| {
                    if change.new.is_none() {
                        on_peer(queue, &None);
                    }
                })
                .on(&self.peer.resync, resync.clone());
        resync(&queue, &None);
        queue.run(4, |item| self.reconcile(item)).await;
    }

    async fn reconcile(&self, item: Item) -> Result<RequeueAfter, Error> {
        match item {
            Item::Claim(key) => self.provision(&key).await?,
            Item::Volume(name) => self.sync_volume(&name).await?,
            Item::Foreign(key) if self.foreign.claims.get(&key).is_some_and(|claim| claim.is_cache) => {
                self.expire_cache(&key).await?;
            }
            Item::Foreign(key) => self.sync_copies(&key).await?,
        }
        Ok(None)
    }

    /// A copy's claim on the peer has another name than its volume, which therefore has to be searched for.
    async fn sync_copies(&self, claim: &Key) -> Result<(), Error> {
        let volumes = self.home.volumes.lookup(&claim.namespace);
        if volumes.iter().any(|(volume, _)| volume.name == claim.name) {
            return Ok(());
        }
        for (key, volume) in volumes {
            if plan::foreign_name(&volume.open()) == claim.name {
                self.sync_volume(&key.name).await?;
            }
        }
        Ok(())
    }

    /// Makes the volume at home for a claim whose pod is going to this peer.
    async fn provision(&self, key: &Key) -> Result<(), Error> {
        let Self { home, peer, home_api, bindings, recorder, .. } = self;
        let Some(binding) = bindings.get(&key.namespace).filter(|binding| binding.state().may_create()) else {
            return Ok(());
        };
        let Some(claim) = home.claims.get(key).filter(|claim| !claim.meta.deleting).map(|claim| claim.open()) else {
            return Ok(());
        };
        let is_used = || {
            self.home_pods
                .any(&key.namespace, |pod| !pod.phase.is_final() && pod.claims().any(|claim| claim == key.name))
        };
        let is_peer = |name: &str| {
            home.foreign_clusters.get(&Key::global(name)).is_some() || home.unreadable_peer(name).is_some()
        };
        let mistake = plan::same_data(&claim.metadata).map_or_else(Some, |named| plan::unknown_peers(&named, is_peer));
        if let Some(mistake) = mistake {
            recorder.record(mistake.about::<PersistentVolumeClaim>(key, claim.metadata.uid()));
        }
        match home.locate_claim(key).as_ref().and_then(|(location, _)| location.on(&peer.name)) {
            Some(Source::Own) => {}
            Some(Source::Cache) if is_used() => return self.make_cache(&binding, &claim).await,
            _ => return Ok(()),
        }
        // Home's scheduler names the node, except for a pod that we bound ourselves.
        let is_for_us = claim
            .metadata
            .annotation(plan::SELECTED_NODE)
            .map_or_else(is_used, |node| peer.config().node(node).is_some());
        let name = Key::global(plan::volume_name(claim.metadata.uid()));
        let is_due = is_for_us && plan::bound_volume(&claim).is_none() && home.volumes.get(&name).is_none();
        let Some(class) = home.class_of(&claim).filter(|class| is_due && plan::is_our_class(class)) else {
            return Ok(());
        };
        match plan::volume(&binding.owner, &claim, &class) {
            Ok(volume) => home.volumes.note("", home_api.all().create(&volume).await?),
            Err(cause) => recorder.record(cause.about::<PersistentVolumeClaim>(key, claim.metadata.uid())),
        }
        Ok(())
    }

    async fn make_cache(&self, binding: &Binding, claim: &PersistentVolumeClaim) -> Result<(), Error> {
        let (wanted, key) = (plan::cache_claim(&binding.owner, claim, self.peer.config().spec()), claim.metadata.key());
        if self.foreign.claims.get(&Key::new(&key.namespace, wanted.metadata.name())).is_some() {
            return Ok(());
        }
        self.create(binding, &wanted, (&key, claim.metadata.uid())).await
    }

    /// A refusal is told to the claim at home that has this key and UID.
    async fn create(
        &self,
        binding: &Binding,
        claim: &PersistentVolumeClaim,
        (key, uid): (&Key, &str),
    ) -> Result<(), Error> {
        let Some(claims) = binding.of().writer() else { return Ok(()) };
        self.foreign.claims.wake(&key.namespace);
        let created = claims.create(claim).await;
        let is_taken = |error: &Error| {
            error.is_conflict()
                && self
                    .foreign
                    .claims
                    .get(&Key::new(&key.namespace, claim.metadata.name()))
                    .is_some_and(|other| Some(other.meta.source()) != claim.metadata.label(keys::SOURCE_UID))
        };
        if let Some(refusal) = created.as_ref().err().filter(|error| error.is_refusal() || is_taken(error)) {
            let cause = Cause::new(
                Reason::ProvisioningFailed,
                format!("{} refused the claim: {}", self.peer.name, refusal.failure),
            );
            self.recorder.record(cause.about::<PersistentVolumeClaim>(key, uid));
        }
        created.map(|created| self.foreign.claims.note(&key.namespace, created))
    }

    /// A cache goes with its claim at home, or with that claim's annotation.
    async fn expire_cache(&self, key: &Key) -> Result<(), Error> {
        let Some((cache, binding)) =
            self.foreign.claims.get(key).filter(|cache| !cache.meta.deleting).zip(self.bindings.get(&key.namespace))
        else {
            return Ok(());
        };
        let is_wanted = |claim: &ObjectMeta| {
            claim.uid() == cache.meta.source() && claim.annotation(keys::CACHE).is_some_and(keys::is_yes)
        };
        let Some(name) = cache.meta.home_name() else { return Ok(()) };
        if self.home.claims.get(&Key::new(&key.namespace, name)).is_some_and(|claim| is_wanted(&claim.open().metadata))
            || self
                .home_api
                .namespaced::<PersistentVolumeClaim>(&key.namespace)
                .metadata(name)
                .await?
                .as_ref()
                .is_some_and(is_wanted)
        {
            return Ok(());
        }
        binding
            .of::<PersistentVolumeClaim>()
            .cleaner()
            .delete(&key.name, &cache.meta.uid, "its claim at home is gone, or is no cache")
            .await
            .map(drop)
    }

    async fn sync_volume(&self, name: &str) -> Result<(), Error> {
        let Self { home, peer, home_api, foreign, bindings, recorder, .. } = self;
        let Some(volume) = home.volumes.get(&Key::global(name)).map(|volume| volume.open()) else { return Ok(()) };
        // A namespace that only looks like the one with the data must not make the data count as gone.
        let holds_data = |Binding { owner, .. }: &Binding| {
            is_owned_by(&volume.metadata, &owner.labels())
                && plan::foreign_namespace(&volume).as_ref() == Some(&owner.foreign_namespace)
        };
        let binding = volume.metadata.label(keys::NAMESPACE).and_then(|namespace| bindings.get(namespace));
        let Some(binding) = binding.filter(|binding| peer.is_up() && holds_data(binding)) else { return Ok(()) };
        let (home_claim, home_claim_uid) = plan::claim_of(&volume);
        let warn = |cause: Cause| recorder.record(cause.about::<PersistentVolumeClaim>(&home_claim, home_claim_uid));
        let (claims, volumes) = (binding.of::<PersistentVolumeClaim>().cleaner(), home_api.all::<PersistentVolume>());
        let foreign_name = plan::foreign_name(&volume);
        let found = foreign.claims.get(&Key::new(&binding.owner.namespace, foreign_name));
        let found = found.filter(|found| plan::stands_for(&volume, &found.meta));
        let claim = found.as_ref().map(|found| &found.meta);
        let (need, claim_uid) = (|volume: &_| plan::need(volume, claim), claim.map_or("", |claim| &claim.uid));
        match need(&volume) {
            Need::Lost(cause) => warn(cause),
            Need::CreateClaim => {
                self.create(
                    &binding,
                    &plan::foreign_claim(&binding.owner, &volume, peer.config().spec()),
                    (&home_claim, home_claim_uid),
                )
                .await?;
            }
            Need::RecordClaim => {
                let patch =
                    json!({"metadata": {"uid": volume.metadata.uid, "annotations": {keys::FOREIGN_CLAIM: claim_uid}}});
                home.volumes.note("", volumes.merge(name, None, patch).await?);
            }
            // Data is at stake, so the store's word is not enough.
            Need::DeleteClaim if volumes.get(name).await?.is_some_and(|live| need(&live) == Need::DeleteClaim) => {
                claims.delete(foreign_name, claim_uid, RECLAIMED).await?;
            }
            Need::DeleteVolume
                if claims
                    .metadata(foreign_name)
                    .await?
                    .is_none_or(|live| !plan::stands_for(&volume, &PartialMetadata::of(&live))) =>
            {
                volumes.delete(name, volume.metadata.uid(), RECLAIMED).await?;
            }
            Need::Nothing | Need::DeleteClaim | Need::DeleteVolume => {}
        }
        match &found {
            Some(found) => self.sync_retention(&binding, &volume, found).await,
            None => Ok(()),
        }
    }

    async fn sync_retention(
        &self,
        binding: &Binding,
        volume: &PersistentVolume,
        claim: &ForeignClaim,
    ) -> Result<(), Error> {
        let Some(change) = Retention::due(volume, claim) else { return Ok(()) };
        // Data is at stake, so the store's word is not enough.
        let live = self.home_api.all::<PersistentVolume>().get(volume.metadata.name()).await?;
        if live.is_some_and(|live| Retention::due(&live, claim) == Some(change)) {
            binding.set_retention(plan::foreign_name(volume), &claim.meta.uid, change).await?;
        }
        Ok(())
    }
}
