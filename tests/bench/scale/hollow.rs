//! Nodes of the peer that run nothing. They report each pod as a kubelet would once it runs.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use kube::api::DynamicObject;
use kube_runtime::watcher::Event;
use tokio_util::task::AbortOnDropHandle;

use crate::figure::Figure;
use crate::growth;
use crate::harness::{Api, RUNTIME, Value, items, json, text};
use crate::sightings::watch;

const PODS_PER_NODE: usize = 250;
const MERGE: &str = "application/strategic-merge-patch+json";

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
        let task = RUNTIME.spawn(async move { _ = tokio::join!(beat(&peer, count), run_pods(&peer)) });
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
fn subnet(node: usize) -> String {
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

async fn run_pods(peer: &Api) {
    let mut started = HashMap::<String, usize>::new();
    let calls = watch(peer, "pods", "spec.nodeName!=,spec.nodeName!=peer-1").filter_map(|event| {
        let (Event::Apply(pod) | Event::InitApply(pod)) = event else { return std::future::ready(None) };
        let (metadata, node) = (&pod.metadata, text(&pod.data["spec"]["nodeName"]));
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}",
            metadata.namespace.as_ref().unwrap(),
            metadata.name.as_ref().unwrap()
        );
        std::future::ready(match metadata.deletion_grace_period_seconds {
            Some(0) => None,
            Some(_) => Some(("DELETE", path, "application/json", json!({"gracePeriodSeconds": 0}))),
            None if pod.data["status"]["phase"] == "Pending" => {
                let host = started.entry(node.to_owned()).and_modify(|count| *count += 1).or_default();
                let subnet = subnet(node["hollow-".len()..].parse().unwrap());
                let address = format!("{subnet}.{}", 2 + *host % PODS_PER_NODE);
                Some(("PATCH", path + "/status", MERGE, running(&pod, &address)))
            }
            None => None,
        })
    });
    let send = async |(method, path, format, body): (&str, String, &str, Value)| {
        while peer.call(method, &path, Some((format, &body))).await.is_err_and(|error| !error.starts_with("404")) {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    calls.for_each_concurrent(8, send).await;
}

fn running(pod: &DynamicObject, address: &str) -> Value {
    let (now, uid) = (format!("{:.0}", Timestamp::now()), pod.metadata.uid.as_ref().unwrap());
    let digest = |seed: &str| -> String {
        let hash = ring::digest::digest(&ring::digest::SHA256, seed.as_bytes());
        hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    };
    let container = |container: &Value| {
        let mount = |mount: &Value| json!({"name": mount["name"], "mountPath": mount["mountPath"], "readOnly": mount["readOnly"]});
        json!({
            "name": container["name"], "image": container["image"], "ready": true, "started": true, "restartCount": 0,
            "imageID": format!("docker.io/library/busybox@sha256:{}", digest(text(&container["image"]))),
            "containerID": format!("containerd://{}", digest(uid)),
            "state": {"running": {"startedAt": now}},
            "resources": container["resources"], "allocatedResources": container["resources"]["requests"],
            "volumeMounts": items(&container["volumeMounts"]).iter().map(mount).collect::<Vec<_>>(),
        })
    };
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    json!({"status": {
        "phase": "Running", "startTime": now, "conditions": conditions,
        "podIP": address, "podIPs": [{"ip": address}], "hostIP": "198.18.2.200", "hostIPs": [{"ip": "198.18.2.200"}],
        "containerStatuses": items(&pod.data["spec"]["containers"]).iter().map(container).collect::<Vec<_>>(),
    }})
}
