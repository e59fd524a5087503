//! The node agent: carries traffic for the other side's prefixes to the gateway.

use std::net::Ipv4Addr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use tokio::sync::Notify;

use super::kernel::{AUDIT_PERIOD, Kernel};
use super::plan::ROUTES;
use super::plan::host::Host;
use crate::k8s::informer::Informers;
use crate::k8s::object::Key;
use crate::k8s::{Cluster, Handlers, Store};
use crate::ownership::plan::Serialized;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// This node's address
    #[arg(long, env = "HOST_IP")]
    node_address: Ipv4Addr,
}

/// Leaves the node as it found it once `stop` is ready.
pub async fn run(options: Options, api: Cluster, namespace: &str, stop: impl Future<Output = ()>) {
    let (maps, changed, mut kernel) =
        (Store::<Serialized<ConfigMap>>::default(), Arc::new(Notify::new()), Kernel::new(namespace));
    let _handlers = Handlers::of(&changed).on(&maps.changes, |changed, _| changed.notify_one());
    let follow = async {
        maps.listed("").await;
        // A predecessor that was killed may have left routes that nobody remembers.
        kernel.clear().await;
        let mut is_clear = true;
        loop {
            let routes = maps
                .get(&Key::new(namespace, ROUTES))
                .and_then(|map| serde_json::from_str(map.open().data?.get("routes")?).ok());
            let host = routes.and_then(|routes| Host::agent(namespace, options.node_address, &routes));
            match &host {
                Some(host) => drop(kernel.apply(host, true).await.inspect_err(|error| tracing::error!(%error))),
                None if !is_clear => kernel.clear().await,
                None => {}
            }
            is_clear = host.is_none();
            tokio::time::timeout(AUDIT_PERIOD, changed.notified()).await.ok();
        }
    };
    tokio::select! {
        () = Informers::new(&api).of::<ConfigMap>().namespace(namespace).fields(&format!("metadata.name={ROUTES}")).fill(&maps) => {}
        () = follow => {}
        () = stop => {}
    }
    kernel.clear().await;
}
