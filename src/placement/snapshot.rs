//! Takes from the stores the snapshot, which is all that one placement decision may know.
//!
//! A *tie* is a reason why a pod must not go to a peer, and `alike` has the pods in sets that have the same ties.
//! `sizes` has each group's number of members, by the object that states it. A *sight* is what can be seen of a peer's
//! nodes and pods.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::Controller;
use super::plan::snapshot::{NamespaceRules, PeerInfo, Snapshot, VirtualNodeInfo};
use super::ties::Alike;
use crate::api::ForeignCluster;
use crate::k8s::object::{Key, MetaExt};
use crate::model::node::home::HomeNode;
use crate::model::node::partition;
use crate::model::pod::info::PodInfo;
use crate::model::pod::membership::Parent;

/// A decision stops at this many changes, and leaves the remaining pods to the next.
const MOST_CHANGES: usize = 256;

impl Controller {
    pub(super) fn snapshot(&self, pods: Vec<Arc<PodInfo>>, alike: &[Alike], sizes: BTreeMap<Parent, u64>) -> Snapshot {
        let home = &self.home;
        let now = Instant::now();
        let mut namespaces = HashMap::new();
        // The pods are sorted by key, so each chunk is one whole namespace.
        for beside in pods.chunk_by(|one, other| one.key.namespace == other.key.namespace) {
            let namespace = &beside[0].key.namespace;
            namespaces
                .insert(namespace.clone(), NamespaceRules::new(home.namespace(namespace), home.offloading(namespace)));
        }
        let unbound = pods.iter().filter(|pod| pod.is_unbound());
        let claims = unbound.flat_map(|pod| pod.claims.iter().map(|claim| Key::new(&pod.key.namespace, &**claim)));
        let claims: std::collections::BTreeSet<_> = claims.collect();
        let device_claims = |pod: &Arc<PodInfo>| {
            let claims = pod
                .device_claims
                .as_ref()?
                .iter()
                .map(|name| self.devices.claims.get(&Key::new(&pod.key.namespace, &**name)));
            Some((pod.uid.clone(), claims.collect::<Option<_>>()?))
        };
        let real = home
            .nodes
            .select(|_, node| if let HomeNode::Real { summary, .. } = &**node { Some(summary.clone()) } else { None });
        let home_devices = self.devices.devices();
        let mut hand_backs = self.hand_backs.lock();
        let mut paused = self.paused.lock();
        hand_backs.retain(|_, until| *until > now);
        paused.retain(|_, until| *until > now);
        let peers: Vec<_> =
            home.foreign_clusters.values().into_iter().map(|resource| self.peer_info(resource)).collect();
        Snapshot {
            now: Timestamp::now(),
            home_nodes: home_devices.with_extended_resources(real),
            home_devices,
            device_claims: pods.iter().filter(|pod| pod.has_device_claims()).filter_map(device_claims).collect(),
            ties: self.ties(alike, &peers),
            peers,
            namespaces,
            operator_namespace: home.settings.namespace.clone(),
            claims: claims
                .into_iter()
                .filter_map(|claim| self.storage.locate_claim(&claim).map(|found| (claim, found.location)))
                .collect(),
            sizes,
            hand_backs: hand_backs.keys().cloned().collect(),
            paused: paused.keys().cloned().collect(),
            returns: self.returns.lock().clone(),
            most_changes: MOST_CHANGES,
            pods,
        }
    }

    fn peer_info(&self, resource: Arc<ForeignCluster>) -> PeerInfo {
        let name = resource.metadata.name();
        let nodes = partition::node_specs(name, &resource.spec).into_iter().filter_map(|spec| {
            let node = self.home.nodes.get(&Key::cluster_scoped(&spec.name))?;
            let node = node.of_peer(name)?;
            Some(VirtualNodeInfo::new(node.extend(&spec), node.summary.clone(), node.is_host))
        });
        PeerInfo { nodes: nodes.collect(), sight: self.sights.get(&resource, &self.home.offloadings), resource }
    }
}
