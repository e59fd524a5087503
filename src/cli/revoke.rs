//! Removes a scoped account from a peer: first its ServiceAccount and roles, and last the admission policies that limit
//! it.
//!
//! The label `ACCOUNT` marks the objects that the account consists of, and `TENANT` the namespaces in which it runs
//! pods. Such a namespace is `RESERVED` if the peer's admin made it. A notice is the time that home gets to move out.
//! Further kinds are the custom resources that the account was allowed to write.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding};
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim, Pod, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, RoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList, GroupVersionForDiscovery, ObjectMeta};
use kube::core::{ApiResource, GroupVersionKind};

use super::accounts::work_namespaces;
use super::notice;
use super::output::{self, Tone, say};
use super::progress::{Progress, until};
use super::volume::retained;
use crate::account::{self, Grant, SERVICE_ACCOUNT, rights};
use crate::api::keys;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::k8s::{Api, Cluster, Error};

const WHY: &str = "the account is revoked";

/// Lists the namespaces in which the account runs pods, and then those of its ServiceAccount and its tunnel end.
async fn namespaces_of(api: &Cluster, account: &str) -> Result<Vec<ObjectMeta>, Error> {
    let mut found = work_namespaces(api, account).await?;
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
        let claim_step = if delete_data { "delete" } else { "keep" };
        for claim in &claims {
            steps.push(format!("{claim_step} claim {}", claim.key()));
        }
        let namespace_step = if delete_data || claims.is_empty() { "delete" } else { "empty" };
        steps.push(format!("{namespace_step} namespace {name}"));
    }
    output::print_steps(&steps)
}

pub async fn run(api: &Cluster, account: &str, delete_data: bool, timeout: Duration) -> Result<()> {
    let selector = format!("{}={account}", keys::ACCOUNT);
    let mut removed = delete_all(api, api.all::<ServiceAccount>().labels(&selector)).await?;
    removed += delete_all(api, api.all::<ClusterRoleBinding>().labels(&selector)).await?;
    removed += delete_all(api, api.all::<ClusterRole>().labels(&selector)).await?;

    let namespaces = namespaces_of(api, account).await?;
    let own = namespaces.iter().find(|namespace| namespace.name() == account::namespace_of(account));
    let further_kinds = own.and_then(Grant::stored_in).unwrap_or_default().terms.reflect;
    let mut deleted = Vec::new();
    let mut kept = Vec::new();
    for namespace in &namespaces {
        let name = namespace.name();
        if delete_data || api.namespaced::<PersistentVolumeClaim>(name).list_metadata().await?.is_empty() {
            // Our finalizer on claims whose volumes have the policy Retain would hold up the namespace's deletion.
            retained::release(api, name).await?;
            api.all::<Namespace>().delete(name, namespace.uid(), WHY).await?;
            deleted.push(name);
        } else {
            empty(api, namespace, &further_kinds).await?;
            kept.push(namespace);
        }
    }
    await_deletion(api, &deleted, timeout).await?;
    report_kept(account, &kept)?;

    removed += delete_all(api, api.all::<ValidatingAdmissionPolicyBinding>().labels(&selector)).await?;
    removed += delete_all(api, api.all::<ValidatingAdmissionPolicy>().labels(&selector)).await?;
    ensure!(removed > 0 || !namespaces.is_empty(), no_such_account(account));
    say(Tone::Good, &format!("The account {account} and all that it made are gone from the peer."));
    Ok(())
}

async fn await_deletion(api: &Cluster, namespaces: &[&str], timeout: Duration) -> Result<()> {
    until(timeout, async || {
        let mut lingering = Vec::new();
        for name in namespaces {
            if api.all::<Namespace>().metadata(name).await?.is_some() {
                lingering.push(name);
            }
        }
        Ok(if lingering.is_empty() {
            Progress::Done(())
        } else {
            Progress::Waiting(format!("The peer is deleting the namespaces {}.", enumerate(lingering)))
        })
    })
    .await
}

