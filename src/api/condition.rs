//! Standard conditions, and the reason-and-message pair behind every condition, Event and error metric.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use serde::{Deserialize, Deserializer};

pub const READY: &str = "Ready";
pub const CONNECTED: &str = "Connected";
pub const NODES_READY: &str = "NodesReady";
pub const SYNCED: &str = "Synced";
pub const KUBELET_API_READY: &str = "KubeletAPIReady";
pub const NETWORK_READY: &str = "NetworkReady";
pub const METRICS_AVAILABLE: &str = "MetricsAvailable";

/// Messages may quote a peer, which must not be able to bloat our objects.
const MESSAGE_LIMIT: usize = 1000;

/// Something to tell a user. The reason is from a closed set; the message names the fix, if there is one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Cause {
    pub reason: &'static str,
    pub message: String,
}

impl Cause {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: shorten(message.into()) }
    }
}

pub fn shorten(mut message: String) -> String {
    if message.len() > MESSAGE_LIMIT {
        message.truncate(message.floor_char_boundary(MESSAGE_LIMIT - 3));
        message.push_str("...");
    }
    message
}

/// Why a condition is true, or why it is false.
pub type ConditionStatus = Result<Cause, Cause>;

pub fn status_text(holds: bool) -> String {
    if holds { "True" } else { "False" }.to_owned()
}

/// The schema accepts times that we cannot represent. Such a condition is left out, and so is written anew.
pub fn readable<'de, D: Deserializer<'de>>(conditions: D) -> Result<Vec<Condition>, D::Error> {
    let conditions = Vec::<serde_json::Value>::deserialize(conditions)?;
    Ok(conditions.iter().filter_map(|condition| Condition::deserialize(condition).ok()).collect())
}

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == kind)
}

pub fn holds(conditions: &[Condition], kind: &str) -> bool {
    find(conditions, kind).is_some_and(|condition| condition.status == "True")
}

/// Records a status, keeping the transition time while the status stands and `Ready` on top.
pub fn set(
    conditions: &mut Vec<Condition>,
    kind: &str,
    condition_status: &ConditionStatus,
    generation: Option<i64>,
    now: Timestamp,
) {
    let (Ok(cause) | Err(cause)) = condition_status;
    let status = status_text(condition_status.is_ok());
    let since = find(conditions, kind).filter(|old| old.status == status).map(|old| old.last_transition_time.clone());
    conditions.retain(|condition| condition.type_ != kind);
    conditions.push(Condition {
        type_: kind.to_owned(),
        status,
        reason: cause.reason.to_owned(),
        message: cause.message.clone(),
        observed_generation: generation,
        last_transition_time: since.unwrap_or(Time(now)),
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
        set(&mut conditions, CONNECTED, &Ok(Cause::new("Up", "")), Some(1), at(1));
        set(&mut conditions, READY, &Err(Cause::new("First", "")), Some(1), at(1));
        set(&mut conditions, READY, &Err(Cause::new("Second", "")), Some(2), at(2));
        assert_eq!((conditions[0].reason.as_str(), conditions[0].last_transition_time.0), ("Second", at(1)));
        set(&mut conditions, READY, &Ok(Cause::new("Third", "")), Some(2), at(3));
        assert_eq!((conditions.len(), conditions[0].last_transition_time.0), (2, at(3)));
    }

    #[test]
    fn long_messages_are_cut_between_characters() {
        let cause = Cause::new("Long", "é".repeat(2000));
        assert!(cause.message.len() <= MESSAGE_LIMIT && cause.message.ends_with("é..."));
    }
}
