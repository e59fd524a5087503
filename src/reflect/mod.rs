//! Keeps the copies on one peer in step with home. Every kind goes through the same engine.

mod claims;
mod mirror;
mod triggers;

use std::sync::Arc;

use crate::engine::Queue;
use crate::peer::Peer;

const WORKERS: usize = 8;

pub async fn run(peer: Arc<Peer>) {
    peer.home_pods_listed().await;
    let queue = Queue::new(&peer.name, "reflect");
    let _triggers = triggers::subscribe(&peer, &queue);
    tokio::join!(queue.run(WORKERS, |item| mirror::reconcile(&peer, item)), claims::run(&peer));
}
