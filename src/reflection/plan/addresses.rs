//! Home's names and addresses in a foreign pod: the host aliases that keep names true, and Warnings for the rest.

use std::collections::BTreeSet;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{HostAlias, PodSpec};

use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::k8s::object::Key;
use crate::network::plan::Addressing;
use crate::ownership::plan::Owner;

/// Each alias is a line in every pod's spec.
const MOST_ALIASES: usize = 100;

/// What is known of home's Services on one peer.
pub trait Directory {
    /// Whether the namespace has another name on the peer.
    fn is_renamed(&self, namespace: &str) -> bool;
    fn services_in(&self, namespace: &str) -> Vec<Key>;
    /// The cluster IP of the Service's copy.
    fn address_of_copy(&self, service: &Key) -> Option<IpAddr>;
    /// The Service that has this cluster IP at home.
    fn service_at(&self, address: IpAddr) -> Option<Key>;
}

/// Whatever looks like a host in the pod's commands and variables.
fn mentioned(spec: &PodSpec) -> BTreeSet<&str> {
    let containers = || spec.init_containers.iter().flatten().chain(&spec.containers);
    let arguments = containers().flat_map(|container| container.command.iter().chain(&container.args).flatten());
    let variables = containers().flat_map(|container| container.env.iter().flatten());
    let values = variables
        .filter(|variable| !variable.name.eq_ignore_ascii_case("no_proxy"))
        .flat_map(|variable| &variable.value);
    let words = arguments
        .chain(values)
        .flat_map(|text| text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"-.".contains(letter)));
    words.filter(|word| word.contains('.')).collect()
}

/// The Service that a name is of, and whether a hosts file can hold the name: it is neither absolute nor a member's.
fn service_named(host: &str, domain: &str) -> Option<(Key, bool)> {
    let relative = host.trim_end_matches('.');
    let short = relative.strip_suffix(&format!(".svc.{domain}")).or(relative.strip_suffix(".svc")).unwrap_or(relative);
    let (rest, namespace) = short.rsplit_once('.')?;
    let service = rest.rsplit('.').next()?;
    Some((Key::new(namespace, service), relative == host && service == rest))
}

/// Aliases for the Services of renamed namespaces: those that the pod mentions, then all of its own namespace.
pub fn host_aliases(spec: &PodSpec, owner: &Owner, domain: &str, directory: &dyn Directory) -> Vec<HostAlias> {
    let named = mentioned(spec).into_iter().filter_map(|host| Some(service_named(host, domain)?.0));
    let named: BTreeSet<_> = named.filter(|service| directory.is_renamed(&service.namespace)).collect();
    let own =
        if owner.namespace == owner.foreign_namespace { Vec::new() } else { directory.services_in(&owner.namespace) };
    let alias = |service: &Key| {
        let short = format!("{}.{}", service.name, service.namespace);
        let hostnames = Some(vec![format!("{short}.svc.{domain}"), format!("{short}.svc"), short]);
        Some(HostAlias { ip: directory.address_of_copy(service)?.to_string(), hostnames })
    };
    named
        .iter()
        .chain(own.iter().filter(|service| !named.contains(service)))
        .filter_map(alias)
        .take(MOST_ALIASES)
        .collect()
}

/// The Warning for what the pod mentions and will not reach.
pub fn warning(spec: &PodSpec, domain: &str, addressing: &Addressing, directory: &dyn Directory) -> Option<Cause> {
    let fault = |host: &str| {
        if let Ok(address) = host.parse() {
            return match directory.service_at(address) {
                Some(service) => {
                    Some(format!("{host} is the cluster IP of Service {service} only at home; use its DNS name"))
                }
                None => addressing.misleads(address).then(|| {
                    format!("the pod address {host} is home's, and the clusters' ranges overlap; use a DNS name")
                }),
            };
        }
        let (service, fits_hosts_file) = service_named(host, domain)?;
        if service == Key::new("default", "kubernetes") {
            return (!fits_hosts_file)
                .then(|| format!("{host} leads to the peer's API; drop its last dot, or use KUBERNETES_SERVICE_HOST"));
        }
        let is_aliased = || fits_hosts_file && directory.address_of_copy(&service).is_some();
        (directory.is_renamed(&service.namespace) && !is_aliased())
            .then(|| format!("DNS does not know {host}, since namespace {} has another name; leave the namespace out, or use that name", service.namespace))
    };
    let faults: Vec<_> = mentioned(spec).into_iter().filter_map(fault).take(3).collect();
    (!faults.is_empty())
        .then(|| Cause::new(Reason::AddressNotTranslated, format!("On the peer, {}.", faults.join(". Also, "))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{owner, typed};

    struct Known;

    impl Directory for Known {
        fn is_renamed(&self, namespace: &str) -> bool {
            ["shop", "other"].contains(&namespace)
        }
        fn services_in(&self, namespace: &str) -> Vec<Key> {
            ["web", "headless"].map(|name| Key::new(namespace, name)).into()
        }
        fn address_of_copy(&self, service: &Key) -> Option<IpAddr> {
            (service.name != "headless").then(|| typed("10.0.0.1"))
        }
        fn service_at(&self, address: IpAddr) -> Option<Key> {
            (address == typed::<IpAddr>("10.96.0.7")).then(|| Key::new("shop", "web"))
        }
    }

    #[test]
    fn a_mentioned_name_gets_an_alias_or_a_warning() {
        let tunnel = Addressing::through_tunnel(Vec::new(), Some(crate::tunnel::plan::tests::layout()), true);
        for (text, aliased, warned) in [
            ("python main.py --to db.plain https://kubernetes.default.svc 0.0.0.0", "web.shop", ""),
            ("postgres://u:secret@db.other.svc.cluster.local:5432", "db.other web.shop", ""),
            ("a-0.headless.shop", "web.shop", "DNS does not know a-0.headless.shop"),
            ("kubernetes.default.svc.cluster.local.", "web.shop", "the peer's API"),
            ("http://10.96.0.7/", "web.shop", "cluster IP of Service shop/web"),
            ("10.1.0.5:80", "web.shop", "ranges overlap"),
        ] {
            let spec = typed(&format!("containers: [{{name: c, env: [{{name: X, value: '{text}'}}]}}]"));
            let aliases = host_aliases(&spec, &owner(), "cluster.local", &Known);
            let names: Vec<_> = aliases.into_iter().filter_map(|alias| alias.hostnames?.pop()).collect();
            let message =
                warning(&spec, "cluster.local", &tunnel, &Known).map(|cause| cause.message).unwrap_or_default();
            assert_eq!(names.join(" "), aliased);
            assert!(message.contains(warned) && message.is_empty() == warned.is_empty(), "{text}: {message}");
        }
    }
}
