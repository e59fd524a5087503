//! Renders resource usage in a kubelet's formats. The peer's metrics API gives rates, which are integrated
//! into the counters that metrics-server expects.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::k8s::object::{Key, MetaExt};
use crate::k8s::resources::{Quantities, parse_quantity};

/// No CPU rate or counter is less than this, since metrics-server drops a whole pod or node over a zero.
const LEAST_CORES: f64 = 1e-9;
/// A container that is first seen at a lower age than this is counted from its start.
const YOUNG_SECONDS: i64 = 60;

/// The usage of one container at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub pod: Key,
    /// The home pod's UID.
    pub uid: String,
    pub container: String,
    pub image: String,
    pub started: Timestamp,
    pub at: Timestamp,
    pub cores: f64,
    pub bytes: u64,
}

/// What we read of metrics.k8s.io's PodMetrics.
#[derive(Deserialize)]
pub struct PodMetrics {
    timestamp: Timestamp,
    containers: Vec<ContainerMetrics>,
}

#[derive(Deserialize)]
struct ContainerMetrics {
    name: String,
    #[serde(default)]
    usage: Quantities,
}

/// The running containers of a home pod, as its foreign pod's PodMetrics has them.
pub fn samples(home: &Pod, metrics: &PodMetrics) -> Vec<Sample> {
    let Some(status) = &home.status else { return Vec::new() };
    let containers = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    containers.filter_map(|container| sample(home, container, metrics)).collect()
}

fn sample(home: &Pod, container: &ContainerStatus, metrics: &PodMetrics) -> Option<Sample> {
    let usage = &metrics.containers.iter().find(|measured| measured.name == container.name)?.usage;
    let started = container.state.as_ref()?.running.as_ref()?.started_at.as_ref()?;
    let cores = parse_cores(&usage.get("cpu")?.0)?;
    let millibytes = parse_quantity(&usage.get("memory")?.0)?;
    let bytes = u64::try_from(millibytes / 1000).ok()?;
    Some(Sample {
        pod: Key::new(home.metadata.namespace.clone()?, home.metadata.name()),
        uid: home.metadata.uid().to_owned(),
        container: container.name.clone(),
        image: container.image.clone(),
        started: started.0,
        at: metrics.timestamp,
        cores: cores.max(LEAST_CORES),
        bytes: bytes.max(1),
    })
}

/// Parses nanocores without `parse_quantity`, which is exact only to a thousandth of a core. Idle containers use less.
fn parse_cores(quantity: &str) -> Option<f64> {
    if let Some(digits) = quantity.strip_suffix('n')
        && let Ok(nanocores) = digits.parse::<u64>()
    {
        return Some(nanocores as f64 / 1e9);
    }
    Some(parse_quantity(quantity)? as f64 / 1e3)
}

/// The usage of a container, a pod or a node, with its counter.
#[derive(Clone, Copy)]
struct Reading {
    at: Timestamp,
    cores: f64,
    /// The CPU time that has been used so far.
    seconds: f64,
    bytes: u64,
}

impl Reading {
    fn sum<'a>(readings: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = Self { at: Timestamp::UNIX_EPOCH, cores: 0.0, seconds: 0.0, bytes: 0 };
        for reading in readings {
            sum.at = sum.at.max(reading.at);
            sum.cores += reading.cores;
            sum.seconds += reading.seconds;
            sum.bytes = sum.bytes.saturating_add(reading.bytes);
        }
        sum
    }

    /// Adds the reading to an entry of /stats/summary.
    fn add_to(&self, mut entry: Value) -> Value {
        entry["cpu"] = json!({
            "time": Time(self.at),
            "usageNanoCores": (self.cores * 1e9) as u64,
            "usageCoreNanoSeconds": (self.seconds * 1e9) as u64,
        });
        entry["memory"] = json!({"time": Time(self.at), "workingSetBytes": self.bytes});
        entry
    }
}

/// The CPU time that this many cores use between two moments.
fn cpu_seconds(cores: f64, from: Timestamp, to: Timestamp) -> f64 {
    cores * to.duration_since(from).as_secs_f64().max(0.0)
}

struct Container {
    started: Timestamp,
    image: String,
    reading: Reading,
}

/// The containers of one pod, by name.
type Containers = BTreeMap<String, Container>;

fn total(containers: &Containers) -> Reading {
    Reading::sum(containers.values().map(|container| &container.reading))
}

