//! The gateway: one at home for all peers, and one on each peer for each home. Each has a *standby*, a second pod that
//! waits to take over.
//!
//! A gateway's WireGuard key is made at start and never stored. Home's gateway opens a port-forward to the peer's, over
//! which they exchange public keys and home sends the layout. That port-forward, the *relay*, also carries the packets
//! whenever UDP does not work.
//!
//! A *link* is the tunnel between home and one peer, and its *layout* gives the addresses under which each cluster's
//! pods show in the other. A *greeting* is the first message that each gateway sends over the port-forward.

mod batches;
mod dialler;
mod election;
mod endpoints;
mod handover;
mod heartbeat;
mod inventory;
mod link;
mod listener;
mod port_forward;
mod relay;
mod routing;
mod udp;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gotatun::noise::index_table::IndexTable;
use gotatun::noise::rate_limiter::RateLimiter;
use gotatun::x25519::{PublicKey, StaticSecret};
use http::StatusCode;
use ipnet::Ipv4Net;
use link::Link;
use parking_lot::RwLock;
use tokio::net::UdpSocket;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::plan::{Greeting, HEARTBEAT_PORT, RELAY_PORT, STATUS_PORT};
use crate::k8s::{Cluster, server};
use crate::telemetry::metrics::METRICS;

const HANDSHAKES_PER_SECOND: u64 = 100;
/// A peer's gateway is Ready after this long even without home, so that home cannot hold up the peer's drains.
const GREETING_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Turn on IP forwarding in this network namespace, and exit
    #[arg(long)]
    pub enable_forwarding: bool,
    /// On a peer: the scoped account whose pods home may reach
    #[arg(long)]
    account: Option<String>,
    /// On a peer: a prefix that home may claim; may be repeated
    #[arg(long, value_name = "CIDR", requires = "account")]
    claimable: Vec<Ipv4Net>,
    /// This pod's address
    #[arg(long, env = "POD_IP", required_unless_present = "enable_forwarding")]
    address: Option<Ipv4Addr>,
    /// This pod's name
    #[arg(long, env = "POD_NAME", default_value = "")]
    pod: String,
    /// This pod's node
    #[arg(long, env = "NODE_NAME", default_value = "")]
    node: String,
}

/// What a gateway's tasks share.
struct Gateway {
    options: Options,
    /// The cluster that this gateway runs in.
    api: Cluster,
    namespace: String,
    key: StaticSecret,
    /// Keeps the numbers of all links' WireGuard sessions apart.
    indices: IndexTable,
    /// Limits the rate of handshakes.
    limiter: Arc<RateLimiter>,
    socket: udp::Socket,
    /// The links by the name of the other cluster. A peer's gateway has one, named `home`.
    links: RwLock<BTreeMap<String, Arc<Link>>>,
    /// The addresses at which the other cluster may find our UDP port.
    endpoints: watch::Sender<Vec<SocketAddr>>,
    /// Notified when the routes and rules may have to change.
    changed: Notify,
    /// Whether `links` is complete: at home once the operator's Secrets for them are listed, and on a peer once home
    /// has greeted.
    knows_links: AtomicBool,
    /// Whether the kernel has had its routes and rules, so that this gateway could take over.
    can_take_over: watch::Sender<bool>,
    /// Whether the agents send their traffic to this gateway, and not to the other one in this cluster.
    is_active: watch::Sender<bool>,
    active_since: RwLock<Option<jiff::Timestamp>>,
    /// The pod is being stopped.
    is_leaving: AtomicBool,
    /// Notified once the successor has been given our open connections.
    handed_over: Notify,
}

pub fn enable_forwarding() -> std::io::Result<()> {
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    // The gateway's own rules check sources; the kernel's check does not know our policy routing.
    std::fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "0")?;
    std::fs::write("/proc/sys/net/ipv4/conf/default/rp_filter", "0")
}

