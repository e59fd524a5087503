//! A store for each kind in the registry.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use futures::future::join_all;
use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::Service;

use crate::k8s::Store;
use crate::k8s::budget::Budget;
use crate::k8s::informer::{Informer, Informers};
use crate::k8s::object::Key;
use crate::k8s::raw::Raw;
use crate::ownership::plan::Serialized;
use crate::reflection::plan::{KINDS, Reflector};

/// `kubectl apply` repeats up to 256 KiB of an object's data in its metadata, and a page is held whole.
const BULKY_PAGE: u32 = 20;

/// The index term of the objects whose translation looks at the namespaces with this label, or at any.
pub(super) fn reader_term(label: Option<(impl Display, impl Display)>) -> String {
    label.map_or_else(|| "=".to_owned(), |(key, value)| format!("{key}={value}"))
}

pub struct ReflectedStores(BTreeMap<&'static str, Store<Serialized>>);

impl ReflectedStores {
    /// For home's objects. Those of a kind with a parent are indexed by `namespace/parent's name`, and Services by cluster IP.
    pub fn of_sources() -> Self {
        let store = |reflector: &'static Reflector| {
            let terms = move |key: &Key, object: &Serialized| {
                let parent = parent_of(reflector, object).map(|parent| format!("{}/{parent}", key.namespace));
                let service = (reflector.kind == Service::KIND).then(|| object.open_as::<Service>()).flatten();
                let addresses = service.and_then(|service| service.spec?.cluster_ips).unwrap_or_default();
                parent
                    .into_iter()
                    .chain(addresses)
                    .chain((reflector.reads_namespaces)(object.json()).into_iter().map(reader_term))
                    .collect()
            };
            (reflector.kind, Store::default().metadata_only(reflector.is_bulky).indexed_by(terms))
        };
        Self(KINDS.values().map(store).collect())
    }

    pub fn of_copies(budget: &Arc<Budget>) -> Self {
        Self(
            KINDS
                .values()
                .map(|reflector| (reflector.kind, Store::within(budget).metadata_only(!reflector.reads_copies)))
                .collect(),
        )
    }

    pub fn of<K: Resource>(&self) -> &Store<Serialized> {
        &self[K::KIND]
    }

    /// `None` also where only metadata is kept.
    pub fn object<K: Resource + serde::de::DeserializeOwned>(&self, key: &Key) -> Option<K> {
        self.of::<K>().get(key)?.open_as()
    }

    pub fn service_at(&self, address: std::net::IpAddr) -> Option<Key> {
        self.of::<Service>().lookup(&address.to_string()).pop().map(|(key, _)| key)
    }

    /// A kind without an informer counts as listed, and empty.
    pub async fn fill(&self, scope: &str, informer: impl Fn(&Reflector) -> Option<Informer>) {
        let fill = |(informer, store): (Option<Informer>, _)| async move {
            if let Some(informer) = informer {
                return informer.fill(store).await;
            }
            let _empty = store.declare_listed(scope);
            std::future::pending::<()>().await;
        };
        let watches: Vec<_> = KINDS
            .values()
            .map(|reflector| {
                (
                    informer(reflector).map(|own| if reflector.is_optional { own.optional() } else { own }),
                    &self[reflector.kind],
                )
            })
            .map(fill)
            .collect();
        join_all(watches).await;
    }

    pub async fn fill_with_sources(&self, informers: &Informers) {
        self.fill("", |reflector| {
            let informer = informers.dynamic(&reflector.resource);
            Some(if reflector.is_bulky { informer.page_size(BULKY_PAGE) } else { informer })
        })
        .await;
    }

    pub async fn listed(&self, scope: &str) {
        for store in self.0.values() {
            store.listed(scope).await;
        }
    }
}

impl std::ops::Index<&str> for ReflectedStores {
    type Output = Store<Serialized>;

    fn index(&self, kind: &str) -> &Self::Output {
        &self.0[kind]
    }
}

pub(super) fn parent_of(reflector: &Reflector, source: &Serialized) -> Option<String> {
    let (_, label) = reflector.parent?;
    source.open_as::<Raw>()?.metadata.labels?.remove(label)
}
