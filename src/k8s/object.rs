//! What identifies an object, and short ways to read its metadata.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

pub type StringMap = BTreeMap<String, String>;

pub fn string_map<const N: usize>(pairs: [(&str, &str); N]) -> StringMap {
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into()
}

/// Roughly the bytes that the map holds on the heap.
pub fn heap_bytes_of(map: &StringMap) -> usize {
    map.iter().map(|(key, value)| 96 + key.len() + value.len()).sum()
}

/// Gives `None` for an empty list. The API server omits empty lists, so our objects must too, to compare equal.
pub fn non_empty<T>(list: Vec<T>) -> Option<Vec<T>> {
    (!list.is_empty()).then_some(list)
}

/// The namespace and name of an object.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    /// The namespace is empty for a cluster-scoped object.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    /// The key of a cluster-scoped object.
    pub fn cluster_scoped(name: impl Into<String>) -> Self {
        Self::new("", name)
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(formatter, "{}{separator}{}", self.namespace, self.name)
    }
}

impl std::fmt::Debug for Key {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, formatter)
    }
}

/// Metadata that has only a name.
pub fn named(name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() }
}

/// Metadata that has only a name and labels.
pub fn labelled(name: &str, labels: StringMap) -> ObjectMeta {
    ObjectMeta { labels: Some(labels), ..named(name) }
}

pub fn owner_reference<K: kube::Resource<DynamicType = ()>>(name: &str, uid: &str) -> OwnerReference {
    OwnerReference {
        api_version: K::api_version(&()).into(),
        kind: K::kind(&()).into(),
        name: name.to_owned(),
        uid: uid.to_owned(),
        ..OwnerReference::default()
    }
}

/// Reads metadata, with the empty string for a name or UID that is absent.
///
/// The trait borrows where kube's `ResourceExt` clones, and works on metadata that comes without its object.
pub trait MetaExt {
    fn name(&self) -> &str;
    fn namespace(&self) -> &str;
    fn uid(&self) -> &str;
    fn key(&self) -> Key;
    /// The resourceVersion as a number, or zero if it is absent or no number.
    fn version(&self) -> u64;
    fn is_deleting(&self) -> bool;
    fn label(&self, key: &str) -> Option<&str>;
    fn annotation(&self, key: &str) -> Option<&str>;
    fn annotate(&mut self, key: &str, value: impl Into<String>);
    fn owners(&self) -> &[OwnerReference];
    fn controller(&self) -> Option<&OwnerReference>;
}

impl MetaExt for ObjectMeta {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }
    fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or_default()
    }
    fn uid(&self) -> &str {
        self.uid.as_deref().unwrap_or_default()
    }
    fn key(&self) -> Key {
        Key::new(self.namespace(), self.name())
    }
    fn version(&self) -> u64 {
        self.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or(0)
    }
    fn is_deleting(&self) -> bool {
        self.deletion_timestamp.is_some()
    }
    fn label(&self, key: &str) -> Option<&str> {
        self.labels.as_ref()?.get(key).map(String::as_str)
    }
    fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }
    fn annotate(&mut self, key: &str, value: impl Into<String>) {
        self.annotations.get_or_insert_default().insert(key.to_owned(), value.into());
    }
    fn owners(&self) -> &[OwnerReference] {
        self.owner_references.as_deref().unwrap_or_default()
    }
    fn controller(&self) -> Option<&OwnerReference> {
        self.owners().iter().find(|owner| owner.controller == Some(true))
    }
}

/// Erases an object's type, so that it can be in a list with objects of other kinds.
pub fn manifest<K: kube::Resource<DynamicType = ()> + serde::Serialize>(object: &K) -> kube::core::DynamicObject {
    let mut data = serde_json::json!(object);
    if let Some(fields) = data.as_object_mut() {
        fields.retain(|field, _| !matches!(field.as_str(), "apiVersion" | "kind" | "metadata"));
    }
    kube::core::DynamicObject {
        types: Some(kube::core::TypeMeta::resource::<K>()),
        metadata: object.meta().clone(),
        data,
    }
}
