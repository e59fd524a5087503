//! Lists the pods and groups that wait for a place, or for their peer to answer again.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Event, Pod};
use serde::Serialize;

use crate::api::reason::Reason;
use crate::cli::output::one_line;
use crate::k8s::Cluster;
use crate::k8s::object::MetaExt;
use crate::model::pod::info::PodInfo;

const MOST_ROWS: usize = 20;

/// A row stands for one group, or for the pods of one template.
#[derive(Serialize)]
pub struct Waiting {
    namespace: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<String>,
    pods: Vec<String>,
    /// The reason and the message come from the first pod's status, or from Spillway's last Event on it, if there is one.
    reason: Option<String>,
    message: Option<String>,
}

fn is_on_unavailable_peer(pod: &Pod) -> bool {
    let reason = pod.status.as_ref().and_then(|status| status.reason.as_ref());
    reason.is_some_and(|reason| *reason == Reason::PeerUnavailable)
}

/// Gives one row for the pods that each controller has on each virtual node.
pub fn on_unavailable_peers(pods: &[&Pod]) -> Vec<Waiting> {
    let mut rows = BTreeMap::new();
    for pod in pods.iter().filter(|pod| is_on_unavailable_peer(pod)) {
        let namespace = pod.metadata.namespace();
        let workload = pod.metadata.controller().map_or(pod.metadata.uid(), |controller| &controller.uid);
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
        let row = rows.entry((namespace, workload, node)).or_insert_with(|| Waiting {
            namespace: namespace.to_owned(),
            group: None,
            pods: Vec::new(),
            reason: Some(Reason::PeerUnavailable.name().to_owned()),
            message: pod.status.as_ref().and_then(|status| status.message.clone()),
        });
        row.pods.push(pod.metadata.name().to_owned());
    }
    rows.into_values().collect()
}

/// Gives the rows of the pods that have no node, in the order in which they would get one. `is_shown` chooses namespaces.
pub async fn unbound(api: &Cluster, is_shown: impl Fn(&str) -> bool) -> Result<Vec<Waiting>> {
    let mut unbound = api.all::<Pod>().fields("spec.nodeName=,status.phase=Pending").list_as::<PodInfo>().await?;
    unbound.retain(|pod| pod.is_waiting() && is_shown(&pod.key.namespace));
    unbound.sort_by(|one, other| one.turn().cmp(&other.turn()));
    let mut rows = Vec::new();
    let mut row_of_workload = BTreeMap::new();
    let mut events_by_namespace = BTreeMap::new();
    for pod in &unbound {
        let namespace = &pod.key.namespace;
        if !events_by_namespace.contains_key(namespace) {
            // The reasons are only an aid, so Events that may not be read are passed over.
            let events = api.namespaced::<Event>(namespace).fields("source=spillway").list().await;
            events_by_namespace.insert(namespace, events.unwrap_or_default());
        }
        // A pod's workload is its group, or else its controller.
        let workload = (namespace, pod.workload().unwrap_or(&pod.uid));
        let index = *row_of_workload.entry(workload).or_insert(rows.len());
        match rows.get_mut(index) {
            Some(Waiting { pods, .. }) => pods.push(pod.key.name.clone()),
            None => rows.push(row_starting_with(pod, &events_by_namespace[namespace])),
        }
    }
    Ok(rows)
}

fn row_starting_with(pod: &PodInfo, events: &[Event]) -> Waiting {
    let about_pod = events.iter().filter(|event| event.involved_object.uid.as_deref() == Some(&pod.uid));
    let last = about_pod.max_by_key(|event| &event.last_timestamp).cloned().unwrap_or_default();
    Waiting {
        namespace: pod.key.namespace.clone(),
        group: pod.membership.as_ref().map(|membership| membership.group.clone()),
        pods: vec![pod.key.name.clone()],
        reason: last.reason,
        message: last.message,
    }
}

pub fn render(rows: &[Waiting]) -> Vec<String> {
    if rows.is_empty() {
        return Vec::new();
    }
    let mut lines = vec!["\nWAITING".to_owned()];
    for Waiting { namespace, group, pods, reason, message } in rows.iter().take(MOST_ROWS) {
        let Some((first, others)) = pods.split_first() else { continue };
        let who = match group {
            Some(group) => format!("group {group}, {} waiting", pods.len()),
            None if others.is_empty() => first.clone(),
            None => format!("{first} and {} like it", others.len()),
        };
        let why = match (reason, message) {
            (Some(reason), Some(message)) => format!("{reason}: {message}"),
            _ => format!("To see why: spillway explain -n {namespace} {first}"),
        };
        lines.push(one_line(&format!("{namespace}  {who}")));
        lines.push(one_line(&format!("  {why}")));
    }
    if rows.len() > MOST_ROWS {
        lines.push(format!("{} more; -o json lists them all", rows.len() - MOST_ROWS));
    }
    lines
}
