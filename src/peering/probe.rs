//! Asks a peer who it is and what we may do there, and puts each failure in words that name the fix.

use futures::future::try_join_all;
use jiff::Timestamp;
use serde_json::json;

use crate::account::credential::{self, Credential};
use crate::account::{self, Terms, rights};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::cluster::{Identity, Peer};
use crate::k8s::names::{cut, enumerate};
use crate::k8s::object::{annotation, text, uid_of};
use crate::k8s::{Cluster, Error, kind};
use crate::tls;

/// The probe reads a real object, so it fails when the peer's storage or our credential does.
pub(super) async fn cluster_id(api: &Cluster) -> Result<String, Error> {
    let namespace = api.all(kind::NAMESPACES).metadata("kube-system").await?;
    namespace
        .as_ref()
        .map(uid_of)
        .filter(|uid| (1..=63).contains(&uid.len()))
        .map(str::to_owned)
        .ok_or(Error::Malformed("kube-system namespace"))
}

/// Also gives the rights that we lack.
pub(super) async fn identify(peer: &Peer, api: &Cluster, cluster_id: String) -> Result<(Identity, Vec<String>), Error> {
    let (reviews, nothing) = (api.all(kind::SELF_REVIEWS), json!({}));
    let (version, review) = tokio::try_join!(api.read("/version"), reviews.create(&nothing))?;
    let terms: Option<Terms> = match account::account_of(text(&review["status"]["userInfo"]["username"])) {
        Some(name) => api
            .all(kind::NAMESPACES)
            .metadata(&account::namespace_of(name))
            .await?
            .and_then(|home| serde_json::from_str(annotation(&home, keys::TERMS)?).ok()),
        None => None,
    };
    let mut needed =
        rights::cluster_wide(peer.reads_all_pods(), terms.as_ref().is_none_or(|terms| terms.reserved.is_empty()));
    // A scoped account gets these in each namespace as it makes it.
    needed.extend(rights::WORKLOAD.iter().filter(|_| terms.is_none()));
    let reviews = &api.all(kind::SELF_ACCESS_REVIEWS);
    let ask = |(wording, question): (String, _)| async move {
        Ok::<_, Error>((reviews.create(&question).await?["status"]["allowed"] != true).then_some(wording))
    };
    let missing = try_join_all(rights::questions(&needed).into_iter().map(ask)).await?;
    Ok((
        Identity { cluster_id, version: cut(text(&version["gitVersion"]), 64).to_owned(), terms },
        missing.into_iter().flatten().collect(),
    ))
}

pub(super) fn lacking(rights: &[String]) -> Cause {
    let only_capacity = rights == ["watch pods"];
    let fix = if only_capacity {
        "Set spec.capacity.fixed, also for each pool, or ask for an invitation without --capacity."
    } else {
        "Grant that, or use an account from `spillway invite`."
    };
    Cause::new("InsufficientRights", format!("The credential may not {} on the peer. {fix}", enumerate(rights)))
}

pub(super) fn explain(error: &Error, credential: &Credential) -> Cause {
    let server = credential.server();
    let expiry = credential
        .token()
        .and_then(credential::token_life)
        .map(|(_, end)| end)
        .or_else(|| tls::expiry_of(&credential.client_certificate()?));
    let replace = "Put a new kubeconfig in the Secret, or run `spillway peer` again.";
    match (error.reason(), expiry.filter(|end| *end <= Timestamp::now())) {
        ("Unauthorized", Some(end)) => {
            Cause::new("CredentialExpired", format!("The credential expired at {end:.0}. {replace}"))
        }
        ("Unauthorized", None) => Cause::new(
            "CredentialRejected",
            format!("{server} does not accept the credential; it may have been revoked. {replace}"),
        ),
        ("Forbidden", _) => lacking(&["get namespaces".to_owned()]),
        ("Untrusted", _) => Cause::new(
            "CertificateUntrusted",
            format!(
                "At {server}, {error}. Check the kubeconfig's certificate-authority-data, and set tls-server-name if the address is not in the certificate."
            ),
        ),
        ("Unreachable" | "Timeout", _) => Cause::new(
            "Unreachable",
            format!("{server} does not answer: {error}. Check the address, and that the operator's pod can reach it."),
        ),
        _ => Cause::new(
            "PeerUnhealthy",
            format!(
                "{server} does not answer as a working API server does: {error}. Check the address and the peer's control plane."
            ),
        ),
    }
}
