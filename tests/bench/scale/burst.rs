//! A thousand pods at once, with the controller managers' default flags.

use std::time::{Duration, Instant};

use kube::api::DynamicObject;

use crate::figure::{Figure, progress, quantile, rounds};
use crate::harness::{Api, decode, encode, json, operator_metric, peer_through, spillway};
use crate::meter::{self, Costs};
use crate::sightings::{Sightings, seconds};
use crate::{distance, hollow, workload};

type Rounds = (Vec<f64>, Vec<Costs>);

const PODS: usize = 1000;
/// The size of the peer's own Deployment.
const OWN_PODS: usize = 200;

pub fn deployment(released: &Figure) -> Vec<Figure> {
    let (time, [costs, baseline]) = deployments("A Deployment of 1,000, until all are Ready", rounds());
    let [operator, servers, rest @ ..] = Costs::figures(&costs, &baseline, "That Deployment");
    let operator = Figure { case: format!("{}, against the last release", operator.case), ..operator };
    let limited = [time.at_most(1.1), operator.against(released.samples.clone()).at_most(0.6), servers.at_most(2.5)];
    limited.into_iter().chain(rest).collect()
}

/// What the installed operator's CPU is held against. The first figure is that CPU.
pub fn released_deployment() -> Vec<Figure> {
    let (_nodes, (home, _)) = (hollow::nodes_for(PODS), workload::offloaded("shop", "peer"));
    let costs: Vec<_> = (0..rounds()).map(|_| (workload::clear(&home), measure(&home).1).1).collect();
    Costs::figures(&costs, &[], "The last release").into()
}

fn measure(api: &Api) -> (f64, Costs) {
    let before = Costs::now();
    (workload::deploy(api, "checkout", PODS), before.since_per_pod(PODS))
}

/// With slower controller managers, a small machine is no longer what the pods wait for. One round shows that.
pub fn unhurried_deployment() -> Vec<Figure> {
    vec![deployments("That Deployment, with the controller managers at half their rate", 1).0]
}

/// The time against its baseline, and the costs of each.
fn deployments(case: &str, rounds: usize) -> (Figure, [Vec<Costs>; 2]) {
    let _nodes = hollow::nodes_for(PODS);
    let ((home, _), direct) = (workload::offloaded("shop", "peer"), workload::namespace("peer", "direct"));
    let measure = |api: &Api| {
        [&home, &direct].into_iter().for_each(workload::clear);
        measure(api)
    };
    let ((baseline, baseline_costs), (offloaded, costs)): (Rounds, Rounds) =
        (0..rounds).map(|_| (measure(&direct), measure(&home))).unzip();
    (Figure::new(case, "s", offloaded).against(baseline), [costs, baseline_costs])
}

pub fn bound_pods() -> Vec<Figure> {
    let (_nodes, direct) = (hollow::nodes_for(PODS + OWN_PODS), workload::namespace("peer", "direct"));
    let near = Stage::on("peer");
    let (mut times, mut secret_lags, mut slice_lags) = (Vec::new(), Vec::new(), Vec::new());
    let (mut alone, mut alongside) = (Vec::new(), Vec::new());
    for _ in 0..rounds() {
        alone.push(workload::deploy(&direct, "own", OWN_PODS));
        workload::clear(&direct);
        let (time, [secret, slice]) = near.burst();
        times.push(time);
        secret_lags.extend(secret);
        slice_lags.extend(slice);
        alongside.push(workload::deploy(&direct, "own", OWN_PODS));
        assert!(operator_metric("spillway_unowned_pods") > 0.0, "adoption ended before the peer's Deployment did");
        [&near.home, &direct].into_iter().for_each(workload::clear);
    }

    spillway("unpeer peer").ok();
    let relay = distance::relay(Duration::from_millis(100));
    peer_through(&relay, "far");
    let far = Stage::on("far");
    let distant: Vec<_> = (0..rounds()).map(|_| (far.burst().0, workload::clear(&far.home)).0).collect();

    // Once is enough: the controller manager's rate limit sets this time.
    let (pods, started) = (Sightings::of_pods(&direct), Instant::now());
    workload::for_each(PODS, |number| {
        _ = direct.create(workload::replicated("ReplicaSet", &format!("set-{number}"), 1));
    });
    let baseline = seconds(started, pods.reach("exists", PODS));
    vec![
        Figure::new("1,000 bound pods, until all exist on the peer", "s", times.clone())
            .against([baseline])
            .at_most(1.0 / 7.0),
        Figure::new("A Secret's change to its copy, during that burst", "ms", secret_lags).tail_at_most(250.0),
        Figure::new("An endpoint's change to its copy, during that burst", "ms", slice_lags).tail_at_most(250.0),
        Figure::new("That burst to a peer 100 ms away", "s", distant).against(times).at_most(1.5),
        Figure::new("The peer's own Deployment of 200, during adoption", "s", alongside).against(alone).at_most(2.0),
    ]
}

