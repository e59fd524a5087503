//! Decides which of home's tokens a foreign pod gets, and makes it read them from a Secret of its own.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequestSpec};
use k8s_openapi::api::core::v1::{
    Container, KeyToPath, Pod, PodSpec, Secret, SecretProjection, ServiceAccountTokenProjection, VolumeProjection,
};
use serde_json::json;

use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{ForeignClusterSpec, keys};
use crate::k8s::names;
use crate::k8s::object::{MetaExt, StringMap, string_map};
use crate::ownership::plan::Owner;
use crate::pods::plan::references::{ContainerParts, containers_mut};

/// The peer's admin can read a pod's tokens, so none lasts longer than this.
const LONGEST_SECONDS: i64 = 24 * 3600;
/// The default token volume asks for this, which an API server takes as leave to give a year.
const STRETCHED_SECONDS: i64 = 3607;
const MODE_OWNER_ONLY: i32 = 0o600;
const MODE_WORLD_READABLE: i32 = 0o644;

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

    /// Clients that never read their token again count on the default one to last, so it gets the most that any does.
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
fn home_token_projections(pod: &Pod) -> impl Iterator<Item = &ServiceAccountTokenProjection> {
    let spec = if foreign_account(pod).is_some() { None } else { pod.spec.as_ref() };
    let volumes = spec.and_then(|spec| spec.volumes.as_deref()).unwrap_or_default();
    let sources = volumes.iter().filter_map(|volume| volume.projected.as_ref()?.sources.as_ref()).flatten();
    sources.filter_map(|source| source.service_account_token.as_ref())
}

