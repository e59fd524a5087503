//! What to do next about one pod name, given all that exists under it on both sides.
//!
//! Each decision is only the next safe move; every write brings the name round again.
//! Work that must not run twice is created behind a gate, which lifts only once home has recorded it.
//! A foreign pod comes before its ReplicaSet, and is deleted before it too. Nothing is made under a name while
//! anything of an earlier home pod of that name remains.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;

use super::assembly::Assembly;
use super::backoff::Backoff;
use super::foreign::{ForeignPod, name_prefix};
use super::hand_back;
use super::home::HomePod;
use super::record::{Record, was_started};
use super::replica_set::ForeignReplicaSet;
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::names;
use crate::k8s::object::MetaExt;
use crate::ownership::plan::PartialMetadata;

/// A kubelet gives a container at least this long after its grace.
const KILL_ALLOWANCE: i64 = 3;
const DEFAULT_GRACE: i64 = 30;
/// A wait for the peer's queue, or for the rest of a group, is worth a Warning only after this long.
const ROUTINE_WAIT: SignedDuration = SignedDuration::from_secs(10);
const ASSEMBLY_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);
const CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(60);

/// The last that we saw of a foreign pod that is gone.
#[derive(Clone)]
pub struct Departed {
    pub pod: Arc<ForeignPod>,
    pub at: Timestamp,
    /// Its containers may have outlived it, as they do after a forced deletion.
    pub may_run: bool,
}

impl Departed {
    /// `last` is the pod's final state, if the watch told it. Gives `None` if the pod cannot have started.
    pub fn of(cached: &Arc<ForeignPod>, last: Option<&Arc<ForeignPod>>, now: Timestamp) -> Option<Self> {
        // A pod that had finished before anyone deleted it is remembered so.
        let pod = last.filter(|_| cached.is_deleting() || !cached.phase.is_final()).unwrap_or(cached).clone();
        // If the watch missed its end, it may have started unseen.
        let may_run = pod.may_be_running() || (last.is_none() && !pod.gated && !pod.phase.is_final());
        (may_run || pod.node.is_some()).then_some(Self { pod, at: now, may_run })
    }
}

/// What home lets the peer have of this pod, and why not more.
#[derive(Clone, Copy)]
pub enum Permit<'a> {
    All,
    /// What has started is kept current, and nothing is made.
    Upkeep(&'a Cause),
    Nothing(&'a Cause),
}

/// The objects that one of the pod's dependencies keeps on the peer under this pod name, such as a token Secret.
#[derive(Default)]
pub struct PodObjects {
    /// Whether the home pod needs such an object.
    pub is_needed: bool,
    pub objects: Vec<(String, PartialMetadata)>,
}

pub struct View<'a> {
    pub home: Option<(&'a HomePod, &'a Pod)>,
    pub foreign: &'a [Arc<ForeignPod>],
    pub replica_set: Option<&'a ForeignReplicaSet>,
    /// Steps name a dependency by its index here.
    pub dependencies: &'a [PodObjects],
    pub departed: Option<&'a Departed>,

    pub backoff: Option<Backoff>,
    /// A foreign pod that is gone, and that we did not see go, was gone by this time.
    pub watched_since: Timestamp,
    pub permit: Permit<'a>,
    /// Home is emptying the namespace or the node.
    pub draining: bool,
    /// When the namespace's NamespaceOffloading was deleted.
    pub unoffloaded: Option<Timestamp>,
    /// Present while other members of the pod's group have yet to reach the peer.
    pub assembly: Option<Assembly>,
    pub hand_back_after: Option<SignedDuration>,
    pub now: Timestamp,
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Create {
        name: String,
        gated: bool,
    },
    Release {
        name: String,
        uid: String,
    },
    Edit,
    /// Has the kubelet end the pod, which unlike a deletion keeps its logs.
    Expire {
        name: String,
        uid: String,
    },
    DeletePod {
        name: String,
        uid: String,
        grace: Option<i64>,
        why: &'static str,
    },
    CreateReplicaSet,
    UpdateReplicaSet {
        gated: bool,
    },
    GateReplicaSet,
    DeleteReplicaSet {
        why: &'static str,
    },
    /// Deletes the ReplicaSet and leaves its pods.
    OrphanReplicaSet,
    Renew {
        dependency: usize,
    },
    CleanUp {
        dependency: usize,
        name: String,
        uid: String,
        why: &'static str,
    },
    Evict,
    HandBack,
}

