//! Typed calls on the objects of one kind: kube's `Api`, with each answer checked and each error naming its call.

use std::marker::PhantomData;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;
use kube::api::{DeleteParams, ListParams, ObjectList, Patch, PatchParams, PostParams, Preconditions};
use kube::core::{ApiResource, DynamicObject};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::names::is_dns_label;
use super::object::{Key, MetaExt};
use super::patch::merge_patch;
use super::problems::describe_unreadable;
use super::raw::{Projection, Raw, Unreadable};
use super::{Absence, Cluster, Error, Failure};

const LIST_LIMIT: usize = 100_000;
const PAGE: u32 = 500;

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
///
/// A write gives the server's answer unparsed, since it mostly goes straight into a store.
#[derive(Clone)]
pub struct Api<K, Access = Creates> {
    objects: Objects,
    marker: PhantomData<fn() -> (K, Access)>,
}

/// The part that does not depend on the kind's type, and so is compiled once.
#[derive(Clone)]
struct Objects {
    cluster: Cluster,
    resource: ApiResource,
    namespace: Option<String>,
    selectors: ListParams,
}

enum Call {
    Get,
    GetMetadata,
    Create(Raw, PostParams),
    Post(Raw),
    Replace(Raw),
    Patch(Patch<Value>),
    Delete(DeleteParams),
}

impl Call {
    fn verb(&self) -> &'static str {
        match self {
            Self::Get | Self::GetMetadata => "get",
            Self::Create(..) | Self::Post(_) => "create",
            Self::Replace(_) => "update",
            Self::Patch(_) => "patch",
            Self::Delete(_) => "delete",
        }
    }

    /// Any proxy on the way can say 200, which proves nothing unless the answer is about this call.
    fn is_answered_by(&self, kind: &str, name: &str, answer: &Raw) -> bool {
        match self {
            Self::Create(..) => answer.kind == kind,
            // A subresource has a kind of its own.
            Self::Post(_) => !answer.kind.is_empty(),
            // If someone else's delete won, the server answers with an object that has no version.
            Self::Delete(_) => answer.metadata.name() == name,
            _ => answer.metadata.name() == name && answer.metadata.resource_version.is_some(),
        }
    }
}

/// The size to ask for after a page was too large, unless it held only one object.
pub(super) fn smaller_page(size: u32) -> Option<u32> {
    (size > 1).then(|| size.div_ceil(4))
}

pub(super) fn raw_api<const M: bool>(cluster: &Cluster, kind: &ApiResource, within: Option<&str>) -> kube::Api<Raw<M>> {
    match within {
        // kube escapes a namespace but does not check it, and servers resolve `..`. No namespace is named `-`.
        Some(namespace) if !is_dns_label(namespace) => kube::Api::namespaced_with(cluster.kube(), "-", kind),
        Some(namespace) => kube::Api::namespaced_with(cluster.kube(), namespace, kind),
        None => kube::Api::all_with(cluster.kube(), kind),
    }
}

