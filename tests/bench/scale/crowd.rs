//! Ten Deployments of 1,000 pods, each in its own namespace, with the controller managers' rate raised.

use std::time::Duration;

use crate::figure::{Figure, progress, rounds};
use crate::harness::{Api, Value, json, lab_file, operator_log, text, until};
use crate::meter::{self, Costs};
use crate::sightings::{Sightings, seconds, wait_for};
use crate::{hollow, workload};

const GROUP: usize = 1000;
const GROUPS: usize = 10;
const REST: Duration = Duration::from_secs(20);
const RENEW_AT: &str = "spillway.dev/renew-at";
/// Of the default service account token.
const RENEWAL_PERIOD: Duration = Duration::from_mins(36);

pub fn run() -> Vec<Figure> {
    let (home, _nodes) = (Api::of("home"), hollow::nodes_for(GROUP * GROUPS));
    home.patch("foreignclusters", "peer", "spec: {replicaSetsPerSecond: 50}");
    let spaces: Vec<_> = (0..GROUPS).map(|number| workload::offloaded(&format!("shop-{number}"), "peer")).collect();
    let beats = Sightings::of(&home.within("kube-node-lease"), "leases", "metadata.name=spillway-peer", |lease| {
        vec![("renewed", text(&lease.data["spec"]["renewTime"]).to_owned())]
    });
    meter::await_quiet();
    let (empty, start) = (meter::resident(), Costs::now());
    let mut per_pod = Vec::new();
    for ((home, abroad), groups) in spaces.iter().zip(1..) {
        let foreign = Sightings::of_pods(abroad);
        workload::deploy(home, &format!("checkout-{groups}"), GROUP);
        foreign.reach("owned", GROUP);
        meter::await_quiet();
        let (pods, resident) = (groups * GROUP, meter::resident());
        let costs = start.since_per_pod(pods);
        progress(&format!("{pods} pods adopted: {resident:.1} MB, {:.2} ms of CPU each", costs.operator_cpu));
        per_pod.push((costs, (resident - empty) * 1000.0 / pods as f64));
    }
    let ((first_costs, first_memory), (costs, memory)) = (per_pod[0], per_pod[GROUPS - 1]);
    let resting: Vec<_> = (0..rounds()).map(|_| share_of_a_core()).collect();
    let renewals = share_for_renewals(&spaces[0].1);
    let renewing: Vec<_> = resting.iter().map(|share| share + renewals).collect();
    relist();
    let peak = meter::peak();
    progress(&format!("relisted: {peak:.1} MB at the peak; at rest {resting:.2?}% of a core"));
    let mut beats: Vec<_> = beats.all("renewed").into_values().collect();
    beats.sort();
    let gaps: Vec<_> = beats.windows(2).map(|pair| seconds(pair[0], pair[1])).collect();

    let (mut serving, mut written, mut restart_peaks) = (Vec::new(), 0, Vec::new());
    for round in 0..rounds() {
        let (time, writes) = restart(&spaces, &format!("newcomer-{round}"));
        progress(&format!("restarted: serving after {time:.1} s"));
        serving.push(time);
        written += writes;
        restart_peaks.push(meter::peak());
    }
    let mut figures = vec![
        Figure::new("10,000 pods: peak memory, through a relist", "MB", [peak]).at_most(80.0),
        Figure::new("10,000 pods: peak memory after a restart", "MB", restart_peaks).at_most(80.0),
        Figure::new("10,000 pods: from a restart to a new pod in every namespace", "s", serving).at_most(15.0),
        Figure::new("10,000 pods: writes to them after those restarts", "", [written as f64]).at_most(0.0),
        Figure::new("10,000 pods: CPU at rest, token renewals included", "% of a core", renewing).at_most(0.5),
        Figure::new("Of that, between renewals", "% of a core", resting),
        Figure::new("10,000 pods: time between heartbeats, due every 10 s", "s", gaps),
        Figure::new("Memory per pod, 10,000 against 1,000", "kB", [memory]).against([first_memory]).at_most(1.2),
        Figure::new("Operator CPU per pod, 10,000 against 1,000", "ms", [costs.operator_cpu])
            .against([first_costs.operator_cpu])
            .at_most(1.1),
    ];
    figures.extend(Costs::figures(&[costs], &[], "10,000 pods, all adopted").into_iter().skip(1));
    figures
}

