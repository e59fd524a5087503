//! Carries out the steps of a decision.

use std::time::Duration;

use futures::future::{OptionFuture, try_join_all};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::Pods;
use super::prerequisites::{self, Wait};
use crate::api::condition::Finding;
use crate::api::keys;
use crate::engine::Collection;
use crate::engine::error::Absence;
use crate::engine::events::Notice;
use crate::engine::sync::{Synced, converge};
use crate::engine::{Again, Cache, Error, Kind, kind};
use crate::peer::Peer;
use crate::peer::links::Link;
use crate::plan::metadata::{is_owned_by, seal};
use crate::plan::object::{Key, Slim, name_of, text};
use crate::plan::pods::home::HomePod;
use crate::plan::pods::lifecycle::Step;
use crate::plan::pods::spec::{self, Destination, Translated};
use crate::plan::pods::{carrier, edits, tokens};
use crate::telemetry::metrics::METRICS;

/// For waits that no watch of ours ends.
const RECHECK: Duration = Duration::from_secs(5);
/// A pod this new most likely need not wait, so its tokens are asked for while its copies are checked.
const JUST_ARRIVED: Duration = Duration::from_millis(50);

pub(super) struct Executor<'a> {
    pods: &'a Pods,
    peer: &'a Peer,
    key: &'a Key,
    home: Option<(&'a HomePod, &'a Pod)>,
    link: Option<&'a Link>,
    pub hindrance: Option<Finding>,
    pub again: Again,
}

/// A home pod with an open link.
#[derive(Clone, Copy)]
struct Subject<'a> {
    home: &'a HomePod,
    pod: &'a Pod,
    link: &'a Link,
}

impl<'a> Executor<'a> {
    pub fn new(pods: &'a Pods, key: &'a Key, home: Option<(&'a HomePod, &'a Pod)>, link: Option<&'a Link>) -> Self {
        Self { pods, peer: &pods.peer, key, home, link, hindrance: None, again: None }
    }

