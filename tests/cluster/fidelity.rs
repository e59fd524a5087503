//! The small ways in which a pod could tell the virtual node from a real one.

use crate::harness::*;

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

fn warnings(t: &Case, about: &str) -> Vec<Value> {
    let events = t.home.list("events", "").into_iter();
    events.filter(|event| event["type"] == "Warning" && event["involvedObject"]["name"] == about).collect()
}

/// A second namespace, which has another name on the peer.
fn renamed(t: &Case) -> Case {
    let other = Case::plain(t.site);
    if t.site == Site::Peer {
        other.offload(&format!("{{strategy: Manual, foreignNames: {{peer: {}-abroad}}}}", other.name));
    }
    other
}

parity! {
    fn a_pod_at_fault_fails_with_the_kubelets_reason(t) {
        t.pod("os", IDLE, "spec: {os: {name: windows}}");
        let scratch = "{main: {volumeMounts: [{name: s, mountPath: /s}]}, spec: {volumes: [{name: s, emptyDir: {sizeLimit: 1Mi}}]}}";
        let fill = "until [ -e /tmp/go ]; do sleep 0.3; done; head -c 5000000 /dev/zero >/s/big";
        t.pod("full", &format!("{fill}; {}", IDLE.replace("exit 0", "exit 1")), scratch);
        t.pod("clean", &format!("{fill}; {IDLE}"), scratch);
        let rejected = t.home.phase("os", "Failed");
        assert!(rejected["status"]["reason"] == "PodOSNotSupported" && first_container(&rejected).is_null(), "{rejected}");
        for pod in ["full", "clean"] {
            t.home.ready(pod);
            t.home.sh(pod, "touch /tmp/go");
        }
        // A real kubelet reports exit code 0 as success, unless it has removed the container before it looks.
        let may_succeed = t.site != Site::Peer;
        t.home.wait("pods", "clean", |pod| {
            pod["status"]["reason"] == "Evicted" || may_succeed && pod["status"]["phase"] == "Succeeded"
        });
        assert_eq!(t.home.phase("full", "Failed")["status"]["reason"], "Evicted");
        until(|| t.host().names("replicasets", ""), Vec::is_empty);
    }

    fn a_healthy_pod_reads_as_a_kubelets(t) {
        let init = "initContainers: [{name: a, image: 'busybox:1', command: ['true']}, \
            {name: b, image: 'busybox:1', command: [sh, -c, 'until [ -e /tmp/go ]; do sleep 0.3; done']}]";
        t.pod("app", IDLE, &format!("spec: {{{init}, securityContext: {{fsGroup: 2000}}, readinessGates: [{{conditionType: a.test/b}}]}}"));
        let pod = t.home.wait("pods", "app", |pod| pod["status"]["initContainerStatuses"][1]["state"]["running"].is_object());
        let said = |pod: &Value, kind| text(&condition(pod, kind)["message"]).to_owned();
        assert_eq!(said(&pod, "Initialized"), "containers with incomplete status: [b]");
        assert_eq!(said(&pod, "Ready"), "containers with unready status: [main]");
        assert_eq!(condition(&pod, "Ready")["observedGeneration"], pod["status"]["observedGeneration"]);
        t.home.kubectl(&["exec", "app", "-c", "b", "--", "touch", "/tmp/go"]);
        let pod = t.home.wait("pods", "app", |pod| holds(pod, "ContainersReady"));
        assert_eq!(said(&pod, "Ready"), r#"corresponding condition of pod readiness gate "a.test/b" does not exist."#);
        assert_eq!(t.home.sh("app", &format!("stat -L -c '%a %u:%g' {TOKEN}")), "640 0:2000");
        let started = until(|| t.home.list("events", "").into_iter().find(|event| event["reason"] == "Started"), Option::is_some);
        assert_eq!(started.unwrap()["source"], json!({"component": "kubelet", "host": t.node()}));
        let ours = warnings(t, "app").into_iter().filter(|event| event["source"]["component"] == "spillway");
        assert_eq!(ours.collect::<Vec<_>>(), [Value::Null; 0]);
    }

    fn logs_outlive_the_deadline(t) {
        t.pod("app", &format!("echo last words; {IDLE}"), "{}");
        t.home.ready("app");
        t.host().wait("pods", "app", |pod| t.site == Site::Home || pod["metadata"]["ownerReferences"].is_array());
        t.home.patch("pods", "app", "spec: {activeDeadlineSeconds: 1}");
        assert_eq!(t.home.phase("app", "Failed")["status"]["reason"], "DeadlineExceeded");
        until(|| (t.host().names("replicasets", ""), t.host().names("pods", "")), |(sets, pods)| sets.is_empty() && *pods == ["app"]);
        assert_eq!(t.home.kubectl(&["logs", "app"]), "last words");
    }

    fn a_jobs_pod_has_a_controller_and_large_annotations_show(t) {
        let volume = "volumes: [{name: s, downwardAPI: {items: [{path: all, fieldRef: {fieldPath: metadata.annotations}}]}}]";
        let patch = format!(
            "{{metadata: {{annotations: {{plan: {}}}}}, main: {{volumeMounts: [{{name: s, mountPath: /s}}]}}, spec: {{restartPolicy: Never, {volume}}}}}",
            "x".repeat(200_000)
        );
        t.workload("Job", "work", t.template("work", IDLE, &patch), "{}");
        let pod = name_of(&t.home.replicas("work", 1)[0]).to_owned();
        assert_eq!(t.home.sh(&pod, "grep ^plan= /s/all | wc -c"), "200008");
        let node = t.host().get("pods", &pod)["spec"]["nodeName"].take();
        t.host().kubectl(&["drain", text(&node), "--dry-run=client", &format!("--pod-selector=batch.kubernetes.io/controller-uid={}", uid_of(&t.home.get("jobs", "work")))]);
    }

    fn a_label_that_an_admin_gave_the_node_and_a_namespaces_label_select(t) {
        let (other, label) = (renamed(t), format!("lab.test/{}", t.name));
        t.home.patch("namespaces", &other.name, &format!("metadata: {{labels: {{{label}: x}}}}"));
        t.home.patch("nodes", &t.node(), &format!("metadata: {{labels: {{{label}: x}}}}"));
        other.pod("cache", IDLE, &format!("spec: {{nodeSelector: {{{label}: x}}}}"));
        other.home.ready("cache");
        t.home.patch("nodes", &t.node(), &format!("metadata: {{labels: {{{label}: null}}}}"));
        let term = format!("{{topologyKey: kubernetes.io/hostname, labelSelector: {{matchLabels: {{app: cache}}}}, namespaceSelector: {{matchLabels: {{{label}: x}}}}}}");
        t.pod("app", IDLE, &format!("spec: {{affinity: {{podAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{term}]}}}}}}"));
        t.home.ready("app");
    }

    fn the_names_of_a_renamed_namespace_work(t) {
        let other = renamed(t);
        other.service("db", "{}");
        other.home_pod("db", "db");
        other.pod("near", IDLE, "{}");
        other.home.ready("near");
        let name = format!("db.{}.svc.cluster.local", other.name);
        t.home.make("Service", "store", &format!("spec: {{type: ExternalName, externalName: {name}}}"));
        t.pod("far", IDLE, &format!("main: {{env: [{{name: DB, value: 'db.{}'}}]}}", other.name));
        t.home.ready("far");
        other.home.fetches("near", &name, "db");
        t.home.fetches("far", "store", "db");
        t.home.fetches("far", "$DB", "db");
    }
}

#[test]
fn dns_alone_leads_to_homes_api() {
    let t = Case::new();
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    let address = t.peer.exists("services", "kubernetes")["spec"]["clusterIP"].take();
    let ask = "nslookup -type=a $KUBERNETES_SERVICE_HOST.$(awk '/^search/ { print $2 }' /etc/resolv.conf) | awk '/^Address/ { a = $2 } END { print a }'";
    t.home.sees("app", ask, text(&address));
    let [new, old] =
        ["kubernetes", "spillway-home-api"].map(|name| t.peer.exists("endpointslices", name)["endpoints"].take());
    assert_eq!(new, old);
}

#[test]
fn a_node_local_service_takes_the_peer_for_one_node() {
    let t = Case::new();
    t.service("agent", "internalTrafficPolicy: Local");
    t.home_pod("at-home", "agent");
    t.pod("client", IDLE, "{}");
    t.home.ready("client");
    t.home.fetches("client", "agent", "at-home");
    t.pod("agent", SERVE, "{}");
    t.home.sees("client", "for i in $(seq 20); do timeout 3 wget -qO- http://agent; done | sort -u", "agent");
    t.home.event("agent", "TrafficNotLocal");
}

#[test]
fn what_cannot_be_matched_is_named() {
    let t = Case::new();
    let address = t.service("web", "{}")["spec"]["clusterIP"].take();
    t.pod(
        "app",
        IDLE,
        &format!(
            "{{main: {{env: [{{name: WEB, value: {address}}}]}}, spec: {{securityContext: {{runAsUser: 1000}}}}}}"
        ),
    );
    assert_contains(&t.home.event("app", "AddressNotTranslated"), text(&address));
    assert_contains(&t.home.event("app", "TokenOwnerDiffers"), "fsGroup");
    for restarts in 0..3 {
        t.home.wait("pods", "app", |pod| first_container(pod)["restartCount"] == restarts && holds(pod, "Ready"));
        t.peer.evict(name_of(&t.peer.replicas("app", 1)[0]));
    }
    assert_contains(&t.home.event("app", "ForeignPodReplaced"), "logs");
    t.home.wait("pods", "app", |pod| first_container(pod)["restartCount"] == 3 && holds(pod, "Ready"));
}
