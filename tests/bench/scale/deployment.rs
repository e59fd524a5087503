//! A Deployment of 1,000 pods from its creation to its deletion, with the controller managers' default flags.

use std::time::{Duration, Instant};

use crate::figure::{Figure, progress, scaled};
use crate::harness::{Api, items, operator_metric, yaml};
use crate::meter::{self, Costs};
use crate::sightings::{Sightings, seconds, wait_for};
use crate::{hollow, workload};

/// What one Deployment took, in seconds from each command.
struct Life {
    ready: f64,
    /// Until each pod has a ReplicaSet on the peer.
    settled: f64,
    costs_until_settled: Costs,
    rolled: f64,
    deleted: f64,
}

pub fn run() -> Vec<Figure> {
    let pods = scaled(1000);
    let _nodes = hollow::nodes_for(2 * pods);
    let (home, abroad) = workload::offloaded("shop", "peer");
    let direct = workload::namespace("peer", "direct");
    let baseline = live(&direct, &direct, pods);
    let offloaded = live(&home, &abroad, pods);
    let time = |case, pick: fn(&Life) -> f64| Figure::new(case, "s", [pick(&offloaded)]).against([pick(&baseline)]);
    let cost = |case, unit, pick: fn(&Costs) -> f64| {
        Figure::new(case, unit, [pick(&offloaded.costs_until_settled)]).against([pick(&baseline.costs_until_settled)])
    };
    let most_writes = 11.0 / baseline.costs_until_settled.writes();
    vec![
        time("A Deployment of 1,000, until all are Ready", |life| life.ready).at_most(1.1),
        time("That Deployment, until each pod has its ReplicaSet", |life| life.settled).at_most(2.5),
        cost("Until then: CPU per pod of the operator and both control planes", "ms", Costs::cpu).at_most(3.4),
        cost("Until then: etcd writes per pod, on both sides", "", Costs::writes).at_most(most_writes),
        time("Its rolling update", |life| life.rolled).at_most(1.5),
        time("Its deletion, until no pod is left", |life| life.deleted).at_most(1.5),
    ]
}

/// The seconds that a Deployment of the peer's own takes, once nearly as many pods of ours wait for their ReplicaSets.
fn beside_adoption(name: &str, pods: usize) -> f64 {
    let api = workload::namespace("peer", name);
    wait_for(Duration::from_millis(250), || operator_metric("spillway_unowned_pods") >= 0.75 * pods as f64);
    let time = workload::deploy(&api, name, pods);
    assert!(operator_metric("spillway_unowned_pods") > 0.0, "adoption ended before the peer's Deployment did");
    time
}

/// The Deployment is made in `api`, and its pods really run in `host`.
fn live(api: &Api, host: &Api, pods: usize) -> Life {
    meter::await_quiet();
    let on_host = Sightings::of_pods(host);
    let before = Costs::now();
    let started = Instant::now();
    let ready = workload::deploy(api, "checkout", pods);
    let settled = seconds(started, on_host.reach("owned", pods)).max(ready);
    drop(on_host);
    meter::await_quiet();
    let costs_until_settled = before.since_per_pod(pods);
    progress(&format!("settled after {settled:.1} s; for each pod: {costs_until_settled:.2?}"));

    let started = Instant::now();
    api.patch("deployments", "checkout", "spec: {template: {metadata: {annotations: {revision: second}}}}");
    wait_for(Duration::from_millis(250), || {
        let status = &api.get("deployments", "checkout")["status"];
        status["observedGeneration"] == 2
            && ["replicas", "updatedReplicas", "availableReplicas"].iter().all(|count| status[count] == pods)
    });
    let rolled = started.elapsed().as_secs_f64();
    progress(&format!("rolled after {rolled:.1} s"));

    let started = Instant::now();
    api.delete("deployments", "checkout");
    for side in [api, host] {
        let first = || side.raw(&format!("{}?limit=1", side.path("pods"))).unwrap();
        wait_for(Duration::from_millis(250), || items(&yaml(&first())["items"]).is_empty());
    }
    Life { ready, settled, costs_until_settled, rolled, deleted: started.elapsed().as_secs_f64() }
}

/// Pods that no controller paces, and what the adoption of such pods and of replicas costs the peer's own work.
pub fn plain_pods() -> Vec<Figure> {
    let pods = scaled(1000);
    let own_pods = pods / 5;
    let _nodes = hollow::nodes_for(2 * pods + 3 * own_pods);
    let (home, _) = workload::offloaded("shop", "peer");
    let own = workload::namespace("peer", "own");
    let burst = |api: &Api| {
        meter::await_quiet();
        let seen = Sightings::of_pods(api);
        let before = Costs::now();
        let started = Instant::now();
        workload::for_each(pods, |number| _ = api.create(workload::pod(&format!("checkout-{number}"))));
        let time = seconds(started, seen.reach("ready", pods));
        progress(&format!(
            "Ready in {} after {time:.1} s; for each pod: {:.2?}",
            api.namespace,
            before.since_per_pod(pods)
        ));
        time
    };
    let alone = workload::deploy(&own, "alone", own_pods);
    let baseline = burst(&workload::namespace("peer", "direct"));
    let offloaded = burst(&home);
    let beside_plain = beside_adoption("beside-plain", own_pods);
    workload::clear(&home);
    // Replicas are adopted at full pace only once they have waited for 10 s.
    home.create(workload::replicated("Deployment", "checkout", pods));
    let beside_replicas = beside_adoption("beside-replicas", own_pods);
    let own = |case, time| Figure::new(case, "s", [time]).against([alone]).at_most(2.0);
    vec![
        Figure::new("1,000 plain pods at once, until all are Ready", "s", [offloaded]).against([baseline]).at_most(2.0),
        own("The peer's own Deployment of 200, during their adoption", beside_plain),
        own("The same, during the adoption of a Deployment of 1,000", beside_replicas),
    ]
}
