//! Puts a `Host` into the kernel with `ip`, `bridge`, and `nft` or netlink, and notices when someone has undone it.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::netlink;
use super::plan::host::{Host, MARK, Program, Ruleset};
use super::plan::nftables;
use crate::k8s::names::digest_bytes;

pub const AUDIT_PERIOD: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {0}: {1}")]
    Start(&'static str, std::io::Error),
    #[error("{0} failed: {1}")]
    Failed(&'static str, String),
    #[error("the kernel refuses our NAT rules, which need nftables and Linux 5.8 or later: {0}")]
    Rules(std::io::Error),
}

async fn run(program: &'static str, arguments: &[&str], input: &str) -> Result<Vec<u8>, Error> {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().map_err(|error| Error::Start(program, error))?;
    let stdin = child.stdin.take();
    let informer = async move { stdin?.write_all(input.as_bytes()).await.ok() };
    let output = tokio::join!(informer, child.wait_with_output()).1.map_err(|error| Error::Start(program, error))?;
    if output.status.success() {
        Ok(output.stdout)
    } else {
        Err(Error::Failed(program, String::from_utf8_lossy(&output.stderr).trim().to_owned()))
    }
}

async fn batch(program: &'static str, commands: &[String]) -> Result<Vec<u8>, Error> {
    if commands.is_empty() {
        Ok(Vec::new())
    } else {
        run(program, &["-force", "-batch", "-"], &(commands.join("\n") + "\n")).await
    }
}

pub struct Kernel {
    name: String,
    agent_rule: String,
    applied: Option<Host>,
    /// What the kernel showed right after our last change.
    fingerprint: Option<String>,
}

impl Kernel {
    pub fn new(namespace: &str) -> Self {
        Self {
            name: Host::name_for(namespace),
            agent_rule: Host::agent_rule(namespace),
            applied: None,
            fingerprint: None,
        }
    }

    async fn load_rules(&self, ruleset: &Ruleset) -> Result<(), Error> {
        match ruleset {
            Ruleset::Gateway(script) => run("nft", &["-f", "-"], script).await.map(drop),
            Ruleset::Node(table) => netlink::request(&table.replacement(&self.name)).map(drop).map_err(Error::Rules),
        }
    }

    async fn list_rules(&self, ruleset: &Ruleset) -> Result<Vec<u8>, Error> {
        match ruleset {
            Ruleset::Gateway(_) => run("nft", &["list", "table", "ip", &self.name], "").await,
            Ruleset::Node(table) => {
                let mut listed = Vec::new();
                for listing in table.listings(&self.name) {
                    listed.extend(netlink::request(&listing).map_err(Error::Rules)?);
                }
                Ok(listed)
            }
        }
    }

    async fn observe(&self) -> String {
        let Some(applied) = &self.applied else { return String::new() };
        let name = &self.name;
        let questions = [
            format!("route show table all proto {MARK}"),
            format!("neigh show dev {name} nud permanent"),
            format!("rule show pref {MARK}"),
        ];
        let of_device = ["fdb", "show", "dev", name];
        let (routes, entries, rules) =
            tokio::join!(batch("ip", &questions), run("bridge", &of_device, ""), self.list_rules(&applied.ruleset));
        digest_bytes(&[routes, entries, rules].map(Result::unwrap_or_default).concat())
    }

    /// With `audit`, it first looks whether the kernel still has what was applied.
    pub async fn apply(&mut self, wanted: &Host, audit: bool) -> Result<(), Error> {
        let is_new = self.applied.as_ref() != Some(wanted);
        // Looking before each change too keeps a wipe from being taken for the new normal.
        let is_intact =
            self.fingerprint.is_some() && (!(audit || is_new) || self.fingerprint == Some(self.observe().await));
        if is_intact && !is_new {
            return Ok(());
        }
        if !is_intact && self.fingerprint.is_some() {
            tracing::info!("our routes or rules were changed; rebuilding them");
        }
        self.fingerprint = None;
        let earlier = self.applied.replace(wanted.clone()).unwrap_or_default();
        // Rules come first, so that nothing is routed unfiltered.
        if !is_intact || earlier.ruleset != wanted.ruleset {
            self.load_rules(&wanted.ruleset).await?;
        }
        let rewrite_all = !is_intact || earlier.setup != wanted.setup;
        if rewrite_all {
            batch("ip", &wanted.setup).await.ok();
        }
        for (program, name) in [(Program::Bridge, "bridge"), (Program::Ip, "ip")] {
            if batch(name, &wanted.changes(&earlier.entries, rewrite_all, program)).await.is_err() {
                // What we removed may have been gone already; what we add must work.
                batch(name, &wanted.changes(&BTreeMap::new(), true, program)).await?;
            }
        }
        self.fingerprint = Some(self.observe().await);
        Ok(())
    }

    /// Routes and neighbours go with their device.
    pub async fn clear(&mut self) {
        (self.applied, self.fingerprint) = (None, None);
        run("ip", &["link", "del", &self.name], "").await.ok();
        batch("ip", &[format!("rule del {}", self.agent_rule)]).await.ok();
        netlink::request(&nftables::deletion(&self.name)).ok();
    }
}
