//! The operator at rest, away, and reinstalled.

use crate::harness::*;

/// The operator's writes about a test's objects, or about the shared peer, from both audit logs.
fn writes(t: &Case) -> Vec<String> {
    let calls = operator_writes().into_iter().map(|entry| {
        format!("{} {} {}", text(&entry["requestReceivedTimestamp"]), text(&entry["verb"]), text(&entry["requestURI"]))
    });
    calls
        .filter(|call| (call.contains(&t.name) || call.contains("foreignclusters/peer")) && !call.contains("/leases"))
        .collect()
}

fn await_heartbeats(count: usize) {
    let leases = Api::of("home").within("kube-node-lease");
    for _ in 0..count {
        let last = leases.get("leases", "spillway-peer")["spec"]["renewTime"].clone();
        leases.wait("leases", "spillway-peer", |lease| lease["spec"]["renewTime"] != last);
    }
}

fn settled_workload() -> (Case, Vec<Value>) {
    let t = Case::new();
    t.home.make("Secret", "login", "stringData: {K: v}");
    t.service("web", "{}");
    t.home_pod("near", "web");
    t.workload(
        "Deployment",
        "far",
        t.template("far", SERVE, "main: {envFrom: [{secretRef: {name: login}}]}"),
        "replicas: 2",
    );
    t.pod("done", "true", "spec: {restartPolicy: Never}");
    t.home.phase("done", "Succeeded");
    t.home.fetches(name_of(&t.home.replicas("far", 2)[0]), "web", "near");
    until(
        || t.peer.list("replicasets", ""),
        |sets| sets.len() == 2 && sets.iter().all(|set| set["spec"]["template"]["spec"]["schedulingGates"].is_null()),
    );
    let pods = t.peer.replicas("far", 2);
    (t, pods)
}

#[test]
fn a_converged_operator_writes_only_heartbeats_and_a_reinstall_disturbs_nothing() {
    let (t, pods) = settled_workload();
    // The first may come at once, while an Event is still on its way.
    await_heartbeats(2);
    let before = writes(&t);
    assert!(before.iter().any(|call| call.contains("replicasets")), "the audit log shows nothing");
    await_heartbeats(2);
    assert_eq!(writes(&t), before);

    let gated = Case::plain(Site::Unstated);
    gated.offload("{}");
    gated.pod(
        "waiting",
        IDLE,
        "metadata: {labels: {spillway.dev/group: g}, annotations: {spillway.dev/group-size: '10000'}}",
    );
    gated.home.event("waiting", "GroupIncomplete");
    // The peer holds one member of this group, and has no room for the other.
    let reserved = Case::with_own_peer(Site::Unstated, "--capacity cpu=100,memory=1Ti,pods=10,lab.test/$NAME=2");
    reserved.offload("{}");
    reserved.stock(&[("peer-1", 1)]);
    crate::jobs::group(&reserved, "train", 2, &reserved.wanting(1), "");
    until(|| reserved.peer.names("pods", ""), |held| held.len() == 2);
    run(tool("helm").args(["uninstall", "spillway", "-n", "spillway-system", "--wait"]), "").ok();
    assert_eq!(condition(&t.home.get("foreignclusters", "peer"), "Ready")["status"], "Unknown");
    gated.runs_on("waiting", &["home-1"]);
    until_eq(|| reserved.peer.names("pods", ""), [""; 0]);
    assert!(
        t.home.get("foreignclusters", "peer").is_object()
            && t.home.get("namespaceoffloadings", "offloading").is_object()
    );
    t.home.kubectl(&[
        "patch",
        "crd",
        "foreignclusters.spillway.dev",
        "--field-manager=helm",
        "--type=merge",
        "-p",
        r#"{"spec":{"names":{"shortNames":["old"]}}}"#,
    ]);
    helm_upgrade(&["log.format=json"]);
    assert_contains(
        &t.home.kubectl(&["get", "crd", "foreignclusters.spillway.dev", "-o", "jsonpath={.spec.names.shortNames}"]),
        "fc",
    );
    t.home.sees(name_of(&pods[0]), "echo $K", "v");
    await_heartbeats(1);
    let to_pods_and_copies: Vec<_> = writes(&t)
        .into_iter()
        .filter(|call| {
            !before.contains(call) && call.contains(&t.name) && !call.contains("/events") && !call.contains("/exec")
        })
        .collect();
    assert_eq!((to_pods_and_copies, t.peer.replicas("far", 2)), (Vec::new(), pods));
    assert!(
        operator_log()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok_and(|entry| entry["message"].is_string()))
    );
    helm_upgrade(&[]);
}

