//! Takes each home namespace through its life on the peer: gather, decide, act, publish the state, store the record.

pub mod offloadings;
pub mod plan;
mod record;
mod tenancy;
mod watches;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::api::condition::Cause;
use crate::api::keys;
use crate::cluster::Peer;
use crate::k8s::informer::TOLERANCE;
use crate::k8s::object::{Key, name_of, text};
use crate::k8s::workqueue::backoff;
use crate::k8s::{Cluster, Error, RequeueAfter, WorkQueue, kind};
use crate::ownership::plan::{Owner, is_owned_by};
use crate::pods::plan::lifecycle::must_leave;
use crate::storage;
use plan::Admission;
use plan::lifecycle::{self, Contents, Decision, Found, LATER, Record, State, Step, View};
use record::Stored;
use tenancy::Tenancy;

struct Controller {
    peer: Arc<Peer>,
    queue: Arc<WorkQueue<String>>,
    tenancy: Tenancy,
    /// The watches of each home namespace, and the UID of the foreign namespace that they watch.
    watching: Mutex<HashMap<String, (String, AbortOnDropHandle<()>)>>,
    /// The last admission of each namespace that has a NamespaceOffloading.
    admissions: Mutex<HashMap<String, Admission>>,
    /// Since when each namespace's passes have failed.
    failing: Mutex<HashMap<String, Instant>>,
}

pub async fn run(peer: Arc<Peer>, api: Cluster) {
    let controller = Controller {
        queue: WorkQueue::new(&peer.name, "namespaces"),
        tenancy: Tenancy::new(peer.clone(), api),
        watching: Mutex::default(),
        admissions: Mutex::default(),
        failing: Mutex::default(),
        peer: peer.clone(),
    };
    let [on_offloading, on_namespace, on_labelled, on_trouble] = std::array::from_fn(|_| controller.queue.clone());
    let everything = {
        let (peer, queue) = (peer.clone(), controller.queue.clone());
        move || {
            queue.extend(peer.home.offloaded_namespaces());
            queue.extend(peer.bindings.remaining().into_iter().map(|(namespace, _)| namespace));
        }
    };
    let [on_resync, on_labels, on_stale, on_unreadable] = std::array::from_fn(|_| everything.clone());
    let name = peer.name.clone();
    let _triggers = [
        peer.home.offloadings.subscribe(move |change| on_offloading.add(change.key.namespace.clone())),
        peer.home.namespaces.subscribe(move |change| on_namespace.add(change.key.name.clone())),
        controller.tenancy.labelled.subscribe(move |change| {
            let states = change.old.iter().chain(&change.new);
            on_labelled.extend(states.filter_map(|foreign| foreign.labels.get(keys::NAMESPACE).cloned()));
        }),
        peer.informers.problems.subscribe(move |problem| match &problem.namespace {
            Some(namespace) => on_trouble.add(namespace.clone()),
            None if problem.is_stale() => on_stale(),
            None => {}
        }),
        peer.home.informers.problems.subscribe(move |problem| {
            if [kind::OFFLOADINGS, kind::FOREIGN_CLUSTERS].contains(&problem.kind) {
                on_unreadable();
            }
        }),
        peer.resync.subscribe(move |namespace| {
            if namespace.is_none() {
                on_resync();
            }
        }),
        peer.home.foreign_clusters.subscribe(move |change| {
            if change.key.name == name {
                on_labels();
            }
        }),
    ];
    let on_listed = peer.home_pods_listed().map(|()| everything());
    let watch = async {
        peer.until(|state| state.is_up()).await;
        tokio::join!(controller.tenancy.watch(), controller.survey());
    };
    tokio::join!(on_listed, watch, controller.queue.run(4, |namespace| controller.reconcile(namespace)));
}

impl Controller {
    async fn survey(&self) {
        let peer = &self.peer;
        peer.until(|state| state.addressing.is_some()).await;
        self.tenancy.labelled.listed("").await;
        // Recorded namespaces do not need the claims, so they do not wait long for them.
        let began = Instant::now();
        for failures in 1.. {
            let Err(error) = self.tenancy.read_claims().await else { break };
            tracing::warn!(%error, "cannot read the reserved namespaces");
            if began.elapsed() > TOLERANCE {
                break;
            }
            tokio::time::sleep(backoff(failures, &error)).await;
        }
        for namespace in self.tenancy.named().into_iter().chain(peer.home.offloaded_namespaces()) {
            peer.bindings.set(&peer.owner(&namespace, ""), State::Syncing(None), None);
        }
        peer.bindings.mark_complete();
        peer.resync.emit(&None);
    }

