//! One pod at a time, on an idle machine.

use std::time::{Duration, Instant};

use crate::figure::{Figure, rounds};
use crate::harness::*;
use crate::sightings::{Sightings, seconds};
use crate::{hollow, workload};

pub fn run() -> Vec<Figure> {
    let ((home, abroad), direct) = (workload::offloaded("shop", "peer"), workload::namespace("peer", "direct"));
    let (mut offloaded, mut baseline) = (Vec::new(), Vec::new());
    for round in 0..7 * rounds() {
        baseline.push(start_one(&direct, round));
        offloaded.push(start_one(&home, round));
    }

    let _nodes = hollow::nodes_for(1000);
    let (at_home, on_peer) = (Sightings::of_pods(&home), Sightings::of_pods(&abroad));
    let (mut outward, mut homeward) = (Vec::new(), Vec::new());
    for name in (0..50 * rounds()).map(|number| format!("hollow-{number}")) {
        home.create(workload::pod(&name));
        homeward.push(1000.0 * seconds(on_peer.when("ready", &name), at_home.when("ready", &name)));
        outward.push(1000.0 * seconds(at_home.when("bound", &name), on_peer.when("exists", &name)));
        // Idle means that no earlier pod still waits for its ReplicaSet.
        on_peer.when("owned", &name);
        std::thread::sleep(Duration::from_millis(250));
    }
    vec![
        Figure::new("One pod on a real kubelet, create to Ready", "s", offloaded).against(baseline).at_most(1.1),
        Figure::new("Bound at home to created on the peer", "ms", outward).tail_at_most(50.0),
        Figure::new("Ready on the peer to Ready at home", "ms", homeward).tail_at_most(50.0),
    ]
}

fn start_one(api: &Api, round: usize) -> f64 {
    let (name, pods) = (format!("real-{round}"), Sightings::of_pods(api));
    // A kubelet looks at its containers once a second. Starts are spread evenly over that second.
    let phase = Duration::from_secs_f64((round as f64 * 0.618).fract());
    let into_second = Duration::from_nanos(jiff::Timestamp::now().subsec_nanosecond().unsigned_abs().into());
    std::thread::sleep(Duration::from_secs(1) - into_second + phase);
    let started = Instant::now();
    api.create(workload::unprobed_pod(&name));
    let ready = pods.when("ready", &name);
    api.delete("pods", &name);
    api.gone("pods", &name);
    seconds(started, ready)
}
