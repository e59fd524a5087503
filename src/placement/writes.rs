//! Writes the changes of a decision.
//!
//! To *ungate* a pod is to take our scheduling gate off it, with or without an offer. A *verdict* is what was decided
//! about an unbound pod, and why. A *batch* is changes that depend on each other, in *steps*: the changes of one step
//! are written side by side, and the next step begins only if they all succeed.
//!
//! A *stand-in* is a held foreign pod that keeps room on a peer for a member that does not exist yet. A *placeholder*
//! is a pod at home that shows a waiting member to home's autoscaler.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Binding, ObjectReference, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::Controller;
use super::plan::Verdict;
use super::plan::change::{Batch, Change};
use super::plan::ungate::{Ungate, offer_patch};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::events::NewEvent;
use crate::k8s::object::{MetaExt, named};
use crate::k8s::store::WHOLE_STORE;
use crate::k8s::{Api, Error, NotFoundExt, RequeueAfter};
use crate::model::node::partition;
use crate::model::pod::info::PodInfo;
use crate::model::pod::offer::{DELETION_COST, Offer};
use crate::pods::plan::hand_back;
use crate::telemetry::metrics::METRICS;

pub(super) const WRITERS: usize = 8;
/// The pause after a conflict, by whose end the watch has brought the write that won.
pub(super) const CONFLICT_PAUSE: Duration = Duration::from_millis(100);
pub(super) const FAILURE_PAUSE: Duration = Duration::from_secs(2);
/// After a disruption budget has refused a pod's eviction, placement leaves that pod alone for this long.
const BUDGET_PAUSE: Duration = Duration::from_secs(30);
/// The Job controller counts a pod as failed or succeeded only while it has this finalizer.
const JOB_TRACKING: &str = "batch.kubernetes.io/job-tracking";

impl Controller {
    /// Writes one batch, and tells when to try again if a change failed.
    pub(super) async fn write_batch(&self, batch: &Batch) -> RequeueAfter {
        for step in &batch.steps {
            let attempts: Vec<_> = step.iter().map(|change| self.attempt(change)).collect();
            let pauses: Vec<_> = stream::iter(attempts).buffer_unordered(WRITERS).collect().await;
            if let Some(pause) = pauses.into_iter().flatten().min() {
                return Some(pause);
            }
        }
        None
    }

