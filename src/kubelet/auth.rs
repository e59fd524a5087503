//! Authenticates and authorises each request, as a kubelet does.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use rustls::pki_types::CertificateDer;
use serde_json::json;

use crate::cluster::Home;
use crate::k8s::object::{items, text};
use crate::k8s::single_flight::SingleFlight;
use crate::k8s::{Error, kind};
use crate::tls::{Caller, ClientAuthority};

const MEMORY: Duration = Duration::from_secs(30);

/// Which authority signs the API server's client certificate.
pub enum ClientTrust {
    /// The cluster's client CA, as the API server publishes it.
    Published,
    Given(Arc<ClientAuthority>),
}

pub(super) struct Gate {
    home: Arc<Home>,
    trust: ClientTrust,
    authority: SingleFlight<(), Option<Arc<ClientAuthority>>>,
    /// Keyed by a hash, so that no token is kept.
    tokens: SingleFlight<Vec<u8>, Option<Caller>>,
    decisions: SingleFlight<(Caller, String, &'static str, &'static str), bool>,
}

impl Gate {
    pub fn new(home: Arc<Home>, trust: ClientTrust) -> Self {
        Self {
            home,
            trust,
            authority: SingleFlight::new(MEMORY),
            tokens: SingleFlight::new(MEMORY),
            decisions: SingleFlight::new(MEMORY),
        }
    }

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
        let Some(token) = headers
            .get(http::header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "))
            .filter(|token| !token.is_empty())
        else {
            return Ok(None);
        };
        let review = async {
            let status =
                &self.home.api.all(kind::TOKEN_REVIEWS).create(&json!({"spec": {"token": token}})).await?["status"];
            let groups = items(&status["user"]["groups"]).iter().map(|group| text(group).to_owned()).collect();
            Ok((status["authenticated"] == true)
                .then(|| Caller { user: text(&status["user"]["username"]).to_owned(), groups }))
        };
        self.tokens
            .get(ring::digest::digest(&ring::digest::SHA256, token.as_bytes()).as_ref().to_vec(), None, review)
            .await
    }

    async fn authority(&self) -> Result<Option<Arc<ClientAuthority>>, Error> {
        let published = async {
            let map = self
                .home
                .api
                .of(kind::CONFIG_MAPS, "kube-system")
                .get("extension-apiserver-authentication")
                .await?
                .unwrap_or_default();
            Ok(ClientAuthority::from_pem(text(&map["data"]["client-ca-file"]).as_bytes()).map(Arc::new))
        };
        match &self.trust {
            ClientTrust::Given(authority) => Ok(Some(authority.clone())),
            ClientTrust::Published => self.authority.get((), None, published).await,
        }
    }

    /// Whether the caller has the verb on any of the node's subresources.
    pub async fn authorise(
        &self,
        caller: &Caller,
        node: &str,
        verb: &'static str,
        subresources: &[&'static str],
    ) -> Result<bool, Error> {
        for subresource in subresources {
            let attributes =
                json!({"version": "v1", "resource": "nodes", "name": node, "subresource": subresource, "verb": verb});
            let review =
                json!({"spec": {"user": caller.user, "groups": caller.groups, "resourceAttributes": attributes}});
            let ask = async {
                Ok(self.home.api.all(kind::ACCESS_REVIEWS).create(&review).await?["status"]["allowed"] == true)
            };
            if self.decisions.get((caller.clone(), node.to_owned(), verb, subresource), None, ask).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
