//! What processes cost, as the kernel counts it.

use std::time::{Duration, Instant};

use crate::figure::Figure;
use crate::harness::{Api, lab, operator_metric_where, until};
use crate::sightings::wait_for;

/// The unit of the times in /proc.
const TICKS: f64 = 100.0;
const OPERATOR: &str = "/proc/$(pgrep -x spillway)";
const API_SERVER: &str = "/proc/$(cat /run/kube-apiserver.pid)";

fn on_node(node: &str, script: &str) -> String {
    lab(&["in", node, "sh", "-c", script])
}

pub fn in_operator_network(command: &str) {
    on_node("home-1", &format!("nsenter --net={OPERATOR}/ns/net {command}"));
}

fn field(line: &str, index: usize) -> f64 {
    line.split_whitespace().nth(index).unwrap().parse().unwrap()
}

fn cpu_seconds(node: &str, process: &str) -> f64 {
    let stat = on_node(node, &format!("cat {process}/stat"));
    (field(&stat, 13) + field(&stat, 14)) / TICKS
}

fn machine_cpu_seconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    [1, 2, 3, 6, 7].map(|index| field(&stat, index)).iter().sum::<f64>() / TICKS
}

pub fn operator_cpu_seconds() -> f64 {
    cpu_seconds("home-1", OPERATOR)
}

fn megabytes(name: &str) -> f64 {
    field(&on_node("home-1", &format!("grep ^{name}: {OPERATOR}/status")), 1) * 1024.0 / 1e6
}

/// The operator's resident memory in MB, the pages of its program included.
pub fn resident() -> f64 {
    megabytes("VmRSS")
}

/// The most that it has held since it started.
pub fn peak() -> f64 {
    megabytes("VmHWM")
}

/// When the operator's process started.
pub fn operator_start() -> Instant {
    let ticks = field(&on_node("home-1", &format!("cat {OPERATOR}/stat")), 21);
    let uptime = field(&std::fs::read_to_string("/proc/uptime").unwrap(), 0);
    Instant::now().checked_sub(Duration::from_secs_f64(uptime - ticks / TICKS)).unwrap()
}

/// Stops the operator, does `meanwhile`, and has it started again.
pub fn restart_operator(meanwhile: impl FnOnce()) {
    let system = Api::of("home").within("spillway-system");
    system.patch("deployments", "spillway", "spec: {replicas: 0}");
    until(|| system.names("pods", "app.kubernetes.io/component=operator"), Vec::is_empty);
    meanwhile();
    await_quiet();
    system.patch("deployments", "spillway", "spec: {replicas: 1}");
}

pub fn await_operator() {
    Api::of("home").within("spillway-system").wait("deployments", "spillway", |it| it["status"]["readyReplicas"] == 1);
    await_quiet();
}

/// Waits for a second in which less than one core was busy.
pub fn await_quiet() {
    let mut before = f64::MIN;
    wait_for(Duration::from_secs(1), || {
        let now = machine_cpu_seconds();
        now - std::mem::replace(&mut before, now) < 0.8
    });
}

/// The operator's calls whose labels hold this text.
pub fn calls(labels: &str) -> f64 {
    operator_metric_where(|series| series.starts_with("spillway_api_requests_total") && series.contains(labels))
}

/// The sum of an API server's series of this name whose labels hold this text.
pub fn server_metric(cluster: &str, name: &str, label: &str) -> f64 {
    let metrics = Api::of(cluster).raw("/metrics").unwrap();
    let series = metrics.lines().filter(|line| line.starts_with(name));
    series.filter(|line| line.contains(label)).map(|line| field(line, 1)).sum()
}

/// Running totals.
#[derive(Clone, Copy)]
pub struct Costs {
    pub operator_cpu: f64,
    servers_cpu: f64,
    machine_cpu: f64,
    calls_home: f64,
    calls_peer: f64,
}

impl Costs {
    pub fn now() -> Self {
        Self {
            operator_cpu: operator_cpu_seconds(),
            servers_cpu: cpu_seconds("home-1", API_SERVER) + cpu_seconds("peer-1", API_SERVER),
            machine_cpu: machine_cpu_seconds(),
            calls_home: calls(r#"side="home""#),
            calls_peer: calls(r#"side="peer""#),
        }
    }

    /// What each pod has cost since, with CPU in milliseconds.
    pub fn since_per_pod(self, pods: usize) -> Self {
        let (now, pods) = (Self::now(), pods as f64);
        Self {
            operator_cpu: (now.operator_cpu - self.operator_cpu) * 1000.0 / pods,
            servers_cpu: (now.servers_cpu - self.servers_cpu) * 1000.0 / pods,
            machine_cpu: (now.machine_cpu - self.machine_cpu) * 1000.0 / pods,
            calls_home: (now.calls_home - self.calls_home) / pods,
            calls_peer: (now.calls_peer - self.calls_peer) / pods,
        }
    }

    pub fn figures(rounds: &[Self], baseline: &[Self], what: &str) -> [Figure; 5] {
        let each = |rounds: &[Self], pick: fn(&Self) -> f64| rounds.iter().map(pick).collect::<Vec<_>>();
        let figure = |name: &str, unit, pick| Figure::new(&format!("{what}: {name}"), unit, each(rounds, pick));
        [
            figure("operator CPU per pod", "ms", |costs| costs.operator_cpu),
            figure("CPU of both API servers per pod", "ms", |costs| costs.servers_cpu)
                .against(each(baseline, |costs| costs.servers_cpu)),
            figure("CPU of the whole machine per pod", "ms", |costs| costs.machine_cpu)
                .against(each(baseline, |costs| costs.machine_cpu)),
            figure("calls to home per pod", "calls", |costs| costs.calls_home),
            figure("calls to the peer per pod", "calls", |costs| costs.calls_peer),
        ]
    }
}
