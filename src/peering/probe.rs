//! Asks a peer who it is and what we may do there, and puts each failure in words that name the fix.

use futures::future::{OptionFuture, try_join_all};
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use k8s_openapi::api::core::v1::Namespace;

use crate::account::credential::{self, Credential};
use crate::account::{self, Terms, rights};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::Identity;
use crate::k8s::names::{cut, enumerate};
use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Error, Failure};
use crate::tls;

/// The probe reads a real object, so it fails when the peer's storage or our credential does.
pub(super) async fn cluster_id(api: &Cluster) -> Result<String, Error> {
    let namespace = api.all::<Namespace>().metadata("kube-system").await?;
    let uid = namespace.and_then(|namespace| namespace.uid).filter(|uid| (1..=63).contains(&uid.len()));
    Ok(uid.ok_or(Failure::Malformed("kube-system namespace".into()))?)
}

pub(super) async fn terms(api: &Cluster, account: &str) -> Result<Option<Terms>, Error> {
    let namespace = api.all::<Namespace>().metadata(&account::namespace_of(account)).await?;
    Ok(namespace.and_then(|namespace| serde_json::from_str(namespace.annotation(keys::TERMS)?).ok()))
}

/// Also gives the rights that we lack.
pub(super) async fn identify(
    api: &Cluster,
    cluster_id: String,
    reads_all_pods: bool,
) -> Result<(Identity, Vec<String>), Error> {
    let (reviews, question) = (api.all(), SelfSubjectReview::default());
    let (version, review) = tokio::try_join!(
        api.read::<k8s_openapi::apimachinery::pkg::version::Info>("/version"),
        reviews.review(&question)
    )?;
    let user = review.status.and_then(|status| status.user_info?.username).unwrap_or_default();
    let terms =
        OptionFuture::from(account::account_of(&user).map(|name| terms(api, name))).await.transpose()?.flatten();
    let mut needed = rights::cluster_wide(reads_all_pods, terms.as_ref().is_none_or(|terms| terms.reserved.is_empty()));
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
    ] {
        let questions = rights::questions(needed).into_iter().filter(|_| stated.is_none());
        let is_allowed = try_join_all(questions.map(ask)).await?.iter().all(Option::is_none);
        granted.extend(stated.unwrap_or(is_allowed).then_some(flag));
    }
    let version = cut(&version.git_version, 64).to_owned();
    Ok((Identity { cluster_id, version, terms, granted }, missing.into_iter().flatten().collect()))
}

pub(super) fn lacking(rights: &[String]) -> Cause {
    let only_capacity = rights == ["watch pods"];
    let fix = if only_capacity {
        "Set spec.capacity.fixed, also for each pool, or ask for an invitation without --capacity."
    } else {
        "Grant that, or use an account from `spillway invite`."
    };
    Cause::new(Reason::InsufficientRights, format!("The credential may not {} on the peer. {fix}", enumerate(rights)))
}

pub(super) fn explain(error: &Failure, credential: &Credential) -> Cause {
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
            format!("{server} does not accept the credential; it may have been revoked. {replace}"),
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
