//! JobSet with its webhooks: each run is whole on one site, or waits whole.

use std::sync::Once;

use super::groups::{
    PEER, assert_reserved_before_bound, first_runs_with_room_for, gated, is_held, no_stand_in_is_left, placement, rank,
    shrink_the_peer_under, small_leader, stock_peer, uids, with_gpus, worker,
};
use super::{install_controller, node_of};
use crate::harness::*;

const GROUP: &str = "JobSet/train";

fn case(offloading: &str) -> Case {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let template = yaml("spec: {containers: [{name: main, image: x}]}");
        install_controller("jobset", &jobset(&[job("worker", 1, template)], "{}"));
    });
    with_gpus(offloading)
}

/// One Job of this many pods, which fails with the first of them.
fn job(name: &str, size: u32, template: Value) -> Value {
    let template = merged(template, &yaml("spec: {restartPolicy: Never}"));
    let spec = json!({"parallelism": size, "completions": size, "backoffLimit": 0, "template": template});
    json!({"name": name, "replicas": 1, "template": {"spec": spec}})
}

fn jobset(jobs: &[Value], patch: &str) -> Value {
    let spec = json!({"replicatedJobs": jobs, "failurePolicy": {"maxRestarts": 3}});
    let base =
        json!({"apiVersion": api_version("jobsets"), "kind": "JobSet", "metadata": {"name": "train"}, "spec": spec});
    merged(base, &yaml(patch))
}

/// Two Jobs of two pods. JobSet admits a Job's second pod only once the first is bound, and only to the same domain.
fn exclusive(t: &Case, topology: &str) -> Value {
    let jobs = merged(job("worker", 2, worker(t, 1)), &json!({"replicas": 2}));
    jobset(&[jobs], &format!("metadata: {{annotations: {{alpha.jobset.sigs.k8s.io/exclusive-topology: {topology}}}}}"))
}

/// The JobSet's restarts, and the failed pods that its present Jobs have counted.
fn retries_spent(t: &Case) -> u64 {
    let restarts = t.home.get("jobsets", "train")["status"]["restarts"].as_u64().unwrap_or(0);
    let failed: u64 = t.home.list("jobs", "").iter().filter_map(|job| job["status"]["failed"].as_u64()).sum();
    restarts + failed
}

/// Waits until the group waits with these words about a site, and gives what each site said.
#[track_caller]
fn waits_for(t: &Case, words: &str) -> Vec<Value> {
    let has_words = |status: &Value| items(&status["sites"]).iter().any(|site| text(site).contains(words));
    let status = until(|| placement(t, GROUP, "Waiting"), has_words);
    assert_eq!(status["reason"], "NoPeerFits");
    items(&status["sites"]).to_vec()
}

/// One field of the ForeignCluster that all tests share. It is unset when this is dropped.
struct PeerSetting<'a> {
    t: &'a Case,
    field: &'static str,
}

impl<'a> PeerSetting<'a> {
    fn new(t: &'a Case, field: &'static str, value: &str) -> Self {
        let setting = Self { t, field };
        t.configure(&format!("{field}: {value}"));
        setting
    }
}

impl Drop for PeerSetting<'_> {
    fn drop(&mut self) {
        self.t.home.try_patch("foreignclusters", "peer", &format!("spec: {{{}: null}}", self.field)).ok();
    }
}

#[test]
fn it_runs_whole_on_the_peer_and_restarts_whole_after_a_failure() {
    let t = case("{}");
    let rank = rank(&t, "train-leader-0-0.train");
    t.home.create(jobset(&[job("leader", 1, rank.clone()), job("worker", 2, rank)], "{}"));
    let first = t.runs_on("train", &[PEER; 3]);
    assert_eq!(retries_spent(&t), 0);

    t.home.sh(name_of(&first[2]), "touch /tmp/fail");
    until(|| t.home.list("pods", ""), |pods| pods.iter().all(|pod| !uids(&first).contains(&uid_of(pod))));
    t.runs_on("train", &[PEER; 3]);
    assert_eq!(retries_spent(&t), 1);
    assert_reserved_before_bound(&t, 3);
    let status = until(|| placement(&t, GROUP, "Running"), |status| status["members"] == 3);
    assert_eq!(status["site"], "peer");
    assert_eq!(status["size"], 3);

    t.home.delete("jobsets", "train");
    until(|| t.home.names("groupplacements", ""), Vec::is_empty);
    until(|| t.peer.names("pods", ""), Vec::is_empty);
}

