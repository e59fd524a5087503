//! What idle peers and other people's Secrets cost in memory.

use crate::figure::{Figure, quantile, rounds};
use crate::growth::tenfold;
use crate::harness::{encode, json, operator_metric, spillway, until_eq};
use crate::{meter, workload};

/// Reads the process as it stands, then each of several new ones once it has these many peers up.
fn samples(read: fn() -> f64, peers: usize) -> Vec<f64> {
    let sample = |round| {
        if round > 0 {
            meter::restart_operator(|| {});
        }
        meter::await_operator();
        until_eq(|| operator_metric("spillway_peer_up"), peers as f64);
        meter::await_quiet();
        read()
    };
    (0..rounds()).map(sample).collect()
}

fn growth(before: &[f64], after: Vec<f64>, count: usize) -> Vec<f64> {
    after.into_iter().map(|after| (after - quantile(before, 0.5)) / count as f64).collect()
}

pub fn secrets() -> Vec<Figure> {
    const COUNT: usize = 4000;
    let (idle, (home, abroad)) = (samples(meter::resident, 1), workload::offloaded("shop", "peer"));
    let before = samples(meter::peak, 1);
    let data = json!({"blob": encode(vec![b'x'; 500_000_000 / COUNT])});
    workload::for_each(COUNT, |number| {
        let mut secret = json!({"kind": "Secret", "metadata": {"name": format!("unused-{number}")}, "data": data});
        // `kubectl apply` repeats the data in the metadata, where a watch cannot leave it out.
        if number % 4 == 0 {
            secret["metadata"]["annotations"] =
                json!({"kubectl.kubernetes.io/last-applied-configuration": secret.to_string()});
        }
        home.create(secret.clone());
        abroad.create(secret);
    });
    let more = growth(&before, samples(meter::peak, 1), 1);
    vec![
        Figure::new("Memory with one idle peer", "MB", idle).at_most(20.0),
        Figure::new("More peak memory for 500 MB of unused Secrets on each side", "MB", more).at_most(10.0),
    ]
}

pub fn peers() -> Vec<Figure> {
    const FURTHER: usize = 100;
    let before = samples(meter::resident, 1);
    let add = |numbers: std::ops::Range<usize>| {
        workload::for_each(numbers.len(), |number| {
            let name = format!("idle-{}", numbers.start + number);
            spillway(&format!("peer {name} --peer-kubeconfig @peer --network direct --no-canary")).ok();
        });
    };
    let (costs, _) = tenfold("peer", FURTHER, add, || ());
    let each = growth(&before, samples(meter::resident, FURTHER + 1), FURTHER);
    costs.into_iter().chain([Figure::new("Memory for each of 100 idle peers", "MB", each).at_most(1.0)]).collect()
}
