//! The kubelet API of the virtual nodes: logs, exec, attach, port-forward and usage.
//!
//! Requests do not name their node, so each node has a port of its own.

mod auth;
pub mod certificate;
pub mod plan;
mod relay;
mod routes;
pub mod usage;

use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::cluster::{Home, Peers};
use crate::k8s::server::{self, HANDSHAKE_TIMEOUT};
use crate::tls::Serving;

pub use auth::ClientTrust;

const PORT_RANGE: u16 = 1024;
const RECONNECTING: &str = "the peer is being reconnected; try again";

pub struct Kubelet {
    home: Arc<Home>,
    peers: Arc<Peers>,
    first_port: u16,
    pub serving: Arc<Serving>,
    gate: auth::Gate,
    usage: usage::Meters,
    arrivals: mpsc::Sender<TcpStream>,
}

impl Kubelet {
    /// The future serves the connections. They outlive a peer's session, so editing a ForeignCluster cuts no stream.
    pub fn new(
        home: Arc<Home>,
        peers: Arc<Peers>,
        first_port: u16,
        trust: ClientTrust,
    ) -> (Arc<Self>, impl Future<Output = ()>) {
        let (arrivals, mut arrived) = mpsc::channel::<TcpStream>(16);
        let kubelet = Arc::new(Self {
            gate: auth::Gate::new(home.clone(), trust),
            home,
            peers,
            first_port,
            serving: Arc::default(),
            usage: usage::Meters::default(),
            arrivals,
        });
        let server = kubelet.clone();
        (kubelet, async move {
            let (acceptor, mut connections) = (server.serving.acceptor(), JoinSet::new());
            loop {
                tokio::select! {
                    Some(stream) = arrived.recv() => drop(connections.spawn(server.clone().connection(acceptor.accept(stream)))),
                    Some(_) = connections.join_next() => {}
                }
            }
        })
    }

    /// Takes the port that the node already advertises if it is free, and otherwise the first that is.
    pub async fn listen(&self, advertised: Option<u16>) -> std::io::Result<TcpListener> {
        let (ports, mut outcome) =
            (self.first_port..self.first_port.saturating_add(PORT_RANGE), Err(std::io::ErrorKind::AddrInUse.into()));
        for port in advertised.filter(|port| ports.contains(port)).into_iter().chain(ports) {
            outcome = server::listen(self.home.settings.address, port).await;
            if !outcome.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome
    }

    pub async fn accept(&self, listeners: &[TcpListener]) {
        let each = listeners
            .iter()
            .map(|listener| async move { while self.arrivals.send(server::accept(listener).await).await.is_ok() {} });
        join_all(each).await;
    }

    async fn connection(self: Arc<Self>, handshake: tokio_rustls::Accept<TcpStream>) {
        let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await else { return };
        let Ok(local) = stream.get_ref().0.local_addr() else { return };
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let exchange =
            routes::Exchange { kubelet: &self, port: local.port(), chain: &chain, upgraded: Mutex::default() };
        server::converse(stream, |request| exchange.answer(request)).await;
        if let Some(splice) = exchange.upgraded.into_inner() {
            splice.await;
        }
    }
}
