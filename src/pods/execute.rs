//! Carries out the steps of a decision.

use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;

use super::dependency::{Subject, Unready};
use super::plan::lifecycle::Step;
use super::plan::spec::{self, Destination, Translated};
use super::plan::{edits, pools, replica_set, scheduling, versioned};
use super::{Context, Controller};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::Config;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::patch::contains;
use crate::k8s::raw::{Projection, Raw};
use crate::k8s::{Absence, Api, Error, RequeueAfter, Store, names};
use crate::namespaces::bindings::Binding;
use crate::ownership::plan::is_owned_by;
use crate::pods::plan::home::HomePod;
use crate::pods::plan::replica_set::ForeignReplicaSet;
use crate::telemetry::metrics::METRICS;

/// For waits that no watch of ours ends.
const RECHECK: Duration = Duration::from_secs(5);

// What a pod's writes are about, in the words of an Event.
const POD: &str = "the foreign pod";
const LABELS: &str = "the foreign pod's labels";
const REPLICA_SET: &str = "the pod's ReplicaSet";

/// A change at home makes another intent, unless the write would be the same whatever the home pod says.
fn intent<'a>(home: &'a HomePod, what: &'a str) -> impl std::hash::Hash {
    (home.uid(), matches!(what, POD | REPLICA_SET).then_some(home.object.meta.version), what)
}

pub(super) struct Executor<'a> {
    controller: &'a Controller,
    cx: &'a Context,
    config: &'a Config,
    key: &'a Key,
    home: Option<(&'a HomePod, &'a Pod)>,
    binding: Option<&'a Binding>,
    /// What the steps found to be holding the pod up.
    pub blocker: Option<Cause>,
    /// The peer's words, if it will not give the foreign pod the home pod's new size.
    pub refused_resize: Option<Cause>,
    pub requeue_after: RequeueAfter,
}

impl<'a> Executor<'a> {
    pub fn new(
        controller: &'a Controller,
        config: &'a Config,
        key: &'a Key,
        home: Option<(&'a HomePod, &'a Pod)>,
        binding: Option<&'a Binding>,
    ) -> Self {
        Self {
            controller,
            cx: &controller.cx,
            config,
            key,
            home,
            binding,
            blocker: None,
            refused_resize: None,
            requeue_after: None,
        }
    }

    /// Removal stops at the first failure, since its order matters. Upkeep goes on past one.
    pub async fn run(&mut self, steps: &[Step]) -> Result<(), Error> {
        let (mut outcome, mut translated) = (Ok(()), None);
        for step in steps {
            match (step, self.home, self.binding) {
                (Step::HandBack, Some((home, pod)), _) => {
                    let is_handed_back = self.controller.hand_back(self.key, home, pod).await?;
                    if is_handed_back {
                        break;
                    }
                }
                (
                    Step::DeletePod { .. }
                    | Step::GateReplicaSet
                    | Step::DeleteReplicaSet { .. }
                    | Step::OrphanReplicaSet
                    | Step::CleanUp { .. },
                    _,
                    Some(binding),
                ) => {
                    self.remove(step, binding).await?;
                }
                (_, Some((home, pod)), Some(binding)) => {
                    let arrived = self.controller.arrivals.lock().get(self.key).copied();
                    let done = self
                        .keep_up(step, Subject { home, pod, binding, config: self.config, arrived }, &mut translated)
                        .await;
                    let done = done.or_else(|unready| self.absorb(unready));
                    let refusal = done.as_ref().err().and_then(|error| self.warn_of_refusal(error));
                    self.blocker = self.blocker.take().or(refusal.filter(|_| matches!(step, Step::Create { .. })));
                    outcome = outcome.and(done);
                }
                _ => {}
            }
        }
        outcome
    }

    fn absorb(&mut self, unready: Unready) -> Result<(), Error> {
        let (outcome, cause) = match unready {
            Unready::Waiting(cause) => (Ok(()), cause),
            Unready::Failed(error, cause) => (Err(error), cause),
        };
        (self.blocker, self.requeue_after) = (cause.or(self.blocker.take()), Some(RECHECK));
        outcome
    }

    fn warn(&self, cause: &Cause) {
        if let Some((home, _)) = self.home {
            self.cx.recorder.record(cause.about::<Pod>(self.key, home.uid()));
        }
    }

    fn warn_of_refusal(&self, error: &Error) -> Option<Cause> {
        let cause = || Cause::new(Reason::ForeignRefused, format!("{} refused: {}", self.cx.peer.name, error.failure));
        error.is_refusal().then(cause).inspect(|cause| self.warn(cause))
    }

    /// A write must wait if it has been undone too often.
    fn must_wait(&mut self, home: &HomePod, what: &str) -> bool {
        let Some(pause) = self.controller.contention.pause(intent(home, what)) else { return false };
        self.warn(&Cause::write_undone(&self.cx.peer.name, what));
        self.requeue_after = self.requeue_after.into_iter().chain([pause]).min();
        true
    }

