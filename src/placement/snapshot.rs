//! What is left on each virtual node and behind it, counting the pods that are on their way.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::plan::{NodeInfo, Unbound};
use crate::cluster::Peer;
use crate::k8s::object::Key;
use crate::nodes::plan::capacity::OtherPod;

pub(super) struct Offer {
    pub key: Key,
    pub pod: Arc<Unbound>,
    pub node: String,
    pub made: Instant,
    /// When the pod was first seen to be bound or gone.
    pub left: Option<Instant>,
}

/// Counting the rooms takes time in proportion to the pods, so a count serves for a time in proportion too.
const LIFE_PER_POD: Duration = Duration::from_micros(100);

/// The rooms of all peers, less what has been offered since they were counted.
pub(super) struct Snapshot {
    pub infos: NodeInfos,
    expires: Instant,
}

pub(super) type NodeInfos = Vec<(Arc<Peer>, NodeInfo)>;

impl Snapshot {
    pub fn take(peers: &[Arc<Peer>], offers: &HashMap<String, Offer>) -> Self {
        let pods: usize = peers.iter().map(|peer| peer.home_pods.len() + peer.other_pods.len()).sum();
        let infos =
            peers.iter().flat_map(|peer| infos(peer, offers).into_iter().flatten().map(|info| (peer.clone(), info)));
        Self { infos: infos.collect(), expires: Instant::now() + LIFE_PER_POD * pods.min(20_000) as u32 }
    }

    pub fn is_current(&self) -> bool {
        Instant::now() < self.expires
    }
}

/// `None` until the peer has been read, and while what we know of it is stale.
fn infos(peer: &Peer, offers: &HashMap<String, Offer>) -> Option<Vec<NodeInfo>> {
    let is_read = peer.nodes.is_listed("")
        && (!peer.reads_all_pods() || peer.are_other_pods_listed())
        && peer.node_specs.iter().all(|node_spec| peer.home_pods.is_listed(&node_spec.name));
    if !is_read || !peer.is_up() || peer.informers.problems.stale_everywhere().is_some() {
        return None;
    }
    // Our own pods are counted from our own watch, so that none is missed or counted twice between two watches.
    let (mut usage, mut on_their_way) = (peer.usage_of_others(), Vec::new());
    let placed: HashMap<_, _> = peer
        .ours
        .pods
        .select(|_, pod| Some((pod.source().to_owned(), pod.node.clone().filter(|_| pod.may_be_running())?)))
        .into_iter()
        .collect();
    let bound = peer.home_pods.select(|key, pod| (!pod.phase.is_final()).then(|| (key.namespace.clone(), pod.clone())));
    for (namespace, pod) in &bound {
        match placed.get(pod.uid()) {
            Some(node) => usage.add(&OtherPod { node: node.clone(), requests: pod.requests.clone() }),
            None if pod.needs_copies(peer.spec()) => on_their_way.push((namespace.as_str(), &*pod.node, &**pod)),
            None => {}
        }
    }
    let is_bound = |offer: &Offer| peer.home_pods.get(&offer.key).is_some_and(|pod| pod.uid() == offer.pod.pod.uid());
    on_their_way.extend(
        offers
            .values()
            .filter(|offer| !is_bound(offer))
            .map(|offer| (offer.key.namespace.as_str(), offer.node.as_str(), &offer.pod.pod)),
    );

    let real = peer.nodes.values();
    let infos = peer.node_specs.iter().filter(|node_spec| !node_spec.retired).filter_map(|node_spec| {
        let node = peer.home.nodes.get(&Key::global(&node_spec.name))?.as_virtual()?.summary.clone();
        let behind = real
            .iter()
            .filter(|real| real.schedulable && node_spec.includes(real))
            .map(|real| (real.clone(), usage.free_on(real)));
        let mut info =
            NodeInfo { node_spec: node_spec.clone(), free: node.allocatable.clone(), node, real: behind.collect() };
        bound
            .iter()
            .filter(|(_, pod)| *pod.node == node_spec.name && placed.contains_key(pod.uid()))
            .for_each(|(_, pod)| info.free.subtract(&pod.requests));
        for (namespace, _, pod) in on_their_way.iter().filter(|(_, node, _)| *node == node_spec.name) {
            info.reserve(&pod.object.open().spec.unwrap_or_default(), &pod.requests, &peer.owner(namespace, namespace));
        }
        Some(info)
    });
    Some(infos.collect())
}
