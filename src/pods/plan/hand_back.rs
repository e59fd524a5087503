//! Gives up on a pod that the peer does not take, so that its successor can go elsewhere.
//!
//! The pod is marked before it is deleted. That tells its Job not to count the failure, placement to avoid the node,
//! and a restarted operator to finish with the rest of its group.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::batch::v1::PodFailurePolicy;
use k8s_openapi::api::core::v1::Event;
use serde_json::{Value, json};

use crate::api::ForeignClusterSpec;
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::model::pod::handed_back::CONDITION;

const DEFAULT_TIMEOUT: i64 = 300;
/// An autoscaler that has refused may try another kind of node in its next round, 10 s later.
const TIMEOUT_AFTER_REFUSAL: i64 = 15;
const TIMES_LONGER_FOR_A_NEW_NODE: i64 = 3;

/// What the peer's autoscaler last said about a pod.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ScaleUp {
    Refused,
    Begun,
}

impl ScaleUp {
    /// Knows the words of cluster-autoscaler and of Karpenter.
    pub fn of(event: &Event) -> Option<Self> {
        match event.reason.as_deref()? {
            "TriggeredScaleUp" | "Nominated" => Some(Self::Begun),
            "NotTriggerScaleUp" | "FailedScaleUp" => Some(Self::Refused),
            "FailedScheduling" if super::events::component(event) == Some("karpenter") => Some(Self::Refused),
            _ => None,
        }
    }
}

/// How long the peer gets to take a pod, unless the ForeignCluster turns handing back off.
pub fn timeout(peer: &ForeignClusterSpec, scale_up: Option<ScaleUp>) -> Option<SignedDuration> {
    let stated = peer.hand_back_after_seconds.unwrap_or(DEFAULT_TIMEOUT);
    if stated <= 0 {
        return None;
    }
    Some(SignedDuration::from_secs(match scale_up {
        None => stated,
        Some(ScaleUp::Refused) => stated.min(TIMEOUT_AFTER_REFUSAL),
        Some(ScaleUp::Begun) => stated.saturating_mul(TIMES_LONGER_FOR_A_NEW_NODE),
    }))
}

/// The strategic merge patch of the status that marks a pod.
pub fn mark(uid: &str, why: &Cause, now: Timestamp) -> Value {
    let time = format!("{now:.0}");
    let condition = json!({"type": CONDITION, "status": "True", "reason": why.reason.name(), "message": why.message, "lastTransitionTime": time});
    json!({"metadata": {"uid": uid}, "status": {"conditions": [condition]}})
}

/// Whether a Job makes the pod again without spending a retry. Its first rule that matches decides.
pub fn is_free_for(policy: Option<&PodFailurePolicy>) -> bool {
    let mut rules = policy.into_iter().flat_map(|policy| &policy.rules);
    let matching = rules.find(|rule| {
        let mut patterns = rule.on_pod_conditions.iter().flatten();
        patterns.any(|pattern| {
            pattern.type_ == CONDITION && pattern.status.as_deref().is_none_or(|status| status == "True")
        })
    });
    matching.is_some_and(|rule| rule.action == "Ignore")
}

/// Why the pod is not handed back, where `member` is itself or another pod of its group.
pub fn blocked(peer: &str, member: &str) -> Cause {
    let rule = "{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}";
    let fix = format!("For a Job, opt in by adding the rule {rule} to its podFailurePolicy.");
    let fault = format!(
        "{peer} has not taken the pod in time, but it waits, since {member} would not be made again at no cost."
    );
    Cause::new(Reason::HandBackBlocked, format!("{fault} {fix}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;

    #[test]
    fn the_autoscalers_word_shortens_or_lengthens_the_wait() {
        for (stated, event, seconds) in [
            ("null", "{reason: FailedScheduling, source: {component: default-scheduler}}", Some(300)),
            ("null", "{reason: FailedScheduling, reportingComponent: karpenter}", Some(15)),
            ("null", "{reason: NotTriggerScaleUp}", Some(15)),
            ("5", "{reason: FailedScaleUp}", Some(5)),
            ("null", "{reason: TriggeredScaleUp}", Some(900)),
            ("0", "{reason: NotTriggerScaleUp}", None),
        ] {
            let peer = typed(&format!("{{kubeconfigSecretRef: {{name: s}}, handBackAfterSeconds: {stated}}}"));
            assert_eq!(timeout(&peer, ScaleUp::of(&typed(event))).map(|span| span.as_secs()), seconds, "{event}");
        }
    }

    #[test]
    fn only_a_job_that_ignores_disruptions_loses_nothing() {
        let on = "onPodConditions: [{type: DisruptionTarget, status: 'True'}]";
        for (rules, is_free) in [
            (
                format!("[{{action: FailJob, onExitCodes: {{operator: In, values: [1]}}}}, {{action: Ignore, {on}}}]"),
                true,
            ),
            (format!("[{{action: Count, {on}}}, {{action: Ignore, {on}}}]"), false),
            ("[{action: Ignore, onPodConditions: [{type: Other}]}]".to_owned(), false),
        ] {
            assert_eq!(is_free_for(Some(&typed(&format!("rules: {rules}")))), is_free, "{rules}");
        }
        assert!(!is_free_for(None));
    }
}
