//! Plays a pod's life against a model of the peer, with its events in any order.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::carrier::Carrier;
use super::foreign::ForeignPod;
use super::home::HomePod;
use super::lifecycle::{Departed, Step, View, decide};
use super::{Phase, holds, status};
use crate::plan::fixtures::{at, direct, home_pod, patched, seeded, yaml};
use crate::plan::object::{Slim, items, text};

const STATELESS: &str = "{}";
const ONCE: &str = "spec: {restartPolicy: Never}";
const MEMBER: &str =
    "metadata: {ownerReferences: [{kind: StatefulSet, controller: true, name: db, uid: s, apiVersion: apps/v1}]}";

#[derive(Clone, Copy, Debug)]
enum Event {
    Reconcile,
    /// The operator dies after this many writes, and forgets all that it kept in memory.
    Crash(usize),
    KubeletStarts,
    KubeletStops,
    ControllerSyncs,
    WorkEnds,
    Evicted,
    NodeLost,
    CarrierDeleted,
    HomeDeleted,
}
use Event::*;

#[derive(Default)]
struct World {
    home: Option<Value>,
    pods: Vec<Value>,
    carrier: Option<bool>,
    departed: Option<Departed>,
    started: BTreeSet<String>,
    made: usize,
    now: i64,
}

fn slim(pod: &Value) -> Arc<ForeignPod> {
    Arc::new(ForeignPod::slim(pod.clone()).unwrap())
}

impl World {
    fn after(kind: &str, events: &[Event]) -> Self {
        let mut world = Self { home: Some(home_pod(kind)), now: 100, ..Self::default() };
        events.iter().for_each(|event| world.play(*event));
        world
    }

    fn pod(&self) -> Pod {
        serde_json::from_value(self.home.clone().unwrap()).unwrap()
    }

    fn make(&mut self, name: &str, held: bool, owned: bool) {
        self.made += 1;
        self.pods.push(json!({
            "metadata": {"name": name, "uid": format!("f{}", self.made), "labels": {"spillway.dev/source-uid": "h"}, "ownerReferences": [{"controller": owned}]},
            "spec": {"schedulingGates": if held { super::carrier::hold_gates() } else { json!([]) }},
        }));
    }

    fn each(&mut self, when: impl Fn(&ForeignPod) -> bool, patch: &Value) {
        self.pods.iter_mut().filter(|pod| when(&slim(pod))).for_each(|pod| *pod = patched(pod.take(), patch));
    }

    fn remove(&mut self, when: impl Fn(&ForeignPod) -> bool) {
        for pod in self.pods.extract_if(.., |pod| when(&slim(pod))) {
            self.departed = Some(Departed { pod: slim(&pod), at: at(self.now) });
        }
    }

    fn delete(&mut self, when: impl Fn(&ForeignPod) -> bool) {
        self.remove(|pod| when(pod) && !pod.may_be_running());
        self.each(
            |pod| when(pod) && !pod.is_deleting(),
            &json!({"metadata": {"deletionTimestamp": at(self.now + 30), "deletionGracePeriodSeconds": 30}}),
        );
    }

    fn exit(&mut self, when: impl Fn(&ForeignPod) -> bool) {
        let containers =
            json!([{"name": "main", "state": {"terminated": {"exitCode": 0, "finishedAt": at(self.now)}}}]);
        self.each(
            |pod| when(pod) && pod.may_be_running(),
            &json!({"status": {"phase": "Succeeded", "conditions": [], "containerStatuses": containers}}),
        );
    }

