//! The virtual nodes that a ForeignCluster asks for, and which real nodes back each.

use std::collections::BTreeSet;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{NodeAddress, NodeSpec, Taint, Toleration};
use serde::Deserialize;

use crate::api::foreign_cluster::{Autoscaling, Capacity, NodeExtras, Pool};
use crate::api::{ForeignCluster, ForeignClusterSpec, keys};
use crate::k8s::object::{MetaExt, StringMap};
use crate::k8s::outline::ConditionOutline;
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::k8s::resources::{Quantities, Resources};
use crate::k8s::selector;

const NODE_PREFIX: &str = "spillway-";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VirtualNodeSpec {
    pub name: String,
    pub pool: Option<String>,
    pub selector: StringMap,
    /// The selectors of pools that take a node before this one does.
    pub excluded: Vec<StringMap>,
    pub tolerations: Vec<Toleration>,
    pub extras: NodeExtras,
    pub capacity: Capacity,
    pub priority: i32,
    pub autoscaling: Option<Autoscaling>,
    /// No longer asked for: it is drained and then removed.
    pub retired: bool,
}

pub fn main_node_name(peer: &str) -> String {
    format!("{NODE_PREFIX}{peer}")
}

/// The peer that would have a virtual node of this name.
pub fn peer_of(node: &str) -> Option<&str> {
    node.strip_prefix(NODE_PREFIX)?.split('.').next()
}

/// The nodes that the ForeignCluster asks for, and as retired ones those of `existing` that it no longer does.
pub fn virtual_nodes(peer: &ForeignCluster, existing: impl IntoIterator<Item = String>) -> Vec<VirtualNodeSpec> {
    let mut nodes = node_specs(peer.metadata.name(), &peer.spec);
    nodes.iter_mut().for_each(|node| node.retired = peer.metadata.is_deleting());
    let dropped: BTreeSet<_> =
        existing.into_iter().filter(|name| nodes.iter().all(|node| node.name != *name)).collect();
    nodes.extend(dropped.into_iter().map(|name| VirtualNodeSpec { name, retired: true, ..VirtualNodeSpec::default() }));
    nodes
}

pub fn node_specs(peer: &str, spec: &ForeignClusterSpec) -> Vec<VirtualNodeSpec> {
    let selectors = |pools: &[Pool]| pools.iter().map(|pool| pool.node_selector.clone()).collect();
    let main = VirtualNodeSpec {
        name: main_node_name(peer),
        excluded: selectors(&spec.pools),
        extras: spec.node.clone(),
        capacity: spec.capacity.clone().unwrap_or_default(),
        priority: spec.priority.unwrap_or(0),
        autoscaling: spec.autoscaling.clone(),
        ..VirtualNodeSpec::default()
    };
    let pools = spec.pools.iter().enumerate().map(|(index, pool)| {
        let mut extras = spec.node.clone();
        extras.labels.extend(pool.node.labels.clone());
        extras.taints.extend(pool.node.taints.clone());
        VirtualNodeSpec {
            name: format!("{}.{}", main_node_name(peer), pool.name),
            pool: Some(pool.name.clone()),
            selector: pool.node_selector.clone(),
            excluded: selectors(&spec.pools[..index]),
            tolerations: pool.tolerations.clone(),
            extras,
            capacity: pool.capacity.clone().unwrap_or_default(),
            priority: pool.priority.or(spec.priority).unwrap_or(0),
            autoscaling: pool.autoscaling.clone(),
            retired: false,
        }
    });
    std::iter::once(main).chain(pools).collect()
}

impl VirtualNodeSpec {
    pub fn includes(&self, node: &NodeSummary) -> bool {
        let selects = |wanted| selector::has_all(wanted, &node.labels);
        !node.is_virtual && selects(&self.selector) && !self.excluded.iter().any(selects)
    }

    /// Whether an ordinary pod of this virtual node may be scheduled on the node.
    pub fn draws_on(&self, node: &NodeSummary) -> bool {
        self.includes(node) && node.lets_in(&self.tolerations, &node.allocatable)
    }

