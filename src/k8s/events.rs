//! Writes Events in the background, at a bounded rate, and each one only once.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::object::Key;
use super::rate_limiter::RateLimiter;
use super::{Cluster, Error, Kind, kind, names};
use crate::api::condition::{Cause, shorten};
use crate::telemetry::metrics::METRICS;

const BACKLOG: usize = 500;
/// The API server keeps an Event for an hour, so one that still applies may be said again.
const MEMORY: Duration = Duration::from_secs(45 * 60);
const MEMORY_CAPACITY: usize = 4096;

pub struct Notice {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
    pub field: Option<String>,
    pub warning: bool,
    pub reason: String,
    pub message: String,
    pub count: i64,
}

impl Notice {
    pub fn warning(kind: Kind, key: &Key, uid: &str, cause: &Cause) -> Self {
        let (reason, message) = (cause.reason.to_owned(), cause.message.clone());
        Self { kind, key: key.clone(), uid: uid.to_owned(), field: None, warning: true, reason, message, count: 1 }
    }

    fn identity(&self) -> String {
        names::digest(&json!([self.uid, self.field, self.reason, self.message]))
    }

    fn subject(&self) -> (String, String) {
        (self.uid.clone(), self.reason.clone())
    }

    async fn write(&self, cluster: &Cluster) -> Result<(), Error> {
        let namespace = if self.key.namespace.is_empty() { "default" } else { &self.key.namespace };
        let name = format!("{}.{}", names::cut(&self.key.name, 200), self.identity());
        let (events, now) = (cluster.of(kind::EVENTS, namespace), Time(Timestamp::now()));
        let written = match events.create(&self.event(&name, &now)).await {
            Err(error) if error.is_conflict() && self.count > 1 => {
                events.merge(&name, None, &json!({"count": self.count, "lastTimestamp": now})).await
            }
            other => other,
        };
        match written {
            // A terminating namespace takes no Events.
            Err(error) if error.is_refusal() || error.is_not_found() || error.is_conflict() => Ok(()),
            written => written.map(drop),
        }
    }

    fn event(&self, name: &str, now: &Time) -> Value {
        json!({
            "metadata": {"name": name},
            "involvedObject": {
                "apiVersion": self.kind.api_version, "kind": self.kind.name, "uid": self.uid,
                "namespace": self.key.namespace, "name": self.key.name, "fieldPath": self.field,
            },
            "type": if self.warning { "Warning" } else { "Normal" },
            "reason": names::cut(&self.reason, 128),
            "message": shorten(self.message.clone()),
            "source": {"component": "spillway"},
            "count": self.count,
            "firstTimestamp": now,
            "lastTimestamp": now,
        })
    }
}

#[derive(Default)]
struct Backlog {
    /// Our own Warnings are never dropped. Each object has at most one of each reason here, which bounds them.
    own: VecDeque<Notice>,
    own_queued: HashSet<(String, String)>,
    /// The peer's Warnings, and its routine Events, which must not bury them. Both lines are bounded.
    relayed: [VecDeque<Notice>; 2],
    said: HashMap<String, (i64, Instant)>,
}

impl Backlog {
    fn is_said(&self, notice: &Notice) -> bool {
        self.said.get(&notice.identity()).is_some_and(|(count, at)| *count >= notice.count && at.elapsed() < MEMORY)
    }

    fn remember(&mut self, notice: &Notice) {
        if self.said.len() >= MEMORY_CAPACITY {
            self.said.clear();
        }
        self.said.insert(notice.identity(), (notice.count, Instant::now()));
    }

    fn next(&mut self) -> Option<Notice> {
        let own = self.own.pop_front().inspect(|notice| _ = self.own_queued.remove(&notice.subject()));
        own.or_else(|| self.relayed.iter_mut().find_map(VecDeque::pop_front))
    }
}

#[derive(Default)]
pub struct Recorder {
    backlog: Mutex<Backlog>,
    wake: Notify,
}

impl Recorder {
    pub fn record(&self, notice: Notice) {
        let backlog = &mut *self.backlog.lock();
        if !backlog.is_said(&notice) && backlog.own_queued.insert(notice.subject()) {
            backlog.remember(&notice);
            backlog.own.push_back(notice);
            self.wake.notify_one();
        }
    }

    /// For an Event of the peer's, which is dropped if too many wait.
    pub fn relay(&self, notice: Notice) {
        let (backlog, line) = (&mut *self.backlog.lock(), usize::from(!notice.warning));
        if !backlog.is_said(&notice) && backlog.relayed[line].len() < BACKLOG {
            backlog.remember(&notice);
            backlog.relayed[line].push_back(notice);
            self.wake.notify_one();
        }
    }

    /// For what is said only once, and so must not wait in memory.
    pub async fn write_now(&self, cluster: &Cluster, notice: Notice) -> Result<(), Error> {
        if !self.backlog.lock().is_said(&notice) {
            notice.write(cluster).await?;
            self.backlog.lock().remember(&notice);
        }
        Ok(())
    }

    pub async fn run(&self, cluster: &Cluster) {
        let limiter = RateLimiter::new(Duration::from_millis(100), 50);
        loop {
            let next = self.backlog.lock().next();
            match next {
                Some(notice) => {
                    if let Err(error) = notice.write(cluster).await {
                        METRICS.count_error(cluster.peer(), error.reason());
                    }
                    limiter.turn().await;
                }
                None => self.wake.notified().await,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_drops_only_the_peers_events_and_repeats() {
        let recorder = Recorder::default();
        let notice = |uid: usize, reason, message: &str| {
            Notice::warning(kind::PODS, &Key::new("shop", "web"), &uid.to_string(), &Cause::new(reason, message))
        };
        for uid in 0..2 * BACKLOG {
            recorder.relay(Notice { warning: false, ..notice(uid, "Pulled", "done") });
            ["one", "one", "two"].into_iter().for_each(|message| recorder.record(notice(uid, "Lost", message)));
        }
        for count in [1, 1, 2] {
            recorder.relay(Notice { count, ..notice(0, "BackOff", "again") });
        }
        let reasons: Vec<_> =
            std::iter::from_fn(|| recorder.backlog.lock().next()).map(|notice| notice.reason).collect();
        let runs: Vec<_> = reasons.chunk_by(String::eq).map(|run| (run[0].as_str(), run.len())).collect();
        assert_eq!(runs, [("Lost", 2 * BACKLOG), ("BackOff", 2), ("Pulled", BACKLOG)]);
    }
}
