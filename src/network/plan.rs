//! Which pod addresses may be published on the other side.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::api::condition::{Cause, ConditionStatus};
use crate::api::foreign_cluster::{Network, NetworkMode};
use crate::api::reason::Reason;
use crate::k8s::names::enumerate;
use crate::tunnel::plan::{Alias, Layout, Side};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Addressing {
    published: bool,
    pub home_ranges: Vec<IpNet>,
    /// Set only where a person stated them: many CNIs ignore the nodes' podCIDRs.
    foreign_bounds: Vec<IpNet>,
    /// Under a tunnel, also while it is down.
    pub layout: Option<Layout>,
}

pub fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(&other.network()) || other.contains(&one.network())
}

pub fn stated(ranges: &[String]) -> Vec<IpNet> {
    ranges.iter().filter_map(|range| range.parse().ok()).collect()
}

/// The ranges that a person stated, or else the discovered ones.
pub fn ranges(given: &[String], discovered: &[IpNet]) -> Vec<IpNet> {
    IpNet::aggregate(&if given.is_empty() { discovered.to_vec() } else { stated(given) })
}

/// For every mode but Tunnel.
pub fn decide(
    network: &Network,
    home_discovered: &[IpNet],
    foreign_discovered: &[IpNet],
) -> (Addressing, ConditionStatus) {
    let (home, foreign) =
        (ranges(&network.home_pod_ranges, home_discovered), ranges(&network.foreign_pod_ranges, foreign_discovered));
    let clashes: Vec<_> = foreign.iter().filter(|theirs| home.iter().any(|ours| overlap(ours, theirs))).collect();
    let condition_status = match network.mode {
        NetworkMode::None | NetworkMode::Tunnel => {
            Ok(Cause::new(Reason::None, "No pod address is published across the clusters."))
        }
        NetworkMode::Direct if !clashes.is_empty() => Err(Cause::new(
            Reason::RangesOverlap,
            format!(
                "The peer's pod ranges {} overlap home's, so no pod address is published across. If the nodes' podCIDRs are not what pods use, \
                 set spec.network.homePodRanges and foreignPodRanges; otherwise run `spillway peer` with --network tunnel or --network none.",
                enumerate(&clashes)
            ),
        )),
        NetworkMode::Direct if home.is_empty() || foreign.is_empty() => Ok(Cause::new(
            Reason::RangesUnknown,
            "Pod addresses are published, but could not be checked for overlap: nodes have no podCIDR. Set spec.network.homePodRanges and foreignPodRanges.",
        )),
        NetworkMode::Direct => {
            Ok(Cause::new(Reason::Direct, "Pod addresses are published unchanged; the ranges do not overlap."))
        }
    };
    let published = network.mode == NetworkMode::Direct && condition_status.is_ok();
    (
        Addressing { published, home_ranges: home, foreign_bounds: stated(&network.foreign_pod_ranges), layout: None },
        condition_status,
    )
}

fn across(side: &Side, address: IpAddr) -> Option<IpAddr> {
    if let IpAddr::V4(address) = address { side.translate(address).map(IpAddr::V4) } else { None }
}

fn back(side: &Side, address: IpAddr) -> Option<IpAddr> {
    let ranges = side.ranges.iter().map(|alias| Alias { range: alias.alias, alias: alias.range }).collect();
    across(&Side { ranges, ..*side }, address)
}

impl Addressing {
    pub fn through_tunnel(home_ranges: Vec<ipnet::Ipv4Net>, layout: Option<Layout>, is_up: bool) -> Self {
        Self {
            published: is_up && layout.is_some(),
            home_ranges: home_ranges.into_iter().map(IpNet::V4).collect(),
            foreign_bounds: Vec::new(),
            layout,
        }
    }

    /// Whether a foreign pod has another address at home than the one that it knows itself by.
    pub fn renames_foreign_pods(&self) -> bool {
        self.layout.as_ref().is_some_and(|layout| layout.peer.is_aliased())
    }

    /// Whether a home pod's address means that pod on the peer too.
    pub fn keeps_addresses(&self) -> bool {
        self.layout.as_ref().map_or(self.published, |layout| !layout.home.is_aliased())
    }

    /// The address that home uses for a foreign pod. A peer cannot make it one of home's own pods.
    pub fn at_home(&self, foreign: &str) -> Option<IpAddr> {
        let address = foreign.parse::<IpAddr>().ok()?.to_canonical();
        if let Some(layout) = &self.layout {
            return across(&layout.peer, address).filter(|_| self.published);
        }
        let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
        let plausible = is_ordinary(address)
            && !within(&self.home_ranges)
            && (self.foreign_bounds.is_empty() || within(&self.foreign_bounds));
        (self.published && plausible).then_some(address)
    }

    /// The address that the peer uses for a backend of a home Service.
    pub fn on_peer(&self, home: &str) -> Option<IpAddr> {
        let address = home.parse().ok().filter(|_| self.published)?;
        self.layout
            .as_ref()
            .map_or(Some(address), |layout| across(&layout.home, address).or_else(|| back(&layout.peer, address)))
    }

    /// Whether home shows pods under this address: its own, or those behind a tunnel.
    pub fn is_of_a_pod(&self, address: IpAddr) -> bool {
        self.home_ranges.iter().any(|range| range.contains(&address))
            || self
                .layout
                .as_ref()
                .is_some_and(|layout| across(&layout.home, address).or(back(&layout.peer, address)).is_some())
    }

    /// Whether a pod on the peer that uses this address misses the pod that home shows under it.
    pub fn misleads(&self, address: IpAddr) -> bool {
        self.layout.as_ref().and_then(|layout| across(&layout.home, address)).is_some_and(|there| there != address)
    }
}

pub fn is_ordinary(address: IpAddr) -> bool {
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;

    #[test]
    fn addresses_cross_only_where_they_cannot_mislead() {
        for (network, home, foreign, reason, published) in [
            ("{}", "[10.1.0.0/24]", "[10.2.0.0/24]", "Direct", true),
            ("{}", "[10.2.0.0/16]", "[10.2.7.0/24]", "RangesOverlap", false),
            ("{}", "[10.1.0.0/24]", "[]", "RangesUnknown", true),
            ("{homePodRanges: [10.9.0.0/16]}", "[10.2.0.0/24]", "[10.2.0.0/24]", "Direct", true),
            ("{mode: None}", "[10.1.0.0/24]", "[10.2.0.0/24]", "None", false),
        ] {
            let (addressing, Ok(found) | Err(found)) =
                decide(&typed(network), &typed::<Vec<_>>(home), &typed::<Vec<_>>(foreign));
            assert_eq!(
                (
                    found.reason.name(),
                    addressing.at_home("10.2.0.5").is_some(),
                    addressing.on_peer("10.1.0.5").is_some()
                ),
                (reason, published, published),
                "{network}"
            );
        }
    }

    #[test]
    fn forged_addresses_are_not_published() {
        let home = typed::<Vec<_>>("[10.1.0.0/16]");
        let (open, _) = decide(&typed("{}"), &home, &[]);
        for address in ["10.1.0.5", "::ffff:10.1.0.5", "127.0.0.1", "169.254.1.1", "0.0.0.0", "fe80::1", "text"] {
            assert_eq!(open.at_home(address), None, "{address}");
        }
        let (bounded, _) = decide(&typed("{foreignPodRanges: [10.2.0.0/16]}"), &home, &[]);
        assert!(open.at_home("10.3.0.1").is_some() && bounded.at_home("10.3.0.1").is_none());
    }
}
