//! Typed calls on the objects of one kind. kube builds each request; here its answer is checked, and an error is
//! given the name of its call.

use std::marker::PhantomData;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use kube::api::{DeleteParams, ListParams, ObjectList, Patch, PostParams, Preconditions};
use kube::core::{ApiResource, DynamicObject, Status};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::call::{Call, Expected};
use super::names::is_dns_label;
use super::object::{Key, MetaExt};
use super::patch::merge_patch;
use super::problems::describe_unreadable;
use super::raw::{Projection, Raw, Unreadable};
use super::{Cluster, Error, Failure, NotFoundExt};

/// A list fails once this many objects were asked for or received, since a server could send pages for ever.
const LIST_LIMIT: usize = 100_000;
const PAGE_SIZE: u32 = 500;

/// An `Api` with this access may read and delete.
#[derive(Clone)]
pub struct Deletes;
/// An `Api` with this access may also change an object that exists.
#[derive(Clone)]
pub struct Updates;
/// An `Api` with this access may make any call.
#[derive(Clone)]
pub struct Creates;

/// Marks the kinds of access that allow changing an object.
pub trait MayUpdate {}
impl MayUpdate for Updates {}
impl MayUpdate for Creates {}

/// The objects of one kind, in one namespace or in all. `Access` says which calls its holder can make.
///
/// A write gives the server's answer unparsed, since it mostly goes straight into a store.
#[derive(Clone)]
pub struct Api<K, Access = Creates> {
    objects: Objects,
    marker: PhantomData<fn() -> (K, Access)>,
}

/// The part of an `Api` that does not depend on the kind's type, and so is compiled once.
#[derive(Clone)]
struct Objects {
    cluster: Cluster,
    resource: ApiResource,
    namespace: Option<String>,
    selectors: ListParams,
}

/// The page size to ask for after a page was too large, or `None` if that page held only one object.
pub(super) fn smaller_page(size: u32) -> Option<u32> {
    (size > 1).then(|| size.div_ceil(4))
}

/// Replaces an invalid namespace with `-`, which cannot exist. kube puts the name into the URL unchecked, so one with
/// `..` in it could lead to other objects.
fn safe_namespace(namespace: &str) -> &str {
    if is_dns_label(namespace) { namespace } else { "-" }
}

/// kube's own `Api` for a kind, which kube's watcher needs. With `M`, the server sends only metadata.
pub(super) fn raw_api<const M: bool>(cluster: &Cluster, kind: &ApiResource, within: Option<&str>) -> kube::Api<Raw<M>> {
    match within {
        Some(namespace) => kube::Api::namespaced_with(cluster.kube(), safe_namespace(namespace), kind),
        None => kube::Api::all_with(cluster.kube(), kind),
    }
}

fn parse_answer<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    let parsed = str::from_utf8(body).ok().and_then(|json| serde_json::from_str(json).ok());
    parsed.ok_or(Failure::Malformed("object".into()))
}

impl Objects {
    fn request_builder(&self) -> kube::core::Request {
        let namespace = self.namespace.as_deref().map(safe_namespace);
        kube::core::Request::new(DynamicObject::url_path(&self.resource, namespace))
    }

    fn key(&self, name: &str) -> Key {
        Key::new(self.namespace.clone().unwrap_or_default(), name)
    }

    fn malformed(&self) -> Failure {
        Failure::Malformed(self.resource.kind.clone().into())
    }

    fn unreadable(&self, object: &Raw, why: &Unreadable) -> Error {
        Failure::Unreadable(describe_unreadable(&self.resource.kind, &object.metadata.key(), why)).into()
    }

    /// Makes the call within the client's deadline, and names it in any error.
    async fn call(&self, name: &str, subresource: Option<&str>, call: Call) -> Result<Raw, Error> {
        let verb = call.verb();
        // The future is boxed, since it would otherwise enlarge the future of every caller.
        let answer = self.cluster.in_time(Box::pin(self.send(name, subresource, call))).await;
        answer.map_err(|failure| {
            let part = subresource.map(|subresource| format!("the {subresource} of ")).unwrap_or_default();
            failure.of(format!("{verb} {part}{} {}", self.resource.kind, self.key(name)))
        })
    }

