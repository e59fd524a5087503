//! EndpointSlices. The peer publishes the backends that run there, so copies carry only those that run elsewhere.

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
    // To a node-local Service the peer is one node, so its backends there are the only ones.
    let is_ready = |endpoint: &Endpoint| endpoint.conditions.as_ref().is_none_or(|state| state.ready != Some(false));
    let service = || target.parent?.open_as::<Service>()?.spec;
    if slice.endpoints.iter().flatten().any(|endpoint| is_on_peer(endpoint) && is_ready(endpoint))
        && service().is_some_and(|spec| super::service::is_node_local(&spec))
    {
        return None;
    }
    let translate = |Endpoint { addresses, conditions, hostname, .. }| {
        let address = addresses.into_iter().next()?;
        // A backend that is no pod, such as a managed database, has one address wherever it is used.
        let is_pod = from_selector || address.parse().is_ok_and(|address| target.addressing.is_of_a_pod(address));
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

    #[test]
    fn a_node_local_service_falls_back_on_other_backends_only_without_its_own() {
        for (policy, is_ready, is_copied) in [("Local", true, false), ("Local", false, true), ("Cluster", true, true)] {
            let source = format!("
        parent: {{spec: {{internalTrafficPolicy: {policy}}}}}
        metadata: {{labels: {{endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io}}}}
        endpoints: [{{addresses: [10.1.0.5]}}, {{addresses: [10.2.0.5], nodeName: spillway-farm, conditions: {{ready: {is_ready}}}}}]");
            assert_eq!(copy("EndpointSlice", &source).is_object(), is_copied, "{policy} {is_ready}");
        }
    }

    #[test]
    fn a_hand_made_slice_may_name_any_pod_as_home_shows_it() {
        let tunnel = Addressing::through_tunnel(Vec::new(), Some(crate::tunnel::plan::tests::layout()), true);
        let source = "endpoints: [{addresses: [248.0.1.5]}, {addresses: [10.1.1.5]}, {addresses: [192.0.2.1]}]";
        let copy = copy_with("EndpointSlice", source, "", &tunnel, Demand::Blanket).object.unwrap();
        assert_eq!(
            copy.data["endpoints"],
            yaml("[{addresses: [10.1.1.5]}, {addresses: [240.0.1.5]}, {addresses: [192.0.2.1]}]")
        );
    }
}
