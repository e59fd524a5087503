//! EndpointSlices. The peer publishes the backends that run there, so copies carry only those that run elsewhere.

use std::net::IpAddr;

use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};

use crate::k8s::object::{MetaExt, non_empty, string_map};
use crate::reflection::plan::{Draft, Reflector, Target};

pub const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub const MANAGED_BY_US: (&str, &str) = ("endpointslice.kubernetes.io/managed-by", "spillway.dev");

pub(super) fn reflector() -> Reflector {
    Reflector {
        // Where the Service's name is someone else's, our slices would add backends to their Service.
        parent: Some((Service::KIND, SERVICE_NAME)),
        marker: Some(MANAGED_BY_US),
        ..Reflector::of(translate)
    }
}

fn translate(slice: EndpointSlice, target: &Target, draft: &mut Draft) -> Option<EndpointSlice> {
    let from_selector = slice.metadata.label(MANAGED_BY_US.0) == Some("endpointslice-controller.k8s.io");
    let is_on_peer = |endpoint: &Endpoint| {
        from_selector && target.virtual_nodes.iter().any(|node| endpoint.node_name.as_ref() == Some(&node.name))
    };
    let translate = |Endpoint { addresses, conditions, hostname, .. }| {
        let address = addresses.into_iter().next()?;
        // A backend that is no pod, such as a managed database, has one address wherever it is used.
        let is_pod = from_selector
            || address.parse().is_ok_and(|address: IpAddr| {
                target.addressing.home_ranges.iter().any(|range| range.contains(&address))
            });
        let address = if is_pod { target.addressing.on_peer(&address)?.to_string() } else { address };
        // Node names, zones and hints describe home, and would steer the peer's kube-proxy wrongly.
        Some(Endpoint { addresses: vec![address], conditions, hostname, ..Endpoint::default() })
    };
    let endpoints =
        slice.endpoints.into_iter().flatten().filter(|endpoint| !is_on_peer(endpoint)).filter_map(translate);
    draft.labels.retain(|key, _| key == SERVICE_NAME || key.starts_with("service.kubernetes.io/"));
    draft.labels.extend(string_map([MANAGED_BY_US]));
    Some(EndpointSlice { endpoints: Some(non_empty(endpoints.collect())?), ..slice })
}

#[cfg(test)]
mod tests {

    use crate::fixtures::yaml;
    use crate::network::plan::Addressing;
    use crate::reflection::plan::Demand;
    use crate::reflection::plan::tests::{copy, copy_with};

    #[test]
    fn slices_carry_only_backends_that_run_elsewhere() {
        let source = "
            metadata: {labels: {endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io}}
            endpoints:
            - {addresses: [10.1.0.5], nodeName: real, zone: a, hostname: db-0, targetRef: {}, conditions: {ready: true}}
            - {addresses: [10.2.0.5], nodeName: spillway-farm}";
        assert_eq!(
            copy("EndpointSlice", source)["endpoints"],
            yaml("[{addresses: [10.1.0.5], hostname: db-0, conditions: {ready: true}}]")
        );
        let hidden = |source| copy_with("EndpointSlice", source, "", &Addressing::default(), Demand::Blanket).object;
        assert_eq!(hidden(source), None);
        assert!(hidden("endpoints: [{addresses: [192.0.2.1]}]").is_some());
    }
}
