//! Starts the tunnel's two daemons. Each works in the namespace of its own pod.

use anyhow::{Context, Result, anyhow};
use tokio::signal::unix::{SignalKind, signal};
use tracing::level_filters::LevelFilter;

use super::access::Access;
use crate::k8s::{Cluster, Side};
use crate::telemetry::logs;
use crate::tunnel::{agent, gateway};

async fn start(access: &Access) -> Result<(Cluster, String, impl Future<Output = ()>)> {
    logs::install(logs::Format::Text, LevelFilter::INFO);
    logs::exit_on_panic();
    let (config, mut terminate) = (access.home_config().await?, signal(SignalKind::terminate())?);
    let api = Cluster::connect(Side::Home, &config).map_err(|error| anyhow!(error))?;
    Ok((api, config.default_namespace, async move { _ = terminate.recv().await }))
}

pub async fn gateway(access: &Access, options: gateway::Options) -> Result<()> {
    if options.enable_forwarding {
        return gateway::enable_forwarding().context("cannot turn on IP forwarding; this container must be privileged");
    }
    let (api, namespace, stop) = start(access).await?;
    tokio::select! {
        error = gateway::run(options, api, &namespace) => Err(error).context("the gateway stopped"),
        () = stop => Ok(()),
    }
}

pub async fn agent(access: &Access, options: agent::Options) -> Result<()> {
    let (api, namespace, stop) = start(access).await?;
    agent::run(options, api, &namespace, stop).await;
    Ok(())
}