    /// One pod that cannot be changed must not hold up the rest, so its failure only makes that pod back off.
    pub(super) async fn attempt(&self, change: &Change) -> RequeueAfter {
        let error = self.write(change).await.err()?;
        if error.is_conflict() || (error.is_not_found() && change.pod().is_some()) {
            return Some(CONFLICT_PAUSE);
        }
        let is_eviction = matches!(change, Change::Evict { .. } | Change::TryEviction(_));
        // An API server answers 500 for a pod that two budgets select.
        let is_protected = is_eviction && matches!(error.code(), Some(429 | 500));
        let pause = if is_protected {
            BUDGET_PAUSE
        } else {
            FAILURE_PAUSE.max(error.retry_after().unwrap_or_default().min(BUDGET_PAUSE))
        };
        if let Some(pod) = change.pod() {
            self.backing_off.lock().insert(pod.uid.clone(), Instant::now() + pause);
        }
        if let Some(pod) = change.pod().filter(|_| error.is_refusal()) {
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

    async fn write(&self, change: &Change) -> Result<(), Error> {
        match change {
            Change::Reserve { pod, offer } => {
                self.patch(pod, offer_patch(pod, Some(offer))).await?;
                if pod.reservation().map(|old| &old.id) != offer.reservation.as_ref().map(|new| &new.id) {
                    count(offer.node.as_deref(), "reserved");
                }
            }
            Change::Withdraw(pod) => {
                self.patch(pod, offer_patch(pod, None)).await?;
                count(pod.offered_node(), "withdrawn");
            }
            Change::Ungate(ungate) => self.ungate(ungate).await?,
            Change::Bind(pod) => self.bind(pod, pod.offer.as_deref()).await?,
            Change::SetDeletionCost { pod, cost } => self.annotate(pod, DELETION_COST, cost.to_string()).await?,
            Change::TryEviction(pod) => crate::pods::try_eviction(&self.api, &pod.key, &pod.uid).await?,
            Change::Evict { pod, why } => self.evict(pod, why).await?,
            Change::Restart { pod, why } => self.restart(pod, why).await?,
            Change::Record(placement) => self.placements.write(&self.api, placement).await?,
            Change::DeletePlacement(placement) => self.placements.delete(&self.api, placement).await?,
            Change::AddStandIn(pod) => self.pods.add_stand_in(pod),
            Change::TryImages { pod, name, offer } => self.try_images(pod, name, offer),
            Change::RemoveStandIn(key) => self.pods.remove_stand_in(key),
            Change::CreatePlaceholder(pod) => self.create_placeholder(pod).await?,
            Change::DeletePlaceholder(pod) => {
                self.pods_beside(pod).delete(&pod.key.name, &pod.uid, "its group no longer waits").await?;
            }
        }
        Ok(())
    }

    async fn ungate(&self, ungate: &Ungate) -> Result<(), Error> {
        match self.patch(&ungate.pod, ungate.patch()).await {
            // Home may limit the time of a toleration. The pod still runs, and the pods' controller warns of that.
            Err(error) if error.is_refusal() && ungate.outlasts_outages() => {
                self.patch(&ungate.pod, Ungate { may_outlast_outages: false, ..ungate.clone() }.patch()).await?;
            }
            patched => patched?,
        }
        count(ungate.offer.as_ref().and_then(|offer| offer.node.as_deref()), "offered");
        self.bind(&ungate.pod, ungate.offer.as_ref().filter(|_| ungate.is_bound_by_us)).await
    }

    /// Binds the pod, if its offer says that we do so and not home's scheduler.
    async fn bind(&self, pod: &PodInfo, offer: Option<&Offer>) -> Result<(), Error> {
        let Some(node) = offer.filter(|offer| offer.bind).and_then(|offer| offer.node.as_deref()) else {
            return Ok(());
        };
        let metadata = ObjectMeta { uid: Some(pod.uid.to_string()), ..named(&pod.key.name) };
        // The API server gives the pod its node's zone and region labels only if the Binding states `target.kind`.
        let target = ObjectReference {
            kind: Some("Node".to_owned()),
            name: Some(node.to_owned()),
            ..ObjectReference::default()
        };
        self.pods_beside(pod).post(&pod.key.name, "binding", &Binding { metadata, target }).await.found().map(drop)
    }

    async fn evict(&self, pod: &PodInfo, why: &Cause) -> Result<(), Error> {
        let event =
            NewEvent { is_warning: why.reason != Reason::ReturningHome, ..why.about::<Pod>(&pod.key, &pod.uid) };
        crate::pods::evict(&self.api, &pod.key, &pod.uid, why.reason).await?;
        // The next decision must see that the pod is leaving, or it would choose another victim.
        self.pods.store.note(WHOLE_STORE, self.pods_beside(pod).get_raw(&pod.key.name).await?);
        self.recorder.write_now(event).await
    }

    /// Deletes a member of a group that leaves its site. Its disruption budget was checked before the group began to
    /// leave.
    async fn restart(&self, pod: &PodInfo, why: &Cause) -> Result<(), Error> {
        let pods = self.pods_beside(pod);
        let name = &pod.key.name;
        // Without the finalizer, the Job does not count the deletion as a failure. The `resourceVersion` makes this
        // patch fail for a pod that has succeeded since the decision, so that its success is counted.
        let untracked = json!({"metadata": {"resourceVersion": pod.version.to_string(), "$deleteFromPrimitiveList/finalizers": [JOB_TRACKING]}});
        pods.merge_strategically(name, None, untracked).await?;
        pods.merge_strategically(name, Some("status"), hand_back::mark(&pod.uid, why, Timestamp::now())).await?;
        self.recorder.write_now(why.about::<Pod>(&pod.key, &pod.uid)).await?;
        let deleted = pods.delete(name, &pod.uid, why.reason.name()).await?;
        self.pods.store.note(WHOLE_STORE, deleted.filter(|answer| answer.metadata.is_deleting()));
        count(pod.node.as_deref(), "restarted");
        Ok(())
    }

    /// Puts the verdict in place of the question that `spillway explain` has left on the pod.
    pub(super) async fn answer(&self, pod: &PodInfo, verdict: &Verdict) -> RequeueAfter {
        let error = self.annotate(pod, keys::EXPLAIN, json!(verdict.explanation()).to_string()).await.err()?;
        error.count("");
        Some(FAILURE_PAUSE)
    }
}

/// Counts an outcome for the peer of this node, if it is a virtual one.
fn count(node: Option<&str>, outcome: &str) {
    if let Some(peer) = node.and_then(partition::peer_in_name) {
        METRICS.placements.with_label_values(&[peer, outcome]).inc();
    }
}
