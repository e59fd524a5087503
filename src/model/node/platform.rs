//! What home's platform needs of a virtual node. That is read off home's real nodes, so that nobody has to state it.

use super::home::HomeNode;

/// The type of the address that a virtual node publishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum AddressType {
    InternalIP,
    Hostname,
}

/// What one real node tells of the platform.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    /// The scheme of the node's providerID.
    pub provider: Box<str>,
    pub kubelet_version: Box<str>,
}

/// The settings of virtual nodes that depend on home's platform.
#[derive(Clone, Debug, PartialEq)]
pub struct Platform {
    pub address_type: AddressType,
    /// Whether a virtual node gets a providerID. GKE's cloud controller deletes a NotReady node that has none.
    /// Elsewhere, a providerID that cluster-autoscaler does not know can stop it.
    pub needs_provider_id: bool,
    /// The signer to ask for the kubelet API's certificate.
    pub kubelet_signer: &'static str,
    /// The version of home's newest kubelet, which virtual nodes report as theirs. With an older peer's version, they
    /// could fail the checks before an upgrade of home.
    pub kubelet_version: Option<String>,
}

/// The minor number of a Kubernetes version: 34 for `v1.34.0`.
pub fn minor(version: &str) -> Option<u32> {
    let digits = version.strip_prefix("v1.")?.split(|character: char| !character.is_ascii_digit()).next()?;
    digits.parse().ok()
}

/// A node of any virtual kubelet may show another cluster's version, so it tells nothing of home.
fn origin_of(node: &HomeNode) -> Option<&Origin> {
    match node {
        // `Real` only says that the node is not one of our virtual nodes. It may be another virtual kubelet's.
        HomeNode::Real { summary, origin } if !summary.is_virtual => Some(origin),
        _ => None,
    }
}

impl Platform {
    pub fn of<'a>(nodes: impl IntoIterator<Item = &'a HomeNode>) -> Self {
        let origins: Vec<_> = nodes.into_iter().filter_map(origin_of).collect();
        let has_provider = |scheme: &str| origins.iter().any(|origin| *origin.provider == *scheme);
        let has_version_with = |mark: &str| origins.iter().any(|origin| origin.kubelet_version.contains(mark));
        // k3s and RKE2 look for an agent's tunnel at each InternalIP, and kindnet routes the node's range to it.
        // On those platforms a virtual node therefore publishes its address as a Hostname, which they leave alone.
        let uses_internal_ips = has_provider("kind") || has_version_with("+k3s") || has_version_with("+rke2");
        let versions = origins.iter().map(|origin| &*origin.kubelet_version);
        let newest =
            versions.filter(|version| minor(version).is_some()).max_by_key(|version| (minor(version), *version));
        Self {
            address_type: if uses_internal_ips { AddressType::Hostname } else { AddressType::InternalIP },
            needs_provider_id: has_provider("gce"),
            // EKS signs kubelet certificates only for its own nodes.
            kubelet_signer: if has_version_with("-eks-") {
                "beta.eks.amazonaws.com/app-serving"
            } else {
                "kubernetes.io/kubelet-serving"
            },
            kubelet_version: newest.map(str::to_owned),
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

    #[test]
    fn a_virtual_kubelet_tells_nothing_of_the_platform() {
        let node: HomeNode = project(&json!({
            "metadata": {"labels": {"type": "virtual-kubelet"}},
            "status": {"nodeInfo": {"kubeletVersion": "v1.31.7-eks-bcf3d70"}},
        }));
        assert_eq!(Platform::of([&node]), Platform::of([]));
    }
}
