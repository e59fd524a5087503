//! /metrics, /healthz and /readyz. Peers do not affect the last two: a dead one is no reason to restart.

use http::StatusCode;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::k8s::server::{self, Response, text};
use crate::telemetry::metrics::METRICS;

pub(super) async fn serve(listener: TcpListener, ready: watch::Receiver<bool>) {
    server::serve(listener, |stream| {
        let ready = ready.clone();
        server::serve_http(stream, move |request| std::future::ready(answer(request.uri().path(), *ready.borrow())))
    })
    .await;
}

fn answer(path: &str, is_ready: bool) -> Response {
    match path {
        "/metrics" => METRICS
            .render()
            .map_or_else(|error| text(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()), server::exposition),
        "/readyz" if !is_ready => text(StatusCode::SERVICE_UNAVAILABLE, "still reading the home cluster; see the log"),
        "/readyz" | "/healthz" => text(StatusCode::OK, "ok"),
        _ => text(StatusCode::NOT_FOUND, "not found"),
    }
}
