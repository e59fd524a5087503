//! Keeps one peer's virtual nodes registered, up to date and beating.

mod heartbeat;
pub mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;

use crate::api::condition::{self, Cause};
use crate::cluster::Peer;
use crate::k8s::names::enumerate;
use crate::k8s::object::{Key, uid_of};
use crate::k8s::rate_limiter::RateLimiter;
use crate::k8s::{Error, RequeueAfter, WorkQueue, kind};
use crate::pods::plan::record::was_started;
use plan::partition::VirtualNodeSpec;
use plan::{Wanted, capacity};

/// A busy peer's free capacity changes all the time; home's scheduler does not need each step.
const WRITE_SPACING: Duration = Duration::from_secs(1);
const RECHECK: Duration = Duration::from_secs(60);

pub use heartbeat::run as heartbeat;

pub async fn run(peer: Arc<Peer>) {
    let queue = WorkQueue::new(&peer.name, "nodes");
    let refresh = {
        let (queue, count) = (queue.clone(), peer.node_specs.len());
        move || queue.extend(0..count)
    };
    let [on_own, on_node, on_other_pod] = std::array::from_fn(|_| refresh.clone());
    let name = peer.name.clone();
    let _triggers = [
        peer.home.nodes.subscribe(move |change| {
            if change.old.iter().chain(&change.new).any(|node| node.of_peer(&name).is_some()) {
                on_own();
            }
        }),
        peer.nodes.subscribe(move |change| {
            if change.old != change.new {
                on_node();
            }
        }),
        peer.other_pods.subscribe(move |change| {
            if change.old != change.new {
                on_other_pod();
            }
        }),
    ];
    let on_state = async {
        let mut state = peer.state.subscribe();
        refresh();
        while state.changed().await.is_ok() {
            refresh();
        }
    };
    let on_listed = async {
        peer.nodes.listed("").await;
        for scope in peer.other_pod_scopes() {
            peer.other_pods.listed(&scope).await;
        }
        refresh();
    };
    let (peer, outcomes, limiter) =
        (&peer, &Mutex::default(), &RateLimiter::new(WRITE_SPACING / 2, 10 * peer.node_specs.len() as u32));
    let work = |index: usize| async move {
        let node_spec = &peer.node_specs[index];
        limiter.turn().await;
        let outcome = reconcile(peer, node_spec).await;
        set_condition(peer, node_spec, &outcome, outcomes);
        outcome
    };
    tokio::join!(queue.run(peer.node_specs.len(), work), on_state, on_listed);
}

fn set_condition(
    peer: &Peer,
    node_spec: &VirtualNodeSpec,
    outcome: &Result<RequeueAfter, Error>,
    refusals: &Mutex<BTreeMap<String, String>>,
) {
    let mut refusals = refusals.lock();
    match outcome {
        Err(error) if error.is_refusal() => {
            drop(refusals.insert(node_spec.name.clone(), format!("Node {}: {error}", node_spec.name)))
        }
        Err(_) => {}
        Ok(_) => drop(refusals.remove(&node_spec.name)),
    }
    let wanted: Vec<_> =
        peer.node_specs.iter().filter(|node_spec| !node_spec.retired).map(|node_spec| &node_spec.name).collect();
    let foreign: Vec<_> = wanted.iter().filter(|name| peer.is_name_taken(name)).collect();
    let condition_status = if !foreign.is_empty() {
        Err(Cause::new(
            "NodeNameTaken",
            format!(
                "A node that is not ours is named {}. Remove it, or give the ForeignCluster another name.",
                enumerate(foreign)
            ),
        ))
    } else if let Some(resource) = peer.node_specs.iter().find_map(capacity::uncountable) {
        Err(Cause::new(
            "CapacityTooLarge",
            format!("The fixed capacity of {resource} cannot be counted. Use at most 1e24, in at most 30 digits."),
        ))
    } else if !refusals.is_empty() {
        Err(Cause::new("NodeRefused", enumerate(refusals.values())))
    } else if wanted.iter().all(|name| live(peer, name).is_some()) {
        Ok(Cause::new("Registered", format!("Shown as {}.", enumerate(&wanted))))
    } else {
        Err(Cause::new("Registering", "The virtual nodes appear once the peer has been read."))
    };
    peer.set_condition(condition::NODES_READY, condition_status);
}

