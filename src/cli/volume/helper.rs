//! What runs in the pods of `spillway volume copy`.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::MOUNT;
use crate::volume_copy::{Report, receive, send};

/// A command that was killed cannot delete its pods, so they end by themselves and free their claims.
const LONGEST_IDLE: Duration = Duration::from_mins(15);

#[derive(clap::Subcommand)]
pub enum Command {
    Wait,
    Send { skip: u64 },
    Receive,
}

pub async fn run(command: Command) -> Result<()> {
    let report =
        &mut |report: Report| _ = std::io::stderr().write_all(format!("{}\n", serde_json::json!(report)).as_bytes());
    match command {
        Command::Wait => wait().await,
        Command::Send { skip } => {
            // The standard handle would look for line ends in every byte.
            let output = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
            send::run(Path::new(MOUNT), skip, BufWriter::new(output), report)
        }
        Command::Receive => receive::run(Path::new(MOUNT), std::io::stdin().lock(), report),
    }
}

async fn wait() -> Result<()> {
    let (mut terminate, mut last_used) = (signal(SignalKind::terminate())?, Instant::now());
    while last_used.elapsed() < LONGEST_IDLE
        && tokio::time::timeout(Duration::from_secs(10), terminate.recv()).await.is_err()
    {
        let is_process =
            |entry: &std::fs::DirEntry| entry.file_name().to_str().is_some_and(|name| name.parse::<u32>().is_ok());
        if std::fs::read_dir("/proc")?.flatten().filter(is_process).count() > 1 {
            last_used = Instant::now();
        }
    }
    Ok(())
}
