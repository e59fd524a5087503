//! One pass over the pods that wait for placement, the most important and oldest first.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Binding, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::Controller;
use super::plan::hosts::{self, Resident};
use super::plan::{self, Candidate, NodeInfo, OFFER_TIMEOUT, Trial, Unbound};
use super::snapshot::{NodeInfos, Offer, Snapshot};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{ForeignClusterSpec, Strategy, keys};
use crate::k8s::object::{Key, MetaExt, named};
use crate::k8s::{Absence, Error, RequeueAfter};
use crate::namespaces;
use crate::pods::plan::home::HomePod;
use crate::pods::plan::platform::tie_to_home;
use crate::storage::plan::Site;
use crate::telemetry::metrics::METRICS;

const RECHECK: Duration = Duration::from_secs(1);
/// How long a gated pod waits for a namespace that was applied along with it to be set up.
const SET_UP_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);
/// How long a gated pod waits for the operator's replicas that serve other peers to make an offer.
const SHARING_TIMEOUT: SignedDuration = SignedDuration::from_secs(2);
/// Covers the lag between the watch that loses a bound pod and the one that gains it.
const HANDOVER: Duration = Duration::from_secs(1);

/// The most pods that one pass changes. Each is held whole, and its offer ages, until it is written.
const BATCH: usize = 48;

/// A pod as it is and as it should be.
struct Change {
    old: Pod,
    new: Pod,
    choice: Option<Choice>,
}

struct Choice {
    node: String,
    peer: String,
    needs_our_binding: bool,
}

impl Controller {
    pub(super) async fn pass(&self) -> Result<RequeueAfter, Error> {
        let now = Timestamp::now();
        let wants = |key: &Key, pod: &Unbound| {
            let is_ours = |strategy| strategy != Strategy::Manual || pod.pod.has_host_rules;
            pod.gate.is_some() || (pod.unschedulable && self.strategy(key, pod).is_some_and(is_ours))
        };
        let mut waiting = self
            .unbound
            .select(|key, pod| (!pod.pod.is_deleting() && wants(key, pod)).then(|| (key.clone(), pod.clone())));
        self.expire_offers();
        self.snapshot.lock().take_if(|snapshot| !snapshot.is_current());
        let needs_recheck = !waiting.is_empty() || !self.offers.lock().is_empty() || self.snapshot.lock().is_some();
        waiting.retain(|(_, pod)| {
            (pod.gate.is_some() || pod.offered_at.is_none_or(|at| now.duration_since(at) > OFFER_TIMEOUT))
                && !self.failed.has(pod.pod.uid())
                && !self.offers.lock().contains_key(pod.pod.uid())
        });
        if waiting.is_empty() {
            return Ok(needs_recheck.then_some(RECHECK));
        }
        waiting.sort_by_key(|(_, pod)| (-pod.priority, pod.created));
        let changes: Vec<_> = {
            let mut snapshot = self.snapshot.lock();
            let infos = &mut snapshot
                .get_or_insert_with(|| Snapshot::take(&self.home, &self.peers.all(), &self.offers.lock()))
                .nodes;
            waiting.iter().filter_map(|(key, unbound)| self.consider(key, unbound, infos, now)).take(BATCH).collect()
        };
        let writes: Vec<_> = changes.iter().map(|change| self.commit(change)).collect();
        let outcomes: Vec<_> = stream::iter(writes).buffer_unordered(16).collect().await;
        let pause = if changes.len() == BATCH { Duration::ZERO } else { RECHECK };
        outcomes.into_iter().collect::<Result<(), _>>().map(|()| Some(pause))
    }

    fn strategy(&self, key: &Key, pod: &Unbound) -> Option<Strategy> {
        pod.gate.or_else(|| {
            let stated = self.home.offloading(&key.namespace)?.spec.strategy;
            Some(if pod.places_itself { Strategy::Manual } else { stated })
        })
    }

    /// Whether pods should still be pinned to peers. The webhook goes on gating them for a moment after a namespace has
    /// left Remote, and a pin is for good.
    fn is_still_remote(&self, namespace: &str) -> bool {
        match self.home.offloading(namespace) {
            Some(offloading) => namespaces::plan::placement_label(&offloading) == Some("Remote"),
            None => self
                .home
                .namespaces
                .get(&Key::global(namespace))
                .is_none_or(|found| found.labels.contains_key(keys::PLACEMENT)),
        }
    }

