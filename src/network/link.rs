//! The operator's part of a tunnel: chooses the layout, orders the link from home's gateway, and follows its health.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use ipnet::Ipv4Net;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Secret, Service};
use serde_json::json;

use super::Context;
use super::plan::Addressing;
use crate::account::credential::DEFAULT_KEY;
use crate::api::condition::{self, Cause};
use crate::api::foreign_cluster::NetworkMode;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, keys};
use crate::cluster::{Config, Home};
use crate::k8s::object::{Key, MetaExt, StringMap, labelled, string_map};
use crate::k8s::{Cluster, Error, Failure, Side};
use crate::namespaces::plan::Eligibility;
use crate::ownership::plan::{is_owned_by, seal};
use crate::ownership::{Hint, converge};
use crate::pods::plan::record::may_run;
use crate::telemetry::metrics::METRICS;
use crate::tunnel;
use crate::tunnel::plan::aliases::{self, HOME_POOLS, Space};
use crate::tunnel::plan::manifests::TunnelTerms;
use crate::tunnel::plan::{GATEWAY, HOME_NAMESPACE, LINK_KEY, Layout, LinkOrder, LinkReport, STATUS_PORT, Transport};

const PERIOD: Duration = Duration::from_millis(500);
/// Long enough for a link to change transport without every endpoint being withdrawn.
const TOLERANCE: Duration = Duration::from_secs(5);

fn stored_layout(resource: &ForeignCluster) -> Option<Layout> {
    Layout::from_status(resource.status.as_ref()?.tunnel.as_ref()?)
}

fn labels(peer: &str) -> StringMap {
    string_map([(keys::PEER, peer)])
}

/// Returns once the spec no longer asks for a tunnel.
pub(super) async fn run(cx: &Context) {
    let (peer, latest) = (&cx.peer, cx.peer.latest());
    let stored =
        latest.status.as_ref().and_then(|status| condition::find(&status.conditions, condition::NETWORK_READY));
    let mut worked =
        stored.is_some_and(|ready| ready.status == "True" && ready.reason.starts_with("Tunnel")).then(Instant::now);
    let mut watcher = Watcher { cx, gateway: None, last: LinkReport::default() };
    while let Some(config) = Some(peer.config()).filter(|config| config.spec().network.mode == NetworkMode::Tunnel) {
        let layout = lay_out(cx, &config);
        let transport = match &layout {
            Ok(layout) => watcher.check(layout).await,
            Err(cause) => Err(cause.clone()),
        };
        worked = transport.is_ok().then(Instant::now).or(worked);
        let pause = if transport.is_ok() { 2 * PERIOD } else { PERIOD };
        if transport.is_ok() || worked.is_none_or(|worked| worked.elapsed() > TOLERANCE) {
            let home_ranges = aliases::ranges(&config.spec().network.home_pod_ranges, &cx.discovered().0);
            let addressing = Addressing::through_tunnel(home_ranges, layout.ok(), transport.is_ok());
            let status = transport.map(|transport| {
                let way = match transport {
                    Transport::Udp => "over UDP",
                    Transport::ApiServer => "through the peer's API server. It moves to UDP by itself if either gateway's node port becomes reachable",
                };
                Cause::new(transport.reason(), format!("Full-size probes cross the tunnel, {way}."))
            });
            cx.publish(addressing, status, &config);
        }
        tokio::time::sleep(pause).await;
    }
}

fn singles(addresses: impl IntoIterator<Item = IpAddr>) -> Vec<Ipv4Net> {
    aliases::only_v4(&addresses.into_iter().map(ipnet::IpNet::from).collect::<Vec<_>>())
}

/// All that home uses, and the peer's nodes, which the tunnel itself must be able to reach.
fn in_use_at_home(Context { home, peer_nodes, .. }: &Context, home_ranges: &[Ipv4Net]) -> Vec<Ipv4Net> {
    let nodes =
        home.nodes.select(|_, node| node.as_virtual().is_none().then(|| node.summary().addresses.clone())).concat();
    let api = home.api_service().as_ref().map(crate::reflection::plan::generated::addresses_of).unwrap_or_default();
    let services = home.api_service().as_ref().and_then(aliases::service_range);
    let theirs = peer_nodes.nodes.select(|_, node| Some(node.addresses.clone())).concat();
    [singles(nodes.into_iter().chain(api).chain(theirs)), home_ranges.to_vec(), services.into_iter().collect()].concat()
}

