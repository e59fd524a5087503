//! What is kept of a pod, and what several features read from one.

pub mod cloud;
pub mod facts;
pub mod foreign;
pub mod handed_back;
pub mod home;
pub mod info;
pub mod membership;
pub mod obstacles;
pub mod offer;
pub mod outline;
pub mod record;
pub mod references;
pub mod replica_set;
pub mod reservation;
pub mod shared_json;
pub mod stored;
pub mod tokens;
pub mod tolerations;
pub mod topology;
pub mod versioned;

use k8s_openapi::api::core::v1::{Container, Pod, PodCondition, PodSpec};

/// A pod's `status.phase`. Any other value counts as Pending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl Phase {
    pub const ALL: [Self; 4] = [Self::Pending, Self::Running, Self::Succeeded, Self::Failed];

    pub fn parse(phase: &str) -> Self {
        Self::ALL.into_iter().find(|known| known.name() == phase).unwrap_or(Self::Pending)
    }

    pub fn of(pod: &Pod) -> Self {
        Self::parse(pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::Running => "Running",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
        }
    }

    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

/// Whether the pod has this condition with the status True.
pub fn holds(pod: &Pod, kind: &str) -> bool {
    condition(pod, kind).is_some_and(|condition| condition.status == "True")
}

/// The addresses that the pod's status shows.
pub fn addresses(pod: &Pod) -> Vec<std::net::IpAddr> {
    let shown = pod.status.iter().flat_map(|status| &status.pod_ips).flatten();
    shown.filter_map(|address| address.ip.parse().ok()).collect()
}

/// Whether the pod ends by itself, so that no ReplicaSet may start it again.
pub fn runs_once(spec: &PodSpec) -> bool {
    let container_policies = spec.containers.iter().filter_map(|container| container.restart_policy.as_ref());
    let may_end = container_policies.chain(&spec.restart_policy).any(|policy| policy != "Always");
    // Such an init container fails the whole pod, whatever the pod's own policy.
    let has_one_try = |container: &Container| container.restart_policy.as_deref() == Some("Never");
    may_end || spec.init_containers.iter().flatten().any(has_one_try)
}

/// The pod's init containers, and then its regular ones.
pub fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

/// Whether an init container keeps running beside the regular ones.
pub fn is_sidecar(init_container: &Container) -> bool {
    init_container.restart_policy.as_deref() == Some("Always")
}
