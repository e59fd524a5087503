//! A foreign Event in home's words.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Event;

use crate::ownership::plan::Owner;

/// A new watch starts with the last hour's Events, most of which were passed on already.
const STALE_AFTER: SignedDuration = SignedDuration::from_secs(120);

pub struct Names<'a> {
    pub owner: &'a Owner,
    pub foreign: &'a str,
    pub foreign_uid: &'a str,
    pub home: &'a str,
    pub home_uid: &'a str,
}

pub fn count(event: &Event) -> i32 {
    event.series.as_ref().and_then(|series| series.count).or(event.count).unwrap_or(1).max(1)
}

/// `None` if the Event is old.
pub fn message(event: &Event, names: &Names, now: Timestamp) -> Option<String> {
    let observed = event.series.as_ref().and_then(|series| Some(series.last_observed_time.as_ref()?.0));
    let times =
        [observed, event.last_timestamp.as_ref().map(|time| time.0), event.event_time.as_ref().map(|time| time.0)];
    let happened = times.into_iter().flatten().next().unwrap_or(now);
    let Names { owner, foreign, foreign_uid, home, home_uid } = names;
    let message = event
        .message
        .as_deref()
        .unwrap_or_default()
        .replace(&format!("{}/{foreign}", owner.foreign_namespace), &format!("{}/{home}", owner.namespace))
        .replace(
            &format!("{foreign}_{}({foreign_uid})", owner.foreign_namespace),
            &format!("{home}_{}({home_uid})", owner.namespace),
        )
        .replace(&format!("\"{foreign}\""), &format!("\"{home}\""));
    // The scheduler's messages name the peer's nodes, which home does not know.
    let from_scheduler = matches!(event.reason.as_deref(), Some("Scheduled" | "FailedScheduling"));
    (now.duration_since(happened) < STALE_AFTER)
        .then(|| if from_scheduler { format!("On {}: {message}", owner.peer) } else { message })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, owner};

    #[test]
    fn events_use_home_names_and_old_ones_are_dropped() {
        let names = Names { owner: &owner(), foreign: "web-x7", foreign_uid: "f", home: "web", home_uid: "h" };
        for (reason, foreign, home) in [
            ("Scheduled", "Successfully assigned shop-2/web-x7 to n1", "On farm: Successfully assigned shop/web to n1"),
            (
                "BackOff",
                "Back-off restarting failed container c in pod web-x7_shop-2(f)",
                "Back-off restarting failed container c in pod web_shop(h)",
            ),
        ] {
            let event =
                serde_json::from_value(json!({"reason": reason, "message": foreign, "lastTimestamp": at(0)})).unwrap();
            assert_eq!([1, 600].map(|second| message(&event, &names, at(second))), [Some(home.to_owned()), None]);
        }
    }
}
