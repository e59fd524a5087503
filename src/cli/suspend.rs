//! `spillway suspend` and `spillway resume`.

use anyhow::{Context, Result};
use serde_json::json;

use super::access::Access;
use super::grant::label_of_at_most;
use super::output::{Tone, say};
use super::progress::{NO_WORD, Progress, until};
use crate::api::ForeignCluster;
use crate::k8s::Absence;

#[derive(clap::Args)]
pub struct Options {
    /// The peer
    #[arg(value_parser = label_of_at_most::<54>)]
    name: String,
}

pub async fn run(access: &Access, Options { name }: Options, suspend: bool) -> Result<()> {
    let (peers, unknown) = (access.home().await?.api.all::<ForeignCluster>(), || {
        format!("there is no peer {name}; `spillway status` lists them")
    });
    let written =
        peers.merge(&name, None, json!({"spec": {"suspend": suspend}})).await.found()?.with_context(unknown)?;
    let status = until(access.timeout, async || {
        let status = peers.get(&name).await?.with_context(unknown)?.status.unwrap_or_default();
        let is_current = status.observed_generation >= written.metadata.generation;
        Ok(if is_current { Progress::Done(status) } else { Progress::Waiting(NO_WORD.to_owned()) })
    });
    match status.await?.scheduling.as_deref() {
        _ if suspend => say(
            Tone::Good,
            &format!("{name} takes no new pods, and those there run on. To undo it: spillway resume {name}"),
        ),
        Some("Cordoned" | "PartlyCordoned") => {
            say(Tone::Warning, &format!("{name} is resumed, but still cordoned; `spillway status {name}` says where."));
        }
        _ => say(Tone::Good, &format!("{name} takes pods again.")),
    }
    Ok(())
}