    async fn send(&self, name: &str, subresource: Option<&str>, call: Call) -> Result<Raw, Failure> {
        let expected = call.expected();
        let request = call.into_request(&self.request_builder(), name, subresource)?;
        let body = self.cluster.fetch(request).await?;
        self.read_answer(name, expected, &body)
    }

    fn read_answer(&self, name: &str, expected: Expected, body: &[u8]) -> Result<Raw, Failure> {
        let mut answer: Raw = parse_answer(body)?;
        // For most kinds, a delete that takes effect at once is answered with a Status in place of the object.
        if expected == Expected::DeletedObject && answer.kind == "Status" {
            if !parse_answer::<Status>(body)?.is_success() {
                return Err(self.malformed());
            }
            answer = Raw::of(&json!({"metadata": {"name": name}})).map_err(|_| self.malformed())?;
        }
        if !expected.is_met_by(&self.resource.kind, name, &answer) {
            return Err(self.malformed());
        }
        Ok(answer)
    }

    /// With `M`, the server sends only metadata.
    async fn list<const M: bool>(&self) -> Result<Vec<Raw<M>>, Error> {
        Box::pin(self.read_pages()).await.map_err(|failure| {
            let within = self.namespace.as_ref().map(|namespace| format!(" in {namespace}")).unwrap_or_default();
            failure.of(format!("list {}{within}", self.resource.plural))
        })
    }

    async fn read_page<const M: bool>(&self, options: &ListParams) -> Result<ObjectList<Raw<M>>, Failure> {
        let builder = self.request_builder();
        let request = if M { builder.list_metadata(options) } else { builder.list(options) };
        let body = self.cluster.fetch(request.map_err(kube::Error::BuildRequest)?).await?;
        parse_answer(&body)
    }

    async fn read_pages<const M: bool>(&self) -> Result<Vec<Raw<M>>, Failure> {
        let mut options = self.selectors.clone().limit(PAGE_SIZE);
        let mut items = Vec::new();
        let mut asked_for = 0;
        while asked_for < LIST_LIMIT && items.len() < LIST_LIMIT {
            let page = match self.cluster.in_time(self.read_page::<M>(&options)).await {
                Err(Failure::TooLarge) if let Some(smaller) = options.limit.and_then(smaller_page) => {
                    options.limit = Some(smaller);
                    continue;
                }
                page => page?,
            };
            if !is_list(&page) {
                return Err(Failure::Malformed("list".into()));
            }
            asked_for += options.limit.unwrap_or(PAGE_SIZE) as usize;
            items.extend(page.items);
            options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if options.continue_token.is_none() {
                return Ok(items);
            }
        }
        Err(Failure::Malformed("list".into()))
    }
}

/// Whether the answer is really a list. kube gives the plain kind `List` to an answer that states no kind.
fn is_list<T: Clone>(page: &ObjectList<T>) -> bool {
    page.types.kind.strip_suffix("List").is_some_and(|kind| !kind.is_empty())
}

impl Cluster {
    /// The objects of a kind in all namespaces, or of a cluster-scoped kind.
    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        self.api(ApiResource::erase::<K>(&()), None)
    }

    pub fn namespaced<K: Resource<DynamicType = ()>>(&self, namespace: &str) -> Api<K> {
        self.api(ApiResource::erase::<K>(&()), Some(namespace))
    }

    /// The objects of a kind that is not known at compile time.
    pub fn dynamic(&self, resource: &ApiResource, namespace: Option<&str>) -> Api<DynamicObject> {
        self.api(resource.clone(), namespace)
    }

    /// The objects of a manifest's kind, in its namespace.
    pub fn api_for(&self, manifest: &DynamicObject) -> Result<Api<DynamicObject>, Error> {
        let kind = manifest.types.as_ref().and_then(|types| types.try_into().ok());
        let resource = ApiResource::from_gvk(&kind.ok_or(Failure::Local("a manifest has no kind"))?);
        Ok(self.api(resource, manifest.metadata.namespace.as_deref()))
    }

    fn api<K>(&self, resource: ApiResource, namespace: Option<&str>) -> Api<K> {
        let namespace = namespace.map(str::to_owned);
        let objects = Objects { cluster: self.clone(), resource, namespace, selectors: ListParams::default() };
        Api { objects, marker: PhantomData }
    }
}

