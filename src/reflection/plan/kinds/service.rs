//! Services. A copy keeps its selector, so the peer itself publishes the backends that run there, even while home is away.

use k8s_openapi::api::core::v1::{Service, ServiceSpec};

use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::offloading::Extent;
use crate::api::reason::Reason;
use crate::k8s::object::{Key, MetaExt};
use crate::ownership::plan::falls_under;
use crate::reflection::plan::{Demand, Draft, Reflector, Role, Target};

const CLOUD_ANNOTATIONS: [&str; 7] = [
    "service.beta.kubernetes.io/",
    "service.kubernetes.io/load-balancer",
    "cloud.google.com/",
    "networking.gke.io/",
    "metallb.",
    "lbipam.cilium.io/",
    "tailscale.com/",
];

pub(super) fn reflector() -> Reflector {
    Reflector {
        role: Role::Awaited,
        // On the peer, the kubernetes Service would only shadow the way to the home API that we provide.
        demand: |query| {
            if *query.key == Key::new("default", "kubernetes") { Demand::None } else { query.under(Extent::All) }
        },
        reads_copies: true,
        ..Reflector::of(translate)
    }
}

fn translate(Service { metadata, spec, .. }: Service, _: &Target, draft: &mut Draft) -> Option<Service> {
    let home = spec?;
    let is_headless = home.cluster_ip.as_deref() == Some("None");
    let kind = match (home.type_.as_deref(), metadata.annotation(keys::FOREIGN_TYPE)) {
        (Some("ExternalName"), _) => "ExternalName",
        (_, Some(asked @ ("ClusterIP" | "NodePort" | "LoadBalancer"))) if !is_headless => asked,
        (kind, asked) => {
            let fix = "Use ClusterIP, NodePort or LoadBalancer, on a Service that is not headless.";
            let ignored = |asked| {
                Cause::new(Reason::InvalidAnnotation, format!("{}: {asked} is ignored. {fix}", keys::FOREIGN_TYPE))
            };
            draft.warnings.extend(asked.map(ignored));
            if kind == Some("NodePort") { "NodePort" } else { "ClusterIP" }
        }
    };
    let (is_balanced, is_outward) = (kind == "LoadBalancer", matches!(kind, "LoadBalancer" | "NodePort"));
    let mut spec = ServiceSpec {
        type_: Some(kind.to_owned()),
        cluster_ip: home.cluster_ip.filter(|_| is_headless),
        ip_family_policy: home
            .ip_family_policy
            .filter(|policy| policy != "SingleStack")
            .map(|_| "PreferDualStack".to_owned()),
        external_traffic_policy: home.external_traffic_policy.filter(|_| is_outward),
        load_balancer_source_ranges: home.load_balancer_source_ranges.filter(|_| is_balanced),
        load_balancer_class: home.load_balancer_class.filter(|_| is_balanced),
        allocate_load_balancer_node_ports: home.allocate_load_balancer_node_ports.filter(|_| is_balanced),
        // These are addresses and ports that home allocated.
        cluster_ips: None,
        external_ips: None,
        health_check_node_port: None,
        ip_families: None,
        load_balancer_ip: None,
        ..home
    };
    if !is_outward || !metadata.annotation(keys::KEEP_NODE_PORTS).is_some_and(keys::is_yes) {
        spec.ports.iter_mut().flatten().for_each(|port| port.node_port = None);
    }
    if !is_balanced {
        draft.annotations.retain(|key, _| !CLOUD_ANNOTATIONS.iter().any(|pattern| falls_under(key, pattern)));
    }
    Some(Service { spec: Some(spec), ..Service::default() })
}

#[cfg(test)]
mod tests {

    use crate::fixtures::yaml;
    use crate::reflection::plan::tests::copy;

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
                "{type: NodePort, ports: [{port: 80, nodePort: 30080}]}",
                "{type: NodePort, ports: [{port: 80, nodePort: 30080}]}",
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
                "Service",
                &format!("{{metadata: {{annotations: {{cloud.google.com/neg: x, {annotations}}}}}, spec: {spec}}}"),
            );
            assert_eq!(
                (&copy["spec"], copy["metadata"]["annotations"]["cloud.google.com/neg"].is_string()),
                (&yaml(expected), keeps_cloud),
                "{spec}"
            );
        }
    }
}
