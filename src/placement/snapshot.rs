//! What is left on each virtual node and behind it, counting the pods that are on their way.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::plan::hosts::{Host, Resident};
use super::plan::{Candidate, NodeInfo, Unbound};
use crate::cluster::Home;
use crate::k8s::object::Key;
use crate::k8s::problems::Problem;
use crate::nodes::plan::capacity::OtherPod;
use crate::placement::PeerView;

pub(super) struct Offer {
    pub key: Key,
    pub pod: Arc<Unbound>,
    pub node: String,
    pub made: Instant,
    /// When the pod was first seen to be bound or gone.
    pub left: Option<Instant>,
}

/// Taking a snapshot takes time in proportion to the pods, so it serves for a time in proportion too.
const LIFE_PER_POD: Duration = Duration::from_micros(100);

/// The virtual nodes of all peers, less what has been offered since the snapshot was taken.
pub(super) struct Snapshot {
    pub nodes: NodeInfos,
    expires: Instant,
}

pub(super) type NodeInfos = Vec<(Arc<PeerView>, NodeInfo)>;

impl Snapshot {
    pub fn take(home: &Home, peers: &[Arc<PeerView>], offers: &HashMap<String, Offer>) -> Self {
        let pods: usize = peers.iter().map(|peer| peer.home_pods.len() + peer.peer_nodes.other_pods.len()).sum();
        let infos = peers
            .iter()
            .flat_map(|peer| node_infos(home, peer, offers).into_iter().flatten().map(|info| (peer.clone(), info)));
        Self { nodes: infos.collect(), expires: Instant::now() + LIFE_PER_POD * pods.min(20_000) as u32 }
    }

    pub fn is_current(&self) -> bool {
        Instant::now() < self.expires
    }
}

/// `None` until the peer has been read, and while what we know of it is stale.
fn node_infos(home: &Home, view: &PeerView, offers: &HashMap<String, Offer>) -> Option<Vec<NodeInfo>> {
    let (PeerView { peer, peer_problems, peer_nodes, home_pods, foreign, .. }, config) = (view, view.peer.config());
    let is_read = peer_nodes.nodes.is_listed("")
        && (!config.reads_all_pods() || peer_nodes.other_pods.is_listed(""))
        && home_pods.is_listed("");
    if !is_read || !peer.is_up() || peer_problems.stale_everywhere::<Problem>().is_some() {
        return None;
    }
    // Our own pods are counted from our own watch, so that none is missed or counted twice between two watches.
    let (mut usage, mut on_their_way) = (peer_nodes.usage_of_others(), Vec::new());
    let placed: HashMap<_, _> = foreign
        .pods
        .select(|_, pod| Some((pod.source().to_owned(), pod.node.clone().filter(|_| pod.may_be_running())?)))
        .into_iter()
        .collect();
    let bound = home_pods.select(|key, pod| (!pod.phase.is_final()).then(|| (key.namespace.clone(), pod.clone())));
    let mut residents = HashMap::<&str, Vec<_>>::new();
    for (namespace, pod) in &bound {
        match placed.get(pod.uid()) {
            Some(node) => {
                usage.add(&OtherPod { node: node.clone(), requests: pod.requests.clone() });
                residents.entry(node).or_default().push(Resident::new(&home.namespace(namespace), pod));
            }
            None if pod.needs_copies(config.spec()) => on_their_way.push((namespace.as_str(), &*pod.node, pod)),
            None => {}
        }
    }
    let is_bound = |offer: &Offer| home_pods.get(&offer.key).is_some_and(|pod| pod.uid() == offer.pod.pod.uid());
    on_their_way.extend(
        offers
            .values()
            .filter(|offer| !is_bound(offer))
            .map(|offer| (offer.key.namespace.as_str(), offer.node.as_str(), &offer.pod.pod)),
    );

    let real = peer_nodes.nodes.values();
    let infos =
        config.nodes.iter().filter(|node| !node.retired && home_pods.is_listed(&node.name)).filter_map(|node_spec| {
            let node = home.nodes.get(&Key::global(&node_spec.name))?;
            let (node, behind) = (node.as_virtual()?, real.iter().filter(|real| node_spec.includes(real)));
            let hosts = behind.map(|real| Host {
                node: real.clone(),
                free: usage.free_on(real),
                residents: residents.remove(real.name.as_str()).unwrap_or_default(),
            });
            let mut info = NodeInfo {
                spec: node.extend(node_spec),
                free: node.summary.allocatable.clone(),
                summary: node.summary.clone(),
                is_host: node.is_host,
                hosts: hosts.collect(),
            };
            bound
                .iter()
                .filter(|(_, pod)| *pod.node == node_spec.name && placed.contains_key(pod.uid()))
                .for_each(|(_, pod)| info.free.subtract(&pod.requests));
            for (namespace, _, pod) in on_their_way.iter().filter(|(_, node, _)| *node == node_spec.name) {
                let (namespace, spec) = (&home.namespace(namespace), &pod.object.open().spec.unwrap_or_default());
                info.reserve(&Candidate { pod, spec, namespace, data: &[] });
            }
            Some(info)
        });
    Some(infos.collect())
}
