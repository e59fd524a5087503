//! What makes a foreign pod join a queue of the peer's Kueue.

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;

use crate::api::ForeignClusterSpec;
use crate::k8s::names;
use crate::k8s::object::MetaExt;
use crate::model::pod::membership::{KUEUE_GROUP, KUEUE_SIZE};
use crate::model::pod::reservation::Reservation;
use crate::model::pod::{containers, runs_once};

pub const KUEUE_PREFIX: &str = "kueue.x-k8s.io/";
const ROLE: &str = "kueue.x-k8s.io/role-hash";

/// Adds Kueue's labels and annotations, if the ForeignCluster names a queue. Kueue forbids changing them, so they are
/// not listed among the keys that we own, and later patches leave them out.
pub fn join(foreign: &mut Pod, reservation: Option<&Reservation>, peer: &ForeignClusterSpec) {
    let Some(queue) = &peer.queue else { return };
    let labels = foreign.metadata.labels.get_or_insert_default();
    labels.insert("kueue.x-k8s.io/queue-name".to_owned(), queue.name.clone());
    // Kueue admits no member until all exist, so only the pods of one reservation form a group there. A ReplicaSet's
    // replacement would have no place in it.
    if let Some(spec) = foreign.spec.as_ref().filter(|spec| runs_once(spec))
        && let Some(reservation) = reservation.filter(|reservation| reservation.size > 1)
    {
        labels.insert(KUEUE_GROUP.to_owned(), reservation.id.to_string());
        foreign.metadata.annotate(KUEUE_SIZE, reservation.size.to_string());
        foreign.metadata.annotate("kueue.x-k8s.io/retriable-in-group", "false");
        foreign.metadata.annotate(ROLE, role(spec));
    }
}

/// A digest that is equal for pods with equal requests and constraints. Kueue allows few roles in a group, and its own
/// digest would differ with the names of each pod's resource claims.
fn role(spec: &PodSpec) -> String {
    let of_containers: Vec<_> = containers(spec)
        .map(|container| json!([container.resources, container.ports, container.restart_policy]))
        .collect();
    names::digest(&json!([
        of_containers,
        spec.containers.len(),
        spec.resources,
        spec.node_selector,
        spec.affinity,
        spec.tolerations,
        spec.topology_spread_constraints,
        spec.runtime_class_name,
        spec.priority_class_name,
    ]))
}

/// The metadata without Kueue's labels and annotations.
pub fn without_keys(metadata: &ObjectMeta) -> ObjectMeta {
    let mut metadata = metadata.clone();
    for map in metadata.labels.iter_mut().chain(&mut metadata.annotations) {
        map.retain(|key, _| !key.starts_with(KUEUE_PREFIX));
    }
    metadata
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::keys;
    use crate::pods::plan::spec::tests::translated;

    fn member(size: u32, host: &str, restart_policy: &str, cpu: &str) -> Pod {
        let reservation = json!({"id": "a1", "size": size});
        let offer =
            json!({"pod": "h", "node": "spillway-farm", "host": host, "steer": true, "reservation": reservation});
        let container = json!({"name": "main", "env": [{"name": host}], "resources": {"requests": {"cpu": cpu}}});
        let pod = json!({
            "metadata": {"name": host, "annotations": {keys::OFFER: offer.to_string()}},
            "spec": {"restartPolicy": restart_policy, "containers": [container]},
        });
        translated(&pod.to_string(), "queue: {name: guests}").pod
    }

    #[test]
    fn a_reservation_is_a_pod_group_whose_like_members_share_a_role() {
        let first = member(9, "one", "Never", "1");
        assert_eq!((first.metadata.label(KUEUE_GROUP), first.metadata.annotation(KUEUE_SIZE)), (Some("a1"), Some("9")));
        assert_eq!(first.spec.as_ref().unwrap().affinity, None);
        assert_eq!(first.metadata.annotation(ROLE), member(9, "two", "Never", "1").metadata.annotation(ROLE));
        assert_ne!(first.metadata.annotation(ROLE), member(9, "one", "Never", "2").metadata.annotation(ROLE));
        for alone in [member(1, "one", "Never", "1"), member(9, "one", "Always", "1")] {
            assert_eq!(alone.metadata.label(KUEUE_GROUP), None);
        }
    }
}
