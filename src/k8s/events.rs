//! Writes Events in the background, at a bounded rate, and each one only once.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::core::ApiResource;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::object::{Key, named};
use super::rate_limiter::RateLimiter;
use super::{Cluster, Error, names};

const BACKLOG: usize = 500;
/// The API server keeps an Event for an hour, so one that still applies may be said again.
const MEMORY: Duration = Duration::from_mins(45);
const MEMORY_CAPACITY: usize = 4096;

pub fn reference(kind: &ApiResource, key: &Key, uid: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some(kind.api_version.clone()),
        kind: Some(kind.kind.clone()),
        namespace: Some(key.namespace.clone()),
        name: Some(key.name.clone()),
        uid: Some(uid.to_owned()),
        ..ObjectReference::default()
    }
}

pub struct NewEvent {
    pub about: ObjectReference,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
    pub count: i32,
    /// The node whose kubelet it is from, unless it is our own.
    pub kubelet: Option<String>,
}

impl NewEvent {
    fn identity(&self) -> String {
        names::digest(&(&self.about.uid, &self.about.field_path, &self.reason, &self.message))
    }

    fn subject(&self) -> (Option<String>, String) {
        (self.about.uid.clone(), self.reason.clone())
    }

    async fn write(&self, cluster: &Cluster) -> Result<(), Error> {
        let namespace = self.about.namespace.as_deref().filter(|name| !name.is_empty()).unwrap_or("default");
        let name = format!("{}.{}", names::cut(self.about.name.as_deref().unwrap_or_default(), 200), self.identity());
        let (events, now) = (cluster.namespaced::<Event>(namespace), Some(Time(Timestamp::now())));
        let component = if self.kubelet.is_some() { "kubelet" } else { "spillway" };
        let event = Event {
            metadata: named(&name),
            involved_object: self.about.clone(),
            type_: Some(if self.is_warning { "Warning" } else { "Normal" }.to_owned()),
            reason: Some(self.reason.clone()),
            message: Some(self.message.clone()),
            reporting_component: Some(component.to_owned()),
            reporting_instance: self.kubelet.clone(),
            source: Some(EventSource { component: Some(component.to_owned()), host: self.kubelet.clone() }),
            count: Some(self.count),
            first_timestamp: now.clone(),
            last_timestamp: now.clone(),
            ..Event::default()
        };
        let written = match events.create(&event).await {
            Err(error) if error.is_conflict() && self.count > 1 => {
                events.merge(&name, None, serde_json::json!({"count": self.count, "lastTimestamp": now})).await
            }
            other => other,
        };
        match written {
            // A terminating namespace takes no Events.
            Err(error) if error.is_refusal() || error.is_not_found() || error.is_conflict() => Ok(()),
            written => written.map(drop),
        }
    }
}

#[derive(Default)]
struct Backlog {
    /// Our own Warnings are never dropped. Each object has at most one of each reason here, which bounds them.
    own: VecDeque<NewEvent>,
    own_queued: HashSet<(Option<String>, String)>,
    /// The peer's Warnings, and its routine Events, which must not bury them. Both queues are bounded.
    relayed: [VecDeque<NewEvent>; 2],
    recorded: HashMap<String, (i32, Instant)>,
}

impl Backlog {
    fn is_recorded(&self, event: &NewEvent) -> bool {
        self.recorded.get(&event.identity()).is_some_and(|(count, at)| *count >= event.count && at.elapsed() < MEMORY)
    }

    fn remember(&mut self, event: &NewEvent) {
        if self.recorded.len() >= MEMORY_CAPACITY {
            self.recorded.clear();
        }
        self.recorded.insert(event.identity(), (event.count, Instant::now()));
    }

    fn next(&mut self) -> Option<NewEvent> {
        let own = self.own.pop_front().inspect(|event| _ = self.own_queued.remove(&event.subject()));
        own.or_else(|| self.relayed.iter_mut().find_map(VecDeque::pop_front))
    }
}

pub struct Recorder {
    cluster: Cluster,
    backlog: Mutex<Backlog>,
    wake: Notify,
}

impl Recorder {
    pub fn new(cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), backlog: Mutex::default(), wake: Notify::new() }
    }

    pub fn record(&self, event: NewEvent) {
        let backlog = &mut *self.backlog.lock();
        if !backlog.is_recorded(&event) && backlog.own_queued.insert(event.subject()) {
            backlog.remember(&event);
            backlog.own.push_back(event);
            self.wake.notify_one();
        }
    }

    /// For an Event of the peer's, which is dropped if too many wait.
    pub fn relay(&self, event: NewEvent) {
        let (backlog, line) = (&mut *self.backlog.lock(), usize::from(!event.is_warning));
        if !backlog.is_recorded(&event) && backlog.relayed[line].len() < BACKLOG {
            backlog.remember(&event);
            backlog.relayed[line].push_back(event);
            self.wake.notify_one();
        }
    }

    /// For an Event that nothing would record a second time, and so must not wait in memory.
    pub async fn write_now(&self, event: NewEvent) -> Result<(), Error> {
        if !self.backlog.lock().is_recorded(&event) {
            event.write(&self.cluster).await?;
            self.backlog.lock().remember(&event);
        }
        Ok(())
    }

    pub async fn run(&self) {
        let limiter = RateLimiter::new(Duration::from_millis(100), 50);
        loop {
            let next = self.backlog.lock().next();
            match next {
                Some(event) => {
                    if let Err(error) = event.write(&self.cluster).await {
                        error.count(self.cluster.peer());
                    }
                    limiter.acquire().await;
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
        let recorder = Recorder::new(&Cluster::unconfigured(crate::k8s::Side::Home));
        let event = |uid: usize, reason: &str, message: &str| NewEvent {
            about: ObjectReference { uid: Some(uid.to_string()), ..ObjectReference::default() },
            is_warning: true,
            reason: reason.to_owned(),
            message: message.to_owned(),
            count: 1,
            kubelet: None,
        };
        for uid in 0..2 * BACKLOG {
            recorder.relay(NewEvent { is_warning: false, ..event(uid, "Pulled", "done") });
            ["one", "one", "two"].into_iter().for_each(|message| recorder.record(event(uid, "Lost", message)));
        }
        for count in [1, 1, 2] {
            recorder.relay(NewEvent { count, ..event(0, "BackOff", "again") });
        }
        let reasons: Vec<_> = std::iter::from_fn(|| recorder.backlog.lock().next()).map(|event| event.reason).collect();
        let runs: Vec<_> = reasons.chunk_by(String::eq).map(|run| (run[0].as_str(), run.len())).collect();
        assert_eq!(runs, [("Lost", 2 * BACKLOG), ("BackOff", 2), ("Pulled", BACKLOG)]);
    }
}
