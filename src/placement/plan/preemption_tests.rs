//! Which pods are taken so that others fit.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;

use super::fit_tests::{HOST_PORT, PEER, apart, members, run, spec, spread, world};
use super::preemption::{Budget, Victims, allows, select_victims};
use super::room::{self, HOME};
use super::world::{GPU, World};
use crate::fixtures::{typed, under_seeds};
use crate::model::node::HOSTNAME;
use crate::model::pod::info::PodInfo;

const HIGH: &str = "spec: {priority: 5}";
const PROTECTED: &str = "spec: {priority: 99}";
const DELETING: &str = "metadata: {deletionTimestamp: '2020-01-01T00:00:00Z'}, spec: {priority: 5}";

/// A pod's name, host, GPUs and further fields.
type Running<'a> = (&'a str, usize, u32, &'a str);

/// Pods whose names begin with g or h are the members of two groups.
fn group_of(pod: &PodInfo) -> Option<&str> {
    Some(&pod.key.name[..1]).filter(|letter| matches!(*letter, "g" | "h"))
}

fn may_go(pod: &PodInfo) -> bool {
    pod.node.is_some() && pod.shape.priority < 9
}

fn budget(app: &str, disruptions_allowed: i32) -> Budget {
    Budget {
        namespace: "shop".to_owned(),
        selector: typed(&format!("{{matchLabels: {{app: {app}}}}}")),
        disruptions_allowed,
    }
}

/// The names of the victims for the world's unbound pods, or `-`.
fn victims(world: &World, site: usize, budgets: &[Budget]) -> String {
    let snapshot = world.snapshot();
    let rules = Victims { may_go: &may_go, group_of: &group_of, budgets };
    let Some(preemption) = select_victims(&room::sites(&snapshot)[site], &members(&snapshot), &rules) else {
        return "-".to_owned();
    };
    let names: BTreeSet<_> = preemption.victims.iter().map(|pod| pod.key.name.as_str()).collect();
    Vec::from_iter(names).join(" ")
}

/// Checks the victims at home and on a peer, for urgent pods with these GPUs and fields. Two nodes make up a rack.
#[track_caller]
fn check(gpus: &[u32], running: &[Running], urgent: &[u32], fields: &str, budgets: &[Budget], expected: &str) {
    for site in [HOME, PEER] {
        let mut world = world("", "", gpus, "xxzz");
        for (name, host, gpus, patch) in running {
            run(&mut world, site, *host, name, *gpus, patch);
        }
        for (index, gpus) in urgent.iter().enumerate() {
            world.add(&format!("u{index}"), *gpus, &spec(fields));
        }
        assert_eq!(victims(&world, site, budgets), expected, "on site {site}");
    }
}

#[test]
fn a_node_is_chosen_by_its_victims() {
    check(&[2, 4], &[("p", 0, 2, HIGH), ("q", 1, 4, "")], &[2], "", &[], "q");
    check(&[2, 4], &[("p0", 0, 1, ""), ("p1", 0, 1, ""), ("q", 1, 4, "")], &[2], "", &[], "q");
    check(&[2, 2], &[("p0", 0, 1, ""), ("p1", 0, 1, ""), ("q", 1, 2, HIGH)], &[2], "", &[], "p0 p1");
    check(&[4], &[("p", 0, 2, ""), ("q0", 0, 1, ""), ("q1", 0, 1, "")], &[2], "", &[], "p");
    check(&[2, 2], &[("p", 0, 2, "")], &[2], "", &[], "-");
}

#[test]
fn a_victim_leaves_the_rules_about_other_pods_too() {
    let beside = [("p", 0, 1, ""), ("q", 0, 1, "")];
    check(&[4], &beside, &[1], &apart(HOSTNAME, "p"), &[], "p");
    check(&[4], &[("p", 0, 1, &spec(&apart(HOSTNAME, "u"))), ("q", 0, 1, "")], &[1], "", &[], "p");
    check(&[4], &[("p", 0, 1, &spec(HOST_PORT)), ("q", 0, 1, "")], &[1], HOST_PORT, &[], "p");
    check(&[4, 0], &[("p0", 0, 1, ""), ("p1", 0, 1, ""), ("q", 0, 1, "")], &[1], &spread(HOSTNAME, "p"), &[], "p1");
    let in_racks = [("p0", 1, 0, ""), ("p1", 1, 0, ""), ("p2", 3, 0, "")];
    check(&[1, 0, 1, 0], &in_racks, &[1], &apart("rack", "p"), &[], "p2");
}

#[test]
fn all_victims_together_must_fit_the_budgets() {
    let pair = [("p", 0, 1, ""), ("q", 0, 1, "")];
    check(&[2], &pair, &[2], "", &[budget("p", 0)], "-");
    check(&[2], &pair, &[1], "", &[budget("q", 0)], "p");
    check(&[2], &pair, &[2], "", &[budget("p", 1)], "p q");
    check(&[2], &pair, &[2], "", &[budget("p", 1), budget("p", 1)], "-");
    check(&[2], &[("p", 0, 2, "status: {phase: Pending}")], &[2], "", &[budget("p", 0)], "p");
    let replicas = [("p0", 0, 1, ""), ("p1", 1, 1, ""), ("q", 2, 1, HIGH)];
    check(&[1, 1, 1], &replicas, &[1, 1], "", &[budget("p", 2)], "p0 p1");
    check(&[1, 1, 1], &replicas, &[1, 1], "", &[budget("p", 1)], "p0 q");
    check(&[1, 1, 1], &replicas, &[1, 1, 1], "", &[budget("p", 1)], "-");
}

