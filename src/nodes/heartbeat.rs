//! Renews the virtual nodes' leases. It has a task of its own, so it never waits behind other work.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;

use crate::api::keys;
use crate::cluster::Peer;
use crate::k8s::kind;
use crate::k8s::object::Key;
use crate::telemetry::metrics::METRICS;

const PERIOD: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);

pub async fn run(peer: Arc<Peer>) {
    join_all(peer.node_specs.iter().map(|node_spec| beat(&peer, &node_spec.name))).await;
}

async fn beat(peer: &Peer, node: &str) {
    let leases = peer.home_api.within(PERIOD / 2).of(kind::LEASES, "kube-node-lease");
    loop {
        let uid = peer
            .home
            .nodes
            .get(&Key::global(node))
            .and_then(|node| Some(node.of_peer(&peer.name)?.object.meta.uid.clone()));
        let Some(uid) = uid else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        // These figures ride along because this write happens anyway.
        let latency =
            peer.latency.lock().map(|latency| format!("{:.1}", latency.as_secs_f64() * 1000.0)).unwrap_or_default();
        let tunnel = json!(*peer.tunnel.lock()).to_string();
        let lease = json!({
            "apiVersion": kind::LEASES.api_version,
            "kind": kind::LEASES.name,
            "metadata": {"name": node, "annotations": {keys::LATENCY: latency, keys::TUNNEL: tunnel}, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid}]},
            "spec": {"holderIdentity": node, "leaseDurationSeconds": 40, "renewTime": MicroTime(Timestamp::now())},
        });
        let renewed = leases.apply(node, &lease).await.inspect_err(|error| {
            METRICS.count_error(&peer.name, error.reason());
            tracing::warn!(node, %error, "cannot renew the node's lease");
        });
        tokio::time::sleep(if renewed.is_ok() { PERIOD } else { RETRY }).await;
    }
}
