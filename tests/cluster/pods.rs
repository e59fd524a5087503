//! A pod's life on the peer.

use crate::harness::*;

#[test]
fn a_deployment_runs_abroad_with_one_replica_set_per_pod() {
    let t = Case::new();
    t.workload("Deployment", "web", t.template("web", IDLE, "{}"), "replicas: 2");
    for pod in t.home.replicas("web", 2) {
        let foreign = t
            .peer
            .wait("pods", name_of(&pod), |foreign| foreign["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet");
        assert_eq!(
            (&pod["status"]["podIP"], text(&foreign["metadata"]["labels"]["spillway.dev/source-uid"])),
            (&foreign["status"]["podIP"], uid_of(&pod))
        );
        t.peer.wait("replicasets", name_of(&pod), |set| {
            set["spec"]["replicas"] == 1 && set["spec"]["template"]["spec"]["schedulingGates"].is_null()
        });
    }
    t.home.delete("deployments", "web");
    for plural in ["pods", "replicasets", "secrets"] {
        until(|| t.peer.names(plural, ""), Vec::is_empty);
    }
    until(|| t.home.names("pods", ""), Vec::is_empty);
}

#[test]
fn an_evicted_foreign_pod_is_replaced_and_counts_as_a_restart() {
    let t = Case::new();
    let made = t.pod("app", IDLE, "{}");
    t.home.ready("app");
    t.peer.wait("pods", "app", |foreign| foreign["metadata"]["ownerReferences"].is_array());
    t.peer.evict("app");
    let pod = t.home.wait("pods", "app", |pod| first_container(pod)["restartCount"] == 1 && holds(pod, "Ready"));
    assert_eq!((uid_of(&pod), t.home.sh("app", "hostname").as_str()), (uid_of(&made), "app"));
    assert_eq!(pod["status"]["podIP"], t.peer.replicas("app", 1)[0]["status"]["podIP"]);
}

#[test]
fn deletion_passes_on_the_grace_that_was_asked() {
    let t = Case::new();
    t.pod(
        "app",
        "trap 'touch /tmp/told' TERM; until [ -e /tmp/go ]; do sleep 0.2; done",
        "spec: {terminationGracePeriodSeconds: 900}",
    );
    t.home.ready("app");
    t.home.delete("pods", "app?grace=300");
    t.home.sees("app", "ls /tmp", "told");
    assert_eq!(t.peer.get("pods", "app")["metadata"]["deletionGracePeriodSeconds"], 300);
    t.home.try_sh("app", "touch /tmp/go");
    t.home.gone("pods", "app");
    assert!(t.peer.get("pods", "app").is_null());
}

parity! {
    fn readiness_restarts_and_exit_codes_show(t) {
        let probe = "main: {readinessProbe: {exec: {command: [test, -e, /tmp/up]}, periodSeconds: 1, failureThreshold: 1}}";
        t.pod("app", "until [ -e /tmp/die ]; do sleep 0.3; done; exit 9", probe);
        assert!(!holds(&t.home.phase("app", "Running"), "Ready"));
        assert_contains(&t.home.event("app", "Unhealthy"), "Readiness probe failed");
        t.home.sh("app", "touch /tmp/up");
        t.home.ready("app");
        t.home.try_sh("app", "touch /tmp/die");
        let pod = t.home.wait("pods", "app", |pod| first_container(pod)["restartCount"] == 1);
        assert_eq!(first_container(&pod)["lastState"]["terminated"]["exitCode"], 9);
    }

    fn events_name_the_home_pod(t) {
        let pod = t.pod("app", "exit 1", "{}");
        assert_contains(&t.home.event("app", "Pulled"), "busybox:1");
        assert_contains(&t.home.event("app", "BackOff"), &format!("app_{}({})", t.name, uid_of(&pod)));
    }
}

#[test]
fn pods_that_cannot_leave_stay_pending_and_say_why() {
    let t = Case::plain(Site::Peer);
    t.home.make("Secret", "key", "stringData: {K: v}");
    t.pod("early", IDLE, "{}");
    assert_contains(&t.home.event("early", "NamespaceNotOffloaded"), "spillway offload");
    assert!(t.peer.get("namespaces", &t.name).is_null());
    t.offload("strategy: Manual");
    assert!(t.home.ready("early")["status"]["reason"].is_null());

    let uses_key = "main: {envFrom: [{secretRef: {name: key}}]}";
    for (name, spec, field) in [
        ("path", "volumes: [{name: v, hostPath: {path: /tmp}}]", "spec.volumes[v].hostPath"),
        ("network", "hostNetwork: true", "spec.hostNetwork"),
    ] {
        t.pod(name, IDLE, &format!("{{{uses_key}, spec: {{{spec}}}}}"));
        assert_contains(&t.home.event(name, "UnsupportedField"), field);
        t.home.wait("pods", name, |pod| {
            pod["status"]["phase"] == "Pending" && pod["status"]["reason"] == "UnsupportedField"
        });
        t.home.delete("pods", name);
        t.home.gone("pods", name);
    }
    assert!(t.peer.names("pods", "") == ["early"] && t.peer.get("secrets", "key").is_null());
}

#[test]
fn the_peers_refusals_show_at_home_and_clear_by_themselves() {
    let t = Case::new();
    t.pod("privileged", IDLE, "main: {securityContext: {privileged: true}}");
    assert_contains(&t.home.event("privileged", "ForeignRefused"), "PodSecurity");

    t.quota("pods: '0'");
    t.pod("app", IDLE, "{}");
    t.home.wait("pods", "app", |pod| text(&pod["status"]["message"]).contains("exceeded quota"));
    assert_contains(&t.home.kubectl(&["describe", "pod", "app"]), "exceeded quota");
    t.peer.delete("resourcequotas", "quota");
    assert!(t.home.ready("app")["status"]["message"].is_null());

    let resource = t.stock(&[("peer-1", 1), ("peer-2", 1)]);
    t.pod("large", IDLE, &format!("main: {{resources: {{limits: {{{resource}: 2}}}}}}"));
    assert_contains(&t.home.event("large", "ForeignUnschedulable"), &format!("Insufficient {resource}"));
    t.stock(&[("peer-1", 2)]);
    t.home.ready("large");
}
