//! Which group a pod belongs to, and where that group's size is stated.
//!
//! A *group* is a set of pods that must run on one cluster, and its *size* is how many of them run at once. A user
//! names a group with a label, or it is *detected* from the marks of a JobSet, Kueue, Kubeflow and the like.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::Value;

use crate::api::keys;
use crate::k8s::object::{Key, MetaExt};

pub const LARGEST_GROUP: u32 = 10_000;
pub const KUEUE_GROUP: &str = "kueue.x-k8s.io/pod-group-name";
pub const KUEUE_SIZE: &str = "kueue.x-k8s.io/pod-group-total-count";

#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    /// The group's name in its namespace. A detected group's name starts with its kind, as in `JobSet/train`.
    pub group: String,
    pub is_detected: bool,
    pub size: Size,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Size {
    /// No size is stated, so the members go to one cluster but need not all fit at once.
    Unstated,
    /// An annotation of the pod states the size. The text is not yet parsed.
    Stated(String),
    /// The size must be read from this object.
    Of(Parent),
}

/// An object at home that states a group's size.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Parent {
    pub api_version: String,
    pub plural: String,
    pub key: Key,
}

impl Membership {
    /// The pod's group, if it has one. The chart's webhook has a match condition for each key that is read here.
    pub fn of(pod: &Pod) -> Option<Self> {
        let metadata = &pod.metadata;
        let size = metadata.annotation(keys::GROUP_SIZE).map(|size| Size::Stated(size.to_owned()));
        match (metadata.label(keys::GROUP).unwrap_or_default(), size) {
            ("", None) => {
                detect(pod).map(|(kind, name, size)| Self { group: format!("{kind}/{name}"), is_detected: true, size })
            }
            (group, size) => {
                Some(Self { group: group.to_owned(), is_detected: false, size: size.unwrap_or(Size::Unstated) })
            }
        }
    }
}

/// The kind, name and size of the group that another controller's labels or annotations put the pod in.
fn detect(Pod { metadata, spec, .. }: &Pod) -> Option<(&str, &str, Size)> {
    let stated = |key| Some(Size::Stated(metadata.annotation(key)?.to_owned()));
    let of = |kind, name, api_version: &str, plural: &str| {
        let key = Key::new(metadata.namespace(), name);
        (kind, name, Size::Of(Parent { api_version: api_version.to_owned(), plural: plural.to_owned(), key }))
    };
    let indexed_job = || {
        let job = metadata.controller().filter(|owner| owner.kind == "Job" && owner.api_version == "batch/v1")?;
        let has_subdomain = spec.as_ref()?.subdomain.as_ref().is_some_and(|subdomain| !subdomain.is_empty());
        metadata
            .annotation("batch.kubernetes.io/job-completion-index")
            .filter(|_| has_subdomain)
            .map(|_| job.name.as_str())
    };
    let volcano = metadata.annotation("scheduling.k8s.io/group-name");
    metadata
        .label("jobset.sigs.k8s.io/jobset-name")
        .map(|name| of("JobSet", name, "jobset.x-k8s.io/v1alpha2", "jobsets"))
        .or_else(|| {
            let key = metadata.label("leaderworkerset.sigs.k8s.io/group-key")?;
            Some(("LeaderWorkerSet", key, stated("leaderworkerset.sigs.k8s.io/size")?))
        })
        .or_else(|| {
            kubeflow(metadata)
                .map(|(kind, name, version)| of(kind, name, version, &format!("{}s", kind.to_lowercase())))
        })
        .or_else(|| Some(("Workload", metadata.label(KUEUE_GROUP)?, stated(KUEUE_SIZE)?)))
        .or_else(|| {
            Some(of(
                "PodGroup",
                metadata.label("scheduling.x-k8s.io/pod-group")?,
                "scheduling.x-k8s.io/v1alpha1",
                "podgroups",
            ))
        })
        .or_else(|| Some(of("PodGroup", volcano?, "scheduling.volcano.sh/v1beta1", "podgroups")))
        .or_else(|| Some(of("Job", indexed_job()?, "batch/v1", "jobs")))
}

/// The kind, name and API version of a training job.
fn kubeflow(metadata: &ObjectMeta) -> Option<(&str, &str, &str)> {
    let name = metadata.label("training.kubeflow.org/job-name")?;
    match metadata.controller() {
        Some(owner) if matches!(&*owner.api_version, "kubeflow.org/v1" | "kubeflow.org/v2beta1") => owner
            .kind
            .chars()
            .all(|letter| letter.is_ascii_alphabetic())
            .then_some((&owner.kind, name, &owner.api_version)),
        // The MPI operator runs its launcher through a Job.
        _ => (metadata.label("training.kubeflow.org/operator-name")? == "mpi-operator").then_some((
            "MPIJob",
            name,
            "kubeflow.org/v2beta1",
        )),
    }
}

