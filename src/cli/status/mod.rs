//! `spillway status` shows the peers, the offloaded namespaces, and the pods and groups that wait.

mod gather;
mod operator;
mod render;
mod report;
mod waiting;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
pub use gather::tunnel_report;
pub use operator::NoOperator;

use super::access::Access;
use super::output::{self, Format, Tone};
use super::parsers;

const REFRESH: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Options {
    /// Show only this peer, and the namespaces that use it [default: all]
    #[arg(value_parser = parsers::peer_name)]
    name: Option<String>,
    /// Keep printing as things change
    #[arg(long, short)]
    watch: bool,
    /// Print for a program to read
    #[arg(long, short, value_enum)]
    output: Option<Format>,
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let home = match access.home().await {
        Ok(home) => home,
        Err(error) => return Err(point_to_accounts(access, error).await),
    };
    let stdout = std::io::stdout();
    let mut shown = String::new();
    loop {
        let report = match gather::gather(access, &home.api, options.name.as_deref()).await {
            Ok(report) => report,
            Err(error) if shown.is_empty() => return Err(error),
            Err(error) => {
                output::say(Tone::Warning, &format!("{error:#}"));
                tokio::time::sleep(REFRESH).await;
                continue;
            }
        };
        let text = match options.output {
            Some(format) => format.render(&report)?,
            None => render::render(&report, output::is_coloured(&stdout)),
        };
        if text != shown {
            let redraws = options.watch && options.output.is_none() && stdout.is_terminal();
            let prefix = if redraws { CLEAR_SCREEN } else { "" };
            output::print(&format!("{prefix}{text}"))?;
            shown = text;
        }
        if !options.watch {
            anyhow::ensure!(!report.is_out_of_date(), NoOperator { namespace: access.operator_namespace.clone() });
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
    }
}

/// A cluster that is only a peer has no operator. If it has accounts, the error also names `spillway accounts`.
async fn point_to_accounts(access: &Access, error: anyhow::Error) -> anyhow::Error {
    // An error of the connection itself would only be met again.
    if error.is::<crate::k8s::Error>() {
        return error;
    }
    let Ok(cluster) = access.current().await else { return error };
    let accounts = super::accounts::names(&cluster.api).await.unwrap_or_default();
    if accounts.is_empty() { error } else { anyhow::anyhow!("{error:#}. {}", render::lending(&accounts)) }
}
