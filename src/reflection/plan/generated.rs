//! What every foreign namespace gets besides copies: the way to the home API, and service variables.

use std::net::IpAddr;

use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{ConfigMap, Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice};
use kube::core::DynamicObject;

use super::kinds::endpoint_slice::{MANAGED_BY_US, SERVICE_NAME};
use super::reflector::sealed;
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::names::host_and_port;
use crate::k8s::object::{MetaExt, StringMap, string_map};
use crate::ownership::plan::Owner;

const CONFIG_MAP_LIMIT: usize = 1 << 20;

pub struct Inputs<'a> {
    pub owner: &'a Owner,
    /// The home API's address, if a person stated it.
    pub server: Option<&'a str>,
    /// Under a tunnel, the address that leads to the home API.
    pub transit: Option<IpAddr>,
    /// Gives the slice of home's kubernetes Service.
    pub api_slice: &'a dyn Fn() -> Option<EndpointSlice>,
    /// Gives the copies of the namespace's Services, which have the addresses that work on the peer.
    pub services: &'a dyn Fn() -> Vec<Service>,
}

pub type Generator = fn(&Inputs) -> Result<Option<DynamicObject>, Cause>;

/// The kind and the name of each generated object.
pub const ALL: [(&str, &str, Generator); 6] = [
    (Service::KIND, keys::HOME_API, |inputs| Ok(Some(api_service(inputs.owner, keys::HOME_API)))),
    (EndpointSlice::KIND, keys::HOME_API, |inputs| Ok(api_slice(inputs, keys::HOME_API))),
    (Service::KIND, keys::API_NAME, |inputs| Ok(Some(api_service(inputs.owner, keys::API_NAME)))),
    (EndpointSlice::KIND, keys::API_NAME, |inputs| Ok(api_slice(inputs, keys::API_NAME))),
    (ConfigMap::KIND, keys::HOME_API, |inputs| Ok(Some(api_variables(inputs.owner, inputs.server)))),
    (ConfigMap::KIND, keys::SERVICE_VARIABLES, |inputs| service_variables(inputs.owner, (inputs.services)()).map(Some)),
];

pub fn find(kind: &str, name: &str) -> Option<Generator> {
    ALL.into_iter()
        .find_map(|(own_kind, own_name, generator)| ((own_kind, own_name) == (kind, name)).then_some(generator))
}

fn finish(
    owner: &Owner,
    name: &str,
    labels: StringMap,
    object: &(impl kube::Resource<DynamicType = ()> + serde::Serialize),
) -> DynamicObject {
    sealed(object, owner.metadata(name, &owner.home, labels, StringMap::new()))
}

fn variables(owner: &Owner, name: &str, data: StringMap) -> DynamicObject {
    finish(owner, name, StringMap::new(), &ConfigMap { data: Some(data), ..ConfigMap::default() })
}

fn https(port: u16) -> ServicePort {
    ServicePort { name: Some("https".to_owned()), port: port.into(), ..ServicePort::default() }
}

fn api_service(owner: &Owner, name: &str) -> DynamicObject {
    let spec =
        ServiceSpec { type_: Some("ClusterIP".to_owned()), ports: Some(vec![https(443)]), ..ServiceSpec::default() };
    finish(owner, name, StringMap::new(), &Service { spec: Some(spec), ..Service::default() })
}

pub fn addresses_of(slice: &EndpointSlice) -> Vec<IpAddr> {
    slice.endpoints.iter().flatten().filter_map(|endpoint| endpoint.addresses.first()?.parse().ok()).collect()
}

/// Leads into the tunnel, or to the stated server if that is an address, or else to those of the kubernetes Service.
fn api_slice(inputs: &Inputs, name: &str) -> Option<DynamicObject> {
    let tunnelled = inputs.transit.filter(|_| inputs.server.is_none()).map(|transit| (vec![transit], 443));
    let stated =
        || inputs.server.and_then(host_and_port).and_then(|(host, port)| Some((vec![host.parse().ok()?], port.into())));
    let discovered =
        || (inputs.api_slice)().and_then(|slice| Some((addresses_of(&slice), slice.ports?.first()?.port?)));
    let (addresses, port) = tunnelled.or_else(stated).or_else(discovered)?;
    let conditions = Some(EndpointConditions { ready: Some(true), ..EndpointConditions::default() });
    let endpoint = |address: &IpAddr| Endpoint {
        addresses: vec![address.to_string()],
        conditions: conditions.clone(),
        ..Endpoint::default()
    };
    let slice = EndpointSlice {
        address_type: if addresses.first()?.is_ipv4() { "IPv4" } else { "IPv6" }.to_owned(),
        ports: Some(vec![EndpointPort { name: Some("https".to_owned()), port: Some(port), ..EndpointPort::default() }]),
        endpoints: Some(addresses.iter().map(endpoint).collect()),
        ..EndpointSlice::default()
    };
    Some(finish(inputs.owner, name, string_map([(SERVICE_NAME, name), MANAGED_BY_US]), &slice))
}

