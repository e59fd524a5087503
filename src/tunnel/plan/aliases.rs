//! Chooses the prefixes under which each side's pods show on the other.
//!
//! Aliases come from 240.0.0.0/4, which Linux routes and no network assigns.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};
use k8s_openapi::api::core::v1::Service;

use super::{Alias, Side};
use crate::network::plan::overlap;

/// Peers' pods, at home.
pub const HOME_POOLS: [Ipv4Net; 2] =
    [Ipv4Net::new_assert(Ipv4Addr::new(248, 0, 0, 0), 6), Ipv4Net::new_assert(Ipv4Addr::new(252, 0, 0, 0), 7)];
/// Homes' pods, on a peer. Each account gets one block of it.
const PEER_POOL: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(240, 0, 0, 0), 5);
const BLOCK: u8 = 11;
const TRANSIT_BLOCK: u8 = 30;

pub fn collides(prefix: Ipv4Net, others: &[Ipv4Net]) -> bool {
    others.iter().any(|other| overlap(&IpNet::V4(prefix), &IpNet::V4(*other)))
}

pub fn only_v4(ranges: &[IpNet]) -> Vec<Ipv4Net> {
    ranges.iter().filter_map(|range| if let IpNet::V4(range) = range { Some(range.trunc()) } else { None }).collect()
}

/// The stated ranges, or else each node's range widened to a /16, so that a new node changes nothing.
pub fn ranges(stated: &[String], discovered: &[IpNet]) -> Vec<Ipv4Net> {
    let widened = only_v4(discovered)
        .into_iter()
        .filter_map(|range| Some(Ipv4Net::new(range.addr(), range.prefix_len().min(16)).ok()?.trunc()));
    let mut ranges = if stated.is_empty() { widened.collect() } else { only_v4(&crate::network::plan::stated(stated)) };
    ranges.sort_by_key(|range| (range.network(), range.prefix_len()));
    ranges.dedup_by(|next, kept| kept.contains(&*next));
    ranges
}

pub fn is_private(range: Ipv4Net) -> bool {
    let shared = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10);
    (range.network().is_private() && range.broadcast().is_private() && range.prefix_len() >= 8)
        || shared.contains(&range)
}

/// The first free prefix of this size. Each step jumps past what is in the way.
fn first_free(pools: &[Ipv4Net], length: u8, taken: &[Ipv4Net]) -> Option<Ipv4Net> {
    pools.iter().find_map(|pool| {
        let mut candidate = Ipv4Net::new(pool.network(), length).ok().filter(|first| pool.contains(first))?;
        while let Some(end) = taken.iter().filter(|taken| collides(candidate, &[**taken])).map(Ipv4Net::broadcast).max()
        {
            let next = u32::from(end.max(candidate.broadcast())).checked_add(1)?;
            candidate = Ipv4Net::new(next.into(), length).ok().filter(|next| pool.contains(next))?;
        }
        Some(candidate)
    })
}

/// The search starts where the name says, so that accounts made at once, or in a dry run, seldom clash.
pub fn free_block(taken: &[Ipv4Net], account: &str) -> Option<Ipv4Net> {
    let blocks: Vec<_> = PEER_POOL.subnets(BLOCK).ok()?.collect();
    let start = usize::from_str_radix(&crate::k8s::names::digest_bytes(account.as_bytes())[..4], 16).ok()?;
    blocks.iter().cycle().skip(start % blocks.len()).take(blocks.len()).find(|block| !collides(**block, taken)).copied()
}

/// The kubernetes Service has the first address of the Service range, which is seldom larger than a /12.
pub fn service_range(kubernetes: &Service) -> Option<Ipv4Net> {
    let first: Ipv4Addr = kubernetes.spec.as_ref()?.cluster_ip.as_ref()?.parse().ok()?;
    Some(Ipv4Net::new(first, 32 - u32::from(first).wrapping_sub(1).trailing_zeros().min(20) as u8).ok()?.trunc())
}

/// The side on which the ranges are to show.
pub struct Space<'a> {
    pub pools: &'a [Ipv4Net],
    /// What is in use there.
    pub known: &'a [Ipv4Net],
    /// Prefixes that others chose after we did. We keep ours, but take no new one that is theirs.
    pub promised: &'a [Ipv4Net],
    /// Whether a range may show there under its real addresses.
    pub welcomes: &'a dyn Fn(&Ipv4Net) -> bool,
}

