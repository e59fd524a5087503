//! Finds the names and addresses in a text that may be those of Services or pods at home.
//!
//! A pod that mentions such a *host* may not reach it from a peer, so `ties` checks each one.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use crate::k8s::names::is_dns_label;
use crate::k8s::object::{Key, MetaExt};

/// An IP address or a DNS name that may belong to a Service or a pod at home.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Address(IpAddr),
    Name(ServiceName),
}

/// A DNS name, read as that of a Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceName {
    pub service: Key,
    /// The name has the label `svc`, so it cannot be a file's name or a host on the internet.
    pub is_qualified: bool,
    /// The name ends in a dot.
    pub is_absolute: bool,
    /// The name is that of one pod of a headless Service.
    pub names_a_pod: bool,
}

/// Reads `[POD.]SERVICE.NAMESPACE`, or `[ANYTHING.]SERVICE.NAMESPACE.svc[.DOMAIN]`.
fn service_name(word: &str) -> Option<ServiceName> {
    let mut labels: Vec<_> = word.trim_matches('.').split('.').collect();
    let svc_position = labels.iter().rposition(|label| *label == "svc");
    if let Some(position) = svc_position {
        labels.truncate(position);
    }
    let is_qualified = svc_position.is_some();
    let namespace = labels.pop()?;
    let service = labels.pop()?;
    let pod_labels = labels.len();
    if !is_dns_label(service) || !is_dns_label(namespace) || (!is_qualified && pod_labels > 1) {
        return None;
    }
    Some(ServiceName {
        service: Key::new(namespace, service),
        is_qualified,
        is_absolute: is_qualified && word.ends_with('.'),
        names_a_pod: pod_labels > 0,
    })
}

fn host(word: &str) -> Option<Host> {
    match word.parse::<Ipv4Addr>() {
        // An address that ends in 0 is as a rule that of a range, as in a list of trusted proxies.
        Ok(address) if matches!(address.octets(), [.., 0]) => None,
        Ok(address) => Some(Host::Address(address.into())),
        Err(_) => service_name(word).map(Host::Name),
    }
}

pub fn hosts_in(text: &str) -> impl Iterator<Item = Host> {
    let is_separator = |character: char| !character.is_ascii_alphanumeric() && !"-.".contains(character);
    text.split(is_separator).filter(|word| word.contains('.')).filter_map(host)
}

/// What matters of a ConfigMap or a Secret that a pod uses.
#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    pub hosts: BTreeSet<Host>,
    /// The service account whose long-lived token the Secret holds.
    pub token_of: Option<String>,
}

impl Contents {
    pub fn of_config_map(map: &ConfigMap) -> Self {
        let mut contents = Self::default();
        for (key, value) in map.data.iter().flatten() {
            contents.add_hosts(key, value.as_bytes());
        }
        for (key, ByteString(value)) in map.binary_data.iter().flatten() {
            contents.add_hosts(key, value);
        }
        contents
    }

    pub fn of_secret(secret: &Secret) -> Self {
        let mut contents = Self::default();
        for (key, ByteString(value)) in secret.data.iter().flatten() {
            contents.add_hosts(key, value);
        }
        if secret.type_.as_deref() == Some("kubernetes.io/service-account-token") {
            contents.token_of = secret.metadata.annotation("kubernetes.io/service-account.name").map(str::to_owned);
        }
        contents
    }

    fn add_hosts(&mut self, key: &str, value: &[u8]) {
        // A list of exemptions from a proxy names hosts that the pod need not call.
        if !key.eq_ignore_ascii_case("no_proxy") {
            self.hosts.extend(hosts_in(&String::from_utf8_lossy(value)));
        }
    }
}
