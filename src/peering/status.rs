//! Writes a ForeignCluster's status, and keeps its gauges.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use crate::api::condition::{self, Cause, ConditionStatus};
use crate::api::foreign_cluster::NetworkMode;
use crate::cluster::{Peer, State, kind_of};
use crate::k8s::error::Absence;
use crate::k8s::events::Notice;
use crate::k8s::object::Key;
use crate::k8s::problems::{Problem, Problems};
use crate::k8s::{Error, RequeueAfter, WorkQueue, kind};
use crate::pods::plan::Phase;
use crate::reflection::plan::Reflected;
use crate::telemetry::metrics::METRICS;

const GAUGE_PERIOD: Duration = Duration::from_secs(5);

pub async fn run(peer: Arc<Peer>) {
    let queue = WorkQueue::new(&peer.name, "status");
    let (on_edit, name) = (queue.clone(), peer.name.clone());
    let _trigger =
        peer.home.foreign_clusters.subscribe(move |change| on_edit.extend((change.key.name == name).then_some(())));
    let _troubles = peer.problems().map(|problems| {
        let on_trouble = queue.clone();
        problems.subscribe(move |_| on_trouble.add(()))
    });
    let follow = async {
        let (mut state, mut certificate) = (peer.state.subscribe(), peer.home.kubelet_api.subscribe());
        loop {
            let condition_status = certificate.borrow_and_update().clone();
            condition_status
                .into_iter()
                .for_each(|condition_status| _ = peer.set_condition(condition::KUBELET_API_READY, condition_status));
            queue.add(());
            tokio::select! {
                _ = state.changed() => {}
                _ = certificate.changed() => {}
            }
        }
    };
    let gauges = async {
        loop {
            count(&peer);
            tokio::time::sleep(GAUGE_PERIOD).await;
        }
    };
    tokio::join!(follow, gauges, queue.run(1, |()| write(&peer)));
}

/// Ready means that pods can be offloaded. The other conditions say what else works.
fn readiness(peer: &Peer, state: &State) -> Option<ConditionStatus> {
    if let Some(teardown) = state.conditions.get(condition::READY) {
        return Some(teardown.clone());
    }
    Some(match state.health()?.clone() {
        Ok(_) if let Some(stale) = peer.problems().into_iter().find_map(Problems::stale_everywhere) => Err(stale),
        Ok(_) => {
            state.conditions.get(condition::NETWORK_READY)?;
            state.conditions.get(condition::NODES_READY)?.clone().map(|nodes| Cause::new("Ready", nodes.message))
        }
        down => down,
    })
}

fn synced(peer: &Peer) -> ConditionStatus {
    // An unreadable resource of ours has a condition of its own.
    let matters =
        |problem: &Problem| ![kind::FOREIGN_CLUSTERS, kind::OFFLOADINGS].contains(&problem.kind) || problem.is_stale();
    let problem = peer.problems().into_iter().find_map(|problems| problems.find(matters));
    problem.map_or_else(|| Ok(Cause::new("Synced", "Every watch works, and every object can be read.")), Err)
}

async fn write(peer: &Peer) -> Result<RequeueAfter, Error> {
    if peer.home.unreadable_peer(&peer.name).is_some() {
        return Ok(None);
    }
    let synced = synced(peer);
    let (state, old) = (peer.state.borrow().clone(), peer.latest());
    let Some(ready) = readiness(peer, &state).filter(|_| old.metadata.uid == peer.resource.metadata.uid) else {
        return Ok(None);
    };
    let (mut new, generation) = ((*old).clone(), peer.resource.metadata.generation);
    let status = new.status.get_or_insert_default();
    status.observed_generation = generation;
    if let Some(identity) = &state.identity {
        (status.cluster_id, status.version) = (Some(identity.cluster_id.clone()), Some(identity.version.clone()));
        status.reserved_namespaces = identity.terms.iter().flat_map(|terms| terms.reserved.clone()).collect();
        status.account = identity.terms.as_ref().map(|terms| terms.account.clone());
    }
    if let Some(addressing) = &state.addressing
        && (addressing.layout.is_some() || peer.spec().network.mode != NetworkMode::Tunnel)
    {
        status.tunnel = serde_json::from_value(json!(addressing.layout)).unwrap_or_default();
    }
    for (kind, condition_status) in
        state.conditions.iter().chain([(&condition::READY, &ready), (&condition::SYNCED, &synced)])
    {
        let is_news = condition::find(&status.conditions, kind)
            .is_none_or(|old| condition_status.as_ref().is_err_and(|cause| cause.reason != old.reason));
        if let Some(cause) = condition_status.as_ref().err().filter(|_| is_news && *kind == condition::READY) {
            peer.recorder.record(Notice::warning(
                kind::FOREIGN_CLUSTERS,
                &Key::global(&peer.name),
                old.metadata.uid.as_deref().unwrap_or_default(),
                cause,
            ));
        }
        condition::set(&mut status.conditions, kind, condition_status, generation, Timestamp::now());
        METRICS.peer_condition.with_label_values(&[peer.name.as_str(), kind]).set(condition_status.is_ok().into());
    }
    let written =
        peer.home_api.all(kind::FOREIGN_CLUSTERS).change(Some("status"), &json!(*old), &json!(new)).await.found()?;
    written
        .flatten()
        .into_iter()
        .for_each(|written| peer.home.foreign_clusters.note("", Key::global(&peer.name), written));
    Ok(None)
}

fn count(peer: &Peer) {
    let phases = peer.home_pods.select(|_, pod| Some(pod.phase));
    for phase in Phase::ALL {
        METRICS
            .pods
            .with_label_values(&[peer.name.as_str(), phase.name()])
            .set(phases.iter().filter(|found| **found == phase).count() as i64);
    }
    for kind in Reflected::ALL {
        METRICS
            .reflected
            .with_label_values(&[peer.name.as_str(), kind_of(kind).name])
            .set(peer.ours.store(kind).count() as i64);
    }
}