impl<K> Api<K> {
    /// The same objects as another type, or with fewer calls allowed.
    pub fn cast<Other, Access>(self) -> Api<Other, Access> {
        Api { objects: self.objects, marker: PhantomData }
    }
}

impl<K: DeserializeOwned, Access> Api<K, Access> {
    /// Narrows the lists to this label selector.
    pub fn labels(mut self, selector: &str) -> Self {
        self.objects.selectors.label_selector = Some(selector.to_owned());
        self
    }

    /// Narrows the lists to this field selector.
    pub fn fields(mut self, selector: &str) -> Self {
        self.objects.selectors.field_selector = Some(selector.to_owned());
        self
    }

    /// The path of a subresource that answers with a stream, or with text.
    pub fn path(&self, name: &str, subresource: &str) -> Result<String, Error> {
        let request = self.objects.request_builder().get_subresource(subresource, name);
        Ok(request.map_err(kube::Error::BuildRequest)?.uri().path().to_owned())
    }

    pub async fn get_raw(&self, name: &str) -> Result<Option<Raw>, Error> {
        self.objects.call(name, None, Call::Get).await.found()
    }

    pub async fn get(&self, name: &str) -> Result<Option<K>, Error> {
        self.get_raw(name).await?.map(|object| self.parse(&object)).transpose()
    }

    /// Gets only the part of the object that a store would keep.
    pub async fn get_as<T: Projection>(&self, name: &str) -> Result<Option<T>, Error> {
        self.get_raw(name).await?.map(|object| self.project(&object)).transpose()
    }

    pub async fn metadata(&self, name: &str) -> Result<Option<ObjectMeta>, Error> {
        let object = self.objects.call(name, None, Call::GetMetadata).await.found()?;
        Ok(object.map(|object| object.metadata))
    }

    pub async fn list_raw(&self) -> Result<Vec<Raw>, Error> {
        self.objects.list().await
    }

    pub async fn list(&self) -> Result<Vec<K>, Error> {
        self.list_raw().await?.iter().map(|object| self.parse(object)).collect()
    }

    pub async fn list_as<T: Projection>(&self) -> Result<Vec<T>, Error> {
        self.list_raw().await?.iter().map(|object| self.project(object)).collect()
    }

    pub async fn list_metadata(&self) -> Result<Vec<ObjectMeta>, Error> {
        Ok(self.objects.list::<true>().await?.into_iter().map(|object| object.metadata).collect())
    }

    /// Parses an answer, with an error that names the object.
    pub fn parse<T: DeserializeOwned>(&self, object: &Raw) -> Result<T, Error> {
        object.parse().map_err(|why| self.objects.unreadable(object, &why))
    }

    fn project<T: Projection>(&self, object: &Raw) -> Result<T, Error> {
        T::read(object).map_err(|why| self.objects.unreadable(object, &why))
    }

    /// Deletes the object with this UID, and logs why. It is no error if that object is gone or another has its name.
    /// Gives the object if it is still terminating. `grace` is in seconds.
    pub async fn delete_with_grace(
        &self,
        name: &str,
        uid: &str,
        grace: Option<i64>,
        why: &str,
    ) -> Result<Option<Raw>, Error> {
        let options = DeleteParams {
            grace_period_seconds: grace.map(|seconds| seconds.max(0).try_into().unwrap_or(u32::MAX)),
            preconditions: Some(has_uid(uid)),
            ..DeleteParams::background()
        };
        self.delete_with(name, options, why).await
    }

