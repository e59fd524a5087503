//! A foreign pod is made bare, and later gets a ReplicaSet that adopts it. Each adoption costs the peer's controller
//! manager some of its 20 calls a second, which the peer's own Deployments need too. So only a few ReplicaSets wait for
//! that controller at a time: they use what it has to spare, and yield when it is busy.
//!
//! If the ReplicaSet came first, the controller manager would be the bottleneck, and a refusal of the pod would not
//! come straight back.
//!
//! A ReplicaSet starts *gated*, since a controller that has not seen our pod yet would make a spare one. A Ready replica
//! that has waited long in the line needs no gate. Should the controller lag all the same, the spare is one more replica
//! until the controller sees both.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;

use crate::k8s::WorkQueue;
use crate::k8s::object::Key;
use crate::k8s::rate_limiter::RateLimiter;
use crate::telemetry::metrics::METRICS;

/// The default of the controller manager's `--concurrent-replicaset-syncs`.
const CONTROLLERS_WORKERS: usize = 5;
/// This many turns are awaited at once, so that a ReplicaSet still waits for a worker when we have adopted its pod.
const AT_ONCE: usize = CONTROLLERS_WORKERS + 3;
/// Only this many of them are gated. Each of those takes the controller three calls or more, and the others one.
const GATED_AT_ONCE: usize = 2;
/// A turn is awaited for this long, so that the line also moves while the controller is slow or down.
const PATIENCE: Duration = Duration::from_secs(1);
/// A controller that answers promptly is taken to have seen every pod of this age.
const SEEN_AFTER: Duration = Duration::from_secs(10);
const BURST: u32 = 8;

/// The line in which foreign pods wait for their ReplicaSets. Each is named by its home pod.
pub(super) struct Adoption {
    line: WorkQueue<Key>,
    places: Mutex<HashMap<Key, Place>>,
    /// The pods whose turn has come, and whose ReplicaSet has yet to count them.
    awaited: Mutex<HashMap<Key, oneshot::Sender<()>>>,
    /// Whether the last turn ended within `PATIENCE`.
    is_prompt: AtomicBool,
    unowned: prometheus::IntGauge,
}

struct Place {
    since: Instant,
    /// The pod is Ready, and a second one beside it would do no harm.
    is_ready_replica: bool,
    has_turn: bool,
}

/// A pod may get its ReplicaSet now, in one of these ways.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Turn {
    /// The template has our scheduling gate, and lifting that takes two more writes.
    Gated,
    Ungated,
    /// The controller's workers are all busy, so we make the ReplicaSet the pod's owner before one gets to it. That
    /// saves the controller every call but the one for the status.
    UngatedAndAdoptedByUs,
}

impl Adoption {
    pub fn new(peer: &str) -> Self {
        Self {
            line: WorkQueue::new(peer, "adoption"),
            places: Mutex::default(),
            awaited: Mutex::default(),
            is_prompt: AtomicBool::new(false),
            unowned: METRICS.unowned_pods.with_label_values(&[peer]),
        }
    }

    /// Gives the pod's turn if it has come. If not, the pod joins the line, and is reconciled when it comes.
    pub fn take_turn(&self, key: &Key, is_ready_replica: bool) -> Option<Turn> {
        let mut places = self.places.lock();
        let place = places.entry(key.clone()).or_insert_with(|| {
            self.line.add(key.clone());
            Place { since: Instant::now(), is_ready_replica, has_turn: false }
        });
        place.is_ready_replica = is_ready_replica;
        let turn = if !place.has_turn {
            None
        } else if self.needs_gate(place) {
            Some(Turn::Gated)
        } else if self.awaited.lock().len() > CONTROLLERS_WORKERS {
            Some(Turn::UngatedAndAdoptedByUs)
        } else {
            Some(Turn::Ungated)
        };
        if turn.is_some() {
            places.remove(key);
        }
        self.unowned.set(places.len() as i64);
        turn
    }

    fn needs_gate(&self, place: &Place) -> bool {
        let was_seen = self.is_prompt.load(Relaxed) && place.since.elapsed() >= SEEN_AFTER;
        !(was_seen && place.is_ready_replica)
    }

