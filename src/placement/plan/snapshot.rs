//! All that one decision may know.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, LazyLock, OnceLock};

use jiff::Timestamp;

use super::hosts::Resident;
use super::returning::Returns;
use crate::api::condition::{self, Cause};
use crate::api::offloading::OffloadingSpec;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::devices::plan::{Claim, Devices};
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::resources::Resources;
use crate::model::claim::location::Location;
use crate::model::namespace::NamespaceInfo;
use crate::model::node::capacity::{self, Usage};
use crate::model::node::partition::{self, NodeSummary, VirtualNodeSpec};
use crate::model::pod::foreign::ForeignPod;
use crate::model::pod::info::PodInfo;
use crate::model::pod::membership::Parent;
use crate::model::usage::ineffective_limit;
use crate::model::usage::limits_on;
use crate::ties::plan::Tie;

#[derive(Default)]
pub struct Snapshot {
    pub now: Timestamp,
    /// Every unfinished pod at home, in the order of their keys.
    pub pods: Vec<Arc<PodInfo>>,
    pub home_nodes: Vec<Arc<NodeSummary>>,
    pub peers: Vec<PeerInfo>,
    /// One for the namespace of each pod.
    pub namespaces: HashMap<String, NamespaceRules>,
    pub operator_namespace: String,
    /// Where the data of each unbound pod's claims is. One that does not exist is absent.
    pub claims: BTreeMap<Key, Location>,
    /// The resource claims of each pod that has any, by its UID, if they all exist.
    pub device_claims: HashMap<Box<str>, Vec<Arc<Claim>>>,
    pub home_devices: Devices,
    /// By UID, for the pods that are kept off any peer.
    pub ties: HashMap<Box<str>, PeerTies>,
    /// What the parents of unbound members state. One that cannot be read is absent.
    pub sizes: BTreeMap<Parent, u64>,
    /// The workloads, by namespace and name, whose pod a virtual node has lately handed back, each with that node.
    pub hand_backs: Vec<(Key, Box<str>)>,
    /// The UIDs of the pods whose last change failed. They are left alone, so that they cannot fill every batch.
    pub paused: HashSet<Box<str>>,
    pub returns: Returns,
    /// The decision stops once it has this many changes, so that no offer ages while it waits to be written.
    pub most_changes: usize,
}

/// One for each of the snapshot's peers.
pub type PeerTies = Arc<[Option<Tie>]>;

impl Snapshot {
    /// What keeps the pod off the peer with this index. A pod that no strategy places has no ties.
    pub(super) fn tie(&self, pod: &PodInfo, peer: usize) -> Option<&Tie> {
        let tie = self.ties.get(&pod.uid)?[peer].as_ref();
        tie.filter(|_| !pod.places_itself && self.rules_for(pod).selects(pod))
    }

    pub(super) fn rules_for(&self, pod: &PodInfo) -> &NamespaceRules {
        static UNKNOWN: LazyLock<NamespaceRules> = LazyLock::new(NamespaceRules::default);
        self.namespaces.get(&pod.key.namespace).unwrap_or(&UNKNOWN)
    }

    pub(super) fn resident<'a>(&'a self, pod: &'a Arc<PodInfo>) -> Resident<'a> {
        let claims = pod.has_device_claims().then(|| self.device_claims.get(&pod.uid)).flatten();
        Resident { namespace: &self.rules_for(pod).namespace, pod, claims: claims.map_or(&[], Vec::as_slice) }
    }

    /// The index of a virtual node's peer, and its own among that peer's.
    pub(super) fn locate(&self, node: &str) -> Option<(usize, usize)> {
        let name = partition::peer_in_name(node)?;
        let peer = self.peers.iter().position(|peer| peer.name() == name)?;
        Some((peer, self.peers[peer].nodes.iter().position(|own| own.spec.name == node)?))
    }
}

pub struct PeerInfo {
    pub resource: Arc<ForeignCluster>,
    pub nodes: Vec<VirtualNodeInfo>,
    pub sight: Sight,
}

impl PeerInfo {
    pub fn name(&self) -> &str {
        self.resource.metadata.name()
    }
}

/// What the watches of its session show of a peer.
pub enum Sight {
    /// The watches have just begun.
    Reading,
    Failing(String),
    Read {
        nodes: Vec<Arc<NodeSummary>>,
        /// What pods other than ours request.
        others: Arc<Usage>,
        /// Our pods that take room on a node.
        ours: Vec<Arc<ForeignPod>>,
        /// `None` if the account may not see them.
        devices: Option<Box<Devices>>,
    },
}

