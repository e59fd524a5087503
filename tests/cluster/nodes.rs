//! The virtual node among real ones.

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
fn allocatable_follows_the_peer_and_counts_our_pods_once() {
    let t = Case::new();
    let resource = t.stock(&[("peer-1", 4), ("peer-2", 1)]);
    let offers =
        |amount: &str| t.home.wait("nodes", "spillway-peer", |node| node["status"]["allocatable"][&resource] == amount);
    offers("5");
    let needs = |count| format!("main: {{resources: {{limits: {{{resource}: {count}}}}}}}");
    t.pod("ours", IDLE, &needs(2));
    t.home.ready("ours");
    let theirs = merged(
        t.template("theirs", IDLE, &needs(1)),
        &yaml("{kind: Pod, metadata: {name: theirs}, spec: {nodeSelector: null}}"),
    );
    t.peer.create(theirs);
    offers("4");
    t.peer.delete("pods", "theirs");
    offers("5");
}

#[test]
fn a_cut_off_peer_is_not_ready_and_returns_with_the_same_pods() {
    let relay = servers::relay(0);
    let (port, t) = (relay.port, Case::behind(&relay));
    t.offload("strategy: Manual");
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    let foreign = t.peer.get("pods", "app");

    // Running it again without --peer-server keeps the address, or the cut below would cut nothing.
    spillway(&format!("peer {0} --peer-kubeconfig {1}", t.name, lab_file(&format!("{}-admin", t.name)).display())).ok();
    drop(relay);
    t.reason("Ready", "Unreachable");
    t.home.wait("nodes", &t.node(), |node| condition(node, "Ready")["status"] == "False");
    t.home.wait("pods", "app", |pod| !holds(pod, "Ready"));
    let relay = servers::relay(port);
    assert_eq!(first_container(&t.home.ready("app"))["restartCount"], 0);
    assert_eq!(uid_of(&t.peer.get("pods", "app")), uid_of(&foreign));

    drop(relay);
    t.reason("Ready", "Unreachable");
    spillway(&format!("unpeer {}", t.name)).says(1, "--force");
    spillway(&format!("unpeer {} --force", t.name)).says(0, "kubectl delete namespaces -l");
    assert!(
        t.home.get("nodes", &t.node()).is_null()
            && t.home.list("pods", "").is_empty()
            && t.peer.get("pods", "app").is_object()
    );
    t.peer.delete("namespaces", &t.name);
}

#[test]
fn daemon_sets_never_leave_home_and_doctors_patch_keeps_them_healthy() {
    let t = Case::with_own_peer(Site::Unstated, "");
    t.offload("strategy: Remote");
    let nodes = format!(
        "[{{matchExpressions: [{{key: kubernetes.io/hostname, operator: In, values: [home-1, {}]}}]}}]",
        t.node()
    );
    let spec = format!(
        "spec: {{tolerations: [{{operator: Exists}}], affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: {nodes}}}}}}}}}"
    );
    t.workload("DaemonSet", "agent", t.template("agent", IDLE, &spec), "{}");
    let pods = until(
        || t.home.list("pods", ""),
        |pods| {
            pods.len() == 2 && pods.iter().all(|pod| holds(pod, "Ready") || pod["status"]["reason"] == "DaemonSetPod")
        },
    );
    let report = spillway(&format!("doctor {}", t.name)).ok();
    assert!(
        t.home.list("pods", "").iter().map(uid_of).eq(pods.iter().map(uid_of)) && t.peer.list("pods", "").is_empty()
    );

    let fix = report.lines().find(|line| line.contains("DaemonSets")).unwrap().split_once("Run: ").unwrap().1;
    run(tool("sh").args(["-c", fix]), "").ok();
    t.home.kubectl(&["rollout", "status", "daemonset/agent", "--timeout=120s"]);
    t.home.replicas("agent", 1);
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
