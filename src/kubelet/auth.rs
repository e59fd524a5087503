//! Authenticates and authorises each request, as a kubelet does.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use k8s_openapi::api::core::v1::ConfigMap;
use ring::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;

use super::plan::Permission;
use crate::k8s::Cluster;
use crate::k8s::Error;
use crate::k8s::single_flight::SingleFlight;
use crate::tls::{Caller, ClientAuthority};

/// Each answer of home's API is used for this long.
const ANSWER_LIFETIME: Duration = Duration::from_secs(30);

/// Which authority signs the API server's client certificate.
pub enum ClientTrust {
    /// The cluster's client CA, as the API server publishes it.
    Published,
    /// An authority that the operator's options name.
    Given(Arc<ClientAuthority>),
}

/// What one SubjectAccessReview asks.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Access {
    caller: Caller,
    node: String,
    verb: &'static str,
    subresource: &'static str,
}

/// Asks home's API who a caller is and what it may do, and remembers the answers briefly.
pub(super) struct Authorizer {
    api: Cluster,
    trust: ClientTrust,
    /// A `SingleFlight` caches answers by key, and lets concurrent callers share one call.
    authority: SingleFlight<(), Option<Arc<ClientAuthority>>>,
    /// The reviews are keyed by a hash, so that no token is kept.
    tokens: SingleFlight<Vec<u8>, Option<Caller>>,
    decisions: SingleFlight<Access, bool>,
}

impl Authorizer {
    pub fn new(api: Cluster, trust: ClientTrust) -> Self {
        Self {
            api,
            trust,
            authority: SingleFlight::new(ANSWER_LIFETIME),
            tokens: SingleFlight::new(ANSWER_LIFETIME),
            decisions: SingleFlight::new(ANSWER_LIFETIME),
        }
    }

    /// Identifies the caller by its client certificate, or else by its bearer token.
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
        let Some(token) = bearer_token(headers) else { return Ok(None) };
        let hash = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        self.tokens.get(hash, None, self.review_token(token)).await
    }

    async fn review_token(&self, token: &str) -> Result<Option<Caller>, Error> {
        let spec = TokenReviewSpec { token: token.to_owned(), audiences: None };
        let review = self.api.all().review(&TokenReview { spec, ..TokenReview::default() }).await?;
        let status = review.status.unwrap_or_default();
        if status.authenticated != Some(true) {
            return Ok(None);
        }
        let Some(user) = status.user else { return Ok(None) };
        Ok(Some(Caller { user: user.username.unwrap_or_default(), groups: user.groups.unwrap_or_default() }))
    }

    async fn authority(&self) -> Result<Option<Arc<ClientAuthority>>, Error> {
        match &self.trust {
            ClientTrust::Given(authority) => Ok(Some(authority.clone())),
            ClientTrust::Published => self.authority.get((), None, self.read_published_authority()).await,
        }
    }

    async fn read_published_authority(&self) -> Result<Option<Arc<ClientAuthority>>, Error> {
        let config_maps = self.api.namespaced::<ConfigMap>("kube-system");
        let published = config_maps.get("extension-apiserver-authentication").await?;
        let pem = published.and_then(|map| map.data?.remove("client-ca-file"));
        Ok(pem.and_then(|pem| ClientAuthority::from_pem(pem.as_bytes())).map(Arc::new))
    }

    /// Whether the caller has the permission on this node.
    pub async fn authorise(&self, caller: &Caller, node: &str, permission: &Permission) -> Result<bool, Error> {
        for subresource in permission.subresources {
            let access = Access { caller: caller.clone(), node: node.to_owned(), verb: permission.verb, subresource };
            if self.decisions.get(access.clone(), None, self.review_access(access)).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn review_access(&self, access: Access) -> Result<bool, Error> {
        let attributes = ResourceAttributes {
            version: Some("v1".to_owned()),
            resource: Some("nodes".to_owned()),
            name: Some(access.node),
            subresource: Some(access.subresource.to_owned()),
            verb: Some(access.verb.to_owned()),
            ..ResourceAttributes::default()
        };
        let spec = SubjectAccessReviewSpec {
            user: Some(access.caller.user),
            groups: Some(access.caller.groups),
            resource_attributes: Some(attributes),
            ..SubjectAccessReviewSpec::default()
        };
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let status = self.api.all().review(&review).await?.status;
        Ok(status.is_some_and(|status| status.allowed))
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(http::header::AUTHORIZATION)?.to_str().ok()?;
    value.strip_prefix("Bearer ").filter(|token| !token.is_empty())
}