/// Advances a container's counter to its new sample.
fn counter_at(sample: &Sample, earlier: Option<&Container>) -> f64 {
    if let Some(earlier) = earlier
        && earlier.started == sample.started
    {
        return earlier.reading.seconds + cpu_seconds(sample.cores, earlier.reading.at, sample.at);
    }
    if sample.at.duration_since(sample.started).as_secs() < YOUNG_SECONDS {
        return LEAST_CORES + cpu_seconds(sample.cores, sample.started, sample.at);
    }
    // The counter of an older container starts near zero. metrics-server may still hold a reading from before the
    // operator restarted. If we estimated the container's whole life, it would count all that as use since that
    // reading.
    LEAST_CORES
}

/// Collects series, and writes them in Prometheus' text format.
#[derive(Default)]
struct Page {
    series_by_name: BTreeMap<String, Vec<Metric>>,
}

impl Page {
    /// Adds the series of one reading. Their names start with `level`, which is node, pod or container.
    fn add(&mut self, level: &str, labels: &[LabelPair], reading: &Reading, started: Option<Timestamp>) {
        self.add_series(format!("{level}_cpu_usage_seconds_total"), labels, reading.seconds, reading.at);
        self.add_series(format!("{level}_memory_working_set_bytes"), labels, reading.bytes as f64, reading.at);
        if let Some(started) = started {
            self.add_series(format!("{level}_start_time_seconds"), labels, started.as_second() as f64, reading.at);
        }
    }

    fn add_series(&mut self, name: String, labels: &[LabelPair], value: f64, at: Timestamp) {
        let mut metric = Metric::from_label(labels.to_vec());
        if is_counter(&name) {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        metric.set_timestamp_ms(at.as_millisecond());
        self.series_by_name.entry(name).or_default().push(metric);
    }

    fn text(self) -> String {
        let mut families = Vec::new();
        for (name, series) in self.series_by_name {
            let mut family = MetricFamily::default();
            family.set_field_type(if is_counter(&name) { MetricType::COUNTER } else { MetricType::GAUGE });
            family.set_name(name);
            family.set_metric(series);
            families.push(family);
        }
        prometheus::TextEncoder.encode_to_string(&families).unwrap_or_default()
    }
}

fn is_counter(name: &str) -> bool {
    name.ends_with("_total")
}

fn label(name: &str, value: &str) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.to_owned());
    pair.set_value(value.to_owned());
    pair
}

/// cAdvisor gives every series all of these labels, and leaves empty those that do not apply.
#[derive(Clone, Copy, Default)]
struct CadvisorLabels<'a> {
    container: &'a str,
    /// The path of the cgroup.
    id: &'a str,
    image: &'a str,
    namespace: &'a str,
    pod: &'a str,
}

impl CadvisorLabels<'_> {
    fn pairs(&self) -> [LabelPair; 5] {
        [
            label("container", self.container),
            label("id", self.id),
            label("image", self.image),
            label("namespace", self.namespace),
            label("pod", self.pod),
        ]
    }
}

/// Tells a pod from an earlier one of the same name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PodId {
    key: Key,
    uid: String,
}

/// The counters of one virtual node.
#[derive(Default)]
pub struct Meter {
    node: Option<Reading>,
    pods: BTreeMap<PodId, Containers>,
}

impl Meter {
    /// Advances the counters, and forgets the containers that have no sample.
    pub fn update(&mut self, samples: Vec<Sample>, now: Timestamp) {
        let earlier_pods = std::mem::take(&mut self.pods);
        for sample in samples {
            let pod = PodId { key: sample.pod.clone(), uid: sample.uid.clone() };
            let earlier = earlier_pods.get(&pod).and_then(|containers| containers.get(&sample.container));
            let seconds = counter_at(&sample, earlier);
            let reading = Reading { at: sample.at, cores: sample.cores, seconds, bytes: sample.bytes };
            let container = Container { started: sample.started, image: sample.image, reading };
            self.pods.entry(pod).or_default().insert(sample.container, container);
        }
        let total = Reading::sum(self.pods.values().flatten().map(|(_, container)| &container.reading));
        let cores = total.cores.max(LEAST_CORES);
        // The node has a counter of its own, since the sum of its pods' counters would fall when a pod leaves.
        let seconds = match self.node {
            Some(earlier) => earlier.seconds + cpu_seconds(cores, earlier.at, now),
            None => LEAST_CORES,
        };
        self.node = Some(Reading { at: now, cores, seconds, bytes: total.bytes.max(1) });
    }

