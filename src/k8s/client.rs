//! The client for one cluster. Each of its calls has a deadline, and is counted.
//!
//! A client may have a *fence*: the moment at which the leader's Lease runs out, after which no write is sent. A
//! *variant* of a client, as `for_peer`, `fenced` and `within` make, has other settings but the same connections.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, Uri, header};
use http_body_util::BodyExt;
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use serde::de::DeserializeOwned;
use tower::BoxError;

use super::fence::Fence;
use super::metrics::API_REQUESTS;
use super::names::{is_loopback, shorten};
use super::transport::{Reply, Transport};
use super::{Error, Failure};

const DEADLINE: Duration = Duration::from_secs(30);
/// The most JSON values in one answer of a peer. A limit in bytes is not enough, since a parsed value takes tens of
/// bytes however short its text.
const PEER_VALUES: usize = 500_000;

/// Whose server answers.
#[derive(Clone, Copy)]
pub enum Side {
    Home,
    Peer,
    /// The status port of the tunnel's gateway at home, which is no API server.
    Gateway,
}

impl Side {
    fn metric_label(self) -> &'static str {
        match self {
            Self::Home => "home",
            Self::Peer => "peer",
            Self::Gateway => "gateway",
        }
    }

    /// The most JSON values that one answer may have, if the server is not trusted.
    fn most_values(self) -> Option<usize> {
        match self {
            Self::Peer => Some(PEER_VALUES),
            Self::Home | Self::Gateway => None,
        }
    }
}

/// The client for one cluster's API server. Its clones and variants share their connections.
#[derive(Clone)]
pub struct Cluster {
    sender: Arc<Sender>,
    /// kube's client is made on first use, since each one runs a task.
    kube: Arc<OnceLock<kube::Client>>,
}

/// A transport, and the settings that apply to each request over it.
#[derive(Clone)]
struct Sender {
    transport: Arc<Transport>,
    side: Side,
    /// The peer for which the calls are counted, or empty.
    peer: Arc<str>,
    deadline: Duration,
    fence: Option<Fence>,
}

impl From<Sender> for Cluster {
    fn from(sender: Sender) -> Self {
        Self { sender: Arc::new(sender), kube: Arc::default() }
    }
}

impl Cluster {
    /// A client whose calls fail until it is configured.
    pub fn unconfigured(side: Side) -> Self {
        Sender { transport: Arc::default(), side, peer: "".into(), deadline: DEADLINE, fence: None }.into()
    }

    pub fn connect(side: Side, config: &kube::Config) -> Result<Self, BoxError> {
        let cluster = Self::unconfigured(side);
        cluster.configure(Some(config))?;
        Ok(cluster)
    }

    /// Gives this client and all of its variants another address and credential. With `None`, their calls fail.
    pub fn configure(&self, config: Option<&kube::Config>) -> Result<(), BoxError> {
        self.sender.transport.configure(config)
    }

    /// The same connection, with calls counted for `peer`.
    pub fn for_peer(&self, peer: &str) -> Self {
        Sender { peer: peer.into(), ..Sender::clone(&self.sender) }.into()
    }

    /// The same connection, on which no write is made once the fence is passed.
    pub fn fenced(&self, fence: &Fence) -> Self {
        Sender { fence: Some(fence.clone()), ..Sender::clone(&self.sender) }.into()
    }

    /// The same connection, with another deadline for each call.
    pub fn within(&self, deadline: Duration) -> Self {
        Sender { deadline, ..Sender::clone(&self.sender) }.into()
    }

    pub fn peer(&self) -> &str {
        &self.sender.peer
    }

    /// The words "on PEER" or "in this cluster", for messages.
    pub(super) fn place(&self) -> String {
        if let Side::Peer = self.sender.side { format!("on {}", self.peer()) } else { "in this cluster".to_owned() }
    }

    /// The shortest time in which the server has answered, which shows its distance and not its load. Zero at first.
    pub fn round_trip(&self) -> Duration {
        self.sender.transport.round_trip()
    }

