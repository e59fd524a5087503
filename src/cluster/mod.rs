//! One peer's identity, clients and caches, which its features share.

mod any_store;
pub mod bindings;
mod home;
pub mod sync_status;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

pub use any_store::{AnyStore, kind_of};
pub use home::{Home, Settings};

use crate::account::Terms;
use crate::account::credential::Credential;
use crate::api::condition::{self, Cause, ConditionStatus};
use crate::api::{ForeignCluster, ForeignClusterSpec, keys};
use crate::k8s::budget::Budget;
use crate::k8s::contention::Contention;
use crate::k8s::events::Recorder;
use crate::k8s::informer::Informers;
use crate::k8s::object::{Key, PartialMetadata, Serialized};
use crate::k8s::problems::Problems;
use crate::k8s::signal::Signal;
use crate::k8s::ttl_set::TtlSet;
use crate::k8s::{Cluster, Error, Store, kind};
use crate::namespaces;
use crate::namespaces::plan::Admission;
use crate::network::plan::Addressing;
use crate::nodes::plan::capacity::{self, OtherPod, Usage};
use crate::nodes::plan::partition::{RealNode, VirtualNodeSpec};
use crate::ownership::plan::Owner;
use crate::pods::plan::foreign::{ForeignPod, name_prefix};
use crate::pods::plan::home::HomePod;
use crate::pods::plan::record::Record;
use crate::pods::plan::replica_set::ReplicaSet;
use crate::reflection::plan::Reflected;
use crate::tunnel::plan::LinkReport;

const CACHE_LIMIT: usize = 192 << 20;
/// How long a virtual node gets no more pods of a controller whose pod it handed back.
const SHUNNING: Duration = Duration::from_secs(600);

type ControllerAndNode = (Box<str>, Box<str>);

/// Who answers at the peer's address.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub cluster_id: String,
    pub version: String,
    pub terms: Option<Terms>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// Kept while the peer is down.
    pub identity: Option<Identity>,
    /// The ForeignCluster's conditions, as far as they are known.
    pub conditions: BTreeMap<&'static str, ConditionStatus>,
    pub addressing: Option<Arc<Addressing>>,
}

impl State {
    /// `None` until the first probe has ended.
    pub fn health(&self) -> Option<&ConditionStatus> {
        self.conditions.get(condition::CONNECTED)
    }

    pub fn is_up(&self) -> bool {
        self.health().is_some_and(Result::is_ok)
    }
}

/// Our objects on the peer, keyed by their *home* namespace.
pub struct Ours {
    pub pods: Store<ForeignPod>,
    pub replica_sets: Store<ReplicaSet>,
    pub claims: Store<PartialMetadata>,
    pub secrets: Store<PartialMetadata>,
    pub config_maps: Store<PartialMetadata>,
    pub services: Store<Serialized>,
    pub slices: Store<PartialMetadata>,
    pub ingresses: Store<PartialMetadata>,
    pub policies: Store<PartialMetadata>,
}

impl Ours {
    fn within(budget: &Arc<Budget>) -> Self {
        Self {
            pods: Store::within(budget),
            replica_sets: Store::within(budget),
            claims: Store::within(budget),
            secrets: Store::within(budget),
            config_maps: Store::within(budget),
            services: Store::within(budget),
            slices: Store::within(budget),
            ingresses: Store::within(budget),
            policies: Store::within(budget),
        }
    }

    pub fn store(&self, kind: Reflected) -> &dyn AnyStore {
        match kind {
            Reflected::Secret => &self.secrets,
            Reflected::ConfigMap => &self.config_maps,
            Reflected::Service => &self.services,
            Reflected::Slice => &self.slices,
            Reflected::Ingress => &self.ingresses,
            Reflected::Policy => &self.policies,
        }
    }

    /// The foreign pods of every home pod that has had this name.
    pub fn pods_of(&self, home: &Key) -> Vec<Arc<ForeignPod>> {
        let near = self.pods.under(&home.namespace, name_prefix(&home.name));
        near.into_iter().map(|(_, pod)| pod).filter(|pod| pod.home_name() == home.name).collect()
    }

    /// The foreign pod whose status the home pod shows.
    pub fn current_pod(&self, key: &Key, home: &HomePod) -> Option<Arc<ForeignPod>> {
        let mut pods = self.pods_of(key);
        pods.retain(|pod| pod.source() == home.uid());
        let record = (pods.len() > 1).then(|| Record::of(&home.object.open())).flatten();
        pods.into_iter()
            .max_by_key(|pod| (record.as_ref().is_some_and(|record| record.uid == pod.uid()), pod.may_be_running()))
    }
}

