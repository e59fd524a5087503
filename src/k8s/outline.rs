//! Parts of objects without their bulk, for the watches that see many. serde skips the fields that are not named.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, EphemeralContainer, PodSchedulingGate, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::Deserialize;

/// The fields of a pod's spec that say where it is, what it requests and how long it may take.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodOutline {
    node_name: Option<String>,
    containers: Option<Vec<ContainerOutline>>,
    init_containers: Option<Vec<ContainerOutline>>,
    ephemeral_containers: Option<Vec<ContainerOutline>>,
    resources: Option<ResourceRequirements>,
    overhead: Option<BTreeMap<String, Quantity>>,
    scheduling_gates: Option<Vec<PodSchedulingGate>>,
    active_deadline_seconds: Option<i64>,
    termination_grace_period_seconds: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerOutline {
    #[serde(default)]
    name: String,
    image: Option<String>,
    resources: Option<ResourceRequirements>,
    restart_policy: Option<String>,
}

impl From<ContainerOutline> for Container {
    fn from(outline: ContainerOutline) -> Self {
        let ContainerOutline { name, image, resources, restart_policy } = outline;
        Self { name, image, resources, restart_policy, ..Self::default() }
    }
}

impl From<ContainerOutline> for EphemeralContainer {
    fn from(outline: ContainerOutline) -> Self {
        Self { name: outline.name, ..Self::default() }
    }
}

fn convert_all<T: From<ContainerOutline>>(outlines: Vec<ContainerOutline>) -> Vec<T> {
    outlines.into_iter().map(T::from).collect()
}

impl From<PodOutline> for PodSpec {
    fn from(outline: PodOutline) -> Self {
        Self {
            node_name: outline.node_name,
            containers: convert_all(outline.containers.unwrap_or_default()),
            init_containers: outline.init_containers.map(convert_all),
            ephemeral_containers: outline.ephemeral_containers.map(convert_all),
            resources: outline.resources,
            overhead: outline.overhead,
            scheduling_gates: outline.scheduling_gates,
            active_deadline_seconds: outline.active_deadline_seconds,
            termination_grace_period_seconds: outline.termination_grace_period_seconds,
            ..Self::default()
        }
    }
}

/// A condition of any kind of object, without its times.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConditionOutline {
    pub r#type: String,
    pub status: String,
    pub reason: Option<String>,
}