#[test]
fn a_small_driver_that_starts_first_goes_where_its_workers_fit() {
    let t = case("{}");
    let jobs = [job("driver", 1, small_leader(&t)), job("worker", 2, worker(&t, 2))];
    t.home.create(jobset(&jobs, "spec: {startupPolicy: {startupPolicyOrder: InOrder}}"));
    let driver = first_runs_with_room_for(&t, 2);
    t.home.sh(&driver, "touch /tmp/ready");
    t.runs_on("train", &[PEER; 3]);
    no_stand_in_is_left(&t);
    assert_eq!(retries_spent(&t), 0);
}

#[test]
fn room_is_kept_for_workers_that_depend_on_an_initializer() {
    let t = case("{}");
    let initializer = t.template("train", "trap 'exit 0' TERM; until [ -e /tmp/done ]; do sleep 1; done", "{}");
    let workers = merged(job("worker", 2, worker(&t, 2)), &yaml("dependsOn: [{name: init, status: Complete}]"));
    t.home.create(jobset(&[job("init", 1, initializer), workers], "{}"));
    let initializer = first_runs_with_room_for(&t, 2);
    // The container's end may cut this command short.
    t.home.try_sh(&initializer, "touch /tmp/done");
    t.home.phase(&initializer, "Succeeded");
    // The finished initializer is not Ready, so it shows without a node.
    t.runs_on("train", &["", PEER, PEER]);
    no_stand_in_is_left(&t);
    assert_eq!(retries_spent(&t), 0);
}

#[test]
fn one_that_fits_nowhere_waits_whole_until_the_peer_grows() {
    let t = case("{}");
    t.home.create(jobset(&[job("worker", 10, worker(&t, 1))], "{}"));
    let gpu = format!("lab.test/{}", t.name);
    waits_for(&t, &gpu);
    let members = gated(&t, 10);
    let is_warning = |event: &Value| {
        event["involvedObject"]["kind"] == "JobSet" && event["type"] == "Warning" && event["reason"] == "NoPeerFits"
    };
    until(|| t.home.list("events", ""), |events| events.iter().any(is_warning));
    until(
        || (waits_for(&t, &gpu), spillway(&format!("explain -n {} jobset/train", t.name)).ok()),
        |(sites, said)| said.contains("NoPeerFits") && sites.iter().all(|site| said.contains(text(site))),
    );
    until(|| t.peer.names("pods", ""), Vec::is_empty);

    stock_peer(&t, 8, 8);
    assert_eq!(uids(&t.runs_on("train", &[PEER; 10])), uids(&members));
    assert_eq!(retries_spent(&t), 0);
}

#[test]
fn members_stay_unbound_until_a_growing_peer_holds_them_all() {
    let t = case("{}");
    let promise = format!("{{nodeCapacity: {{cpu: 2, memory: 1Gi, lab.test/{}: 4}}, maxNodes: 3}}", t.name);
    let _autoscaling = PeerSetting::new(&t, "autoscaling", &promise);
    t.home.create(jobset(&[job("worker", 3, worker(&t, 4))], "{}"));
    let is_unschedulable = |pod: &Value| condition(pod, "PodScheduled")["reason"] == "Unschedulable";
    let reserved = until(
        || t.peer.list("pods", ""),
        |pods| pods.iter().filter(|pod| is_held(pod)).count() == 2 && pods.iter().any(is_unschedulable),
    );
    assert_eq!(placement(&t, GROUP, "Reserving")["site"], "peer");
    let members = gated(&t, 3);

    t.stock(&[("peer-2", 8)]);
    assert_eq!(uids(&t.runs_on("train", &[PEER; 3])), uids(&members));
    assert_eq!(uids(&t.peer.list("pods", "")), uids(&reserved));
    assert_eq!(retries_spent(&t), 0);
}

