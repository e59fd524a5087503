//! Spillway shows other Kubernetes clusters as nodes of yours. docs/architecture.md maps the modules.

mod api;
mod cli;
mod engine;
mod kubelet;
mod network;
mod node;
mod operator;
mod peer;
mod peering;
mod placement;
mod plan;
mod pods;
mod reflect;
mod telemetry;
mod tls;

fn main() -> std::process::ExitCode {
    cli::main()
}
