//! The peer says yes before home commits, and a group outlives its site.

use crate::harness::*;
use crate::jobs::{TwoPeers, group};

const ENDLESS: &str = "trap 'exit 1' TERM; sleep 3600 & wait";

/// An ordinary Indexed Job, with no label of ours and no podFailurePolicy.
fn ranks(t: &Case, size: u32, retries: u32) {
    let template = t.template(
        "ranks",
        ENDLESS,
        &format!("{{{}, spec: {{restartPolicy: Never, subdomain: ranks}}}}", t.wanting(1)),
    );
    let spec =
        format!("{{completions: {size}, parallelism: {size}, completionMode: Indexed, backoffLimit: {retries}}}");
    t.workload("Job", "ranks", template, &spec);
}

fn placement(t: &Case, name: &str, state: &str) -> Value {
    t.home.wait("groupplacements", name, |placement| placement["status"]["state"] == state)
}

#[test]
fn a_quota_refuses_a_group_before_any_member_is_bound_and_it_says_so() {
    let peers @ TwoPeers { t, other, dear, cheap } = &TwoPeers::new("");
    let cloud = t.peer.within(&format!("{}-abroad", other.name));
    cloud.make("ResourceQuota", "share", "spec: {hard: {pods: '2'}}");
    cloud.wait("resourcequotas", "share", |quota| quota["status"]["hard"].is_object());
    peers.stock(0, 0, 3);
    ranks(t, 3, 0);
    assert_contains(&t.home.event("ranks", "NoPeerFits"), "exceeded quota");
    let said =
        until(|| spillway(&format!("explain -n {} job/ranks", t.name)).ok(), |said| said.contains("exceeded quota"));
    assert_contains(&said, &format!("{cheap}: has no quota for"));
    assert_eq!(t.home.get("groupplacements", "job-ranks")["metadata"]["ownerReferences"][0]["kind"], "Job");
    let members = t.home.names("pods", "");

    peers.stock(0, 3, 3);
    t.runs_on("ranks", &[dear.as_str(); 3]);
    assert_eq!(t.home.names("pods", ""), members);
    assert_eq!(placement(t, "job-ranks", "Running")["status"]["site"], t.name);
    until_eq(|| cloud.names("pods", ""), [""; 0]);
    until(|| cloud.names("secrets", ""), |names| names.iter().all(|name| !name.starts_with("spillway-token")));
}

#[test]
fn a_pod_with_an_image_that_the_peer_cannot_pull_stays_free_for_another_site() {
    let t = Case::plain(Site::Unstated);
    t.offload("{}");
    t.stock(&[("peer-1", 2)]);
    let missing = format!("main: {{image: '127.0.0.1:1/absent:1', resources: {{limits: {{lab.test/{}: 1}}}}}}", t.name);
    t.pod("plain", IDLE, &format!("{{{missing}, spec: {{restartPolicy: Never}}}}"));
    let init = "initContainers: [{name: first, image: 'busybox:1', command: ['true']}]";
    t.pod("staged", IDLE, &format!("{{{missing}, spec: {{restartPolicy: Never, {init}}}}}"));
    for name in ["plain", "staged"] {
        assert_contains(&t.home.event(name, "ForeignRefused"), "cannot pull the image");
        assert_eq!(t.home.get("pods", name)["spec"]["nodeName"], Value::Null);
    }
    t.stock(&[("home-1", 2)]);
    for name in ["plain", "staged"] {
        t.home.wait("pods", name, |pod| pod["spec"]["nodeName"] == "home-1");
    }
    until_eq(|| t.peer.names("pods", ""), [""; 0]);
}

#[test]
fn a_held_pod_has_not_started_and_loses_none_of_its_deadline() {
    let t = Case::with_own_peer(Site::Unstated, "--capacity cpu=100,memory=1Ti,pods=10,lab.test/$NAME=2");
    t.offload("strategy: Remote");
    t.stock(&[("peer-1", 1)]);
    group(&t, "train", 2, &format!("{}, spec: {{activeDeadlineSeconds: 600}}", t.wanting(1)), "");
    let is_held = |pod: &Value| first_container(pod)["state"]["waiting"]["reason"] == "CreateContainerConfigError";
    let held = until(|| t.peer.list("pods", "").into_iter().find(is_held), Option::is_some).unwrap();
    assert_eq!(held["spec"]["activeDeadlineSeconds"], Value::Null);
    assert_contains(
        text(&t.home.wait("groupplacements", "train", |it| it.to_string().contains("no room"))["status"]["state"]),
        "Reserving",
    );

    t.stock(&[("peer-1", 2)]);
    t.runs_on("train", &[t.node().as_str(); 2]);
    let released = t.peer.wait("pods", name_of(&held), |pod| pod["spec"]["activeDeadlineSeconds"].is_number());
    assert_eq!(uid_of(&released), uid_of(&held));
    assert!(released["spec"]["activeDeadlineSeconds"].as_i64() >= Some(600));
    assert!(t.home.list("events", "").iter().all(|event| !text(&event["message"]).contains("spillway-hold")));
    t.home.delete("jobs", "train");
    until(|| t.peer.names("configmaps", ""), |names| names.iter().all(|name| !name.starts_with("spillway-hold")));
    t.home.gone("groupplacements", "train");
}

