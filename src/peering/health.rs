//! Connects to the peer, and keeps probing it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::credentials::{self, Loaded};
use super::probe;
use crate::api::condition::{self, Cause};
use crate::api::keys;
use crate::cluster::Peer;
use crate::k8s::client::config_for;
use crate::k8s::informer::TOLERANCE;
use crate::k8s::{Cluster, Error};
use crate::telemetry::metrics::METRICS;

const PERIOD: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(5);

/// How long a peer that overfilled our caches is left alone before we try again.
const EXCESS_PAUSE: Duration = Duration::from_secs(300);

struct Monitor<'a> {
    peer: &'a Peer,
    api: Cluster,
    /// The versions of the Secrets when they were last read.
    read: Option<[Option<u64>; 2]>,
    in_use: Result<Loaded, Cause>,
    kept: bool,
    /// Identity and rights are known for this credential.
    vetted: bool,
    /// Our watches may have listed a cluster that we then turned down.
    met_stranger: bool,
    answered: Instant,
}

enum ProbeFailure {
    Passing(Cause),
    Lasting(Cause),
    /// What we have cached no longer holds, as when another cluster answers.
    Replaced,
}

/// Returns only if the session must start afresh.
pub async fn run(peer: Arc<Peer>, api: Cluster) {
    let changed = Arc::new(Notify::new());
    let (on_secret, namespace, name) =
        (changed.clone(), peer.home.settings.namespace.clone(), peer.spec().kubeconfig_secret_ref.name.clone());
    let _trigger = peer.home.secrets.subscribe(move |change| {
        if change.key.namespace == namespace && change.key.name == name {
            on_secret.notify_one();
        }
    });
    let unread = Err(Cause::new("Connecting", "The kubeconfig has not been read yet."));
    let mut monitor = Monitor {
        peer: &peer,
        api,
        read: None,
        in_use: unread,
        kept: false,
        vetted: false,
        met_stranger: false,
        answered: Instant::now(),
    };
    loop {
        let checked = monitor.check().await;
        let pause = if checked.is_ok() { PERIOD } else { RETRY };
        let condition_status = match checked {
            Err(ProbeFailure::Replaced) => return,
            // A restart of ours must not make the peer look down any sooner than it otherwise would.
            Err(ProbeFailure::Passing(_)) if monitor.was_up() && monitor.answered.elapsed() < TOLERANCE => None,
            Err(ProbeFailure::Passing(cause) | ProbeFailure::Lasting(cause)) => Some(Err(cause)),
            Ok(()) => Some(Ok(Cause::new("Connected", "The peer's API answers."))),
        };
        if let Some(condition_status) = condition_status {
            monitor.vetted &= condition_status.is_ok();
            METRICS.peer_up.with_label_values(&[&peer.name]).set(condition_status.is_ok().into());
            if peer.set_condition(condition::CONNECTED, condition_status.clone()) {
                match condition_status {
                    Ok(_) => tracing::info!("connected"),
                    Err(cause) => tracing::warn!(reason = cause.reason, "{cause}"),
                }
                peer.resync.emit(&None);
            }
        }
        tokio::time::timeout(pause, changed.notified()).await.ok();
    }
}

