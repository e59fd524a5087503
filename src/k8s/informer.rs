//! Watches that never end, and that fill caches.

use std::borrow::Cow;
use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use kube::api::{Api, ObjectMeta};
use kube_runtime::watcher::{self, Event};
use serde::de::{Deserialize, DeserializeSeed, Deserializer};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::collection::smaller_page;
use super::object::{Detail, Key, Projection};
use super::problems::{Fault, Problem, Problems, Reported};
use super::prune::Prune;
use super::store::{Origin, Store};
use super::workqueue::backoff;
use super::{Cluster, Error, Kind};
use crate::telemetry::metrics::METRICS;

/// A list that has brought nothing for this long hangs.
const LIST_TIMEOUT: Duration = Duration::from_secs(60);
/// A watch resumes where it stopped, which cannot work on a server that was restored or replaced.
const FAILURES_BEFORE_RELIST: u32 = 3;

/// How long calls may fail, as they do while an API server restarts, before what we know counts as stale.
pub const TOLERANCE: Duration = Duration::from_secs(15);
/// A watch that has begun says nothing, so one that failed before counts as mended after this long without an error.
const PROBATION: Duration = Duration::from_secs(2);

/// After an outage every watch lists again, and each list holds a page in memory and a seat in the server.
const LISTS_AT_ONCE: usize = 10;

// A type's parameter cannot be an enum.
const METADATA: u8 = Detail::Metadata as u8;
const OUTLINE: u8 = Detail::Outline as u8;
const WHOLE: u8 = Detail::Whole as u8;

/// Any object as JSON, so that one unreadable object cannot stop a watch.
#[derive(Clone)]
struct Raw<const DETAIL: u8> {
    metadata: ObjectMeta,
    object: Value,
}

impl<const D: u8> std::fmt::Debug for Raw<D> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.metadata.name.fmt(formatter)
    }
}

impl<'de, const D: u8> Deserialize<'de> for Raw<D> {
    fn deserialize<S: Deserializer<'de>>(deserializer: S) -> Result<Self, S::Error> {
        let object = if D == OUTLINE { Prune::Outline } else { Prune::Object }.deserialize(deserializer)?;
        let resource_version = object["metadata"]["resourceVersion"].as_str().map(str::to_owned);
        Ok(Self { metadata: ObjectMeta { resource_version, ..ObjectMeta::default() }, object })
    }
}

impl<const D: u8> kube::Resource for Raw<D> {
    type DynamicType = Kind;
    type Scope = kube::core::DynamicResourceScope;

    fn kind(kind: &Kind) -> Cow<'_, str> {
        kind.name.into()
    }
    fn group(kind: &Kind) -> Cow<'_, str> {
        kind.api_version.split_once('/').map_or("", |(group, _)| group).into()
    }
    fn version(kind: &Kind) -> Cow<'_, str> {
        kind.api_version.split_once('/').map_or(kind.api_version, |(_, version)| version).into()
    }
    fn plural(kind: &Kind) -> Cow<'_, str> {
        kind.plural.into()
    }
    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }
    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
    fn metadata_api() -> bool {
        D == METADATA
    }
}

/// Which objects to watch.
#[derive(Clone)]
pub struct Informer {
    source: Informers,
    kind: Kind,
    namespace: Option<String>,
    config: watcher::Config,
    scope: String,
    /// Files the objects under the scope, in place of their own namespace.
    refiled: bool,
}

/// Starts watches on one cluster.
#[derive(Clone)]
pub struct Informers {
    client: kube::Client,
    peer: String,
    lists: Arc<Semaphore>,
    pub problems: Arc<Problems>,
}

impl Informers {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            client: cluster.kube(),
            peer: cluster.peer().to_owned(),
            lists: Arc::new(Semaphore::new(LISTS_AT_ONCE)),
            problems: Problems::new(cluster.peer(), &cluster.place()),
        }
    }

    pub fn of(&self, kind: Kind) -> Informer {
        let config = watcher::Config::default().page_size(100);
        Informer { source: self.clone(), kind, namespace: None, config, scope: String::new(), refiled: false }
    }
}

