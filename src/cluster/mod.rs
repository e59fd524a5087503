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

pub use any_store::{Shelf, kind_of};
pub use home::{Home, Settings};

use crate::account::Terms;
use crate::account::credential::Credential;
use crate::api::condition::{self, Finding, Verdict};
use crate::api::{ForeignCluster, ForeignClusterSpec, keys};
use crate::k8s::budget::Budget;
use crate::k8s::contention::Contention;
use crate::k8s::events::Recorder;
use crate::k8s::informer::Feeds;
use crate::k8s::object::{Key, Packed, Stub};
use crate::k8s::problems::Troubles;
use crate::k8s::signal::Signal;
use crate::k8s::ttl_set::Recent;
use crate::k8s::{Cache, Cluster, Error, kind};
use crate::namespaces;
use crate::namespaces::plan::Admission;
use crate::network::plan::Addressing;
use crate::nodes::plan::capacity::{self, Occupant, Usage};
use crate::nodes::plan::partition::{RealNode, Shape};
use crate::ownership::plan::Owner;
use crate::pods::plan::foreign::{ForeignPod, name_prefix};
use crate::pods::plan::home::HomePod;
use crate::pods::plan::record::Record;
use crate::pods::plan::replica_set::Carrier;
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
    pub verdicts: BTreeMap<&'static str, Verdict>,
    pub addressing: Option<Arc<Addressing>>,
}

impl State {
    /// `None` until the first probe has ended.
    pub fn health(&self) -> Option<&Verdict> {
        self.verdicts.get(condition::CONNECTED)
    }

    pub fn is_up(&self) -> bool {
        self.health().is_some_and(Result::is_ok)
    }
}

/// Our objects on the peer, keyed by their *home* namespace.
pub struct Ours {
    pub pods: Cache<ForeignPod>,
    pub carriers: Cache<Carrier>,
    pub claims: Cache<Stub>,
    pub secrets: Cache<Stub>,
    pub config_maps: Cache<Stub>,
    pub services: Cache<Packed>,
    pub slices: Cache<Stub>,
    pub ingresses: Cache<Stub>,
    pub policies: Cache<Stub>,
}

impl Ours {
    fn within(budget: &Arc<Budget>) -> Self {
        Self {
            pods: Cache::within(budget),
            carriers: Cache::within(budget),
            claims: Cache::within(budget),
            secrets: Cache::within(budget),
            config_maps: Cache::within(budget),
            services: Cache::within(budget),
            slices: Cache::within(budget),
            ingresses: Cache::within(budget),
            policies: Cache::within(budget),
        }
    }

    pub fn shelf(&self, kind: Reflected) -> &dyn Shelf {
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
        let record = (pods.len() > 1).then(|| Record::of(&home.packed.open())).flatten();
        pods.into_iter()
            .max_by_key(|pod| (record.as_ref().is_some_and(|record| record.uid == pod.uid()), pod.may_be_running()))
    }
}

/// It lives as long as one generation of its ForeignCluster: a change to the spec makes a new one.
pub struct Peer {
    pub name: String,
    pub resource: Arc<ForeignCluster>,
    pub shapes: Vec<Shape>,
    pub home: Arc<Home>,
    pub home_api: Cluster,
    pub home_feeds: Feeds,
    /// Private, so that features reach the peer's objects only through a link.
    api: Cluster,
    pub feeds: Feeds,
    pub state: watch::Sender<State>,
    pub latency: Mutex<Option<Duration>>,
    pub tunnel: Mutex<Option<LinkReport>>,
    /// The credential in use, which home's gateway needs too.
    pub credential: Mutex<Option<Credential>>,
    /// The port of each virtual node's kubelet API.
    pub ports: HashMap<String, u16>,
    /// Scoped by virtual node.
    pub home_pods: Cache<HomePod>,
    pub nodes: Cache<RealNode>,
    pub occupants: Cache<Occupant>,
    pub ours: Ours,
    /// Shared by every cache of the peer's objects.
    pub budget: Arc<Budget>,
    pub links: bindings::Links,
    pub ledger: sync_status::Ledger,
    pub recorder: Recorder,
    pub contention: Contention,
    /// Asks every feature to look again at one home namespace, or at all.
    pub revisit: Signal<Option<String>>,
    /// The controllers whose pod each virtual node has handed back.
    pub handed_back: Recent<ControllerAndNode>,
}

