//! Lets callers share one API call and its answer, if the call began late enough for each of them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::error::Error;

/// Bounds the memory that a stream of distinct keys can take.
const CAPACITY: usize = 1024;

/// The latest answer for one key. Whoever makes the call holds the lock, so the others wait for its answer.
type Slot<V> = Arc<tokio::sync::Mutex<Option<Answer<V>>>>;

struct Answer<V> {
    /// When the call began.
    asked_at: Instant,
    value: V,
}

/// A cache of answers by key, with at most one call under way for each key.
pub struct SingleFlight<K, V> {
    slots: Mutex<HashMap<K, Slot<V>>>,
    lifetime: Duration,
}

impl<K: Eq + Hash, V: Clone> SingleFlight<K, V> {
    pub fn new(lifetime: Duration) -> Self {
        Self { slots: Mutex::default(), lifetime }
    }

    /// Gives the answer of a call that began within the lifetime and not before `since`, or else runs `ask`.
    pub async fn get(
        &self,
        key: K,
        since: Option<Instant>,
        ask: impl Future<Output = Result<V, Error>>,
    ) -> Result<V, Error> {
        let slot = self.slot(key);
        let called_at = Instant::now();
        let mut latest = slot.lock().await;
        if let Some(answer) = &*latest
            && called_at.saturating_duration_since(answer.asked_at) < self.lifetime
            && since.is_none_or(|since| answer.asked_at >= since)
        {
            return Ok(answer.value.clone());
        }
        let asked_at = Instant::now();
        let value = ask.await?;
        *latest = Some(Answer { asked_at, value: value.clone() });
        Ok(value)
    }

    fn slot(&self, key: K) -> Slot<V> {
        let mut slots = self.slots.lock();
        if slots.len() >= CAPACITY {
            // Only the slots that a caller holds at present are kept.
            slots.retain(|_, slot| Arc::strong_count(slot) > 1);
        }
        slots.entry(key).or_default().clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_answer_serves_only_those_who_came_before_the_question() {
        let (fresh, early) = (SingleFlight::new(Duration::from_hours(1)), Instant::now());
        assert_eq!(fresh.get((), Some(early), async { Ok(1) }).await.unwrap(), 1);
        assert_eq!(fresh.get((), Some(early), async { Ok(2) }).await.unwrap(), 1);
        let late = Instant::now() + Duration::from_secs(1);
        assert_eq!(fresh.get((), Some(late), async { Ok(3) }).await.unwrap(), 3);
    }
}
