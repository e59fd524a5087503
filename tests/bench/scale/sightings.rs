//! Watches that note when each object was first seen in each state. One clock serves both clusters.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt};
use kube::api::{ApiResource, DynamicObject};
use kube_runtime::WatchStreamExt;
use kube_runtime::watcher::{self, Event};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{Api, RUNTIME, api_version, holds};

const PATIENCE: Duration = Duration::from_mins(30);

#[track_caller]
pub fn wait_for(period: Duration, mut test: impl FnMut() -> bool) {
    let started = Instant::now();
    while !test() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting");
        std::thread::sleep(period);
    }
}

pub fn watch(api: &Api, plural: &str, fields: &str) -> impl Stream<Item = Event<DynamicObject>> + use<> {
    let (group, version) = api_version(plural).split_once('/').unwrap_or(("", "v1"));
    let resource = ApiResource::from_gvk_with_plural(&kube::api::GroupVersionKind::gvk(group, version, ""), plural);
    let objects = match api.namespace.as_str() {
        "" => kube::Api::all_with(api.client(), &resource),
        namespace => kube::Api::namespaced_with(api.client(), namespace, &resource),
    };
    watcher::watcher(objects, watcher::Config::default().fields(fields))
        .default_backoff()
        .filter_map(|event| std::future::ready(event.ok()))
}

/// A state, and what is in it.
type Sighting = (&'static str, String);

pub struct Sightings {
    first: Arc<Mutex<HashMap<&'static str, HashMap<String, Instant>>>>,
    _task: AbortOnDropHandle<()>,
}

impl Sightings {
    /// Returns once the watch is running.
    pub fn of(api: &Api, plural: &str, fields: &str, see: fn(&DynamicObject) -> Vec<Sighting>) -> Self {
        let (first, events) = (Arc::<Mutex<HashMap<_, HashMap<_, _>>>>::default(), watch(api, plural, fields));
        let noted = first.clone();
        let task = RUNTIME.spawn(events.for_each(move |event| {
            let now = Instant::now();
            let seen = match event {
                Event::Apply(object) | Event::InitApply(object) => see(&object),
                Event::InitDone => vec![("listed", String::new())],
                Event::Init | Event::Delete(_) => Vec::new(),
            };
            for (state, name) in seen {
                noted.lock().entry(state).or_default().entry(name).or_insert(now);
            }
            std::future::ready(())
        }));
        let sightings = Self { first, _task: AbortOnDropHandle::new(task) };
        sightings.reach("listed", 1);
        sightings
    }

    /// The states are: exists, bound, owned and ready.
    pub fn of_pods(api: &Api) -> Self {
        Self::of(api, "pods", "", |pod| {
            let states = [
                ("exists", true),
                ("bound", pod.data["spec"]["nodeName"].is_string()),
                ("owned", pod.metadata.owner_references.is_some()),
                ("ready", holds(&pod.data, "Ready")),
            ];
            let name = pod.metadata.name.clone().unwrap();
            states.into_iter().filter(|(_, holds)| *holds).map(|(state, _)| (state, name.clone())).collect()
        })
    }

    pub fn count(&self, state: &str) -> usize {
        self.first.lock().get(state).map_or(0, HashMap::len)
    }

    pub fn all(&self, state: &str) -> HashMap<String, Instant> {
        self.first.lock().get(state).cloned().unwrap_or_default()
    }

    /// Waits until this many have been in the state, and gives the moment at which the last entered it.
    #[track_caller]
    pub fn reach(&self, state: &str, count: usize) -> Instant {
        wait_for(Duration::from_millis(20), || self.count(state) >= count);
        self.all(state).into_values().max().unwrap()
    }

    #[track_caller]
    pub fn when(&self, state: &str, name: &str) -> Instant {
        let seen = || self.first.lock().get(state)?.get(name).copied();
        wait_for(Duration::from_millis(20), || seen().is_some());
        seen().unwrap()
    }
}

pub fn seconds(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_secs_f64()
}
