//! Claims of our StorageClass: a stand-in volume at home, and the real claim on the peer.
//!
//! The foreign claim is named after the volume, not the home claim, so that a new claim with an old
//! name never meets retained data. Its UID is kept on the volume, so that a lost one is never made again.

use serde_json::{Value, json};

use crate::api::condition::Cause;
use crate::api::{ForeignClusterSpec, StringMap, keys};
use crate::k8s::object::{PartialMetadata, annotation, label, name_of, text, uid_of};
use crate::ownership::plan::Owner;

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// Where a claim's data is, or will be.
#[derive(Debug, PartialEq)]
pub enum Site {
    Home,
    AnyPeer,
    Peer(String),
}

pub fn is_our_class(class: Option<&Value>) -> bool {
    class.is_some_and(|class| class["provisioner"] == keys::PROVISIONER)
}

pub fn site(class: Option<&Value>, volume: Option<&Value>) -> Site {
    match volume.map(|volume| label(volume, keys::PEER)) {
        Some(Some(peer)) => Site::Peer(peer.to_owned()),
        None if is_our_class(class) => Site::AnyPeer,
        _ => Site::Home,
    }
}

pub fn volume_name(claim: &Value) -> String {
    format!("pvc-{}", uid_of(claim))
}

pub fn volume(owner: &Owner, claim: &Value, class: &Value) -> Result<Value, Cause> {
    let spec = &claim["spec"];
    if let Some(field) = ["dataSource", "dataSourceRef", "selector", "volumeAttributesClassName"]
        .into_iter()
        .find(|field| !spec[field].is_null())
    {
        return Err(Cause::new(
            "ProvisioningFailed",
            format!("spec.{field} names something at home, so this claim cannot be provisioned on a peer. Remove it."),
        ));
    }
    let annotations = [("pv.kubernetes.io/provisioned-by".to_owned(), keys::PROVISIONER.to_owned())];
    Ok(json!({
        "metadata": owner.metadata(&volume_name(claim), uid_of(claim), StringMap::new(), annotations.into()),
        "spec": {
            "storageClassName": name_of(class),
            "persistentVolumeReclaimPolicy": class["reclaimPolicy"],
            "accessModes": spec["accessModes"],
            "volumeMode": spec["volumeMode"],
            "capacity": {"storage": spec["resources"]["requests"]["storage"]},
            "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": owner.namespace, "name": name_of(claim), "uid": uid_of(claim)},
            "csi": {"driver": "peer.spillway.dev", "volumeHandle": format!("{}/{}/{}", owner.peer, owner.foreign_namespace, volume_name(claim))},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": keys::PEER, "operator": "In", "values": [owner.peer]}]}]}},
        },
    }))
}

/// The foreign namespace that holds a volume's data.
pub fn foreign_namespace(volume: &Value) -> Option<String> {
    text(&volume["spec"]["csi"]["volumeHandle"]).split('/').nth(1).map(str::to_owned)
}

pub fn foreign_claim(owner: &Owner, volume: &Value, peer: &ForeignClusterSpec) -> Value {
    let spec = &volume["spec"];
    let annotations = [(keys::HOME_NAME.to_owned(), text(&spec["claimRef"]["name"]).to_owned())];
    json!({
        "metadata": owner.metadata(name_of(volume), uid_of(volume), StringMap::new(), annotations.into()),
        "spec": {
            "storageClassName": peer.classes.storage.get(text(&spec["storageClassName"])),
            "accessModes": spec["accessModes"],
            "volumeMode": spec["volumeMode"],
            "resources": {"requests": spec["capacity"]},
        },
    })
}

#[derive(Debug, PartialEq)]
pub enum Need {
    Nothing,
    CreateClaim,
    RecordClaim,
    DeleteClaim,
    DeleteVolume,
    Lost(Cause),
}

pub fn need(volume: &Value, foreign: Option<&PartialMetadata>) -> Need {
    let released = volume["status"]["phase"] == "Released";
    match (annotation(volume, keys::FOREIGN_CLAIM), foreign) {
        (_, None) if released && volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete" => Need::DeleteVolume,
        (_, Some(claim))
            if released && volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete" && !claim.deleting =>
        {
            Need::DeleteClaim
        }
        _ if released => Need::Nothing,
        (None, None) => Need::CreateClaim,
        (None, Some(_)) => Need::RecordClaim,
        (Some(uid), Some(claim)) if *claim.uid == *uid && !claim.deleting => Need::Nothing,
        (Some(_), _) => Need::Lost(Cause::new(
            "ForeignVolumeLost",
            format!(
                "The claim {0} that held this data on the peer is gone. Restore it there, or accept an empty volume; then run: kubectl annotate pv {0} {1}-",
                name_of(volume),
                keys::FOREIGN_CLAIM
            ),
        )),
    }
}

pub fn elsewhere(claim: &str, site: &Site) -> Cause {
    let place =
        if let Site::Peer(peer) = site { format!("on the peer {peer}") } else { "in the home cluster".to_owned() };
    Cause::new(
        "DataElsewhere",
        format!(
            "This pod cannot run here: the data of persistentVolumeClaim {claim} is {place}. A claim that is to live on a peer needs Spillway's StorageClass."
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::yaml;

    #[test]
    fn data_goes_only_when_released_under_delete_and_is_never_replaced() {
        for (phase, policy, recorded, foreign, expected) in [
            ("Bound", "Delete", None, None, "CreateClaim"),
            ("Bound", "Delete", None, Some("c"), "RecordClaim"),
            ("Bound", "Delete", Some("c"), Some("c"), "Nothing"),
            ("Bound", "Delete", Some("c"), None, "Lost"),
            ("Bound", "Delete", Some("c"), Some("other"), "Lost"),
            ("Released", "Retain", Some("c"), Some("c"), "Nothing"),
            ("Released", "Delete", Some("c"), Some("c"), "DeleteClaim"),
            ("Released", "Delete", Some("c"), None, "DeleteVolume"),
        ] {
            let volume = json!({"metadata": {"annotations": {keys::FOREIGN_CLAIM: recorded}}, "spec": {"persistentVolumeReclaimPolicy": policy}, "status": {"phase": phase}});
            let found = need(
                &volume,
                foreign.map(|uid| PartialMetadata { uid: uid.into(), ..PartialMetadata::default() }).as_ref(),
            );
            assert!(format!("{found:?}").starts_with(expected), "{phase} {policy} {recorded:?} {foreign:?}: {found:?}");
        }
    }

    #[test]
    fn a_bound_volume_decides_over_the_class() {
        let (ours, on_peer, at_home) =
            (yaml("provisioner: spillway.dev/peer"), yaml("metadata: {labels: {spillway.dev/peer: farm}}"), json!({}));
        assert_eq!(
            [site(Some(&ours), None), site(None, None), site(None, Some(&on_peer)), site(Some(&ours), Some(&at_home))],
            [Site::AnyPeer, Site::Home, Site::Peer("farm".into()), Site::Home]
        );
    }
}
