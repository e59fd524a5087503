//! Keeps the copies on one peer in step with home. Every kind goes through the same engine, in `sync`.

mod dependency;
pub mod further;
pub mod leftovers;
pub mod plan;
mod stores;
mod sync;
mod sync_status;

use std::sync::Arc;

pub use dependency::Copies;
use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use plan::pod_address::PodAddress;
use plan::{KINDS, generated};
pub use stores::ReflectedStores;
use sync_status::Item;
pub use sync_status::SyncStatus;

use crate::api::{NamespaceOffloading, keys};
use crate::cluster::{ForeignObjects, Home, Peer};
use crate::k8s::contention::Contention;
use crate::k8s::events::Recorder;
use crate::k8s::object::Key;
use crate::k8s::store::Change;
use crate::k8s::{Cluster, Error, Handlers, RequeueAfter, Store, WorkQueue};
use crate::namespaces::bindings::Bindings;
use crate::namespaces::plan::NamespaceInfo;
use crate::pods::plan::home::HomePod;

const WORKERS: usize = 8;

#[derive(Clone)]
pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub home_pods: Arc<Store<HomePod>>,
    pub foreign: Arc<ForeignObjects>,
    pub bindings: Arc<Bindings>,
    pub recorder: Arc<Recorder>,
    pub sync_status: Arc<SyncStatus>,
}

struct Controller {
    cx: Context,
    queue: WorkQueue<Item>,
    contention: Contention,
}

impl Context {
    pub async fn run(self) {
        self.home_pods.listed("").await;
        let this = Arc::new(Controller {
            queue: WorkQueue::new(&self.peer.name, "reflect"),
            contention: Contention::default(),
            cx: self,
        });
        let Self { home, peer, home_pods, foreign, sync_status, .. } = &this.cx;
        let mut handlers = Handlers::of(&this)
            .on(&home_pods.changes, Controller::pod_changed)
            .on(&sync_status.changes, |this, (kind, key)| this.settled(kind, key))
            .on(&peer.resync, |this, namespace| this.resync(namespace.as_deref()))
            .on(&home.namespaces.changes, Controller::namespace_changed)
            .on(&home.pod_addresses.changes, Controller::address_changed)
            .on(&home.offloadings.changes, Controller::offloading_changed);
        for kind in KINDS.keys().copied() {
            handlers = handlers
                .on(&home.sources[kind].changes, move |this, change| this.source_changed(kind, &change.key))
                .on(&foreign.copies[kind].changes, move |this, change| {
                    this.queue.add((kind, change.key.clone()));
                    // An object may be settled before the watch shows that its copy is gone.
                    if change.new.is_none() {
                        this.settled(kind, &change.key);
                    }
                });
        }
        this.resync(None);
        this.queue.run(WORKERS, |item| this.reconcile(item)).await;
    }
}

impl Controller {
    async fn reconcile(&self, (kind, key): Item) -> Result<RequeueAfter, Error> {
        let (Context { home, peer, foreign, .. }, reflector) = (&self.cx, &KINDS[kind]);
        let fault = peer.missing_term(reflector).map(|flag| peer.lacking_term(&reflector.resource.plural, flag));
        let of = sync::Kind {
            reflector,
            sources: &home.sources[kind],
            copies: &foreign.copies[kind],
            fault: fault.as_ref(),
        };
        sync::reconcile(&self.cx, &self.contention, of, key).await
    }
}

/// Which copies each change calls into question.
impl Controller {
    fn source_changed(&self, kind: &'static str, key: &Key) {
        let bindings = &self.cx.bindings;
        if (kind, key.namespace.as_str(), key.name.as_str()) == (EndpointSlice::KIND, "default", "kubernetes") {
            for namespace in bindings.all_open() {
                self.queue.extend([keys::HOME_API, keys::API_NAME].map(|name| (kind, Key::new(&namespace, name))));
            }
        }
        if let Some(reflector) = KINDS.get(kind).filter(|_| bindings.is_open(&key.namespace)) {
            self.queue.add((kind, Key::new(&key.namespace, reflector.foreign_name(&key.name).unwrap_or(&key.name))));
        }
    }