/// It lives as long as one generation of its ForeignCluster: a change to the spec makes a new one.
pub struct Peer {
    pub name: String,
    pub resource: Arc<ForeignCluster>,
    pub node_specs: Vec<VirtualNodeSpec>,
    pub home: Arc<Home>,
    pub home_api: Cluster,
    pub home_informers: Informers,
    /// Private, so that features reach the peer's objects only through a binding.
    api: Cluster,
    pub informers: Informers,
    pub state: watch::Sender<State>,
    pub latency: Mutex<Option<Duration>>,
    pub tunnel: Mutex<Option<LinkReport>>,
    /// The credential in use, which home's gateway needs too.
    pub credential: Mutex<Option<Credential>>,
    /// The port of each virtual node's kubelet API.
    pub ports: HashMap<String, u16>,
    /// Scoped by virtual node.
    pub home_pods: Store<HomePod>,
    pub nodes: Store<RealNode>,
    pub other_pods: Store<OtherPod>,
    pub ours: Ours,
    /// Shared by every cache of the peer's objects.
    pub budget: Arc<Budget>,
    pub bindings: bindings::Bindings,
    pub sync_status: sync_status::SyncStatus,
    pub recorder: Recorder,
    pub contention: Contention,
    /// Asks every feature to look again at one home namespace, or at all.
    pub resync: Signal<Option<String>>,
    /// The controllers whose pod each virtual node has handed back.
    pub handed_back: TtlSet<ControllerAndNode>,
}

impl Peer {
    pub fn new(
        home: Arc<Home>,
        resource: Arc<ForeignCluster>,
        node_specs: Vec<VirtualNodeSpec>,
        ports: HashMap<String, u16>,
        home_api: Cluster,
        api: Cluster,
    ) -> Self {
        let name = resource.metadata.name.clone().unwrap_or_default();
        let budget = Budget::of(CACHE_LIMIT);
        Self {
            home_informers: Informers::new(&home_api),
            home_api,
            contention: Contention::default(),
            informers: Informers::new(&api),
            state: watch::Sender::default(),
            latency: Mutex::default(),
            tunnel: Mutex::default(),
            credential: Mutex::default(),
            home_pods: Store::default(),
            nodes: Store::within(&budget),
            other_pods: Store::within(&budget),
            ours: Ours::within(&budget),
            budget,
            bindings: bindings::Bindings::default(),
            sync_status: sync_status::SyncStatus::default(),
            recorder: Recorder::default(),
            resync: Signal::default(),
            handed_back: TtlSet::new(SHUNNING),
            name,
            resource,
            node_specs,
            home,
            api,
            ports,
        }
    }

    pub fn spec(&self) -> &ForeignClusterSpec {
        &self.resource.spec
    }

    /// The ForeignCluster with its present metadata and status.
    pub fn latest(&self) -> Arc<ForeignCluster> {
        self.home.foreign_clusters.get(&Key::global(&self.name)).unwrap_or_else(|| self.resource.clone())
    }

    pub fn admission(&self, namespace: &str) -> Admission {
        let home = &self.home;
        match (home.unreadable_offloading(namespace), home.offloading(namespace)) {
            (Some(why), _) => Admission::Unknown(why),
            (None, None) => Admission::Refused(namespaces::plan::not_offloaded(namespace)),
            (None, Some(_))
                if let Some(why) = home.unreadable_peer(&self.name)
                    && home.unoffloaded_at(namespace).is_none() =>
            {
                Admission::Unknown(why)
            }
            (None, Some(offloading)) => {
                let at_home = home.namespaces.get(&Key::global(namespace));
                let labels = at_home.as_ref().map(|at_home| &at_home.labels);
                namespaces::plan::admission(&offloading, labels, &self.latest(), &home.settings.namespace)
            }
        }
    }

    /// Nothing is evicted or deleted on a cache's word that the namespace has no NamespaceOffloading.
    pub async fn confirms_refusal(&self, namespace: &str) -> Result<bool, Error> {
        if self.home.is_offloaded(namespace) {
            return Ok(matches!(self.admission(namespace), Admission::Refused(_)));
        }
        Ok(self.home_api.of(kind::OFFLOADINGS, namespace).metadata(keys::OFFLOADING_NAME).await?.is_none())
    }

    pub fn binding(&self, namespace: &str) -> Option<bindings::Binding> {
        Some(bindings::Binding::new(self.bindings.open(namespace)?, self.admission(namespace), self.api.clone()))
    }

    pub fn round_trip(&self) -> Duration {
        self.api.round_trip()
    }

    /// Fails unless the peer serves this group and version.
    pub async fn discover(&self, api_version: &str) -> Result<(), Error> {
        self.api.read(&format!("/apis/{api_version}")).await.map(drop)
    }

