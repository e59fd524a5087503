//! The process's Prometheus registry, and the metrics of clients, watches and queues.

use std::collections::HashMap;
use std::sync::LazyLock;

use parking_lot::Mutex;
use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::{IntCounterVec, IntGaugeVec, Opts};

pub static API_REQUESTS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    counter("spillway_api_requests_total", "Calls to API servers.", &["peer", "side", "verb", "code"])
});
pub static ERRORS: LazyLock<IntCounterVec> =
    LazyLock::new(|| counter("spillway_errors_total", "Failed attempts, which are retried.", &["peer", "reason"]));
pub(super) static QUEUE_DEPTH: LazyLock<IntGaugeVec> =
    LazyLock::new(|| gauge("spillway_queue_depth", "Keys waiting for a worker.", &["peer", "queue"]));
pub(super) static FAILING_WATCHES: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    gauge("spillway_failing_watches", "Watches that keep failing, so that their data is stale.", &["peer", "kind"])
});
pub(super) static UNREADABLE_OBJECTS: LazyLock<IntGaugeVec> = LazyLock::new(|| {
    gauge("spillway_unreadable_objects", "Objects that exist but cannot be parsed.", &["peer", "kind"])
});

/// Drops one metric's series of the named peer.
type Remover = Box<dyn Fn(&str) + Send>;

pub static REGISTRY: LazyLock<prometheus::Registry> = LazyLock::new(prometheus::Registry::new);
static REMOVERS: Mutex<Vec<Remover>> = Mutex::new(Vec::new());

/// Adds a metric to the registry, and to those that `forget_peer` clears.
#[expect(clippy::expect_used, reason = "the definitions are constants, which a test registers")]
pub fn register<B: MetricVecBuilder + 'static>(metric: prometheus::Result<MetricVec<B>>) -> MetricVec<B> {
    let registered = metric.and_then(|metric| REGISTRY.register(Box::new(metric.clone())).map(|()| metric));
    let metric = registered.expect("a valid metric definition");
    let kept = metric.clone();
    REMOVERS.lock().push(Box::new(move |peer| remove_series_of(peer, &kept)));
    metric
}

fn remove_series_of<B: MetricVecBuilder>(peer: &str, metric: &MetricVec<B>) {
    for series in metric.collect().iter().flat_map(prometheus::proto::MetricFamily::get_metric) {
        let labels: HashMap<_, _> = series.get_label().iter().map(|pair| (pair.name(), pair.value())).collect();
        if labels.get("peer") == Some(&peer) {
            metric.remove(&labels).ok();
        }
    }
}

pub fn gauge(name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
    register(IntGaugeVec::new(Opts::new(name, help), labels))
}

pub fn counter(name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
    register(IntCounterVec::new(Opts::new(name, help), labels))
}

/// Drops every series that has this peer's label.
pub fn forget_peer(peer: &str) {
    for remove in REMOVERS.lock().iter() {
        remove(peer);
    }
}
