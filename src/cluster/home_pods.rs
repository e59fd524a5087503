//! Every pod at home, from one watch. Placement reads them all, and each peer's controllers those on its nodes.
//!
//! To save memory, the pods of a workload share what they have in common: most of their JSON text, and their *shape*,
//! which is the parts of the spec that decide where a pod fits.

use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use crate::k8s::Store;
use crate::k8s::informer::Informers;
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::model::node::partition;
use crate::model::pod::home::{HomePod, read_pod};
use crate::model::pod::info::{PodInfo, Shapes};
use crate::model::pod::{Phase, addresses};

/// What is kept of one pod.
pub struct PodEntry {
    /// What placement needs. `None` once the pod has finished, and takes no room.
    pub info: Option<Arc<PodInfo>>,
    /// What a peer's controllers need. `None` unless the pod is bound to a node with a virtual node's name.
    pub bound: Option<Arc<HomePod>>,
    /// The addresses by which a NetworkPolicy's copy admits the pod. A pod on the host's network has none of its own.
    pub addresses: Box<[IpAddr]>,
}

impl PodEntry {
    /// Whether both pods have the same addresses and labels, so that a NetworkPolicy would treat them alike.
    pub fn is_same_endpoint(&self, other: &Self) -> bool {
        let labels = self.info.as_deref().map(PodInfo::labels_as_json);
        self.addresses == other.addresses && labels == other.info.as_deref().map(PodInfo::labels_as_json)
    }

    pub fn node(&self) -> Option<&str> {
        self.info.as_ref()?.node.as_deref()
    }
}

fn own_addresses(pod: &Pod) -> Box<[IpAddr]> {
    if pod.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true)) {
        return Box::default();
    }
    addresses(pod).into()
}

impl Projection for PodEntry {
    fn read(object: &Raw) -> Result<Self, Unreadable> {
        Self::read_beside(object, &[])
    }

    /// `similar` has entries that are already in the store, with which the new entry may share its text.
    fn read_beside(object: &Raw, similar: &[&Self]) -> Result<Self, Unreadable> {
        let pod = read_pod(object)?;
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
        let mut entry = Self { info: None, bound: None, addresses: Box::default() };
        if !Phase::of(&pod).is_final() {
            entry.info = Some(Arc::new(PodInfo::of(&pod)));
            entry.addresses = own_addresses(&pod);
        }
        if node.and_then(partition::peer_in_name).is_some() {
            let similar: Vec<_> = similar.iter().filter_map(|other| other.bound.as_deref()).collect();
            entry.bound = Some(Arc::new(HomePod::read_beside(object, &similar)?));
        }
        Ok(entry)
    }

    /// Takes over what only the previous entry under this name could tell, namely since when the pod is unhealthy.
    fn inherit(&mut self, earlier: &Self) {
        if let Some(bound) = self.bound.as_mut().and_then(Arc::get_mut)
            && let Some(earlier) = &earlier.bound
        {
            bound.inherit(earlier);
        }
    }
}

pub struct HomePods {
    pub store: Store<PodEntry>,
}

impl Default for HomePods {
    fn default() -> Self {
        let shapes = Shapes::default();
        let share_shape = move |entry: &mut PodEntry| {
            if let Some(info) = entry.info.as_mut().and_then(Arc::get_mut) {
                shapes.share(info);
            }
        };
        Self { store: Store::default().finished_by(share_shape) }
    }
}

impl HomePods {
    pub async fn watch(self: Arc<Self>, informers: Informers) {
        informers.of::<Pod>().fill(&self.store).await;
    }

    /// The pods that have not finished, in the order of their keys.
    pub fn unfinished(&self) -> Vec<Arc<PodInfo>> {
        self.store.select(|_, entry| entry.info.clone())
    }
}
