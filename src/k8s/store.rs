//! What we know of a kind's objects, cut down to what decisions need.
//!
//! Several informers may fill one store, each with a scope of its own; the scope "" stands for the whole store.
//! Absence means something only once the scope has been listed. The answers to our own writes enter the store at
//! once, so that no decision is taken on a state older than the last one that we caused.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::budget::{Budget, Charge};
use super::object::{Key, MetaExt};
use super::raw::{Projection, Raw, Unreadable};
use super::signal::Signal;

const ENTRY_OVERHEAD: usize = 256;

pub struct Change<T> {
    pub key: Key,
    pub old: Option<Arc<T>>,
    /// When the object is gone, this is `None` and `last` is its final state, if the server told it.
    pub new: Option<Arc<T>>,
    pub last: Option<Arc<T>>,
}

impl<T> Change<T> {
    /// The object before and after the change, where it exists.
    pub fn versions(&self) -> impl Iterator<Item = &T> {
        self.old.iter().chain(&self.new).map(Arc::as_ref)
    }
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
    /// A list has begun and not ended.
    is_listing: bool,
    /// Its objects are filed under its name, in place of their own namespace.
    refiled: bool,
    /// The newest version that the watch has delivered.
    watched: u64,
    /// It has had an object, or may be about to.
    is_awake: bool,
}

/// Gives the terms under which an object is found.
type Indexer<T> = Box<dyn Fn(&Key, &T) -> Vec<String> + Send + Sync>;

struct State<T> {
    entries: BTreeMap<Key, Entry<T>>,
    index: BTreeSet<(String, Key)>,
    scopes: HashMap<String, Scope>,
    last_scope: u32,
}

pub struct Store<T> {
    state: RwLock<State<T>>,
    pub changes: Signal<Change<T>>,
    /// One for each scope that someone waits on, so that news of one namespace wakes no other.
    progress: Mutex<HashMap<String, Arc<Notify>>>,
    budget: Option<Arc<Budget>>,
    indexer: Indexer<T>,
    is_metadata_only: bool,
}

impl<T: Projection> Default for Store<T> {
    fn default() -> Self {
        let state = State { entries: BTreeMap::new(), index: BTreeSet::new(), scopes: HashMap::new(), last_scope: 0 };
        Self {
            state: RwLock::new(state),
            changes: Signal::default(),
            progress: Mutex::default(),
            budget: None,
            indexer: Box::new(|_, _| Vec::new()),
            is_metadata_only: T::METADATA_ONLY,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    List,
    Watch,
    Write,
}

/// An object that could not be parsed. Whoever remembers that holds its share of the budget.
pub(super) struct Skipped {
    pub key: Key,
    pub why: Unreadable,
    _charge: Option<Charge>,
}

/// Forgets a scope when dropped. Its objects are not gone, so no handler is told.
pub struct OpenScope<'a, T: Projection> {
    store: &'a Store<T>,
    id: u32,
}

impl<T: Projection> Drop for OpenScope<'_, T> {
    fn drop(&mut self) {
        let state = &mut *self.store.state.write();
        state.scopes.extract_if(|_, scope| scope.id == self.id).for_each(|(name, _)| self.store.announce(&name));
        self.store.extract(state, |entry| entry.scope == self.id);
    }
}

impl<T: Projection> Store<T> {
    pub fn within(budget: &Arc<Budget>) -> Self {
        Self { budget: Some(budget.clone()), ..Self::default() }
    }

    pub fn indexed_by(self, terms: impl Fn(&Key, &T) -> Vec<String> + Send + Sync + 'static) -> Self {
        Self { indexer: Box::new(terms), ..self }
    }

    pub fn metadata_only(self, is_metadata_only: bool) -> Self {
        Self { is_metadata_only, ..self }
    }

    pub(super) fn is_metadata_only(&self) -> bool {
        self.is_metadata_only
    }

    /// The entries that the index has under this term.
    pub fn lookup(&self, term: &str) -> Vec<(Key, Arc<T>)> {
        let state = self.state.read();
        let found = state.index.range((term.to_owned(), Key::global(""))..).take_while(|(own, _)| own == term);
        found.filter_map(|(_, key)| Some((key.clone(), state.entries.get(key)?.value.clone()))).collect()
    }

    pub fn get(&self, key: &Key) -> Option<Arc<T>> {
        self.state.read().entries.get(key).map(|entry| entry.value.clone())
    }

