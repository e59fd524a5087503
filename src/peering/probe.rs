//! Asks a peer who it is and what we may do there, and puts each failure in words that name the fix.
//!
//! A scoped account's *terms* are the limits that the operator must know to stay within it, and its *grant* is all that
//! the peer's admin has allowed. Both are read from the account's namespace. Any other credential has neither.

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::version;

use crate::account::credential::{self, Credential};
use crate::account::dial_out::{DIALLER, LISTENER};
use crate::account::rights::{self, Right};
use crate::account::{self, Grant, Terms};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::Identity;
use crate::k8s::names::{enumerate, is_uuid};
use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Error, Failure};
use crate::tls;

/// The right that `cluster_id` needs, as a message says it.
pub(super) const RIGHT_TO_PROBE: &str = "get namespaces";

/// Reads the UID of the peer's kube-system namespace. That is a stored object, so the call fails when the peer's
/// storage or our credential does.
pub(super) async fn cluster_id(api: &Cluster) -> Result<String, Error> {
    let namespace = api.all::<Namespace>().metadata("kube-system").await?;
    let uid = namespace.and_then(|namespace| namespace.uid).filter(|uid| is_uuid(uid));
    Ok(uid.ok_or(Failure::Malformed("kube-system namespace".into()))?)
}

/// What the peer's admin has written on a scoped account's namespace.
pub(super) struct Statement {
    pub terms: Option<Terms>,
    pub grant: Option<Grant>,
    /// When the admin will revoke the account.
    pub notice: Option<Timestamp>,
}

pub(super) async fn statement(api: &Cluster, account: &str) -> Result<Statement, Error> {
    let namespace = api.all::<Namespace>().metadata(&account::namespace_of(account)).await?.unwrap_or_default();
    let terms: Option<Terms> = namespace.annotation(keys::TERMS).and_then(|terms| serde_json::from_str(terms).ok());
    if let Some(field) = terms.as_ref().and_then(|terms| terms.invalid_field(account)) {
        let fix = format!("There, run: spillway invite {account}");
        return Err(Failure::Unreadable(format!("The account's terms have an invalid {field}. {fix}")).into());
    }
    Ok(Statement { terms, grant: Grant::stored_in(&namespace), notice: account::notice_in(&namespace) })
}

/// The name under which the peer knows our credential.
async fn user(api: &Cluster) -> Result<String, Error> {
    let review = api.all().review(&SelfSubjectReview::default()).await?;
    Ok(review.status.and_then(|status| status.user_info?.username).unwrap_or_default())
}

/// Whether the peer accepts our credential. If so, a 403 means that we lack a right, and not that a proxy refuses
/// everything.
pub(super) async fn knows_us(api: &Cluster) -> bool {
    user(api).await.is_ok_and(|user| !user.is_empty() && user != "system:anonymous")
}

/// Lets through only what looks like a version, since it goes into statuses and to terminals.
fn vetted_version(version: &str) -> &str {
    let fits = |character: char| character.is_ascii_alphanumeric() || ".-+_".contains(character);
    if version.len() <= 64 && version.chars().all(fits) { version } else { "unknown" }
}

/// Who the peer is, and what our credential may not do there.
pub(super) struct Identified {
    pub identity: Identity,
    /// The rights that we need and lack, as a message says them.
    pub missing_rights: Vec<String>,
}

pub(super) async fn identify(api: &Cluster, cluster_id: String) -> Result<Identified, Error> {
    let (version, user) = tokio::try_join!(api.read::<version::Info>("/version"), user(api))?;
    let terms = match account::account_of(&user) {
        Some(account) => statement(api, account).await?.terms,
        None => None,
    };
    let missing_rights = missing_among(api, &needed_rights(terms.as_ref())).await?;
    let granted = optional_rights(api, terms.as_ref()).await?;
    let version = vetted_version(&version.git_version).to_owned();
    Ok(Identified { identity: Identity { cluster_id, version, terms, granted }, missing_rights })
}

/// The rights that a credential needs across the whole peer. Only a scoped account has terms.
fn needed_rights(terms: Option<&Terms>) -> Vec<Right> {
    // An account for which the peer's admin has reserved namespaces can make none of its own.
    let makes_namespaces = terms.is_none_or(|terms| terms.reserved.is_empty());
    let mut needed = rights::cluster_wide(makes_namespaces);
    // A scoped account gets the workload rights in each namespace that it makes, and so needs none across the peer.
    if terms.is_none() {
        needed.extend(rights::WORKLOAD);
    }
    needed
}

