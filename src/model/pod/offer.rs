//! The change that sends a pod on its way, and the record of it that the pod keeps.
//!
//! An offer is a toleration for a virtual node's taint. Home's scheduler binds a stateless replica. Any other pod first
//! gets an offer with a reservation and no toleration, and the toleration once the peer holds it.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::reservation::Reservation;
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
    /// We bind the pod ourselves, unless home's scheduler does so first.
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
    /// The pod came with a node selector for its peer, so its successor will have one too.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub selects_peer: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<Box<PlacedGroup>>,
    /// Without one, the pod is bound first and its foreign pod is made afterwards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<Box<Reservation>>,
}

/// What an offer records of the pod's group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlacedGroup {
    pub name: String,
    /// The name of its GroupPlacement.
    pub placement: String,
    /// The UID of the first member of this run of the group.
    pub run: Box<str>,
}

impl Offer {
    pub fn of(pod: &ObjectMeta) -> Option<Self> {
        let offer: Self = serde_json::from_str(pod.annotation(keys::OFFER)?).ok()?;
        // Whoever may edit the pod can write anything here.
        let is_sound = offer.node.is_some() || (!offer.bind && offer.reservation.is_none());
        (*offer.pod == *pod.uid() && is_sound).then_some(offer)
    }

    /// Whether room is still kept for the pod. A reservation stands until placement withdraws it.
    pub fn stands(&self, now: Timestamp) -> bool {
        now.duration_since(self.at) < TIMEOUT || self.reservation.is_some()
    }
}
