//! Facts about addresses and ranges of either family, which hold with a tunnel and without one.

use std::net::IpAddr;

use ipnet::IpNet;

pub fn overlap(one: &IpNet, other: &IpNet) -> bool {
    one.contains(&other.network()) || other.contains(&one.network())
}

/// Parses the ranges that a resource states, and leaves out any text that is not a range.
pub fn stated(ranges: &[String]) -> Vec<IpNet> {
    ranges.iter().filter_map(|range| range.parse().ok()).collect()
}

/// Whether an address can be that of one host beyond the local link.
pub fn is_ordinary(address: IpAddr) -> bool {
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local() || address.is_broadcast(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    !(link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast())
}
