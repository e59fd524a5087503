//! Provisions the claims of our StorageClass on the peer, and reclaims them as their policy says.

pub mod plan;

use std::sync::Arc;

use serde_json::json;

use crate::api::condition::Cause;
use crate::api::keys;
use crate::cluster::Peer;
use crate::cluster::bindings::Binding;
use crate::k8s::events::Notice;
use crate::k8s::object::{Key, annotation, label, text, uid_of};
use crate::k8s::{Error, RequeueAfter, WorkQueue, kind};
use crate::ownership::plan::is_owned_by;
use plan::Need;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Subject {
    Claim(Key),
    Volume(String),
}

pub async fn run(peer: &Arc<Peer>) {
    let queue = WorkQueue::new(&peer.name, "claims");
    let [on_claim, on_volume, on_foreign, on_resync] = std::array::from_fn(|_| queue.clone());
    let home = peer.home.clone();
    let resync = move |namespace: &Option<String>| {
        on_resync.extend(home.claims.keys(namespace.as_deref()).into_iter().map(Subject::Claim));
        on_resync.extend(
            home.volumes
                .select(|key, volume| volume.meta.ownership.is_some().then(|| Subject::Volume(key.name.clone()))),
        );
    };
    let _triggers = [
        peer.home.claims.subscribe(move |change| on_claim.add(Subject::Claim(change.key.clone()))),
        peer.home.volumes.subscribe(move |change| on_volume.add(Subject::Volume(change.key.name.clone()))),
        peer.ours.claims.subscribe(move |change| on_foreign.add(Subject::Volume(change.key.name.clone()))),
        peer.resync.subscribe(resync.clone()),
    ];
    resync(&None);
    let reconcile = |subject| async move {
        match subject {
            Subject::Claim(key) => provision(peer, &key).await,
            Subject::Volume(name) => tend(peer, &name).await,
        }
    };
    queue.run(4, reconcile).await;
}

/// Home's scheduler names the node, and binds the pod once the claim has its volume.
async fn provision(peer: &Peer, key: &Key) -> Result<RequeueAfter, Error> {
    let Some(binding) = peer.binding(&key.namespace).filter(|binding| binding.state().may_create()) else {
        return Ok(None);
    };
    let Some(claim) = peer.home.claims.get(key).filter(|claim| !claim.meta.deleting).map(|claim| claim.open()) else {
        return Ok(None);
    };
    let is_for_us = annotation(&claim, plan::SELECTED_NODE).is_some_and(|node| peer.node_spec(node).is_some());
    let name = Key::global(plan::volume_name(&claim));
    let unprovisioned = claim["spec"]["volumeName"].is_null() && peer.home.volumes.get(&name).is_none();
    let Some(class) =
        peer.home.class_of(&claim).filter(|class| is_for_us && unprovisioned && plan::is_our_class(Some(class)))
    else {
        return Ok(None);
    };
    match plan::volume(&binding.owner, &claim, &class) {
        Ok(volume) => peer.home.volumes.note("", name, peer.home_api.all(kind::VOLUMES).create(&volume).await?),
        Err(cause) => peer.recorder.record(Notice::warning(kind::CLAIMS, key, uid_of(&claim), &cause)),
    }
    Ok(None)
}

async fn tend(peer: &Peer, name: &str) -> Result<RequeueAfter, Error> {
    let Some(volume) = peer.home.volumes.get(&Key::global(name)).map(|volume| volume.open()) else { return Ok(None) };
    let binding = label(&volume, keys::NAMESPACE).and_then(|namespace| peer.binding(namespace));
    // A namespace that only looks like the one with the data must not make the data count as gone.
    let holds_data =
        |binding: &Binding| plan::foreign_namespace(&volume).as_ref() == Some(&binding.owner.foreign_namespace);
    let Some(binding) =
        binding.filter(|binding| peer.is_up() && is_owned_by(&volume, &binding.owner.labels()) && holds_data(binding))
    else {
        return Ok(None);
    };
    let (key, bound) = (Key::new(&binding.owner.namespace, name), &volume["spec"]["claimRef"]);
    let warn = |cause: &Cause| {
        peer.recorder.record(Notice::warning(
            kind::CLAIMS,
            &Key::new(&key.namespace, text(&bound["name"])),
            text(&bound["uid"]),
            cause,
        ))
    };
    let (claims, volumes) = (binding.cleaner(kind::CLAIMS), peer.home_api.all(kind::VOLUMES));
    let foreign = peer.ours.claims.get(&key);
    let foreign_uid = foreign.as_ref().map_or("", |claim| &claim.uid);
    match plan::need(&volume, foreign.as_deref()) {
        Need::Nothing => {}
        Need::Lost(cause) => warn(&cause),
        Need::CreateClaim => {
            let Some(claims) = binding.writer(kind::CLAIMS) else { return Ok(None) };
            let refused = |error: &Error| {
                error.is_refusal().then(|| {
                    warn(&Cause::new("ProvisioningFailed", format!("{} refused the claim: {error}", peer.name)))
                })
            };
            let created = claims
                .create(&plan::foreign_claim(&binding.owner, &volume, peer.spec()))
                .await
                .inspect_err(|error| _ = refused(error))?;
            peer.ours.claims.note(&binding.owner.namespace, key.clone(), created);
        }
        Need::RecordClaim => {
            let patch =
                json!({"metadata": {"uid": uid_of(&volume), "annotations": {keys::FOREIGN_CLAIM: foreign_uid}}});
            peer.home.volumes.note("", Key::global(name), volumes.merge(name, None, &patch).await?);
        }
        // Data is at stake, so the cache's word is not enough.
        Need::DeleteClaim
            if volumes
                .get(name)
                .await?
                .is_some_and(|live| plan::need(&live, foreign.as_deref()) == Need::DeleteClaim) =>
        {
            tracing::info!(volume = name, "deleting the foreign claim, as the reclaim policy says");
            claims.delete(name, foreign_uid, None).await?;
        }
        Need::DeleteVolume if claims.metadata(name).await?.is_none() => {
            drop(volumes.delete(name, uid_of(&volume), None).await?)
        }
        Need::DeleteClaim | Need::DeleteVolume => {}
    }
    Ok(None)
}
