//! Edits to running pods, and what admission does on each side.

use crate::harness::*;

parity! {
    fn images_change_and_debug_containers_join(t) {
        t.pod("app", SERVE, "{}");
        t.home.ready("app");
        t.home.fetches("app", "127.0.0.1:8080", "app");
        for name in ["one", "two"] {
            t.home.kubectl(&["debug", "app", "--image=busybox:1", "--profile=baseline", "--target=main", "-c", name, "--", "wget", "-qO-", "http://127.0.0.1:8080"]);
        }
        for name in ["one", "two"] {
            until(|| run(&mut t.home.command(&["logs", "app", "-c", name]), ""), |logs| logs.out == "app");
        }
        t.home.wait("pods", "app", |pod| items(&pod["status"]["ephemeralContainerStatuses"]).iter().filter(|status| status["state"]["terminated"]["exitCode"] == 0).count() == 2);
        t.home.patch("pods", "app", "spec: {containers: [{name: main, image: 'docker.io/library/busybox:1'}]}");
        t.home.wait("pods", "app", |pod| first_container(pod)["restartCount"] == 1 && holds(pod, "Ready") && pod["status"]["observedGeneration"] == pod["metadata"]["generation"]);
    }

    fn a_pod_is_resized_in_place(t) {
        t.pod("app", IDLE, "main: {resources: {requests: {memory: 16Mi}, limits: {memory: 32Mi}}}");
        t.home.ready("app");
        t.home.patch("pods", "app/resize", "spec: {containers: [{name: main, resources: {limits: {memory: 64Mi}}}]}");
        t.home.sees("app", "cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null", "67108864");
        let pod = t.home.wait("pods", "app", |pod| first_container(pod)["resources"]["limits"]["memory"] == "64Mi");
        assert_eq!(first_container(&pod)["restartCount"], 0);
    }

    fn readiness_gates_and_other_conditions_are_respected(t) {
        t.pod("app", IDLE, "spec: {readinessGates: [{conditionType: lab.test/gate}]}");
        t.home.wait("pods", "app", |pod| holds(pod, "ContainersReady") && condition(pod, "Ready")["reason"] == "ReadinessGatesNotReady");
        t.home.patch("pods", "app/status", "status: {conditions: [{type: lab.test/gate, status: 'True'}, {type: lab.test/other, status: 'True'}]}");
        assert!(holds(&t.home.ready("app"), "lab.test/other"));
        t.host().ready("app");
        t.home.patch("pods", "app/status", "status: {conditions: [{type: lab.test/gate, status: 'False'}]}");
        for cluster in [&t.home, t.host()] {
            cluster.wait("pods", "app", |pod| !holds(pod, "Ready"));
        }
    }

    fn what_homes_admission_computed_does_no_harm(t) {
        t.borrow(&t.home, "PriorityClass", "priorityclasses", &t.name, "{value: 7, preemptionPolicy: Never}");
        let term = "{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {role: x}}, matchLabelKeys: [app]";
        let spec = format!(
            "spec: {{priorityClassName: {}, topologySpreadConstraints: [{term}, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}}], \
             affinity: {{podAntiAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{term}}}]}}}}}}",
            t.name
        );
        until(|| t.try_pod("app", IDLE, &spec), Result::is_ok).unwrap();
        t.home.ready("app");
    }
}

#[test]
fn the_peers_admission_neither_leaks_home_nor_starts_a_fight() {
    let t = Case::new();
    let _webhook = t.mutate_pods_on_peer("[CREATE]", || {
        json!([
            {"op": "add", "path": "/spec/containers/0", "value": {"name": "mesh", "image": "busybox:1", "command": ["sh", "-c", IDLE]}},
            {"op": "add", "path": "/spec/containers/1/image", "value": "docker.io/library/busybox:1"},
            {"op": "add", "path": "/spec/schedulingGates", "value": [{"name": "lab.test/queue"}]},
            {"op": "add", "path": "/metadata/labels/mesh", "value": "joined"},
        ])
    });

    t.pod("app", IDLE, "metadata: {labels: {old: x}}");
    t.peer.exists("pods", "app");
    t.peer.patch("pods", "app", "spec: {schedulingGates: null}");
    t.home.ready("app");
    t.home.patch("pods", "app", "metadata: {labels: {old: null, new: x}}");
    let foreign = t.peer.wait("pods", "app", |pod| {
        pod["metadata"]["labels"]["new"] == "x" && pod["metadata"]["labels"]["old"].is_null()
    });
    assert_eq!(
        (text(&foreign["metadata"]["labels"]["mesh"]), text(&foreign["spec"]["containers"][1]["image"])),
        ("joined", "docker.io/library/busybox:1")
    );
    let pod = t.home.get("pods", "app");
    assert!(
        items(&pod["status"]["containerStatuses"]).len() == 1
            && first_container(&pod)["restartCount"] == 0
            && !pod.to_string().contains("mesh"),
        "{pod}"
    );
}