    fn play(&mut self, event: Event) {
        self.now += 1;
        match event {
            Reconcile => drop(self.reconcile(usize::MAX)),
            Crash(writes) => {
                self.reconcile(writes);
                self.departed = None;
            }
            KubeletStarts => {
                let ready = yaml("[{type: Ready, status: 'True'}, {type: ContainersReady, status: 'True'}]");
                let containers = yaml("[{name: main, ready: true, state: {running: {}}}, {name: injected}]");
                let status = json!({"phase": "Running", "startTime": at(self.now), "podIPs": [{"ip": "10.2.0.7"}], "conditions": ready, "containerStatuses": containers});
                self.each(
                    |pod| pod.is_active() && !pod.held && pod.node.is_none(),
                    &json!({"spec": {"nodeName": "real"}, "status": status}),
                );
                self.started.extend(
                    self.pods.iter().map(slim).filter(|pod| pod.node.is_some()).map(|pod| pod.uid().to_owned()),
                );
            }
            KubeletStops => {
                self.exit(ForeignPod::is_deleting);
                self.remove(ForeignPod::is_deleting);
            }
            ControllerSyncs => {
                let Some(held) = self.carrier else { return self.delete(|pod| pod.owned) };
                self.each(ForeignPod::is_active, &json!({"metadata": {"ownerReferences": [{"controller": true}]}}));
                match self.pods.iter().map(slim).filter(|pod| pod.is_active()).min_by_key(|pod| pod.node.is_none()) {
                    Some(kept) => self.delete(|pod| pod.is_active() && pod.uid() != kept.uid()),
                    None => self.make(&format!("web-{}", self.made), held, true),
                }
            }
            WorkEnds => self.exit(|_| true),
            Evicted => self.delete(|_| true),
            NodeLost => self.remove(|_| true),
            CarrierDeleted => self.carrier = None,
            HomeDeleted => self.home.iter_mut().for_each(|home| home["metadata"]["deletionTimestamp"] = json!(at(0))),
        }
    }

    /// Makes at most `budget` writes, and tells how many it made.
    fn reconcile(&mut self, budget: usize) -> usize {
        let home = self.home.clone().map(|home| (HomePod::slim(home).unwrap(), self.pod()));
        let carrier = self.carrier.map(|held| Carrier {
            held,
            ..Carrier::slim(yaml("{metadata: {labels: {spillway.dev/source-uid: h}}, spec: {replicas: 1}}")).unwrap()
        });
        let decision = decide(&View {
            home: home.as_ref().map(|(summary, pod)| (summary, pod)),
            foreign: &self.pods.iter().map(slim).collect::<Vec<_>>(),
            carrier: carrier.as_ref(),
            token_secrets: &[],
            departed: self.departed.as_ref(),
            needs_tokens: false,
            barred: None,
            draining: false,
            hand_back_after: None,
            now: at(self.now),
        });
        let is_write = |step: &&Step| {
            **step != Step::Edit && Some(*step) != self.carrier.map(|held| Step::UpdateCarrier { held }).as_ref()
        };
        let steps: Vec<_> = decision.steps.iter().filter(is_write).take(budget).collect();
        let mut writes = steps.len();
        for step in steps {
            match step {
                Step::Create { name, held } => {
                    assert!(self.pods.iter().all(|pod| pod["metadata"]["name"] != **name), "{name} is taken");
                    self.make(name, *held, false);
                }
                Step::Release { uid, .. } => self.each(|pod| pod.uid() == uid, &yaml("spec: {schedulingGates: []}")),
                Step::DeletePod { uid, .. } => self.delete(|pod| pod.uid() == uid),
                Step::CreateCarrier | Step::HoldCarrier => self.carrier = Some(true),
                Step::UpdateCarrier { held } => self.carrier = Some(*held),
                Step::DeleteCarrier => self.carrier = None,
                other => panic!("unexpected {other:?}"),
            }
        }
        if let Some((_, old)) = home.filter(|_| writes < budget) {
            let new = status::report(&old, &decision.observed, None, &direct(), at(self.now));
            assert!(
                Phase::of(&new) as u8 >= Phase::of(&old) as u8 && (!Phase::of(&old).is_final() || new == old),
                "the phase went back"
            );
            writes += usize::from(new != old) + usize::from(decision.finished);
            assert!(!decision.finished || Phase::of(&new).is_final());
            self.home = (!decision.finished).then(|| json!(new));
        }
        writes
    }

    fn settle(mut self) -> Self {
        for _ in 0..12 {
            self.now += 10;
            [Reconcile, ControllerSyncs, KubeletStarts, KubeletStops].into_iter().for_each(|event| self.play(event));
        }
        assert_eq!(self.reconcile(usize::MAX), 0, "planning again wrote something");
        self
    }

    fn running(&self) -> usize {
        self.pods.iter().filter(|pod| slim(pod).may_be_running()).count()
    }

    fn status(&self) -> &Value {
        &self.home.as_ref().unwrap()["status"]
    }
}

const START: [Event; 7] = [Reconcile, Reconcile, Reconcile, KubeletStarts, Reconcile, ControllerSyncs, Reconcile];

