//! Pod traffic between the clusters: which addresses are published across, and the tunnel's daemons.

pub mod link;
pub mod plan;

use std::sync::Arc;

use ipnet::IpNet;
use tokio::sync::Notify;

use crate::api::condition::{self, ConditionStatus};
use crate::api::foreign_cluster::NetworkMode;
use crate::cluster::Peer;
use plan::Addressing;

pub async fn run(peer: Arc<Peer>) {
    let changed = Arc::new(Notify::new());
    let (on_home, on_foreign) = (changed.clone(), changed.clone());
    let _triggers = [
        peer.home.nodes.subscribe(move |_| on_home.notify_one()),
        peer.nodes.subscribe(move |_| on_foreign.notify_one()),
    ];
    peer.nodes.listed("").await;
    if peer.spec().network.mode == NetworkMode::Tunnel {
        return link::run(&peer).await;
    }
    loop {
        let (home, foreign) = discovered(&peer);
        let (addressing, condition_status) = plan::decide(&peer.spec().network, &home, &foreign);
        publish(&peer, addressing, condition_status);
        if let Err(error) = link::cancel(&peer).await {
            tracing::warn!(%error, "cannot remove the tunnel's link");
        }
        changed.notified().await;
    }
}

/// The pod ranges of home's nodes and of the peer's.
fn discovered(peer: &Peer) -> (Vec<IpNet>, Vec<IpNet>) {
    let home = peer.home.nodes.select(|_, node| Some(node.pod_ranges().to_vec())).concat();
    (home, peer.nodes.select(|_, node| (!node.is_virtual).then(|| node.pod_ranges.clone())).concat())
}

fn publish(peer: &Peer, addressing: Addressing, condition_status: ConditionStatus) {
    let addressing = Some(Arc::new(addressing));
    let is_new =
        peer.state.send_if_modified(|state| std::mem::replace(&mut state.addressing, addressing.clone()) != addressing);
    peer.set_condition(condition::NETWORK_READY, condition_status);
    if is_new {
        peer.resync.emit(&None);
    }
}
