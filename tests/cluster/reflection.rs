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
fn a_service_that_the_peer_refuses_or_holds_on_to_holds_up_no_pod() {
    let t = Case::new();
    t.service("held", "{}");
    t.peer.exists("services", "held");
    t.peer.patch("services", "held", "metadata: {finalizers: [lab.test/hold]}");
    t.home.delete("services", "held");
    t.service("held", "{}");
    t.quota("services.nodeports: '0'");
    t.service("door", "type: NodePort");
    t.home.patch("services", "door", "metadata: {annotations: {spillway.dev/foreign-type: NodePort}}");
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
