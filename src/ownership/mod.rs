//! Makes one object of any kind match what is wanted, and touches only objects that carry our labels.

pub mod plan;

use serde_json::Value;

use crate::api::{StringMap, keys};
use crate::k8s::error::Error;
use crate::k8s::object::{PartialMetadata, annotation, label, name_of, uid_of};
use crate::k8s::patch::contains;
use crate::k8s::{Collection, MayUpdate};

/// What a cache says of the object. It can save a read, and does no harm if it is stale.
#[derive(Clone, Copy)]
pub enum Hint<'a> {
    Unknown,
    Absent,
    Ours(&'a PartialMetadata),
}

impl<'a> From<Option<&'a PartialMetadata>> for Hint<'a> {
    fn from(cached: Option<&'a PartialMetadata>) -> Self {
        cached.map_or(Self::Absent, Self::Ours)
    }
}

pub enum Synced {
    Written(Value),
    /// The object was right already.
    Unchanged(Value),
    /// The name belongs to an object that is not ours.
    Taken,
    /// Our earlier object is still being deleted.
    Leaving,
}

impl Synced {
    /// The object as it now stands, if it is ours.
    pub fn current(self) -> Option<Value> {
        if let Self::Written(object) | Self::Unchanged(object) = self { Some(object) } else { None }
    }
}

/// `wanted` carries a digest of itself.
pub async fn converge(
    objects: &Collection,
    owner: &StringMap,
    wanted: &Value,
    hint: Hint<'_>,
) -> Result<Synced, Error> {
    let name = name_of(wanted);
    // Where the hint turns out wrong, the object is read after all.
    match hint {
        Hint::Absent => match objects.create(wanted).await {
            Err(error) if error.is_conflict() => {}
            created => return created.map(Synced::Written),
        },
        Hint::Ours(cached) if let Some(update) = plan::blind_update(cached, wanted) => {
            match objects.replace(name, None, &update).await {
                Err(error) if error.is_conflict() || error.is_not_found() || error.code() == Some(422) => {}
                replaced => return replaced.map(Synced::Written),
            }
        }
        _ => {}
    }
    let Some(live) = objects.get(name).await? else {
        return objects.create(wanted).await.map(Synced::Written);
    };
    if !is_copy(&live, owner) {
        return Ok(Synced::Taken);
    }
    if live["metadata"]["deletionTimestamp"].is_string() {
        return Ok(Synced::Leaving);
    }
    if has_same_source(&live, wanted) {
        match update(objects, &live, wanted).await {
            // If the same object would pass as a new one, the update touched something immutable.
            Err(error) if error.code() == Some(422) => {
                if !objects.try_create(wanted).await.is_err_and(|error| error.is_conflict()) {
                    return Err(error);
                }
            }
            updated => return updated,
        }
    }
    match objects.delete(name, uid_of(&live), None).await? {
        Some(_) => Ok(Synced::Leaving),
        None => objects.create(wanted).await.map(Synced::Written),
    }
}

/// Brings a copy of the same source up to date, and makes none. A peer cannot name the UID of what it was never sent.
pub async fn refresh(
    objects: &Collection<impl MayUpdate>,
    owner: &StringMap,
    wanted: &Value,
) -> Result<Option<Synced>, Error> {
    match objects.get(name_of(wanted)).await? {
        Some(live) if is_copy(&live, owner) && has_same_source(&live, wanted) => {
            update(objects, &live, wanted).await.map(Some)
        }
        _ => Ok(None),
    }
}

/// Controllers pass labels on to what they derive from our objects; the digest is on ours alone.
fn is_copy(live: &Value, owner: &StringMap) -> bool {
    plan::is_owned_by(live, owner) && annotation(live, keys::DIGEST).is_some()
}

fn has_same_source(live: &Value, wanted: &Value) -> bool {
    label(live, keys::SOURCE_UID) == label(wanted, keys::SOURCE_UID)
}

async fn update(objects: &Collection<impl MayUpdate>, live: &Value, wanted: &Value) -> Result<Synced, Error> {
    if annotation(live, keys::DIGEST) == annotation(wanted, keys::DIGEST) && contains(live, wanted) {
        return Ok(Synced::Unchanged(live.clone()));
    }
    let mut update = wanted.clone();
    update["metadata"] = plan::overlay(&live["metadata"], &wanted["metadata"]);
    objects.replace(name_of(wanted), None, &update).await.map(Synced::Written)
}
