//! Where the strategies put pods.

use crate::harness::*;

fn needs(resource: &str, count: u32) -> String {
    format!("main: {{resources: {{limits: {{{resource}: {count}}}}}}}")
}

fn nodes_of(pods: &[Value]) -> Vec<&str> {
    let mut nodes: Vec<_> = pods.iter().map(|pod| text(&pod["spec"]["nodeName"])).collect();
    nodes.sort_unstable();
    nodes
}

#[test]
fn two_commands_make_a_deployment_fill_home_and_spill_over() {
    let t = Case::with_own_peer(Site::Unstated, "");
    let resource = t.stock(&[("home-1", 2), ("peer-1", 4)]);
    t.workload("Deployment", "weightless", t.template("weightless", IDLE, "{}"), "replicas: 0");
    spillway(&format!("offload {0} --peer {0}", t.name)).says(0, "never overflow: deployment/weightless");
    t.workload("Deployment", "web", t.template("web", IDLE, &needs(&resource, 1)), "replicas: 4");
    assert_eq!(nodes_of(&t.home.replicas("web", 4)), ["home-1", "home-1", &t.node(), &t.node()]);
    t.home.patch("deployments", "web", "spec: {replicas: 2}");
    assert_eq!(nodes_of(&t.home.replicas("web", 2)), ["home-1", "home-1"]);
}

#[test]
fn a_pod_is_bound_only_where_a_real_node_fits_it() {
    for strategy in ["Overflow", "Anywhere", "Remote"] {
        let t = Case::plain(Site::Unstated);
        let resource = t.stock(&[("peer-1", 5), ("peer-2", 5)]);
        t.offload(&format!("strategy: {strategy}"));
        t.home.wait("nodes", "spillway-peer", |node| node["status"]["allocatable"][&resource] == "10");
        t.workload(
            "Job",
            "large",
            t.template("large", IDLE, &format!("{{{}, spec: {{restartPolicy: Never}}}}", needs(&resource, 7))),
            "backoffLimit: 0",
        );
        t.workload("Deployment", "web", t.template("web", IDLE, &needs(&resource, 3)), "replicas: 3");
        let pods = until(
            || t.home.list("pods", ""),
            |pods| pods.len() == 4 && pods.iter().filter(|pod| holds(pod, "Ready")).count() == 2,
        );
        assert_eq!(nodes_of(&pods), ["", "", "spillway-peer", "spillway-peer"], "{strategy}");
        t.home.event(name_of(&pods[0]), "NoPeerFits");
        t.stock(&[("peer-1", 13)]);
        t.home.replicas("large", 1);
    }
}

#[test]
fn a_pod_is_placed_although_home_limits_the_time_of_tolerations() {
    let t = Case::plain(Site::Unstated);
    t.offload("strategy: Remote");
    let times = |pod: Value| -> Vec<_> {
        let of_outages = items(&pod["spec"]["tolerations"]).iter().filter(|own| own["effect"] == "NoExecute");
        of_outages.map(|own| own["tolerationSeconds"].as_i64()).collect()
    };
    t.pod("before", IDLE, "{}");
    assert_eq!(times(t.home.ready("before")), [None, None]);

    let policy = json!({"spec": {
        "matchConstraints": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": t.name}},
            "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["UPDATE"]}],
        },
        "validations": [{"expression": "object.spec.tolerations.all(own, own.effect != 'NoExecute' || has(own.tolerationSeconds))"}],
    }});
    t.borrow(&t.home, "ValidatingAdmissionPolicy", "validatingadmissionpolicies", &t.name, &policy.to_string());
    let binding = format!("spec: {{policyName: {}, validationActions: [Deny]}}", t.name);
    t.borrow(&t.home, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", &t.name, &binding);
    until(|| t.home.try_patch("pods", "before?dryRun=All", "metadata: {labels: {a: b}}"), Result::is_err).unwrap_err();
    t.pod("after", IDLE, "{}");
    assert_eq!(times(t.home.ready("after")), [Some(300), Some(300)]);
    assert_contains(&t.home.event("after", "PlacementRefused"), "outlasts an outage");
}

