//! One pass over one pod name: gather, decide, act on the peer, then write the status at home.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::execute::Executor;
use super::plan::foreign::name_prefix;
use super::plan::home::HomePod;
use super::plan::lifecycle::{self, Decision, Ending, Observed, Permit, Step, View};
use super::plan::outage::{self, Tolerance};
use super::plan::record::{Record, was_started};
use super::plan::{addresses, status};
use super::{Context, Controller};
use crate::api::condition::{self, Cause};
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, keys};
use crate::cluster::Config;
use crate::k8s::error::Absence;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::problems::Problem;
use crate::k8s::{Error, RequeueAfter};
use crate::namespaces;
use crate::namespaces::bindings::Binding;
use crate::namespaces::plan::Eligibility;
use crate::namespaces::plan::lifecycle::State;
use crate::network::plan::Addressing;
use crate::ownership::plan::is_owned_by;
use crate::pods::dependency::PerPod;
use crate::pods::plan::lifecycle::PodObjects;

/// For when the API has contradicted a cache, which will soon catch up.
const SOON: Duration = Duration::from_secs(1);

impl Controller {
    pub(super) async fn reconcile(&self, key: Key) -> Result<RequeueAfter, Error> {
        let (Context { peer, home_pods, bindings, .. }, config) = (&self.cx, &*self.cx.peer.config());
        let Some(health) = peer.health() else { return Ok(None) };
        let (summary, binding) = (home_pods.get(&key), bindings.get(&key.namespace));
        self.cx.foreign.expect_pods(&key.namespace);
        let state = self.state(&key, binding.as_ref());
        // After a restart nearly every pod is Ready in a namespace that is still syncing. Each is resynced when its binding opens.
        if health.is_ok()
            && state == State::Syncing(None)
            && summary.as_ref().is_some_and(|home| home.ready && !home.is_deleting())
        {
            return Ok(None);
        }
        let opened = summary.as_ref().map(|home| home.object.open());
        let home = summary.as_deref().zip(opened.as_ref());
        // The tolerations come before anything starts. The write brings the pod round again.
        if self.set_tolerations(&key, home).await? {
            return Ok(None);
        }
        match (&state, health) {
            (State::Lost(_), _) => {}
            (_, Err(down)) => return self.while_silent(config, &key, home, down).await,
            (State::Syncing(why), _) => return self.while_unseen(config, &key, home, why.clone()).await,
            _ => {}
        }
        let eligibility = binding
            .as_ref()
            .map_or_else(|| bindings.eligibility(&key.namespace), |binding| binding.eligibility.clone());
        let mut decision = self.decide(config, &key, home, &state, &eligibility);
        if !decision.steps.contains(&Step::CreateReplicaSet) {
            self.adoption.leave(&key);
        }
        let mut executor = Executor::new(self, config, &key, home, binding.as_ref());
        // Eviction comes before any call to the peer, which could otherwise put it off for ever.
        if decision.steps.pop_if(|last| *last == Step::Evict).is_some() {
            self.evict(config, &key, home, &mut executor).await?;
        }
        if let Some(live) = self.presumed_lost(&key, &decision, opened.as_ref(), binding.as_ref()).await? {
            let restored = executor.restore_pod(&live).await;
            if let Some(why) = executor.blocker {
                self.while_unseen(config, &key, home, Some(why)).await?;
            }
            return restored.map(|()| executor.requeue_after.or(Some(SOON)));
        }
        if !self.is_confirmed(&key, &decision).await? {
            return Ok(Some(SOON));
        }

        let acted = executor.run(&decision.steps).await;
        let blocker = executor.blocker.or(decision.blocker).or(executor.refused_resize);
        let requeue_after = executor.requeue_after;
        // An edit has just raised the foreign pod's generation, which its kubelet has yet to observe.
        if let Observed::Live(seen) = &mut decision.observed
            && let Some(edited) = self.cx.foreign.pods.get(&Key::new(&key.namespace, &*seen.name))
            && edited.uid() == seen.uid()
            && edited.is_active()
        {
            *seen = edited;
        }
        // If the peer did not answer, nothing is known about what hinders the pod.
        if let Some(home) =
            home.filter(|_| acted.is_ok() || blocker.is_some() || !matches!(decision.observed, Observed::Nothing))
        {
            self.report(&key, home, &decision.observed, blocker.as_ref(), decision.finished && acted.is_ok()).await?;
        }
        self.forget_departed(&key, home.map(|(home, _)| home), &decision.observed);
        acted?;
        let timer =
            decision.wake_at.map(|moment| moment.duration_since(Timestamp::now()).try_into().unwrap_or(Duration::ZERO));
        Ok(timer.into_iter().chain(requeue_after).min())
    }