    /// kube's client, whose requests go through this one.
    pub fn kube(&self) -> kube::Client {
        let connect = || {
            let sender = self.sender.clone();
            let service = tower::service_fn(move |request| {
                let sender = sender.clone();
                async move { sender.send(request).await }
            });
            kube::Client::new(service, "default")
        };
        self.kube.get_or_init(connect).clone()
    }

    /// Gives the whole body of a successful answer. This bypasses kube's client, which would pass the request through a
    /// task of its own and copy the body. The caller sets the deadline for reading the body, with `in_time`.
    pub(super) async fn fetch(&self, request: Request<Vec<u8>>) -> Result<Bytes, Failure> {
        let response = self.sender.send(request.map(Body::from)).await?;
        read_body(response.into_body()).await
    }

    /// Fails the call if it outlasts this client's deadline.
    pub(super) async fn in_time<T>(&self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        self.sender.in_time(call).await
    }

    /// Sends a request for a stream or an upgrade. The answer comes back as it is, whatever its status. Unlike other
    /// calls, this one is neither counted nor checked against the fence.
    pub async fn relay(&self, request: Request<Body>) -> Result<Response<hyper::body::Incoming>, Error> {
        Ok(self.in_time(self.sender.transport.send_exclusive(request)).await?)
    }

    /// Gets a path that is no object's, such as /version.
    pub async fn text(&self, path: &str) -> Result<String, Error> {
        let get = async {
            let request = Request::get(path).body(Vec::new()).map_err(BoxError::from)?;
            Ok(self.kube().request_text(request).await?)
        };
        self.in_time(get).await.map_err(|failure| failure.of(format!("get {path}")))
    }

    /// Like `text`, for a path that answers with JSON.
    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        let malformed = |_| Failure::Malformed("JSON object".into()).of(format!("get {path}"));
        serde_json::from_str(&self.text(path).await?).map_err(malformed)
    }
}

impl Sender {
    /// An answer that is no success becomes a failure here, since kube would lose its Retry-After.
    async fn send(&self, request: Request<Body>) -> Result<Response<Reply>, Failure> {
        let is_write = request.method() != Method::GET;
        if is_write && self.fence.as_ref().is_some_and(Fence::is_passed) {
            return Err(Failure::Fenced);
        }
        let is_watch = request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        let verb = verb(request.method(), is_watch);
        let response = self.in_time(self.transport.send(request, is_watch, self.side.most_values())).await;
        self.count(verb, response.as_ref().ok().map(Response::status));
        let response = response?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = self.in_time(read_body(body)).await?;
        Err(failure(&head, &body))
    }

    fn count(&self, verb: &str, status: Option<StatusCode>) {
        let code = match &status {
            None => "none",
            Some(status) if status.canonical_reason().is_some() => status.as_str(),
            // Unknown codes share a label, or a peer could make a metric series for each of hundreds of codes.
            Some(_) => "other",
        };
        API_REQUESTS.with_label_values(&[&*self.peer, self.side.metric_label(), verb, code]).inc();
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        tokio::time::timeout(self.deadline, call).await.unwrap_or(Err(Failure::Timeout(self.deadline)))
    }
}

fn verb(method: &Method, is_watch: bool) -> &'static str {
    match *method {
        Method::POST => "create",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ if is_watch => "watch",
        _ => "get",
    }
}

async fn read_body(body: Reply) -> Result<Bytes, Failure> {
    Ok(body.collect().await?.to_bytes())
}

/// Loads a kubeconfig that is given as JSON. No error is given, since the library's words could quote the credential.
pub async fn config_for(kubeconfig: serde_json::Value) -> Option<kube::Config> {
    load(serde_json::from_value(kubeconfig).ok()?).await.ok()
}