fn lay_out(cx: &Context, config: &Config) -> Result<Layout, Cause> {
    let Context { home, peer, peer_nodes, .. } = cx;
    let terms: TunnelTerms = peer.terms().and_then(|terms| terms.tunnel).ok_or_else(|| {
        Cause::new(Reason::NoPeerGateway, "The peer has no gateway for this account. Run `spillway peer` with --peer-context and --network tunnel, or ask for an invitation made with --network tunnel.")
    })?;
    let (network, (at_home, abroad), latest) = (&config.spec().network, cx.discovered(), peer.latest());
    let (home_ranges, peer_ranges) =
        (aliases::ranges(&network.home_pod_ranges, &at_home), aliases::ranges(&network.foreign_pod_ranges, &abroad));
    if home_ranges.is_empty() || peer_ranges.is_empty() {
        return Err(Cause::new(
            Reason::RangesUnknown,
            "The tunnel needs both clusters' IPv4 pod ranges, and nodes have no podCIDR. Run `spillway peer` with --home-pod-ranges and --peer-pod-ranges, or set spec.network.homePodRanges and foreignPodRanges.",
        ));
    }
    // If two peers chose a prefix at the same moment, the elder keeps it.
    let seniority =
        |resource: &ForeignCluster| (resource.metadata.creation_timestamp.clone(), resource.metadata.name.clone());
    let others = home.foreign_clusters.select(|key, other| {
        Some((seniority(other) < seniority(&latest), stored_layout(other).filter(|_| key.name != peer.name)?.peer))
    });
    let prefixes_of = |elder: bool| {
        others
            .iter()
            .filter(|(is_elder, _)| *is_elder == elder)
            .flat_map(|(_, side)| side.prefixes())
            .collect::<Vec<_>>()
    };
    let earlier = peer
        .state
        .borrow()
        .addressing
        .as_ref()
        .and_then(|addressing| addressing.layout.clone())
        .or_else(|| stored_layout(&latest));
    let no_room = |range| {
        Cause::new(
            Reason::NoRoomForAliases,
            format!(
                "No free prefix is left for {range}. State smaller ranges in spec.network, or have the peer's admin allow more with --home-prefixes."
            ),
        )
    };

    let known = [in_use_at_home(cx, &home_ranges), prefixes_of(true)].concat();
    let welcomes = |range: &Ipv4Net| !network.foreign_pod_ranges.is_empty() || aliases::is_private(*range);
    let at_home = Space { pools: &HOME_POOLS, known: &known, promised: &prefixes_of(false), welcomes: &welcomes };
    let peer_side =
        aliases::place(&peer_ranges, &at_home, earlier.as_ref().map(|layout| &layout.peer)).map_err(no_room)?;

    // Other peers' pods reach this peer through home, under the addresses that they have at home.
    let exported: Vec<_> = home_ranges
        .iter()
        .copied()
        .chain(others.iter().flat_map(|(_, side)| &side.ranges).map(|range| range.alias))
        .collect();
    let known =
        [peer_ranges, singles(peer_nodes.nodes.select(|_, node| Some(node.addresses.clone())).concat())].concat();
    let abroad = Space {
        pools: &terms.pools,
        known: &known,
        promised: &[],
        welcomes: &|range| terms.real_ranges.iter().any(|allowed| allowed.contains(range)),
    };
    let earlier = earlier.as_ref().map(|layout| &layout.home);
    let home_side = aliases::place(&exported, &abroad, earlier)
        .or_else(|_| aliases::place(&home_ranges, &abroad, earlier))
        .map_err(no_room)?;
    Ok(Layout { home: home_side, peer: peer_side })
}

struct Watcher<'a> {
    cx: &'a Context,
    gateway: Option<(String, Cluster)>,
    last: LinkReport,
}

