//! Pod traffic between the clusters: which addresses are published across, and the tunnel's daemons.

#[cfg(target_os = "linux")]
pub mod agent;
#[cfg(target_os = "linux")]
pub mod gateway;
#[cfg(target_os = "linux")]
mod kernel;
pub mod tunnel;

use std::sync::Arc;

use ipnet::IpNet;
use tokio::sync::Notify;

use crate::api::condition::{self, Verdict};
use crate::api::foreign_cluster::NetworkMode;
use crate::peer::Peer;
use crate::plan::addresses::{self, Addressing};

pub async fn run(peer: Arc<Peer>) {
    let changed = Arc::new(Notify::new());
    let (on_home, on_foreign) = (changed.clone(), changed.clone());
    let _triggers = [
        peer.home.nodes.subscribe(move |_| on_home.notify_one()),
        peer.nodes.subscribe(move |_| on_foreign.notify_one()),
    ];
    peer.nodes.listed("").await;
    if peer.spec().network.mode == NetworkMode::Tunnel {
        return tunnel::run(&peer).await;
    }
    loop {
        let (home, foreign) = discovered(&peer);
        let (addressing, verdict) = addresses::decide(&peer.spec().network, &home, &foreign);
        publish(&peer, addressing, verdict);
        if let Err(error) = tunnel::cancel(&peer).await {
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

fn publish(peer: &Peer, addressing: Addressing, verdict: Verdict) {
    let addressing = Some(Arc::new(addressing));
    let is_new =
        peer.state.send_if_modified(|state| std::mem::replace(&mut state.addressing, addressing.clone()) != addressing);
    peer.judge(condition::NETWORK_READY, verdict);
    if is_new {
        peer.revisit.emit(&None);
    }
}