    /// The pod that was live when this pass began may have departed since, and that must be remembered.
    fn forget_departed(&self, key: &Key, home: Option<&HomePod>, observed: &Observed) {
        if home.is_none_or(|home| home.phase.is_final()) {
            self.backoffs.lock().remove(key);
            self.cx.scale_ups.forget(key);
        }
        let mut departed = self.departed.lock();
        let is_succeeded = |old: &lifecycle::Departed| matches!(observed, Observed::Live(pod) if !pod.gated && pod.is_active() && pod.uid() != old.pod.uid());
        if home.is_none_or(|home| home.phase.is_final()) || departed.get(key).is_some_and(is_succeeded) {
            departed.remove(key);
        }
    }

    fn tolerance(&self, key: &Key, home: &HomePod, pod: &Pod) -> Tolerance {
        let offloading = self.cx.home.offloading(&key.namespace);
        outage::tolerance(home, pod, offloading.and_then(|offloading| offloading.spec.outage_tolerance_seconds))
    }

    /// Tells whether the pod was changed.
    async fn set_tolerations(&self, key: &Key, home: Option<(&HomePod, &Pod)>) -> Result<bool, Error> {
        let Some((home, pod)) = home.filter(|(home, _)| !home.is_ending() && home.lasting_obstacle().is_none()) else {
            return Ok(false);
        };
        let patch = outage::toleration_patch(pod, self.tolerance(key, home, pod));
        let Some(patch) = patch.filter(|_| self.cx.home.offloading(&key.namespace).is_some()) else { return Ok(false) };
        match self.cx.home_api.namespaced::<Pod>(&key.namespace).merge(&key.name, None, patch).await.found() {
            Err(error) if error.is_refusal() => {
                let message =
                    format!("Home refused the tolerations with which the pod outlasts an outage: {}", error.failure);
                self.cx.recorder.record(Cause::new(Reason::PlacementRefused, message).about::<Pod>(key, home.uid()));
                Ok(false)
            }
            written => {
                let written = written?;
                // An admission webhook may have undone the change.
                let is_changed = written.as_ref().is_none_or(|new| new.metadata.version() != home.object.meta.version);
                self.cx.home_pods.note(&home.node, written);
                Ok(is_changed)
            }
        }
    }

    /// While the peer cannot be seen, a pod waits until its tolerance ends, and then fails so that its controller acts.
    async fn while_silent(
        &self,
        config: &Config,
        key: &Key,
        home: Option<(&HomePod, &Pod)>,
        down: Cause,
    ) -> Result<RequeueAfter, Error> {
        let Some((summary, pod)) = home else { return Ok(None) };
        let peer = &self.cx.peer;
        let now = Timestamp::now();
        let tolerance = self.tolerance(key, summary, pod);
        let deadline = tolerance.deadline(silent_since(&peer.latest()).unwrap_or(now));
        let deadline = deadline.filter(|_| !summary.phase.is_final() && summary.lasting_obstacle().is_none());
        if deadline.is_some_and(|deadline| deadline <= now) {
            // A ReplicaSet never removes a failed pod.
            let is_spent = summary.is_deleting() || summary.is_replaceable();
            let ended = Observed::Ended(None, Ending::GivenUp);
            self.report(key, (summary, pod), &ended, Some(&outage::given_up(&peer.name)), is_spent).await?;
            return Ok(None);
        }
        let why = if was_started(pod) {
            outage::waiting(&peer.name, tolerance)
        } else {
            Cause::new(Reason::PeerUnavailable, down.message)
        };
        let retry = self.while_unseen(config, key, home, Some(why)).await?;
        let timer = deadline.map(|deadline| deadline.duration_since(now).unsigned_abs());
        Ok(timer.into_iter().chain(retry).min())
    }

