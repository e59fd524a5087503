//! Keeps the kubelet API's serving certificate: from a signing request, or from a Secret.
//! Until there is one, a self-signed certificate serves the API servers that do not verify.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{
    CertificateSigningRequest, CertificateSigningRequestCondition, CertificateSigningRequestSpec,
};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use tokio::sync::Notify;

use crate::account::credential::secret_value;
use crate::api::condition::{Cause, ConditionStatus};
use crate::api::reason::Reason;
use crate::cluster::Home;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Error, Handlers};
use crate::tls::{self, Identity, Serving, SigningRequest};

const SIGNING_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(10);
const CONSEQUENCE: &str = "Pods run all the same, but logs and exec fail if the API server verifies kubelets.";

pub enum Source {
    Request { signer: String, approve: bool },
    Secret(String),
}

struct Keeper<'a> {
    home: &'a Home,
    serving: &'a Serving,
}

pub async fn run(home: Arc<Home>, serving: Arc<Serving>, source: Source) -> Result<(), tls::Error> {
    let (certificate, key) = tls::self_signed(vec![home.settings.address.to_string()])?;
    serving.set(&Identity::from_pem(certificate.as_bytes(), key.as_bytes())?);
    let keeper = Keeper { home: &home, serving: &serving };
    match source {
        Source::Secret(name) => keeper.follow_secret(&name).await,
        Source::Request { signer, approve } => keeper.keep_requesting(&signer, approve).await,
    }
}

