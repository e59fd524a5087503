//! One pod at a time, on an idle machine.

use std::time::{Duration, Instant};

use crate::figure::{Figure, rounds};
use crate::harness::Api;
use crate::sightings::{Sightings, seconds};
use crate::{hollow, meter, workload};

pub fn run() -> Vec<Figure> {
    let ((home, abroad), direct) = (workload::offloaded("shop", "peer"), workload::namespace("peer", "direct"));
    let (mut offloaded, mut baseline) = (Vec::new(), Vec::new());
    for round in 0..7 * rounds() {
        baseline.push(start_one(&direct, round));
        offloaded.push(start_one(&home, round));
    }

    let _nodes = hollow::nodes_for(1000);
    let (at_home, on_peer) = (Sightings::of_pods(&home), Sightings::of_pods(&abroad));
    let (mut outward, mut homeward, before) = (Vec::new(), Vec::new(), time_in_servers());
    for name in (0..50 * rounds()).map(|number| format!("hollow-{number}")) {
        home.create(workload::pod(&name));
        homeward.push(1000.0 * seconds(on_peer.when("ready", &name), at_home.when("ready", &name)));
        outward.push(1000.0 * seconds(at_home.when("bound", &name), on_peer.when("exists", &name)));
        // Idle means that no earlier pod still waits for its ReplicaSet.
        on_peer.when("owned", &name);
        std::thread::sleep(Duration::from_millis(250));
    }
    let (pods, after) = (outward.len(), time_in_servers());
    let [outward_inside, homeward_inside] = [0, 1].map(|way| {
        Figure::new("Of that, inside the API servers, on average", "ms", [(after[way] - before[way]) / pods as f64])
    });
    vec![
        Figure::new("One pod on a real kubelet, create to Ready", "s", offloaded).against(baseline).at_most(1.1),
        Figure::new("Bound at home to created on the peer", "ms", outward).tail_at_most(50.0),
        outward_inside,
        Figure::new("Ready on the peer to Ready at home", "ms", homeward).tail_at_most(50.0),
        homeward_inside,
        Figure::new(&format!("Memory with those {pods} pods"), "MB", [meter::resident()]),
    ]
}

/// For the calls that follow one another on a pod's way out, and for the one that brings its status home.
fn time_in_servers() -> [f64; 2] {
    let time = |cluster, resource, subresource, verb| {
        let labels = [("resource", resource), ("subresource", subresource), ("verb", verb)];
        meter::time_in_server(cluster, &labels.map(|(name, value)| format!(r#",{name}="{value}""#)))
    };
    let outward = time("home", "serviceaccounts", "token", "POST")
        + time("peer", "secrets", "", "POST")
        + time("peer", "pods", "", "POST");
    [outward, time("home", "pods", "status", "PATCH")]
}

fn start_one(api: &Api, round: usize) -> f64 {
    let (name, pods) = (format!("real-{round}"), Sightings::of_pods(api));
    // A kubelet looks at its containers once a second. Starts are spread evenly over that second.
    let phase = Duration::from_secs_f64((round as f64 * 0.618).fract());
    let into_second = Duration::from_nanos(jiff::Timestamp::now().subsec_nanosecond().unsigned_abs().into());
    std::thread::sleep(Duration::from_secs(1).checked_sub(into_second).unwrap() + phase);
    let started = Instant::now();
    api.create(workload::unprobed_pod(&name));
    let ready = pods.when("ready", &name);
    api.delete("pods", &name);
    api.gone("pods", &name);
    seconds(started, ready)
}
