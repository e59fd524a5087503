//! Writes a ForeignCluster's status, and keeps its gauges.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use crate::api::condition::{self, Finding, Verdict};
use crate::api::foreign_cluster::NetworkMode;
use crate::cluster::{Peer, State, kind_of};
use crate::k8s::error::Absence;
use crate::k8s::events::Notice;
use crate::k8s::object::Key;
use crate::k8s::problems::{Trouble, Troubles};
use crate::k8s::{Again, Error, Queue, kind};
use crate::pods::plan::Phase;
use crate::reflection::plan::Reflected;
use crate::telemetry::metrics::METRICS;

const GAUGE_PERIOD: Duration = Duration::from_secs(5);

pub async fn run(peer: Arc<Peer>) {
    let queue = Queue::new(&peer.name, "status");
    let (on_edit, name) = (queue.clone(), peer.name.clone());
    let _trigger =
        peer.home.foreign_clusters.subscribe(move |change| on_edit.extend((change.key.name == name).then_some(())));
    let _troubles = peer.troubles().map(|troubles| {
        let on_trouble = queue.clone();
        troubles.subscribe(move |_| on_trouble.add(()))
    });
    let follow = async {
        let (mut state, mut certificate) = (peer.state.subscribe(), peer.home.kubelet_api.subscribe());
        loop {
            let verdict = certificate.borrow_and_update().clone();
            verdict.into_iter().for_each(|verdict| _ = peer.judge(condition::KUBELET_API_READY, verdict));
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
fn readiness(peer: &Peer, state: &State) -> Option<Verdict> {
    if let Some(teardown) = state.verdicts.get(condition::READY) {
        return Some(teardown.clone());
    }
    Some(match state.health()?.clone() {
        Ok(_) if let Some(stale) = peer.troubles().into_iter().find_map(Troubles::stale_everywhere) => Err(stale),
        Ok(_) => {
            state.verdicts.get(condition::NETWORK_READY)?;
            state.verdicts.get(condition::NODES_READY)?.clone().map(|nodes| Finding::new("Ready", nodes.message))
        }
        down => down,
    })
}

fn synced(peer: &Peer) -> Verdict {
    // An unreadable resource of ours has a condition of its own.
    let matters =
        |trouble: &Trouble| ![kind::FOREIGN_CLUSTERS, kind::OFFLOADINGS].contains(&trouble.kind) || trouble.is_stale();
    let trouble = peer.troubles().into_iter().find_map(|troubles| troubles.find(matters));
    trouble.map_or_else(|| Ok(Finding::new("Synced", "Every watch works, and every object can be read.")), Err)
}

async fn write(peer: &Peer) -> Result<Again, Error> {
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
    for (kind, verdict) in state.verdicts.iter().chain([(&condition::READY, &ready), (&condition::SYNCED, &synced)]) {
        let is_news = condition::find(&status.conditions, kind)
            .is_none_or(|old| verdict.as_ref().is_err_and(|finding| finding.reason != old.reason));
        if let Some(finding) = verdict.as_ref().err().filter(|_| is_news && *kind == condition::READY) {
            peer.recorder.record(Notice::warning(
                kind::FOREIGN_CLUSTERS,
                &Key::global(&peer.name),
                old.metadata.uid.as_deref().unwrap_or_default(),
                finding,
            ));
        }
        condition::set(&mut status.conditions, kind, verdict, generation, Timestamp::now());
        METRICS.peer_condition.with_label_values(&[peer.name.as_str(), kind]).set(verdict.is_ok().into());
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
            .set(peer.ours.shelf(kind).count() as i64);
    }
}