    fn expire_offers(&self) {
        self.offers.lock().retain(|uid, offer| {
            if self.unbound.get(&offer.key).is_none_or(|pod| pod.pod.uid() != uid) {
                offer.left.get_or_insert_with(Instant::now);
            }
            offer.made.elapsed() < OFFER_TIMEOUT.unsigned_abs()
                && offer.left.is_none_or(|left| left.elapsed() < HANDOVER)
        });
    }

    /// Decides on one pod, and gives `None` if it goes on waiting.
    fn consider(&self, key: &Key, unbound: &Arc<Unbound>, infos: &mut NodeInfos, now: Timestamp) -> Option<Change> {
        if unbound.gate.is_none()
            && self.explained.has(unbound.pod.uid())
            && !infos.iter().any(|(_, info)| info.free.covers(&unbound.pod.requests))
        {
            return None;
        }
        let (pod, strategy) = (unbound.pod.object.open(), self.strategy(key, unbound)?);
        let sites = self.sites(key, unbound, now)?;
        let tie = tie_to_home(&pod).filter(|_| strategy != Strategy::Manual);
        tie.iter().for_each(|why| self.recorder.record(why.about::<Pod>(key, unbound.pod.uid())));
        let peers = self.home.foreign_clusters.values();
        let can_leave = tie.is_none()
            && !sites.contains(&Site::Home)
            && (unbound.pod.obstacle(&ForeignClusterSpec::default()).is_none()
                || peers.iter().any(|peer| unbound.pod.obstacle(&peer.spec).is_none()));
        let candidate = Candidate {
            namespace: &self.home.namespace(&key.namespace),
            pod: &unbound.pod,
            spec: pod.spec.as_ref()?,
            data: &sites,
        };
        let node = if can_leave && !unbound.other_gates {
            self.reserve(key, unbound, &candidate, strategy, infos)
        } else {
            None
        };

        let is_set_up = self.peers.all().iter().any(|peer| peer.bindings.is_open(&key.namespace));
        let has_peers_served_elsewhere = peers.len() > self.peers.all().len();
        let timeout = if !is_set_up {
            SET_UP_TIMEOUT
        } else if has_peers_served_elsewhere {
            SHARING_TIMEOUT
        } else {
            SignedDuration::ZERO
        };
        let is_early = can_leave && now.duration_since(unbound.created) < timeout;
        if node.is_none() && (unbound.gate.is_none() || is_early) {
            return None;
        }
        let pinned = can_leave && unbound.gate == Some(Strategy::Remote) && self.is_still_remote(&key.namespace);
        if pinned && !self.home.is_offloaded(&key.namespace) {
            self.recorder.record(namespaces::plan::not_offloaded(&key.namespace).about::<Pod>(key, unbound.pod.uid()));
        }
        let offered = node.as_ref().map(|choice| choice.node.as_str()).filter(|_| strategy != Strategy::Manual);
        Some(Change { new: plan::placed(&pod, strategy, offered, pinned, now), old: pod, choice: node })
    }

    /// Where the data of each of the pod's claims is. Until they all exist, nobody can tell where the pod belongs.
    fn sites(&self, key: &Key, unbound: &Unbound, now: Timestamp) -> Option<Vec<Site>> {
        let locate = |claim: &str| {
            let found = self.home.locate_claim(&Key::new(&key.namespace, claim));
            // Our gate keeps the scheduler from saying so.
            if found.is_none() && unbound.gate.is_some() && now.duration_since(unbound.created) > SET_UP_TIMEOUT {
                self.recorder.record(crate::storage::plan::missing(claim).about::<Pod>(key, unbound.pod.uid()));
            }
            Some(found?.0)
        };
        unbound.pod.claims().map(locate).collect()
    }

