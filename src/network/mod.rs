//! Pod traffic between the clusters: which addresses are published across, and the operator's part in a tunnel.

pub mod link;
pub mod plan;

use std::sync::Arc;

use ipnet::IpNet;
use parking_lot::Mutex;
use plan::{Addressing, Record};
use tokio::sync::Notify;

use crate::api::condition;
use crate::api::condition::ConditionStatus;
use crate::api::foreign_cluster::NetworkMode;
use crate::canary::plan::{Proof, proof};
use crate::cluster::{Config, Home, Peer, PeerNodes};
use crate::k8s::{Cluster, Error, Handlers, Store};
use crate::namespaces::bindings::Bindings;
use crate::peering::health::Connection;
use crate::pods::plan::home::HomePod;
use crate::tunnel::plan::LinkReport;

const RETRY: std::time::Duration = std::time::Duration::from_millis(200);

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_nodes: Arc<PeerNodes>,
    pub home_pods: Arc<Store<HomePod>>,
    pub bindings: Arc<Bindings>,
    pub connection: Arc<Connection>,
    /// Gets the last report of home's gateway.
    pub tunnel: Arc<Mutex<Option<LinkReport>>>,
}

impl Context {
    pub async fn run(self) {
        let Self { home, peer, home_api, peer_nodes, .. } = &self;
        let changed = Arc::new(Notify::new());
        let name = peer.name.clone();
        let _handlers = Handlers::of(&changed)
            .on(&home.foreign_clusters.changes, move |changed, change| {
                if change.key.name == name {
                    changed.notify_one();
                }
            })
            .on(&home.nodes.changes, |changed, change| {
                if change.old.as_ref().map(|node| node.pod_ranges())
                    != change.new.as_ref().map(|node| node.pod_ranges())
                {
                    changed.notify_one();
                }
            })
            .on(&peer_nodes.nodes.changes, |changed, change| {
                if change.old != change.new {
                    changed.notify_one();
                }
            });
        peer_nodes.nodes.listed("").await;
        let mut configs = peer.config.subscribe();
        loop {
            let config = configs.borrow_and_update().clone();
            if config.spec().network.mode == NetworkMode::Tunnel {
                link::run(&self).await;
                *self.tunnel.lock() = None;
                continue;
            }
            let (at_home, abroad) = self.discovered();
            let ranges = match self.recorded_ranges(&config, &abroad).await {
                Ok(ranges) => ranges,
                Err(error) => {
                    error.count(&peer.name);
                    tokio::time::sleep(RETRY).await;
                    continue;
                }
            };
            let failed_test = match proof(&peer.latest(), condition::PODS_REACHABLE) {
                Proof::Failed(words) => Some(words),
                Proof::Passed | Proof::Pending | Proof::Inconclusive(_) => None,
            };
            let (addressing, status) =
                plan::decide(&config.spec().network, &at_home, &abroad, Record { ranges, failed_test });
            self.publish(addressing, status, &config);
            if let Err(error) = link::cancel(home, home_api, &peer.name).await {
                tracing::warn!(%error, "the tunnel's link is not removed");
            }
            tokio::select! {
                () = changed.notified() => {}
                _ = configs.changed() => {}
            }
        }
    }

    /// The peer's pod ranges as they were first seen. It can write any range into a node later on.
    async fn recorded_ranges(&self, config: &Config, shown: &[IpNet]) -> Result<Vec<IpNet>, Error> {
        let latest = self.peer.latest();
        let recorded = plan::stated(latest.status.as_ref().map_or(&[][..], |status| &status.foreign_pod_ranges));
        if !recorded.is_empty() || shown.is_empty() || config.spec().network.mode != NetworkMode::Direct {
            return Ok(recorded);
        }
        // Pods that have an address keep it, also where the CNI ignores the nodes' ranges.
        self.home_pods.listed("").await;
        let pods = self.home_pods.values();
        let in_use = pods.iter().flat_map(|pod| crate::pods::plan::addresses(&pod.object.open()));
        let ranges = plan::widened(shown.iter().copied().chain(in_use.map(IpNet::from)));
        let texts = ranges.iter().map(ToString::to_string).collect();
        self.home.change_status(&self.home_api, &self.peer, |status| status.foreign_pod_ranges = texts).await?;
        Ok(ranges)
    }

    /// The pod ranges of home's nodes and of the peer's.
    fn discovered(&self) -> (Vec<IpNet>, Vec<IpNet>) {
        let home = self.home.nodes.select(|_, node| Some(node.pod_ranges().to_vec())).concat();
        (home, self.peer_nodes.nodes.select(|_, node| (!node.is_virtual).then(|| node.pod_ranges.clone())).concat())
    }

    fn publish(&self, addressing: Addressing, status: ConditionStatus, config: &Config) {
        let (peer, addressing) = (&self.peer, Some(Arc::new(addressing)));
        let is_new = peer
            .state
            .send_if_modified(|state| std::mem::replace(&mut state.addressing, addressing.clone()) != addressing);
        peer.set_condition(condition::NETWORK_READY, status, config);
        if is_new {
            peer.resync.emit(&None);
        }
    }
}
