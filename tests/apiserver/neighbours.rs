//! What a peering does to the other workloads and controllers of both clusters.

use crate::harness::*;

fn spread(key: &str) -> String {
    let rule = format!(
        "topologyKey: {key}, maxSkew: 1, whenUnsatisfiable: DoNotSchedule, labelSelector: {{matchLabels: {{app: web}}}}"
    );
    format!("spec: {{topologySpreadConstraints: [{{{rule}}}]}}")
}

fn bound_to(t: &Case, pod: &str) -> String {
    text(&t.home.wait("pods", pod, |pod| pod["spec"]["nodeName"].is_string())["spec"]["nodeName"]).to_owned()
}

#[test]
fn a_workload_that_spreads_over_homes_hosts_is_not_held_up() {
    let t = Case::plain(Site::Unstated);
    t.workload("Deployment", "web", t.template("web", IDLE, &spread("kubernetes.io/hostname")), "replicas: 3");
    until(
        || t.home.list("pods", ""),
        |pods| pods.iter().filter(|pod| pod["spec"]["nodeName"] == "home-1").count() == 3,
    );
}

#[test]
fn a_pod_that_we_bind_must_tolerate_the_virtual_node() {
    let t = Case::new();
    // Home's scheduler cannot bind a pod that spreads over hosts to a node without a hostname label.
    let by_host = "{topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}";
    let selects = format!("nodeSelector: {{spillway.dev/peer: peer}}, topologySpreadConstraints: [{by_host}]");
    t.pod("intolerant", IDLE, &format!("spec: {{{selects}, tolerations: null}}"));
    t.home.event("intolerant", "FailedScheduling");
    t.pod("app", IDLE, &format!("spec: {{{selects}}}"));
    assert_eq!(bound_to(&t, "app"), "spillway-peer");
    assert!(t.peer.exists("pods", "app")["spec"]["nodeSelector"].is_null());
    assert!(t.home.get("pods", "intolerant")["spec"]["nodeName"].is_null());

    let binding = t.file(
        "binding",
        yaml("{apiVersion: v1, kind: Binding, metadata: {name: intolerant}, target: {name: home-1}}").to_string(),
    );
    let path = format!("{}/intolerant/binding", t.home.path("pods"));

    let operator = "--as=system:serviceaccount:spillway-system:spillway";
    run(&mut t.home.command(&["create", "--raw", &path, "-f", &binding, operator]), "")
        .says(1, "only the pods of virtual nodes");
}

#[test]
fn marks_for_homes_controllers_stay_home() {
    let t = Case::new();
    let marks = "{kueue.x-k8s.io/queue-name: a, azure.workload.identity/use: 'true', own: kept}";
    t.pod(
        "app",
        IDLE,
        &format!("metadata: {{labels: {marks}, annotations: {{kueue.x-k8s.io/pod-suspending-parent: a}}}}"),
    );
    let metadata = t.peer.exists("pods", "app")["metadata"].take();
    assert!(
        metadata["labels"]["own"] == "kept"
            && !["kueue", "azure"].iter().any(|mark| metadata.to_string().contains(mark)),
        "{metadata}"
    );
}

#[test]
fn budgets_reach_the_peer_only_while_its_admin_allows_them() {
    let t = Case::with_own_peer(Site::Peer, "--disruption-budgets=false --load-balancers");
    t.offload("strategy: Manual");
    t.pod("web", IDLE, "{}");
    t.home.make("PodDisruptionBudget", "web", "spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}");
    let fix = t.home.event("web", "TermMissing").split_once("run: spillway ").unwrap().1.to_owned();
    assert!(t.peer.list("poddisruptionbudgets", "").is_empty());
    spillway(&format!("{fix} --kubeconfig @peer")).ok();
    t.peer.wait("poddisruptionbudgets", "web", |copy| copy["spec"]["minAvailable"] == 1);
    t.peer.make("Service", "still-allowed", "spec: {type: LoadBalancer, ports: [{port: 1}]}");

    spillway(&format!("{fix}=false --kubeconfig @peer")).ok();
    t.peer.gone("poddisruptionbudgets", "web");
    t.pod("later", IDLE, "{}");
    t.peer.exists("pods", "later");
}

#[test]
fn peer_and_doctor_name_what_is_still_affected_at_home() {
    let t = Case::with_own_peer(Site::Unstated, "");
    let zone = format!("lab.test/{}", t.name);
    t.configure(&format!("node: {{labels: {{{zone}: far}}}}"));
    t.workload("Deployment", "web", t.template("web", IDLE, &spread(&zone)), "replicas: 0");
    t.home.make(
        "Service",
        "web",
        "{metadata: {annotations: {service.kubernetes.io/topology-mode: Auto}}, spec: {ports: [{port: 1}]}}",
    );
    let again = || spillway(&format!("peer {} --peer-kubeconfig @peer --no-canary", t.name));
    let said = again();
    said.says(0, &format!("{}/web (over {zone}) count a virtual node", t.name));
    said.says(0, &format!("{}/web route by topology hints", t.name));

    let remedy = format!("[{{topologyKey: {zone}, whenUnsatisfiable: DoNotSchedule, nodeTaintsPolicy: Honor}}]");
    t.home.patch(
        "deployments",
        "web",
        &format!("spec: {{template: {{spec: {{topologySpreadConstraints: {remedy}}}}}}}"),
    );
    t.home.delete("services", "web");
    assert!(!again().err.contains(&format!("{}/web", t.name)));
}

#[test]
fn a_pod_that_must_join_others_at_home_is_not_bound_to_a_peer() {
    let t = Case::new();
    t.pod("near", IDLE, "{metadata: {labels: {app: web}}, spec: {nodeSelector: null, tolerations: null}}");
    assert_eq!(bound_to(&t, "near"), "home-1");
    for (name, app) in [("second", "web"), ("first", "db")] {
        let term = format!("{{topologyKey: kubernetes.io/hostname, labelSelector: {{matchLabels: {{app: {app}}}}}}}");
        let affinity = format!("{{podAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{term}]}}}}");
        t.pod(name, IDLE, &format!("{{metadata: {{labels: {{app: {app}}}}}, spec: {{affinity: {affinity}}}}}"));
    }
    assert_eq!(bound_to(&t, "first"), "spillway-peer");
    assert_contains(&t.home.event("second", "NoPeerFits"), "run elsewhere");
}
