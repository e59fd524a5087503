//! The states of a home namespace on a peer, and what each allows.

use super::Eligibility;
use crate::api::condition::Cause;

/// How a home namespace stands on one peer.
#[derive(Clone, Debug, PartialEq)]
pub enum State {
    /// There may be objects on the peer that we cannot see. A cause is given if that will not end soon by itself.
    Syncing(Option<Cause>),
    Active,
    /// Home's own objects cannot be read, so nothing is created and nothing is taken away.
    Paused(Cause),
    /// Home no longer wants the namespace there, but still has pods in it.
    Draining(Cause),
    /// Home no longer wants the namespace there, and has no pods in it or no record of it.
    Orphaned(Cause),
    /// There is no foreign namespace, for this reason.
    Lost(Cause),
}

impl State {
    /// Whether there is a foreign namespace, and its watches have listed.
    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Syncing(_) | Self::Lost(_))
    }

    pub fn may_create(&self) -> bool {
        *self == Self::Active
    }

    /// Whether what live pods use may be kept current.
    pub fn may_update(&self) -> bool {
        matches!(self, Self::Active | Self::Paused(_) | Self::Draining(_))
    }

    /// Why no new pod can start.
    pub fn why_inactive(&self) -> Option<&Cause> {
        match self {
            Self::Active => None,
            Self::Syncing(why) => why.as_ref(),
            Self::Paused(why) | Self::Draining(why) | Self::Orphaned(why) | Self::Lost(why) => Some(why),
        }
    }

    /// The state, narrowed by the present eligibility.
    /// A peer can stall the next decision, so what home has withdrawn since the last one counts at once.
    pub fn within(self, eligibility: &Eligibility) -> Self {
        match (self, eligibility) {
            (Self::Active | Self::Paused(_), Eligibility::Refused(why)) => Self::Draining(why.clone()),
            (Self::Active, Eligibility::Unknown(why)) => Self::Paused(why.clone()),
            (state, _) => state,
        }
    }
}
