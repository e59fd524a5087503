//! What we keep of home's nodes, and which of them are ours.

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use serde::Deserialize;

use super::partition::{NodeSummary, VirtualNodeSpec};
use super::platform::Origin;
use super::{HOSTNAME, partition};
use crate::api::{ForeignCluster, keys};
use crate::k8s::object::{MetaExt, StringMap};
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::ownership::plan::{OwnedKeys, Serialized};

/// One of home's nodes.
pub enum HomeNode {
    /// `origin` is the node's cloud provider and kubelet version, from which home's platform, such as GKE, is told.
    Real {
        summary: std::sync::Arc<NodeSummary>,
        origin: Origin,
    },
    Virtual(Box<VirtualNode>),
}

/// A node at home that stands for a peer, or for one of its pools.
pub struct VirtualNode {
    pub peer: String,
    pub summary: NodeSummary,
    /// Someone has given the node a hostname label, so home's scheduler takes it for one host.
    pub is_host: bool,
    /// The node's labels that `OwnedKeys` does not list: those of other writers, and those under `spillway.dev/`.
    added_labels: StringMap,
    pub object: Serialized<Node>,
}

impl VirtualNode {
    /// Adds `added_labels` to `extras`, the labels and taints that the ForeignCluster asks for on this node. A pod may
    /// select the virtual node by such a label, but the peer's real nodes need not have it.
    pub fn extend(&self, node_spec: &VirtualNodeSpec) -> VirtualNodeSpec {
        let mut extended = node_spec.clone();
        extended.extras.labels.extend(self.added_labels.clone());
        extended
    }
}

/// The part of a Node's spec that tells its platform.
#[derive(Default, Deserialize)]
struct ProviderOutline {
    #[serde(rename = "providerID")]
    provider_id: Option<String>,
}

/// The part of a Node's status that tells its platform.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct InfoOutline {
    node_info: Option<k8s_openapi::api::core::v1::NodeSystemInfo>,
}

impl HomeNode {
    pub fn summary(&self) -> &NodeSummary {
        match self {
            Self::Real { summary, .. } => summary,
            Self::Virtual(node) => &node.summary,
        }
    }

    pub fn as_virtual(&self) -> Option<&VirtualNode> {
        if let Self::Virtual(node) = self { Some(node) } else { None }
    }

    /// The node, if it is one of this peer's virtual nodes.
    pub fn of_peer(&self, peer: &str) -> Option<&VirtualNode> {
        self.as_virtual().filter(|node| node.peer == peer)
    }

    /// The ranges of a real node's pods. Home's allocator gives virtual nodes a range too, which no pod uses.
    pub fn pod_ranges(&self) -> &[ipnet::IpNet] {
        if let Self::Real { summary, .. } = self { &summary.pod_ranges } else { &[] }
    }
}

pub fn is_peer_reference(owner: &OwnerReference) -> bool {
    owner.kind == ForeignCluster::kind(&()) && owner.api_version.starts_with(keys::PREFIX)
}

/// The ForeignCluster whose virtual node this is. A kubelet can label its own node, so a label is not enough: the
/// node must also be named `spillway-<peer>` or `spillway-<peer>.<pool>`.
pub fn owner_of(node: &Node) -> Option<&str> {
    let peer = partition::peer_in_name(node.metadata.name())?;
    let is_owned = node.metadata.owners().iter().any(|owner| is_peer_reference(owner) && owner.name == peer);
    // A deletion with `--cascade=orphan` takes the owner off a node whose pods must still be drained.
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    let runtime = info.map_or("", |info| &info.container_runtime_version);
    // Our virtual nodes report a runtime version that starts with `spillway://`.
    let has_real_kubelet = !runtime.is_empty() && !runtime.starts_with(super::RUNTIME);
    let is_orphan = node.metadata.label(keys::PEER) == Some(peer) && !has_real_kubelet;
    (is_owned || is_orphan).then_some(peer)
}

pub fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}

/// One word for whether a peer takes new pods, given whether its ForeignCluster has turned that off
/// (`suspended`), and which of its virtual nodes are cordoned.
pub fn scheduling(suspended: bool, cordoned: &[bool]) -> &'static str {
    if suspended {
        "Suspended"
    } else if !cordoned.contains(&true) {
        "Enabled"
    } else if cordoned.contains(&false) {
        "PartlyCordoned"
    } else {
        "Cordoned"
    }
}

/// The port at which the node says that its kubelet API is.
pub fn kubelet_port(node: &Node) -> Option<u16> {
    node.status.as_ref()?.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref()?.port.try_into().ok()
}

impl Projection for HomeNode {
    fn read(node: &Raw) -> Result<Self, Unreadable> {
        let summary = NodeSummary::read(node)?;
        // Only a node that is named like a virtual node is parsed whole.
        if partition::peer_in_name(&summary.name).is_some()
            && let Some(peer) = owner_of(&node.parse()?)
        {
            let ours = OwnedKeys::read(&node.metadata).labels;
            let mut added_labels = summary.labels.clone();
            added_labels.retain(|key, _| !ours.contains(key));
            return Ok(Self::Virtual(Box::new(VirtualNode {
                peer: peer.to_owned(),
                is_host: summary.labels.contains_key(HOSTNAME),
                summary,
                added_labels,
                object: Serialized::read(node)?,
            })));
        }
        let (spec, status): (ProviderOutline, InfoOutline) = node.spec_and_status()?;
        let provider_id = spec.provider_id.unwrap_or_default();
        let origin = Origin {
            provider: provider_id.split(':').next().unwrap_or_default().into(),
            kubelet_version: status.node_info.unwrap_or_default().kubelet_version.into(),
        };
        Ok(Self::Real { summary: summary.into(), origin })
    }
}
