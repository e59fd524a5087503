//! The client for one cluster. Each of its calls has a deadline, passes the fence, and is counted.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::{Method, Request, Response, header};
use http_body_util::BodyExt;
use kube::client::Body;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use serde::de::DeserializeOwned;
use tower::BoxError;

use super::fence::Fence;
use super::metrics::API_REQUESTS;
use super::transport::{Reply, Transport};
use super::{Error, Failure};

const DEADLINE: Duration = Duration::from_secs(30);
/// Parsed, a JSON value takes tens of bytes however short its text, so a peer's answers are limited in values too.
const PEER_VALUES: usize = 500_000;

/// Whose server answers.
#[derive(Clone, Copy)]
pub enum Side {
    Home,
    Peer,
    Gateway,
}

#[derive(Clone)]
pub struct Cluster {
    sender: Sender,
    /// Made on first use, since each of kube's clients runs a task.
    kube: Arc<OnceLock<kube::Client>>,
}

#[derive(Clone)]
struct Sender {
    transport: Arc<Transport>,
    side: Side,
    peer: Arc<str>,
    deadline: Duration,
    fence: Option<Fence>,
}

impl From<Sender> for Cluster {
    fn from(sender: Sender) -> Self {
        Self { sender, kube: Arc::default() }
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

    pub fn configure(&self, config: Option<&kube::Config>) -> Result<(), BoxError> {
        self.sender.transport.configure(config)
    }

    /// The same connection, with calls counted for `peer`.
    pub fn for_peer(&self, peer: &str) -> Self {
        Sender { peer: peer.into(), ..self.sender.clone() }.into()
    }

    pub fn fenced(&self, fence: &Fence) -> Self {
        Sender { fence: Some(fence.clone()), ..self.sender.clone() }.into()
    }

    pub fn within(&self, deadline: Duration) -> Self {
        Sender { deadline, ..self.sender.clone() }.into()
    }

    pub fn peer(&self) -> &str {
        &self.sender.peer
    }

    /// Where the cluster is, as a message says it.
    pub(super) fn place(&self) -> String {
        if let Side::Peer = self.sender.side { format!("on {}", self.peer()) } else { "in this cluster".to_owned() }
    }

    /// How far away the server is, however busy it may be. Zero until it has answered.
    pub fn round_trip(&self) -> Duration {
        self.sender.transport.round_trip()
    }

    pub fn kube(&self) -> kube::Client {
        let connect = || {
            let sender = Arc::new(self.sender.clone());
            kube::Client::new(tower::service_fn(move |request| sender.clone().send(request)), "default")
        };
        self.kube.get_or_init(connect).clone()
    }

    pub(super) async fn in_time<T>(&self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        self.sender.in_time(call).await
    }

    /// For streams and upgrades: the answer comes back as it is, whatever its status.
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

    pub async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        let malformed = |_| Failure::Malformed("JSON object".into()).of(format!("get {path}"));
        serde_json::from_str(&self.text(path).await?).map_err(malformed)
    }
}

impl Sender {
    /// An answer that is no success becomes a failure here, since kube would lose its Retry-After.
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Reply>, Failure> {
        let is_watch = request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"));
        let verb = match *request.method() {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE => "delete",
            _ if is_watch => "watch",
            _ => "get",
        };
        if request.method() != Method::GET && self.fence.as_ref().is_some_and(Fence::is_passed) {
            return Err(Failure::Fenced);
        }
        let (side, most_values) = match self.side {
            Side::Home => ("home", usize::MAX),
            Side::Peer => ("peer", PEER_VALUES),
            Side::Gateway => ("gateway", usize::MAX),
        };
        let response = self.in_time(self.transport.send(request, is_watch, most_values)).await;
        let status = response.as_ref().map(Response::status);
        let code = status
            .as_ref()
            .map_or("none", |status| if status.canonical_reason().is_some() { status.as_str() } else { "other" });
        API_REQUESTS.with_label_values(&[&*self.peer, side, verb, code]).inc();
        let (head, body) = response?.into_parts();
        if head.status.is_success() {
            return Ok(Response::from_parts(head, body));
        }
        Err(failure(&head, &self.in_time(async { Ok(body.collect().await?.to_bytes()) }).await?))
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        tokio::time::timeout(self.deadline, call).await.unwrap_or(Err(Failure::Timeout(self.deadline)))
    }
}

/// No error is given, since the library's words could quote the credential.
pub async fn config_for(kubeconfig: serde_json::Value) -> Option<kube::Config> {
    load(serde_json::from_value(kubeconfig).ok()?).await.ok()
}

/// The proxy that the current context's cluster names itself, as opposed to the environment's.
pub fn stated_proxy(kubeconfig: &Kubeconfig) -> Option<&str> {
    let context =
        kubeconfig.contexts.iter().find(|context| Some(&context.name) == kubeconfig.current_context.as_ref())?;
    let cluster = kubeconfig
        .clusters
        .iter()
        .find(|cluster| context.context.as_ref().is_some_and(|own| own.cluster == cluster.name))?;
    cluster.cluster.as_ref()?.proxy_url.as_deref().filter(|proxy| !proxy.is_empty())
}

/// Loads the current context. As for kubectl, a stated proxy always holds, and the environment's never for loopback.
pub async fn load(kubeconfig: Kubeconfig) -> Result<kube::Config, KubeconfigError> {
    let stated = stated_proxy(&kubeconfig).map(str::to_owned);
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    let inherited = config.proxy_url.take().filter(|_| !super::names::is_loopback(&config.cluster_url.to_string()));
    let inherited = inherited.map(|proxy| format!("{}{proxy}", if proxy.scheme().is_none() { "http://" } else { "" }));
    config.proxy_url =
        stated.or(inherited).map(|proxy| proxy.parse()).transpose().map_err(KubeconfigError::ParseProxyUrl)?;
    Ok(config)
}

pub fn failure(head: &http::response::Parts, body: &[u8]) -> Failure {
    let status: kube::core::Status = serde_json::from_slice(body).unwrap_or_default();
    let seconds = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Failure::Status {
        code: head.status.as_u16(),
        reason: status.reason,
        message: super::names::shorten(if status.message.is_empty() {
            head.status.to_string()
        } else {
            status.message
        }),
        retry_after: seconds.map(Duration::from_secs),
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
            errors.map(|error| error.unwrap().to_string().contains("no longer serves"))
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
