//! Answers the requests of one connection.

use futures::future::BoxFuture;
use http::{Request, StatusCode};
use hyper::body::Incoming;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use serde_json::json;

use super::{Kubelet, relay};
use crate::engine::Error;
use crate::engine::server::{self, Response, text};
use crate::plan::kubelet::Route;
use crate::telemetry::metrics::METRICS;

pub(super) struct Exchange<'a> {
    pub kubelet: &'a Kubelet,
    pub peer: &'a str,
    pub node: &'a str,
    pub chain: &'a [CertificateDer<'static>],
    /// What is to become of the connection once it has been upgraded.
    pub upgraded: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl Exchange<'_> {
    pub async fn answer(&self, request: Request<Incoming>) -> Response {
        self.try_answer(request).await.unwrap_or_else(|error| {
            METRICS.count_error(self.peer, error.reason());
            text(StatusCode::SERVICE_UNAVAILABLE, format!("{} cannot serve this now: {error}", self.node))
        })
    }

    async fn try_answer(&self, request: Request<Incoming>) -> Result<Response, Error> {
        let Kubelet { gate, peers, usage, .. } = self.kubelet;
        let Some(caller) = gate.authenticate(self.chain, request.headers()).await? else {
            return Ok(text(StatusCode::UNAUTHORIZED, "Unauthorized"));
        };
        let route = Route::parse(request.uri().path(), request.uri().query().unwrap_or_default());
        let (verb, subresources) = route.permission();
        if !gate.authorise(&caller, self.node, verb, subresources).await? {
            return Ok(text(
                StatusCode::FORBIDDEN,
                format!(
                    "Forbidden (user={}, verb={verb}, resource=nodes, subresource(s)={subresources:?})",
                    caller.user
                ),
            ));
        }
        let Some(peer) = peers.get(self.peer) else {
            return Ok(text(StatusCode::SERVICE_UNAVAILABLE, "the peer is being reconnected; try again"));
        };
        Ok(match route {
            Route::Stream(stream) => {
                let (response, splice) = relay::open(&peer, self.node, &stream, request).await?;
                *self.upgraded.lock() = splice;
                response
            }
            Route::Health => text(StatusCode::OK, "ok"),
            Route::Pods => {
                let pods = peer.home_pods.select(|_, pod| (*pod.node == *self.node).then(|| pod.packed.open()));
                server::json(&json!({"apiVersion": "v1", "kind": "PodList", "metadata": {}, "items": pods}))
            }
            Route::Summary => server::json(&usage.read(&peer, self.node, |meter| meter.summary(self.node)).await),
            Route::ResourceMetrics => {
                server::exposition(usage.read(&peer, self.node, |meter| meter.exposition()).await)
            }
            Route::NoMetrics => server::exposition(String::new()),
            Route::Unknown => text(StatusCode::NOT_FOUND, "a virtual node does not serve this path"),
        })
    }
}
