//! What the tests of JobSet and LeaderWorkerSet share: made-up GPUs, members, and checks of a whole group.
//!
//! Every member has the label `app=train`, and every parent the name `train`.

use super::{node_of, offloaded};
use crate::harness::*;

pub const PEER: &str = "spillway-peer";
const STAND_IN: &str = "spillway-stand-in-";

/// An offloaded namespace. Home has 2 GPUs, and each of the peer's two nodes has 4.
pub fn with_gpus(offloading: &str) -> Case {
    let t = offloaded(offloading);
    t.stock(&[("home-1", 2)]);
    stock_peer(&t, 4, 4);
    t
}

pub fn stock_peer(t: &Case, first: u32, second: u32) {
    let gpu = t.stock(&[("peer-1", first), ("peer-2", second)]);
    let total = (first + second).to_string();
    t.home.wait("nodes", PEER, |node| node["status"]["allocatable"][&gpu] == total);
}

pub fn worker(t: &Case, gpus: u32) -> Value {
    t.template("train", IDLE, &t.wanting(gpus))
}

/// A member with one GPU. It is Ready once it has reached its leader by name, and fails when /tmp/fail appears.
pub fn rank(t: &Case, leader: &str) -> Value {
    let script = format!(
        "trap 'exit 0' TERM; hostname >/tmp/index.html; httpd -p 8080 -h /tmp; \
         until timeout 3 wget -qO- http://{leader}:8080; do sleep 1; done; touch /tmp/ready; \
         until [ -e /tmp/fail ]; do sleep 1; done; exit 1"
    );
    ready_on_a_file(t.template("train", &script, &t.wanting(1)))
}

/// A member without GPUs, for which home has room. It is Ready once /tmp/ready exists.
pub fn small_leader(t: &Case) -> Value {
    ready_on_a_file(t.template("train", IDLE, "{}"))
}

fn ready_on_a_file(mut template: Value) -> Value {
    template["spec"]["containers"][0]["readinessProbe"] =
        yaml("{exec: {command: [test, -e, /tmp/ready]}, periodSeconds: 1, timeoutSeconds: 5}");
    template
}

/// Waits until the group is in this state, and gives the status of its one GroupPlacement.
#[track_caller]
pub fn placement(t: &Case, group: &str, state: &str) -> Value {
    let of_group = || {
        let mut placements = t.home.list("groupplacements", "");
        placements.retain(|placement| placement["spec"]["group"] == group);
        placements
    };
    let mut placement = until(of_group, |found| found.len() == 1 && found[0]["status"]["state"] == state).remove(0);
    let kind = group.split_once('/').unwrap().0;
    let parent = t.home.get(&format!("{}s", kind.to_lowercase()), "train");
    assert_eq!(placement["metadata"]["ownerReferences"][0]["uid"], uid_of(&parent));
    placement["status"].take()
}

/// Waits until exactly this many members exist, checks that none may start, and gives them.
#[track_caller]
pub fn gated(t: &Case, count: usize) -> Vec<Value> {
    let members = until(|| t.home.list("pods", "app=train"), |members| members.len() == count);
    for member in &members {
        assert_eq!(node_of(member), "", "{}", name_of(member));
        assert!(!items(&member["spec"]["schedulingGates"]).is_empty(), "{} has no gate", name_of(member));
    }
    members
}

pub fn uids(pods: &[Value]) -> Vec<&str> {
    pods.iter().map(uid_of).collect()
}

/// Whether a foreign pod has its room on a node and waits there for its release.
pub fn is_held(pod: &Value) -> bool {
    pod["status"]["phase"] == "Pending"
        && first_container(pod)["state"]["waiting"]["reason"] == "CreateContainerConfigError"
}

fn stand_ins(t: &Case) -> Vec<Value> {
    let mut pods = t.peer.list("pods", "");
    pods.retain(|pod| name_of(pod).starts_with(STAND_IN));
    pods
}

/// Waits until the first member runs alone on the peer, beside stand-ins for the others, and gives its name.
#[track_caller]
pub fn first_runs_with_room_for(t: &Case, others: usize) -> String {
    let runs_alone = |members: &Vec<Value>| members.len() == 1 && members[0]["status"]["phase"] == "Running";
    let first = until(|| t.home.list("pods", "app=train"), runs_alone).remove(0);
    assert_eq!(node_of(&first), PEER);
    let kept = stand_ins(t);
    assert_eq!(kept.iter().filter(|pod| !node_of(pod).is_empty()).count(), others, "{kept:?}");
    name_of(&first).to_owned()
}

#[track_caller]
pub fn no_stand_in_is_left(t: &Case) {
    until(|| stand_ins(t), Vec::is_empty);
}

/// Checks in the audit logs that this many foreign pods were made before a bound member got its first status.
#[track_caller]
pub fn assert_reserved_before_bound(t: &Case, size: usize) {
    let mut writes = operator_writes();
    writes.retain(|write| write["objectRef"]["namespace"] == t.name && !text(&write["requestURI"]).contains("dryRun"));
    writes.sort_by_key(|write| text(&write["requestReceivedTimestamp"]).to_owned());
    let is_of_pods = |write: &&Value| write["objectRef"]["resource"] == "pods";
    let before = writes.iter().filter(is_of_pods).take_while(|write| write["objectRef"]["subresource"] != "status");
    let made = before.filter(|write| write["verb"] == "create" && write["objectRef"]["subresource"].is_null()).count();
    assert!(made >= size, "{made} of {size} were made before a member was bound");
}

/// Runs three members of 2 GPUs on a peer that has just that room. Then home grows, and the peer takes back the room
/// of the last member.
pub fn shrink_the_peer_under(t: &Case, create: impl FnOnce(Value)) {
    stock_peer(t, 4, 2);
    create(worker(t, 2));
    let members = t.runs_on("train", &[PEER; 3]);
    t.stock(&[("home-1", 6)]);
    let lost = t.peer.get("pods", name_of(&members[2]));
    let node = node_of(&lost);
    t.stock(&[(node, if node == "peer-1" { 2 } else { 0 })]);
    t.peer.evict(name_of(&lost));
}
