//! The change that sends a pod on its way, and the record of it that the pod keeps.
//!
//! An offer is a toleration for a virtual node's taint. Home's scheduler still does the binding, unless the pod has a
//! rule about something that exists only on the peer.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::api::keys;
use crate::k8s::object::MetaExt;

/// How long home's scheduler gets to take up an offer before the next node is tried.
pub const TIMEOUT: SignedDuration = SignedDuration::from_secs(15);
pub const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

/// Placement's decision for one pod, with all that a new leader must know to take over at any moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Offer {
    /// The pod's UID, since templates and backups copy annotations.
    pub pod: Box<str>,
    pub at: Timestamp,
    /// The virtual node, or none for home.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<Box<str>>,
    /// The real node on which room for the pod was counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<Box<str>>,
    /// The peer's scheduler would not choose that host by itself, so the foreign pod prefers it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub steer: bool,
    /// We bind the pod ourselves.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bind: bool,
    /// The pod's deletion cost is ours to keep current.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub owns_cost: bool,
    /// Placement found no reason to keep the pod at home, so the pod is taken back if such a reason appears.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub untied: bool,
    /// The pod chose the virtual node by its own toleration, so its successor would go nowhere else.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub manual: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<Box<PlacedGroup>>,
}

/// What an offer records of the pod's group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlacedGroup {
    pub name: String,
    /// How many members the group states. Without a size, they go to one cluster but need not all fit at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u32>,
    /// How many members were sent together. They wait for each other on the peer.
    pub together: u32,
    /// An ID that the members of the group's first placement share, and that members which come later lack.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cohort: Option<Box<str>>,
}

impl Offer {
    pub fn of(pod: &ObjectMeta) -> Option<Self> {
        let offer: Self = serde_json::from_str(pod.annotation(keys::OFFER)?).ok()?;
        (*offer.pod == *pod.uid()).then_some(offer)
    }

    /// Whether room is still reserved for the pod. An offer of a peer to a group's member never times out, since the
    /// member has nowhere else to go.
    pub fn stands(&self, now: Timestamp) -> bool {
        now.duration_since(self.at) < TIMEOUT || (self.group.is_some() && self.node.is_some())
    }
}
