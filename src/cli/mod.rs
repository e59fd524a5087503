//! The commands, and what they print.

mod access;
mod output;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::{api, operator, telemetry};

/// Shows other Kubernetes clusters as nodes of yours.
#[derive(Parser)]
#[command(name = "spillway", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    access: access::Access,
}

#[derive(Subcommand)]
enum Command {
    /// Run the operator
    Operator(operator::options::Options),
    /// Print the CustomResourceDefinitions
    Crds {
        /// Print only the one with this plural name
        #[arg(value_parser = ["foreignclusters", "namespaceoffloadings"])]
        plural: Option<String>,
    },
}

pub fn main() -> ExitCode {
    let arguments = Arguments::parse();
    crate::tls::provider().install_default().ok();
    // Two threads: one may be busy, and heartbeats must go on. More would only cost memory.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    match runtime.map_err(anyhow::Error::from).and_then(|runtime| runtime.block_on(run(arguments))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(Arguments { command, access }: Arguments) -> Result<()> {
    match command {
        Command::Operator(mut options) => {
            telemetry::logs::install(options.log_format, options.log_level);
            options.namespace.clone_from(&access.operator_namespace);
            Ok(operator::run(options, access.config().await?).await?)
        }
        Command::Crds { plural } => {
            let chosen = api::definitions()
                .into_iter()
                .filter(|definition| plural.as_ref().is_none_or(|plural| *plural == definition.spec.names.plural));
            output::print_yaml(&chosen.map(|definition| serde_json::json!(definition)).collect::<Vec<_>>())
        }
    }
}
