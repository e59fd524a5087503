//! Reads the peer's metrics API when someone asks a virtual node for usage.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResourceList;
use kube::core::{ApiResource, GroupVersionKind};

use super::plan::usage::{self, Meter, Sample};
use super::{Backend, ServedNode};
use crate::api::condition::{self, Cause};
use crate::api::reason::Reason;
use crate::cluster::{Peer, PeerState};
use crate::k8s::Cluster;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::raw::Raw;
use crate::namespaces::bindings::Binding;

/// metrics-server itself waits 10 s.
const TIMEOUT: Duration = Duration::from_secs(7);
const DISCOVERY_PERIOD: Duration = Duration::from_secs(20);

pub(super) async fn read<T>(node: &ServedNode, render: impl FnOnce(&Meter) -> T) -> T {
    let Backend { peer, home_pods, bindings, .. } = &*node.backend;
    let is_offered =
        peer.is_up() && !matches!(peer.state.borrow().condition(condition::METRICS_AVAILABLE), Some(Err(_)));
    let has_pods = |namespace: &String| {
        is_offered && home_pods.any(namespace, |pod| *pod.node == node.name && !pod.phase.is_final())
    };
    let bindings = bindings.all_open().into_iter().filter(has_pods).filter_map(|namespace| bindings.get(&namespace));
    let reads: Vec<_> = bindings.map(|binding| samples(node, binding)).collect();
    let samples: Vec<_> =
        stream::iter(reads).buffer_unordered(8).take_until(tokio::time::sleep(TIMEOUT)).collect().await;
    let mut meter = node.meter.lock();
    meter.update(samples.concat(), Timestamp::now());
    render(&meter)
}

async fn samples(node: &ServedNode, binding: Binding) -> Vec<Sample> {
    let (Backend { peer, home_pods, foreign, .. }, namespace) = (&*node.backend, &binding.owner.namespace);
    let kind =
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk("metrics.k8s.io", "v1beta1", "PodMetrics"), "pods");
    let listed = binding.dynamic(&kind).cleaner().list_raw().await.inspect_err(|error| error.count(&peer.name));
    let of_home = |metrics: &Raw| {
        let pod = foreign.pods.get(&Key::new(namespace, metrics.metadata.name())).filter(|pod| pod.may_be_running())?;
        let home = home_pods.get(&Key::new(namespace, pod.home_name()))?;
        let is_its_own = home.uid() == pod.source() && *home.node == node.name;
        Some(usage::samples(&home.object.open(), &metrics.parse().ok().filter(|_| is_its_own)?))
    };
    listed.iter().flatten().filter_map(of_home).flatten().collect()
}

/// Keeps the MetricsAvailable condition.
pub async fn discover(peer: Arc<Peer>, peer_api: Cluster) {
    loop {
        peer.until(PeerState::is_up).await;
        let fault = "The peer does not serve metrics.k8s.io, so `kubectl top` and autoscalers see no usage for its pods. Install metrics-server there.";
        let status = match peer_api.read::<APIResourceList>("/apis/metrics.k8s.io/v1beta1").await {
            Ok(_) => Some(Ok(Cause::new(Reason::Available, "Usage comes from the peer's metrics.k8s.io."))),
            Err(error) => {
                matches!(error.code(), Some(403 | 404 | 503)).then(|| Err(Cause::new(Reason::NoMetricsAPI, fault)))
            }
        };
        if let Some(status) = status {
            peer.set_condition(condition::METRICS_AVAILABLE, status, &peer.config());
        }
        tokio::time::sleep(DISCOVERY_PERIOD).await;
    }
}
