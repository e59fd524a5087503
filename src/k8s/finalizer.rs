//! Adds and removes a finalizer through kube's helper, for controllers whose cleanup is spread over several tasks.

use std::fmt::Debug;
use std::sync::Arc;

use kube::Resource;
use kube_runtime::controller::Action;
use kube_runtime::finalizer::Error::{AddFinalizer, RemoveFinalizer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::object::MetaExt;
use super::{Error, Failure};

/// Whether the object has this finalizer.
pub fn is_on(object: &impl Resource, finalizer: &str) -> bool {
    object.meta().finalizers.iter().flatten().any(|present| present == finalizer)
}

/// Adds the finalizer to a live object that lacks it, or removes it from one that is being deleted.
pub async fn toggle<K>(api: &kube::Api<K>, finalizer: &str, object: Arc<K>) -> Result<(), Error>
where
    K: Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned + Debug,
{
    let call = format!("patch the finalizers of {} {}", K::kind(&()), object.meta().key());
    let no_cleanup = |_| std::future::ready(Ok::<_, std::convert::Infallible>(Action::await_change()));
    let failure = match kube_runtime::finalizer(api, finalizer, object, no_cleanup).await {
        Err(AddFinalizer(error) | RemoveFinalizer(error)) => Failure::from(error),
        _ => return Ok(()),
    };
    match failure {
        // The patch tests the finalizers that we saw, so this code means that another writer came first.
        Failure::Status { code: 422, reason, message, retry_after } => {
            Err(Failure::Status { code: 409, reason, message, retry_after }.of(call))
        }
        gone if gone.is_not_found() => Ok(()),
        other => Err(other.of(call)),
    }
}
