//! A home pod as one pass reads it: with only an outline of its spec, until something must be sent to the peer.
//!
//! A *pass* is one reconcile of the pod. The *outline* is the few fields of the spec that every pass needs, which are
//! far cheaper to parse than the whole.

use std::sync::OnceLock;

use k8s_openapi::api::core::v1::{
    Container, EphemeralContainer, Pod, PodSpec, ProjectedVolumeSource, ResourceRequirements, Volume, VolumeMount,
    VolumeProjection,
};

use super::home::HomePod;
use super::record::Record;

/// A home pod that was parsed for one pass.
pub struct OpenPod<'a> {
    /// What the store keeps of the pod.
    pub stored: &'a HomePod,
    /// The pod's metadata and status, and the parts of its spec that `of_spec` keeps.
    pub outline: Pod,
    /// The annotation that says which foreign pod stands for this pod.
    pub record: Option<Record>,
    whole: OnceLock<Pod>,
}

impl<'a> OpenPod<'a> {
    pub(super) fn new(stored: &'a HomePod, outline: Pod) -> Self {
        Self { stored, record: Record::of(&outline), outline, whole: OnceLock::new() }
    }

    /// The pod with all of its spec, which is parsed at the first call. A reserved pod shows as bound already, so
    /// that its binding changes nothing on the peer.
    pub fn whole(&self) -> &Pod {
        self.whole.get_or_init(|| Pod {
            metadata: self.outline.metadata.clone(),
            spec: Some(PodSpec { node_name: Some(self.stored.node.to_string()), ..self.stored.object.open_spec() }),
            status: self.outline.status.clone(),
        })
    }

    pub fn uid(&self) -> &'a str {
        self.stored.uid()
    }

    pub fn has_start_time(&self) -> bool {
        self.outline.status.as_ref().is_some_and(|status| status.start_time.is_some())
    }

    /// Whether a foreign pod may have run, as `record::was_started` tells.
    pub fn was_started(&self) -> bool {
        self.record.is_some() || self.has_start_time()
    }

    /// The reason that the pod's status gives.
    pub fn reason(&self) -> Option<&str> {
        self.outline.status.as_ref()?.reason.as_deref()
    }
}

/// The parts of a spec that every pass reads: for the pod's lifecycle, its status, its tolerance of outages, its
/// membership of a group, and whether it needs tokens.
pub(super) fn of_spec(spec: &PodSpec) -> PodSpec {
    let ephemeral_containers = spec.ephemeral_containers.as_ref();
    PodSpec {
        active_deadline_seconds: spec.active_deadline_seconds,
        containers: spec.containers.iter().map(of_container).collect(),
        ephemeral_containers: ephemeral_containers.map(|all| all.iter().map(of_ephemeral_container).collect()),
        host_network: spec.host_network,
        init_containers: spec.init_containers.as_ref().map(|all| all.iter().map(of_container).collect()),
        readiness_gates: spec.readiness_gates.clone(),
        restart_policy: spec.restart_policy.clone(),
        scheduling_group: spec.scheduling_group.clone(),
        subdomain: spec.subdomain.clone(),
        termination_grace_period_seconds: spec.termination_grace_period_seconds,
        tolerations: spec.tolerations.clone(),
        volumes: spec.volumes.as_ref().map(|all| all.iter().filter_map(of_volume).collect()),
        ..PodSpec::default()
    }
}

fn of_container(container: &Container) -> Container {
    let of_mount = |mount: &VolumeMount| VolumeMount { name: mount.name.clone(), ..VolumeMount::default() };
    Container {
        name: container.name.clone(),
        image: container.image.clone(),
        image_pull_policy: container.image_pull_policy.clone(),
        resources: container.resources.as_ref().and_then(of_devices),
        restart_policy: container.restart_policy.clone(),
        volume_mounts: container.volume_mounts.as_ref().map(|mounts| mounts.iter().map(of_mount).collect()),
        ..Container::default()
    }
}

/// Keeps the claims and the requests for extended resources, whose health the status shows.
fn of_devices(resources: &ResourceRequirements) -> Option<ResourceRequirements> {
    let mut requests = resources.requests.clone().unwrap_or_default();
    requests.retain(|name, _| name.contains('/'));
    let has_devices = !requests.is_empty() || resources.claims.is_some();
    has_devices.then(|| ResourceRequirements {
        claims: resources.claims.clone(),
        limits: None,
        requests: Some(requests),
    })
}

fn of_ephemeral_container(container: &EphemeralContainer) -> EphemeralContainer {
    EphemeralContainer { name: container.name.clone(), ..EphemeralContainer::default() }
}

/// Keeps an emptyDir, and the tokens of a projected volume, without their names.
fn of_volume(volume: &Volume) -> Option<Volume> {
    if volume.empty_dir.is_some() {
        return Some(Volume { empty_dir: volume.empty_dir.clone(), ..Volume::default() });
    }
    let sources = volume.projected.as_ref()?.sources.as_ref()?;
    let tokens = sources
        .iter()
        .filter_map(|source| source.service_account_token.clone())
        .map(|token| VolumeProjection { service_account_token: Some(token), ..VolumeProjection::default() });
    let projected = ProjectedVolumeSource { sources: Some(tokens.collect()), ..ProjectedVolumeSource::default() };
    Some(Volume { projected: Some(projected), ..Volume::default() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::ForeignClusterSpec;
    use crate::fixtures::{home_pod, project};
    use crate::model::pod::tokens::wanted;

    #[test]
    fn the_outline_lacks_the_bulk_and_asks_for_the_same_tokens() {
        let spec = "spec: {containers: [{name: main, env: [{name: bulk}]}],
            volumes: [{name: v, projected: {sources: [{configMap: {name: bulk}}, {serviceAccountToken: {path: t, audience: a}}]}}]}";
        let stored: HomePod = project(&home_pod(spec));
        let pod = stored.open();
        assert!(!serde_json::to_string(&pod.outline).unwrap().contains("bulk"));
        assert_eq!(*pod.whole(), stored.object.open());
        let peer = ForeignClusterSpec::default();
        assert_eq!(wanted(&pod.outline, &peer).len(), 1);
        assert_eq!(wanted(&pod.outline, &peer), wanted(pod.whole(), &peer));
    }
}
