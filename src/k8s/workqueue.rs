//! A work queue of keys. A key is queued at most once, goes to one worker at a time, and has its own backoff.
//!
//! A *pass* is one reconcile of one key. *Routine* keys, which most likely need nothing, wait in a slower lane.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt::Debug;
use std::hash::{BuildHasher, Hash, RandomState};
use std::ops::Bound;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Instrument;

use super::metrics::QUEUE_DEPTH;
use super::running::Running;
use super::{Error, Failure};

const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(1);

/// While other keys wait, routine ones get one turn in this many.
const ROUTINE_SHARE: u32 = 8;

/// This many conflicts in a row are neither counted as errors nor logged.
const QUIET_CONFLICTS: u32 = 5;

/// When to look at a key again if nothing changes.
pub type RequeueAfter = Option<Duration>;

/// The pause after so many failures in a row. It doubles with each, and is at least what the server asked for.
pub fn backoff(failures: u32, error: &Failure) -> Duration {
    let doubled = (Duration::from_millis(25) * 2_u32.pow(failures.min(10))).min(LONGEST_BACKOFF);
    let asked = error.retry_after().unwrap_or_default().min(LONGEST_RETRY_AFTER);
    doubled.mul_f64(jitter()).max(asked)
}

/// A random factor from 0.75 to 1, so that keys which failed together are not tried again together.
fn jitter() -> f64 {
    // Each `RandomState` has a seed of its own.
    let random_byte = RandomState::new().hash_one(0) % 256;
    0.75 + 0.25 * (random_byte as f64 / 256.0)
}

/// The keys that are to be added at a later time, each with one time.
struct Timers<K> {
    by_key: HashMap<K, Instant>,
    by_time: BTreeSet<Timer<K>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Timer<K> {
    at: Instant,
    key: K,
}

impl<K: Clone + Hash + Ord> Timers<K> {
    /// Replaces the key's timer, or only removes it if there is no delay.
    fn set(&mut self, key: K, delay: RequeueAfter) {
        if let Some((key, at)) = self.by_key.remove_entry(&key) {
            self.by_time.remove(&Timer { at, key });
        }
        if let Some(at) = delay.and_then(|delay| Instant::now().checked_add(delay)) {
            self.by_key.insert(key.clone(), at);
            self.by_time.insert(Timer { at, key });
        }
    }

    fn earliest(&self) -> Option<Instant> {
        self.by_time.first().map(|timer| timer.at)
    }

    fn pop_due(&mut self, now: Instant) -> Option<K> {
        if self.earliest()? > now {
            return None;
        }
        let timer = self.by_time.pop_first()?;
        self.by_key.remove(&timer.key);
        Some(timer.key)
    }
}

struct State<K> {
    /// The keys that were added since their last pass began.
    wanted: HashSet<K>,
    /// The wanted keys that are not busy, in the order in which they will be taken.
    ready: VecDeque<K>,
    /// The keys that a worker has at present.
    busy: HashSet<K>,
    /// The keys that most likely need nothing, or nothing soon. They give way to `ready`.
    routine: BTreeSet<K>,
    /// The routine key that was taken last. The next is the one after it, so that each has its turn.
    last_routine: Option<K>,
    /// Counts the keys taken, modulo `ROUTINE_SHARE`.
    turn: u32,
    timers: Timers<K>,
    /// How many passes in a row have failed, for each key whose last one did.
    failures: HashMap<K, u32>,
    /// No key is taken until then, since a server's Retry-After applies to all our calls.
    paused_until: Option<Instant>,
}

/// The keys that one controller has yet to reconcile.
pub struct WorkQueue<K> {
    state: Mutex<State<K>>,
    wake: Notify,
    /// `peer` and `name` are the labels of the queue's metrics and logs.
    peer: String,
    name: &'static str,
}

impl<K: Clone + Debug + Hash + Ord> State<K> {
    fn add(&mut self, key: K) {
        if self.wanted.contains(&key) {
            return;
        }
        // A busy key becomes ready when its pass ends.
        if !self.busy.contains(&key) {
            self.ready.push_back(key.clone());
        }
        self.wanted.insert(key);
    }

    fn waiting(&self) -> usize {
        self.ready.len() + self.routine.len()
    }

