//! Takes each home namespace through its life on the peer: gather, decide, act, publish the state, store the record.

pub mod bindings;
pub mod offloadings;
pub mod plan;
mod record;
mod tenancy;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, Pod};
use parking_lot::Mutex;
use plan::Eligibility;
use plan::lifecycle::{self, Contents, Decision, Found, LATER, Record, State, Step, View};
use record::Stored;
use tenancy::{Claims, Tenancy};
use tokio_util::task::AbortOnDropHandle;

use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{NamespaceOffloading, keys};
use crate::cluster::{ForeignObjects, Home, Peer, PeerState};
use crate::k8s::contention::Contention;
use crate::k8s::events::Recorder;
use crate::k8s::informer::{Informers, TOLERANCE};
use crate::k8s::names::is_dns_label;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::problems::Problem;
use crate::k8s::workqueue::backoff;
use crate::k8s::{Cluster, Error, Failure, Handlers, RequeueAfter, Store, WorkQueue};
use crate::namespaces::bindings::Bindings;
use crate::namespaces::plan::lifecycle::Watches;
use crate::ownership::plan::{Owner, is_owned_by};
use crate::pods::plan::home::HomePod;
use crate::pods::plan::lifecycle::must_leave;
use crate::storage;

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_api: Cluster,
    pub peer_informers: Informers,
    pub home_pods: Arc<Store<HomePod>>,
    pub foreign: Arc<ForeignObjects>,
    pub bindings: Arc<Bindings>,
    pub recorder: Arc<Recorder>,
}

struct Controller {
    cx: Context,
    queue: Arc<WorkQueue<String>>,
    tenancy: Tenancy,
    contention: Contention,
    /// The watches of each home namespace, and the UID of the foreign namespace that they watch.
    watching: Mutex<HashMap<String, (String, AbortOnDropHandle<()>)>>,
    /// The last eligibility of each namespace that has a NamespaceOffloading.
    eligibilities: Mutex<HashMap<String, Eligibility>>,
    /// Since when each namespace's passes have failed.
    failing: Mutex<HashMap<String, Instant>>,
}

impl Context {
    pub async fn run(self) {
        let this = Arc::new(Controller {
            queue: Arc::new(WorkQueue::new(&self.peer.name, "namespaces")),
            tenancy: Tenancy::new(self.peer.clone(), self.peer_api.clone()),
            contention: Contention::default(),
            watching: Mutex::default(),
            eligibilities: Mutex::default(),
            failing: Mutex::default(),
            cx: self,
        });
        let Self { home, peer, peer_informers, home_pods, .. } = &this.cx;
        let _handlers = Handlers::of(&this)
            .on(&home.offloadings.changes, |this, change| this.queue.add(change.key.namespace.clone()))
            .on(&home.namespaces.changes, |this, change| this.queue.add(change.key.name.clone()))
            .on(&home.claims.changes, |this, change| {
                let matters = change
                    .versions()
                    .any(|claim| [keys::SAME_DATA, keys::COPY_UNFINISHED].iter().any(|key| claim.json().contains(key)));
                this.queue.extend(matters.then(|| change.key.namespace.clone()));
            })
            .on(&this.cx.foreign.claims.changes, |this, change| this.queue.add(change.key.namespace.clone()))
            .on(&home.foreign_clusters.changes, |this, change| this.resync_if(change.key.name == this.cx.peer.name))
            .on(&home.informers.problems.changes, |this, problem| this.resync_if(Home::concerns_our_resources(problem)))
            .on(&peer.resync, |this, namespace| this.resync_if(namespace.is_none()))
            .on(&peer_informers.problems.changes, Controller::problem_changed)
            .on(&this.tenancy.labelled.changes, |this, change| {
                this.queue.extend(change.versions().filter_map(|foreign| foreign.labels.get(keys::NAMESPACE).cloned()));
            });
        let watch = async {
            peer.until(PeerState::is_up).await;
            tokio::join!(this.tenancy.watch(peer_informers), this.survey());
        };
        let on_listed = home_pods.listed("").map(|()| this.resync_if(true));
        tokio::join!(on_listed, watch, this.queue.run(4, |namespace| this.reconcile(namespace)));
    }
}

