//! Finds clusters the way kubectl does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Namespace;
use kube::config::{Config, Kubeconfig};

use super::grant::label_of_at_most;
use super::kubeconfig;
use crate::api::ForeignCluster;
use crate::k8s::{Cluster, Side, client};

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Access {
    /// The kubeconfig file [default: those in KUBECONFIG, else ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<std::ffi::OsString>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The namespace to act on
    #[arg(long, short, global = true, value_parser = label_of_at_most::<63>)]
    pub namespace: Option<String>,
    /// Where the operator is installed
    #[arg(long, global = true, default_value = "spillway-system", value_name = "NAMESPACE", value_parser = label_of_at_most::<63>)]
    pub operator_namespace: String,
    /// How long to wait, such as 30s or 5m; 0 waits for ever
    #[arg(long, global = true, default_value = "2m", value_parser = duration)]
    pub timeout: Duration,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = if text == "0" {
        Some(Duration::ZERO)
    } else {
        text.parse::<jiff::SignedDuration>().ok().and_then(|span| span.try_into().ok())
    };
    parsed.ok_or_else(|| "use a number with h, m or s, such as 90s or 720h".to_owned())
}

/// How to reach a peer with its admin's credential.
#[derive(clap::Args, Default)]
pub struct PeerAccess {
    /// The context of the peer's admin. Its credential is used once, and never stored
    #[arg(long, value_name = "CONTEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub peer_context: Option<String>,
    /// The kubeconfig of the peer's admin
    #[arg(long, value_name = "FILE")]
    pub peer_kubeconfig: Option<PathBuf>,
}

impl PeerAccess {
    pub fn is_given(&self) -> bool {
        self.peer_context.is_some() || self.peer_kubeconfig.is_some()
    }
}

pub struct Connected {
    pub api: Cluster,
    pub config: Config,
    /// Unlike the environment's, it may be of use from another machine.
    pub stated_proxy: Option<String>,
    /// The UID of kube-system.
    pub id: String,
}

impl Access {
    /// An empty flag, as from an unset variable, counts as none.
    fn file(&self) -> Option<&Path> {
        self.kubeconfig.as_deref().filter(|file| !file.is_empty()).map(Path::new)
    }

    pub async fn home_config(&self) -> Result<Config> {
        load(kubeconfig::read(self.file(), self.context.as_deref())?).await
    }

    /// The cluster of the current context, whatever its role.
    pub async fn current(&self) -> Result<Connected> {
        connect(kubeconfig::read(self.file(), self.context.as_deref())?).await
    }

    /// The current cluster, which must have Spillway.
    pub async fn home(&self) -> Result<Connected> {
        let home = self.current().await?;
        match home.api.text(&format!("/apis/{}", <ForeignCluster as kube::Resource>::api_version(&()))).await {
            Err(error) if error.code() == Some(404) => bail!(
                "Spillway is not installed on {}. Install its chart with Helm, or choose another --context",
                home.config.cluster_url
            ),
            other => other.map(|_| home).map_err(Into::into),
        }
    }

    pub async fn peer(&self, peer: &PeerAccess) -> Result<Connected> {
        let found = kubeconfig::read(peer.peer_kubeconfig.as_deref().or(self.file()), peer.peer_context.as_deref())?;
        connect(Some(found.context("found no kubeconfig for the peer. Pass --peer-kubeconfig")?)).await
    }

    pub async fn chosen_namespace(&self, given: Option<String>) -> Result<String> {
        match (given, self.namespace.clone()) {
            (Some(given), Some(flag)) if given != flag => {
                bail!("two namespaces were given: {given} and -n {flag}. Name only one")
            }
            (Some(namespace), _) | (_, Some(namespace)) => Ok(namespace),
            (None, None) => Ok(self.home_config().await?.default_namespace),
        }
    }
}

async fn load(kubeconfig: Option<Kubeconfig>) -> Result<Config> {
    match kubeconfig {
        Some(kubeconfig) => {
            client::load(kubeconfig).await.map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))
        }
        None => Config::incluster().map_err(|_| anyhow!("found no kubeconfig. Pass --kubeconfig, or set KUBECONFIG")),
    }
}

async fn connect(kubeconfig: Option<Kubeconfig>) -> Result<Connected> {
    let stated_proxy = kubeconfig.as_ref().and_then(client::stated_proxy).map(str::to_owned);
    let config = load(kubeconfig).await?;
    let api = Cluster::connect(Side::Home, &config).map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?;
    let id = match api.all::<Namespace>().metadata("kube-system").await {
        // Someone with rights in one namespace can still offload it.
        Err(error) if error.code() == Some(403) => None,
        other => other.with_context(|| format!("cannot reach {}", config.cluster_url))?,
    };
    Ok(Connected { id: id.and_then(|namespace| namespace.uid).unwrap_or_default(), api, config, stated_proxy })
}
