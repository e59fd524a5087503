//! A set whose members expire.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Holds each key for `lifetime` after it was last noted.
pub struct TtlSet<K> {
    noted: Mutex<HashMap<K, Instant>>,
    lifetime: Duration,
}

impl<K: Eq + Hash> TtlSet<K> {
    pub fn new(lifetime: Duration) -> Self {
        Self { noted: Mutex::default(), lifetime }
    }

    /// Adds the key, or starts its lifetime again.
    pub fn note(&self, key: K) {
        let mut noted = self.noted.lock();
        // Expired members are pruned only when the map would grow, so that a note takes constant time on average.
        if noted.len() == noted.capacity() {
            noted.retain(|_, at| at.elapsed() < self.lifetime);
            let kept = noted.len();
            noted.reserve(kept);
        }
        noted.insert(key, Instant::now());
    }

    pub fn has<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.noted.lock().get(key).is_some_and(|at| at.elapsed() < self.lifetime)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn members_expire_and_give_their_room_back() {
        let recent = TtlSet::new(Duration::from_secs(3));
        for key in 0..1000 {
            recent.note(key);
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        assert_eq!((0..1000).filter(|key| recent.has(key)).collect::<Vec<_>>(), [998, 999]);
        assert!(recent.noted.lock().capacity() < 32);
    }
}
