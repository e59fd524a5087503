//! What holds in any world, whenever the decider is killed and however its pods come and go.

use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::decide;
use super::world::{GPU, World, member};
use crate::fixtures::{project, under_seeds};
use crate::model::node::partition::peer_in_name;
use crate::model::pod::info::PodInfo;

const LIMIT: i128 = 5;

#[derive(Clone, Debug)]
enum Event {
    /// A pod, with its GPUs and priority.
    Pod(u32, i32),
    /// A group, with the GPUs of each member.
    Group(Vec<u32>),
    /// The work with this number ends, counted from the start.
    End(usize),
    /// The decider is killed after this many writes.
    Decide(usize),
    Schedule,
    Wait(i64),
    /// Every step is taken that can be.
    Settle,
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let event = prop_oneof![
        3 => (0..4_u32, select(&[-1, 0, 0, 5][..])).prop_map(|(gpus, priority)| Event::Pod(gpus, priority)),
        2 => vec(0..3_u32, 2..5).prop_map(Event::Group),
        2 => (0..12_usize).prop_map(Event::End),
        4 => select(&[1, 2, 3, usize::MAX, usize::MAX][..]).prop_map(Event::Decide),
        2 => Just(Event::Schedule),3 => Just(Event::Settle),
        1 => (1..30_i64).prop_map(Event::Wait),
    ];
    vec(event, 6..24)
}

fn worlds() -> impl Strategy<Value = (&'static str, Vec<u32>, [Vec<u32>; 2], i32)> {
    let nodes = || vec(0..5_u32, 1..3);
    (select(&["Overflow", "Anywhere", "Remote"][..]), nodes(), [nodes(), nodes()], -1..2)
}

fn pods(world: &World) -> Vec<PodInfo> {
    world.pods.values().map(project).collect()
}

/// The peer that a pod is on or was offered to, or "" for home. `None` while it has no place.
fn site(pod: &PodInfo) -> Option<&str> {
    let offered = pod.offer.as_ref().map(|offer| offer.node.as_deref().unwrap_or_default());
    pod.node.as_deref().or(offered).map(|node| peer_in_name(node).unwrap_or_default())
}

fn check(world: &World, is_decision_whole: bool) -> Result<(), TestCaseError> {
    for host in world.peers.iter().flat_map(|(_, hosts)| hosts) {
        prop_assert!(
            host.allocatable.covers(&world.load(&host.name)),
            "{} is overfilled: {}",
            host.name,
            world.places()
        );
    }
    let pods = pods(world);
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let on_a = pods.iter().filter(|pod| site(pod) == Some("a")).map(|pod| pod.shape.requests.get(GPU));
    prop_assert!(on_a.sum::<i128>() <= LIMIT * 1000, "the limit is passed: {}", world.places());
    for pod in &pods {
        if let Some(membership) = &pod.membership {
            groups.entry(&membership.group).or_default().push(pod);
        }
    }
    for (name, members) in groups {
        prop_assert!(members.iter().filter_map(|pod| site(pod)).collect::<BTreeSet<_>>().len() <= 1, "{name} is split");
        let gated = members.iter().filter(|pod| pod.is_gated()).count();
        prop_assert!(
            !is_decision_whole || gated == 0 || gated == members.len(),
            "{name} is partly released: {}",
            world.places()
        );
    }
    Ok(())
}

fn add(world: &mut World, number: usize, event: &Event) {
    match event {
        Event::Pod(gpus, priority) => {
            world.add(&format!("w{number}-"), *gpus, &format!("spec: {{priority: {priority}}}"));
        }
        Event::Group(members) => {
            let patch = member(&format!("w{number}"), members.len());
            for (index, gpus) in members.iter().enumerate() {
                world.add(&format!("w{number}-{index}"), *gpus, &patch);
            }
        }
        _ => {}
    }
}

fn end(world: &mut World, prefix: &str) {
    for name in world.pods.clone().into_keys().filter(|name| name.starts_with(prefix)) {
        world.end(&name);
    }
}

#[test]
fn nothing_is_overfilled_split_or_past_a_limit_and_what_fits_is_placed_in_the_end() {
    let seen = std::cell::RefCell::new(BTreeSet::new());
    under_seeds(24, &(worlds(), events()), |((strategy, home, [a, b], priority), events)| {
        let offloading = format!("strategy: {strategy}, limits: {{a: {{{GPU}: {LIMIT}}}}}");
        let empty = World::new(&offloading, &home, &[(&format!("priority: {priority}"), &a), ("", &b)]);
        let mut world = empty.clone();
        for (number, event) in events.iter().enumerate() {
            add(&mut world, number, event);
            match event {
                Event::End(number) => end(&mut world, &format!("w{number}-")),
                Event::Decide(budget) => {
                    let snapshot = world.snapshot();
                    prop_assert_eq!(decide(&snapshot), decide(&world.snapshot()));
                    world.write(*budget);
                    seen.borrow_mut().extend(check(&world, true).is_err().then_some("a restart within a group"));
                }
                Event::Settle => _ = world.settle(),
                Event::Schedule => world.schedule(),
                Event::Wait(seconds) => {
                    world.schedule();
                    world.now += seconds;
                }
                Event::Pod(..) | Event::Group(_) => {}
            }
            // A group that has lost a member ends, as its Job would.
            for victim in std::mem::take(&mut world.evicted) {
                end(&mut world, victim.trim_end_matches(char::is_numeric));
                seen.borrow_mut().insert("a preemption");
            }
            check(&world, matches!(event, Event::Decide(usize::MAX)))?;
        }
        // All work ends in its turn, until only that is left which would not fit even alone.
        loop {
            world.after(20);
            check(&world, world.evicted.is_empty())?;
            let Some(running) = pods(&world).into_iter().find(|pod| pod.node.is_some()) else { break };
            end(&mut world, running.key.name.trim_end_matches(char::is_numeric));
        }
        for (number, event) in events
            .iter()
            .enumerate()
            .filter(|(number, _)| world.pods.keys().any(|name| name.starts_with(&format!("w{number}-"))))
        {
            let mut alone = empty.clone();
            add(&mut alone, number, event);
            alone.after(20);
            prop_assert!(pods(&alone).iter().all(|pod| pod.node.is_none()), "w{number} fits, and was never placed");
            if let Event::Pod(gpus, _) = event {
                prop_assert!(a.iter().chain(&b).all(|room| room < gpus), "w{number} fits a real node");
            }
            seen.borrow_mut().insert("work that fits nowhere");
        }
        Ok(())
    });
    assert_eq!(
        Vec::from_iter(seen.into_inner()),
        ["a preemption", "a restart within a group", "work that fits nowhere"]
    );
}