impl Informer {
    pub fn namespace(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.to_owned()), ..self }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self { config: self.config.labels(selector), ..self }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self { config: self.config.fields(selector), ..self }
    }

    pub fn page_size(self, objects: u32) -> Self {
        Self { config: self.config.page_size(objects), ..self }
    }

    pub fn scope(self, scope: &str) -> Self {
        Self { scope: scope.to_owned(), ..self }
    }

    /// Makes `namespace` both the scope and the namespace in the keys.
    pub fn filed_under(self, namespace: &str) -> Self {
        Self { refiled: true, ..self.scope(namespace) }
    }

    /// Keeps the cache current for as long as it is polled.
    pub async fn fill<T: Projection>(self, cache: &Store<T>) {
        let _open = Open { id: cache.open(&self.scope), cache, scope: &self.scope };
        let key = |object: &Value| {
            let key = Key::of(object);
            if self.refiled { Key::new(&self.scope, key.name) } else { key }
        };
        // The objects that cannot be read, and whether the listing under way has brought each.
        let mut unreadable = HashMap::new();
        let mut on_event = |event: Event<Value>| {
            let (object, origin) = match event {
                Event::InitApply(object) => (object, Origin::List),
                Event::Apply(object) => (object, Origin::Watch),
                Event::Init => {
                    unreadable.values_mut().for_each(|(is_listed, _)| *is_listed = false);
                    return cache.begin_listing(&self.scope);
                }
                Event::InitDone => {
                    cache.end_listing(&self.scope);
                    return unreadable.retain(|_, (is_listed, _)| *is_listed);
                }
                Event::Delete(object) => {
                    let key = key(&object);
                    cache.remove(&self.scope, key.clone(), object);
                    return drop(unreadable.remove(&key));
                }
            };
            let key = key(&object);
            match cache.store(&self.scope, key.clone(), object, origin) {
                Some(object) => {
                    let reported = self.report(Fault::Unreadable(key.clone(), object.why.clone()));
                    unreadable.insert(key, (true, (reported, object)));
                }
                None => drop(unreadable.remove(&key)),
            }
        };
        match T::DETAIL {
            Detail::Metadata => self.watch::<METADATA>(&mut on_event).await,
            Detail::Outline => self.watch::<OUTLINE>(&mut on_event).await,
            Detail::Whole => self.watch::<WHOLE>(&mut on_event).await,
        }
    }

    /// Passes on each object that appears or changes, and keeps none.
    pub async fn follow(self, on_object: impl Fn(Value) + Send) {
        let mut on_event = move |event| {
            if let Event::Apply(object) | Event::InitApply(object) = event {
                on_object(object);
            }
        };
        self.watch::<WHOLE>(&mut on_event).await;
    }

    fn report(&self, fault: Fault) -> Reported {
        self.source.problems.report(Problem {
            kind: self.kind,
            namespace: self.refiled.then(|| self.scope.clone()),
            fault,
        })
    }

    /// Reports the error if it says something new.
    fn fail(&self, earlier: Option<Outage>, error: &Error, was_listing: bool) -> Outage {
        let since = earlier.as_ref().map_or_else(Instant::now, |outage| outage.since);
        let said = (since.elapsed() > TOLERANCE, error.reason());
        match earlier {
            Some(outage) if outage.said == said => Outage { was_listing, ..outage },
            _ => {
                let fault = if said.0 { Fault::Stale } else { Fault::Interrupted };
                Outage { since, was_listing, said, _reported: self.report(fault(error.clone())) }
            }
        }
    }

    async fn watch<const D: u8>(&self, on_event: &mut (dyn FnMut(Event<Value>) + Send)) {
        let api: Api<Raw<D>> = match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.source.client.clone(), namespace, &self.kind),
            None => Api::all_with(self.source.client.clone(), &self.kind),
        };
        let (mut failures, mut outage, mut page_size) = (0, None::<Outage>, self.config.page_size);
        loop {
            let mut events = pin!(watcher::watcher(api.clone(), watcher::Config { page_size, ..self.config.clone() }));
            let mut listing = true;
            let mut turn = None;
            loop {
                let next = if listing {
                    if turn.is_none() {
                        turn = self.source.lists.acquire().await.ok();
                    }
                    tokio::time::timeout(LIST_TIMEOUT, events.next()).await
                } else if outage.is_some() {
                    tokio::time::timeout(PROBATION, events.next()).await
                } else {
                    Ok(events.next().await)
                };
                let error = match next {
                    Ok(Some(Ok(event))) => {
                        let ends_list = matches!(event, Event::InitDone);
                        listing = matches!(event, Event::Init | Event::InitApply(_));
                        on_event(unwrap_event(event));
                        if !listing {
                            (failures, turn, page_size) = (0, None, self.config.page_size);
                            // A list that works says nothing of a watch that did not.
                            outage = outage.filter(|outage| ends_list && !outage.was_listing);
                        }
                        continue;
                    }
                    Ok(Some(Err(error))) => fault(error),
                    Err(_) if !listing => {
                        outage = None;
                        continue;
                    }
                    Ok(None) | Err(_) => Error::Timeout(LIST_TIMEOUT),
                };
                if let Some(smaller) =
                    page_size.and_then(smaller_page).filter(|_| listing && matches!(error, Error::TooLarge))
                {
                    page_size = Some(smaller);
                    break;
                }
                (failures, turn) = (failures + 1, None);
                METRICS.count_error(&self.source.peer, error.reason());
                // The watcher lists again by itself after a version has expired, which is routine.
                if listing || error.code() != Some(410) {
                    outage = Some(self.fail(outage, &error, listing));
                }
                let pause =
                    backoff(failures, &error).min(Duration::from_secs(4).max(error.retry_after().unwrap_or_default()));
                let relist = listing || failures >= FAILURES_BEFORE_RELIST || error.reason() == "Malformed";
                tokio::time::sleep(pause).await;
                if relist {
                    break;
                }
            }
        }
    }
}

/// The failures of one watch since it last worked.
struct Outage {
    since: Instant,
    /// Whether the last of them was a list's.
    was_listing: bool,
    /// Whether it was reported as stale, and for which reason.
    said: (bool, &'static str),
    _reported: Reported,
}

fn unwrap_event<const D: u8>(event: Event<Raw<D>>) -> Event<Value> {
    match event {
        Event::Init => Event::Init,
        Event::InitDone => Event::InitDone,
        Event::InitApply(raw) => Event::InitApply(raw.object),
        Event::Apply(raw) => Event::Apply(raw.object),
        Event::Delete(raw) => Event::Delete(raw.object),
    }
}

fn fault(error: watcher::Error) -> Error {
    use watcher::Error::{InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        WatchError(status) => (*status).into(),
        NoResourceVersion => Error::Malformed("object with a resourceVersion"),
    }
}

/// Empties the scope when its watch is dropped.
struct Open<'a, T: Projection> {
    cache: &'a Store<T>,
    scope: &'a str,
    id: u32,
}

impl<T: Projection> Drop for Open<'_, T> {
    fn drop(&mut self) {
        self.cache.close(self.scope, Some(self.id));
    }
}