#[test]
fn one_over_the_peers_quota_never_starts_there_and_runs_at_home_later() {
    let t = case("{}");
    t.quota(&format!("requests.lab.test/{}: 6", t.name));
    t.home.create(jobset(&[job("worker", 4, worker(&t, 2))], "{}"));
    waits_for(&t, "quota");
    let members = gated(&t, 4);
    until(|| t.peer.names("pods", ""), Vec::is_empty);

    t.stock(&[("home-1", 8)]);
    assert_eq!(uids(&t.runs_on("train", &["home-1"; 4])), uids(&members));
    assert_eq!(placement(&t, GROUP, "Running")["site"], "home");
    assert_eq!(retries_spent(&t), 0);
    assert!(t.peer.list("events", "").iter().all(|event| event["reason"] != "Started"));
}

#[test]
fn jobs_that_each_want_a_host_wait_whole_and_are_told_of_pools() {
    let t = case("{}");
    t.home.create(exclusive(&t, "kubernetes.io/hostname"));
    waits_for(&t, "pool");
    gated(&t, 2);
    until(|| t.peer.names("pods", ""), Vec::is_empty);
}

#[test]
fn jobs_that_each_want_a_rack_run_whole_with_a_pool_for_each_rack() {
    let t = case("{}");
    let rack = format!("lab.test/{}-rack", t.name);
    t.peer.patch("nodes", "peer-1", &format!("metadata: {{labels: {{{rack}: a}}}}"));
    t.peer.patch("nodes", "peer-2", &format!("metadata: {{labels: {{{rack}: b}}}}"));
    let pools = format!("[{{name: a, nodeSelector: {{{rack}: a}}}}, {{name: b, nodeSelector: {{{rack}: b}}}}]");
    let pools = PeerSetting::new(&t, "pools", &pools);
    let [a, b] = ["spillway-peer.a", "spillway-peer.b"];
    for node in [a, b] {
        t.home.wait("nodes", node, |node| holds(node, "Ready") && node["metadata"]["labels"][&rack].is_string());
    }
    t.home.create(exclusive(&t, &rack));
    t.runs_on("train", &[a, a, b, b]);
    let hosts_of = |job: &str| {
        let members = t.home.names("pods", &format!("job-name={job}"));
        members.iter().map(|member| node_of(&t.peer.get("pods", member)).to_owned()).collect::<Vec<_>>()
    };
    let mut hosts = ["train-worker-0", "train-worker-1"].map(hosts_of);
    hosts.sort();
    assert_eq!(hosts, [["peer-1"; 2], ["peer-2"; 2]]);
    no_stand_in_is_left(&t);
    assert_eq!(retries_spent(&t), 0);

    t.home.delete("jobsets", "train");
    drop(pools);
    for node in [a, b] {
        t.home.gone("nodes", node);
    }
}

#[test]
fn it_restarts_whole_at_home_when_the_peer_shrinks() {
    // Without a retry, the lost member fails its Job and JobSet restarts. With one, the Job asks for a replacement.
    for backoff_limit in [0, 1] {
        let t = case("groups: {recoverAfterSeconds: 2}");
        shrink_the_peer_under(&t, |member| {
            let retries = json!({"template": {"spec": {"backoffLimit": backoff_limit}}});
            t.home.create(jobset(&[merged(job("worker", 3, member), &retries)], "{}"));
        });
        let ready_on = || {
            let members = t.home.list("pods", "app=train");
            members.iter().filter(|pod| holds(pod, "Ready")).map(|pod| node_of(pod).to_owned()).collect::<Vec<_>>()
        };
        until_eq(ready_on, ["home-1"; 3]);
        assert_eq!(placement(&t, GROUP, "Running")["site"], "home");
        let spent = retries_spent(&t);
        assert!(spent <= 1, "one lost member cost {spent} retries, with a backoffLimit of {backoff_limit}");
        until(|| t.peer.list("pods", ""), |pods| pods.iter().all(|pod| pod["status"]["phase"] != "Running"));
    }
}