impl Parent {
    /// How many pods the object with this spec runs at once. An elastic job counts as 1, and so as no group.
    pub fn size(&self, spec: &Value) -> u64 {
        let count = |value: &Value| value.as_u64().unwrap_or(1);
        let at_once = |job: &Value| count(&job["parallelism"]).min(job["completions"].as_u64().unwrap_or(u64::MAX));
        match self.plural.as_str() {
            "jobs" => at_once(spec),
            "podgroups" => count(&spec["minMember"]),
            "jobsets" => {
                let jobs = spec["replicatedJobs"].as_array().into_iter().flatten();
                jobs.map(|job| count(&job["replicas"]).saturating_mul(at_once(&job["template"]["spec"])))
                    .fold(0, u64::saturating_add)
            }
            _ if spec["elasticPolicy"].is_object() => 1,
            _ => {
                let roles = spec.as_object().into_iter().flatten().filter(|(field, _)| field.ends_with("ReplicaSpecs"));
                let roles = roles.filter_map(|(_, roles)| roles.as_object()).flat_map(serde_json::Map::values);
                roles.map(|role| count(&role["replicas"])).fold(0, u64::saturating_add)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{home_pod, yaml};

    #[test]
    fn each_kind_of_group_is_found_with_its_size() {
        let job = "ownerReferences: [{apiVersion: batch/v1, kind: Job, name: j, uid: u, controller: true}]";
        let indexed = format!("{job}, annotations: {{batch.kubernetes.io/job-completion-index: '0'}}");
        let torch = "ownerReferences: [{apiVersion: kubeflow.org/v1, kind: PyTorchJob, name: t, uid: u, controller: true}], labels: {training.kubeflow.org/job-name: t}";
        let roles = "pytorchReplicaSpecs: {Master: {}, Worker: {replicas: 3}}";
        let mpi = format!(
            "{job}, labels: {{training.kubeflow.org/job-name: m, training.kubeflow.org/operator-name: mpi-operator}}"
        );
        let sets = "replicatedJobs: [{replicas: 2, template: {spec: {parallelism: 4}}}, {template: {spec: {}}}]";
        let set =
            "labels: {leaderworkerset.sigs.k8s.io/group-key: k}, annotations: {leaderworkerset.sigs.k8s.io/size: '4'}";
        let kueue =
            "labels: {kueue.x-k8s.io/pod-group-name: q}, annotations: {kueue.x-k8s.io/pod-group-total-count: '5'}";
        for (metadata, subdomain, parent, expected) in [
            ("labels: {spillway.dev/group: a, jobset.sigs.k8s.io/jobset-name: s}", "", "", "a of any"),
            ("labels: {spillway.dev/group: a}, annotations: {spillway.dev/group-size: '3'}", "", "", "a of 3"),
            ("labels: {jobset.sigs.k8s.io/jobset-name: s}", "", sets, "JobSet/s of 9 from jobsets"),
            (set, "", "", "LeaderWorkerSet/k of 4"),
            (torch, "", roles, "PyTorchJob/t of 4 from pytorchjobs"),
            (torch, "", &format!("{roles}, elasticPolicy: {{}}"), "PyTorchJob/t of 1 from pytorchjobs"),
            (&mpi, "", "mpiReplicaSpecs: {Launcher: {}, Worker: {replicas: 2}}", "MPIJob/m of 3 from mpijobs"),
            (kueue, "", "", "Workload/q of 5"),
            ("labels: {scheduling.x-k8s.io/pod-group: c}", "", "minMember: 6", "PodGroup/c of 6 from podgroups"),
            ("annotations: {scheduling.k8s.io/group-name: v}", "", "minMember: 7", "PodGroup/v of 7 from podgroups"),
            (&indexed, "ranks", "parallelism: 8, completions: 2", "Job/j of 2 from jobs"),
            (&indexed, "", "", "none"),
            (job, "ranks", "", "none"),
            ("labels: {ray.io/cluster: r, spark-role: executor}", "", "", "none"),
        ] {
            let pod = home_pod(&format!("{{metadata: {{{metadata}}}, spec: {{subdomain: '{subdomain}'}}}}"));
            let found = Membership::of(&serde_json::from_value(pod).unwrap()).map(
                |Membership { group, size, .. }| match size {
                    Size::Unstated => format!("{group} of any"),
                    Size::Stated(size) => format!("{group} of {size}"),
                    Size::Of(of) => {
                        format!("{group} of {} from {}", of.size(&yaml(&format!("{{{parent}}}"))), of.plural)
                    }
                },
            );
            assert_eq!(found.as_deref().unwrap_or("none"), expected);
        }
    }
}
