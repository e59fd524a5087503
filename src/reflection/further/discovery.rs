//! Finds the version of a further kind that both clusters serve.
//!
//! A *further kind* is one that the ForeignCluster's `spec.reflect` adds to the built-in copied kinds. The *terms* are
//! what the peer's admin has granted to our account, and list the further kinds that it may write.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use kube::core::{ApiResource, GroupVersionKind};

use super::Context;
use crate::account::rights::{self, REFLECT_FLAG};
use crate::api::condition::Cause;
use crate::api::foreign_cluster::FurtherKind;
use crate::api::reason::Reason;
use crate::cluster::Peer;
use crate::copies::plan::{KINDS, Reflector};
use crate::k8s::{Cluster, Error};

/// What the two API servers say of a further kind.
#[derive(Clone, PartialEq)]
pub(super) enum Discovery {
    /// Home does not serve the kind, or the kind cannot be copied as the spec asks.
    Absent(Cause),
    Found {
        /// The kind, in the API version to copy.
        resource: ApiResource,
        /// Why the peer cannot have copies, if it cannot.
        fault: Option<Cause>,
    },
}

/// A namespaced resource, in a version that a cluster serves.
pub struct Served {
    pub resource: ApiResource,
    has_status_subresource: bool,
}

/// Whether RESOURCE.GROUP may be a further kind.
pub fn is_further(name: &str) -> bool {
    let is_built_in = |own: &Reflector| name.split_once('.') == Some((&own.resource.plural, &own.resource.group));
    rights::may_reflect(name) && !KINDS.values().any(is_built_in)
}

/// Gives `None` if the cluster does not serve this version of the kind, or not in namespaces.
pub async fn served(api: &Cluster, kind: &FurtherKind, version: &str) -> Result<Option<Served>, Error> {
    let resources = match api.read::<APIResourceList>(&format!("/apis/{}/{version}", kind.group)).await {
        Err(error) if error.code() == Some(404) => return Ok(None),
        list => list?.resources,
    };
    let Some(found) = resources.iter().find(|resource| resource.name == kind.resource && resource.namespaced) else {
        return Ok(None);
    };
    let group_version_kind = GroupVersionKind::gvk(&kind.group, version, &found.kind);
    let status_subresource = format!("{}/status", kind.resource);
    Ok(Some(Served {
        resource: ApiResource::from_gvk_with_plural(&group_version_kind, &kind.resource),
        has_status_subresource: resources.iter().any(|resource| resource.name == status_subresource),
    }))
}

impl Context {
    pub(super) async fn discover(&self, kind: &FurtherKind) -> Result<Discovery, Error> {
        let peer = &self.reflection.peer;
        let home_api = &self.reflection.home_api;
        let name = kind.name();
        let absent = |message: String| Discovery::Absent(Cause::new(Reason::KindMissing, message));
        if !is_further(&name) {
            return Ok(absent(format!("{name} cannot be a further kind. Remove it from spec.reflect.")));
        }
        let group = match home_api.read::<APIGroup>(&format!("/apis/{}", kind.group)).await {
            Err(error) if error.code() == Some(404) => APIGroup::default(),
            group => group?,
        };
        let mut preferred_at_home = None;
        // An API server lists the versions in the order of its preference.
        for listed in &group.versions {
            let Some(at_home) = served(home_api, kind, &listed.version).await? else { continue };
            if kind.status_back && !at_home.has_status_subresource {
                return Ok(absent(format!("{name} has no status subresource. Turn statusBack off.")));
            }
            if served(&self.peer_api, kind, &listed.version).await?.is_some() {
                return Ok(Discovery::Found { resource: at_home.resource, fault: lack_of_grant(peer, &name) });
            }
            preferred_at_home.get_or_insert(at_home.resource);
        }
        let Some(resource) = preferred_at_home else {
            let fix = "Install that CRD, or correct spec.reflect.";
            return Ok(absent(format!("This cluster has no namespaced {name}. {fix}")));
        };
        let message = format!(
            "Not copied to {}: it serves no version of {name} that home does. Install that CRD there.",
            peer.name
        );
        Ok(Discovery::Found { resource, fault: Some(Cause::new(Reason::KindMissing, message)) })
    }
}

/// If the scoped account may not write the kind, says how the peer's admin grants that.
fn lack_of_grant(peer: &Peer, name: &str) -> Option<Cause> {
    let mut kinds = peer.terms()?.reflect;
    if kinds.iter().any(|granted| granted == name) {
        return None;
    }
    // The peer wrote this list and a person pastes the command into a shell, so only valid names are kept.
    kinds.retain(|kind| rights::may_reflect(kind));
    kinds.push(name.to_owned());
    Some(peer.lacking_term(name, &format!("{REFLECT_FLAG} {}", kinds.join(","))))
}
