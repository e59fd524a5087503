//! `spillway unpeer`: deletes a ForeignCluster, follows its drain, and removes what `peer` made.

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::{PersistentVolume, Secret};
use serde_json::json;

use super::access::{Access, PeerAccess};
use super::output::{Tone, say};
use super::progress::{NO_WORD, Progress, current_readiness, until};
use super::{peer, revoke};
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, keys};
use crate::k8s::Cluster;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;

#[derive(clap::Args)]
pub struct Options {
    name: String,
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
        "nothing was changed, since these volumes have their data on a peer: {}. Delete their claims first; to drop a retained one, set its reclaim policy to Delete",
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
    if let Some(peer) = &peer {
        drain(access, &home.api, peer, options.force).await?;
    }
    if let Some(ours) = &ours {
        secrets.delete(&secret, ours.uid(), "unpeer").await?;
    }
    say(Tone::Good, &format!("{name} is unpeered."));
    super::tunnel::remove_home_if_unused(&home.api).await?;

    let status = peer.as_ref().and_then(|peer| peer.status.clone()).unwrap_or_default();
    let Some(account) = status.account.or_else(|| Some(ours.as_ref()?.annotation(keys::ACCOUNT)?.to_owned())) else {
        return Ok(());
    };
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
