//! Nodes of the peer that run nothing.

use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use tokio_util::task::AbortOnDropHandle;

use crate::figure::Figure;
use crate::harness::{Api, RUNTIME, Value, json, text};
use crate::{growth, kubelet};

pub const PODS_PER_NODE: usize = 250;
pub const MERGE: &str = "application/strategic-merge-patch+json";

pub struct Hollow {
    _task: AbortOnDropHandle<()>,
}

/// Cordons the peer's real node, and adds hollow ones with room for this many pods.
pub fn nodes_for(pods: usize) -> Hollow {
    nodes(pods / PODS_PER_NODE + 4)
}

pub fn nodes(count: usize) -> Hollow {
    let peer = Api::of("peer");
    let hollow = Hollow::start(&peer, count);
    add(&peer, 0..count);
    hollow
}

/// What a peer's real nodes cost the operator.
pub fn run() -> Vec<Figure> {
    const COUNT: usize = 1000;
    let peer = Api::of("peer");
    let _hollow = Hollow::start(&peer, COUNT);
    growth::tenfold("real node", COUNT, |numbers| add(&peer, numbers), || ()).0.into()
}

impl Hollow {
    fn start(peer: &Api, count: usize) -> Self {
        let peer = peer.clone();
        peer.patch("nodes", "peer-1", "spec: {unschedulable: true}");
        let task = RUNTIME.spawn(async move { _ = tokio::join!(beat(&peer, count), kubelet::run(&peer)) });
        Self { _task: AbortOnDropHandle::new(task) }
    }
}

/// Waits until the virtual node offers these nodes' room, with that of the ones before them.
fn add(peer: &Api, numbers: Range<usize>) {
    for number in numbers.clone() {
        let room = json!({"cpu": "64", "memory": "256Gi", "pods": PODS_PER_NODE.to_string()});
        peer.create(json!({
            "kind": "Node",
            "metadata": {"name": format!("hollow-{number}"), "labels": {"kubernetes.io/os": "linux"}},
            "spec": {"podCIDR": format!("{}.0/24", subnet(number))},
            "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
        }));
        // The node controller never takes a Lease that it first saw without a time for renewed.
        peer.within("kube-node-lease").make("Lease", &format!("hollow-{number}"), &renewal().to_string());
    }
    let offered = (numbers.end * PODS_PER_NODE).to_string();
    Api::of("home").wait("nodes", "spillway-peer", |node| {
        let pods = text(&node["status"]["allocatable"]["pods"]);
        pods.strip_suffix('k').map_or_else(|| pods.to_owned(), |thousands| format!("{thousands}000")) == offered
    });
}

/// The first 156 lie in the peer's pod range, which is enough for the nodes that get pods.
pub fn subnet(node: usize) -> String {
    format!("10.{}.{}", 2 + (100 + node) / 256, (100 + node) % 256)
}

async fn beat(peer: &Api, count: usize) {
    let mut turns = tokio::time::interval(Duration::from_secs(20) / count as u32);
    for number in (0..count).cycle() {
        turns.tick().await;
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/hollow-{number}");
        peer.call("PATCH", &path, Some((MERGE, &renewal()))).await.ok();
    }
}

fn renewal() -> Value {
    json!({"spec": {"renewTime": format!("{:.6}", Timestamp::now())}})
}