    /// The namespace's state, as it holds for this pod.
    fn state(&self, key: &Key, binding: Option<&Binding>) -> State {
        let Context { home, bindings, peer_problems: problems, .. } = &self.cx;
        let may_be_own =
            |foreign: &Key| foreign.namespace == key.namespace && foreign.name.starts_with(name_prefix(&key.name));
        let is_workload = |problem: &Problem| problem.is_of::<Pod>() || problem.is_of::<ReplicaSet>();
        let unreadable =
            || problems.find(|problem| is_workload(problem) && problem.unreadable_key().is_some_and(may_be_own));
        match binding.map(|binding| binding.state().clone()).or_else(|| bindings.state(&key.namespace)) {
            Some(_) if let Some(why) = unreadable() => State::Syncing(Some(why)),
            Some(state) if binding.is_some() || matches!(state, State::Lost(_) | State::Syncing(Some(_))) => state,
            None if !home.is_offloaded(&key.namespace) => State::Lost(namespaces::plan::not_offloaded(&key.namespace)),
            // No binding opens while the peer's nodes or namespaces cannot be listed.
            _ => State::Syncing(problems.stale_everywhere()),
        }
    }

    fn decide(
        &self,
        config: &Config,
        key: &Key,
        home: Option<(&HomePod, &Pod)>,
        state: &State,
        eligibility: &Eligibility,
    ) -> Decision {
        let (Context { foreign, bindings, dependencies, .. }, spec) = (&self.cx, config.spec());
        let retired = home.is_some_and(|(home, _)| is_retired(config, home));
        let (obstacle, retirement) = (
            home.and_then(|(home, _)| home.obstacle(spec)),
            retired.then(|| Cause::new(Reason::NodeRetired, "The virtual node is being removed.")),
        );
        let permit = match obstacle.as_ref().or(state.why_inactive()).or(retirement.as_ref()) {
            None => Permit::All,
            Some(why) if obstacle.is_none() && state.may_update() => Permit::Upkeep(why),
            Some(why) => Permit::Nothing(why),
        };
        let objects_of = |per_pod: PerPod| PodObjects {
            is_needed: home.is_some_and(|(_, pod)| (per_pod.is_needed)(pod, spec)),
            objects: per_pod
                .store
                .under(&key.namespace, &(per_pod.prefix)(&key.name))
                .into_iter()
                .map(|(key, object)| (key.name, object.meta.clone()))
                .collect(),
        };
        let objects: Vec<_> =
            dependencies.iter().map(|dependency| dependency.per_pod().map(objects_of).unwrap_or_default()).collect();
        let departed = self.departed.lock().get(key).cloned();
        let backoff = self.backoffs.lock().get(key).cloned();
        let backoff = backoff
            .filter(|(source, _)| home.is_some_and(|(home, _)| home.uid() == &**source))
            .map(|(_, backoff)| backoff);
        let scale_up = home.and_then(|(home, _)| self.cx.scale_ups.of(key, home.uid()));
        lifecycle::decide(&View {
            home,
            foreign: &foreign.pods_of(key),
            replica_set: foreign.replica_sets.get(key).as_deref(),
            dependencies: &objects,
            departed: departed.as_ref(),
            backoff,
            watched_since: bindings.watched_since(&key.namespace),
            permit,
            draining: retired || matches!(eligibility, Eligibility::Refused(_)),
            unoffloaded: self.cx.home.unoffloaded_at(&key.namespace),
            assembly: home
                .filter(|(_, pod)| pod.status.as_ref().is_none_or(|status| status.start_time.is_none()))
                .and_then(|(home, _)| self.assembly(key, home)),
            hand_back_after: super::plan::hand_back::timeout(spec, scale_up)
                .filter(|_| !home.is_some_and(|(home, _)| self.is_tied_here(key, home))),
            now: Timestamp::now(),
        })
    }

