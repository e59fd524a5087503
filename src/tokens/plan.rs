//! Home service account tokens, which reach a foreign pod through a Secret of its own.

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, ServiceAccountTokenProjection};
use serde_json::{Value, json};

use crate::api::{ForeignClusterSpec, StringMap, keys};
use crate::k8s::names;
use crate::ownership::plan::Owner;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Token {
    pub audience: Option<String>,
    pub seconds: i64,
}

impl Token {
    pub fn of(projection: &ServiceAccountTokenProjection) -> Self {
        Self {
            audience: projection.audience.clone().filter(|audience| !audience.is_empty()),
            seconds: projection.expiration_seconds.unwrap_or(3600),
        }
    }

    pub fn key(&self) -> String {
        names::digest(&json!([self.audience, self.seconds]))
    }

    pub fn request(&self, pod: &Pod) -> Value {
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": crate::pods::plan::name(pod), "uid": crate::pods::plan::uid(pod)});
        json!({"spec": {"audiences": self.audience.as_slice(), "expirationSeconds": self.seconds, "boundObjectRef": bound}})
    }
}

pub fn foreign_account(pod: &Pod) -> Option<&str> {
    crate::pods::plan::annotation(pod, keys::FOREIGN_ACCOUNT).filter(|account| !account.is_empty())
}

pub fn account(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref()).unwrap_or("default")
}

pub fn may_send(peer: &ForeignClusterSpec) -> bool {
    peer.home_api.send_tokens != Some(false)
}

/// The home tokens that the pod gets on this peer.
pub fn wanted(pod: &Pod, peer: &ForeignClusterSpec) -> Vec<Token> {
    let volumes = pod
        .spec
        .iter()
        .flat_map(|spec| spec.volumes.iter().flatten())
        .filter(|_| may_send(peer) && foreign_account(pod).is_none());
    let sources = volumes.filter_map(|volume| volume.projected.as_ref()?.sources.as_ref()).flatten();
    let mut tokens: Vec<_> =
        sources.filter_map(|source| source.service_account_token.as_ref()).map(Token::of).collect();
    tokens.sort();
    tokens.dedup();
    tokens
}

/// What the Secrets of every pod that ever had this name start with.
pub fn secret_prefix(home_name: &str) -> String {
    format!("{}{}-", keys::TOKEN_PREFIX, names::digest_bytes(home_name.as_bytes()))
}

pub fn secret_name(pod: &Pod) -> String {
    secret_prefix(crate::pods::plan::name(pod)) + &names::digest_bytes(crate::pods::plan::uid(pod).as_bytes())
}

pub struct Issued {
    pub key: String,
    pub token: String,
    pub expires: Timestamp,
}

/// Earlier than a kubelet's 80%, since a Secret takes up to a sync period to reach the pod.
fn renewal(now: Timestamp, expires: Timestamp) -> Timestamp {
    let wait =
        (expires.duration_since(now) * 6 / 10).clamp(SignedDuration::from_secs(30), SignedDuration::from_hours(24));
    now.saturating_add(wait).unwrap_or(now)
}

pub fn secret(owner: &Owner, pod: &Pod, issued: &[Issued], now: Timestamp) -> Value {
    let renew_at = issued.iter().map(|issued| renewal(now, issued.expires)).min().unwrap_or(now);
    let annotations = [
        (keys::HOME_NAME.to_owned(), crate::pods::plan::name(pod).to_owned()),
        (keys::RENEW_AT.to_owned(), format!("{renew_at:.0}")),
    ];
    let data: StringMap = issued.iter().map(|issued| (issued.key.clone(), STANDARD.encode(&issued.token))).collect();
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": owner.metadata(&secret_name(pod), crate::pods::plan::uid(pod), StringMap::new(), annotations.into()), "data": data})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::at;

    #[test]
    fn tokens_are_renewed_well_before_they_end() {
        for (life, wait) in [(600, 360), (3600, 2160), (365 * 86400, 86400), (-5, 30)] {
            assert_eq!(renewal(at(0), at(life)), at(wait));
        }
    }
}
