//! `spillway unpeer` deletes a ForeignCluster, follows its drain, and removes what `peer` made.
//!
//! That includes the scoped account on the peer, which only the peer's admin's credential can revoke. Without
//! `--force`, `guard_volumes` stops the command while a volume has its data on that peer.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Event, Node, Pod, Secret};
use serde_json::json;

use super::access::{Access, PeerAccess};
use super::output::{Tone, say};
use super::progress::{Progress, current_readiness, until, waiting_on};
use super::volume::guard::guard_volumes;
use super::{output, parsers, peer, revoke, tunnel, volume};
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::k8s::Cluster;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::model::node::home::owner_of;

#[derive(clap::Args)]
pub struct Options {
    /// The peer
    #[arg(value_parser = parsers::peer_name)]
    name: String,
    /// Say what would be evicted and removed, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Let go without the peer's help, leaving there whatever is there
    #[arg(long, conflicts_with_all = ["peer_context", "peer_kubeconfig"])]
    force: bool,
    #[command(flatten)]
    admin: PeerAccess,
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let home = access.home().await?;
    let name = &options.name;
    let secrets = home.api.namespaced::<Secret>(&access.operator_namespace);
    let secret = secrets.metadata(&peer::secret_name(name)).await?;
    let our_secret = secret.filter(|secret| secret.label(keys::PEER) == Some(name));
    let peer: Option<ForeignCluster> = home.api.all::<ForeignCluster>().get_as(name).await?;
    // The Secret alone is enough: an earlier run may have timed out, and the ForeignCluster may have gone since.
    ensure!(peer.is_some() || our_secret.is_some(), peer::no_such_peer(name));
    warn_of_data(&home.api, name).await;
    if options.dry_run {
        return preview(&home.api, name, peer.as_ref(), options.force).await;
    }
    if let Some(peer) = &peer {
        drain(access, &home.api, peer, options.force).await?;
    }
    if let Some(secret) = &our_secret {
        secrets.delete(secret.name(), secret.uid(), "unpeer").await?;
    }
    say(Tone::Good, &format!("{name} is unpeered."));
    note_namespaces_without_peer(&home.api, name).await;
    tunnel::remove_home_if_unused(&home.api).await?;

    let in_status = peer.as_ref().and_then(|peer| peer.status.as_ref()?.account.as_deref());
    let in_secret = our_secret.as_ref().and_then(|secret| secret.annotation(keys::ACCOUNT));
    match in_status.or(in_secret) {
        // The account's name came from the peer, and goes into a command that we print, so it is checked first.
        Some(account) if crate::account::names::is_account(account) => {
            revoke_account(access, &options, peer.as_ref(), account).await
        }
        _ => Ok(()),
    }
}

/// A namespace stays offloaded when its last peer goes, so that it uses the next one of that name.
async fn note_namespaces_without_peer(api: &Cluster, gone: &str) {
    let mut offloadings = api.all::<NamespaceOffloading>().list().await.unwrap_or_default();
    offloadings.retain(|offloading| !offloading.metadata.is_deleting() && offloading.peers().all(|peer| peer == gone));
    if !offloadings.is_empty() {
        let names = enumerate(offloadings.iter().map(|offloading| offloading.metadata.namespace()));
        let fix = "Under Remote, their new pods wait. To end that: spillway unoffload NAMESPACE";
        say(Tone::Note, &format!("These namespaces stay offloaded, and have no peer: {names}. {fix}"));
    }
}

/// Names the claims that have data on the peer. The operator guards that data itself, so this is only advice.
async fn warn_of_data(api: &Cluster, name: &str) {
    for claim in volume::list::gather(api, None).await.unwrap_or_default() {
        if let Some(warning) = claim.warning(name) {
            say(Tone::Warning, &warning);
        }
        if let Some(claim) = claim.same_data_on(name) {
            say(
                Tone::Note,
                &format!("The claim {claim} on {name} is not deleted, nor is the namespace that holds it."),
            );
        }
    }
}

