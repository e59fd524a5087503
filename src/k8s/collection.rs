//! The calls on the objects of one kind.

use std::marker::PhantomData;

use http::Method;
use serde_json::{Value, json};

use super::client::{Cluster, JSON, query, segment};
use super::error::{Absence, Error};
use super::kind::Kind;
use super::object::{Key, Projection, name_of, text, uid_of};
use super::patch::merge_patch;
use super::problems::unreadable;

const LIST_LIMIT: usize = 100_000;
const PAGE: u32 = 500;
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

/// What a successful answer must be. Anything in between can say 200, and that proves nothing was done.
#[derive(Clone, Copy, Debug)]
enum Expected<'a> {
    Named(&'a str),
    OfKind(&'a str),
    List,
    /// That of a subresource, which has a kind of its own.
    AnyKind,
    /// The object, or word that it is gone.
    Deleted(&'a str),
}

impl Expected<'_> {
    fn fits(self, answer: &Value) -> bool {
        let kind = text(&answer["kind"]);
        match self {
            Self::Named(name) => name_of(answer) == name && answer["metadata"]["resourceVersion"].is_string(),
            Self::OfKind(expected) => kind == expected,
            Self::List => kind.ends_with("List"),
            Self::AnyKind => !kind.is_empty(),
            Self::Deleted(name) => {
                // If someone else's delete won, the server answers with an object that has no version.
                name_of(answer) == name || (kind == "Status" && answer["status"] == "Success")
            }
        }
    }
}

fn decode<T: Projection>(kind: Kind, object: Value) -> Result<T, Error> {
    let key = Key::of(&object);
    T::read(object).map_err(|why| Error::Unreadable(unreadable(kind, &key, &why)))
}

/// The size to ask for after a page was too large, unless it held only one object.
pub(super) fn smaller_page(size: u32) -> Option<u32> {
    (size > 1).then(|| size.div_ceil(4))
}

/// May read and delete.
#[derive(Clone)]
pub struct Deletes;
/// May also change an object that exists.
#[derive(Clone)]
pub struct Updates;
/// May make any call.
#[derive(Clone)]
pub struct Creates;

pub trait MayUpdate {}
impl MayUpdate for Updates {}
impl MayUpdate for Creates {}

/// The objects of one kind, in one namespace or in all. `Access` says which calls its holder can make.
#[derive(Clone)]
pub struct Collection<Access = Creates> {
    cluster: Cluster,
    kind: Kind,
    path: String,
    access: PhantomData<Access>,
}

impl<Access> Collection<Access> {
    async fn read(&self, path: &str, accept: &str, expected: Expected<'_>) -> Result<Value, Error> {
        self.checked(self.cluster.call(Method::GET, path, accept, None).await?, expected)
    }

    async fn write(
        &self,
        method: Method,
        path: &str,
        body: (&str, &Value),
        expected: Expected<'_>,
    ) -> Result<Value, Error> {
        self.checked(self.cluster.call(method, path, JSON, Some(body)).await?, expected)
    }

    fn checked(&self, answer: Value, expected: Expected) -> Result<Value, Error> {
        expected.fits(&answer).then_some(answer).ok_or(Error::Malformed(self.kind.name))
    }

    pub fn path(&self, name: &str, subresource: Option<&str>) -> String {
        let tail = subresource.map(|subresource| format!("/{subresource}")).unwrap_or_default();
        format!("{}/{}{tail}", self.path, segment(name))
    }

    pub async fn get(&self, name: &str) -> Result<Option<Value>, Error> {
        self.read(&self.path(name, None), JSON, Expected::Named(name)).await.found()
    }

    pub async fn get_as<T: Projection>(&self, name: &str) -> Result<Option<T>, Error> {
        self.get(name).await?.map(|object| decode(self.kind, object)).transpose()
    }

    pub async fn metadata(&self, name: &str) -> Result<Option<Value>, Error> {
        self.read(&self.path(name, None), METADATA, Expected::Named(name)).await.found()
    }

    pub async fn list(&self, selectors: &[(&str, &str)]) -> Result<Vec<Value>, Error> {
        self.pages(selectors, JSON).await
    }

    pub async fn list_as<T: Projection>(&self, selectors: &[(&str, &str)]) -> Result<Vec<T>, Error> {
        self.list(selectors).await?.into_iter().map(|object| decode(self.kind, object)).collect()
    }

    pub async fn list_metadata(&self, selectors: &[(&str, &str)]) -> Result<Vec<Value>, Error> {
        self.pages(selectors, METADATA_LIST).await
    }

    async fn pages(&self, selectors: &[(&str, &str)], accept: &str) -> Result<Vec<Value>, Error> {
        let (mut items, mut next, mut size, mut asked) = (Vec::new(), String::new(), PAGE, 0);
        while asked < LIST_LIMIT {
            let paging = query(&[selectors, &[("limit", &size.to_string()), ("continue", &next)]].concat());
            let path = format!("{}?{paging}", self.path);
            let mut page = match self.read(&path, accept, Expected::List).await {
                Err(Error::TooLarge) if let Some(smaller) = smaller_page(size) => {
                    size = smaller;
                    continue;
                }
                page => page?,
            };
            asked += size as usize;
            match page.get_mut("items") {
                Some(Value::Array(found)) if items.len() + found.len() <= LIST_LIMIT => items.append(found),
                Some(Value::Null) => {}
                _ => break,
            }
            match page["metadata"]["continue"].as_str() {
                None | Some("") => return Ok(items),
                Some(token) => token.clone_into(&mut next),
            }
        }
        Err(Error::Malformed("list"))
    }

    /// Deletes the object with this UID. It is no error if that object is gone or has a successor.
    /// Gives the object if it lingers.
    pub async fn delete(&self, name: &str, uid: &str, grace_seconds: Option<i64>) -> Result<Option<Value>, Error> {
        let options = json!({"preconditions": {"uid": uid}, "gracePeriodSeconds": grace_seconds, "propagationPolicy": "Background"});
        match self.write(Method::DELETE, &self.path(name, None), (JSON, &options), Expected::Deleted(name)).await {
            Err(error) if error.is_not_found() || error.is_conflict() => Ok(None),
            answer => Ok(Some(answer?).filter(|object| object["metadata"]["deletionTimestamp"].is_string())),
        }
    }

    /// Deletes the object of this name if its metadata passes the test, and tells whether it did.
    pub async fn delete_if(&self, name: &str, test: impl Fn(&Value) -> bool) -> Result<bool, Error> {
        let Some(object) = self.metadata(name).await?.filter(test) else { return Ok(false) };
        self.delete(name, uid_of(&object), None).await.map(|_| true)
    }
}

impl<Access: MayUpdate> Collection<Access> {
    pub async fn replace(&self, name: &str, subresource: Option<&str>, object: &Value) -> Result<Value, Error> {
        self.write(Method::PUT, &self.path(name, subresource), (JSON, object), Expected::Named(name)).await
    }

    pub async fn merge(&self, name: &str, subresource: Option<&str>, patch: &Value) -> Result<Value, Error> {
        self.patch(name, subresource, "application/merge-patch+json", patch).await
    }

    pub async fn merge_strategically(
        &self,
        name: &str,
        subresource: Option<&str>,
        patch: &Value,
    ) -> Result<Value, Error> {
        self.patch(name, subresource, "application/strategic-merge-patch+json", patch).await
    }

    async fn patch(&self, name: &str, subresource: Option<&str>, format: &str, patch: &Value) -> Result<Value, Error> {
        self.write(Method::PATCH, &self.path(name, subresource), (format, patch), Expected::Named(name)).await
    }

    /// Writes what differs between `old` and `new`, unless the object has changed since `old` was read.
    pub async fn change(&self, subresource: Option<&str>, old: &Value, new: &Value) -> Result<Option<Value>, Error> {
        let Some(mut patch) = merge_patch(old, new) else { return Ok(None) };
        patch["metadata"]["resourceVersion"] = old["metadata"]["resourceVersion"].clone();
        self.merge(name_of(old), subresource, &patch).await.map(Some)
    }
}

impl Collection {
    pub(super) fn new(cluster: Cluster, kind: Kind, namespace: Option<&str>) -> Self {
        Self { cluster, kind, path: kind.path(namespace.map(segment).as_deref()), access: PhantomData }
    }

    pub fn limited<Access>(self) -> Collection<Access> {
        Collection { cluster: self.cluster, kind: self.kind, path: self.path, access: PhantomData }
    }

    pub async fn create(&self, object: &Value) -> Result<Value, Error> {
        self.write(Method::POST, &self.path, (JSON, object), Expected::OfKind(self.kind.name)).await
    }

    pub async fn try_create(&self, object: &Value) -> Result<Value, Error> {
        self.write(Method::POST, &format!("{}?dryRun=All", self.path), (JSON, object), Expected::OfKind(self.kind.name))
            .await
    }

    pub async fn post(&self, name: &str, subresource: &str, body: &Value) -> Result<Value, Error> {
        self.write(Method::POST, &self.path(name, Some(subresource)), (JSON, body), Expected::AnyKind).await
    }

    pub async fn apply(&self, name: &str, object: &Value) -> Result<Value, Error> {
        let path = format!("{}?fieldManager=spillway&force=true", self.path(name, None));
        self.write(Method::PATCH, &path, ("application/apply-patch+yaml", object), Expected::Named(name)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::yaml;

    #[test]
    fn only_an_answer_to_the_question_is_a_success() {
        let pod = "{kind: Pod, metadata: {name: web, resourceVersion: '7'}}";
        for (expected, right, wrong) in [
            (Expected::Named("web"), pod, "{kind: Pod, metadata: {name: db, resourceVersion: '7'}}"),
            (Expected::Named("web"), pod, "{metadata: {name: web}}"),
            (Expected::OfKind("Pod"), pod, "{kind: Status}"),
            (Expected::List, "{kind: PodList, items: []}", "{items: []}"),
            (Expected::AnyKind, "{kind: TokenRequest}", "{status: ok}"),
            (Expected::Deleted("web"), pod, "{kind: Status, status: Failure}"),
            (Expected::Deleted("web"), "{kind: Pod, metadata: {name: web}}", "{kind: Pod, metadata: {name: db}}"),
            (Expected::Deleted("web"), "{kind: Status, status: Success}", "{status: Success}"),
        ] {
            assert!(expected.fits(&yaml(right)), "{expected:?}");
            for wrong in [wrong, "{}", "{metadata: 7, items: 7}"] {
                assert!(!expected.fits(&yaml(wrong)), "{expected:?} took {wrong}");
            }
        }
    }
}
