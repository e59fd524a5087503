//! Carries out the steps of a decision.

use std::time::Duration;

use futures::future::{OptionFuture, try_join_all};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::Pods;
use super::dependencies::{self, Wait};
use super::plan::home::HomePod;
use super::plan::lifecycle::Step;
use super::plan::spec::{self, Destination, Translated};
use super::plan::{edits, pools, replica_set};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::cluster::Peer;
use crate::cluster::bindings::Binding;
use crate::k8s::error::Absence;
use crate::k8s::events::Notice;
use crate::k8s::object::{Key, Projection, label, name_of, text, uid_of};
use crate::k8s::patch::contains;
use crate::k8s::{Error, RequeueAfter, Store, contention, kind};
use crate::ownership::plan::{is_owned_by, seal};
use crate::ownership::{Synced, converge, refresh};
use crate::telemetry::metrics::METRICS;
use crate::tokens;

/// For waits that no watch of ours ends.
const RECHECK: Duration = Duration::from_secs(5);
/// A pod this new most likely need not wait, so its tokens are asked for while its copies are checked.
const JUST_ARRIVED: Duration = Duration::from_millis(50);

// What a pod's writes are about, in the words of an Event.
const POD: &str = "the foreign pod";
const LABELS: &str = "the foreign pod's labels";
const REPLICA_SET: &str = "the pod's ReplicaSet";
const TOKENS: &str = "the pod's tokens";

/// A change at home makes another intent, unless the write would be the same whatever the home pod says.
fn intent<'a>(home: &'a HomePod, what: &'a str) -> impl std::hash::Hash {
    (home.uid(), matches!(what, POD | REPLICA_SET).then_some(home.object.meta.version), what)
}

pub(super) struct Executor<'a> {
    pods: &'a Pods,
    peer: &'a Peer,
    key: &'a Key,
    home: Option<(&'a HomePod, &'a Pod)>,
    binding: Option<&'a Binding>,
    pub blocker: Option<Cause>,
    pub requeue_after: RequeueAfter,
}

/// A home pod with an open binding.
#[derive(Clone, Copy)]
struct Subject<'a> {
    home: &'a HomePod,
    pod: &'a Pod,
    binding: &'a Binding,
}

impl<'a> Executor<'a> {
    pub fn new(
        pods: &'a Pods,
        key: &'a Key,
        home: Option<(&'a HomePod, &'a Pod)>,
        binding: Option<&'a Binding>,
    ) -> Self {
        Self { pods, peer: &pods.peer, key, home, binding, blocker: None, requeue_after: None }
    }

