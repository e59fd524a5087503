//! Every Prometheus metric. Label values are peer names or come from closed sets.

use std::collections::HashMap;
use std::sync::LazyLock;

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::{
    GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
};

pub struct Metrics {
    registry: Registry,
    removers: Vec<Remover>,
    pub peer_up: IntGaugeVec,
    pub peer_condition: IntGaugeVec,
    pub probe_seconds: HistogramVec,
    pub pods: IntGaugeVec,
    pub unowned_pods: IntGaugeVec,
    pub created_seconds: HistogramVec,
    pub ready_seconds: HistogramVec,
    pub reflected: IntGaugeVec,
    pub failing_watches: IntGaugeVec,
    pub unreadable_objects: IntGaugeVec,
    pub queue_depth: IntGaugeVec,
    pub errors: IntCounterVec,
    pub api_requests: IntCounterVec,
    pub placements: IntCounterVec,
    pub streams: IntGaugeVec,
    pub tunnel_bytes: IntCounterVec,
    pub tunnel_round_trip: GaugeVec,
    pub tunnel_handshake_age: GaugeVec,
    pub tunnel_transport: IntGaugeVec,
    pub tunnel_dropped: IntCounterVec,
    tasks: IntGauge,
}

/// Drops one metric's series of the named peer.
type Remover = Box<dyn Fn(&str) + Send + Sync>;

#[expect(clippy::expect_used, reason = "the definitions are constants, which a test registers")]
pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics::new().expect("valid metric definitions"));

const FAST: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0];
const SLOW: [f64; 10] = [0.5, 1.0, 2.0, 3.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

#[derive(Default)]
struct Builder {
    registry: Registry,
    removers: Vec<Remover>,
}

impl Builder {
    fn add<B: MetricVecBuilder + 'static>(&mut self, metric: MetricVec<B>) -> prometheus::Result<MetricVec<B>> {
        self.registry.register(Box::new(metric.clone()))?;
        let kept = metric.clone();
        self.removers.push(Box::new(move |peer| {
            for series in kept.collect().iter().flat_map(|family| family.get_metric()) {
                let labels: HashMap<_, _> = series.get_label().iter().map(|pair| (pair.name(), pair.value())).collect();
                if labels.get("peer") == Some(&peer) {
                    kept.remove(&labels).ok();
                }
            }
        }));
        Ok(metric)
    }

    fn gauge(&mut self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<IntGaugeVec> {
        self.add(IntGaugeVec::new(Opts::new(name, help), labels)?)
    }

    fn counter(&mut self, name: &str, help: &str, labels: &[&str]) -> prometheus::Result<IntCounterVec> {
        self.add(IntCounterVec::new(Opts::new(name, help), labels)?)
    }

    fn seconds(&mut self, name: &str, help: &str, buckets: &[f64]) -> prometheus::Result<HistogramVec> {
        self.add(HistogramVec::new(HistogramOpts::new(name, help).buckets(buckets.to_vec()), &["peer"])?)
    }
}

impl Metrics {
    fn new() -> prometheus::Result<Self> {
        let mut add = Builder::default();
        #[cfg(target_os = "linux")]
        add.registry.register(Box::new(prometheus::process_collector::ProcessCollector::new(
            std::process::id().cast_signed(),
            "spillway",
        )))?;
        let tasks = IntGauge::new("spillway_tasks", "Asynchronous tasks alive in the process.")?;
        add.registry.register(Box::new(tasks.clone()))?;
        Ok(Self {
            tasks,
            peer_up: add.gauge("spillway_peer_up", "Whether the peer's API answers our probe.", &["peer"])?,
            peer_condition: add.gauge(
                "spillway_peer_condition",
                "The ForeignCluster's conditions, 1 for true.",
                &["peer", "condition"],
            )?,
            probe_seconds: add.seconds(
                "spillway_peer_probe_seconds",
                "Time that the peer's API takes to answer our probe.",
                &FAST,
            )?,
            pods: add.gauge("spillway_pods", "Home pods bound to the peer's virtual nodes.", &["peer", "phase"])?,
            unowned_pods: add.gauge(
                "spillway_unowned_pods",
                "Foreign pods still waiting for their ReplicaSet.",
                &["peer"],
            )?,
            created_seconds: add.seconds(
                "spillway_pod_created_seconds",
                "From seeing a pod bound to creating its foreign pod.",
                &FAST,
            )?,
            ready_seconds: add.seconds(
                "spillway_pod_ready_seconds",
                "From seeing a pod bound to its first being Ready at home.",
                &SLOW,
            )?,
            reflected: add.gauge(
                "spillway_reflected_objects",
                "Objects that we keep on the peer.",
                &["peer", "kind"],
            )?,
            failing_watches: add.gauge(
                "spillway_failing_watches",
                "Watches that keep failing, so that their data is stale.",
                &["peer", "kind"],
            )?,
            unreadable_objects: add.gauge(
                "spillway_unreadable_objects",
                "Objects that exist but cannot be parsed.",
                &["peer", "kind"],
            )?,
            queue_depth: add.gauge("spillway_queue_depth", "Keys waiting for a worker.", &["peer", "queue"])?,
            errors: add.counter("spillway_errors_total", "Failed attempts, which are retried.", &["peer", "reason"])?,
            api_requests: add.counter(
                "spillway_api_requests_total",
                "Calls to API servers.",
                &["peer", "side", "verb", "code"],
            )?,
            placements: add.counter(
                "spillway_placements_total",
                "Pods offered to the peer, or handed back.",
                &["peer", "outcome"],
            )?,
            streams: add.gauge("spillway_streams", "Open logs, exec, attach and port-forward streams.", &["peer"])?,
            tunnel_bytes: add.counter(
                "spillway_tunnel_bytes_total",
                "Bytes of packets through the tunnel.",
                &["peer", "direction"],
            )?,
            tunnel_round_trip: add.add(GaugeVec::new(
                Opts::new("spillway_tunnel_round_trip_seconds", "The last full-size probe's round trip."),
                &["peer"],
            )?)?,
            tunnel_handshake_age: add.add(GaugeVec::new(
                Opts::new("spillway_tunnel_handshake_age_seconds", "Time since the last WireGuard handshake."),
                &["peer"],
            )?)?,
            tunnel_transport: add.gauge(
                "spillway_tunnel_transport",
                "1 for the transport in use.",
                &["peer", "transport"],
            )?,
            tunnel_dropped: add.counter(
                "spillway_tunnel_dropped_total",
                "Packets and frames that a gateway dropped.",
                &["reason"],
            )?,
            registry: add.registry,
            removers: add.removers,
        })
    }

    pub fn count_error(&self, peer: &str, reason: &'static str) {
        self.errors.with_label_values(&[peer, reason]).inc();
    }

    pub fn forget_peer(&self, peer: &str) {
        self.removers.iter().for_each(|remove| remove(peer));
    }

    pub fn render(&self) -> prometheus::Result<String> {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            self.tasks.set(runtime.metrics().num_alive_tasks() as i64);
        }
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forgotten_peer_leaves_no_series() {
        let metrics = Metrics::new().unwrap();
        for peer in ["gone", "kept"] {
            metrics.count_error(peer, "Timeout");
            metrics.probe_seconds.with_label_values(&[peer]).observe(0.1);
        }
        metrics.forget_peer("gone");
        let text = metrics.render().unwrap();
        assert!(text.contains(r#"spillway_errors_total{peer="kept",reason="Timeout"} 1"#), "{text}");
        assert!(!text.contains("gone"), "{text}");
    }
}