    /// The body of /metrics/resource.
    pub fn exposition(&self) -> String {
        let mut page = Page::default();
        if let Some(node) = &self.node {
            page.add("node", &[], node, None);
        }
        for (PodId { key, .. }, containers) in &self.pods {
            let labels = [label("namespace", &key.namespace), label("pod", &key.name)];
            page.add("pod", &labels, &total(containers), None);
            for (name, container) in containers {
                let labels = [label("container", name), label("namespace", &key.namespace), label("pod", &key.name)];
                page.add("container", &labels, &container.reading, Some(container.started));
            }
        }
        page.text()
    }

    /// The body of /metrics/cadvisor, where a node and a pod are containers without a name or an image.
    pub fn cadvisor(&self) -> String {
        let mut page = Page::default();
        if let Some(node) = &self.node {
            let labels = CadvisorLabels { id: "/", ..CadvisorLabels::default() };
            page.add("container", &labels.pairs(), node, None);
        }
        for (PodId { key, uid }, containers) in &self.pods {
            let pod_cgroup = format!("/kubepods/pod{uid}");
            let of_pod = CadvisorLabels {
                id: &pod_cgroup,
                namespace: &key.namespace,
                pod: &key.name,
                ..CadvisorLabels::default()
            };
            page.add("container", &of_pod.pairs(), &total(containers), None);
            for (name, container) in containers {
                let cgroup = format!("{pod_cgroup}/{name}");
                let labels = CadvisorLabels { container: name, id: &cgroup, image: &container.image, ..of_pod };
                page.add("container", &labels.pairs(), &container.reading, Some(container.started));
            }
        }
        page.text()
    }

    /// The body of /stats/summary, for which k8s-openapi has no types.
    pub fn summary(&self, node_name: &str) -> Value {
        let node = self.node.map(|reading| reading.add_to(json!({"nodeName": node_name})));
        let pods: Vec<_> = self.pods.iter().map(|(pod, containers)| pod_summary(pod, containers)).collect();
        json!({"node": node, "pods": pods})
    }
}

fn pod_summary(pod: &PodId, containers: &Containers) -> Value {
    let mut entries = Vec::new();
    for (name, container) in containers {
        entries.push(container.reading.add_to(json!({"name": name, "startTime": Time(container.started)})));
    }
    let started = containers.values().map(|container| container.started).min();
    total(containers).add_to(json!({
        "podRef": {"name": pod.key.name, "namespace": pod.key.namespace, "uid": pod.uid},
        "startTime": started.map(Time),
        "containers": entries,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{at, home_pod, typed};

    #[test]
    fn a_restart_never_makes_a_counter_leap() {
        let seconds = |meter: &mut Meter, second, cores| {
            let (pod, uid, container) = (Key::new("shop", "web"), String::new(), String::new());
            meter.update(
                vec![Sample {
                    pod,
                    uid,
                    container,
                    image: String::new(),
                    started: at(0),
                    at: at(second),
                    cores,
                    bytes: 1,
                }],
                at(second),
            );
            meter.pods.values().flatten().map(|(_, container)| container.reading.seconds).sum::<f64>()
        };
        let mut first = Meter::default();
        let before = [10, 86_400].map(|second| seconds(&mut first, second, 0.1))[1];
        assert!(seconds(&mut Meter::default(), 86_415, 0.2) - before <= 15.0 * 0.2);
    }

    #[test]
    fn rates_become_counters_that_never_fall() {
        let pod = serde_json::from_value(home_pod(
            "status: {containerStatuses: [{name: main, image: 'a\"b', state: {running: {startedAt: '1970-01-01T00:00:10Z'}}}]}",
        ))
        .unwrap();
        let sample = |second, cpu| {
            samples(
                &pod,
                &typed(&format!(
                    "{{timestamp: '{}', containers: [{{name: main, usage: {{cpu: {cpu}, memory: 2Ki}}}}, {{name: injected}}]}}",
                    at(second)
                )),
            )
        };
        let mut meter = Meter::default();
        meter.update(sample(20, "500m"), at(20));
        meter.update(sample(30, "250000000n"), at(30));
        insta::assert_snapshot!(meter.exposition() + &meter.cadvisor());
        assert_eq!(meter.summary("n")["pods"][0]["containers"][0]["cpu"]["usageNanoCores"], 250_000_000);
        meter.update(Vec::new(), at(40));
        assert!(meter.pods.is_empty() && meter.node.unwrap().seconds > 2.5);
    }
}
