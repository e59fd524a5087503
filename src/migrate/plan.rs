//! Which objects are in the first release's format, and what they become.

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::k8s::names::is_uuid;
use crate::k8s::object::{MetaExt, owner_reference};
use crate::model::node::home::owner_of;
use crate::model::node::partition;
use crate::namespaces::plan::lifecycle::Found;
use crate::nodes::plan as nodes;

/// The ForeignCluster that should own this node, if it is a virtual node that lacks its owner.
///
/// A kubelet can label its own node, so the name must agree with the label, and no real kubelet may report on the node.
pub fn missing_owner(node: &Node) -> Option<&str> {
    let peer = partition::peer_in_name(node.metadata.name())?;
    let is_owned = owner_of(node).is_some();
    let is_labelled = node.metadata.label(keys::PEER) == Some(peer);
    let info = node.status.as_ref().and_then(|status| status.node_info.as_ref());
    let runtime = info.map_or("", |info| &info.container_runtime_version);
    let has_real_kubelet = !runtime.is_empty() && !runtime.starts_with(nodes::RUNTIME);
    (!is_owned && is_labelled && !has_real_kubelet).then_some(peer)
}

pub fn with_owner(node: &Node, foreign_cluster: &ObjectMeta) -> Node {
    let mut owned = node.clone();
    let reference = owner_reference::<ForeignCluster>(foreign_cluster.name(), foreign_cluster.uid());
    owned.metadata.owner_references.get_or_insert_default().insert(0, reference);
    owned
}

/// The foreign name that home has recorded for this peer, if the record lacks a UID.
pub fn name_without_uid<'a>(offloading: &'a NamespaceOffloading, peer: &str) -> Option<&'a str> {
    let entry = offloading.peer_status(peer)?;
    if entry.foreign_namespace_uid.is_some() {
        return None;
    }
    entry.foreign_namespace.as_deref()
}

/// Whether the namespace that the peer shows under the recorded name may be taken for the recorded one.
///
/// Home chose the name, so a peer that lies gets only what home would send to that name in any case.
pub fn may_record(found: &Found, is_recorded_for_another: bool) -> bool {
    let is_ours = found.has_our_tenant && (found.has_our_labels || found.is_unmarked);
    is_ours && !found.deleting && !is_recorded_for_another && is_uuid(&found.uid)
}

pub fn with_uid(offloading: &NamespaceOffloading, peer: &str, uid: &str) -> NamespaceOffloading {
    let mut completed = offloading.clone();
    for entry in &mut completed.status.get_or_insert_default().peers {
        if entry.name == peer {
            entry.foreign_namespace_uid = Some(uid.to_owned());
        }
    }
    completed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;

    const UID: &str = "0b9d1c52-7a0e-4c57-9d3f-2f6e8a1b4c70";

    #[test]
    fn a_node_is_adopted_once_by_its_name_but_never_by_a_label_alone() {
        let labelled = "labels: {spillway.dev/peer: farm}";
        for (name, metadata, runtime, is_adopted) in [
            ("spillway-farm", labelled, "", true),
            ("spillway-farm.gpu", labelled, "spillway://0.1.0", true),
            ("spillway-farm.gpu", labelled, "containerd://2", false),
            ("spillway-farm", "labels: {}", "", false),
            ("spillway-farmer", labelled, "", false),
            ("worker", labelled, "spillway://0.1.0", false),
        ] {
            let node = typed(&format!(
                "{{metadata: {{name: {name}, {metadata}}}, status: {{nodeInfo: {{containerRuntimeVersion: '{runtime}'}}}}}}"
            ));
            assert_eq!(missing_owner(&node), is_adopted.then_some("farm"), "{node:?}");
            if is_adopted {
                let adopted = with_owner(&node, &typed("{name: farm, uid: u}"));
                assert_eq!(crate::model::node::home::owner_of(&adopted), Some("farm"));
                assert_eq!(missing_owner(&adopted), None);
            }
        }
    }

    #[test]
    fn a_uid_is_recorded_only_if_the_labels_agree() {
        let ours =
            Found { uid: UID.into(), deleting: false, has_our_labels: true, has_our_tenant: true, is_unmarked: false };
        for (found, expected) in [
            (ours.clone(), true),
            (Found { has_our_labels: false, is_unmarked: true, ..ours.clone() }, true),
            (Found { has_our_labels: false, ..ours.clone() }, false),
            (Found { has_our_tenant: false, ..ours.clone() }, false),
            (Found { deleting: true, ..ours.clone() }, false),
            (Found { uid: "0;echo".into(), ..ours.clone() }, false),
        ] {
            assert_eq!(may_record(&found, false), expected, "{found:?}");
            assert!(!may_record(&found, true), "{found:?}");
        }
    }

    #[test]
    fn only_this_peers_record_is_completed_and_only_once() {
        let offloading = |uid: &str| {
            typed::<NamespaceOffloading>(&format!(
                "{{metadata: {{}}, spec: {{}}, status: {{peers: [
                    {{name: farm, foreignNamespace: shop-2, ready: true, reason: Ready{uid}}},
                    {{name: cloud, foreignNamespace: shop, ready: true, reason: Ready}},
                    {{name: edge, ready: false, reason: NamespaceTaken}}]}}}}"
            ))
        };
        let old = offloading("");
        assert_eq!(name_without_uid(&old, "farm"), Some("shop-2"));
        assert_eq!(name_without_uid(&old, "edge"), None);
        let completed = with_uid(&old, "farm", UID);
        assert_eq!(completed, offloading(&format!(", foreignNamespaceUID: {UID}")));
        assert_eq!(name_without_uid(&completed, "farm"), None);
    }
}
