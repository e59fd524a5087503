//! The mark on a pod that its peer has handed back.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;

use crate::api::reason::Reason;

pub const CONDITION: &str = "DisruptionTarget";

/// When the pod was marked to be handed back.
pub fn marked_at(pod: &Pod) -> Option<Timestamp> {
    let mark = crate::model::pod::condition(pod, CONDITION)
        .filter(|mark| mark.status == "True" && mark.reason.as_deref() == Some(Reason::HandedBack.name()))?;
    Some(mark.last_transition_time.as_ref()?.0)
}

pub fn is_handed_back(pod: &Pod) -> bool {
    marked_at(pod).is_some()
}
