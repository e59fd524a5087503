//! What we know of a kind's objects, cut down to what decisions need.
//!
//! Several watches may fill one cache, each with a scope of its own. Our own writes enter it at
//! once, so that no decision is taken on a state older than the last one that we caused.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::watch;

use super::budget::{Budget, Charge};
use super::object::{Key, Projection, strip_bulk, version_of};
use super::signal::{Signal, Subscription};

const ENTRY_OVERHEAD: usize = 256;

pub struct Change<T> {
    pub key: Key,
    pub old: Option<Arc<T>>,
    /// When the object is gone, this is `None` and `last` is its final state, if the server told it.
    pub new: Option<Arc<T>>,
    pub last: Option<Arc<T>>,
}

struct Entry<T> {
    value: Arc<T>,
    version: u64,
    scope: u32,
    /// The listing during or after which this entry was last stored.
    listing: u32,
    /// From the answer to a write of ours, and not yet seen by the watch.
    ahead: bool,
    _charge: Option<Charge>,
}

#[derive(Default)]
struct Scope {
    id: u32,
    listing: u32,
    listed: bool,
    /// The newest version that the watch has delivered.
    watched: u64,
}

struct State<T> {
    entries: BTreeMap<Key, Entry<T>>,
    scopes: HashMap<String, Scope>,
    last_scope: u32,
}

pub struct Store<T> {
    state: RwLock<State<T>>,
    changes: Signal<Change<T>>,
    progress: watch::Sender<()>,
    budget: Option<Arc<Budget>>,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        let state = State { entries: BTreeMap::new(), scopes: HashMap::new(), last_scope: 0 };
        Self { state: RwLock::new(state), changes: Signal::default(), progress: watch::Sender::new(()), budget: None }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    List,
    Watch,
    Write,
}

/// An object that could not be parsed. Whoever remembers that holds its share of the budget.
pub(super) struct Unreadable {
    pub why: String,
    _charge: Option<Charge>,
}

impl<T: Projection> Store<T> {
    pub fn within(budget: &Arc<Budget>) -> Self {
        Self { budget: Some(budget.clone()), ..Self::default() }
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.state.read().entries.get(key).map(|entry| entry.value.clone())
    }

    pub fn len(&self) -> usize {
        self.state.read().entries.len()
    }

    /// Maps the entries, in key order. `pick` runs under the lock and must not use this cache.
    pub fn select<R>(&self, mut pick: impl FnMut(&Key, &Arc<T>) -> Option<R>) -> Vec<R> {
        self.state.read().entries.iter().filter_map(|(key, entry)| pick(key, &entry.value)).collect()
    }

    pub fn values(&self) -> Vec<Arc<T>> {
        self.select(|_, value| Some(value.clone()))
    }

    /// The entries of a namespace whose names start with `prefix`.
    pub fn under(&self, namespace: &str, prefix: &str) -> Vec<(Key, Arc<T>)> {
        let state = self.state.read();
        let range = state.entries.range(Key::new(namespace, prefix)..);
        range
            .take_while(|(key, _)| key.namespace == namespace && key.name.starts_with(prefix))
            .map(|(key, entry)| (key.clone(), entry.value.clone()))
            .collect()
    }

    pub fn any(&self, namespace: &str, test: impl Fn(&T) -> bool) -> bool {
        let state = self.state.read();
        state
            .entries
            .range(Key::new(namespace, "")..)
            .take_while(|(key, _)| key.namespace == namespace)
            .any(|(_, entry)| test(&entry.value))
    }

    /// The entries of one namespace, or of all.
    pub fn entries(&self, namespace: Option<&str>) -> Vec<(Key, Arc<T>)> {
        match namespace {
            Some(namespace) => self.under(namespace, ""),
            None => self.select(|key, value| Some((key.clone(), value.clone()))),
        }
    }

    pub fn keys(&self, namespace: Option<&str>) -> Vec<Key> {
        self.entries(namespace).into_iter().map(|(key, _)| key).collect()
    }

    pub fn subscribe(&self, callback: impl Fn(&Change<T>) + Send + Sync + 'static) -> Subscription {
        self.changes.subscribe(callback)
    }

