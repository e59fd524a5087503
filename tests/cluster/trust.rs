//! Home decides: what a peer's admin, or another home on that peer, writes is never authority.

use crate::harness::*;

#[test]
fn a_deselected_peer_gets_only_what_its_last_pods_refer_to() {
    let t = Case::new();
    t.home.patch("namespaceoffloadings", "offloading", "spec: {reflection: {secrets: All}}");
    for name in ["used", "other"] {
        t.home.make("Secret", name, "stringData: {K: old}");
    }
    t.pod("app", IDLE, "main: {envFrom: [{secretRef: {name: used}}]}");
    t.home.make("PodDisruptionBudget", "app", "spec: {minAvailable: 1, selector: {matchLabels: {app: app}}}");
    t.peer.make("PersistentVolumeClaim", "anchor", UNBOUND_CLAIM);
    t.home.ready("app");
    t.peer.exists("secrets", "other");

    t.home.patch("namespaceoffloadings", "offloading", "spec: {peerSelector: {matchLabels: {trusted: 'yes'}}}");
    t.home.event("app", "DrainBlocked");
    for name in ["other", "used"] {
        t.home.patch("secrets", name, "stringData: {K: new}");
    }
    let is_new = |copy: &Value| decode(&copy["data"]["K"]) == "new";
    t.peer.wait("secrets", "used", is_new);
    assert_eq!(t.peer.wait("secrets", "other", |copy| copy.is_null() || is_new(copy)), Value::Null);

    t.home.delete("poddisruptionbudgets", "app");
    t.home.wait("namespaceoffloadings", "offloading", |offloading| standing(offloading).is_null());
    // The admin's claim keeps the namespace, so it is not its deletion that removes the Secrets.
    until(|| t.peer.names("secrets", ""), Vec::is_empty);
    assert_eq!(t.peer.names("persistentvolumeclaims", ""), ["anchor"]);
    t.peer.delete("namespaces", &t.name);
}

#[test]
fn another_homes_lookalike_takes_over_nothing_and_matches_no_policy() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.offload("strategy: Manual");
    let (rival, lookalike) = (format!("{}b", t.name), format!("a{}", t.name));
    let labels = merged(t.foreign_labels(), &json!({"spillway.dev/tenant": rival}));
    let theirs = account::invite(&t, &rival, "");
    t.borrow(&theirs, "Namespace", "namespaces", &lookalike, &format!("metadata: {{labels: {labels}}}"));

    t.home.make("NetworkPolicy", "ours", "spec: {podSelector: {}, ingress: [{from: [{namespaceSelector: {}}]}]}");
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    let selector = t.peer.get("networkpolicies", "ours")["spec"]["ingress"][0]["from"][0]["namespaceSelector"].take();
    let selector: kube::core::Selector =
        serde_json::from_value::<k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector>(selector)
            .unwrap()
            .try_into()
            .unwrap();
    assert_eq!(t.peer.names("namespaces", &selector.to_string()), [t.name.as_str()]);

    spillway(&format!("unoffload {}", t.name)).ok();
    t.peer.gone("namespaces", &t.name);
    assert_eq!(t.peer.get("namespaces", &lookalike)["status"]["phase"], "Active");
}

#[test]
fn lost_labels_are_put_back_and_fail_nothing() {
    let t = Case::new();
    t.pod("work", IDLE, "spec: {restartPolicy: Never}");
    t.pod("app", IDLE, "{}");
    t.home.ready("work");
    t.home.ready("app");
    t.peer.evict(name_of(&t.peer.wait("pods", "app", |pod| pod["metadata"]["ownerReferences"].is_array())));
    t.home.wait("pods", "app", |pod| holds(pod, "Ready") && first_container(pod)["restartCount"] == 1);
    let replacement = t.peer.replicas("app", 1).remove(0);

    for (plural, name) in [("namespaces", t.name.as_str()), ("pods", "work"), ("pods", name_of(&replacement))] {
        let labels = t.peer.get(plural, name)["metadata"]["labels"].take();
        for change in
            ["spillway.dev/peer: null", "spillway.dev/namespace: kube-system", "spillway.dev/source-uid: null"]
        {
            t.peer.patch(plural, name, &format!("metadata: {{labels: {{{change}}}}}"));
            t.peer.wait(plural, name, |object| object["metadata"]["labels"] == labels);
        }
    }
    assert_eq!(["work", "app"].map(|name| first_container(&t.home.ready(name))["restartCount"].clone()), [0, 1]);
}