    fn publish(&self, owner: &Owner, state: State, blocker: Option<Cause>) {
        let (peer, namespace, is_open) = (&self.peer, &owner.namespace, state.is_open());
        let is_forgotten = matches!(state, State::Lost(_)) && !peer.home.is_offloaded(namespace);
        if if is_forgotten { peer.bindings.remove(namespace) } else { peer.bindings.set(owner, state, blocker) } {
            if !is_open {
                peer.sync_status.forget(namespace);
            }
            peer.resync.emit(&Some(namespace.clone()));
        }
    }

    /// Features learn of a change at home at once, however long the peer takes to answer.
    fn admission(&self, namespace: &str) -> Admission {
        let admission = self.peer.admission(namespace);
        let earlier = if self.peer.home.is_offloaded(namespace) {
            self.admissions.lock().insert(namespace.to_owned(), admission.clone())
        } else {
            self.admissions.lock().remove(namespace)
        };
        if earlier.is_some_and(|earlier| earlier != admission) {
            self.peer.resync.emit(&Some(namespace.to_owned()));
        }
        admission
    }

    async fn reconcile(&self, namespace: String) -> Result<RequeueAfter, Error> {
        // The record is read first, so that a status is never written for a later spec than the admission's.
        let stored = Stored::read(&self.peer, &namespace).await?;
        let (peer, admission) = (&self.peer, self.admission(&namespace));
        if peer.home_pods_listed().now_or_never().is_none() {
            return self.get_ahead(&namespace, &stored).await.map(|()| None);
        }
        // Without the peer's nodes and namespaces, nothing can be decided either.
        let unlisted = peer.informers.problems.stale_everywhere().filter(|_| !peer.bindings.is_complete());
        match peer.health().map(|health| health.and_then(|up| unlisted.map_or(Ok(up), Err))) {
            Some(Ok(_)) if peer.bindings.is_complete() && self.is_cluster_recorded() => {}
            Some(Err(down)) => {
                let (owner, contents) = (peer.owner(&namespace, ""), self.contents(&namespace, &admission));
                let peer_status = lifecycle::status_while_unseen(
                    &owner,
                    &admission,
                    &contents,
                    Cause::new("PeerUnavailable", down.message),
                );
                let requeue_after =
                    (peer_status.is_some() && matches!(admission, Admission::Refused(_))).then_some(LATER);
                return stored.write(peer, stored.record(), peer_status).await.map(|()| requeue_after);
            }
            _ => return Ok(None),
        }
        let name = lifecycle::foreign_name(
            &admission,
            stored.record().as_ref(),
            || self.volumes(&namespace).iter().find_map(storage::plan::foreign_namespace),
            || {
                self.tenancy
                    .labelled_for(&namespace)
                    .into_iter()
                    .find(|name| !record::is_anothers(peer, &namespace, name))
            },
        );
        let owner = peer.owner(&namespace, name.as_deref().unwrap_or_default());
        match self.advance(&owner, &admission, &stored).await {
            Ok(decision) => {
                self.failing.lock().remove(&namespace);
                stored.write(peer, decision.record, decision.peer_status).await.map(|()| decision.requeue_after)
            }
            Err(error) => self.show_failure(&owner, &admission, &stored, &error).await.and(Err(error)),
        }
    }

    /// If the ForeignCluster were deleted before it names the cluster, nobody would clean up there.
    fn is_cluster_recorded(&self) -> bool {
        let recorded = self.peer.latest().status.as_ref().and_then(|status| status.cluster_id.clone());
        self.peer
            .state
            .borrow()
            .identity
            .as_ref()
            .is_some_and(|identity| Some(&identity.cluster_id) == recorded.as_ref())
    }

    /// Nothing can be decided until home's pods are listed, but the peer's objects can be listed meanwhile.
    async fn get_ahead(&self, namespace: &str, stored: &Stored) -> Result<(), Error> {
        let Some(record) = stored.record().filter(|_| self.peer.is_up() && self.peer.bindings.is_complete()) else {
            return Ok(());
        };
        let owner = self.peer.owner(namespace, &record.name);
        let found = self.tenancy.cached(&owner, record.uid.as_deref()).filter(|found| !found.deleting);
        self.follow(&owner, found.as_ref()).await
    }

