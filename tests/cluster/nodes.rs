//! The virtual node among real ones.

use crate::harness::*;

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
    spillway(&format!(
        "peer {0} --no-canary --peer-kubeconfig {1}",
        t.name,
        lab_file(&format!("{}-admin", t.name)).display()
    ))
    .ok();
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
        "[{{matchExpressions: [{{key: kubernetes.io/hostname, operator: Exists}}]}}, {{matchExpressions: [{{key: spillway.dev/peer, operator: In, values: [{}]}}]}}]",
        t.name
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