impl Step {
    fn is_within(&self, permit: Permit) -> bool {
        match self {
            Self::Create { .. } | Self::CreateReplicaSet => matches!(permit, Permit::All),
            Self::Release { .. }
            | Self::Edit
            | Self::Expire { .. }
            | Self::UpdateReplicaSet { .. }
            | Self::Renew { .. } => !matches!(permit, Permit::Nothing(_)),
            Self::DeletePod { .. }
            | Self::GateReplicaSet
            | Self::DeleteReplicaSet { .. }
            | Self::OrphanReplicaSet
            | Self::CleanUp { .. }
            | Self::Evict
            | Self::HandBack => true,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// As the foreign pod ended.
    Natural,
    /// A pod that always restarts has exited cleanly, which its kubelet allows only after evicting it for its storage.
    Evicted,
    Disrupted,
    /// Its peer was silent for longer than it tolerates.
    GivenUp,
    Deadline,
}

/// What the home pod's status should show.
#[derive(Clone, Debug, Default)]
pub enum Observed {
    #[default]
    Nothing,
    /// The foreign pod cannot be seen, so what we know of it is stale.
    Silence,
    Live(Arc<ForeignPod>),
    /// A replacement is still to come.
    Between(Option<Arc<ForeignPod>>),
    Ended(Option<Arc<ForeignPod>>, Ending),
}

#[derive(Debug, Default)]
pub struct Decision {
    pub steps: Vec<Step>,
    pub observed: Observed,
    pub blocker: Option<Cause>,
    /// The steps remove what belongs to the home pod with this UID, which the cache says is gone.
    pub sweeps: Option<String>,
    /// The decision rests on the absence of a recorded foreign pod.
    pub presumes_lost: bool,
    /// The decision takes the ReplicaSet to be without a pod.
    pub awaits_replacement: bool,
    /// Nothing is left abroad: delete the home pod once its status is written.
    pub finished: bool,
    pub wake_at: Option<Timestamp>,
}

pub fn decide(view: &View) -> Decision {
    let mut decision = Decision::default();
    let uid = view.home.map(|(home, _)| home.uid());
    let sources = view
        .foreign
        .iter()
        .map(|pod| pod.source())
        .chain(view.replica_set.map(|replica_set| replica_set.meta.source()));
    let objects = view.dependencies.iter().flat_map(|dependency| &dependency.objects);
    let predecessor = sources.chain(objects.map(|(_, object)| object.source())).find(|source| Some(*source) != uid);
    if let Some(source) = predecessor {
        PeerObjects::of(view, source).remove(&mut decision, None, None, "its home pod is gone");
        decision.sweeps = Some(source.to_owned());
    }
    if let Some((home, pod)) = view.home {
        let record = Record::of(pod);
        Life {
            view,
            home,
            pod,
            record: record.as_ref().map(|record| record.uid.as_str()),
            own: PeerObjects::of(view, home.uid()),
            decision: &mut decision,
        }
        .decide();
    }
    decision.steps.retain(|step| step.is_within(view.permit));
    decision
}

/// Whether placement sent this very pod. A template made from such a pod has the annotation too, with an earlier time.
fn was_offered(pod: &Pod) -> bool {
    let offered = pod.metadata.annotation(keys::OFFERED_AT).and_then(|time| time.parse::<Timestamp>().ok());
    offered.is_some_and(|offered| created(pod).duration_since(offered) < CLOCK_SKEW)
}

fn created(pod: &Pod) -> Timestamp {
    pod.metadata.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

/// Whether emptying its namespace evicts the pod. One that chose the virtual node by itself, and came after the
/// offloading ended, stays Pending: its successor would only do the same.
pub fn must_leave(home: &HomePod, pod: &Pod, unoffloaded: Option<Timestamp>) -> bool {
    let came_earlier = unoffloaded.is_some_and(|ended| created(pod) <= ended);
    was_started(pod) || was_offered(pod) || (came_earlier && home.lasting_obstacle().is_none())
}

/// What exists on the peer for one home pod.
struct PeerObjects<'a> {
    pods: Vec<&'a Arc<ForeignPod>>,
    replica_set: Option<&'a ForeignReplicaSet>,
    /// For each dependency, its object, if it has one.
    objects: Vec<Option<&'a (String, PartialMetadata)>>,
}

fn clean_up(dependency: usize, (name, object): &(String, PartialMetadata), why: &'static str) -> Step {
    Step::CleanUp { dependency, name: name.clone(), uid: object.uid.to_string(), why }
}

fn delete(pod: &ForeignPod, grace: Option<i64>, why: &'static str) -> Step {
    Step::DeletePod { name: pod.name.to_string(), uid: pod.uid().to_owned(), grace, why }
}

impl<'a> PeerObjects<'a> {
    fn of(view: &View<'a>, source: &str) -> Self {
        Self {
            pods: view.foreign.iter().filter(|pod| pod.source() == source).collect(),
            replica_set: view.replica_set.filter(|replica_set| replica_set.meta.source() == source),
            objects: view
                .dependencies
                .iter()
                .map(|own| own.objects.iter().find(|(_, object)| object.source() == source))
                .collect(),
        }
    }

    /// Pods go before their ReplicaSet, or the garbage collector's delete would set their grace.
    fn remove(&self, decision: &mut Decision, grace: Option<i64>, keep: Option<&str>, why: &'static str) {
        let replica_set = self.replica_set.filter(|replica_set| !replica_set.meta.deleting);
        decision.steps.extend(replica_set.filter(|replica_set| !replica_set.gated).map(|_| Step::GateReplicaSet));
        // With no grace the object would go while its containers still run.
        let grace = grace.map(|seconds| seconds.max(1));
        for pod in self.pods.iter().filter(|pod| Some(pod.uid()) != keep) {
            let hastened = pod.deletion_grace.zip(grace).is_some_and(|(granted, asked)| asked < granted);
            // A gated spare harms nobody, and its ReplicaSet would only make another.
            if (!pod.is_deleting() || hastened) && !(pod.gated && replica_set.is_some()) {
                decision.steps.push(delete(pod, grace, why));
            }
        }
        let would_be_cut_short =
            |pod: &&Arc<ForeignPod>| pod.may_be_running() && grace.is_some_and(|asked| asked > pod.own_grace);
        let ending = if keep.is_some() { Step::OrphanReplicaSet } else { Step::DeleteReplicaSet { why } };
        decision.steps.extend(replica_set.filter(|_| !self.pods.iter().any(would_be_cut_short)).map(|_| ending));
        if !self.pods.iter().any(|pod| pod.may_be_running()) {
            for (dependency, object) in self.objects.iter().enumerate() {
                decision.steps.extend(
                    object.filter(|(_, object)| !object.deleting).map(|object| clean_up(dependency, object, why)),
                );
            }
        }
    }
}

struct Life<'a> {
    view: &'a View<'a>,
    home: &'a HomePod,
    pod: &'a Pod,
    record: Option<&'a str>,
    own: PeerObjects<'a>,
    decision: &'a mut Decision,
}

impl<'a> Life<'a> {
    fn decide(mut self) {
        self.decision.presumes_lost = self.record.is_some()
            && !self.home.phase.is_final()
            && self.recorded().is_none()
            && self.departed().is_none_or(|departed| !departed.pod.phase.is_final());
        if self.home.is_deleting() {
            let ending = if hand_back::is_marked(self.pod) { Ending::Disrupted } else { Ending::Natural };
            self.decision.finished = self.end(self.pod.metadata.deletion_grace_period_seconds, ending);
        } else if self.home.phase.is_final() {
            // The finished pod stays for its logs.
            self.own.remove(
                self.decision,
                None,
                self.recorded().filter(|pod| pod.phase.is_final()).map(|pod| pod.uid()),
                "its home pod has finished",
            );
        } else if hand_back::is_marked(self.pod) {
            self.decision.steps.push(Step::HandBack);
        } else if self.is_past_deadline() {
            self.expire();
        } else {
            let is_abroad = !self.own.pods.is_empty() && self.home.lasting_obstacle().is_none();
            let leaves = self.view.draining && (is_abroad || must_leave(self.home, self.pod, self.view.unoffloaded));
            match self.view.permit {
                // Anyone on the peer can label a pod with this one's UID, so such a pod earns nothing.
                Permit::Upkeep(why) | Permit::Nothing(why) if !was_started(self.pod) => {
                    self.decision.blocker = Some(why.clone());
                    if !leaves && matches!(self.view.permit, Permit::Nothing(_)) {
                        self.own.remove(self.decision, None, None, why.reason.name());
                    }
                }
                _ if self.home.runs_once => self.run_once(),
                _ => self.keep_running(),
            }
            self.decision.steps.extend(leaves.then_some(Step::Evict));
        }
    }

