//! The addresses under which each cluster's pods show in the other.
//!
//! Each gateway translates its own cluster's addresses, so that every address inside a tunnel is unique.
//!
//! A *link* is the tunnel between home and one peer, and a *gateway* is the pod at each end of it. The link's *layout*
//! gives each pod range of both clusters an *alias*: the range under which the other cluster sees it.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::api::foreign_cluster::{TunnelRange, TunnelSide, TunnelStatus};
use crate::k8s::names;

const MOST_PREFIXES: usize = 256;

/// A pod range, and the prefix of the same size that stands for it in the other cluster. The two may be equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    pub range: Ipv4Net,
    pub alias: Ipv4Net,
}

impl Alias {
    /// The address that stands for a real one, if the real one is in the range.
    fn translate(&self, address: Ipv4Addr) -> Option<Ipv4Addr> {
        self.range.contains(&address).then(|| self.alias.network() | (address & self.range.hostmask()))
    }

    fn reversed(&self) -> Self {
        Self { range: self.alias, alias: self.range }
    }

    /// Whether both prefixes have the same size, and neither has a host bit set.
    fn is_well_formed(&self) -> bool {
        self.range.prefix_len() == self.alias.prefix_len()
            && self.range == self.range.trunc()
            && self.alias == self.alias.trunc()
    }
}

/// How the cluster at one end of a link shows in the other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub ranges: Vec<Alias>,
    /// The address that stands for all of this cluster that is not a pod. Home's also leads to home's API.
    pub transit: Ipv4Addr,
}

impl End {
    /// The prefixes that the other cluster routes into the tunnel.
    pub fn prefixes(&self) -> Vec<Ipv4Net> {
        self.ranges.iter().map(|range| range.alias).chain([self.transit.into()]).collect()
    }

    /// The address that the other cluster uses for a pod of this one.
    pub fn translate(&self, address: Ipv4Addr) -> Option<Ipv4Addr> {
        self.ranges.iter().find_map(|range| range.translate(address))
    }

    /// The real address of the pod that the other cluster knows under this address.
    pub fn translate_back(&self, address: Ipv4Addr) -> Option<Ipv4Addr> {
        self.ranges.iter().find_map(|range| range.reversed().translate(address))
    }

    /// Whether any pod has another address in the other cluster than its own.
    pub fn is_aliased(&self) -> bool {
        self.ranges.iter().any(|range| range.range != range.alias)
    }

    fn to_status(&self) -> TunnelSide {
        let to_text =
            |Alias { range, alias }: &Alias| TunnelRange { range: range.to_string(), alias: alias.to_string() };
        TunnelSide { ranges: self.ranges.iter().map(to_text).collect(), transit: self.transit.to_string() }
    }

    fn from_status(status: &TunnelSide) -> Option<Self> {
        let mut ranges = Vec::new();
        for TunnelRange { range, alias } in &status.ranges {
            ranges.push(Alias { range: range.parse().ok()?, alias: alias.parse().ok()? });
        }
        Some(Self { ranges, transit: status.transit.parse().ok()? })
    }
}

/// The addresses of both ends of one link. The operator chooses them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub home: End,
    pub peer: End,
}

impl Layout {
    pub fn to_status(&self) -> TunnelStatus {
        TunnelStatus { home: self.home.to_status(), peer: self.peer.to_status() }
    }

    /// Returns `None` if someone has written something other than addresses into the status.
    pub fn from_status(status: &TunnelStatus) -> Option<Self> {
        Some(Self { home: End::from_status(&status.home)?, peer: End::from_status(&status.peer)? })
    }

    /// Why a peer's gateway does not accept this layout, if it does not. `claimable` has the prefixes that the peer's
    /// admin lets home's addresses show under.
    pub fn objection(&self, claimable: &[Ipv4Net]) -> Option<String> {
        let count = self.home.ranges.len() + self.peer.ranges.len();
        let is_well_formed = self.home.ranges.iter().chain(&self.peer.ranges).all(Alias::is_well_formed);
        if count > MOST_PREFIXES || !is_well_formed {
            return Some(format!("a layout has at most {MOST_PREFIXES} ranges, each with an alias of its own size"));
        }
        let is_claimable = |prefix: &Ipv4Net| claimable.iter().any(|allowed| allowed.contains(prefix));
        let forbidden = self.home.prefixes().into_iter().find(|prefix| !is_claimable(prefix))?;
        Some(format!("home may not claim {forbidden}; the invitation allows {}", names::enumerate(claimable)))
    }
}
