//! The decider's own view of each peer's nodes and pods. It only reads, with the credential that the peer's session keeps.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::OptionFuture;
use k8s_openapi::api::core::v1::{Node, Pod, Secret};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::Trigger;
use super::plan::snapshot::{PeerPod, Sight};
use crate::account::credential;
use crate::account::rights::{DEVICES_FLAG, READ_PODS_FLAG};
use crate::api::ForeignCluster;
use crate::cluster::{CACHE_LIMIT, EXCESS_PAUSE, Home, Peer, RUNNING_PODS};
use crate::devices::Inventory;
use crate::k8s::budget::Budget;
use crate::k8s::informer::Informers;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::problems::Problem;
use crate::k8s::{Cluster, Handlers, Side, Store, WorkQueue};
use crate::nodes::plan::partition::{self, NodeSummary};
use crate::ownership::plan::peer_selector;
use crate::peering::credentials;

/// How long pods wait for a peer that has not been read yet, before they go to others.
const FIRST_READING: Duration = Duration::from_secs(10);

/// What a watch was started for. With any other, it starts over.
#[derive(PartialEq)]
struct Subject {
    uid: String,
    cluster_id: Option<String>,
    home_id: String,
    pods: PodView,
    reads_devices: bool,
}

/// Which of a peer's pods are counted against its nodes.
#[derive(PartialEq)]
enum PodView {
    All,
    /// The credential may read no others.
    Ours,
    /// All capacity is fixed.
    None,
}

impl Subject {
    fn of(home: &Home, peer: &ForeignCluster) -> Self {
        let is_granted = |flag| peer.status.iter().flat_map(|status| &status.granted_terms).any(|own| own == flag);
        let pods = if partition::node_specs("", &peer.spec).iter().all(partition::VirtualNodeSpec::is_fixed) {
            PodView::None
        } else if is_granted(READ_PODS_FLAG) {
            PodView::All
        } else {
            PodView::Ours
        };
        Self {
            uid: peer.metadata.uid().to_owned(),
            cluster_id: peer.status.as_ref().and_then(|status| status.cluster_id.clone()),
            home_id: Peer::recorded_home_id(peer).unwrap_or(&home.settings.id).to_owned(),
            pods,
            reads_devices: is_granted(DEVICES_FLAG),
        }
    }
}

struct View {
    subject: Subject,
    began: Instant,
    api: Cluster,
    informers: Informers,
    budget: Arc<Budget>,
    nodes: Store<NodeSummary>,
    pods: Store<PeerPod>,
    devices: Inventory,
}

#[derive(Default)]
pub(super) struct PeerWatches(Mutex<HashMap<String, WatchedView>>);

type WatchedView = (Arc<View>, AbortOnDropHandle<()>);

impl PeerWatches {
    /// Keeps a watch on each ForeignCluster's peer.
    pub fn follow(&self, home: &Arc<Home>, trigger: &Arc<Trigger>) {
        let mut watches = self.0.lock();
        watches.retain(|name, (view, _)| {
            let Some(peer) = home.foreign_clusters.get(&Key::global(name)) else {
                crate::k8s::metrics::forget_peer(name);
                return false;
            };
            Subject::of(home, &peer) == view.subject
                && !(view.budget.was_exceeded() && view.began.elapsed() > EXCESS_PAUSE)
        });
        for (Key { name, .. }, peer) in home.foreign_clusters.entries(None) {
            watches.entry(name.clone()).or_insert_with(|| {
                let (api, budget) = (Cluster::unconfigured(Side::Peer).for_peer(&name), Budget::of(CACHE_LIMIT));
                let (nodes, pods, informers) = (Store::within(&budget), Store::within(&budget), Informers::new(&api));
                let view = Arc::new(View {
                    subject: Subject::of(home, &peer),
                    began: Instant::now(),
                    api,
                    informers,
                    devices: Inventory::within(&budget),
                    budget,
                    nodes,
                    pods,
                });
                let task = tokio::spawn(view.clone().watch(home.clone(), trigger.clone()));
                (view, AbortOnDropHandle::new(task))
            });
        }
    }