/// Keeps what `earlier` chose wherever that still works. The error is a range for which there is no room.
pub fn place(ranges: &[Ipv4Net], space: &Space, earlier: Option<&Side>) -> Result<Side, Ipv4Net> {
    let is_pooled = |prefix: &Ipv4Net| space.pools.iter().any(|pool| pool.contains(prefix));
    let still_works = |old: &Alias| {
        !collides(old.alias, space.known)
            && (is_pooled(&old.alias) || (old.alias == old.range && (space.welcomes)(&old.range)))
    };
    let kept: Vec<_> = earlier
        .iter()
        .flat_map(|side| &side.ranges)
        .filter(|old| ranges.contains(&old.range) && still_works(old))
        .copied()
        .collect();
    let kept_transit =
        earlier.map(|side| Ipv4Net::from(side.transit)).filter(|old| is_pooled(old) && !collides(*old, space.known));
    let mut taken: Vec<_> = space
        .known
        .iter()
        .chain(space.promised)
        .copied()
        .chain(kept.iter().map(|kept| kept.alias))
        .chain(kept_transit)
        .collect();
    let mut placed = Vec::new();
    for range in ranges {
        let real = || ((space.welcomes)(range) && !collides(*range, &taken)).then_some(*range);
        let alias = kept
            .iter()
            .find(|kept| kept.range == *range)
            .map(|kept| kept.alias)
            .or_else(real)
            .or_else(|| first_free(space.pools, range.prefix_len(), &taken))
            .ok_or(*range)?;
        taken.push(alias);
        placed.push(Alias { range: *range, alias });
    }
    // One past a block's start, since some programs shun an address that ends in zero.
    let fresh =
        || first_free(space.pools, TRANSIT_BLOCK, &taken).map(|block| block.network() | Ipv4Addr::new(0, 0, 0, 1));
    let transit = kept_transit.map(|kept| kept.addr()).or_else(fresh).ok_or(Ipv4Net::from(Ipv4Addr::UNSPECIFIED))?;
    Ok(Side { ranges: placed, transit })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::{seeded, typed};

    fn space(known: &[Ipv4Net]) -> Space<'_> {
        Space { pools: &HOME_POOLS, known, promised: &[], welcomes: &|range| is_private(*range) }
    }

    #[test]
    fn only_ranges_that_would_mislead_get_an_alias() {
        let known: Vec<_> = typed("[10.1.0.0/16, 10.3.0.9/32, 248.0.0.0/24]");
        for (range, alias) in [
            ("10.2.0.0/16", "10.2.0.0/16"),
            ("10.1.0.0/20", "248.0.16.0/20"),
            ("10.3.0.0/16", "248.1.0.0/16"),
            ("8.8.0.0/16", "248.1.0.0/16"),
            ("10.0.0.0/8", "249.0.0.0/8"),
        ] {
            assert_eq!(place(&[typed(range)], &space(&known), None).unwrap().ranges[0].alias, typed(alias));
        }
        assert_eq!(place(&[typed("0.0.0.0/1")], &space(&known), None), Err(typed("0.0.0.0/1")));
    }

    #[test]
    fn a_new_node_changes_no_range() {
        assert_eq!(ranges(&[], &typed::<Vec<_>>("[10.1.0.0/24, 10.1.9.0/24, 'fd00::/64']")), [typed("10.1.0.0/16")]);
    }

    fn prefixes() -> impl Strategy<Value = Vec<Ipv4Net>> {
        let prefix = (prop::sample::select(&[10_u8, 248][..]), 0..4_u8, 14..25_u8)
            .prop_map(|(first, second, length)| Ipv4Net::new([first, second, 0, 0].into(), length).unwrap().trunc());
        prop::collection::vec(prefix, 0..5)
            .prop_map(|prefixes| ranges(&prefixes.iter().map(ToString::to_string).collect::<Vec<_>>(), &[]))
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn aliases_collide_with_nothing_and_stay(first in prefixes(), known in prefixes(), fewer in 0..5_usize) {
            let side = place(&first, &space(&known), None).unwrap();
            let prefixes = side.prefixes();
            for (index, prefix) in prefixes.iter().enumerate() {
                prop_assert!(!collides(*prefix, &known) && !collides(*prefix, &prefixes[..index]));
            }
            prop_assert_eq!(&place(&first, &space(&known[..fewer.min(known.len())]), Some(&side)).unwrap(), &side);
        }
    }
}
