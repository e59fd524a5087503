//! Writes the changes of a decision.
//!
//! To *release* a pod is to take our scheduling gate off it, with or without an offer. A *verdict* is what was decided
//! about an unbound pod, and why.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Binding, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::Controller;
use super::plan::{PodChange, Verdict};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::events::NewEvent;
use crate::k8s::object::named;
use crate::k8s::store::WHOLE_STORE;
use crate::k8s::{Api, Error, NotFoundExt, RequeueAfter};
use crate::model::node::partition;
use crate::model::pod::info::PodInfo;
use crate::model::pod::offer::{DELETION_COST, Offer};
use crate::telemetry::metrics::METRICS;

pub(super) const WRITERS: usize = 8;
/// The pause after a conflict, by whose end the watch has brought the write that won.
const CONFLICT_PAUSE: Duration = Duration::from_millis(100);
pub(super) const FAILURE_PAUSE: Duration = Duration::from_secs(2);
/// After a disruption budget has refused a pod's eviction, placement leaves that pod alone for this long.
const BUDGET_PAUSE: Duration = Duration::from_secs(30);

impl Controller {
    /// Writes one list of changes, and tells when to try again if any failed. The first change must succeed before the
    /// rest are sent, since the offer on a group's first member commits the others.
    pub(super) async fn commit(&self, changes: &[PodChange]) -> RequeueAfter {
        let (first, rest) = changes.split_first()?;
        if let Some(pause) = self.attempt(first).await {
            return Some(pause);
        }
        let attempts: Vec<_> = rest.iter().map(|change| self.attempt(change)).collect();
        let pauses: Vec<_> = stream::iter(attempts).buffer_unordered(WRITERS).collect().await;
        pauses.into_iter().flatten().min()
    }

    /// One pod that cannot be changed must not hold up the rest, so its failure only pauses that pod.
    async fn attempt(&self, change: &PodChange) -> RequeueAfter {
        let error = self.write(change).await.err()?;
        let pod = change.pod();
        if error.is_conflict() || error.is_not_found() {
            return Some(CONFLICT_PAUSE);
        }
        let is_protected = matches!(change, PodChange::Evict(..)) && error.code() == Some(429);
        let pause = if is_protected {
            BUDGET_PAUSE
        } else {
            FAILURE_PAUSE.max(error.retry_after().unwrap_or_default().min(BUDGET_PAUSE))
        };
        self.paused.lock().insert(pod.uid.clone(), Instant::now() + pause);
        if error.is_refusal() {
            let message = format!("Home refused the change that places this pod: {}", error.failure);
            self.recorder.record(Cause::new(Reason::PlacementRefused, message).about::<Pod>(&pod.key, &pod.uid));
        } else if !is_protected {
            error.count("");
            tracing::warn!(%error, "will retry");
        }
        Some(FAILURE_PAUSE)
    }

    /// A client for the pods in this pod's namespace.
    fn pods_beside(&self, pod: &PodInfo) -> Api<Pod> {
        self.api.namespaced(&pod.key.namespace)
    }

    async fn patch(&self, pod: &PodInfo, patch: Value) -> Result<(), Error> {
        let written = self.pods_beside(pod).merge(&pod.key.name, None, patch).await?;
        self.pods.store.note(WHOLE_STORE, written);
        Ok(())
    }

    async fn annotate(&self, pod: &PodInfo, key: &str, value: String) -> Result<(), Error> {
        self.patch(pod, json!({"metadata": {"uid": pod.uid, "annotations": {key: value}}})).await
    }

    async fn write(&self, change: &PodChange) -> Result<(), Error> {
        let pod = change.pod();
        match change {
            PodChange::Release(release) => {
                self.patch(pod, release.patch()).await?;
                if let Some(peer) =
                    release.offer.as_ref().and_then(|offer| partition::peer_in_name(offer.node.as_deref()?))
                {
                    METRICS.placements.with_label_values(&[peer, "offered"]).inc();
                }
                self.bind(pod, release.offer.as_ref()).await
            }
            PodChange::Bind(_) => self.bind(pod, pod.offer.as_deref()).await,
            PodChange::SetDeletionCost(_, cost) => self.annotate(pod, DELETION_COST, cost.to_string()).await,
            PodChange::Evict(_, why) => {
                crate::pods::evict(&self.api, &pod.key, &pod.uid, why.reason).await?;
                self.recorder.record(NewEvent {
                    is_warning: why.reason != Reason::ReturningHome,
                    ..why.about::<Pod>(&pod.key, &pod.uid)
                });
                Ok(())
            }
        }
    }

    /// Binds the pod, if its offer says that we do so and not home's scheduler.
    async fn bind(&self, pod: &PodInfo, offer: Option<&Offer>) -> Result<(), Error> {
        let Some(node) = offer.filter(|offer| offer.bind).and_then(|offer| offer.node.as_deref()) else {
            return Ok(());
        };
        let metadata = ObjectMeta { uid: Some(pod.uid.to_string()), ..named(&pod.key.name) };
        // The API server gives the pod its node's zone and region labels only if the target's kind is stated.
        let target = ObjectReference {
            kind: Some("Node".to_owned()),
            name: Some(node.to_owned()),
            ..ObjectReference::default()
        };
        self.pods_beside(pod).post(&pod.key.name, "binding", &Binding { metadata, target }).await.found().map(drop)
    }

    /// Puts the verdict in place of the question that `spillway explain` has left on the pod.
    pub(super) async fn answer(&self, pod: &PodInfo, verdict: &Verdict) -> RequeueAfter {
        let error = self.annotate(pod, keys::EXPLAIN, json!(verdict.explanation()).to_string()).await.err()?;
        error.count("");
        Some(FAILURE_PAUSE)
    }
}
