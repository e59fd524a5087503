//! `spillway volume`.

mod copy;
#[cfg(target_os = "linux")]
mod helper;
pub mod list;
mod pods;
pub mod retained;
mod stream;

use anyhow::Result;

use super::access::Access;
use crate::k8s::names::shorten;

/// Where a helper's pod mounts its claim.
const MOUNT: &str = "/data";

/// A peer's words can neither drive the terminal nor pass for a line of ours.
fn one_line(words: &str) -> String {
    shorten(words.replace(char::is_control, " "))
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a claim's files to a new claim, at home or on a peer
    Copy(Box<copy::Options>),
    /// Show each claim, the sites that have its data, and the pods that it ties there
    List(list::Options),
    #[cfg(target_os = "linux")]
    #[command(hide = true, subcommand)]
    Helper(helper::Command),
}

pub async fn run(access: &Access, command: Command) -> Result<()> {
    match command {
        Command::Copy(options) => Box::pin(copy::run(access, *options)).await,
        Command::List(options) => list::run(access, options).await,
        #[cfg(target_os = "linux")]
        Command::Helper(command) => helper::run(command).await,
    }
}