/// Overrides each of the variables that the peer's kubelet sets for its own API.
fn api_variables(owner: &Owner, server: Option<&str>) -> DynamicObject {
    let (host, port) = server.and_then(host_and_port).unwrap_or((keys::API_NAME.to_owned(), 443));
    let mut data = StringMap::new();
    for port in [443, port] {
        add_variables(&mut data, "kubernetes", &host, &[https(port)]);
    }
    data.insert("KUBERNETES_PORT_443_TCP".to_owned(), data["KUBERNETES_PORT"].clone());
    data.insert("KUBERNETES_PORT_443_TCP_PORT".to_owned(), port.to_string());
    variables(owner, keys::HOME_API, data)
}

fn service_variables(owner: &Owner, copies: impl IntoIterator<Item = Service>) -> Result<DynamicObject, Cause> {
    let mut data = StringMap::new();
    for Service { metadata, spec, .. } in
        copies.into_iter().filter(|copy| find(Service::KIND, copy.metadata.name()).is_none())
    {
        let ServiceSpec { cluster_ip, ports, .. } = spec.unwrap_or_default();
        if let Some(address) = cluster_ip.and_then(|address| address.parse::<IpAddr>().ok()) {
            add_variables(&mut data, metadata.name(), &address.to_string(), &ports.unwrap_or_default());
        }
    }
    if data.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > CONFIG_MAP_LIMIT {
        let message = "This namespace's service variables exceed 1 MiB. Set enableServiceLinks: false on the pod.";
        return Err(Cause::new(Reason::TooManyServices, message));
    }
    Ok(variables(owner, keys::SERVICE_VARIABLES, data))
}

fn add_variables(data: &mut StringMap, service: &str, host: &str, ports: &[ServicePort]) {
    let shout = |name: &str| name.to_uppercase().replace('-', "_");
    let mut set = |suffix: &str, value: &str| data.insert(format!("{}_{suffix}", shout(service)), value.to_owned());
    let in_url = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    set("SERVICE_HOST", host);
    for (index, port) in ports.iter().enumerate() {
        let (number, protocol) = (port.port.to_string(), port.protocol.as_deref().unwrap_or("TCP").to_lowercase());
        let (url, link) = (format!("{protocol}://{in_url}:{number}"), format!("PORT_{number}_{}", shout(&protocol)));
        if index == 0 {
            set("SERVICE_PORT", &number);
            set("PORT", &url);
        }
        if let Some(name) = port.name.as_ref().filter(|name| !name.is_empty()) {
            set(&format!("SERVICE_PORT_{}", shout(name)), &number);
        }
        for (suffix, value) in [("", url.as_str()), ("_PROTO", &protocol), ("_PORT", &number), ("_ADDR", host)] {
            set(&format!("{link}{suffix}"), value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{owner, typed};
    use crate::k8s::object::named;

    #[test]
    fn variables_are_a_kubelets() {
        let services: Vec<_> = typed(
            "
            - {metadata: {name: my-db}, spec: {clusterIP: 10.96.0.7, ports: [{name: sql-main, port: 5432}, {port: 53, protocol: UDP}]}}
            - {metadata: {name: six}, spec: {clusterIP: 'fd00::7', ports: [{port: 80}]}}
            - {metadata: {name: headless}, spec: {clusterIP: None, ports: [{port: 80}]}}",
        );
        let all = [
            service_variables(&owner(), services).unwrap(),
            api_variables(&owner(), None),
            api_variables(&owner(), Some("https://api.test:6443")),
        ];
        insta::assert_yaml_snapshot!(all.map(|map| map.data["data"].clone()));
    }

    #[test]
    fn a_thousand_services_fit_and_ten_thousand_are_refused() {
        let many = |count| {
            let spec: Option<ServiceSpec> = typed("{clusterIP: 10.96.100.100, ports: [{name: http, port: 8080}]}");
            (0..count).map(move |number| Service {
                metadata: named(&format!("service-{number}")),
                spec: spec.clone(),
                status: None,
            })
        };
        assert!(service_variables(&owner(), many(1000)).is_ok());
        assert_eq!(service_variables(&owner(), many(10_000)).unwrap_err().reason, Reason::TooManyServices);
    }
}
