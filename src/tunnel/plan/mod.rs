//! The tunnel's decisions. It carries IPv4 only.
//!
//! Each gateway translates its own side's addresses, so that every address inside a tunnel is unique.

pub mod aliases;
pub mod exposed;
pub mod frames;
pub mod host;
pub mod manifests;
pub mod nftables;
pub mod paths;

use std::net::{Ipv4Addr, SocketAddr};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::api::foreign_cluster::{TunnelRange, TunnelSide, TunnelStatus};
use crate::api::reason::Reason;
use crate::k8s::names;

/// Fits an underlay of 1400 bytes with a CNI's overlay and WireGuard on top, so no ICMP is needed on the way.
pub const MTU: usize = 1280;
pub const WIREGUARD_PORT: u16 = 51820;
/// On loopback only: port-forward reaches it, other pods do not.
pub const RELAY_PORT: u16 = 51821;
pub const VXLAN_PORT: u16 = 51822;
pub const STATUS_PORT: u16 = 9090;

pub const HOME_NAMESPACE: &str = "spillway-network";
pub const GATEWAY: &str = "spillway-gateway";
pub const GATEWAY_POD: &str = "spillway-gateway-0";
pub const UDP_SERVICE: &str = "spillway-gateway-udp";
/// The ConfigMap through which a gateway tells its node agents what to route.
pub const ROUTES: &str = "spillway-routes";
pub const LINK_KEY: &str = "link";

const MOST_PREFIXES: usize = 256;
pub const MOST_ENDPOINTS: usize = 4;

pub fn peer_namespace(account: &str) -> String {
    format!("{HOME_NAMESPACE}-{account}")
}

pub fn link_secret(peer: &str) -> String {
    format!("spillway-link-{peer}")
}

/// A network device's name, which is made of nothing that a user typed.
pub fn device(prefix: &str, identity: &str) -> String {
    format!("{prefix}{}", &names::digest_bytes(identity.as_bytes())[..10])
}

/// A range, and the prefix of the same size that stands for it on the other side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    pub range: Ipv4Net,
    pub alias: Ipv4Net,
}

impl Alias {
    pub fn translate(&self, address: Ipv4Addr) -> Option<Ipv4Addr> {
        self.range.contains(&address).then(|| self.alias.network() | (address & self.range.hostmask()))
    }
}

/// How one cluster shows in the other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Side {
    pub ranges: Vec<Alias>,
    /// Stands for all of this cluster that is not a pod. Home's also leads to its API.
    pub transit: Ipv4Addr,
}

impl Side {
    /// What the other cluster routes into the tunnel.
    pub fn prefixes(&self) -> Vec<Ipv4Net> {
        self.ranges.iter().map(|range| range.alias).chain([self.transit.into()]).collect()
    }

    pub fn translate(&self, address: Ipv4Addr) -> Option<Ipv4Addr> {
        self.ranges.iter().find_map(|range| range.translate(address))
    }

    pub fn is_aliased(&self) -> bool {
        self.ranges.iter().any(|range| range.range != range.alias)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub home: Side,
    pub peer: Side,
}

impl Layout {
    pub fn to_status(&self) -> TunnelStatus {
        let range = |Alias { range, alias }: &Alias| TunnelRange { range: range.to_string(), alias: alias.to_string() };
        let side = |side: &Side| TunnelSide {
            ranges: side.ranges.iter().map(range).collect(),
            transit: side.transit.to_string(),
        };
        TunnelStatus { home: side(&self.home), peer: side(&self.peer) }
    }

    /// `None` if someone has written something else than addresses there.
    pub fn from_status(status: &TunnelStatus) -> Option<Self> {
        let alias =
            |range: &TunnelRange| Some(Alias { range: range.range.parse().ok()?, alias: range.alias.parse().ok()? });
        let side = |side: &TunnelSide| {
            Some(Side {
                ranges: side.ranges.iter().map(alias).collect::<Option<_>>()?,
                transit: side.transit.parse().ok()?,
            })
        };
        Some(Self { home: side(&status.home)?, peer: side(&status.peer)? })
    }