/// Fails if a namespace was kept for home's volumes, since the revocation is then not finished.
fn report_kept(account: &str, kept: &[&ObjectMeta]) -> Result<()> {
    let mut left_by_home = Vec::new();
    let mut with_volumes = Vec::new();
    for namespace in kept {
        // When home leaves a namespace that holds claims made by the peer's admin, it empties the namespace and removes
        // the label `PEER`, instead of deleting it.
        if namespace.label(keys::HOME).is_some() && namespace.label(keys::PEER).is_none() {
            left_by_home.push(namespace.name());
        } else {
            with_volumes.push(namespace.name());
        }
    }
    if !left_by_home.is_empty() {
        let names = enumerate(left_by_home);
        say(Tone::Note, &format!("These namespaces stay on the peer, with the claims that its admin made: {names}."));
    }
    if !with_volumes.is_empty() {
        bail!(
            "the account is revoked, and its pods, Secrets, Services and other objects are deleted, but these namespaces hold volumes and are kept: {}. To delete them too: spillway invite {account} --revoke --delete-data",
            enumerate(with_volumes)
        );
    }
    Ok(())
}

/// Deletes all that the account may have written in a namespace, apart from its claims.
async fn empty(api: &Cluster, namespace: &ObjectMeta, further_kinds: &[String]) -> Result<()> {
    let mut kinds = rights::managed_kinds();
    kinds.extend(further_kinds.iter().filter_map(|kind| rights::GroupResource::parse(kind)));
    kinds.retain(|kind| kind.resource != "persistentvolumeclaims");
    // ReplicaSets go first, since they would make their pods again.
    kinds.sort_by_key(|kind| kind.resource != "replicasets");
    for rights::GroupResource { resource: plural, group } in kinds {
        let Some(resource) = discover(api, plural, group).await? else { continue };
        // A reserved namespace may also hold the admin's own objects, so only those with the label `HOME` are deleted.
        // But all pods and ReplicaSets are, since nothing may go on running there.
        let is_shared = namespace.label(keys::RESERVED).is_some() && !matches!(plural, "pods" | "replicasets");
        let selector = if is_shared { keys::HOME } else { "" };
        let objects = api.dynamic(&resource, Some(namespace.name())).labels(selector);
        for object in objects.list_metadata().await? {
            objects.delete(object.name(), object.uid(), WHY).await?;
        }
    }
    api.namespaced::<RoleBinding>(namespace.name()).delete_if(SERVICE_ACCOUNT, WHY, |_| true).await?;
    Ok(())
}

/// Finds a namespaced kind, in the first version that this cluster serves it in.
async fn discover(api: &Cluster, plural: &str, group: &str) -> Result<Option<ApiResource>, Error> {
    let root = if group.is_empty() { "/api" } else { "/apis" };
    for served in served_versions(api, group).await? {
        let list = api.read::<APIResourceList>(&format!("{root}/{}", served.group_version)).await?;
        if let Some(found) = list.resources.iter().find(|resource| resource.name == plural) {
            let kind = GroupVersionKind::gvk(group, &served.version, &found.kind);
            return Ok(found.namespaced.then(|| ApiResource::from_gvk_with_plural(&kind, plural)));
        }
    }
    Ok(None)
}

async fn served_versions(api: &Cluster, group: &str) -> Result<Vec<GroupVersionForDiscovery>, Error> {
    if group.is_empty() {
        return Ok(vec![GroupVersionForDiscovery { group_version: "v1".to_owned(), version: "v1".to_owned() }]);
    }
    match api.read::<APIGroup>(&format!("/apis/{group}")).await {
        Err(error) if error.code() == Some(404) => Ok(Vec::new()),
        served => Ok(served?.versions),
    }
}

/// Deletes each listed object in its own namespace, and tells how many there were.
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