#[test]
fn remote_works_from_one_file_and_passes_over_what_cannot_leave() {
    let t = Case::plain(Site::Unstated);
    let name = format!("{}-file", t.name);
    let objects = spillway(&format!("offload {name} --strategy remote --peer peer --dry-run -o yaml")).ok();
    let template = t.template("web", IDLE, "{}");
    let deployment = format!(
        "{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: web}}, spec: {{selector: {{matchLabels: {{app: web}}}}, template: {template}}}}}"
    );
    let home = t.home.within(&name);
    run(&mut home.command(&["apply", "-f", "-"]), &format!("{objects}\n---\n{deployment}")).ok();
    assert_eq!(nodes_of(&home.replicas("web", 1)), ["spillway-peer"]);
    for (name, patch) in [
        ("path", "spec: {volumes: [{name: v, hostPath: {path: /tmp}}]}"),
        ("own", "metadata: {annotations: {spillway.dev/own-placement: 'true'}}"),
    ] {
        home.create(merged(t.template(name, IDLE, patch), &json!({"kind": "Pod", "metadata": {"name": name}})));
        assert_eq!(home.ready(name)["spec"]["nodeName"], "home-1");
    }
    home.create(merged(
        t.template("picky", IDLE, "spec: {nodeSelector: {disk: none}}"),
        &yaml("{kind: Pod, metadata: {name: picky}}"),
    ));
    assert_contains(&home.event("picky", "NoPeerFits"), "node selector");
    home.delete("namespaces", &name);
}

#[test]
fn selectors_suspend_cordon_and_drain_steer_pods() {
    let t = Case::with_own_peer(Site::Unstated, "");
    t.configure(&format!("namespaceSelector: {{matchLabels: {{allowed: {}}}}}", t.name));
    t.try_offload("strategy: Remote");
    t.home.wait("namespaceoffloadings", "offloading", |offloading| {
        text(&condition(offloading, "Ready")["message"]).contains("namespaceSelector")
            || condition(offloading, "Ready")["reason"] == "NoPeer"
    });
    t.configure("suspend: true");
    t.home.wait("nodes", &t.node(), |node| node["spec"]["taints"].to_string().contains("suspended"));
    t.home.patch("namespaces", &t.name, &format!("metadata: {{labels: {{allowed: {}}}}}", t.name));
    t.workload("Deployment", "web", t.template("web", IDLE, "{}"), "replicas: 1");
    let waiting = until(|| t.home.names("pods", ""), |pods| pods.len() == 1).remove(0);
    assert_contains(&t.home.event(&waiting, "NoPeerFits"), "suspended");
    t.configure("suspend: false");
    assert_eq!(nodes_of(&t.home.replicas("web", 1)), [t.node()]);

    t.home.kubectl(&["drain", &t.node(), "--ignore-daemonsets", "--timeout=120s"]);
    // A lagging ReplicaSet controller may yet make a gated spare, which never runs.
    assert!(t.peer.list("pods", "").iter().all(|pod| pod["spec"]["nodeName"].is_null()));
    let successor = until(|| t.home.names("pods", ""), |pods| pods.len() == 1).remove(0);
    assert_contains(&t.home.event(&successor, "NoPeerFits"), "cordoned");
    t.home.kubectl(&["uncordon", &t.node()]);
    t.home.replicas("web", 1);
}

