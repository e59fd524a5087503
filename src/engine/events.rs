//! Writes Events in the background, at a bounded rate, and each one only once.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::pace::Pace;
use super::{Cluster, Kind, kind};
use crate::api::condition::{Finding, shorten};
use crate::plan::names;
use crate::plan::object::Key;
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
    pub fn warning(kind: Kind, key: &Key, uid: &str, finding: &Finding) -> Self {
        let (reason, message) = (finding.reason.to_owned(), finding.message.clone());
        Self { kind, key: key.clone(), uid: uid.to_owned(), field: None, warning: true, reason, message, count: 1 }
    }

    fn identity(&self) -> String {
        names::digest(&json!([self.uid, self.field, self.reason, self.message]))
    }

    pub async fn write(&self, cluster: &Cluster) {
        let namespace = if self.key.namespace.is_empty() { "default" } else { &self.key.namespace };
        let name = format!("{}.{}", names::cut(&self.key.name, 200), self.identity());
        let (events, now) = (cluster.of(kind::EVENTS, namespace), Time(Timestamp::now()));
        let written = match events.create(&self.event(&name, &now)).await {
            Err(error) if error.is_conflict() && self.count > 1 => {
                events.merge(&name, None, &json!({"count": self.count, "lastTimestamp": now})).await
            }
            other => other,
        };
        // A terminating namespace takes no Events.
        if let Err(error) = written
            && !matches!(error.code(), Some(403 | 404 | 409))
        {
            METRICS.count_error(cluster.peer(), error.reason());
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
    /// Warnings have a line of their own, so that a burst of routine Events cannot bury them.
    lines: [VecDeque<Notice>; 2],
    said: HashMap<String, (i64, Instant)>,
}

#[derive(Default)]
pub struct Recorder {
    backlog: Mutex<Backlog>,
    wake: Notify,
}

impl Recorder {
    pub fn record(&self, notice: Notice) {
        let (identity, now) = (notice.identity(), Instant::now());
        let backlog = &mut *self.backlog.lock();
        let line = &mut backlog.lines[usize::from(!notice.warning)];
        let known = backlog.said.get(&identity).is_some_and(|(count, at)| *count >= notice.count && now - *at < MEMORY);
        if known || line.len() >= BACKLOG {
            return;
        }
        if backlog.said.len() >= MEMORY_CAPACITY {
            backlog.said.clear();
        }
        backlog.said.insert(identity, (notice.count, now));
        line.push_back(notice);
        self.wake.notify_one();
    }

    pub async fn run(&self, cluster: &Cluster) {
        let pace = Pace::new(Duration::from_millis(100), 50);
        loop {
            let next = self.backlog.lock().lines.iter_mut().find_map(VecDeque::pop_front);
            match next {
                Some(notice) => {
                    notice.write(cluster).await;
                    pace.turn().await;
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
    fn repeats_are_dropped_and_a_flood_leaves_room_for_warnings() {
        let recorder = Recorder::default();
        let (key, finding) = (Key::new("shop", "web"), Finding::new("Pulled", "done"));
        for uid in 0..2 * BACKLOG {
            recorder.record(Notice { warning: false, ..Notice::warning(kind::PODS, &key, &uid.to_string(), &finding) });
        }
        for count in [1, 1, 2] {
            recorder.record(Notice { count, ..Notice::warning(kind::PODS, &key, "u", &finding) });
        }
        assert_eq!(recorder.backlog.lock().lines.each_ref().map(VecDeque::len), [2, BACKLOG]);
    }
}
