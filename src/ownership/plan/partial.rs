//! The projections that serve for any kind: an object's identity with our marks on it, alone or beside its JSON.
//!
//! A *projection* is what a store keeps of an object. Our *marks* are the labels and annotations that we put on what we
//! make.

use std::marker::PhantomData;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::api::keys;
use crate::k8s::object::MetaExt;
use crate::k8s::raw::{Projection, Raw, Unreadable};

/// The few fields of an object's metadata that every store keeps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartialMetadata {
    pub uid: Box<str>,
    /// The resourceVersion, or zero if that is no number.
    pub version: u64,
    pub deleting: bool,
    /// What the annotation spillway.dev/reflect says.
    pub reflect: Option<bool>,
    /// Our marks, on an object that we made.
    pub ownership: Option<Box<Ownership>>,
}

/// What our labels and annotations say of an object that we made.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ownership {
    /// The UID of the home object that this one stands for.
    pub source: Box<str>,
    /// The digest of the object as we wrote it.
    pub digest: Option<Box<str>>,
    /// The name of the home object that this one stands for.
    pub home_name: Option<Box<str>>,
    /// When the tokens in a Secret are to be renewed.
    pub renew_at: Option<Timestamp>,
    /// Whether nobody else has put metadata on the object. It is false unless `PartialMetadata::of_copy` has checked.
    pub wholly_ours: bool,
}

impl PartialMetadata {
    pub fn of(metadata: &ObjectMeta) -> Self {
        let ownership = metadata.label(keys::SOURCE_UID).map(|source| Ownership {
            source: source.into(),
            digest: metadata.annotation(keys::DIGEST).map(Box::from),
            home_name: metadata.annotation(keys::HOME_NAME).map(Box::from),
            renew_at: metadata.annotation(keys::RENEW_AT).and_then(|time| time.parse().ok()),
            wholly_ours: false,
        });
        Self {
            uid: metadata.uid().into(),
            version: metadata.version(),
            deleting: metadata.is_deleting(),
            reflect: metadata.annotation(keys::REFLECT).map(keys::is_yes),
            ownership: ownership.map(Box::new),
        }
    }

    /// Like `of`, but also sets `wholly_ours`. Such an object can be overwritten without reading it first, since
    /// nobody else's metadata would be lost.
    pub fn of_copy(metadata: &ObjectMeta) -> Self {
        let mut partial = Self::of(metadata);
        if let Some(ownership) = &mut partial.ownership {
            ownership.wholly_ours = !super::has_metadata_of_others(metadata);
        }
        partial
    }

    /// The UID of the home object that this one stands for. Empty if we did not make this one.
    pub fn source(&self) -> &str {
        self.ownership.as_ref().map_or("", |ownership| &ownership.source)
    }

    pub fn digest(&self) -> Option<&str> {
        self.ownership.as_ref()?.digest.as_deref()
    }

    pub fn home_name(&self) -> Option<&str> {
        self.ownership.as_ref()?.home_name.as_deref()
    }
}

impl Projection for PartialMetadata {
    const METADATA_ONLY: bool = true;

    fn read(object: &Raw) -> Result<Self, Unreadable> {
        Ok(Self::of(&object.metadata))
    }

    fn heap_bytes(&self) -> usize {
        let texts = [&self.uid, self.source(), self.digest().unwrap_or_default(), self.home_name().unwrap_or_default()];
        texts.map(str::len).iter().sum()
    }
}

/// An object as JSON text, a fraction of its typed size. Without `K`, it is of any kind.
#[derive(Debug)]
pub struct Serialized<K = IgnoredAny> {
    pub meta: PartialMetadata,
    /// The text is empty in a store that keeps only metadata.
    json: Box<str>,
    kind: PhantomData<fn() -> K>,
}

impl<K: DeserializeOwned + Default> Serialized<K> {
    /// Parses the object, which `read` has checked. A store that keeps only metadata has no text, and gives the default.
    pub fn open(&self) -> K {
        self.open_as().unwrap_or_default()
    }

    pub fn json(&self) -> &str {
        &self.json
    }

    /// Parses the object as another type, such as one with fewer fields.
    pub fn open_as<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_str(&self.json).ok()
    }
}

impl<K: DeserializeOwned + 'static> Projection for Serialized<K> {
    fn read(object: &Raw) -> Result<Self, Unreadable> {
        let json = object.compact()?;
        if !json.is_empty() {
            serde_json::from_str::<K>(&json)?;
        }
        Ok(Self { meta: PartialMetadata::of_copy(&object.metadata), json, kind: PhantomData })
    }

    fn heap_bytes(&self) -> usize {
        self.json.len() + self.meta.heap_bytes()
    }
}