/// Revokes the account if the peer's admin's context is at hand, and otherwise says how to.
async fn revoke_account(
    access: &Access,
    options: &Options,
    peer: Option<&ForeignCluster>,
    account: &str,
) -> Result<()> {
    let by_hand = format!(
        "The account {account} may remain on the peer. Its admin removes it with: spillway invite {account} --revoke"
    );
    let cluster_id = peer.and_then(|peer| peer.status.as_ref()?.cluster_id.as_ref());
    if options.admin.is_given() {
        let admin = access.peer(&options.admin).await.with_context(|| by_hand.clone())?;
        ensure!(cluster_id.is_none_or(|id| *id == admin.id), "that context is not the peer's. {by_hand}");
        return revoke::run(&admin.api, account, false, access.timeout).await;
    }
    // The context that `peer` was run with is used only if it is seen to lead to the same cluster.
    if !options.force
        && let Some(context) = peer.and_then(|peer| peer.metadata.annotation(keys::PEER_CONTEXT))
        && let Ok(admin) =
            access.peer(&PeerAccess { peer_context: Some(context.to_owned()), peer_kubeconfig: None }).await
        && cluster_id == Some(&admin.id)
    {
        return revoke::run(&admin.api, account, false, access.timeout).await;
    }
    say(Tone::Note, &by_hand);
    Ok(())
}

async fn preview(api: &Cluster, name: &str, peer: Option<&ForeignCluster>, force: bool) -> Result<()> {
    let mut steps = Vec::new();
    let pod_step = if force { "fail and delete" } else { "evict" };
    let nodes = api.all::<Node>().labels(keys::PEER).list().await?;
    for node in nodes.iter().filter(|node| owner_of(node) == Some(name)) {
        let pods = api.all::<Pod>().fields(&format!("spec.nodeName={}", node.metadata.name())).list_metadata().await?;
        steps.extend(pods.iter().map(|pod| format!("{pod_step} pod {}", pod.key())));
        steps.push(format!("delete node {}", node.metadata.name()));
    }
    let status = peer.and_then(|peer| peer.status.clone()).unwrap_or_default();
    let namespace_step = if force {
        "leave"
    } else if status.reserved_namespaces.is_empty() {
        "delete"
    } else {
        "empty"
    };
    for offloading in api.all::<NamespaceOffloading>().list().await? {
        if let Some(namespace) = offloading.foreign_namespace(name) {
            steps.push(format!("{namespace_step} namespace {namespace} on {name}"));
        }
    }
    if !force && let Some(account) = status.account {
        steps.push(format!("revoke account {account}, given the peer's admin's context"));
    }
    steps.push(format!("delete ForeignCluster {name} and its credential"));
    output::print_steps(&steps)?;
    if !force {
        guard_volumes(api, &format!("{}={name}", keys::PEER)).await?;
    }
    Ok(())
}

/// Deletes the ForeignCluster, and waits until the operator has drained the peer and let it go.
async fn drain(access: &Access, api: &Cluster, peer: &ForeignCluster, force: bool) -> Result<()> {
    let peers = api.all::<ForeignCluster>();
    let name = peer.metadata.name();
    let uid = peer.metadata.uid();
    if force {
        peers.merge(name, None, json!({"metadata": {"annotations": {keys::FORCE: "true"}}})).await?;
    } else {
        guard_volumes(api, &format!("{}={name}", keys::PEER)).await?;
    }
    peers.delete(name, uid, "unpeer").await?;
    until(access.timeout, async || {
        let Some(peer) = peers.get_as::<ForeignCluster>(name).await? else { return Ok(Progress::Done(())) };
        let status = peer.status.unwrap_or_default();
        let ready = current_readiness(&status.conditions, peer.metadata.generation);
        if !force
            && let Some(ready) = ready
            && (ready.reason == Reason::PeerUnavailable || ready.reason == Reason::VolumesRemain)
        {
            bail!("{}", ready.message);
        }
        Ok(waiting_on(ready))
    })
    .await?;
    // The operator names in Events what it had to leave on the peer.
    let abandoned = api.namespaced::<Event>("default").fields(&format!("involvedObject.uid={uid},reason=Abandoned"));
    for event in abandoned.list().await? {
        say(Tone::Warning, &event.message.unwrap_or_default());
    }
    Ok(())
}
