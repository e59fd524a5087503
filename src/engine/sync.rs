//! Makes one object of any kind match what is wanted, and touches only objects that carry our labels.

use serde_json::Value;

use super::Collection;
use super::error::Error;
use crate::api::{Labels, keys};
use crate::plan::json::contains;
use crate::plan::metadata;
use crate::plan::object::{Stub, annotation, label, name_of, uid_of};

/// What a cache says of the object. It can save a read, and does no harm if it is stale.
#[derive(Clone, Copy)]
pub enum Hint<'a> {
    Unknown,
    Absent,
    Ours(&'a Stub),
}

impl<'a> From<Option<&'a Stub>> for Hint<'a> {
    fn from(cached: Option<&'a Stub>) -> Self {
        cached.map_or(Self::Absent, Self::Ours)
    }
}

pub enum Synced {
    /// The object as it now stands.
    Current(Value),
    /// The name belongs to an object that is not ours.
    Taken,
    /// Our earlier object is still being deleted.
    Leaving,
}

/// `wanted` carries a digest of itself.
pub async fn converge(objects: &Collection, owner: &Labels, wanted: &Value, hint: Hint<'_>) -> Result<Synced, Error> {
    let name = name_of(wanted);
    // Where the hint turns out wrong, the object is read after all.
    match hint {
        Hint::Absent => match objects.create(wanted).await {
            Err(error) if error.is_conflict() => {}
            created => return created.map(Synced::Current),
        },
        Hint::Ours(cached) if let Some(update) = metadata::blind_update(cached, wanted) => {
            match objects.replace(name, None, &update).await {
                Err(error) if error.is_conflict() || error.is_not_found() || error.code() == Some(422) => {}
                replaced => return replaced.map(Synced::Current),
            }
        }
        _ => {}
    }
    let Some(live) = objects.get(name).await? else {
        return objects.create(wanted).await.map(Synced::Current);
    };
    // Controllers pass labels on to what they derive from our objects; the digest is on ours alone.
    if !metadata::is_owned_by(&live, owner) || annotation(&live, keys::DIGEST).is_none() {
        return Ok(Synced::Taken);
    }
    if live["metadata"]["deletionTimestamp"].is_string() {
        return Ok(Synced::Leaving);
    }
    if label(&live, keys::SOURCE_UID) == label(wanted, keys::SOURCE_UID) {
        if annotation(&live, keys::DIGEST) == annotation(wanted, keys::DIGEST) && contains(&live, wanted) {
            return Ok(Synced::Current(live));
        }
        let mut update = wanted.clone();
        update["metadata"] = metadata::overlay(&live["metadata"], &wanted["metadata"]);
        match objects.replace(name, None, &update).await {
            // If the same object would pass as a new one, the update touched something immutable.
            Err(error) if error.code() == Some(422) => {
                if !objects.try_create(wanted).await.is_err_and(|error| error.is_conflict()) {
                    return Err(error);
                }
            }
            replaced => return replaced.map(Synced::Current),
        }
    }
    match objects.delete(name, uid_of(&live), None).await? {
        Some(_) => Ok(Synced::Leaving),
        None => objects.create(wanted).await.map(Synced::Current),
    }
}
