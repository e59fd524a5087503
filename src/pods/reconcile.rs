//! One pass over one pod name: gather, decide, act on the peer, then write the status at home.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::Pods;
use super::execute::Executor;
use super::plan::foreign::name_prefix;
use super::plan::home::HomePod;
use super::plan::lifecycle::{self, Decision, Ending, Observed, Permit, Step, View};
use super::plan::record::{Record, was_started};
use super::plan::{scheduling, status};
use crate::api::condition::Cause;
use crate::cluster::bindings::Binding;
use crate::k8s::error::Absence;
use crate::k8s::events::Notice;
use crate::k8s::object::{Key, uid_of};
use crate::k8s::{Error, RequeueAfter, kind};
use crate::namespaces::plan::lifecycle::State;
use crate::namespaces::plan::{Admission, Offloaded};
use crate::{namespaces, tokens};

const DEFAULT_HAND_BACK: i64 = 300;
/// For when the API has contradicted a cache, which will soon catch up.
const SOON: Duration = Duration::from_secs(1);

impl Pods {
    pub(super) async fn reconcile(&self, key: Key) -> Result<RequeueAfter, Error> {
        let peer = &self.peer;
        let Some(health) = peer.health() else { return Ok(None) };
        let (summary, binding) = (peer.home_pods.get(&key), peer.binding(&key.namespace));
        let state = self.state(&key, binding.as_ref());
        // After a restart that is nearly every pod. Each is resynced when its binding opens.
        if health.is_ok()
            && state == State::Syncing(None)
            && summary.as_ref().is_some_and(|home| home.ready && !home.is_deleting())
        {
            return Ok(None);
        }
        let opened = summary.as_ref().map(|home| home.object.open());
        let home = summary.as_deref().zip(opened.as_ref());
        match (&state, health) {
            (State::Lost(_), _) => {}
            (_, Err(down)) => {
                return self.while_unseen(&key, home, Some(Cause::new("PeerUnavailable", down.message))).await;
            }
            (State::Syncing(why), _) => return self.while_unseen(&key, home, why.clone()).await,
            _ => {}
        }
        let admission =
            binding.as_ref().map_or_else(|| peer.admission(&key.namespace), |binding| binding.admission.clone());
        let mut decision = self.decide(&key, home, &state, &admission);
        if !decision.steps.contains(&Step::CreateReplicaSet) {
            self.adoption.leave(&key);
        }
        let mut executor = Executor::new(self, &key, home, binding.as_ref());
        // Eviction comes before any call to the peer, which could otherwise put it off for ever.
        if decision.steps.pop_if(|last| *last == Step::Evict).is_some() {
            self.evict(&key, home, &mut executor).await?;
        }
        if let Some(live) = self.presumed_lost(&key, &decision, opened.as_ref(), binding.as_ref()).await? {
            let restored = executor.restore_pod(&live).await;
            if let Some(why) = executor.blocker {
                self.while_unseen(&key, home, Some(why)).await?;
            }
            return restored.map(|()| executor.requeue_after.or(Some(SOON)));
        }
        if !self.is_confirmed(&key, &decision).await? {
            return Ok(Some(SOON));
        }

        let acted = executor.run(&decision.steps).await;
        let (blocker, requeue_after) = (executor.blocker.or(decision.blocker), executor.requeue_after);
        // If the peer did not answer, nothing is known about what hinders the pod.
        if let Some(home) =
            home.filter(|_| acted.is_ok() || blocker.is_some() || !matches!(decision.observed, Observed::Nothing))
        {
            self.report(&key, home, &decision.observed, blocker.as_ref(), decision.finished && acted.is_ok()).await?;
        }
        self.forget_departed(&key, home.map(|(home, _)| home), &decision.observed);
        acted?;
        if let Admission::Granted(Offloaded { outage_tolerance: Some(seconds), .. }) = admission {
            self.lengthen_tolerations(&key, seconds).await?;
        }
        let timer =
            decision.wake_at.map(|moment| moment.duration_since(Timestamp::now()).try_into().unwrap_or(Duration::ZERO));
        Ok(timer.into_iter().chain(requeue_after).min())
    }