    /// Takes the pod out of the line.
    pub fn leave(&self, key: &Key) {
        let mut places = self.places.lock();
        if places.remove(key).is_some() {
            self.awaited.lock().remove(key);
        }
        self.unowned.set(places.len() as i64);
    }

    /// Takes note that the pod's ReplicaSet counts a pod in its status, which ends the controller's work on it.
    pub fn note_counted(&self, key: &Key) {
        if let Some(awaited) = self.awaited.lock().remove(key) {
            awaited.send(()).ok();
        }
    }

    /// Gives each pod its turn, and tells `wake` of it. `most_per_second` is the ForeignCluster's limit, if it has one.
    pub async fn run(&self, wake: impl Fn(Key), most_per_second: impl Fn() -> Option<i32>) {
        let limiter = RateLimiter::new(Duration::from_secs(1), BURST);
        let gated_turns = Semaphore::new(GATED_AT_ONCE);
        let give_turn = async |key: Key| {
            let needs_gate = self.places.lock().get(&key).map(|place| self.needs_gate(place));
            let Some(needs_gate) = needs_gate else { return Ok(None) };
            let _permit = if needs_gate { gated_turns.acquire().await.ok() } else { None };
            if let Some(rate) = most_per_second() {
                limiter.acquire_at(Duration::from_secs(1) / rate.max(1).cast_unsigned()).await;
            }
            let Some(counted) = self.begin_turn(&key) else { return Ok(None) };
            wake(key.clone());
            match tokio::time::timeout(PATIENCE, counted).await {
                Ok(Ok(())) => self.is_prompt.store(true, Relaxed),
                // The pod has left the line.
                Ok(Err(_)) => {}
                Err(_) => {
                    self.is_prompt.store(false, Relaxed);
                    self.awaited.lock().remove(&key);
                }
            }
            Ok(None)
        };
        self.line.run(AT_ONCE, give_turn).await;
    }

    /// Gives `None` for a pod that has left the line.
    fn begin_turn(&self, key: &Key) -> Option<oneshot::Receiver<()>> {
        let mut places = self.places.lock();
        places.get_mut(key)?.has_turn = true;
        let (sender, receiver) = oneshot::channel();
        self.awaited.lock().insert(key.clone(), sender);
        Some(receiver)
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;

    use super::*;

    /// Lines up 200 pods for a controller that counts each after `delay`. Gives the seconds until the last turn, how many
    /// turns were gated, and how many pods we adopted.
    async fn line_up(delay: Duration, limit: Option<i32>, are_replicas: bool) -> [u64; 3] {
        let adoption = Adoption::new("adoption-test");
        for number in 0..200 {
            assert_eq!(adoption.take_turn(&Key::new("shop", number.to_string()), are_replicas), None);
        }
        let (wake, woken) = futures::channel::mpsc::unbounded();
        let began = Instant::now();
        let turns = woken.take(200).map(async |key: Key| {
            let turn = adoption.take_turn(&key, are_replicas).unwrap();
            let second = began.elapsed().as_secs();
            tokio::time::sleep(delay).await;
            adoption.note_counted(&key);
            (second, turn)
        });
        let turns: Vec<_> = tokio::select! {
            turns = turns.buffered(200).collect() => turns,
            () = adoption.run(|key| wake.unbounded_send(key).unwrap(), || limit) => unreachable!(),
        };
        let count = |wanted| turns.iter().filter(|(_, turn)| *turn == wanted).count() as u64;
        [turns[199].0, count(Turn::Gated), count(Turn::UngatedAndAdoptedByUs)]
    }

    #[tokio::test(start_paused = true)]
    async fn the_pace_follows_the_controller_and_only_a_prompt_one_is_trusted_to_have_seen_a_replica() {
        let millis = Duration::from_millis;
        let outcomes = [
            line_up(millis(20), None, true).await,
            line_up(millis(250), None, true).await,
            line_up(millis(250), None, false).await,
            line_up(millis(60_000), None, true).await,
            line_up(millis(20), Some(4), true).await,
        ];
        assert_eq!(outcomes, [[1, 200, 0], [13, 80, 116], [24, 200, 0], [99, 200, 0], [48, 47, 0]]);
    }
}