    /// Deletes the object with this UID, and leaves what it owns.
    pub async fn orphan(&self, name: &str, uid: &str, why: &str) -> Result<Option<Raw>, Error> {
        self.delete_with(name, DeleteParams::orphan().preconditions(has_uid(uid)), why).await
    }

    /// Deletes the object, unless it has changed since this metadata was read.
    pub async fn delete_unchanged(&self, object: &ObjectMeta, why: &str) -> Result<Option<Raw>, Error> {
        let unchanged = Preconditions { resource_version: object.resource_version.clone(), ..has_uid(object.uid()) };
        self.delete_with(object.name(), DeleteParams::background().preconditions(unchanged), why).await
    }

    async fn delete_with(&self, name: &str, options: DeleteParams, why: &str) -> Result<Option<Raw>, Error> {
        let answer = match self.objects.call(name, None, Call::Delete(options)).await {
            Err(error) if error.is_not_found() || error.is_conflict() => return Ok(None),
            answer => answer?,
        };
        let Objects { cluster, resource, .. } = &self.objects;
        tracing::info!(reason = why, "deleted {} {} {}", resource.kind, self.objects.key(name), cluster.place());
        Ok(answer.metadata.is_deleting().then_some(answer))
    }

    /// Like `delete_with_grace`, with the object's own grace period.
    pub async fn delete(&self, name: &str, uid: &str, why: &str) -> Result<Option<Raw>, Error> {
        self.delete_with_grace(name, uid, None, why).await
    }

    /// Deletes the object of this name if its metadata passes the test, and tells whether it did.
    pub async fn delete_if(&self, name: &str, why: &str, test: impl Fn(&ObjectMeta) -> bool) -> Result<bool, Error> {
        let Some(object) = self.metadata(name).await?.filter(test) else { return Ok(false) };
        self.delete(name, object.uid(), why).await?;
        Ok(true)
    }
}

fn has_uid(uid: &str) -> Preconditions {
    Preconditions { uid: Some(uid.to_owned()), resource_version: None }
}

fn body(object: &impl Serialize) -> Result<Vec<u8>, Failure> {
    serde_json::to_vec(object).map_err(|_| Failure::Local("the object cannot be written as JSON"))
}

impl<K: Resource + Serialize, Access: MayUpdate> Api<K, Access> {
    pub async fn replace(&self, subresource: Option<&str>, object: &K) -> Result<Raw, Error> {
        self.objects.call(object.meta().name(), subresource, Call::Replace(body(object)?)).await
    }

    /// Sends a JSON merge patch.
    pub async fn merge(&self, name: &str, subresource: Option<&str>, patch: Value) -> Result<Raw, Error> {
        self.objects.call(name, subresource, Call::Patch(Patch::Merge(patch))).await
    }

    /// Sends a strategic merge patch, which merges lists by their keys.
    pub async fn merge_strategically(&self, name: &str, subresource: Option<&str>, patch: Value) -> Result<Raw, Error> {
        self.objects.call(name, subresource, Call::Patch(Patch::Strategic(patch))).await
    }

    /// Writes what differs between `old` and `new`. Gives `None` if nothing differs or the object is gone, and fails
    /// with a conflict if the object has changed since `old` was read.
    pub async fn change(&self, subresource: Option<&str>, old: &K, new: &K) -> Result<Option<Raw>, Error> {
        let Some(mut patch) = merge_patch(&json!(old), &json!(new)) else { return Ok(None) };
        patch["metadata"]["resourceVersion"] = json!(old.meta().resource_version);
        self.merge(old.meta().name(), subresource, patch).await.found()
    }
}

impl<K: Resource + Serialize + DeserializeOwned> Api<K> {
    pub async fn create(&self, object: &K) -> Result<Raw, Error> {
        self.objects.call(object.meta().name(), None, Call::Create(body(object)?, PostParams::default())).await
    }

