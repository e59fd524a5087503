//! What reflection last did about each object, which is what a new pod waits on.
//!
//! An entry says which version of its source was settled, and how. It exists only while the object is in demand and
//! its namespace is open. Entries are stamped by one logical clock, so a pod can tell that the service variables
//! were generated after the last of its Services was settled.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use crate::api::condition::Cause;
use crate::k8s::object::Key;
use crate::k8s::signal::Signal;
use crate::reflection::plan::Demand;

/// A kind, and the copy's name in the home namespace's terms.
pub type Item = (&'static str, Key);

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The version of the copy that was found or made right.
    Copied(u64),
    Withheld,
    /// The name belongs to someone else on the peer.
    Taken(Cause),
    Refused(Cause),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The source's version. For a generated object, the logical clock's value when its inputs were read.
    pub source: u64,
    /// The `Config::translation_generation` under which it was settled.
    pub translation_generation: Option<i64>,
    pub demand: Demand,
    pub digest: Option<String>,
    pub outcome: Outcome,
}

#[derive(Default)]
pub struct SyncStatus {
    entries: RwLock<HashMap<Item, (Entry, u64)>>,
    clock: AtomicU64,
    pub changes: Signal<Item>,
}

impl SyncStatus {
    /// The logical clock.
    pub fn time(&self) -> u64 {
        self.clock.load(Ordering::SeqCst)
    }

    /// The entry, and the time when it was made.
    pub fn get(&self, item: &Item) -> Option<(Entry, u64)> {
        self.entries.read().get(item).cloned()
    }

    pub fn set(&self, item: &Item, entry: Option<Entry>) {
        {
            let mut entries = self.entries.write();
            if entries.get(item).map(|(old, _)| old) == entry.as_ref() {
                return;
            }
            let time = self.clock.fetch_add(1, Ordering::SeqCst) + 1;
            match entry {
                Some(entry) => entries.insert(item.clone(), (entry, time)),
                None => entries.remove(item),
            };
        }
        self.changes.emit(item);
    }

    pub fn forget(&self, namespace: &str) {
        self.entries.write().retain(|(_, key), _| key.namespace != namespace);
    }
}
