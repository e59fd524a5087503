//! Waits for something to come about, and says what it is waiting for.
//!
//! `until` is used in place of kube's waits, since it reports on several objects as it waits.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::output::{Tone, say};
use crate::api::condition;
use crate::k8s::Error;

/// A wait looks again after a quarter of the time that it has lasted, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// A wait that is shorter than this is not worth a line.
const QUIET: Duration = Duration::from_secs(1);

/// A wait has reached its limit. This error has an exit code of its own.
#[derive(Debug, thiserror::Error)]
#[error("timed out after {} s. {waiting}", .limit.as_secs())]
pub struct TimedOut {
    limit: Duration,
    waiting: String,
}

/// Each look at what is awaited finds one of these.
pub enum Progress<T> {
    Done(T),
    /// The message tells the user what is still missing.
    Waiting(String),
}

/// Calls `look` until that is done, and prints each new message. A limit of zero waits for ever.
pub async fn until<T>(limit: Duration, mut look: impl AsyncFnMut() -> Result<Progress<T>>) -> Result<T> {
    let started = Instant::now();
    let mut said = String::new();
    loop {
        let waiting = match look().await {
            Ok(Progress::Done(outcome)) => return Ok(outcome),
            Ok(Progress::Waiting(message)) => message,
            Err(error) if is_transient(&error) => format!("{error:#}"),
            Err(error) => return Err(error),
        };
        if !limit.is_zero() && started.elapsed() >= limit {
            return Err(TimedOut { limit, waiting }.into());
        }
        if waiting != said && started.elapsed() > QUIET {
            say(Tone::Waiting, &waiting);
            said = waiting;
        }
        tokio::time::sleep((started.elapsed() / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}

pub fn is_transient(error: &anyhow::Error) -> bool {
    let Some(error) = error.downcast_ref::<Error>() else { return false };
    matches!(error.reason(), "Unreachable" | "Timeout" | "Throttled" | "ServerError" | "Conflict")
}

/// Watches one object until `is_done` holds, and prints nothing along the way.
pub async fn until_object<K>(
    limit: Duration,
    api: kube::Api<K>,
    name: &str,
    waiting: &str,
    is_done: impl kube_runtime::wait::Condition<K>,
) -> Result<Option<K>>
where
    K: kube::Resource + Clone + std::fmt::Debug + serde::de::DeserializeOwned + Send + 'static,
{
    let timeout = if limit.is_zero() { Duration::MAX } else { limit };
    let wait = kube_runtime::wait::await_condition(api, name, is_done);
    match tokio::time::timeout(timeout, wait).await {
        Ok(object) => Ok(object?),
        Err(_) => Err(TimedOut { limit, waiting: waiting.to_owned() }.into()),
    }
}

pub const NO_ANSWER: &str = "The operator has not answered yet; `spillway doctor` checks that it runs.";

/// Gives the Ready condition, once it describes the present spec.
pub fn current_readiness(conditions: &[Condition], generation: Option<i64>) -> Option<&Condition> {
    condition::find(conditions, condition::READY).filter(|ready| ready.observed_generation == generation)
}

/// Goes on waiting with the condition's message, or with the note that the operator has written none.
pub fn waiting_on<T>(condition: Option<&Condition>) -> Progress<T> {
    let message = condition.map_or(NO_ANSWER, |condition| &condition.message);
    Progress::Waiting(message.to_owned())
}
