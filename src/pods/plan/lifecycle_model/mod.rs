//! A model of one pod name on both clusters: the objects, the containers behind them, and an operator with caches.

mod operator;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use Event::*;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::backoff::Backoff;
use super::hold;
use super::lifecycle::Departed;
use crate::api::keys;
use crate::fixtures::{at, home_pod, patched, project, text, yaml};
use crate::model::pod::Phase;
use crate::model::pod::foreign::ForeignPod;
use crate::model::pod::home::{HomePod, bound_or_reserved_node};
use crate::model::pod::record::Record;
use crate::model::pod::replica_set::ForeignReplicaSet;
use crate::model::pod::replica_set::scheduling_gates;
use crate::ownership::plan::PartialMetadata;

const GRACE: i64 = 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Reconcile,
    /// The operator dies after this many writes, and forgets all that it kept in memory.
    Crash(usize),
    /// The cache of that side learns nothing more, not even from the answers to our own writes.
    HomeLags,
    PeerLags,
    CachesCatchUp,
    TimePasses,
    KubeletStarts,
    KubeletStops,
    ControllerSyncs,
    WorkEnds,
    Evicted,
    /// The objects go at once, and their containers only after their grace.
    ForcedAbroad,
    NodeLost,
    ReplicaSetDeleted,
    ReplicaSetScaled,
    TokensDeleted,
    LabelsStripped,
    /// The peer makes a running pod with the home pod's UID.
    PodForged,
    PeerFills,
    Unoffloaded,
    HomeDeleted,
    /// The home pod is deleted by force, and its controller makes another of the same name.
    HomeReplaced,
    /// Placement writes an offer with a new reservation on the unbound pod.
    Reserved,
    Withdrawn,
    /// Placement binds the pod, if the answer is that it is held.
    Committed,
    /// The controller of releases makes a pass.
    ReleaserSyncs,
}

#[derive(Clone, Default)]
pub struct Abroad {
    pub pods: Vec<Value>,
    pub replica_set: Option<ForeignReplicaSet>,
    pub tokens: Option<PartialMetadata>,
    /// The ConfigMaps that release held pods.
    pub holds: BTreeSet<String>,
}

#[derive(Default)]
pub struct World {
    pub home: Option<Value>,
    pub abroad: Abroad,
    /// The containers that run, by their pod's UID, and when each is killed if it has been told to stop.
    pub containers: BTreeMap<String, Option<i64>>,
    /// How many containers have started for each home pod.
    pub starts: BTreeMap<String, usize>,
    /// The kinds of step that were taken.
    pub taken: BTreeSet<String>,
    pub made: usize,
    pub now: i64,
    last_states: Vec<Value>,
    unlabelled: BTreeSet<String>,
    is_full: bool,
    is_draining: bool,
    cached_home: Option<Value>,
    cached: Abroad,
    lagging: [bool; 2],
    departed: Option<Departed>,
    backoff: Option<Backoff>,
    /// The reason for which kubelets reject every pod.
    pub rejection: Option<&'static str>,
    watched_since: i64,
    /// The hold for which the last answer was that the pod is held.
    held_for: Option<String>,
}

pub fn foreign(pod: &Value) -> Arc<ForeignPod> {
    Arc::new(project(pod))
}

