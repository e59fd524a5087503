//! The examples for Dask, Ray, Spark and PyTorch, and KubeRay.

use super::{IMAGE, apply, example, install_definitions, node_of, offloaded, tools_file};
use crate::harness::*;

fn assert_on_both_sides(t: &Case, selector: &str) {
    let workers =
        until(|| t.home.list("pods", selector), |pods| pods.len() == 3 && pods.iter().all(|pod| holds(pod, "Ready")));
    let nodes: std::collections::BTreeSet<_> = workers.iter().map(node_of).collect();
    assert_eq!(Vec::from_iter(nodes), ["home-1", "spillway-peer"]);
}

#[test]
fn dask_shuffles_across_the_clusters() {
    let t = offloaded("{}");
    apply(&t.home, &example("dask", "daskdev/dask:2026.11.0"));
    assert_on_both_sides(&t, "app=dask-worker");
    assert_eq!(node_of(&t.home.replicas("dask-scheduler", 1)[0]), "home-1");
    t.home.wait("jobs", "shuffle", |job| holds(job, "Complete"));
    assert_contains(&t.home.kubectl(&["logs", "-l", "job-name=shuffle"]), "keys=1000 total=44999850000");
}

#[test]
fn ray_shuffles_across_the_clusters() {
    let t = offloaded("{}");
    t.home.make("Secret", "ray", "stringData: {RAY_AUTH_MODE: token, RAY_AUTH_TOKEN: a-token-of-the-test}");
    apply(&t.home, &example("ray", "rayproject/ray:2.61.0"));
    assert_on_both_sides(&t, "role=worker");
    assert_eq!(node_of(&t.home.ready("head-0")), "home-1");
    let shuffle = || t.home.try_sh("head-0", "timeout 100 python /example/shuffle.py");
    assert_contains(&until(shuffle, |outcome| outcome.code == 0).out, "total=404999550000");
}

#[test]
fn spark_runs_with_its_driver_on_either_side() {
    for (at_home, node) in [("true", "home-1"), ("false", "spillway-peer")] {
        let t = offloaded("strategy: Remote");
        apply(
            &t.home,
            &example("spark", "apache/spark:4.0.1").replace(r#"value: "true""#, &format!(r#"value: "{at_home}""#)),
        );
        assert_eq!(node_of(&t.home.ready("driver")), node);
        let is_abroad = |pod: &Value| holds(pod, "Ready") && node_of(pod) == "spillway-peer";
        until(|| t.home.list("pods", "spark-role=executor"), |pods| pods.iter().any(is_abroad));
        t.home.phase("driver", "Succeeded");
        assert_contains(&t.home.kubectl(&["logs", "driver"]), "Pi is roughly 3.1");
    }
}

#[test]
fn pytorch_trains_whole_on_the_peer_when_home_has_room_for_a_part() {
    let t = offloaded("{}");
    // Debian's PyTorch is outside the image's virtual environment.
    let manifest = example("pytorch", "pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime");
    apply(&t.home, &manifest.replace("[python3,", "[/usr/bin/python3,"));
    t.home.wait("jobs", "train", |job| holds(job, "Complete"));
    let ranks = t.home.list("pods", "job-name=train");
    assert_eq!(ranks.iter().map(node_of).collect::<Vec<_>>(), ["spillway-peer"; 3]);
    for rank in &ranks {
        assert_contains(&t.home.kubectl(&["logs", name_of(rank)]), "weights: 1.00 2.00 3.00");
    }
}

#[test]
fn kuberay_runs_a_labelled_cluster_whole_on_the_peer() {
    let t = offloaded("{}");
    install_definitions(&t.home, "kuberay/source/config/crd/bases");
    let mut operator = std::process::Command::new(tools_file("bin/kuberay"));
    operator.env("KUBECONFIG", &t.home.kubeconfig).env("ENABLE_PROBES_INJECTION", "false");
    operator.args(["--enable-leader-election=false", "--metrics-addr=0", "--health-probe-bind-address=0"]);
    let _operator =
        Background::start_logging(operator.arg(format!("--watch-namespace={}", t.name)), &t.file("kuberay.log", ""));
    let member = "{labels: {app: ray, spillway.dev/group: ray}, annotations: {spillway.dev/group-size: '3'}}";
    let token = "[{name: RAY_AUTH_MODE, value: token}, {name: RAY_AUTH_TOKEN, value: a-token-of-the-test}]";
    let container = format!("{{name: ray, image: {IMAGE}, env: {token}, resources: {{requests: {{cpu: 800m}}}}}}");
    let of = |parameters: &str| {
        format!(
            "rayStartParams: {{object-store-memory: '100000000', {parameters}}}, template: {{metadata: {member}, spec: {{containers: [{container}]}}}}"
        )
    };
    let (head, workers) = (of("num-cpus: '0', include-dashboard: 'false'"), of("num-cpus: '1'"));
    t.home.make("RayCluster", "ray", &format!(
        "spec: {{headGroupSpec: {{{head}}}, workerGroupSpecs: [{{groupName: workers, replicas: 2, minReplicas: 2, maxReplicas: 2, {workers}}}]}}"
    ));
    t.runs_on("ray", &["spillway-peer"; 3]);
    t.home.wait("rayclusters", "ray", |cluster| cluster["status"]["readyWorkerReplicas"] == 2);
    let head = t.home.names("pods", "ray.io/node-type=head").remove(0);
    let script = r#"timeout 60 python -c 'import ray; ray.init(); print(ray.cluster_resources()["CPU"], ray.get(ray.remote(lambda: 6 * 7).remote()))'"#;
    until(|| t.home.try_sh(&head, script).out, |said| said.contains("2.0 42"));
}