    fn pod_changed(&self, change: &Change<HomePod>) {
        let [before, after] =
            [&change.old, &change.new].map(|pod| pod.as_ref().map(|pod| (pod.is_healthy(), pod.phase.is_final())));
        for reflector in KINDS.values().filter(|reflector| reflector.reads_pods && before != after) {
            let sources = self.cx.home.sources[reflector.kind].keys(Some(&change.key.namespace));
            sources.iter().for_each(|key| self.source_changed(reflector.kind, key));
        }
        let config = self.cx.peer.config();
        let [old, new] = [&change.old, &change.new].map(|pod| {
            pod.as_ref().filter(|pod| pod.needs_copies(config.spec())).map_or(&[][..], |pod| &pod.references)
        });
        if old != new {
            for reference in old.iter().chain(new) {
                self.source_changed(reference.kind, &Key::new(&change.key.namespace, &*reference.name));
            }
        }
    }

    fn settled(&self, kind: &str, key: &Key) {
        for child in KINDS.values().filter(|child| child.parent.is_some_and(|(parent, _)| parent == kind)) {
            self.queue.extend(
                self.cx.home.sources[child.kind].lookup(&key.to_string()).into_iter().map(|(key, _)| (child.kind, key)),
            );
        }
        if kind == Service::KIND {
            self.queue.add((ConfigMap::KIND, Key::new(&key.namespace, keys::SERVICE_VARIABLES)));
        }
    }

    fn namespace_changed(&self, change: &Change<NamespaceInfo>) {
        let [old, new] =
            [&change.old, &change.new].map(|namespace| namespace.as_ref().map(|namespace| &namespace.labels));
        if old != new {
            change.versions().for_each(|namespace| self.requeue_readers_of(namespace));
        }
    }

    fn address_changed(&self, change: &Change<PodAddress>) {
        let config = self.cx.peer.config();
        let matters = |pod: &PodAddress| !pod.addresses.is_empty() && config.node(&pod.node).is_none();
        if change.old == change.new || !change.versions().any(matters) {
            return;
        }
        let namespace = &change.key.namespace;
        for key in self.cx.home.sources.of::<NetworkPolicy>().keys(Some(namespace)) {
            self.source_changed(NetworkPolicy::KIND, &key);
        }
        self.requeue_readers_of(&self.cx.home.namespace(namespace));
    }

    fn offloading_changed(&self, change: &Change<NamespaceOffloading>) {
        let [old, new] =
            [&change.old, &change.new].map(|offloading| offloading.as_ref()?.foreign_namespace(&self.cx.peer.name));
        if old != new {
            self.requeue_readers_of(&self.cx.home.namespace(&change.key.namespace));
        }
    }

    fn requeue_readers_of(&self, namespace: &NamespaceInfo) {
        for term in namespace.labels.iter().map(Some).chain([None]).map(stores::reader_term) {
            for kind in KINDS.keys() {
                self.cx.home.sources[kind].lookup(&term).iter().for_each(|(key, _)| self.source_changed(kind, key));
            }
        }
    }

    fn resync(&self, namespace: Option<&str>) {
        let Context { home, foreign, bindings, sync_status, .. } = &self.cx;
        for namespace in namespace.map_or_else(|| bindings.all_open(), |namespace| vec![namespace.to_owned()]) {
            if !bindings.is_open(&namespace) {
                sync_status.forget(&namespace);
                continue;
            }
            self.queue.extend(generated::ALL.map(|(kind, name, _)| (kind, Key::new(&namespace, name))));
            for kind in KINDS.keys().copied() {
                home.sources[kind].keys(Some(&namespace)).iter().for_each(|key| self.source_changed(kind, key));
                self.queue.extend(foreign.copies[kind].keys(Some(&namespace)).into_iter().map(|key| (kind, key)));
            }
        }
    }
}
