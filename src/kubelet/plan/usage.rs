//! Resource usage in a kubelet's formats. The peer's metrics API gives rates, which are integrated
//! into the counters that metrics-server expects.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::k8s::object::{Key, MetaExt};
use crate::k8s::resources::{Quantities, parse_quantity};

/// metrics-server drops a whole pod or node over a zero.
const LEAST_CORES: f64 = 1e-9;

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub pod: Key,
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
    let statuses = home
        .status
        .iter()
        .flat_map(|status| status.container_statuses.iter().chain(&status.init_container_statuses).flatten());
    let sample = |status: &k8s_openapi::api::core::v1::ContainerStatus| {
        let usage = &metrics.containers.iter().find(|container| container.name == status.name)?.usage;
        let cpu = &usage.get("cpu")?.0;
        // Quantities are read to a thousandth, and idle containers use less.
        let cores = cpu
            .strip_suffix('n')
            .and_then(|nano| Some(nano.parse::<u64>().ok()? as f64 / 1e9))
            .or_else(|| Some(parse_quantity(cpu)? as f64 / 1e3))?;
        Some(Sample {
            pod: Key::new(home.metadata.namespace.clone()?, home.metadata.name()),
            uid: home.metadata.uid().to_owned(),
            container: status.name.clone(),
            image: status.image.clone(),
            started: status.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0,
            at: metrics.timestamp,
            cores: cores.max(LEAST_CORES),
            bytes: u64::try_from(parse_quantity(&usage.get("memory")?.0)? / 1000).ok()?.max(1),
        })
    };
    statuses.filter_map(sample).collect()
}

#[derive(Clone, Copy)]
struct Reading {
    at: Timestamp,
    cores: f64,
    seconds: f64,
    bytes: u64,
}

impl Reading {
    fn sum<'a>(readings: impl Iterator<Item = &'a Self>) -> Self {
        let zero = Self { at: Timestamp::UNIX_EPOCH, cores: 0.0, seconds: 0.0, bytes: 0 };
        readings.fold(zero, |sum, one| Self {
            at: sum.at.max(one.at),
            cores: sum.cores + one.cores,
            seconds: sum.seconds + one.seconds,
            bytes: sum.bytes.saturating_add(one.bytes),
        })
    }

    fn stats(&self, mut entry: Value) -> Value {
        entry["cpu"] = json!({"time": Time(self.at), "usageNanoCores": (self.cores * 1e9) as u64, "usageCoreNanoSeconds": (self.seconds * 1e9) as u64});
        entry["memory"] = json!({"time": Time(self.at), "workingSetBytes": self.bytes});
        entry
    }
}

struct Container {
    started: Timestamp,
    image: String,
    reading: Reading,
}

type Containers = BTreeMap<String, Container>;

fn total(containers: &Containers) -> Reading {
    Reading::sum(containers.values().map(|container| &container.reading))
}

/// Series by name, in Prometheus' text format.
#[derive(Default)]
struct Page(BTreeMap<String, Vec<Metric>>);

impl Page {
    fn add(&mut self, level: &str, labels: &[(&str, &str)], reading: &Reading, started: Option<Timestamp>) {
        let values = [
            ("cpu_usage_seconds_total", Some(reading.seconds)),
            ("memory_working_set_bytes", Some(reading.bytes as f64)),
            ("start_time_seconds", started.map(|at| at.as_second() as f64)),
        ];
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).to_owned());
            pair.set_value((*value).to_owned());
            pair
        };
        for (name, value) in values.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            let (mut metric, mut counter, mut gauge) =
                (Metric::from_label(labels.iter().map(pair).collect()), Counter::default(), Gauge::default());
            // The family's type decides which of the two is written.
            counter.set_value(value);
            gauge.set_value(value);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric.set_timestamp_ms(reading.at.as_millisecond());
            self.0.entry(format!("{level}_{name}")).or_default().push(metric);
        }
    }

    fn text(self) -> String {
        let family = |(name, metrics): (String, Vec<Metric>)| {
            let mut family = MetricFamily::default();
            family.set_field_type(if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE });
            family.set_name(name);
            family.set_metric(metrics);
            family
        };
        prometheus::TextEncoder
            .encode_to_string(&self.0.into_iter().map(family).collect::<Vec<_>>())
            .unwrap_or_default()
    }
}