    fn wrote(&self, home: &HomePod, what: &str) {
        self.controller.contention.wrote(intent(home, what));
    }

    /// Puts our labels back on a foreign pod that our watch does not show. The watch may only be lagging.
    pub async fn restore_pod(&mut self, live: &ObjectMeta) -> Result<(), Error> {
        let Some(((home, pod), binding)) = self.home.zip(self.binding) else { return Ok(()) };
        let patch = edits::relabel(&binding.owner, pod, live.uid());
        let is_labelled = |metadata: &ObjectMeta| contains(&json!({"metadata": metadata}), &patch);
        let Some(pods) = binding.of::<Pod>().updater().filter(|_| !is_labelled(live)) else { return Ok(()) };
        let undone = Some(Cause::write_undone(&self.cx.peer.name, LABELS));
        if self.must_wait(home, LABELS) {
            self.blocker = undone;
            return Ok(());
        }
        let restored = pods.merge(live.name(), None, patch.clone()).await.found();
        self.blocker = match &restored {
            Ok(answer) => undone.filter(|_| answer.as_ref().is_some_and(|answer| !is_labelled(&answer.metadata))),
            Err(error) => self.warn_of_refusal(error),
        };
        self.note(&self.cx.foreign.pods, restored?);
        self.wrote(home, LABELS);
        Ok(())
    }

    /// No watch will bring an object that lacks our labels, so the pod is then looked at again.
    fn note<T: Projection>(&mut self, store: &Store<T>, answer: impl Into<Option<Raw>>) {
        if self.binding.is_some_and(|binding| !binding.note(store, answer)) {
            self.requeue_after = Some(RECHECK);
        }
    }

    async fn remove(&mut self, step: &Step, binding: &Binding) -> Result<(), Error> {
        let (Context { foreign, dependencies, .. }, name) = (self.cx, &self.key.name);
        match (step, foreign.replica_sets.get(self.key)) {
            (Step::DeletePod { name, uid, grace, why }, _) => {
                self.note(&foreign.pods, binding.of::<Pod>().cleaner().delete_within(name, uid, *grace, why).await?);
            }
            (Step::CleanUp { dependency, name, uid, why }, _)
                if let Some(per_pod) = dependencies[*dependency].per_pod() =>
            {
                binding.dynamic(&per_pod.kind).cleaner().delete(name, uid, why).await?;
            }
            (Step::GateReplicaSet, Some(set)) => {
                self.note(&foreign.replica_sets, binding.gate_replica_set(name, &set.meta.uid).await?);
            }
            (Step::OrphanReplicaSet, Some(set)) => {
                binding.of::<ReplicaSet>().cleaner().orphan(name, &set.meta.uid, "its home pod has finished").await?;
            }
            (Step::DeleteReplicaSet { why }, Some(set)) => {
                binding.of::<ReplicaSet>().cleaner().delete(name, &set.meta.uid, why).await?;
            }
            _ => {}
        }
        Ok(())
    }

    pub async fn evict(&mut self, home: &HomePod, why: Reason) -> Result<(), Error> {
        match super::evict(&self.cx.home_api, self.key, home.uid(), why).await {
            Err(error) if error.code() == Some(429) => {
                self.warn(&Cause::new(
                    Reason::DrainBlocked,
                    format!("The pod must leave {}: {}", self.cx.peer.name, error.failure),
                ));
                self.requeue_after = Some(RECHECK);
            }
            // The deletion of its namespace takes the pod.
            Err(error) if error.failure.to_string().contains("it is being terminated") => {}
            evicted => evicted?,
        }
        Ok(())
    }

    async fn keep_up(
        &mut self,
        step: &Step,
        subject: Subject<'_>,
        translated: &mut Option<Translated>,
    ) -> Result<(), Unready> {
        let (Context { foreign, dependencies, .. }, Subject { home, binding, .. }) = (self.cx, subject);
        match step {
            Step::Create { name, gated } => return self.create(subject, name, *gated).await,
            Step::Renew { dependency } => {
                let dependency = &dependencies[*dependency];
                let what = dependency.per_pod().map_or("", |per_pod| per_pod.description);
                if self.must_wait(home, what) {
                    return Ok(());
                }
                return dependency.renew(subject).await.map(|()| self.wrote(home, what));
            }
            Step::Release { name, uid } | Step::Expire { name, uid } => {
                let Some(pods) = binding.of::<Pod>().updater() else { return Ok(()) };
                let patch = if matches!(step, Step::Release { .. }) { edits::release(uid) } else { edits::expire(uid) };
                self.note(&foreign.pods, pods.merge_strategically(name, None, patch).await.found()?);
                return Ok(());
            }
            Step::CreateReplicaSet if !self.controller.adoption.take_turn(self.key) => return Ok(()),
            _ => {}
        }
        if translated.is_none() {
            *translated = self.translate(subject).inspect_err(|_| self.wait()).ok();
        }
        let Some(wanted) = translated else { return Ok(()) };
        Ok(match (step, foreign.replica_sets.get(self.key)) {
            (Step::Edit, _) => self.edit(subject, wanted).await,
            (Step::CreateReplicaSet, None) => self.create_replica_set(subject, wanted).await,
            (Step::UpdateReplicaSet { gated }, Some(live)) => {
                self.update_replica_set(subject, wanted, &live, *gated).await
            }
            _ => Ok(()),
        }?)
    }

