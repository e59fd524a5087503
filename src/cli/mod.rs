//! The commands, and what they print.

mod access;
mod accounts;
mod address;
#[cfg(target_os = "linux")]
mod daemons;
mod doctor;
mod explain;
mod grant;
mod installed;
mod invite;
mod kubeconfig;
mod notice;
mod offload;
mod output;
mod peer;
mod progress;
mod pull_secrets;
mod revoke;
mod status;
mod staying;
mod suspend;
mod tunnel;
mod ungate;
mod unpeer;
mod volume;
mod workloads;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{api, operator, telemetry};

/// Shows other Kubernetes clusters as nodes of yours.
#[derive(Parser)]
#[command(
    name = "spillway",
    version,
    after_help = "Exit codes: 0 success, 1 failure, 2 wrong usage, 3 timed out, 4 a check failed."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    access: access::Access,
}

#[derive(Subcommand)]
enum Command {
    /// Add a peer, and wait until it shows as a node
    Peer(peer::Options),
    /// Let a namespace's pods run on peers
    Offload(offload::Options),
    /// Show peers and offloaded namespaces
    Status(status::Options),
    /// Say why a pod waits, and what each site lacks
    Explain(explain::Options),
    /// Test the installation with real pods, and say how to fix what fails
    Doctor(doctor::Options),
    /// Bring a namespace's pods home, and remove it from its peers
    Unoffload {
        /// The namespace to bring home [default: the current one]
        #[arg(id = "name", value_name = "NAMESPACE", value_parser = grant::label_of_at_most::<63>)]
        namespace: Option<String>,
    },
    /// Send a peer no new pods, and leave those that are there
    Suspend(suspend::Options),
    /// Undo `suspend`
    Resume(suspend::Options),
    /// List claims by where their data is, or copy one to another site
    #[command(subcommand)]
    Volume(volume::Command),
    /// Drain a peer and remove it
    Unpeer(unpeer::Options),
    /// On a peer: make a scoped account for another cluster and print its invitation, or change, rotate or revoke it
    Invite(invite::Options),
    /// On a peer: list the accounts of other clusters, with their terms and what they use
    Accounts(accounts::Options),
    /// Print shell completions
    Completions { shell: clap_complete::Shell },
    /// Run the operator
    Operator(operator::options::Options),
    /// Turn the webhook off and lift its scheduling gates, as the chart does before it is uninstalled
    Ungate,
    /// Run a tunnel gateway
    #[cfg(target_os = "linux")]
    Gateway(crate::tunnel::gateway::Options),
    /// Run the tunnel's node agent
    #[cfg(target_os = "linux")]
    Agent(crate::tunnel::agent::Options),
    /// Print the CustomResourceDefinitions
    Crds {
        /// Print only the one with this plural name
        #[arg(value_parser = ["foreignclusters", "namespaceoffloadings"])]
        plural: Option<String>,
    },
}

/// Runs the `spillway` command with the arguments of this process.
#[must_use]
pub fn main() -> ExitCode {
    let is_plugin =
        std::env::args_os().next().is_some_and(|program| std::path::Path::new(&program).ends_with("kubectl-spillway"));
    let matches = Arguments::command().bin_name(if is_plugin { "kubectl spillway" } else { "spillway" }).get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    crate::tls::provider().install_default().ok();
    // Two threads: one may be busy, and heartbeats must go on. More would only cost memory.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    match runtime.map_err(anyhow::Error::from).and_then(|runtime| runtime.block_on(run(arguments))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            output::say(output::Tone::Bad, &format!("{error:#}"));
            ExitCode::from(if error.is::<progress::TimedOut>() {
                3
            } else if error.is::<doctor::Unhealthy>() || error.is::<status::NoOperator>() {
                4
            } else {
                1
            })
        }
    }
}

async fn run(Arguments { command, access }: Arguments) -> Result<()> {
    match command {
        Command::Peer(options) => Box::pin(peer::run(&access, options)).await,
        Command::Offload(options) => offload::run(&access, options).await,
        Command::Status(options) => status::run(&access, options).await,
        Command::Explain(options) => explain::run(&access, options).await,
        Command::Volume(command) => volume::run(&access, command).await,
        Command::Ungate => ungate::run(&access).await,
        Command::Doctor(options) => Box::pin(doctor::run(&access, options)).await,
        Command::Unoffload { namespace } => offload::undo(&access, namespace).await,
        Command::Suspend(options) => suspend::run(&access, options, true).await,
        Command::Resume(options) => suspend::run(&access, options, false).await,
        Command::Unpeer(options) => unpeer::run(&access, options).await,
        Command::Invite(options) => Box::pin(invite::run(&access, options)).await,
        Command::Accounts(options) => accounts::run(&access, options).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "spillway", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
        Command::Operator(mut options) => {
            telemetry::logs::install(options.log_format, options.log_level);
            telemetry::logs::exit_on_panic();
            options.namespace.clone_from(&access.operator_namespace);
            Ok(operator::run(options, access.home_config().await?).await?)
        }
        #[cfg(target_os = "linux")]
        Command::Gateway(options) => daemons::gateway(&access, options).await,
        #[cfg(target_os = "linux")]
        Command::Agent(options) => daemons::agent(&access, options).await,
        Command::Crds { plural } => {
            let chosen = api::definitions()
                .into_iter()
                .filter(|definition| plural.as_ref().is_none_or(|plural| *plural == definition.spec.names.plural));
            output::Format::Yaml.print_objects(&chosen.collect::<Vec<_>>())
        }
    }
}
