//! The backends at home that anyone on the peer may call, since their Service's copy there is open to outside callers.

use std::collections::BTreeSet;
use std::net::SocketAddrV4;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::Ingress;

use crate::k8s::object::{Key, MetaExt};
use crate::k8s::raw::{Projection, Raw, Unreadable};

/// The Services that one copy of kind `K` opens to callers from outside. A Service opens itself if it has a node port
/// or a load balancer, and an Ingress opens its backends.
#[derive(Debug, PartialEq)]
pub struct OpenedBy<K> {
    services: Vec<Key>,
    kind: std::marker::PhantomData<fn() -> K>,
}

impl<K> OpenedBy<K> {
    fn new(copy: &Raw, services: Vec<String>) -> Self {
        let services = services.into_iter().map(|name| Key::new(copy.metadata.namespace(), name)).collect();
        Self { services, kind: std::marker::PhantomData }
    }

    pub fn services(&self) -> impl Iterator<Item = &Key> {
        self.services.iter()
    }
}

impl Projection for OpenedBy<Service> {
    fn read(copy: &Raw) -> Result<Self, Unreadable> {
        let kind = copy.parse::<Service>()?.spec.and_then(|spec| spec.type_);
        let is_open = matches!(kind.as_deref(), Some("NodePort" | "LoadBalancer"));
        Ok(Self::new(copy, if is_open { vec![copy.metadata.name().to_owned()] } else { Vec::new() }))
    }
}

impl Projection for OpenedBy<Ingress> {
    fn read(copy: &Raw) -> Result<Self, Unreadable> {
        let spec = copy.parse::<Ingress>()?.spec.unwrap_or_default();
        let paths = spec.rules.into_iter().flatten().filter_map(|rule| rule.http).flat_map(|http| http.paths);
        let backends = paths.map(|path| path.backend).chain(spec.default_backend);
        Ok(Self::new(copy, backends.filter_map(|backend| Some(backend.service?.name)).collect()))
    }
}

/// The Service that an EndpointSlice belongs to, and each of the slice's addresses with each of its ports.
#[derive(Debug, PartialEq)]
pub struct Backends {
    service: Key,
    endpoints: Vec<SocketAddrV4>,
}

impl Projection for Backends {
    fn read(copy: &Raw) -> Result<Self, Unreadable> {
        let slice: EndpointSlice = copy.parse()?;
        let ports: Vec<u16> = slice.ports.iter().flatten().filter_map(|port| port.port?.try_into().ok()).collect();
        let mut endpoints = Vec::new();
        for address in slice.endpoints.iter().flatten().flat_map(|endpoint| &endpoint.addresses) {
            if let Ok(address) = address.parse() {
                endpoints.extend(ports.iter().map(|port| SocketAddrV4::new(address, *port)));
            }
        }
        let service = copy.metadata.label("kubernetes.io/service-name").unwrap_or_default();
        Ok(Self { service: Key::new(copy.metadata.namespace(), service), endpoints })
    }
}

/// The backends of the `open` Services. Only this home's foreign `namespaces` count, since any user of the peer can
/// give an object our labels.
pub fn endpoints(open: &BTreeSet<&Key>, slices: &[Arc<Backends>], namespaces: &[String]) -> BTreeSet<SocketAddrV4> {
    let is_exposed = |service: &Key| open.contains(service) && namespaces.contains(&service.namespace);
    slices.iter().filter(|slice| is_exposed(&slice.service)).flat_map(|slice| slice.endpoints.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{project, yaml};

    #[test]
    fn only_the_backends_of_a_service_that_the_account_opened_are_exposed() {
        let service = |namespace: &str, name: &str, kind: &str| {
            let text = format!("{{metadata: {{namespace: {namespace}, name: {name}}}, spec: {{type: {kind}}}}}");
            project::<OpenedBy<Service>>(&yaml(&text))
        };
        let services = [
            service("shop", "door", "NodePort"),
            service("shop", "db", "ClusterIP"),
            service("other", "db", "NodePort"),
        ];
        let ingress = project::<OpenedBy<Ingress>>(&yaml(
            "{metadata: {namespace: shop, name: web}, spec: {rules: [{http: {paths: [{pathType: Prefix, backend: {service: {name: web}}}]}}]}}",
        ));
        let slices = [("shop", "door", 1), ("shop", "web", 2), ("shop", "db", 3), ("other", "db", 4)].map(
            |(namespace, name, host)| {
                let metadata =
                    format!("{{namespace: {namespace}, name: x, labels: {{kubernetes.io/service-name: {name}}}}}");
                let body =
                    format!("addressType: IPv4, ports: [{{port: 80}}], endpoints: [{{addresses: [240.0.0.{host}]}}]");
                Arc::new(project(&yaml(&format!("{{metadata: {metadata}, {body}}}"))))
            },
        );
        let open = services.iter().flat_map(OpenedBy::services).chain(ingress.services()).collect();
        let found: Vec<_> = endpoints(&open, &slices, &["shop".to_owned()]).iter().map(ToString::to_string).collect();
        assert_eq!(found, ["240.0.0.1:80", "240.0.0.2:80"]);
    }
}