impl Keeper<'_> {
    fn set_condition(&self, condition_status: ConditionStatus) {
        if self
            .home
            .kubelet_api
            .send_if_modified(|known| known.replace(condition_status.clone()).as_ref() != Some(&condition_status))
        {
            let (Ok(cause) | Err(cause)) = condition_status;
            tracing::info!(reason = cause.reason.name(), "kubelet API: {cause}");
        }
    }

    /// Gives how long the certificate still lasts.
    fn install(&self, chain: &[u8], key: &[u8], origin: &str) -> Result<Duration, Cause> {
        let identity = Identity::from_pem(chain, key).map_err(|error| {
            Cause::new(
                Reason::CertificateInvalid,
                format!("The certificate from {origin} cannot be used: {error}. {CONSEQUENCE}"),
            )
        })?;
        let expired = |_| {
            Cause::new(
                Reason::CertificateExpired,
                format!("The certificate from {origin} expired at {}. {CONSEQUENCE}", identity.expires),
            )
        };
        let life = identity.expires.duration_since(Timestamp::now()).try_into().map_err(expired)?;
        self.serving.set(&identity);
        self.set_condition(Ok(Cause::new(
            Reason::CertificateIssued,
            format!("Serving with a certificate from {origin}."),
        )));
        Ok(life)
    }

    async fn follow_secret(&self, name: &str) -> Result<(), tls::Error> {
        let (changed, key) = (Arc::new(Notify::new()), Key::new(&self.home.settings.namespace, name));
        let watched = key.clone();
        let _handlers = Handlers::of(&changed).on(&self.home.sources.of::<Secret>().changes, move |changed, change| {
            if change.key == watched {
                changed.notify_one();
            }
        });
        loop {
            let installed = self.home.api.namespaced::<Secret>(&key.namespace).get(name).await.map(|secret| {
                let pair = secret
                    .as_ref()
                    .and_then(|secret| secret_value(secret, "tls.crt").zip(secret_value(secret, "tls.key")));
                let (chain, private) = pair.ok_or_else(|| {
                    Cause::new(
                        Reason::CertificateMissing,
                        format!("There is no Secret {key} with tls.crt and tls.key. Create it. {CONSEQUENCE}"),
                    )
                })?;
                self.install(chain, private, &format!("Secret {key}"))
            });
            let wait = installed.map_or(RETRY, |installed| {
                installed.inspect_err(|cause| self.set_condition(Err(cause.clone()))).unwrap_or(RETRY)
            });
            tokio::time::timeout(wait, changed.notified()).await.ok();
        }
    }

    async fn keep_requesting(&self, signer: &str, approve: bool) -> Result<(), tls::Error> {
        let mut pause = RETRY;
        loop {
            let request = SigningRequest::new(self.home.settings.address)?;
            let chain = self.obtain(&request, signer, approve).await.unwrap_or_else(|error| {
                Err(Cause::new(
                    Reason::CertificateRequestFailed,
                    format!("No certificate is requested: {error}. {CONSEQUENCE}"),
                ))
            });
            match chain.and_then(|chain| self.install(&chain, request.key_pem.as_bytes(), signer)) {
                Ok(life) => {
                    pause = RETRY;
                    tokio::time::sleep((life * 2 / 3).max(RETRY)).await;
                }
                Err(cause) => {
                    self.set_condition(Err(cause));
                    tokio::time::sleep(pause).await;
                    pause = (pause * 2).min(RETRY * 60);
                }
            }
        }
    }

    async fn obtain(
        &self,
        request: &SigningRequest,
        signer: &str,
        approve: bool,
    ) -> Result<Result<Vec<u8>, Cause>, Error> {
        let requests = self.home.api.all::<CertificateSigningRequest>();
        let spec = CertificateSigningRequestSpec {
            request: ByteString(request.pem.clone().into()),
            signer_name: signer.to_owned(),
            usages: Some(vec!["digital signature".to_owned(), "server auth".to_owned()]),
            ..CertificateSigningRequestSpec::default()
        };
        let metadata = ObjectMeta { generate_name: Some("spillway-".to_owned()), ..ObjectMeta::default() };
        let mut made = requests.review(&CertificateSigningRequest { metadata, spec, status: None }).await?;
        let (name, asked) = (made.metadata.name().to_owned(), Instant::now());
        if approve {
            made.status.get_or_insert_default().conditions = Some(vec![CertificateSigningRequestCondition {
                type_: "Approved".to_owned(),
                status: "True".to_owned(),
                reason: Some("SpillwayKubeletAPI".to_owned()),
                message: Some("Requested by the operator for its own address.".to_owned()),
                ..CertificateSigningRequestCondition::default()
            }]);
            requests.replace(Some("approval"), &made).await?;
        }
        loop {
            // Signers answer within moments or not at all.
            tokio::time::sleep(asked.elapsed().clamp(Duration::from_millis(100), RETRY / 2)).await;
            let live = match requests.get(&name).await {
                Ok(Some(live)) => live,
                Ok(None) => {
                    return Ok(Err(Cause::new(
                        Reason::CertificateNotSigned,
                        format!("The signing request {name} was removed unsigned; another follows. {CONSEQUENCE}"),
                    )));
                }
                Err(_) => continue,
            };
            let status = live.status.unwrap_or_default();
            if let Some(chain) = status.certificate {
                requests.delete(&name, live.metadata.uid(), "its certificate is in use").await.ok();
                return Ok(Ok(chain.0));
            }
            let condition = |kind| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
            if let Some(refusal) = condition("Denied").or(condition("Failed")) {
                return Ok(Err(Cause::new(
                    Reason::CertificateDenied,
                    format!(
                        "{signer} did not sign {name}: {}. {CONSEQUENCE}",
                        refusal.message.as_deref().unwrap_or_default()
                    ),
                )));
            }
            if asked.elapsed() > SIGNING_TIMEOUT {
                let fix = match condition("Approved") {
                    Some(_) => "Set the chart's kubeletApi.signerName or kubeletApi.secretName.".to_owned(),
                    None => format!("Run: kubectl certificate approve {name}."),
                };
                self.set_condition(Err(Cause::new(
                    Reason::CertificateNotSigned,
                    format!("{signer} has not signed the request {name}. {fix} {CONSEQUENCE}"),
                )));
            }
        }
    }
}
