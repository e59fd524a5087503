//! Home's service account tokens for foreign pods: a pod dependency that keeps one Secret for each pod.

pub mod plan;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{OptionFuture, try_join_all};
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{PodSpec, Secret, ServiceAccount};
use kube::core::ApiResource;

use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::cluster::ForeignObjects;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::ttl_set::TtlSet;
use crate::k8s::{Cluster, Error, Failure, Store};
use crate::ownership::plan::{Serialized, seal};
use crate::ownership::{Synced, converge, refresh};
use crate::pods::dependency::{Pending, PerPod, PodDependency, Ready, Subject, Unready};

/// A pod this new most likely need not wait, so its tokens are asked for while its other dependencies are checked.
const JUST_ARRIVED: Duration = Duration::from_millis(50);

pub struct Tokens {
    home_api: Cluster,
    foreign: Arc<ForeignObjects>,
    /// The controllers, or bare pods, that were told of their token files' owner. One pod of each is enough.
    warned: TtlSet<Box<str>>,
}

pub fn lasting(seconds: i64) -> TokenRequestSpec {
    TokenRequestSpec { expiration_seconds: Some(seconds), ..TokenRequestSpec::default() }
}

/// Gives a new token of a service account, and when it expires.
pub async fn request(
    api: &Cluster,
    namespace: &str,
    account: &str,
    spec: TokenRequestSpec,
) -> Result<(String, Timestamp), Error> {
    let accounts = api.namespaced::<ServiceAccount>(namespace);
    let answer = accounts.post(account, "token", &TokenRequest { spec: Some(spec), ..TokenRequest::default() }).await?;
    let issued = accounts
        .parse::<TokenRequest>(&answer)?
        .status
        .and_then(|status| Some((status.token?, status.expiration_timestamp?.0)));
    Ok(issued.ok_or(Failure::Malformed("TokenRequest".into()))?)
}

impl Tokens {
    pub fn new(home_api: &Cluster, foreign: &Arc<ForeignObjects>) -> Self {
        Self { home_api: home_api.clone(), foreign: foreign.clone(), warned: TtlSet::new(Duration::from_hours(1)) }
    }

    fn secrets(&self) -> &Store<Serialized> {
        self.foreign.copies.of::<Secret>()
    }

    async fn issue(&self, Subject { pod, config, .. }: Subject<'_>) -> Result<Vec<plan::Issued>, Unready> {
        let issue = |wanted: plan::TokenSpec| async move {
            let (token, expires) =
                request(&self.home_api, pod.metadata.namespace(), plan::account(pod), wanted.request(pod)).await?;
            Ok(plan::Issued { key: wanted.key(), token, expires })
        };
        try_join_all(plan::wanted(pod, config.spec()).into_iter().map(issue)).await.map_err(|error: Error| {
            let message = format!("Home gives no token for service account {}: {}", plan::account(pod), error.failure);
            let cause =
                (error.is_refusal() || error.is_not_found()).then(|| Cause::new(Reason::TokenUnavailable, message));
            Unready::Failed(error, cause)
        })
    }

    async fn send(&self, Subject { pod, binding, .. }: Subject<'_>, issued: Vec<plan::Issued>) -> Result<(), Unready> {
        let (secret, owner) =
            (seal(plan::secret(&binding.owner, pod, &issued, Timestamp::now())), binding.owner.labels());
        let cached = self.secrets().get(&Key::new(&binding.owner.namespace, secret.metadata.name()));
        let synced = match (binding.of::<Secret>().writer(), binding.of::<Secret>().updater()) {
            (Some(secrets), _) => Some(converge(&secrets, &owner, &secret, cached.as_deref().into()).await?),
            (None, Some(secrets)) => refresh(&secrets, &owner, &secret).await?,
            (None, None) => None,
        };
        binding.note(self.secrets(), synced.and_then(Synced::current));
        Ok(())
    }
}

impl PodDependency for Tokens {
    fn ensure<'a>(&'a self, subject: Subject<'a>) -> Pending<'a, Ready<'a>> {
        let Subject { home, pod, config, arrived, .. } = subject;
        async move {
            let exists = self.secrets().get(&Key::new(pod.metadata.namespace(), plan::secret_name(pod))).is_some();
            let write = if exists || !plan::are_needed(pod, config.spec()) {
                None
            } else if arrived.is_some_and(|arrived| arrived.elapsed() < JUST_ARRIVED) {
                Some(self.send(subject, self.issue(subject).await?).boxed())
            } else {
                Some(self.renew(subject))
            };
            let workload = home.controller.as_ref().map_or(home.uid(), |(_, uid)| uid);
            let owner = plan::owner_warning(pod, config.spec()).filter(|_| !self.warned.has(workload));
            let is_warned = owner.is_some();
            let write = async move {
                OptionFuture::from(write).await.transpose()?;
                if is_warned {
                    self.warned.note(workload.into());
                }
                Ok(())
            };
            Ok(Ready {
                warnings: plan::withheld(pod, config.spec()).into_iter().chain(owner).collect(),
                write: Some(write.boxed()),
            })
        }
        .boxed()
    }

    fn rewrite(&self, Subject { pod, config, .. }: Subject, spec: &mut PodSpec) -> Result<(), Unready> {
        plan::rewrite(pod, config.spec(), spec);
        Ok(())
    }

    fn per_pod(&self) -> Option<PerPod<'_>> {
        Some(PerPod {
            kind: ApiResource::erase::<Secret>(&()),
            store: self.secrets(),
            description: "the pod's tokens",
            prefix: plan::secret_prefix,
            is_needed: plan::are_needed,
        })
    }

    fn renew<'a>(&'a self, subject: Subject<'a>) -> Pending<'a, ()> {
        async move { self.send(subject, self.issue(subject).await?).await }.boxed()
    }
}
