//! `spillway status`.

mod waiting;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::access::Access;
use super::output::{self, Format, Tone, printable};
use crate::api::condition::{self, Cause, READY};
use crate::api::foreign_cluster::ForeignClusterStatus;
use crate::api::offloading::OffloadingStatus;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::k8s::Cluster;
use crate::k8s::object::MetaExt;
use crate::k8s::problems::describe_unreadable;
use crate::k8s::raw::{Projection, Raw};
use crate::k8s::resources::{Quantities, Resources, format_quantity};
use crate::nodes;
use crate::pods::plan::Phase;
use crate::tunnel::plan::LinkReport;

const BAR: usize = 20;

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
struct Report {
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
    let (home, stdout, mut shown) = (access.home().await?, std::io::stdout(), String::new());
    loop {
        let text = match gather(&home.api, options.name.as_deref(), access.namespace.as_deref()).await {
            Ok(report) => options
                .output
                .map_or_else(|| Ok(report.render(output::is_coloured(&stdout))), |format| format.render(&report))?,
            Err(error) if !shown.is_empty() => {
                output::say(Tone::Warning, &format!("{error:#}"));
                shown.clone()
            }
            Err(error) => return Err(error),
        };
        if text != shown {
            let clear = options.watch && options.output.is_none() && stdout.is_terminal();
            output::print(&format!("{}{text}", if clear { "\x1b[H\x1b[2J" } else { "" }))?;
            shown = text;
        }
        if !options.watch {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

async fn gather(api: &Cluster, only_peer: Option<&str>, only: Option<&str>) -> Result<Report> {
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
            report.latency_ms = lease.annotation(keys::LATENCY).and_then(|latency| latency.parse().ok());
            report.tunnel = tunnel_report(&lease, &report.conditions);
            let (mut pods, mut requested) = (BTreeMap::new(), Resources::default());
            for pod in api.all::<Pod>().fields(&format!("spec.nodeName={}", node.metadata.name())).list().await? {
                let phase = Phase::of(&pod);
                *pods.entry(phase.name()).or_default() += 1;
                if !phase.is_final() {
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
    let waiting = waiting::gather(api, |name| namespaces.iter().any(|namespace| namespace.name == name)).await?;
    Ok(Report { peers, namespaces, usage, waiting })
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
    fn render(&self, coloured: bool) -> String {
        let health =
            |ready| if ready { Tone::Good.paint("Ready   ", coloured) } else { Tone::Bad.paint("NotReady", coloured) };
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
            lines.push(format!("{}  {}  {}", peer.name, health(peer.ready), printable(&facts.join("  "))));
            lines.extend(peer.tunnel.as_ref().map(|tunnel| format!("  tunnel {tunnel}")));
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
                problems.into_iter().map(|message| format!("  {}", Tone::Warning.line(message, coloured).trim_end())),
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
                    lines.push(format!(
                        "    {name:width$}  [{:.<BAR$}]  {text}",
                        "#".repeat((percent * BAR).div_ceil(100))
                    ));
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
            let detail = if *ready { format!("on {}", places.join(", ")) } else { printable(message) };
            lines.push(format!(
                "{name:width$}  {}  {:8}  {offloaded_pods} offloaded  {detail}",
                health(*ready),
                printable(strategy)
            ));
        }
        lines.extend(self.usage_lines());
        lines.extend(waiting::render(&self.waiting));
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
            printable(&format!("{peer:peers$}  {namespace:namespaces$}  {}", amounts.collect::<Vec<_>>().join(", ")))
        });
        (!self.usage.is_empty()).then(|| "\nUSAGE".to_owned()).into_iter().chain(rows).collect()
    }
}