/// The counters of one virtual node.
#[derive(Default)]
pub struct Meter {
    node: Option<Reading>,
    pods: BTreeMap<(Key, String), Containers>,
}

impl Meter {
    pub fn update(&mut self, samples: Vec<Sample>, now: Timestamp) {
        let earlier = std::mem::take(&mut self.pods);
        for Sample { pod, uid, container, image, started, at, cores, bytes } in samples {
            let key = (pod, uid);
            let before = earlier
                .get(&key)
                .and_then(|containers| containers.get(&container))
                .filter(|before| before.started == started);
            // metrics-server may hold a reading from before our restart, and would take a whole past for one scrape's use.
            let first = if at.duration_since(started).as_secs() < 60 { started } else { at };
            let (from, so_far) =
                before.map_or((first, LEAST_CORES), |Container { reading, .. }| (reading.at, reading.seconds));
            let seconds = so_far + cores * at.duration_since(from).as_secs_f64().max(0.0);
            self.pods
                .entry(key)
                .or_default()
                .insert(container, Container { started, image, reading: Reading { at, cores, seconds, bytes } });
        }
        // Not a sum of counters, which would fall when a pod leaves.
        let total = Reading::sum(self.pods.values().flatten().map(|(_, container)| &container.reading));
        let cores = total.cores.max(LEAST_CORES);
        let seconds = self
            .node
            .map_or(LEAST_CORES, |node| node.seconds + cores * now.duration_since(node.at).as_secs_f64().max(0.0));
        self.node = Some(Reading { at: now, cores, seconds, bytes: total.bytes.max(1) });
    }

    /// The body of /metrics/resource.
    pub fn exposition(&self) -> String {
        let mut page = Page::default();
        self.node.iter().for_each(|node| page.add("node", &[], node, None));
        for ((Key { namespace, name: pod }, _), containers) in &self.pods {
            page.add("pod", &[("namespace", namespace), ("pod", pod)], &total(containers), None);
            for (name, Container { started, reading, .. }) in containers {
                page.add(
                    "container",
                    &[("container", name), ("namespace", namespace), ("pod", pod)],
                    reading,
                    Some(*started),
                );
            }
        }
        page.text()
    }

    /// The body of /metrics/cadvisor, where a node and a pod are containers without a name or an image.
    pub fn cadvisor(&self) -> String {
        let mut page = Page::default();
        let mut add = |values: [&str; 5], reading, started| {
            let labels: Vec<_> = ["container", "id", "image", "namespace", "pod"].into_iter().zip(values).collect();
            page.add("container", &labels, &reading, started);
        };
        self.node.iter().for_each(|node| add(["", "/", "", "", ""], *node, None));
        for ((Key { namespace, name: pod }, uid), containers) in &self.pods {
            let id = format!("/kubepods/pod{uid}");
            add(["", &id, "", namespace, pod], total(containers), None);
            for (name, Container { started, image, reading }) in containers {
                add([name, &format!("{id}/{name}"), image, namespace, pod], *reading, Some(*started));
            }
        }
        page.text()
    }

    /// The body of /stats/summary, for which k8s-openapi has no types.
    pub fn summary(&self, node: &str) -> Value {
        let pods = self.pods.iter().map(|((pod, uid), containers)| {
            let each: Vec<_> = containers.iter().map(|(name, Container { started, reading, .. })| reading.stats(json!({"name": name, "startTime": Time(*started)}))).collect();
            let entry = json!({"podRef": {"name": pod.name, "namespace": pod.namespace, "uid": uid}, "startTime": containers.values().map(|container| container.started).min().map(Time), "containers": each});
            total(containers).stats(entry)
        });
        json!({"node": self.node.map(|reading| reading.stats(json!({"nodeName": node}))), "pods": pods.collect::<Vec<_>>()})
    }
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