#[test]
fn a_pool_is_a_node_of_its_own_and_is_drained_when_removed() {
    let t = Case::with_own_peer(Site::Unstated, "");
    let (resource, pool) = (t.stock(&[("peer-1", 2), ("peer-2", 8)]), format!("{}.gpu", t.node()));
    t.peer.patch("nodes", "peer-2", &format!("metadata: {{labels: {{{resource}: a100}}}}"));
    t.configure(&format!("pools: [{{name: gpu, nodeSelector: {{{resource}: a100}}, tolerations: [{{key: gpu, operator: Exists}}], capacity: {{percent: 50}}}}]"));
    t.home.wait("nodes", &pool, |node| {
        node["status"]["allocatable"][&resource] == "4" && node["metadata"]["labels"][&resource] == "a100"
    });
    t.home.wait("nodes", &t.node(), |node| node["status"]["allocatable"][&resource] == "2");
    t.offload("strategy: Remote");
    t.pod("plain", IDLE, "{}");
    t.pod("trainer", IDLE, &format!("spec: {{nodeSelector: {{{resource}: a100}}}}"));
    for (name, at_home, abroad) in [("plain", t.node(), "peer-1"), ("trainer", pool.clone(), "peer-2")] {
        assert_eq!(
            (text(&t.home.ready(name)["spec"]["nodeName"]), text(&t.peer.get("pods", name)["spec"]["nodeName"])),
            (at_home.as_str(), abroad)
        );
        assert_eq!(t.home.sh(name, "hostname"), name);
    }
    assert_eq!(t.peer.get("pods", "trainer")["spec"]["tolerations"][0]["key"], "gpu");
    t.configure("pools: null");
    t.home.gone("nodes", &pool);
    until_eq(|| t.peer.names("pods", ""), ["plain"]);
}

#[test]
fn a_replica_that_the_peer_cannot_schedule_is_handed_back_and_a_jobs_pod_is_never_bound() {
    let t = Case::with_own_peer(Site::Unstated, "--capacity cpu=100,memory=1Ti,lab.test/$NAME=8");
    let resource = format!("lab.test/{}", t.name);
    t.configure("handBackAfterSeconds: 2");
    t.offload("{}");
    t.workload(
        "Job",
        "job",
        t.template("job", IDLE, &format!("{{{}, spec: {{restartPolicy: Never}}}}", needs(&resource, 1))),
        "backoffLimit: 0",
    );
    t.explains("job", "has no room for");
    let job = t.home.list("pods", "app=job");
    t.workload("Deployment", "web", t.template("web", IDLE, &needs(&resource, 1)), "replicas: 1");
    until(
        || t.home.list("events", ""),
        |events| {
            ["HandedBack", "recently could not schedule"].iter().all(|words| json!(events).to_string().contains(words))
        },
    );
    t.stock(&[("home-1", 2)]);
    assert_eq!(nodes_of(&t.home.replicas("web", 1)), ["home-1"]);
    assert_eq!(uid_of(&t.runs_on("job", &["home-1"])[0]), uid_of(&job[0]));
}

#[test]
fn a_pod_that_the_peers_quota_refuses_is_handed_back() {
    let t = Case::with_own_peer(Site::Unstated, "");
    let resource = t.stock(&[("peer-1", 1)]);
    t.configure("handBackAfterSeconds: 2");
    t.offload("{}");
    t.quota("pods: '0'");
    t.workload("Deployment", "web", t.template("web", IDLE, &needs(&resource, 1)), "replicas: 1");
    until(|| t.home.list("events", ""), |events| events.iter().any(|event| event["reason"] == "HandedBack"));
    t.stock(&[("home-1", 1)]);
    assert_eq!(nodes_of(&t.home.replicas("web", 1)), ["home-1"]);
}

#[test]
fn eight_pools_of_three_labels_leave_the_main_nodes_pods_small() {
    let t = Case::with_own_peer(Site::Peer, "");
    let selector = |pool: u8| json!({format!("{}/a{pool}", t.name): "x", format!("{}/b{pool}", t.name): "x", format!("{}/c{pool}", t.name): "x"});
    // The first node is in a pool, and the second has all but one of that pool's labels.
    t.peer.patch("nodes", "peer-1", &format!("metadata: {{labels: {}}}", selector(0)));
    t.peer.patch(
        "nodes",
        "peer-2",
        &format!("metadata: {{labels: {}}}", merged(selector(0), &json!({format!("{}/c0", t.name): "y"}))),
    );
    let pools: Vec<_> =
        (0..8).map(|pool| json!({"name": format!("p{pool}"), "nodeSelector": selector(pool)})).collect();
    t.configure(&json!({"pools": pools}).to_string());
    t.offload("strategy: Manual");
    t.pod("app", IDLE, &format!("spec: {{nodeName: {}}}", t.node()));
    t.home.ready("app");
    let spec = t.peer.get("pods", "app")["spec"].take();
    assert!(spec["nodeName"] == "peer-2" && spec["affinity"].to_string().len() < 4000, "{spec}");
}
