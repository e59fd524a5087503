//! The names and addresses in a text that may be those of Services or pods at home.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use crate::k8s::names::is_dns_label;
use crate::k8s::object::{Key, MetaExt};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Address(IpAddr),
    Name(ServiceName),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceName {
    pub service: Key,
    /// It has the label `svc`, so it cannot be a file's name or a host on the internet.
    pub is_qualified: bool,
    /// It ends in a dot.
    pub is_absolute: bool,
    /// It names one pod of a headless Service.
    pub is_of_a_member: bool,
}

fn service_name(word: &str) -> Option<ServiceName> {
    let labels: Vec<_> = word.trim_matches('.').split('.').collect();
    let suffix = labels.iter().rposition(|label| *label == "svc");
    let [members @ .., service, namespace] = &labels[..suffix.unwrap_or(labels.len())] else { return None };
    if !is_dns_label(service) || !is_dns_label(namespace) || (suffix.is_none() && members.len() > 1) {
        return None;
    }
    Some(ServiceName {
        service: Key::new(*namespace, *service),
        is_qualified: suffix.is_some(),
        is_absolute: suffix.is_some() && word.ends_with('.'),
        is_of_a_member: !members.is_empty(),
    })
}

pub fn hosts_in(text: &str) -> impl Iterator<Item = Host> {
    let is_separator = |character: char| !character.is_ascii_alphanumeric() && !"-.".contains(character);
    let words = text.split(is_separator).filter(|word| word.contains('.'));
    words.filter_map(|word| match word.parse::<std::net::Ipv4Addr>() {
        // An address that ends in 0 is as a rule that of a range, as in a list of trusted proxies.
        Ok(address) => (address.octets()[3] != 0).then_some(Host::Address(address.into())),
        Err(_) => service_name(word).map(Host::Name),
    })
}

/// What matters of a ConfigMap or a Secret that a pod uses.
#[derive(Debug, Default, PartialEq)]
pub struct Contents {
    pub hosts: BTreeSet<Host>,
    /// The service account whose lasting token it holds.
    pub token_of: Option<String>,
}

impl Contents {
    fn of<'a>(values: impl Iterator<Item = (&'a String, &'a [u8])>) -> Self {
        let mut hosts = BTreeSet::new();
        for (_, value) in values.filter(|(key, _)| !key.eq_ignore_ascii_case("no_proxy")) {
            hosts.extend(hosts_in(&String::from_utf8_lossy(value)));
        }
        Self { hosts, token_of: None }
    }

    pub fn of_config_map(map: &ConfigMap) -> Self {
        let binary = map.binary_data.iter().flatten().map(|(key, value)| (key, &value.0[..]));
        Self::of(map.data.iter().flatten().map(|(key, value)| (key, value.as_bytes())).chain(binary))
    }

    pub fn of_secret(secret: &Secret) -> Self {
        let is_token = secret.type_.as_deref() == Some("kubernetes.io/service-account-token");
        let account = secret.metadata.annotation("kubernetes.io/service-account.name").filter(|_| is_token);
        let values = secret.data.iter().flatten().map(|(key, value)| (key, &value.0[..]));
        Self { token_of: account.map(str::to_owned), ..Self::of(values) }
    }
}
