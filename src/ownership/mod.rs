//! Makes one object of any kind match what is wanted, and touches only objects that carry our labels.

pub mod plan;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::api::keys;
use crate::k8s::api::MayUpdate;
use crate::k8s::object::{MetaExt, StringMap};
use crate::k8s::patch::contains;
use crate::k8s::raw::Raw;
use crate::k8s::{Api, Error};
use crate::ownership::plan::{PartialMetadata, Serialized};

/// What a store says of the object. It can save a read, and does no harm if it is stale.
#[derive(Clone, Copy)]
pub enum Hint<'a> {
    Unknown,
    Absent,
    Ours(&'a PartialMetadata),
}

impl<'a> From<Option<&'a Serialized>> for Hint<'a> {
    fn from(cached: Option<&'a Serialized>) -> Self {
        cached.map_or(Self::Absent, |cached| Self::Ours(&cached.meta))
    }
}

pub enum Synced {
    Written(Raw),
    /// The object was right already.
    Unchanged(Raw),
    /// The name belongs to an object that is not ours.
    Taken,
    /// Our earlier object is still being deleted.
    Leaving,
}

impl Synced {
    /// The object as it now stands, if it is ours.
    pub fn current(self) -> Option<Raw> {
        if let Self::Written(object) | Self::Unchanged(object) = self { Some(object) } else { None }
    }
}

pub trait Object: Resource + Clone + Serialize + DeserializeOwned {}
impl<K: Resource + Clone + Serialize + DeserializeOwned> Object for K {}

/// `wanted` carries a digest of itself.
pub async fn converge<K: Object>(
    objects: &Api<K>,
    owner: &StringMap,
    wanted: &K,
    hint: Hint<'_>,
) -> Result<Synced, Error> {
    let name = wanted.meta().name();
    // Where the hint turns out wrong, the object is read after all.
    match hint {
        Hint::Absent => match objects.create(wanted).await {
            Err(error) if error.is_conflict() => {}
            created => return created.map(Synced::Written),
        },
        Hint::Ours(cached) if let Some(metadata) = plan::blind_update(cached, wanted.meta()) => {
            match replace(objects, wanted, metadata).await {
                Err(error) if error.is_conflict() || error.is_not_found() || error.code() == Some(422) => {}
                replaced => return replaced,
            }
        }
        _ => {}
    }
    let Some(live) = objects.get_raw(name).await? else {
        return objects.create(wanted).await.map(Synced::Written);
    };
    if !is_copy(&live.metadata, owner) {
        return Ok(Synced::Taken);
    }
    if live.metadata.is_deleting() {
        return Ok(Synced::Leaving);
    }
    let mut why = "its source was replaced";
    if has_same_source(&live.metadata, wanted.meta()) {
        match update(objects, &live, wanted).await {
            // If the same object would pass as a new one, the update touched something immutable.
            Err(error) if error.code() == Some(422) => {
                if !objects.dry_run(wanted).await.is_err_and(|error| error.is_conflict()) {
                    return Err(error);
                }
                why = "an immutable field changed at home";
            }
            updated => return updated,
        }
    }
    match objects.delete(name, live.metadata.uid(), why).await? {
        Some(_) => Ok(Synced::Leaving),
        None => objects.create(wanted).await.map(Synced::Written),
    }
}

/// Brings a copy of the same source up to date, and makes none. A peer cannot name the UID of what it was never sent.
pub async fn refresh<K: Object>(
    objects: &Api<K, impl MayUpdate>,
    owner: &StringMap,
    wanted: &K,
) -> Result<Option<Synced>, Error> {
    match objects.get_raw(wanted.meta().name()).await? {
        Some(live) if is_copy(&live.metadata, owner) && has_same_source(&live.metadata, wanted.meta()) => {
            update(objects, &live, wanted).await.map(Some)
        }
        _ => Ok(None),
    }
}

/// Controllers pass labels on to what they derive from our objects; the digest is on ours alone.
fn is_copy(live: &ObjectMeta, owner: &StringMap) -> bool {
    plan::is_owned_by(live, owner) && live.annotation(keys::DIGEST).is_some()
}

fn has_same_source(live: &ObjectMeta, wanted: &ObjectMeta) -> bool {
    live.label(keys::SOURCE_UID) == wanted.label(keys::SOURCE_UID)
}

async fn update<K: Object>(objects: &Api<K, impl MayUpdate>, live: &Raw, wanted: &K) -> Result<Synced, Error> {
    // The digest is among the annotations, so this also finds what the source has lost.
    if contains(&objects.parse(live)?, &json!(wanted)) {
        return Ok(Synced::Unchanged(live.clone()));
    }
    replace(objects, wanted, plan::overlay(&live.metadata, wanted.meta())).await
}

async fn replace<K: Object>(
    objects: &Api<K, impl MayUpdate>,
    wanted: &K,
    metadata: ObjectMeta,
) -> Result<Synced, Error> {
    let mut update = wanted.clone();
    *update.meta_mut() = metadata;
    objects.replace(None, &update).await.map(Synced::Written)
}
