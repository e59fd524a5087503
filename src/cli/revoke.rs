//! Removes a scoped account from a peer: first its means to act, last the policies that held it in.

use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::output::{Tone, say};
use super::progress::{Progress, until};
use crate::api::keys;
use crate::k8s::names::enumerate;
use crate::k8s::object::{Key, name_of, uid_of};
use crate::k8s::{Cluster, Kind, kind};

pub async fn run(api: &Cluster, account: &str, delete_data: bool, timeout: Duration) -> Result<()> {
    let [own, tenant] = [keys::ACCOUNT, keys::TENANT].map(|key| format!("{key}={account}"));
    let mut removed = 0;
    for kind in [kind::SERVICE_ACCOUNTS, kind::CLUSTER_ROLE_BINDINGS, kind::CLUSTER_ROLES] {
        removed += delete_all(api, kind, &own).await?;
    }
    let (namespaces, mut kept) = (api.all(kind::NAMESPACES), Vec::new());
    let mut leaving = namespaces.list_metadata(&[("labelSelector", &tenant)]).await?;
    leaving.extend(namespaces.list_metadata(&[("labelSelector", &format!("{own},!{}", keys::TENANT))]).await?);
    for namespace in &leaving {
        let name = name_of(namespace);
        if delete_data || api.of(kind::CLAIMS, name).list_metadata(&[]).await?.is_empty() {
            namespaces.delete(name, uid_of(namespace), None).await?;
        } else {
            for kind in [kind::REPLICA_SETS, kind::PODS] {
                for object in api.of(kind, name).list_metadata(&[]).await? {
                    api.of(kind, name).delete(name_of(&object), uid_of(&object), None).await?;
                }
            }
            kept.push(name);
        }
    }
    until(timeout, async || {
        let mut lingering = Vec::new();
        for name in leaving.iter().map(name_of).filter(|name| !kept.contains(name)) {
            lingering.extend(namespaces.metadata(name).await?.map(|_| name));
        }
        Ok(if lingering.is_empty() {
            Progress::Done(())
        } else {
            Progress::Waiting(format!("The peer is deleting the namespaces {}.", enumerate(lingering)))
        })
    })
    .await?;
    if !kept.is_empty() {
        bail!(
            "the account is revoked and its pods are deleted, but these namespaces hold volumes and are kept: {}. To delete them too: spillway invite {account} --revoke --delete-data",
            enumerate(kept)
        );
    }
    for kind in [kind::ADMISSION_BINDINGS, kind::ADMISSION_POLICIES] {
        removed += delete_all(api, kind, &own).await?;
    }
    ensure!(
        removed + leaving.len() > 0,
        "this cluster has no account {account}. `kubectl get namespaces -L {}` shows those that it has",
        keys::ACCOUNT
    );
    say(Tone::Good, &format!("The account {account} and all that it made are gone from the peer."));
    Ok(())
}

pub async fn delete_all(api: &Cluster, kind: Kind, selector: &str) -> Result<usize> {
    let found = api.all(kind).list_metadata(&[("labelSelector", selector)]).await?;
    for object in &found {
        let key = Key::of(object);
        let objects = if key.namespace.is_empty() { api.all(kind) } else { api.of(kind, &key.namespace) };
        objects.delete(&key.name, uid_of(object), None).await?;
    }
    Ok(found.len())
}