    /// The pod that was live when this pass began may have departed since, and that must be remembered.
    fn forget_departed(&self, key: &Key, home: Option<&HomePod>, observed: &Observed) {
        let mut departed = self.departed.lock();
        let is_succeeded = |old: &lifecycle::Departed| matches!(observed, Observed::Live(pod) if !pod.gated && pod.is_active() && pod.uid() != old.pod.uid());
        if home.is_none_or(|home| home.phase.is_final()) || departed.get(key).is_some_and(is_succeeded) {
            departed.remove(key);
        }
    }

    async fn lengthen_tolerations(&self, key: &Key, seconds: i64) -> Result<(), Error> {
        let Some(home) = self.peer.home_pods.get(key).filter(|home| !home.is_deleting() && !home.phase.is_final())
        else {
            return Ok(());
        };
        let Some(tolerations) = home.object.open().spec.and_then(|spec| scheduling::outlasting(&spec, seconds)) else {
            return Ok(());
        };
        let patch = json!({"metadata": {"resourceVersion": home.object.meta.version.to_string()}, "spec": {"tolerations": tolerations}});
        let written = self.peer.home_api.of(kind::PODS, &key.namespace).merge(&key.name, None, &patch).await.found()?;
        written.into_iter().for_each(|written| self.peer.home_pods.note(&home.node, key.clone(), written));
        Ok(())
    }

    /// The namespace's state, as it holds for this pod.
    fn state(&self, key: &Key, binding: Option<&Binding>) -> State {
        let (peer, problems) = (&self.peer, &self.peer.informers.problems);
        let may_be_own =
            |foreign: &Key| foreign.namespace == key.namespace && foreign.name.starts_with(name_prefix(&key.name));
        let unreadable =
            || [kind::PODS, kind::REPLICA_SETS].into_iter().find_map(|kind| problems.unreadable(kind, may_be_own));
        match binding.map(|binding| binding.state().clone()).or_else(|| peer.bindings.state(&key.namespace)) {
            Some(_) if let Some(why) = unreadable() => State::Syncing(Some(why)),
            Some(state) if binding.is_some() || matches!(state, State::Lost(_) | State::Syncing(Some(_))) => state,
            None if !peer.home.is_offloaded(&key.namespace) => {
                State::Lost(namespaces::plan::not_offloaded(&key.namespace))
            }
            // No binding opens while the peer's nodes or namespaces cannot be listed.
            _ => State::Syncing(problems.stale_everywhere()),
        }
    }

    fn is_retired(&self, home: &HomePod) -> bool {
        self.peer.node_spec(&home.node).is_none_or(|node_spec| node_spec.retired)
    }

    fn decide(&self, key: &Key, home: Option<(&HomePod, &Pod)>, state: &State, admission: &Admission) -> Decision {
        let (peer, spec) = (&self.peer, self.peer.spec());
        let retired = home.is_some_and(|(home, _)| self.is_retired(home));
        let (obstacle, retirement) = (
            home.and_then(|(home, _)| home.obstacle(spec)),
            retired.then(|| Cause::new("NodeRetired", "The virtual node is being removed.")),
        );
        let permit = match obstacle.as_ref().or(state.why_inactive()).or(retirement.as_ref()) {
            None => Permit::All,
            Some(why) if obstacle.is_none() && state.may_update() => Permit::Upkeep(why),
            Some(why) => Permit::Nothing(why),
        };
        let secrets = peer.ours.secrets.under(&key.namespace, &tokens::plan::secret_prefix(&key.name));
        let departed = self.departed.lock().get(key).cloned();
        let timeout = spec.hand_back_after_seconds.unwrap_or(DEFAULT_HAND_BACK);
        lifecycle::decide(&View {
            home,
            foreign: &peer.ours.pods_of(key),
            replica_set: peer.ours.replica_sets.get(key).as_deref(),
            token_secrets: &secrets.into_iter().map(|(key, secret)| (key.name, secret)).collect::<Vec<_>>(),
            departed: departed.as_ref(),
            needs_tokens: home.is_some_and(|(_, pod)| !tokens::plan::wanted(pod, spec).is_empty()),
            watched_since: peer.bindings.watched_since(&key.namespace),
            permit,
            draining: retired || matches!(admission, Admission::Refused(_)),
            unoffloaded: peer.home.unoffloaded_at(&key.namespace),
            hand_back_after: (timeout > 0).then(|| SignedDuration::from_secs(timeout)),
            now: Timestamp::now(),
        })
    }

