//! Evicts home pods within their disruption budgets.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::Eviction;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, Preconditions};

use crate::api::reason::Reason;
use crate::k8s::object::{Key, named};
use crate::k8s::{Cluster, Error, NotFoundExt};

/// Evicts a home pod, unless its disruption budget forbids that.
pub async fn evict(api: &Cluster, key: &Key, uid: &str, why: Reason) -> Result<(), Error> {
    if post(api, key, uid, None).await? {
        tracing::info!(reason = why.name(), "evicted Pod {key}");
    }
    Ok(())
}

/// Fails if `evict` would, and changes nothing.
pub async fn try_eviction(api: &Cluster, key: &Key, uid: &str) -> Result<(), Error> {
    post(api, key, uid, Some(vec!["All".to_owned()])).await.map(drop)
}

/// Tells whether the pod was there.
async fn post(api: &Cluster, key: &Key, uid: &str, dry_run: Option<Vec<String>>) -> Result<bool, Error> {
    let preconditions = Some(Preconditions { uid: Some(uid.to_owned()), resource_version: None });
    let options = DeleteOptions { preconditions, dry_run, ..DeleteOptions::default() };
    let eviction = Eviction { metadata: named(&key.name), delete_options: Some(options) };
    Ok(api.namespaced::<Pod>(&key.namespace).post(&key.name, "eviction", &eviction).await.found()?.is_some())
}
