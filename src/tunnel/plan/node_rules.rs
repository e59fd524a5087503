//! The NAT rules that an agent keeps on its node. `nftables` encodes them for the kernel.
//!
//! The *agent* sends its node's traffic for the other cluster to the tunnel's gateway, which gives it the `Routes`. An
//! *alias* is the prefix under which a pod range shows in the other cluster. The set `guests` holds the foreign pods.
//!
//! Of the `Routes`, `local` has this cluster's pod ranges. Only a peer has `host_network_nodes`, where foreign pods run
//! with `hostNetwork`, and `exposed`, the backends at home that anyone may call.

use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;

use super::host::Routes;
use crate::model::network::layout::Alias;

/// kube-proxy puts this mark on traffic that must come back through the same node.
const MASQUERADE_MARK: u32 = 0x4000;
// The usual priorities are -100 and 100, so our chains come just before those of kube-proxy and the CNI.
const ARRIVING_PRIORITY: i32 = -110;
const LEAVING_PRIORITY: i32 = 90;

/// An nftables table.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub sets: Vec<Set>,
    pub chains: Vec<Chain>,
}

/// A set of values, which a rule refers to by name.
#[derive(Clone, Debug, PartialEq)]
pub struct Set {
    pub name: &'static str,
    pub elements: Elements,
}

/// The values of a set, which are all of one type.
#[derive(Clone, Debug, PartialEq)]
pub enum Elements {
    Addresses(Vec<Ipv4Addr>),
    Pairs(Vec<Pair>),
    Endpoints(Vec<SocketAddrV4>),
}

/// The two addresses of a packet.
#[derive(Clone, Debug, PartialEq)]
pub struct Pair {
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
}

/// A chain of the type `nat`, which sees only the first packet of a connection.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub name: &'static str,
    pub hook: Hook,
    pub priority: i32,
    /// Each rule is some conditions and then one action. Only the first rule whose conditions hold applies.
    pub rules: Vec<Vec<Statement>>,
}

/// Where a chain sees a packet. The numbers are the kernel's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    Prerouting = 0,
    Postrouting = 4,
}

/// A condition or an action of a rule.
#[derive(Clone, Debug, PartialEq)]
pub enum Statement {
    /// The packet leaves by the device of this name.
    LeavesBy(String),
    SourceWithin(Ipv4Net),
    DestinationWithin(Ipv4Net),
    /// The source address is in the set of this name.
    SourceIn(&'static str),
    /// The source and destination addresses are a pair in the set of this name.
    PairIn(&'static str),
    /// The destination's address and port are in the set of this name.
    DestinationIn(&'static str),
    LacksMark(u32),
    /// Translates the source to itself, so that no later rule translates it.
    KeepSource,
    /// Translates the source to this address.
    SourceTo(Ipv4Addr),
    /// Translates the destination into this prefix, and keeps its host bits.
    DestinationTo(Ipv4Net),
    Masquerade,
    Drop,
}

/// The table of the node with this address, whose VXLAN `device` leads to the gateway.
pub(super) fn table(device: &str, node: Ipv4Addr, routes: &Routes) -> Table {
    use Statement::{
        DestinationIn, DestinationTo, DestinationWithin, Drop, KeepSource, LacksMark, LeavesBy, Masquerade, PairIn,
        SourceIn, SourceTo, SourceWithin,
    };
    let into_tunnel = || LeavesBy(device.to_owned());
    let mut sets = Vec::new();
    let mut arriving = Vec::new();
    let mut leaving = Vec::new();
    // A pod keeps its source address because we translate that to itself, ahead of the CNI's masquerading.
    for range in &routes.local {
        leaving.push(vec![into_tunnel(), SourceWithin(*range), LacksMark(MASQUERADE_MARK), KeepSource]);
    }
    // Other senders get the node's address as their source. The gateway then cannot tell who they are, so on a peer the
    // node decides here which of them may enter the tunnel.
    if let Some(host_network_nodes) = &routes.host_network_nodes {
        let callers = routes.foreign_pods.union(host_network_nodes).copied().collect();
        sets.push(Set { name: "callers", elements: Elements::Addresses(callers) });
        leaving.push(vec![into_tunnel(), SourceIn("callers"), SourceTo(node)]);
        sets.push(Set { name: "exposed", elements: Elements::Endpoints(routes.exposed.iter().copied().collect()) });
        leaving.push(vec![into_tunnel(), DestinationIn("exposed"), SourceTo(node)]);
        leaving.push(vec![into_tunnel(), Drop]);
    } else {
        leaving.push(vec![into_tunnel(), SourceTo(node)]);
    }
    // Foreign pods may call each other under the aliases that home shows for them.
    if !routes.aliases.is_empty() {
        let foreign_pods = routes.foreign_pods.iter().copied().collect();
        sets.push(Set { name: "guests", elements: Elements::Addresses(foreign_pods) });
        for Alias { range, alias } in &routes.aliases {
            arriving.push(vec![SourceIn("guests"), DestinationWithin(*alias), DestinationTo(*range)]);
        }
        // A pod that calls its own alias would get a packet from its own address and drop it, so that is masqueraded.
        let selves = routes.foreign_pods.iter().map(|&pod| Pair { source: pod, destination: pod }).collect();
        sets.push(Set { name: "selves", elements: Elements::Pairs(selves) });
        leaving.push(vec![PairIn("selves"), Masquerade]);
    }
    let chains = vec![
        Chain { name: "arriving", hook: Hook::Prerouting, priority: ARRIVING_PRIORITY, rules: arriving },
        Chain { name: "leaving", hook: Hook::Postrouting, priority: LEAVING_PRIORITY, rules: leaving },
    ];
    Table { sets, chains }
}
