//! What is kept of home's service accounts and role bindings.
//!
//! A peer's admin can read the tokens of pods there. So a pod whose account has a binding stays home, unless the
//! account's annotation allows that peer.

use k8s_openapi::api::rbac::v1::{RoleRef, Subject};
use serde::Deserialize;

use crate::api::keys;
use crate::k8s::names::is_dns_label;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::raw::{Projection, Raw, Unreadable};

/// OpenShift binds this role to the accounts of every namespace. It only lets them pull that namespace's images.
const IMAGE_PULLER: &str = "system:image-puller";

/// What matters of a service account.
#[derive(Debug, Default, PartialEq)]
pub struct Account {
    /// The peers that may have the account's tokens, as its annotation lists them. `*` stands for all.
    pub allowed_peers: Vec<String>,
    pub has_gke_identity: bool,
}

impl Account {
    pub fn allows(&self, peer: &str) -> bool {
        self.allowed_peers.iter().any(|allowed| allowed == peer || allowed == "*")
    }
}

impl Projection for Account {
    const METADATA_ONLY: bool = true;

    fn read(account: &Raw) -> Result<Self, Unreadable> {
        let listed = account.metadata.annotation(keys::ALLOW_PEERS).unwrap_or_default().split(',').map(str::trim);
        Ok(Self {
            allowed_peers: listed.filter(|name| *name == "*" || is_dns_label(name)).map(str::to_owned).collect(),
            has_gke_identity: account.metadata.annotation("iam.gke.io/gcp-service-account").is_some(),
        })
    }
}

/// A RoleBinding or a ClusterRoleBinding.
#[derive(Debug, PartialEq)]
pub struct Binding {
    /// The user names of the service accounts that the binding names, and the groups of whole namespaces.
    pub subjects: Vec<String>,
}

/// The user name of a service account.
pub fn user_of(account: &Key) -> String {
    format!("system:serviceaccount:{}:{}", account.namespace, account.name)
}

/// The group of all service accounts of a namespace.
pub fn group_of(namespace: &str) -> String {
    format!("system:serviceaccounts:{namespace}")
}

impl Projection for Binding {
    fn read(binding: &Raw) -> Result<Self, Unreadable> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Body {
            role_ref: RoleRef,
            subjects: Option<Vec<Subject>>,
        }
        let body: Body = binding.parse()?;
        let mut subjects = Vec::new();
        if body.role_ref.name == IMAGE_PULLER {
            return Ok(Self { subjects });
        }
        for subject in body.subjects.unwrap_or_default() {
            if subject.kind == "ServiceAccount" {
                let stated = subject.namespace.as_deref().filter(|namespace| !namespace.is_empty());
                let namespace = stated.unwrap_or(binding.metadata.namespace());
                subjects.push(user_of(&Key::new(namespace, subject.name)));
            } else if subject.name.starts_with("system:serviceaccount") {
                subjects.push(subject.name);
            }
        }
        Ok(Self { subjects })
    }
}
