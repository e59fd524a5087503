//! `spillway volume`.

mod copy;
#[cfg(target_os = "linux")]
mod helper;
pub mod list;
mod pods;
mod stream;

use anyhow::Result;

use super::access::Access;

/// Where a helper's pod mounts its claim.
const MOUNT: &str = "/data";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Copy a claim's files to a new claim, at home or on a peer
    Copy(copy::Options),
    /// Show each claim, the sites that have its data, and the pods that it ties there
    List(list::Options),
    #[cfg(target_os = "linux")]
    #[command(hide = true, subcommand)]
    Helper(helper::Command),
}

pub async fn run(access: &Access, command: Command) -> Result<()> {
    match command {
        Command::Copy(options) => Box::pin(copy::run(access, options)).await,
        Command::List(options) => list::run(access, options).await,
        #[cfg(target_os = "linux")]
        Command::Helper(command) => helper::run(command).await,
    }
}
