//! What is kept of home's service accounts and role bindings.

use k8s_openapi::api::rbac::v1::{RoleRef, Subject};
use serde::Deserialize;

use crate::api::keys;
use crate::k8s::names::is_dns_label;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::raw::{Projection, Raw, Unreadable};

/// OpenShift binds this role to the accounts of every namespace. It only lets them pull that namespace's images.
const IMAGE_PULLER: &str = "system:image-puller";

#[derive(Debug, Default, PartialEq)]
pub struct Account {
    /// The peers in its annotation, or `*`.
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
    /// The user names of the service accounts that it names, and the groups of whole namespaces.
    pub subjects: Vec<String>,
}

/// The subjects under which a binding gives rights to this account in particular.
pub fn subjects_of(account: &Key) -> [String; 2] {
    let Key { namespace, name } = account;
    [format!("system:serviceaccount:{namespace}:{name}"), format!("system:serviceaccounts:{namespace}")]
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
        for subject in body.subjects.into_iter().flatten().filter(|_| body.role_ref.name != IMAGE_PULLER) {
            if subject.kind == "ServiceAccount" {
                let stated = subject.namespace.as_deref().filter(|namespace| !namespace.is_empty());
                let [user, _] = subjects_of(&Key::new(stated.unwrap_or(binding.metadata.namespace()), subject.name));
                subjects.push(user);
            } else if subject.name.starts_with("system:serviceaccount") {
                subjects.push(subject.name);
            }
        }
        Ok(Self { subjects })
    }
}
