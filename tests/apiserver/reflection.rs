//! Secrets, ConfigMaps, Services and the rest on the peer.

use crate::harness::*;

#[test]
fn only_secrets_that_a_pod_needs_travel_and_only_while_it_does() {
    let t = Case::new();
    t.home.make("Secret", "unused", "stringData: {K: v}");
    t.home.make("Secret", "pull", "{type: kubernetes.io/dockerconfigjson, stringData: {.dockerconfigjson: '{}'}}");
    t.home.make("Secret", "asked", "{metadata: {annotations: {spillway.dev/reflect: 'true'}}, stringData: {K: v}}");
    t.home.make("ConfigMap", "unused", "{}");
    t.home.make("ConfigMap", "private", "metadata: {annotations: {spillway.dev/reflect: 'false'}}");
    t.home.make("ServiceAccount", "robot", "{imagePullSecrets: [{name: pull}], automountServiceAccountToken: false}");
    t.pod("app", IDLE, "spec: {serviceAccountName: robot}");
    t.peer.exists("pods", "app");
    assert_eq!(t.peer.get("secrets", "pull")["type"], "kubernetes.io/dockerconfigjson");
    until_eq(|| t.peer.names("secrets", ""), ["asked", "pull"]);
    assert!(t.peer.get("configmaps", "unused").is_null());
    t.home.delete("pods", "app");
    until_eq(|| t.peer.names("secrets", ""), ["asked"]);
    t.home.patch("namespaceoffloadings", "offloading", "spec: {reflection: {secrets: All, configMaps: All}}");
    until_eq(|| t.peer.names("secrets", ""), ["asked", "pull", "unused"]);
    t.peer.exists("configmaps", "unused");
    assert!(t.peer.get("configmaps", "private").is_null());
}

#[test]
fn copies_are_mended_and_immutable_ones_replaced() {
    let t = Case::new();
    let metadata = "{labels: {team: a, app.kubernetes.io/managed-by: Helm}, annotations: {spillway.dev/reflect: 'true', argocd.argoproj.io/tracking-id: x, cert-manager.io/issuer: x}}";
    t.home.make("ConfigMap", "settings", &format!("{{metadata: {metadata}, data: {{K: one}}}}"));
    let copy = t.peer.exists("configmaps", "settings")["metadata"].to_string();
    assert!(
        copy.contains("team") && !["managed-by", "argocd", "cert-manager"].iter().any(|key| copy.contains(key)),
        "{copy}"
    );
    t.peer.patch("configmaps", "settings", "{metadata: {labels: {theirs: kept}}, data: {K: tampered}}");
    assert_eq!(
        t.peer.wait("configmaps", "settings", |copy| copy["data"]["K"] == "one")["metadata"]["labels"]["theirs"],
        "kept"
    );
    t.peer.patch("configmaps", "settings", "{immutable: true, data: {K: frozen}}");
    t.peer.wait("configmaps", "settings", |copy| copy["data"]["K"] == "one");

    t.service("web", "{}");
    t.peer.exists("services", "web");
    t.home.delete("services", "web");
    t.service("web", "clusterIP: None");
    t.peer.wait("services", "web", |copy| copy["spec"]["clusterIP"] == "None");
    t.home.delete("configmaps", "settings");
    t.peer.gone("configmaps", "settings");
}

#[test]
fn services_of_every_type_get_the_peers_own_addresses() {
    let t = Case::new();
    // Kubernetes hands out the lowest addresses and ports only when asked for them.
    let fixed = "type: NodePort, clusterIP: 10.96.0.77, ports: [{port: 80, nodePort: 30007}]";
    t.peer.make("Service", "theirs", &format!("spec: {{{fixed}}}"));
    t.service("ports", &format!("{{{fixed}}}"));
    t.service("balanced", "{type: LoadBalancer, externalTrafficPolicy: Local}");
    t.service("alias", "{type: ExternalName, externalName: db.lab.test, selector: null}");
    assert_eq!(t.peer.exists("services", "ports")["spec"]["type"], "ClusterIP");
    t.home.patch("services", "ports", "metadata: {annotations: {spillway.dev/foreign-type: NodePort}}");
    let copy = t.peer.wait("services", "ports", |copy| copy["spec"]["type"] == "NodePort")["spec"].take();
    assert!(copy["ports"][0]["nodePort"].as_u64() > Some(30007) && copy["clusterIP"] != "10.96.0.77", "{copy}");
    assert_eq!(t.peer.exists("services", "balanced")["spec"]["type"], "ClusterIP");
    assert_eq!(t.peer.exists("services", "alias")["spec"]["externalName"], "db.lab.test");
    t.home.patch("services", "balanced", "metadata: {annotations: {spillway.dev/foreign-type: LoadBalancer}}");
    assert_contains(&t.home.event("balanced", "ReflectionRefused"), "--load-balancers");
    assert_eq!(t.peer.get("services", "balanced")["spec"]["type"], "ClusterIP");
    t.home.delete("services", "ports");
    t.peer.delete("services", "theirs");
}

#[test]
fn policies_travel_before_pods_and_ingresses_on_request() {
    let t = Case::new();
    t.home.make("Ingress", "web", "spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}");
    t.home.make("NetworkPolicy", "inside", "spec: {podSelector: {}, ingress: [{from: [{podSelector: {}}]}, {from: [{namespaceSelector: {matchLabels: {team: none}}}]}]}");
    t.pod("app", IDLE, "{}");
    let version = |object: Value| text(&object["metadata"]["resourceVersion"]).parse::<u64>().unwrap();
    let (pod, policy) = (t.peer.exists("pods", "app"), t.peer.get("networkpolicies", "inside"));
    assert_eq!(policy["spec"]["ingress"], yaml("[{from: [{podSelector: {}}]}]"));
    assert!(version(policy) < version(pod) && t.peer.get("ingresses", "web").is_null());
    t.home.patch("ingresses", "web", "metadata: {annotations: {spillway.dev/reflect: 'true'}}");
    t.peer.exists("ingresses", "web");
}

#[test]
fn a_policy_follows_the_labels_and_the_offloading_of_the_namespaces_that_it_selects() {
    let (t, other) = (Case::new(), Case::plain(Site::Peer));
    let selectors = [
        json!({"matchLabels": {"a-team": t.name, "tier": "front"}}),
        json!({"matchExpressions": [{"key": t.name, "operator": "Exists"}]}),
    ];
    for (name, selector) in ["by-labels", "by-expression"].into_iter().zip(selectors) {
        let spec = json!({"spec": {"podSelector": {}, "ingress": [{"from": [{"namespaceSelector": selector}]}]}});
        t.home.make("NetworkPolicy", name, &spec.to_string());
    }
    let label = |tier: Value| {
        let labels = json!({"a-team": t.name, "tier": tier, &t.name: tier});
        t.home.patch("namespaces", &other.name, &json!({"metadata": {"labels": labels}}).to_string());
    };
    let admits = |expected: bool| {
        for name in ["by-labels", "by-expression"] {
            t.peer.wait("networkpolicies", name, |copy| copy["spec"].to_string().contains(&other.name) == expected);
        }
    };
    label("front".into());
    admits(false);
    other.offload("strategy: Manual");
    admits(true);
    label(Value::Null);
    admits(false);
    label("front".into());
    admits(true);
    other.home.delete("namespaceoffloadings", "offloading");
    admits(false);
}
