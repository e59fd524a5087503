//! Relays a stream to the foreign pod's subresource, byte for byte, so SPDY and WebSocket both work.

use futures::FutureExt;
use futures::future::BoxFuture;
use http::{HeaderMap, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tower::BoxError;

use super::plan::Stream;
use super::{Backend, RECONNECTING};
use crate::k8s::Error;
use crate::k8s::client::failure;
use crate::k8s::server::{Response, text};
use crate::namespaces::plan::lifecycle::State;
use crate::pods::plan::record::was_started;
use crate::telemetry::metrics::METRICS;

const ERROR_LIMIT: usize = 64 << 10;

/// Counts a stream for as long as it lives.
struct Counted(prometheus::IntGauge);

impl Counted {
    fn new(peer: &str) -> Self {
        let gauge = METRICS.streams.with_label_values(&[peer]);
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

/// Only what negotiates the stream: no credential of the caller's reaches the peer.
fn negotiation(headers: &HeaderMap) -> HeaderMap {
    let negotiates = |name: &str| {
        matches!(name, "connection" | "upgrade" | "x-stream-protocol-version" | "x-accepted-stream-protocol-versions")
            || name.starts_with("sec-websocket-")
    };
    let mut kept = HeaderMap::new();
    for (name, value) in headers.iter().filter(|(name, _)| negotiates(name.as_str())) {
        kept.append(name, value.clone());
    }
    kept
}

pub(super) async fn open(
    Backend { peer, home_pods, foreign, bindings }: &Backend,
    node: &str,
    stream: &Stream,
    mut request: Request<Incoming>,
) -> Result<(Response, Option<BoxFuture<'static, ()>>), Error> {
    if !home_pods.is_listed(node) {
        return Ok((text(StatusCode::SERVICE_UNAVAILABLE, RECONNECTING.to_owned()), None));
    }
    // What a user types must not reach a pod that the peer made up for one that never left home.
    let home = home_pods.get(&stream.pod).filter(|home| *home.node == *node && was_started(&home.object.open()));
    let binding = bindings.get(&stream.pod.namespace).filter(|binding| !matches!(binding.state(), State::Orphaned(_)));
    let Some((foreign, binding)) = home.and_then(|home| foreign.current_pod(&stream.pod, &home)).zip(binding) else {
        if let Some(State::Syncing(why)) = bindings.state(&stream.pod.namespace) {
            return Ok((
                text(StatusCode::SERVICE_UNAVAILABLE, why.map_or(RECONNECTING.to_owned(), |why| why.message)),
                None,
            ));
        }
        return Ok((
            text(
                StatusCode::BAD_REQUEST,
                format!("pod {} has no pod on {} at present; `kubectl describe pod` says why", stream.pod, peer.name),
            ),
            None,
        ));
    };
    let mut outgoing = Request::builder().method(request.method());
    outgoing.headers_mut().into_iter().for_each(|headers| *headers = negotiation(request.headers()));
    let mut answer = binding.relay((&foreign.name, stream.subresource, &stream.query), outgoing).await?;
    let counted = Counted::new(&peer.name);

    if answer.status() == StatusCode::SWITCHING_PROTOCOLS {
        let mut response = text(answer.status(), "");
        *response.headers_mut() = negotiation(answer.headers());
        return Ok((
            response,
            Some(splice(hyper::upgrade::on(&mut request), hyper::upgrade::on(&mut answer), counted).boxed()),
        ));
    }
    let (head, body) = answer.into_parts();
    if !head.status.is_success() {
        // Home's API server shows the body to the user as it is, and would take a 401 or a redirect as its own.
        let error = failure(&head, &Limited::new(body, ERROR_LIMIT).collect().await?.to_bytes());
        let status = if matches!(head.status.as_u16(), 400 | 403) { head.status } else { StatusCode::BAD_GATEWAY };
        let message = error.to_string().replace(&format!("\"{}\"", foreign.name), &format!("\"{}\"", stream.pod.name));
        return Ok((text(status, message), None));
    }
    let body = body.map_err(move |error| {
        let _lives_as_long_as_the_body = &counted;
        BoxError::from(error)
    });
    Ok((text(StatusCode::OK, "").map(|_| body.boxed_unsync()), None))
}

/// Neither protocol half-closes, so the end of one direction ends both, and an abandoned stream leaves nothing open.
async fn splice(home: OnUpgrade, foreign: OnUpgrade, _counted: Counted) {
    let Ok((home, foreign)) = tokio::try_join!(home, foreign) else { return };
    let ((mut from_home, mut to_home), (mut from_peer, mut to_peer)) =
        (tokio::io::split(TokioIo::new(home)), tokio::io::split(TokioIo::new(foreign)));
    tokio::select! {
        _ = tokio::io::copy(&mut from_home, &mut to_peer) => {}
        _ = tokio::io::copy(&mut from_peer, &mut to_home) => {}
    }
    // Closing with input unread would reset the connection, and lose the last of the output.
    let farewell = async {
        let _ = tokio::join!(to_home.shutdown(), to_peer.shutdown());
        tokio::io::copy(&mut from_home, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(std::time::Duration::from_secs(10), farewell).await;
}
