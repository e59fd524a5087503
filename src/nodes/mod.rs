//! Keeps one peer's virtual nodes registered and up to date, and runs each one's heartbeat and kubelet port.

mod heartbeat;
pub mod plan;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod};
use parking_lot::Mutex;
use plan::{Wanted, capacity};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::account::rights::READ_PODS_FLAG;
use crate::api::condition;
use crate::api::condition::{Cause, ConditionStatus};
use crate::api::reason::Reason;
use crate::cluster::{Config, ForeignObjects, Home, Peer, PeerNodes};
use crate::k8s::names::enumerate;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::rate_limiter::RateLimiter;
use crate::k8s::{Cluster, Error, Failure, Handlers, RequeueAfter, Store, WorkQueue};
use crate::kubelet::{self, Kubelet};
use crate::nodes::plan::partition::VirtualNodeSpec;
use crate::peering::health::Connection;
use crate::pods::plan::home::HomePod;
use crate::pods::plan::record::was_started;
use crate::tunnel::plan::LinkReport;

/// A busy peer's free capacity changes all the time; home's scheduler does not need each step.
const WRITE_SPACING: Duration = Duration::from_millis(500);
const WRITE_BURST: u32 = 10;
const DRAIN_RECHECK: Duration = Duration::from_secs(1);
const RECHECK: Duration = Duration::from_mins(1);
const WORKERS: usize = 16;

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_nodes: Arc<PeerNodes>,
    pub home_pods: Arc<Store<HomePod>>,
    pub foreign: Arc<ForeignObjects>,
    pub kubelet: Arc<Kubelet>,
    pub kubelet_backend: Arc<kubelet::Backend>,
    pub connection: Arc<Connection>,
    pub tunnel: Arc<Mutex<Option<LinkReport>>>,
}

struct Controller {
    cx: Arc<Context>,
    queue: WorkQueue<String>,
    running: Mutex<HashMap<String, Arc<Running>>>,
    outcomes: Mutex<BTreeMap<String, Outcome>>,
}

/// The generation of a node's last pass, and why home refused the node, if it did.
type Outcome = (Option<i64>, Option<String>);

/// What a virtual node has for as long as the config names it.
struct Running {
    port: u16,
    limiter: RateLimiter,
    _task: AbortOnDropHandle<()>,
}

impl Context {
    pub async fn run(self) {
        let queue = WorkQueue::new(&self.peer.name, "nodes");
        let this =
            Arc::new(Controller { cx: Arc::new(self), queue, running: Mutex::default(), outcomes: Mutex::default() });
        let Self { home, peer, peer_nodes, .. } = &*this.cx;
        let _handlers = Handlers::of(&this)
            .on(&home.nodes.changes, |this, change| {
                this.queue.extend(this.cx.peer.config().node(&change.key.name).map(|node| node.name.clone()));
                let [old, new] = [&change.old, &change.new].map(|node| plan::platform::Platform::of(node.as_deref()));
                this.resync_if(old != new);
            })
            .on(&peer_nodes.nodes.changes, |this, change| this.resync_if(change.old != change.new))
            .on(&peer_nodes.other_pods.changes, |this, change| this.resync_if(change.old != change.new))
            .on(&peer_nodes.listings, |this, ()| this.resync_if(true));
        let _on_devices = peer_nodes.devices.on_change(Handlers::of(&this), |this| this.resync_if(true));
        let follow = async {
            let (mut state, mut config) = (peer.state.subscribe(), peer.config.subscribe());
            loop {
                this.resync_if(true);
                tokio::select! {
                    _ = state.changed() => {}
                    _ = config.changed() => this.queue.extend(this.running.lock().keys().cloned()),
                }
            }
        };
        tokio::join!(this.queue.run(WORKERS, |name| this.reconcile(name)), follow);
    }
}

impl Controller {
    fn resync_if(&self, is_due: bool) {
        if is_due {
            self.queue.extend(self.cx.peer.config().nodes.iter().map(|node| node.name.clone()));
        }
    }

