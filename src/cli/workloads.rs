//! Lists workloads, each as a pod that it has or would make.

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::access::in_namespace_or_all;
use crate::k8s::Cluster;
use crate::k8s::object::MetaExt;

/// A workload is a controller of pods, or a pod that has none.
#[derive(Clone)]
pub struct Workload {
    /// The name is as kubectl writes it, such as deployment/web.
    pub name: String,
    /// A pod that is made from the template lacks what admission adds.
    pub pod: Pod,
}

/// The workloads are listed only for advice, so a list that cannot be read is passed over.
async fn of_kind<K>(api: &Cluster, namespace: Option<&str>, template: fn(K) -> Option<PodTemplateSpec>) -> Vec<Workload>
where
    K: kube::Resource<DynamicType = ()> + serde::de::DeserializeOwned,
{
    let mut workloads = Vec::new();
    for object in in_namespace_or_all::<K>(api, namespace).list().await.unwrap_or_default() {
        let name = format!("{}/{}", K::kind(&()).to_lowercase(), object.meta().name());
        // The CronJob stands for its Jobs.
        if object.meta().controller().is_some_and(|owner| owner.kind == "CronJob") {
            continue;
        }
        let namespace = object.meta().namespace.clone();
        if let Some(PodTemplateSpec { metadata, spec }) = template(object) {
            let metadata = ObjectMeta { namespace, ..metadata.unwrap_or_default() };
            workloads.push(Workload { name, pod: Pod { metadata, spec, status: None } });
        }
    }
    workloads
}

/// Lists the workloads of one namespace, or of all if none is named.
pub async fn list(api: &Cluster, namespace: Option<&str>) -> Vec<Workload> {
    let lists = tokio::join!(
        of_kind::<Deployment>(api, namespace, |workload| Some(workload.spec.template)),
        of_kind::<StatefulSet>(api, namespace, |workload| Some(workload.spec.template)),
        of_kind::<Job>(api, namespace, |workload| Some(workload.spec?.template)),
        of_kind::<CronJob>(api, namespace, |workload| Some(workload.spec.job_template.spec?.template)),
    );
    <[_; 4]>::from(lists).into_iter().flatten().collect()
}
