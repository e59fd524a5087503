//! What becomes of pods that a peer refuses, keeps waiting, or has room for only after a preemption.

use std::sync::Arc;

use super::group_tests::of_job;
use super::preemption::Budget;
use super::table_tests::{REPLICA, URGENT, assert_says};
use super::world::{World, member, nodes, told};
use crate::fixtures::typed;
use crate::model::claim::DataSite;
use crate::model::pod::reservation::Progress;

const OF_A_JOB: &str =
    "metadata: {ownerReferences: [{apiVersion: batch/v1, kind: Job, name: j, uid: j, controller: true}]}";

fn cheap_and_dear(cheap: u32, dear: u32) -> World {
    World::new("", &[0], &[("priority: 9", &[cheap]), ("", &[dear])])
}

#[test]
fn a_refusal_of_any_kind_costs_nothing_and_the_next_site_is_tried() {
    for (answer, seconds) in [
        (Progress::Refused, 0),
        (Progress::CannotPull, 0),
        (Progress::OverQuota, 2),
        (Progress::NoRoom, 2),
        (Progress::Asked, 300),
        (Progress::Queued, 300),
        (Progress::Starting, 300),
    ] {
        for patch in [String::new(), member("g", 2)] {
            let mut world = cheap_and_dear(4, 4);
            world.conduct_of("a").always = Some(answer);
            world.add_many("p", 2, 1, &patch);
            world.settle();
            if seconds > 0 {
                world.after(seconds - 1);
                assert_eq!(world.places(), "(a) (a)", "{answer:?}");
            }
            world.after(1);
            assert_eq!((&*world.places(), world.evicted.len()), ("b0 b0", 0), "{answer:?} {patch}");
        }
    }
}

#[test]
fn pods_that_share_a_claim_without_a_volume_go_to_one_peer() {
    for (room, answer, expected) in [(1, None, "a0 -"), (2, None, "a0 a0"), (2, Some(Progress::Refused), "b0 b0")] {
        let mut world = cheap_and_dear(room, 4);
        world.conduct_of("a").always = answer;
        world.add_claim("c", DataSite::AnyPeer, "");
        world.add_many("p", 2, 1, "spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: c}}]}");
        world.settle();
        world.after(1);
        assert_eq!(world.places(), expected, "{room} {answer:?}");
    }
}

#[test]
fn a_stateless_replica_is_not_reserved() {
    let mut world = cheap_and_dear(4, 4);
    world.conduct_of("a").always = Some(Progress::Refused);
    world.add("p", 1, REPLICA);
    world.settle();
    assert_eq!(world.places(), "a0");
}

#[test]
fn a_group_gives_back_a_part_of_its_room_and_a_single_pod_keeps_its_place_in_line() {
    let mut world = cheap_and_dear(3, 0);
    world.conduct_of("a").tenants.insert("a0".into(), 1);
    world.add_many("g", 3, 1, &member("g", 3));
    world.settle();
    assert_eq!(world.places(), "(a0) (a0) (a)");
    assert_says(&told(&world.after(2), "g0"), "spillway-a: has no room for g2");
    assert_eq!(world.places(), "gated gated gated");

    let mut world = cheap_and_dear(1, 0);
    world.conduct_of("a").tenants.insert("a0".into(), 1);
    world.add("p", 1, "");
    world.settle();
    assert_says(&told(&world.after(299), "p"), "a has no room for p");
    world.conduct_of("a").tenants.clear();
    world.settle();
    assert_eq!(world.places(), "a0");
}

#[test]
fn a_forged_or_overtaken_reservation_harms_nobody_else() {
    for offer in [
        r#"{"pod":"p","at":"9999-12-30T22:00:00Z","node":"spillway-a","host":"a0","reservation":{"id":"a","size":1}}"#,
        r#"{"pod":"p","at":"1970-01-01T00:00:00Z","bind":true,"reservation":{"id":"a","isCommitted":true}}"#,
        r#"{"pod":"p","at":"1970-01-01T00:00:00Z","node":"home0","reservation":{"id":"a"}}"#,
    ] {
        let mut world = cheap_and_dear(0, 1);
        world.add("p", 2, &format!("metadata: {{annotations: {{spillway.dev/offer: '{offer}'}}}}"));
        world.add("q", 1, "");
        world.after(10);
        assert!(world.places().ends_with(" b0"), "{offer}: {}", world.places());
    }

    // Home's scheduler nominates a pod that waits on a peer, and binds one member of a group that has no gate.
    let mut world = cheap_and_dear(1, 1);
    world.conduct_of("a").always = Some(Progress::NoRoom);
    world.add("p", 1, "");
    world.settle();
    world.patch("p", &crate::fixtures::yaml("status: {nominatedNodeName: home0}"));
    world.after(2);
    assert_eq!(world.places(), "-");

    let mut world = cheap_and_dear(2, 0);
    world.conduct_of("a").always = Some(Progress::Queued);
    world.add_many("g", 2, 1, &member("g", 2));
    for name in ["g0", "g1"] {
        world.patch(name, &crate::fixtures::yaml("spec: {schedulingGates: null}"));
    }
    world.settle();
    world.home = nodes("home", &[1]);
    world.settle();
    assert_eq!(world.places(), "home0 -");
}

