//! One peer's real nodes, and what pods other than ours request of them.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};

use super::{Config, Peer, PeerState};
use crate::account::rights::{DEVICES_FLAG, READ_PODS_FLAG};
use crate::devices::Inventory;
use crate::k8s::Store;
use crate::k8s::budget::Budget;
use crate::k8s::informer::Informers;
use crate::k8s::signal::Signal;
use crate::nodes::plan::capacity;
use crate::nodes::plan::capacity::{OtherPod, Usage};
use crate::nodes::plan::partition::NodeSummary;

/// The field selector for the pods that take room on a node.
pub const RUNNING_PODS: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";

pub struct PeerNodes {
    pub nodes: Store<NodeSummary>,
    /// Listed only while some virtual node offers what is free, and only if the credential may read them.
    pub other_pods: Store<OtherPod>,
    /// Listed only if the account may see devices.
    pub devices: Inventory,
    /// One of the two stores has been listed.
    pub listings: Signal<()>,
}

impl PeerNodes {
    pub fn within(budget: &Arc<Budget>) -> Self {
        Self {
            nodes: Store::within(budget),
            other_pods: Store::within(budget),
            devices: Inventory::within(budget),
            listings: Signal::default(),
        }
    }

    pub async fn watch(&self, peer: &Peer, informers: &Informers) {
        peer.until(PeerState::is_up).await;
        let announce = self.nodes.listed("").map(|()| self.listings.emit(&()));
        let other_pods = async {
            while peer.is_granted(READ_PODS_FLAG) {
                peer.until_config(Config::wants_all_pods).await;
                tokio::select! {
                    () = self.watch_other_pods(peer, informers) => {}
                    () = peer.until_config(|config| !config.wants_all_pods()) => {}
                }
            }
        };
        let devices =
            futures::future::OptionFuture::from(peer.is_granted(DEVICES_FLAG).then(|| self.devices.watch(informers)));
        tokio::join!(informers.of::<Node>().fill(&self.nodes), announce, other_pods, devices);
    }

    async fn watch_other_pods(&self, peer: &Peer, informers: &Informers) {
        let selectors = capacity::selectors_of_others(peer.home_id(), &peer.name);
        let running = informers.of::<Pod>().fields(RUNNING_PODS);
        let watches =
            selectors.iter().map(|selector| running.clone().labels(selector).scope(selector).fill(&self.other_pods));
        let announce = async {
            join_all(selectors.iter().map(|selector| self.other_pods.listed(selector))).await;
            let _whole = self.other_pods.declare_listed("");
            self.listings.emit(&());
            std::future::pending::<()>().await;
        };
        tokio::join!(join_all(watches), announce);
    }

    pub fn usage_of_others(&self) -> Usage {
        let mut usage = Usage::default();
        self.other_pods.values().iter().for_each(|pod| usage.add(pod));
        usage
    }
}
