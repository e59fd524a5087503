//! Slows a write that something on the other side keeps undoing.
//!
//! A write is known by its intent: what it writes, and the state that asked for it. So a new state is never delayed.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How often the same write is made before it must wait.
const FREE_WRITES: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_mins(10);
/// A write that stands for this long after its pause has stuck.
const SETTLING_TIME: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Contention {
    hasher: RandomState,
    /// How often each intent was written, and when it may be again.
    writes: Mutex<HashMap<u64, (u32, Instant)>>,
}

impl Contention {
    /// How long this write must still wait, if it must.
    pub fn pause(&self, intent: impl Hash) -> Option<Duration> {
        let (_, due) = *self.writes.lock().get(&self.hasher.hash_one(intent))?;
        Some(due.saturating_duration_since(Instant::now())).filter(|pause| !pause.is_zero())
    }

    pub fn wrote(&self, intent: impl Hash) {
        let (mut writes, now) = (self.writes.lock(), Instant::now());
        let is_contested = |due: Instant| now < due + SETTLING_TIME;
        // Pruning only where the map would grow keeps a write's cost constant on average.
        if writes.len() == writes.capacity() {
            writes.retain(|_, (_, due)| is_contested(*due));
            let kept = writes.len();
            writes.reserve(kept);
        }
        let (count, due) = writes.entry(self.hasher.hash_one(intent)).or_insert((0, now));
        *count = if is_contested(*due) { count.saturating_add(1) } else { 1 };
        let seconds = count.checked_sub(FREE_WRITES).map_or(0, |excess| 1 << excess.min(10));
        *due = now + Duration::from_secs(seconds).min(LONGEST_PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_double_while_the_write_is_undone_and_end_once_it_sticks() {
        let (contention, mut pauses) = (Contention::default(), Vec::new());
        for _ in 0..16 {
            contention.wrote("label");
            let pause = contention.pause("label").unwrap_or_default();
            assert_eq!(contention.pause("image"), None);
            tokio::time::advance(pause).await;
            pauses.push(pause.as_secs());
        }
        assert_eq!(pauses, [0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]);
        tokio::time::advance(SETTLING_TIME).await;
        contention.wrote("label");
        assert_eq!(contention.pause("label"), None);
    }
}