    /// Whether the pod's successor could only come back to this peer, for its data.
    fn is_tied_here(&self, key: &Key, home: &HomePod) -> bool {
        home.claims().any(|claim| {
            self.cx
                .home
                .locate_claim(&Key::new(&key.namespace, claim))
                .is_none_or(|(location, _)| !location.is_portable())
        })
    }

    /// A foreign pod that the decision takes for lost although it exists. It may have lost our labels.
    async fn presumed_lost(
        &self,
        key: &Key,
        decision: &Decision,
        pod: Option<&Pod>,
        binding: Option<&Binding>,
    ) -> Result<Option<ObjectMeta>, Error> {
        let Some((binding, pod)) = binding.zip(pod).filter(|_| decision.presumes_lost || decision.awaits_replacement)
        else {
            return Ok(None);
        };
        let Some(pods) = binding.of::<Pod>().updater() else { return Ok(None) };
        if let Some(record) = Record::of(pod).filter(|_| decision.presumes_lost)
            && let Some(live) = pods.metadata(record.name.as_ref().unwrap_or(&key.name)).await?
            && live.uid() == record.uid
        {
            return Ok(Some(live));
        }
        if !decision.awaits_replacement {
            return Ok(None);
        }
        // The ReplicaSet selects by this label alone, so it does not replace a pod that has lost another.
        let selected = pods.labels(&format!("{}={}", keys::SOURCE_UID, pod.metadata.uid())).list_metadata().await?;
        Ok(selected.into_iter().find(|live| !live.is_deleting() && !is_owned_by(live, &binding.owner.labels())))
    }

    /// What cannot be undone is not done on a cache's word that something is gone.
    async fn is_confirmed(&self, key: &Key, decision: &Decision) -> Result<bool, Error> {
        let Some(source) = decision.sweeps.as_ref().filter(|_| !decision.steps.is_empty()) else { return Ok(true) };
        // Whose a foreign pod is comes from its labels, so home's records have the last word.
        if decision
            .steps
            .iter()
            .any(|step| matches!(step, Step::DeletePod { name, uid, .. } if self.is_recorded(key, name, uid)))
        {
            return Ok(false);
        }
        let live = self.cx.home_api.namespaced::<Pod>(&key.namespace).metadata(&key.name).await?;
        Ok(live.is_none_or(|live| live.uid() != source))
    }

    /// Whether an unfinished home pod has recorded this foreign pod.
    fn is_recorded(&self, key: &Key, name: &str, uid: &str) -> bool {
        let pods = self.cx.home_pods.under(&key.namespace, "");
        let mut candidates =
            pods.iter().filter(|(key, home)| name.starts_with(name_prefix(&key.name)) && !home.phase.is_final());
        candidates.any(|(_, home)| Record::of(&home.object.open()).is_some_and(|record| record.uid == uid))
    }

    async fn evict(
        &self,
        config: &Config,
        key: &Key,
        home: Option<(&HomePod, &Pod)>,
        executor: &mut Executor<'_>,
    ) -> Result<(), Error> {
        let (Some((home, _)), bindings) = (home, &self.cx.bindings) else { return Ok(()) };
        match bindings.eligibility(&key.namespace) {
            Eligibility::Refused(why) if bindings.confirms_refusal(&key.namespace).await? => {
                executor.evict(home, why.reason).await?;
            }
            _ if is_retired(config, home) => executor.evict(home, Reason::NodeRetired).await?,
            _ => executor.requeue_after = Some(SOON),
        }
        Ok(())
    }

