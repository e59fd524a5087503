//! What a gateway watches in its own cluster, to know where pods are and who may call whom.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, Pod, PodIP, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::Ingress;
use serde::Deserialize;

use super::Gateway;
use crate::api::keys;
use crate::k8s::informer::Informers;
use crate::k8s::object::MetaExt;
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::k8s::store::WHOLE_STORE;
use crate::k8s::{Handlers, Store};
use crate::ownership::plan::PartialMetadata;
use crate::tunnel::plan::exposed::{self, Backends, OpenedBy};

const BOUND_AND_UNFINISHED: &str = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed";
const OUR_SLICES: &str = "endpointslice.kubernetes.io/managed-by=spillway.dev";

/// What is kept of a pod.
#[derive(PartialEq)]
struct PodAddresses {
    /// The pod's own address, which it lacks if it uses its node's.
    address: Option<Ipv4Addr>,
    /// The address of the pod's node. A pod on a virtual node has none, since it is reached through its peer's tunnel.
    node: Option<Ipv4Addr>,
    is_on_host_network: bool,
}

/// The fields of a pod's spec that we read.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SpecOutline {
    node_name: String,
    host_network: bool,
}

/// The fields of a pod's status that we read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct StatusOutline {
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIP>,
    #[serde(rename = "hostIPs")]
    host_ips: Vec<PodIP>,
}

fn first_ipv4(addresses: &[PodIP]) -> Option<Ipv4Addr> {
    addresses.iter().find_map(|address| address.ip.parse().ok())
}

impl Projection for PodAddresses {
    fn read(pod: &Raw) -> Result<Self, Unreadable> {
        let (spec, status): (SpecOutline, StatusOutline) = pod.spec_and_status()?;
        let is_offloaded =
            pod.metadata.annotation(keys::FOREIGN_POD).is_some() && spec.node_name.starts_with("spillway-");
        Ok(Self {
            address: if spec.host_network { None } else { first_ipv4(&status.pod_ips) },
            node: if is_offloaded { None } else { first_ipv4(&status.host_ips) },
            is_on_host_network: spec.host_network,
        })
    }
}

/// The gateway's stores. Home's gateway fills only `pods`.
#[derive(Default)]
pub(super) struct Inventory {
    pods: Store<PodAddresses>,
    /// The foreign namespaces of the home that this gateway serves. Their label `TENANT` names its scoped account.
    foreign_namespaces: Store<PartialMetadata>,
    // These copies of home's objects say which backends at home anyone on the peer may call.
    services: Store<OpenedBy<Service>>,
    ingresses: Store<OpenedBy<Ingress>>,
    slices: Store<Backends>,
}

impl Inventory {
    /// Fills the stores for ever, and tells the gateway of each change.
    pub async fn watch(&self, gateway: &Arc<Gateway>, informers: &Informers) {
        let _handlers = Handlers::of(gateway)
            .on(&self.pods.changes, |gateway, change| {
                if change.old != change.new {
                    gateway.changed.notify_one();
                }
            })
            .on(&self.foreign_namespaces.changes, |gateway, _| gateway.changed.notify_one())
            .on(&self.services.changes, |gateway, _| gateway.changed.notify_one())
            .on(&self.ingresses.changes, |gateway, _| gateway.changed.notify_one())
            .on(&self.slices.changes, |gateway, _| gateway.changed.notify_one());
        let pods = informers.of::<Pod>().fields(BOUND_AND_UNFINISHED).fill(&self.pods);
        // Only a peer's gateway is given an account.
        let Some(account) = &gateway.options.account else { return pods.await };
        tokio::join!(
            pods,
            informers.of::<Namespace>().labels(&format!("{}={account}", keys::TENANT)).fill(&self.foreign_namespaces),
            informers.of::<Service>().labels(keys::HOME).fill(&self.services),
            informers.of::<Ingress>().labels(keys::HOME).fill(&self.ingresses),
            informers.of::<EndpointSlice>().labels(OUR_SLICES).fill(&self.slices),
        );
    }

    pub async fn pods_listed(&self) {
        self.pods.listed(WHOLE_STORE).await;
    }

    pub fn foreign_namespaces(&self) -> Vec<String> {
        self.foreign_namespaces.keys(None).into_iter().map(|key| key.name).collect()
    }

    fn pods_in(&self, namespaces: &[String]) -> impl Iterator<Item = Arc<PodAddresses>> {
        namespaces.iter().flat_map(|namespace| self.pods.under(namespace, "")).map(|(_, pod)| pod)
    }

    /// The addresses of the pods in these namespaces.
    pub fn pod_addresses(&self, namespaces: &[String]) -> BTreeSet<Ipv4Addr> {
        self.pods_in(namespaces).filter_map(|pod| pod.address).collect()
    }

    /// The nodes where a pod of these namespaces runs with `hostNetwork`.
    pub fn host_network_nodes(&self, namespaces: &[String]) -> BTreeSet<Ipv4Addr> {
        self.pods_in(namespaces).filter(|pod| pod.is_on_host_network).filter_map(|pod| pod.node).collect()
    }

    /// The node that each local address is on, both for pods and for their nodes themselves.
    pub fn node_of_each_address(&self) -> BTreeMap<Ipv4Addr, Ipv4Addr> {
        let mut node_of = BTreeMap::new();
        for pod in self.pods.values() {
            let Some(node) = pod.node else { continue };
            if let Some(address) = pod.address {
                node_of.insert(address, node);
            }
            node_of.insert(node, node);
        }
        node_of
    }

    /// The backends at home that anyone may call, through a Service or an Ingress in one of these namespaces.
    pub fn exposed(&self, namespaces: &[String]) -> BTreeSet<SocketAddrV4> {
        let services = self.services.values();
        let ingresses = self.ingresses.values();
        let mut open: BTreeSet<_> = services.iter().flat_map(|service| service.services()).collect();
        open.extend(ingresses.iter().flat_map(|ingress| ingress.services()));
        exposed::endpoints(&open, &self.slices.values(), namespaces)
    }
}
