//! What keeps a pod from running on a peer at all.
//!
//! An *obstacle* is something in the pod that no foreign pod could honour. A *lasting* one holds for every peer; the
//! use of a node's network, PID or IPC namespace is an obstacle only where the ForeignCluster does not allow it.

use k8s_openapi::api::core::v1::{PodSpec, Volume, VolumeProjection};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::references::is_api_server_ca;
use crate::api::ForeignClusterSpec;
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::k8s::object::MetaExt;

/// What keeps one pod from running on peers.
#[derive(Clone, Debug, PartialEq)]
pub struct Obstacles {
    /// Why the pod cannot run on any peer.
    pub(super) lasting: Option<Box<Cause>>,
    /// The field with which the pod asks for a namespace of its node, which a ForeignCluster can allow.
    host_namespace: Option<&'static str>,
}

impl Obstacles {
    pub fn of(metadata: &ObjectMeta, spec: &PodSpec) -> Self {
        let lasting = in_metadata(metadata).or_else(|| spec.volumes.iter().flatten().find_map(in_volume));
        Self { lasting: lasting.map(Box::new), host_namespace: host_namespace(spec) }
    }

    /// Why the pod cannot run on this peer.
    pub fn on(&self, peer: &ForeignClusterSpec) -> Option<Cause> {
        if let Some(lasting) = self.lasting.as_deref() {
            return Some(lasting.clone());
        }
        let field = self.host_namespace.filter(|_| !peer.allow_host_namespaces)?;
        let why =
            "would be that of a node of the peer. Remove it, or set spec.allowHostNamespaces on the ForeignCluster";
        Some(unsupported(field, why))
    }

    /// Whether the pod can run on this peer.
    pub(super) fn allow(&self, peer: &ForeignClusterSpec) -> bool {
        self.lasting.is_none() && (self.host_namespace.is_none() || peer.allow_host_namespaces)
    }
}

fn unsupported(field: &str, why: &str) -> Cause {
    Cause::new(Reason::UnsupportedField, format!("This pod cannot run on a peer: {field} {why}."))
}

fn host_namespace(spec: &PodSpec) -> Option<&'static str> {
    if spec.host_network == Some(true) {
        Some("spec.hostNetwork")
    } else if spec.host_pid == Some(true) {
        Some("spec.hostPID")
    } else if spec.host_ipc == Some(true) {
        Some("spec.hostIPC")
    } else {
        None
    }
}

pub(super) fn in_metadata(metadata: &ObjectMeta) -> Option<Cause> {
    if metadata.controller().is_some_and(|owner| owner.kind == "DaemonSet") {
        let fix = "Keep the DaemonSet off virtual nodes with a required node affinity: key type, operator NotIn, values [virtual-kubelet].";
        let message = format!("DaemonSet pods serve a real node and are never offloaded. {fix}");
        return Some(Cause::new(Reason::DaemonSetPod, message));
    }
    if metadata.annotation("kubernetes.io/config.mirror").is_some() {
        return Some(unsupported("kubernetes.io/config.mirror", "marks it as one kubelet's static pod"));
    }
    None
}

fn in_volume(volume: &Volume) -> Option<Cause> {
    if volume.host_path.is_some() {
        let field = format!("spec.volumes[{}].hostPath", volume.name);
        return Some(unsupported(&field, "names files of a home node. Use an emptyDir, a ConfigMap or a claim"));
    }
    let sources = volume.projected.as_ref()?.sources.as_ref()?;
    let kind = sources.iter().find_map(signed_source)?;
    let field = format!("spec.volumes[{}].projected.{kind}", volume.name);
    Some(unsupported(&field, "would be filled from the peer's signers. Use a ConfigMap or a Secret"))
}

/// The kind of the source, if a cluster's signers fill it.
fn signed_source(source: &VolumeProjection) -> Option<&'static str> {
    if source.cluster_trust_bundle.as_ref().is_some_and(|bundle| !is_api_server_ca(bundle)) {
        Some("clusterTrustBundle")
    } else if source.pod_certificate.is_some() {
        Some("podCertificate")
    } else {
        None
    }
}