    /// Those of every watch that serving this peer depends on.
    pub fn problems(&self) -> [&Problems; 3] {
        [&self.informers, &self.home_informers, &self.home.informers].map(|informers| &*informers.problems)
    }

    pub fn is_leaving(&self) -> bool {
        self.resource.metadata.deletion_timestamp.is_some()
    }

    pub fn is_up(&self) -> bool {
        self.state.borrow().is_up() && !self.budget.was_exceeded()
    }

    /// `None` until the first probe has ended.
    pub fn health(&self) -> Option<ConditionStatus> {
        self.excess().map(Err).or_else(|| self.state.borrow().health().cloned())
    }

    pub fn excess(&self) -> Option<Cause> {
        let message = "The peer's objects take more than 192 MiB to keep in view, so nothing is done there. If it is that large, set spec.capacity.fixed, which needs no view of its other pods.";
        self.budget.was_exceeded().then(|| Cause::new("PeerTooLarge", message))
    }

    /// Whether a node that is not this peer's has the name.
    pub fn is_name_taken(&self, node: &str) -> bool {
        self.home.nodes.get(&Key::global(node)).is_some_and(|node| node.of_peer(&self.name).is_none())
    }

    pub fn node_spec(&self, node: &str) -> Option<&VirtualNodeSpec> {
        self.node_specs.iter().find(|node_spec| node_spec.name == node)
    }

    /// Free capacity is found from the peer's pods, unless all capacity is fixed.
    pub fn reads_all_pods(&self) -> bool {
        self.node_specs.iter().any(|node_spec| !node_spec.is_fixed() && !node_spec.retired)
    }

    /// What pods other than ours request on each of the peer's nodes.
    pub fn usage_of_others(&self) -> Usage {
        let mut usage = Usage::default();
        self.other_pods.values().iter().for_each(|other_pod| usage.add(other_pod));
        usage
    }

    /// The selector of each watch on `other_pods`, which is also its scope.
    pub fn other_pod_scopes(&self) -> [String; 2] {
        capacity::selectors_of_others(&self.home.settings.id, &self.name)
    }

    pub fn are_other_pods_listed(&self) -> bool {
        self.other_pod_scopes().iter().all(|scope| self.other_pods.is_listed(scope))
    }

    pub fn owner(&self, namespace: &str, foreign_namespace: &str) -> Owner {
        Owner {
            home: self.home.settings.id.clone(),
            peer: self.name.clone(),
            namespace: namespace.to_owned(),
            foreign_namespace: foreign_namespace.to_owned(),
        }
    }

    pub fn terms(&self) -> Option<Terms> {
        self.state.borrow().identity.as_ref()?.terms.clone()
    }

    /// The scoped account in use, which the tenant label of our namespaces names.
    pub fn tenant(&self) -> Option<String> {
        Some(self.state.borrow().identity.as_ref()?.terms.as_ref()?.account.clone())
    }

    pub fn addressing(&self) -> Arc<Addressing> {
        self.state.borrow().addressing.clone().unwrap_or_default()
    }

    /// Tells whether the status is new.
    pub fn set_condition(&self, condition: &'static str, condition_status: ConditionStatus) -> bool {
        self.state.send_if_modified(|state| {
            state.conditions.insert(condition, condition_status.clone()) != Some(condition_status)
        })
    }

    pub async fn until(&self, test: impl Fn(&State) -> bool) {
        // The sender is ours, so it cannot have gone.
        self.state.subscribe().wait_for(test).await.ok();
    }

    pub async fn home_pods_listed(&self) {
        for node_spec in &self.node_specs {
            self.home_pods.listed(&node_spec.name).await;
        }
    }
}

/// The peers that this process serves.
#[derive(Default)]
pub struct Peers(RwLock<BTreeMap<String, Arc<Peer>>>);

/// The peer is listed until this is dropped.
pub struct Registration<'a>(&'a Peers, Arc<Peer>);

impl Peers {
    pub fn register(&self, peer: &Arc<Peer>) -> Registration<'_> {
        self.0.write().insert(peer.name.clone(), peer.clone());
        Registration(self, peer.clone())
    }

    /// The peer and the virtual node whose kubelet API has this port.
    pub fn at_port(&self, port: u16) -> Option<(Arc<Peer>, String)> {
        let node_of = |peer: &Peer| Some(peer.ports.iter().find(|(_, own)| **own == port)?.0.clone());
        self.0.read().values().find_map(|peer| node_of(peer).map(|node| (peer.clone(), node)))
    }

    pub fn all(&self) -> Vec<Arc<Peer>> {
        self.0.read().values().cloned().collect()
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.0.0.write().retain(|_, peer| !Arc::ptr_eq(peer, &self.1));
    }
}
