//! One view of the caches of the reflected kinds, whether they keep whole objects or only metadata.

use futures::{FutureExt, future::BoxFuture};
use serde_json::Value;

use crate::k8s::informer::Informer;
use crate::k8s::object::{Key, PartialMetadata, Projection, Serialized};
use crate::k8s::signal::Subscription;
use crate::k8s::{Kind, Store, kind};
use crate::reflection::plan::Reflected;

pub fn kind_of(reflected: Reflected) -> Kind {
    match reflected {
        Reflected::Secret => kind::SECRETS,
        Reflected::ConfigMap => kind::CONFIG_MAPS,
        Reflected::Service => kind::SERVICES,
        Reflected::Slice => kind::SLICES,
        Reflected::Ingress => kind::INGRESSES,
        Reflected::Policy => kind::POLICIES,
    }
}

pub trait AnyStore: Send + Sync {
    fn meta(&self, key: &Key) -> Option<PartialMetadata>;
    /// `None` also where only metadata are kept.
    fn whole(&self, key: &Key) -> Option<Value>;
    fn keys(&self, namespace: Option<&str>) -> Vec<Key>;
    fn count(&self) -> usize;
    fn note(&self, key: Key, object: Value);
    fn on_change(&self, callback: Box<dyn Fn(&Key) + Send + Sync>) -> Subscription;
    fn fill(&self, informer: Informer) -> BoxFuture<'_, ()>;
    fn listed<'a>(&'a self, scope: &'a str) -> BoxFuture<'a, ()>;
}

trait Stored: Projection {
    fn meta(&self) -> &PartialMetadata;
    fn whole(&self) -> Option<Value>;
}

impl Stored for PartialMetadata {
    fn meta(&self) -> &PartialMetadata {
        self
    }
    fn whole(&self) -> Option<Value> {
        None
    }
}

impl Stored for Serialized {
    fn meta(&self) -> &PartialMetadata {
        &self.meta
    }
    fn whole(&self) -> Option<Value> {
        Some(self.open())
    }
}

impl<T: Stored> AnyStore for Store<T> {
    fn meta(&self, key: &Key) -> Option<PartialMetadata> {
        self.get(key).map(|entry| entry.meta().clone())
    }
    fn whole(&self, key: &Key) -> Option<Value> {
        self.get(key)?.whole()
    }
    fn keys(&self, namespace: Option<&str>) -> Vec<Key> {
        Store::keys(self, namespace)
    }
    fn count(&self) -> usize {
        self.len()
    }
    fn note(&self, key: Key, object: Value) {
        Store::note(self, &key.namespace.clone(), key, object);
    }
    fn on_change(&self, callback: Box<dyn Fn(&Key) + Send + Sync>) -> Subscription {
        self.subscribe(move |change| callback(&change.key))
    }
    fn fill(&self, informer: Informer) -> BoxFuture<'_, ()> {
        informer.fill(self).boxed()
    }
    fn listed<'a>(&'a self, scope: &'a str) -> BoxFuture<'a, ()> {
        Store::listed(self, scope).boxed()
    }
}
