//! The few pieces that our HTTP servers share.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tower::BoxError;

/// How long a client may take over its TLS handshake.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub type Response = http::Response<UnsyncBoxBody<Bytes, BoxError>>;

pub fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()).map_err(BoxError::from).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}

pub fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    reply(status, "text/plain; charset=utf-8", body)
}

pub fn json(body: &impl serde::Serialize) -> Response {
    reply(StatusCode::OK, "application/json", serde_json::to_vec(body).unwrap_or_default())
}

/// An answer with metrics in Prometheus' text format.
pub fn exposition(body: String) -> Response {
    reply(StatusCode::OK, prometheus::TEXT_FORMAT, body)
}

/// Waits for the next connection. An error, such as a lack of file descriptors, is logged and tried again.
pub async fn accept(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                stream.set_nodelay(true).ok();
                return stream;
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// Listens on every address of the family of `like`, or on `like` alone if that is a loopback address.
pub async fn listen(like: IpAddr, port: u16) -> std::io::Result<TcpListener> {
    let address = match like {
        _ if like.is_loopback() => like,
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    TcpListener::bind(SocketAddr::new(address, port)).await
}

/// Gives each connection a task, all of which end with this future.
pub async fn serve<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    connection: impl Fn(TcpStream) -> F,
) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            stream = accept(&listener) => {
                connections.spawn(connection(stream));
            }
            Some(_) = connections.join_next() => {}
        }
    }
}

/// Answers requests on one HTTP/1.1 connection until it ends or is upgraded.
pub async fn serve_http<F: Future<Output = Response> + Send>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    answer: impl Fn(Request<Incoming>) -> F + Send + Sync,
) {
    let service = hyper::service::service_fn(|request| {
        let response = answer(request);
        async move { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    // The timeout is longer than clients keep an idle connection, so that they are the ones to close it.
    builder.timer(TokioTimer::new()).header_read_timeout(Duration::from_mins(2));
    if let Err(error) = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await {
        tracing::debug!(%error, "a connection ended badly");
    }
}
