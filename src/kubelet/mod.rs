//! The kubelet API of the virtual nodes: logs, exec, attach, port-forward and usage.
//!
//! Requests do not name their node, so each node has a port of its own.

mod auth;
pub mod certificate;
pub mod plan;
mod relay;
mod routes;
pub mod usage;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

pub use auth::ClientTrust;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::cluster::{ForeignObjects, Home, Peer};
use crate::k8s::Store;
use crate::k8s::server::{self, HANDSHAKE_TIMEOUT};
use crate::namespaces::bindings::Bindings;
use crate::pods::plan::home::HomePod;
use crate::tls::Serving;

const PORT_RANGE: u16 = 1024;
const RECONNECTING: &str = "the peer is being reconnected; try again";

/// What the kubelet API answers from, for the virtual nodes of one peer.
pub struct Backend {
    pub peer: Arc<Peer>,
    pub home_pods: Arc<Store<HomePod>>,
    pub foreign: Arc<ForeignObjects>,
    pub bindings: Arc<Bindings>,
}

/// A virtual node that has a port.
struct ServedNode {
    name: String,
    backend: Arc<Backend>,
    meter: Mutex<plan::usage::Meter>,
}

pub struct Kubelet {
    home: Arc<Home>,
    nodes: Mutex<HashMap<u16, Weak<ServedNode>>>,
    first_port: u16,
    pub serving: Arc<Serving>,
    authorizer: auth::Authorizer,
    arrivals: mpsc::Sender<TcpStream>,
}

impl Kubelet {
    /// The future serves the connections. They outlive a peer's session, so reconnecting cuts no stream.
    pub fn new(home: Arc<Home>, first_port: u16, trust: ClientTrust) -> (Arc<Self>, impl Future<Output = ()>) {
        let (arrivals, mut arrived) = mpsc::channel::<TcpStream>(16);
        let kubelet = Arc::new(Self {
            authorizer: auth::Authorizer::new(home.clone(), trust),
            home,
            nodes: Mutex::default(),
            first_port,
            serving: Arc::default(),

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
    pub async fn listen(&self, advertised: Option<u16>) -> std::io::Result<(TcpListener, u16)> {
        let (ports, mut outcome) =
            (self.first_port..self.first_port.saturating_add(PORT_RANGE), Err(std::io::ErrorKind::AddrInUse.into()));
        for port in advertised.filter(|port| ports.contains(port)).into_iter().chain(ports) {
            outcome = server::listen(self.home.settings.address, port).await.map(|listener| (listener, port));
            if !outcome.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse) {
                break;
            }
        }
        outcome
    }

    /// Serves one virtual node on its port, for as long as it is polled.
    pub async fn serve(&self, listener: TcpListener, port: u16, backend: &Arc<Backend>, name: &str) {
        let node = Arc::new(ServedNode { name: name.to_owned(), backend: backend.clone(), meter: Mutex::default() });
        self.nodes.lock().insert(port, Arc::downgrade(&node));
        while self.arrivals.send(server::accept(&listener).await).await.is_ok() {}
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
