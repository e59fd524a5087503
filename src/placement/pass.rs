//! One pass over the pods that wait for placement, the most important and oldest first.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;

use super::Controller;
use super::plan::{self, Candidate, OFFER_TIMEOUT, Trial, Unbound};
use super::snapshot::{NodeInfos, Offer, Snapshot};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{ForeignClusterSpec, Strategy, keys};
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Error, RequeueAfter};
use crate::namespaces;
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

impl Controller {
    pub(super) async fn pass(&self) -> Result<RequeueAfter, Error> {
        let now = Timestamp::now();
        let wants = |key: &Key, pod: &Unbound| {
            pod.gate.is_some()
                || (pod.unschedulable && self.strategy(key).is_some_and(|strategy| strategy != Strategy::Manual))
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
        let writes: Vec<_> = changes.iter().map(|(old, new)| self.commit(old, new)).collect();
        let outcomes: Vec<_> = stream::iter(writes).buffer_unordered(16).collect().await;
        let pause = if changes.len() == BATCH { Duration::ZERO } else { RECHECK };
        outcomes.into_iter().collect::<Result<(), _>>().map(|()| Some(pause))
    }

    fn strategy(&self, pod: &Key) -> Option<Strategy> {
        Some(self.home.offloading(&pod.namespace)?.spec.strategy)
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

    /// The pod as it is and as it should be, if it is to change.
    fn consider(&self, key: &Key, unbound: &Arc<Unbound>, infos: &mut NodeInfos, now: Timestamp) -> Option<(Pod, Pod)> {
        if unbound.gate.is_none()
            && self.explained.has(unbound.pod.uid())
            && !infos.iter().any(|(_, info)| info.free.covers(&unbound.pod.requests))
        {
            return None;
        }
        let (pod, strategy) = (unbound.pod.object.open(), unbound.gate.or(self.strategy(key))?);
        // Until its claims exist, nobody can tell where the pod belongs, and the scheduler could not bind it either.
        let sites: Vec<_> = unbound
            .pod
            .claims()
            .map(|claim| Some(self.home.locate_claim(&Key::new(&key.namespace, claim))?.0))
            .collect::<Option<_>>()?;
        let peers = self.home.foreign_clusters.values();
        let can_leave = !sites.contains(&Site::Home)
            && (unbound.pod.obstacle(&ForeignClusterSpec::default()).is_none()
                || peers.iter().any(|peer| unbound.pod.obstacle(&peer.spec).is_none()));
        let candidate = Candidate { pod: &unbound.pod, spec: pod.spec.as_ref()?, data: &sites };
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
        let placed = plan::placed(&pod, strategy, node.as_deref(), pinned, now);
        Some((pod, placed))
    }

    /// Chooses a virtual node, and counts the pod on it.
    fn reserve(
        &self,
        key: &Key,
        unbound: &Arc<Unbound>,
        candidate: &Candidate,
        strategy: Strategy,
        nodes: &mut NodeInfos,
    ) -> Option<String> {
        let usable = nodes.iter().enumerate().filter_map(|(index, (view, node))| {
            let binding = view
                .bindings
                .get(&key.namespace)
                .filter(|binding| binding.state().may_create() && !node.is_offered(candidate.spec))?;
            Some((index, binding.owner, view.peer.config()))
        });
        let usable: Vec<_> = usable.collect();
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
        node.reserve(candidate.spec, &unbound.pod.requests, owner);
        METRICS.placements.with_label_values(&[owner.peer.as_str(), "offered"]).inc();
        let offer = Offer {
            key: key.clone(),
            pod: unbound.clone(),
            node: node.spec.name.clone(),
            made: Instant::now(),
            left: None,
        };
        self.offers.lock().insert(unbound.pod.uid().to_owned(), offer);
        Some(node.spec.name.clone())
    }

    async fn commit(&self, old: &Pod, new: &Pod) -> Result<(), Error> {
        let (key, uid) = (old.metadata.key(), old.metadata.uid());
        let written = self.home.api.namespaced(&key.namespace).change(None, old, new).await;
        let Err(error) = written.map(|written| self.unbound.note("", written)) else { return Ok(()) };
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
