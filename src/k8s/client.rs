//! Calls to one cluster, each with a deadline and counted in the metrics.

use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, header};
use http_body_util::BodyExt;
use kube::client::Body;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tower::BoxError;

use super::collection::Collection;
use super::error::Error;
use super::fence::Fence;
use super::kind::Kind;
use super::transport::{Reply, Transport};
use crate::telemetry::metrics::METRICS;

const DEADLINE: Duration = Duration::from_secs(30);
/// Parsed, a JSON value takes tens of bytes however short its text, so a peer's answers are limited in values too.
const PEER_VALUES: usize = 500_000;
pub(super) const JSON: &str = "application/json";

#[derive(Clone)]
pub struct Cluster {
    transport: Arc<Transport>,
    side: &'static str,
    peer: Arc<str>,
    deadline: Duration,
    fence: Option<Fence>,
}

impl Cluster {
    /// A client whose calls fail until it is configured. `side` and `peer` label its metrics.
    pub fn unconfigured(side: &'static str, peer: &str) -> Self {
        Self { transport: Arc::default(), side, peer: peer.into(), deadline: DEADLINE, fence: None }
    }

    pub fn connect(side: &'static str, config: &kube::Config) -> Result<Self, BoxError> {
        let cluster = Self::unconfigured(side, "");
        cluster.configure(Some(config))?;
        Ok(cluster)
    }

    pub fn configure(&self, config: Option<&kube::Config>) -> Result<(), BoxError> {
        self.transport.configure(config)
    }

    /// The same connection, with calls counted for `peer`.
    pub fn for_peer(&self, peer: &str) -> Self {
        Self { peer: peer.into(), ..self.clone() }
    }

    pub fn fenced(self, fence: &Fence) -> Self {
        Self { fence: Some(fence.clone()), ..self }
    }

    pub fn within(&self, deadline: Duration) -> Self {
        Self { deadline, ..self.clone() }
    }

    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// Where the cluster is, as a message says it.
    pub(super) fn place(&self) -> String {
        if self.side == "peer" { format!("on {}", self.peer) } else { "in this cluster".to_owned() }
    }

    /// How far away the server is, however busy it may be. Zero until it has answered.
    pub fn round_trip(&self) -> Duration {
        self.transport.round_trip()
    }

    pub fn all(&self, kind: Kind) -> Collection {
        Collection::new(self.clone(), kind, None)
    }

    pub fn of(&self, kind: Kind, namespace: &str) -> Collection {
        Collection::new(self.clone(), kind, Some(namespace))
    }

    /// The collection that a whole object belongs to.
    pub fn holding(&self, object: &Value) -> Result<Collection, Error> {
        let kind = object["kind"].as_str().and_then(super::kind::named).ok_or(Error::Malformed("kind"))?;
        Ok(object["metadata"]["namespace"]
            .as_str()
            .map_or_else(|| self.all(kind), |namespace| self.of(kind, namespace)))
    }

    /// The client that kube-runtime's watchers and controllers use.
    pub fn kube(&self) -> kube::Client {
        let cluster = self.clone();
        let send = move |request| {
            let cluster = cluster.clone();
            async move { cluster.send(request).await }
        };
        kube::Client::new(tower::service_fn(send), "default")
    }

