//! Keeps the gateway's routes and rules, and its agents' instructions, in step with links and pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Gateway;
use crate::api::keys;
use crate::k8s::informer::Informers;
use crate::k8s::object::{Key, Projection, Serialized, annotation, items, text};
use crate::k8s::{Store, WorkQueue, kind};
use crate::namespaces::plan::Namespace;
use crate::tunnel::kernel::{AUDIT_PERIOD, Kernel};
use crate::tunnel::plan::host::{Attachment, Host, Routes};
use crate::tunnel::plan::{Layout, ROUTES, UDP_SERVICE};

/// Lets a burst of pod changes become one load of the rules.
const SPACING: Duration = Duration::from_millis(100);

#[derive(PartialEq)]
struct PodAddresses {
    /// `None` for a pod that uses its node's address.
    address: Option<Ipv4Addr>,
    /// `None` on a virtual node, where the address leads into another tunnel.
    node: Option<Ipv4Addr>,
}

impl Projection for PodAddresses {
    fn project(pod: Value) -> Option<Self> {
        let address = |list: &str| items(&pod["status"][list]).iter().find_map(|entry| text(&entry["ip"]).parse().ok());
        let is_offloaded =
            annotation(&pod, keys::FOREIGN_POD).is_some() && text(&pod["spec"]["nodeName"]).starts_with("spillway-");
        Some(Self {
            address: address("podIPs").filter(|_| pod["spec"]["hostNetwork"] != true),
            node: address("hostIPs").filter(|_| !is_offloaded),
        })
    }
}

pub(super) async fn run(gateway: Arc<Gateway>) {
    let (pods, tenants, services) =
        (Store::<PodAddresses>::default(), Store::<Namespace>::default(), Store::<Serialized>::default());
    let ([on_pod, on_tenant], endpoints) = (std::array::from_fn(|_| gateway.clone()), WorkQueue::new("", "endpoints"));
    let on_service = endpoints.clone();
    let _triggers = [
        pods.subscribe(move |change| {
            if change.old != change.new {
                on_pod.changed.notify_one();
            }
        }),
        tenants.subscribe(move |_| on_tenant.changed.notify_one()),
        services.subscribe(move |_| on_service.add(())),
    ];
    let informers = Informers::new(&gateway.api);
    let of_account =
        gateway.options.account.as_ref().map(|account| {
            informers.of(kind::NAMESPACES).labels(&format!("{}={account}", keys::TENANT)).fill(&tenants)
        });
    let advertise = |()| async {
        let service =
            services.get(&Key::new(&gateway.namespace, UDP_SERVICE)).map(|service| service.open()).unwrap_or_default();
        let found = udp_endpoints(
            &service,
            &gateway.api.all(kind::NODES).get(&gateway.options.node).await?.unwrap_or_default(),
        );
        gateway.endpoints.send_if_modified(|known| std::mem::replace(known, found.clone()) != found);
        Ok(None)
    };
    let (instructions, telling) = (parking_lot::Mutex::new(Routes::default()), WorkQueue::new("", "routes"));
    let tell_agents = |()| async {
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": ROUTES}, "data": {"routes": json!(*instructions.lock()).to_string()}});
        gateway.api.of(kind::CONFIG_MAPS, &gateway.namespace).apply(ROUTES, &map).await.map(|_| None)
    };
    let steer = async {
        pods.listed("").await;
        let (mut kernel, mut audited) = (Kernel::new(&gateway.namespace), Instant::now());
        loop {
            let audit = audited.elapsed() >= AUDIT_PERIOD;
            audited = if audit { Instant::now() } else { audited };
            let routes = steer(&gateway, &pods, &tenants, &mut kernel, audit).await;
            if std::mem::replace(&mut *instructions.lock(), routes.clone()) != routes {
                telling.add(());
            }
            tokio::time::sleep(SPACING).await;
            tokio::time::timeout(AUDIT_PERIOD, gateway.changed.notified()).await.ok();
        }
    };
    tokio::join!(
        informers.of(kind::PODS).fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed").fill(&pods),
        informers.of(kind::SERVICES).namespace(&gateway.namespace).fill(&services),
        futures::future::join_all(of_account),
        endpoints.run(1, advertise),
        telling.run(1, tell_agents),
        steer,
    );
}

async fn steer(
    gateway: &Gateway,
    pods: &Store<PodAddresses>,
    tenants: &Store<Namespace>,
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
    let attach = |(link, (layout, namespaces)): &(Arc<super::Link>, (Layout, Vec<String>))| {
        let (ours, theirs, open) =
            if is_home { (&layout.home, &layout.peer, namespaces) } else { (&layout.peer, &layout.home, &tenants) };
        let reachable =
            open.iter().flat_map(|namespace| pods.under(namespace, "")).filter_map(|(_, pod)| pod.address).collect();
        Attachment { device: link.device.clone(), ours: ours.clone(), theirs: theirs.clone(), reachable }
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
    Routes { gateway: gateway.options.address, remote, local: local.into_iter().collect() }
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
fn udp_endpoints(service: &Value, node: &Value) -> Vec<SocketAddr> {
    let at = |address: &Value, port: &str| {
        Some(SocketAddr::new(text(address).parse().ok()?, service["spec"]["ports"][0][port].as_u64()?.try_into().ok()?))
    };
    let stated = annotation(service, keys::ENDPOINTS)
        .unwrap_or_default()
        .split(',')
        .filter_map(|endpoint| endpoint.trim().parse().ok());
    let balanced =
        items(&service["status"]["loadBalancer"]["ingress"]).iter().filter_map(|ingress| at(&ingress["ip"], "port"));
    stated
        .chain(balanced)
        .chain(items(&node["status"]["addresses"]).iter().filter_map(|address| at(&address["address"], "nodePort")))
        .collect()
}