    async fn advance(&self, owner: &Owner, admission: &Admission, stored: &Stored) -> Result<Decision, Error> {
        let (peer, Owner { namespace, foreign_namespace: name, .. }, record) = (&self.peer, owner, stored.record());
        let recorded_uid = record.as_ref().and_then(|record| record.uid.as_deref());
        let found = if name.is_empty() { None } else { self.tenancy.look_up(owner, recorded_uid).await? };
        let is_recorded = found.as_ref().is_some_and(|found| Some(found.uid.as_str()) == recorded_uid);
        let watched = self.watching.lock().get(namespace).map(|(uid, _)| uid.clone());
        let watches = watched.map(|uid| watches::progress(peer, namespace, uid));
        let view = View {
            owner,
            admission,
            record: record.as_ref(),
            was_ready: stored.was_ready(),
            found: found.as_ref(),
            accepted: stored.accepted_uid(),
            is_anothers: !is_recorded && !name.is_empty() && record::is_anothers(peer, namespace, name),
            shadows: name != namespace && peer.home.namespaces.get(&Key::global(name)).is_some(),
            reserved: &self.tenancy.reserved(),
            watches: watches.as_ref(),
            contents: &self.contents(namespace, admission),
            is_unpeering: peer.is_leaving(),
            is_deleted_at_home: peer.home.namespaces.get(&Key::global(namespace)).is_none_or(|home| home.meta.deleting),
        };
        let mut decision = lifecycle::decide(&view);
        if decision.step == Some(Step::Release) {
            let contents = Contents { volumes: self.tenancy.volumes_in(owner).await?, ..Contents::default() };
            decision = lifecycle::decide(&View { contents: &contents, ..view });
        }

        self.follow(owner, found.as_ref().filter(|_| decision.watch)).await?;
        if decision.step == Some(Step::Acquire) {
            // Publishing that it is on its way would clear each pod's reason, should the peer refuse again.
            let uid = Some(self.tenancy.acquire(owner, found.as_ref()).await?);
            return Ok(Decision { record: Some(Record { name: name.clone(), uid }), ..decision });
        }
        self.publish(owner, decision.state.clone(), decision.blocker.clone());
        match (decision.step, &found) {
            (Some(Step::RestoreLabels), Some(found)) => self.restore_labels(owner, found, &mut decision).await?,
            (Some(Step::Release), Some(found)) if self.may_release(namespace, is_recorded).await? => {
                self.tenancy.release(owner, found).await?;
            }
            _ => {}
        }
        Ok(decision)
    }

    /// A NamespaceOffloading that cannot be read may hold the record of what looks like an orphan.
    async fn may_release(&self, namespace: &str, is_recorded: bool) -> Result<bool, Error> {
        let are_records_known = self.peer.home.informers.problems.unreadable(kind::OFFLOADINGS, |_| true).is_none();
        Ok((is_recorded || are_records_known) && self.peer.confirms_refusal(namespace).await?)
    }

    async fn restore_labels(&self, owner: &Owner, found: &Found, decision: &mut Decision) -> Result<(), Error> {
        let peer = &self.peer;
        let why = if peer.contention.pause(&found.uid).is_some() {
            "something there keeps changing them".to_owned()
        } else {
            match self.tenancy.restore_labels(owner, found).await {
                Err(error) if error.is_refusal() => match peer.tenant() {
                    Some(account) => format!("the account may not patch it. There, run: spillway invite {account}"),
                    None => error.to_string(),
                },
                Ok(false) => {
                    format!("its ConfigMap {} has other labels, so another home may use it too", keys::NAMESPACE_CLAIM)
                }
                restored => return restored.map(|_| peer.contention.wrote(&found.uid)),
            }
        };
        if let Some(Ok(remark)) = &mut decision.peer_status {
            let lost = format!("Namespace {} on {} works, but has lost our labels", owner.foreign_namespace, peer.name);
            *remark = Cause::new("LabelsLost", format!("{lost}: {why}"));
        }
        Ok(())
    }