    async fn create_replica_set(
        &mut self,
        Subject { home, pod, binding, .. }: Subject<'_>,
        wanted: &Translated,
    ) -> Result<(), Error> {
        let Some(sets) = binding.of::<ReplicaSet>().writer().filter(|_| !self.must_wait(home, REPLICA_SET)) else {
            return Ok(());
        };
        let written = match sets.create(&replica_set::build(&binding.owner, &wanted.pod, true)).await {
            // Our ReplicaSet may exist already, and have lost the labels that our watch selects.
            Err(error) if error.is_conflict() => {
                let live = sets.get_as::<ForeignReplicaSet>(&self.key.name).await?;
                let ours = live.filter(|live| live.meta.source() == home.uid()).ok_or(error)?;
                sets.merge(&self.key.name, None, edits::relabel(&binding.owner, pod, &ours.meta.uid)).await?
            }
            created => created?,
        };
        self.note(&self.cx.foreign.replica_sets, written);
        self.wrote(home, REPLICA_SET);
        Ok(())
    }

    async fn update_replica_set(
        &mut self,
        Subject { home, binding, .. }: Subject<'_>,
        wanted: &Translated,
        live: &ForeignReplicaSet,
        gated: bool,
    ) -> Result<(), Error> {
        // A replacement of a size that the peer refuses could not run either.
        let keeps_template = self.refused_resize.is_some() || live.meta.digest() == Some(&names::digest(&wanted.pod));
        let is_current = !live.scaled && live.gated == gated && keeps_template;
        if let Some(sets) =
            binding.of::<ReplicaSet>().updater().filter(|_| !is_current && !self.must_wait(home, REPLICA_SET))
        {
            let mut update = replica_set::build(&binding.owner, &wanted.pod, gated);
            update.metadata.uid = Some(live.meta.uid.to_string());
            self.note(&self.cx.foreign.replica_sets, sets.replace(None, &update).await.found()?);
            self.wrote(home, REPLICA_SET);
        }
        Ok(())
    }

    fn translate(&self, subject: Subject) -> Result<Translated, Unready> {
        let Context { home, peer_nodes, dependencies, .. } = self.cx;
        let node_spec = self.config.node(&subject.home.node).ok_or(Unready::Waiting(None))?;
        let node = home.nodes.get(&Key::global(&node_spec.name));
        let node = node.as_ref().and_then(|node| node.as_virtual());
        let node_labels = node.map(|node| node.summary.labels.clone()).unwrap_or_default();
        let (mut node_spec, real_nodes) =
            (node.map_or_else(|| node_spec.clone(), |node| node.extend(node_spec)), || peer_nodes.nodes.values());
        node_spec.extras.labels.extend(scheduling::withdrawn_labels(subject.pod, &node_labels, real_nodes));
        let node_spec = &node_spec;
        let destination = Destination {
            owner: &subject.binding.owner,
            peer: self.config.spec(),
            node_spec,
            resource_tolerations: &scheduling::resource_tolerations(&subject.home.requests, node_spec, real_nodes),
            pool_terms: &pools::outside_other_pools(node_spec, real_nodes),
            node_labels: &node_labels,
            namespaces: &|test| home.foreign_namespaces(&subject.binding.owner.peer, test),
            filter: &home.settings.filter,
            may_hold_up_drains: self.cx.peer.is_granted(crate::account::rights::BUDGETS_FLAG),
        };
        spec::translate(subject.pod, &destination, |spec| {
            dependencies.iter().try_for_each(|dependency| dependency.rewrite(subject, spec))
        })
    }

    /// Has the pod looked at again when a dependency calls `wake_waiting`.
    fn wait(&self) {
        self.controller.waiting.lock().entry(self.key.namespace.clone()).or_default().insert(self.key.clone());
    }

