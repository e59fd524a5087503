//! A work queue of keys: each waits once, is worked on by one worker at a time, and backs off alone.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt::Debug;
use std::hash::{BuildHasher, Hash, RandomState};
use std::ops::Bound;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Instrument;

use super::metrics::QUEUE_DEPTH;
use super::{Error, Failure};

const LONGEST_BACKOFF: Duration = Duration::from_secs(10);
const LONGEST_RETRY_AFTER: Duration = Duration::from_mins(1);

/// While other keys wait, routine ones get one turn in this many.
const ROUTINE_SHARE: u32 = 8;

/// When to look at a key again if nothing changes.
pub type RequeueAfter = Option<Duration>;

pub fn backoff(failures: u32, error: &Failure) -> Duration {
    let pause = (Duration::from_millis(25) * (1 << failures.min(10))).min(LONGEST_BACKOFF);
    let jitter = 0.75 + (RandomState::new().hash_one(failures) % 256) as f64 / 1024.0;
    pause.mul_f64(jitter).max(error.retry_after().unwrap_or_default().min(LONGEST_RETRY_AFTER))
}

struct State<K> {
    ready: VecDeque<K>,
    wanted: HashSet<K>,
    /// Keys that most likely need nothing, or nothing soon. They give way to `ready`.
    routine: BTreeSet<K>,
    /// The last of those to be taken. The rest are taken in turn from there.
    last_routine: Option<K>,
    turns: u32,
    busy: HashSet<K>,
    timers: BTreeSet<(Instant, K)>,
    due: HashMap<K, Instant>,
    failures: HashMap<K, u32>,
    /// A server that asks us to wait means all our calls, not one.
    paused_until: Option<Instant>,
}

pub struct WorkQueue<K> {
    state: Mutex<State<K>>,
    wake: Notify,
    peer: String,
    name: &'static str,
}

impl<K: Clone + Debug + Hash + Ord> State<K> {
    fn add(&mut self, key: K) {
        if self.wanted.insert(key.clone()) && !self.busy.contains(&key) {
            self.ready.push_back(key);
        }
    }

    fn set_timer(&mut self, key: K, delay: RequeueAfter) {
        if let Some(old) = self.due.remove(&key) {
            self.timers.remove(&(old, key.clone()));
        }
        if let Some(at) = delay.and_then(|delay| Instant::now().checked_add(delay)) {
            self.due.insert(key.clone(), at);
            self.timers.insert((at, key));
        }
    }

    fn take_routine(&mut self) -> Option<K> {
        let after = self.last_routine.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
        let mut keys = self.routine.range((after, Bound::Unbounded)).chain(&self.routine);
        self.last_routine = keys.find(|key| !self.busy.contains(key) && !self.wanted.contains(key)).cloned();
        self.last_routine.clone()
    }

    fn take(&mut self) -> Option<K> {
        let now = Instant::now();
        while let Some((_, key)) = self.timers.first().filter(|(at, _)| *at <= now).cloned() {
            self.set_timer(key.clone(), None);
            self.add(key);
        }
        self.paused_until = self.paused_until.filter(|until| *until > now);
        if self.paused_until.is_some() {
            return None;
        }
        let turn = (self.turns + 1) % ROUTINE_SHARE;
        let routine = (turn == 0 || self.ready.is_empty()).then(|| self.take_routine()).flatten();
        let key = routine.or_else(|| self.ready.pop_front())?;
        self.turns = turn;
        self.wanted.remove(&key);
        self.routine.remove(&key);
        self.busy.insert(key.clone());
        Some(key)
    }
}

impl<K: Clone + Debug + Hash + Ord> WorkQueue<K> {
    pub fn new(peer: &str, name: &'static str) -> Self {
        let state = State {
            ready: VecDeque::new(),
            routine: BTreeSet::new(),
            last_routine: None,
            turns: 0,
            wanted: HashSet::new(),
            busy: HashSet::new(),
            timers: BTreeSet::new(),
            due: HashMap::new(),
            failures: HashMap::new(),
            paused_until: None,
        };
        Self { state: Mutex::new(state), wake: Notify::new(), peer: peer.to_owned(), name }
    }

    pub fn add(&self, key: K) {
        self.extend([key]);
    }

    pub fn extend(&self, keys: impl IntoIterator<Item = K>) {
        let mut state = self.state.lock();
        keys.into_iter().for_each(|key| state.add(key));
        self.wake.notify_one();
    }

    /// Adds keys that should not hold up the others.
    pub fn extend_routinely(&self, keys: impl IntoIterator<Item = K>) {
        self.state.lock().routine.extend(keys);
        self.wake.notify_one();
    }

    /// Works on at most `workers` keys at a time, for as long as it is polled.
    pub async fn run<F: Future<Output = Result<RequeueAfter, Error>>>(&self, workers: usize, work: impl Fn(K) -> F) {
        self.run_within(|| workers, work).await;
    }

    /// The same, with a limit that may change.
    pub async fn run_within<F: Future<Output = Result<RequeueAfter, Error>>>(
        &self,
        limit: impl Fn() -> usize,
        work: impl Fn(K) -> F,
    ) {
        let depth = QUEUE_DEPTH.with_label_values(&[&self.peer, self.name]);
        let mut running = FuturesUnordered::new();
        loop {
            let workers = limit();
            while running.len() < workers {
                let Some(key) = self.state.lock().take() else { break };
                // Boxed, so that an idle queue does not hold the memory of a worker.
                let span = tracing::error_span!("reconcile", peer = self.peer, queue = self.name, ?key);
                let job = Box::pin(work(key.clone()).instrument(span));
                running.push(async move { (key, job.await) });
            }
            let alarm = {
                let state = self.state.lock();
                depth.set((state.ready.len() + state.routine.len()) as i64);
                state.paused_until.or(state.timers.first().map(|(at, _)| *at)).filter(|_| running.len() < workers)
            };
            tokio::select! {
                // An unbiased select would pick among ready branches at random, and so shuffle the keys.
                biased;
                Some((key, outcome)) = running.next() => self.finish(key, outcome),
                () = self.wake.notified() => {}
                () = tokio::time::sleep_until(alarm.unwrap_or_else(Instant::now)), if alarm.is_some() => {}
            }
            // Work that needs no I/O must not keep heartbeats from the thread.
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
            Err(error) => {
                let failures = *state
                    .failures
                    .entry(key.clone())
                    .and_modify(|count| *count = count.saturating_add(1))
                    .or_insert(1);
                // A conflict is a race that we lost; the next pass sees the winner's write.
                if !error.is_conflict() || failures > 5 {
                    error.count(&self.peer);
                    if failures.is_power_of_two() {
                        tracing::warn!(queue = self.name, ?key, failures, %error, "will retry");
                    }
                }
                let delay = backoff(failures, &error);
                if let Some(asked) = error.retry_after().filter(|_| error.code() == Some(429)) {
                    state.paused_until = Some(Instant::now() + asked.min(LONGEST_RETRY_AFTER));
                }
                Some(delay)
            }
        };
        state.busy.remove(&key);
        if state.wanted.contains(&key) {
            state.ready.push_back(key.clone());
        }
        state.set_timer(key, delay);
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