/// A namespace with a Secret and an EndpointSlice that can each carry a counter.
struct Stage {
    peer: &'static str,
    home: Api,
    abroad: Api,
}

impl Stage {
    fn on(peer: &'static str) -> Self {
        let (home, abroad) = workload::offloaded(&format!("shop-{peer}"), peer);
        home.make("Secret", "counter", "{metadata: {annotations: {spillway.dev/reflect: 'true'}}}");
        let slice = "{metadata: {labels: {kubernetes.io/service-name: inventory}}, addressType: IPv4}";
        home.make("EndpointSlice", "counter", slice);
        Self { peer, home, abroad }
    }

    fn count(&self, plural: &str, count: usize) {
        let patch = match plural {
            "secrets" => json!({"data": {"count": encode(count.to_string())}}),
            _ => json!({"endpoints": [{"addresses": ["10.1.1.200"], "hostname": count.to_string()}]}),
        };
        self.home.patch(plural, "counter", &patch.to_string());
    }

    /// The seconds from the operator's start until all pods exist, and the lags of changes meanwhile.
    fn burst(&self) -> (f64, [Vec<f64>; 2]) {
        let pods = Sightings::of_pods(&self.abroad);
        for plural in ["secrets", "endpointslices"] {
            self.count(plural, 0);
            self.abroad.exists(plural, "counter");
        }
        meter::await_quiet();
        meter::restart_operator(|| {
            workload::for_each(PODS, |number| {
                self.home.create(workload::bound_pod(&format!("checkout-{number}"), self.peer));
            });
        });
        let lags = std::thread::scope(|scope| {
            let pods = &pods;
            ["secrets", "endpointslices"]
                .map(|plural| scope.spawn(move || self.lags(plural, pods)))
                .map(|thread| thread.join().unwrap())
        });
        let time = seconds(meter::operator_start(), pods.reach("exists", PODS));
        let tails = lags.each_ref().map(|lags| [0.5, 0.99].map(|share| quantile(lags, share)));
        progress(&format!("{PODS} pods exist after {time:.1} s; lags in ms, median and p99: {tails:.0?}"));
        pods.reach("ready", PODS);
        meter::await_quiet();
        (time, lags)
    }

    /// Changes an object five times a second while pods arrive. A change is there once it or a later one is.
    fn lags(&self, plural: &str, pods: &Sightings) -> Vec<f64> {
        let copies = Sightings::of(&self.abroad, plural, "metadata.name=counter", |copy: &DynamicObject| {
            let count = copy.data["endpoints"][0]["hostname"].as_str().map(str::to_owned);
            vec![("count", count.unwrap_or_else(|| decode(&copy.data["data"]["count"])))]
        });
        pods.reach("exists", 1);
        let mut changes = Vec::new();
        while pods.count("exists") < PODS {
            self.count(plural, changes.len() + 1);
            changes.push(Instant::now());
            std::thread::sleep(Duration::from_millis(200));
        }
        copies.when("count", &changes.len().to_string());
        let seen = copies.all("count");
        let arrival = |first: usize| (first..).find_map(|count| seen.get(&count.to_string())).unwrap();
        changes.iter().zip(1..).map(|(changed, count)| 1000.0 * seconds(*changed, *arrival(count))).collect()
    }
}
