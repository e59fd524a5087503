//! Services, their slices, and Ingresses.
//!
//! A copy keeps its selector, so the peer itself publishes the backends that run there, even while
//! home is away. Slices therefore carry only the backends that run elsewhere.

use serde_json::{Value, json};

use super::{Context, Draft, SERVICE_NAME, pick};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::k8s::object::{annotation, is_yes, items, label, take, text};
use crate::ownership::plan::falls_under;

pub(super) const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
pub(super) const MANAGER: &str = "spillway.dev";
const CLOUD_ANNOTATIONS: [&str; 7] = [
    "service.beta.kubernetes.io/",
    "service.kubernetes.io/load-balancer",
    "cloud.google.com/",
    "networking.gke.io/",
    "metallb.",
    "lbipam.cilium.io/",
    "tailscale.com/",
];

pub(super) fn service(source: &Value, draft: &mut Draft) -> Value {
    let home = &source["spec"];
    let is_headless = home["clusterIP"] == "None";
    let kind = match (text(&home["type"]), annotation(source, keys::FOREIGN_TYPE)) {
        ("ExternalName", _) => "ExternalName",
        (_, Some(asked @ ("ClusterIP" | "NodePort" | "LoadBalancer"))) if !is_headless => asked,
        (kind, asked) => {
            let unusable = |asked| {
                Cause::new(
                    "InvalidAnnotation",
                    format!(
                        "{}: {asked} is ignored. Use ClusterIP, NodePort or LoadBalancer, on a Service that is not headless.",
                        keys::FOREIGN_TYPE
                    ),
                )
            };
            draft.warnings.extend(asked.map(unusable));
            if kind == "NodePort" { kind } else { "ClusterIP" }
        }
    };
    let mut spec = pick(
        home,
        &[
            "selector",
            "ports",
            "externalName",
            "publishNotReadyAddresses",
            "sessionAffinity",
            "sessionAffinityConfig",
            "internalTrafficPolicy",
            "trafficDistribution",
        ],
    );
    spec["type"] = kind.into();
    if is_headless {
        spec["clusterIP"] = "None".into();
    }
    if matches!(text(&home["ipFamilyPolicy"]), "PreferDualStack" | "RequireDualStack") {
        spec["ipFamilyPolicy"] = "PreferDualStack".into();
    }
    let outward: &[&str] = match kind {
        "LoadBalancer" => {
            &["externalTrafficPolicy", "loadBalancerSourceRanges", "loadBalancerClass", "allocateLoadBalancerNodePorts"]
        }
        "NodePort" => &["externalTrafficPolicy"],
        _ => &[],
    };
    outward.iter().filter(|field| !home[field].is_null()).for_each(|field| spec[field] = home[field].clone());
    if outward.is_empty() || !annotation(source, keys::KEEP_NODE_PORTS).is_some_and(is_yes) {
        spec.get_mut("ports")
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .for_each(|port| drop(take(port, "", "nodePort")));
    }
    if kind != "LoadBalancer" {
        draft.annotations.retain(|key, _| !CLOUD_ANNOTATIONS.iter().any(|pattern| falls_under(key, pattern)));
    }
    json!({"spec": spec})
}

pub(super) fn slice(source: &Value, context: &Context, draft: &mut Draft) -> Option<Value> {
    let from_selector = label(source, MANAGED_BY) == Some("endpointslice-controller.k8s.io");
    let elsewhere = items(&source["endpoints"])
        .iter()
        .filter(|endpoint| !(from_selector && context.virtual_nodes.contains(&text(&endpoint["nodeName"]))));
    let translate = |endpoint: &Value| {
        let address = text(&endpoint["addresses"][0]);
        // A backend that is no pod, such as a managed database, has one address wherever it is used.
        let is_pod = from_selector
            || address.parse().is_ok_and(|address: std::net::IpAddr| {
                context.addressing.home_ranges.iter().any(|range| range.contains(&address))
            });
        // Node names, zones and hints describe home, and would steer the peer's kube-proxy wrongly.
        let mut copy = pick(endpoint, &["conditions", "hostname"]);
        copy["addresses"] =
            json!([if is_pod { context.addressing.on_peer(address)?.to_string() } else { address.to_owned() }]);
        Some(copy)
    };
    let endpoints: Vec<_> = elsewhere.filter_map(translate).collect();
    draft.labels.retain(|key, _| key == SERVICE_NAME || key.starts_with("service.kubernetes.io/"));
    draft.labels.insert(MANAGED_BY.to_owned(), MANAGER.to_owned());
    (!endpoints.is_empty())
        .then(|| json!({"addressType": source["addressType"], "ports": source["ports"], "endpoints": endpoints}))
}