    pub fn sight(&self, peer: &str) -> Sight {
        let Some(view) = self.0.lock().get(peer).map(|(view, _)| view.clone()) else { return Sight::Reading };
        let is_listed = view.nodes.is_listed("")
            && (view.subject.pods != PodView::All || view.pods.is_listed(""))
            && (!view.subject.reads_devices || view.devices.is_listed());
        if let Some(stale) = view.informers.problems.stale_everywhere::<Problem>() {
            Sight::Failing(stale.message.trim_end_matches('.').to_owned())
        } else if view.budget.was_exceeded() {
            Sight::Failing("has too many objects to keep in view".to_owned())
        } else if is_listed {
            let is_ours = |pod: &Arc<PeerPod>| {
                pod.owner.as_ref().is_some_and(|owner| *owner[0] == *view.subject.home_id && *owner[1] == *peer)
            };
            let (ours, others) = view.pods.values().into_iter().partition(is_ours);
            let devices = view.devices.devices();
            let nodes = devices.with_extended_resources(view.nodes.values());
            Sight::Read { nodes, others, ours, devices: view.subject.reads_devices.then(|| Box::new(devices)) }
        } else if view.began.elapsed() < FIRST_READING {
            Sight::Reading
        } else {
            Sight::Failing("its nodes and pods have not been read yet".to_owned())
        }
    }
}

impl View {
    async fn watch(self: Arc<Self>, home: Arc<Home>, trigger: Arc<Trigger>) {
        let _on_room = Handlers::of(&trigger)
            .on(&self.nodes.changes, |trigger, change| {
                if change.old != change.new {
                    trigger.room_changed();
                }
            })
            .on(&self.pods.changes, |trigger, change| {
                if change.old != change.new {
                    trigger.room_changed();
                }
            })
            .on(&self.informers.problems.changes, |trigger, _| trigger.room_changed());
        let _on_devices = self.devices.on_change(Handlers::of(&trigger), Trigger::room_changed);
        let (peer, renewals) = (self.api.peer(), Arc::new(WorkQueue::new("", "placement-credentials")));
        let secret = Key::new(&home.settings.namespace, credential::kept_secret(peer));
        let _on_secret = Handlers::of(&renewals).on(&home.sources.of::<Secret>().changes, move |renewals, change| {
            renewals.extend((change.key == secret).then_some(()));
        });
        renewals.add(());
        let is_configured = tokio_util::sync::CancellationToken::new();
        let renew = renewals.run(1, |()| async {
            let Some(credential) = credentials::kept(&home, &self.subject.home_id, peer).await? else {
                return Ok(None);
            };
            if credentials::configure(&self.api, &credential).await.is_err() {
                return Ok(Some(FIRST_READING));
            }
            is_configured.cancel();
            Ok(None)
        });
        let read = async {
            is_configured.cancelled().await;
            let pods = async {
                match self.subject.pods {
                    PodView::All => self.informers.of::<Pod>().fields(RUNNING_PODS).fill(&self.pods).await,
                    PodView::Ours => self.watch_our_pods(&home).await,
                    PodView::None => {}
                }
            };
            let listed = [self.nodes.listed("").boxed(), self.pods.listed("").boxed(), self.devices.listed().boxed()];
            let devices = OptionFuture::from(self.subject.reads_devices.then(|| self.devices.watch(&self.informers)));
            let announce = futures::future::join_all(listed.map(|listed| listed.map(|()| trigger.room_changed())));
            tokio::join!(self.informers.of::<Node>().fill(&self.nodes), pods, devices, announce);
        };
        let give_up = tokio::time::sleep(FIRST_READING).map(|()| trigger.room_changed());
        tokio::join!(renew, read, give_up);
    }

    /// Keeps a watch on each foreign namespace. Until it lists, a pod counts on the node that placement meant for it.
    async fn watch_our_pods(self: &Arc<Self>, home: &Home) {
        let peer = self.api.peer();
        let changed = Arc::new(Notify::new());
        let _handlers = Handlers::of(&changed).on(&home.offloadings.changes, |changed, _| changed.notify_one());
        let ours = self.informers.of::<Pod>().fields(RUNNING_PODS).labels(&peer_selector(&self.subject.home_id, peer));
        let mut watches = HashMap::new();
        loop {
            let recorded = home.offloadings.select(|_, offloading| {
                offloading.peer_status(peer).filter(|status| status.ready)?.foreign_namespace.clone()
            });
            let namespaces: HashSet<_> = recorded.into_iter().collect();
            watches.retain(|namespace, _| namespaces.contains(namespace));
            for namespace in namespaces {
                watches.entry(namespace).or_insert_with_key(|namespace| {
                    let informer = ours.clone().namespace(namespace).filed_under(namespace);
                    let view = self.clone();
                    AbortOnDropHandle::new(tokio::spawn(async move { informer.fill(&view.pods).await }))
                });
            }
            changed.notified().await;
        }
    }
}