impl Objects {
    fn kube<const M: bool>(&self) -> kube::Api<Raw<M>> {
        raw_api(&self.cluster, &self.resource, self.namespace.as_deref())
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

    async fn call(&self, name: &str, subresource: Option<&str>, call: Call) -> Result<Raw, Error> {
        // Boxed, since every caller's future would otherwise hold room for each of kube's calls.
        let answer = self.cluster.in_time(Box::pin(self.send(name, subresource, &call))).await;
        let is_right = |answer: &Raw| call.is_answered_by(&self.resource.kind, name, answer);
        answer.and_then(|answer| Some(answer).filter(is_right).ok_or_else(|| self.malformed())).map_err(|failure| {
            let part = subresource.map(|subresource| format!("the {subresource} of ")).unwrap_or_default();
            failure.of(format!("{} {part}{} {}", call.verb(), self.resource.kind, self.key(name)))
        })
    }

    async fn send(&self, name: &str, subresource: Option<&str>, call: &Call) -> Result<Raw, Failure> {
        let (api, post) = (self.kube::<false>(), &PostParams::default());
        Ok(match (call, subresource) {
            (Call::Get, _) => api.get(name).await?,
            (Call::GetMetadata, _) => self.kube::<true>().get(name).await?.without_body(),
            (Call::Create(object, options), _) => api.create(options, object).await?,
            (Call::Post(body), part) => api.create_subresource(part.unwrap_or_default(), name, post, body).await?,
            (Call::Replace(object), None) => api.replace(name, post, object).await?,
            (Call::Replace(object), Some(part)) => api.replace_subresource(part, name, post, object).await?,
            (Call::Patch(patch @ Patch::Apply(_)), _) => {
                api.patch(name, &PatchParams::apply("spillway").force(), patch).await?
            }
            (Call::Patch(patch), None) => api.patch(name, &PatchParams::default(), patch).await?,
            (Call::Patch(patch), Some(part)) => {
                api.patch_subresource(part, name, &PatchParams::default(), patch).await?
            }
            (Call::Delete(options), _) => api.delete(name, options).await?.either(Ok, |status| {
                let gone = Raw::of(&json!({"metadata": {"name": name}})).ok();
                gone.filter(|_| status.is_success()).ok_or_else(|| self.malformed())
            })?,
        })
    }

    async fn list<const M: bool>(&self) -> Result<Vec<Raw<M>>, Error> {
        let within = self.namespace.as_ref().map(|namespace| format!(" in {namespace}")).unwrap_or_default();
        Box::pin(self.pages()).await.map_err(|failure| failure.of(format!("list {}{within}", self.resource.plural)))
    }

    async fn pages<const M: bool>(&self) -> Result<Vec<Raw<M>>, Failure> {
        let (api, mut options, mut items) = (self.kube::<M>(), self.selectors.clone().limit(PAGE), Vec::new());
        let mut asked = 0;
        while asked < LIST_LIMIT && items.len() < LIST_LIMIT {
            let page = match self.cluster.in_time(async { Ok(api.list(&options).await?) }).await {
                Err(Failure::TooLarge) if let Some(smaller) = options.limit.and_then(smaller_page) => {
                    options.limit = Some(smaller);
                    continue;
                }
                page => Some(page?).filter(is_list).ok_or(Failure::Malformed("list".into()))?,
            };
            asked += options.limit.unwrap_or(PAGE) as usize;
            items.extend(page.items);
            options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if options.continue_token.is_none() {
                return Ok(items);
            }
        }
        Err(Failure::Malformed("list".into()))
    }
}

/// kube gives the plain kind `List` to an answer that states none.
fn is_list<T: Clone>(page: &ObjectList<T>) -> bool {
    page.types.kind.strip_suffix("List").is_some_and(|kind| !kind.is_empty())
}

impl Cluster {
    pub fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        self.dynamic(&ApiResource::erase::<K>(&()), None).cast()
    }

    pub fn namespaced<K: Resource<DynamicType = ()>>(&self, namespace: &str) -> Api<K> {
        self.dynamic(&ApiResource::erase::<K>(&()), Some(namespace)).cast()
    }

    /// For a kind that is not known at compile time.
    pub fn dynamic(&self, resource: &ApiResource, namespace: Option<&str>) -> Api<DynamicObject> {
        let (resource, namespace) = (resource.clone(), namespace.map(str::to_owned));
        let objects = Objects { cluster: self.clone(), resource, namespace, selectors: ListParams::default() };
        Api { objects, marker: PhantomData }
    }