    /// A refusal of a namespace that home wants shows at once, and any other failure once it has lasted.
    async fn show_failure(
        &self,
        owner: &Owner,
        admission: &Admission,
        stored: &Stored,
        error: &Error,
    ) -> Result<(), Error> {
        let (peer, record) = (&self.peer, stored.record());
        let since = *self.failing.lock().entry(owner.namespace.clone()).or_insert_with(Instant::now);
        let is_wanted = !matches!(admission, Admission::Refused(_));
        let cause = if error.is_refusal() && is_wanted {
            Cause::new("NamespaceRefused", format!("{} refused: {error}", peer.name))
        } else if since.elapsed() > TOLERANCE {
            Cause::new(
                "NamespaceUnreadable",
                format!("{} fails on namespace {}: {error}", peer.name, owner.foreign_namespace),
            )
        } else {
            return Ok(());
        };
        if !peer.bindings.is_open(&owner.namespace) {
            let why = cause.clone();
            let is_absent = is_wanted && record.is_none() && error.is_refusal();
            self.publish(owner, if is_absent { State::Lost(why) } else { State::Syncing(Some(why)) }, None);
        }
        let peer_status =
            lifecycle::status_while_unseen(owner, admission, &self.contents(&owner.namespace, admission), cause);
        stored.write(peer, record, peer_status).await
    }

    /// Keeps the namespace's watches on this foreign namespace, or on none.
    async fn follow(&self, owner: &Owner, found: Option<&Found>) -> Result<(), Error> {
        let (peer, namespace) = (&self.peer, &owner.namespace);
        let watched = self.watching.lock().get(namespace).map(|(uid, _)| uid.clone());
        let is_watched = watched.as_ref() == found.map(|found| &found.uid);
        if let Some((_, task)) = (!is_watched).then(|| self.watching.lock().remove(namespace)).flatten() {
            // The binding closes first, so that nobody takes the emptied caches for the truth.
            self.publish(owner, State::Syncing(None), None);
            task.abort();
            task.await.ok();
        }
        let Some(found) = found else { return Ok(()) };
        if !found.deleting && (!is_watched || watches::is_refused(peer, namespace)) {
            self.tenancy.authorise(owner).await?;
        }
        if !is_watched {
            let (peer, queue, owner) = (peer.clone(), self.queue.clone(), owner.clone());
            let task = tokio::spawn(async move {
                let announce = watches::listed(&peer, &owner.namespace).map(|()| queue.add(owner.namespace.clone()));
                tokio::join!(watches::fill(&peer, &owner), announce);
            });
            self.watching.lock().insert(namespace.clone(), (found.uid.clone(), AbortOnDropHandle::new(task)));
        }
        Ok(())
    }

    /// Home's volumes that stand for data of this namespace on the peer.
    fn volumes(&self, namespace: &str) -> Vec<serde_json::Value> {
        let labels = self.peer.owner(namespace, "").labels();
        let mention = format!(r#""{}":"{namespace}""#, keys::NAMESPACE);
        let named =
            self.peer.home.volumes.select(|_, volume| {
                (volume.meta.ownership.is_some() && volume.mentions(&mention)).then(|| volume.open())
            });
        named.into_iter().filter(|volume| is_owned_by(volume, &labels)).collect()
    }

    /// Nothing, for a namespace that is to stay.
    fn contents(&self, namespace: &str, admission: &Admission) -> Contents {
        if matches!(admission, Admission::Granted(_)) {
            return Contents::default();
        }
        let (peer, unoffloaded) = (&self.peer, self.peer.home.unoffloaded_at(namespace));
        let home_pods = peer.home_pods.under(namespace, "").into_iter();
        let home_pods =
            home_pods.filter(|(_, pod)| !pod.phase.is_final() && must_leave(pod, &pod.object.open(), unoffloaded));
        let foreign_pods = peer.ours.pods.under(namespace, "").into_iter();
        let foreign_pods = foreign_pods.filter(|(_, pod)| !pod.phase.is_final() && peer.is_up());
        let describe = |volume| format!("{} (claim {})", name_of(volume), text(&volume["spec"]["claimRef"]["name"]));
        Contents {
            home_pods: home_pods.map(|(key, _)| key.name).collect(),
            foreign_pods: foreign_pods.map(|(key, _)| key.name).collect(),
            volumes: self.volumes(namespace).iter().map(describe).collect(),
        }
    }
}
