//! One peer's real nodes and devices, and what pods other than ours request of them.

use std::sync::Arc;

use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, Pod};
use parking_lot::Mutex;

use super::{Config, Peer, PeerState};
use crate::account::rights::{DEVICES_FLAG, READ_PODS_FLAG};
use crate::devices::Inventory;
use crate::k8s::budget::Budget;
use crate::k8s::informer::Informers;
use crate::k8s::signal::Signal;
use crate::k8s::store::Change;
use crate::k8s::store::WHOLE_STORE;
use crate::k8s::{Handlers, Store};
use crate::model::node::capacity::{self, OtherPod, Usage};
use crate::model::node::partition::NodeSummary;

/// The field selector for the pods that take room on a node.
pub const RUNNING_PODS: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";

pub struct PeerNodes {
    pub nodes: Store<NodeSummary>,
    /// Listed only while some virtual node offers what is free, and only if the credential may read them.
    other_pods: Store<OtherPod>,
    /// The sums over `other_pods`. A reader keeps the sums that it got, so a change meanwhile copies them.
    usage: Mutex<Arc<Usage>>,
    pub usage_changes: Signal<()>,
    /// Listed only if the account may see devices.
    pub devices: Inventory,
    /// The nodes, the other pods or the devices have been listed.
    pub listings: Signal<()>,
}

impl PeerNodes {
    pub fn within(budget: &Arc<Budget>) -> Self {
        Self {
            nodes: Store::within(budget),
            other_pods: Store::within(budget),
            usage: Mutex::default(),
            usage_changes: Signal::default(),
            devices: Inventory::within(budget),
            listings: Signal::default(),
        }
    }

    pub async fn watch(self: &Arc<Self>, peer: &Peer, informers: &Informers) {
        let _handlers = Handlers::of(self).on(&self.other_pods.changes, Self::count);
        peer.until(PeerState::is_up).await;
        let other_pods = async {
            while peer.is_granted(READ_PODS_FLAG) {
                peer.until_config(Config::wants_all_pods).await;
                tokio::select! {
                    () = self.watch_other_pods(peer, informers) => {}
                    () = peer.until_config(|config| !config.wants_all_pods()) => {}
                }
                *self.usage.lock() = Arc::default();
            }
        };
        let devices = async {
            if peer.is_granted(DEVICES_FLAG) {
                tokio::join!(self.devices.watch(informers), self.announce(self.devices.listed()));
            }
        };
        tokio::join!(
            informers.of::<Node>().fill(&self.nodes),
            self.announce(self.nodes.listed(WHOLE_STORE)),
            other_pods,
            devices
        );
    }

    async fn announce(&self, listed: impl Future<Output = ()>) {
        listed.await;
        self.listings.emit(&());
    }

    async fn watch_other_pods(&self, peer: &Peer, informers: &Informers) {
        let selectors = capacity::selectors_of_others(peer.home_id(), &peer.name);
        let running = informers.of::<Pod>().fields(RUNNING_PODS);
        let watches =
            selectors.iter().map(|selector| running.clone().labels(selector).scope(selector).fill(&self.other_pods));
        let announce = async {
            join_all(selectors.iter().map(|selector| self.other_pods.listed(selector))).await;
            let _whole = self.other_pods.declare_listed(WHOLE_STORE);
            self.listings.emit(&());
            std::future::pending::<()>().await;
        };
        tokio::join!(join_all(watches), announce);
    }

    fn count(&self, change: &Change<OtherPod>) {
        if change.old == change.new {
            return;
        }
        let mut shared = self.usage.lock();
        let usage = Arc::make_mut(&mut shared);
        if let Some(old) = &change.old {
            usage.remove(old);
        }
        if let Some(new) = &change.new {
            usage.add(new);
        }
        drop(shared);
        self.usage_changes.emit(&());
    }

    pub fn knows_other_pods(&self) -> bool {
        self.other_pods.is_listed(WHOLE_STORE)
    }

    pub fn usage_of_others(&self) -> Arc<Usage> {
        self.usage.lock().clone()
    }
}
