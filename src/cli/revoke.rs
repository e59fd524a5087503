//! Removes a scoped account from a peer: first its means to act, last the policies that held it in.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding};
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim, Pod, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, RoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList, ObjectMeta};
use kube::core::{ApiResource, GroupVersionKind};

use super::notice;
use super::output::{self, Tone, say};
use super::progress::{Progress, until};
use crate::account::{self, Grant, SERVICE_ACCOUNT, rights};
use crate::api::keys;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::k8s::{Api, Cluster, Error};

const WHY: &str = "the account is revoked";

/// The namespaces that the account uses, and then those that it consists of.
async fn namespaces_of(api: &Cluster, account: &str) -> Result<Vec<ObjectMeta>, Error> {
    let mut found = api.all::<Namespace>().labels(&format!("{}={account}", keys::TENANT)).list_metadata().await?;
    let own = format!("{}={account},!{}", keys::ACCOUNT, keys::TENANT);
    found.extend(api.all::<Namespace>().labels(&own).list_metadata().await?);
    Ok(found)
}

fn no_such_account(account: &str) -> String {
    format!("this cluster has no account {account}; `spillway accounts` lists those that it has")
}

pub async fn preview(api: &Cluster, account: &str, delete_data: bool, notice: Option<Duration>) -> Result<()> {
    let namespaces = namespaces_of(api, account).await?;
    ensure!(!namespaces.is_empty(), no_such_account(account));
    let mut steps = Vec::new();
    if let Some(deadline) = notice::deadline(api, account, notice).await? {
        steps.push(format!("give notice until {deadline:.0}, or until no pod is left"));
    }
    steps.push(format!("end the credentials and rights of account {account}"));
    for name in namespaces.iter().map(MetaExt::name) {
        for pod in api.namespaced::<Pod>(name).list_metadata().await? {
            steps.push(format!("delete pod {}", pod.key()));
        }
        let claims = api.namespaced::<PersistentVolumeClaim>(name).list_metadata().await?;
        for claim in &claims {
            steps.push(format!("{} claim {}", if delete_data { "delete" } else { "keep" }, claim.key()));
        }
        steps.push(format!("{} namespace {name}", if delete_data || claims.is_empty() { "delete" } else { "empty" }));
    }
    output::print_steps(&steps)
}

pub async fn run(api: &Cluster, account: &str, delete_data: bool, timeout: Duration) -> Result<()> {
    let own = format!("{}={account}", keys::ACCOUNT);
    let mut removed = delete_all(api, api.all::<ServiceAccount>().labels(&own)).await?
        + delete_all(api, api.all::<ClusterRoleBinding>().labels(&own)).await?
        + delete_all(api, api.all::<ClusterRole>().labels(&own)).await?;
    let namespaces = api.all::<Namespace>();
    let leaving = namespaces_of(api, account).await?;
    let stored = leaving.iter().find(|namespace| namespace.name() == account::namespace_of(account));
    let further_kinds = stored.and_then(Grant::stored_in).unwrap_or_default().terms.reflect;
    let mut kept = Vec::new();
    for namespace in &leaving {
        let name = namespace.name();
        if delete_data || api.namespaced::<PersistentVolumeClaim>(name).list_metadata().await?.is_empty() {
            super::volume::retained::release(api, name).await?;
            namespaces.delete(name, namespace.uid(), WHY).await?;
        } else {
            empty(api, namespace, &further_kinds).await?;
            kept.push(name);
        }
    }
    until(timeout, async || {
        let mut lingering = Vec::new();
        for name in leaving.iter().map(MetaExt::name).filter(|name| !kept.contains(name)) {
            lingering.extend(namespaces.metadata(name).await?.map(|_| name));
        }
        Ok(if lingering.is_empty() {
            Progress::Done(())
        } else {
            Progress::Waiting(format!("The peer is deleting the namespaces {}.", enumerate(lingering)))
        })
    })
    .await?;
    // Home has emptied such a namespace and left it on purpose, for the claims that this cluster's admin made there.
    let is_left = |name: &&str| {
        leaving
            .iter()
            .any(|own| own.name() == *name && own.label(keys::HOME).is_some() && own.label(keys::PEER).is_none())
    };
    let left: Vec<_> = kept.extract_if(.., |name| is_left(name)).collect();
    if !left.is_empty() {
        say(
            Tone::Note,
            &format!("These namespaces stay on the peer, with the claims that its admin made: {}.", enumerate(left)),
        );
    }
    if !kept.is_empty() {
        bail!(
            "the account is revoked, and its pods, Secrets, Services and other objects are deleted, but these namespaces hold volumes and are kept: {}. To delete them too: spillway invite {account} --revoke --delete-data",
            enumerate(kept)
        );
    }
    removed += delete_all(api, api.all::<ValidatingAdmissionPolicyBinding>().labels(&own)).await?;
    removed += delete_all(api, api.all::<ValidatingAdmissionPolicy>().labels(&own)).await?;
    ensure!(removed + leaving.len() > 0, no_such_account(account));
    say(Tone::Good, &format!("The account {account} and all that it made are gone from the peer."));
    Ok(())
}

