//! `spillway status`.

mod operator;
mod waiting;

use std::collections::{BTreeMap, BTreeSet};
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
pub use operator::NoOperator;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::access::Access;
use super::output::{self, Format, Tone, one_line};
use crate::api::condition::{self, Cause, READY};
use crate::api::foreign_cluster::ForeignClusterStatus;
use crate::api::offloading::OffloadingStatus;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::k8s::Cluster;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::k8s::problems::describe_unreadable;
use crate::k8s::raw::{Projection, Raw};
use crate::k8s::resources::{Quantities, Resources, format_quantity};
use crate::nodes;
use crate::peering::unattended;
use crate::pods::plan::Phase;
use crate::tunnel::plan::LinkReport;

const BAR: usize = 20;
const REFRESH: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    /// Show only this peer, and the namespaces that use it [default: all]
    #[arg(value_parser = super::grant::label_of_at_most::<54>)]
    name: Option<String>,
    /// Keep printing as things change
    #[arg(long, short)]
    watch: bool,
    /// Print for a program to read
    #[arg(long, short, value_enum)]
    output: Option<Format>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    /// `None` for someone who may not find out.
    operator_running: Option<bool>,
    /// The accounts that other clusters have on this one.
    accounts: BTreeSet<String>,
    peers: Vec<PeerReport>,
    namespaces: Vec<NamespaceReport>,
    usage: Vec<Usage>,
    waiting: Vec<waiting::Waiting>,
}