#[test]
fn a_label_does_not_make_a_node_ours() {
    let mut t = Case::plain(Site::Peer);
    t.foreign_cluster.clone_from(&t.name);
    t.borrow(&t.home, "Node", "nodes", &t.name, &format!("metadata: {{labels: {{spillway.dev/peer: {}}}}}", t.name));
    t.pod("theirs", IDLE, &format!("spec: {{nodeName: {}}}", t.name));
    t.home.patch("pods", "theirs/status", "status: {phase: Running, startTime: '2020-01-01T00:00:00Z'}");
    spillway(&format!("peer {} --peer-kubeconfig @peer --network direct --no-canary", t.name)).ok();
    t.offload("strategy: Manual");
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    assert!(
        t.home.get("pods", "theirs")["metadata"]["deletionTimestamp"].is_null() && t.peer.names("pods", "") == ["app"]
    );
    let owner = t.home.get("nodes", &t.node())["metadata"]["ownerReferences"][0].take();
    assert_eq!(owner["uid"], uid_of(&t.home.get("foreignclusters", &t.name)));
    assert!(!spillway("status").ok().contains(&format!("  {}: ", t.name)));
    t.home.delete("pods", "theirs?grace=0");
}

#[test]
fn a_replica_set_that_was_scaled_on_the_peer_is_mended() {
    let t = Case::new();
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    t.peer.wait("replicasets", "app", |set| {
        set.is_object() && set["spec"]["template"]["spec"]["schedulingGates"].is_null()
    });
    t.peer.patch("replicasets", "app", "spec: {replicas: 3}");
    t.peer.wait("replicasets", "app", |set| set["spec"]["replicas"] == 1);
    assert_eq!(name_of(&t.peer.replicas("app", 1)[0]), "app");
}

#[test]
fn a_peer_that_keeps_stripping_a_label_neither_hides_a_pod_nor_keeps_it() {
    let t = Case::new();
    t.pod("work", IDLE, "spec: {restartPolicy: Never}");
    t.home.ready("work");
    let _webhook = t.mutate_pods_on_peer("[CREATE, UPDATE]", || {
        json!([
            {"op": "add", "path": "/metadata/labels/mesh", "value": "joined"},
            {"op": "add", "path": "/metadata/labels/spillway.dev~1home", "value": "another"},
        ])
    });
    t.peer.patch("pods", "work", "metadata: {labels: {touched: x}}");
    t.home.event("work", "WriteUndone");
    let pod = t.home.wait("pods", "work", |pod| condition(pod, "Ready")["reason"] == "WriteUndone");
    assert_eq!(pod["status"]["phase"], "Running");
    t.home.delete("namespaceoffloadings", "offloading");
    t.home.wait("pods", "work", |pod| pod["metadata"]["deletionTimestamp"].is_string());
}

#[test]
fn a_reserved_namespace_without_our_rights_holds_up_no_other() {
    let t = Case::with_own_peer(Site::Peer, "--reserve $NAME-a --reserve $NAME-b");
    t.peer.within(&format!("{}-a", t.name)).delete("rolebindings", "spillway");
    t.configure("handBackAfterSeconds: 100");
    t.offload(&format!("{{strategy: Manual, foreignNames: {{{0}: {0}-b}}}}", t.name));
    t.pod("app", IDLE, "{}");
    t.home.ready("app");

    let given = t.peer.within(&format!("{}-b", t.name));
    given.delete("configmaps", "spillway-claim");
    t.home.patch("namespaceoffloadings", "offloading", "spec: {outageToleranceSeconds: 600}");
    given.exists("configmaps", "spillway-claim");
    given.delete("rolebindings", "spillway");
    t.home.delete("pods", "app?grace=0");
    t.home.delete("namespaceoffloadings", "offloading");
    t.home.gone("namespaceoffloadings", "offloading");
}
