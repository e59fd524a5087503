//! Keeps the GroupPlacements. Placement goes on while one cannot be written, though its group then cannot be evicted.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::api::GroupPlacement;
use crate::api::group_placement::GroupStatus;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::k8s::store::WHOLE_STORE;
use crate::k8s::{Cluster, Error, Store};

/// The least time between two writes that change only words and counts, which on a busy cluster change all the time.
pub(super) const SPACING: Duration = Duration::from_secs(2);

impl Projection for GroupPlacement {
    fn read(object: &Raw) -> Result<Self, Unreadable> {
        object.parse_verbosely()
    }
}

#[derive(Default)]
pub(super) struct Placements {
    pub store: Store<GroupPlacement>,
    /// When each was last written.
    written: Mutex<HashMap<Key, Instant>>,
}

impl Placements {
    pub fn all(&self) -> BTreeMap<Key, Arc<GroupPlacement>> {
        self.written.lock().retain(|_, at| at.elapsed() < SPACING);
        self.store.entries(None).into_iter().filter(|(_, placement)| !placement.metadata.is_deleting()).collect()
    }

    /// Whether the write should be made now, and not be left to a later decision.
    pub fn is_due(&self, placement: &GroupPlacement) -> bool {
        let key = placement.metadata.key();
        let stored = self.store.get(&key);
        let old = stored.as_ref().and_then(|stored| stored.status.as_ref());
        let is_news = old.zip(placement.status.as_ref()).is_some_and(|(old, new)| !is_alike(old, new));
        is_news || !self.written.lock().contains_key(&key)
    }

    pub async fn write(&self, api: &Cluster, placement: &GroupPlacement) -> Result<(), Error> {
        self.written.lock().insert(placement.metadata.key(), Instant::now());
        let placements = api.namespaced::<GroupPlacement>(placement.metadata.namespace());
        let written = if placement.metadata.uid.is_some() {
            placements.replace(None, placement).await?
        } else {
            placements.create(placement).await?
        };
        self.store.note(WHOLE_STORE, written);
        Ok(())
    }

    pub async fn delete(&self, api: &Cluster, placement: &GroupPlacement) -> Result<(), Error> {
        self.written.lock().remove(&placement.metadata.key());
        let placements = api.namespaced::<GroupPlacement>(placement.metadata.namespace());
        placements.delete(placement.metadata.name(), placement.metadata.uid(), "its group is over").await.map(drop)
    }
}

fn is_alike(one: &GroupStatus, other: &GroupStatus) -> bool {
    one.state == other.state
        && one.site == other.site
        && one.reason == other.reason
        && one.degraded_since == other.degraded_since
}