    pub fn len(&self) -> usize {
        self.state.read().entries.len()
    }

    /// Maps the entries, in key order. `pick` runs under the lock and must not use this store.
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

    pub fn is_listed(&self, scope: &str) -> bool {
        self.state.read().scopes.get(scope).is_some_and(|scope| scope.listed)
    }

    /// While a list is under way, the store has some of the changes that its watch missed and lacks others.
    pub fn is_listing(&self, scope: &str) -> bool {
        self.state.read().scopes.get(scope).is_some_and(|scope| scope.is_listing)
    }

    pub async fn listed(&self, scope: &str) {
        self.until(scope, || self.is_listed(scope)).await;
    }

    async fn until(&self, scope: &str, is_so: impl Fn() -> bool) {
        while !is_so() {
            let news = self.progress.lock().entry(scope.to_owned()).or_default().clone().notified_owned();
            if !is_so() {
                news.await;
            }
        }
    }

    fn announce(&self, scope: &str) {
        self.progress.lock().remove(scope).into_iter().for_each(|news| news.notify_waiters());
    }

    /// Starts the scope's watch, if a lazy informer has put that off. This comes before any write there.
    pub fn wake(&self, scope: &str) {
        if self.is_dormant(scope) {
            self.state.write().scopes.get_mut(scope).into_iter().for_each(|scope| scope.is_awake = true);
            self.announce(scope);
        }
    }

    pub(super) fn is_dormant(&self, scope: &str) -> bool {
        self.state.read().scopes.get(scope).is_some_and(|scope| !scope.is_awake)
    }

    pub(super) async fn woken(&self, scope: &str) {
        self.until(scope, || !self.is_dormant(scope)).await;
    }

    /// Takes in the server's answer to a write of ours, if there was one.
    pub fn note(&self, scope: &str, answer: impl Into<Option<Raw>>) {
        if let Some(object) = answer.into() {
            let object = if self.is_metadata_only { object.without_body() } else { object };
            // If the answer cannot be read, the watch brings the same object and reports it.
            self.store(scope, &object, Origin::Write);
        }
    }

    /// Fills a store that no informer does, once.
    pub fn load(&self, objects: Vec<Raw>) {
        self.state.write().scopes.entry(String::new()).or_default();
        for object in objects {
            self.store("", &object, Origin::List);
        }
        self.end_listing("");
    }

