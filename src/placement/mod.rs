//! Offers pods that are not bound yet to virtual nodes where they fit.

mod pass;
mod peers;
pub mod plan;
mod snapshot;
pub mod webhook;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;
pub use peers::{HandBacks, PeerView, PeerViews};
use plan::Unbound;

use crate::cluster::Home;
use crate::k8s::events::Recorder;
use crate::k8s::ttl_set::TtlSet;
use crate::k8s::{Handlers, Store, WorkQueue};

/// How long a pod is skipped after its NoPeerFits Event, while every virtual node stays too full for it.
const EXPLANATION_LIFE: Duration = Duration::from_mins(1);
/// How long a pod whose change failed is left alone, so that such pods cannot fill every batch.
const FAILURE_PAUSE: Duration = Duration::from_secs(2);

struct Controller {
    home: Arc<Home>,
    peers: Arc<PeerViews>,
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

pub async fn run(home: Arc<Home>, peers: Arc<PeerViews>) {
    let this = Controller {
        home: home.clone(),
        peers,
        unbound: Store::default(),
        offers: Mutex::default(),
        explained: TtlSet::new(EXPLANATION_LIFE),
        failed: TtlSet::new(FAILURE_PAUSE),
        snapshot: Mutex::default(),
        recorder: Recorder::new(&home.api),
    };
    // One key: a pass sees all waiting pods, since each offer changes the room for the next.
    let queue = Arc::new(WorkQueue::new("", "placement"));
    let _handlers = Handlers::of(&queue)
        .on(&this.unbound.changes, |queue, change| {
            queue.extend(change.new.iter().filter(|pod| pod.gate.is_some() || pod.unschedulable).map(|_| ()));
        })
        .on(&home.nodes.changes, |queue, change| {
            queue.extend(change.new.iter().filter_map(|node| node.as_virtual()).map(|_| ()));
        })
        .on(&home.offloadings.changes, |queue, _| queue.add(()));
    let watch = home.informers.of::<Pod>().fields("spec.nodeName=,status.phase=Pending").fill(&this.unbound);
    tokio::join!(watch, queue.run(1, |()| this.pass()), this.recorder.run());
}