    async fn create(&mut self, subject: Subject<'_>, name: &str, gated: bool) -> Result<(), Unready> {
        let (Context { peer, foreign, recorder, dependencies, .. }, Subject { home, binding, arrived, .. }) =
            (self.cx, subject);
        let Some(pods) = binding.of::<Pod>().writer() else { return Ok(()) };
        // The pod waits from before the check, so that no change between the two is missed.
        self.wait();
        let checks: Vec<_> = dependencies.iter().map(|dependency| dependency.ensure(subject)).collect();
        let ready = join_all(checks).await.into_iter().collect::<Result<Vec<_>, _>>()?;
        let Translated { mut pod, losses: mut warnings, .. } = self.translate(subject)?;
        self.controller.waiting.lock().get_mut(&self.key.namespace).map(|waiting| waiting.remove(self.key));
        pod.metadata.name = Some(name.to_owned());
        self.check_versioned_fields(&pods, &pod).await?;
        for dependency in ready {
            warnings.extend(dependency.warnings);
            OptionFuture::from(dependency.write).await.transpose()?;
        }
        if home.runs_once {
            let recorded = self.cx.home.offloading(&self.key.namespace);
            let uid = recorded.and_then(|offloading| offloading.peer_status(&peer.name)?.foreign_namespace_uid.clone());
            pod.metadata.owner_references =
                Some(vec![spec::namespace_as_controller(&binding.owner, &uid.ok_or(Unready::Waiting(None))?)]);
        }
        pod.spec.get_or_insert_default().scheduling_gates = gated.then(replica_set::scheduling_gates);
        // The warnings are found only now, so they are written before the pod is, where no burst or restart can lose them.
        warnings.extend(spec::address_warnings(home, subject.pod, &peer.addressing()));
        for warning in warnings {
            recorder.write_now(warning.about::<Pod>(self.key, home.uid())).await?;
        }
        match pods.create(&pod).await {
            Ok(created) => self.note(&foreign.pods, created),
            Err(error) if error.is_conflict() => {
                let live = pods
                    .metadata(name)
                    .await?
                    .filter(|live| !is_owned_by(live, &binding.owner.labels()))
                    .ok_or(error)?;
                // Our pod may lose a label before home has recorded it.
                if live.label(keys::SOURCE_UID) == Some(home.uid()) {
                    return Ok(self.restore_pod(&live).await?);
                }
                let place = format!("namespace {} on {}", binding.owner.foreign_namespace, peer.name);
                let message =
                    format!("A pod that is not ours is named {name} in {place}. Remove it, or rename this one.");
                return Err(Unready::Waiting(Some(Cause::new(Reason::NameTaken, message))));
            }
            Err(error) => return Err(error.into()),
        }
        if let Some(arrived) = arrived {
            METRICS.created_seconds.with_label_values(&[&peer.name]).observe(arrived.elapsed().as_secs_f64());
        }
        Ok(())
    }

    /// A pod must not run without a field that the peer would silently remove, so a dry run shows what it keeps.
    async fn check_versioned_fields(&self, pods: &Api<Pod>, pod: &Pod) -> Result<(), Unready> {
        let Some(sent) = pod.spec.as_ref().filter(|spec| versioned::used_by(spec).next().is_some()) else {
            return Ok(());
        };
        let answer: Pod = match pods.dry_run(pod).await {
            // The real call deals with a name that is taken.
            Err(error) if error.is_conflict() => return Ok(()),
            answer => pods.parse(&answer?)?,
        };
        let Some(field) = versioned::dropped(sent, &answer.spec.unwrap_or_default()) else { return Ok(()) };
        let message = format!(
            "{} would remove the pod's field {}. Upgrade that cluster, or turn the field's feature gate on there.",
            self.cx.peer.name, field.path
        );
        Err(Unready::Waiting(Some(Cause::new(Reason::ForeignRefused, message))))
    }

    async fn edit(
        &mut self,
        Subject { home, pod, binding, .. }: Subject<'_>,
        wanted: &Translated,
    ) -> Result<(), Error> {
        let foreign = self.cx.foreign.current_pod(self.key, home).filter(|foreign| foreign.is_active());
        let Some((foreign, pods)) = foreign.zip(binding.of::<Pod>().updater()) else { return Ok(()) };
        let edits = edits::edits(pod, &foreign.object.open(), wanted);
        if edits.is_empty() || self.must_wait(home, POD) {
            return Ok(());
        }
        for edit in edits {
            match pods.merge_strategically(&foreign.name, edit.subresource, edit.patch).await {
                // A peer before 1.33 has no such subresource.
                Err(error) if edit.subresource == Some("resize") && (error.is_refusal() || error.is_not_found()) => {
                    let message = format!("{} refused the new size: {}", self.cx.peer.name, error.failure);
                    self.refused_resize = Some(Cause::new(Reason::Infeasible, message));
                    return Ok(());
                }
                written => self.note(&self.cx.foreign.pods, written.found()?),
            }
        }
        self.wrote(home, POD);
        Ok(())
    }
}