    fn next_routine(&mut self) -> Option<K> {
        let after_last = self.last_routine.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let mut in_turn = self.routine.range((after_last, Bound::Unbounded)).chain(&self.routine);
        self.last_routine = in_turn.find(|key| !self.busy.contains(key) && !self.wanted.contains(key)).cloned();
        self.last_routine.clone()
    }

    /// Gives the key to work on next, which is then busy.
    fn take(&mut self) -> Option<K> {
        let now = Instant::now();
        while let Some(key) = self.timers.pop_due(now) {
            self.add(key);
        }
        if self.paused_until.is_some_and(|until| until > now) {
            return None;
        }
        self.paused_until = None;
        let turn = (self.turn + 1) % ROUTINE_SHARE;
        let is_routines_turn = turn == 0 || self.ready.is_empty();
        let key = if is_routines_turn && let Some(key) = self.next_routine() { key } else { self.ready.pop_front()? };
        self.turn = turn;
        self.wanted.remove(&key);
        self.routine.remove(&key);
        self.busy.insert(key.clone());
        Some(key)
    }

    /// When `take` may give a key although none was added.
    fn next_alarm(&self) -> Option<Instant> {
        self.paused_until.or(self.timers.earliest())
    }
}

impl<K: Clone + Debug + Hash + Ord> WorkQueue<K> {
    pub fn new(peer: &str, name: &'static str) -> Self {
        let state = State {
            wanted: HashSet::new(),
            ready: VecDeque::new(),
            busy: HashSet::new(),
            routine: BTreeSet::new(),
            last_routine: None,
            turn: 0,
            timers: Timers { by_key: HashMap::new(), by_time: BTreeSet::new() },
            failures: HashMap::new(),
            paused_until: None,
        };
        Self { state: Mutex::new(state), wake: Notify::new(), peer: peer.to_owned(), name }
    }

    pub fn add(&self, key: K) {
        self.extend([key]);
    }

    pub fn extend(&self, keys: impl IntoIterator<Item = K>) {
        self.enqueue(|state| {
            for key in keys {
                state.add(key);
            }
        });
    }

    /// Adds routine keys, which give way to those from `add` and `extend`.
    pub fn extend_routinely(&self, keys: impl IntoIterator<Item = K>) {
        self.enqueue(|state| state.routine.extend(keys));
    }

    /// Wakes the queue's task only if more keys wait than before. Many events add none, or one that waits already.
    fn enqueue(&self, add_keys: impl FnOnce(&mut State<K>)) {
        let mut state = self.state.lock();
        let waiting_before = state.waiting();
        add_keys(&mut state);
        if state.waiting() > waiting_before {
            self.wake.notify_one();
        }
    }

    /// Works on at most `workers` keys at a time, for as long as it is polled.
    pub async fn run<F: Future<Output = Result<RequeueAfter, Error>>>(&self, workers: usize, work: impl Fn(K) -> F) {
        self.run_within(|| workers, work).await;
    }

    /// Like `run`, with a number of workers that may change.
    pub async fn run_within<F: Future<Output = Result<RequeueAfter, Error>>>(
        &self,
        limit: impl Fn() -> usize,
        work: impl Fn(K) -> F,
    ) {
        let depth = QUEUE_DEPTH.with_label_values(&[&self.peer, self.name]);
        let mut running = Running::default();
        loop {
            let workers = limit();
            while running.count() < workers {
                let Some(key) = self.state.lock().take() else { break };
                let span = tracing::error_span!("reconcile", peer = self.peer, queue = self.name, ?key);
                // The pass is boxed, so that an idle queue does not hold the memory of a worker.
                let pass = Box::pin(work(key.clone()).instrument(span));
                running.push(async move { (key, pass.await) });
            }
            let alarm = {
                let state = self.state.lock();
                depth.set(state.waiting() as i64);
                let has_idle_worker = running.count() < workers;
                if has_idle_worker { state.next_alarm() } else { None }
            };
            tokio::select! {
                // An unbiased select would pick among ready branches at random, and so shuffle the keys.
                biased;
                (key, outcome) = running.next_output() => self.finish(key, outcome),
                () = self.wake.notified() => {}
                () = sleep_until(alarm) => {}
            }
            // Yields now and then, or passes without I/O would starve the thread's other tasks, such as heartbeats.
            tokio::task::consume_budget().await;
        }
    }