/// The proxy that the current context's cluster names itself, as opposed to the environment's.
pub fn stated_proxy(kubeconfig: &Kubeconfig) -> Option<&str> {
    let current = kubeconfig.current_context.as_ref()?;
    let context = kubeconfig.contexts.iter().find(|context| context.name == *current)?;
    let cluster_name = &context.context.as_ref()?.cluster;
    let cluster = kubeconfig.clusters.iter().find(|cluster| cluster.name == *cluster_name)?;
    cluster.cluster.as_ref()?.proxy_url.as_deref().filter(|proxy| !proxy.is_empty())
}

/// Loads the current context. As with kubectl, a proxy that the kubeconfig states is always used, and the environment's
/// proxy is not used for a loopback server.
pub async fn load(kubeconfig: Kubeconfig) -> Result<kube::Config, KubeconfigError> {
    let stated = stated_proxy(&kubeconfig).map(str::to_owned);
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    let proxy = match (stated, &config.proxy_url) {
        (Some(stated), _) => Some(stated),
        (None, Some(inherited)) if !is_loopback(&config.cluster_url.to_string()) => Some(with_scheme(inherited)),
        (None, _) => None,
    };
    config.proxy_url = proxy.map(|proxy| proxy.parse()).transpose().map_err(KubeconfigError::ParseProxyUrl)?;
    Ok(config)
}

/// The environment may name a proxy by its host and port alone.
fn with_scheme(proxy: &Uri) -> String {
    if proxy.scheme().is_some() { proxy.to_string() } else { format!("http://{proxy}") }
}

/// The failure that an unsuccessful answer stands for. The body need not be a Status.
pub fn failure(head: &http::response::Parts, body: &[u8]) -> Failure {
    let status: kube::core::Status = serde_json::from_slice(body).unwrap_or_default();
    let message = if status.message.is_empty() { head.status.to_string() } else { status.message };
    let retry_seconds = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Failure::Status {
        code: head.status.as_u16(),
        reason: status.reason,
        message: shorten(message),
        retry_after: retry_seconds.map(Duration::from_secs),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;
    use crate::k8s::object::named;

    #[tokio::test]
    async fn a_client_past_its_fence_reads_but_does_not_write() {
        let now = std::time::Instant::now();
        let fence = Fence::at(now + Duration::from_hours(1));
        let (branch, guard) = fence.branch();
        // With no kubeconfig, a call that gets past the fence fails for that reason.
        let fenced = async |fence: &Fence| {
            let pods = Cluster::unconfigured(Side::Peer).fenced(fence).namespaced::<Pod>("shop");
            let errors = [
                pods.get("web").await.err(),
                pods.create(&Pod::default()).await.err(),
                pods.delete("web", "u", "").await.err(),
            ];
            errors.map(|error| error.unwrap().to_string().contains("no longer the leader"))
        };
        assert_eq!(fenced(&branch).await, [false; 3]);
        drop(guard);
        assert_eq!([fenced(&branch).await, fenced(&fence).await], [[false, true, true], [false; 3]]);
        fence.move_to(now);
        assert_eq!(fenced(&fence).await, [false, true, true]);
    }

    #[tokio::test]
    async fn an_error_names_the_verb_the_kind_and_the_object() {
        let pods = Cluster::unconfigured(Side::Peer).namespaced::<Pod>("shop");
        let errors = [
            pods.create(&Pod { metadata: named("web"), ..Pod::default() }).await.err(),
            pods.merge("web", Some("status"), serde_json::json!({})).await.err(),
            pods.list().await.err(),
        ];
        let calls = ["create Pod shop/web", "patch the status of Pod shop/web", "list pods in shop"];
        assert_eq!(
            errors.map(|error| error.unwrap().to_string()),
            calls.map(|call| format!("cannot {call}: there is no usable kubeconfig"))
        );
    }

    #[test]
    fn only_the_api_servers_own_404_is_an_absence() {
        let head = Response::builder().status(404).body(()).unwrap().into_parts().0;
        assert!(failure(&head, br#"{"kind":"Status","reason":"NotFound"}"#).is_not_found());
        assert!(!failure(&head, b"<html>no such backend</html>").is_not_found());
    }
}
