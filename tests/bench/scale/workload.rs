//! The namespaces and workloads that every part uses, offloaded or straight on the peer.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::figure::progress;
use crate::harness::{Api, RUNTIME, Value, holds, items, json, merged, yaml};
use crate::meter;
use crate::sightings::{Sightings, seconds, wait_for};

static TEMPLATE: LazyLock<Value> = LazyLock::new(|| yaml(include_str!("pod.yaml")));

/// A namespace with what the pod refers to.
pub fn namespace(cluster: &str, name: &str) -> Api {
    let api = Api::of(cluster).within(name);
    api.make("Namespace", name, "{}");
    api.try_make("ServiceAccount", "default", "{}").ok();
    api.make("ConfigMap", "settings", "data: {currency: EUR}");
    api.make("Secret", "database", "stringData: {password: made-up}");
    api.make("Service", "inventory", "spec: {ports: [{name: http, port: 8080}]}");
    api
}

/// A namespace whose pods all go to one peer. Gives it at home and on the peer.
pub fn offloaded(name: &str, peer: &str) -> (Api, Api) {
    let home = namespace("home", name);
    let spec = format!("spec: {{strategy: Remote, peerSelector: {{matchLabels: {{spillway.dev/peer: {peer}}}}}}}");
    home.make("NamespaceOffloading", "offloading", &spec);
    home.wait("namespaceoffloadings", "offloading", |offloading| holds(offloading, "Ready"));
    (home, Api::of("peer").within(name))
}

pub fn pod(name: &str) -> Value {
    merged(TEMPLATE.clone(), &json!({"kind": "Pod", "metadata": {"name": name}}))
}

pub fn bound_pod(name: &str, peer: &str) -> Value {
    merged(pod(name), &json!({"spec": {"nodeName": format!("spillway-{peer}")}}))
}

/// A kubelet runs the first readiness probe at a random moment, which would drown what is measured.
pub fn unprobed_pod(name: &str) -> Value {
    let mut pod = pod(name);
    pod["spec"]["containers"][0]["readinessProbe"].take();
    pod
}

/// A kubelet looks at its containers once a second. This spreads the rounds' starts evenly over that second.
pub fn await_phase(round: usize) {
    let phase = Duration::from_secs_f64((round as f64 * 0.618).fract());
    let into_second = Duration::from_nanos(Timestamp::now().subsec_nanosecond().unsigned_abs().into());
    std::thread::sleep(Duration::from_secs(1).checked_sub(into_second).unwrap() + phase);
}

/// `kind` is Deployment or ReplicaSet.
pub fn replicated(kind: &str, name: &str, replicas: usize) -> Value {
    let template = merged(TEMPLATE.clone(), &json!({"metadata": {"labels": {"app": name}}}));
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template});
    json!({"kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// The seconds from making a Deployment until all its pods are Ready.
pub fn deploy(api: &Api, name: &str, replicas: usize) -> f64 {
    let (pods, started) = (Sightings::of_pods(api), Instant::now());
    api.create(replicated("Deployment", name, replicas));
    let time = seconds(started, pods.reach("ready", replicas));
    progress(&format!("{replicas} pods Ready in {} after {time:.1} s", api.namespace));
    time
}

/// Does `work` for each number below `count`, eight at a time.
pub fn for_each(count: usize, work: impl Fn(usize) + Sync) {
    let next = AtomicUsize::new(0);
    let take = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| *number < count);
    std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| std::iter::from_fn(take).for_each(&work))));
}

/// Deletes the workloads of a namespace, and waits until they are gone and the machine is quiet.
pub fn clear(api: &Api) {
    for plural in ["deployments", "replicasets", "pods"] {
        wait_for(Duration::from_secs(1), || RUNTIME.block_on(api.call("DELETE", &api.path(plural), None)).is_ok());
    }
    let none_left = || api.raw(&format!("/api/v1/namespaces/{}/pods?limit=1", api.namespace));
    wait_for(Duration::from_secs(1), || items(&yaml(&none_left().unwrap())["items"]).is_empty());
    meter::await_quiet();
    progress(&format!("cleared {}", api.namespace));
}
