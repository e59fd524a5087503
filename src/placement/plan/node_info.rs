//! What is left on a virtual node, and on each real node behind it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::PodSpec;

use crate::api::keys;
use crate::k8s::resources::Resources;
use crate::k8s::selector;
use crate::nodes::plan::partition::{NodeSummary, VirtualNodeSpec};
use crate::ownership::plan::Owner;
use crate::pods::plan::scheduling;

pub struct NodeInfo {
    pub spec: VirtualNodeSpec,
    /// The virtual node's labels, taints and state at home.
    pub summary: NodeSummary,
    pub free: Resources,
    pub real: Vec<(Arc<NodeSummary>, Resources)>,
}

impl NodeInfo {
    /// Among the real nodes that fit, the emptiest, which the peer's scheduler would choose too.
    pub(super) fn real_node_for(&self, spec: &PodSpec, requests: &Resources, owner: &Owner) -> Option<usize> {
        // The nodes of other pools are not among `real`.
        let abroad = scheduling::abroad(spec, &self.spec, &self.summary.labels, owner, &[]);
        let fits = |(node, free): &(Arc<NodeSummary>, Resources)| {
            free.covers(requests)
                && node.lets_in(abroad.tolerations.as_deref().unwrap_or_default(), requests)
                && selector::allows_node(&abroad, &node.name, &node.labels)
        };
        let fitting = self.real.iter().enumerate().filter(|(_, entry)| fits(entry));
        fitting
            .max_by_key(|(_, (_, free))| (free.get("cpu"), free.get("memory"), free.get("pods")))
            .map(|(index, _)| index)
    }

    /// Counts a pod that is on its way to the peer.
    pub fn reserve(&mut self, spec: &PodSpec, requests: &Resources, owner: &Owner) {
        self.free.subtract(requests);
        if let Some(index) = self.real_node_for(spec, requests, owner) {
            self.real[index].1.subtract(requests);
        }
    }

    /// Whether the pod tolerates the node already.
    pub fn is_offered(&self, spec: &PodSpec) -> bool {
        let mut ours = self.summary.taints.iter().filter(|taint| taint.key == keys::VIRTUAL_NODE);
        ours.all(|taint| selector::lets_in(taint, spec.tolerations.as_deref().unwrap_or_default()))
    }
}