impl Peer {
    pub fn new(
        home: Arc<Home>,
        resource: Arc<ForeignCluster>,
        shapes: Vec<Shape>,
        ports: HashMap<String, u16>,
        home_api: Cluster,
        api: Cluster,
    ) -> Self {
        let name = resource.metadata.name.clone().unwrap_or_default();
        let budget = Budget::of(CACHE_LIMIT);
        Self {
            home_feeds: Feeds::new(&home_api),
            home_api,
            contention: Contention::default(),
            feeds: Feeds::new(&api),
            state: watch::Sender::default(),
            latency: Mutex::default(),
            tunnel: Mutex::default(),
            credential: Mutex::default(),
            home_pods: Cache::default(),
            nodes: Cache::within(&budget),
            occupants: Cache::within(&budget),
            ours: Ours::within(&budget),
            budget,
            links: bindings::Links::default(),
            ledger: sync_status::Ledger::default(),
            recorder: Recorder::default(),
            revisit: Signal::default(),
            handed_back: Recent::new(SHUNNING),
            name,
            resource,
            shapes,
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

    pub fn link(&self, namespace: &str) -> Option<bindings::Link> {
        Some(bindings::Link::new(self.links.open(namespace)?, self.admission(namespace), self.api.clone()))
    }

    pub fn round_trip(&self) -> Duration {
        self.api.round_trip()
    }

    /// Fails unless the peer serves this group and version.
    pub async fn discover(&self, api_version: &str) -> Result<(), Error> {
        self.api.read(&format!("/apis/{api_version}")).await.map(drop)
    }

    /// Those of every watch that serving this peer depends on.
    pub fn troubles(&self) -> [&Troubles; 3] {
        [&self.feeds, &self.home_feeds, &self.home.feeds].map(|feeds| &*feeds.troubles)
    }

    pub fn is_leaving(&self) -> bool {
        self.resource.metadata.deletion_timestamp.is_some()
    }

    pub fn is_up(&self) -> bool {
        self.state.borrow().is_up() && !self.budget.was_exceeded()
    }

    /// `None` until the first probe has ended.
    pub fn health(&self) -> Option<Verdict> {
        self.excess().map(Err).or_else(|| self.state.borrow().health().cloned())
    }

    pub fn excess(&self) -> Option<Finding> {
        let message = "The peer's objects take more than 192 MiB to keep in view, so nothing is done there. If it is that large, set spec.capacity.fixed, which needs no view of its other pods.";
        self.budget.was_exceeded().then(|| Finding::new("PeerTooLarge", message))
    }

    /// Whether a node that is not this peer's has the name.
    pub fn is_name_taken(&self, node: &str) -> bool {
        self.home.nodes.get(&Key::global(node)).is_some_and(|node| node.of_peer(&self.name).is_none())
    }

    pub fn shape(&self, node: &str) -> Option<&Shape> {
        self.shapes.iter().find(|shape| shape.name == node)
    }

    /// Free capacity is found from the peer's pods, unless all capacity is fixed.
    pub fn reads_all_pods(&self) -> bool {
        self.shapes.iter().any(|shape| !shape.is_fixed() && !shape.retired)
    }

    /// What pods other than ours request on each of the peer's nodes.
    pub fn usage_of_others(&self) -> Usage {
        let mut usage = Usage::default();
        self.occupants.values().iter().for_each(|occupant| usage.add(occupant));
        usage
    }

    /// The selector of each watch on `occupants`, which is also its scope.
    pub fn occupant_scopes(&self) -> [String; 2] {
        capacity::selectors_of_others(&self.home.settings.id, &self.name)
    }

    pub fn are_occupants_listed(&self) -> bool {
        self.occupant_scopes().iter().all(|scope| self.occupants.is_listed(scope))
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

    /// Tells whether the verdict is new.
    pub fn judge(&self, condition: &'static str, verdict: Verdict) -> bool {
        self.state.send_if_modified(|state| state.verdicts.insert(condition, verdict.clone()) != Some(verdict))
    }

    pub async fn until(&self, test: impl Fn(&State) -> bool) {
        // The sender is ours, so it cannot have gone.
        self.state.subscribe().wait_for(test).await.ok();
    }

    pub async fn home_pods_listed(&self) {
        for shape in &self.shapes {
            self.home_pods.listed(&shape.name).await;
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
