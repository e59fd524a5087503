//! One pass over the pods that wait for placement, the most important and oldest first.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde_json::{Value, json};

use super::Placer;
use super::plan::{self, NodeInfo, OFFER_TIMEOUT, Unbound};
use super::snapshot::{NodeInfos, Offer, Snapshot};
use crate::api::condition::Cause;
use crate::api::{Strategy, keys};
use crate::cluster::Peer;
use crate::k8s::error::Absence;
use crate::k8s::events::Notice;
use crate::k8s::object::{Key, uid_of};
use crate::k8s::{Error, RequeueAfter, kind};
use crate::namespaces;
use crate::storage::plan::Site;
use crate::telemetry::metrics::METRICS;

const RECHECK: Duration = Duration::from_secs(1);
/// How long a gated pod waits for a namespace that was applied along with it to be set up.
const SET_UP_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);
/// How long it waits for the replicas that serve other peers to make an offer.
const SHARING_TIMEOUT: SignedDuration = SignedDuration::from_secs(2);
/// Covers the lag between the watch that loses a bound pod and the one that gains it.
const HANDOVER: Duration = Duration::from_secs(1);

/// The most pods that one pass changes. Each is held whole, and its offer ages, until it is written.
const BATCH: usize = 48;

struct Candidate<'a> {
    key: &'a Key,
    unbound: &'a Arc<Unbound>,
    pod: &'a Pod,
    spec: &'a PodSpec,
    sites: Vec<Site>,
}