    async fn reconcile(&self, name: String) -> Result<RequeueAfter, Error> {
        if self.cx.peer.config().node(&name).is_none() {
            self.running.lock().remove(&name);
            self.outcomes.lock().remove(&name);
            return Ok(None);
        }
        let running = self.start(&name).await?;
        running.limiter.acquire().await;
        let config = self.cx.peer.config();
        let Some(spec) = config.node(&name) else { return Ok(Some(Duration::ZERO)) };
        let outcome = self.write(&config, spec, running.port).await;
        let mut outcomes = self.outcomes.lock();
        let (generation, refusal) = outcomes.entry(name.clone()).or_default();
        *generation = config.generation();
        match &outcome {
            Err(error) if error.is_refusal() => *refusal = Some(format!("Node {name}: {}", error.failure)),
            Err(_) => {}
            Ok(_) => *refusal = None,
        }
        let seen =
            |node: &VirtualNodeSpec| outcomes.get(&node.name).is_some_and(|(seen, _)| *seen == config.generation());
        if config.nodes.iter().all(seen) {
            let refusals: Vec<_> = outcomes.values().filter_map(|(_, refusal)| refusal.as_ref()).collect();
            self.cx.peer.set_condition(condition::NODES_READY, self.readiness(&config, &refusals), &config);
        }
        outcome
    }

    async fn start(&self, name: &str) -> Result<Arc<Running>, Error> {
        if let Some(running) = self.running.lock().get(name) {
            return Ok(running.clone());
        }
        let advertised = self.live(name).as_ref().and_then(plan::kubelet_port);
        let (listener, port) = self.cx.kubelet.listen(advertised).await.map_err(|error| {
            Failure::Unreachable(format!("cannot listen for the kubelet API: {error}; check --kubelet-port"))
        })?;
        let (cx, node) = (self.cx.clone(), name.to_owned());
        let tasks = async move {
            tokio::join!(cx.kubelet.serve(listener, port, &cx.kubelet_backend, &node), heartbeat::run(&cx, &node));
        };
        let (limiter, task) = (RateLimiter::new(WRITE_SPACING, WRITE_BURST), tokio::spawn(tasks.in_current_span()));
        let running = Arc::new(Running { port, limiter, _task: AbortOnDropHandle::new(task) });
        self.running.lock().insert(name.to_owned(), running.clone());
        Ok(running)
    }

    fn readiness(&self, config: &Config, refusals: &[&String]) -> ConditionStatus {
        let Context { home, peer, .. } = &*self.cx;
        let wanted: Vec<_> = config.nodes.iter().filter(|node| !node.retired).map(|node| &node.name).collect();
        let taken: Vec<_> = wanted.iter().filter(|name| home.is_name_taken(&peer.name, name)).collect();
        if !taken.is_empty() {
            let fix = "Remove it, or give the ForeignCluster another name.";
            Err(Cause::new(
                Reason::NodeNameTaken,
                format!("A node that is not ours is named {}. {fix}", enumerate(taken)),
            ))
        } else if let Some(resource) = config.nodes.iter().find_map(capacity::uncountable) {
            let fix = "Use at most 1e24, in at most 30 digits.";
            Err(Cause::new(
                Reason::CapacityTooLarge,
                format!("The stated capacity of {resource} cannot be counted. {fix}"),
            ))
        } else if !refusals.is_empty() {
            Err(Cause::new(Reason::NodeRefused, enumerate(refusals)))
        } else if wanted.iter().all(|name| home.nodes.get(&Key::global(*name)).is_some()) {
            Ok(Cause::new(Reason::Registered, format!("Shown as {}.", enumerate(&wanted))))
        } else {
            Err(Cause::new(Reason::Registering, "The virtual nodes appear once the peer has been read."))
        }
    }

    fn live(&self, name: &str) -> Option<Node> {
        Some(self.cx.home.nodes.get(&Key::global(name))?.of_peer(&self.cx.peer.name)?.object.open())
    }

