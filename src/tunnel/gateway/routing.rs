//! Keeps the gateway's routes and rules, and its agents' instructions, in step with links and pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod, PodIP, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::Ingress;
use serde::Deserialize;
use serde_json::json;

use super::Gateway;
use crate::api::keys;
use crate::k8s::informer::Informers;
use crate::k8s::object::{Key, MetaExt, named, string_map};
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::k8s::{Handlers, Store, WorkQueue};
use crate::ownership::plan::{PartialMetadata, Serialized};
use crate::tunnel::kernel::{AUDIT_PERIOD, Kernel};
use crate::tunnel::plan::aliases::HOME_POOLS;
use crate::tunnel::plan::exposed::{self, Backends, Entrance};
use crate::tunnel::plan::host::{Attachment, Host, Routes};
use crate::tunnel::plan::{Alias, Layout, ROUTES, UDP_SERVICE};

/// Lets a burst of pod changes become one load of the rules.
const SPACING: Duration = Duration::from_millis(100);

/// Every node reloads its rules when the agents' instructions change.
const TELLING_SPACING: Duration = Duration::from_secs(1);

const OUR_SLICES: &str = "endpointslice.kubernetes.io/managed-by=spillway.dev";

#[derive(PartialEq)]
struct PodAddresses {
    /// `None` for a pod that uses its node's address.
    address: Option<Ipv4Addr>,
    /// `None` on a virtual node, where the address leads into another tunnel.
    node: Option<Ipv4Addr>,
    is_on_host_network: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SpecOutline {
    node_name: String,
    host_network: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StatusOutline {
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIP>,
    #[serde(rename = "hostIPs")]
    host_ips: Vec<PodIP>,
}

impl Projection for PodAddresses {
    fn read(pod: &Raw) -> Result<Self, Unreadable> {
        let (spec, status): (SpecOutline, StatusOutline) = pod.spec_and_status()?;
        let first = |addresses: &[PodIP]| addresses.iter().find_map(|address| address.ip.parse().ok());
        let is_offloaded =
            pod.metadata.annotation(keys::FOREIGN_POD).is_some() && spec.node_name.starts_with("spillway-");
        Ok(Self {
            address: first(&status.pod_ips).filter(|_| !spec.host_network),
            node: first(&status.host_ips).filter(|_| !is_offloaded),
            is_on_host_network: spec.host_network,
        })
    }
}

/// On a peer, the copies that say which backends at home anyone may call.
#[derive(Default)]
struct Copies {
    services: Store<Entrance<Service>>,
    ingresses: Store<Entrance<Ingress>>,
    slices: Store<Backends>,
}

impl Copies {
    async fn watch(&self, gateway: &Arc<Gateway>, informers: &Informers) {
        if gateway.options.account.is_none() {
            return;
        }
        let _handlers = Handlers::of(gateway)
            .on(&self.services.changes, |gateway, _| gateway.changed.notify_one())
            .on(&self.ingresses.changes, |gateway, _| gateway.changed.notify_one())
            .on(&self.slices.changes, |gateway, _| gateway.changed.notify_one());
        tokio::join!(
            informers.of::<Service>().labels(keys::HOME).fill(&self.services),
            informers.of::<Ingress>().labels(keys::HOME).fill(&self.ingresses),
            informers.of::<EndpointSlice>().labels(OUR_SLICES).fill(&self.slices),
        );
    }

    fn exposed(&self, namespaces: &[String]) -> BTreeSet<SocketAddrV4> {
        let services = self.services.values();
        let ingresses = self.ingresses.values();
        let behind_ingresses = ingresses.iter().flat_map(|ingress| ingress.services());
        let open = services.iter().flat_map(|service| service.services()).chain(behind_ingresses).collect();
        exposed::endpoints(&open, &self.slices.values(), namespaces)
    }
}

pub(super) async fn run(gateway: Arc<Gateway>) {
    let (pods, tenants, services) = (Store::default(), Store::default(), Store::<Serialized<Service>>::default());
    let copies = Copies::default();
    let endpoints = Arc::new(WorkQueue::new("", "endpoints"));
    let _on_service = Handlers::of(&endpoints).on(&services.changes, |endpoints, _| endpoints.add(()));
    let _handlers = Handlers::of(&gateway).on(&tenants.changes, |gateway, _| gateway.changed.notify_one()).on(
        &pods.changes,
        |gateway, change| {
            if change.old != change.new {
                gateway.changed.notify_one();
            }
        },
    );
    let informers = Informers::new(&gateway.api);
    let of_account = gateway
        .options
        .account
        .as_ref()
        .map(|account| informers.of::<Namespace>().labels(&format!("{}={account}", keys::TENANT)).fill(&tenants));
    let advertise = |()| async {
        let service =
            services.get(&Key::new(&gateway.namespace, UDP_SERVICE)).map(|service| service.open()).unwrap_or_default();
        let found = udp_endpoints(&service, &gateway.api.all().get(&gateway.options.node).await?.unwrap_or_default());
        gateway.endpoints.send_if_modified(|known| std::mem::replace(known, found.clone()) != found);
        Ok(None)
    };
    let (instructions, telling) = (parking_lot::Mutex::new(Routes::default()), WorkQueue::new("", "routes"));
    let tell_agents = |()| async {
        let data = Some(string_map([("routes", &json!(*instructions.lock()).to_string())]));
        let map = ConfigMap { metadata: named(ROUTES), data, ..ConfigMap::default() };
        gateway.api.namespaced(&gateway.namespace).apply(&map).await?;
        tokio::time::sleep(TELLING_SPACING).await;
        Ok(None)
    };
    let steer = async {
        pods.listed("").await;
        let (mut kernel, mut audited) = (Kernel::new(&gateway.namespace), Instant::now());
        loop {
            let audit = audited.elapsed() >= AUDIT_PERIOD;
            audited = if audit { Instant::now() } else { audited };
            let routes = steer(&gateway, &pods, &tenants, &copies, &mut kernel, audit).await;
            if std::mem::replace(&mut *instructions.lock(), routes.clone()) != routes {
                telling.add(());
            }
            tokio::time::sleep(SPACING).await;
            tokio::time::timeout(AUDIT_PERIOD, gateway.changed.notified()).await.ok();
        }
    };
    tokio::join!(
        informers.of::<Pod>().fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed").fill(&pods),
        informers.of::<Service>().namespace(&gateway.namespace).fill(&services),
        futures::future::join_all(of_account),
        copies.watch(&gateway, &informers),
        endpoints.run(1, advertise),
        telling.run(1, tell_agents),
        steer,
    );
}

async fn steer(
    gateway: &Gateway,
    pods: &Store<PodAddresses>,
    tenants: &Store<PartialMetadata>,
    copies: &Copies,
    kernel: &mut Kernel,
    audit: bool,
) -> Routes {
    let is_home = gateway.options.account.is_none();
    let links: Vec<_> = gateway
        .all_links()
        .into_iter()
        .filter_map(|link| link.terms.lock().clone().map(|terms| (link.clone(), terms)))
        .collect();
    let tenants: Vec<_> = tenants.keys(None).into_iter().map(|key| key.name).collect();
    let exposed = copies.exposed(&tenants);
    let attach = |(link, (layout, namespaces)): &(Arc<super::Link>, (Layout, Vec<String>))| {
        let (ours, theirs, open) =
            if is_home { (&layout.home, &layout.peer, namespaces) } else { (&layout.peer, &layout.home, &tenants) };
        let reachable =
            open.iter().flat_map(|namespace| pods.under(namespace, "")).filter_map(|(_, pod)| pod.address).collect();
        Attachment {
            device: link.device.clone(),
            ours: ours.clone(),
            theirs: theirs.clone(),
            reachable,
            is_guarded: !is_home,
            exposed: exposed.clone(),
        }
    };
    let attachments: Vec<_> = links.iter().map(attach).collect();
    let nodes: BTreeMap<_, _> = pods
        .select(|_, pod| pod.node.map(|node| [(pod.address.unwrap_or(node), node), (node, node)]))
        .into_iter()
        .flatten()
        .collect();
    let applied = kernel
        .apply(&Host::gateway(&gateway.namespace, &attachments, &nodes, api_service().filter(|_| is_home)), audit)
        .await;
    for (link, _) in &links {
        link.is_routed.store(applied.is_ok(), Relaxed);
    }
    applied.inspect_err(|error| tracing::error!(%error)).ok();
    let remote: Vec<_> = attachments.iter().flat_map(|link| link.theirs.prefixes()).collect();
    let local: BTreeSet<_> = attachments.iter().flat_map(|link| &link.ours.ranges).map(|alias| alias.range).collect();
    // Home chooses the aliases, so they apply only to its own pods, and only within the pools that no network uses.
    let is_pooled = |range: &&Alias| !is_home && HOME_POOLS.iter().any(|pool| pool.contains(&range.alias));
    let aliases: Vec<_> = attachments.iter().flat_map(|link| &link.ours.ranges).filter(is_pooled).copied().collect();
    let guests = attachments.iter().filter(|_| !is_home).flat_map(|link| &link.reachable).copied().collect();
    let guest_nodes = (!is_home).then(|| {
        let guests = tenants.iter().flat_map(|namespace| pods.under(namespace, ""));
        guests.filter(|(_, pod)| pod.is_on_host_network).filter_map(|(_, pod)| pod.node).collect()
    });
    Routes {
        gateway: gateway.options.address,
        remote,
        local: local.into_iter().collect(),
        aliases,
        guests,
        guest_nodes,
        exposed,
    }
}

fn api_service() -> Option<SocketAddrV4> {
    let variable = |name| std::env::var(name).ok();
    // Some providers put a DNS name in KUBERNETES_SERVICE_HOST.
    let address = ["KUBERNETES_SERVICE_HOST", "KUBERNETES_PORT_443_TCP_ADDR"]
        .into_iter()
        .find_map(|name| variable(name)?.parse().ok())?;
    Some(SocketAddrV4::new(address, variable("KUBERNETES_SERVICE_PORT")?.parse().ok()?))
}

/// What an admin stated, then a load balancer, then the node port on our own node.
fn udp_endpoints(service: &Service, node: &Node) -> Vec<SocketAddr> {
    let port = service.spec.as_ref().and_then(|spec| spec.ports.as_ref()?.first());
    let at = |address: &str, port: i32| Some(SocketAddr::new(address.parse().ok()?, port.try_into().ok()?));
    let stated = service.metadata.annotation(keys::ENDPOINTS).unwrap_or_default().split(',');
    let balancers =
        service.status.iter().filter_map(|status| status.load_balancer.as_ref()?.ingress.as_ref()).flatten();
    let node_addresses = node.status.iter().flat_map(|status| &status.addresses).flatten();
    let stated = stated.filter_map(|endpoint| endpoint.trim().parse().ok());
    stated
        .chain(balancers.filter_map(|ingress| at(ingress.ip.as_ref()?, port?.port)))
        .chain(node_addresses.filter_map(|address| at(&address.address, port?.node_port?)))
        .collect()
}
