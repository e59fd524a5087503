//! Authenticates and authorises each request, as a kubelet does.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use k8s_openapi::api::core::v1::ConfigMap;
use rustls::pki_types::CertificateDer;

use crate::cluster::Home;
use crate::k8s::Error;
use crate::k8s::single_flight::SingleFlight;
use crate::tls::{Caller, ClientAuthority};

const MEMORY: Duration = Duration::from_secs(30);

/// Which authority signs the API server's client certificate.
pub enum ClientTrust {
    /// The cluster's client CA, as the API server publishes it.
    Published,
    Given(Arc<ClientAuthority>),
}

pub(super) struct Authorizer {
    home: Arc<Home>,
    trust: ClientTrust,
    authority: SingleFlight<(), Option<Arc<ClientAuthority>>>,
    /// The reviews are keyed by a hash, so that no token is kept.
    tokens: SingleFlight<Vec<u8>, Option<Caller>>,
    decisions: SingleFlight<(Caller, String, &'static str, &'static str), bool>,
}

impl Authorizer {
    pub fn new(home: Arc<Home>, trust: ClientTrust) -> Self {
        Self {
            home,
            trust,
            authority: SingleFlight::new(MEMORY),
            tokens: SingleFlight::new(MEMORY),
            decisions: SingleFlight::new(MEMORY),
        }
    }

    pub async fn authenticate(
        &self,
        chain: &[CertificateDer<'_>],
        headers: &HeaderMap,
    ) -> Result<Option<Caller>, Error> {
        if !chain.is_empty()
            && let Some(caller) = self.authority().await?.and_then(|authority| authority.identify(chain))
        {
            return Ok(Some(caller));
        }
        let Some(token) = headers
            .get(http::header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "))
            .filter(|token| !token.is_empty())
        else {
            return Ok(None);
        };
        let review = async {
            let spec = TokenReviewSpec { token: token.to_owned(), audiences: None };
            let status = self.home.api.all().review(&TokenReview { spec, ..TokenReview::default() }).await?.status;
            let user = status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
            Ok(user.map(|user| Caller {
                user: user.username.unwrap_or_default(),
                groups: user.groups.unwrap_or_default(),
            }))
        };
        self.tokens
            .get(ring::digest::digest(&ring::digest::SHA256, token.as_bytes()).as_ref().to_vec(), None, review)
            .await
    }

    async fn authority(&self) -> Result<Option<Arc<ClientAuthority>>, Error> {
        let published = async {
            let map =
                self.home.api.namespaced::<ConfigMap>("kube-system").get("extension-apiserver-authentication").await?;
            Ok(map.and_then(|map| ClientAuthority::from_pem(map.data?.get("client-ca-file")?.as_bytes())).map(Arc::new))
        };
        match &self.trust {
            ClientTrust::Given(authority) => Ok(Some(authority.clone())),
            ClientTrust::Published => self.authority.get((), None, published).await,
        }
    }

    /// Whether the caller has the verb on any of the node's subresources.
    pub async fn authorise(
        &self,
        caller: &Caller,
        node: &str,
        verb: &'static str,
        subresources: &[&'static str],
    ) -> Result<bool, Error> {
        for subresource in subresources {
            let ask = async {
                let [version, resource, name, subresource, verb] =
                    ["v1", "nodes", node, subresource, verb].map(|text| Some(text.to_owned()));
                let spec = SubjectAccessReviewSpec {
                    user: Some(caller.user.clone()),
                    groups: Some(caller.groups.clone()),
                    resource_attributes: Some(ResourceAttributes {
                        version,
                        resource,
                        name,
                        subresource,
                        verb,
                        ..ResourceAttributes::default()
                    }),
                    ..SubjectAccessReviewSpec::default()
                };
                let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
                Ok(self.home.api.all().review(&review).await?.status.is_some_and(|status| status.allowed))
            };
            if self.decisions.get((caller.clone(), node.to_owned(), verb, subresource), None, ask).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