#[test]
fn a_site_is_asked_again_ever_less_often_and_soon_when_it_gains_room() {
    let mut world = cheap_and_dear(4, 0);
    world.conduct_of("a").quota = Some(1);
    world.add_many("g", 2, 1, &member("g", 2));
    let mut asked = Vec::new();
    for second in 0..80 {
        world.after(1);
        if world.places().contains('(') && asked.last().is_none_or(|last| second - last > 2) {
            asked.push(second);
        }
    }
    assert_eq!(asked, [0, 12, 34, 76]);
    world.conduct_of("a").quota = None;
    world.after(10);
    assert_eq!(world.places(), "gated gated");
    world.peers[0].1 = nodes("a", &[5]);
    world.settle();
    assert_eq!(world.places(), "a0 a0");
}

#[test]
fn the_pods_of_a_refused_job_ask_a_few_at_a_time() {
    let mut world = cheap_and_dear(6, 0);
    world.conduct_of("a").quota = Some(1);
    world.add_many("p", 6, 1, OF_A_JOB);
    world.settle();
    world.after(2);
    assert_eq!(world.places(), "a0 - - - - -");
    world.end("p0");
    world.after(1);
    assert_eq!(world.places(), "a0 (a) (a) - -");
}

#[test]
fn a_reservation_is_withdrawn_when_its_peer_closes_or_home_has_room() {
    let mut queued = cheap_and_dear(2, 0);
    queued.conduct_of("a").always = Some(Progress::Queued);
    queued.add_many("g", 2, 1, &member("g", 2));
    queued.settle();

    let mut world = queued.clone();
    world.home = nodes("home", &[2]);
    world.settle();
    assert_eq!((&*world.places(), world.foreign.len()), ("home0 home0", 0));

    let mut world = queued.clone();
    let uninstalled = "conditions: [{type: Ready, status: Unknown, reason: OperatorUninstalled, message: m, lastTransitionTime: '2020-01-01T00:00:00Z'}]";
    Arc::make_mut(&mut world.peers[0].0).status = Some(typed(uninstalled));
    world.settle();
    assert_eq!((&*world.places(), world.foreign.len()), ("gated gated", 0));

    queued.offloading = None;
    queued.settle();
    assert_eq!((&*queued.places(), queued.foreign.len(), &*queued.groups()), ("- -", 0, ""));
}

#[test]
fn nobody_is_evicted_for_a_pod_that_the_peer_would_refuse_or_a_budget_keeps_out() {
    let mut full = cheap_and_dear(2, 0);
    full.add("guarded", 1, "");
    full.add("low", 1, "");
    full.settle();
    full.add("urgent", 2, URGENT);

    let mut refusing = full.clone();
    refusing.conduct_of("a").always = Some(Progress::Refused);
    let mut guarded = full.clone();
    guarded.budgets.push(Budget {
        namespace: "shop".into(),
        selector: typed("matchLabels: {app: g}"),
        disruptions_allowed: 0,
    });
    for mut world in [refusing, guarded] {
        world.settle();
        world.after(600);
        assert_eq!(world.places(), "a0 a0 -");
    }
    full.settle();
    assert_eq!(full.places(), "a0");
}

#[test]
fn a_preemptor_keeps_within_the_capacity_although_the_peer_has_more() {
    let mut world = World::new("", &[0], &[("capacity: {max: {a.test/gpu: 1}}", &[8])]);
    world.add("low", 1, "");
    world.settle();
    world.add("urgent", 1, URGENT);
    world.settle();
    assert_eq!((&*world.places(), &*world.evicted), ("a0", &["low".to_owned()][..]));
}

#[test]
fn a_group_is_preempted_whole_and_its_replacements_do_not_take_the_room_back() {
    let mut world = cheap_and_dear(2, 0);
    world.has_slow_deletions = true;
    world.add_many("g", 2, 1, &of_job("j", 2));
    world.settle();
    world.add("urgent", 1, URGENT);
    world.settle();
    assert_eq!(
        (&*world.evicted, &*world.groups()),
        (&["g0".to_owned(), "g1".to_owned()][..], "g Evicting GroupPreempted")
    );
    world.add_many("h", 2, 1, &of_job("j", 2));
    world.restart();
    world.after(30);
    world.reap();
    world.settle();
    assert_eq!((&*world.places(), world.evicted.len()), ("gated gated a0", 2));
}
