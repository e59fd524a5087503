//! Tells waiting pods why they wait, and counts them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;

use super::plan::{Decision, Notice};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::k8s::events::{NewEvent, Recorder};
use crate::telemetry::metrics::METRICS;

/// The figures in a message change with every pod that comes or goes, so a pod hears of that only so often.
const SPACING: Duration = Duration::from_secs(30);
/// The API server keeps an Event for an hour.
const REPETITION: Duration = Duration::from_mins(50);
/// The reasons for which a pod counts as waiting.
const WAITS: [Reason; 7] = [
    Reason::NoPeerFits,
    Reason::StaysHome,
    Reason::TiedToHome,
    Reason::InvalidGroup,
    Reason::ClaimMissing,
    Reason::OverflowDelayed,
    Reason::Preempting,
];

/// What each waiting pod was last told for each reason, and when.
type Told = HashMap<(Box<str>, &'static str), (Arc<Cause>, Instant)>;

#[derive(Default)]
pub(super) struct Announcer(Mutex<Told>);

impl Announcer {
    pub fn announce(&self, decision: &Decision, recorder: &Recorder) {
        let mut told = self.0.lock();
        let mut earlier = if decision.is_partial { told.clone() } else { std::mem::take(&mut *told) };
        let (mut worded, mut counts) = (HashMap::new(), [0; WAITS.len()]);
        for (pod, verdict) in decision.verdicts.iter().filter(|(_, verdict)| verdict.notice != Notice::None) {
            let cause = worded.entry(Arc::as_ptr(verdict)).or_insert_with(|| Arc::new(verdict.in_full()));
            let subject = (pod.uid.clone(), cause.reason.name());
            let standing = earlier
                .remove(&subject)
                .filter(|(said, at)| at.elapsed() < if said == cause { REPETITION } else { SPACING });
            let entry = standing.unwrap_or_else(|| {
                recorder.record(NewEvent {
                    is_warning: verdict.notice == Notice::Warning,
                    ..cause.about::<Pod>(&pod.key, &pod.uid)
                });
                (cause.clone(), Instant::now())
            });
            told.insert(subject, entry);
            WAITS.iter().position(|reason| *reason == cause.reason).into_iter().for_each(|index| counts[index] += 1);
        }
        if !decision.is_partial {
            for (reason, count) in WAITS.iter().zip(counts) {
                METRICS.waiting_pods.with_label_values(&[reason.name()]).set(count);
            }
            METRICS.waiting_groups.with_label_values::<&str>(&[]).set(decision.waiting_groups as i64);
        }
    }
}

/// The replica that decides next reports these.
impl Drop for Announcer {
    fn drop(&mut self) {
        METRICS.waiting_pods.reset();
        METRICS.waiting_groups.reset();
    }
}