    /// How many more nodes the peer's autoscaler may add.
    pub fn nodes_to_come<'a>(&self, nodes: impl IntoIterator<Item = &'a NodeSummary>) -> usize {
        let Some(autoscaling) = self.autoscaling.as_ref().filter(|_| !self.is_fixed()) else { return 0 };
        // A node that is still starting has no room yet, so it counts as one that is to come.
        let present = nodes.into_iter().filter(|node| self.draws_on(node) && (node.schedulable || node.is_cordoned));
        usize::try_from(autoscaling.max_nodes).unwrap_or(0).saturating_sub(present.count())
    }

    pub fn is_fixed(&self) -> bool {
        self.capacity.fixed.is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSummary {
    pub name: String,
    pub labels: StringMap,
    pub taints: Vec<Taint>,
    pub schedulable: bool,
    pub is_cordoned: bool,
    pub is_virtual: bool,
    pub allocatable: Resources,
    pub pod_ranges: Vec<IpNet>,
    pub addresses: Vec<std::net::IpAddr>,
    pub features: Vec<String>,
}

fn is_for(taint: &Taint, requests: &Resources) -> bool {
    taint.key.contains('/') && requests.get(&taint.key) > 0
}

impl NodeSummary {
    /// The taints that are named after a resource that the pod asks for, as on GPU nodes. Its foreign pod tolerates those.
    pub fn resource_taints<'a>(&'a self, requests: &'a Resources) -> impl Iterator<Item = &'a Taint> {
        self.taints.iter().filter(|taint| is_for(taint, requests))
    }

    pub fn lets_in(&self, tolerations: &[Toleration], requests: &Resources) -> bool {
        // These follow from the node's state, which `schedulable` covers; they change no label.
        let lasting = self.taints.iter().filter(|taint| {
            !matches!(
                taint.key.as_str(),
                "node.kubernetes.io/unschedulable" | "node.kubernetes.io/not-ready" | "node.kubernetes.io/unreachable"
            )
        });
        lasting.into_iter().all(|taint| selector::lets_in(taint, tolerations) || is_for(taint, requests))
    }
}

impl Projection for NodeSummary {
    fn weight(&self) -> usize {
        let taints: usize = self
            .taints
            .iter()
            .map(|taint| 128 + taint.key.len() + taint.effect.len() + taint.value.as_deref().map_or(0, str::len))
            .sum();
        crate::k8s::object::weight_of(&self.labels)
            + taints
            + self.allocatable.weight()
            + self.features.iter().map(|feature| 32 + feature.len()).sum::<usize>()
            + 32 * (self.pod_ranges.len() + self.addresses.len())
    }

    fn read(node: &Raw) -> Result<Self, Unreadable> {
        let (spec, mut status): (NodeSpec, NodeStatusOutline) = node.spec_and_status()?;
        // An API server takes any text for these names, and they go on to our nodes and messages.
        if let Some(allocatable) = &mut status.allocatable {
            allocatable.retain(|name, _| crate::account::names::is_qualified(name));
        }
        let is_ready =
            status.conditions.iter().flatten().any(|found| found.r#type == "Ready" && found.status == "True");
        Ok(Self {
            name: node.metadata.name().to_owned(),
            labels: node.metadata.labels.clone().unwrap_or_default(),
            taints: spec.taints.unwrap_or_default(),
            schedulable: spec.unschedulable != Some(true) && is_ready,
            is_cordoned: spec.unschedulable == Some(true),
            is_virtual: node.metadata.label(keys::NODE_TYPE.0) == Some(keys::NODE_TYPE.1),
            addresses: status.addresses.iter().flatten().filter_map(|address| address.address.parse().ok()).collect(),
            allocatable: Resources::parse(&status.allocatable),
            features: status.declared_features.unwrap_or_default(),
            pod_ranges: spec.pod_cidrs.iter().flatten().filter_map(|range| range.parse().ok()).collect(),
        })
    }
}

/// A node's status without its images, which are most of it.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeStatusOutline {
    declared_features: Option<Vec<String>>,
    allocatable: Option<Quantities>,
    addresses: Option<Vec<NodeAddress>>,
    conditions: Option<Vec<ConditionOutline>>,
}
