//! Removes a scoped account from a peer: first its means to act, last the policies that held it in.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim, Pod, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use kube::core::ApiResource;

use super::output::{Tone, say};
use super::progress::{Progress, until};
use crate::api::keys;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::k8s::{Api, Cluster};

const WHY: &str = "the account is revoked";

pub async fn run(api: &Cluster, account: &str, delete_data: bool, timeout: Duration) -> Result<()> {
    let [own, tenant] = [keys::ACCOUNT, keys::TENANT].map(|key| format!("{key}={account}"));
    let mut removed = delete_all(api, api.all::<ServiceAccount>().labels(&own)).await?
        + delete_all(api, api.all::<ClusterRoleBinding>().labels(&own)).await?
        + delete_all(api, api.all::<ClusterRole>().labels(&own)).await?;
    let (namespaces, mut kept) = (api.all::<Namespace>(), Vec::new());
    let mut leaving = namespaces.clone().labels(&tenant).list_metadata().await?;
    leaving.extend(namespaces.clone().labels(&format!("{own},!{}", keys::TENANT)).list_metadata().await?);
    for namespace in &leaving {
        let name = namespace.name();
        if delete_data || api.namespaced::<PersistentVolumeClaim>(name).list_metadata().await?.is_empty() {
            super::volume::retained::release(api, name).await?;
            namespaces.delete(name, namespace.uid(), WHY).await?;
        } else {
            delete_all(api, api.namespaced::<ReplicaSet>(name)).await?;
            delete_all(api, api.namespaced::<Pod>(name)).await?;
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
            "the account is revoked and its pods are deleted, but these namespaces hold volumes and are kept: {}. To delete them too: spillway invite {account} --revoke --delete-data",
            enumerate(kept)
        );
    }
    removed += delete_all(api, api.all::<ValidatingAdmissionPolicyBinding>().labels(&own)).await?;
    removed += delete_all(api, api.all::<ValidatingAdmissionPolicy>().labels(&own)).await?;
    ensure!(
        removed + leaving.len() > 0,
        "this cluster has no account {account}. `kubectl get namespaces -L {}` shows those that it has",
        keys::ACCOUNT
    );
    say(Tone::Good, &format!("The account {account} and all that it made are gone from the peer."));
    Ok(())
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
