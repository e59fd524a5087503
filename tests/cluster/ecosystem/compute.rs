//! The examples for Dask, Ray and Spark.

use super::{apply, example, node_of, offloaded};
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
