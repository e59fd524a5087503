//! Usage figures and the dashboard.

use crate::harness::*;

const GROUP: &str = "/apis/metrics.k8s.io/v1beta1";

/// The part of metrics-server that Spillway uses, over the real kubelets' figures.
async fn metrics_api(peer: Api, path: String) -> Option<Value> {
    if path == GROUP {
        return Some(yaml(
            "{kind: APIResourceList, apiVersion: v1, groupVersion: metrics.k8s.io/v1beta1, resources: [{name: pods, singularName: '', kind: PodMetrics, namespaced: true, verbs: [get, list]}]}",
        ));
    }
    let namespace = path.strip_prefix(GROUP)?.strip_prefix("/namespaces/")?.strip_suffix("/pods")?;
    let mut pods = Vec::new();
    for node in ["peer-1", "peer-2"] {
        let summary: Value = serde_json::from_str(
            &peer
                .call("GET", &format!("/api/v1/nodes/{node}/proxy/stats/summary?only_cpu_and_memory=true"), None)
                .await
                .ok()?,
        )
        .ok()?;
        for pod in items(&summary["pods"]).iter().filter(|pod| pod["podRef"]["namespace"] == namespace) {
            let usage = |container: &Value| json!({"name": container["name"], "usage": {"cpu": format!("{}n", container["cpu"]["usageNanoCores"]), "memory": container["memory"]["workingSetBytes"].to_string()}});
            pods.push(json!({"metadata": pod["podRef"], "timestamp": pod["containers"][0]["cpu"]["time"], "containers": items(&pod["containers"]).iter().map(usage).collect::<Vec<_>>()}));
        }
    }
    Some(json!({"kind": "PodMetricsList", "apiVersion": "metrics.k8s.io/v1beta1", "metadata": {}, "items": pods}))
}

