//! Answers the requests of one connection.

use std::sync::Weak;

use futures::future::BoxFuture;
use http::{HeaderValue, Request, StatusCode, header};
use hyper::body::Incoming;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;

use super::plan::Route;
use super::{Kubelet, RECONNECTING, relay};
use crate::k8s::Error;
use crate::k8s::server::{self, Response, text};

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
        let node = self.kubelet.nodes.lock().get(&self.port).and_then(Weak::upgrade);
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

    async fn try_answer(&self, served: &super::ServedNode, request: Request<Incoming>) -> Result<Response, Error> {
        let (authorizer, node) = (&self.kubelet.authorizer, served.name.as_str());
        let Some(caller) = authorizer.authenticate(self.chain, request.headers()).await? else {
            return Ok(text(StatusCode::UNAUTHORIZED, "Unauthorized"));
        };
        let route = Route::parse(request.uri().path(), request.uri().query().unwrap_or_default());
        let (verb, subresources) = route.permission();
        if !authorizer.authorise(&caller, node, verb, subresources).await? {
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
                let (response, splice) = relay::open(&served.backend, node, &stream, request).await?;
                *self.upgraded.lock() = splice;
                response
            }
            Route::Health => text(StatusCode::OK, "ok"),
            Route::Pods => {
                let items = served.backend.home_pods.select(|_, pod| (*pod.node == *node).then(|| pod.object.open()));
                server::json(&k8s_openapi::List { items, metadata: ListMeta::default() })
            }
            Route::Summary => server::json(&super::usage::read(served, |meter| meter.summary(node)).await),
            Route::ResourceMetrics => {
                server::exposition(super::usage::read(served, super::plan::usage::Meter::exposition).await)
            }
            Route::Cadvisor => {
                server::exposition(super::usage::read(served, super::plan::usage::Meter::cadvisor).await)
            }
            Route::NoMetrics => server::exposition(String::new()),
            Route::Unknown => text(StatusCode::NOT_FOUND, "a virtual node does not serve this path"),
        })
    }
}
