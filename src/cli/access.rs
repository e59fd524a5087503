//! Finds clusters the way kubectl does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::Namespace;
use kube::config::{Config, KubeConfigOptions, Kubeconfig};

use crate::api::ForeignCluster;
use crate::k8s::names::enumerate;
use crate::k8s::{Cluster, Side};

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct Access {
    /// The kubeconfig file [default: those in KUBECONFIG, else ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<String>,
    /// The namespace to act on
    #[arg(long, short, global = true)]
    pub namespace: Option<String>,
    /// Where the operator is installed
    #[arg(long, global = true, default_value = "spillway-system", value_name = "NAMESPACE")]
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
    #[arg(long, value_name = "CONTEXT")]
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
    /// The UID of kube-system.
    pub id: String,
}

impl Access {
    pub async fn home_config(&self) -> Result<Config> {
        match read(self.kubeconfig.as_deref())? {
            Some(kubeconfig) => select(kubeconfig, self.context.as_deref()).await,
            None => {
                Config::incluster().map_err(|_| anyhow!("found no kubeconfig. Pass --kubeconfig, or set KUBECONFIG"))
            }
        }
    }

    /// The cluster of the current context, whatever its role.
    pub async fn current(&self) -> Result<Connected> {
        connect(self.home_config().await?).await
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
        let kubeconfig = read(peer.peer_kubeconfig.as_deref().or(self.kubeconfig.as_deref()))?
            .context("found no kubeconfig for the peer. Pass --peer-kubeconfig")?;
        connect(select(kubeconfig, peer.peer_context.as_deref()).await?).await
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

fn read(file: Option<&Path>) -> Result<Option<Kubeconfig>> {
    let default = || std::env::home_dir().unwrap_or_default().join(".kube/config").into_os_string();
    let list = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()).unwrap_or_else(default);
    // kubectl passes over the files of a list that do not exist, where kube's `Kubeconfig::read` fails.
    let listed = || std::env::split_paths(&list).filter(|file| file.is_file()).collect();
    file.map_or_else(listed, |file| vec![file.to_owned()]).iter().try_fold(None, |merged: Option<Kubeconfig>, file| {
        let next = Kubeconfig::read_from(file).map_err(|error| match error {
            kube::config::KubeconfigError::ReadConfig(cause, _) => anyhow!("cannot read {}: {cause}", file.display()),
            // The parser's own message quotes the file, credentials and all.
            _ => anyhow!("{} is not a valid kubeconfig. `kubectl config view` shows where", file.display()),
        })?;
        Ok(Some(merged.unwrap_or_default().merge(next)?))
    })
}

async fn select(kubeconfig: Kubeconfig, context: Option<&str>) -> Result<Config> {
    let names: Vec<_> = kubeconfig.contexts.iter().map(|context| context.name.clone()).collect();
    match context.or(kubeconfig.current_context.as_deref()).filter(|name| !name.is_empty()) {
        None => bail!("the kubeconfig has no current context. Name one of: {}", enumerate(&names)),
        Some(name) if !names.iter().any(|known| known == name) => {
            bail!("the kubeconfig has no context {name:?}. It has: {}", enumerate(&names))
        }
        Some(_) => {}
    }
    let options = KubeConfigOptions { context: context.map(str::to_owned), ..KubeConfigOptions::default() };
    Config::from_custom_kubeconfig(kubeconfig, &options).await.context("cannot use the kubeconfig")
}

async fn connect(config: Config) -> Result<Connected> {
    let api = Cluster::connect(Side::Home, &config).map_err(|error| anyhow!("cannot use the kubeconfig: {error}"))?;
    let id = match api.all::<Namespace>().metadata("kube-system").await {
        // Someone with rights in one namespace can still offload it.
        Err(error) if error.code() == Some(403) => None,
        other => other.with_context(|| format!("cannot reach {}", config.cluster_url))?,
    };
    Ok(Connected { id: id.and_then(|namespace| namespace.uid).unwrap_or_default(), api, config })
}