    pub fn is_listed(&self, scope: &str) -> bool {
        self.state.read().scopes.get(scope).is_some_and(|scope| scope.listed)
    }

    /// Waits until the scope has been listed in full, before which absence means nothing.
    pub async fn listed(&self, scope: &str) {
        let mut progress = self.progress.subscribe();
        while !self.is_listed(scope) && progress.changed().await.is_ok() {}
    }

    /// Takes in the server's answer to a write of ours.
    pub fn note(&self, scope: &str, key: Key, mut object: Value) {
        strip_bulk(&mut object);
        // If the answer cannot be read, the watch brings the same object and reports it.
        self.store(scope, key, object, Origin::Write);
    }

    pub fn declare_empty(&self, scope: &str) {
        self.open(scope);
        self.end_listing(scope);
    }

    pub(super) fn open(&self, scope: &str) -> u32 {
        self.close(scope, None);
        let mut state = self.state.write();
        state.last_scope += 1;
        let id = state.last_scope;
        state.scopes.insert(scope.to_owned(), Scope { id, ..Scope::default() });
        id
    }

    /// Forgets a scope. Its objects are not gone, so nobody is told.
    pub(super) fn close(&self, scope: &str, id: Option<u32>) {
        let mut state = self.state.write();
        if let Some(open) = state.scopes.get(scope).map(|scope| scope.id).filter(|open| id.is_none_or(|id| id == *open))
        {
            state.scopes.remove(scope);
            state.entries.retain(|_, entry| entry.scope != open);
        }
    }

    pub(super) fn begin_listing(&self, scope: &str) {
        if let Some(scope) = self.state.write().scopes.get_mut(scope) {
            scope.listing += 1;
            scope.watched = 0;
        }
    }

    /// Whatever the listing did not bring was deleted while nobody watched.
    pub(super) fn end_listing(&self, scope: &str) {
        let gone: Vec<_> = {
            let state = &mut *self.state.write();
            let Some(scope) = state.scopes.get_mut(scope) else { return };
            scope.listed = true;
            state.entries.extract_if(.., |_, entry| entry.scope == scope.id && entry.listing != scope.listing).collect()
        };
        for (key, entry) in gone {
            self.changes.emit(&Change { key, old: Some(entry.value), new: None, last: None });
        }
        self.progress.send_replace(());
    }

    /// What was known of an object that cannot be read is kept.
    pub(super) fn store(&self, scope: &str, key: Key, object: Value, origin: Origin) -> Option<Unreadable> {
        let version = version_of(&object);
        if !self.admit(&mut self.state.write(), scope, &key, version, origin) {
            return None;
        }
        // Parsing is the costly part, so it runs outside the lock.
        let value = slim_after(self.get(&key).as_deref(), object);
        let weight = value.as_ref().map_or_else(String::len, |value| value.weight());
        let charge =
            |budget: &Arc<Budget>| budget.charge(ENTRY_OVERHEAD + key.name.len() + key.namespace.len() + weight);
        let charge = self.budget.as_ref().map(charge).transpose().ok()?;
        let value = match value {
            Ok(value) => value,
            Err(why) => return Some(Unreadable { why, _charge: charge }),
        };
        let old = {
            let state = &mut *self.state.write();
            let overtaken = state
                .entries
                .get(&key)
                .is_some_and(|entry| origin != Origin::List && entry.ahead && entry.version >= version);
            let stale = overtaken || (origin == Origin::Write && !self.admit(state, scope, &key, version, origin));
            let scope = state.scopes.get(scope).filter(|_| !stale)?;
            let entry = Entry {
                value: value.clone(),
                version,
                scope: scope.id,
                listing: scope.listing,
                ahead: origin == Origin::Write,
                _charge: charge,
            };
            state.entries.insert(key.clone(), entry).map(|entry| entry.value)
        };
        self.changes.emit(&Change { key, old, new: Some(value), last: None });
        None
    }

