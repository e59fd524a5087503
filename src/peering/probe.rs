//! Asks a peer who it is and what we may do there, and puts each failure in words that name the fix.

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::Namespace;

use crate::account::credential::{self, Credential};
use crate::account::{self, Grant, Terms, rights};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::Identity;
use crate::k8s::names::{enumerate, is_uuid};
use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Error, Failure};
use crate::tls;

/// The probe reads a real object, so it fails when the peer's storage or our credential does.
pub(super) async fn cluster_id(api: &Cluster) -> Result<String, Error> {
    let namespace = api.all::<Namespace>().metadata("kube-system").await?;
    let uid = namespace.and_then(|namespace| namespace.uid).filter(|uid| is_uuid(uid));
    Ok(uid.ok_or(Failure::Malformed("kube-system namespace".into()))?)
}

/// What the peer's admin has written on a scoped account's namespace.
pub(super) struct Statement {
    pub terms: Option<Terms>,
    pub grant: Option<Grant>,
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

async fn user(api: &Cluster) -> Result<String, Error> {
    let review = api.all().review(&SelfSubjectReview::default()).await?;
    Ok(review.status.and_then(|status| status.user_info?.username).unwrap_or_default())
}

/// Tells a right that we lack from a proxy that refuses everything.
pub(super) async fn knows_us(api: &Cluster) -> bool {
    user(api).await.is_ok_and(|user| !user.is_empty() && user != "system:anonymous")
}

/// The version goes into statuses and to terminals.
fn vetted_version(version: &str) -> &str {
    let fits = |character: char| character.is_ascii_alphanumeric() || ".-+_".contains(character);
    if version.len() <= 64 && version.chars().all(fits) { version } else { "unknown" }
}

/// Also gives the rights that we lack.
pub(super) async fn identify(api: &Cluster, cluster_id: String) -> Result<(Identity, Vec<String>), Error> {
    let (version, user) =
        tokio::try_join!(api.read::<k8s_openapi::apimachinery::pkg::version::Info>("/version"), user(api))?;
    let terms = match account::account_of(&user) {
        Some(account) => statement(api, account).await?.terms,
        None => None,
    };
    let mut needed = rights::cluster_wide(terms.as_ref().is_none_or(|terms| terms.reserved.is_empty()));
    // A scoped account gets these in each namespace as it makes it.
    needed.extend(rights::WORKLOAD.iter().filter(|_| terms.is_none()));
    let reviews = &api.all::<SelfSubjectAccessReview>();
    let ask = |(wording, question): (String, _)| async move {
        Ok::<_, Error>(reviews.review(&question).await?.status.is_none_or(|status| !status.allowed).then_some(wording))
    };
    let missing = try_join_all(rights::questions(&needed).into_iter().map(ask)).await?;
    let mut granted = Vec::new();
    for (flag, stated, needed) in [
        (rights::BUDGETS_FLAG, terms.as_ref().map(|terms| terms.disruption_budgets), &[rights::BUDGETS][..]),
        (
            rights::DEVICES_FLAG,
            terms.as_ref().map(|terms| terms.devices),
            &[rights::DEVICE_CLAIMS, rights::DEVICE_VIEW],
        ),
        (rights::READ_PODS_FLAG, None, &[rights::POD_VIEW]),
    ] {
        let questions = rights::questions(needed).into_iter().filter(|_| stated.is_none());
        let is_allowed = try_join_all(questions.map(ask)).await?.iter().all(Option::is_none);
        granted.extend(stated.unwrap_or(is_allowed).then_some(flag));
    }
    let version = vetted_version(&version.git_version).to_owned();
    Ok((Identity { cluster_id, version, terms, granted }, missing.into_iter().flatten().collect()))
}

pub(super) fn lacking(rights: &[String]) -> Cause {
    let fix = "Grant that, or have the peer's admin run `spillway invite`, which also restores an account's rights.";
    Cause::new(Reason::InsufficientRights, format!("The credential may not {} on the peer. {fix}", enumerate(rights)))
}

pub(super) fn explain(error: &Failure, credential: &Credential) -> Cause {
    if let Failure::Unreadable(why) = error {
        return Cause::new(Reason::PeerUnhealthy, why);
    }
    let server = credential.server();
    let expiry = credential
        .token()
        .and_then(credential::token_life)
        .map(|(_, end)| end)
        .or_else(|| tls::expiry_of(&credential.client_certificate()?));
    let replace = "Put a new kubeconfig in the Secret, or run `spillway peer` again.";
    match (error.reason(), expiry.filter(|end| *end <= Timestamp::now())) {
        ("Unauthorized", Some(end)) => {
            Cause::new(Reason::CredentialExpired, format!("The credential expired at {end:.0}. {replace}"))
        }
        ("Unauthorized", None) => Cause::new(
            Reason::CredentialRejected,
            format!("{server} does not accept the credential; it may have been revoked or rotated. {replace}"),
        ),
        ("Forbidden", _) => lacking(&["get namespaces".to_owned()]),
        ("Untrusted", _) => Cause::new(
            Reason::CertificateUntrusted,
            format!(
                "At {server}, {error}. Check the kubeconfig's certificate-authority-data, and set tls-server-name if the address is not in the certificate."
            ),
        ),
        ("Unreachable" | "Timeout", _) => Cause::new(
            Reason::Unreachable,
            format!("{server} does not answer: {error}. Check the address, and that the operator's pod can reach it."),
        ),
        _ => Cause::new(
            Reason::PeerUnhealthy,
            format!(
                "{server} does not answer as a working API server does: {error}. Check the address and the peer's control plane."
            ),
        ),
    }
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