#[test]
fn what_happened_while_the_operator_was_away_is_caught_up() {
    let (t, anywhere, remote) = (Case::new(), Case::plain(Site::Unstated), Case::plain(Site::Unstated));
    anywhere.offload("strategy: Anywhere");
    remote.offload("strategy: Remote");
    let overflow = Case::plain(Site::Unstated);
    overflow.offload("{}");
    t.pod("lost", IDLE, "spec: {restartPolicy: Never}");
    t.pod("orphan", IDLE, "{}");
    t.pod("healed", IDLE, "{}");
    t.pod("unlabelled", IDLE, "{}");
    for name in ["lost", "orphan", "healed", "unlabelled"] {
        t.home.ready(name);
    }
    for name in ["healed", "unlabelled"] {
        t.peer.wait("replicasets", name, |set| {
            set.is_object() && set["spec"]["template"]["spec"]["schedulingGates"].is_null()
        });
    }

    let stopped = stop_operator();
    t.home.delete("pods", "orphan?grace=0");
    for name in ["lost", "healed", "unlabelled"] {
        t.peer.evict(name);
        t.peer.gone("pods", name);
    }
    t.peer.replicas("healed", 1);
    let unrecorded = t.peer.replicas("unlabelled", 1).remove(0);
    t.peer.patch("pods", name_of(&unrecorded), "metadata: {labels: {spillway.dev/peer: null}}");
    anywhere.pod("app", IDLE, "{}");
    crate::jobs::group(&overflow, "train", 2, "", "");
    overflow.runs_on("train", &["home-1"; 2]);
    assert_contains(&remote.try_pod("app", IDLE, "{}").unwrap_err(), "remote.spillway.dev");
    drop(stopped);

    assert!(holds(&t.home.phase("lost", "Failed"), "DisruptionTarget"));
    for name in ["healed", "unlabelled"] {
        t.home.wait("pods", name, |pod| first_container(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    }
    until_eq(|| t.peer.names("pods", "app!=healed"), [name_of(&unrecorded)]);
}

#[test]
fn a_restart_does_not_let_a_member_run_twice() {
    let t = Case::new();
    crate::stateful::signing_member(&t, 18);
    t.home.sees("db-0", "sort -u /data/log | wc -l", "1");
    t.peer.wait("pods", "db-0", |pod| pod["metadata"]["ownerReferences"].is_array());
    let _stopped = stop_operator();
    t.peer.delete("pods", "db-0?grace=0");
    let _operator =
        Background::start(tool("spillway").args(["operator", "--metrics-port", &servers::free_port().to_string()]));
    t.home.sees("db-0", "[ $(grep -c $(tail -n 1 /data/log) /data/log) -gt 10 ] && sort -u /data/log | wc -l", "2");
    assert_eq!(t.home.sh("db-0", "uniq /data/log | wc -l"), "2", "two copies took turns writing");
}

#[test]
fn the_operator_runs_outside_the_cluster() {
    let t = Case::new();
    let _stopped = stop_operator();
    let _operator =
        Background::start(tool("spillway").args(["operator", "--metrics-port", &servers::free_port().to_string()]));
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    t.home.sees("app", "hostname", "app");
    assert_eq!(t.home.get("nodes", "spillway-peer")["status"]["addresses"][0]["address"], servers::ADDRESS);
}
