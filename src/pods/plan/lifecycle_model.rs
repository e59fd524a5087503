//! A model of one pod name on both clusters: the objects, the containers behind them, and an operator with caches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use Event::*;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::backoff::Backoff;
use super::lifecycle::{Decision, Departed, DependencyObject, DependencyObjects, Permit, Step, View, decide};
use super::status;
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::fixtures::{at, direct, home_pod, patched, project, text, yaml};
use crate::model::pod::Phase;
use crate::model::pod::foreign::ForeignPod;
use crate::model::pod::home::HomePod;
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
}

#[derive(Clone, Default)]
pub struct Abroad {
    pub pods: Vec<Value>,
    pub replica_set: Option<ForeignReplicaSet>,
    tokens: Option<PartialMetadata>,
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
        self.each(|pod| when(pod) && pod.may_be_running(), &ended);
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
            }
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
                let running = self.uids(ForeignPod::may_be_running);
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

    /// Brings the caches that do not lag up to date.
    fn deliver(&mut self) {
        if !self.lagging[0] {
            self.cached_home = self.home.clone();
        }
        if self.lagging[1] {
            return;
        }
        let mut seen = self.abroad.clone();
        seen.pods.retain(|pod| !self.unlabelled.contains(uid_of(pod)));
        for old in self.cached.pods.iter().filter(|old| seen.pods.iter().all(|new| uid_of(new) != uid_of(old))) {
            // A watch that lagged has listed again, which does not tell how a pod ended.
            let last = self.last_states.iter().chain(&self.abroad.pods).find(|last| uid_of(last) == uid_of(old));
            let last = last.filter(|_| self.now % 3 != 0 || foreign(old).node.is_some()).map(foreign);
            if !foreign(old).is_spare() {
                self.backoff = Some(Backoff::after_loss(self.backoff, at(self.now)));
            }
            self.departed = Departed::of(&foreign(old), last.as_ref(), at(self.now)).or(self.departed.take());
        }
        self.cached = seen;
    }

    fn decide(&self, home: Option<&HomePod>) -> Decision {
        let (obstacle, draining) = (home.and_then(HomePod::lasting_obstacle), Cause::new(Reason::Draining, ""));
        let tokens = self.cached.tokens.clone().map(|meta| DependencyObject { name: "tokens".to_owned(), meta });
        let opened = home.map(HomePod::open);
        decide(&View {
            home: opened.as_ref(),
            foreign: &self.cached.pods.iter().map(foreign).collect::<Vec<_>>(),
            replica_set: self.cached.replica_set.as_ref(),
            dependencies: &[DependencyObjects { is_needed: true, objects: tokens.into_iter().collect() }],
            departed: self.departed.as_ref(),
            backoff: self.backoff,

            watched_since: at(self.watched_since),
            permit: obstacle
                .as_ref()
                .map_or(if self.is_draining { Permit::Upkeep(&draining) } else { Permit::All }, Permit::Nothing),
            draining: self.is_draining,
            unoffloaded: None,
            assembly: None,
            hand_back_after: Some(SignedDuration::from_secs(20)),
            now: at(self.now),
        })
    }

    /// Makes at most `budget` writes, and tells how many it made.
    fn reconcile(&mut self, budget: usize) -> usize {
        let cached = self.cached_home.clone();
        let home = cached.clone().map(|home| (project::<HomePod>(&home), serde_json::from_value(home).unwrap()));
        let decision = self.decide(home.as_ref().map(|(summary, _)| summary));
        let (record, source) = (home.as_ref().and_then(|(_, pod)| Record::of(pod)), cached.as_ref().map_or("", uid_of));
        // The operator asks the API servers before it acts on an absence.
        if let Some(record) = record
            .as_ref()
            .filter(|record| decision.presumes_lost && !self.uids(|pod| pod.uid() == record.uid).is_empty())
        {
            return usize::from(budget > 0 && self.unlabelled.remove(&record.uid));
        }
        if !decision.steps.is_empty()
            && decision.sweeps.is_some()
            && decision.sweeps.as_deref() == self.home.as_ref().map(uid_of)
        {
            return 0;
        }
        let mut writes = 0;
        for step in &decision.steps {
            if writes < budget {
                let name = format!("{step:?}");
                self.taken.insert(name.split(' ').next().unwrap().to_owned());
                self.taken.extend(decision.sweeps.as_ref().map(|_| "a sweep".to_owned()));
                let is_impostor = |uid: &String| {
                    record.as_ref().is_some_and(|record| record.uid != *uid)
                        && home.as_ref().is_some_and(|(home, _)| home.runs_once)
                };
                self.taken.extend(
                    matches!(step, Step::DeletePod { uid, .. } if is_impostor(uid)).then(|| "an impostor".to_owned()),
                );
                writes += usize::from(self.take(step, source));
            }
        }
        // A status is written only over the version that it was made from.
        if let Some((_, old)) = home.filter(|_| writes < budget && cached == self.home) {
            let new = status::report(&old, &decision.observed, None, &direct(), at(self.now));
            let has_advanced = Phase::of(&new) as u8 >= Phase::of(&old) as u8;
            assert!(has_advanced && (!Phase::of(&old).is_final() || new == old), "the phase went back");
            assert!(!decision.finished || Phase::of(&new).is_final());
            writes += usize::from(new != old) + usize::from(decision.finished);
            self.home = (!decision.finished).then(|| json!(new));
        }
        writes
    }

    /// Tells whether the step wrote. Each write has the preconditions that the operator gives it.
    fn take(&mut self, step: &Step, source: &str) -> bool {
        let tokens = project::<PartialMetadata>(&marked(source, self.now + 500));
        let cached_source = self.cached.replica_set.as_ref().map(|replica_set| replica_set.meta.source().to_owned());
        let replica_set =
            self.abroad.replica_set.as_mut().filter(|live| Some(live.meta.source()) == cached_source.as_deref());
        match (step, replica_set) {
            (Step::Create { name, gated }, _)
                if self.abroad.pods.iter().all(|pod| text(&pod["metadata"]["name"]) != name) =>
            {
                self.abroad.tokens = Some(tokens);
                self.make(name, source, *gated, false);
            }
            (Step::Create { name, .. }, _) => assert!(self.lagging.contains(&true), "{name} is taken"),
            (Step::Release { uid, .. }, _) => self.each(|pod| pod.uid() == uid, &yaml("spec: {schedulingGates: []}")),
            (Step::Expire { uid, .. }, _) => {
                self.each(|pod| pod.uid() == uid, &yaml("spec: {activeDeadlineSeconds: 1}"));
            }
            (Step::OrphanReplicaSet, Some(_)) => {
                self.each(|_| true, &yaml("metadata: {ownerReferences: []}"));
                self.abroad.replica_set = None;
            }
            (Step::DeletePod { uid, .. }, _) => self.delete(|pod| pod.uid() == uid),
            (Step::CreateReplicaSet, _) => {
                self.abroad.replica_set.get_or_insert(ForeignReplicaSet { gated: true, ..project(&marked(source, 0)) });
            }
            (Step::GateReplicaSet, Some(replica_set)) => replica_set.gated = true,
            (Step::UpdateReplicaSet { gated }, Some(replica_set))
                if replica_set.gated != *gated || replica_set.scaled =>
            {
                (replica_set.gated, replica_set.scaled) = (*gated, false);
            }
            (Step::DeleteReplicaSet { .. }, Some(_)) => self.abroad.replica_set = None,
            (Step::Renew { .. }, _) => self.abroad.tokens = Some(tokens),
            (Step::CleanUp { .. }, _) => self.abroad.tokens = None,
            (Step::Evict | Step::HandBack, _) if self.home.as_ref().is_some_and(|home| uid_of(home) == source) => {
                self.delete_at_home();
            }
            _ => return false,
        }
        true
    }

    /// Lets everything work as it should, and checks that nothing is left to write.
    pub fn settle(mut self) -> Self {
        self.is_full = false;
        for _ in 0..12 {
            self.now += 48;
            for event in [CachesCatchUp, TimePasses, Reconcile, ControllerSyncs, KubeletStarts, KubeletStops] {
                self.play(event);
            }
        }
        assert_eq!(self.reconcile(usize::MAX), 0, "planning again wrote something");
        self
    }
}
