//! Removes the copies of further kinds that a ForeignCluster no longer names.
//!
//! A kind may leave the spec while the operator or the peer is down. So an annotation of the ForeignCluster lists
//! each kind, as RESOURCE.GROUP, until its copies are seen to be gone.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use kube::core::{ApiResource, DynamicObject};
use serde_json::json;

use super::further::{is_further, served};
use crate::api::foreign_cluster::FurtherKind;
use crate::api::{ForeignCluster, keys};
use crate::cluster::Peer;
use crate::k8s::api::Deletes;
use crate::k8s::object::MetaExt;
use crate::k8s::{Absence, Api, Cluster, Error};
use crate::ownership::plan::Owner;

const RETRY: Duration = Duration::from_secs(5);
/// A right that was taken away seldom comes back.
const RETRY_REFUSED: Duration = Duration::from_mins(5);

fn named(peer: &Peer) -> BTreeSet<String> {
    peer.config().spec().reflect.iter().map(FurtherKind::name).collect()
}

fn recorded(peer: &Peer) -> BTreeSet<String> {
    let latest = peer.latest();
    latest
        .metadata
        .annotation(keys::COPIED_KINDS)
        .into_iter()
        .flat_map(|list| list.split(','))
        .map(str::to_owned)
        .collect()
}

/// The kinds of which there may be copies. Those that the account is granted cover a record that was lost.
pub fn kinds_with_copies(peer: &Peer) -> BTreeSet<String> {
    let granted = peer.terms().map(|terms| terms.reflect).unwrap_or_default();
    named(peer).into_iter().chain(recorded(peer)).chain(granted).filter(|kind| is_further(kind)).collect()
}

/// `None` if the peer does not serve the kind. Any version shows all of its objects.
pub async fn on_peer(peer_api: &Cluster, kind: &str) -> Result<Option<ApiResource>, Error> {
    let Some((resource, group)) = kind.split_once('.') else { return Ok(None) };
    let kind = FurtherKind { group: group.to_owned(), resource: resource.to_owned(), status_back: false };
    let group = peer_api.read::<APIGroup>(&format!("/apis/{group}")).await.found()?.unwrap_or_default();
    // The peer chooses these names, which go into a URL.
    for version in group.versions.iter().filter(|version| crate::k8s::names::is_dns_label(&version.version)) {
        if let Some((resource, _)) = served(peer_api, &kind, &version.version).await? {
            return Ok(Some(resource));
        }
    }
    Ok(None)
}

/// Deletes our copies among the objects of one kind in one foreign namespace.
pub async fn remove(objects: Api<DynamicObject, Deletes>, owner: &Owner, why: &str) -> Result<(), Error> {
    let objects = objects.labels(&owner.selector());
    for object in objects.list_metadata().await.found()?.unwrap_or_default() {
        // What a controller on the peer made for a copy may have its labels, and goes with it.
        if object.annotation(keys::DIGEST).is_some() && object.controller().is_none() {
            objects.delete(object.name(), object.uid(), why).await?;
        }
    }
    Ok(())
}

pub(super) struct Sweeper<'a> {
    cx: &'a super::Context,
    peer_api: &'a Cluster,
    /// The kinds that are named, or not yet swept.
    kinds: BTreeSet<String>,
}

impl<'a> Sweeper<'a> {
    pub fn new(cx: &'a super::Context, peer_api: &'a Cluster) -> Self {
        Self { cx, peer_api, kinds: kinds_with_copies(&cx.peer) }
    }

    /// Returns once the record lists just the kinds that the spec names.
    pub async fn run(&mut self) {
        let named: BTreeSet<_> = named(&self.cx.peer).into_iter().filter(|kind| is_further(kind)).collect();
        self.kinds.extend(named.iter().cloned());
        loop {
            let pause = match self.pass(&named).await {
                Ok(()) if self.kinds == named => return,
                Ok(()) => RETRY,
                Err(error) => {
                    tracing::warn!(%error, "copies of a kind that is no longer named may remain");
                    if error.is_refusal() { RETRY_REFUSED } else { RETRY }
                }
            };
            tokio::time::sleep(pause).await;
        }
    }

    async fn pass(&mut self, named: &BTreeSet<String>) -> Result<(), Error> {
        let earlier = recorded(&self.cx.peer);
        let mut record = &earlier | named;
        if record != earlier {
            self.record(&record).await?;
        }
        let mut outcome = Ok(());
        for kind in &self.kinds - named {
            match self.sweep(&kind).await {
                Ok(true) => _ = self.kinds.remove(&kind),
                Ok(false) => {}
                Err(error) => outcome = Err(error),
            }
        }
        if !record.is_subset(&self.kinds) {
            record.retain(|kind| self.kinds.contains(kind));
            self.record(&record).await?;
        }
        outcome
    }

    async fn record(&self, kinds: &BTreeSet<String>) -> Result<(), Error> {
        let super::Context { peer, home_api, .. } = self.cx;
        let list = (!kinds.is_empty()).then(|| kinds.iter().cloned().collect::<Vec<_>>().join(","));
        let patch = json!({"metadata": {"uid": peer.uid, "annotations": {keys::COPIED_KINDS: list}}});
        home_api.all::<ForeignCluster>().merge(&peer.name, None, patch).await.found().map(drop)
    }

    /// Tells whether every foreign namespace could be seen.
    async fn sweep(&self, kind: &str) -> Result<bool, Error> {
        let super::Context { peer, bindings, .. } = self.cx;
        if !peer.is_up() || !bindings.is_complete() {
            return Ok(false);
        }
        let Some(resource) = on_peer(self.peer_api, kind).await? else { return Ok(true) };
        let mut is_whole = true;
        for (namespace, _) in bindings.remaining() {
            match bindings.get(&namespace) {
                Some(binding) => {
                    remove(binding.dynamic(&resource).cleaner(), &binding.owner, "its kind is no longer copied")
                        .await?;
                }
                None => is_whole = false,
            }
        }
        Ok(is_whole)
    }
}
