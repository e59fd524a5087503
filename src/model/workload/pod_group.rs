//! A scheduler's PodGroup states only how many pods must start together. One that is no gang counts as one pod.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Count, Role, State, Workload};
use crate::k8s::raw::Raw;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    /// Coscheduling, Volcano and KAI have this field.
    min_member: Count,
    /// Kubernetes' own PodGroup has this one.
    scheduling_policy: Policy,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Policy {
    gang: Gang,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Gang {
    min_count: Count,
}

/// In Kubernetes 1.35, pod groups are entries in a Workload.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkloadSpec {
    pod_groups: Vec<Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    name: String,
    policy: Policy,
}

pub(super) fn read(object: &Raw) -> Option<Workload> {
    let (spec, _) = object.spec_and_status::<Spec, IgnoredAny>().ok()?;
    with_count(object, spec.min_member.or(spec.scheduling_policy.gang.min_count.or(1)))
}

pub(super) fn read_from_workload(object: &Raw, pod_group: &str) -> Option<Workload> {
    let (spec, _) = object.spec_and_status::<WorkloadSpec, IgnoredAny>().ok()?;
    let entry = spec.pod_groups.iter().find(|entry| entry.name == pod_group)?;
    with_count(object, entry.policy.gang.min_count.or(1))
}

fn with_count(object: &Raw, count: u32) -> Option<Workload> {
    Workload::new(object, vec![Role::new("", count.max(1), None)], State::Active)
}
