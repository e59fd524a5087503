//! Secrets, ConfigMaps, Services and the rest on the peer.

use crate::harness::*;

const SAMPLE: &str = "for i in $(seq 30); do timeout 2 wget -qO- http://web; done | sort -u | xargs";

fn backends(cluster: &Api, service: &str) -> Vec<String> {
    let slices = cluster.list("endpointslices", &format!("kubernetes.io/service-name={service}"));
    let mut addresses: Vec<_> = slices
        .iter()
        .flat_map(|slice| items(&slice["endpoints"]))
        .map(|endpoint| text(&endpoint["addresses"][0]).to_owned())
        .collect();
    addresses.sort();
    addresses
}

parity! {
    fn configuration_arrives_in_any_order_and_follows_updates(t) {
        let main = "{envFrom: [{configMapRef: {name: settings}}], volumeMounts: [{name: login, mountPath: /login}]}";
        t.pod("app", IDLE, &format!("{{main: {main}, spec: {{volumes: [{{name: login, secret: {{secretName: login}}}}]}}}}"));
        t.home.event("app", "FailedMount");
        t.home.make("ConfigMap", "settings", "data: {COLOUR: blue}");
        t.home.make("Secret", "login", "stringData: {word: first}");
        t.home.ready("app");
        assert_eq!(t.home.sh("app", "echo $COLOUR $(cat /login/word)"), "blue first");
        t.home.patch("secrets", "login", "stringData: {word: second}");
        t.home.sees("app", "cat /login/word", "second");
    }

    fn service_variables_are_complete_and_yield_to_the_users(t) {
        t.home.make("ConfigMap", "own", "data: {S0_PORT: mine}");
        for number in 0..10 {
            t.service(&format!("s{number}"), "{}");
        }
        t.pod("app", IDLE, "main: {envFrom: [{configMapRef: {name: own}}], env: [{name: TARGET, value: '$(S9_SERVICE_HOST):$(S9_SERVICE_PORT_HTTP)'}]}");
        t.pod("plain", IDLE, "spec: {enableServiceLinks: false}");
        t.home.ready("app");
        let address = &t.host().get("services", "s9")["spec"]["clusterIP"];
        assert_eq!(t.home.sh("app", "echo $TARGET $S0_PORT $(env | grep -c '^S[0-9]_') $(env | grep -c ^KUBERNETES_)"), format!("{}:80 mine 80 8", text(address)));
        t.home.ready("plain");
        assert_eq!(t.home.sh("plain", "echo ${S0_PORT:-unset}"), "unset");
    }
}

#[test]
fn a_service_spans_both_clusters_with_each_backend_once() {
    let t = Case::new();
    t.service("web", "{}");
    t.home_pod("near", "web");
    t.pod("far", SERVE, "metadata: {labels: {app: web}}");
    let addresses = ["near", "far"].map(|name| text(&t.home.ready(name)["status"]["podIP"]).to_owned());
    for (client, cluster) in [("near", &t.home), ("far", &t.peer)] {
        t.home.sees(client, SAMPLE, "far near");
        assert_eq!(backends(cluster, "web"), addresses);
    }
    t.home.delete("pods", "near");
    until_eq(|| backends(&t.peer, "web"), &addresses[1..]);
}

#[test]
fn manual_exports_the_services_of_a_namespace_that_runs_nothing_abroad() {
    let (database, t) = (Case::new(), Case::new());
    database.service("db", "{}");
    database.home_pod("db", "db");
    t.pod("client", IDLE, "{}");
    t.home.fetches("client", &format!("db.{}", database.name), "db");
    assert!(database.peer.list("pods", "").is_empty());
}

