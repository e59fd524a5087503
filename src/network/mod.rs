//! Decides, from both clusters' pod ranges, which addresses are published across.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::api::condition;
use crate::peer::Peer;
use crate::plan::addresses;

pub async fn run(peer: Arc<Peer>) {
    let changed = Arc::new(Notify::new());
    let (on_home, on_foreign) = (changed.clone(), changed.clone());
    let _triggers = [
        peer.home.nodes.subscribe(move |_| on_home.notify_one()),
        peer.nodes.subscribe(move |_| on_foreign.notify_one()),
    ];
    peer.nodes.listed("").await;
    loop {
        let home = peer.home.nodes.select(|_, node| Some(node.pod_ranges().to_vec())).concat();
        let foreign = peer.nodes.select(|_, node| (!node.is_virtual).then(|| node.pod_ranges.clone())).concat();
        let (addressing, verdict) = addresses::decide(&peer.spec().network, &home, &foreign);
        peer.judge(condition::NETWORK_READY, verdict);
        let addressing = Some(Arc::new(addressing));
        if peer
            .state
            .send_if_modified(|state| std::mem::replace(&mut state.addressing, addressing.clone()) != addressing)
        {
            peer.revisit.emit(&None);
        }
        changed.notified().await;
    }
}
