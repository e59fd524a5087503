//! How each home namespace stands on the peer. Features act on a namespace only through its open link.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::RwLock;

use crate::api::condition::Finding;
use crate::api::offloading::Reflection;
use crate::plan::metadata::Owner;

/// A foreign namespace whose caches are full.
#[derive(Debug, PartialEq)]
pub struct Link {
    pub owner: Owner,
    pub reflection: Reflection,
    pub outage_tolerance: Option<i32>,
    /// Why the namespace is being emptied, if it is.
    pub closing: Option<Finding>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    /// There may be objects on the peer that we cannot see yet.
    Unknown(Option<Finding>),
    /// There is no foreign namespace, for this reason.
    Absent(Finding),
    Open(Arc<Link>),
}

#[derive(Default)]
pub struct Links {
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    reaches: BTreeMap<String, Reach>,
    /// What keeps each closing link open.
    blockers: HashMap<String, Finding>,
    /// Every foreign namespace of ours has an entry.
    complete: bool,
}

impl Links {
    /// `None` if the namespace has nothing on the peer and has not been asked for.
    pub fn reach(&self, namespace: &str) -> Option<Reach> {
        let state = self.state.read();
        state.reaches.get(namespace).cloned().or((!state.complete).then_some(Reach::Unknown(None)))
    }

    pub fn open(&self, namespace: &str) -> Option<Arc<Link>> {
        if let Some(Reach::Open(link)) = self.state.read().reaches.get(namespace) { Some(link.clone()) } else { None }
    }

    pub fn all_open(&self) -> Vec<Arc<Link>> {
        self.state
            .read()
            .reaches
            .values()
            .filter_map(|reach| if let Reach::Open(link) = reach { Some(link.clone()) } else { None })
            .collect()
    }

    /// Tells whether that changed anything.
    pub fn set(&self, namespace: &str, reach: Option<Reach>) -> bool {
        let State { reaches, blockers, .. } = &mut *self.state.write();
        if !matches!(reach, Some(Reach::Open(_))) {
            blockers.remove(namespace);
        }
        let old = match &reach {
            Some(reach) => reaches.insert(namespace.to_owned(), reach.clone()),
            None => reaches.remove(namespace),
        };
        old != reach
    }

    pub fn set_blocker(&self, namespace: &str, blocker: Finding) {
        self.state.write().blockers.insert(namespace.to_owned(), blocker);
    }

    pub fn is_complete(&self) -> bool {
        self.state.read().complete
    }

    pub fn mark_complete(&self) {
        self.state.write().complete = true;
    }

    /// The namespaces that still have something on the peer, and what keeps it there.
    pub fn remaining(&self) -> Vec<(String, Option<Finding>)> {
        let state = self.state.read();
        let standing = state.reaches.iter().filter_map(|(namespace, reach)| match reach {
            Reach::Absent(_) => None,
            Reach::Unknown(why) => Some((namespace.clone(), why.clone())),
            Reach::Open(_) => Some((namespace.clone(), state.blockers.get(namespace).cloned())),
        });
        standing.collect()
    }
}