fn share_of_a_core() -> f64 {
    let before = meter::operator_cpu_seconds();
    std::thread::sleep(REST);
    100.0 * (meter::operator_cpu_seconds() - before) / REST.as_secs_f64()
}

/// What renewing every pod's token adds to that on average, from making one namespace's renewals due.
fn share_for_renewals(abroad: &Api) -> f64 {
    let tokens =
        abroad.list("secrets", "").into_iter().filter(|secret| secret["metadata"]["annotations"][RENEW_AT].is_string());
    let names: Vec<_> = tokens.map(|secret| text(&secret["metadata"]["name"]).to_owned()).collect();
    assert_eq!(names.len(), GROUP);
    let updates = || meter::calls(r#"side="peer",verb="update""#);
    let (done, before) = (updates() + GROUP as f64, meter::operator_cpu_seconds());
    let due = json!({"metadata": {"annotations": {RENEW_AT: "2000-01-01T00:00:00Z"}}}).to_string();
    workload::for_each(GROUP, |number| _ = abroad.patch("secrets", &names[number], &due));
    wait_for(Duration::from_secs(1), || updates() >= done);
    meter::await_quiet();
    100.0 * (meter::operator_cpu_seconds() - before) * GROUPS as f64 / RENEWAL_PERIOD.as_secs_f64()
}

/// Resets the operator's connections to both clusters until every watch has given up resuming.
fn relist() {
    let reject = |change: &str, port: u16| {
        meter::in_operator_network(&format!(
            "iptables {change} OUTPUT -p tcp --dport {port} -j REJECT --reject-with tcp-reset"
        ));
    };
    // The peer first. Home's turn is then short enough for the operator to keep its Lease, and so its caches.
    let sides = [(6443, "ReplicaSet", GROUPS), (443, "ForeignCluster", 1)];
    let lists = meter::calls(r#"code="200""#);
    for (port, kind, watches) in sides {
        reject("-I", port);
        let has_failed = |line: &&str| line.contains("cannot watch") && line.contains(kind);
        until(operator_log, |log| log.lines().filter(has_failed).count() >= watches);
    }
    for (port, ..) in &sides {
        reject("-D", *port);
    }
    // Home pods, foreign pods, ReplicaSets and Secrets, in pages.
    wait_for(Duration::from_secs(1), || meter::calls(r#"code="200""#) - lists >= (4 * GROUP * GROUPS / 50) as f64);
    meter::await_quiet();
    assert!(!operator_log().contains("lost the Lease"), "the operator started afresh, which is no relist");
}

/// The seconds from the process's start until the pod that was bound meanwhile in each namespace exists on the
/// peer, and the operator's writes to other pods, their ReplicaSets and their Secrets.
fn restart(spaces: &[(Api, Api)], name: &str) -> (f64, usize) {
    let logs = || ["home", "peer"].map(|side| std::fs::read_to_string(lab_file(&format!("{side}/audit.log"))).unwrap());
    let watch =
        |abroad| Sightings::of(abroad, "pods", &format!("metadata.name={name}"), |_| vec![("exists", String::new())]);
    let newcomers: Vec<_> = spaces.iter().map(|(_, abroad)| watch(abroad)).collect();
    let before = logs().map(|log| log.len());
    meter::restart_operator(|| spaces.iter().for_each(|(home, _)| _ = home.create(workload::bound_pod(name, "peer"))));
    let created = newcomers.iter().map(|newcomer| newcomer.reach("exists", 1)).max().unwrap();
    let time = seconds(meter::operator_start(), created);
    meter::await_operator();
    let logs = logs();
    let writes = logs.iter().zip(before).flat_map(|(log, skipped)| log[skipped..].lines());
    let of_others = writes.map(|line| serde_json::from_str::<Value>(line).unwrap()).filter(|write| {
        let target = &write["objectRef"];
        let is_newcomers = target["name"] == name || (target["resource"] == "secrets" && write["verb"] == "create");
        ["pods", "replicasets", "secrets"].contains(&text(&target["resource"]))
            && text(&target["namespace"]).starts_with("shop-")
            && !is_newcomers
    });
    (time, of_others.count())
}