#[test]
fn a_group_restarts_whole_when_its_site_shrinks_and_only_the_lost_member_spends_a_retry() {
    let peers @ TwoPeers { t, dear, cheap, .. } = &TwoPeers::new("groups: {recoverAfterSeconds: 2}");
    peers.stock(3, 3, 3);
    ranks(t, 3, 2);
    let lose_one = |node: &str, home, cheap| {
        let members = t.runs_on("ranks", &[node; 3]);
        peers.stock(home, 3, cheap);
        t.home.delete("pods", name_of(&members[0]));
    };
    lose_one("home-1", 2, 3);
    lose_one(cheap, 2, 2);
    t.runs_on("ranks", &[dear.as_str(); 3]);
    assert_eq!(t.home.get("jobs", "ranks")["status"]["failed"], 2);
    assert_contains(&t.home.event("ranks", "GroupRestarting"), "has room for it");
}

#[test]
fn homes_autoscaler_sees_stand_ins_for_a_group_that_waits() {
    let t = Case::plain(Site::Unstated);
    t.offload("overflowAfterSeconds: 600");
    let resource = t.stock(&[("home-1", 1)]);
    let system = t.home.within("spillway-system");
    let stand_ins = || {
        let mut all = system.list("pods", "spillway.dev/stand-in");
        all.retain(|pod| pod["spec"]["containers"][0]["resources"]["requests"][&resource] == "1");
        all
    };
    group(&t, "train", 2, &t.wanting(1), "");
    until(stand_ins, |pods| {
        pods.len() == 2 && pods.iter().any(|pod| condition(pod, "PodScheduled")["reason"] == "Unschedulable")
    });
    // The stand-in that has a node gives way.
    t.pod("other", IDLE, &t.wanting(1));
    t.runs_on("other", &["home-1"]);
    t.stock(&[("home-1", 3)]);
    t.runs_on("train", &["home-1"; 2]);
    until(stand_ins, Vec::is_empty);
}

#[test]
fn a_group_is_preempted_whole_and_only_within_its_budget() {
    let t = Case::plain(Site::Unstated);
    t.offload("{}");
    t.borrow(&t.home, "PriorityClass", "priorityclasses", &t.name, "value: 1000");
    t.stock(&[("peer-1", 2)]);
    ranks(&t, 2, 0);
    let members = t.runs_on("ranks", &["spillway-peer"; 2]);
    t.home.make("PodDisruptionBudget", "ranks", "spec: {minAvailable: 1, selector: {matchLabels: {app: ranks}}}");
    t.home.wait("poddisruptionbudgets", "ranks", |budget| budget["status"]["disruptionsAllowed"] == 1);
    let urgent = format!("{{{}, spec: {{priorityClassName: {}}}}}", t.wanting(1), t.name);
    until(|| t.try_pod("urgent", IDLE, &urgent), Result::is_ok).unwrap();
    until(|| spillway(&format!("explain -n {} urgent", t.name)).ok(), |said| said.contains("NoPeerFits"));
    assert_eq!(
        t.home.list("pods", "app=ranks").iter().map(uid_of).collect::<Vec<_>>(),
        members.iter().map(uid_of).collect::<Vec<_>>()
    );

    t.home.delete("poddisruptionbudgets", "ranks");
    t.runs_on("urgent", &["spillway-peer"]);
    placement(&t, "job-ranks", "Waiting");
    assert_eq!(t.peer.names("pods", ""), ["urgent"]);
    t.home.delete("pods", "urgent");
    t.runs_on("ranks", &["spillway-peer"; 2]);
    assert_eq!(t.home.get("jobs", "ranks")["status"]["failed"], Value::Null);
}
