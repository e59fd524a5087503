//! Keeps the gateway's routes and rules, and its agents' instructions, in step with links and pods.
//!
//! A *link* is the tunnel between home and one peer, and an *agent* is the daemon on each node that sends traffic to
//! the gateway. A link's *layout* gives each pod range an *alias*, the prefix under which it shows in the other
//! cluster.

use std::collections::BTreeSet;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ConfigMap;
use parking_lot::Mutex;
use serde_json::json;

use super::inventory::Inventory;
use super::link::{Link, Settings};
use super::{Gateway, endpoints};
use crate::k8s::informer::Informers;
use crate::k8s::object::{named, string_map};
use crate::k8s::{Error, RequeueAfter, WorkQueue};
use crate::model::network::layout::Alias;
use crate::tunnel::kernel::{AUDIT_PERIOD, Kernel};
use crate::tunnel::plan::aliases::HOME_POOLS;
use crate::tunnel::plan::host::{Attachment, Host, Routes};
use crate::tunnel::plan::{ROUTES, ROUTES_KEY};

/// This pause after each pass lets a burst of pod changes become one load of the rules.
const PASS_SPACING: Duration = Duration::from_millis(100);
/// The agents' instructions change at most this often, since every node then reloads its rules.
const PUBLISH_SPACING: Duration = Duration::from_secs(1);

pub(super) async fn run(gateway: Arc<Gateway>) {
    let informers = Informers::new(&gateway.api);
    let router = Router {
        gateway: &gateway,
        inventory: Inventory::default(),
        routes: Mutex::default(),
        publishing: WorkQueue::new("", "routes"),
    };
    tokio::join!(
        router.inventory.watch(&gateway, &informers),
        endpoints::follow(&gateway, &informers),
        router.publishing.run(1, |()| router.publish_routes()),
        router.keep_routing(),
    );
}

/// The controller of the gateway's kernel and of the agents' ConfigMap.
struct Router<'a> {
    gateway: &'a Gateway,
    inventory: Inventory,
    /// The latest instructions for the agents.
    routes: Mutex<Routes>,
    /// Writes those instructions, and tries again if that fails, without holding up the kernel.
    publishing: WorkQueue<()>,
}

impl Router<'_> {
    async fn keep_routing(&self) {
        self.inventory.pods_listed().await;
        let mut kernel = Kernel::new(&self.gateway.namespace);
        let mut last_audit = Instant::now();
        loop {
            let audit = last_audit.elapsed() >= AUDIT_PERIOD;
            if audit {
                last_audit = Instant::now();
            }
            self.reconcile(&mut kernel, audit).await;
            tokio::time::sleep(PASS_SPACING).await;
            tokio::time::timeout(AUDIT_PERIOD, self.gateway.changed.notified()).await.ok();
        }
    }

    /// With `audit`, the pass also checks that nobody has changed our routes and rules in the kernel.
    async fn reconcile(&self, kernel: &mut Kernel, audit: bool) {
        let foreign_namespaces = self.inventory.foreign_namespaces();
        // These are the backends at home that anyone on the peer may call.
        let exposed = self.inventory.exposed(&foreign_namespaces);
        let mut links = Vec::new();
        let mut attachments = Vec::new();
        for link in self.gateway.all_links() {
            let Some(settings) = link.settings.lock().clone() else { continue };
            attachments.push(self.attachment(&link, settings, &foreign_namespaces, &exposed));
            links.push(link);
        }

        let api = if self.gateway.is_at_home() { api_service() } else { None };
        let host = Host::gateway(&self.gateway.namespace, &attachments, &self.inventory.node_of_each_address(), api);
        let applied = kernel.apply(&host, audit).await;
        for link in links {
            link.is_routed.store(applied.is_ok(), Relaxed);
        }
        if let Err(error) = applied {
            tracing::error!(%error);
        }

        let routes = self.routes_for_agents(&attachments, &foreign_namespaces, exposed);
        let has_changed = *self.routes.lock() != routes;
        if has_changed {
            *self.routes.lock() = routes;
            self.publishing.add(());
        }
    }

    /// Describes a link for the kernel, as seen from this gateway's side of it.
    fn attachment(
        &self,
        link: &Link,
        settings: Settings,
        foreign_namespaces: &[String],
        exposed: &BTreeSet<SocketAddrV4>,
    ) -> Attachment {
        let Settings { layout, namespaces } = settings;
        if self.gateway.is_at_home() {
            Attachment {
                device: link.device.clone(),
                ours: layout.home,
                theirs: layout.peer,
                reachable: self.inventory.pod_addresses(&namespaces),
                is_guarded: false,
                exposed: BTreeSet::new(),
            }
        } else {
            Attachment {
                device: link.device.clone(),
                ours: layout.peer,
                theirs: layout.home,
                reachable: self.inventory.pod_addresses(foreign_namespaces),
                is_guarded: true,
                exposed: exposed.clone(),
            }
        }
    }

    fn routes_for_agents(
        &self,
        links: &[Attachment],
        foreign_namespaces: &[String],
        exposed: BTreeSet<SocketAddrV4>,
    ) -> Routes {
        let our_aliases = || links.iter().flat_map(|link| &link.ours.ranges);
        let local: BTreeSet<_> = our_aliases().map(|alias| alias.range).collect();
        let routes = Routes {
            gateway: self.gateway.options.address,
            remote: links.iter().flat_map(|link| link.theirs.prefixes()).collect(),
            local: local.into_iter().collect(),
            ..Routes::default()
        };
        if self.gateway.is_at_home() {
            return routes;
        }
        // Home chooses the aliases, so the agents apply them only for home's foreign pods, and only within
        // `HOME_POOLS`, which no real network uses.
        let is_in_a_pool = |alias: &Alias| HOME_POOLS.iter().any(|pool| pool.contains(&alias.alias));
        Routes {
            aliases: our_aliases().copied().filter(is_in_a_pool).collect(),
            foreign_pods: links.iter().flat_map(|link| &link.reachable).copied().collect(),
            host_network_nodes: Some(self.inventory.host_network_nodes(foreign_namespaces)),
            exposed,
            ..routes
        }
    }

    async fn publish_routes(&self) -> Result<RequeueAfter, Error> {
        let routes = json!(*self.routes.lock()).to_string();
        let data = string_map([(ROUTES_KEY, &routes)]);
        let map = ConfigMap { metadata: named(ROUTES), data: Some(data), ..ConfigMap::default() };
        self.gateway.api.namespaced(&self.gateway.namespace).apply(&map).await?;
        tokio::time::sleep(PUBLISH_SPACING).await;
        Ok(None)
    }
}

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

/// The address of the Service `kubernetes`, as the kubelet has told this pod.
fn api_service() -> Option<SocketAddrV4> {
    // Some providers put a DNS name in KUBERNETES_SERVICE_HOST.
    let address = variable("KUBERNETES_SERVICE_HOST").or_else(|| variable("KUBERNETES_PORT_443_TCP_ADDR"))?;
    Some(SocketAddrV4::new(address, variable("KUBERNETES_SERVICE_PORT")?))
}
