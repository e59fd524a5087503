//! Reads the sizes of detected groups from the objects that state them.
//!
//! A group's *size* is its number of members. A group is *detected* when another tool's labels or annotations on the
//! pods define it, and its *parent* is the object that states the size. Most clusters lack those kinds, so none is
//! watched.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use kube::core::{ApiResource, GroupVersionKind};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::cluster::Home;
use crate::k8s::Cluster;
use crate::model::pod::info::PodInfo;
use crate::model::pod::membership::{Parent, Size};

/// How long a reading is used before the parent is read again.
const LIFE: Duration = Duration::from_secs(30);
/// A first read that fails is repeated sooner, since a parent that was applied along with its pods may yet appear.
const LIFE_OF_FAILURE: Duration = Duration::from_secs(2);
/// The deadline of one read. It is short, since the whole decision waits for these calls.
const TIMEOUT: Duration = Duration::from_secs(2);

struct Reading {
    /// `None` if the size could not be read.
    size: Option<u64>,
    expires: Instant,
}

#[derive(Default)]
pub(super) struct Sizes {
    known: Mutex<BTreeMap<Parent, Reading>>,
}

impl Sizes {
    /// The sizes of the groups that have waiting pods. A parent that cannot be read is left out.
    pub async fn of(&self, home: &Home, api: &Cluster, pods: &[Arc<PodInfo>]) -> BTreeMap<Parent, u64> {
        let members = pods.iter().filter(|pod| pod.is_waiting()).filter_map(|pod| pod.membership.as_ref());
        let mut wanted: BTreeSet<_> = members
            .filter_map(|member| if let Size::Of(parent) = &member.size { Some(parent) } else { None })
            .collect();
        wanted.retain(|parent| {
            home.offloading(&parent.key.namespace).is_some_and(|offloading| offloading.spec.groups.detect)
        });
        let mut known = std::mem::take(&mut *self.known.lock());
        known.retain(|parent, _| wanted.contains(parent));
        wanted.retain(|parent| known.get(parent).is_none_or(|reading| reading.expires < Instant::now()));
        let reads: Vec<_> = wanted.into_iter().map(|parent| async move { (parent, read(api, parent).await) }).collect();
        let mut reads = stream::iter(reads).buffer_unordered(super::commit::WRITERS);
        while let Some((parent, size)) = reads.next().await {
            let life = if size.is_some() || known.contains_key(parent) { LIFE } else { LIFE_OF_FAILURE };
            known.insert(parent.clone(), Reading { size, expires: Instant::now() + life });
        }
        let sizes = known.iter().filter_map(|(parent, reading)| Some((parent.clone(), reading.size?))).collect();
        *self.known.lock() = known;
        sizes
    }
}

async fn read(api: &Cluster, parent: &Parent) -> Option<u64> {
    let (group, version) = parent.api_version.split_once('/')?;
    let kind =
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, &parent.plural), &parent.plural);
    let objects = api.dynamic(&kind, Some(&parent.key.namespace));
    let answer = tokio::time::timeout(TIMEOUT, objects.get_raw(&parent.key.name)).await.ok()?;
    let object = answer.inspect_err(|error| error.count("")).ok()??;
    let (spec, _) = object.spec_and_status::<Value, IgnoredAny>().ok()?;
    Some(parent.size(&spec))
}
