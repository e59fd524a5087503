//! All the tasks of one peer. They start and stop together, and share nothing with another peer's.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::supervisor::Shared;
use crate::api::ForeignCluster;
use crate::cluster::{Home, Peer};
use crate::k8s::fence::Fence;
use crate::k8s::object::Key;
use crate::k8s::{Cluster, kind};
use crate::nodes::plan::partition::{self, VirtualNodeSpec};
use crate::peering::{self, status, teardown};
use crate::{kubelet, network, nodes, pods, reflection};

const RESTART_PAUSE: Duration = Duration::from_secs(1);

pub(super) async fn run(shared: &Shared, resource: Arc<ForeignCluster>, fence: &Fence) {
    loop {
        match attempt(shared, &resource, fence).await {
            Ok(()) => tracing::info!("starting afresh with this peer"),
            Err(error) => tracing::error!(%error, "cannot listen for the kubelet API"),
        }
        tokio::time::sleep(RESTART_PAUSE).await;
    }
}

/// The nodes that the spec asks for, and those that it no longer does.
fn node_specs(home: &Home, name: &str, resource: &ForeignCluster) -> Vec<VirtualNodeSpec> {
    let mut node_specs = partition::node_specs(name, &resource.spec);
    node_specs.iter_mut().for_each(|node_spec| node_spec.retired = resource.metadata.deletion_timestamp.is_some());
    let existing = home.nodes.select(|key, node| node.of_peer(name).map(|_| key.name.clone()));
    let retired: Vec<_> =
        existing.into_iter().filter(|node| node_specs.iter().all(|node_spec| node_spec.name != *node)).collect();
    node_specs.extend(retired.into_iter().map(|name| VirtualNodeSpec {
        name,
        retired: true,
        ..VirtualNodeSpec::default()
    }));
    node_specs
}

async fn attempt(
    Shared { home, peers, kubelet, .. }: &Shared,
    resource: &Arc<ForeignCluster>,
    fence: &Fence,
) -> std::io::Result<()> {
    let name = resource.metadata.name.as_deref().unwrap_or_default();
    let (node_specs, mut listeners, mut ports) = (node_specs(home, name, resource), Vec::new(), Vec::new());
    for node_spec in &node_specs {
        let node = home
            .nodes
            .get(&Key::global(&node_spec.name))
            .and_then(|node| Some(node.as_virtual()?.object.open()))
            .unwrap_or_default();
        let listener = kubelet
            .listen(
                node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
                    .as_u64()
                    .and_then(|port| port.try_into().ok()),
            )
            .await?;
        ports.push((node_spec.name.clone(), listener.local_addr()?.port()));
        listeners.push(listener);
    }
    let mut tasks = JoinSet::new();
    // Stopping the watches empties the caches, so writing must end first. Declared after the tasks, this is dropped before them.
    let (fence, writing) = fence.branch();
    let (home_api, api) = (home.api.for_peer(name).fenced(&fence), Cluster::unconfigured("peer", name).fenced(&fence));
    let peer = Arc::new(Peer::new(
        home.clone(),
        resource.clone(),
        node_specs,
        ports.into_iter().collect(),
        home_api,
        api.clone(),
    ));
    let _registration = peers.register(&peer);

    for task in features(&peer, api) {
        tasks.spawn(task.in_current_span());
    }
    tokio::select! {
        _ = tasks.join_next() => {}
        () = kubelet.accept(&listeners) => {}
    }
    drop(writing);
    tasks.shutdown().await;
    Ok(())
}

/// Only the peering itself gets the whole of the peer's API.
fn features(peer: &Arc<Peer>, api: Cluster) -> Vec<BoxFuture<'static, ()>> {
    let recording = peer.clone();
    let mut tasks = vec![
        watch(peer.clone()).boxed(),
        async move { recording.recorder.run(&recording.home_api).await }.boxed(),
        peering::health::run(peer.clone(), api.clone()).boxed(),
        crate::namespaces::run(peer.clone(), api).boxed(),
        network::run(peer.clone()).boxed(),
        nodes::run(peer.clone()).boxed(),
        nodes::heartbeat(peer.clone()).boxed(),
        pods::run(peer.clone()).boxed(),
        pods::events::run(peer.clone()).boxed(),
        reflection::run(peer.clone()).boxed(),
        kubelet::usage::discover(peer.clone()).boxed(),
        status::run(peer.clone()).boxed(),
    ];
    tasks.extend(peer.is_leaving().then(|| teardown::run(peer.clone()).boxed()));
    tasks
}

/// Ends, and so restarts the session, when one of our node names is taken or freed by a node that is not ours.
async fn watch(peer: Arc<Peer>) {
    let changed = Arc::new(Notify::new());
    let on_node = changed.clone();
    let _trigger = peer.home.nodes.subscribe(move |_| on_node.notify_one());
    let taken = || peer.node_specs.iter().map(|node_spec| peer.is_name_taken(&node_spec.name)).collect::<Vec<_>>();
    let taken_at_start = taken();
    // The pods of someone else's node are none of our business.
    let bound = peer.node_specs.iter().zip(&taken_at_start).filter_map(|(node_spec, is_taken)| {
        if *is_taken {
            peer.home_pods.declare_empty(&node_spec.name);
        }
        (!is_taken).then(|| {
            peer.home_informers
                .of(kind::PODS)
                .fields(&format!("spec.nodeName={}", node_spec.name))
                .scope(&node_spec.name)
                .fill(&peer.home_pods)
        })
    });
    let bound = join_all(bound);
    let names_change = async {
        while taken() == taken_at_start {
            changed.notified().await;
        }
    };
    let abroad = async {
        peer.until(|state| state.is_up()).await;
        let other_pods = peer.other_pod_scopes().into_iter().filter(|_| peer.reads_all_pods()).map(|selector| {
            peer.informers
                .of(kind::PODS)
                .labels(&selector)
                .scope(&selector)
                .fields("spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed")
                .fill(&peer.other_pods)
        });
        tokio::join!(peer.informers.of(kind::NODES).fill(&peer.nodes), join_all(other_pods));
    };
    tokio::select! {
     _ = futures::future::join(bound, abroad) => {}
     () = names_change => {}
    }
}
