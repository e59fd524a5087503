//! What the peer's Events say about a foreign pod that has not run yet.
//!
//! Events of any age count, and they may come in any order, so that a restart of the operator forgets nothing. An
//! `Outlook` says whether a new node or an image is on its way for the pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;

use super::events::{component, last_happened};
use crate::k8s::names::shorten;
use crate::model::pod::foreign::{ForeignPod, Unschedulable};
use crate::model::pod::reservation::Outlook;

/// What the newest Events say about one foreign pod, on each subject.
#[derive(Clone, Debug, Default)]
pub struct PodNews {
    scale_up: Latest<Outlook>,
    pull: Latest<Outlook>,
    /// Whether the kubelet was last heard failing to mount a volume.
    cannot_mount: Latest<bool>,
    warning: Latest<String>,
}

/// The value that the newest Event gave.
#[derive(Clone, Debug, Default)]
struct Latest<T> {
    value: T,
    at: Timestamp,
}

impl<T: PartialEq> Latest<T> {
    /// Tells whether the value has changed.
    fn update(&mut self, value: T, event: &Event) -> bool {
        let at = last_happened(event).unwrap_or(self.at);
        if at < self.at {
            return false;
        }
        let is_new = self.value != value;
        *self = Self { value, at };
        is_new
    }
}

impl PodNews {
    /// Takes in an Event about the pod, and tells whether it changed what is known.
    pub fn note(&mut self, event: &Event, pod: &ForeignPod) -> bool {
        let reason = event.reason.as_deref().unwrap_or_default();
        let message = event.message.as_deref().unwrap_or_default();
        if let Some(outlook) = word_of_autoscaler(event) {
            let is_premature = outlook == Outlook::NoNewNode && (awaits_claims(pod) || blames_unbound_claim(message));
            return !is_premature && self.scale_up.update(outlook, event);
        }
        let mut is_news = false;
        match reason {
            "Pulling" => is_news |= self.pull.update(Outlook::UnderWay, event),
            "Pulled" | "Failed" | "BackOff" => is_news |= self.pull.update(Outlook::Unknown, event),
            _ => {}
        }
        match reason {
            "FailedMount" | "FailedAttachVolume" | "FailedMapVolume" => {
                is_news |= self.cannot_mount.update(true, event);
            }
            // A kubelet turns to the images only once all volumes are mounted.
            "Pulling" | "Pulled" => is_news |= self.cannot_mount.update(false, event),
            _ => {}
        }
        if event.type_.as_deref() == Some("Warning") && reason != "FailedScheduling" {
            is_news |= self.warning.update(shorten(format!("{reason}: {message}")), event);
        }
        is_news
    }

    pub fn outlook(&self, pod: &ForeignPod) -> Outlook {
        match self.scale_up.value {
            _ if pod.node.is_some() => self.pull.value,
            Outlook::NoNewNode if awaits_claims(pod) => Outlook::Unknown,
            outlook => outlook,
        }
    }

    pub fn cannot_mount(&self) -> bool {
        self.cannot_mount.value
    }

    /// The last Warning that is not the scheduler's. This is empty if there was none.
    pub fn warning(&self) -> &str {
        &self.warning.value
    }
}

/// What an Event of cluster-autoscaler or of Karpenter says about a new node for the pod. `None` for other Events.
fn word_of_autoscaler(event: &Event) -> Option<Outlook> {
    match event.reason.as_deref()? {
        "TriggeredScaleUp" | "Nominated" => Some(Outlook::UnderWay),
        "NotTriggerScaleUp" | "FailedScaleUp" => Some(Outlook::NoNewNode),
        "FailedScheduling" if component(event) == Some("karpenter") => Some(Outlook::NoNewNode),
        _ => None,
    }
}

fn awaits_claims(pod: &ForeignPod) -> bool {
    pod.unschedulable.as_deref().is_some_and(Unschedulable::awaits_claims)
}

/// Whether an autoscaler's refusal is only about an unbound claim. Both autoscalers refuse a pod while a claim of a
/// class with the binding mode Immediate is being provisioned.
fn blames_unbound_claim(message: &str) -> bool {
    message.contains("immediate") && message.contains("bound")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, patched, project, yaml};

    #[test]
    fn the_newest_event_of_the_pods_stage_gives_the_outlook() {
        let unschedulable = |message: &str| {
            let condition = json!({"type": "PodScheduled", "reason": "Unschedulable", "message": message, "lastTransitionTime": at(0)});
            project::<ForeignPod>(&json!({"metadata": {}, "spec": {}, "status": {"conditions": [condition]}}))
        };
        let full = &unschedulable("Insufficient cpu");
        let provisioning = &unschedulable("pod has unbound immediate PersistentVolumeClaims");
        let placed = &project::<ForeignPod>(&yaml("{metadata: {}, spec: {nodeName: real}}"));
        let karpenter = "FailedScheduling, reportingComponent: karpenter";
        let too_early = "NotTriggerScaleUp, message: pod has unbound immediate PersistentVolumeClaims";
        let cases: [(_, &[(&str, i64)], _, _); 12] = [
            (full, &[("FailedScheduling", 1)], Outlook::Unknown, false),
            (full, &[(karpenter, 1)], Outlook::NoNewNode, false),
            (full, &[("NotTriggerScaleUp", 1), ("Nominated", 2)], Outlook::UnderWay, false),
            (full, &[("FailedScaleUp", 2), ("TriggeredScaleUp", 1)], Outlook::NoNewNode, false),
            (full, &[(too_early, 1)], Outlook::Unknown, false),
            (provisioning, &[(karpenter, 1)], Outlook::Unknown, false),
            (placed, &[("NotTriggerScaleUp", 1)], Outlook::Unknown, false),
            (placed, &[("Pulling", 1)], Outlook::UnderWay, false),
            (placed, &[("Pulling", 1), ("Pulled", 1)], Outlook::Unknown, false),
            (placed, &[("Pulling", 1), ("Failed", 2)], Outlook::Unknown, false),
            (placed, &[("FailedMount", 1)], Outlook::Unknown, true),
            (placed, &[("FailedMount", 1), ("Pulling", 2)], Outlook::UnderWay, false),
        ];
        for (pod, events, outlook, cannot_mount) in cases {
            let mut news = PodNews::default();
            for (reason, second) in events {
                let event = patched(yaml(&format!("{{reason: {reason}}}")), &json!({"lastTimestamp": at(*second)}));
                news.note(&serde_json::from_value(event).unwrap(), pod);
            }
            assert_eq!((news.outlook(pod), news.cannot_mount()), (outlook, cannot_mount), "{events:?}");
        }
    }
}
