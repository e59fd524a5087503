//! Finds, before each decision, which peers each pod must not be sent to.
//!
//! A *tie* is a reason why a pod would go wrong on a peer, or leak something to it. A pod's *shape* is the parts of its
//! spec that placement needs, and its *facts* are what that spec uses that may be a tie. Its *configuration* is the
//! ConfigMaps and Secrets that it uses, which may name hosts at home.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;

use super::Controller;
use super::plan::snapshot::{PeerInfo, PeerTies};
use super::snapshot::Work;
use crate::api::Strategy;
use crate::k8s::object::Key;
use crate::k8s::{Error, Handlers};
use crate::model::node::partition;
use crate::model::pod::info::PodInfo;
use crate::ties::configuration::Source;
use crate::ties::plan::PodAndPeer;
use crate::ties::{Lookup, Stores};

/// Pods of one namespace with the same shape and labels, which have the same ties.
pub(super) struct Alike {
    strategy: Strategy,
    pods: Vec<Arc<PodInfo>>,
}

impl Controller {
    /// Asks for a decision when an object that can make or lift a tie changes.
    pub(super) fn on_changed_ties(self: &Arc<Self>) -> Handlers<Self> {
        let Self { home, identities, .. } = &**self;
        let mut handlers = Handlers::of(self)
            .on(&identities.service_accounts.changes, |this, change| {
                if change.old != change.new {
                    this.changed_in(&change.key);
                }
            })
            .on(&home.sources.of::<Service>().changes, |this, change| this.changed_in(&change.key))
            .on(&home.sources.of::<NetworkPolicy>().changes, |this, change| this.changed_in(&change.key));
        for bindings in [&identities.role_bindings, &identities.cluster_role_bindings] {
            handlers = handlers.on(&bindings.changes, |this, change| {
                if change.old != change.new {
                    this.trigger.queue.add(());
                }
            });
        }
        for kind in [ConfigMap::KIND, Secret::KIND] {
            handlers = handlers.on(&home.sources[kind].changes, move |this, change| {
                if this.configuration.has(&Source { kind, key: change.key.clone() }) {
                    this.trigger.queue.add(());
                }
            });
        }
        handlers
    }

    fn changed_in(&self, key: &Key) {
        if self.placing_strategy(&key.namespace).is_some() {
            self.trigger.queue.add(());
        } else {
            self.trigger.room_changed();
        }
    }

    /// The namespace's strategy, if it is offloaded and leaves the choice of a site to us.
    fn placing_strategy(&self, namespace: &str) -> Option<Strategy> {
        Some(self.home.offloading(namespace)?.spec.strategy).filter(|strategy| *strategy != Strategy::Manual)
    }

    /// The pods for which a site may be looked for, and the replicas on peers, which may have to move.
    pub(super) fn pods_that_may_have_ties(&self, work: &Work) -> Vec<Alike> {
        let is_abroad = |pod: &PodInfo| pod.node.as_deref().and_then(partition::peer_in_name).is_some();
        let mut pods = work.candidates();
        pods.retain(|pod| pod.is_waiting() || pod.node.is_some());
        pods.extend(work.pods.iter().filter(|pod| pod.is_of_replica_set && is_abroad(pod)));
        let mut found = Vec::new();
        for beside in pods.chunk_by(|one, other| one.key.namespace == other.key.namespace) {
            let Some(strategy) = self.placing_strategy(&beside[0].key.namespace) else { continue };
            let mut alike = HashMap::<_, Vec<_>>::new();
            for pod in beside {
                alike.entry((Arc::as_ptr(&pod.shape), pod.labels_as_json())).or_default().push((*pod).clone());
            }
            found.extend(alike.into_values().map(|pods| Alike { strategy, pods }));
        }
        found
    }

    /// Brings up to date what is known of the ConfigMaps and Secrets that these pods use.
    pub(super) async fn read_configuration(&self, pods: &[Alike]) -> Result<(), Error> {
        let mut wanted = BTreeSet::new();
        for pod in pods.iter().map(|alike| &alike.pods[0]) {
            wanted.extend(pod.shape.facts.configuration.iter().map(|used| Source::new(&pod.key.namespace, used)));
        }
        self.configuration.refresh(&self.api, &self.home.sources, wanted).await
    }

    /// Gives, by pod UID, the most certain tie against each peer, in the order of `peers`. Pods with none are left out.
    pub(super) fn ties(&self, pods: &[Alike], peers: &[PeerInfo]) -> HashMap<Box<str>, PeerTies> {
        let home = &Lookup::new(Stores {
            namespaces: &self.home.namespaces,
            offloadings: &self.home.offloadings,
            nodes: &self.home.nodes,
            sources: &self.home.sources,
            identities: &self.identities,
            configuration: &self.configuration,
            operator_namespace: &self.home.settings.namespace,
        });
        let mut found = HashMap::new();
        for Alike { strategy, pods } in pods {
            let first = &pods[0];
            let surest = |peer: &PeerInfo| {
                let trip = PodAndPeer {
                    namespace: &first.key.namespace,
                    labels: first.labels(),
                    facts: &first.shape.facts,
                    strategy: *strategy,
                    peer: &peer.resource,
                    home,
                };
                trip.ties().into_iter().next()
            };
            let ties: PeerTies = peers.iter().map(surest).collect();
            if ties.iter().any(Option::is_some) {
                found.extend(pods.iter().map(|pod| (pod.uid.clone(), ties.clone())));
            }
        }
        found
    }
}