    /// The objects among which a manifest belongs.
    pub fn api_for(&self, manifest: &DynamicObject) -> Result<Api<DynamicObject>, Error> {
        let kind = manifest.types.as_ref().and_then(|types| types.try_into().ok());
        let resource = ApiResource::from_gvk(&kind.ok_or(Failure::Local("a manifest has no kind"))?);
        Ok(self.dynamic(&resource, manifest.metadata.namespace.as_deref()))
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

    pub fn fields(mut self, selector: &str) -> Self {
        self.objects.selectors.field_selector = Some(selector.to_owned());
        self
    }

    /// The path of a subresource that answers with a stream, or with text.
    pub fn path(&self, name: &str, subresource: &str) -> Result<String, Error> {
        let request = kube::core::Request::new(self.objects.kube::<false>().resource_url());
        Ok(request.get_subresource(subresource, name).map_err(kube::Error::BuildRequest)?.uri().path().to_owned())
    }

    pub async fn get_raw(&self, name: &str) -> Result<Option<Raw>, Error> {
        self.objects.call(name, None, Call::Get).await.found()
    }

    pub async fn get(&self, name: &str) -> Result<Option<K>, Error> {
        self.get_raw(name).await?.map(|object| self.parse(&object)).transpose()
    }

    pub async fn get_as<T: Projection>(&self, name: &str) -> Result<Option<T>, Error> {
        self.get_raw(name).await?.map(|object| self.project(&object)).transpose()
    }

    pub async fn metadata(&self, name: &str) -> Result<Option<ObjectMeta>, Error> {
        Ok(self.objects.call(name, None, Call::GetMetadata).await.found()?.map(|object| object.metadata))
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

    pub fn parse<T: DeserializeOwned>(&self, object: &Raw) -> Result<T, Error> {
        object.parse().map_err(|why| self.objects.unreadable(object, &why))
    }

    fn project<T: Projection>(&self, object: &Raw) -> Result<T, Error> {
        T::read(object).map_err(|why| self.objects.unreadable(object, &why))
    }

    /// Deletes the object with this UID, and logs why. It is no error if that object is gone or has a successor.
    /// Gives the object if it lingers.
    pub async fn delete_within(
        &self,
        name: &str,
        uid: &str,
        grace: Option<i64>,
        why: &str,
    ) -> Result<Option<Raw>, Error> {
        let options = DeleteParams {
            grace_period_seconds: grace.map(|seconds| seconds.max(0).try_into().unwrap_or(u32::MAX)),
            preconditions: Some(Preconditions { uid: Some(uid.to_owned()), resource_version: None }),
            ..DeleteParams::background()
        };
        self.delete_with(name, options, why).await
    }

    /// Deletes the object with this UID, and leaves what it owns.
    pub async fn orphan(&self, name: &str, uid: &str, why: &str) -> Result<Option<Raw>, Error> {
        let precondition = Preconditions { uid: Some(uid.to_owned()), resource_version: None };
        self.delete_with(name, DeleteParams::orphan().preconditions(precondition), why).await
    }

    async fn delete_with(&self, name: &str, options: DeleteParams, why: &str) -> Result<Option<Raw>, Error> {
        let answer = match self.objects.call(name, None, Call::Delete(options)).await {
            Err(error) if error.is_not_found() || error.is_conflict() => return Ok(None),
            answer => answer?,
        };
        let Objects { cluster, resource, .. } = &self.objects;
        tracing::info!(reason = why, "deleted {} {} {}", resource.kind, self.objects.key(name), cluster.place());
        Ok(Some(answer).filter(|object| object.metadata.is_deleting()))
    }

    pub async fn delete(&self, name: &str, uid: &str, why: &str) -> Result<Option<Raw>, Error> {
        self.delete_within(name, uid, None, why).await
    }

    /// Deletes the object of this name if its metadata passes the test, and tells whether it did.
    pub async fn delete_if(&self, name: &str, why: &str, test: impl Fn(&ObjectMeta) -> bool) -> Result<bool, Error> {
        let Some(object) = self.metadata(name).await?.filter(test) else { return Ok(false) };
        self.delete(name, object.uid(), why).await.map(|_| true)
    }
}

fn body(object: &impl Serialize) -> Result<Raw, Failure> {
    Raw::of(object).map_err(|_| Failure::Local("the object cannot be written as JSON"))
}

impl<K: Resource + Serialize, Access: MayUpdate> Api<K, Access> {
    pub async fn replace(&self, subresource: Option<&str>, object: &K) -> Result<Raw, Error> {
        self.objects.call(object.meta().name(), subresource, Call::Replace(body(object)?)).await
    }

    pub async fn merge(&self, name: &str, subresource: Option<&str>, patch: Value) -> Result<Raw, Error> {
        self.objects.call(name, subresource, Call::Patch(Patch::Merge(patch))).await
    }

    pub async fn merge_strategically(&self, name: &str, subresource: Option<&str>, patch: Value) -> Result<Raw, Error> {
        self.objects.call(name, subresource, Call::Patch(Patch::Strategic(patch))).await
    }

    /// Writes what differs between `old` and `new`, unless the object has changed or gone since `old` was read.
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

    pub async fn dry_run(&self, object: &K) -> Result<Raw, Error> {
        let options = PostParams { dry_run: true, field_manager: None };
        self.objects.call(object.meta().name(), None, Call::Create(body(object)?, options)).await
    }

    /// Creates an object that is only a question, such as a TokenReview, and gives the answer.
    pub async fn review(&self, question: &K) -> Result<K, Error> {
        self.parse(&self.create(question).await?)
    }

    pub async fn post(&self, name: &str, subresource: &str, request: &impl Serialize) -> Result<Raw, Error> {
        self.objects.call(name, Some(subresource), Call::Post(body(request)?)).await
    }

    pub async fn apply(&self, object: &K) -> Result<Raw, Error> {
        self.objects.call(object.meta().name(), None, Call::Patch(Patch::Apply(json!(object)))).await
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
            (Call::Create(raw(pod), PostParams::default()), pod, "{kind: Status}"),
            (Call::Post(raw(pod)), "{kind: TokenRequest}", "{status: ok}"),
            (Call::Delete(delete()), pod, "{kind: Status, status: Failure}"),
            (Call::Delete(delete()), "{kind: Pod, metadata: {name: web}}", "{kind: Pod, metadata: {name: db}}"),
        ] {
            let answers = [right, wrong, "{}"].map(|answer| call.is_answered_by("Pod", "web", &raw(answer)));
            assert_eq!(answers, [true, false, false], "{right} {wrong}");
        }
        let lists = ["{apiVersion: v1, kind: PodList, items: []}", "{items: []}"];
        assert_eq!(lists.map(|list| is_list::<Value>(&typed(list))), [true, false]);
    }
}