    /// Chooses a virtual node, and counts the pod on it.
    fn reserve(
        &self,
        key: &Key,
        unbound: &Arc<Unbound>,
        candidate: &Candidate,
        strategy: Strategy,
        nodes: &mut NodeInfos,
    ) -> Option<Choice> {
        let is_open = |node: &NodeInfo| match (strategy, node.needs_our_binding(candidate)) {
            (Strategy::Manual, must_bind) => must_bind && node.is_offered(candidate.spec),
            // Binding would take the choice from home's scheduler, so that gets the first turn.
            (Strategy::Anywhere, true) => unbound.gate.is_none(),
            (_, must_bind) => must_bind || !node.is_offered(candidate.spec),
        };
        let usable = nodes.iter().enumerate().filter_map(|(index, (view, node))| {
            let binding =
                view.bindings.get(&key.namespace).filter(|binding| binding.state().may_create() && is_open(node))?;
            Some((index, binding.owner, view.peer.config()))
        });
        let mut usable: Vec<_> = usable.collect();
        let has_company = |(_, node): &(_, NodeInfo)| node.has_company_for(candidate);
        if candidate.pod.has_host_rules && nodes.iter().any(has_company) {
            usable.retain(|(index, ..)| has_company(&nodes[*index]));
        }
        let trials = usable.iter().map(|(index, owner, config)| {
            let (view, node) = &nodes[*index];
            Trial {
                candidate,
                node,
                peer: config.spec(),
                owner,
                has_handed_back: view.hand_backs.has(candidate.pod, &node.spec.name),
            }
        });
        let (index, owner, _) = match plan::choose(&trials.collect::<Vec<_>>()) {
            Ok(chosen) => &usable[chosen],
            Err(objections) if !objections.is_empty() && (unbound.unschedulable || strategy == Strategy::Remote) => {
                let cause =
                    Cause::new(Reason::NoPeerFits, format!("No peer can take the pod now. {}.", objections.join("; ")));
                self.recorder.record(cause.about::<Pod>(key, unbound.pod.uid()));
                self.explained.note(unbound.pod.uid().to_owned());
                return None;
            }
            Err(_) => return None,
        };
        let (_, node) = &mut nodes[*index];
        node.reserve(candidate);
        let offer = Offer {
            key: key.clone(),
            pod: unbound.clone(),
            node: node.spec.name.clone(),
            made: Instant::now(),
            left: None,
        };
        self.offers.lock().insert(unbound.pod.uid().to_owned(), offer);
        Some(Choice {
            node: node.spec.name.clone(),
            peer: owner.peer.clone(),
            needs_our_binding: node.needs_our_binding(candidate),
        })
    }

    /// Whether the pods that this one must share a host with all run somewhere else. No store has home's own pods.
    async fn has_company_elsewhere(&self, pod: &Pod, node: &str) -> Result<bool, Error> {
        let Some(spec) = pod.spec.as_ref().filter(|spec| hosts::keeps_company(spec)) else { return Ok(false) };
        let namespace = pod.metadata.namespace();
        let bound = self
            .home
            .api
            .namespaced::<Pod>(namespace)
            .fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed");
        let namespace = &self.home.namespace(namespace);
        let (newcomer, bound) =
            (Resident::new(namespace, &Arc::new(HomePod::of(pod))), bound.list_as::<HomePod>().await?);
        let company: Vec<_> = bound
            .into_iter()
            .map(Arc::new)
            .filter(|other| newcomer.must_join(spec, &Resident::new(namespace, other)))
            .collect();
        Ok(!company.is_empty() && company.iter().all(|other| *other.node != *node))
    }

    async fn write(&self, Change { old, new, choice }: &Change) -> Result<(), Error> {
        let (pods, name) = (self.home.api.namespaced(old.metadata.namespace()), old.metadata.name());
        self.unbound.note("", pods.change(None, old, new).await?);
        let Some(Choice { node, peer, needs_our_binding }) = choice else { return Ok(()) };
        if *needs_our_binding {
            let metadata = ObjectMeta { uid: old.metadata.uid.clone(), ..named(name) };
            let target = ObjectReference { name: Some(node.clone()), ..ObjectReference::default() };
            pods.post(name, "binding", &Binding { metadata, target }).await.found()?;
        }
        METRICS.placements.with_label_values(&[peer.as_str(), "offered"]).inc();
        Ok(())
    }

    async fn commit(&self, change: &Change) -> Result<(), Error> {
        let (key, uid) = (change.old.metadata.key(), change.old.metadata.uid());
        if let Some(choice) = change.choice.as_ref().filter(|choice| choice.needs_our_binding)
            && self.has_company_elsewhere(&change.old, &choice.node).await?
        {
            self.offers.lock().remove(uid);
            self.failed.note(uid.to_owned());
            let cause = Cause::new(
                Reason::NoPeerFits,
                "No peer can take the pod: those that it must share a host with run elsewhere.",
            );
            self.recorder.record(cause.about::<Pod>(&key, uid));
            return Ok(());
        }
        let Err(error) = self.write(change).await else { return Ok(()) };
        self.offers.lock().remove(uid);
        if !error.is_conflict() {
            self.failed.note(uid.to_owned());
        }
        if !error.is_refusal() {
            return Err(error);
        }
        // One pod that a policy at home will not let us change must not hold up the rest.
        let message = format!("Home refused the change that offers this pod to a peer: {}", error.failure);
        self.recorder.record(Cause::new(Reason::PlacementRefused, message).about::<Pod>(&key, uid));
        Ok(())
    }
}
