//! Slows a write that something on the other side keeps undoing.
//!
//! A write is known by its *intent*: any hashable value that covers what is written and the state that asked for it. So
//! only a repeat is delayed, and never the write for a new state.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How often the same write is made before it must wait.
const FREE_WRITES: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_mins(10);
/// A write that is not repeated for this long after its pause counts as not undone.
const SETTLING_TIME: Duration = Duration::from_mins(1);

/// Remembers recent writes, to tell which of them keep being repeated.
#[derive(Default)]
pub struct Contention {
    hasher: RandomState,
    /// The key is the hash of an intent.
    writes: Mutex<HashMap<u64, Repeats>>,
}

/// How often one intent was written in a row, and when it may be again.
struct Repeats {
    count: u32,
    paused_until: Instant,
}

impl Repeats {
    fn has_settled(&self, now: Instant) -> bool {
        now >= self.paused_until + SETTLING_TIME
    }
}

impl Contention {
    /// How long this write must still wait, if it must.
    pub fn pause(&self, intent: impl Hash) -> Option<Duration> {
        let paused_until = self.writes.lock().get(&self.hasher.hash_one(intent))?.paused_until;
        let pause = paused_until.saturating_duration_since(Instant::now());
        (!pause.is_zero()).then_some(pause)
    }

    /// Notes that this write was just made.
    pub fn wrote(&self, intent: impl Hash) {
        let mut writes = self.writes.lock();
        let now = Instant::now();
        // Pruning only where the map would grow keeps a write's cost constant on average.
        if writes.len() == writes.capacity() {
            writes.retain(|_, repeats| !repeats.has_settled(now));
            let kept = writes.len();
            writes.reserve(kept);
        }
        let repeats = writes.entry(self.hasher.hash_one(intent)).or_insert(Repeats { count: 0, paused_until: now });
        repeats.count = if repeats.has_settled(now) { 1 } else { repeats.count.saturating_add(1) };
        repeats.paused_until = now + pause_after(repeats.count);
    }
}

/// The pause is one second after the last free write, and doubles with each further one.
fn pause_after(writes: u32) -> Duration {
    match writes.checked_sub(FREE_WRITES) {
        Some(excess) => Duration::from_secs(2_u64.saturating_pow(excess)).min(LONGEST_PAUSE),
        None => Duration::ZERO,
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