    /// Has a scope that no informer fills count as listed.
    pub fn declare_listed(&self, scope: &str) -> OpenScope<'_, T> {
        let open = self.open(scope, false);
        self.end_listing(scope);
        open
    }

    pub(super) fn open(&self, scope: &str, refiled: bool) -> OpenScope<'_, T> {
        let state = &mut *self.state.write();
        state.last_scope += 1;
        let id = state.last_scope;
        if let Some(earlier) = state.scopes.insert(scope.to_owned(), Scope { id, refiled, ..Scope::default() }) {
            self.extract(state, |entry| entry.scope == earlier.id);
        }
        OpenScope { store: self, id }
    }

    fn key(&self, scope: &str, object: &Raw) -> Key {
        let is_refiled = self.state.read().scopes.get(scope).is_some_and(|scope| scope.refiled);
        Key::new(if is_refiled { scope } else { object.metadata.namespace() }, object.metadata.name())
    }

    fn unindex(&self, state: &mut State<T>, key: &Key, value: &T) {
        for term in (self.indexer)(key, value) {
            state.index.remove(&(term, key.clone()));
        }
    }

    fn extract(&self, state: &mut State<T>, test: impl Fn(&Entry<T>) -> bool) -> Vec<(Key, Entry<T>)> {
        let extracted: Vec<_> = state.entries.extract_if(.., |_, entry| test(entry)).collect();
        for (key, entry) in &extracted {
            self.unindex(state, key, &entry.value);
        }
        extracted
    }

    pub(super) fn begin_listing(&self, scope: &str) {
        if let Some(scope) = self.state.write().scopes.get_mut(scope) {
            scope.listing += 1;
            scope.is_listing = true;
            scope.watched = 0;
        }
    }

    /// Whatever the listing did not bring was deleted while nobody watched.
    pub(super) fn end_listing(&self, scope: &str) {
        let gone: Vec<_> = {
            let state = &mut *self.state.write();
            let Some(scope) = state.scopes.get_mut(scope) else { return };
            (scope.listed, scope.is_listing) = (true, false);
            let Scope { id, listing, .. } = *scope;
            self.extract(state, |entry| entry.scope == id && entry.listing != listing)
        };
        for (key, entry) in gone {
            self.changes.emit(&Change { key, old: Some(entry.value), new: None, last: None });
        }
        self.announce(scope);
    }

    /// What was known of an object that cannot be read is kept.
    pub(super) fn store(&self, scope: &str, object: &Raw, origin: Origin) -> Option<Skipped> {
        self.wake(scope);
        let (key, version) = (self.key(scope, object), object.metadata.version());
        if !Self::admit(&mut self.state.write(), scope, &key, version, origin) {
            return None;
        }
        // Parsing is the costly part, so it runs outside the lock.
        let value = read_after(self.get(&key).as_deref(), object);
        let weight = value.as_ref().map_or_else(|why| why.0.len(), |value| value.weight());
        let charge =
            |budget: &Arc<Budget>| budget.charge(ENTRY_OVERHEAD + key.name.len() + key.namespace.len() + weight);
        let charge = self.budget.as_ref().map(charge).transpose().ok()?;
        let value = match value {
            Ok(value) => value,
            Err(why) => return Some(Skipped { key, why, _charge: charge }),
        };
        let old = {
            let state = &mut *self.state.write();
            let overtaken = state
                .entries
                .get(&key)
                .is_some_and(|entry| origin != Origin::List && entry.ahead && entry.version >= version);
            let is_outdated =
                overtaken || (origin == Origin::Write && !Self::admit(state, scope, &key, version, origin));
            let scope = state.scopes.get(scope).filter(|_| !is_outdated)?;
            let entry = Entry {
                value: value.clone(),
                version,
                scope: scope.id,
                listing: scope.listing,
                ahead: origin == Origin::Write,
                _charge: charge,
            };
            let old = state.entries.insert(key.clone(), entry).map(|entry| entry.value);
            old.iter().for_each(|old| self.unindex(state, &key, old));
            state.index.extend((self.indexer)(&key, &value).into_iter().map(|term| (term, key.clone())));
            old
        };
        self.changes.emit(&Change { key, old, new: Some(value), last: None });
        None
    }

    /// Whether this version is news. If the object exists at all, its entry survives the listing under way.
    fn admit(state: &mut State<T>, scope: &str, key: &Key, version: u64, origin: Origin) -> bool {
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

    pub(super) fn remove(&self, scope: &str, object: &Raw) {
        let (key, version) = (self.key(scope, object), object.metadata.version());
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
            state.entries.remove(&key).map(|entry| entry.value).inspect(|old| self.unindex(state, &key, old))
        };
        let last = read_after(old.as_deref(), object).ok();
        self.changes.emit(&Change { key, old, new: None, last });
    }
}

fn read_after<T: Projection>(earlier: Option<&T>, object: &Raw) -> Result<Arc<T>, Unreadable> {
    let mut value = T::read(object)?;
    if let Some(earlier) = earlier {
        value.inherit(earlier);
    }
    Ok(Arc::new(value))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    struct Version(u64);

    impl Projection for Version {
        fn read(object: &Raw) -> Result<Self, Unreadable> {
            Ok(Self(object.metadata.version()))
        }
    }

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
        let store = Store::default().indexed_by(|_, version: &Version| vec![version.0.to_string()]);
        let _open = store.open("", false);
        let object = |name, version: &u64| {
            Raw::of(&json!({"metadata": {"name": name, "resourceVersion": version.to_string()}})).unwrap()
        };
        for event in [Relist, Listed("a", 5), Done].iter().chain(events) {
            match event {
                Relist => store.begin_listing(""),
                Done => store.end_listing(""),
                Listed(name, version) => drop(store.store("", &object(name, version), Origin::List)),
                Watched(name, version) => drop(store.store("", &object(name, version), Origin::Watch)),
                Wrote(name, version) => store.note("", object(name, version)),
                Deleted(name, version) => store.remove("", &object(name, version)),
            }
        }
        let entries = store.select(|key, version| Some((key.name.clone(), version.0)));
        let mut indexed: Vec<_> = (0..20)
            .flat_map(|version| store.lookup(&version.to_string()).into_iter().map(move |(key, _)| (key.name, version)))
            .collect();
        indexed.sort();
        assert_eq!((&indexed, store.state.read().index.len()), (&entries, entries.len()), "the index went astray");
        entries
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
