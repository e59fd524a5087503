//! One pass over one pod name: gather, decide, act on the peer, then write the status at home.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::Pods;
use super::steps::Executor;
use crate::api::condition::Finding;
use crate::engine::error::Absence;
use crate::engine::events::Notice;
use crate::engine::{Again, Error, kind};
use crate::peer::links::{Link, Reach};
use crate::plan::metadata::Owner;
use crate::plan::namespaces;
use crate::plan::object::{Key, uid_of};
use crate::plan::pods::home::HomePod;
use crate::plan::pods::lifecycle::{self, Decision, Ending, Observed, Step, View};
use crate::plan::pods::record::{Record, was_started};
use crate::plan::pods::{scheduling, status, tokens};

const DEFAULT_HAND_BACK: i32 = 300;
/// For when the API has contradicted a cache, which will soon catch up.
const SOON: Duration = Duration::from_secs(1);

impl Pods {
    pub(super) async fn reconcile(&self, key: Key) -> Result<Again, Error> {
        let peer = &self.peer;
        let Some(health) = peer.health() else { return Ok(None) };
        let summary = peer.home_pods.get(&key);
        let reach = self.reach(&key.namespace);
        // After a restart that is nearly every pod. Each is revisited when its link opens.
        if health.is_ok()
            && matches!(reach, Reach::Unknown(_))
            && summary.as_ref().is_some_and(|home| home.ready && !home.is_deleting())
        {
            return Ok(None);
        }
        let opened = summary.as_ref().map(|home| home.packed.open());
        let home = summary.as_deref().zip(opened.as_ref());
        let (link, absence) = match (reach, health) {
            (Reach::Open(link), Ok(_)) => (Some(link), None),
            (Reach::Absent(why), _) => (None, Some(why)),
            (_, Err(down)) => {
                return self
                    .while_unseen(&key, home, Some(Finding::new("PeerUnavailable", down.message)), Observed::Silence)
                    .await;
            }
            (Reach::Unknown(why), _) => return self.while_unseen(&key, home, why, Observed::Nothing).await,
        };
        let decision = self.decide(&key, home, link.as_deref(), absence);
        if !decision.steps.contains(&Step::CreateCarrier) {
            self.adoption.leave(&key);
        }
        if !self.is_confirmed(&key, &decision, opened.as_ref(), link.as_ref().map(|link| &link.owner)).await? {
            return Ok(Some(SOON));
        }

        let mut executor = Executor::new(self, &key, home, link.as_deref());
        let acted = executor.run(&decision.steps).await;
        let (hindrance, again) = (executor.hindrance.or(decision.hindrance), executor.again);
        // If the peer did not answer, nothing is known about what hinders the pod.
        if let Some(home) =
            home.filter(|_| acted.is_ok() || hindrance.is_some() || !matches!(decision.observed, Observed::Nothing))
        {
            self.report(&key, home, &decision.observed, hindrance.as_ref(), decision.finished && acted.is_ok()).await?;
        }
        self.forget_departed(&key, home.map(|(home, _)| home), &decision.observed);
        acted?;
        if let Some(seconds) = link.and_then(|link| link.outage_tolerance) {
            self.lengthen_tolerations(&key, seconds).await?;
        }
        let timer =
            decision.wake_at.map(|moment| moment.duration_since(Timestamp::now()).try_into().unwrap_or(Duration::ZERO));
        Ok(timer.into_iter().chain(again).min())
    }

    /// The pod that was live when this pass began may have departed since, and that must be remembered.
    fn forget_departed(&self, key: &Key, home: Option<&HomePod>, observed: &Observed) {
        let mut departed = self.departed.lock();
        let is_succeeded = |old: &lifecycle::Departed| matches!(observed, Observed::Live(pod) if !pod.held && pod.is_active() && pod.uid() != old.pod.uid());
        if home.is_none_or(|home| home.phase.is_final()) || departed.get(key).is_some_and(is_succeeded) {
            departed.remove(key);
        }
    }

    async fn lengthen_tolerations(&self, key: &Key, seconds: i32) -> Result<(), Error> {
        let Some(home) = self.peer.home_pods.get(key).filter(|home| !home.is_deleting() && !home.phase.is_final())
        else {
            return Ok(());
        };
        let Some(tolerations) = home.packed.open().spec.and_then(|spec| scheduling::outlasting(&spec, seconds.into()))
        else {
            return Ok(());
        };
        let patch = json!({"metadata": {"resourceVersion": home.packed.stub.version.to_string()}, "spec": {"tolerations": tolerations}});
        let written = self.peer.home_api.of(kind::PODS, &key.namespace).merge(&key.name, None, &patch).await.found()?;
        written.into_iter().for_each(|written| self.peer.home_pods.note(&home.node, key.clone(), written));
        Ok(())
    }

