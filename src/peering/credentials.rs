//! The credential in use, and the operator's own copy of it.
//!
//! The copy holds renewed tokens, out of reach of GitOps, and lets a deleted ForeignCluster be
//! cleaned up after its Secret is gone. It counts only while the user's kubeconfig is the one it came from.

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use serde_json::json;

use crate::account::credential::{self, Credential, DEFAULT_KEY};
use crate::account::{SERVICE_ACCOUNT, Terms};
use crate::api::condition::Cause;
use crate::api::{StringMap, keys};
use crate::cluster::Peer;
use crate::k8s::{Cluster, Error, kind};
use crate::ownership::plan::{is_owned_by, seal};
use crate::ownership::{Hint, Synced, converge};

use crate::k8s::object::{Key, label, text};

#[derive(Clone, PartialEq)]
pub(super) struct Loaded {
    pub credential: Credential,
    /// A digest of the user's kubeconfig.
    origin: String,
    /// It differs from the user's, since its token was renewed.
    renewed: bool,
}

fn own_name(peer: &Peer) -> String {
    credential::kept_secret(&peer.name)
}

fn own_labels(peer: &Peer) -> StringMap {
    [(keys::PEER.to_owned(), peer.name.clone()), (keys::HOME.to_owned(), peer.home.settings.id.clone())].into()
}

/// The versions of the user's Secret and of ours.
pub(super) fn versions(peer: &Peer) -> [Option<u64>; 2] {
    [peer.spec().kubeconfig_secret_ref.name.clone(), own_name(peer)]
        .map(|name| Some(peer.home.secrets.get(&Key::new(&peer.home.settings.namespace, name))?.version))
}

pub(super) async fn load(peer: &Peer) -> Result<Result<Loaded, Cause>, Error> {
    let (settings, reference) = (&peer.home.settings, &peer.spec().kubeconfig_secret_ref);
    let (secrets, own_name) = (peer.home_api.of(kind::SECRETS, &settings.namespace), own_name(peer));
    let (given, own) = tokio::try_join!(secrets.get(&reference.name), secrets.get(&own_name))?;
    let given = credential::from_secret(given.as_ref(), &settings.namespace, reference)
        .and_then(|bytes| Credential::parse(&bytes, &settings.credential_rules));
    let given = given.map(|credential| Loaded { origin: credential.digest(), credential, renewed: false });
    let own = own.filter(|own| is_owned_by(own, &own_labels(peer))).and_then(|own| {
        let credential =
            Credential::parse(&credential::secret_value(&own, DEFAULT_KEY)?, &settings.credential_rules).ok()?;
        let origin = label(&own, keys::SOURCE_UID)?.to_owned();
        Some(Loaded { renewed: credential.digest() != origin, credential, origin })
    });
    Ok(match (given, own) {
        (Ok(given), Some(own)) if given.origin == own.origin => Ok(own),
        (Err(_), Some(own)) if peer.is_leaving() => Ok(own),
        (given, _) => given,
    })
}

pub(super) async fn keep(peer: &Peer, in_use: &Loaded) -> Result<(), Error> {
    let mut labels = own_labels(peer);
    labels.insert(keys::SOURCE_UID.to_owned(), in_use.origin.clone());
    let data = STANDARD.encode(in_use.credential.to_kubeconfig().to_string());
    let (namespace, name) = (&peer.home.settings.namespace, own_name(peer));
    let secret = seal(json!({"metadata": {"name": name, "labels": labels}, "data": {DEFAULT_KEY: data}}));
    match converge(&peer.home_api.of(kind::SECRETS, namespace), &own_labels(peer), &secret, Hint::Unknown).await? {
        Synced::Written(written) | Synced::Unchanged(written) => {
            peer.home.secrets.note("", Key::new(namespace, name), written)
        }
        Synced::Taken | Synced::Leaving => {
            tracing::warn!(secret = name, "cannot keep the credential: another Secret has this name")
        }
    }
    Ok(())
}

/// A scoped account's expiring token is renewed on first use, since an invitation's is short, and then at half its life.
pub(super) async fn renew(api: &Cluster, in_use: &Loaded, terms: &Terms) -> Result<Option<Loaded>, Error> {
    let Some((issued, expires)) = in_use.credential.token().and_then(credential::token_life) else { return Ok(None) };
    if in_use.renewed && Timestamp::now().duration_since(issued) < expires.duration_since(issued) / 2 {
        return Ok(None);
    }
    let request = json!({"spec": {"expirationSeconds": terms.token_seconds}});
    let answer = api.of(kind::SERVICE_ACCOUNTS, &terms.namespace()).post(SERVICE_ACCOUNT, "token", &request).await?;
    let token = Some(text(&answer["status"]["token"]))
        .filter(|token| credential::token_life(token).is_some())
        .ok_or(Error::Malformed("TokenRequest"))?;
    Ok(Some(Loaded { credential: in_use.credential.with_token(token), origin: in_use.origin.clone(), renewed: true }))
}

pub async fn discard(peer: &Peer) -> Result<(), Error> {
    let secrets = peer.home_api.of(kind::SECRETS, &peer.home.settings.namespace);
    secrets.delete_if(&own_name(peer), |own| is_owned_by(own, &own_labels(peer))).await.map(drop)
}
