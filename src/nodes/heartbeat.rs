//! Renews a virtual node's lease. This runs apart from the node controller, so it never waits behind other work.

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

pub(super) async fn run(cx: &Context, node: &str) {
    let leases = cx.home_api.within(PERIOD / 2).namespaced::<Lease>("kube-node-lease");
    loop {
        let Some(lease) = renewed_lease(cx, node) else {
            tokio::time::sleep(RETRY).await;
            continue;
        };
        let pause = match leases.apply(&lease).await {
            Ok(_) => PERIOD,
            Err(error) => {
                error.count(&cx.peer.name);
                tracing::warn!(%error, "the node's lease is not renewed");
                RETRY
            }
        };
        tokio::time::sleep(pause).await;
    }
}

/// The lease as it should be now. `None` until home has the Node.
fn renewed_lease(cx: &Context, name: &str) -> Option<Lease> {
    let node = cx.home.nodes.get(&Key::cluster_scoped(name))?;
    let uid = &node.of_peer(&cx.peer.name)?.object.meta.uid;
    let mut metadata = ObjectMeta { owner_references: Some(vec![owner_reference::<Node>(name, uid)]), ..named(name) };
    // The probe's latency and the tunnel's health are put on the lease, because this write happens anyway.
    let milliseconds = cx.connection.latency.lock().map(|latency| format!("{:.1}", latency.as_secs_f64() * 1000.0));
    metadata.annotate(keys::LATENCY, milliseconds.unwrap_or_default());
    metadata.annotate(keys::TUNNEL, json!(*cx.tunnel.lock()).to_string());
    let spec = LeaseSpec {
        holder_identity: Some(name.to_owned()),
        lease_duration_seconds: Some(40),
        renew_time: Some(MicroTime(Timestamp::now())),
        ..LeaseSpec::default()
    };
    Some(Lease { metadata, spec: Some(spec) })
}
