//! An object as it came off the wire, and the projections that stores keep in its place.
//!
//! Only the metadata is parsed at once, so that one unreadable object cannot stop a list or a watch.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use kube::core::ApiResource;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::object::{MetaExt, StringMap};

/// This annotation repeats an object's data, a Secret's too.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Why an object cannot be read, in words that quote nothing secret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(pub String);

impl From<serde_json::Error> for Unreadable {
    fn from(_: serde_json::Error) -> Self {
        Self("a field has a type or a value that this version does not know".to_owned())
    }
}

/// What a store keeps of an object.
pub trait Projection: Sized + Send + Sync + 'static {
    /// Whether the server need send only the metadata.
    const METADATA_ONLY: bool = false;

    fn read(object: &Raw) -> Result<Self, Unreadable>;

    /// Like `read`, but may save memory by sharing equal parts with `similar`. That holds the store's earlier value for
    /// this object, if there is one, and then the values next to it in key order.
    fn read_beside(object: &Raw, _similar: &[&Self]) -> Result<Self, Unreadable> {
        Self::read(object)
    }

    /// Carries over, from the store's earlier value under the same name, what the new object no longer shows.
    fn inherit(&mut self, _earlier: &Self) {}

    /// Roughly the bytes that the value holds on the heap. A projection of a peer's objects must implement this, since
    /// a peer's stores have a memory budget.
    fn heap_bytes(&self) -> usize {
        0
    }
}

/// An object of any kind, of which only the metadata is parsed. With `METADATA_ONLY`, the server sends nothing else.
#[derive(Clone)]
pub struct Raw<const METADATA_ONLY: bool = false> {
    /// Without managed fields and the last applied configuration, which are large and decide nothing.
    pub metadata: ObjectMeta,
    /// Empty in the items of most lists.
    pub(super) kind: String,
    /// Each top-level field's JSON, so that reading one does not scan the others again.
    fields: BTreeMap<String, Box<RawValue>>,
}

/// Reads an `ObjectMeta`, but skips its managed fields.
#[derive(Deserialize)]
#[serde(remote = "ObjectMeta", rename_all = "camelCase")]
struct SmallMeta {
    name: Option<String>,
    generate_name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    generation: Option<i64>,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    deletion_grace_period_seconds: Option<i64>,
    labels: Option<StringMap>,
    annotations: Option<StringMap>,
    finalizers: Option<Vec<String>>,
    owner_references: Option<Vec<OwnerReference>>,
    #[serde(skip)]
    self_link: Option<String>,
    #[serde(skip)]
    managed_fields: Option<Vec<k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry>>,
}

#[derive(Default, Deserialize)]
struct Metadata(#[serde(with = "SmallMeta")] ObjectMeta);

/// Parses one top-level field, and gives the default if it is absent or null.
fn field<T: DeserializeOwned + Default>(fields: &BTreeMap<String, Box<RawValue>>, name: &str) -> serde_json::Result<T> {
    serde_json::from_str(fields.get(name).map_or("null", |json| json.get())).map(Option::unwrap_or_default)
}

impl Raw {
    pub fn of(object: &impl Serialize) -> Result<Self, Unreadable> {
        Ok(serde_json::from_str(&serde_json::to_string(object)?)?)
    }

    pub fn parse<K: DeserializeOwned>(&self) -> Result<K, Unreadable> {
        Ok(serde_json::from_str(&serde_json::to_string(&self.fields)?)?)
    }

    /// A top-level field's JSON as it came, or `null` if it is absent.
    pub fn field_json(&self, name: &str) -> &str {
        self.fields.get(name).map_or("null", |json| json.get())
    }

    /// Reads as much of the spec and of the status as these types name, and skips the rest.
    pub fn spec_and_status<Spec, Status>(&self) -> Result<(Spec, Status), Unreadable>
    where
        Spec: DeserializeOwned + Default,
        Status: DeserializeOwned + Default,
    {
        Ok((field(&self.fields, "spec")?, field(&self.fields, "status")?))
    }

    /// The object's JSON with only the metadata that is kept. It is empty if all but the metadata was dropped.
    pub fn compact(&self) -> Result<Box<str>, Unreadable> {
        if self.fields.is_empty() {
            return Ok(Box::default());
        }
        let metadata = serde_json::value::to_raw_value(&self.metadata)?;
        let mut fields: BTreeMap<_, _> = self.fields.iter().map(|(name, json)| (name.as_str(), json)).collect();
        fields.insert("metadata", &metadata);
        // Copied, since shrinking the buffer would leave a hole after each object.
        Ok(serde_json::to_string(&fields)?.as_str().into())
    }

    /// Like `parse`, but the error names the field and may quote its value. Only for kinds that hold nothing secret.
    pub fn parse_verbosely<K: DeserializeOwned>(&self) -> Result<K, Unreadable> {
        let object: serde_json::Value = serde_json::from_str(&self.compact()?)?;
        serde_path_to_error::deserialize(object).map_err(|error| Unreadable(error.to_string()))
    }
}

impl<const M: bool> Raw<M> {
    pub(super) fn without_body(self) -> Raw {
        Raw { metadata: self.metadata, kind: self.kind, fields: BTreeMap::new() }
    }
}

impl<'de, const M: bool> Deserialize<'de> for Raw<M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = BTreeMap::deserialize(deserializer)?;
        let kind = field(&fields, "kind").map_err(D::Error::custom)?;
        let Metadata(mut metadata) = field(&fields, "metadata").map_err(D::Error::custom)?;
        if let Some(annotations) = &mut metadata.annotations {
            annotations.remove(LAST_APPLIED);
        }
        metadata.annotations.take_if(|annotations| annotations.is_empty());
        Ok(Self { metadata, kind, fields: if M { BTreeMap::new() } else { fields } })
    }
}

impl Serialize for Raw {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.fields.serialize(serializer)
    }
}

impl<const M: bool> std::fmt::Debug for Raw<M> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.metadata.key().fmt(formatter)
    }
}

impl<const M: bool> kube::Resource for Raw<M> {
    type DynamicType = ApiResource;
    type Scope = kube::core::DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }
    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }
    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }
    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
    fn metadata_api() -> bool {
        M
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_bulk_of_the_metadata_goes_and_nothing_else() {
        let metadata = json!({"name": "a", "managedFields": [{}], "annotations": {LAST_APPLIED: "x", "kept": "y"}});
        let spec = json!({"template": {"metadata": metadata}});
        let compact = Raw::of(&json!({"metadata": metadata, "spec": spec})).unwrap().compact().unwrap();
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&compact).unwrap(),
            json!({"metadata": {"name": "a", "annotations": {"kept": "y"}}, "spec": spec})
        );
    }

    #[test]
    fn the_reason_why_an_object_is_unreadable_quotes_none_of_it() {
        let secret = Raw::of(&json!({"data": "hunter2"})).unwrap();
        assert!(!secret.parse::<k8s_openapi::api::core::v1::Secret>().unwrap_err().0.contains("hunter2"));
    }
}