/// The optional rights that the credential has, each by its flag of `spillway invite`. Where an account's terms
/// state one, the peer is not asked.
async fn optional_rights(api: &Cluster, terms: Option<&Terms>) -> Result<Vec<&'static str>, Error> {
    let has_budgets = match terms {
        Some(terms) => terms.disruption_budgets,
        None => has_all(api, &[rights::BUDGETS]).await?,
    };
    let has_devices = match terms {
        Some(terms) => terms.devices,
        None => has_all(api, &[rights::DEVICE_CLAIMS, rights::DEVICE_VIEW]).await?,
    };
    let mut granted = Vec::new();
    if has_budgets {
        granted.push(rights::BUDGETS_FLAG);
    }
    if has_devices {
        granted.push(rights::DEVICES_FLAG);
    }
    if has_all(api, &[rights::POD_VIEW]).await? {
        granted.push(rights::READ_PODS_FLAG);
    }
    Ok(granted)
}

async fn has_all(api: &Cluster, wanted: &[Right]) -> Result<bool, Error> {
    Ok(missing_among(api, wanted).await?.is_empty())
}

/// Asks the peer about all of these rights at once, and gives the wording of each that we lack.
async fn missing_among(api: &Cluster, wanted: &[Right]) -> Result<Vec<String>, Error> {
    let reviews = &api.all::<SelfSubjectAccessReview>();
    let ask = |rights::Question { wording, review }| async move {
        let answer = reviews.review(&review).await?;
        let is_allowed = answer.status.is_some_and(|status| status.allowed);
        Ok::<_, Error>(if is_allowed { None } else { Some(wording) })
    };
    let missing = try_join_all(rights::questions(wanted).into_iter().map(ask)).await?;
    Ok(missing.into_iter().flatten().collect())
}

pub(super) fn insufficient_rights(missing: &[String]) -> Cause {
    let fix = "Grant that, or have the peer's admin run `spillway invite`, which also restores an account's rights.";
    Cause::new(Reason::InsufficientRights, format!("The credential may not {} on the peer. {fix}", enumerate(missing)))
}

/// Says why a probe failed, and what to do about it.
pub(super) fn explain(error: &Failure, credential: &Credential) -> Cause {
    let server = credential.server();
    match error {
        Failure::Unreadable(why) => Cause::new(Reason::PeerUnhealthy, why),
        Failure::Status { code: 401, .. } | Failure::CertificateRefused(_) | Failure::Credential => {
            explain_rejection(credential)
        }
        Failure::Status { code: 403, .. } => insufficient_rights(&[RIGHT_TO_PROBE.to_owned()]),
        Failure::Untrusted(_) => Cause::new(
            Reason::CertificateUntrusted,
            format!(
                "At {server}, {error}. Check the kubeconfig's certificate-authority-data, and set tls-server-name if the address is not in the certificate."
            ),
        ),
        Failure::Unreachable(_) | Failure::Timeout(_) if credential.dial_out_keys().is_some() => Cause::new(
            Reason::Unreachable,
            format!(
                "The peer has not dialled in: {error}. At home, check the Deployment {LISTENER}. On the peer, the log of {DIALLER} in the account's namespace says why it cannot connect."
            ),
        ),
        Failure::Unreachable(_) | Failure::Timeout(_) | Failure::Fenced => Cause::new(
            Reason::Unreachable,
            format!("{server} does not answer: {error}. Check the address, and that the operator's pod can reach it."),
        ),
        Failure::Status { .. } | Failure::Malformed(_) | Failure::TooLarge | Failure::Local(_) => Cause::new(
            Reason::PeerUnhealthy,
            format!(
                "{server} does not answer as a working API server does: {error}. Check the address and the peer's control plane."
            ),
        ),
    }
}

fn explain_rejection(credential: &Credential) -> Cause {
    let server = credential.server();
    let fix = "Put a new kubeconfig in the Secret, or run `spillway peer` again.";
    match expiry(credential) {
        Some(end) if end <= Timestamp::now() => {
            Cause::new(Reason::CredentialExpired, format!("The credential expired at {end:.0}. {fix}"))
        }
        _ => Cause::new(
            Reason::CredentialRejected,
            format!(
                "{server} does not accept the credential; it may have been revoked or rotated. {fix} \
                 If its admin has ended the loan, run `spillway unpeer` with --force."
            ),
        ),
    }
}

/// When the credential's token ends, or else its client certificate.
fn expiry(credential: &Credential) -> Option<Timestamp> {
    if let Some(life) = credential.token().and_then(credential::token_life) {
        return Some(life.expires);
    }
    tls::expiry_of(&credential.client_certificate()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_looks_like_a_version_is_shown() {
        let versions = ["v1.33.4+k3s1", "v1.31.7-eks-bcf3d70", "v1\x1b[2J", "v1; x", &"1".repeat(65)];
        assert_eq!(versions.map(vetted_version), [versions[0], versions[1], "unknown", "unknown", "unknown"]);
    }
}