#[test]
fn a_replacement_is_one_restart_and_injected_containers_do_not_show() {
    for kind in [STATELESS, MEMBER] {
        for loss in [Evicted, NodeLost, WorkEnds] {
            let world = World::after(kind, &[&START[..], &[loss]].concat()).settle();
            let [main] = items(&world.status()["containerStatuses"]) else { panic!("{}", world.status()) };
            assert!(
                main["restartCount"] == 1
                    && main["lastState"]["terminated"].is_object()
                    && world.status()["podIP"] == "10.2.0.7",
                "{loss:?}: {main}"
            );
        }
    }
}

#[test]
fn run_once_work_ends_as_it_really_did() {
    let cases: [(&[Event], _, _); 5] = [
        (&[WorkEnds], "Succeeded", false),
        (&[WorkEnds, Evicted], "Succeeded", false),
        (&[WorkEnds, Reconcile, NodeLost, Crash(0)], "Succeeded", false),
        (&[Evicted, KubeletStops], "Failed", true),
        (&[NodeLost, Crash(0)], "Failed", true),
    ];
    for (events, phase, disrupted) in cases {
        let world = World::after(ONCE, &[&START[..], events].concat()).settle();
        assert_eq!(
            (text(&world.status()["phase"]), holds(&world.pod(), "DisruptionTarget"), world.made),
            (phase, disrupted, 1),
            "{events:?}"
        );
    }
}

#[test]
fn a_restored_peer_does_not_run_started_work_again() {
    let mut world = World::after(ONCE, &START);
    world.pods = World::after(ONCE, &[Reconcile]).pods;
    let world = world.settle();
    assert_eq!((text(&world.status()["phase"]), world.pods.len()), ("Failed", 0));
}

#[test]
fn a_deadline_ends_a_pod_that_would_run_for_ever() {
    let world = World::after("spec: {activeDeadlineSeconds: 20}", &START).settle();
    assert_eq!((text(&world.status()["reason"]), world.running(), world.carrier), ("DeadlineExceeded", 0, None));
}

#[test]
fn deletion_holds_the_carrier_then_deletes_the_pod_then_the_carrier() {
    let world = World::after(STATELESS, &START);
    for (grace, passed, carrier_goes) in [(6, 6, true), (0, 1, true), (120, 120, false)] {
        let home = home_pod(&format!(
            "metadata: {{deletionTimestamp: '2000-01-01T00:00:00Z', deletionGracePeriodSeconds: {grace}}}"
        ));
        let view = View {
            home: Some((&HomePod::slim(home.clone()).unwrap(), &serde_json::from_value(home).unwrap())),
            foreign: &[slim(&world.pods[0])],
            carrier: Some(&Carrier::slim(yaml("metadata: {labels: {spillway.dev/source-uid: h}}")).unwrap()),
            token_secrets: &[],
            departed: None,
            needs_tokens: false,
            barred: None,
            draining: false,
            hand_back_after: None,
            now: at(0),
        };
        let expected = [
            Step::HoldCarrier,
            Step::DeletePod { name: "web".into(), uid: "f1".into(), grace: Some(passed) },
            Step::DeleteCarrier,
        ];
        assert_eq!(decide(&view).steps, expected[..2 + usize::from(carrier_goes)]);
    }
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        8 => Just(Reconcile),
        2 => (0..3_usize).prop_map(Crash),
        8 => prop::sample::select(&[KubeletStarts, KubeletStops, ControllerSyncs][..]),
        3 => prop::sample::select(&[WorkEnds, Evicted, NodeLost, CarrierDeleted][..]),
    ]
}

proptest! {
    #![proptest_config(seeded())]
    #[test]
    fn any_order_of_events_converges_and_nothing_runs_twice(
        kind in prop::sample::select(&[STATELESS, ONCE, MEMBER][..]),
        mut events in prop::collection::vec(event(), 0..40),
        deleted_at in prop::option::weighted(0.3, 0..40_usize),
    ) {
        if let Some(index) = deleted_at {
            events.insert(index.min(events.len()), HomeDeleted);
        }
        let mut world = World::after(kind, &[]);
        for event in events {
            world.play(event);
            prop_assert!(kind == STATELESS || world.running() <= 1);
        }
        let world = world.settle();
        prop_assert!(kind != ONCE || world.started.len() <= 1);
        if deleted_at.is_some() {
            prop_assert!(world.home.is_none() && world.pods.is_empty() && world.carrier.is_none());
        } else if kind == ONCE {
            prop_assert_eq!(Phase::of(&world.pod()).is_final(), world.running() == 0);
        } else {
            prop_assert!(holds(&world.pod(), "Ready") && world.pods.len() == 1 && world.carrier == Some(kind == MEMBER));
        }
    }
}
