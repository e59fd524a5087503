//! Reads the parents of detected groups.
//!
//! A group is *detected* when another tool's labels or annotations on the pods define it, and its *parent* is the object
//! that states its size. Most clusters lack those kinds, so none is watched.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use kube::core::{ApiResource, GroupVersionKind};
use parking_lot::Mutex;

use crate::k8s::Cluster;
use crate::model::pod::membership::Parent;
use crate::model::workload::Workload;

/// A parent that could not be read, or was not found, is tried again after this long.
pub(super) const RETRY: Duration = Duration::from_secs(2);
/// The deadline of one read. It is short, since the whole decision waits for these calls.
const TIMEOUT: Duration = Duration::from_secs(2);
const READERS: usize = 8;

enum Outcome {
    Found(Box<Workload>),
    NotFound,
    Failed,
}

/// What the last attempt to read a parent has left.
struct Reading {
    workload: Option<Arc<Workload>>,
    has_failed: bool,
    at: Instant,
}

impl Reading {
    /// An equal workload keeps its `Arc`, so that callers can tell by the pointer that nothing has changed.
    fn new(earlier: Option<Arc<Workload>>, outcome: Outcome, at: Instant) -> Self {
        let has_failed = matches!(outcome, Outcome::Failed);
        let workload = match outcome {
            Outcome::Found(found) if earlier.as_deref() == Some(&*found) => earlier,
            Outcome::Found(found) => Some(found.into()),
            Outcome::NotFound => None,
            Outcome::Failed => earlier,
        };
        Self { workload, has_failed, at }
    }

    fn is_due(&self, greatest_age: Duration, now: Instant) -> bool {
        let life = match &self.workload {
            _ if self.has_failed => RETRY,
            // A parent that was applied along with its pods may yet appear.
            None => greatest_age.min(RETRY),
            Some(_) => greatest_age,
        };
        now.duration_since(self.at) >= life
    }
}

#[derive(Default)]
pub(super) struct Workloads {
    known: Mutex<BTreeMap<Parent, Reading>>,
}

impl Workloads {
    /// `wanted` has the greatest age that each parent's reading may have, and other parents are forgotten. A parent that
    /// cannot be read keeps its earlier reading. One that has none, or does not exist, is left out.
    pub async fn read(&self, api: &Cluster, wanted: BTreeMap<Parent, Duration>) -> BTreeMap<Parent, Arc<Workload>> {
        let due = self.due(wanted);
        let reads: Vec<_> = due.iter().map(|parent| self.refresh(api, parent)).collect();
        stream::iter(reads).buffer_unordered(READERS).collect::<()>().await;
        let known = self.known.lock();
        known.iter().filter_map(|(parent, reading)| Some((parent.clone(), reading.workload.clone()?))).collect()
    }

    /// Forgets the parents that are not wanted, and gives those that must be read.
    fn due(&self, mut wanted: BTreeMap<Parent, Duration>) -> Vec<Parent> {
        let now = Instant::now();
        let mut known = self.known.lock();
        known.retain(|parent, _| wanted.contains_key(parent));
        wanted.retain(|parent, age| known.get(parent).is_none_or(|reading| reading.is_due(*age, now)));
        wanted.into_keys().collect()
    }

    async fn refresh(&self, api: &Cluster, parent: &Parent) {
        let outcome = tokio::time::timeout(TIMEOUT, get(api, parent)).await.unwrap_or(Outcome::Failed);
        let mut known = self.known.lock();
        let earlier = known.remove(parent).and_then(|reading| reading.workload);
        known.insert(parent.clone(), Reading::new(earlier, outcome, Instant::now()));
    }
}

async fn get(api: &Cluster, parent: &Parent) -> Outcome {
    for api_version in parent.api_versions() {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let kind = GroupVersionKind::gvk(group, version, &parent.plural);
        let objects =
            api.dynamic(&ApiResource::from_gvk_with_plural(&kind, &parent.plural), Some(&parent.key.namespace));
        match objects.get_raw(parent.object_name()).await {
            Ok(Some(object)) => {
                return Workload::read(parent, &object).map(Box::new).map_or(Outcome::Failed, Outcome::Found);
            }
            Ok(None) => {}
            Err(error) => {
                error.count("");
                return Outcome::Failed;
            }
        }
    }
    Outcome::NotFound
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::raw;
    use crate::k8s::object::Key;

    fn parent(name: &str) -> Parent {
        Parent { api_version: "batch/v1".to_owned(), plural: "jobs".to_owned(), key: Key::new("shop", name) }
    }

    fn found(pods: u32) -> Outcome {
        let job =
            raw(&format!("{{apiVersion: batch/v1, kind: Job, metadata: {{name: j}}, spec: {{parallelism: {pods}}}}}"));
        Outcome::Found(Box::new(Workload::read(&parent("j"), &job).unwrap()))
    }

    #[test]
    fn a_reading_lasts_until_the_parent_changes_or_goes() {
        let now = Instant::now();
        let first = Reading::new(None, found(4), now).workload.unwrap();
        let after = |outcome| Reading::new(Some(first.clone()), outcome, now).workload;
        assert!(Arc::ptr_eq(&after(found(4)).unwrap(), &first));
        assert!(Arc::ptr_eq(&after(Outcome::Failed).unwrap(), &first));
        assert_eq!(after(found(5)).unwrap().size(), 5);
        assert_eq!(after(Outcome::NotFound), None);
    }

    #[test]
    fn a_parent_is_read_again_by_its_age_or_soon_after_a_failure() {
        let start = Instant::now();
        for (outcome, greatest_age, due_after) in
            [(found(4), 30, 30), (Outcome::Failed, 30, 2), (Outcome::Failed, 1, 2), (Outcome::NotFound, 30, 2)]
        {
            let reading = Reading::new(None, outcome, start);
            let is_due =
                |&second: &u64| reading.is_due(Duration::from_secs(greatest_age), start + Duration::from_secs(second));
            assert_eq!((0..60).find(is_due), Some(due_after));
        }
    }

    #[test]
    fn a_parent_that_is_not_wanted_is_forgotten() {
        let workloads = Workloads::default();
        for name in ["kept", "gone"] {
            workloads.known.lock().insert(parent(name), Reading::new(None, found(4), Instant::now()));
        }
        let wanted = ["kept", "new"].map(|name| (parent(name), Duration::MAX));
        assert_eq!(workloads.due(wanted.into()), [parent("new")]);
        assert!(workloads.known.lock().keys().eq([&parent("kept")]));
    }
}
