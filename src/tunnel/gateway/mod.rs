//! The gateway: one at home for all peers, and one on each peer for each home.
//!
//! Its key is made at start and never stored. Home's gateway learns the peer's, and tells it the
//! layout, through a port-forward, which then also carries the packets for as long as UDP does not.

mod dialler;
mod link;
mod listener;
mod relay;
mod routing;
mod udp;

use std::collections::BTreeMap;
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

struct Gateway {
    options: Options,
    api: Cluster,
    namespace: String,
    key: StaticSecret,
    indices: IndexTable,
    limiter: Arc<RateLimiter>,
    socket: udp::Socket,
    links: RwLock<BTreeMap<String, Arc<Link>>>,
    /// Where the other side may find our UDP port.
    endpoints: watch::Sender<Vec<SocketAddr>>,
    /// The routes and rules need another look.
    changed: Notify,
}

pub fn enable_forwarding() -> std::io::Result<()> {
    // The gateway's own rules check sources; the kernel's check does not know our policy routing.
    [("ip_forward", "1"), ("conf/all/rp_filter", "0"), ("conf/default/rp_filter", "0")]
        .iter()
        .try_for_each(|(name, value)| std::fs::write(format!("/proc/sys/net/ipv4/{name}"), value))
}

/// Returns only if it cannot start, or if one of its tasks has ended.
pub async fn run(options: Options, api: Cluster, namespace: &str) -> std::io::Error {
    let serve = async {
        let key = StaticSecret::from(
            ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new())
                .map_err(|_| std::io::Error::other("no randomness"))?
                .expose(),
        );
        let gateway = Arc::new(Gateway {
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
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(udp::receive(gateway.clone()));
        tasks.spawn(routing::run(gateway.clone()));
        tasks.spawn(report(gateway.clone(), server::listen(Ipv4Addr::UNSPECIFIED.into(), STATUS_PORT).await?));
        match gateway.options.account {
            Some(_) => tasks
                .spawn(listener::run(gateway.clone(), server::listen(Ipv4Addr::LOCALHOST.into(), RELAY_PORT).await?)),
            None => tasks.spawn(dialler::run(gateway.clone())),
        };
        tasks.join_next().await;
        Err::<std::convert::Infallible, _>(std::io::Error::other("a task ended"))
    };
    let Err(error) = serve.await;
    error
}

impl Gateway {
    fn greeting(&self) -> Greeting {
        Greeting {
            key: PublicKey::from(&self.key).to_bytes(),
            endpoints: self.endpoints.borrow().clone(),
            ..Greeting::default()
        }
    }

    fn all_links(&self) -> Vec<Arc<Link>> {
        self.links.read().values().cloned().collect()
    }
}

async fn report(gateway: Arc<Gateway>, listener: TcpListener) {
    let answer =
        move |path: &str| match path.strip_prefix("/links/").map(|name| gateway.links.read().get(name).cloned()) {
            Some(Some(link)) => server::json(&link.report()),
            None if path == "/metrics" => server::exposition(METRICS.render().unwrap_or_default()),
            _ => server::text(StatusCode::NOT_FOUND, "not found"),
        };
    server::serve(listener, |stream| {
        let answer = answer.clone();
        server::converse(stream, move |request| std::future::ready(answer(request.uri().path())))
    })
    .await;
}
