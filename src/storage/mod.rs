//! Provisions the claims of our StorageClass on the peer, and reclaims them as their policy says.

pub mod plan;

use std::sync::Arc;

use serde_json::json;

use crate::api::condition::Finding;
use crate::api::keys;
use crate::cluster::Peer;
use crate::cluster::bindings::Link;
use crate::k8s::events::Notice;
use crate::k8s::object::{Key, annotation, label, text, uid_of};
use crate::k8s::{Again, Error, Queue, kind};
use crate::ownership::plan::is_owned_by;
use plan::Need;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Subject {
    Claim(Key),
    Volume(String),
}

pub async fn run(peer: &Arc<Peer>) {
    let queue = Queue::new(&peer.name, "claims");
    let [on_claim, on_volume, on_foreign, on_revisit] = std::array::from_fn(|_| queue.clone());
    let home = peer.home.clone();
    let revisit = move |namespace: &Option<String>| {
        on_revisit.extend(home.claims.keys(namespace.as_deref()).into_iter().map(Subject::Claim));
        on_revisit.extend(
            home.volumes.select(|key, volume| volume.stub.marks.is_some().then(|| Subject::Volume(key.name.clone()))),
        );
    };
    let _triggers = [
        peer.home.claims.subscribe(move |change| on_claim.add(Subject::Claim(change.key.clone()))),
        peer.home.volumes.subscribe(move |change| on_volume.add(Subject::Volume(change.key.name.clone()))),
        peer.ours.claims.subscribe(move |change| on_foreign.add(Subject::Volume(change.key.name.clone()))),
        peer.revisit.subscribe(revisit.clone()),
    ];
    revisit(&None);
    let reconcile = |subject| async move {
        match subject {
            Subject::Claim(key) => provision(peer, &key).await,
            Subject::Volume(name) => tend(peer, &name).await,
        }
    };
    queue.run(4, reconcile).await;
}

/// Home's scheduler names the node, and binds the pod once the claim has its volume.
async fn provision(peer: &Peer, key: &Key) -> Result<Again, Error> {
    let Some(link) = peer.link(&key.namespace).filter(|link| link.state().may_create()) else { return Ok(None) };
    let Some(claim) = peer.home.claims.get(key).filter(|claim| !claim.stub.deleting).map(|claim| claim.open()) else {
        return Ok(None);
    };
    let is_for_us = annotation(&claim, plan::SELECTED_NODE).is_some_and(|node| peer.shape(node).is_some());
    let name = Key::global(plan::volume_name(&claim));
    let unprovisioned = claim["spec"]["volumeName"].is_null() && peer.home.volumes.get(&name).is_none();
    let Some(class) =
        peer.home.class_of(&claim).filter(|class| is_for_us && unprovisioned && plan::is_our_class(Some(class)))
    else {
        return Ok(None);
    };
    match plan::volume(&link.owner, &claim, &class) {
        Ok(volume) => peer.home.volumes.note("", name, peer.home_api.all(kind::VOLUMES).create(&volume).await?),
        Err(finding) => peer.recorder.record(Notice::warning(kind::CLAIMS, key, uid_of(&claim), &finding)),
    }
    Ok(None)
}

async fn tend(peer: &Peer, name: &str) -> Result<Again, Error> {
    let Some(volume) = peer.home.volumes.get(&Key::global(name)).map(|volume| volume.open()) else { return Ok(None) };
    let link = label(&volume, keys::NAMESPACE).and_then(|namespace| peer.link(namespace));
    // A namespace that only looks like the one with the data must not make the data count as gone.
    let holds_data = |link: &Link| plan::foreign_namespace(&volume).as_ref() == Some(&link.owner.foreign_namespace);
    let Some(link) = link.filter(|link| peer.is_up() && is_owned_by(&volume, &link.owner.labels()) && holds_data(link))
    else {
        return Ok(None);
    };
    let (key, bound) = (Key::new(&link.owner.namespace, name), &volume["spec"]["claimRef"]);
    let warn = |finding: &Finding| {
        peer.recorder.record(Notice::warning(
            kind::CLAIMS,
            &Key::new(&key.namespace, text(&bound["name"])),
            text(&bound["uid"]),
            finding,
        ))
    };
    let (claims, volumes) = (link.cleaner(kind::CLAIMS), peer.home_api.all(kind::VOLUMES));
    let foreign = peer.ours.claims.get(&key);
    let foreign_uid = foreign.as_ref().map_or("", |claim| &claim.uid);
    match plan::need(&volume, foreign.as_deref()) {
        Need::Nothing => {}
        Need::Lost(finding) => warn(&finding),
        Need::CreateClaim => {
            let Some(claims) = link.writer(kind::CLAIMS) else { return Ok(None) };
            let refused = |error: &Error| {
                error.is_refusal().then(|| {
                    warn(&Finding::new("ProvisioningFailed", format!("{} refused the claim: {error}", peer.name)))
                })
            };
            let created = claims
                .create(&plan::foreign_claim(&link.owner, &volume, peer.spec()))
                .await
                .inspect_err(|error| _ = refused(error))?;
            peer.ours.claims.note(&link.owner.namespace, key.clone(), created);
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