    async fn write(&self, config: &Config, spec: &VirtualNodeSpec, port: u16) -> Result<RequeueAfter, Error> {
        let Context { home, peer, home_api, peer_nodes, home_pods, .. } = &*self.cx;
        let state = peer.state.borrow().clone();
        let Some(health) = state.health() else { return Ok(None) };
        let (nodes, existing) = (home_api.all::<Node>(), self.live(&spec.name));
        if spec.retired && self.is_drained(&spec.name) {
            return self.remove(&spec.name, existing).await.map(|()| Some(DRAIN_RECHECK));
        }
        let counts_others = !spec.is_fixed() && peer.is_granted(READ_PODS_FLAG);
        let is_read =
            !spec.retired && peer_nodes.nodes.is_listed("") && (!counts_others || peer_nodes.other_pods.is_listed(""));
        let backing = is_read.then(|| {
            let (real, others) = (
                peer_nodes.devices.devices().with_extended_resources(peer_nodes.nodes.values()),
                peer_nodes.usage_of_others(),
            );
            let real = || real.iter().map(Arc::as_ref);
            plan::Backing {
                labels: plan::inherited_labels(
                    spec,
                    real(),
                    existing.as_ref().and_then(|node| node.metadata.labels.as_ref()),
                ),
                allocatable: capacity::allocatable(spec, real(), &others),
                has_real_room: capacity::has_real_room(spec, real(), &others),
                features: plan::shared_features(spec, real()),
            }
        });
        let wanted = Wanted {
            peer: &peer.name,
            peer_uid: &peer.uid,
            node_spec: spec,
            suspended: config.spec().suspend,
            has_notice: state.notice.is_some(),
            is_refusing: matches!(state.condition(condition::SCHEDULABLE), Some(Err(why)) if plan::is_refusal(why)),
            health,
            backing,
            platform: home.platform(),
            kubelet: (home.settings.address, port).into(),
            version: state.identity.as_ref().map(|identity| identity.version.as_str()),
        };
        let has_pods = || home_pods.values().iter().any(|pod| *pod.node == spec.name);
        let written = match existing {
            Some(old) => {
                let respecified = nodes.change(None, &old, &wanted.with_spec(&old)).await?;
                let old = respecified.as_ref().map_or(Ok(old), |node| nodes.parse(node))?;
                nodes.change(Some("status"), &old, &wanted.with_status(&old, Timestamp::now())).await?.or(respecified)
            }
            // Home deletes the pods of a missing node, so one that has pods comes back even while the peer is down.
            None if home.nodes.get(&Key::global(&spec.name)).is_none() && (is_read || has_pods()) => {
                Some(nodes.create(&wanted.with_status(&wanted.with_spec(&Node::default()), Timestamp::now())).await?)
            }
            None => None,
        };
        home.nodes.note("", written);
        Ok(Some(if spec.retired { DRAIN_RECHECK } else { RECHECK }))
    }

    fn pods_on(&self, node: &str) -> Vec<(Key, Arc<HomePod>)> {
        self.cx.home_pods.select(|key, pod| (*pod.node == *node).then(|| (key.clone(), pod.clone())))
    }

    fn is_drained(&self, node: &str) -> bool {
        let is_abroad = |(key, pod): &(Key, Arc<HomePod>)| {
            !pod.phase.is_final() && (!self.cx.foreign.pods_of(key).is_empty() || was_started(&pod.object.open()))
        };
        self.cx.home_pods.is_listed(node) && !self.pods_on(node).iter().any(is_abroad)
    }

    /// The node goes first, so that nothing more is bound to it. Its remaining pods are finished or never started.
    async fn remove(&self, name: &str, node: Option<Node>) -> Result<(), Error> {
        if let Some(node) = node {
            self.cx.home_api.all::<Node>().delete(name, node.metadata.uid(), "it is retired and drained").await?;
        }
        for (key, pod) in self.pods_on(name).iter().filter(|(_, pod)| !pod.is_deleting()) {
            let pods = self.cx.home_api.namespaced::<Pod>(&key.namespace);
            pods.delete(&key.name, pod.uid(), "its virtual node is removed").await?;
        }
        Ok(())
    }
}
