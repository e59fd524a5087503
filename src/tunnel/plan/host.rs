//! What a gateway and a node agent want of their kernel. Only addresses and our own names are ever written.
//!
//! Traffic takes VXLAN both ways between a node and the gateway, since many CNIs drop a packet that
//! leaves a pod with a source address that is not the pod's.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::nftables::{Chain, Elements, Hook, Set, Statement, Table};
use super::{Alias, MTU, Side, VXLAN_PORT, device};
use crate::k8s::names;

/// Marks our routes, and numbers the gateway's table of local pods.
pub const MARK: u8 = 83;
const GATEWAY_MAC: &str = "02:53:00:00:00:00";
const NEXT_HOP: Ipv4Addr = Ipv4Addr::new(169, 254, 83, 1);
/// kube-proxy's mark on traffic that must come back through the same node.
const MASQUERADE_MARK: u32 = 0x4000;

/// One route, neighbour or forwarding entry: its program, what it is, and what names it.
pub type Entry = (Program, &'static str, String);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Program {
    Ip,
    Bridge,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Host {
    /// The name of both the VXLAN device and the nftables table.
    pub name: String,
    /// Commands for `ip` that make the devices and the policy rule. Those already done fail harmlessly.
    pub setup: Vec<String>,
    /// Each entry, and the rest of its command.
    pub entries: BTreeMap<Entry, String>,
    pub ruleset: Ruleset,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Ruleset {
    /// A script for `nft`, which is safe in the gateway's own network namespace.
    Gateway(String),
    Node(Table),
}

impl Default for Ruleset {
    fn default() -> Self {
        Self::Gateway(String::new())
    }
}

/// What a gateway tells its node agents.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Routes {
    pub gateway: Option<Ipv4Addr>,
    pub remote: Vec<Ipv4Net>,
    pub local: Vec<Ipv4Net>,
    /// On a peer, the aliases under which home shows its pods, and the pods of that home, which may use them too.
    #[serde(default)]
    pub aliases: Vec<Alias>,
    #[serde(default)]
    pub guests: BTreeSet<Ipv4Addr>,
    /// On a peer, the nodes on whose own network a pod of that home runs. `None` at home, where anyone may call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest_nodes: Option<BTreeSet<Ipv4Addr>>,
    /// On a peer, the backends at home that anyone may call.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub exposed: BTreeSet<SocketAddrV4>,
}

pub struct Attachment {
    pub device: String,
    pub ours: Side,
    pub theirs: Side,
    /// The pods to which the other side may open connections.
    pub reachable: BTreeSet<Ipv4Addr>,
    /// On a peer, only those pods may open connections to the other side.
    pub is_guarded: bool,
    /// The backends on the other side that anyone may call all the same.
    pub exposed: BTreeSet<SocketAddrV4>,
}

fn mac_of(node: Ipv4Addr) -> String {
    node.octets().iter().fold("02:53".to_owned(), |mac, octet| format!("{mac}:{octet:02x}"))
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn address_set(name: &str, addresses: &BTreeSet<Ipv4Addr>) -> String {
    let elements = if addresses.is_empty() { String::new() } else { format!(" elements = {{ {} }};", list(addresses)) };
    format!("  set {name} {{ type ipv4_addr;{elements} }}")
}

fn node_rules(device: &str, node: Ipv4Addr, routes: &Routes) -> Table {
    use Statement::{
        DestinationIn, DestinationTo, DestinationWithin, Drop, KeepSource, LacksMark, LeavesBy, Masquerade, PairIn,
        SourceIn, SourceTo, SourceWithin,
    };
    let into_tunnel = || LeavesBy(device.to_owned());
    let mut sets = Vec::new();
    let mut arriving = Vec::new();
    let mut leaving = Vec::new();
    // Translating a pod's address to itself, ahead of the CNI's masquerading, is what keeps it.
    for range in &routes.local {
        leaving.push(vec![into_tunnel(), SourceWithin(*range), LacksMark(MASQUERADE_MARK), KeepSource]);
    }
    // The gateway checks the sources that it can see. Those that the node's address hides are checked here.
    if let Some(guest_nodes) = &routes.guest_nodes {
        let callers = routes.guests.union(guest_nodes).copied().collect();
        sets.push(Set { name: "callers", elements: Elements::Addresses(callers) });
        leaving.push(vec![into_tunnel(), SourceIn("callers"), SourceTo(node)]);
        sets.push(Set { name: "exposed", elements: Elements::Endpoints(routes.exposed.iter().copied().collect()) });
        leaving.push(vec![into_tunnel(), DestinationIn("exposed"), SourceTo(node)]);
        leaving.push(vec![into_tunnel(), Drop]);
    } else {
        leaving.push(vec![into_tunnel(), SourceTo(node)]);
    }
    if !routes.aliases.is_empty() {
        sets.push(Set { name: "guests", elements: Elements::Addresses(routes.guests.iter().copied().collect()) });
        for Alias { range, alias } in &routes.aliases {
            arriving.push(vec![SourceIn("guests"), DestinationWithin(*alias), DestinationTo(*range)]);
        }
        // A pod that calls its own alias would drop a packet from its own address.
        let selves = routes.guests.iter().map(|guest| [*guest; 2]).collect();
        sets.push(Set { name: "selves", elements: Elements::Pairs(selves) });
        leaving.push(vec![PairIn("selves"), Masquerade]);
    }
    let chains = vec![
        Chain { name: "arriving", hook: Hook::Prerouting, priority: -110, rules: arriving },
        Chain { name: "leaving", hook: Hook::Postrouting, priority: 90, rules: leaving },
    ];
    Table { sets, chains }
}

impl Host {
    /// Several gateways may share a cluster's nodes; their namespaces tell them apart.
    pub fn name_for(namespace: &str) -> String {
        device("spv", namespace)
    }

    fn network_id(namespace: &str) -> u32 {
        u32::from_str_radix(&names::digest_bytes(namespace.as_bytes())[..6], 16).unwrap_or(1)
    }

    /// The routing table of one agent. Its number is above those that the kernel and CNIs use.
    fn agent_table(namespace: &str) -> u32 {
        u32::from(MARK) << 24 | Self::network_id(namespace)
    }

    /// Comes before the rules by which some CNIs, such as EKS's, send all of a pod's traffic out of one interface.
    pub fn agent_rule(namespace: &str) -> String {
        format!("pref {MARK} lookup {}", Self::agent_table(namespace))
    }

    fn new(namespace: &str, mac: &str) -> Self {
        let (name, id) = (Self::name_for(namespace), Self::network_id(namespace));
        let setup = vec![
            format!("link add {name} type vxlan id {id} dstport {VXLAN_PORT} nolearning"),
            format!("link set {name} address {mac} mtu {MTU} up"),
        ];
        Self { name, setup, ..Self::default() }
    }

    fn neighbour(&mut self, address: Ipv4Addr, mac: &str, carrier: Ipv4Addr) {
        self.entries.insert(
            (Program::Ip, "neigh", format!("{address} dev {}", self.name)),
            format!("lladdr {mac} nud permanent"),
        );
        self.entries.insert((Program::Bridge, "fdb", format!("{mac} dev {}", self.name)), format!("dst {carrier}"));
    }

    /// Declaring, deleting and defining the table is one transaction, so there is no moment without rules.
    fn table(&mut self, body: &[String]) {
        let script =
            format!("table ip {0}\ndelete table ip {0}\ntable ip {0} {{\n{1}\n}}\n", self.name, body.join("\n"));
        self.ruleset = Ruleset::Gateway(script);
    }

    /// `None` if there is nothing to route.
    pub fn agent(namespace: &str, node: Ipv4Addr, routes: &Routes) -> Option<Self> {
        let mut host = Self::new(namespace, &mac_of(node));
        host.neighbour(NEXT_HOP, GATEWAY_MAC, routes.gateway.filter(|_| !routes.remote.is_empty())?);
        let name = host.name.clone();
        host.setup.push(format!("rule add {}", Self::agent_rule(namespace)));
        // The main table has the routes too, for whatever looks them up without the rules.
        for table in [String::new(), format!(" table {}", Self::agent_table(namespace))] {
            let way = format!("via {NEXT_HOP} dev {name} onlink src {node}");
            host.entries.extend(
                routes
                    .remote
                    .iter()
                    .map(|prefix| ((Program::Ip, "route", format!("{prefix}{table} proto {MARK}")), way.clone())),
            );
        }
        host.ruleset = Ruleset::Node(node_rules(&name, node, routes));
        Some(host)
    }

    /// `nodes` gives the node of each local pod, and of each node itself. `api` is set at home.
    pub fn gateway(
        namespace: &str,
        links: &[Attachment],
        nodes: &BTreeMap<Ipv4Addr, Ipv4Addr>,
        api: Option<SocketAddrV4>,
    ) -> Self {
        let mut host = Self::new(namespace, GATEWAY_MAC);
        let vxlan = host.name.clone();
        // Only forwarded packets use the table; VXLAN's own must still reach the nodes directly.
        host.setup.push(format!("rule add pref {MARK} not iif lo lookup {MARK}"));
        nodes
            .values()
            .collect::<BTreeSet<_>>()
            .into_iter()
            .for_each(|node| host.neighbour(*node, &mac_of(*node), *node));
        host.entries.extend(nodes.iter().map(|(address, node)| {
            (
                (Program::Ip, "route", format!("{address} table {MARK} proto {MARK}")),
                format!("via {node} dev {vxlan} onlink"),
            )
        }));

        let (mut sets, mut arriving, mut leaving, mut checks, mut accepts, mut input) =
            (vec![], vec![], vec![], vec![], vec![], vec![]);
        for Attachment { device, ours, theirs, reachable, is_guarded, exposed } in links {
            host.setup.push(format!("link set {device} mtu {MTU} txqueuelen 1000 up"));
            host.entries.extend(
                theirs
                    .prefixes()
                    .iter()
                    .map(|prefix| ((Program::Ip, "route", format!("{prefix} proto {MARK}")), format!("dev {device}"))),
            );
            sets.push(address_set(device, reachable));
            if let Some(api) = api {
                arriving.push(format!("iifname {device} ip daddr {} tcp dport 443 dnat to {api}", ours.transit));
                accepts.push(format!(
                    "iifname {device} ct original ip daddr {} ip daddr {} accept",
                    ours.transit,
                    api.ip()
                ));
            }
            for Alias { range, alias } in &ours.ranges {
                arriving.push(format!("iifname {device} dnat ip prefix to ip daddr map {{ {alias} : {range} }}"));
                leaving.push(format!("oifname {device} snat ip prefix to ip saddr map {{ {range} : {alias} }}"));
            }
            leaving.push(format!("oifname {device} snat to {}", ours.transit));
            checks.push(format!("iifname {device} ip saddr != {{ {} }} drop", list(theirs.prefixes())));
            let outward = format!("iifname {vxlan} oifname {device}");
            if *is_guarded {
                // A node's agent puts its own address only on what the same pods send.
                sets.push(address_set(&format!("{device}_nodes"), &nodes.values().copied().collect()));
                accepts.push(format!("{outward} ip saddr @{device} accept"));
                accepts.push(format!("{outward} ip saddr @{device}_nodes accept"));
                if !exposed.is_empty() {
                    let endpoints = list(exposed.iter().map(|end| format!("{} . {}", end.ip(), end.port())));
                    accepts.push(format!("{outward} ip daddr . th dport {{ {endpoints} }} accept"));
                }
            } else {
                accepts.push(format!("{outward} accept"));
            }
            accepts.push(format!("iifname {device} ip daddr @{device} accept"));
            input.push(format!("iifname {device} drop"));
        }
        leaving.extend(api.map(|api| format!("ip daddr {} ct status dnat masquerade", api.ip())));
        let common = [
            format!("tcp flags syn tcp option maxseg size set {}", MTU - 40),
            "ct state established,related accept".to_owned(),
        ];
        sets.extend([
            chain("arriving", "nat hook prerouting priority -100", arriving),
            chain("leaving", "nat hook postrouting priority 100", leaving),
            chain(
                "crossing",
                "filter hook forward priority 0; policy drop",
                checks.into_iter().chain(common).chain(accepts),
            ),
            chain("local", "filter hook input priority 0", input),
        ]);
        host.table(&sets);
        host
    }

    /// The commands, for one program, that turn `earlier`'s entries into ours.
    pub fn changes(&self, earlier: &BTreeMap<Entry, String>, rewrite_all: bool, program: Program) -> Vec<String> {
        let gone = earlier
            .keys()
            .filter(|entry| entry.0 == program && !self.entries.contains_key(entry))
            .map(|(_, object, name)| format!("{object} del {name}"));
        let new = self
            .entries
            .iter()
            .filter(|(entry, rest)| entry.0 == program && (rewrite_all || earlier.get(entry) != Some(rest)));
        gone.chain(new.map(|((_, object, name), rest)| format!("{object} replace {name} {rest}"))).collect()
    }
}

fn chain(name: &str, hook: &str, rules: impl IntoIterator<Item = String>) -> String {
    format!(
        "  chain {name} {{\n    type {hook};\n{}  }}",
        rules.into_iter().map(|rule| format!("    {rule}\n")).collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;
    use crate::tunnel::plan::tests::layout;

    fn script(host: &Host) -> String {
        let commands =
            [Program::Ip, Program::Bridge].map(|program| host.changes(&BTreeMap::new(), true, program)).concat();
        let rules = match &host.ruleset {
            Ruleset::Gateway(script) => script.clone(),
            Ruleset::Node(table) => {
                let sets = table.sets.iter().map(|set| format!("{set:?}\n"));
                let rules = table.chains.iter().flat_map(|chain| &chain.rules).map(|rule| format!("{rule:?}\n"));
                sets.chain(rules).collect()
            }
        };
        [host.setup.join("\n"), commands.join("\n"), rules].join("\n\n")
    }

    #[test]
    fn a_gateway_and_an_agent() {
        let layout = layout();
        let link = Attachment {
            device: "spt1".into(),
            ours: layout.home.clone(),
            theirs: layout.peer.clone(),
            reachable: typed("[10.1.0.5]"),
            is_guarded: false,
            exposed: BTreeSet::new(),
        };
        let gateway = Host::gateway(
            "n",
            &[link],
            &typed("{10.1.0.5: 192.0.2.1, 192.0.2.1: 192.0.2.1}"),
            Some(typed("'10.96.0.1:443'")),
        );
        let routes = Routes {
            gateway: Some(typed("10.1.0.9")),
            remote: layout.peer.prefixes(),
            local: typed("[10.1.0.0/16]"),
            aliases: layout.peer.ranges,
            guests: typed("[10.1.0.5]"),
            guest_nodes: Some(typed("[192.0.2.2]")),
            exposed: typed("['240.0.0.5:80']"),
        };
        let agent = Host::agent("n", typed("192.0.2.1"), &routes).unwrap();
        insta::assert_snapshot!(script(&gateway) + &script(&agent));

        let moved = Host::agent(
            "n",
            typed("192.0.2.1"),
            &Routes { gateway: Some(typed("10.1.0.8")), remote: typed("[248.0.0.0/20]"), ..routes },
        )
        .unwrap();
        let changes =
            [Program::Ip, Program::Bridge].map(|program| moved.changes(&agent.entries, false, program)).concat();
        assert_eq!(
            changes,
            [
                "route del 248.1.0.1/32 proto 83".to_owned(),
                "route del 248.1.0.1/32 table 1394284209 proto 83".to_owned(),
                format!("fdb replace {GATEWAY_MAC} dev {} dst 10.1.0.8", agent.name)
            ]
        );
        assert_eq!(Host::agent("n", typed("192.0.2.1"), &Routes::default()), None);
    }
}