    /// Removal stops at the first failure, since its order matters. Upkeep goes on past one.
    pub async fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        let (mut outcome, mut translated) = (Ok(()), None);
        for step in steps {
            match (step, self.home, self.binding) {
                (Step::Evict | Step::HandBack, Some((home, _)), _) => self.send_home(step, home).await?,
                (
                    Step::DeletePod { .. } | Step::GateReplicaSet | Step::DeleteReplicaSet | Step::DeleteTokens { .. },
                    _,
                    Some(binding),
                ) => self.remove(step, binding).await?,
                (_, Some((home, pod)), Some(binding)) => {
                    let done = self.keep_up(step, Subject { home, pod, binding }, &mut translated).await;
                    let refusal = done.as_ref().err().and_then(|error| self.warn_of_refusal(error));
                    self.blocker = self.blocker.take().or(refusal.filter(|_| matches!(step, Step::Create { .. })));
                    outcome = outcome.and(done);
                }
                _ => {}
            }
        }
        outcome
    }

    fn warn(&self, cause: &Cause) {
        if let Some((home, _)) = self.home {
            self.peer.recorder.record(Notice::warning(kind::PODS, self.key, home.uid(), cause));
        }
    }

    fn warn_of_refusal(&self, error: &Error) -> Option<Cause> {
        let cause =
            error.is_refusal().then(|| Cause::new("ForeignRefused", format!("{} refused: {error}", self.peer.name)));
        cause.inspect(|cause| self.warn(cause))
    }

    /// A write must wait if it has been undone too often.
    fn must_wait(&mut self, home: &HomePod, what: &str) -> bool {
        let Some(pause) = self.peer.contention.pause(intent(home, what)) else { return false };
        self.warn(&contention::undone(&self.peer.name, what));
        self.requeue_after = self.requeue_after.into_iter().chain([pause]).min();
        true
    }

    fn wrote(&self, home: &HomePod, what: &str) {
        self.peer.contention.wrote(intent(home, what));
    }

    /// Puts our labels back on a foreign pod that our watch does not show. It may only be lagging.
    pub async fn restore_pod(&mut self, live: &Value) -> Result<(), Error> {
        let Some(((home, pod), binding)) = self.home.zip(self.binding) else { return Ok(()) };
        let patch = edits::relabel(&binding.owner, pod, uid_of(live));
        let Some(pods) = binding.keeper(kind::PODS).filter(|_| !contains(live, &patch)) else { return Ok(()) };
        let undone = Some(contention::undone(&self.peer.name, LABELS));
        if self.must_wait(home, LABELS) {
            self.blocker = undone;
            return Ok(());
        }
        let restored = pods.merge(name_of(live), None, &patch).await.found();
        self.blocker = match &restored {
            Ok(answer) => undone.filter(|_| answer.as_ref().is_some_and(|answer| !contains(answer, &patch))),
            Err(error) => self.warn_of_refusal(error),
        };
        self.note(&self.peer.ours.pods, restored?);
        self.wrote(home, LABELS);
        Ok(())
    }

    /// An answer that lacks our labels is not cached, since no watch would ever update it.
    fn note<T: Projection>(&mut self, cache: &Store<T>, written: impl Into<Option<Value>>) {
        let Some((written, binding)) = written.into().zip(self.binding) else { return };
        if is_owned_by(&written, &binding.owner.labels()) {
            cache.note(&self.key.namespace, Key::new(&self.key.namespace, name_of(&written)), written);
        } else {
            self.requeue_after = Some(RECHECK);
        }
    }

    async fn remove(&mut self, step: &Step, binding: &Binding) -> Result<(), Error> {
        let (ours, name) = (&self.peer.ours, &self.key.name);
        match (step, ours.replica_sets.get(self.key)) {
            (Step::DeletePod { name, uid, grace }, _) => {
                self.note(&ours.pods, binding.cleaner(kind::PODS).delete(name, uid, *grace).await?)
            }
            (Step::DeleteTokens { name, uid }, _) => {
                drop(binding.cleaner(kind::SECRETS).delete(name, uid, None).await?)
            }
            (Step::GateReplicaSet, Some(replica_set)) => {
                self.note(&ours.replica_sets, binding.gate_replica_set(name, &replica_set.meta.uid).await?)
            }
            (Step::DeleteReplicaSet, Some(replica_set)) => {
                drop(binding.cleaner(kind::REPLICA_SETS).delete(name, &replica_set.meta.uid, None).await?)
            }
            _ => {}
        }
        Ok(())
    }

    async fn send_home(&mut self, step: &Step, home: &HomePod) -> Result<(), Error> {
        let (peer, pods) = (self.peer, self.peer.home_api.of(kind::PODS, &self.key.namespace));
        if *step == Step::HandBack {
            let message = format!(
                "{} has not taken the pod in time. It is deleted, so that its successor can go elsewhere.",
                peer.name
            );
            self.warn(&Cause::new("HandedBack", message));
            if let Some((_, controller)) = &home.controller {
                peer.handed_back.note((controller.clone(), home.node.clone()));
            }
            METRICS.placements.with_label_values(&[peer.name.as_str(), "handed_back"]).inc();
            return pods.delete(&self.key.name, home.uid(), None).await.map(drop);
        }
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": self.key.name}, "deleteOptions": {"preconditions": {"uid": home.uid()}}});
        match pods.post(&self.key.name, "eviction", &eviction).await.found() {
            Err(error) if error.code() == Some(429) => {
                self.warn(&Cause::new("DrainBlocked", format!("The pod must leave {}: {error}", peer.name)));
                self.requeue_after = Some(RECHECK);
                Ok(())
            }
            evicted => evicted.map(drop),
        }
    }

    async fn keep_up(
        &mut self,
        step: &Step,
        subject: Subject<'_>,
        translated: &mut Option<Translated>,
    ) -> Result<(), Error> {
        let (ours, Subject { home, binding, .. }) = (&self.peer.ours, subject);
        match step {
            Step::Create { name, gated } => return self.create(subject, name, *gated).await,
            Step::IssueTokens if self.must_wait(home, TOKENS) => return Ok(()),
            Step::IssueTokens => return self.issue_tokens(subject, None).await.map(|()| self.wrote(home, TOKENS)),
            Step::Release { name, uid } => {
                let Some(pods) = binding.keeper(kind::PODS) else { return Ok(()) };
                self.note(&ours.pods, pods.merge_strategically(name, None, &edits::release(uid)).await.found()?);
                return Ok(());
            }
            Step::CreateReplicaSet if !self.pods.adoption.take_turn(self.key) => return Ok(()),
            _ => {}
        }
        if translated.is_none() {
            *translated = self.translate(subject).inspect_err(|_| self.wait()).ok();
        }
        let Some(wanted) = translated else { return Ok(()) };
        match (step, ours.replica_sets.get(self.key)) {
            (Step::Edit, _) => self.edit(subject, wanted).await,
            (Step::CreateReplicaSet, None) => self.create_replica_set(subject, wanted).await,
            (Step::UpdateReplicaSet { gated }, Some(live))
                if live.scaled
                    || live.gated != *gated
                    || live.meta.digest() != Some(&replica_set::digest(&wanted.pod)) =>
            {
                let Some(replica_sets) =
                    binding.keeper(kind::REPLICA_SETS).filter(|_| !self.must_wait(home, REPLICA_SET))
                else {
                    return Ok(());
                };
                let mut update = replica_set::build(&binding.owner, &wanted.pod, *gated);
                update["metadata"]["uid"] = json!(live.meta.uid);
                self.note(&ours.replica_sets, replica_sets.replace(&self.key.name, None, &update).await.found()?);
                self.wrote(home, REPLICA_SET);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    async fn create_replica_set(
        &mut self,
        Subject { home, pod, binding }: Subject<'_>,
        wanted: &Translated,
    ) -> Result<(), Error> {
        let Some(replica_sets) = binding.writer(kind::REPLICA_SETS).filter(|_| !self.must_wait(home, REPLICA_SET))
        else {
            return Ok(());
        };
        let written = match replica_sets.create(&replica_set::build(&binding.owner, &wanted.pod, true)).await {
            // Ours may exist already, and have lost the labels that our watch selects.
            Err(error) if error.is_conflict() => {
                let live = replica_sets.get(&self.key.name).await?;
                let ours = live.filter(|live| replica_set::source_of(live) == Some(home.uid())).ok_or(error)?;
                replica_sets.merge(&self.key.name, None, &edits::relabel(&binding.owner, pod, uid_of(&ours))).await?
            }
            created => created?,
        };
        self.note(&self.peer.ours.replica_sets, written);
        self.wrote(home, REPLICA_SET);
        Ok(())
    }

    fn translate(&self, Subject { home, pod, binding }: Subject) -> Result<Translated, Wait> {
        let (peer, settings) = (self.peer, &self.peer.home.settings);
        let claims = dependencies::claims(peer, &self.key.namespace, home)?;
        let api = peer.ours.services.get(&Key::new(&self.key.namespace, keys::HOME_API)).ok_or(None)?.open();
        let node = peer.home.nodes.get(&Key::global(&*home.node));
        let node_spec = peer.node_spec(&home.node).ok_or(None)?;
        let destination = Destination {
            owner: &binding.owner,
            peer: peer.spec(),
            node_spec,
            pool_terms: &pools::outside_other_pools(node_spec, || peer.nodes.values()),
            node_labels: &node.and_then(|node| Some(node.as_virtual()?.summary.labels.clone())).unwrap_or_default(),
            filter: &settings.filter,
            home_api: text(&api["spec"]["clusterIP"]),
            cluster_domain: &settings.cluster_domain,
            claims: &claims,
        };
        Ok(spec::translate(pod, &destination))
    }

    /// Has the pod looked at again when a copy or a claim of its namespace changes.
    fn wait(&self) {
        self.pods.waiting.lock().entry(self.key.namespace.clone()).or_default().insert(self.key.clone());
    }

    async fn create(&mut self, subject: Subject<'_>, name: &str, gated: bool) -> Result<(), Error> {
        let (peer, Subject { home, pod, binding }) = (self.peer, subject);
        let Some(pods) = binding.writer(kind::PODS) else { return Ok(()) };
        // Before the check, so that no change between the two is missed.
        self.wait();
        let arrived = self.pods.arrivals.lock().get(self.key).copied();
        let lacks_tokens =
            peer.ours.secrets.get(&Key::new(&self.key.namespace, tokens::plan::secret_name(pod))).is_none();
        let is_prompt = lacks_tokens && arrived.is_some_and(|arrived| arrived.elapsed() < JUST_ARRIVED);
        let (copies, issued) = tokio::join!(
            self.pods.lookups.check(peer, &self.key.namespace, home, pod, arrived),
            OptionFuture::from(is_prompt.then(|| self.request_tokens(pod)))
        );
        let (withheld, mut wanted) = match copies?.and_then(|withheld| Ok((withheld, self.translate(subject)?))) {
            Ok(ready) => ready,
            Err(wait) => {
                (self.blocker, self.requeue_after) = (wait, Some(RECHECK));
                return Ok(());
            }
        };
        self.pods.waiting.lock().get_mut(&self.key.namespace).map(|waiting| waiting.remove(self.key));
        if lacks_tokens {
            self.issue_tokens(subject, issued).await?;
        }
        wanted.pod["metadata"]["name"] = name.into();
        if gated {
            wanted.pod["spec"]["schedulingGates"] = replica_set::scheduling_gates();
        }
        // These are said only now, so they are written before the pod is, where no burst or restart can lose them.
        let renamed = spec::own_address_warning(home).filter(|_| peer.addressing().renames_foreign_pods());
        for cause in withheld.iter().chain(&wanted.losses).chain(&renamed) {
            peer.recorder.write_now(&peer.home_api, Notice::warning(kind::PODS, self.key, home.uid(), cause)).await?;
        }
        match pods.create(&wanted.pod).await {
            Ok(created) => self.note(&peer.ours.pods, created),
            Err(error) if error.is_conflict() => {
                let live = pods
                    .metadata(name)
                    .await?
                    .filter(|live| !is_owned_by(live, &binding.owner.labels()))
                    .ok_or(error)?;
                // Ours may lose a label before home has recorded it.
                if label(&live, keys::SOURCE_UID) == Some(home.uid()) {
                    return self.restore_pod(&live).await;
                }
                let message = format!(
                    "A pod that is not ours is named {name} in namespace {} on {}. Remove it, or rename this one.",
                    binding.owner.foreign_namespace, peer.name
                );
                (self.blocker, self.requeue_after) = (Some(Cause::new("NameTaken", message)), Some(RECHECK));
                return Ok(());
            }
            Err(error) => return Err(error),
        }
        arrived.into_iter().for_each(|arrived| {
            METRICS.created_seconds.with_label_values(&[&peer.name]).observe(arrived.elapsed().as_secs_f64())
        });
        Ok(())
    }

    async fn request_tokens(&self, pod: &Pod) -> Result<Vec<tokens::plan::Issued>, Error> {
        let accounts = &self.peer.home_api.of(kind::SERVICE_ACCOUNTS, &self.key.namespace);
        let request = |token: tokens::plan::Token| async move {
            let status = &accounts.post(tokens::plan::account(pod), "token", &token.request(pod)).await?["status"];
            let expires = text(&status["expirationTimestamp"]).parse().map_err(|_| Error::Malformed("TokenRequest"))?;
            Ok(tokens::plan::Issued { key: token.key(), token: text(&status["token"]).to_owned(), expires })
        };
        try_join_all(tokens::plan::wanted(pod, self.peer.spec()).into_iter().map(request)).await
    }

    /// `answer` is home's, if it has been asked already.
    async fn issue_tokens(
        &mut self,
        Subject { pod, binding, .. }: Subject<'_>,
        answer: Option<Result<Vec<tokens::plan::Issued>, Error>>,
    ) -> Result<(), Error> {
        let answer = match answer {
            Some(answer) => answer,
            None => self.request_tokens(pod).await,
        };
        let issued = answer.inspect_err(|error| {
            let message = format!("Home gives no token for service account {}: {error}", tokens::plan::account(pod));
            self.blocker =
                (error.is_refusal() || error.is_not_found()).then(|| Cause::new("TokenUnavailable", message));
        })?;
        if issued.is_empty() {
            return Ok(());
        }
        let secret = seal(tokens::plan::secret(&binding.owner, pod, &issued, Timestamp::now()));
        let cached = self.peer.ours.secrets.get(&Key::new(&self.key.namespace, name_of(&secret)));
        let owner = binding.owner.labels();
        let synced = match (binding.writer(kind::SECRETS), binding.keeper(kind::SECRETS)) {
            (Some(secrets), _) => Some(converge(&secrets, &owner, &secret, cached.as_deref().into()).await?),
            (None, Some(secrets)) => refresh(&secrets, &owner, &secret).await?,
            (None, None) => None,
        };
        self.note(&self.peer.ours.secrets, synced.and_then(Synced::current));
        Ok(())
    }

    async fn edit(&mut self, Subject { home, pod, binding }: Subject<'_>, wanted: &Translated) -> Result<(), Error> {
        let foreign = self.peer.ours.current_pod(self.key, home).filter(|foreign| foreign.is_active());
        let Some((foreign, pods)) = foreign.zip(binding.keeper(kind::PODS)) else { return Ok(()) };
        let edits = edits::edits(pod, &foreign.object.open(), wanted);
        if edits.is_empty() || self.must_wait(home, POD) {
            return Ok(());
        }
        for edit in edits {
            let written = pods.merge_strategically(&foreign.name, edit.subresource, &edit.patch).await.found()?;
            self.note(&self.peer.ours.pods, written);
        }
        self.wrote(home, POD);
        Ok(())
    }
}
