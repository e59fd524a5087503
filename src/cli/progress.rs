//! Waits for something to come about, and says what it is waiting for.

use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::output::{Tone, say};
use crate::api::condition;
use crate::k8s::Error;

const POLL: Duration = Duration::from_millis(250);
/// What passes in less than this is not worth a line.
const QUIET: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("timed out after {} s. {waiting}", .limit.as_secs())]
pub struct TimedOut {
    limit: Duration,
    waiting: String,
}

pub enum Progress<T> {
    Done(T),
    Waiting(String),
}

pub async fn until<T>(limit: Duration, mut look: impl AsyncFnMut() -> Result<Progress<T>>) -> Result<T> {
    let (started, mut said) = (Instant::now(), String::new());
    loop {
        let waiting = match look().await {
            Ok(Progress::Done(outcome)) => return Ok(outcome),
            Ok(Progress::Waiting(message)) => message,
            Err(error)
                if error.downcast_ref::<Error>().is_some_and(|error| {
                    matches!(error.reason(), "Unreachable" | "Timeout" | "Throttled" | "ServerError" | "Conflict")
                }) =>
            {
                format!("{error:#}")
            }
            Err(error) => return Err(error),
        };
        if !limit.is_zero() && started.elapsed() >= limit {
            return Err(TimedOut { limit, waiting }.into());
        }
        if waiting != said && started.elapsed() > QUIET {
            say(Tone::Waiting, &waiting);
            said = waiting;
        }
        tokio::time::sleep(POLL).await;
    }
}

/// For a wait on one object that has nothing to report along the way.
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
    let wait = tokio::time::timeout(
        if limit.is_zero() { Duration::MAX } else { limit },
        kube_runtime::wait::await_condition(api, name, is_done),
    );
    Ok(wait.await.map_err(|_| TimedOut { limit, waiting: waiting.to_owned() })??)
}

pub const NO_WORD: &str = "The operator has not answered yet; `spillway doctor` checks that it runs.";

/// The Ready condition, once it describes the present spec.
pub fn current_readiness(conditions: &[Condition], generation: Option<i64>) -> Option<&Condition> {
    condition::find(conditions, condition::READY).filter(|ready| ready.observed_generation == generation)
}
