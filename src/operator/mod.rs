//! Starts every task, and ends the process if one of them ends.

mod admin;
mod leases;
pub mod options;
pub mod plan;
mod session;
mod supervisor;
mod unreadable;

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::Namespace;
use options::Options;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::cluster::Home;
use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Side, server};
use crate::kubelet::{Kubelet, certificate};
use crate::peering::unattended;
use crate::placement;

/// The API server goes on calling our webhook and kubelet API for a moment after we are told to stop.
const LINGER: Duration = Duration::from_secs(2);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action}: {source}")]
    Io { action: String, source: std::io::Error },
    #[error("{0}")]
    Options(String),
    #[error("cannot use the home cluster's kubeconfig: {0}")]
    Config(tower::BoxError),
    #[error("the task `{0}` ended")]
    TaskEnded(&'static str),
}

fn io(action: impl Into<String>) -> impl FnOnce(std::io::Error) -> Error {
    |source| Error::Io { action: action.into(), source }
}

pub async fn run(options: Options, config: kube::Config) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(io("watch for signals"))?;
    let (ready, readiness) = watch::channel(false);
    let address = options.address_towards(&config).await?;
    let any = if address.is_ipv4() && !address.is_loopback() { Ipv4Addr::UNSPECIFIED.into() } else { address };
    let admin = server::listen(any, options.metrics_port)
        .await
        .map_err(io(format!("listen on port {}; set --metrics-port", options.metrics_port)))?;
    let stop = CancellationToken::new();
    let signalled = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
        stop.cancel();
        tokio::time::sleep(FAREWELL_TIMEOUT).await;
    };
    tokio::select! {
        () = admin::serve(admin, readiness) => Err(Error::TaskEnded("admin")),
        outcome = operate(options, config, address, ready, stop.clone()) => outcome,
        () = signalled => Ok(()),
    }
}

async fn cluster_id(api: &Cluster) -> String {
    loop {
        match api.all::<Namespace>().metadata("kube-system").await {
            Ok(Some(namespace)) => return namespace.uid().to_owned(),
            Ok(None) => tracing::warn!("waiting for the namespace kube-system"),
            Err(error) => tracing::warn!(%error, "waiting for the home cluster's API"),
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

async fn operate(
    options: Options,
    config: kube::Config,
    address: IpAddr,
    ready: watch::Sender<bool>,
    stop: CancellationToken,
) -> Result<(), Error> {
    let (api, trust) = (Cluster::connect(Side::Home, &config).map_err(Error::Config)?, options.client_trust()?);
    let home = Arc::new(Home::new(options.settings(cluster_id(&api).await, address), api));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), home = home.settings.id, "starting");
    let mut tasks = JoinSet::new();
    let watched = home.clone();
    tasks.spawn(async move { Box::pin(watched.watch()).map(|()| "watches").await });
    home.listed().await;

    let (kubelet, connections) = Kubelet::new(home.clone(), options.kubelet_port, trust);
    tasks.spawn(connections.map(|()| "kubelet API"));
    let source = options.certificate_source(&home.platform());
    tasks.spawn(certificate::run(home.clone(), kubelet.serving.clone(), source).map(|outcome| {
        outcome.inspect_err(|error| tracing::error!(%error)).ok();
        "certificate"
    }));
    tasks.spawn(crate::namespaces::offloadings::run(home.clone()).map(|()| "offloadings"));
    tasks.spawn(unreadable::run(home.clone()).map(|()| "unreadable"));

    let leases = leases::Leases::new(home.clone(), options.replica_name());
    tasks.spawn(leases.clone().run().map(|()| "leases"));
    let (deciding, lease) = (home.clone(), plan::placement_lease(&home.settings.id, &home.settings.cluster_id));
    // A decision may take a while, so it has a task of its own, apart from the renewals of its Lease.
    let place = move |fence| AbortOnDropHandle::new(tokio::spawn(placement::run(deciding.clone(), fence))).map(drop);
    let shared =
        supervisor::Shared { home: home.clone(), started: jiff::Timestamp::now(), kubelet, leases: leases.clone() };
    let supervision =
        futures::future::join(supervisor::run(shared, stop.cancelled()), leases.hold(&lease, None, &stop, place));
    match options.webhook_name {
        Some(name) => {
            let listener = server::listen(address, options.webhook_port)
                .await
                .map_err(io(format!("listen on port {}; set --webhook-port", options.webhook_port)))?;
            tasks.spawn(placement::webhook::run(home.clone(), name, listener, ready).map(|()| "webhook"));
        }
        None => _ = ready.send_replace(true),
    }
    tokio::select! {
        ended = tasks.join_next() => return Err(Error::TaskEnded(ended.and_then(Result::ok).unwrap_or("that panicked"))),
        _ = supervision => {}
    }
    let (farewell, ()) = tokio::join!(say_farewell(&home, &leases), tokio::time::sleep(LINGER));
    if let Err(error) = farewell {
        tracing::warn!(%error, "cannot say on the ForeignClusters that the operator has stopped");
    }
    Ok(())
}

/// Nobody else would take back Ready. The sessions have ended, so none writes it again.
async fn say_farewell(home: &Home, leases: &leases::Leases) -> Result<(), crate::k8s::Error> {
    if leases.is_last().await? {
        unattended::mark_all(&home.api, &unattended::stopped()).await?;
    }
    Ok(())
}
