//! Decides which of home's tokens a foreign pod gets, and makes it read them from a Secret of its own.
//!
//! A *pair* is a home namespace and its foreign namespace on one peer.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{Container, KeyToPath, Pod, PodSpec, Secret, SecretProjection, VolumeProjection};

use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{ForeignClusterSpec, keys};
use crate::k8s::names;
use crate::k8s::object::{MetaExt, StringMap, string_map};
use crate::model::pod::references::{ContainerParts, containers_mut};
use crate::model::pod::tokens::{TokenSpec, foreign_account, home_token_projections, may_send};
use crate::ownership::plan::NamespacePair;

const MODE_OWNER_ONLY: i32 = 0o600;
const MODE_WORLD_READABLE: i32 = 0o644;

fn asks_for_tokens(pod: &Pod) -> bool {
    home_token_projections(pod).next().is_some()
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
    // With an fsGroup, the kubelet also lets that group read the file.
    if spec.security_context.as_ref().is_some_and(|context| context.fs_group.is_some()) {
        return Some(MODE_OWNER_ONLY);
    }
    // A Secret's file is root's, so another user can read it only if everyone can.
    match file_owner(spec)? {
        0 => Some(MODE_OWNER_ONLY),
        _ => Some(MODE_WORLD_READABLE),
    }
}

/// The Warning for a pod whose token files only its own user could read at home, and every user can on a peer.
pub fn owner_warning(pod: &Pod, peer: &ForeignClusterSpec) -> Option<Cause> {
    let spec = pod.spec.as_ref()?;
    let user = file_owner(spec)?;
    if file_mode(spec) != Some(MODE_WORLD_READABLE) || !are_needed(pod, peer) {
        return None;
    }
    let message = format!(
        "On a peer, service account token files belong to root and not to user {user}. \
         Every user in the container can read them; set securityContext.fsGroup to close them."
    );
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

/// The prefix that the names of the token Secrets of all pods of this name share.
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

/// When to renew a token: at 60% of its life and not at a kubelet's 80%, since a Secret is slow to reach the pod.
fn renewal(now: Timestamp, expires: Timestamp) -> Timestamp {
    let life = expires.duration_since(now);
    let wait = (life * 6 / 10).clamp(SignedDuration::from_secs(30), SignedDuration::from_hours(24));
    now.saturating_add(wait).unwrap_or(now)
}

/// The pod's Secret, which says when its first token is to be renewed.
pub fn secret(pair: &NamespacePair, pod: &Pod, issued: &[Issued], now: Timestamp) -> Secret {
    let renew_at = issued.iter().map(|issued| renewal(now, issued.expires)).min().unwrap_or(now);
    let annotations = string_map([(keys::HOME_NAME, pod.metadata.name()), (keys::RENEW_AT, &format!("{renew_at:.0}"))]);
    Secret {
        metadata: pair.metadata(&secret_name(pod), pod.metadata.uid(), StringMap::new(), annotations),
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
