//! The home cluster: our settings, and the watches that all peers share.

use std::net::IpAddr;

use futures::{FutureExt, future::join_all};
use serde_json::Value;
use tokio::sync::watch;

use super::any_store::{AnyStore, kind_of};
use crate::account::credential::Rules;
use crate::api::condition::{Cause, ConditionStatus};
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::k8s::informer::Informers;
use crate::k8s::object::{Key, PartialMetadata, Serialized, text};
use crate::k8s::{Cluster, Store, kind};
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
    pub informers: Informers,
    pub kubelet_api: watch::Sender<Option<ConditionStatus>>,
    pub foreign_clusters: Store<ForeignCluster>,
    pub offloadings: Store<NamespaceOffloading>,
    pub namespaces: Store<Namespace>,
    pub nodes: Store<HomeNode>,
    /// Only metadata: the data is read when a copy needs it.
    pub secrets: Store<PartialMetadata>,
    pub config_maps: Store<PartialMetadata>,
    pub services: Store<Serialized>,
    pub slices: Store<Serialized>,
    pub ingresses: Store<Serialized>,
    pub policies: Store<Serialized>,
    pub claims: Store<Serialized>,
    pub volumes: Store<Serialized>,
    pub storage_classes: Store<Serialized>,
}

impl Home {
    pub fn new(settings: Settings, api: Cluster) -> Self {
        Self {
            settings,
            informers: Informers::new(&api),
            api,
            kubelet_api: watch::Sender::default(),
            foreign_clusters: Store::default(),
            offloadings: Store::default(),
            namespaces: Store::default(),
            nodes: Store::default(),
            secrets: Store::default(),
            config_maps: Store::default(),
            services: Store::default(),
            slices: Store::default(),
            ingresses: Store::default(),
            policies: Store::default(),
            claims: Store::default(),
            volumes: Store::default(),
            storage_classes: Store::default(),
        }
    }

    pub fn store(&self, kind: Reflected) -> &dyn AnyStore {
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
        let informers = &self.informers;
        let others = [
            informers.of(kind::FOREIGN_CLUSTERS).fill(&self.foreign_clusters).boxed(),
            informers.of(kind::OFFLOADINGS).fill(&self.offloadings).boxed(),
            informers.of(kind::NAMESPACES).fill(&self.namespaces).boxed(),
            informers.of(kind::NODES).fill(&self.nodes).boxed(),
            informers.of(kind::CLAIMS).fill(&self.claims).boxed(),
            informers.of(kind::VOLUMES).fill(&self.volumes).boxed(),
            informers.of(kind::STORAGE_CLASSES).fill(&self.storage_classes).boxed(),
        ];
        let reflected = Reflected::ALL.map(|kind| {
            let informer = informers.of(kind_of(kind));
            let may_be_bulky = matches!(kind, Reflected::Secret | Reflected::ConfigMap);
            self.store(kind).fill(if may_be_bulky { informer.page_size(BULKY_PAGE) } else { informer })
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
        join_all(Reflected::ALL.map(|kind| self.store(kind).listed(""))).await;
    }

    pub fn offloading(&self, namespace: &str) -> Option<std::sync::Arc<NamespaceOffloading>> {
        self.offloadings.get(&Key::new(namespace, keys::OFFLOADING_NAME))
    }

    pub fn unreadable_offloading(&self, namespace: &str) -> Option<Cause> {
        self.informers.problems.unreadable(kind::OFFLOADINGS, |key| key.namespace == namespace)
    }

    pub fn unreadable_peer(&self, name: &str) -> Option<Cause> {
        self.informers.problems.unreadable(kind::FOREIGN_CLUSTERS, |key| key.name == name)
    }

    /// Whether the namespace has a NamespaceOffloading, readable or not.
    pub fn is_offloaded(&self, namespace: &str) -> bool {
        self.unreadable_offloading(namespace).is_some() || self.offloading(namespace).is_some()
    }

    pub fn offloaded_namespaces(&self) -> Vec<String> {
        let unreadable = self.informers.problems.unreadable_keys(kind::OFFLOADINGS);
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
