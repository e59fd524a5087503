//! What a NetworkPolicy's copy must know of each running pod at home, to admit it by its address.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::PodIP;
use serde::Deserialize;

use crate::k8s::object::StringMap;
use crate::k8s::raw::{Projection, Raw, Unreadable};

/// The labels, node and addresses of one pod at home.
#[derive(Debug, PartialEq)]
pub struct PodAddress {
    pub labels: StringMap,
    pub node: String,
    /// This is empty for a pod on the host's network, whose address is that of everything on its node.
    pub addresses: Vec<IpAddr>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct SpecOutline {
    node_name: String,
    host_network: bool,
}

#[derive(Default, Deserialize)]
struct StatusOutline {
    #[serde(rename = "podIPs", default)]
    addresses: Vec<PodIP>,
}

impl Projection for PodAddress {
    fn read(pod: &Raw) -> Result<Self, Unreadable> {
        let (spec, status): (SpecOutline, StatusOutline) = pod.spec_and_status()?;
        let addresses = if spec.host_network {
            Vec::new()
        } else {
            status.addresses.iter().filter_map(|address| address.ip.parse().ok()).collect()
        };
        Ok(Self { labels: pod.metadata.labels.clone().unwrap_or_default(), node: spec.node_name, addresses })
    }
}