impl Controller {
    fn resync_if(&self, is_due: bool) {
        if is_due {
            self.queue.extend(self.cx.home.offloaded_namespaces());
            self.queue.extend(self.cx.bindings.remaining().into_iter().map(|(namespace, _)| namespace));
        }
    }

    fn problem_changed(&self, problem: &Problem) {
        if problem.is_of::<Namespace>() {
            self.cx.bindings.interrupt();
        }
        match &problem.namespace {
            Some(namespace) => self.queue.add(namespace.clone()),
            None => self.resync_if(problem.is_stale() || problem.is_of::<Namespace>()),
        }
    }

    /// Gives every namespace that may have something on the peer an entry.
    async fn survey(&self) {
        let Context { home, peer, bindings, .. } = &self.cx;
        peer.until(|state| state.addressing.is_some()).await;
        self.tenancy.labelled.listed("").await;
        // Recorded namespaces do not need the markers, so they do not wait long for them.
        let began = Instant::now();
        for failures in 1.. {
            let Err(error) = self.tenancy.read_markers().await else { break };
            tracing::warn!(%error, "cannot read the reserved namespaces");
            if began.elapsed() > TOLERANCE {
                break;
            }
            tokio::time::sleep(backoff(failures, &error)).await;
        }
        for namespace in self.tenancy.named().into_iter().chain(home.offloaded_namespaces()) {
            bindings.set(&peer.owner(&namespace, ""), State::Syncing(None), None);
        }
        bindings.mark_complete();
        peer.resync.emit(&None);
    }

    fn publish(&self, owner: &Owner, state: State, blocker: Option<Cause>) {
        let Context { home, peer, bindings, .. } = &self.cx;
        let is_forgotten = matches!(state, State::Lost(_)) && !home.is_offloaded(&owner.namespace);
        let is_news =
            if is_forgotten { bindings.remove(&owner.namespace) } else { bindings.set(owner, state, blocker) };
        if is_news {
            peer.resync.emit(&Some(owner.namespace.clone()));
        }
    }

    /// Other controllers learn of a change at home at once, however long the peer takes to answer.
    fn eligibility(&self, namespace: &str) -> Eligibility {
        let eligibility = self.cx.bindings.eligibility(namespace);
        let earlier = if self.cx.home.is_offloaded(namespace) {
            self.eligibilities.lock().insert(namespace.to_owned(), eligibility.clone())
        } else {
            self.eligibilities.lock().remove(namespace)
        };
        if earlier.is_some_and(|earlier| earlier != eligibility) {
            self.cx.peer.resync.emit(&Some(namespace.to_owned()));
        }
        eligibility
    }

    async fn reconcile(&self, namespace: String) -> Result<RequeueAfter, Error> {
        let Context { peer, peer_informers, home_pods, bindings, .. } = &self.cx;
        // The record is read first, so that a status is never written for a later spec than the eligibility's.
        let stored = Stored::read(&self.cx, &namespace).await?;
        let eligibility = self.eligibility(&namespace);
        if !home_pods.is_listed("") {
            return self.watch_early(&namespace, &stored).await.map(|()| None);
        }
        // Without the peer's nodes and namespaces, nothing can be decided either.
        let unlisted = peer_informers.problems.stale_everywhere().filter(|_| !bindings.is_complete());
        match peer.health().map(|health| health.and_then(|up| unlisted.map_or(Ok(up), Err))) {
            Some(Ok(_)) if bindings.is_complete() && self.is_cluster_recorded() => {}
            Some(Err(down)) => {
                let (owner, contents) = (peer.owner(&namespace, ""), self.contents(&namespace, &eligibility));
                let why = Cause::new(Reason::PeerUnavailable, down.message);
                let status = lifecycle::status_while_unseen(&owner, &eligibility, &contents, why);
                let requeue_after =
                    (status.is_some() && matches!(eligibility, Eligibility::Refused(_))).then_some(LATER);
                return stored.write(&self.cx, stored.record(), status).await.map(|()| requeue_after);
            }
            _ => return Ok(None),
        }
        let name = lifecycle::foreign_name(
            &eligibility,
            stored.record().as_ref(),
            || self.volumes(&namespace).iter().find_map(storage::plan::foreign_namespace),
            || self.tenancy.labelled_for(&namespace).into_iter().find(|name| !self.is_anothers(&namespace, name)),
        );
        let owner = peer.owner(&namespace, name.as_deref().unwrap_or_default());
        match self.advance(&owner, &eligibility, &stored).await {
            Ok(decision) => {
                self.failing.lock().remove(&namespace);
                stored.write(&self.cx, decision.record, decision.peer_status).await.map(|()| decision.requeue_after)
            }
            Err(error) => self.show_failure(&owner, &eligibility, &stored, &error).await.and(Err(error)),
        }
    }