fn asks_for_tokens(pod: &Pod) -> bool {
    home_token_projections(pod).next().is_some()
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

pub fn are_needed(pod: &Pod, peer: &ForeignClusterSpec) -> bool {
    may_send(peer) && asks_for_tokens(pod)
}

/// The Warning for a pod that asks for tokens which this peer may not have.
pub fn withheld(pod: &Pod, peer: &ForeignClusterSpec) -> Option<Cause> {
    if may_send(peer) || !asks_for_tokens(pod) {
        return None;
    }
    let message = "The pod gets no service account token: the ForeignCluster sets spec.homeApi.sendTokens to false. If it needs none, set automountServiceAccountToken to false.";
    Some(Cause::new(Reason::TokensWithheld, message))
}

/// The user to whom a kubelet gives the token files: the one that every container runs as.
fn file_owner(spec: &PodSpec) -> Option<i64> {
    let user_of_pod = spec.security_context.as_ref().and_then(|context| context.run_as_user);
    let user_of = |container: &Container| {
        container.security_context.as_ref().and_then(|context| context.run_as_user).or(user_of_pod)
    };
    let mut containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let first_user = user_of(containers.next()?)?;
    containers.all(|container| user_of(container) == Some(first_user)).then_some(first_user)
}

/// The mode of the token files, or `None` for the volume's default.
fn file_mode(spec: &PodSpec) -> Option<i32> {
    // A kubelet widens this mode for the fsGroup.
    if spec.security_context.as_ref().is_some_and(|context| context.fs_group.is_some()) {
        return Some(MODE_OWNER_ONLY);
    }
    // A Secret's file is root's, so another user can read it only if everyone can.
    match file_owner(spec)? {
        0 => Some(MODE_OWNER_ONLY),
        _ => Some(MODE_WORLD_READABLE),
    }
}

/// The Warning for a pod whose token files would belong to its own user at home.
pub fn owner_warning(pod: &Pod, peer: &ForeignClusterSpec) -> Option<Cause> {
    let spec = pod.spec.as_ref()?;
    let user = file_owner(spec)?;
    if user == 0 || !are_needed(pod, peer) {
        return None;
    }
    let effect = if file_mode(spec) == Some(MODE_OWNER_ONLY) {
        "The same processes can read them."
    } else {
        "Every user in the container can read them; set securityContext.fsGroup to close them."
    };
    let message = format!("On a peer, service account token files belong to root and not to user {user}. {effect}");
    Some(Cause::new(Reason::TokenOwnerDiffers, message))
}

/// Makes the pod read home's tokens from its Secret, or get those of the peer's account that it names.
pub fn rewrite(home: &Pod, peer: &ForeignClusterSpec, spec: &mut PodSpec) {
    match foreign_account(home) {
        Some(account) => use_foreign_account(account, spec),
        None => use_home_tokens(home, peer, spec),
    }
}

/// Whether home's admission added this volume for the pod's service account.
fn is_default_volume(name: &str) -> bool {
    name.starts_with("kube-api-access-")
}

/// Removes the default token volume, so that the peer's admission adds its own.
fn use_foreign_account(account: &str, spec: &mut PodSpec) {
    let had_default_volume = spec.volumes.iter().flatten().any(|volume| is_default_volume(&volume.name));
    spec.service_account_name = Some(account.to_owned());
    spec.automount_service_account_token = Some(had_default_volume);
    if let Some(volumes) = &mut spec.volumes {
        volumes.retain(|volume| !is_default_volume(&volume.name));
    }
    for ContainerParts { volume_mounts: mounts, .. } in containers_mut(spec) {
        if let Some(mounts) = mounts {
            mounts.retain(|mount| !is_default_volume(&mount.name));
        }
    }
}

/// Replaces each projected token with a key of the pod's Secret, or with nothing if the peer may have no tokens.
fn use_home_tokens(home: &Pod, peer: &ForeignClusterSpec, spec: &mut PodSpec) {
    spec.service_account_name = None;
    spec.automount_service_account_token = Some(false);
    let mode = file_mode(spec);
    for volume in spec.volumes.iter_mut().flatten() {
        let Some(sources) = volume.projected.as_mut().and_then(|projected| projected.sources.as_mut()) else {
            continue;
        };
        for source in sources.iter_mut() {
            let Some(token) = source.service_account_token.take() else { continue };
            if may_send(peer) {
                let file = KeyToPath { key: TokenSpec::of(&token).key(), path: token.path, mode, user: token.user };
                source.secret =
                    Some(SecretProjection { name: secret_name(home), items: Some(vec![file]), optional: None });
            }
        }
        sources.retain(|source| *source != VolumeProjection::default());
    }
}

/// What the Secrets of every pod that ever had this name start with.
pub fn secret_prefix(home_name: &str) -> String {
    format!("{}{}-", keys::TOKEN_PREFIX, names::digest_bytes(home_name.as_bytes()))
}

pub fn secret_name(pod: &Pod) -> String {
    secret_prefix(pod.metadata.name()) + &names::digest_bytes(pod.metadata.uid().as_bytes())
}

/// A token, and its key in the pod's Secret.
pub struct Issued {
    pub key: String,
    pub token: String,
    pub expires: Timestamp,
}

/// A token is renewed earlier than at a kubelet's 80% of its life, since a Secret takes up to a sync period to reach the pod.
fn renewal(now: Timestamp, expires: Timestamp) -> Timestamp {
    let life = expires.duration_since(now);
    let wait = (life * 6 / 10).clamp(SignedDuration::from_secs(30), SignedDuration::from_hours(24));
    now.saturating_add(wait).unwrap_or(now)
}

/// The pod's Secret, which says when its first token is to be renewed.
pub fn secret(owner: &Owner, pod: &Pod, issued: &[Issued], now: Timestamp) -> Secret {
    let renew_at = issued.iter().map(|issued| renewal(now, issued.expires)).min().unwrap_or(now);
    let annotations = string_map([(keys::HOME_NAME, pod.metadata.name()), (keys::RENEW_AT, &format!("{renew_at:.0}"))]);
    Secret {
        metadata: owner.metadata(&secret_name(pod), pod.metadata.uid(), StringMap::new(), annotations),
        data: Some(issued.iter().map(|issued| (issued.key.clone(), ByteString(issued.token.clone().into()))).collect()),
        ..Secret::default()
    }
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

    #[test]
    fn no_token_is_asked_to_last_more_than_a_day() {
        for (seconds, asked) in [(600, 600), (3607, 86400), (86400, 86400), (1 << 32, 86400)] {
            let request = TokenSpec { audience: None, seconds }.request(&Pod::default());
            assert_eq!(request.expiration_seconds, Some(asked));
        }
    }
}
