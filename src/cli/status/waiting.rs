//! The pods and groups that wait for a place, or for their peer to answer again.

use std::collections::BTreeMap;

use anyhow::Result;
use k8s_openapi::api::core::v1::{Event, Pod};
use serde::Serialize;

use crate::api::reason::Reason;
use crate::cli::output::one_line;
use crate::k8s::Cluster;
use crate::k8s::object::MetaExt;
use crate::placement::plan::pod_info::PodInfo;

const SHOWN: usize = 20;

/// One group, or the pods of one template.
#[derive(Serialize)]
pub struct Waiting {
    namespace: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<String>,
    pods: Vec<String>,
    /// From the first pod's status, or from Spillway's last Event on it, if there is one.
    reason: Option<String>,
    message: Option<String>,
}

pub fn is_on_silent_peer(pod: &Pod) -> bool {
    let reason = pod.status.as_ref().and_then(|status| status.reason.as_ref());
    reason.is_some_and(|reason| *reason == Reason::PeerUnavailable)
}

/// One row for the pods that each controller has on each virtual node.
pub fn on_silent_peers(pods: &[Pod]) -> Vec<Waiting> {
    let mut rows = BTreeMap::new();
    for pod in pods {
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

pub async fn gather(api: &Cluster, is_shown: impl Fn(&str) -> bool) -> Result<Vec<Waiting>> {
    let mut unbound = api.all::<Pod>().fields("spec.nodeName=,status.phase=Pending").list_as::<PodInfo>().await?;
    unbound.retain(|pod| pod.is_waiting() && is_shown(&pod.key.namespace));
    unbound.sort_by(|one, other| one.turn().cmp(&other.turn()));
    let (mut rows, mut places, mut events) = (Vec::<Waiting>::new(), BTreeMap::new(), BTreeMap::new());
    for pod in &unbound {
        let namespace = &pod.key.namespace;
        if !events.contains_key(namespace) {
            // The reasons are only an aid, so Events that may not be read are passed over.
            events.insert(
                namespace,
                api.namespaced::<Event>(namespace).fields("source=spillway").list().await.unwrap_or_default(),
            );
        }
        let place = *places.entry((namespace, pod.workload().unwrap_or(&pod.uid))).or_insert_with(|| {
            let own = events[namespace].iter().filter(|event| event.involved_object.uid.as_deref() == Some(&pod.uid));
            let last = own.max_by_key(|event| &event.last_timestamp).cloned().unwrap_or_default();
            let group = pod.membership.as_ref().map(|membership| membership.group.clone());
            rows.push(Waiting {
                namespace: namespace.clone(),
                group,
                pods: Vec::new(),
                reason: last.reason,
                message: last.message,
            });
            rows.len() - 1
        });
        rows[place].pods.push(pod.key.name.clone());
    }
    Ok(rows)
}

pub fn render(rows: &[Waiting]) -> Vec<String> {
    let mut lines = Vec::from_iter((!rows.is_empty()).then(|| "\nWAITING".to_owned()));
    for Waiting { namespace, group, pods, reason, message } in rows.iter().take(SHOWN) {
        let subject = match (group, pods.len()) {
            (Some(group), count) => format!("group {group}, {count} waiting"),
            (None, 1) => pods[0].clone(),
            (None, count) => format!("{} and {} like it", pods[0], count - 1),
        };
        let why = reason.as_ref().zip(message.as_ref()).map(|(reason, message)| format!("{reason}: {message}"));
        let why = why.unwrap_or_else(|| format!("To see why: spillway explain -n {namespace} {}", pods[0]));
        lines.push(one_line(&format!("{namespace}  {subject}")));
        lines.push(one_line(&format!("  {why}")));
    }
    lines.extend((rows.len() > SHOWN).then(|| format!("{} more; -o json lists them all", rows.len() - SHOWN)));
    lines
}
