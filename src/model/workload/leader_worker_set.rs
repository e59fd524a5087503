//! Each replica of a LeaderWorkerSet is a group, and all have the same leader and workers.
//!
//! The set's status does not say how far one replica has come, so workers that wait for their leader never show as begun.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::template::Template;
use super::{Count, Role, State, Workload};
use crate::k8s::object::MetaExt;
use crate::k8s::raw::Raw;
use crate::model::pod::membership::{LEADER, WORKER};

const EXCLUSIVE_TOPOLOGY: &str = "leaderworkerset.sigs.k8s.io/exclusive-topology";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    startup_policy: String,
    leader_worker_template: Templates,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Templates {
    size: Count,
    leader_template: Template,
    worker_template: Template,
}

pub(super) fn read(object: &Raw) -> Option<Workload> {
    let (spec, _) = object.spec_and_status::<Spec, IgnoredAny>().ok()?;
    let Templates { size, leader_template, worker_template } = &spec.leader_worker_template;
    let topology = object.metadata.annotation(EXCLUSIVE_TOPOLOGY);
    let pod_of = |template: &Template| {
        let mut pod = template.pod(object, "Always")?;
        if let Some(topology) = topology {
            pod.metadata.annotate(EXCLUSIVE_TOPOLOGY, topology);
        }
        Some(pod)
    };
    let leader_template = if leader_template.is_stated() { leader_template } else { worker_template };
    let leader = Role::new(LEADER, 1, pod_of(leader_template));
    let mut workers = Role::new(WORKER, size.or(1).saturating_sub(1), pod_of(worker_template));
    // With an exclusive topology, the workers are made once their leader is bound.
    workers.has_begun = spec.startup_policy != "LeaderReady" && topology.is_none();
    Workload::new(object, vec![leader, workers], State::Active)
}
