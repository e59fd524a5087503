//! Lists the workloads of a namespace, each as a pod that it has or would make.

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};

use crate::k8s::Cluster;
use crate::k8s::object::MetaExt;

/// A workload is a controller of pods, or a pod that has none.
pub struct Workload {
    /// The name is as kubectl writes it, such as deployment/web.
    pub name: String,
    /// A pod that is made from the template lacks what admission adds.
    pub pod: Pod,
}

/// The workloads are listed only for advice, so a list that cannot be read is passed over.
async fn of_kind<K>(api: &Cluster, namespace: &str, template: fn(K) -> Option<PodTemplateSpec>) -> Vec<Workload>
where
    K: kube::Resource<DynamicType = ()> + serde::de::DeserializeOwned,
{
    let mut workloads = Vec::new();
    for object in api.namespaced::<K>(namespace).list().await.unwrap_or_default() {
        let name = format!("{}/{}", K::kind(&()).to_lowercase(), object.meta().name());
        // The CronJob stands for its Jobs.
        if object.meta().controller().is_some_and(|owner| owner.kind == "CronJob") {
            continue;
        }
        if let Some(PodTemplateSpec { metadata, spec }) = template(object) {
            workloads.push(Workload { name, pod: Pod { metadata: metadata.unwrap_or_default(), spec, status: None } });
        }
    }
    workloads
}

pub async fn list(api: &Cluster, namespace: &str) -> Vec<Workload> {
    let mut workloads = of_kind::<Deployment>(api, namespace, |workload| Some(workload.spec.template)).await;
    workloads.extend(of_kind::<StatefulSet>(api, namespace, |workload| Some(workload.spec.template)).await);
    workloads.extend(of_kind::<Job>(api, namespace, |workload| Some(workload.spec?.template)).await);
    workloads
        .extend(of_kind::<CronJob>(api, namespace, |workload| Some(workload.spec.job_template.spec?.template)).await);
    workloads
}
