//! Follows a ForeignCluster's spec: publishes each generation, and watches the home pods of each virtual node.

use std::collections::HashMap;
use std::sync::Arc;

use futures::FutureExt;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use crate::api::ForeignCluster;
use crate::cluster::{Config, Home, Peer};
use crate::k8s::informer::Informers;
use crate::k8s::object::MetaExt;
use crate::k8s::{Handlers, Store};
use crate::nodes::plan::partition;
use crate::pods::plan::home::HomePod;
use crate::reflection::plan::PeerSettings;

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_informers: Informers,
    /// Scoped by virtual node. It counts as listed once the nodes that the session began with are.
    pub home_pods: Arc<Store<HomePod>>,
}

pub fn first_config(home: &Home, resource: Arc<ForeignCluster>) -> Config {
    let existing = home.nodes_of(resource.metadata.name()).into_iter().map(|(name, _)| name);
    Config {
        nodes: partition::virtual_nodes(&resource, existing),
        translation_generation: resource.metadata.generation,
        resource,
    }
}

impl Context {
    pub async fn run(self) {
        let Self { home, peer, home_pods, .. } = &self;
        let (changed, [own, of_nodes, of_pods]) = (Arc::new(Notify::new()), [peer, peer, peer].map(Arc::clone));
        let _handlers = Handlers::of(&changed)
            .on(&home.foreign_clusters.changes, move |changed, change| {
                if change.key.name == own.name {
                    changed.notify_one();
                }
            })
            .on(&home.nodes.changes, move |changed, change| {
                if partition::peer_of(&change.key.name) == Some(&of_nodes.name) {
                    changed.notify_one();
                }
            })
            .on(&home_pods.changes, move |changed, change| {
                if change.new.is_none() && of_pods.config().nodes.iter().any(|node| node.retired) {
                    changed.notify_one();
                }
            });
        let (mut watches, mut whole) = (HashMap::new(), None);
        loop {
            // A node is in the config before its pods are in the store, or they would count as those of a retired one.
            self.publish();
            let config = peer.config();
            let wanted: Vec<_> = config
                .nodes
                .iter()
                .map(|node| (node.name.clone(), home.is_name_taken(&peer.name, &node.name)))
                .collect();
            let ended: Vec<(_, AbortOnDropHandle<()>)> =
                watches.extract_if(|watch, _| !wanted.contains(watch)).collect();
            for (_, task) in ended {
                task.abort();
                task.await.ok();
            }
            for watch in wanted {
                watches.entry(watch.clone()).or_insert_with(|| self.watch_pods(watch, changed.clone()));
            }
            if config.nodes.iter().all(|node| home_pods.is_listed(&node.name)) {
                whole.get_or_insert_with(|| home_pods.declare_listed(""));
            }
            changed.notified().await;
        }
    }

    fn publish(&self) {
        let Self { home, peer, home_pods, .. } = self;
        let (old, resource) = (peer.config(), peer.latest());
        // A node that the spec no longer asks for stays until its Node and its pods are gone.
        let may_have_pods =
            |node: &&str| !home_pods.is_listed(node) || home_pods.values().iter().any(|pod| *pod.node == **node);
        let asked = partition::virtual_nodes(&resource, []);
        let dropped =
            old.nodes.iter().map(|node| node.name.as_str()).filter(|name| asked.iter().all(|node| node.name != *name));
        let existing = home.nodes_of(&peer.name).into_iter().map(|(name, _)| name);
        let nodes =
            partition::virtual_nodes(&resource, existing.chain(dropped.filter(may_have_pods).map(str::to_owned)));
        if nodes != old.nodes || resource.metadata.generation != old.generation() {
            let translates_alike = PeerSettings::of(old.spec()) == PeerSettings::of(&resource.spec);
            let translation_generation =
                if translates_alike { old.translation_generation } else { resource.metadata.generation };
            peer.config.send_replace(Arc::new(Config { resource, nodes, translation_generation }));
            peer.resync.emit(&None);
        }
    }

    fn watch_pods(&self, (node, is_taken): (String, bool), listed: Arc<Notify>) -> AbortOnDropHandle<()> {
        let (informer, pods) = (self.home_informers.of::<Pod>(), self.home_pods.clone());
        let watch = async move {
            let announce = pods.listed(&node).map(|()| listed.notify_one());
            if is_taken {
                // The pods of someone else's node are none of our business.
                let _empty = pods.declare_listed(&node);
                tokio::join!(announce, std::future::pending::<()>());
            } else {
                tokio::join!(announce, informer.fields(&format!("spec.nodeName={node}")).scope(&node).fill(&pods));
            }
        };
        AbortOnDropHandle::new(tokio::spawn(watch.in_current_span()))
    }
}
