//! What a pod waits for, and for how long: its group, an earlier copy of itself, a backoff, or room on the peer.
//!
//! An *exclusive* pod is a StatefulSet member or has claims, so two copies of it must never run at once. `own` is what
//! exists on the peer for this home pod, and the *recorded* foreign pod is the one whose UID the home pod has in an
//! annotation. The decision's *blocker* is the reason for a wait that the pod's status shows. `has_come` and
//! `has_passed` also set a timer if the time is still ahead.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::running::is_same;
use super::{Planner, Step, created, was_offered};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::model::pod::condition;
use crate::model::pod::foreign::{DEFAULT_GRACE, ForeignPod};
use crate::pods::plan::backoff::Backoff;

/// A kubelet gives a container at least this many seconds after its grace.
const KILL_ALLOWANCE: i64 = 3;
/// A wait for the peer's queue, or for the rest of a group, is worth a Warning only after this long.
const ROUTINE_WAIT: SignedDuration = SignedDuration::from_secs(10);
/// A group waits this long for members that are not even bound.
const ASSEMBLY_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);

impl Planner<'_> {
    /// Whether the next foreign pod must wait because too many were lost. The decision's blocker then says so.
    pub(super) fn is_backing_off(&mut self) -> bool {
        let retry_at = self.view.backoff.and_then(Backoff::retry_at);
        let must_wait = retry_at.is_some_and(|moment| !self.has_come(moment));
        let message = "The peer keeps losing or rejecting this pod, so its next replacement waits.";
        self.decision.blocker = must_wait.then(|| Cause::new(Reason::BackOff, message));
        must_wait
    }

    /// Whether so many foreign pods were lost of late that the next loss would be followed by a pause.
    pub(super) fn keeps_being_lost(&mut self) -> bool {
        let Some(backoff) = self.view.backoff else { return false };
        backoff.retry_at().is_some() && !self.has_come(backoff.ends())
    }

    /// Since when the pod has waited on the peer, by home's own times, which the peer cannot put back.
    fn waiting_since(&self) -> Timestamp {
        let pod = &self.home.outline;
        let changed_at = |kind| Some(condition(pod, kind)?.last_transition_time.as_ref()?.0);
        ["PodScheduled", "Ready"].into_iter().filter_map(changed_at).fold(created(pod), Timestamp::max)
    }

    /// Makes a wait the decision's blocker, once it is longer than routine.
    pub(super) fn note_wait(&mut self, reason: Reason, message: &str) {
        if self.has_passed(self.waiting_since(), ROUTINE_WAIT) {
            self.decision.blocker = Some(Cause::new(reason, message));
        }
    }

    pub(super) fn awaits_its_group(&mut self) -> bool {
        let Some(assembly) = self.view.assembly else { return false };
        if assembly.lacks_only_unbound && self.has_passed(self.waiting_since(), ASSEMBLY_TIMEOUT) {
            return false;
        }
        let message = "The pod is held on the peer until the other members of its group are there too.";
        self.note_wait(Reason::GroupIncomplete, message);
        true
    }

    /// Whether no copy of the pod but `except` can be running. This is always true of a pod that is not exclusive.
    pub(super) fn is_alone(&mut self, except: Option<&Arc<ForeignPod>>) -> bool {
        let has_other = self.own.pods.iter().any(|pod| !is_same(pod, except) && pod.may_be_running());
        if has_other && self.home.stored.is_exclusive() {
            return false;
        }
        self.has_outlasted_forced_deletion()
    }

    /// Whether the containers of an exclusive pod's vanished foreign pod must have stopped by now. A forced deletion
    /// removes the object at once, while they get their whole grace period.
    pub(super) fn has_outlasted_forced_deletion(&mut self) -> bool {
        if !self.home.stored.is_exclusive() {
            return true;
        }
        let spec = self.home.outline.spec.as_ref();
        let grace = spec.and_then(|spec| spec.termination_grace_period_seconds).unwrap_or(DEFAULT_GRACE);
        match self.departed() {
            Some(departed) if departed.may_run => self.is_grace_over(departed.at, departed.pod.own_grace.max(grace)),
            // Nobody saw the recorded pod go, as after a restart, so it may have been forced at the last moment.
            None if self.lacks_recorded_pod() => self.is_grace_over(self.view.watched_since, grace),
            _ => true,
        }
    }

    fn is_grace_over(&mut self, since: Timestamp, grace: i64) -> bool {
        self.has_passed(since, SignedDuration::from_secs(grace.saturating_add(KILL_ALLOWANCE)))
    }

    /// Hands the pod back if its foreign pod has been unschedulable or queued for too long.
    pub(super) fn hand_back_if_stuck(&mut self, pod: &ForeignPod) {
        let unschedulable_since = pod.unschedulable.as_ref().map(|unschedulable| unschedulable.since);
        let is_stuck = unschedulable_since.is_some() || pod.is_queued;
        if is_stuck && self.has_waited_too_long(unschedulable_since) {
            self.decision.steps.push(Step::HandBack);
        }
    }

    /// Whether the peer has refused the pod or its copies for too long. Its quota is the usual way for it to be full.
    pub(super) fn was_refused_too_long(&mut self) -> bool {
        let refusals = [Reason::ForeignRefused, Reason::ReflectionRefused];
        let is_refused = refusals.iter().any(|refusal| self.home.reason() == Some(refusal.name()));
        is_refused && self.has_waited_too_long(None)
    }

    /// Whether to hand the pod back. Only a pod that placement sent here has anywhere else to go.
    fn has_waited_too_long(&mut self, stuck_since: Option<Timestamp>) -> bool {
        let Some(timeout) = self.view.hand_back_after else { return false };
        let home = self.home.stored;
        let has_successor = home.is_replaceable() || home.controller_kind() == Some("Job");
        if !has_successor || home.ready || !was_offered(&self.home.outline) {
            return false;
        }
        let waiting_since = self.waiting_since();
        let since = stuck_since.map_or(waiting_since, |stuck| stuck.max(waiting_since));
        self.has_passed(since, timeout)
    }
}