    fn reach(&self, namespace: &str) -> Reach {
        let is_asked_for = || self.peer.home.offloading(namespace).is_some();
        self.peer.links.reach(namespace).unwrap_or_else(|| {
            if is_asked_for() { Reach::Unknown(None) } else { Reach::Absent(namespaces::not_offloaded(namespace)) }
        })
    }

    fn decide(
        &self,
        key: &Key,
        home: Option<(&HomePod, &Pod)>,
        link: Option<&Link>,
        absence: Option<Finding>,
    ) -> Decision {
        let (peer, spec) = (&self.peer, self.peer.spec());
        let retired = home.is_some_and(|(home, _)| peer.shape(&home.node).is_none_or(|shape| shape.retired));
        let closing = link
            .and_then(|link| link.closing.clone())
            .or(retired.then(|| Finding::new("NodeRetired", "The virtual node is being removed.")));
        let is_unwanted = absence.is_some() && peer.home.offloading(&key.namespace).is_none();
        let barred = home.and_then(|(home, _)| home.obstacle(spec)).or(absence).or(closing.clone());
        let secrets = peer.ours.secrets.under(&key.namespace, &tokens::secret_prefix(&key.name));
        let departed = self.departed.lock().get(key).cloned();
        let patience = spec.hand_back_after_seconds.unwrap_or(DEFAULT_HAND_BACK);
        lifecycle::decide(&View {
            home,
            foreign: &peer.ours.pods_of(key),
            carrier: peer.ours.carriers.get(key).as_deref(),
            token_secrets: &secrets.into_iter().map(|(key, secret)| (key.name, secret)).collect::<Vec<_>>(),
            departed: departed.as_ref(),
            needs_tokens: home.is_some_and(|(_, pod)| !tokens::wanted(pod, spec).is_empty()),
            barred: barred.as_ref(),
            draining: closing.is_some() || is_unwanted,
            hand_back_after: (patience > 0).then(|| SignedDuration::from_secs(patience.into())),
            now: Timestamp::now(),
        })
    }

    /// What cannot be undone is not done on a cache's word that something is gone.
    async fn is_confirmed(
        &self,
        key: &Key,
        decision: &Decision,
        pod: Option<&Pod>,
        owner: Option<&Owner>,
    ) -> Result<bool, Error> {
        if let Some(source) = decision.sweeps.as_ref().filter(|_| !decision.steps.is_empty())
            && self
                .peer
                .home_api
                .of(kind::PODS, &key.namespace)
                .metadata(&key.name)
                .await?
                .is_some_and(|live| uid_of(&live) == source)
        {
            return Ok(false);
        }
        if let Some((record, owner)) = pod.and_then(Record::of).zip(owner).filter(|_| decision.presumes_lost) {
            let live = self.peer.api.of(kind::PODS, &owner.foreign_namespace).metadata(&key.name).await?;
            return Ok(live.is_none_or(|live| uid_of(&live) != record.uid));
        }
        Ok(true)
    }

    /// While we cannot see the foreign namespace, only pods that never got there can be let go.
    async fn while_unseen(
        &self,
        key: &Key,
        home: Option<(&HomePod, &Pod)>,
        why: Option<Finding>,
        observed: Observed,
    ) -> Result<Again, Error> {
        let Some((summary, pod)) = home else { return Ok(None) };
        let has_ended = summary.runs_once && summary.phase.is_final();
        if was_started(pod) && !(has_ended && summary.is_deleting()) {
            if matches!(observed, Observed::Silence) {
                self.report(key, (summary, pod), &observed, None, false).await?;
            }
        } else if summary.is_deleting() {
            self.report(key, (summary, pod), &Observed::Ended(None, Ending::Natural), None, true).await?;
        } else if let Some(why) = summary.obstacle(self.peer.spec()).or(why) {
            self.report(key, (summary, pod), &Observed::Nothing, Some(&why), false).await?;
        }
        Ok(None)
    }

    async fn report(
        &self,
        key: &Key,
        (home, pod): (&HomePod, &Pod),
        observed: &Observed,
        hindrance: Option<&Finding>,
        finished: bool,
    ) -> Result<(), Error> {
        let (peer, pods) = (&self.peer, self.peer.home_api.of(kind::PODS, &key.namespace));
        let reported = status::report(pod, observed, hindrance, &peer.addressing(), Timestamp::now());
        if reported != *pod {
            hindrance
                .into_iter()
                .for_each(|finding| peer.recorder.record(Notice::warning(kind::PODS, key, home.uid(), finding)));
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