    /// If the ForeignCluster were deleted before it names the cluster, nobody would clean up there.
    fn is_cluster_recorded(&self) -> bool {
        let recorded = self.cx.peer.latest().status.as_ref().and_then(|status| status.cluster_id.clone());
        self.cx.peer.identity().is_some_and(|identity| Some(identity.cluster_id) == recorded)
    }

    /// Whether home has recorded this foreign name for a namespace other than `namespace`.
    fn is_anothers(&self, namespace: &str, name: &str) -> bool {
        let holders = self.cx.home.offloadings.lookup(&format!("{}/{name}", self.cx.peer.name));
        holders.iter().any(|(key, _)| key.namespace != namespace)
    }

    /// Nothing can be decided until home's pods are listed, but the peer's objects can be listed meanwhile.
    async fn watch_early(&self, namespace: &str, stored: &Stored) -> Result<(), Error> {
        let Context { peer, bindings, .. } = &self.cx;
        let Some(record) = stored.record().filter(|_| peer.is_up() && bindings.is_complete()) else { return Ok(()) };
        let owner = peer.owner(namespace, &record.name);
        let found = self.tenancy.cached(&owner, record.uid.as_deref()).filter(|found| !found.deleting);
        self.follow(&owner, found.as_ref()).await
    }

    async fn advance(&self, owner: &Owner, eligibility: &Eligibility, stored: &Stored) -> Result<Decision, Error> {
        let Context { home, peer, bindings, .. } = &self.cx;
        let (Owner { namespace, foreign_namespace: name, .. }, record) = (owner, stored.record());
        let (recorded_uid, interruptions) =
            (record.as_ref().and_then(|record| record.uid.as_deref()), bindings.interruptions());
        // After a gap in its watch, the store may still show a namespace that has been replaced.
        let mut found = self.tenancy.cached(owner, recorded_uid);
        let mut is_current = found.is_some() && bindings.confirmed(namespace) == interruptions;
        if !is_current && !name.is_empty() {
            match self.tenancy.look_up(owner).await {
                // Without the right to read namespaces, the pods that are there are still served. Nothing is created.
                Err(error) if error.code() == Some(403) && found.is_some() => {}
                looked_up => {
                    found = looked_up?;
                    is_current = true;
                }
            }
        }
        let is_recorded = found.as_ref().is_some_and(|found| Some(found.uid.as_str()) == recorded_uid);
        let watches = self.watches(namespace);
        let view = View {
            owner,
            eligibility,
            record: record.as_ref(),
            was_ready: stored.was_ready(),
            found: found.as_ref(),
            accepted: stored.accepted_uid(),
            is_anothers: !is_recorded && self.is_anothers(namespace, name),
            shadows: name != namespace && home.namespaces.get(&Key::global(name)).is_some(),
            reserved: &self.tenancy.reserved(),
            watches: watches.as_ref(),
            contents: &self.contents(namespace, eligibility),
            retains_data: found.as_ref().is_some_and(|found| found.deleting)
                && self.volumes(namespace).iter().any(storage::plan::retains),
            is_unpeering: peer.latest().metadata.is_deleting(),
            is_deleted_at_home: home.namespaces.get(&Key::global(namespace)).is_none_or(|home| home.meta.deleting),
        };
        let mut decision = lifecycle::decide(&view);
        let mut peers_claims = Vec::new();
        if decision.step == Some(Step::Release) {
            let Claims { blocking, spared } =
                self.tenancy.claims_in(owner, &home.same_data(&peer.name, namespace)).await?;
            peers_claims = spared;
            let contents = Contents { volumes: blocking, ..Contents::default() };
            decision = lifecycle::decide(&View { contents: &contents, ..view.clone() });
        }
        self.follow(owner, found.as_ref().filter(|_| decision.watch)).await?;
        if decision.step == Some(Step::Acquire) {
            // Publishing that the namespace is on its way would clear each pod's reason, should the peer refuse again.
            let uid = Some(self.tenancy.acquire(owner, found.as_ref()).await?);
            if let Some((cause, offloading)) = plan::renaming(owner).zip(home.offloading(namespace)) {
                let metadata = &offloading.metadata;
                self.cx.recorder.record(cause.about::<NamespaceOffloading>(&metadata.key(), metadata.uid()));
            }
            return Ok(Decision { record: Some(Record { name: name.clone(), uid }), ..decision });
        }
        self.publish(owner, decision.state.clone(), decision.blocker.clone());
        if is_recorded && is_current && bindings.confirm(namespace, interruptions) {
            peer.resync.emit(&Some(namespace.clone()));
        }
        match (decision.step, &found, eligibility) {
            (Some(Step::RestoreLabels), Some(found), _) => self.restore_labels(owner, found, &mut decision).await?,
            (Some(Step::Release), Some(found), Eligibility::Refused(why))
                if self.may_release(namespace, is_recorded).await? =>
            {
                let is_released =
                    self.tenancy.release(owner, found, !peers_claims.is_empty(), why.reason.name()).await?;
                if !is_released {
                    let contents = Contents { peers_claims, ..Contents::default() };
                    decision = lifecycle::decide(&View { contents: &contents, ..view });
                }
            }
            _ => {}
        }
        Ok(decision)
    }

