//! Sets Ready to False on each custom resource that this release cannot parse, since no other controller sees it.

use std::sync::Arc;

use jiff::Timestamp;
use kube::core::ApiResource;
use serde_json::json;

use crate::api::{ForeignCluster, NamespaceOffloading, condition};
use crate::cluster::Home;
use crate::k8s::object::Key;
use crate::k8s::{Cluster, Error, Handlers, RequeueAfter, WorkQueue};

pub(super) async fn run(home: Arc<Home>, api: Cluster) {
    tokio::join!(mark_all::<ForeignCluster>(&home, &api), mark_all::<NamespaceOffloading>(&home, &api));
}

async fn mark_all<K: kube::Resource<DynamicType = ()> + 'static>(home: &Home, api: &Cluster) {
    let queue = Arc::new(WorkQueue::new("", "unreadable"));
    let problems = &home.informers.problems;
    let _handlers = Handlers::of(&queue).on(&problems.changes, |queue, problem| {
        if problem.is_of::<K>()
            && let Some(key) = problem.unreadable_key()
        {
            queue.add(key.clone());
        }
    });
    queue.extend(problems.unreadable_keys::<K>());
    queue.run(1, |key| mark::<K>(home, api, key)).await;
}

/// Writes the reason into the object's Ready condition. The object is read untyped, since its type cannot parse it.
async fn mark<K: kube::Resource<DynamicType = ()>>(
    home: &Home,
    api: &Cluster,
    key: Key,
) -> Result<RequeueAfter, Error> {
    let Some(cause) = home.unreadable::<K>(|unreadable| *unreadable == key) else { return Ok(None) };
    let namespace = Some(key.namespace.as_str()).filter(|namespace| !namespace.is_empty());
    let objects = api.dynamic(&ApiResource::erase::<K>(&()), namespace);
    let Some(old) = objects.get(&key.name).await? else { return Ok(None) };
    let mut conditions = condition::readable(&old.data["status"]["conditions"]).unwrap_or_default();
    condition::set(&mut conditions, condition::READY, &Err(cause), old.metadata.generation, Timestamp::now());
    let mut new = old.clone();
    new.data["status"]["conditions"] = json!(conditions);
    objects.change(Some("status"), &old, &new).await.map(|_| None)
}