    /// Removal stops at the first failure, since its order matters. Upkeep goes on past one.
    pub async fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        let (mut outcome, mut translated) = (Ok(()), None);
        for step in steps {
            match (step, self.home, self.link) {
                (Step::Evict | Step::HandBack, Some((home, _)), _) => self.send_home(step, home).await?,
                (
                    Step::DeletePod { .. } | Step::HoldCarrier | Step::DeleteCarrier | Step::DeleteTokens { .. },
                    _,
                    Some(link),
                ) => self.remove(step, link).await?,
                (_, Some((home, pod)), Some(link)) => {
                    let done = self.keep_up(step, Subject { home, pod, link }, &mut translated).await;
                    if let Some(error) = done.as_ref().err().filter(|error| error.is_refusal()) {
                        let finding = Finding::new("ForeignRefused", format!("{} refused: {error}", self.peer.name));
                        self.peer.recorder.record(Notice::warning(kind::PODS, self.key, home.uid(), &finding));
                        self.hindrance =
                            self.hindrance.take().or(Some(finding).filter(|_| matches!(step, Step::Create { .. })));
                    }
                    outcome = outcome.and(done);
                }
                _ => {}
            }
        }
        outcome
    }

    fn abroad(&self, kind: Kind, link: &Link) -> Collection {
        self.peer.api.of(kind, &link.owner.foreign_namespace)
    }

    fn note<T: Slim>(&self, cache: &Cache<T>, written: impl Into<Option<Value>>) {
        if let Some(written) = written.into() {
            cache.note(&self.key.namespace, Key::new(&self.key.namespace, name_of(&written)), written);
        }
    }

    async fn remove(&self, step: &Step, link: &Link) -> Result<(), Error> {
        let (ours, carriers) = (&self.peer.ours, self.abroad(kind::REPLICA_SETS, link));
        match (step, ours.carriers.get(self.key)) {
            (Step::DeletePod { name, uid, grace }, _) => {
                self.note(&ours.pods, self.abroad(kind::PODS, link).delete(name, uid, *grace).await?)
            }
            (Step::DeleteTokens { name, uid }, _) => {
                drop(self.abroad(kind::SECRETS, link).delete(name, uid, None).await?)
            }
            (Step::HoldCarrier, Some(carrier)) => {
                let patch = json!({"metadata": {"uid": carrier.stub.uid}, "spec": {"template": {"spec": {"schedulingGates": carrier::hold_gates()}}}});
                self.note(&ours.carriers, carriers.merge(&self.key.name, None, &patch).await.found()?);
            }
            (Step::DeleteCarrier, Some(carrier)) => {
                drop(carriers.delete(&self.key.name, &carrier.stub.uid, None).await?)
            }
            _ => {}
        }
        Ok(())
    }

    async fn send_home(&mut self, step: &Step, home: &HomePod) -> Result<(), Error> {
        let (peer, pods) = (self.peer, self.peer.home_api.of(kind::PODS, &self.key.namespace));
        if *step == Step::HandBack {
            let message = format!(
                "{} could not schedule the pod in time. It is deleted, so that its successor can go elsewhere.",
                peer.name
            );
            peer.recorder.record(Notice::warning(
                kind::PODS,
                self.key,
                home.uid(),
                &Finding::new("HandedBack", message),
            ));
            if let Some((_, controller)) = &home.controller {
                peer.handed_back.note((controller.clone(), home.node.clone()));
            }
            METRICS.placements.with_label_values(&[peer.name.as_str(), "handed_back"]).inc();
            return pods.delete(&self.key.name, home.uid(), None).await.map(drop);
        }
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": self.key.name}, "deleteOptions": {"preconditions": {"uid": home.uid()}}});
        match pods.post(&self.key.name, "eviction", &eviction).await.found() {
            Err(error) if error.code() == Some(429) => {
                peer.recorder.record(Notice::warning(
                    kind::PODS,
                    self.key,
                    home.uid(),
                    &Finding::new("DrainBlocked", format!("The pod must leave {}: {error}", peer.name)),
                ));
                self.again = Some(RECHECK);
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
        let (ours, Subject { link, .. }) = (&self.peer.ours, subject);
        match step {
            Step::Create { name, held } => return self.create(subject, name, *held).await,
            Step::IssueTokens => return self.issue_tokens(subject, None).await,
            Step::Release { name, uid } => {
                self.note(
                    &ours.pods,
                    self.abroad(kind::PODS, link)
                        .merge_strategically(name, None, &edits::release(uid))
                        .await
                        .found()?,
                );
                return Ok(());
            }
            Step::CreateCarrier if !self.pods.adoption.take_turn(self.key) => return Ok(()),
            _ => {}
        }
        if translated.is_none() {
            *translated = self.translate(subject).inspect_err(|_| self.wait()).ok();
        }
        let Some(wanted) = translated else { return Ok(()) };
        let carriers = self.abroad(kind::REPLICA_SETS, link);
        match (step, ours.carriers.get(self.key)) {
            (Step::Edit, _) => self.edit(subject, wanted).await?,
            (Step::CreateCarrier, None) => {
                self.note(&ours.carriers, carriers.create(&carrier::build(&link.owner, &wanted.pod, true)).await?)
            }
            (Step::UpdateCarrier { held }, Some(live))
                if live.held != *held || live.stub.digest() != Some(&carrier::digest(&wanted.pod)) =>
            {
                let mut update = carrier::build(&link.owner, &wanted.pod, *held);
                update["metadata"]["uid"] = json!(live.stub.uid);
                self.note(&ours.carriers, carriers.replace(&self.key.name, None, &update).await.found()?);
            }
            _ => {}
        }
        Ok(())
    }

    fn translate(&self, Subject { home, pod, link }: Subject) -> Result<Translated, Wait> {
        let (peer, settings) = (self.peer, &self.peer.home.settings);
        let claims = prerequisites::claims(peer, &self.key.namespace, home)?;
        let api = peer.ours.services.get(&Key::new(&self.key.namespace, keys::HOME_API)).ok_or(None)?.open();
        let node = peer.home.nodes.get(&Key::global(&*home.node));
        let destination = Destination {
            owner: &link.owner,
            peer: peer.spec(),
            shape: peer.shape(&home.node).ok_or(None)?,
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

    async fn create(&mut self, subject: Subject<'_>, name: &str, held: bool) -> Result<(), Error> {
        let (peer, Subject { home, pod, link }) = (self.peer, subject);
        // Before the check, so that no change between the two is missed.
        self.wait();
        let arrived = self.pods.arrivals.lock().get(self.key).copied();
        let lacks_tokens = peer.ours.secrets.get(&Key::new(&self.key.namespace, tokens::secret_name(pod))).is_none();
        let is_prompt = lacks_tokens && arrived.is_some_and(|arrived| arrived.elapsed() < JUST_ARRIVED);
        let (copies, issued) = tokio::join!(
            self.pods.lookups.check(peer, &self.key.namespace, home, pod, arrived),
            OptionFuture::from(is_prompt.then(|| self.request_tokens(pod)))
        );
        let (withheld, mut wanted) = match copies?.and_then(|withheld| Ok((withheld, self.translate(subject)?))) {
            Ok(ready) => ready,
            Err(wait) => {
                (self.hindrance, self.again) = (wait, Some(RECHECK));
                return Ok(());
            }
        };
        self.pods.waiting.lock().get_mut(&self.key.namespace).map(|waiting| waiting.remove(self.key));
        if lacks_tokens {
            self.issue_tokens(subject, issued).await?;
        }
        wanted.pod["metadata"]["name"] = name.into();
        if held {
            wanted.pod["spec"]["schedulingGates"] = carrier::hold_gates();
        }
        let pods = self.abroad(kind::PODS, link);
        match pods.create(&wanted.pod).await {
            Ok(created) => self.note(&peer.ours.pods, created),
            Err(error)
                if error.is_conflict()
                    && pods.metadata(name).await?.is_some_and(|live| !is_owned_by(&live, &link.owner.labels())) =>
            {
                let message = format!(
                    "A pod that is not ours is named {name} in namespace {} on {}. Remove it, or rename this one.",
                    link.owner.foreign_namespace, peer.name
                );
                (self.hindrance, self.again) = (Some(Finding::new("NameTaken", message)), Some(RECHECK));
                return Ok(());
            }
            Err(error) => return Err(error),
        }
        arrived.into_iter().for_each(|arrived| {
            METRICS.created_seconds.with_label_values(&[&peer.name]).observe(arrived.elapsed().as_secs_f64())
        });
        let renamed = spec::own_address_warning(home).filter(|_| peer.addressing().renames_foreign_pods());
        withheld
            .iter()
            .chain(&wanted.losses)
            .chain(&renamed)
            .for_each(|finding| peer.recorder.record(Notice::warning(kind::PODS, self.key, home.uid(), finding)));
        Ok(())
    }

    async fn request_tokens(&self, pod: &Pod) -> Result<Vec<tokens::Issued>, Error> {
        let accounts = &self.peer.home_api.of(kind::SERVICE_ACCOUNTS, &self.key.namespace);
        let request = |token: tokens::Token| async move {
            let status = &accounts.post(tokens::account(pod), "token", &token.request(pod)).await?["status"];
            let expires = text(&status["expirationTimestamp"]).parse().map_err(|_| Error::Malformed("TokenRequest"))?;
            Ok(tokens::Issued { key: token.key(), token: text(&status["token"]).to_owned(), expires })
        };
        try_join_all(tokens::wanted(pod, self.peer.spec()).into_iter().map(request)).await
    }

    /// `answer` is home's, if it has been asked already.
    async fn issue_tokens(
        &mut self,
        Subject { pod, link, .. }: Subject<'_>,
        answer: Option<Result<Vec<tokens::Issued>, Error>>,
    ) -> Result<(), Error> {
        let answer = match answer {
            Some(answer) => answer,
            None => self.request_tokens(pod).await,
        };
        let issued = answer.inspect_err(|error| {
            let message = format!("Home gives no token for service account {}: {error}", tokens::account(pod));
            self.hindrance =
                (error.is_refusal() || error.is_not_found()).then(|| Finding::new("TokenUnavailable", message));
        })?;
        if issued.is_empty() {
            return Ok(());
        }
        let secret = seal(tokens::secret(&link.owner, pod, &issued, Timestamp::now()));
        let cached = self.peer.ours.secrets.get(&Key::new(&self.key.namespace, name_of(&secret)));
        if let Synced::Current(written) =
            converge(&self.abroad(kind::SECRETS, link), &link.owner.labels(), &secret, cached.as_deref().into()).await?
        {
            self.note(&self.peer.ours.secrets, written);
        }
        Ok(())
    }

    async fn edit(&self, Subject { home, pod, link }: Subject<'_>, wanted: &Translated) -> Result<(), Error> {
        let Some(foreign) = self.peer.ours.current_pod(self.key, home).filter(|foreign| foreign.is_active()) else {
            return Ok(());
        };
        for edit in edits::edits(pod, &foreign.packed.open(), wanted) {
            self.note(
                &self.peer.ours.pods,
                self.abroad(kind::PODS, link)
                    .merge_strategically(&foreign.name, edit.subresource, &edit.patch)
                    .await
                    .found()?,
            );
        }
        Ok(())
    }
}
