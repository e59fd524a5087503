//! What makes a foreign pod join a queue of the peer's Kueue.
//!
//! A group's `together` is how many members placement sent at once, and its `cohort` is an ID that those members share.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::api::ForeignClusterSpec;
use crate::k8s::object::MetaExt;
use crate::model::pod::membership::{KUEUE_GROUP, KUEUE_SIZE};
use crate::model::pod::offer::PlacedGroup;

pub const KUEUE_PREFIX: &str = "kueue.x-k8s.io/";

/// Adds Kueue's labels and annotations, if the ForeignCluster names a queue. Kueue forbids changing them, so they are
/// not listed among the keys that we own, and later patches leave them out.
pub fn join(foreign: &mut Pod, group: Option<&PlacedGroup>, peer: &ForeignClusterSpec) {
    let Some(queue) = &peer.queue else { return };
    let labels = foreign.metadata.labels.get_or_insert_default();
    labels.insert("kueue.x-k8s.io/queue-name".to_owned(), queue.name.clone());
    // Kueue admits no member until all exist, so only those that are sent together form a group there. A ReplicaSet's
    // replacement would have no place in it.
    let runs_once = foreign.spec.as_ref().is_some_and(crate::model::pod::runs_once);
    if runs_once
        && let Some(group) = group.filter(|group| group.size.is_some() && group.together > 1)
        && let Some(cohort) = &group.cohort
    {
        labels.insert(KUEUE_GROUP.to_owned(), cohort.to_string());
        foreign.metadata.annotate(KUEUE_SIZE, group.together.to_string());
        foreign.metadata.annotate("kueue.x-k8s.io/retriable-in-group", "false");
    }
}

/// The metadata without Kueue's labels and annotations.
pub fn without_keys(metadata: &ObjectMeta) -> ObjectMeta {
    let mut metadata = metadata.clone();
    for map in metadata.labels.iter_mut().chain(&mut metadata.annotations) {
        map.retain(|key, _| !key.starts_with(KUEUE_PREFIX));
    }
    metadata
}
