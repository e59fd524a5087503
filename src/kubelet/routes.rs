//! Answers the requests of one connection.

use std::sync::Weak;

use http::{HeaderValue, Request, StatusCode, header};
use hyper::body::Incoming;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;

use super::plan::usage::Meter;
use super::plan::{Permission, Route};
use super::relay::{self, Splice};
use super::{Kubelet, RECONNECTING, ServedNode, usage};
use crate::k8s::Error;
use crate::k8s::server::{self, Response, text};

/// One TLS connection to the port of a virtual node.
pub(super) struct Connection<'a> {
    pub kubelet: &'a Kubelet,
    /// A connection can outlive a node, whose port then passes to another. So each request looks its node up.
    pub port: u16,
    /// The client's certificates.
    pub chain: &'a [CertificateDer<'static>],
    /// The future that copies bytes to and from the peer, once a request has upgraded the connection.
    pub splice: Mutex<Option<Splice>>,
}

impl Connection<'_> {
    pub async fn answer(&self, request: Request<Incoming>) -> Response {
        let node = self.kubelet.nodes_by_port.lock().get(&self.port).and_then(Weak::upgrade);
        let Some(node) = node else {
            let mut response = text(StatusCode::SERVICE_UNAVAILABLE, RECONNECTING);
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            return response;
        };
        self.try_answer(&node, request).await.unwrap_or_else(|error| {
            error.count(&node.backend.peer.name);
            text(StatusCode::SERVICE_UNAVAILABLE, format!("{} cannot serve this now: {error}", node.name))
        })
    }

    async fn try_answer(&self, node: &ServedNode, request: Request<Incoming>) -> Result<Response, Error> {
        let authorizer = &self.kubelet.authorizer;
        let Some(caller) = authorizer.authenticate(self.chain, request.headers()).await? else {
            return Ok(text(StatusCode::UNAUTHORIZED, "Unauthorized"));
        };
        let route = Route::parse(request.uri().path(), request.uri().query().unwrap_or_default());
        let permission = route.permission();
        if !authorizer.authorise(&caller, &node.name, &permission).await? {
            let Permission { verb, subresources } = permission;
            let user = caller.user;
            let message =
                format!("Forbidden (user={user}, verb={verb}, resource=nodes, subresource(s)={subresources:?})");
            return Ok(text(StatusCode::FORBIDDEN, message));
        }
        Ok(match route {
            Route::Stream(stream) => {
                let opened = relay::open(&node.backend, &node.name, &stream, request).await?;
                *self.splice.lock() = opened.splice;
                opened.response
            }
            Route::Health => text(StatusCode::OK, "ok"),
            Route::Pods => pod_list(node),
            Route::Summary => server::json(&usage::read(node, |meter| meter.summary(&node.name)).await),
            Route::ResourceMetrics => server::exposition(usage::read(node, Meter::exposition).await),
            Route::Cadvisor => server::exposition(usage::read(node, Meter::cadvisor).await),
            Route::NoMetrics => server::exposition(String::new()),
            Route::Unknown => text(StatusCode::NOT_FOUND, "a virtual node does not serve this path"),
        })
    }
}

fn pod_list(node: &ServedNode) -> Response {
    let pods = node.backend.home_pods.select(|_, pod| (*pod.node == *node.name).then(|| pod.clone()));
    let items = pods.iter().map(|pod| pod.object.open()).collect();
    server::json(&k8s_openapi::List { items, metadata: ListMeta::default() })
}
