//! Standard conditions, and the reason-and-message pair behind every condition and Event.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::core::ApiResource;
use serde::{Deserialize, Deserializer};

use crate::api::reason::Reason;
use crate::k8s::events::{NewEvent, reference};
use crate::k8s::names::shorten;
use crate::k8s::object::Key;
use crate::k8s::problems::Problem;

// These are the types of the custom resources' conditions.
pub const READY: &str = "Ready";
pub const CONNECTED: &str = "Connected";
pub const SCHEDULABLE: &str = "Schedulable";
pub const TERMS_KNOWN: &str = "TermsKnown";
pub const NODES_READY: &str = "NodesReady";
pub const SYNCED: &str = "Synced";
pub const KUBELET_API_READY: &str = "KubeletAPIReady";
pub const NETWORK_READY: &str = "NetworkReady";
pub const PODS_REACHABLE: &str = "PodsReachable";
pub const POLICIES_ENFORCED: &str = "PoliciesEnforced";
pub const VALID: &str = "Valid";
pub const METRICS_AVAILABLE: &str = "MetricsAvailable";
pub const KINDS_REFLECTED: &str = "KindsReflected";

/// Something to tell a user. The message names the fix, if there is one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: shorten(message.into()) }
    }

    /// Tells the user that our writes to `what` are slowed down, since something on the peer keeps undoing them.
    pub fn write_undone(peer: &str, what: &str) -> Self {
        let fix = "Exempt it from the webhook or controller there that does so, or agree with it at home.";
        let fault =
            format!("Something on {peer} keeps undoing our changes to {what}, so they are made ever less often.");
        Self::new(Reason::WriteUndone, format!("{fault} {fix}"))
    }

    /// Makes a Warning Event about an object of the kind `K`.
    pub fn about<K: kube::Resource<DynamicType = ()>>(&self, key: &Key, uid: &str) -> NewEvent {
        self.about_any(&ApiResource::erase::<K>(&()), key, uid)
    }

    /// Makes a Warning Event about an object of a kind that is not known at compile time.
    pub fn about_any(&self, kind: &ApiResource, key: &Key, uid: &str) -> NewEvent {
        NewEvent {
            about: reference(kind, key, uid),
            is_warning: true,
            reason: self.reason.name().to_owned(),
            message: self.message.clone(),
            count: 1,
            kubelet: None,
        }
    }
}

/// A `Problem` is what a watch reports: that it keeps failing (is *stale*), or an object that it cannot parse.
impl From<Problem> for Cause {
    fn from(problem: Problem) -> Self {
        let reason = if problem.is_stale() { Reason::WatchFailing } else { Reason::ObjectUnreadable };
        Self::new(reason, problem.message)
    }
}

/// A condition's status with its cause: `Ok` is True, and `Err` is False.
pub type ConditionStatus = Result<Cause, Cause>;

pub fn status_text(holds: bool) -> String {
    if holds { "True" } else { "False" }.to_owned()
}

/// Parses the conditions that can be parsed. The CRD's schema accepts times that we cannot represent, and a condition
/// with such a time is left out, so that its controller writes it anew.
pub fn readable<'de, D: Deserializer<'de>>(conditions: D) -> Result<Vec<Condition>, D::Error> {
    let conditions = Vec::<serde_json::Value>::deserialize(conditions)?;
    Ok(conditions.iter().filter_map(|condition| Condition::deserialize(condition).ok()).collect())
}

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

/// Whether the condition of this type is present and True.
pub fn holds(conditions: &[Condition], kind: &str) -> bool {
    find(conditions, kind).is_some_and(|condition| condition.status == "True")
}

/// Sets `Valid` to False if a setting is mistaken, and removes it otherwise, so that a correct object has one condition
/// fewer to read.
pub fn set_valid(conditions: &mut Vec<Condition>, mistake: Option<Cause>, generation: Option<i64>, now: Timestamp) {
    match mistake {
        Some(mistake) => set(conditions, VALID, &Err(mistake), generation, now),
        None => conditions.retain(|condition| condition.type_ != VALID),
    }
}

/// Sets the condition of the type `kind`. Its transition time changes only with its status, and `Ready` is sorted
/// first.
pub fn set(
    conditions: &mut Vec<Condition>,
    kind: &str,
    condition_status: &ConditionStatus,
    generation: Option<i64>,
    now: Timestamp,
) {
    let (Ok(cause) | Err(cause)) = condition_status;
    let status = status_text(condition_status.is_ok());
    let since = match find(conditions, kind) {
        Some(old) if old.status == status => old.last_transition_time.clone(),
        _ => Time(now),
    };
    conditions.retain(|condition| condition.type_ != kind);
    conditions.push(Condition {
        type_: kind.to_owned(),
        status,
        reason: cause.reason.name().to_owned(),
        message: cause.message.clone(),
        observed_generation: generation,
        last_transition_time: since,
    });
    conditions.sort_by_key(|condition| (condition.type_ != READY, condition.type_.clone()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn transition_time_moves_only_with_the_status() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut conditions = Vec::new();
        set(&mut conditions, CONNECTED, &Ok(Cause::new(Reason::Connected, "")), Some(1), at(1));
        set(&mut conditions, READY, &Err(Cause::new(Reason::Pending, "")), Some(1), at(1));
        set(&mut conditions, READY, &Err(Cause::new(Reason::NoPeer, "")), Some(2), at(2));
        assert_eq!((conditions[0].reason.as_str(), conditions[0].last_transition_time.0), ("NoPeer", at(1)));
        set(&mut conditions, READY, &Ok(Cause::new(Reason::Ready, "")), Some(2), at(3));
        assert_eq!((conditions.len(), conditions[0].last_transition_time.0), (2, at(3)));
    }
}
