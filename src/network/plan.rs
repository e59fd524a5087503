//! Which pod addresses may be published on the other side.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::api::condition::{Cause, ConditionStatus};
use crate::api::foreign_cluster::{Network, NetworkMode};
use crate::api::reason::Reason;
use crate::k8s::names::enumerate;
use crate::tunnel::plan::{Alias, Layout, Side};

/// As many as a person may state.
const MOST_RANGES: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Addressing {
    /// The mode and the ranges allow a path between the clusters' pods.
    pub has_path: bool,
    /// There is such a path, and no test has found it broken.
    published: bool,
    pub home_ranges: Vec<IpNet>,
    /// The peer's pod ranges, if a person stated them.
    stated_bounds: Vec<IpNet>,
    /// Otherwise, those that home recorded when it first saw them.
    recorded_bounds: Vec<IpNet>,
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

/// The ranges to record for a peer: those of its nodes and its pods, each with room for more nodes.
pub fn widened(ranges: impl IntoIterator<Item = IpNet>) -> Vec<IpNet> {
    let widen = |range: IpNet| {
        let length = if range.addr().is_ipv4() { 16 } else { 48 };
        IpNet::new(range.addr(), range.prefix_len().min(length)).ok()
    };
    let mut ranges = IpNet::aggregate(&ranges.into_iter().filter_map(widen).collect());
    ranges.truncate(MOST_RANGES);
    ranges
}

/// What home has on record about a peer's network.
#[derive(Default)]
pub struct Record {
    pub ranges: Vec<IpNet>,
    /// The words of a test that got no answer from a pod there.
    pub failed_test: Option<String>,
}

/// For every mode but Tunnel.
pub fn decide(
    network: &Network,
    home_discovered: &[IpNet],
    foreign_discovered: &[IpNet],
    record: Record,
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
    let has_path = network.mode == NetworkMode::Direct && condition_status.is_ok();
    let addressing = Addressing {
        has_path,
        published: has_path && record.failed_test.is_none(),
        home_ranges: home,
        stated_bounds: stated(&network.foreign_pod_ranges),
        recorded_bounds: if network.foreign_pod_ranges.is_empty() { record.ranges } else { Vec::new() },
        layout: None,
    };
    let stray = foreign.iter().find(|range| !is_within(&addressing.recorded_bounds, range.network()));
    let fault = match (record.failed_test, stray) {
        (Some(words), _) => Some(Cause::new(Reason::Unreachable, format!("No pod address is published. {words}"))),
        (None, Some(range)) => Some(Cause::new(
            Reason::RangesChanged,
            format!(
                "A node of the peer has the pod range {range}, outside those in status.foreignPodRanges, so its pods' addresses are not published. If it is the peer's, state all its ranges in spec.network.foreignPodRanges."
            ),
        )),
        (None, None) => None,
    };
    (addressing, fault.filter(|_| has_path).map_or(condition_status, Err))
}

/// Without any bounds, every address is within them.
fn is_within(bounds: &[IpNet], address: IpAddr) -> bool {
    bounds.is_empty() || bounds.iter().any(|range| range.contains(&address))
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
            has_path: is_up && layout.is_some(),
            published: is_up && layout.is_some(),
            home_ranges: home_ranges.into_iter().map(IpNet::V4).collect(),
            layout,
            ..Self::default()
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

    /// The address that home shows for a foreign pod. A peer cannot make it one of home's own pods.
    pub fn at_home(&self, foreign: &str) -> Option<IpAddr> {
        self.to_test(foreign).filter(|_| self.published)
    }

    /// The same, also while a failed test keeps addresses from being published.
    pub fn to_test(&self, foreign: &str) -> Option<IpAddr> {
        self.translate(foreign).filter(|address| is_within(&self.recorded_bounds, *address))
    }

    /// The address that home shows for a node of the peer's, which lies outside the pod ranges.
    pub fn node_at_home(&self, foreign: &str) -> Option<IpAddr> {
        self.translate(foreign).filter(|_| self.published)
    }

    fn translate(&self, foreign: &str) -> Option<IpAddr> {
        let address = foreign.parse::<IpAddr>().ok()?.to_canonical();
        if let Some(layout) = &self.layout {
            return across(&layout.peer, address);
        }
        let is_homes = self.home_ranges.iter().any(|range| range.contains(&address));
        (is_ordinary(address) && !is_homes && is_within(&self.stated_bounds, address)).then_some(address)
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
                decide(&typed(network), &typed::<Vec<_>>(home), &typed::<Vec<_>>(foreign), Record::default());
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
        let (open, _) = decide(&typed("{}"), &home, &[], Record::default());
        for address in ["10.1.0.5", "::ffff:10.1.0.5", "127.0.0.1", "169.254.1.1", "0.0.0.0", "fe80::1", "text"] {
            assert_eq!(open.at_home(address), None, "{address}");
        }
        let (bounded, _) = decide(&typed("{foreignPodRanges: [10.2.0.0/16]}"), &home, &[], Record::default());
        assert!(open.at_home("10.3.0.1").is_some() && bounded.at_home("10.3.0.1").is_none());
    }

    #[test]
    fn a_peer_cannot_add_to_the_ranges_that_it_first_showed() {
        let ranges = |text: &str| typed::<Vec<IpNet>>(text);
        let recorded = widened(ranges("[10.2.1.0/24, 10.2.2.0/24, 'fd00:1:2:3::/64']"));
        assert_eq!(recorded, ranges("[10.2.0.0/16, 'fd00:1:2::/48']"));
        for (network, shown, reason, published) in [
            ("{}", "[10.2.9.0/24]", "Direct", false),
            ("{}", "[10.2.9.0/24, 172.31.0.0/24]", "RangesChanged", false),
            ("{foreignPodRanges: [10.2.0.0/16, 172.31.0.0/16]}", "[172.31.0.0/24]", "Direct", true),
        ] {
            let record = Record { ranges: recorded.clone(), failed_test: None };
            let (addressing, Ok(found) | Err(found)) =
                decide(&typed(network), &ranges("[10.1.0.0/16]"), &ranges(shown), record);
            assert_eq!(
                (found.reason.name(), addressing.at_home("172.31.0.5").is_some()),
                (reason, published),
                "{shown}"
            );
            assert!(addressing.at_home("10.2.9.5").is_some() && addressing.node_at_home("172.31.0.5").is_some());
        }
    }

    #[test]
    fn a_failed_test_withdraws_addresses_but_can_be_run_again() {
        let record = Record { ranges: Vec::new(), failed_test: Some("No answer.".to_owned()) };
        let (addressing, status) = decide(&typed("{}"), &[], &[], record);
        assert_eq!(status.unwrap_err().reason, Reason::Unreachable);
        assert_eq!((addressing.at_home("10.2.0.5"), addressing.on_peer("10.1.0.5")), (None, None));
        assert!(addressing.has_path && addressing.to_test("10.2.0.5").is_some());
    }
}
