//! Services. A copy keeps its selector, so the peer itself publishes the backends that run there, even while home is away.

use k8s_openapi::api::core::v1::{Service, ServiceSpec};

use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::object::MetaExt;
use crate::namespaces::plan::NAME_LABEL;
use crate::ownership::plan::falls_under;
use crate::reflection::plan::{Draft, Reflector, Role, Target};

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
        reads_copies: true,
        reads_namespaces: |json| Vec::from_iter(json.contains("\"externalName\"").then_some(None)),
        ..Reflector::of(translate)
    }
}

fn translate(Service { metadata, spec, .. }: Service, target: &Target, draft: &mut Draft) -> Option<Service> {
    let home = spec?;
    let is_headless = home.cluster_ip.as_deref() == Some("None");
    let keeps_node_ports = metadata.annotation(keys::KEEP_NODE_PORTS).is_some_and(keys::is_yes);
    let kind = match (home.type_.as_deref(), metadata.annotation(keys::FOREIGN_TYPE)) {
        (Some("ExternalName"), _) => "ExternalName",
        (_, Some(asked @ ("ClusterIP" | "NodePort" | "LoadBalancer"))) if !is_headless => asked,
        // A node port that is private at home may be public there, so it is opened only if someone asks.
        (kind, asked) => {
            let fix = "Use ClusterIP, NodePort or LoadBalancer, on a Service that is not headless.";
            let ignored = |asked| {
                Cause::new(Reason::InvalidAnnotation, format!("{}: {asked} is ignored. {fix}", keys::FOREIGN_TYPE))
            };
            draft.warnings.extend(asked.map(ignored));
            if kind == Some("NodePort") && keeps_node_ports { "NodePort" } else { "ClusterIP" }
        }
    };
    let (is_balanced, is_outward) = (kind == "LoadBalancer", matches!(kind, "LoadBalancer" | "NodePort"));
    let is_local = is_node_local(&home);
    let message = format!(
        "internalTrafficPolicy Local treats all of {} as one node. While no backend is ready there, its pods reach those elsewhere.",
        target.owner.peer
    );
    draft.warnings.extend(is_local.then(|| Cause::new(Reason::TrafficNotLocal, message)));
    let external_name = match home.external_name {
        Some(name) => Some(external_name(name, target, draft)?),
        None => None,
    };
    let mut spec = ServiceSpec {
        internal_traffic_policy: home.internal_traffic_policy.filter(|_| !is_local),
        external_name,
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
    if !is_outward || !keeps_node_ports {
        spec.ports.iter_mut().flatten().for_each(|port| port.node_port = None);
    }
    if !is_balanced {
        draft.annotations.retain(|key, _| !CLOUD_ANNOTATIONS.iter().any(|pattern| falls_under(key, pattern)));
    }
    Some(Service { spec: Some(spec), ..Service::default() })
}

pub(super) fn is_node_local(spec: &ServiceSpec) -> bool {
    spec.internal_traffic_policy.as_deref() == Some("Local")
}

/// A name of one of home's Services becomes that of its copy. Without a copy it could lead to a stranger, and gives `None`.
fn external_name(name: String, target: &Target, draft: &mut Draft) -> Option<String> {
    let Target { owner, cluster_domain: domain, .. } = target;
    let local = name.trim_end_matches('.').strip_suffix(&format!(".svc.{domain}"));
    let Some((service, namespace)) = local.and_then(|local| local.rsplit_once('.')) else { return Some(name) };
    let foreign = if namespace == owner.namespace || (service, namespace) == (keys::API_NAME, "default") {
        Some(owner.foreign_namespace.clone())
    } else {
        (target.namespaces)(&|labels| labels.get(NAME_LABEL).is_some_and(|name| name == namespace)).pop()
    };
    if let Some(foreign) = foreign {
        return Some(format!("{service}.{foreign}.svc.{domain}"));
    }
    if target.peer.has_same_services || !(target.has_namespace)(namespace) {
        return Some(name);
    }
    let message = format!(
        "Not copied to {}, where {name} would be one of that cluster's own Services. To have it lead here, offload namespace {namespace} there.",
        owner.peer
    );
    draft.warnings.push(Cause::new(Reason::AddressNotTranslated, message));
    None
}

#[cfg(test)]
mod tests {

    use crate::fixtures::{direct, yaml};
    use crate::reflection::plan::Demand;
    use crate::reflection::plan::tests::{copy, copy_with};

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
                "{type: ClusterIP, ports: [{port: 80}]}",
                false,
            ),
            (
                "spillway.dev/foreign-type: NodePort",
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

    #[test]
    fn an_external_name_leads_to_the_copy_of_what_it_names() {
        for (home, foreign) in [
            ("web-0.web.shop", "web-0.web.shop-2"),
            ("kubernetes.default", "kubernetes.shop-2"),
            ("x.elsewhere", "x.elsewhere"),
        ] {
            let copy =
                copy("Service", &format!("spec: {{type: ExternalName, externalName: {home}.svc.cluster.local}}"));
            assert_eq!(copy["spec"]["externalName"], format!("{foreign}.svc.cluster.local"));
        }
    }

    #[test]
    fn an_external_name_of_a_service_that_stays_home_is_not_copied() {
        let source = "spec: {type: ExternalName, externalName: db.prod.svc.cluster.local}";
        let is_copied = |peer| copy_with("Service", source, peer, &direct(), Demand::Blanket).object.is_some();
        assert_eq!(["", "sameAsHome: [Services]"].map(is_copied), [false, true]);
    }
}