    /// How the namespace's watches are doing, if it has any.
    fn watches(&self, namespace: &str) -> Option<Watches> {
        let (uid, problems) = (self.watching.lock().get(namespace)?.0.clone(), &self.cx.peer_informers.problems);
        let is_stale = |problem: &Problem| problem.namespace.as_deref() == Some(namespace) && problem.is_stale();
        let of_pods = problems.find(|problem| is_stale(problem) && problem.is_of::<Pod>());
        Some(Watches {
            uid,
            listed: self.cx.foreign.listed(namespace).now_or_never().is_some(),
            pods_are_stale: of_pods.is_some(),
            stale: of_pods.or_else(|| problems.find(is_stale)),
        })
    }

    /// A NamespaceOffloading that cannot be read may hold the record of what looks like an orphan.
    async fn may_release(&self, namespace: &str, is_recorded: bool) -> Result<bool, Error> {
        let are_records_known = self.cx.home.unreadable::<NamespaceOffloading>(|_| true).is_none();
        Ok((is_recorded || are_records_known) && self.cx.bindings.confirms_refusal(namespace).await?)
    }

    async fn restore_labels(&self, owner: &Owner, found: &Found, decision: &mut Decision) -> Result<(), Error> {
        let peer = &self.cx.peer;
        let why = if self.contention.pause(&found.uid).is_some() {
            "something there keeps changing them".to_owned()
        } else {
            match self.tenancy.restore_labels(owner, found).await {
                Err(error) if error.is_refusal() => match peer.tenant().filter(|account| is_dns_label(account)) {
                    Some(account) => format!("the account may not patch it. There, run: spillway invite {account}"),
                    None => error.to_string(),
                },
                Ok(false) => {
                    format!("its ConfigMap {} has other labels, so another home may use it too", keys::NAMESPACE_MARKER)
                }
                restored => return restored.map(|_| self.contention.wrote(&found.uid)),
            }
        };
        if let Some(Ok(remark)) = &mut decision.peer_status {
            let lost = format!("Namespace {} on {} works, but has lost our labels", owner.foreign_namespace, peer.name);
            *remark = Cause::new(Reason::LabelsLost, format!("{lost}: {why}"));
        }
        Ok(())
    }

