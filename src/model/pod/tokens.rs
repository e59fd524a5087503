//! The service account of a pod, and the tokens of home's that it asks for.

use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Pod, ServiceAccountTokenProjection};
use serde_json::json;

use crate::api::{ForeignClusterSpec, keys};
use crate::k8s::names;
use crate::k8s::object::MetaExt;

/// The peer's admin can read a pod's tokens, so none lasts longer than this.
const LONGEST_SECONDS: i64 = 24 * 3600;

/// The default token volume asks for exactly this lifetime, which an API server may extend to a year.
const STRETCHED_SECONDS: i64 = 3607;

/// What a projected volume asks of a token.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TokenSpec {
    pub audience: Option<String>,
    pub seconds: i64,
}

impl TokenSpec {
    pub fn of(projection: &ServiceAccountTokenProjection) -> Self {
        Self {
            audience: projection.audience.clone().filter(|audience| !audience.is_empty()),
            seconds: projection.expiration_seconds.unwrap_or(3600),
        }
    }

    /// The key under which the pod's Secret has this token.
    pub fn key(&self) -> String {
        names::digest(&json!([self.audience, self.seconds]))
    }

    /// The lifetime to ask for. The default token gets the longest, since some clients never read it again.
    fn granted_seconds(&self) -> i64 {
        if self.seconds == STRETCHED_SECONDS { LONGEST_SECONDS } else { self.seconds.min(LONGEST_SECONDS) }
    }

    /// Asks for a token that is valid only while the pod exists.
    pub fn request(&self, pod: &Pod) -> TokenRequestSpec {
        let bound = BoundObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Pod".to_owned()),
            name: pod.metadata.name.clone(),
            uid: pod.metadata.uid.clone(),
        };
        TokenRequestSpec {
            audiences: self.audience.clone().map(|audience| vec![audience]),
            expiration_seconds: Some(self.granted_seconds()),
            bound_object_ref: Some(bound),
            attestations: None,
        }
    }
}

/// The peer's own service account that the pod asks for, in place of home's.
pub fn foreign_account(pod: &Pod) -> Option<&str> {
    pod.metadata.annotation(keys::FOREIGN_ACCOUNT).filter(|account| !account.is_empty())
}

/// The pod's service account at home.
pub fn account(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref()).unwrap_or("default")
}

pub fn may_send(peer: &ForeignClusterSpec) -> bool {
    peer.home_api.send_tokens != Some(false)
}

/// The pod's requests for tokens of its account at home. A pod that runs as an account of the peer's has none.
pub fn home_token_projections(pod: &Pod) -> impl Iterator<Item = &ServiceAccountTokenProjection> {
    let spec = if foreign_account(pod).is_some() { None } else { pod.spec.as_ref() };
    let volumes = spec.and_then(|spec| spec.volumes.as_deref()).unwrap_or_default();
    let sources = volumes.iter().filter_map(|volume| volume.projected.as_ref()?.sources.as_ref()).flatten();
    sources.filter_map(|source| source.service_account_token.as_ref())
}

/// The distinct home tokens that the pod asks for.
pub fn asked_for(pod: &Pod) -> Vec<TokenSpec> {
    let mut tokens: Vec<_> = home_token_projections(pod).map(TokenSpec::of).collect();
    tokens.sort();
    tokens.dedup();
    tokens
}

/// The home tokens that the pod gets on this peer.
pub fn wanted(pod: &Pod, peer: &ForeignClusterSpec) -> Vec<TokenSpec> {
    if may_send(peer) { asked_for(pod) } else { Vec::new() }
}
