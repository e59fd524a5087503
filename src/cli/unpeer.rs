//! `spillway unpeer`: deletes a ForeignCluster, follows its drain, and removes what `peer` made.

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod, Secret};
use serde_json::json;

use super::access::{Access, PeerAccess};
use super::output::{Tone, say};
use super::progress::{NO_WORD, Progress, current_readiness, until};
use super::{peer, revoke};
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::k8s::Cluster;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::nodes::plan::peer_of;

#[derive(clap::Args)]
pub struct Options {
    /// The peer
    #[arg(value_parser = super::grant::label_of_at_most::<54>)]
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

/// Stops before anything is disturbed if volumes that the selector selects would be stranded.
pub async fn guard_volumes(api: &Cluster, selector: &str) -> Result<()> {
    let volumes = match api.all::<PersistentVolume>().labels(selector).list().await {
        // The operator keeps the same guard.
        Err(error) if error.code() == Some(403) => Vec::new(),
        other => other?,
    };
    let named = volumes
        .iter()
        .map(|volume| format!("{} (claim {})", volume.metadata.name(), crate::storage::plan::claim_of(volume).0));
    ensure!(
        volumes.is_empty(),
        "nothing was changed, since these volumes have their data on a peer: {}. Copy them with `spillway volume copy` if you need them, and delete their claims first; to drop a retained one, set its reclaim policy to Delete",
        enumerate(named)
    );
    Ok(())
}

pub async fn run(access: &Access, mut options: Options) -> Result<()> {
    let (home, name) = (access.home().await?, &options.name);
    let (secrets, secret) = (home.api.namespaced::<Secret>(&access.operator_namespace), peer::secret_name(name));
    let ours = secrets.metadata(&secret).await?.filter(|ours| ours.label(keys::PEER) == Some(name));
    let peer: Option<ForeignCluster> = home.api.all::<ForeignCluster>().get_as(name).await?;
    // An earlier run may have timed out, and the operator finished its part since.
    ensure!(peer.is_some() || ours.is_some(), "there is no peer {name}; `spillway status` lists them");
    // The operator guards the data too, so this is only advice.
    for volume in super::volume::list::gather(&home.api, None).await.unwrap_or_default() {
        volume.warning(name).iter().for_each(|warning| say(Tone::Warning, warning));
        if let Some(claim) = volume.same_data_on(name) {
            say(
                Tone::Note,
                &format!("The claim {claim} on {name} is not deleted, nor is the namespace that holds it."),
            );
        }
    }
    if options.dry_run {
        return preview(&home.api, name, peer.as_ref(), options.force).await;
    }
    if let Some(peer) = &peer {
        drain(access, &home.api, peer, options.force).await?;
    }
    if let Some(ours) = &ours {
        secrets.delete(&secret, ours.uid(), "unpeer").await?;
    }
    say(Tone::Good, &format!("{name} is unpeered."));
    super::tunnel::remove_home_if_unused(&home.api).await?;

    let status = peer.as_ref().and_then(|peer| peer.status.clone()).unwrap_or_default();
    let account = status.account.or_else(|| Some(ours.as_ref()?.annotation(keys::ACCOUNT)?.to_owned()));
    // The name came from the peer, and goes into a command.
    let Some(account) = account.filter(|account| crate::account::names::is_account(account)) else { return Ok(()) };
    let was_given = options.admin.is_given();
    if !was_given && !options.force {
        options.admin.peer_context = peer.and_then(|peer| peer.metadata.annotations?.remove(keys::PEER_CONTEXT));
    }
    let by_hand = format!(
        "The account {account} remains on the peer. Its admin removes it with: spillway invite {account} --revoke"
    );
    let admin = if options.admin.is_given() { Some(access.peer(&options.admin).await) } else { None };
    match admin {
        Some(Ok(admin)) if status.cluster_id.map_or(was_given, |id| id == admin.id) => {
            return revoke::run(&admin.api, &account, false, access.timeout).await;
        }
        Some(Ok(_)) if was_given => bail!("that context is not the peer's. {by_hand}"),
        Some(Err(error)) if was_given => return Err(error.context(by_hand)),
        _ => say(Tone::Note, &by_hand),
    }
    Ok(())
}

async fn preview(api: &Cluster, name: &str, peer: Option<&ForeignCluster>, force: bool) -> Result<()> {
    let (leaving, on_peer) = if force { ("fail and delete", "leave") } else { ("evict", "delete") };
    let mut steps = Vec::new();
    for node in api.all::<Node>().labels(keys::PEER).list().await?.iter().filter(|node| peer_of(node) == Some(name)) {
        let pods = api.all::<Pod>().fields(&format!("spec.nodeName={}", node.metadata.name())).list_metadata().await?;
        steps.extend(pods.iter().map(|pod| format!("{leaving} pod {}", pod.key())));
        steps.push(format!("delete node {}", node.metadata.name()));
    }
    let status = peer.and_then(|peer| peer.status.clone()).unwrap_or_default();
    let on_peer = if force || status.reserved_namespaces.is_empty() { on_peer } else { "empty" };
    for offloading in api.all::<NamespaceOffloading>().list().await? {
        steps.extend(
            offloading.foreign_namespace(name).map(|namespace| format!("{on_peer} namespace {namespace} on {name}")),
        );
    }
    steps.extend(
        status
            .account
            .map(|account| format!("revoke account {account}, given the peer's admin's context"))
            .filter(|_| !force),
    );
    steps.push(format!("delete ForeignCluster {name} and its credential"));
    super::output::print_steps(&steps)?;
    if force { Ok(()) } else { guard_volumes(api, &format!("{}={name}", keys::PEER)).await }
}

async fn drain(access: &Access, api: &Cluster, peer: &ForeignCluster, force: bool) -> Result<()> {
    let (peers, [name, uid]) = (api.all::<ForeignCluster>(), [peer.metadata.name(), peer.metadata.uid()]);
    if force {
        peers.merge(name, None, json!({"metadata": {"annotations": {keys::FORCE: "true"}}})).await?;
    } else {
        guard_volumes(api, &format!("{}={name}", keys::PEER)).await?;
    }
    peers.delete(name, uid, "unpeer").await?;
    until(access.timeout, async || {
        let Some(peer) = peers.get_as::<ForeignCluster>(name).await? else { return Ok(Progress::Done(())) };
        match current_readiness(&peer.status.unwrap_or_default().conditions, peer.metadata.generation) {
            Some(ready)
                if !force && (ready.reason == Reason::PeerUnavailable || ready.reason == Reason::VolumesRemain) =>
            {
                bail!("{}", ready.message)
            }
            ready => Ok(Progress::Waiting(ready.map_or(NO_WORD, |ready| &ready.message).to_owned())),
        }
    })
    .await?;
    for event in api
        .namespaced::<k8s_openapi::api::core::v1::Event>("default")
        .fields(&format!("involvedObject.uid={uid},reason=Abandoned"))
        .list()
        .await?
    {
        say(Tone::Warning, &event.message.unwrap_or_default());
    }
    Ok(())
}