/// Deletes all that the account may have written in a namespace, apart from its claims.
async fn empty(api: &Cluster, namespace: &ObjectMeta, further_kinds: &[String]) -> Result<()> {
    let mut kinds = rights::managed_kinds();
    kinds.extend(further_kinds.iter().filter_map(|kind| kind.split_once('.')));
    kinds.retain(|(plural, _)| *plural != "persistentvolumeclaims");
    // A ReplicaSet would make its pods again.
    kinds.sort_by_key(|(plural, _)| *plural != "replicasets");
    for (plural, group) in kinds {
        let Some(resource) = discover(api, plural, group).await? else { continue };
        // A reserved namespace may also hold the admin's own settings. Nothing may go on running there.
        let is_shared = namespace.label(keys::RESERVED).is_some() && !matches!(plural, "pods" | "replicasets");
        let objects = api.dynamic(&resource, Some(namespace.name())).labels(if is_shared { keys::HOME } else { "" });
        for object in objects.list_metadata().await? {
            objects.delete(object.name(), object.uid(), WHY).await?;
        }
    }
    api.namespaced::<RoleBinding>(namespace.name()).delete_if(SERVICE_ACCOUNT, WHY, |_| true).await?;
    Ok(())
}

/// `None` if this cluster does not serve the kind.
async fn discover(api: &Cluster, plural: &str, group: &str) -> Result<Option<ApiResource>, Error> {
    let mut paths = Vec::new();
    if group.is_empty() {
        paths.push(("v1".to_owned(), "/api/v1".to_owned()));
    } else {
        let versions = match api.read::<APIGroup>(&format!("/apis/{group}")).await {
            Err(error) if error.code() == Some(404) => return Ok(None),
            served => served?.versions,
        };
        paths.extend(versions.into_iter().map(|served| (served.version, format!("/apis/{}", served.group_version))));
    }
    for (version, path) in paths {
        if let Some(found) = api.read::<APIResourceList>(&path).await?.resources.iter().find(|own| own.name == plural) {
            let kind = GroupVersionKind::gvk(group, &version, &found.kind);
            return Ok(found.namespaced.then(|| ApiResource::from_gvk_with_plural(&kind, plural)));
        }
    }
    Ok(None)
}

async fn delete_all<K: kube::Resource<DynamicType = ()> + serde::de::DeserializeOwned>(
    api: &Cluster,
    objects: Api<K>,
) -> Result<usize> {
    let found = objects.list_metadata().await?;
    for object in &found {
        api.dynamic(&ApiResource::erase::<K>(&()), object.namespace.as_deref())
            .delete(object.name(), object.uid(), WHY)
            .await?;
    }
    Ok(found.len())
}