fn uid_of(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

fn marked(source: &str, renew_at: i64) -> Value {
    json!({"metadata": {"labels": {keys::SOURCE_UID: source}, "annotations": {keys::RENEW_AT: at(renew_at)}}, "spec": {"replicas": 1}})
}

fn offer_for(uid: &str) -> Value {
    json!({keys::OFFER: json!({"pod": uid, "at": at(100), "node": "spillway-farm"}).to_string()})
}

impl World {
    pub fn after(kind: &str, events: &[Event]) -> Self {
        let toleration =
            json!({"key": keys::VIRTUAL_NODE, "operator": "Equal", "value": "spillway-farm", "effect": "NoSchedule"});
        let offered = json!({"metadata": {"creationTimestamp": at(100), "annotations": offer_for("h")}, "spec": {"tolerations": [toleration]}});
        let mut world = Self { home: Some(patched(home_pod(kind), &offered)), now: 100, ..Self::default() };
        world.deliver();
        for event in events {
            world.play(*event);
        }
        world
    }

    /// Like `after`, for a pod that is not bound at first.
    pub fn unbound(kind: &str, events: &[Event]) -> Self {
        let mut world = Self::after(&patched(yaml(kind), &yaml("spec: {nodeName: null}")).to_string(), &[]);
        for event in events {
            world.play(*event);
        }
        world
    }

    pub fn is_unbound(&self) -> bool {
        self.home.as_ref().is_some_and(|home| home["spec"]["nodeName"].is_null())
    }

    /// The home pod as the peer's index has it.
    fn indexed(home: Option<&Value>) -> Option<&Value> {
        home.filter(|home| bound_or_reserved_node(&serde_json::from_value((*home).clone()).unwrap()).is_some())
    }

    fn stored(home: Option<&Value>) -> Option<HomePod> {
        Self::indexed(home).map(project)
    }

    fn place(&mut self, event: Event) {
        let hold = Self::stored(self.home.as_ref()).and_then(|home| home.hold());
        let is_held = hold.is_some() && hold == self.held_for;
        let is_unbound = self.is_unbound();
        let Some(home) = self.home.as_mut().filter(|_| is_unbound) else { return };
        let offer = json!({"pod": uid_of(home), "node": "spillway-farm", "reservation": {"id": self.now.to_string()}});
        match event {
            Reserved => home["metadata"]["annotations"][keys::OFFER] = offer.to_string().into(),
            Withdrawn => home["metadata"]["annotations"] = json!({}),
            _ if is_held => home["spec"]["nodeName"] = "spillway-farm".into(),
            _ => {}
        }
    }

    fn sync_releases(&mut self) {
        let member = Self::stored(self.cached_home.as_ref()).filter(|home| !home.phase.is_final());
        let wanted = member.as_ref().and_then(HomePod::hold);
        let held_by = |hold: &str| -> Vec<_> {
            self.cached.pods.iter().map(foreign).filter(|pod| pod.hold.as_deref() == Some(hold)).collect()
        };
        for hold in &self.cached.holds {
            if Some(hold) != wanted.as_ref() && held_by(hold).iter().all(|pod| pod.phase.is_final()) {
                self.abroad.holds.remove(hold);
            }
        }
        if let Some(hold) = wanted
            && hold::may_release(member.map(Arc::new).as_slice(), &held_by(&hold))
        {
            self.abroad.holds.insert(hold);
        }
    }

    pub fn pod(&self) -> Pod {
        serde_json::from_value(self.home.clone().unwrap()).unwrap()
    }

    pub fn status(&self) -> &Value {
        &self.home.as_ref().unwrap()["status"]
    }

    fn make(&mut self, name: &str, source: &str, gated: bool, owned: bool) {
        self.made += 1;
        self.abroad.pods.push(json!({
            "metadata": {
                "name": name, "uid": format!("f{}", self.made), "labels": {keys::SOURCE_UID: source},
                "annotations": {keys::HOME_NAME: "web"}, "ownerReferences": [{"controller": owned}],
            },
            "spec": {"schedulingGates": if gated { json!(scheduling_gates()) } else { json!([]) }},
        }));
    }

    fn uids(&self, when: impl Fn(&ForeignPod) -> bool) -> Vec<String> {
        self.abroad.pods.iter().map(foreign).filter(|pod| when(pod)).map(|pod| pod.uid().to_owned()).collect()
    }

    fn each(&mut self, when: impl Fn(&ForeignPod) -> bool, patch: &Value) {
        for pod in self.abroad.pods.iter_mut().filter(|pod| when(&foreign(pod))) {
            *pod = patched(pod.take(), patch);
        }
    }

    fn remove(&mut self, when: impl Fn(&ForeignPod) -> bool) {
        self.last_states.extend(self.abroad.pods.extract_if(.., |pod| when(&foreign(pod))));
    }

    fn tell_to_stop(&mut self, when: impl Fn(&ForeignPod) -> bool) {
        for uid in self.uids(when) {
            self.containers.entry(uid).and_modify(|killed| *killed = killed.or(Some(self.now + GRACE)));
        }
    }

    fn delete(&mut self, when: impl Fn(&ForeignPod) -> bool) {
        self.tell_to_stop(&when);
        self.remove(|pod| when(pod) && !pod.may_be_running());
        let deleting =
            json!({"metadata": {"deletionTimestamp": at(self.now + GRACE), "deletionGracePeriodSeconds": GRACE}});
        self.each(|pod| when(pod) && !pod.is_deleting(), &deleting);
    }

    fn exit(&mut self, when: impl Fn(&ForeignPod) -> bool) {
        for uid in self.uids(&when) {
            self.containers.remove(&uid);
        }
        let containers =
            json!([{"name": "main", "state": {"terminated": {"exitCode": 0, "finishedAt": at(self.now)}}}]);
        let ended = json!({"status": {"phase": "Succeeded", "conditions": [], "containerStatuses": containers}});
        self.each(|pod| when(pod) && pod.may_be_running() && pod.has_run, &ended);
    }

    fn schedule(&mut self) {
        let is_due = |pod: &ForeignPod| pod.is_active() && !pod.gated && pod.node.is_none();
        if self.is_full {
            let refusal = json!([{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "lastTransitionTime": at(self.now)}]);
            return self
                .each(|pod| is_due(pod) && pod.unschedulable.is_none(), &json!({"status": {"conditions": refusal}}));
        }
        if let Some(reason) = self.rejection {
            let status = json!({"phase": "Failed", "reason": reason, "startTime": at(self.now)});
            return self.each(is_due, &json!({"spec": {"nodeName": "real"}, "status": status}));
        }
        let holds = self.abroad.holds.clone();
        let is_held = |pod: &ForeignPod| pod.hold.as_deref().is_some_and(|hold| !holds.contains(hold));
        let waiting = json!({"reason": hold::CONFIG_ERROR, "message": "configmap \"spillway-hold-1\" not found"});
        let status =
            json!({"startTime": at(self.now), "containerStatuses": [{"name": "main", "state": {"waiting": waiting}}]});
        self.each(|pod| is_due(pod) && is_held(pod), &json!({"spec": {"nodeName": "real"}, "status": status}));
        let is_due = |pod: &ForeignPod| pod.is_active() && !pod.gated && !pod.has_run && !is_held(pod);
        for pod in self.abroad.pods.iter().map(foreign).filter(|pod| is_due(pod)) {
            self.containers.insert(pod.uid().to_owned(), None);
            *self.starts.entry(pod.source().to_owned()).or_default() += 1;
        }
        let ready = yaml("[{type: Ready, status: 'True'}, {type: ContainersReady, status: 'True'}]");
        let containers = yaml("[{name: main, ready: true, state: {running: {}}}, {name: injected}]");
        let status = json!({"phase": "Running", "startTime": at(self.now), "podIPs": [{"ip": "10.2.0.7"}], "conditions": ready, "containerStatuses": containers});
        self.each(is_due, &json!({"spec": {"nodeName": "real"}, "status": status}));
    }

    fn sync_replica_set(&mut self) {
        let Some(replica_set) = self.abroad.replica_set.clone() else { return self.delete(|pod| pod.owned) };
        let is_replica = |pod: &ForeignPod| pod.is_active() && pod.source() == replica_set.meta.source();
        self.each(is_replica, &json!({"metadata": {"ownerReferences": [{"controller": true}]}}));
        let mut replicas: Vec<_> = self.abroad.pods.iter().map(foreign).filter(|pod| is_replica(pod)).collect();
        replicas.sort_by_key(|pod| pod.node.is_none());
        let wanted = if replica_set.scaled { 2 } else { 1 };
        for surplus in replicas.iter().skip(wanted) {
            self.delete(|pod| pod.uid() == surplus.uid());
        }
        for _ in replicas.len()..wanted {
            self.make(&format!("web-{}", self.made), replica_set.meta.source(), replica_set.gated, true);
        }
    }

    fn delete_at_home(&mut self) {
        if let Some(home) = &mut self.home {
            home["metadata"]["deletionTimestamp"] = json!(at(0));
        }
    }

    pub fn play(&mut self, event: Event) {
        self.now += if event == TimePasses { 12 } else { 1 };
        self.containers.retain(|_, killed| killed.is_none_or(|killed| killed > self.now));
        match event {
            Reconcile => drop(self.reconcile(usize::MAX)),
            Crash(writes) => {
                self.reconcile(writes);
                self.lagging = [false; 2];
                self.deliver();
                (self.departed, self.backoff, self.watched_since) = (None, None, self.now);
                self.held_for = None;
            }
            Reserved | Withdrawn | Committed => self.place(event),
            ReleaserSyncs => self.sync_releases(),
            HomeLags => self.lagging[0] = true,
            PeerLags => self.lagging[1] = true,
            CachesCatchUp => self.lagging = [false; 2],
            KubeletStarts => self.schedule(),
            KubeletStops => {
                self.exit(|pod| pod.is_deleting() || pod.has_deadline);
                self.remove(ForeignPod::is_deleting);
            }
            ControllerSyncs => self.sync_replica_set(),
            WorkEnds => {
                // A pod that would run for ever ends as its node shuts down.
                let shutdown = json!({"status": {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}});
                let running = self.uids(|pod| pod.may_be_running() && pod.has_run);
                let runs_once = self.home.as_ref().is_some_and(|home| home["spec"]["restartPolicy"] == "Never");
                self.exit(|_| true);
                self.each(|pod| !runs_once && running.iter().any(|uid| uid == pod.uid()), &shutdown);
            }
            Evicted => self.delete(|_| true),
            ForcedAbroad => {
                self.tell_to_stop(|_| true);
                self.remove(|_| true);
            }
            NodeLost => {
                self.containers.clear();
                self.remove(|_| true);
            }
            ReplicaSetDeleted => self.abroad.replica_set = None,
            ReplicaSetScaled => self.abroad.replica_set.iter_mut().for_each(|replica_set| replica_set.scaled = true),
            TokensDeleted => self.abroad.tokens = None,
            LabelsStripped if self.home.is_some() && !Phase::of(&self.pod()).is_final() => {
                let running = self.uids(|pod| pod.is_active() && pod.may_be_running());
                self.unlabelled
                    .extend(Record::of(&self.pod()).map(|record| record.uid).filter(|uid| running.contains(uid)));
            }
            PodForged => {
                self.make(&format!("web-{}", self.made), "h", false, false);
                self.schedule();
            }
            PeerFills => self.is_full = true,
            Unoffloaded => self.is_draining = true,
            HomeDeleted => self.delete_at_home(),
            HomeReplaced if self.unlabelled.is_empty() => {
                let uid = format!("h{}", self.now);
                let successor =
                    json!({"metadata": {"uid": uid, "deletionTimestamp": null, "annotations": offer_for(&uid)}});
                self.home = self.home.take().map(|mut home| {
                    home["status"] = json!({"phase": "Pending"});
                    patched(home, &successor)
                });
            }
            TimePasses | LabelsStripped | HomeReplaced => {}
        }
        self.deliver();
    }

    /// Lets everything work as it should, and checks that nothing is left to write.
    pub fn settle(mut self) -> Self {
        self.is_full = false;
        for _ in 0..12 {
            self.now += 48;
            for event in
                [CachesCatchUp, TimePasses, Reconcile, ReleaserSyncs, ControllerSyncs, KubeletStarts, KubeletStops]
            {
                self.play(event);
            }
        }
        assert_eq!(self.reconcile(usize::MAX), 0, "planning again wrote something");
        self
    }
}