#[test]
fn classes_are_mapped_per_peer_and_host_namespaces_can_be_allowed() {
    let t = Case::with_own_peer(Site::Peer, "--pod-security privileged");
    let (name, theirs) = (&t.name, format!("{}-theirs", t.name));
    for (cluster, class, value) in [(&t.home, name, 5), (&t.peer, &theirs, 9)] {
        t.borrow(cluster, "PriorityClass", "priorityclasses", class, &format!("value: {value}"));
        t.borrow(
            cluster,
            "RuntimeClass",
            "runtimeclasses",
            class,
            &format!("{{handler: runc, overhead: {{podFixed: {{cpu: {value}m}}}}}}"),
        );
    }
    t.configure(&format!("{{allowHostNamespaces: true, classes: {{priority: {{{name}: {theirs}}}, runtime: {{{name}: {theirs}}}, storage: {{spillway: fast}}, ingress: {{nginx: alb}}}}}}"));
    t.offload("strategy: Manual");
    t.pod("app", IDLE, &format!("spec: {{priorityClassName: {name}, runtimeClassName: {name}, hostIPC: true}}"));
    t.home.ready("app");
    let spec = &t.peer.get("pods", "app")["spec"];
    assert_eq!(
        (&spec["priority"], &spec["overhead"]["cpu"], &spec["hostIPC"]),
        (&json!(9), &json!("9m"), &json!(true))
    );

    t.home.make("Ingress", "web", "{metadata: {annotations: {spillway.dev/reflect: 'true'}}, spec: {ingressClassName: nginx, defaultBackend: {service: {name: web, port: {number: 80}}}}}");
    assert_eq!(t.peer.exists("ingresses", "web")["spec"]["ingressClassName"], "alb");
    t.home.make("PersistentVolumeClaim", "data", &format!("spec: {}", t.claim_spec()));
    t.pod("db", IDLE, "spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]}");
    assert_contains(&t.home.event("data", "ProvisioningFailed"), "\"fast\" not found");
}

#[test]
fn a_resize_that_the_peer_refuses_shows_as_infeasible() {
    let t = Case::new();
    let rule = "{apiGroups: [''], apiVersions: [v1], resources: [pods/resize], operations: [UPDATE]}";
    let namespace = format!("{{matchLabels: {{kubernetes.io/metadata.name: {}}}}}", t.name);
    let policy = format!(
        "spec: {{matchConstraints: {{namespaceSelector: {namespace}, resourceRules: [{rule}]}}, validations: [{{expression: 'false', message: too large}}]}}"
    );
    t.borrow(&t.peer, "ValidatingAdmissionPolicy", "validatingadmissionpolicies", &t.name, &policy);
    let binding = format!("spec: {{policyName: {}, validationActions: [Deny]}}", t.name);
    t.borrow(&t.peer, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", &t.name, &binding);
    t.pod("app", IDLE, "main: {resources: {requests: {cpu: 10m}}}");
    t.home.ready("app");
    t.peer.wait("replicasets", "app", |set| {
        set.is_object() && set["spec"]["template"]["spec"]["schedulingGates"].is_null()
    });
    let size = |cpu: &str| format!("spec: {{containers: [{{name: main, resources: {{requests: {{cpu: {cpu}}}}}}}]}}");
    until(|| t.peer.try_patch("pods", "app/resize?dryRun=All", &size("11m")), Result::is_err).unwrap_err();

    t.home.patch("pods", "app/resize", &size("20m"));
    let pending = condition(&t.home.wait("pods", "app", |pod| holds(pod, "PodResizePending")), "PodResizePending");
    assert_eq!(pending["reason"], "Infeasible");
    assert_contains(text(&pending["message"]), "too large");
    let template = &t.peer.get("replicasets", "app")["spec"]["template"];
    assert_eq!(template["spec"]["containers"][0]["resources"]["requests"]["cpu"], "10m");
    t.home.patch("pods", "app/resize", &size("10m"));
    t.home.wait("pods", "app", |pod| condition(pod, "PodResizePending").is_null());
}

#[test]
fn a_replica_that_loses_its_empty_dir_gets_a_successor_with_another_uid() {
    let t = Case::new();
    t.workload("Deployment", "web", t.template("web", IDLE, "spec: {volumes: [{name: v, emptyDir: {}}]}"), "{}");
    let first = name_of(&t.home.replicas("web", 1)[0]).to_owned();
    t.peer.evict(&first);
    assert!(holds(&t.home.phase(&first, "Failed"), "DisruptionTarget"));
    until(
        || t.home.list("pods", "app=web"),
        |pods| pods.iter().any(|pod| name_of(pod) != first && holds(pod, "Ready")),
    );
    until(|| t.peer.list("pods", ""), |pods| pods.len() == 1 && !name_of(&pods[0]).starts_with(&first));
}
