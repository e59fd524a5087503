//! What kind of pod a home pod is, what it refers to, and whether it can leave home at all.

use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::Phase;
use super::compressed::CompressedPod;
use super::references::is_api_server_ca;
use crate::api::ForeignClusterSpec;
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::k8s::resources::Resources;
use crate::placement::plan::offer::{Offer, PlacedGroup};
use crate::pods::plan::references::{Reference, references};

#[derive(Clone, Debug)]
pub struct HomePod {
    pub object: CompressedPod,
    pub node: Box<str>,
    pub phase: Phase,
    pub ready: bool,
    pub requests: Resources,
    pub references: Box<[Reference]>,
    /// The kind and UID of its controller.
    pub controller: Option<(Box<str>, Box<str>)>,
    /// It ends by itself, so no ReplicaSet may start it again.
    pub runs_once: bool,
    /// The version at which we saw it stop being healthy, or else zero.
    unhealthy_since: u64,
    /// Its group, if that has a size.
    pub group: Option<Box<PlacedGroup>>,
    obstacles: Obstacles,
}

/// What keeps a pod from running on peers.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacles {
    lasting: Option<Box<Cause>>,
    host_namespace: Option<&'static str>,
}

impl Obstacles {
    pub fn of(metadata: &ObjectMeta, spec: &PodSpec) -> Self {
        let host_namespaces =
            [("spec.hostNetwork", spec.host_network), ("spec.hostPID", spec.host_pid), ("spec.hostIPC", spec.host_ipc)];
        let host_namespace = host_namespaces.into_iter().find_map(|(field, is_used)| is_used?.then_some(field));
        Self { lasting: obstacle(metadata, spec).map(Box::new), host_namespace }
    }

    pub fn on(&self, peer: &ForeignClusterSpec) -> Option<Cause> {
        self.lasting.as_deref().cloned().or_else(|| {
            let field = self.host_namespace.filter(|_| !peer.allow_host_namespaces)?;
            Some(unsupported(
                field,
                "would be that of a node of the peer. Remove it, or set spec.allowHostNamespaces on the ForeignCluster",
            ))
        })
    }
}

/// The index term under which the members of a group are found.
pub fn group_terms(key: &Key, pod: &HomePod) -> Vec<String> {
    pod.group.iter().map(|group| format!("{}/{}", key.namespace, group.name)).collect()
}

impl HomePod {
    pub fn of(pod: &Pod) -> Self {
        let empty = PodSpec::default();
        let spec = pod.spec.as_ref().unwrap_or(&empty);
        Self {
            object: CompressedPod::of(pod),
            node: spec.node_name.as_deref().unwrap_or_default().into(),
            phase: Phase::of(pod),
            ready: super::holds(pod, "Ready"),
            requests: Resources::requested_by(spec),
            references: references(pod.metadata.name(), spec)
                .into_iter()
                .chain(super::references::resource_claims(pod))
                .collect(),
            controller: pod.metadata.controller().map(|owner| (owner.kind.as_str().into(), owner.uid.as_str().into())),
            runs_once: super::runs_once(spec),
            unhealthy_since: 0,
            group: Offer::of(&pod.metadata).and_then(|offer| offer.group).filter(|group| group.size.is_some()),
            obstacles: Obstacles::of(&pod.metadata, spec),
        }
    }

    pub fn uid(&self) -> &str {
        &self.object.meta.uid
    }

    pub fn is_deleting(&self) -> bool {
        self.object.meta.deleting
    }

    pub fn is_ending(&self) -> bool {
        self.is_deleting() || self.phase.is_final()
    }

    /// As a disruption budget counts it.
    pub fn is_healthy(&self) -> bool {
        self.ready && !self.is_deleting()
    }

    /// Whether it may have counted as healthy when another object of home's was written at this version.
    pub fn was_healthy_at(&self, version: u64) -> bool {
        self.is_healthy() || self.unhealthy_since > version
    }

    pub fn controller_kind(&self) -> Option<&str> {
        self.controller.as_ref().map(|(kind, _)| &**kind)
    }

    /// Whether its controller would make another at no cost, which a Job does not.
    pub fn is_replaceable(&self) -> bool {
        matches!(self.controller_kind(), Some("ReplicaSet" | "ReplicationController" | "StatefulSet"))
    }

    pub fn claims(&self) -> impl Iterator<Item = &str> {
        let claims = self
            .references
            .iter()
            .filter(|reference| reference.kind == <PersistentVolumeClaim as k8s_openapi::Resource>::KIND);
        claims.map(|claim| &*claim.name)
    }