pub struct VirtualNodeInfo {
    pub spec: VirtualNodeSpec,
    /// Its labels, taints and state at home.
    pub summary: NodeSummary,
    /// Someone has given it a hostname label, so home's scheduler takes it for one host.
    pub is_host: bool,
    /// A node such as the peer's autoscaler would add.
    pub promised: Option<NodeSummary>,
}

impl VirtualNodeInfo {
    pub fn new(spec: VirtualNodeSpec, summary: NodeSummary, is_host: bool) -> Self {
        let promised = spec.autoscaling.as_ref().map(|autoscaling| NodeSummary {
            labels: summary.labels.clone().into_iter().chain(spec.selector.clone()).collect(),
            allocatable: capacity::stated(&autoscaling.node_capacity),
            schedulable: true,
            ..NodeSummary::default()
        });
        Self { spec, summary, is_host, promised }
    }
}

/// A namespace, and the rules for its pods.
#[derive(Default)]
pub struct NamespaceRules {
    pub namespace: Arc<NamespaceInfo>,
    /// `None` also while it is being deleted.
    pub offloading: Option<Arc<NamespaceOffloading>>,
    access: OnceLock<Vec<Access>>,
}

/// Whether a namespace's pods can go to a peer.
pub(super) enum Access {
    Open,
    /// The namespace is about to be set up there.
    Pending,
    Closed(String),
    Unselected(Cause),
}

impl NamespaceRules {
    pub fn new(namespace: Arc<NamespaceInfo>, offloading: Option<Arc<NamespaceOffloading>>) -> Self {
        let offloading = offloading.filter(|offloading| !offloading.metadata.is_deleting());
        Self { namespace, offloading, access: OnceLock::new() }
    }

    pub(super) fn spec(&self) -> &OffloadingSpec {
        static DEFAULT: LazyLock<OffloadingSpec> = LazyLock::new(OffloadingSpec::default);
        self.offloading.as_ref().map_or(&DEFAULT, |offloading| &offloading.spec)
    }

    /// Whether the namespace's strategy places this pod.
    pub(super) fn selects(&self, pod: &PodInfo) -> bool {
        let selector = self.spec().pod_selector.as_ref();
        selector.is_none() || crate::k8s::selector::selects(selector, pod.labels())
    }

    pub(super) fn limits(&self, peer: &str) -> Option<Resources> {
        limits_on(self.spec(), peer)
    }

    /// One for each of the snapshot's peers. For a namespace that is not offloaded, it is what would hold if it were.
    pub(super) fn access(&self, snapshot: &Snapshot) -> &[Access] {
        self.access.get_or_init(|| snapshot.peers.iter().map(|peer| self.access_to(peer, snapshot)).collect())
    }

    fn access_to(&self, peer: &PeerInfo, snapshot: &Snapshot) -> Access {
        let default = NamespaceOffloading::new(keys::OFFLOADING_NAME, OffloadingSpec::default());
        let offloading = self.offloading.as_deref().unwrap_or(&default);
        if let Some(refusal) = crate::model::namespace::refusal(
            offloading,
            &self.namespace.labels,
            &peer.resource,
            &snapshot.operator_namespace,
        ) {
            return Access::Unselected(refusal);
        }
        let exists = |name: &str| snapshot.peers.iter().any(|peer| peer.name() == name);
        if let Some(mistake) = ineffective_limit(&offloading.spec, peer.name(), &exists) {
            return Access::Closed(mistake.message.trim_end_matches('.').to_owned());
        }
        let conditions = peer.resource.status.as_ref().map_or(&[][..], |status| &status.conditions);
        let down = condition::find(conditions, condition::CONNECTED).filter(|connected| connected.status != "True");
        match (offloading.peer_status(peer.name()), &peer.sight) {
            _ if let Some(down) = down => Access::Closed(format!("not ready. {}", down.message.trim_end_matches('.'))),
            (_, Sight::Failing(why)) => Access::Closed(why.clone()),
            (Some(status), _) if status.ready => Access::Open,
            (Some(status), _) if status.reason != Reason::Pending => {
                Access::Closed(status.message.trim_end_matches('.').to_owned())
            }
            _ if self.offloading.is_none() => Access::Open,
            _ => Access::Pending,
        }
    }
}