/// Runs until `stop` is ready and the standby has taken over. Fails if it cannot start, or if one of its tasks ends.
pub async fn run(
    options: Options,
    api: Cluster,
    namespace: &str,
    stop: impl Future<Output = ()>,
) -> std::io::Result<()> {
    let gateway = Arc::new(Gateway::new(options, api, namespace).await?);
    let mut tasks = JoinSet::new();
    tasks.spawn(udp::receive(gateway.clone()));
    tasks.spawn(routing::run(gateway.clone()));
    tasks.spawn(handover::run(gateway.clone()));
    tasks.spawn(heartbeat::answer(gateway.clone(), UdpSocket::bind((Ipv4Addr::UNSPECIFIED, HEARTBEAT_PORT)).await?));
    tasks.spawn(serve_status(gateway.clone()));
    if gateway.is_at_home() {
        tasks.spawn(dialler::run(gateway.clone()));
    } else {
        let relay_listener = server::listen(Ipv4Addr::LOCALHOST.into(), RELAY_PORT).await?;
        tasks.spawn(listener::run(gateway.clone(), relay_listener));
    }
    tokio::select! {
        _ = tasks.join_next() => return Err(std::io::Error::other("a task ended")),
        () = stop => handover::leave(&gateway).await,
    }
    Ok(())
}

impl Gateway {
    async fn new(options: Options, api: Cluster, namespace: &str) -> std::io::Result<Self> {
        let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new())
            .map_err(|_| std::io::Error::other("no randomness"))?;
        let key = StaticSecret::from(random.expose());
        Ok(Self {
            limiter: Arc::new(RateLimiter::new(&PublicKey::from(&key), HANDSHAKES_PER_SECOND)),
            indices: IndexTable::from_os_rng(),
            socket: udp::Socket::bind().await?,
            namespace: namespace.to_owned(),
            links: RwLock::default(),
            endpoints: watch::Sender::default(),
            changed: Notify::new(),
            knows_links: false.into(),
            can_take_over: watch::Sender::new(false),
            is_active: watch::Sender::new(false),
            active_since: RwLock::default(),
            is_leaving: false.into(),
            handed_over: Notify::new(),
            options,
            api,
            key,
        })
    }

    fn is_at_home(&self) -> bool {
        self.options.account.is_none()
    }

    /// Returns once the kernel has had its routes and rules, so that this gateway could take over.
    async fn prepared(&self) {
        self.can_take_over.subscribe().wait_for(|can_take_over| *can_take_over).await.ok();
    }

    /// Returns once this gateway is active or, with `false`, once it is not.
    async fn becomes_active(&self, wanted: bool) {
        self.is_active.subscribe().wait_for(|is_active| *is_active == wanted).await.ok();
    }

    /// Our key and endpoints as a greeting. Home's gateway adds a layout to it, and a peer's may add a refusal.
    fn greeting(&self) -> Greeting {
        Greeting {
            key: PublicKey::from(&self.key).to_bytes(),
            endpoints: self.endpoints.borrow().clone(),
            active_since: *self.active_since.read(),
            ..Greeting::default()
        }
    }

    fn link(&self, name: &str) -> Option<Arc<Link>> {
        self.links.read().get(name).cloned()
    }

    fn all_links(&self) -> Vec<Arc<Link>> {
        self.links.read().values().cloned().collect()
    }

    /// Answers a request to the status port.
    fn status(&self, path: &str) -> server::Response {
        if path == "/metrics" {
            return server::exposition(METRICS.render().unwrap_or_default());
        }
        match path.strip_prefix("/links/").and_then(|name| self.link(name)) {
            Some(link) if *self.is_active.borrow() => server::json(&link.report()),
            _ => server::text(StatusCode::NOT_FOUND, "not found"),
        }
    }
}

/// The open port is the pod's readiness.
async fn serve_status(gateway: Arc<Gateway>) {
    gateway.prepared().await;
    if !gateway.is_at_home() {
        // A drain goes on once this pod is Ready, and a standby can take over without a gap only once home has greeted it.
        let is_routed = || gateway.all_links().iter().any(|link| link.is_routed.load(Relaxed));
        let deadline = Instant::now() + GREETING_TIMEOUT;
        while !is_routed() && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
    let listener = match server::listen(Ipv4Addr::UNSPECIFIED.into(), STATUS_PORT).await {
        Ok(listener) => listener,
        Err(error) => return tracing::error!(%error, "cannot open the status port"),
    };
    server::serve(listener, |stream| {
        let gateway = gateway.clone();
        server::serve_http(stream, move |request| std::future::ready(gateway.status(request.uri().path())))
    })
    .await;
}

/// Counts a packet or a frame that the gateway dropped.
fn count_drop(reason: &'static str) {
    METRICS.tunnel_dropped.with_label_values(&[reason]).inc();
}