    /// While we cannot see the foreign pod, only one that never got there can be let go. A reason means that this lasts.
    async fn while_unseen(
        &self,
        config: &Config,
        key: &Key,
        home: Option<(&HomePod, &Pod)>,
        why: Option<Cause>,
    ) -> Result<RequeueAfter, Error> {
        let Some((summary, pod)) = home else { return Ok(None) };
        let mut executor = Executor::new(self, config, key, home, None);
        if matches!(self.cx.bindings.eligibility(&key.namespace), Eligibility::Refused(_))
            && !summary.phase.is_final()
            && !summary.is_deleting()
            && lifecycle::must_leave(summary, pod, self.cx.home.unoffloaded_at(&key.namespace))
        {
            self.evict(config, key, home, &mut executor).await?;
        }
        let is_given_up =
            pod.status.iter().flat_map(|status| &status.reason).any(|own| *own == Reason::OutageOutlasted);
        let has_ended = summary.phase.is_final() && (summary.runs_once || is_given_up);
        if was_started(pod) && !(has_ended && summary.is_deleting()) {
            if why.is_some() {
                self.report(key, (summary, pod), &Observed::Silence, why.as_ref(), false).await?;
            }
        } else if summary.is_deleting() {
            self.report(key, (summary, pod), &Observed::Ended(None, Ending::Natural), None, true).await?;
        } else if let Some(why) = summary.obstacle(config.spec()).or(why) {
            self.report(key, (summary, pod), &Observed::Nothing, Some(&why), false).await?;
        }
        Ok(executor.requeue_after)
    }

    async fn report(
        &self,
        key: &Key,
        (home, pod): (&HomePod, &Pod),
        observed: &Observed,
        blocker: Option<&Cause>,
        finished: bool,
    ) -> Result<(), Error> {
        let (peer, pods) = (&self.cx.peer, self.cx.home_api.namespaced::<Pod>(&key.namespace));
        let mut reported = status::report(pod, observed, blocker, &peer.addressing(), Timestamp::now());
        // A peer must not point home's Services at home's own nodes or Services.
        let known = addresses(pod);
        if addresses(&reported)
            .into_iter()
            .any(|address| !known.contains(&address) && self.cx.home.has_address(address))
        {
            reported = status::report(pod, observed, blocker, &Addressing::default(), Timestamp::now());
        }
        if reported != *pod {
            if let Some(cause) = blocker {
                self.cx.recorder.record(cause.about::<Pod>(key, home.uid()));
            }
            if let Some(loss) = status::lost_logs(pod, &reported) {
                self.cx.recorder.record(loss.about::<Pod>(key, home.uid()));
            }
            // The spec is most of a pod, and is the same in both.
            let [old, new] = [pod.clone(), reported].map(|pod| Pod { spec: None, ..pod });
            self.cx.home_pods.note(&home.node, pods.change(Some("status"), &old, &new).await?);
        }
        // With no grace left, only someone's finalizer keeps the pod.
        if finished && pod.metadata.deletion_grace_period_seconds != Some(0) {
            pods.delete_within(&key.name, home.uid(), Some(0), "nothing of it is left on the peer").await?;
        }
        Ok(())
    }
}

/// Since when the peer has not been seen, as its status says. That outlasts a restart of ours.
fn silent_since(peer: &ForeignCluster) -> Option<Timestamp> {
    let connected = condition::find(&peer.status.as_ref()?.conditions, condition::CONNECTED)?;
    (connected.status == "False").then_some(connected.last_transition_time.0)
}

fn is_retired(config: &Config, home: &HomePod) -> bool {
    config.node(&home.node).is_none_or(|node| node.retired)
}
