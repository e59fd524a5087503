//! What placement sees of each peer that this process serves.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::RwLock;

use crate::cluster::{ForeignObjects, Peer, PeerNodes};
use crate::k8s::Store;
use crate::k8s::problems::Problems;
use crate::k8s::ttl_set::TtlSet;
use crate::namespaces::bindings::Bindings;
use crate::pods::plan::home::HomePod;

/// How long a virtual node gets no more pods of a controller whose pod it handed back.
const AVOIDANCE: Duration = Duration::from_mins(10);

/// The controllers whose pod a virtual node has lately handed back, each with that node.
pub struct HandBacks(TtlSet<(Box<str>, Box<str>)>);

impl Default for HandBacks {
    fn default() -> Self {
        Self(TtlSet::new(AVOIDANCE))
    }
}

impl HandBacks {
    pub fn note(&self, pod: &HomePod) {
        if let Some((_, controller)) = &pod.controller {
            self.0.note((controller.clone(), pod.node.clone()));
        }
    }

    pub(super) fn has(&self, pod: &HomePod, node: &str) -> bool {
        pod.controller.as_ref().is_some_and(|(_, controller)| self.0.has(&(controller.clone(), node.into())))
    }
}

pub struct PeerView {
    pub peer: Arc<Peer>,
    pub peer_problems: Arc<Problems>,
    pub peer_nodes: Arc<PeerNodes>,
    pub home_pods: Arc<Store<HomePod>>,
    pub foreign: Arc<ForeignObjects>,
    pub bindings: Arc<Bindings>,
    pub hand_backs: Arc<HandBacks>,
}

#[derive(Default)]
pub struct PeerViews(RwLock<BTreeMap<String, Weak<PeerView>>>);

impl PeerViews {
    /// Lets placement use the peer until this future is dropped.
    pub async fn register(self: Arc<Self>, view: PeerView) {
        let view = Arc::new(view);
        self.0.write().insert(view.peer.name.clone(), Arc::downgrade(&view));
        std::future::pending::<()>().await;
    }

    pub(super) fn all(&self) -> Vec<Arc<PeerView>> {
        let mut views = self.0.write();
        views.retain(|_, view| view.strong_count() > 0);
        views.values().filter_map(Weak::upgrade).collect()
    }
}