    async fn send(&self, request: Request<Body>) -> Result<Response<Reply>, Error> {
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
            return Err(Error::Unreachable("this replica no longer serves the peer".to_owned()));
        }
        let most_values = if self.side == "peer" { PEER_VALUES } else { usize::MAX };
        let response = self.in_time(self.transport.send(request, is_watch, most_values)).await;
        let status = response.as_ref().map(Response::status);
        let code = status
            .as_ref()
            .map_or("none", |status| if status.canonical_reason().is_some() { status.as_str() } else { "other" });
        METRICS.api_requests.with_label_values(&[&*self.peer, self.side, verb, code]).inc();
        response
    }

    async fn in_time<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        tokio::time::timeout(self.deadline, call).await.unwrap_or(Err(Error::Timeout(self.deadline)))
    }

    /// For streams and upgrades: the answer comes back as it is, whatever its status.
    pub async fn relay(&self, request: Request<Body>) -> Result<Response<hyper::body::Incoming>, Error> {
        self.in_time(self.transport.send_exclusive(request)).await
    }

    pub async fn text(&self, path: &str) -> Result<String, Error> {
        let bytes = self.exchange(Method::GET, path, "*/*", None).await?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub async fn read(&self, path: &str) -> Result<Value, Error> {
        self.call(Method::GET, path, JSON, None).await
    }

    pub(super) async fn call(
        &self,
        method: Method,
        path: &str,
        accept: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<Value, Error> {
        let bytes = self.exchange(method, path, accept, body).await?;
        serde_json::from_slice(&bytes).ok().filter(Value::is_object).ok_or(Error::Malformed("JSON object"))
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        accept: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<bytes::Bytes, Error> {
        let request = Request::builder().method(method).uri(path).header(header::ACCEPT, accept);
        let request = match body {
            Some((format, body)) => {
                request.header(header::CONTENT_TYPE, format).body(body.to_string().into_bytes().into())
            }
            None => request.body(Body::empty()),
        };
        self.in_time(async {
            let (head, body) = self.send(request.map_err(BoxError::from)?).await?.into_parts();
            let bytes = body.collect().await?.to_bytes();
            if head.status.is_success() { Ok(bytes) } else { Err(failure(&head, &bytes)) }
        })
        .await
    }
}

/// No error is given, since the library's words could quote the credential.
pub async fn config_for(credential: &crate::account::credential::Credential) -> Option<kube::Config> {
    let kubeconfig = serde_json::from_value(credential.to_kubeconfig()).ok()?;
    kube::Config::from_custom_kubeconfig(kubeconfig, &kube::config::KubeConfigOptions::default()).await.ok()
}

pub fn failure(head: &http::response::Parts, body: &[u8]) -> Error {
    let status: Value = serde_json::from_slice(body).unwrap_or_default();
    let seconds = head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Error::Status {
        code: head.status.as_u16(),
        reason: status["reason"].as_str().unwrap_or_default().to_owned(),
        message: crate::api::condition::shorten(
            status["message"].as_str().map_or_else(|| head.status.to_string(), str::to_owned),
        ),
        retry_after: seconds.map(Duration::from_secs),
    }
}

/// Keeps a name one path segment, whatever it holds.
pub fn segment(name: &str) -> String {
    const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    match name {
        // Servers resolve these, escaped or not. No object has the name that stands in for them.
        "" | "." | ".." => "%20".to_owned(),
        _ => utf8_percent_encode(name, UNSAFE).to_string(),
    }
}

pub fn query(pairs: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_segment() {
        for (name, expected) in
            [("web-0.a", "web-0.a"), ("a/../b?x=1#", "a%2F..%2Fb%3Fx%3D1%23"), ("..", "%20"), ("", "%20")]
        {
            assert_eq!(segment(name), expected);
        }
    }

    #[tokio::test]
    async fn a_client_past_its_fence_reads_but_does_not_write() {
        let now = std::time::Instant::now();
        let fence = Fence::at(now + Duration::from_secs(3600));
        let (branch, guard) = fence.branch();
        // With no kubeconfig, a call that gets past the fence fails for that reason.
        let fenced = async |fence: &Fence| {
            let pods = Cluster::unconfigured("peer", "").fenced(fence).of(crate::k8s::kind::PODS, "shop");
            let errors = [
                pods.get("web").await.err(),
                pods.create(&Value::Null).await.err(),
                pods.delete("web", "u", None).await.err(),
            ];
            errors.map(|error| error.unwrap().to_string().contains("no longer serves"))
        };
        assert_eq!(fenced(&branch).await, [false; 3]);
        drop(guard);
        assert_eq!([fenced(&branch).await, fenced(&fence).await], [[false, true, true], [false; 3]]);
        fence.move_to(now);
        assert_eq!(fenced(&fence).await, [false, true, true]);
    }

    #[test]
    fn only_the_api_servers_own_404_is_an_absence() {
        let head = Response::builder().status(404).body(()).unwrap().into_parts().0;
        assert!(failure(&head, br#"{"kind":"Status","reason":"NotFound"}"#).is_not_found());
        assert!(!failure(&head, b"<html>no such backend</html>").is_not_found());
    }
}
