//! Tells waiting pods and the workloads of groups why they wait, and counts them.
//!
//! A *verdict* is what was decided about an unbound pod, and why. Its `Notice` says which type of Event the pod gets,
//! if any. A *partial* decision stopped at its limit of changes, before it had looked at every waiting pod.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use parking_lot::Mutex;

use super::plan::{Decision, GroupVerdict, Notice, Verdict};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::k8s::events::{NewEvent, Recorder};
use crate::k8s::object::Key;
use crate::telemetry::metrics::METRICS;

/// The least time between a pod's Events of one reason, whose figures change with every pod that comes or goes.
const SPACING: Duration = Duration::from_secs(30);
/// An unchanged Event is repeated after this long, since the API server keeps it for only an hour.
const REPETITION: Duration = Duration::from_mins(50);
/// The reasons for which a pod counts as waiting.
const WAITS: [Reason; 9] = [
    Reason::GroupIncomplete,
    Reason::Reserving,
    Reason::NoPeerFits,
    Reason::StaysHome,
    Reason::TiedToHome,
    Reason::InvalidGroup,
    Reason::ClaimMissing,
    Reason::OverflowDelayed,
    Reason::Preempting,
];

/// A pod or a group's workload, and the reason of an Event about it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ObjectAndReason {
    uid: Box<str>,
    reason: &'static str,
}

/// The last Event of one reason on one pod.
#[derive(Clone)]
struct LastEvent {
    cause: Arc<Cause>,
    at: Instant,
}

impl LastEvent {
    /// Whether the pod need not hear this cause yet.
    fn stands_for(&self, cause: &Arc<Cause>) -> bool {
        self.at.elapsed() < if self.cause == *cause { REPETITION } else { SPACING }
    }
}

#[derive(Default)]
pub(super) struct Announcer {
    told: Mutex<HashMap<ObjectAndReason, LastEvent>>,
}

impl Announcer {
    pub fn announce(&self, decision: &Decision, recorder: &Recorder) {
        let mut told = self.told.lock();
        // A decision that is not partial names every waiting pod, so the others are forgotten.
        let mut earlier = if decision.is_partial { told.clone() } else { std::mem::take(&mut *told) };
        // Many pods share one verdict, which is put into words once.
        let mut causes = HashMap::new();
        let mut counts = HashMap::<_, i64>::new();
        let mut tell = |uid: &str, verdict: &Arc<Verdict>, event: &dyn Fn(&Cause) -> NewEvent| {
            let cause = causes.entry(Arc::as_ptr(verdict)).or_insert_with(|| Arc::new(verdict.in_full()));
            let key = ObjectAndReason { uid: uid.into(), reason: cause.reason.name() };
            if let Some(last) = earlier.remove(&key).filter(|last| last.stands_for(cause)) {
                told.insert(key, last);
            } else if decision.is_partial || !told.contains_key(&key) {
                recorder.record(NewEvent { is_warning: verdict.notice == Notice::Warning, ..event(cause) });
                told.insert(key, LastEvent { cause: cause.clone(), at: Instant::now() });
            }
        };
        for GroupVerdict { namespace, workload, verdict } in &decision.group_verdicts {
            tell(&workload.uid, verdict, &|cause| about_workload(cause, namespace, workload));
        }
        for (pod, verdict) in decision.verdicts.iter().filter(|(_, verdict)| verdict.notice != Notice::None) {
            *counts.entry(verdict.cause.reason.name()).or_default() += 1;
            tell(&pod.uid, verdict, &|cause| cause.about::<Pod>(&pod.key, &pod.uid));
        }
        if !decision.is_partial {
            for reason in WAITS.map(Reason::name) {
                METRICS.waiting_pods.with_label_values(&[reason]).set(counts.get(reason).copied().unwrap_or(0));
            }
            METRICS.waiting_groups.with_label_values::<&str>(&[]).set(decision.waiting_groups as i64);
        }
    }
}

fn about_workload(cause: &Cause, namespace: &str, workload: &OwnerReference) -> NewEvent {
    let mut event = cause.about::<Pod>(&Key::new(namespace, &workload.name), &workload.uid);
    event.about.api_version = Some(workload.api_version.clone());
    event.about.kind = Some(workload.kind.clone());
    event
}

/// Clears the gauges when this replica stops leading, since the next leader reports them.
impl Drop for Announcer {
    fn drop(&mut self) {
        METRICS.waiting_pods.reset();
        METRICS.waiting_groups.reset();
    }
}
