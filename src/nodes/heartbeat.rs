//! Renews a virtual node's lease. It runs apart from the node controller, so it never waits behind other work.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use serde_json::json;

use super::Context;
use crate::api::keys;
use crate::k8s::object::{Key, MetaExt, named, owner_reference};

const PERIOD: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(1);

pub(super) async fn run(Context { home, peer, home_api, connection, tunnel, .. }: &Context, node: &str) {
    let leases = home_api.within(PERIOD / 2).namespaced::<Lease>("kube-node-lease");
    loop {
        let Some(uid) =
            home.nodes.get(&Key::global(node)).and_then(|node| Some(node.of_peer(&peer.name)?.object.meta.uid.clone()))
        else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        let mut metadata =
            ObjectMeta { owner_references: Some(vec![owner_reference::<Node>(node, &uid)]), ..named(node) };
        // The latency and the tunnel's report ride along because this write happens anyway.
        let latency = connection.latency.lock().map(|latency| format!("{:.1}", latency.as_secs_f64() * 1000.0));
        metadata.annotate(keys::LATENCY, latency.unwrap_or_default());
        metadata.annotate(keys::TUNNEL, json!(*tunnel.lock()).to_string());
        let spec = LeaseSpec {
            holder_identity: Some(node.to_owned()),
            lease_duration_seconds: Some(40),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        let renewed = leases.apply(&Lease { metadata, spec: Some(spec) }).await.inspect_err(|error| {
            error.count(&peer.name);
            tracing::warn!(%error, "the node's lease is not renewed");
        });
        tokio::time::sleep(if renewed.is_ok() { PERIOD } else { RETRY }).await;
    }
}