    /// Whether this version is news. If the object exists at all, its entry survives the listing under way.
    fn admit(&self, state: &mut State<T>, scope: &str, key: &Key, version: u64, origin: Origin) -> bool {
        let Some(scope) = state.scopes.get_mut(scope) else { return false };
        if origin == Origin::Write {
            // The watch is past this write, and may have seen the object deleted since.
            return version > scope.watched && state.entries.get(key).is_none_or(|entry| version > entry.version);
        }
        scope.watched = scope.watched.max(version);
        let Some(entry) = state.entries.get_mut(key) else { return true };
        // Otherwise a list is the truth, even an older one: the server may have been restored.
        let ours_is_newer =
            entry.ahead && entry.version > version && (origin == Origin::Watch || entry.listing == scope.listing);
        entry.listing = scope.listing;
        entry.ahead = ours_is_newer;
        !ours_is_newer && (entry.version != version || version == 0)
    }

    pub(super) fn remove(&self, scope: &str, key: Key, object: Value) {
        let version = version_of(&object);
        let old = {
            let state = &mut *self.state.write();
            let Some(scope) = state.scopes.get_mut(scope) else { return };
            scope.watched = scope.watched.max(version);
            // A successor of the same name may have come through our own write, or another scope.
            if state
                .entries
                .get(&key)
                .is_none_or(|entry| entry.scope != scope.id || (entry.ahead && entry.version > version))
            {
                return;
            }
            state.entries.remove(&key).map(|entry| entry.value)
        };
        let last = slim_after(old.as_deref(), object).ok();
        self.changes.emit(&Change { key, old, new: None, last });
    }
}

fn slim_after<T: Projection>(earlier: Option<&T>, object: Value) -> Result<Arc<T>, String> {
    let mut value = T::read(object)?;
    earlier.into_iter().for_each(|earlier| value.inherit(earlier));
    Ok(Arc::new(value))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::k8s::object::PartialMetadata;

    enum Event {
        Relist,
        Listed(&'static str, u64),
        Done,
        Watched(&'static str, u64),
        Deleted(&'static str, u64),
        Wrote(&'static str, u64),
    }
    use Event::*;

    fn after(events: &[Event]) -> Vec<(String, u64)> {
        let cache = Store::<PartialMetadata>::default();
        cache.open("");
        let object = |version: &u64| json!({"metadata": {"uid": "u", "resourceVersion": version.to_string()}});
        for event in [Relist, Listed("a", 5), Done].iter().chain(events) {
            match event {
                Relist => cache.begin_listing(""),
                Done => cache.end_listing(""),
                Listed(name, version) => drop(cache.store("", Key::new("", *name), object(version), Origin::List)),
                Watched(name, version) => drop(cache.store("", Key::new("", *name), object(version), Origin::Watch)),
                Wrote(name, version) => cache.note("", Key::new("", *name), object(version)),
                Deleted(name, version) => cache.remove("", Key::new("", *name), object(version)),
            }
        }
        cache.select(|key, meta| Some((key.name.clone(), meta.version)))
    }

    #[test]
    fn lists_watches_and_writes_agree() {
        type Case = (&'static str, &'static [Event], &'static [(&'static str, u64)]);
        let cases: &[Case] = &[
            ("a deletion during a gap is found", &[Relist, Done], &[]),
            ("also if the list fails half way", &[Relist, Listed("a", 5), Relist, Listed("b", 6), Done], &[("b", 6)]),
            ("an unfinished list deletes nothing", &[Relist, Listed("b", 6)], &[("a", 5), ("b", 6)]),
            ("our write beats a lagging watch", &[Wrote("a", 9), Watched("a", 7)], &[("a", 9)]),
            ("a late answer revives nothing", &[Watched("b", 6), Deleted("b", 7), Wrote("b", 6)], &[("a", 5)]),
            ("a successor outlives the news of its predecessor", &[Wrote("a", 9), Deleted("a", 8)], &[("a", 9)]),
            (
                "a write during a list is kept",
                &[Relist, Wrote("b", 9), Wrote("a", 10), Listed("a", 5), Done],
                &[("a", 10), ("b", 9)],
            ),
            (
                "a restored server is believed",
                &[Wrote("a", 9), Relist, Listed("a", 2), Done, Watched("a", 3)],
                &[("a", 3)],
            ),
        ];
        for (name, events, expected) in cases {
            let expected: Vec<_> = expected.iter().map(|(name, version)| ((*name).to_owned(), *version)).collect();
            assert_eq!(after(events), expected, "{name}");
        }
    }
}
