//! Spillway shows other Kubernetes clusters as nodes of yours. docs/architecture.md maps the modules.

mod account;
mod api;
mod cli;
mod cluster;
#[cfg(test)]
mod fixtures;
mod k8s;
mod kubelet;
mod namespaces;
mod network;
mod nodes;
mod operator;
mod ownership;
mod peering;
mod placement;
mod pods;
mod reflection;
mod storage;
mod telemetry;
mod tls;
mod tokens;
mod tunnel;

fn main() -> std::process::ExitCode {
    cli::main()
}