#[test]
fn a_group_goes_last_and_whole() {
    check(&[1, 1, 1], &[("g0", 0, 1, ""), ("g1", 1, 1, ""), ("p", 2, 1, "")], &[1], "", &[], "p");
    check(&[2, 2], &[("g0", 0, 2, ""), ("p0", 1, 1, ""), ("p1", 1, 1, "")], &[2], "", &[], "p0 p1");
    check(&[1, 1], &[("g0", 0, 1, ""), ("g1", 1, 1, "")], &[1], "", &[], "g0 g1");
    check(&[1, 1], &[("g0", 0, 1, ""), ("g1", 1, 1, PROTECTED)], &[1], "", &[], "-");
    let mixed = [("g0", 0, 1, ""), ("h0", 1, 1, ""), ("g1", 2, 1, ""), ("h1", 3, 1, "")];
    check(&[1, 1, 1, 1], &mixed, &[1, 1], "", &[], "g0 g1");
    check(&[1, 1, 1], &[("p", 0, 1, ""), ("g0", 1, 1, ""), ("g1", 2, 1, "")], &[1, 1], "", &[], "g0 g1");
}

#[test]
fn terminating_pods_are_taken_first_and_need_no_budget() {
    let running = [("p", 0, 1, ""), ("q", 1, 1, DELETING)];
    check(&[1, 1], &running, &[1], "", &[budget("q", 0)], "q");
    check(&[1, 1], &running, &[1, 1], "", &[budget("q", 0)], "p q");
}

#[test]
fn limits_and_capacity_call_for_victims_too() {
    for (offloading, peer) in [
        (format!("limits: {{a: {{{GPU}: 2}}}}"), String::new()),
        (String::new(), format!("capacity: {{max: {{{GPU}: 2}}}}")),
    ] {
        let mut world = world(&offloading, &peer, &[4, 4], "");
        run(&mut world, PEER, 0, "p", 1, HIGH);
        run(&mut world, PEER, 1, "q", 1, "");
        world.add("u", 1, "");
        assert_eq!(victims(&world, PEER, &[]), "q", "{offloading} {peer}");
    }
}

#[test]
fn victims_are_enough_and_none_is_superfluous() {
    let running = (proptest::sample::select(vec!["p", "q", "g", "h"]), 0..3_usize, 1..=3_u32, 0..3_i32);
    under_seeds(40, &(vec(running, 3..=9), vec(1..=4_u32, 1..=3), 0..=2_i32), |(running, urgent, disruptions)| {
        let mut world = world("", "", &[4, 4, 4], "");
        let mut free = [4; 3];
        for (index, (letter, host, gpus, priority)) in running.into_iter().enumerate() {
            if gpus <= free[host] {
                free[host] -= gpus;
                run(&mut world, PEER, host, &format!("{letter}{index}"), gpus, &spec(&format!("priority: {priority}")));
            }
        }
        for (index, gpus) in urgent.iter().enumerate() {
            world.add(&format!("u{index}"), *gpus, "");
        }
        let snapshot = world.snapshot();
        let members = members(&snapshot);
        let site = room::sites(&snapshot).remove(PEER);
        let fits_without = |is_gone: &dyn Fn(&PodInfo) -> bool| {
            let mut site = site.clone();
            site.forget(is_gone);
            site.pack(&members).is_some()
        };
        for budgets in [Vec::new(), vec![budget("p", disruptions)]] {
            let rules = Victims { may_go: &may_go, group_of: &group_of, budgets: &budgets };
            let Some(preemption) = select_victims(&site, &members, &rules) else {
                let is_unprotected = |pod: &PodInfo| budgets.is_empty() || !pod.key.name.starts_with('p');
                prop_assert!(fits_without(&|_| false) || !fits_without(&is_unprotected));
                continue;
            };
            let is_victim = |pod: &PodInfo| preemption.victims.iter().any(|victim| victim.uid == pod.uid);
            prop_assert!(fits_without(&is_victim));
            prop_assert!(allows(&budgets, preemption.victims.iter().map(|victim| &***victim)));
            prop_assert_eq!(preemption.packing.site.pods().len(), site.pods().len() + members.len());
            for victim in &preemption.victims {
                let goes_with = |pod: &PodInfo| {
                    pod.uid == victim.uid || (group_of(pod).is_some() && group_of(pod) == group_of(victim))
                };
                prop_assert!(snapshot.pods.iter().all(|pod| !goes_with(pod) || is_victim(pod)));
                prop_assert!(!fits_without(&|pod| is_victim(pod) && !goes_with(pod)), "{} could stay", victim.key);
            }
        }
        Ok(())
    });
}
