//! Keeps the copies on one peer in step with home. Every kind goes through the same engine.

pub mod plan;
mod sync;
mod triggers;

use std::sync::Arc;

use crate::cluster::Peer;
use crate::k8s::WorkQueue;

const WORKERS: usize = 8;

pub async fn run(peer: Arc<Peer>) {
    peer.home_pods_listed().await;
    let queue = WorkQueue::new(&peer.name, "reflect");
    let _triggers = triggers::subscribe(&peer, &queue);
    tokio::join!(queue.run(WORKERS, |item| sync::reconcile(&peer, item)), crate::storage::run(&peer));
}
