//! Reads the peer's metrics API when someone asks a virtual node for usage.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::plan::usage::{self, Meter, Sample};
use crate::api::condition::{self, Cause};
use crate::cluster::Peer;
use crate::cluster::bindings::Binding;
use crate::k8s::kind;
use crate::k8s::object::{Key, name_of};
use crate::telemetry::metrics::METRICS;

/// Within metrics-server's own limit of 10 s.
const TIMEOUT: Duration = Duration::from_secs(7);
const DISCOVERY_PERIOD: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Meters(Mutex<HashMap<String, Meter>>);

impl Meters {
    pub async fn read<T>(&self, peer: &Arc<Peer>, node: &str, render: impl FnOnce(&Meter) -> T) -> T {
        let is_offered =
            peer.is_up() && !matches!(peer.state.borrow().conditions.get(condition::METRICS_AVAILABLE), Some(Err(_)));
        let has_pods = |namespace: &String| {
            is_offered && peer.home_pods.any(namespace, |pod| *pod.node == *node && !pod.phase.is_final())
        };
        let bindings: Vec<_> = peer
            .bindings
            .all_open()
            .into_iter()
            .filter(has_pods)
            .filter_map(|namespace| peer.binding(&namespace))
            .collect();
        let reads: Vec<_> = bindings.iter().map(|binding| samples(peer, binding, node)).collect();
        let samples: Vec<_> =
            stream::iter(reads).buffer_unordered(8).take_until(tokio::time::sleep(TIMEOUT)).collect().await;
        let mut meters = self.0.lock();
        meters.retain(|name, _| name == node || peer.home.nodes.get(&Key::global(name)).is_some());
        let meter = meters.entry(node.to_owned()).or_default();
        meter.update(samples.concat(), Timestamp::now());
        render(meter)
    }
}

async fn samples(peer: &Peer, binding: &Binding, node: &str) -> Vec<Sample> {
    let listed = binding.cleaner(kind::POD_METRICS).list(&[]).await;
    let listed = listed.inspect_err(|error| METRICS.count_error(&peer.name, error.reason())).unwrap_or_default();
    let of_home = |metrics| {
        let foreign = peer
            .ours
            .pods
            .get(&Key::new(&binding.owner.namespace, name_of(metrics)))
            .filter(|foreign| foreign.may_be_running())?;
        let home = peer
            .home_pods
            .get(&Key::new(&binding.owner.namespace, foreign.home_name()))
            .filter(|home| home.uid() == foreign.source() && *home.node == *node)?;
        Some(usage::samples(&home.object.open(), metrics))
    };
    listed.iter().filter_map(of_home).flatten().collect()
}

/// Keeps the MetricsAvailable condition.
pub async fn discover(peer: Arc<Peer>) {
    loop {
        peer.until(|state| state.is_up()).await;
        match peer.discover(kind::POD_METRICS.api_version).await {
            Ok(()) => {
                _ = peer.set_condition(
                    condition::METRICS_AVAILABLE,
                    Ok(Cause::new("Available", "Usage comes from the peer's metrics.k8s.io.")),
                )
            }
            Err(error) if matches!(error.code(), Some(403 | 404 | 503)) => {
                let message = "The peer does not serve metrics.k8s.io, so `kubectl top` and autoscalers see no usage for its pods. Install metrics-server there.";
                peer.set_condition(condition::METRICS_AVAILABLE, Err(Cause::new("NoMetricsAPI", message)));
            }
            Err(_) => {}
        }
        tokio::time::sleep(DISCOVERY_PERIOD).await;
    }
}