#[test]
fn usage_comes_home_under_home_names() {
    let peer = Api::of("peer");
    // Declared first, so that it outlives the APIService that points at it.
    let (adapter, _) = servers::https(move |path, _| metrics_api(peer.clone(), path));
    let t = Case::with_own_peer(Site::Peer, "");
    t.offload(&format!("{{strategy: Manual, foreignNames: {{{0}: {0}-abroad}}}}", t.name));
    t.pod("busy", "trap exit TERM; while true; do :; done", "main: {resources: {limits: {cpu: 50m}}}");
    assert_contains(&t.reason("MetricsAvailable", "NoMetricsAPI"), "metrics-server");
    let scrape =
        |path: &str| until(|| t.home.raw(&format!("/api/v1/nodes/{}/proxy/{path}", t.node())), Result::is_ok).unwrap();
    for path in ["metrics", "metrics/probes"] {
        assert_eq!(scrape(path), "");
    }

    let system = t.peer.within("kube-system");
    t.borrow(&system, "Service", "services", &t.name, "spec: {ports: [{port: 443}]}");
    system.make(
        "Endpoints",
        &t.name,
        &format!("subsets: [{{addresses: [{{ip: {}}}], ports: [{{port: {}}}]}}]", servers::ADDRESS, adapter.port),
    );
    let spec = format!(
        "spec: {{group: metrics.k8s.io, version: v1beta1, groupPriorityMinimum: 100, versionPriority: 100, insecureSkipTLSVerify: true, service: {{namespace: kube-system, name: {}}}}}",
        t.name
    );
    t.borrow(&t.peer, "APIService", "apiservices", "v1beta1.metrics.k8s.io", &spec);
    t.reason("MetricsAvailable", "Available");

    let series = format!(r#"container_cpu_usage_seconds_total{{container="main",namespace="{}",pod="busy"}} "#, t.name);
    let counter = || {
        scrape("metrics/resource")
            .lines()
            .find_map(|line| line.strip_prefix(&series)?.split(' ').next()?.parse::<f64>().ok())
    };
    let first = until(counter, Option::is_some);
    until(counter, |later| *later > first);
    assert_contains(&scrape("metrics/cadvisor"), &format!(r#"namespace="{}",pod="busy"}}"#, t.name));
    assert_eq!(
        run(tool("promtool").args(["check", "metrics"]), &(scrape("metrics/resource") + "\n"))
            .err
            .lines()
            .filter(|line| !line.contains("no help text"))
            .count(),
        0
    );
    until(
        || serde_json::from_str::<Value>(&scrape("stats/summary")).unwrap()["pods"][0].take(),
        |pod| {
            pod["podRef"]["uid"] == uid_of(&t.home.get("pods", "busy"))
                && pod["containers"][0]["memory"]["workingSetBytes"].as_u64() > Some(1)
        },
    );
}

/// A real Prometheus that scrapes the given pods at home through the API server.
pub struct Prometheus {
    url: String,
    _server: Background,
}

impl Prometheus {
    pub fn scraping(t: &Case, selector: &str) -> Self {
        let tls = json!({"ca_file": lab_file("home/ca.crt"), "cert_file": lab_file("home/admin.crt"), "key_file": lab_file("home/admin.key")});
        let job = |pod: String| json!({"job_name": pod, "scheme": "https", "tls_config": tls, "metrics_path": format!("/api/v1/namespaces/spillway-system/pods/{pod}:9090/proxy/metrics"), "static_configs": [{"targets": ["198.18.1.1:6443"]}]});
        let jobs: Vec<_> = t.home.within("spillway-system").names("pods", selector).into_iter().map(job).collect();
        Self::start(t, tool("prometheus"), servers::ADDRESS, json!(jobs))
    }

    /// On the network of home's first node, from where pods can be reached.
    pub fn at_home(t: &Case, jobs: Value) -> Self {
        let mut command = tool("nsenter");
        command.args([&format!("--net=/run/netns/spillway-{}-home-1", std::env::var("LAB").unwrap()), "prometheus"]);
        Self::start(t, command, "198.18.1.1", jobs)
    }

    fn start(t: &Case, mut command: std::process::Command, address: impl std::fmt::Display, jobs: Value) -> Self {
        let config =
            t.file("prometheus", json!({"global": {"scrape_interval": "2s"}, "scrape_configs": jobs}).to_string());
        let url = format!("{address}:{}", servers::free_port());
        let flags = [
            format!("--config.file={config}"),
            format!("--storage.tsdb.path={config}-data"),
            format!("--web.listen-address={url}"),
        ];
        Self { _server: Background::start(command.args(flags)), url }
    }

    /// Waits until the query gives some series.
    #[track_caller]
    pub fn answers(&self, query: &str) {
        let ask =
            || (query, run(tool("promtool").args(["query", "instant", &format!("http://{}", self.url), query]), ""));
        until(ask, |(_, answer)| answer.out.contains("=>"));
    }

    /// Waits until each of the dashboard's queries that passes the filter gives some series.
    pub fn answers_dashboard(&self, peer: &str, filter: impl Fn(&str) -> bool) {
        let dashboard: Value =
            serde_json::from_slice(&std::fs::read(project_file("charts/spillway/files/dashboard.json")).unwrap())
                .unwrap();
        let queries: Vec<_> = items(&dashboard["panels"])
            .iter()
            .flat_map(|panel| items(&panel["targets"]))
            .map(|target| text(&target["expr"]))
            .filter(|query| filter(query))
            .collect();
        assert!(!queries.is_empty());
        for query in queries {
            self.answers(&query.replace("$peer", peer));
        }
    }
}

#[test]
fn every_dashboard_query_finds_data() {
    let t = Case::with_own_peer(Site::Unstated, "");
    let prometheus = Prometheus::scraping(&t, "app.kubernetes.io/component=operator");
    t.offload("strategy: Remote");
    t.stock(&[("peer-1", 1)]);
    t.pod("app", IDLE, &merged(yaml(&t.wanting(1)), &yaml("main: {resources: {requests: {cpu: 1m}}}")).to_string());
    t.pod("refused", IDLE, "main: {securityContext: {privileged: true}}");
    t.home.ready("app");
    t.home.sh("app", "true");
    prometheus.answers_dashboard(&t.name, |query| !query.contains("spillway_tunnel"));
    assert_eq!(operator_metric(&format!(r#"spillway_pod_ready_seconds_count{{peer="{}"}}"#, t.name)), 1.0);
}