impl Monitor<'_> {
    fn was_up(&self) -> bool {
        let stored = self
            .peer
            .resource
            .status
            .as_ref()
            .is_some_and(|status| condition::holds(&status.conditions, condition::CONNECTED));
        self.peer.state.borrow().health().map_or(stored, Result::is_ok)
    }

    async fn check(&mut self) -> Result<(), ProbeFailure> {
        let peer = self.peer;
        if let Some(excess) = peer.excess() {
            return Err(if self.answered.elapsed() > EXCESS_PAUSE {
                ProbeFailure::Replaced
            } else {
                ProbeFailure::Lasting(excess)
            });
        }
        let versions = credentials::versions(peer);
        if self.read != Some(versions) {
            match credentials::load(peer).await {
                Ok(loaded) => {
                    (self.read, self.kept) = (Some(versions), false);
                    self.adopt(loaded).await;
                }
                // Home's problem says nothing about the peer.
                Err(error) => METRICS.count_error(&peer.name, error.reason()),
            }
        }
        let in_use = self.in_use.clone().map_err(if self.read.is_some() {
            ProbeFailure::Lasting
        } else {
            ProbeFailure::Passing
        })?;
        let fail = |error: Error| {
            METRICS.count_error(&peer.name, error.reason());
            let cause = probe::explain(&error, &in_use.credential);
            if matches!(cause.reason, "CredentialExpired" | "CertificateUntrusted" | "InsufficientRights") {
                ProbeFailure::Lasting(cause)
            } else {
                ProbeFailure::Passing(cause)
            }
        };
        let (api, started) = (self.api.within(TIMEOUT), Instant::now());
        let cluster_id = probe::cluster_id(&api).await.inspect_err(|_| *peer.latency.lock() = None).map_err(fail)?;
        *peer.latency.lock() = Some(started.elapsed());
        METRICS.probe_seconds.with_label_values(&[&peer.name]).observe(started.elapsed().as_secs_f64());
        self.recognise(&cluster_id)
            .await
            .inspect_err(|_| self.met_stranger = peer.state.borrow().identity.is_some())?;
        if self.met_stranger {
            return Err(ProbeFailure::Replaced);
        }

        let forbidden = peer
            .informers
            .problems
            .any(|problem| problem.namespace.is_none() && problem.error().and_then(Error::code) == Some(403));
        if !self.vetted || forbidden {
            let (identity, missing) = probe::identify(peer, &api, cluster_id).await.map_err(fail)?;
            if !missing.is_empty() {
                return Err(ProbeFailure::Lasting(probe::lacking(&missing)));
            }
            if peer.state.borrow().identity.as_ref().is_some_and(|known| known.terms != identity.terms) {
                return Err(ProbeFailure::Replaced);
            }
            peer.state.send_if_modified(|state| state.identity.replace(identity.clone()) != Some(identity));
            self.vetted = true;
        }
        self.answered = Instant::now();
        if let Err(error) = self.maintain(in_use).await {
            METRICS.count_error(&peer.name, "RenewalFailed");
            tracing::warn!(%error, "cannot renew or keep the credential");
        }
        Ok(())
    }

    /// Pods may still run on the cluster that we knew, and must not start a second time on another.
    async fn recognise(&self, cluster_id: &str) -> Result<(), ProbeFailure> {
        let (peer, latest) = (self.peer, self.peer.latest());
        if cluster_id == peer.home.settings.cluster_id {
            return Err(ProbeFailure::Lasting(Cause::new(
                "PeerIsHome",
                "The kubeconfig leads to this very cluster. Use one whose current-context is the peer's.",
            )));
        }
        let known = latest.status.as_ref().and_then(|status| status.cluster_id.as_deref());
        let accepted = latest
            .metadata
            .annotations
            .as_ref()
            .and_then(|annotations| annotations.get(keys::ACCEPT_CLUSTER))
            .is_some_and(|id| id == cluster_id);
        if known.is_some_and(|known| known != cluster_id) && !accepted {
            peer.home_pods_listed().await;
            if peer.home_pods.values().iter().any(|pod| !pod.phase.is_final()) {
                let fix = format!(
                    "kubectl annotate --overwrite foreigncluster {} {}={cluster_id}",
                    peer.name,
                    keys::ACCEPT_CLUSTER
                );
                let message = format!(
                    "Another cluster answers than the one that has this peer's pods. Correct the kubeconfig or, if the old cluster is gone for good, run: {fix}"
                );
                return Err(ProbeFailure::Lasting(Cause::new("PeerChanged", message)));
            }
        }
        if peer.state.borrow().identity.as_ref().is_some_and(|identity| identity.cluster_id != cluster_id) {
            Err(ProbeFailure::Replaced)
        } else {
            Ok(())
        }
    }

    async fn maintain(&mut self, in_use: Loaded) -> Result<(), Error> {
        if let Some(terms) = self.peer.terms()
            && let Some(renewed) = credentials::renew(&self.api, &in_use, &terms).await?
        {
            credentials::keep(self.peer, &renewed).await?;
            tracing::info!("renewed the account's token");
            self.adopt(Ok(renewed)).await;
        } else if !self.kept {
            credentials::keep(self.peer, &in_use).await?;
        }
        self.kept = true;
        Ok(())
    }

    async fn adopt(&mut self, loaded: Result<Loaded, Cause>) {
        if loaded == self.in_use {
            return;
        }
        self.vetted = false;
        self.in_use = match loaded {
            Ok(in_use) => self.configure(&in_use).await.map(|()| in_use),
            Err(cause) => Err(cause),
        };
        *self.peer.credential.lock() = self.in_use.as_ref().ok().map(|in_use| in_use.credential.clone());
        if self.in_use.is_err() {
            self.api.configure(None).ok();
        }
    }

    async fn configure(&mut self, in_use: &Loaded) -> Result<(), Cause> {
        // The libraries' own words could quote the credential.
        let unusable = |part: &str| {
            Cause::new(
                "KubeconfigInvalid",
                format!("The kubeconfig's {part} cannot be used. Check that kubectl works with it."),
            )
        };
        let config = config_for(&in_use.credential)
            .await
            .ok_or_else(|| unusable("server, proxy-url, certificate authority or user"))?;
        let api = self.api.clone();
        // An allowed credential plugin runs here, and may work the next time.
        let configured =
            tokio::task::spawn_blocking(move || api.configure(Some(&config)).is_ok()).await.unwrap_or(false);
        if !configured && in_use.credential.user["exec"].is_object() {
            self.read = None;
            return Err(Cause::new(
                "CommandFailed",
                "The kubeconfig's command gave no credential. Check that it is in the operator's image and works there.",
            ));
        }
        if configured { Ok(()) } else { Err(unusable("certificate, key, proxy-url or tls-server-name")) }
    }
}
