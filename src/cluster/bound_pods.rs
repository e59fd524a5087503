//! The home pods on one peer's virtual nodes: an index into the store of all home's pods.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::RwLock;
use tokio::sync::watch;

use super::{HomePods, PodEntry};
use crate::k8s::object::Key;
use crate::k8s::raw::Raw;
use crate::k8s::signal::Signal;
use crate::k8s::store::Change;
use crate::k8s::store::WHOLE_STORE;
use crate::model::pod::home::HomePod;

pub struct BoundPods {
    all: Arc<HomePods>,
    index: RwLock<Index>,
    /// Whether the pods of the nodes that the session began with are all here.
    is_listed: watch::Sender<bool>,
    pub changes: Signal<Change<HomePod>>,
}

#[derive(Default)]
struct Index {
    nodes: Vec<FollowedNode>,
    pods: BTreeMap<Key, Arc<HomePod>>,
    /// The pods of each group whose number of members is stated, by the group's namespace and name.
    groups: BTreeMap<Key, BTreeSet<Key>>,
}

/// A virtual node whose pods the index is to hold.
#[derive(Clone, PartialEq)]
pub struct FollowedNode {
    pub name: String,
    /// Whether someone else's node has this name. The pods on such a node are left out of the index.
    pub is_taken: bool,
}

fn group_of(key: &Key, pod: &HomePod) -> Option<Key> {
    pod.group.as_ref().map(|group| Key::new(&key.namespace, &group.name))
}

impl Index {
    fn includes(&self, pod: &HomePod) -> bool {
        self.nodes.iter().any(|node| !node.is_taken && node.name == *pod.node)
    }

    fn remove(&mut self, key: &Key) -> Option<Arc<HomePod>> {
        let old = self.pods.remove(key)?;
        if let Some(group) = group_of(key, &old)
            && let Some(members) = self.groups.get_mut(&group)
        {
            members.remove(key);
            if members.is_empty() {
                self.groups.remove(&group);
            }
        }
        Some(old)
    }

    fn insert(&mut self, key: &Key, pod: Arc<HomePod>) {
        if let Some(group) = group_of(key, &pod) {
            self.groups.entry(group).or_default().insert(key.clone());
        }
        self.pods.insert(key.clone(), pod);
    }
}

impl BoundPods {
    pub fn of(all: &Arc<HomePods>) -> Self {
        Self {
            all: all.clone(),
            index: RwLock::default(),
            is_listed: watch::Sender::new(false),
            changes: Signal::default(),
        }
    }

    /// The store whose changes must be passed to `follow`.
    pub fn source(&self) -> &HomePods {
        &self.all
    }

    /// Applies a change in the store of all pods to the index, if the pod is or was on one of this peer's nodes.
    pub fn follow(&self, change: &Change<PodEntry>) {
        let is_ours = |pod: &HomePod| self.index.read().includes(pod);
        if change.old_and_new().filter_map(|entry| entry.bound.as_deref()).any(is_ours) {
            self.refresh(&change.key, change.final_state.as_ref().and_then(|entry| entry.bound.clone()));
        }
    }

    /// Reads the pod from the store again, since two tasks may pass its changes on out of order. `final_state` is the
    /// pod as it was deleted, if the API server told that.
    fn refresh(&self, key: &Key, final_state: Option<Arc<HomePod>>) {
        let mut index = self.index.write();
        let new = self.all.store.get(key).and_then(|entry| entry.bound.clone()).filter(|pod| index.includes(pod));
        if index.pods.get(key).map(Arc::as_ptr) == new.as_ref().map(Arc::as_ptr) {
            return;
        }
        let old = index.remove(key);
        if let Some(new) = &new {
            index.insert(key, new.clone());
        }
        drop(index);
        let final_state = final_state.filter(|_| new.is_none());
        self.changes.emit(&Change { key: key.clone(), old, new, final_state });
    }