fn live(peer: &Peer, name: &str) -> Option<Value> {
    Some(peer.home.nodes.get(&Key::global(name))?.of_peer(&peer.name)?.object.open())
}

async fn reconcile(peer: &Peer, node_spec: &VirtualNodeSpec) -> Result<RequeueAfter, Error> {
    let state = peer.state.borrow().clone();
    let Some(health) = state.health() else { return Ok(None) };
    let (nodes, key) = (peer.home_api.all(kind::NODES), Key::global(&node_spec.name));
    let existing = live(peer, &node_spec.name);
    if node_spec.retired && is_drained(peer, node_spec).await {
        return remove(peer, node_spec, existing).await;
    }
    let is_read =
        !node_spec.retired && peer.nodes.is_listed("") && (node_spec.is_fixed() || peer.are_other_pods_listed());
    let backing = is_read.then(|| {
        let real = peer.nodes.values();
        let real = || real.iter().map(Arc::as_ref);
        (plan::inherited_labels(node_spec, real()), capacity::allocatable(node_spec, real(), &peer.usage_of_others()))
    });
    let wanted = Wanted {
        peer: &peer.name,
        peer_uid: peer.resource.metadata.uid.as_deref().unwrap_or_default(),
        node_spec,
        suspended: peer.spec().suspend,
        health,
        backing,
        kubelet: (peer.home.settings.address, peer.ports.get(&node_spec.name).copied().unwrap_or_default()).into(),
        version: state.identity.as_ref().map(|identity| identity.version.as_str()),
    };
    let written = match existing {
        Some(old) => {
            let respecified = nodes.change(None, &old, &wanted.with_spec(&old)).await?;
            let old = respecified.as_ref().unwrap_or(&old);
            nodes.change(Some("status"), old, &wanted.with_status(old, Timestamp::now())).await?.or(respecified)
        }
        // Home deletes the pods of a missing node, so one that has pods comes back even while the peer is down.
        None if peer.home.nodes.get(&key).is_none()
            && (is_read || peer.home_pods.values().iter().any(|pod| *pod.node == node_spec.name)) =>
        {
            Some(nodes.create(&wanted.with_status(&wanted.with_spec(&Value::Null), Timestamp::now())).await?)
        }
        None => None,
    };
    if let Some(written) = written {
        peer.home.nodes.note("", key, written);
    }
    Ok(Some(if node_spec.retired { WRITE_SPACING } else { RECHECK }))
}

async fn is_drained(peer: &Peer, node_spec: &VirtualNodeSpec) -> bool {
    peer.home_pods.listed(&node_spec.name).await;
    let unfinished = peer
        .home_pods
        .select(|key, pod| (*pod.node == node_spec.name && !pod.phase.is_final()).then(|| (key.clone(), pod.clone())));
    unfinished.iter().all(|(key, pod)| peer.ours.pods_of(key).is_empty() && !was_started(&pod.object.open()))
}

/// The node goes first, so that nothing more is bound to it. Its remaining pods are finished or never started.
async fn remove(peer: &Peer, node_spec: &VirtualNodeSpec, node: Option<Value>) -> Result<RequeueAfter, Error> {
    if let Some(node) = node {
        tracing::info!(node = node_spec.name, "removing the drained node");
        peer.home_api.all(kind::NODES).delete(&node_spec.name, uid_of(&node), None).await?;
    }
    let left = peer
        .home_pods
        .select(|key, pod| (*pod.node == node_spec.name && !pod.is_deleting()).then(|| (key.clone(), pod.clone())));
    for (key, pod) in &left {
        peer.home_api.of(kind::PODS, &key.namespace).delete(&key.name, pod.uid(), None).await?;
    }
    Ok(peer.is_leaving().then_some(WRITE_SPACING))
}
