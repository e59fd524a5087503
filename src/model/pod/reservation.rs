//! A reservation asks a peer for room before home binds any pod, and the peer's answer says how far each pod has come.
//!
//! While a home pod is reserved and unbound, its foreign pod is *held*: the peer admits and schedules it, but its
//! containers cannot start, since they read a ConfigMap that does not exist yet. A *stand-in* is a held pod that has no
//! home pod, and keeps room for a member that is still to come.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::keys;

/// The start of the name and of the UID of a stand-in. No API server gives out such a UID.
pub const STAND_IN_PREFIX: &str = "spillway-stand-in-";

/// The part of an offer that is the same for all pods that are to start together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Reservation {
    /// Hexadecimal digits, which differ for each attempt.
    pub id: Box<str>,
    /// How many pods are to start together, without stand-ins. A queue on the peer must know that in advance.
    pub size: u32,
    /// Pods of lower priority have to leave before these fit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub preempts: bool,
    /// Those pods have left.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_preempted: bool,
    /// Every pod was held on a node, and home now binds them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_committed: bool,
}

impl Reservation {
    /// The name of the ConfigMap whose creation releases the reservation's pods.
    pub fn hold(&self) -> String {
        format!("{}{}", keys::HOLD_PREFIX, self.id)
    }
}

/// What a peer has made of one reserved pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// The ID of the reservation that this answers.
    pub reservation: Box<str>,
    pub progress: Progress,
    /// The peer's words, or what the pod waits for. This may be empty.
    pub message: String,
    /// When we first saw this progress, by our own clock.
    pub since: Timestamp,
    pub outlook: Outlook,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// The foreign pod is yet to be created, or the peer's scheduler has yet to look at it.
    Asked,
    /// The peer's queue has yet to admit the pod.
    Queued,
    /// No node has room, a node's kubelet has rejected the pod, or the namespace's limits leave too little.
    NoRoom,
    OverQuota,
    /// The peer refuses the pod, or something that it needs, for another reason than room.
    Refused,
    /// The pod is on a node, which is pulling its images and mounting its volumes.
    Starting,
    CannotPull,
    /// The pod is held on a node, but its first init container keeps the kubelet from trying the other images.
    HasUntriedImages,
    /// The pod is on a node, and lacks only its release.
    Held,
}

/// What the peer's Events say about a pod that is not running yet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Outlook {
    #[default]
    Unknown,
    /// An autoscaler is adding a node for the pod, or a kubelet is pulling its image.
    UnderWay,
    /// The peer's autoscaler will add no node for the pod.
    NoNewNode,
}
