//! Connects to the peer, and keeps probing it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::credentials::{self, Loaded};
use super::{notice, probe};
use crate::account::Terms;
use crate::account::credential::Credential;
use crate::api::condition::{self, Cause, ConditionStatus};
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::{Config, EXCESS_PAUSE, Home, Peer};
use crate::k8s::informer::TOLERANCE;
use crate::k8s::object::MetaExt;
use crate::k8s::problems::{Problem, Problems};
use crate::k8s::{Cluster, Error, Failure, Handlers, Store};
use crate::pods::plan::home::HomePod;
use crate::telemetry::metrics::METRICS;

const PERIOD: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(5);

/// What the health check knows and others need.
#[derive(Default)]
pub struct Connection {
    pub latency: Mutex<Option<Duration>>,
    /// The credential in use, which home's gateway needs too.
    pub credential: Mutex<Option<Credential>>,
}

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_api: Cluster,
    pub peer_problems: Arc<Problems>,
    pub home_pods: Arc<Store<HomePod>>,
    pub connection: Arc<Connection>,
}

struct Monitor<'a> {
    cx: &'a Context,
    secrets: credentials::Secrets<'a>,
    /// The generation of the spec and the versions of the Secrets when they were last read.
    read: Option<(Option<i64>, [Option<u64>; 2])>,
    in_use: Result<Loaded, Cause>,
    kept: bool,
    /// The credential is known to have every right that it needs.
    vetted: bool,
    /// The credential has been seen to lead to the cluster that we know.
    recognised: bool,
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

impl Context {
    /// Returns only if the session must start afresh.
    pub async fn run(self) {
        let Self { home, peer, home_api, .. } = &self;
        let (changed, watching, namespace) = (Arc::new(Notify::new()), peer.clone(), home.settings.namespace.clone());
        let _handlers = Handlers::of(&changed).on(&home.sources.of::<Secret>().changes, move |changed, change| {
            if change.key.namespace == namespace
                && change.key.name == watching.config().spec().kubeconfig_secret_ref.name
            {
                changed.notify_one();
            }
        });
        let mut monitor = Monitor {
            cx: &self,
            secrets: credentials::Secrets { home, home_api, peer },
            read: None,
            in_use: Err(Cause::new(Reason::Connecting, "The kubeconfig has not been read yet.")),
            kept: false,
            vetted: false,
            recognised: false,
            met_stranger: false,
            answered: Instant::now(),
        };
        let mut configs = peer.config.subscribe();
        loop {
            let config = configs.borrow_and_update().clone();
            let checked = monitor.check(&config).await;
            let pause = if checked.is_ok() { PERIOD } else { RETRY };
            let status = match checked {
                Err(ProbeFailure::Replaced) => return,
                // A restart of ours must not make the peer look down any sooner than it otherwise would.
                Err(ProbeFailure::Passing(_)) if monitor.was_up() && monitor.answered.elapsed() < TOLERANCE => None,
                Err(ProbeFailure::Passing(cause) | ProbeFailure::Lasting(cause)) => Some(Err(cause)),
                Ok(schedulable) => Some(Ok(schedulable)),
            };
            if let Some(status) = status {
                monitor.vetted &= status.is_ok();
                let schedulable = status.clone().unwrap_or_else(Err);
                if peer.set_condition(condition::SCHEDULABLE, schedulable, &config)
                    && let Ok(Err(cause)) = &status
                {
                    tracing::warn!(reason = cause.reason.name(), "{cause}");
                }
                let status = status.map(|_| Cause::new(Reason::Connected, "The peer's API answers."));
                METRICS.peer_up.with_label_values(&[&peer.name]).set(status.is_ok().into());
                if peer.set_condition(condition::CONNECTED, status.clone(), &config) {
                    match status {
                        Ok(_) => tracing::info!("connected"),
                        Err(cause) => tracing::warn!(reason = cause.reason.name(), "{cause}"),
                    }
                    peer.resync.emit(&None);
                }
            }
            tokio::select! {
                () = tokio::time::sleep(pause) => {}
                () = changed.notified() => {}
                _ = configs.changed() => {}
            }
        }
    }
}

