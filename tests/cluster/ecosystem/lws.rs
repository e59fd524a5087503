//! LeaderWorkerSet with its webhooks: each replica is a group of its own.

use std::sync::Once;

use super::groups::{
    PEER, assert_reserved_before_bound, first_runs_with_room_for, no_stand_in_is_left, placement, rank,
    shrink_the_peer_under, small_leader, uids, with_gpus, worker,
};
use super::install_controller;
use crate::harness::*;

const GROUPS: [&str; 2] = ["LeaderWorkerSet/train-0", "LeaderWorkerSet/train-1"];

fn case(offloading: &str) -> Case {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let template = yaml("spec: {containers: [{name: main, image: x}]}");
        install_controller("lws", &set(template, json!({})));
    });
    with_gpus(offloading)
}

/// One replica of a leader and two workers, unless `spec` says otherwise.
fn set(member: Value, spec: Value) -> Value {
    let group = json!({"size": 3, "restartPolicy": "RecreateGroupOnPodRestart", "workerTemplate": member});
    json!({
        "apiVersion": api_version("leaderworkersets"), "kind": "LeaderWorkerSet", "metadata": {"name": "train"},
        "spec": merged(json!({"replicas": 1, "leaderWorkerTemplate": group}), &spec),
    })
}

#[test]
fn each_replica_runs_whole_on_the_peer_and_restarts_alone() {
    let t = case("{}");
    t.home.create(set(rank(&t, "$LWS_LEADER_ADDRESS"), json!({"replicas": 2})));
    t.runs_on("train", &[PEER; 6]);
    let replica = |index: u32| t.home.list("pods", &format!("leaderworkerset.sigs.k8s.io/group-index={index}"));
    let failing = replica(0);
    let other = replica(1);

    t.home.sh("train-0-1", "touch /tmp/fail");
    until(|| replica(0), |pods| pods.iter().all(|pod| !uids(&failing).contains(&uid_of(pod))));
    t.runs_on("train", &[PEER; 6]);
    assert_eq!(uids(&replica(1)), uids(&other));
    no_stand_in_is_left(&t);
    assert_reserved_before_bound(&t, 3);
    for group in GROUPS {
        let status = placement(&t, group, "Running");
        assert_eq!(status["site"], "peer");
        assert_eq!(status["size"], 3);
    }
    assert_eq!(t.home.names("groupplacements", "").len(), 2);
}

#[test]
fn a_small_leader_that_must_be_ready_first_goes_where_its_workers_fit() {
    let t = case("{}");
    let spec = json!({"startupPolicy": "LeaderReady", "leaderWorkerTemplate": {"leaderTemplate": small_leader(&t)}});
    t.home.create(set(worker(&t, 2), spec));
    let leader = first_runs_with_room_for(&t, 2);
    t.home.sh(&leader, "touch /tmp/ready");
    t.runs_on("train", &[PEER; 3]);
    no_stand_in_is_left(&t);
}

#[test]
fn a_replica_restarts_whole_at_home_when_the_peer_shrinks() {
    let t = case("groups: {recoverAfterSeconds: 2}");
    shrink_the_peer_under(&t, |member| {
        t.home.create(set(member, json!({})));
    });
    t.runs_on("train", &["home-1"; 3]);
    assert_eq!(placement(&t, GROUPS[0], "Running")["site"], "home");
    until(|| t.peer.names("pods", ""), Vec::is_empty);
}