#[test]
fn only_secrets_that_a_pod_needs_travel_and_only_while_it_does() {
    let t = Case::new();
    t.home.make("Secret", "unused", "stringData: {K: v}");
    t.home.make("Secret", "pull", "{type: kubernetes.io/dockerconfigjson, stringData: {.dockerconfigjson: '{}'}}");
    t.home.make("Secret", "asked", "{metadata: {annotations: {spillway.dev/reflect: 'true'}}, stringData: {K: v}}");
    t.home.make("ConfigMap", "private", "metadata: {annotations: {spillway.dev/reflect: 'false'}}");
    t.home.make("ServiceAccount", "robot", "{imagePullSecrets: [{name: pull}], automountServiceAccountToken: false}");
    t.pod("app", IDLE, "spec: {serviceAccountName: robot}");
    t.peer.exists("pods", "app");
    assert_eq!(t.peer.get("secrets", "pull")["type"], "kubernetes.io/dockerconfigjson");
    until_eq(|| t.peer.names("secrets", ""), ["asked", "pull"]);
    assert!(t.peer.get("configmaps", "private").is_null());
    t.home.delete("pods", "app");
    until_eq(|| t.peer.names("secrets", ""), ["asked"]);
    t.home.patch("namespaceoffloadings", "offloading", "spec: {reflection: {secrets: All}}");
    until_eq(|| t.peer.names("secrets", ""), ["asked", "pull", "unused"]);
}

#[test]
fn copies_are_mended_and_immutable_ones_replaced() {
    let t = Case::new();
    let metadata = "{labels: {team: a, app.kubernetes.io/managed-by: Helm}, annotations: {argocd.argoproj.io/tracking-id: x, cert-manager.io/issuer: x}}";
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
    let copy = t.peer.exists("services", "ports")["spec"].take();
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
fn a_service_that_the_peer_refuses_or_holds_on_to_holds_up_no_pod() {
    let t = Case::new();
    t.service("held", "{}");
    t.peer.exists("services", "held");
    t.peer.patch("services", "held", "metadata: {finalizers: [lab.test/hold]}");
    t.home.delete("services", "held");
    t.service("held", "{}");
    t.quota("services.nodeports: '0'");
    t.service("door", "type: NodePort");
    assert_contains(&t.home.event("door", "ReflectionRefused"), "exceeded quota");
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    t.peer.patch("services", "held", "metadata: {finalizers: null}");
}

#[test]
fn a_name_that_is_taken_on_the_peer_is_left_alone() {
    let t = Case::new();
    let secret = t.peer.make("Secret", "login", "stringData: {K: theirs}");
    let service = t.peer.make("Service", "web", "spec: {ports: [{port: 1}]}");
    t.home.make("Secret", "login", "stringData: {K: ours}");
    t.service("web", "{}");
    t.home_pod("near", "web");
    t.pod("app", IDLE, "main: {envFrom: [{secretRef: {name: login}}]}");
    for about in ["login", "web", "app"] {
        assert_contains(&t.home.event(about, "NameTaken"), "not ours");
    }
    t.home.ready("near");
    assert_eq!(
        (t.peer.get("secrets", "login"), t.peer.get("services", "web"), backends(&t.peer, "web")),
        (secret, service, Vec::new())
    );
    t.peer.delete("secrets", "login");
    t.peer.delete("services", "web");
    t.home.sees("app", "echo $K", "ours");
    t.home.fetches("app", "web", "near");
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
    assert_contains(&t.home.event("inside", "PolicyNarrowed"), "spec.ingress[0], spec.ingress[1]");
    t.home.patch("ingresses", "web", "metadata: {annotations: {spillway.dev/reflect: 'true'}}");
    t.peer.exists("ingresses", "web");
}

#[test]
fn no_address_crosses_under_none_or_when_ranges_overlap() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.offload("strategy: Manual");
    t.service("web", "{}");
    t.home_pod("near", "web");
    t.pod("far", SERVE, "metadata: {labels: {app: web}}");
    let [near, far] = ["near", "far"].map(|name| text(&t.home.ready(name)["status"]["podIP"]).to_owned());
    let both = [near.as_str(), &far];
    for (network, reason, at_home, on_peer) in [
        ("{mode: None}", "None", &both[..1], &both[1..]),
        ("{mode: Direct}", "Direct", &both, &both),
        ("{homePodRanges: [10.0.0.0/8]}", "RangesOverlap", &both[..1], &both[1..]),
    ] {
        assert_eq!(condition(&t.configure(&format!("network: {network}")), "NetworkReady")["reason"], reason);
        until_eq(|| backends(&t.home, "web"), at_home);
        until_eq(|| backends(&t.peer, "web"), on_peer);
    }
}
