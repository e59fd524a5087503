//! The gateway: one at home for all peers, and one on each peer for each home.
//!
//! A gateway's WireGuard key is made at start and never stored. Home's gateway opens a port-forward to the peer's, over
//! which they exchange public keys and home sends the layout. That port-forward, the *relay*, also carries the packets
//! whenever UDP does not work.
//!
//! A *link* is the tunnel between home and one peer, and its *layout* gives the addresses under which each cluster's
//! pods show in the other. A *greeting* is the first message that each gateway sends over the port-forward.

mod dialler;
mod endpoints;
mod inventory;
mod link;
mod listener;
mod port_forward;
mod relay;
mod routing;
mod udp;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use gotatun::noise::index_table::IndexTable;
use gotatun::noise::rate_limiter::RateLimiter;
use gotatun::x25519::{PublicKey, StaticSecret};
use http::StatusCode;
use ipnet::Ipv4Net;
use link::Link;
use parking_lot::RwLock;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use super::plan::{Greeting, RELAY_PORT, STATUS_PORT};
use crate::k8s::{Cluster, server};
use crate::telemetry::metrics::METRICS;

const HANDSHAKES_PER_SECOND: u64 = 100;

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
    /// The addresses at which the other end may find our UDP port.
    endpoints: watch::Sender<Vec<SocketAddr>>,
    /// Notified when the routes and rules may have to change.
    changed: Notify,
}

pub fn enable_forwarding() -> std::io::Result<()> {
    std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
    // The gateway's own rules check sources; the kernel's check does not know our policy routing.
    std::fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "0")?;
    std::fs::write("/proc/sys/net/ipv4/conf/default/rp_filter", "0")
}

/// Returns only if the gateway cannot start, or if one of its tasks has ended.
pub async fn run(options: Options, api: Cluster, namespace: &str) -> std::io::Error {
    let Err(error) = serve(options, api, namespace).await;
    error
}

async fn serve(options: Options, api: Cluster, namespace: &str) -> std::io::Result<Infallible> {
    let gateway = Arc::new(Gateway::new(options, api, namespace).await?);
    let mut tasks = JoinSet::new();
    tasks.spawn(udp::receive(gateway.clone()));
    tasks.spawn(routing::run(gateway.clone()));
    let status_listener = server::listen(Ipv4Addr::UNSPECIFIED.into(), STATUS_PORT).await?;
    tasks.spawn(serve_status(gateway.clone(), status_listener));
    if gateway.is_at_home() {
        tasks.spawn(dialler::run(gateway.clone()));
    } else {
        let relay_listener = server::listen(Ipv4Addr::LOCALHOST.into(), RELAY_PORT).await?;
        tasks.spawn(listener::run(gateway.clone(), relay_listener));
    }
    tasks.join_next().await;
    Err(std::io::Error::other("a task ended"))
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
            options,
            api,
            key,
        })
    }

    fn is_at_home(&self) -> bool {
        self.options.account.is_none()
    }

    /// Our key and endpoints as a greeting. Home's gateway adds a layout to it, and a peer's may add a refusal.
    fn greeting(&self) -> Greeting {
        Greeting {
            key: PublicKey::from(&self.key).to_bytes(),
            endpoints: self.endpoints.borrow().clone(),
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
            Some(link) => server::json(&link.report()),
            None => server::text(StatusCode::NOT_FOUND, "not found"),
        }
    }
}

async fn serve_status(gateway: Arc<Gateway>, listener: TcpListener) {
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
