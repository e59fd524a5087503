//! The commands, as a person types them.

use crate::harness::*;

#[test]
fn a_taken_namespace_name_is_replaced_by_a_free_one() {
    let t = Case::plain(Site::Peer);
    let theirs = t.borrow(&t.peer, "Namespace", "namespaces", &t.name, "{}");
    spillway(&format!("offload {} --peer peer --strategy manual", t.name)).says(0, "in DNS");
    let foreign = t.home.get("namespaceoffloadings", "offloading")["spec"]["foreignNames"]["peer"].clone();
    t.service("shop", "selector: {app: web}");
    t.pod("web", SERVE, "{}");
    t.home.fetches("web", "shop", "web");
    assert_eq!(t.home.sh("web", "cat /var/run/secrets/kubernetes.io/serviceaccount/namespace"), t.name);
    assert!(t.peer.within(text(&foreign)).get("pods", "web").is_object() && t.peer.list("services", "").is_empty());
    assert_eq!(t.peer.get("namespaces", &t.name), theirs);
}

#[test]
fn status_shows_peers_and_namespaces() {
    let t = Case::with_own_peer(Site::Peer, "--capacity cpu=2,memory=1Gi");
    t.offload("strategy: Manual");
    let mut watcher = Background::start(tool("spillway").args(["status", "--watch", "-n", &t.name]));
    t.pod("app", IDLE, "main: {resources: {requests: {cpu: 100m}}}");
    while watcher.line() != format!("{}: 1 Running", t.node()) {}
    assert_eq!(watcher.line(), "cpu     [#...................]  0.1 of 2");
    until(
        || yaml(&spillway(&format!("status -o yaml -n {}", t.name)).ok()),
        |report| {
            let peer = items(&report["peers"]).iter().find(|peer| peer["name"] == *t.name).unwrap();
            peer["ready"] == true && peer["latencyMs"].is_number() && report["namespaces"][0]["offloadedPods"] == 1
        },
    );
}

#[test]
fn doctor_passes_a_healthy_peer_and_names_the_fix_for_a_broken_one() {
    let t = Case::with_own_peer(Site::Peer, "");
    let healthy = spillway(&format!("doctor {}", t.name)).ok();
    for check in [
        "ok: operator",
        "ok: webhook",
        "credential and rights",
        "canary pod: It runs",
        "kubelet API: Its logs",
        "home API: It answers",
        "both directions",
    ] {
        assert_contains(&healthy, check);
    }
    t.configure(&format!("homeApi: {{server: 'https://{}:1'}}", servers::ADDRESS));
    spillway(&format!("doctor {}", t.name)).says(4, "Set spec.homeApi.server");
    until(|| t.peer.names("namespaces", &format!("spillway.dev/peer={}", t.name)), Vec::is_empty);
}
