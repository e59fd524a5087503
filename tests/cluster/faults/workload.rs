//! A Deployment, a Job, a StatefulSet, Secrets and a Service: created, changed, and deleted.

use super::witness::Witness;
use crate::harness::*;

const KINDS: [&str; 5] = ["pods", "replicasets", "secrets", "services", "configmaps"];

/// What is on the peer, without what differs from run to run.
fn state(t: &Case) -> Vec<String> {
    let describe = |plural: &str, object: &Value| match plural {
        "pods" => format!(
            "pod {} {} {}",
            object["metadata"]["labels"]["app"], object["metadata"]["labels"]["tier"], object["status"]["phase"]
        ),
        "replicasets" => format!(
            "set {} gated: {}",
            object["spec"]["template"]["metadata"]["labels"]["app"],
            object["spec"]["template"]["spec"]["schedulingGates"].is_array()
        ),
        "secrets" if name_of(object).starts_with("spillway-token") => "tokens".to_owned(),
        _ => format!("{plural} {} {} {}", name_of(object), object["data"]["K"], object["spec"]["ports"][0]["port"]),
    };
    let ours = KINDS.iter().flat_map(|plural| {
        t.peer.list(plural, "spillway.dev/source-uid").into_iter().map(move |object| (plural, object))
    });
    let mut state: Vec<_> = ours
        .filter(|(_, object)| {
            name_of(object).starts_with("spillway-token") || !name_of(object).starts_with("spillway-")
        })
        .map(|(plural, object)| describe(plural, &object))
        .collect();
    state.sort();
    state
}

const CHANGED: [&str; 9] = [
    r#"pod "db" null "Running""#,
    r#"pod "job" null "Succeeded""#,
    r#"pod "web" "gold" "Running""#,
    r#"secrets login "dHdv" null"#,
    r"services web null 81",
    r#"set "db" gated: true"#,
    r#"set "web" gated: false"#,
    "tokens",
    "tokens",
];

/// Passes only if the run ends exactly as one without faults does.
pub fn run(t: &Case, witness: &Witness) {
    let theirs = || (t.peer.get("secrets", "theirs"), t.peer.get("replicasets", "theirs"));
    if theirs().0.is_null() {
        t.peer.make("Secret", "theirs", "stringData: {K: v}");
        t.peer.make("ReplicaSet", "theirs", "spec: {replicas: 0, selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: x}]}}}");
        t.peer.wait("replicasets", "theirs", |set| set["status"]["observedGeneration"] == 1);
    }
    let bystanders = theirs();

    t.home.make("Secret", "login", "stringData: {K: one}");
    t.home.make("ConfigMap", "brief", "{}");
    t.service("web", "{}");
    t.workload(
        "Deployment",
        "web",
        t.template("web", IDLE, "main: {envFrom: [{secretRef: {name: login}}]}"),
        "replicas: 1",
    );
    t.workload("Job", "job", t.template("job", "true", "spec: {restartPolicy: Never}"), "backoffLimit: 0");
    t.workload("StatefulSet", "db", t.template("db", IDLE, "{}"), "{replicas: 1, serviceName: db}");
    let (web, member) = (t.home.replicas("web", 1).remove(0), t.home.ready("db-0"));

    t.home.patch("secrets", "login", "stringData: {K: two}");
    t.home.patch("services", "web", "spec: {ports: [{$patch: replace}, {port: 81}]}");
    t.home.patch("pods", name_of(&web), "metadata: {labels: {tier: gold}}");
    t.home.delete("configmaps", "brief");
    t.home.delete("pods", "db-0");
    t.home.wait("pods", "db-0", |pod| uid_of(pod) != uid_of(&member) && holds(pod, "Ready"));
    t.home.wait("jobs", "job", |job| holds(job, "Complete"));
    until_eq(|| state(t), CHANGED);

    for (plural, name) in
        [("deployments", "web"), ("jobs", "job"), ("statefulsets", "db"), ("secrets", "login"), ("services", "web")]
    {
        t.home.delete(plural, name);
    }
    until(|| t.home.names("pods", ""), Vec::is_empty);
    until(|| state(t), Vec::is_empty);

    let starts = || {
        witness
            .testimony
            .lock()
            .starts
            .iter()
            .map(|(app, containers)| format!("{app}: {}", containers.len()))
            .collect::<Vec<_>>()
    };
    assert_eq!(starts(), ["db: 2", "job: 1", "web: 1"]);
    let mut testimony = witness.testimony.lock();
    assert!(testimony.violations.is_empty(), "{:?}", testimony.violations);
    testimony.starts.clear();
    assert_eq!(theirs(), bystanders);
}
