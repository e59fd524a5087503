//! `spillway doctor` runs checks. Each says what it found and, if that is a fault, how to fix it.
//!
//! One check is the canary: a pod at home and a pod on the peer, which try logs, the network and home's API.

mod canary;
mod installation;
mod namespaces;
mod peer;
mod plan;
mod side_effects;

use anyhow::{Result, ensure};
use k8s_openapi::apimachinery::pkg::version::Info;
use plan::Finding;
use serde_json::json;

use super::access::Access;
use super::output::{self, Format, Tone};
use super::parsers;
use super::peer::no_such_peer;
use crate::api::ForeignCluster;
use crate::canary::plan::DEFAULT_IMAGE;
use crate::k8s::Cluster;
use crate::k8s::object::MetaExt;

/// Some checks have failed. This error has an exit code of its own.
#[derive(Debug, thiserror::Error)]
#[error("{failures} of the checks failed")]
pub struct Unhealthy {
    failures: usize,
}

#[derive(clap::Args)]
pub struct Options {
    /// Check only this peer [default: all]
    #[arg(value_parser = parsers::peer_name)]
    peer: Option<String>,
    /// The image of the canary pods: any busybox [default: the peer's canaryImage, or busybox:1]
    #[arg(long)]
    image: Option<String>,
    /// Print for a program to read
    #[arg(long, short, value_enum)]
    output: Option<Format>,
}

/// A check has ended with this result, as `-o json` prints it.
#[derive(serde::Serialize)]
struct Check {
    name: String,
    /// The status is the word of a `Tone`.
    status: &'static str,
    message: String,
}

/// Where each check is printed as it ends.
#[derive(Clone, Copy)]
enum Destination {
    StandardOutput,
    StandardError,
    Nowhere,
}

/// A doctor runs the checks, which the other files of this folder define, and keeps their results.
struct Doctor<'a> {
    access: &'a Access,
    api: &'a Cluster,
    home_version: String,
    destination: Destination,
    checks: Vec<Check>,
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let home = access.home().await?;
    let mut peers = home.api.all::<ForeignCluster>().list_as::<ForeignCluster>().await?;
    if let Some(name) = &options.peer {
        peers.retain(|peer| peer.metadata.name() == name);
        ensure!(!peers.is_empty(), no_such_peer(name));
    }
    let destination = if options.output.is_some() { Destination::Nowhere } else { Destination::StandardOutput };
    let mut doctor = Doctor::new(access, &home.api, destination).await?;
    let operator_runs = doctor.check_operator().await?;
    doctor.report("home version", Tone::Warning, plan::version(&doctor.home_version, None))?;
    doctor.check_webhook().await?;
    if operator_runs {
        for peer in &mut peers {
            *peer = doctor.retest(peer).await?;
            let image = options.image.as_deref().or(peer.spec.canary_image.as_deref()).unwrap_or(DEFAULT_IMAGE);
            doctor.check_peer(peer, Some(image)).await?;
        }
    }
    doctor.check_namespaces(&peers).await?;
    doctor.check_side_effects(&peers).await?;
    if peers.is_empty() {
        doctor.warn("peers", "There are none. Add one: spillway peer NAME --peer-context CONTEXT")?;
    }
    if let Some(format) = options.output {
        let results = json!({"healthy": doctor.outcome().is_ok(), "checks": doctor.checks});
        output::print(&format.render(&results)?)?;
    }
    doctor.outcome()
}

/// Runs the checks with which `spillway peer` ends. Without an image, no canary runs.
pub async fn after_peering(access: &Access, api: &Cluster, peer: &ForeignCluster, image: Option<&str>) -> Result<()> {
    let mut doctor = Doctor::new(access, api, Destination::StandardError).await?;
    doctor.check_peer(peer, image).await?;
    doctor.check_side_effects(std::slice::from_ref(peer)).await?;
    doctor.outcome()
}

impl<'a> Doctor<'a> {
    async fn new(access: &'a Access, api: &'a Cluster, destination: Destination) -> Result<Self> {
        let home_version = api.read::<Info>("/version").await?.git_version;
        Ok(Self { access, api, home_version, destination, checks: Vec::new() })
    }

    /// Fails if a check has failed. Warnings do not count.
    fn outcome(&self) -> Result<()> {
        let failures = self.checks.iter().filter(|check| check.status == Tone::Bad.word()).count();
        if failures > 0 { Err(Unhealthy { failures }.into()) } else { Ok(()) }
    }

    fn pass(&mut self, check: &str, message: impl Into<String>) -> Result<()> {
        self.record(check, Tone::Good, message.into())
    }

    fn warn(&mut self, check: &str, message: impl Into<String>) -> Result<()> {
        self.record(check, Tone::Warning, message.into())
    }

    fn fail(&mut self, check: &str, message: impl Into<String>) -> Result<()> {
        self.record(check, Tone::Bad, message.into())
    }

    /// Records a finding, which has the tone `severity` if it is a fault.
    fn report(&mut self, check: &str, severity: Tone, finding: Finding) -> Result<()> {
        match finding {
            Finding::Fine(message) => self.pass(check, message),
            Finding::Fault(message) => self.record(check, severity, message),
        }
    }

    fn record(&mut self, check: &str, tone: Tone, message: String) -> Result<()> {
        let text = format!("{check}: {message}");
        match self.destination {
            Destination::StandardOutput => output::print(&tone.line(&text, output::is_coloured(&std::io::stdout())))?,
            Destination::StandardError => output::say(tone, &text),
            Destination::Nowhere => {}
        }
        self.checks.push(Check { name: check.to_owned(), status: tone.word(), message });
        Ok(())
    }
}
