//! Watches that never end, and that fill caches.

use std::borrow::Cow;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use kube::api::{Api, ObjectMeta};
use kube_runtime::watcher::{self, Event};
use serde::de::{Deserialize, DeserializeSeed, Deserializer};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::cache::{Cache, Origin};
use super::lean::Lean;
use super::queue::backoff;
use super::{Cluster, Error, Kind};
use crate::plan::object::{Detail, Key, Slim};
use crate::telemetry::metrics::METRICS;

/// A list that has brought nothing for this long hangs.
const LIST_PATIENCE: Duration = Duration::from_secs(60);
/// A watch resumes where it stopped, which cannot work on a server that was restored or replaced.
const FAILURES_BEFORE_RELIST: u32 = 3;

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
        let object = if D == OUTLINE { Lean::Outline } else { Lean::Object }.deserialize(deserializer)?;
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
pub struct Feed {
    source: Feeds,
    kind: Kind,
    namespace: Option<String>,
    config: watcher::Config,
    scope: String,
    /// Files the objects under the scope, in place of their own namespace.
    refiled: bool,
}

/// Starts watches on one cluster.
#[derive(Clone)]
pub struct Feeds {
    client: kube::Client,
    peer: String,
    lists: Arc<Semaphore>,
}

impl Feeds {
    pub fn new(cluster: &Cluster) -> Self {
        Self { client: cluster.kube(), peer: cluster.peer().to_owned(), lists: Arc::new(Semaphore::new(LISTS_AT_ONCE)) }
    }

    pub fn of(&self, kind: Kind) -> Feed {
        let config = watcher::Config::default().page_size(100);
        Feed { source: self.clone(), kind, namespace: None, config, scope: String::new(), refiled: false }
    }
}

impl Feed {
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
    pub async fn fill<T: Slim>(self, cache: &Cache<T>) {
        let _open = Open { id: cache.open(&self.scope), cache, scope: &self.scope };
        let key = |object: &Value| {
            let key = Key::of(object);
            if self.refiled { Key::new(&self.scope, key.name) } else { key }
        };
        let on_event = |event: Result<Event<Value>, Error>| {
            if !matches!(event, Ok(Event::Init)) {
                cache.set_trouble(&self.scope, event.as_ref().err().cloned());
            }
            match event {
                Ok(Event::Init) => cache.begin_listing(&self.scope),
                Ok(Event::InitApply(object)) => cache.store(&self.scope, key(&object), object, Origin::List),
                Ok(Event::InitDone) => cache.end_listing(&self.scope),
                Ok(Event::Apply(object)) => cache.store(&self.scope, key(&object), object, Origin::Watch),
                Ok(Event::Delete(object)) => cache.remove(&self.scope, key(&object), object),
                Err(_) => {}
            }
        };
        match T::DETAIL {
            Detail::Metadata => self.watch::<METADATA>(&on_event).await,
            Detail::Outline => self.watch::<OUTLINE>(&on_event).await,
            Detail::Whole => self.watch::<WHOLE>(&on_event).await,
        }
    }

    /// Passes on each object that appears or changes, and keeps none.
    pub async fn follow(self, on_object: impl Fn(Value) + Sync) {
        let on_event = |event| {
            if let Ok(Event::Apply(object) | Event::InitApply(object)) = event {
                on_object(object);
            }
        };
        self.watch::<WHOLE>(&on_event).await;
    }

    async fn watch<const D: u8>(&self, on_event: &(dyn Fn(Result<Event<Value>, Error>) + Sync)) {
        let api: Api<Raw<D>> = match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.source.client.clone(), namespace, &self.kind),
            None => Api::all_with(self.source.client.clone(), &self.kind),
        };
        let mut failures = 0;
        loop {
            let mut events = pin!(watcher::watcher(api.clone(), self.config.clone()));
            let mut listing = true;
            let mut turn = None;
            loop {
                let next = if listing {
                    if turn.is_none() {
                        turn = self.source.lists.acquire().await.ok();
                    }
                    tokio::time::timeout(LIST_PATIENCE, events.next()).await
                } else {
                    Ok(events.next().await)
                };
                let error = match next {
                    Ok(Some(Ok(event))) => {
                        listing = matches!(event, Event::Init | Event::InitApply(_));
                        if !listing {
                            (failures, turn) = (0, None);
                        }
                        on_event(Ok(unwrap_event(event)));
                        continue;
                    }
                    Ok(Some(Err(error))) => cause(error),
                    Ok(None) | Err(_) => Error::Timeout(LIST_PATIENCE),
                };
                (failures, turn) = (failures + 1, None);
                METRICS.count_error(&self.source.peer, error.reason());
                if failures == FAILURES_BEFORE_RELIST {
                    tracing::warn!(kind = self.kind.name, namespace = self.namespace, %error, "cannot watch");
                }
                let pause =
                    backoff(failures, &error).min(Duration::from_secs(4).max(error.retry_after().unwrap_or_default()));
                let relist = listing || failures >= FAILURES_BEFORE_RELIST || matches!(error, Error::Malformed(_));
                on_event(Err(error));
                tokio::time::sleep(pause).await;
                if relist {
                    break;
                }
            }
        }
    }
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

fn cause(error: watcher::Error) -> Error {
    use watcher::Error::{InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => error.into(),
        WatchError(status) => (*status).into(),
        NoResourceVersion => Error::Malformed("object with a resourceVersion"),
    }
}

/// Empties the scope when its watch is dropped.
struct Open<'a, T: Slim> {
    cache: &'a Cache<T>,
    scope: &'a str,
    id: u32,
}

impl<T: Slim> Drop for Open<'_, T> {
    fn drop(&mut self) {
        self.cache.close(self.scope, Some(self.id));
    }
}
