//! Provisions the claims of our StorageClass on the peer, and reclaims them as their policy says.

mod dependency;
pub mod plan;

use std::sync::Arc;

pub use dependency::Claims;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use plan::Need;
use serde_json::json;

use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::{ForeignObjects, Home, Peer};
use crate::k8s::events::Recorder;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Cluster, Error, Handlers, RequeueAfter, Store, WorkQueue};
use crate::namespaces::bindings::{Binding, Bindings};
use crate::ownership::plan::is_owned_by;
use crate::pods::plan::home::HomePod;

const RECLAIMED: &str = "the volume is released, and its reclaim policy is Delete";

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Item {
    Claim(Key),
    Volume(String),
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
        let (queue, home) = (Arc::new(WorkQueue::new(&self.peer.name, "claims")), self.home.clone());
        let resync = move |queue: &WorkQueue<Item>, namespace: &Option<String>| {
            queue.extend(home.claims.keys(namespace.as_deref()).into_iter().map(Item::Claim));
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
        let _handlers = Handlers::of(&queue)
            .on(&self.home.claims.changes, |queue, change| queue.add(Item::Claim(change.key.clone())))
            .on(&self.home.volumes.changes, |queue, change| queue.add(Item::Volume(change.key.name.clone())))
            .on(&self.foreign.claims.changes, |queue, change| queue.add(Item::Volume(change.key.name.clone())))
            .on(&self.home_pods.changes, |queue, change| {
                let claims = change.new.iter().filter(|pod| pod.has_host_rules).flat_map(|pod| pod.claims());
                queue.extend(claims.map(|claim| Item::Claim(Key::new(&change.key.namespace, claim))));
            })
            .on(&self.home.storage_classes.changes, move |queue, _| on_class(queue, &None))
            .on(&self.peer.resync, resync.clone());
        resync(&queue, &None);
        queue.run(4, |item| self.reconcile(item)).await;
    }

    async fn reconcile(&self, item: Item) -> Result<RequeueAfter, Error> {
        match item {
            Item::Claim(key) => self.provision(&key).await?,
            Item::Volume(name) => self.sync_volume(&name).await?,
        }
        Ok(None)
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
        // Home's scheduler names the node, except for a pod that we bound ourselves.
        let is_for_us = match claim.metadata.annotation(plan::SELECTED_NODE) {
            Some(node) => peer.config().node(node).is_some(),
            None => self
                .home_pods
                .any(&key.namespace, |pod| pod.has_host_rules && pod.claims().any(|claim| claim == key.name)),
        };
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
        let claim = foreign.claims.get(&Key::new(&binding.owner.namespace, name));
        let (need, claim_uid) =
            (|volume: &_| plan::need(volume, claim.as_deref()), claim.as_ref().map_or("", |claim| &claim.uid));
        match need(&volume) {
            Need::Lost(cause) => warn(cause),
            Need::CreateClaim if let Some(claims) = binding.of().writer() => {
                let created = claims.create(&plan::foreign_claim(&binding.owner, &volume, peer.config().spec())).await;
                if let Some(refusal) = created.as_ref().err().filter(|error| error.is_refusal()) {
                    warn(Cause::new(
                        Reason::ProvisioningFailed,
                        format!("{} refused the claim: {}", peer.name, refusal.failure),
                    ));
                }
                foreign.claims.note(&binding.owner.namespace, created?);
            }
            Need::RecordClaim => {
                let patch =
                    json!({"metadata": {"uid": volume.metadata.uid, "annotations": {keys::FOREIGN_CLAIM: claim_uid}}});
                home.volumes.note("", volumes.merge(name, None, patch).await?);
            }
            // Data is at stake, so the store's word is not enough.
            Need::DeleteClaim if volumes.get(name).await?.is_some_and(|live| need(&live) == Need::DeleteClaim) => {
                claims.delete(name, claim_uid, RECLAIMED).await?;
            }
            Need::DeleteVolume if claims.metadata(name).await?.is_none() => {
                volumes.delete(name, volume.metadata.uid(), RECLAIMED).await?;
            }
            Need::Nothing | Need::CreateClaim | Need::DeleteClaim | Need::DeleteVolume => {}
        }
        Ok(())
    }
}
