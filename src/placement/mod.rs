//! Offers pods that are not bound yet to virtual nodes where they fit.

mod pass;
pub mod plan;
mod snapshot;
pub mod webhook;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::cluster::{Home, Peers};
use crate::k8s::events::Recorder;
use crate::k8s::ttl_set::TtlSet;
use crate::k8s::{Store, WorkQueue, kind};
use plan::Unbound;

/// How long a pod that was told why nothing fits goes unread while every virtual node is too full for it.
const EXPLANATION_LIFE: Duration = Duration::from_secs(60);
/// How long a pod whose change failed is left alone, so that such pods cannot fill every batch.
const FAILURE_PAUSE: Duration = Duration::from_secs(2);

struct Placer {
    home: Arc<Home>,
    peers: Arc<Peers>,
    unbound: Store<Unbound>,
    /// Offers that the scheduler may still take up, by the pod's UID.
    offers: Mutex<HashMap<String, snapshot::Offer>>,
    /// The pods that were told that nothing fits them.
    explained: TtlSet<String>,
    /// The pods whose change failed.
    failed: TtlSet<String>,
    snapshot: Mutex<Option<snapshot::Snapshot>>,
    recorder: Recorder,
}

pub async fn run(home: Arc<Home>, peers: Arc<Peers>) {
    let placer = Placer {
        home: home.clone(),
        peers,
        unbound: Store::default(),
        offers: Mutex::default(),
        explained: TtlSet::new(EXPLANATION_LIFE),
        failed: TtlSet::new(FAILURE_PAUSE),
        snapshot: Mutex::default(),
        recorder: Recorder::default(),
    };
    // One key: a pass sees all waiting pods, since each offer changes the room for the next.
    let queue = WorkQueue::new("", "placement");
    let [on_pod, on_node, on_offloading] = std::array::from_fn(|_| queue.clone());
    let _triggers = [
        placer.unbound.subscribe(move |change| {
            on_pod.extend(change.new.as_ref().filter(|pod| pod.gate.is_some() || pod.unschedulable).map(|_| ()))
        }),
        home.nodes.subscribe(move |change| {
            on_node.extend(change.new.as_ref().and_then(|node| node.as_virtual()).map(|_| ()))
        }),
        home.offloadings.subscribe(move |_| on_offloading.add(())),
    ];
    let watch = home.informers.of(kind::PODS).fields("spec.nodeName=,status.phase=Pending").fill(&placer.unbound);
    tokio::join!(watch, queue.run(1, |()| placer.pass()), placer.recorder.run(&home.api));
}