    /// The recorded foreign pod, if the decision takes it for lost although it exists. It may have lost our labels.
    async fn presumed_lost(
        &self,
        key: &Key,
        decision: &Decision,
        pod: Option<&Pod>,
        binding: Option<&Binding>,
    ) -> Result<Option<Value>, Error> {
        let keeper = binding.filter(|_| decision.presumes_lost).and_then(|binding| binding.keeper(kind::PODS));
        let Some((pods, record)) = keeper.zip(pod.and_then(Record::of)) else { return Ok(None) };
        let live = pods.metadata(record.name.as_ref().unwrap_or(&key.name)).await?;
        Ok(live.filter(|live| uid_of(live) == record.uid))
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
        let live = self.peer.home_api.of(kind::PODS, &key.namespace).metadata(&key.name).await?;
        Ok(live.is_none_or(|live| uid_of(&live) != source))
    }

    /// Whether an unfinished home pod has recorded this foreign pod.
    fn is_recorded(&self, key: &Key, name: &str, uid: &str) -> bool {
        let pods = self.peer.home_pods.under(&key.namespace, "");
        let mut candidates =
            pods.iter().filter(|(key, home)| name.starts_with(name_prefix(&key.name)) && !home.phase.is_final());
        candidates.any(|(_, home)| Record::of(&home.object.open()).is_some_and(|record| record.uid == uid))
    }

    async fn evict(&self, key: &Key, home: Option<(&HomePod, &Pod)>, executor: &mut Executor<'_>) -> Result<(), Error> {
        if home.is_some_and(|(home, _)| self.is_retired(home)) || self.peer.confirms_refusal(&key.namespace).await? {
            return executor.run(&[Step::Evict]).await;
        }
        executor.requeue_after = Some(SOON);
        Ok(())
    }

    /// While we cannot see the foreign pod, only one that never got there can be let go. A reason means that this lasts.
    async fn while_unseen(
        &self,
        key: &Key,
        home: Option<(&HomePod, &Pod)>,
        why: Option<Cause>,
    ) -> Result<RequeueAfter, Error> {
        let (peer, Some((summary, pod))) = (&self.peer, home) else { return Ok(None) };
        let mut executor = Executor::new(self, key, home, None);
        if matches!(peer.admission(&key.namespace), Admission::Refused(_))
            && !summary.phase.is_final()
            && !summary.is_deleting()
            && lifecycle::must_leave(summary, pod, peer.home.unoffloaded_at(&key.namespace))
        {
            self.evict(key, home, &mut executor).await?;
        }
        let has_ended = summary.runs_once && summary.phase.is_final();
        if was_started(pod) && !(has_ended && summary.is_deleting()) {
            if why.is_some() {
                self.report(key, (summary, pod), &Observed::Silence, why.as_ref().filter(|_| peer.is_up()), false)
                    .await?;
            }
        } else if summary.is_deleting() {
            self.report(key, (summary, pod), &Observed::Ended(None, Ending::Natural), None, true).await?;
        } else if let Some(why) = summary.obstacle(peer.spec()).or(why) {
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
        let (peer, pods) = (&self.peer, self.peer.home_api.of(kind::PODS, &key.namespace));
        let reported = status::report(pod, observed, blocker, &peer.addressing(), Timestamp::now());
        if reported != *pod {
            blocker
                .into_iter()
                .for_each(|cause| peer.recorder.record(Notice::warning(kind::PODS, key, home.uid(), cause)));
            if let Some(written) = pods.change(Some("status"), &json!(pod), &json!(reported)).await.found()?.flatten() {
                peer.home_pods.note(&home.node, key.clone(), written);
            }
        }
        // With no grace left, only someone's finalizer keeps the pod.
        if finished && pod.metadata.deletion_grace_period_seconds != Some(0) {
            pods.delete(&key.name, home.uid(), Some(0)).await?;
        }
        Ok(())
    }
}
