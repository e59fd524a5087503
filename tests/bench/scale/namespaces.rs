//! A thousand offloaded namespaces, idle but for a NetworkPolicy each.

use crate::figure::{Figure, rounds};
use crate::harness::{Api, until};
use crate::{growth, meter, workload};

const COUNT: usize = 1000;
const EVENTS: usize = 1000;
const POLICY: &str = "spec: {podSelector: {}, ingress: [{from: [{namespaceSelector: {matchLabels: {team: ops}}}]}]}";

pub fn run() -> Vec<Figure> {
    let watches = || meter::server_metric("peer", "apiserver_longrunning_requests", r#"verb="WATCH""#);
    let (unwatched, empty) = (watches(), meter::resident());
    let add = |numbers: std::ops::Range<usize>| {
        workload::for_each(numbers.len(), |number| {
            let (home, abroad) = workload::offloaded(&format!("shop-{}", numbers.start + number), "peer");
            home.make("NetworkPolicy", "guard", POLICY);
            abroad.exists("networkpolicies", "guard");
        });
    };
    let (costs, [few, many]) = growth::tenfold("namespace", COUNT, add, cpu_of_unrelated_events);
    let memory = (meter::resident() - empty) / COUNT as f64;
    // The policy takes a watch of its own, which an operator that starts without policies does not open.
    meter::restart_operator(|| {
        workload::for_each(COUNT, |number| {
            for cluster in ["home", "peer"] {
                Api::of(cluster).within(&format!("shop-{number}")).delete("networkpolicies", "guard");
            }
        });
    });
    meter::await_operator();
    let mut before = 0.0;
    let level = until(
        || {
            meter::await_quiet();
            let now = watches() - unwatched;
            (std::mem::replace(&mut before, now), now)
        },
        |(before, now)| *now >= COUNT as f64 && now <= before,
    );
    let figures = [
        Figure::new("Memory for each of 1,000 namespaces", "MB", [memory]).at_most(0.25),
        Figure::new("Watches on the peer for an idle namespace", "", [(level.1 / COUNT as f64 * 10.0).round() / 10.0])
            .at_most(4.0),
        Figure::new("CPU for an unrelated namespace's event, 1,000 against 100", "ms", many).against(few).at_most(1.5),
    ];
    costs.into_iter().chain(figures).collect()
}

/// The milliseconds for each change of a label on a namespace that is not offloaded.
fn cpu_of_unrelated_events() -> Vec<f64> {
    let (home, mut serial) = (Api::of("home"), 0..);
    let round = |_| {
        let before = meter::operator_cpu_seconds();
        for number in serial.by_ref().take(EVENTS) {
            home.patch("namespaces", "default", &format!("metadata: {{labels: {{edit: 'e{number}'}}}}"));
        }
        meter::await_quiet();
        1000.0 * (meter::operator_cpu_seconds() - before) / EVENTS as f64
    };
    (0..rounds().max(3)).map(round).collect()
}
