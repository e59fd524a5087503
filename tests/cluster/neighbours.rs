//! Rules about hosts, and disruption budgets, with pods that run.

use crate::harness::*;

const BY_HOST: &str = "topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: db}}";

fn hosts(t: &Case) -> Vec<String> {
    let mut hosts: Vec<_> =
        t.peer.list("pods", "app=db").iter().map(|pod| text(&pod["spec"]["nodeName"]).to_owned()).collect();
    hosts.sort();
    hosts
}

#[test]
fn anti_affinity_counts_the_peers_real_nodes() {
    let t = Case::plain(Site::Unstated);
    t.offload("strategy: Remote");
    let rule = format!(
        "spec: {{affinity: {{podAntiAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{{{BY_HOST}}}]}}}}}}"
    );
    t.workload("StatefulSet", "db", t.template("db", IDLE, &rule), "{replicas: 3, serviceName: db}");
    assert_contains(&t.home.event("db-2", "NoPeerFits"), "keeps the rules of spread, affinity");
    assert_eq!(hosts(&t), ["peer-1", "peer-2"]);
}

#[test]
fn a_pod_that_must_spread_over_hosts_is_bound_and_gets_its_volume() {
    let t = Case::plain(Site::Unstated);
    t.offload("strategy: Remote");
    t.disks(1);
    t.home.make("PersistentVolumeClaim", "data", &format!("spec: {}", t.claim_spec()));
    let spread = format!("topologySpreadConstraints: [{{{BY_HOST}, maxSkew: 1, whenUnsatisfiable: DoNotSchedule}}]");
    let claim = "volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]";
    t.pod("first", IDLE, &format!("{{metadata: {{labels: {{app: db}}}}, spec: {{{spread}, {claim}}}}}"));
    t.home.ready("first");
    t.pod("second", IDLE, &format!("{{metadata: {{labels: {{app: db}}}}, spec: {{{spread}}}}}"));
    t.home.replicas("db", 2);
    assert_eq!(hosts(&t), ["peer-1", "peer-2"]);
}

#[test]
fn a_drain_on_the_peer_takes_only_what_homes_budget_allows() {
    let t = Case::new();
    t.home.make("PodDisruptionBudget", "web", "spec: {minAvailable: 3, selector: {matchLabels: {app: web}}}");
    t.home_pod("near", "web");
    for name in ["one", "two", "three"] {
        let gated = "{metadata: {labels: {app: web}}, main: {readinessProbe: {exec: {command: [ls, /tmp/go]}, periodSeconds: 1}}}";
        t.pod(name, IDLE, gated);
        t.home.sees(name, "touch /tmp/go; echo done", "done");
    }
    let budget = |least: u8, allowed: u8| {
        t.peer.wait("poddisruptionbudgets", "web", |copy| {
            let is_current = copy["status"]["observedGeneration"] == copy["metadata"]["generation"];
            is_current && copy["spec"]["minAvailable"] == least && copy["status"]["disruptionsAllowed"] == allowed
        })
    };
    budget(2, 1);
    t.peer.evict("one");
    t.home.wait("poddisruptionbudgets", "web", |budget| budget["status"]["currentHealthy"] == 3);
    let eviction = "{apiVersion: policy/v1, kind: Eviction, metadata: {name: two}}";
    assert_contains(&t.peer.post("pods", "two/eviction", eviction).unwrap_err(), "disruption budget");
    t.home.delete("pods", "near");
    budget(3, 0);
}