impl Monitor<'_> {
    fn was_up(&self) -> bool {
        let latest = self.cx.peer.latest();
        let stored =
            latest.status.as_ref().is_some_and(|status| condition::holds(&status.conditions, condition::CONNECTED));
        self.cx.peer.state.borrow().health().map_or(stored, Result::is_ok)
    }

    /// Succeeds if the peer can be served, and then tells whether it takes new pods.
    async fn check(&mut self, config: &Config) -> Result<ConditionStatus, ProbeFailure> {
        let Context { peer, peer_api, connection, .. } = self.cx;
        if let Some(excess) = peer.excess() {
            // An edit may be the very one that the message asks for.
            let was_edited = self.read.is_some_and(|(generation, _)| generation != config.generation());
            let is_due = was_edited || self.answered.elapsed() > EXCESS_PAUSE;
            return Err(if is_due { ProbeFailure::Replaced } else { ProbeFailure::Lasting(excess) });
        }
        let versions = Some((config.generation(), self.secrets.versions(config)));
        if self.read != versions {
            match self.secrets.load(config).await {
                Ok(loaded) => {
                    (self.read, self.kept) = (versions, false);
                    self.recognised &= loaded == self.in_use;
                    self.adopt(loaded).await;
                }
                // A failure at home says nothing about the peer.
                Err(error) => error.count(&peer.name),
            }
        }
        let in_use = self.in_use.clone().map_err(if self.read.is_some() {
            ProbeFailure::Lasting
        } else {
            ProbeFailure::Passing
        })?;
        let (api, started) = (peer_api.within(TIMEOUT), Instant::now());
        let missing = match probe::cluster_id(&api).await {
            Ok(cluster_id) => {
                *connection.latency.lock() = Some(started.elapsed());
                METRICS.probe_seconds.with_label_values(&[&peer.name]).observe(started.elapsed().as_secs_f64());
                self.examine(&api, cluster_id, &in_use.credential).await?
            }
            // The rights in our namespaces are bound apart from this one, so their pods can still be served.
            Err(error) if error.code() == Some(403) && self.recognised && probe::knows_us(&api).await => {
                self.vetted = false;
                vec!["get namespaces".to_owned()]
            }
            Err(error) => {
                *connection.latency.lock() = None;
                return Err(self.failure(&error, &in_use.credential));
            }
        };
        self.answered = Instant::now();
        if let Err(error) = self.maintain(in_use).await {
            crate::k8s::metrics::ERRORS.with_label_values(&[peer.name.as_str(), "RenewalFailed"]).inc();
            tracing::warn!(%error, "cannot renew or keep the credential");
        }
        let notice = peer.state.borrow().notice;
        Ok(match notice {
            _ if !missing.is_empty() => Err(probe::lacking(&missing)),
            Some(deadline) => Err(notice::plan::announcement(deadline)),
            None => Ok(Cause::new(Reason::Schedulable, "The credential has the rights that new pods need.")),
        })
    }

    fn failure(&self, error: &Error, credential: &Credential) -> ProbeFailure {
        error.count(&self.cx.peer.name);
        let cause = probe::explain(error, credential);
        match cause.reason {
            Reason::CredentialExpired | Reason::CertificateUntrusted | Reason::InsufficientRights => {
                ProbeFailure::Lasting(cause)
            }
            _ => ProbeFailure::Passing(cause),
        }
    }

    /// Learns who answers and on what terms. Gives the rights that the credential lacks.
    async fn examine(
        &mut self,
        api: &Cluster,
        cluster_id: String,
        credential: &Credential,
    ) -> Result<Vec<String>, ProbeFailure> {
        let Context { peer, peer_problems, .. } = self.cx;
        self.recognised = false;
        self.recognise(&cluster_id).await.inspect_err(|_| self.met_stranger = peer.identity().is_some())?;
        if self.met_stranger {
            return Err(ProbeFailure::Replaced);
        }
        self.recognised = peer.identity().is_some();
        let known = peer.terms();
        if let Some(terms) = &known {
            self.follow_terms(api, terms, credential).await?;
        }
        let is_forbidden =
            |problem: &Problem| problem.namespace.is_none() && problem.failure().and_then(Failure::code) == Some(403);
        if self.vetted && !peer_problems.any(is_forbidden) {
            return Ok(Vec::new());
        }
        let (identity, missing) =
            probe::identify(api, cluster_id).await.map_err(|error| self.failure(&error, credential))?;
        if peer.identity().is_some_and(|known| known.terms != identity.terms || known.granted != identity.granted) {
            return Err(ProbeFailure::Replaced);
        }
        if let Some(terms) = identity.terms.as_ref().filter(|_| known.is_none()) {
            self.follow_terms(api, terms, credential).await?;
        }
        peer.state.send_if_modified(|state| state.identity.replace(identity.clone()) != Some(identity));
        self.recognised = true;
        self.vetted = missing.is_empty();
        Ok(missing)
    }

    /// The peer's admin can change the terms at any time, and with them what may be watched.
    async fn follow_terms(
        &mut self,
        api: &Cluster,
        known: &Terms,
        credential: &Credential,
    ) -> Result<(), ProbeFailure> {
        let stated = probe::statement(api, &known.account).await.map_err(|error| self.failure(&error, credential))?;
        if stated.terms.is_some_and(|terms| terms != *known) {
            return Err(ProbeFailure::Replaced);
        }
        let grant = stated.grant.map(Arc::new);
        let is_new = self.cx.peer.state.send_if_modified(|state| {
            let is_new = state.grant != grant || state.notice != stated.notice;
            state.grant = grant;
            state.notice = stated.notice;
            is_new
        });
        self.vetted &= !is_new;
        Ok(())
    }

    /// Pods may still run on the cluster that we knew, and must not start a second time on another.
    async fn recognise(&self, cluster_id: &str) -> Result<(), ProbeFailure> {
        let (Context { home, peer, home_pods, .. }, latest) = (self.cx, self.cx.peer.latest());
        if cluster_id == home.settings.cluster_id {
            return Err(ProbeFailure::Lasting(Cause::new(
                Reason::PeerIsHome,
                "The kubeconfig leads to this very cluster. Use one whose current-context is the peer's.",
            )));
        }
        let known = latest.status.as_ref().and_then(|status| status.cluster_id.as_deref());
        let accepted = latest.metadata.annotation(keys::ACCEPT_CLUSTER) == Some(cluster_id);
        if known.is_some_and(|known| known != cluster_id) && !accepted {
            home_pods.listed("").await;
            if home_pods.values().iter().any(|pod| !pod.phase.is_final()) {
                let fix = format!(
                    "kubectl annotate --overwrite foreigncluster {} {}={cluster_id}",
                    peer.name,
                    keys::ACCEPT_CLUSTER
                );
                let message = format!(
                    "Another cluster answers than the one that has this peer's pods. Correct the kubeconfig or, if the old cluster is gone for good, run: {fix}"
                );
                return Err(ProbeFailure::Lasting(Cause::new(Reason::PeerChanged, message)));
            }
        }
        if peer.identity().is_some_and(|identity| identity.cluster_id != cluster_id) {
            Err(ProbeFailure::Replaced)
        } else {
            Ok(())
        }
    }

    async fn maintain(&mut self, in_use: Loaded) -> Result<(), Error> {
        if let Some(terms) = self.cx.peer.terms()
            && let Some(renewed) = credentials::renew(&self.cx.peer_api, &in_use, &terms).await?
        {
            self.secrets.keep(&renewed).await?;
            tracing::info!("renewed the account's token");
            self.adopt(Ok(renewed)).await;
        } else if !self.kept {
            self.secrets.keep(&in_use).await?;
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
            Ok(in_use) => credentials::configure(&self.cx.peer_api, &in_use.credential).await.map(|()| in_use),
            Err(cause) => Err(cause),
        };
        // A credential plugin may work the next time.
        self.read.take_if(|_| self.in_use.as_ref().is_err_and(|why| why.reason == Reason::CommandFailed));
        *self.cx.connection.credential.lock() = self.in_use.as_ref().ok().map(|in_use| in_use.credential.clone());
        if self.in_use.is_err() {
            self.cx.peer_api.configure(None).ok();
        }
    }
}
