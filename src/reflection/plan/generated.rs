//! What every foreign namespace gets besides copies: the way to the home API, and service variables.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::services::{MANAGED_BY, MANAGER};
use super::{Reflected, SERVICE_NAME};
use crate::api::condition::Cause;
use crate::api::{StringMap, keys};
use crate::k8s::object::{items, name_of, text};
use crate::ownership::plan::{Owner, seal};

pub const ALL: [(Reflected, &str); 4] = [
    (Reflected::Service, keys::HOME_API),
    (Reflected::Slice, keys::HOME_API),
    (Reflected::ConfigMap, keys::HOME_API),
    (Reflected::ConfigMap, keys::SERVICE_VARIABLES),
];

const CONFIG_MAP_LIMIT: usize = 1 << 20;
/// Every API server's certificate covers this name; foreign pods get a host alias for it.
const API_NAME: &str = "kubernetes.default.svc";

fn finish(owner: &Owner, name: &str, labels: StringMap, mut body: Value) -> Value {
    body["metadata"] = owner.metadata(name, &owner.home, labels, StringMap::new());
    seal(body)
}

pub fn host_and_port(server: &str) -> Option<(String, u16)> {
    let url: http::Uri = server.parse().ok()?;
    Some((url.host()?.trim_matches(['[', ']']).to_owned(), url.port_u16().unwrap_or(443)))
}

pub fn api_service(owner: &Owner) -> Value {
    finish(
        owner,
        keys::HOME_API,
        StringMap::new(),
        json!({"spec": {"type": "ClusterIP", "ports": [{"name": "https", "port": 443}]}}),
    )
}

/// The home API's addresses and port: those of `server` if that is an address, else those of the kubernetes Service.
pub fn api_endpoints(server: Option<&str>, discovered: &Value) -> Option<(Vec<IpAddr>, u64)> {
    let stated = server.and_then(host_and_port).and_then(|(host, port)| Some((vec![host.parse().ok()?], port.into())));
    let found =
        items(&discovered["endpoints"]).iter().filter_map(|endpoint| text(&endpoint["addresses"][0]).parse().ok());
    stated.or_else(|| Some((found.collect(), discovered["ports"][0]["port"].as_u64()?)))
}

pub fn api_slice(owner: &Owner, addresses: &[IpAddr], port: u64) -> Option<Value> {
    let endpoints: Vec<_> =
        addresses.iter().map(|address| json!({"addresses": [address], "conditions": {"ready": true}})).collect();
    let body = json!({"addressType": if addresses.first()?.is_ipv4() { "IPv4" } else { "IPv6" }, "ports": [{"name": "https", "port": port}], "endpoints": endpoints});
    Some(finish(
        owner,
        keys::HOME_API,
        [(SERVICE_NAME, keys::HOME_API), (MANAGED_BY, MANAGER)]
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .into(),
        body,
    ))
}

/// Overrides each of the variables that the peer's kubelet sets for its own API.
pub fn api_variables(owner: &Owner, server: Option<&str>) -> Value {
    let (host, port) = server.and_then(host_and_port).unwrap_or((API_NAME.to_owned(), 443));
    let mut data = StringMap::new();
    for port in [443, port] {
        add_variables(&mut data, "kubernetes", &host, &[json!({"name": "https", "port": port})]);
    }
    data.insert("KUBERNETES_PORT_443_TCP".to_owned(), data["KUBERNETES_PORT"].clone());
    data.insert("KUBERNETES_PORT_443_TCP_PORT".to_owned(), port.to_string());
    finish(owner, keys::HOME_API, StringMap::new(), json!({"data": data}))
}

/// `copies` are the Services on the peer, which have the addresses that work there.
pub fn service_variables(owner: &Owner, copies: impl IntoIterator<Item = Value>) -> Result<Value, Cause> {
    let mut data = StringMap::new();
    for copy in copies.into_iter().filter(|copy| name_of(copy) != keys::HOME_API) {
        if let Ok(address) = text(&copy["spec"]["clusterIP"]).parse::<IpAddr>() {
            add_variables(&mut data, name_of(&copy), &address.to_string(), items(&copy["spec"]["ports"]));
        }
    }
    if data.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > CONFIG_MAP_LIMIT {
        return Err(Cause::new(
            "TooManyServices",
            "This namespace's service variables exceed 1 MiB. Set enableServiceLinks: false on the pod.",
        ));
    }
    Ok(finish(owner, keys::SERVICE_VARIABLES, StringMap::new(), json!({"data": data})))
}

fn add_variables(data: &mut StringMap, service: &str, host: &str, ports: &[Value]) {
    let shout = |name: &str| name.to_uppercase().replace('-', "_");
    let mut set = |suffix: &str, value: &str| data.insert(format!("{}_{suffix}", shout(service)), value.to_owned());
    let in_url = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    set("SERVICE_HOST", host);
    for (index, port) in ports.iter().enumerate() {
        let (number, protocol) = (port["port"].to_string(), port["protocol"].as_str().unwrap_or("TCP").to_lowercase());
        let (url, link) = (format!("{protocol}://{in_url}:{number}"), format!("PORT_{number}_{}", shout(&protocol)));
        if index == 0 {
            set("SERVICE_PORT", &number);
            set("PORT", &url);
        }
        if !text(&port["name"]).is_empty() {
            set(&format!("SERVICE_PORT_{}", shout(text(&port["name"]))), &number);
        }
        for (suffix, value) in [("", url.as_str()), ("_PROTO", &protocol), ("_PORT", &number), ("_ADDR", host)] {
            set(&format!("{link}{suffix}"), value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{owner, yaml};

    #[test]
    fn variables_are_a_kubelets() {
        let services = yaml(
            "
            - {metadata: {name: my-db}, spec: {clusterIP: 10.96.0.7, ports: [{name: sql-main, port: 5432}, {port: 53, protocol: UDP}]}}
            - {metadata: {name: six}, spec: {clusterIP: 'fd00::7', ports: [{port: 80}]}}
            - {metadata: {name: headless}, spec: {clusterIP: None, ports: [{port: 80}]}}",
        );
        let all = [
            service_variables(&owner(), items(&services).to_vec()).unwrap(),
            api_variables(&owner(), None),
            api_variables(&owner(), Some("https://api.test:6443")),
        ];
        insta::assert_yaml_snapshot!(all.map(|map| map["data"].clone()));
    }

    #[test]
    fn a_thousand_services_fit_and_ten_thousand_are_refused() {
        let many = |count| {
            (0..count).map(|number| json!({"metadata": {"name": format!("service-{number}")}, "spec": {"clusterIP": "10.96.100.100", "ports": [{"name": "http", "port": 8080}]}}))
        };
        assert!(service_variables(&owner(), many(1000)).is_ok());
        assert_eq!(service_variables(&owner(), many(10_000)).unwrap_err().reason, "TooManyServices");
    }
}