    /// Why a peer's gateway does not accept it, if it does not.
    pub fn objection(&self, claimable: &[Ipv4Net]) -> Option<String> {
        let ranges = || self.home.ranges.iter().chain(&self.peer.ranges);
        let is_sound = |alias: &Alias| {
            alias.range.prefix_len() == alias.alias.prefix_len()
                && alias.range == alias.range.trunc()
                && alias.alias == alias.alias.trunc()
        };
        if ranges().count() > MOST_PREFIXES || !ranges().all(is_sound) {
            return Some(format!("a layout has at most {MOST_PREFIXES} ranges, each with an alias of its own size"));
        }
        let beyond = self
            .home
            .prefixes()
            .into_iter()
            .find(|prefix| !claimable.iter().any(|allowed| allowed.contains(prefix)))?;
        Some(format!("home may not claim {beyond}; the invitation allows {}", names::enumerate(claimable)))
    }
}

/// What the operator asks of home's gateway for one peer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LinkOrder {
    pub peer: String,
    pub gateway_namespace: String,
    pub layout: Layout,
    /// The home namespaces whose pods the peer may reach.
    pub namespaces: Vec<String>,
}

/// What the gateways tell each other through the API server, which has authenticated both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Greeting {
    pub key: [u8; 32],
    pub endpoints: Vec<SocketAddr>,
    /// From home. Without one, it is a farewell.
    pub layout: Option<Layout>,
    /// From the peer.
    pub refusal: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    #[serde(rename = "UDP")]
    Udp,
    #[serde(rename = "APIServer")]
    ApiServer,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Udp => "UDP",
            Self::ApiServer => "APIServer",
        }
    }

    /// The reason of `NetworkReady` while this carries the tunnel.
    pub fn reason(self) -> Reason {
        match self {
            Self::Udp => Reason::TunnelOverUDP,
            Self::ApiServer => Reason::TunnelOverAPIServer,
        }
    }
}

/// How one link of home's gateway is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LinkReport {
    /// `None` while no full-size probe comes back.
    pub transport: Option<Transport>,
    pub trouble: Option<String>,
    pub round_trip_ms: Option<f64>,
    pub handshake_age_seconds: Option<u64>,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl LinkReport {
    pub fn agrees_with(&self, reason: &str) -> bool {
        self.transport.map_or(Reason::TunnelDown, Transport::reason).name() == reason
    }
}

impl std::fmt::Display for LinkReport {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some(transport) = self.transport else { return formatter.write_str("down") };
        let (round_trip, age) =
            (self.round_trip_ms.unwrap_or_default(), self.handshake_age_seconds.unwrap_or_default());
        let [sent, received] = [self.sent_bytes, self.received_bytes].map(|bytes| bytes as f64 / 1e6);
        write!(
            formatter,
            "over {}, round trip {round_trip:.1} ms, handshake {age} s ago, {sent:.1} MB sent, {received:.1} MB received",
            transport.name()
        )
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::fixtures::typed;

    pub fn layout() -> Layout {
        typed(
            "{home: {transit: 240.1.0.1, ranges: [{range: 10.1.0.0/16, alias: 240.0.0.0/16}]}, peer: {transit: 248.1.0.1, ranges: [{range: 10.1.0.0/20, alias: 248.0.0.0/20}]}}",
        )
    }

    #[test]
    fn a_report_agrees_only_with_the_reason_of_its_own_transport() {
        let reasons = ["TunnelDown", "TunnelOverUDP", "TunnelOverAPIServer", "NoHomeGateway"];
        for (transport, own) in [None, Some(Transport::Udp), Some(Transport::ApiServer)].into_iter().zip(reasons) {
            let report = LinkReport { transport, ..LinkReport::default() };
            assert_eq!(reasons.into_iter().filter(|reason| report.agrees_with(reason)).collect::<Vec<_>>(), [own]);
        }
    }

    #[test]
    fn host_bits_are_kept() {
        assert_eq!(
            [[10, 1, 15, 7], [10, 1, 16, 7]].map(|address| layout().peer.translate(address.into())),
            [Some([248, 0, 15, 7].into()), None]
        );
    }

    #[test]
    fn home_gets_only_the_prefixes_that_it_was_given() {
        assert_eq!(layout().objection(&typed::<Vec<_>>("[240.0.0.0/11]")), None);
        assert!(layout().objection(&typed::<Vec<_>>("[240.0.0.0/16]")).unwrap().contains("240.1.0.1/32"));
        let mut lopsided = layout();
        lopsided.peer.ranges[0].alias = typed("248.0.0.0/8");
        assert!(lopsided.objection(&typed::<Vec<_>>("[0.0.0.0/0]")).is_some());
    }
}