/// What the unfinished pods of one namespace request on one peer.
#[derive(Serialize)]
struct Usage {
    peer: String,
    namespace: String,
    requests: Quantities,
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<Quantities>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PeerReport {
    name: String,
    ready: bool,
    suspended: bool,
    version: Option<String>,
    latency_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tunnel: Option<LinkReport>,
    conditions: Vec<Condition>,
    nodes: Vec<NodeReport>,
    /// About the claims whose data only this peer has.
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct NodeReport {
    name: String,
    cordoned: bool,
    pods: BTreeMap<&'static str, usize>,
    resources: Vec<Share>,
}

#[derive(Serialize)]
struct Share {
    name: String,
    requested: String,
    allocatable: String,
    percent: usize,
    /// Both amounts, rounded for a person.
    #[serde(skip)]
    text: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NamespaceReport {
    name: String,
    strategy: String,
    ready: bool,
    message: String,
    offloaded_pods: usize,
    foreign_namespaces: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatedSuspension {
    suspend: bool,
}

#[derive(Default, Deserialize)]
struct StatedStrategy {
    strategy: String,
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let home = match access.home().await {
        Ok(home) => home,
        Err(error) => return Err(point_to_accounts(access, error).await),
    };
    let stdout = std::io::stdout();
    let mut shown = String::new();
    loop {
        let report = match gather(access, &home.api, options.name.as_deref()).await {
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
            None => report.render(output::is_coloured(&stdout)),
        };
        if text != shown {
            let clear = options.watch && options.output.is_none() && stdout.is_terminal();
            output::print(&format!("{}{text}", if clear { "\x1b[H\x1b[2J" } else { "" }))?;
            shown = text;
        }
        if !options.watch {
            anyhow::ensure!(!report.is_out_of_date(), NoOperator(access.operator_namespace.clone()));
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
    }
}

/// A cluster that only lends has no operator, and its admin wants another command.
async fn point_to_accounts(access: &Access, error: anyhow::Error) -> anyhow::Error {
    // An error of the connection itself would only be met again.
    if error.is::<crate::k8s::Error>() {
        return error;
    }
    let Ok(cluster) = access.current().await else { return error };
    let accounts = super::accounts::names(&cluster.api).await.unwrap_or_default();
    if accounts.is_empty() { error } else { anyhow::anyhow!("{error:#}. {}", lending(&accounts)) }
}

fn lending(accounts: &BTreeSet<String>) -> String {
    format!("This cluster lends to {}. For their terms and use, run: spillway accounts", enumerate(accounts))
}

async fn gather(access: &Access, api: &Cluster, only_peer: Option<&str>) -> Result<Report> {
    let only = access.namespace.as_deref();
    let operator_running = operator::is_running(api, &access.operator_namespace).await?;
    let is_out_of_date = operator_running == Some(false);
    // When the operator stopped is not known, and a time that moved would have --watch print for ever.
    let since = jiff::Timestamp::UNIX_EPOCH;
    let mut silent = Vec::new();
    let nodes = api.all::<Node>().labels(keys::PEER).list().await?;
    let (mut peers, mut pods_by_namespace) = (Vec::new(), BTreeMap::<String, usize>::new());
    // Someone who may not read claims still gets the rest.
    let volumes = super::volume::list::gather(api, only).await.unwrap_or_default();
    let mut used = BTreeMap::<_, Resources>::new();
    let mut listed = api.all::<ForeignCluster>().list_raw().await?;
    if let Some(name) = only_peer {
        listed.retain(|peer| peer.metadata.name() == name);
        anyhow::ensure!(!listed.is_empty(), "there is no peer {name}; `spillway status` lists them");
    }
    for peer in listed {
        let name = peer.metadata.name().to_owned();
        let (StatedSuspension { suspend }, mut status): (_, ForeignClusterStatus) =
            peer.spec_and_status().unwrap_or_default();
        mark_if_unreadable::<ForeignCluster>(&peer, &mut status.conditions);
        if is_out_of_date {
            status.conditions.clear();
            unattended::mark(&mut status.conditions, &unattended::stopped(), None, since);
        }
        let mut report = PeerReport {
            ready: condition::holds(&status.conditions, READY),
            suspended: suspend,
            version: status.version,
            latency_ms: None,
            tunnel: None,
            conditions: status.conditions,
            nodes: Vec::new(),
            warnings: volumes.iter().filter_map(|volume| volume.warning(&name)).collect(),
            name,
        };
        for node in nodes.iter().filter(|node| nodes::plan::peer_of(node) == Some(&report.name)) {
            let lease =
                api.namespaced::<Lease>("kube-node-lease").metadata(node.metadata.name()).await?.unwrap_or_default();
            let latency = lease.annotation(keys::LATENCY).filter(|_| !is_out_of_date);
            report.latency_ms = latency.and_then(|latency| latency.parse().ok());
            report.tunnel = tunnel_report(&lease, &report.conditions);
            let (mut pods, mut requested) = (BTreeMap::new(), Resources::default());
            for pod in api.all::<Pod>().fields(&format!("spec.nodeName={}", node.metadata.name())).list().await? {
                let phase = Phase::of(&pod);
                *pods.entry(phase.name()).or_default() += 1;
                if !phase.is_final() {
                    if waiting::is_on_silent_peer(&pod) && only.is_none_or(|only| only == pod.metadata.namespace()) {
                        silent.push(pod.clone());
                    }
                    let own = Resources::requested_by(&pod.spec.unwrap_or_default());
                    requested.add(&own);
                    used.entry((report.name.clone(), pod.metadata.namespace().to_owned())).or_default().add(&own);
                    *pods_by_namespace.entry(pod.metadata.namespace().to_owned()).or_default() += 1;
                }
            }
            report.nodes.push(NodeReport {
                cordoned: nodes::plan::is_cordoned(node),
                name: node.metadata.name().to_owned(),
                pods,
                resources: shares(
                    &Resources::parse(node.status.iter().flat_map(|status| &status.allocatable)),
                    &requested,
                ),
            });
        }
        peers.push(report);
    }
    let offloadings = only
        .map_or_else(|| api.all::<NamespaceOffloading>(), |namespace| api.namespaced::<NamespaceOffloading>(namespace));
    let offloadings = offloadings.list_raw().await?;
    let usage = usage(used, &offloadings, only);
    let namespaces = offloadings.into_iter().map(|offloading| {
        // Each part is read by itself, since the other may be what this version cannot read.
        let (StatedStrategy { strategy }, IgnoredAny) = offloading.spec_and_status().unwrap_or_default();
        let (IgnoredAny, mut status) = offloading.spec_and_status::<_, OffloadingStatus>().unwrap_or_default();
        let name = offloading.metadata.namespace().to_owned();
        mark_if_unreadable::<NamespaceOffloading>(&offloading, &mut status.conditions);
        if is_out_of_date {
            unattended::mark(&mut status.conditions, &unattended::stopped(), None, since);
        }
        NamespaceReport {
            strategy,
            ready: condition::holds(&status.conditions, READY),
            message: condition::find(&status.conditions, READY).map(|ready| ready.message.clone()).unwrap_or_default(),
            offloaded_pods: pods_by_namespace.get(&name).copied().unwrap_or(0),
            foreign_namespaces: status
                .peers
                .into_iter()
                .filter_map(|peer_status| Some((peer_status.name, peer_status.foreign_namespace?)))
                .collect(),
            name,
        }
    });
    let uses_peer =
        |namespace: &NamespaceReport| only_peer.is_none_or(|peer| namespace.foreign_namespaces.contains_key(peer));
    let namespaces: Vec<_> = namespaces.filter(uses_peer).collect();
    let mut waiting = waiting::on_silent_peers(&silent);
    waiting.extend(waiting::gather(api, |name| namespaces.iter().any(|namespace| namespace.name == name)).await?);
    let accounts = super::accounts::names(api).await.unwrap_or_default();
    Ok(Report { operator_running, accounts, peers, namespaces, usage, waiting })
}

fn usage(used: BTreeMap<(String, String), Resources>, offloadings: &[Raw], only: Option<&str>) -> Vec<Usage> {
    let row = |((peer, namespace), requests): ((String, String), Resources)| {
        let offloading = offloadings.iter().find(|offloading| offloading.metadata.namespace() == namespace);
        let limits =
            offloading.and_then(|offloading| NamespaceOffloading::read(offloading).ok()?.spec.limits.remove(&peer));
        Usage { peer, namespace, requests: requests.to_quantities(), limits }
    };
    used.into_iter().filter(|((_, namespace), _)| only.is_none_or(|only| only == namespace)).map(row).collect()
}

/// The operator says the same, but it may be down or of another version.
fn mark_if_unreadable<K: Projection + kube::Resource<DynamicType = ()>>(object: &Raw, conditions: &mut Vec<Condition>) {
    if let Err(why) = K::read(object) {
        let cause =
            Cause::new(Reason::ObjectUnreadable, describe_unreadable(&K::kind(&()), &object.metadata.key(), &why));
        condition::set(conditions, READY, &Err(cause), None, jiff::Timestamp::now());
    }
}

/// The tunnel's state as of a virtual node's last heartbeat. The conditions are written at once, so they may have outdated it.
pub fn tunnel_report(lease: &ObjectMeta, conditions: &[Condition]) -> Option<LinkReport> {
    let report: LinkReport = serde_json::from_str(lease.annotation(keys::TUNNEL)?).ok()?;
    report.agrees_with(&condition::find(conditions, condition::NETWORK_READY)?.reason).then_some(report)
}

fn shares(allocatable: &Resources, requested: &Resources) -> Vec<Share> {
    let exact = |name: &str, millis: i128| {
        if name == "cpu" { (millis as f64 / 1000.0).to_string() } else { format_quantity(name, millis) }
    };
    let rounded = |name: &str, millis: i128| match name {
        "memory" | "ephemeral-storage" => format!("{:.1}Gi", millis as f64 / 1000.0 / f64::from(1 << 30)),
        _ => exact(name, millis),
    };
    // A resource that the peer has taken back still shows while pods ask for it.
    let mut named = requested.clone().percent(0);
    named.add(allocatable);
    let shown = named.iter().filter(|(name, _)| {
        matches!(*name, "cpu" | "memory" | "pods") || requested.get(name) > 0 || name.contains('/')
    });
    let share = |(name, amount): (&str, i128)| Share {
        name: name.to_owned(),
        requested: exact(name, requested.get(name)),
        allocatable: exact(name, amount),
        text: format!("{} of {}", rounded(name, requested.get(name)), rounded(name, amount)),
        percent: (requested.get(name) * 100 / amount.max(1)).min(100) as usize,
    };
    shown.map(share).collect()
}

impl Report {
    fn is_out_of_date(&self) -> bool {
        self.operator_running == Some(false)
    }

    fn render(&self, coloured: bool) -> String {
        let health = |ready| match ready {
            _ if self.is_out_of_date() => Tone::Bad.paint("Unknown ", coloured),
            true => Tone::Good.paint("Ready   ", coloured),
            false => Tone::Bad.paint("NotReady", coloured),
        };
        let mut lines = vec!["PEERS".to_owned()];
        lines.extend(
            self.peers.is_empty().then(|| "None. Add one: spillway peer NAME --peer-context CONTEXT".to_owned()),
        );
        for peer in &self.peers {
            let network = condition::find(&peer.conditions, condition::NETWORK_READY)
                .map(|network| format!("network {}", network.reason));
            let facts: Vec<_> = [
                peer.suspended.then(|| "suspended".to_owned()),
                peer.version.clone(),
                peer.latency_ms.map(|latency| format!("{latency} ms")),
                network,
            ]
            .into_iter()
            .flatten()
            .collect();
            lines.push(format!("{}  {}  {}", peer.name, health(peer.ready), one_line(&facts.join("  "))));
            lines.extend(peer.tunnel.as_ref().map(|tunnel| one_line(&format!("  tunnel {tunnel}"))));
            let mut problems: Vec<_> = peer
                .conditions
                .iter()
                .filter(|condition| condition.status != "True")
                .map(|condition| &condition.message)
                .collect();
            problems.extend(&peer.warnings);
            let mut said = std::collections::HashSet::new();
            problems.retain(|message| said.insert(*message));
            lines.extend(
                problems
                    .into_iter()
                    .map(|message| format!("  {}", Tone::Warning.line(&one_line(message), coloured).trim_end())),
            );
            for node in &peer.nodes {
                let counts: Vec<_> = node.pods.iter().map(|(phase, count)| format!("{count} {phase}")).collect();
                lines.push(format!(
                    "  {}{}: {}",
                    node.name,
                    if node.cordoned { " (cordoned)" } else { "" },
                    if counts.is_empty() { "no pods".to_owned() } else { counts.join(", ") }
                ));
                let width = node.resources.iter().map(|share| share.name.len()).max().unwrap_or(0);
                for Share { name, text, percent, .. } in &node.resources {
                    let bar = "#".repeat((percent * BAR).div_ceil(100));
                    lines.push(one_line(&format!("    {name:width$}  [{bar:.<BAR$}]  {text}")));
                }
            }
        }
        lines.push("\nNAMESPACES".to_owned());
        lines.extend(self.namespaces.is_empty().then(|| "None. Add one: spillway offload NAMESPACE".to_owned()));
        let width = self.namespaces.iter().map(|namespace| namespace.name.len()).max().unwrap_or(0);
        for NamespaceReport { name, strategy, ready, message, offloaded_pods, foreign_namespaces } in &self.namespaces {
            let places: Vec<_> = foreign_namespaces
                .iter()
                .map(|(peer, foreign)| if foreign == name { peer.clone() } else { format!("{peer} (as {foreign})") })
                .collect();
            let detail = if *ready { format!("on {}", places.join(", ")) } else { message.clone() };
            lines.push(format!(
                "{name:width$}  {}  {:8}  {offloaded_pods} offloaded  {}",
                health(*ready),
                one_line(strategy),
                one_line(&detail)
            ));
        }
        lines.extend(self.usage_lines());
        lines.extend(waiting::render(&self.waiting));
        if !self.accounts.is_empty() {
            lines.push(format!("\n{}", lending(&self.accounts)));
        }
        lines.join("\n") + "\n"
    }

    fn usage_lines(&self) -> Vec<String> {
        let width = |column: fn(&Usage) -> &String| self.usage.iter().map(|row| column(row).len()).max().unwrap_or(0);
        let (peers, namespaces) = (width(|row| &row.peer), width(|row| &row.namespace));
        let rows = self.usage.iter().map(|Usage { peer, namespace, requests, limits }| {
            let amounts = requests.iter().map(|(name, amount)| {
                let limit = limits.as_ref().and_then(|limits| limits.get(name)).map(|limit| format!(" of {}", limit.0));
                format!("{name} {}{}", amount.0, limit.unwrap_or_default())
            });
            one_line(&format!("{peer:peers$}  {namespace:namespaces$}  {}", amounts.collect::<Vec<_>>().join(", ")))
        });
        (!self.usage.is_empty()).then(|| "\nUSAGE".to_owned()).into_iter().chain(rows).collect()
    }
}