    /// A refusal of a namespace that home wants shows at once, and any other failure once it has lasted.
    async fn show_failure(
        &self,
        owner: &Owner,
        eligibility: &Eligibility,
        stored: &Stored,
        error: &Error,
    ) -> Result<(), Error> {
        let (peer, record) = (&self.cx.peer, stored.record());
        let since = *self.failing.lock().entry(owner.namespace.clone()).or_insert_with(Instant::now);
        let is_wanted = !matches!(eligibility, Eligibility::Refused(_));
        let cause = if error.is_refusal() && is_wanted {
            Cause::new(Reason::NamespaceRefused, format!("{} refused: {error}", peer.name))
        } else if since.elapsed() > TOLERANCE {
            Cause::new(
                Reason::NamespaceUnreadable,
                format!("{} fails on namespace {}: {error}", peer.name, owner.foreign_namespace),
            )
        } else {
            return Ok(());
        };
        if !self.cx.bindings.is_open(&owner.namespace) {
            let why = cause.clone();
            let is_absent = is_wanted && record.is_none() && error.is_refusal();
            self.publish(owner, if is_absent { State::Lost(why) } else { State::Syncing(Some(why)) }, None);
        }
        let peer_status =
            lifecycle::status_while_unseen(owner, eligibility, &self.contents(&owner.namespace, eligibility), cause);
        stored.write(&self.cx, record, peer_status).await
    }

    /// Keeps the namespace's watches on this foreign namespace, or on none.
    async fn follow(&self, owner: &Owner, found: Option<&Found>) -> Result<(), Error> {
        let (Context { peer_informers, foreign, .. }, namespace) = (&self.cx, &owner.namespace);
        let watched = self.watching.lock().get(namespace).map(|(uid, _)| uid.clone());
        let is_watched = watched.as_ref() == found.map(|found| &found.uid);
        if let Some((_, task)) = (!is_watched).then(|| self.watching.lock().remove(namespace)).flatten() {
            // The binding closes first, so that nobody takes the emptied stores for the truth.
            self.publish(owner, State::Syncing(None), None);
            task.abort();
            task.await.ok();
        }
        let Some(found) = found else { return Ok(()) };
        let is_refused = |problem: &Problem| {
            problem.namespace.as_ref() == Some(namespace) && problem.failure().is_some_and(Failure::is_refusal)
        };
        if !found.deleting && (!is_watched || peer_informers.problems.any(is_refused)) {
            self.tenancy.authorise(owner, &found.uid).await?;
        }
        if !is_watched {
            let (informers, foreign, queue, owner) =
                (peer_informers.clone(), foreign.clone(), self.queue.clone(), owner.clone());
            let peer = self.cx.peer.clone();
            let task = tokio::spawn(async move {
                let announce = foreign.listed(&owner.namespace).map(|()| queue.add(owner.namespace.clone()));
                tokio::join!(foreign.watch(&peer, &informers, &owner), announce);
            });
            self.watching.lock().insert(namespace.clone(), (found.uid.clone(), AbortOnDropHandle::new(task)));
        }
        Ok(())
    }

    /// Home's volumes that stand for data of this namespace on the peer.
    fn volumes(&self, namespace: &str) -> Vec<PersistentVolume> {
        let (labels, volumes) = (self.cx.peer.owner(namespace, "").labels(), self.cx.home.volumes.lookup(namespace));
        volumes
            .iter()
            .map(|(_, volume)| volume.open())
            .filter(|volume| is_owned_by(&volume.metadata, &labels))
            .collect()
    }

    /// What keeps the namespace on the peer. It is not looked for while home wants the namespace there.
    fn contents(&self, namespace: &str, eligibility: &Eligibility) -> Contents {
        if matches!(eligibility, Eligibility::Granted(_)) {
            return Contents::default();
        }
        let unoffloaded = self.cx.home.unoffloaded_at(namespace);
        let home_pods = self.cx.home_pods.under(namespace, "").into_iter();
        let home_pods =
            home_pods.filter(|(_, pod)| !pod.phase.is_final() && must_leave(pod, &pod.object.open(), unoffloaded));
        let foreign_pods = self.cx.foreign.pods.under(namespace, "").into_iter();
        let foreign_pods = foreign_pods.filter(|(_, pod)| !pod.phase.is_final());
        let describe = |volume: &PersistentVolume| {
            format!("{} (claim {})", volume.metadata.name(), storage::plan::claim_of(volume).0.name)
        };
        Contents {
            home_pods: home_pods.map(|(key, _)| key.name).collect(),
            foreign_pods: foreign_pods.map(|(key, _)| key.name).collect(),
            volumes: self.volumes(namespace).iter().map(describe).collect(),
            peers_claims: Vec::new(),
        }
    }
}
