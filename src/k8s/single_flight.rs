//! Lets callers share one API call and its answer, if the call began late enough for each of them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::error::Error;

/// Bounds the memory that a stream of distinct keys can take.
const CAPACITY: usize = 1024;

type Slot<V> = Arc<tokio::sync::Mutex<Option<(Instant, V)>>>;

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
        let slot = {
            let mut slots = self.slots.lock();
            if slots.len() >= CAPACITY {
                slots.retain(|_, slot| Arc::strong_count(slot) > 1);
            }
            slots.entry(key).or_default().clone()
        };
        let called = Instant::now();
        let mut slot = slot.lock().await;
        let serves = |asked: Instant| {
            called.saturating_duration_since(asked) < self.lifetime && since.is_none_or(|since| asked >= since)
        };
        if let Some((_, answer)) = slot.as_ref().filter(|(asked, _)| serves(*asked)) {
            return Ok(answer.clone());
        }
        let asked = Instant::now();
        let answer = ask.await?;
        *slot = Some((asked, answer.clone()));
        Ok(answer)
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
