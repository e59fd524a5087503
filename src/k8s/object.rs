//! The forms in which caches keep objects.

use jiff::Timestamp;

use serde_json::Value;

use crate::api::{ForeignCluster, NamespaceOffloading, StringMap, keys};

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key {
    /// Empty for cluster-scoped objects.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn global(name: impl Into<String>) -> Self {
        Self::new("", name)
    }

    pub fn of(object: &Value) -> Self {
        Self::new(text(&object["metadata"]["namespace"]), name_of(object))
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

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn name_of(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn uid_of(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

pub fn version_of(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap_or(0)
}

pub fn label<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["labels"][key].as_str()
}

pub fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

pub fn string_map(value: &Value) -> StringMap {
    value.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value).to_owned())).collect()
}

pub fn weight_of(labels: &StringMap) -> usize {
    labels.iter().map(|(key, value)| 96 + key.len() + value.len()).sum()
}

pub fn condition_of<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).iter().find(|condition| condition["type"] == kind)
}

/// Removes `field` from the object at `pointer`.
pub fn take(object: &mut Value, pointer: &str, field: &str) -> Option<Value> {
    object.pointer_mut(pointer)?.as_object_mut()?.remove(field)
}

pub const MANAGED_FIELDS: &str = "managedFields";
/// It repeats a Secret's data.
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Drops what is large and that no decision reads.
pub fn strip_bulk(object: &mut Value) {
    take(object, "/metadata", MANAGED_FIELDS);
    take(object, "/metadata/annotations", LAST_APPLIED);
}

/// How much of an object a watch reads.
pub enum Detail {
    Metadata,
    /// A pod or ReplicaSet without the bulk of its spec. A container has only its name, image, resources and restart policy.
    Outline,
    Whole,
}

/// What a cache keeps of an object.
pub trait Projection: Sized + Send + Sync + 'static {
    const DETAIL: Detail = Detail::Whole;

    /// `None` if the object cannot be read.
    fn project(object: Value) -> Option<Self>;

    /// The same, with the reason why not, which must quote nothing secret.
    fn read(object: Value) -> Result<Self, String> {
        Self::project(object).ok_or_else(|| "a field has a type or a value that this version does not know".to_owned())
    }

    /// Takes over what only an earlier version under the same name could tell.
    fn inherit(&mut self, _earlier: &Self) {}

    /// Roughly the bytes that it holds on the heap. Whatever a peer's objects become must tell.
    fn weight(&self) -> usize {
        0
    }
}

/// An object's identity and our marks on it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PartialMetadata {
    pub uid: Box<str>,
    pub version: u64,
    pub deleting: bool,
    pub reflect: Option<bool>,
    /// Present on objects that we made.
    pub ownership: Option<Box<Ownership>>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ownership {
    pub source: Box<str>,
    pub digest: Option<Box<str>>,
    pub home_name: Option<Box<str>>,
    pub renew_at: Option<Timestamp>,
    /// Nobody else has put metadata on it. Only `PartialMetadata::of_copy` finds that out.
    pub wholly_ours: bool,
}

impl PartialMetadata {
    pub fn of(object: &Value) -> Self {
        let ownership = label(object, keys::SOURCE_UID).map(|source| Ownership {
            source: source.into(),
            digest: annotation(object, keys::DIGEST).map(Box::from),
            home_name: annotation(object, keys::HOME_NAME).map(Box::from),
            renew_at: annotation(object, keys::RENEW_AT).and_then(|time| time.parse().ok()),
            wholly_ours: false,
        });
        Self {
            uid: uid_of(object).into(),
            version: version_of(object),
            deleting: object["metadata"]["deletionTimestamp"].is_string(),
            reflect: annotation(object, keys::REFLECT).map(is_yes),
            ownership: ownership.map(Box::new),
        }
    }

    /// For the kinds that are updated whole.
    pub fn of_copy(object: &Value) -> Self {
        let mut meta = Self::of(object);
        if let Some(ownership) = &mut meta.ownership {
            ownership.wholly_ours = !crate::ownership::plan::is_shared(&object["metadata"]);
        }
        meta
    }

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

/// Anything else counts as no, so that a mistyped opt-out sends nothing.
pub fn is_yes(value: &str) -> bool {
    value.trim().eq_ignore_ascii_case("true")
}

impl Projection for PartialMetadata {
    const DETAIL: Detail = Detail::Metadata;

    fn project(object: Value) -> Option<Self> {
        Some(Self::of_copy(&object))
    }

    fn weight(&self) -> usize {
        [&self.uid, self.source(), self.digest().unwrap_or_default(), self.home_name().unwrap_or_default()]
            .map(str::len)
            .iter()
            .sum()
    }
}

/// A whole object as JSON text, a fraction of its typed size.
#[derive(Clone, Debug)]
pub struct Serialized {
    pub meta: PartialMetadata,
    json: Box<str>,
}

impl Serialized {
    pub fn of(object: &Value) -> Self {
        Self { meta: PartialMetadata::of_copy(object), json: object.to_string().into() }
    }

    pub fn open(&self) -> Value {
        serde_json::from_str(&self.json).unwrap_or_default()
    }

    /// A cheap test to run before opening many objects.
    pub fn mentions(&self, json: &str) -> bool {
        self.json.contains(json)
    }
}

impl Projection for Serialized {
    fn project(object: Value) -> Option<Self> {
        Some(Self::of(&object))
    }

    fn weight(&self) -> usize {
        self.json.len() + self.meta.weight()
    }
}

/// Our own resources, which are kept whole.
pub trait OwnResource: serde::de::DeserializeOwned + Send + Sync + 'static {}

impl OwnResource for ForeignCluster {}
impl OwnResource for NamespaceOffloading {}

impl<T: OwnResource> Projection for T {
    fn project(object: Value) -> Option<Self> {
        Self::read(object).ok()
    }

    fn read(object: Value) -> Result<Self, String> {
        serde_path_to_error::deserialize(object).map_err(|error| error.to_string())
    }
}
