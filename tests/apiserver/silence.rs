//! What becomes of pods while their peer cannot be seen.

use crate::guests::bind_on_peer;
use crate::harness::*;

/// Binds a foreign pod and shows it as running, as the peer's scheduler and kubelet would.
fn start(t: &Case, name: &str, address: &str) {
    bind_on_peer(t, name, "peer-1");
    let status = format!(
        "status: {{phase: Running, startTime: '2026-01-01T00:00:00Z', podIP: {address}, podIPs: [{{ip: {address}}}]}}"
    );
    t.peer.patch("pods", &format!("{name}/status"), &status);
    t.home.phase(name, "Running");
}

fn outage_seconds(pod: &Value) -> Vec<Option<i64>> {
    let of_outages = items(&pod["spec"]["tolerations"]).iter().filter(|own| own["effect"] == "NoExecute");
    of_outages.map(|own| own["tolerationSeconds"].as_i64()).collect()
}

#[test]
fn a_job_outlasts_a_silent_peer_until_its_namespace_states_a_time() {
    let relay = servers::relay(0);
    let t = Case::behind(&relay);
    t.offload("strategy: Manual");
    t.workload("Job", "train", t.template("train", IDLE, "spec: {restartPolicy: Never}"), "{}");
    t.workload("Deployment", "web", t.template("web", IDLE, "{}"), "{}");
    let [train, web] =
        ["app=train", "app=web"].map(|app| until(|| t.peer.names("pods", app), |pods| !pods.is_empty()).remove(0));
    start(&t, &train, "10.2.1.5");
    assert_eq!(outage_seconds(&t.home.get("pods", &train)), [None, None]);
    assert_eq!(outage_seconds(&t.home.get("pods", &web)), [Some(300), Some(300)]);

    drop(relay);
    assert_contains(&t.home.event(&train, "PeerUnavailable"), "for as long as that takes");
    t.explains("train", "PeerUnavailable");
    t.home.patch("namespaceoffloadings", "offloading", "spec: {outageToleranceSeconds: 1}");
    t.home.wait("jobs", "train", |job| job["status"]["failed"].as_i64() >= Some(1));
    let failed = t.home.phase(&train, "Failed");
    assert_eq!(condition(&failed, "DisruptionTarget")["reason"], "OutageOutlasted");
    t.home.gone("pods", &web);
}

#[test]
fn an_address_of_homes_or_outside_the_peers_first_ranges_is_not_published() {
    let t = Case::new();
    assert_eq!(t.home.get("foreignclusters", "peer")["status"]["foreignPodRanges"], json!(["10.2.0.0/16"]));
    let service = t.service("db", "{}");
    for (name, address, is_shown) in [("honest", "10.2.1.5", true), ("vpc", "172.31.0.5", false)] {
        t.pod(name, IDLE, "{}");
        start(&t, name, address);
        assert_eq!(t.home.get("pods", name)["status"]["podIP"].is_string(), is_shown, "{address}");
    }
    // Even ranges that a person states do not cover home's own Services.
    let own = Case::with_own_peer(Site::Peer, "--peer-pod-ranges 10.64.0.0/10");
    own.offload("strategy: Manual");
    for (name, address, is_shown) in
        [("honest", "10.64.1.5", true), ("service", text(&service["spec"]["clusterIP"]), false)]
    {
        own.pod(name, IDLE, "{}");
        start(&own, name, address);
        assert_eq!(own.home.get("pods", name)["status"]["podIP"].is_string(), is_shown, "{address}");
    }
}

#[test]
fn a_pod_is_not_started_without_a_field_that_the_peer_removes() {
    let t = Case::new();
    let _webhook = t.mutate_pods_on_peer("[CREATE]", || {
        let label = json!({"op": "add", "path": "/metadata/labels/mesh", "value": "joined"});
        json!([label, {"op": "add", "path": "/spec/resources", "value": {}}])
    });
    t.pod("limited", IDLE, "spec: {resources: {limits: {cpu: 1}}}");
    assert_contains(&t.home.event("limited", "ForeignRefused"), "would remove the pod's field resources");
    t.pod("plain", IDLE, "{}");
    t.peer.exists("pods", "plain");
    assert!(t.peer.get("pods", "limited").is_null());
}
