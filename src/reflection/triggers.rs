//! Which copies each change calls into question.

use std::sync::Arc;

use super::plan::{Reflected, SERVICE_NAME, generated};
use crate::api::keys;
use crate::cluster::Peer;
use crate::cluster::sync_status::Item;
use crate::k8s::WorkQueue;
use crate::k8s::object::{Key, label};
use crate::k8s::signal::Subscription;
use crate::pods::plan::home::{HomePod, Reference};

#[derive(Clone)]
struct Triggers {
    peer: Arc<Peer>,
    queue: Arc<WorkQueue<Item>>,
}

pub(super) fn subscribe(peer: &Arc<Peer>, queue: &Arc<WorkQueue<Item>>) -> Vec<Subscription> {
    let triggers = Triggers { peer: peer.clone(), queue: queue.clone() };
    let mut subscriptions = Vec::new();
    for kind in Reflected::ALL {
        let (on_source, on_copy) = (triggers.clone(), queue.clone());
        subscriptions.push(peer.home.store(kind).on_change(Box::new(move |key| on_source.source_changed(kind, key))));
        subscriptions.push(peer.ours.store(kind).on_change(Box::new(move |key| on_copy.add((kind, key.clone())))));
    }
    let [on_pod, on_ledger, on_service, on_resync, on_namespace, on_offloading] =
        std::array::from_fn(|_| triggers.clone());
    subscriptions.extend([
        peer.home_pods
            .subscribe(move |change| on_pod.pod_changed(&change.key, change.old.as_deref(), change.new.as_deref())),
        peer.sync_status.changes.subscribe(move |(kind, key)| {
            if *kind == Reflected::Service {
                on_ledger.service_settled(key);
            }
        }),
        // The sync status may settle a Service before the watch shows that its copy is gone.
        peer.ours.services.subscribe(move |change| {
            if change.new.is_none() {
                on_service.service_settled(&change.key);
            }
        }),
        peer.resync.subscribe(move |namespace| on_resync.resync(namespace.as_deref())),
        // A policy's namespace selectors are resolved at home.
        peer.home.namespaces.subscribe(move |_| on_namespace.all_policies()),
        peer.home.offloadings.subscribe(move |_| on_offloading.all_policies()),
    ]);
    triggers.resync(None);
    subscriptions
}

impl Triggers {
    fn source_changed(&self, kind: Reflected, key: &Key) {
        if (kind, key.namespace.as_str(), key.name.as_str()) == (Reflected::Slice, "default", "kubernetes") {
            self.queue.extend(
                self.peer.bindings.all_open().into_iter().map(|namespace| (kind, Key::new(namespace, keys::HOME_API))),
            );
        }
        if self.peer.bindings.is_open(&key.namespace) {
            self.queue.add((kind, Key::new(&key.namespace, kind.foreign_name(&key.name).unwrap_or(&key.name))));
        }
    }

    fn pod_changed(&self, key: &Key, old: Option<&HomePod>, new: Option<&HomePod>) {
        let [old, new] = [old, new]
            .map(|pod| pod.filter(|pod| pod.needs_copies(self.peer.spec())).map_or(&[][..], |pod| &pod.references));
        if old != new {
            for reference in old.iter().chain(new) {
                match reference {
                    Reference::Secret(name) => {
                        self.source_changed(Reflected::Secret, &Key::new(&key.namespace, &**name))
                    }
                    Reference::ConfigMap(name) => {
                        self.source_changed(Reflected::ConfigMap, &Key::new(&key.namespace, &**name))
                    }
                    Reference::Claim(_) => {}
                }
            }
        }
    }

    fn service_settled(&self, service: &Key) {
        let slices = self.peer.home.slices.under(&service.namespace, "");
        let mentions = format!(r#""{SERVICE_NAME}":"{}""#, service.name);
        let own = slices.into_iter().filter(|(_, slice)| {
            slice.mentions(&mentions) && label(&slice.open(), SERVICE_NAME) == Some(&service.name)
        });
        self.queue.extend(own.map(|(key, _)| (Reflected::Slice, key)).collect::<Vec<_>>());
        self.queue.add((Reflected::ConfigMap, Key::new(&service.namespace, keys::SERVICE_VARIABLES)));
    }

    fn all_policies(&self) {
        self.peer.home.policies.keys(None).iter().for_each(|key| self.source_changed(Reflected::Policy, key));
    }

    fn resync(&self, namespace: Option<&str>) {
        let namespaces =
            namespace.map_or_else(|| self.peer.bindings.all_open(), |namespace| vec![namespace.to_owned()]);
        for namespace in namespaces.iter().filter(|namespace| self.peer.bindings.is_open(namespace)) {
            self.queue.extend(generated::ALL.map(|(kind, name)| (kind, Key::new(namespace, name))));
            for kind in Reflected::ALL {
                self.peer.home.store(kind).keys(Some(namespace)).iter().for_each(|key| self.source_changed(kind, key));
                self.queue.extend(self.peer.ours.store(kind).keys(Some(namespace)).into_iter().map(|key| (kind, key)));
            }
        }
    }
}
