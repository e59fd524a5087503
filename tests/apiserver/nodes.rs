//! The virtual node as an object.

use crate::harness::*;

fn taints(node: &Value) -> Vec<&str> {
    items(&node["spec"]["taints"])
        .iter()
        .map(|taint| text(&taint["key"]))
        .filter(|key| !key.starts_with("node.kubernetes.io"))
        .collect()
}

#[test]
fn an_admins_edits_survive_and_a_deleted_node_comes_back() {
    let t = Case::with_own_peer(Site::Peer, "");
    let name = t.node();
    t.configure("node: {labels: {tier: cheap}, taints: [{key: ours, effect: PreferNoSchedule}]}");
    let node =
        t.home.wait("nodes", &name, |node| holds(node, "Ready") && node["metadata"]["labels"]["tier"] == "cheap");
    for (label, value) in [
        ("type", "virtual-kubelet"),
        ("kubernetes.io/os", "linux"),
        ("node.kubernetes.io/exclude-from-external-load-balancers", "true"),
    ] {
        assert_eq!(node["metadata"]["labels"][label], value);
    }
    assert_eq!(
        t.home.within("kube-node-lease").exists("leases", &name)["metadata"]["ownerReferences"][0]["uid"],
        uid_of(&node)
    );

    t.home.kubectl(&["cordon", &name]);
    t.home.kubectl(&["taint", "node", &name, "admin:NoSchedule"]);
    t.home.patch("nodes", &name, "metadata: {labels: {admin: x}}");
    t.home.patch(
        "nodes",
        &format!("{name}/status"),
        "status: {conditions: [{type: NetworkUnavailable, status: 'True'}, {type: Theirs, status: 'True'}]}",
    );
    t.configure("node: null");
    let node = t.home.wait("nodes", &name, |node| {
        node["metadata"]["labels"]["tier"].is_null() && !holds(node, "NetworkUnavailable")
    });
    assert!(
        node["spec"]["unschedulable"] == true && node["metadata"]["labels"]["admin"] == "x" && holds(&node, "Theirs"),
        "{node}"
    );
    assert_eq!(taints(&node), ["admin", "spillway.dev/virtual-node"]);

    t.home.delete("nodes", &name);
    assert_eq!(
        taints(&t.home.wait("nodes", &name, |new| holds(new, "Ready") && uid_of(new) != uid_of(&node))),
        ["spillway.dev/virtual-node"]
    );
}

#[test]
fn someone_elses_node_of_the_same_name_and_its_pods_are_left_alone() {
    let mut t = Case::plain(Site::Peer);
    t.foreign_cluster.clone_from(&t.name);
    t.borrow(&t.home, "Node", "nodes", &t.node(), "{}");
    t.pod("theirs", IDLE, &format!("spec: {{nodeName: {}, restartPolicy: Never}}", t.node()));
    t.home.patch("pods", "theirs/status", "status: {phase: Running, startTime: '2020-01-01T00:00:00Z'}");
    let invitation = t.file("invitation", spillway(&format!("invite {} --kubeconfig @peer", t.name)).ok());
    run(
        &mut t.home.within("").command(&["apply", "-f", "-"]),
        &spillway(&format!("peer {} --invitation {invitation} --dry-run", t.name)).ok(),
    )
    .ok();
    t.reason("Ready", "NodeNameTaken");
    spillway(&format!("unpeer {}", t.name)).ok();
    let pod = t.home.get("pods", "theirs");
    assert!(
        pod["status"]["phase"] == "Running"
            && pod["metadata"]["deletionTimestamp"].is_null()
            && t.home.get("nodes", &t.node()).is_object(),
        "{pod}"
    );
    t.home.delete("pods", "theirs?grace=0");
}