impl Watcher<'_> {
    async fn check(&mut self, layout: &Layout) -> Result<Transport, Cause> {
        let service = self.cx.home.sources.object::<Service>(&Key::new(HOME_NAMESPACE, GATEWAY));
        let address = service.and_then(|service| service.spec?.cluster_ip).ok_or_else(|| {
            Cause::new(
                Reason::NoHomeGateway,
                "Home has no gateway. Set the chart's tunnel.enabled, or run `spillway peer` with --network tunnel.",
            )
        })?;
        if let Err(error) = self.order(layout).await {
            error.count(&self.cx.peer.name);
        }
        let report = self.ask(&address).await;
        let report = report.unwrap_or_else(|_| LinkReport {
            trouble: Some(format!(
                "home's gateway does not serve this peer yet; see kubectl -n {HOME_NAMESPACE} get pods"
            )),
            ..LinkReport::default()
        });
        self.measure(&report);
        let why = report.trouble.as_deref().unwrap_or("no probe comes back");
        report.transport.ok_or_else(|| {
            Cause::new(Reason::TunnelDown, format!("The tunnel is down, so no pod address is published across: {why}."))
        })
    }

    async fn order(&self, layout: &Layout) -> Result<(), Error> {
        let Context { home, peer, home_api, home_pods, bindings, connection, .. } = self.cx;
        // The peer's teardown is about to remove the order.
        if peer.config().is_leaving() && bindings.remaining().is_empty() {
            return Ok(());
        }
        // Until home's pods are known, the order that stands is kept.
        if !home_pods.is_listed("") {
            return Ok(());
        }
        let Some((credential, terms)) = connection.credential.lock().clone().zip(peer.terms()) else { return Ok(()) };
        let key = Key::new(HOME_NAMESPACE, tunnel::plan::link_secret(&peer.name));
        // Only home's own objects count, so that a restart closes nothing and the peer opens nothing.
        let is_open = |name: &String| {
            let is_recorded =
                home.offloading(name).is_some_and(|offloading| offloading.foreign_namespace(&peer.name).is_some());
            let has_pods =
                || home_pods.any(name, |pod| !pod.phase.is_final() && may_run(&pod.object.open(), Timestamp::now()));
            (is_recorded && matches!(bindings.eligibility(name), Eligibility::Granted(_))) || has_pods()
        };
        let mut namespaces: Vec<_> = home.offloaded_namespaces().into_iter().filter(is_open).collect();
        namespaces.sort();
        namespaces.dedup();
        let order = LinkOrder {
            peer: peer.name.clone(),
            gateway_namespace: tunnel::plan::peer_namespace(&terms.account),
            layout: layout.clone(),
            namespaces,
        };
        let data = [(LINK_KEY, json!(order).to_string()), (DEFAULT_KEY, credential.to_kubeconfig().to_string())];
        let metadata = labelled(&key.name, string_map([(keys::PEER, &peer.name), (keys::SOURCE_UID, &peer.uid)]));
        let (secret, secrets) = (seal(crate::account::credential::secret(metadata, data)), home.sources.of::<Secret>());
        if secrets.get(&key).is_none_or(|stored| stored.meta.digest() != secret.metadata.annotation(keys::DIGEST)) {
            let synced =
                converge(&home_api.namespaced(HOME_NAMESPACE), &labels(&peer.name), &secret, Hint::Unknown).await?;
            secrets.note("", synced.current());
        }
        Ok(())
    }

    /// The gateway is asked directly, so that a dead gateway counts as a dead tunnel and nothing is written at rest.
    async fn ask(&mut self, address: &str) -> Result<LinkReport, Error> {
        if self.gateway.as_ref().is_none_or(|(known, _)| known != address) {
            let mut config = kube::Config::new(
                format!("http://{address}:{STATUS_PORT}").parse().map_err(|_| Failure::Malformed("address".into()))?,
            );
            config.accept_invalid_certs = true;
            self.gateway = Some((
                address.to_owned(),
                Cluster::connect(Side::Gateway, &config)?.for_peer(&self.cx.peer.name).within(4 * PERIOD),
            ));
        }
        let (_, gateway) = self.gateway.as_ref().ok_or(Failure::Credential)?;
        gateway.read(&format!("/links/{}", self.cx.peer.name)).await
    }

    fn measure(&mut self, report: &LinkReport) {
        let (name, last) = (self.cx.peer.name.as_str(), &self.last);
        for (direction, now, before) in
            [("sent", report.sent_bytes, last.sent_bytes), ("received", report.received_bytes, last.received_bytes)]
        {
            // A new gateway counts from zero.
            METRICS.tunnel_bytes.with_label_values(&[name, direction]).inc_by(if report.transport.is_some() {
                now.checked_sub(before).unwrap_or(now)
            } else {
                0
            });
        }
        for transport in [Transport::Udp, Transport::ApiServer] {
            METRICS
                .tunnel_transport
                .with_label_values(&[name, transport.name()])
                .set((report.transport == Some(transport)).into());
        }
        METRICS
            .tunnel_round_trip
            .with_label_values(&[name])
            .set(report.round_trip_ms.map_or(f64::NAN, |milliseconds| milliseconds / 1000.0));
        METRICS
            .tunnel_handshake_age
            .with_label_values(&[name])
            .set(report.handshake_age_seconds.map_or(f64::NAN, |seconds| seconds as f64));
        if report.transport.is_some() {
            self.last = report.clone();
        }
        *self.cx.tunnel.lock() = Some(report.clone());
    }
}

/// Has home's gateway drop the link, if there is one.
pub async fn cancel(home: &Home, home_api: &Cluster, peer: &str) -> Result<(), Error> {
    let (secrets, name) = (home_api.namespaced::<Secret>(HOME_NAMESPACE), tunnel::plan::link_secret(peer));
    if home.sources.of::<Secret>().get(&Key::new(HOME_NAMESPACE, &name)).is_some() {
        secrets
            .delete_if(&name, "the peer no longer uses the tunnel", |order| is_owned_by(order, &labels(peer)))
            .await?;
    }
    Ok(())
}