    /// Asks whether the object could be created, and creates nothing.
    pub async fn dry_run(&self, object: &K) -> Result<Raw, Error> {
        let options = PostParams { dry_run: true, field_manager: None };
        self.objects.call(object.meta().name(), None, Call::Create(body(object)?, options)).await
    }

    /// Creates an object that is only a question, such as a TokenReview, and gives the answer.
    pub async fn review(&self, question: &K) -> Result<K, Error> {
        self.parse(&self.create(question).await?)
    }

    /// Creates a subresource of the named object, such as its eviction or a token.
    pub async fn post(&self, name: &str, subresource: &str, request: &impl Serialize) -> Result<Raw, Error> {
        self.objects.call(name, Some(subresource), Call::Post(body(request)?)).await
    }

    /// Writes the object by server-side apply, and takes over any of its fields that another manager owns.
    pub async fn apply(&self, object: &K) -> Result<Raw, Error> {
        self.objects.call(object.meta().name(), None, Call::Apply(json!(object))).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{raw, typed};

    #[tokio::test]
    async fn a_name_stays_one_segment() {
        for (namespace, name, expected) in [
            ("shop", "web-0.a", Some("shop/pods/web-0.a")),
            ("shop", "b?x=1#", Some("shop/pods/b%3Fx=1%23")),
            ("..", "web", Some("-/pods/web")),
            ("shop", "a/../b", None),
            ("shop", "..", None),
            ("shop", "", None),
        ] {
            let pods =
                Cluster::unconfigured(crate::k8s::Side::Home).namespaced::<k8s_openapi::api::core::v1::Pod>(namespace);
            assert_eq!(
                pods.path(name, "log").found().unwrap(),
                expected.map(|path| format!("/api/v1/namespaces/{path}/log"))
            );
        }
    }

    #[test]
    fn only_an_answer_to_the_question_is_a_success() {
        let (pod, delete) = ("{kind: Pod, metadata: {name: web, resourceVersion: '7'}}", DeleteParams::default);
        for (call, right, wrong) in [
            (Call::Get, pod, "{kind: Pod, metadata: {name: db, resourceVersion: '7'}}"),
            (Call::Get, pod, "{metadata: {name: web}}"),
            (Call::Create(Vec::new(), PostParams::default()), pod, "{kind: Status}"),
            (Call::Post(Vec::new()), "{kind: TokenRequest}", "{status: ok}"),
            (Call::Delete(delete()), pod, "{kind: Status, status: Failure}"),
            (Call::Delete(delete()), "{kind: Pod, metadata: {name: web}}", "{kind: Pod, metadata: {name: db}}"),
        ] {
            let answers = [right, wrong, "{}"].map(|answer| call.expected().is_met_by("Pod", "web", &raw(answer)));
            assert_eq!(answers, [true, false, false], "{right} {wrong}");
        }
        let lists = ["{apiVersion: v1, kind: PodList, items: []}", "{items: []}"];
        assert_eq!(lists.map(|list| is_list::<Value>(&typed(list))), [true, false]);
    }

    #[test]
    fn a_delete_is_answered_by_the_object_or_by_a_status_of_success() {
        let pods = Cluster::unconfigured(crate::k8s::Side::Home).namespaced::<k8s_openapi::api::core::v1::Pod>("shop");
        let success = r#"{"kind":"Status","metadata":{},"status":"Success"}"#;
        for (expected, body, is_success) in [
            (Expected::DeletedObject, success, true),
            (Expected::DeletedObject, r#"{"kind":"Pod","metadata":{"name":"web"}}"#, true),
            (Expected::DeletedObject, r#"{"kind":"Status","status":"Failure"}"#, false),
            (Expected::DeletedObject, r#"{"kind":"Status"}"#, false),
            (Expected::DeletedObject, "<html>", false),
            (Expected::StoredObject, success, false),
        ] {
            assert_eq!(pods.objects.read_answer("web", expected, body.as_bytes()).is_ok(), is_success, "{body}");
        }
    }
}
