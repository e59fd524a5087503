//! One view of the caches of the reflected kinds, whether they keep whole objects or only stubs.

use futures::{FutureExt, future::BoxFuture};
use serde_json::Value;

use crate::k8s::informer::Feed;
use crate::k8s::object::{Key, Packed, Slim, Stub};
use crate::k8s::signal::Subscription;
use crate::k8s::{Cache, Kind, kind};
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

pub trait Shelf: Send + Sync {
    fn stub(&self, key: &Key) -> Option<Stub>;
    /// `None` also where only stubs are kept.
    fn whole(&self, key: &Key) -> Option<Value>;
    fn keys(&self, namespace: Option<&str>) -> Vec<Key>;
    fn count(&self) -> usize;
    fn note(&self, key: Key, object: Value);
    fn on_change(&self, callback: Box<dyn Fn(&Key) + Send + Sync>) -> Subscription;
    fn fill(&self, feed: Feed) -> BoxFuture<'_, ()>;
    fn listed<'a>(&'a self, scope: &'a str) -> BoxFuture<'a, ()>;
}

trait Shelved: Slim {
    fn stub(&self) -> &Stub;
    fn whole(&self) -> Option<Value>;
}

impl Shelved for Stub {
    fn stub(&self) -> &Stub {
        self
    }
    fn whole(&self) -> Option<Value> {
        None
    }
}

impl Shelved for Packed {
    fn stub(&self) -> &Stub {
        &self.stub
    }
    fn whole(&self) -> Option<Value> {
        Some(self.open())
    }
}

impl<T: Shelved> Shelf for Cache<T> {
    fn stub(&self, key: &Key) -> Option<Stub> {
        self.get(key).map(|entry| entry.stub().clone())
    }
    fn whole(&self, key: &Key) -> Option<Value> {
        self.get(key)?.whole()
    }
    fn keys(&self, namespace: Option<&str>) -> Vec<Key> {
        Cache::keys(self, namespace)
    }
    fn count(&self) -> usize {
        self.len()
    }
    fn note(&self, key: Key, object: Value) {
        Cache::note(self, &key.namespace.clone(), key, object);
    }
    fn on_change(&self, callback: Box<dyn Fn(&Key) + Send + Sync>) -> Subscription {
        self.subscribe(move |change| callback(&change.key))
    }
    fn fill(&self, feed: Feed) -> BoxFuture<'_, ()> {
        feed.fill(self).boxed()
    }
    fn listed<'a>(&'a self, scope: &'a str) -> BoxFuture<'a, ()> {
        Cache::listed(self, scope).boxed()
    }
}
