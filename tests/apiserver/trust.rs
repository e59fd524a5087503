//! Home decides: what a peer's admin writes is never authority.

use crate::harness::*;

#[test]
fn a_namespace_that_the_peer_made_up_gets_nothing() {
    let (t, private) = (Case::with_own_peer(Site::Peer, ""), Case::plain(Site::Home));
    t.offload("strategy: Manual");
    let source = private.home.make("ConfigMap", "settings", "data: {K: home only}");
    let labels = merged(t.foreign_labels(), &json!({"spillway.dev/namespace": private.name}));
    t.borrow(&t.peer, "Namespace", "namespaces", &private.name, "{}");
    private.peer.make("PersistentVolumeClaim", "anchor", UNBOUND_CLAIM);
    private.peer.create(blank_copy("ConfigMap", "settings", &labels, uid_of(&source)));
    t.peer.patch("namespaces", &private.name, &format!("metadata: {{labels: {labels}}}"));
    assert_eq!(
        private.peer.wait("configmaps", "settings", |copy| copy.is_null() || copy["data"].is_object()),
        Value::Null
    );
}

#[test]
fn a_namespace_made_again_by_someone_else_is_not_used_until_home_accepts_it() {
    let relay = servers::relay(0);
    let (port, t) = (relay.port, Case::behind(&relay));
    t.offload("strategy: Manual");
    t.home.make("ConfigMap", "settings", "{metadata: {annotations: {spillway.dev/reflect: 'true'}}}");
    let (labels, first) = (t.foreign_labels(), t.peer.get("namespaces", &t.name));
    assert_eq!(standing(&t.home.get("namespaceoffloadings", "offloading"))["foreignNamespaceUID"], uid_of(&first));

    drop(relay);
    t.peer.delete("namespaces", &t.name);
    t.peer.gone("namespaces", &t.name);
    t.peer.make("Namespace", &t.name, &format!("metadata: {{labels: {labels}}}"));
    let _relay = servers::relay(port);
    let offloading = t
        .home
        .wait("namespaceoffloadings", "offloading", |offloading| standing(offloading)["reason"] == "NamespaceReplaced");
    assert!(t.peer.list("configmaps", "spillway.dev/home").is_empty());
    run(tool("sh").args(["-c", text(&standing(&offloading)["message"]).split_once("run: ").unwrap().1]), "").ok();
    t.peer.exists("configmaps", "settings");
}

#[test]
fn a_forged_pod_gets_nothing_of_a_pod_that_may_not_leave() {
    let t = Case::new();
    let barred = t.pod("agent", IDLE, "spec: {volumes: [{name: v, hostPath: {path: /tmp}}]}");
    t.home.event("agent", "UnsupportedField");
    let mut forged = blank_copy("Pod", "agent", &t.foreign_labels(), uid_of(&barred));
    forged["spec"] = yaml("containers: [{name: main, image: 'busybox:1', command: [sleep, '1000']}]");
    until(|| t.peer.try_create(forged.clone()), Result::is_ok).unwrap();
    let seen = || (t.peer.names("secrets", ""), t.peer.names("replicasets", ""), t.peer.names("pods", ""));
    assert_eq!(until(seen, |(tokens, _, pods)| !tokens.is_empty() || pods.is_empty()), (vec![], vec![], vec![]));
    assert_eq!(t.home.get("pods", "agent")["status"]["reason"], "UnsupportedField");
}

#[test]
fn a_foreign_name_cannot_be_another_home_namespaces() {
    let (t, other) = (Case::plain(Site::Peer), Case::plain(Site::Home));
    t.try_offload(&format!("foreignNames: {{peer: {}}}", other.name));
    let offloading = t.home.wait("namespaceoffloadings", "offloading", |offloading| standing(offloading).is_object());
    assert_contains(text(&standing(&offloading)["message"]), "another namespace of this cluster");
    assert!(t.peer.get("namespaces", &other.name).is_null());

    let later = format!("{}-later", t.name);
    t.home.patch("namespaceoffloadings", "offloading", &format!("spec: {{foreignNames: {{peer: {later}}}}}"));
    t.peer.exists("namespaces", &later);
    t.borrow(&t.home, "Namespace", "namespaces", &later, "{}");
    assert_contains(&t.home.event("offloading", "NamespaceShadowed"), &later);
}

#[test]
fn a_write_that_the_peer_keeps_undoing_is_slowed_and_reported() {
    let t = Case::new();
    let _webhook = t.mutate_pods_on_peer("[CREATE, UPDATE]", || {
        json!([
            {"op": "add", "path": "/metadata/labels/mesh", "value": "joined"},
            {"op": "add", "path": "/metadata/annotations/stamp", "value": jiff::Timestamp::now().to_string()},
        ])
    });
    t.pod("app", IDLE, "metadata: {labels: {mesh: ours}}");
    assert_contains(&t.home.event("app", "WriteUndone"), "webhook");
    // A change at home does not wait for the back-off.
    t.home.patch("pods", "app", "metadata: {labels: {mesh: null, tier: gold}}");
    t.peer.wait("pods", "app", |pod| pod["metadata"]["labels"]["tier"] == "gold");

    t.home.make("ConfigMap", "settings", "{metadata: {annotations: {spillway.dev/reflect: 'true'}}, data: {K: ours}}");
    let is_reported = |event: &Value| event["reason"] == "WriteUndone" && event["involvedObject"]["name"] == "settings";
    until(
        || (t.peer.try_patch("configmaps", "settings", "data: {K: theirs}").ok(), t.home.list("events", "")).1,
        |events| events.iter().any(is_reported),
    );
    t.peer.wait("configmaps", "settings", |copy| copy["data"]["K"] == "ours");
}

#[test]
fn a_foreign_cluster_from_another_clusters_backup_finds_its_namespace() {
    let mut t = Case::plain(Site::Peer);
    let recorded = |peer: &Value| text(&peer["metadata"]["annotations"]["spillway.dev/home-id"]).to_owned();
    assert_eq!(recorded(&t.home.get("foreignclusters", "peer")), uid_of(&t.home.get("namespaces", "kube-system")));

    t.foreign_cluster.clone_from(&t.name);
    let invitation = t.file("invitation", crate::guests::as_lender(&t, "").ok());
    let labels = format!("spillway.dev/home: first, spillway.dev/peer: {0}, spillway.dev/namespace: {0}", t.name);
    let left =
        t.peer.make("Namespace", &t.name, &format!("metadata: {{labels: {{{labels}, {}}}}}", account::labels(&t.name)));
    let mut backup = yaml(&spillway(&format!("peer {} --invitation {invitation} --dry-run -o json", t.name)).ok());
    backup["items"][1]["metadata"]["annotations"] = json!({"spillway.dev/home-id": "first"});
    t.try_offload("strategy: Manual");
    run(&mut t.home.within("").command(&["create", "-f", "-"]), &backup.to_string()).ok();
    let offloading = t.home.wait("namespaceoffloadings", "offloading", |offloading| holds(offloading, "Ready"));
    assert_eq!(standing(&offloading)["foreignNamespaceUID"], uid_of(&left));
    t.pod("app", IDLE, "{}");
    assert_eq!(t.peer.exists("pods", "app")["metadata"]["labels"]["spillway.dev/home"], "first");

    t.home.patch("foreignclusters", &t.name, "metadata: {annotations: {spillway.dev/home-id: null}}");
    t.home.wait("foreignclusters", &t.name, |peer| recorded(peer) == "first");
}
