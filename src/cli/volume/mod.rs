//! `spillway volume` lists claims and copies them. Other commands ask this module about the data on a peer.

mod copy;
pub mod guard;
#[cfg(target_os = "linux")]
mod helper;
pub mod list;
mod location;
mod pods;
pub mod retained;
mod stream;

use anyhow::Result;

use super::access::Access;
use crate::k8s::names::shorten;

/// A helper's pod mounts its claim here.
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