    fn recorded(&self) -> Option<&'a Arc<ForeignPod>> {
        self.own.pods.iter().copied().find(|pod| Some(pod.uid()) == self.record)
    }

    fn departed(&self) -> Option<&'a Departed> {
        self.view.departed.filter(|departed| {
            departed.pod.source() == self.home.uid() && self.record.is_none_or(|uid| uid == departed.pod.uid())
        })
    }

    fn last_seen(&self) -> Option<Arc<ForeignPod>> {
        self.recorded().or(self.departed().map(|departed| &departed.pod)).cloned()
    }

    /// Whether `moment` has come. If not, asks to be woken then.
    fn has_come(&mut self, moment: Timestamp) -> bool {
        if moment > self.view.now {
            self.decision.wake_at = Some(self.decision.wake_at.map_or(moment, |earlier| earlier.min(moment)));
        }
        moment <= self.view.now
    }

    fn has_passed(&mut self, since: Timestamp, span: SignedDuration) -> bool {
        since.checked_add(span).is_ok_and(|moment| self.has_come(moment))
    }

    fn is_past_deadline(&mut self) -> bool {
        let seconds =
            self.pod.spec.as_ref().and_then(|spec| spec.active_deadline_seconds).filter(|_| !self.home.runs_once);
        let started = self.pod.status.as_ref().and_then(|status| status.start_time.as_ref());
        started
            .zip(seconds)
            .is_some_and(|(started, seconds)| self.has_passed(started.0, SignedDuration::from_secs(seconds)))
    }

    fn expire(&mut self) {
        let may_write = !matches!(self.view.permit, Permit::Nothing(_));
        match self.recorded().filter(|pod| pod.node.is_some() && !pod.is_deleting() && may_write) {
            Some(pod) if pod.phase.is_final() => self.finish(pod, Ending::Deadline),
            Some(pod) => {
                self.gate_replica_set();
                let expire = Step::Expire { name: pod.name.to_string(), uid: pod.uid().to_owned() };
                self.decision.steps.extend((!pod.has_deadline).then_some(expire));
                self.decision.observed = Observed::Live(pod.clone());
            }
            None => _ = self.end(None, Ending::Deadline),
        }
    }

    /// Ends the home pod with this foreign one, once no replacement of that can be running.
    fn finish(&mut self, last: &Arc<ForeignPod>, ending: Ending) {
        self.gate_replica_set();
        let others: Vec<_> = self.own.pods.iter().filter(|pod| !pod.gated && !pod.phase.is_final()).collect();
        let undeleted = others.iter().filter(|pod| !pod.is_deleting());
        self.decision.steps.extend(undeleted.map(|pod| delete(pod, None, "its home pod has failed")));
        if others.is_empty() || !self.home.is_exclusive() {
            self.decision.observed = Observed::Ended(Some(last.clone()), ending);
        }
    }

    fn gate_replica_set(&mut self) {
        let open = self.own.replica_set.filter(|replica_set| !replica_set.gated && !replica_set.meta.deleting);
        self.decision.steps.extend(open.map(|_| Step::GateReplicaSet));
    }

    /// Whether the next foreign pod must wait because too many were lost.
    fn is_backing_off(&mut self) -> bool {
        let must_wait = self.view.backoff.and_then(Backoff::retry_at).is_some_and(|moment| !self.has_come(moment));
        let message = "The peer keeps losing or rejecting this pod, so its next replacement waits.";
        self.decision.blocker = must_wait.then(|| Cause::new(Reason::BackOff, message));
        must_wait
    }

    /// Removes everything, and tells whether that is done.
    fn end(&mut self, grace: Option<i64>, ending: Ending) -> bool {
        let why = if ending == Ending::Deadline { "its deadline has passed" } else { "its home pod is deleted" };
        self.own.remove(self.decision, grace, None, why);
        // Finalizers on the peer may keep a pod long after it has stopped.
        let done =
            self.own.pods.iter().all(|pod| pod.is_deleting() && pod.deletion_grace == Some(0) && !pod.may_be_running())
                && self.own.replica_set.is_none_or(|replica_set| replica_set.meta.deleting)
                && (self.home.runs_once || self.has_outlasted_forced_deletion());
        self.decision.observed = match self.recorded() {
            _ if done => Observed::Ended(self.last_seen(), ending),
            Some(pod) if self.home.runs_once && pod.phase.is_final() => Observed::Ended(Some(pod.clone()), ending),
            Some(pod) => Observed::Live(pod.clone()),
            None => Observed::Nothing,
        };
        done
    }

    fn create(&mut self, name: String) {
        let lingering = self
            .view
            .foreign
            .iter()
            .find(|pod| pod.source() != self.home.uid() && pod.deletion_grace == Some(0) && !pod.may_be_running());
        let lingering = lingering.map(|pod| Cause::new(Reason::PredecessorLingers, format!("The earlier pod {} has stopped but is still on the peer. If this lasts, remove its finalizers there.", pod.name)));
        self.decision.blocker = match self.view.permit {
            Permit::All => lingering,
            Permit::Upkeep(why) | Permit::Nothing(why) => Some(why.clone()),
        };
        // The peer's quota is the usual way for it to be full.
        let reason = self.pod.status.as_ref().and_then(|status| status.reason.as_deref());
        let is_refused =
            [Reason::ForeignRefused, Reason::ReflectionRefused].iter().any(|refused| reason == Some(refused.name()));
        let is_given_up = is_refused && self.has_waited_too_long(Timestamp::UNIX_EPOCH);
        self.decision.steps.extend(is_given_up.then_some(Step::HandBack));
        // A Job may not allow the hand-back, nor may the rest of a group.
        let is_sure_to_go = is_given_up && self.home.is_replaceable() && self.home.group.is_none();
        if !is_sure_to_go && self.decision.sweeps.is_none() {
            let gated = self.home.runs_once || self.home.is_exclusive() || self.view.assembly.is_some();
            self.decision.steps.push(Step::Create { name, gated });
        }
    }

    fn run_once(&mut self) {
        let current = if self.record.is_some() { self.recorded() } else { self.own.pods.first().copied() };
        // An impostor was made from a stale store after the real pod was recorded. It is gated, so it has not run.
        let impostors = self
            .own
            .pods
            .iter()
            .filter(|pod| current.is_none_or(|current| current.uid() != pod.uid()) && !pod.is_deleting());
        self.decision.steps.extend(impostors.map(|pod| delete(pod, None, "home has recorded another")));
        match current {
            Some(pod) if pod.phase.is_final() => {
                self.decision.observed = Observed::Ended(Some(pod.clone()), ending_of(pod));
            }
            Some(pod) if pod.is_deleting() => self.decision.observed = Observed::Live(pod.clone()),
            // The pod has run, yet stands as it did before it started: the peer was restored from a backup.
            Some(pod)
                if pod.node.is_none() && self.pod.status.as_ref().is_some_and(|status| status.start_time.is_some()) =>
            {
                self.decision.observed = Observed::Ended(None, Ending::Disrupted);
            }
            Some(pod) => {
                self.tend(pod, true);
                self.hand_back_if_stuck(pod);
            }
            None if was_started(self.pod) => {
                let last = self.last_seen();
                self.decision.observed = Observed::Ended(
                    last.clone(),
                    last.filter(|pod| pod.phase.is_final()).map_or(Ending::Disrupted, |pod| ending_of(&pod)),
                );
            }
            None if self.is_backing_off() => {}
            None => self.create(self.pod.metadata.name().to_owned()),
        }
    }

    fn keep_running(&mut self) {
        if let Some(failed) = self.own.pods.iter().copied().find(|pod| pod.is_at_fault) {
            let has_succeeded = failed.phase == super::Phase::Succeeded;
            return self.finish(failed, if has_succeeded { Ending::Evicted } else { Ending::Natural });
        }
        if self.has_lost_its_empty_dir() {
            return self.fail_for_lost_files();
        }
        // The ReplicaSet would replace pods without a pause.
        let unsteady = self.view.backoff.filter(|backoff| backoff.retry_at().is_some());
        let is_unsteady = unsteady.is_some_and(|backoff| !self.has_come(backoff.ends()));

        let active = self.own.pods.iter().copied().filter(|pod| pod.is_active());
        let current = active.min_by_key(|pod| (pod.gated, Some(pod.uid()) != self.record, pod.name.clone()));
        let broken = self
            .own
            .replica_set
            .is_some_and(|replica_set| (replica_set.refused || replica_set.scaled) && !replica_set.meta.deleting);
        // The ReplicaSet removes its own surplus, and nobody removes finished pods.
        for pod in self
            .own
            .pods
            .iter()
            .filter(|pod| !pod.is_deleting() && current.is_none_or(|current| current.uid() != pod.uid()))
        {
            if pod.phase.is_final() || !pod.owned {
                self.decision.steps.push(delete(pod, None, "it has finished, or is surplus"));
            }
        }
        let Some(current) = current else {
            self.decision.observed =
                if was_started(self.pod) { Observed::Between(self.last_seen()) } else { Observed::Nothing };
            self.decision.awaits_replacement = self.own.replica_set.is_some() && !broken;
            if broken {
                // A ReplicaSet that is refused backs off for minutes and tells us little, so we make the pod ourselves.
                self.decision.steps.push(Step::DeleteReplicaSet { why: "it is refused its pod, or was scaled" });
            } else if is_unsteady && self.own.replica_set.is_some() {
                self.gate_replica_set();
            } else if self.own.replica_set.is_none() && self.is_alone(None) && !self.is_backing_off() {
                let name = self.pod.metadata.name();
                let taken_by = self.own.pods.iter().find(|pod| *pod.name == *name);
                self.create(taken_by.map_or_else(
                    || name.to_owned(),
                    |pod| format!("{}-{}", name_prefix(name), &names::digest_bytes(pod.uid().as_bytes())[..5]),
                ));
            }
            return;
        };
        if current.gated && (!self.is_alone(Some(current)) || self.is_backing_off()) {
            self.decision.observed = Observed::Between(self.last_seen());
            return;
        }
        self.tend(current, self.home.is_exclusive());
        let gated = self.home.is_exclusive() || !current.owned || is_unsteady;
        match self.own.replica_set {
            _ if current.gated => {}
            None if self.view.replica_set.is_none() => self.decision.steps.push(Step::CreateReplicaSet),
            Some(replica_set) if !replica_set.meta.deleting => {
                self.decision.steps.push(Step::UpdateReplicaSet { gated });
            }
            _ => {}
        }
        self.hand_back_if_stuck(current);
    }

    /// A restart keeps a pod's emptyDir, so a replacement without it must not pass for one. A pod without a controller
    /// would have no successor, and is better replaced than lost.
    fn has_lost_its_empty_dir(&self) -> bool {
        let mut volumes = self.pod.spec.iter().flat_map(|spec| &spec.volumes).flatten();
        self.home.controller.is_some()
            && self.record.is_some()
            && self.recorded().is_none_or(|pod| !pod.is_active())
            && volumes.any(|volume| volume.empty_dir.is_some())
            && has_run(self.pod)
    }

    /// Ends the home pod, so that its controller makes one with a new UID.
    fn fail_for_lost_files(&mut self) {
        self.gate_replica_set();
        let replacements = self.own.pods.iter().filter(|pod| pod.is_active() && !pod.gated);
        self.decision.steps.extend(replacements.map(|pod| delete(pod, None, "it lacks its predecessor's emptyDir")));
        self.decision.observed = if self.is_alone(None) {
            Observed::Ended(self.last_seen(), Ending::Disrupted)
        } else {
            Observed::Between(self.last_seen())
        };
    }

    fn hand_back_if_stuck(&mut self, pod: &ForeignPod) {
        let since =
            pod.unschedulable.as_ref().map(|refusal| refusal.0).or(pod.is_queued.then_some(Timestamp::UNIX_EPOCH));
        if since.is_some_and(|since| self.has_waited_too_long(since)) {
            self.decision.steps.push(Step::HandBack);
        }
    }

    /// Since when the pod has waited on the peer, by home's own times, which the peer cannot put back.
    fn waiting_since(&self) -> Timestamp {
        let at_home = ["PodScheduled", "Ready"]
            .map(|kind| Some(super::condition(self.pod, kind)?.last_transition_time.as_ref()?.0));
        at_home.into_iter().flatten().fold(created(self.pod), Timestamp::max)
    }

    fn note_wait(&mut self, reason: Reason, message: &str) {
        if self.has_passed(self.waiting_since(), ROUTINE_WAIT) {
            self.decision.blocker = Some(Cause::new(reason, message));
        }
    }

    fn awaits_its_group(&mut self) -> bool {
        let Some(assembly) = self.view.assembly else { return false };
        let awaits = !assembly.lacks_only_unbound || !self.has_passed(self.waiting_since(), ASSEMBLY_TIMEOUT);
        if awaits {
            self.note_wait(
                Reason::GroupIncomplete,
                "The pod is held on the peer until the other members of its group are there too.",
            );
        }
        awaits
    }

    /// Whether no other copy can be running, or that does not matter.
    fn is_alone(&mut self, but: Option<&Arc<ForeignPod>>) -> bool {
        let others =
            self.own.pods.iter().any(|pod| but.is_none_or(|but| but.uid() != pod.uid()) && pod.may_be_running());
        !(others && self.home.is_exclusive()) && self.has_outlasted_forced_deletion()
    }

    /// A forced deletion on the peer removes the object first, and the kubelet then takes its time.
    fn has_outlasted_forced_deletion(&mut self) -> bool {
        let grace =
            self.pod.spec.as_ref().and_then(|spec| spec.termination_grace_period_seconds).unwrap_or(DEFAULT_GRACE);
        let (since, grace) = match self.departed() {
            _ if !self.home.is_exclusive() => return true,
            Some(departed) if departed.may_run => (departed.at, departed.pod.own_grace.max(grace)),
            // Nobody saw the recorded pod go, as after a restart, so it may have been forced at the last moment.
            None if self.record.is_some() && self.recorded().is_none() => (self.view.watched_since, grace),
            _ => return true,
        };
        self.has_passed(since, SignedDuration::from_secs(grace.saturating_add(KILL_ALLOWANCE)))
    }

    fn tend(&mut self, pod: &Arc<ForeignPod>, record_first: bool) {
        self.decision.observed = Observed::Live(pod.clone());
        self.decision.blocker = pod.unschedulable.as_ref().map(|refusal| {
            Cause::new(Reason::ForeignUnschedulable, format!("The peer cannot schedule the pod: {}", refusal.1))
        });
        if pod.is_queued {
            self.note_wait(Reason::ForeignQueued, "The pod waits for the peer's queue to admit it.");
        }
        if pod.gated && !self.awaits_its_group() && (!record_first || Some(pod.uid()) == self.record) {
            self.decision.steps.push(Step::Release { name: pod.name.to_string(), uid: pod.uid().to_owned() });
        } else {
            self.decision.steps.push(Step::Edit);
        }
        for (dependency, PodObjects { is_needed, .. }) in self.view.dependencies.iter().enumerate() {
            let object = self.own.objects[dependency];
            let renew_at = object.and_then(|(_, object)| object.ownership.as_ref()?.renew_at);
            if !is_needed {
                self.decision
                    .steps
                    .extend(object.map(|object| clean_up(dependency, object, "its pod no longer needs it")));
            } else if renew_at.is_none_or(|moment| self.has_come(moment)) {
                self.decision.steps.push(Step::Renew { dependency });
            }
        }
    }

    /// Whether to hand the pod back. Only one that we placed has anywhere else to go.
    fn has_waited_too_long(&mut self, abroad_since: Timestamp) -> bool {
        let has_successor = self.home.is_replaceable() || self.home.controller_kind() == Some("Job");
        let movable = has_successor && was_offered(self.pod) && !self.home.ready;
        let since = abroad_since.max(self.waiting_since());
        self.view.hand_back_after.is_some_and(|timeout| movable && self.has_passed(since, timeout))
    }
}

/// Whether home has seen any of the pod's containers run.
fn has_run(pod: &Pod) -> bool {
    let lists = pod.status.iter().flat_map(|status| [&status.init_container_statuses, &status.container_statuses]);
    let mut states = lists.flatten().flatten().flat_map(|status| [&status.state, &status.last_state]).flatten();
    states.any(|state| state.running.is_some() || state.terminated.is_some())
}

/// A pod that exits cleanly on the peer's SIGTERM has not finished its work.
fn ending_of(foreign: &ForeignPod) -> Ending {
    let pod = foreign.object.open();

    let statuses = pod.status.iter().flat_map(|status| {
        status.container_statuses.iter().flatten().chain(status.init_container_statuses.iter().flatten())
    });
    let finished = statuses
        .filter_map(|status| Some(status.state.as_ref()?.terminated.as_ref()?.finished_at.as_ref()?.0.as_second()))
        .max();
    let cut_short = foreign.asked_to_go.is_some_and(|asked| finished.is_none_or(|finished| finished >= asked));
    if cut_short || (foreign.phase == super::Phase::Failed && super::holds(&pod, "DisruptionTarget")) {
        Ending::Disrupted
    } else {
        Ending::Natural
    }
}