    fn finish(&self, key: K, outcome: Result<RequeueAfter, Error>) {
        let mut state = self.state.lock();
        let delay = match outcome {
            Ok(requeue_after) => {
                state.failures.remove(&key);
                requeue_after
            }
            Err(error) => Some(self.note_failure(&mut state, &key, &error)),
        };
        state.busy.remove(&key);
        if state.wanted.contains(&key) {
            state.ready.push_back(key.clone());
        }
        state.timers.set(key, delay);
    }

    /// Counts and logs a failed pass, and gives the pause before the key's next one.
    fn note_failure(&self, state: &mut State<K>, key: &K, error: &Error) -> Duration {
        let count = state.failures.entry(key.clone()).or_default();
        *count = count.saturating_add(1);
        let failures = *count;
        // A conflict is a race that we lost; the next pass sees the winner's write.
        if !error.is_conflict() || failures > QUIET_CONFLICTS {
            error.count(&self.peer);
            if failures.is_power_of_two() {
                tracing::warn!(queue = self.name, ?key, failures, %error, "will retry");
            }
        }
        if error.code() == Some(429)
            && let Some(asked) = error.retry_after()
        {
            state.paused_until = Some(Instant::now() + asked.min(LONGEST_RETRY_AFTER));
        }
        backoff(failures, error)
    }
}

/// Sleeps for ever if there is no alarm.
async fn sleep_until(alarm: Option<Instant>) {
    match alarm {
        Some(at) => tokio::time::sleep_until(at).await,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs the queue for a minute of paused time, and gives the millisecond at which each pass began.
    async fn passes(
        keys: &[u8],
        work: impl Fn(&WorkQueue<u8>, u8, usize) -> Result<RequeueAfter, Error>,
    ) -> Vec<(u8, u128)> {
        let (queue, log, start) = (WorkQueue::new("", "test"), Mutex::new(Vec::new()), Instant::now());
        queue.extend(keys.iter().copied());
        let run = queue.run(2, async |key| {
            log.lock().push((key, start.elapsed().as_millis()));
            let outcome = work(&queue, key, log.lock().len());
            tokio::time::sleep(Duration::from_millis(10)).await;
            outcome
        });
        tokio::time::timeout(Duration::from_mins(1), run).await.unwrap_err();
        log.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn duplicates_merge_and_workers_are_bounded() {
        assert_eq!(passes(&[1, 1, 2, 3], |_, _, _| Ok(None)).await, [(1, 0), (2, 0), (3, 10)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_added_while_busy_runs_again_afterwards() {
        let log = passes(&[1], |queue, key, pass| {
            queue.extend((pass == 1).then_some(key));
            Ok(None)
        });
        assert_eq!(log.await, [(1, 0), (1, 10)]);
    }

    #[tokio::test(start_paused = true)]
    async fn routine_keys_give_way_but_do_not_starve() {
        let log = passes(&[0], |queue, _, pass| {
            if pass == 1 {
                queue.extend_routinely([0, 9, 100, 101]);
                queue.extend(1..=9);
            }
            Ok(None)
        });
        let order: Vec<_> = log.await.into_iter().map(|(key, _)| key).collect();
        assert_eq!(order, [0, 1, 2, 3, 4, 5, 6, 0, 7, 8, 9, 100, 101]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_key_backs_off_alone() {
        let log =
            passes(
                &[1, 2],
                |_, key, _| if key == 1 { Err(Failure::TooLarge.into()) } else { Ok(Some(Duration::from_secs(1))) },
            )
            .await;
        let count = |wanted| log.iter().filter(|(key, _)| *key == wanted).count();
        assert!((12..=16).contains(&count(1)) && count(2) == 60, "{log:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn retry_after_holds_back_every_key() {
        let throttled = Failure::Status {
            code: 429,
            reason: String::new(),
            message: String::new(),
            retry_after: Some(Duration::from_secs(7)),
        };
        let log =
            passes(&[1, 2, 3], |_, _, pass| if pass <= 2 { Err(throttled.clone().into()) } else { Ok(None) }).await;
        assert!(log.len() == 5 && log[2..].iter().all(|(_, at)| *at >= 7000), "{log:?}");
    }
}
