//! `spillway suspend` stops new pods from going to a peer, and `spillway resume` undoes that.

use anyhow::{Context, Result};
use serde_json::json;

use super::access::Access;
use super::output::{Tone, say};
use super::parsers;
use super::peer::no_such_peer;
use super::progress::{NO_ANSWER, Progress, until};
use crate::api::ForeignCluster;
use crate::api::foreign_cluster::ForeignClusterStatus;
use crate::k8s::NotFoundExt;

#[derive(clap::Args)]
pub struct Options {
    /// The peer
    #[arg(value_parser = parsers::peer_name)]
    name: String,
}

pub async fn suspend(access: &Access, Options { name }: Options) -> Result<()> {
    set_suspended(access, &name, true).await?;
    say(Tone::Good, &format!("{name} takes no new pods, and those there run on. To undo it: spillway resume {name}"));
    Ok(())
}

pub async fn resume(access: &Access, Options { name }: Options) -> Result<()> {
    let status = set_suspended(access, &name, false).await?;
    if matches!(status.scheduling.as_deref(), Some("Cordoned" | "PartlyCordoned")) {
        say(Tone::Warning, &format!("{name} is resumed, but still cordoned; `spillway status {name}` says where."));
    } else {
        say(Tone::Good, &format!("{name} takes pods again."));
    }
    Ok(())
}

/// Gives the peer's status once the operator has seen the edit.
async fn set_suspended(access: &Access, name: &str, suspend: bool) -> Result<ForeignClusterStatus> {
    let peers = access.home().await?.api.all::<ForeignCluster>();
    let written = peers.merge(name, None, json!({"spec": {"suspend": suspend}})).await.found()?;
    let written = written.with_context(|| no_such_peer(name))?;
    until(access.timeout, async || {
        let peer = peers.get(name).await?.with_context(|| no_such_peer(name))?;
        let status = peer.status.unwrap_or_default();
        let is_current = status.observed_generation >= written.metadata.generation;
        Ok(if is_current { Progress::Done(status) } else { Progress::Waiting(NO_ANSWER.to_owned()) })
    })
    .await
}