    /// Sets the peer's nodes, once the store is listed. Pods that join the index are announced on `changes`.
    /// Pods that leave it are not, since listeners would take them for deleted.
    pub fn set_nodes(&self, nodes: Vec<FollowedNode>) {
        let mut index = self.index.write();
        if index.nodes == nodes && *self.is_listed.borrow() {
            return;
        }
        index.nodes = nodes;
        let dropped: Vec<_> =
            index.pods.iter().filter(|(_, pod)| !index.includes(pod)).map(|(key, _)| key.clone()).collect();
        for key in dropped {
            index.remove(&key);
        }
        let added = self.all.store.select(|key, entry| {
            let pod = entry.bound.as_ref()?;
            (index.includes(pod) && !index.pods.contains_key(key)).then(|| (key.clone(), pod.clone()))
        });
        for (key, pod) in &added {
            index.insert(key, pod.clone());
        }
        drop(index);
        for (key, pod) in added {
            self.changes.emit(&Change { key, old: None, new: Some(pod), final_state: None });
        }
        self.is_listed.send_replace(true);
    }

    pub fn is_listed(&self) -> bool {
        *self.is_listed.borrow()
    }

    pub async fn listed(&self) {
        // The sender is ours, so it cannot have gone.
        self.is_listed.subscribe().wait_for(|is_listed| *is_listed).await.ok();
    }

    /// Whether `set_nodes` has named this node, so that all our pods on it are indexed. A taken node has none of ours.
    pub fn has_node(&self, name: &str) -> bool {
        self.index.read().nodes.iter().any(|node| node.name == name)
    }

    /// Takes in the server's answer to a write of ours, if there was one.
    pub fn note(&self, answer: impl Into<Option<Raw>>) {
        self.all.store.note(WHOLE_STORE, answer);
    }

    pub fn get(&self, key: &Key) -> Option<Arc<HomePod>> {
        self.index.read().pods.get(key).cloned()
    }

    /// Maps the pods, in key order. `pick` runs under the lock and must not use this index.
    pub fn select<R>(&self, mut pick: impl FnMut(&Key, &Arc<HomePod>) -> Option<R>) -> Vec<R> {
        self.index.read().pods.iter().filter_map(|(key, pod)| pick(key, pod)).collect()
    }

    /// `visitor` runs under the lock and must not use this index.
    pub fn visit(&self, mut visitor: impl FnMut(&Key, &HomePod)) {
        for (key, pod) in &self.index.read().pods {
            visitor(key, pod);
        }
    }

    pub fn values(&self) -> Vec<Arc<HomePod>> {
        self.index.read().pods.values().cloned().collect()
    }

    /// The pods of a namespace whose names start with `prefix`.
    pub fn under(&self, namespace: &str, prefix: &str) -> Vec<(Key, Arc<HomePod>)> {
        let index = self.index.read();
        let following = index.pods.range(Key::new(namespace, prefix)..);
        let found = following.take_while(|(key, _)| key.namespace == namespace && key.name.starts_with(prefix));
        found.map(|(key, pod)| (key.clone(), pod.clone())).collect()
    }

    pub fn any(&self, namespace: &str, test: impl Fn(&HomePod) -> bool) -> bool {
        let index = self.index.read();
        let following = index.pods.range(Key::new(namespace, "")..);
        following.take_while(|(key, _)| key.namespace == namespace).any(|(_, pod)| test(pod))
    }

    /// The pods of one namespace, or of all.
    pub fn entries(&self, namespace: Option<&str>) -> Vec<(Key, Arc<HomePod>)> {
        match namespace {
            Some(namespace) => self.under(namespace, ""),
            None => self.select(|key, pod| Some((key.clone(), pod.clone()))),
        }
    }

    /// The pods of this pod's group on this peer, itself included. Empty unless the group states how many members it
    /// has.
    pub fn group_members(&self, key: &Key, pod: &HomePod) -> Vec<(Key, Arc<HomePod>)> {
        let index = self.index.read();
        let members = group_of(key, pod).and_then(|group| index.groups.get(&group));
        members.into_iter().flatten().filter_map(|key| Some((key.clone(), index.pods.get(key)?.clone()))).collect()
    }
}
