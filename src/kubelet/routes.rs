//! Answers the requests of one connection.

use std::sync::Arc;

use futures::future::BoxFuture;
use http::{HeaderValue, Request, StatusCode, header};
use hyper::body::Incoming;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use serde_json::json;

use super::plan::Route;
use super::{Kubelet, RECONNECTING, relay};
use crate::cluster::Peer;
use crate::k8s::Error;
use crate::k8s::server::{self, Response, text};
use crate::telemetry::metrics::METRICS;

pub(super) struct Exchange<'a> {
    pub kubelet: &'a Kubelet,
    /// A connection can outlive a node, whose port then passes to another. So each request looks its node up.
    pub port: u16,
    pub chain: &'a [CertificateDer<'static>],
    /// What is to become of the connection once it has been upgraded.
    pub upgraded: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl Exchange<'_> {
    pub async fn answer(&self, request: Request<Incoming>) -> Response {
        let Some((peer, node)) = self.kubelet.peers.at_port(self.port) else {
            let mut response = text(StatusCode::SERVICE_UNAVAILABLE, RECONNECTING);
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            return response;
        };
        self.try_answer(&peer, &node, request).await.unwrap_or_else(|error| {
            METRICS.count_error(&peer.name, error.reason());
            text(StatusCode::SERVICE_UNAVAILABLE, format!("{node} cannot serve this now: {error}"))
        })
    }

    async fn try_answer(&self, peer: &Arc<Peer>, node: &str, request: Request<Incoming>) -> Result<Response, Error> {
        let Kubelet { gate, usage, .. } = self.kubelet;
        let Some(caller) = gate.authenticate(self.chain, request.headers()).await? else {
            return Ok(text(StatusCode::UNAUTHORIZED, "Unauthorized"));
        };
        let route = Route::parse(request.uri().path(), request.uri().query().unwrap_or_default());
        let (verb, subresources) = route.permission();
        if !gate.authorise(&caller, node, verb, subresources).await? {
            return Ok(text(
                StatusCode::FORBIDDEN,
                format!(
                    "Forbidden (user={}, verb={verb}, resource=nodes, subresource(s)={subresources:?})",
                    caller.user
                ),
            ));
        }

        Ok(match route {
            Route::Stream(stream) => {
                let (response, splice) = relay::open(peer, node, &stream, request).await?;
                *self.upgraded.lock() = splice;
                response
            }
            Route::Health => text(StatusCode::OK, "ok"),
            Route::Pods => {
                let pods = peer.home_pods.select(|_, pod| (*pod.node == *node).then(|| pod.object.open()));
                server::json(&json!({"apiVersion": "v1", "kind": "PodList", "metadata": {}, "items": pods}))
            }
            Route::Summary => server::json(&usage.read(peer, node, |meter| meter.summary(node)).await),
            Route::ResourceMetrics => server::exposition(usage.read(peer, node, |meter| meter.exposition()).await),
            Route::NoMetrics => server::exposition(String::new()),
            Route::Unknown => text(StatusCode::NOT_FOUND, "a virtual node does not serve this path"),
        })
    }
}
