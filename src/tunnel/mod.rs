//! The tunnel's two daemons: a gateway on each cluster, and an agent on each node.

#[cfg(target_os = "linux")]
pub mod agent;
#[cfg(target_os = "linux")]
pub mod gateway;
#[cfg(target_os = "linux")]
mod kernel;
#[cfg(target_os = "linux")]
mod netlink;
pub mod plan;
