//! Reads the ConfigMaps and Secrets that pods use, and keeps only the hosts that they name. No store has their data.
//!
//! A host that means something else on a peer is a *tie*: a reason to keep the pod at home. `Contents` has those hosts
//! and, for a token Secret, the name of its service account.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;

use crate::copies::stores::ReflectedStores;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Cluster, Error};
use crate::model::hosts::Contents;
use crate::model::pod::references::Reference;

/// The placement of every other pod waits for these calls, so they must be brief.
const TIMEOUT: Duration = Duration::from_secs(2);
const READERS: usize = 8;

/// A ConfigMap or a Secret.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub kind: &'static str,
    pub key: Key,
}

impl Source {
    pub fn new(namespace: &str, reference: &Reference) -> Self {
        Self { kind: reference.kind, key: Key::new(namespace, &*reference.name) }
    }
}

/// What was read of one object.
struct Reading {
    /// The object's resourceVersion, or zero if it did not exist.
    version: u64,
    contents: Arc<Contents>,
}

/// What is known of the ConfigMaps and Secrets that pods use.
#[derive(Default)]
pub struct Configuration {
    readings: Mutex<BTreeMap<Source, Reading>>,
}

impl Configuration {
    pub fn get(&self, namespace: &str, reference: &Reference) -> Option<Arc<Contents>> {
        Some(self.readings.lock().get(&Source::new(namespace, reference))?.contents.clone())
    }

    pub fn has(&self, source: &Source) -> bool {
        self.readings.lock().contains_key(source)
    }

    pub fn insert(&self, source: Source, version: u64, contents: Contents) {
        self.readings.lock().insert(source, Reading { version, contents: Arc::new(contents) });
    }

    /// Forgets all but the wanted objects, and reads those that are new or have changed. Gives the first failure.
    pub async fn refresh(
        &self,
        api: &Cluster,
        sources: &ReflectedStores,
        mut wanted: BTreeSet<Source>,
    ) -> Result<(), Error> {
        self.readings.lock().retain(|source, reading| {
            let watched = sources[source.kind].get(&source.key);
            let is_current = watched.is_none_or(|object| object.meta.version <= reading.version);
            if !is_current {
                return false;
            }
            // A reading that is kept need not be made again.
            wanted.remove(source)
        });
        let api = &api.within(TIMEOUT);
        let reads: Vec<_> = wanted.into_iter().map(|source| self.read(api, source)).collect();
        // Every read runs to its end, even after one has failed.
        let outcomes: Vec<_> = stream::iter(reads).buffer_unordered(READERS).collect().await;
        outcomes.into_iter().collect()
    }

    async fn read(&self, api: &Cluster, source: Source) -> Result<(), Error> {
        let Key { namespace, name } = &source.key;
        if source.kind == Secret::KIND {
            let secret = api.namespaced::<Secret>(namespace).get(name).await?.unwrap_or_default();
            self.insert(source, secret.metadata.version(), Contents::of_secret(&secret));
        } else {
            let map = api.namespaced::<ConfigMap>(namespace).get(name).await?.unwrap_or_default();
            self.insert(source, map.metadata.version(), Contents::of_config_map(&map));
        }
        Ok(())
    }
}
