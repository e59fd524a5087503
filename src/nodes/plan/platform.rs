//! What home's platform needs of a virtual node. It is read off home's real nodes, so that nobody has to state it.

use super::HomeNode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum AddressType {
    InternalIP,
    Hostname,
}

/// What one real node tells of the platform.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    /// The scheme of its providerID.
    pub provider: Box<str>,
    pub kubelet_version: Box<str>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Platform {
    pub address_type: AddressType,
    /// GKE's cloud controller deletes a NotReady node that has no providerID. Elsewhere, an unknown one can stop
    /// cluster-autoscaler.
    pub needs_provider_id: bool,
    pub kubelet_signer: &'static str,
    /// The newest of home's. Upgrade checks refuse a cluster that has a kubelet as old as a peer may be.
    pub kubelet_version: Option<String>,
}

pub fn minor(version: &str) -> Option<u32> {
    version.strip_prefix("v1.")?.split(|character: char| !character.is_ascii_digit()).next()?.parse().ok()
}

impl Platform {
    pub fn of<'a>(nodes: impl IntoIterator<Item = &'a HomeNode>) -> Self {
        let real = |node: &'a HomeNode| if let HomeNode::Real { origin, .. } = node { Some(origin) } else { None };
        let origins: Vec<_> = nodes.into_iter().filter_map(real).collect();
        let provides = |scheme: &str| origins.iter().any(|origin| *origin.provider == *scheme);
        let is_built = |mark: &str| origins.iter().any(|origin| origin.kubelet_version.contains(mark));
        // k3s and RKE2 look for an agent's tunnel at each InternalIP, and kindnet routes the node's range to it.
        let uses_internal_ips = provides("kind") || is_built("+k3s") || is_built("+rke2");
        let versions =
            origins.iter().filter_map(|origin| Some((minor(&origin.kubelet_version)?, &origin.kubelet_version)));
        Self {
            address_type: if uses_internal_ips { AddressType::Hostname } else { AddressType::InternalIP },
            needs_provider_id: provides("gce"),
            // EKS signs kubelet certificates only for its own nodes.
            kubelet_signer: if is_built("-eks-") {
                "beta.eks.amazonaws.com/app-serving"
            } else {
                "kubernetes.io/kubelet-serving"
            },
            kubelet_version: versions.max().map(|(_, version)| version.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::AddressType::{Hostname, InternalIP};
    use super::*;
    use crate::fixtures::project;

    fn platform(nodes: &[(&str, &str)]) -> Platform {
        let node = |(id, version): &(&str, &str)| {
            project(&json!({"spec": {"providerID": id}, "status": {"nodeInfo": {"kubeletVersion": version}}}))
        };
        Platform::of(&nodes.iter().map(node).collect::<Vec<HomeNode>>())
    }

    #[test]
    fn each_platform_is_known_by_its_nodes() {
        let (usual, of_eks) = ("kubernetes.io/kubelet-serving", "beta.eks.amazonaws.com/app-serving");
        for (node, expected) in [
            (("", "v1.34.3"), (InternalIP, false, usual)),
            (("kind://docker/home/home-worker", "v1.34.0"), (Hostname, false, usual)),
            (("k3s://one", "v1.33.4+k3s1"), (Hostname, false, usual)),
            (("aws:///a/i-1", "v1.33.4+rke2r1"), (Hostname, false, usual)),
            (("aws:///a/i-1", "v1.31.7-eks-bcf3d70"), (InternalIP, false, of_eks)),
            (("gce://project/zone/one", "v1.33.5-gke.1"), (InternalIP, true, usual)),
        ] {
            let found = platform(&[("", ""), node]);
            assert_eq!((found.address_type, found.needs_provider_id, found.kubelet_signer), expected, "{node:?}");
        }
        assert_eq!(platform(&[("", "v1.9.0"), ("", "v1.34.0"), ("", "")]).kubelet_version.unwrap(), "v1.34.0");
    }
}