    /// Whether it has an identity or data, so that two copies must never run at once.
    pub fn is_exclusive(&self) -> bool {
        self.controller_kind() == Some("StatefulSet") || self.claims().next().is_some()
    }

    /// Why the pod cannot run on any peer.
    pub fn lasting_obstacle(&self) -> Option<Cause> {
        self.obstacles.lasting.as_deref().cloned()
    }

    pub fn obstacle(&self, peer: &ForeignClusterSpec) -> Option<Cause> {
        self.obstacles.on(peer)
    }

    /// Whether what it refers to has any business on the peer.
    pub fn needs_copies(&self, peer: &ForeignClusterSpec) -> bool {
        !self.phase.is_final()
            && self.obstacles.lasting.is_none()
            && (self.obstacles.host_namespace.is_none() || peer.allow_host_namespaces)
    }
}

impl Projection for HomePod {
    fn read(pod: &Raw) -> Result<Self, Unreadable> {
        Ok(Self::of(&read_pod(pod)?))
    }

    fn inherit(&mut self, earlier: &Self) {
        if self.uid() == earlier.uid() {
            self.unhealthy_since =
                if earlier.is_healthy() { self.object.meta.version } else { earlier.unhealthy_since };
        }
    }
}

/// The whole pod, without the metadata that `Raw` leaves out.
pub fn read_pod(pod: &Raw) -> Result<Pod, Unreadable> {
    let (spec, status) = pod.spec_and_status()?;
    Ok(Pod { metadata: pod.metadata.clone(), spec: Some(spec), status: Some(status) })
}

fn unsupported(field: &str, why: &str) -> Cause {
    Cause::new(Reason::UnsupportedField, format!("This pod cannot run on a peer: {field} {why}."))
}

fn obstacle(metadata: &ObjectMeta, spec: &PodSpec) -> Option<Cause> {
    if metadata.controller().is_some_and(|owner| owner.kind == "DaemonSet") {
        let fix = "Keep the DaemonSet off virtual nodes with a required node affinity: key type, operator NotIn, values [virtual-kubelet].";
        return Some(Cause::new(
            Reason::DaemonSetPod,
            format!("DaemonSet pods serve a real node and are never offloaded. {fix}"),
        ));
    }
    if metadata.annotation("kubernetes.io/config.mirror").is_some() {
        return Some(unsupported("kubernetes.io/config.mirror", "marks it as one kubelet's static pod"));
    }
    spec.volumes.iter().flatten().find_map(|volume| {
        let field = |kind: &str| format!("spec.volumes[{}].{kind}", volume.name);
        if volume.host_path.is_some() {
            return Some(unsupported(
                &field("hostPath"),
                "names files of a home node. Use an emptyDir, a ConfigMap or a claim",
            ));
        }
        let kind = volume.projected.iter().flat_map(|projected| &projected.sources).flatten().find_map(|source| {
            let bundle = source
                .cluster_trust_bundle
                .as_ref()
                .filter(|bundle| !is_api_server_ca(bundle))
                .map(|_| "clusterTrustBundle");
            bundle.or(source.pod_certificate.as_ref().map(|_| "podCertificate"))
        })?;
        Some(unsupported(
            &field(&format!("projected.{kind}")),
            "would be filled from the peer's signers. Use a ConfigMap or a Secret",
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{home_pod, project};

    #[test]
    fn obstacles_name_the_field_and_keep_secrets_home() {
        let strict = ForeignClusterSpec::default();
        let lenient = ForeignClusterSpec { allow_host_namespaces: true, ..strict.clone() };
        for (patch, named, allowable) in [
            ("metadata: {ownerReferences: [{kind: DaemonSet, controller: true}]}", "DaemonSet", false),
            ("spec: {volumes: [{name: v, hostPath: {path: /}}]}", "spec.volumes[v].hostPath", false),
            ("spec: {volumes: [{name: v, projected: {sources: [{podCertificate: {}}]}}]}", "podCertificate", false),
            ("spec: {hostPID: true}", "spec.hostPID", true),
        ] {
            let pod = project::<HomePod>(&home_pod(patch));
            assert!(pod.obstacle(&strict).unwrap().message.contains(named) && !pod.needs_copies(&strict), "{patch}");
            assert_eq!(
                (pod.obstacle(&lenient).is_none(), pod.needs_copies(&lenient)),
                (allowable, allowable),
                "{patch}"
            );
        }
    }
}