pub(super) fn ingress(source: &Value, context: &Context, draft: &mut Draft) -> Value {
    let mut spec = source["spec"].clone();
    let legacy = draft.annotations.remove("kubernetes.io/ingress.class");
    let class = take(&mut spec, "", "ingressClassName").map(|class| text(&class).to_owned()).or(legacy);
    if let Some(class) = class
        .map(|class| context.peer.classes.ingress.get(&class).cloned().unwrap_or(class))
        .filter(|class| !class.is_empty())
    {
        spec["ingressClassName"] = class.into();
    }
    json!({"spec": spec})
}

#[cfg(test)]
mod tests {
    use crate::fixtures::{direct, yaml};
    use crate::network::plan::Addressing;
    use crate::reflection::plan::tests::{copy, copy_with};
    use crate::reflection::plan::{Demand, Reflected};

    #[test]
    fn the_peer_allocates_and_no_balancer_appears_unasked() {
        let balancer = "{type: LoadBalancer, clusterIP: 10.0.0.1, externalIPs: [1.2.3.4], externalTrafficPolicy: Local, healthCheckNodePort: 1, ports: [{port: 80, nodePort: 30080}]}";
        for (annotations, spec, expected, keeps_cloud) in [
            ("", balancer, "{type: ClusterIP, ports: [{port: 80}]}", false),
            (
                "spillway.dev/foreign-type: LoadBalancer",
                balancer,
                "{type: LoadBalancer, externalTrafficPolicy: Local, ports: [{port: 80}]}",
                true,
            ),
            (
                "",
                "{type: NodePort, ports: [{port: 80, nodePort: 30080}]}",
                "{type: NodePort, ports: [{port: 80}]}",
                false,
            ),
            (
                "spillway.dev/keep-node-ports: 'true'",
                "{type: NodePort, ports: [{nodePort: 30080}]}",
                "{type: NodePort, ports: [{nodePort: 30080}]}",
                false,
            ),
            (
                "",
                "{type: ClusterIP, clusterIP: None, selector: {a: b}}",
                "{type: ClusterIP, clusterIP: None, selector: {a: b}}",
                false,
            ),
            ("", "{type: ExternalName, externalName: db.test}", "{type: ExternalName, externalName: db.test}", false),
        ] {
            let copy = copy(
                Reflected::Service,
                &format!("{{metadata: {{annotations: {{cloud.google.com/neg: x, {annotations}}}}}, spec: {spec}}}"),
            );
            assert_eq!(
                (&copy["spec"], copy["metadata"]["annotations"]["cloud.google.com/neg"].is_string()),
                (&yaml(expected), keeps_cloud),
                "{spec}"
            );
        }
    }

    #[test]
    fn slices_carry_only_backends_that_run_elsewhere() {
        let source = "
            metadata: {labels: {endpointslice.kubernetes.io/managed-by: endpointslice-controller.k8s.io}}
            endpoints:
            - {addresses: [10.1.0.5], nodeName: real, zone: a, hostname: db-0, targetRef: {}, conditions: {ready: true}}
            - {addresses: [10.2.0.5], nodeName: spillway-farm}";
        assert_eq!(
            copy(Reflected::Slice, source)["endpoints"],
            yaml("[{addresses: [10.1.0.5], hostname: db-0, conditions: {ready: true}}]")
        );
        let hidden = |source| copy_with(Reflected::Slice, source, "", &Addressing::default(), Demand::Blanket).object;
        assert_eq!(hidden(source), None);
        assert!(hidden("endpoints: [{addresses: [192.0.2.1]}]").is_some());
    }

    #[test]
    fn ingress_classes_are_mapped() {
        for (source, class) in [
            ("spec: {ingressClassName: a}", Some("b")),
            ("spec: {ingressClassName: c}", None),
            ("{metadata: {annotations: {kubernetes.io/ingress.class: d}}, spec: {}}", Some("d")),
        ] {
            let copy =
                copy_with(Reflected::Ingress, source, "classes: {ingress: {a: b, c: ''}}", &direct(), Demand::Specific)
                    .object
                    .unwrap();
            assert_eq!(copy["spec"]["ingressClassName"].as_str(), class);
        }
    }
}
