//! One pod at a time, on an idle machine.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::figure::{Figure, progress, quantile, rounds};
use crate::harness::{Api, Value, holds, json, lab_file, merged, text};
use crate::sightings::{Sightings, seconds};
use crate::{hollow, workload};

const SAMPLES: usize = 1000;

pub fn run() -> Vec<Figure> {
    let ((home, abroad), direct) = (workload::offloaded("shop", "peer"), workload::namespace("peer", "direct"));
    let (mut offloaded, mut baseline) = (Vec::new(), Vec::new());
    for round in 0..7 * rounds() {
        baseline.push(start_one(&direct, round));
        offloaded.push(start_one(&home, round));
    }

    let (gated, ungated) = binding_times();

    let _nodes = hollow::nodes_for(SAMPLES);
    home.patch("foreignclusters", "peer", "spec: {replicaSetsPerSecond: 50}");
    let (at_home, on_peer, began) = (Sightings::of_pods(&home), Sightings::of_pods(&abroad), Instant::now());
    let names: Vec<_> = (0..SAMPLES).map(|number| format!("hollow-{number}")).collect();
    for name in &names {
        home.create(workload::pod(name));
        at_home.when("ready", name);
        // Idle means that no earlier pod still waits for its ReplicaSet.
        on_peer.when("owned", name);
        std::thread::sleep(Duration::from_millis(60));
    }
    let calls = |cluster, verb, resource| audited(cluster, verb, resource, began);
    let (tokens, secrets) = (calls("home", "create", "serviceaccounts/token"), calls("peer", "create", "secrets/"));
    let (pods, statuses) = (calls("peer", "create", "pods/"), calls("home", "patch", "pods/status"));
    progress(&format!("{SAMPLES} pods took {} calls to create", pods.len()));
    let created = |name: &str| pods.iter().find(|call| call.name == name).unwrap().start;
    let each = |span: &dyn Fn(&str) -> f64| -> Vec<_> { names.iter().map(|name| 1000.0 * span(name)).collect() };
    let outward = each(&|name| seconds(at_home.when("bound", name), on_peer.when("exists", name)));
    let homeward = each(&|name| seconds(on_peer.when("ready", name), at_home.when("ready", name)));
    let own_outward = each(&|name| {
        // A pod that has to wait for a copy asks for its token again.
        let [token, secret] =
            [&tokens, &secrets].map(|calls| calls.iter().rfind(|call| call.start < created(name)).unwrap());
        seconds(at_home.when("bound", name), token.start)
            + seconds(token.end, secret.start)
            + seconds(secret.end, created(name))
    });
    let own_homeward = each(&|name| {
        seconds(on_peer.when("ready", name), statuses.iter().find(|call| call.start > created(name)).unwrap().start)
    });
    let more = quantile(&gated, 0.5) - quantile(&ungated, 0.5);
    vec![
        Figure::new("One pod on a real kubelet, create to Ready", "s", offloaded).against(baseline).at_most(1.1),
        Figure::new("A gated pod that fits at home, create to bound", "ms", gated).against(ungated),
        Figure::new("That is more than for a pod never gated by", "ms", [more]).at_most(50.0),
        Figure { tail: true, ..Figure::new("Bound at home to created on the peer", "ms", outward) },
        Figure::new("Of that, outside the API servers' writes", "ms", own_outward).tail_at_most(5.0),
        Figure { tail: true, ..Figure::new("Ready on the peer to Ready at home", "ms", homeward) },
        Figure::new("Of that, outside the API server's write", "ms", own_homeward).tail_at_most(5.0),
    ]
}

/// A call about the named object, from when the server began it until it ended it.
struct Call {
    name: String,
    start: Instant,
    end: Instant,
}

/// The operator's calls of this kind in the namespace, since a moment.
fn audited(cluster: &str, verb: &str, resource: &str, since: Instant) -> Vec<Call> {
    let (log, now) = (
        std::fs::read_to_string(lab_file(&format!("{cluster}/audit.log"))).unwrap(),
        (Instant::now(), Timestamp::now()),
    );
    let moment =
        |time: &Value| now.0.checked_sub(now.1.duration_since(text(time).parse().unwrap()).unsigned_abs()).unwrap();
    let calls = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|call| {
        let target = &call["objectRef"];
        let named = format!("{}/{}", text(&target["resource"]), text(&target["subresource"]));
        call["verb"] == verb && target["namespace"] == "shop" && named == resource
    });
    let calls = calls.map(|call| Call {
        name: text(&call["objectRef"]["name"]).to_owned(),
        start: moment(&call["requestReceivedTimestamp"]),
        end: moment(&call["stageTimestamp"]),
    });
    calls.filter(|call| call.start > since).collect()
}

/// The milliseconds from creation to binding at home, for pods that our webhook gates and for others.
fn binding_times() -> (Vec<f64>, Vec<f64>) {
    let [gated, plain] = ["gated", "plain"].map(|name| workload::namespace("home", name));
    gated.make("NamespaceOffloading", "offloading", "spec: {strategy: Overflow}");
    gated.wait("namespaceoffloadings", "offloading", |offloading| holds(offloading, "Ready"));
    // Under Overflow, only members of a group and pods that could preempt are gated.
    gated.make("PriorityClass", "urgent", "value: 100");
    let time = |api: &Api, round: usize| {
        let (name, pods) = (format!("near-{round}"), Sightings::of_pods(api));
        let (pod, started) =
            (merged(workload::pod(&name), &json!({"spec": {"priorityClassName": "urgent"}})), Instant::now());
        assert_eq!(api.create(pod)["spec"]["schedulingGates"].is_array(), api.namespace == "gated");
        let bound = pods.when("bound", &name);
        assert_eq!(api.get("pods", &name)["spec"]["nodeName"], "home-1");
        api.delete("pods", &name);
        api.gone("pods", &name);
        1000.0 * seconds(started, bound)
    };
    (0..7 * rounds()).map(|round| (time(&gated, round), time(&plain, round))).unzip()
}

fn start_one(api: &Api, round: usize) -> f64 {
    let (name, pods) = (format!("real-{round}"), Sightings::of_pods(api));
    workload::await_phase(round);
    let started = Instant::now();
    api.create(workload::unprobed_pod(&name));
    let ready = pods.when("ready", &name);
    api.delete("pods", &name);
    api.gone("pods", &name);
    seconds(started, ready)
}