impl Placer {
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
        let is_waiting = !waiting.is_empty() || !self.offers.lock().is_empty() || self.snapshot.lock().is_some();
        waiting.retain(|(_, pod)| {
            (pod.gate.is_some() || pod.offered_at.is_none_or(|at| now.duration_since(at) > OFFER_TIMEOUT))
                && !self.failed.has(pod.pod.uid())
        });
        if waiting.is_empty() {
            return Ok(is_waiting.then_some(RECHECK));
        }
        waiting.sort_by_key(|(_, pod)| (-pod.priority, pod.created));
        let changes: Vec<_> = {
            let mut snapshot = self.snapshot.lock();
            let infos =
                &mut snapshot.get_or_insert_with(|| Snapshot::take(&self.peers.all(), &self.offers.lock())).infos;
            waiting.iter().filter_map(|(key, unbound)| self.consider(key, unbound, infos, now)).take(BATCH).collect()
        };
        let writes: Vec<_> = changes.iter().map(|(old, new)| self.write(old, new)).collect();
        let outcomes: Vec<_> = stream::iter(writes).buffer_unordered(16).collect().await;
        let pause = if changes.len() == BATCH { Duration::ZERO } else { RECHECK };
        outcomes.into_iter().collect::<Result<(), _>>().map(|()| Some(pause))
    }

    fn strategy(&self, pod: &Key) -> Option<Strategy> {
        Some(self.home.offloading(&pod.namespace)?.spec.strategy)
    }

    /// The webhook goes on gating pods for a moment after a namespace has left Remote, and a pin is for good.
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
    fn consider(
        &self,
        key: &Key,
        unbound: &Arc<Unbound>,
        infos: &mut NodeInfos,
        now: Timestamp,
    ) -> Option<(Value, Value)> {
        if unbound.gate.is_none()
            && self.explained.has(unbound.pod.uid())
            && !infos.iter().any(|(_, info)| info.free.covers(&unbound.pod.requests))
        {
            return None;
        }
        let (pod, strategy) = (unbound.pod.object.open(), unbound.gate.or(self.strategy(key))?);
        // Until its claims exist, nobody can tell where it belongs, and the scheduler could not bind it either.
        let sites: Vec<_> = unbound
            .pod
            .claims()
            .map(|claim| Some(self.home.locate(&Key::new(&key.namespace, claim))?.0))
            .collect::<Option<_>>()?;
        let peers = self.home.foreign_clusters.values();
        let can_leave = !sites.contains(&Site::Home)
            && (unbound.pod.obstacle(&Default::default()).is_none()
                || peers.iter().any(|peer| unbound.pod.obstacle(&peer.spec).is_none()));
        let candidate = Candidate { key, unbound, pod: &pod, spec: pod.spec.as_ref()?, sites };
        let node = if can_leave && !unbound.other_gates { self.choose(&candidate, strategy, infos) } else { None };

        let is_set_up = self.peers.all().iter().any(|peer| peer.bindings.is_open(&key.namespace));
        let is_shared = peers.len() > self.peers.all().len();
        let timeout = if !is_set_up {
            SET_UP_TIMEOUT
        } else if is_shared {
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
            self.recorder.record(Notice::warning(
                kind::PODS,
                key,
                unbound.pod.uid(),
                &namespaces::plan::not_offloaded(&key.namespace),
            ));
        }
        Some((json!(pod), plan::placed(candidate.pod, strategy, node.as_deref(), pinned, now)))
    }

    fn choose(&self, candidate: &Candidate, strategy: Strategy, infos: &mut NodeInfos) -> Option<String> {
        let Candidate { key, unbound, spec, .. } = *candidate;
        let (mut objections, mut fitting) = (Vec::new(), Vec::new());
        for (peer, info) in infos.iter_mut() {
            let Some(binding) =
                peer.binding(&key.namespace).filter(|binding| binding.state().may_create() && !info.is_offered(spec))
            else {
                continue;
            };
            match bar(peer, info, candidate).or_else(|| info.objection(spec, &unbound.pod.requests, &binding.owner)) {
                Some(objection) => objections.push(format!("{}: {objection}", info.node.name)),
                None => fitting.push((peer, info, binding)),
            }
        }
        let Some((peer, info, binding)) = fitting.into_iter().max_by_key(|(_, info, _)| info.rank(spec)) else {
            if !objections.is_empty() && (unbound.unschedulable || strategy == Strategy::Remote) {
                let cause =
                    Cause::new("NoPeerFits", format!("No peer can take the pod now. {}.", objections.join("; ")));
                self.recorder.record(Notice::warning(kind::PODS, key, unbound.pod.uid(), &cause));
                self.explained.note(unbound.pod.uid().to_owned());
            }
            return None;
        };
        info.reserve(spec, &unbound.pod.requests, &binding.owner);
        METRICS.placements.with_label_values(&[peer.name.as_str(), "offered"]).inc();
        let offer = Offer {
            key: key.clone(),
            pod: unbound.clone(),
            node: info.node.name.clone(),
            made: Instant::now(),
            left: None,
        };
        self.offers.lock().insert(unbound.pod.uid().to_owned(), offer);
        Some(info.node.name.clone())
    }

    async fn write(&self, old: &Value, new: &Value) -> Result<(), Error> {
        let key = Key::of(old);
        let written = self.home.api.of(kind::PODS, &key.namespace).change(None, old, new).await.found();
        if let Err(error) = &written {
            self.offers.lock().remove(uid_of(old));
            if !error.is_conflict() {
                self.failed.note(uid_of(old).to_owned());
            }
        }
        match written {
            Ok(written) => {
                written.flatten().into_iter().for_each(|written| self.unbound.note("", key.clone(), written))
            }
            // One pod that a policy at home will not let us change must not hold up the rest.
            Err(error) if error.is_refusal() => {
                let cause = Cause::new(
                    "PlacementRefused",
                    format!("Home refused the change that offers this pod to a peer: {error}"),
                );
                self.recorder.record(Notice::warning(kind::PODS, &key, uid_of(old), &cause));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// What rules out a virtual node whatever room it has.
fn bar(peer: &Peer, info: &NodeInfo, candidate: &Candidate) -> Option<&'static str> {
    let pod = &candidate.unbound.pod;
    let handed_back = |controller: &str| peer.handed_back.has(&(controller.into(), info.node.name.as_str().into()));
    if pod.obstacle(peer.spec()).is_some() {
        Some("does not allow host namespaces")
    } else if candidate.sites.iter().any(|site| matches!(site, Site::Peer(holder) if *holder != peer.name)) {
        Some("does not have the pod's data")
    } else if pod.controller.as_ref().is_some_and(|(_, controller)| handed_back(controller)) {
        Some("recently could not schedule, or refused, a pod like this")
    } else {
        None
    }
}
