//! The home cluster: our settings, and the watches that all peers share.

use std::net::IpAddr;

use futures::{FutureExt, future::join_all};
use serde_json::Value;
use tokio::sync::watch;

use super::any_store::{Shelf, kind_of};
use crate::account::credential::Rules;
use crate::api::condition::{Finding, Verdict};
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::k8s::informer::Feeds;
use crate::k8s::object::{Key, Packed, Stub, text};
use crate::k8s::{Cache, Cluster, kind};
use crate::namespaces::plan::Namespace;
use crate::nodes::plan::HomeNode;
use crate::ownership::plan::Filter;
use crate::reflection::plan::Reflected;
use crate::storage;
use crate::storage::plan::Site;

/// `kubectl apply` repeats up to 256 KiB of an object's data in its metadata, and a page is held whole.
const BULKY_PAGE: u32 = 20;

pub struct Settings {
    pub id: String,
    /// The UID of kube-system, even if the ID is set to something else.
    pub cluster_id: String,
    pub namespace: String,
    /// Where the API server reaches this process.
    pub address: IpAddr,
    pub cluster_domain: String,
    pub api_server: Option<String>,
    pub filter: Filter,
    pub credential_rules: Rules,
}

pub struct Home {
    pub settings: Settings,
    pub api: Cluster,
    pub feeds: Feeds,
    pub kubelet_api: watch::Sender<Option<Verdict>>,
    pub foreign_clusters: Cache<ForeignCluster>,
    pub offloadings: Cache<NamespaceOffloading>,
    pub namespaces: Cache<Namespace>,
    pub nodes: Cache<HomeNode>,
    /// Only metadata: the data is read when a copy needs it.
    pub secrets: Cache<Stub>,
    pub config_maps: Cache<Stub>,
    pub services: Cache<Packed>,
    pub slices: Cache<Packed>,
    pub ingresses: Cache<Packed>,
    pub policies: Cache<Packed>,
    pub claims: Cache<Packed>,
    pub volumes: Cache<Packed>,
    pub storage_classes: Cache<Packed>,
}

impl Home {
    pub fn new(settings: Settings, api: Cluster) -> Self {
        Self {
            settings,
            feeds: Feeds::new(&api),
            api,
            kubelet_api: watch::Sender::default(),
            foreign_clusters: Cache::default(),
            offloadings: Cache::default(),
            namespaces: Cache::default(),
            nodes: Cache::default(),
            secrets: Cache::default(),
            config_maps: Cache::default(),
            services: Cache::default(),
            slices: Cache::default(),
            ingresses: Cache::default(),
            policies: Cache::default(),
            claims: Cache::default(),
            volumes: Cache::default(),
            storage_classes: Cache::default(),
        }
    }

    pub fn shelf(&self, kind: Reflected) -> &dyn Shelf {
        match kind {
            Reflected::Secret => &self.secrets,
            Reflected::ConfigMap => &self.config_maps,
            Reflected::Service => &self.services,
            Reflected::Slice => &self.slices,
            Reflected::Ingress => &self.ingresses,
            Reflected::Policy => &self.policies,
        }
    }

    pub async fn watch(&self) {
        let feeds = &self.feeds;
        let others = [
            feeds.of(kind::FOREIGN_CLUSTERS).fill(&self.foreign_clusters).boxed(),
            feeds.of(kind::OFFLOADINGS).fill(&self.offloadings).boxed(),
            feeds.of(kind::NAMESPACES).fill(&self.namespaces).boxed(),
            feeds.of(kind::NODES).fill(&self.nodes).boxed(),
            feeds.of(kind::CLAIMS).fill(&self.claims).boxed(),
            feeds.of(kind::VOLUMES).fill(&self.volumes).boxed(),
            feeds.of(kind::STORAGE_CLASSES).fill(&self.storage_classes).boxed(),
        ];
        let reflected = Reflected::ALL.map(|kind| {
            let feed = feeds.of(kind_of(kind));
            let may_be_bulky = matches!(kind, Reflected::Secret | Reflected::ConfigMap);
            self.shelf(kind).fill(if may_be_bulky { feed.page_size(BULKY_PAGE) } else { feed })
        });
        join_all(others.into_iter().chain(reflected)).await;
    }

    pub async fn listed(&self) {
        tokio::join!(
            self.foreign_clusters.listed(""),
            self.offloadings.listed(""),
            self.namespaces.listed(""),
            self.nodes.listed("")
        );
        tokio::join!(self.claims.listed(""), self.volumes.listed(""), self.storage_classes.listed(""));
        join_all(Reflected::ALL.map(|kind| self.shelf(kind).listed(""))).await;
    }

    pub fn offloading(&self, namespace: &str) -> Option<std::sync::Arc<NamespaceOffloading>> {
        self.offloadings.get(&Key::new(namespace, keys::OFFLOADING_NAME))
    }

    pub fn unreadable_offloading(&self, namespace: &str) -> Option<Finding> {
        self.feeds.troubles.unreadable(kind::OFFLOADINGS, |key| key.namespace == namespace)
    }

    pub fn unreadable_peer(&self, name: &str) -> Option<Finding> {
        self.feeds.troubles.unreadable(kind::FOREIGN_CLUSTERS, |key| key.name == name)
    }

    /// Whether the namespace has a NamespaceOffloading, readable or not.
    pub fn is_offloaded(&self, namespace: &str) -> bool {
        self.unreadable_offloading(namespace).is_some() || self.offloading(namespace).is_some()
    }

    pub fn offloaded_namespaces(&self) -> Vec<String> {
        let unreadable = self.feeds.troubles.unreadable_keys(kind::OFFLOADINGS);
        unreadable.into_iter().chain(self.offloadings.keys(None)).map(|key| key.namespace).collect()
    }

    pub fn unoffloaded_at(&self, namespace: &str) -> Option<jiff::Timestamp> {
        Some(self.offloading(namespace)?.metadata.deletion_timestamp.as_ref()?.0)
    }

    pub fn class_of(&self, claim: &Value) -> Option<Value> {
        Some(self.storage_classes.get(&Key::global(text(&claim["spec"]["storageClassName"])))?.open())
    }

    /// Where a claim's data is, and its volume once it has one. `None` if there is no such claim.
    pub fn locate(&self, claim: &Key) -> Option<(Site, Option<Value>)> {
        let claim = self.claims.get(claim)?.open();
        let volume = self.volumes.get(&Key::global(text(&claim["spec"]["volumeName"]))).map(|volume| volume.open());
        Some((storage::plan::site(self.class_of(&claim).as_ref(), volume.as_ref()), volume))
    }
}
