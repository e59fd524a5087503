//! `spillway explain` says why a pod or a group waits. For a pod the operator answers, through an annotation, since only
//! it sees every peer. Someone who may only read gets the pod's last Events instead. For a group, its GroupPlacement has the answer.
//!
//! An explanation's `sites` has one line for home, and one for each virtual node.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Node, Pod};
use serde::Serialize;
use serde_json::{Value, json};

use super::access::Access;
use super::groups::{self, Group, means_kind};
use super::output;
use super::output::{Format, Tone, one_line, printable};
use super::pricing::{Pricing, render_costs};
use super::progress::{NO_ANSWER, Progress, until};
use crate::api::group_placement::GroupState;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::k8s::events::COMPONENT;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::k8s::{Api, Cluster, Error};
use crate::model::node::home::owner_of;
use crate::model::pod::info::QUESTION;
use crate::model::pod::membership::Membership;
use crate::model::pod::{Phase, condition};
use crate::placement::plan::Explanation;

#[derive(clap::Args)]
pub struct Options {
    /// A pod, a group or a workload, such as web-0, pod/web-0, group/run-7, jobset/train or lws/llm
    #[arg(value_name = "[KIND/]NAME")]
    target: String,
    /// Print for a program to read
    #[arg(long, short, value_enum)]
    output: Option<Format>,
}

/// The command prints this for a pod.
#[derive(Serialize)]
struct PodReport {
    #[serde(flatten)]
    explanation: Explanation,
    /// The cost per hour, by the virtual node.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    costs: BTreeMap<String, String>,
}

impl PodReport {
    fn render(&self) -> String {
        let Explanation { reason, message, sites } = &self.explanation;
        let mut lines = vec![format!("{reason}: {message}")];
        lines.extend(sites.iter().map(|site| format!("  {site}")));
        lines.extend(render_costs(&self.costs));
        printable(&(lines.join("\n") + "\n"))
    }
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let namespace = access.chosen_namespace(None).await?;
    let home = access.home().await?;
    let text = match find(&home.api, &namespace, &options.target).await? {
        Subject::Pod(pod) => {
            let (explanation, costs) =
                tokio::join!(explain_pod(&home.api, &pod, access.timeout), costs_of(&home.api, &pod));
            // Someone who may not read the peers still gets the rest.
            let report = PodReport { explanation: explanation?, costs: costs.unwrap_or_default() };
            match options.output {
                Some(format) => format.render(&report)?,
                None => report.render(),
            }
        }
        Subject::Groups(groups) => match options.output {
            Some(format) => format.render(&json!({"groups": groups}))?,
            None => groups.iter().map(Group::render).collect::<Vec<_>>().join("\n"),
        },
    };
    output::print(&text)
}

/// What the command's argument means.
enum Subject {
    Pod(Box<Pod>),
    Groups(Vec<Group>),
}

async fn find(api: &Cluster, namespace: &str, target: &str) -> Result<Subject> {
    let pods = api.namespaced::<Pod>(namespace);
    let named_pod = match target.split_once('/') {
        Some((kind, name)) if means_kind(kind, "Pod") => Some(get_pod(&pods, namespace, name).await?),
        Some(_) => None,
        None => pods.get(target).await?,
    };
    if let Some(pod) = named_pod {
        return Ok(Subject::Pod(Box::new(pod)));
    }
    let mut groups = list_groups(api, namespace, target).await?;
    if groups.iter().any(|group| group.is_meant_by(target)) {
        groups.retain(|group| group.is_meant_by(target));
        return Ok(Subject::Groups(groups));
    }
    // A workload that is no group is explained by one of its pods.
    if let Some((kind, name)) = target.split_once('/')
        && let Some(pod) = pod_that_tells_most(pods.list().await?, kind, name)
    {
        output::say(Tone::Note, &format!("{target} is no group, so this is about its pod {}.", pod.metadata.name()));
        return Ok(Subject::Pod(Box::new(pod)));
    }
    bail!(no_such_group(namespace, target, &groups))
}

/// The workload's newest pod that is Pending, or else its newest.
fn pod_that_tells_most(pods: Vec<Pod>, kind: &str, name: &str) -> Option<Pod> {
    let belongs = |pod: &Pod| {
        let Some(owner) = pod.metadata.controller() else { return false };
        match pod.metadata.label("pod-template-hash") {
            // A Deployment names each of its ReplicaSets after itself and that label.
            Some(hash) if means_kind(kind, "Deployment") => owner.name == format!("{name}-{hash}"),
            _ => means_kind(kind, &owner.kind) && owner.name == name,
        }
    };
    let rank = |pod: &Pod| (Phase::of(pod) == Phase::Pending, pod.metadata.creation_timestamp.clone());
    pods.into_iter().filter(belongs).max_by_key(rank)
}

async fn list_groups(api: &Cluster, namespace: &str, target: &str) -> Result<Vec<Group>> {
    match groups::list(api, Some(namespace)).await {
        Ok(groups) => Ok(groups),
        // A name without a kind most likely means a pod, so the error first says that there is no such pod.
        Err(error) if !target.contains('/') => {
            bail!("{}. Groups could not be read: {error}", no_such_pod(namespace, target))
        }
        Err(error) if error.code() == Some(404) => {
            bail!("this cluster has no GroupPlacements. Upgrade Spillway's chart, or name one of the group's pods")
        }
        Err(error) => Err(error).context("cannot read the groups. Name one of the group's pods instead"),
    }
}

fn no_such_pod(namespace: &str, name: &str) -> String {
    format!("there is no pod {name:?} in {namespace}; -n names another namespace")
}

fn no_such_group(namespace: &str, target: &str, groups: &[Group]) -> String {
    let sought = if target.contains('/') { "pod of" } else { "pod or group" };
    let existing = if groups.is_empty() {
        "A workload shows only once it has a pod".to_owned()
    } else {
        one_line(&format!("Its groups are {}", enumerate(groups.iter().map(|group| &group.name))))
    };
    format!("there is no {sought} {target:?} in {namespace}; -n names another namespace. {existing}")
}

async fn explain_pod(api: &Cluster, pod: &Pod, timeout: Duration) -> Result<Explanation> {
    if let Some(explanation) = from_stale_node(api, pod).await {
        return Ok(explanation);
    }
    let namespace = pod.metadata.namespace();
    let Some(mut explanation) = from_own_status(pod) else {
        return ask_operator(api, pod, timeout).await;
    };
    if !Phase::of(pod).is_final() && Membership::of(pod).is_some() {
        // Someone who may not read groups still gets the rest.
        let groups = groups::list(api, Some(namespace)).await.unwrap_or_default();
        explanation.message.extend(trouble_of_group(pod, &groups));
    }
    Ok(explanation)
}

/// A sentence about the pod's group, if that has a member which its site cannot run, or is being evicted. The pod's own
/// status may not show this.
fn trouble_of_group(pod: &Pod, groups: &[Group]) -> Option<String> {
    let is_in_trouble = |group: &&Group| group.is_degraded() || group.status.state == GroupState::Evicting;
    let group = groups.iter().filter(is_in_trouble).find(|group| group.has_bound_member(pod))?;
    let trouble = format!(" Its group {} is {}. {}", group.name, group.state_and_site(), group.status.message);
    Some(one_line(trouble.trim_end()))
}

/// What the pod costs or would cost on each virtual node that has prices, among its namespace's peers.
async fn costs_of(api: &Cluster, pod: &Pod) -> Result<BTreeMap<String, String>> {
    let namespace = pod.metadata.namespace();
    let offloading = api.namespaced::<NamespaceOffloading>(namespace).get(keys::OFFLOADING_NAME).await?;
    let Some(offloading) = offloading.filter(|_| !Phase::of(pod).is_final()) else { return Ok(BTreeMap::new()) };
    let mut peers = api.all::<ForeignCluster>().list_raw().await?;
    peers.retain(|peer| offloading.peers().any(|name| name == peer.metadata.name()));
    let pricing = Pricing::read(api, &peers, Some(namespace), &[pod]).await?;
    Ok(pricing.priced_nodes().filter_map(|node| Some((node.to_owned(), pricing.quote(pod, node)?.shown()?))).collect())
}

async fn get_pod(pods: &Api<Pod>, namespace: &str, name: &str) -> Result<Pod> {
    let pod = pods.get(name).await?;
    pod.with_context(|| no_such_pod(namespace, name))
}

/// Sets the pod's `EXPLAIN` annotation to `QUESTION`, waits for the operator to replace that with the answer, and then
/// removes the annotation.
async fn ask_operator(api: &Cluster, pod: &Pod, timeout: Duration) -> Result<Explanation> {
    let pods = &api.namespaced::<Pod>(pod.metadata.namespace());
    match annotate(pods, pod, QUESTION.into()).await {
        Err(error) if error.code() == Some(403) => return from_events(api, pod).await,
        asked => asked?,
    }
    let answer =
        until(timeout, async || look_for_answer(pods, pod.metadata.namespace(), pod.metadata.name()).await).await;
    annotate(pods, pod, Value::Null).await.ok();
    answer
}

async fn look_for_answer(pods: &Api<Pod>, namespace: &str, name: &str) -> Result<Progress<Explanation>> {
    let pod = get_pod(pods, namespace, name).await?;
    let annotation = pod.metadata.annotation(keys::EXPLAIN);
    // Another run of this command may have taken the answer.
    if annotation.is_none() {
        annotate(pods, &pod, QUESTION.into()).await?;
    }
    let answer = from_own_status(&pod).or_else(|| serde_json::from_str(annotation?).ok());
    Ok(match answer {
        Some(answer) => Progress::Done(answer),
        None => Progress::Waiting(NO_ANSWER.to_owned()),
    })
}

async fn annotate(pods: &Api<Pod>, pod: &Pod, value: Value) -> Result<(), Error> {
    let patch = json!({"metadata": {"uid": pod.metadata.uid, "annotations": {keys::EXPLAIN: value}}});
    pods.merge(pod.metadata.name(), None, patch).await.map(drop)
}

async fn from_events(api: &Cluster, pod: &Pod) -> Result<Explanation> {
    let about_pod = format!("involvedObject.uid={},source={COMPONENT}", pod.metadata.uid());
    let events = api.namespaced::<Event>(pod.metadata.namespace()).fields(&about_pod).list().await?;
    Ok(last_word(pod, events, Timestamp::now()))
}

/// The last Events that the operator wrote or passed on about a waiting pod. An earlier one may be true again, since no
/// Event is written twice. A wait that is routine has none, and then home's scheduler speaks.
fn last_word(pod: &Pod, mut events: Vec<Event>, now: Timestamp) -> Explanation {
    let written = |event: &Event| event.last_timestamp.as_ref().map_or(now, |time| time.0);
    events.sort_by_key(written);
    let Some(last) = events.pop() else {
        let scheduled = condition(pod, "PodScheduled").and_then(|scheduled| scheduled.message.as_deref());
        let message =
            format!("Spillway has no Event about this pod. {}", scheduled.unwrap_or("It is not scheduled yet."));
        return Explanation { reason: Reason::Pending.name().to_owned(), message, sites: Vec::new() };
    };
    let with_age = |event: &Event| {
        let age = SignedDuration::from_secs(now.duration_since(written(event)).as_secs().max(0));
        one_line(&format!("{} (From an Event of {age:#} ago.)", event.message.as_deref().unwrap_or_default()))
    };
    let mut message = with_age(&last);
    message.extend(events.iter().rev().take(2).map(|event| format!(" Earlier: {}", with_age(event))));
    Explanation { message, reason: last.reason.unwrap_or_default(), sites: Vec::new() }
}

/// With no operator, nobody updates an offloaded pod. The only sign is that its node's Ready condition is Unknown.
async fn from_stale_node(api: &Cluster, pod: &Pod) -> Option<Explanation> {
    if Phase::of(pod).is_final() {
        return None;
    }
    let name = pod.spec.as_ref()?.node_name.as_deref()?;
    let node = api.all::<Node>().get(name).await.ok()??;
    let peer = owner_of(&node)?;
    let ready = node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")?;
    if ready.status != "Unknown" {
        return None;
    }
    let message =
        format!("The pod may still run on {peer}, but no operator reports on it. `spillway doctor` says why.");
    Some(Explanation { reason: Reason::PeerUnavailable.name().to_owned(), message, sites: Vec::new() })
}

/// Explains a pod that is bound, has ended or is being deleted, from its status. Gives `None` for a pod that still
/// waits for a node, which only the operator can explain.
fn from_own_status(pod: &Pod) -> Option<Explanation> {
    let node = pod.spec.as_ref()?.node_name.as_deref();
    let phase = Phase::of(pod);
    let status = pod.status.clone().unwrap_or_default();
    let why = status.message.map(|message| format!(" {message}")).unwrap_or_default();
    let message = match node {
        Some(node) => format!("The pod is bound to {node}.{why}"),
        None if phase.is_final() || pod.metadata.is_deleting() => {
            format!("The pod has ended, or is being deleted.{why}")
        }
        None => return None,
    };
    Some(Explanation { reason: status.reason.unwrap_or_else(|| phase.name().to_owned()), message, sites: Vec::new() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::groups::tests::group;
    use crate::fixtures::{at, home_pod};

    #[test]
    fn a_bound_member_tells_of_its_groups_trouble() {
        let pod = serde_json::from_value(home_pod("metadata: {labels: {spillway.dev/group: g}}")).unwrap();
        for (status, expected) in [
            ("state: Running", None),
            ("state: Running, degradedSince: '2026-01-01T00:00:00Z'", Some(" Its group g is Degraded on farm. Why.")),
            ("state: Evicting", Some(" Its group g is Evicting from farm. Why.")),
        ] {
            let groups = [group("g", &format!("{status}, site: farm, message: Why."))];
            assert_eq!(trouble_of_group(&pod, &groups).as_deref(), expected);
        }
    }

    #[test]
    fn a_workload_that_is_no_group_is_explained_by_a_pod_that_waits() {
        let pod = |name: &str, kind: &str, owner: &str, phase: &str| {
            let owner = json!({"apiVersion": "", "kind": kind, "name": owner, "uid": "", "controller": true});
            let metadata = json!({"name": name, "labels": {"pod-template-hash": "7f"}, "ownerReferences": [owner]});
            serde_json::from_value(json!({"metadata": metadata, "status": {"phase": phase}})).unwrap()
        };
        let pods: Vec<Pod> = vec![
            pod("waits", "ReplicaSet", "web-7f", "Pending"),
            pod("runs", "ReplicaSet", "web-7f", "Running"),
            pod("done", "Job", "web", "Succeeded"),
        ];
        let chosen = |kind, name| pod_that_tells_most(pods.clone(), kind, name).and_then(|pod| pod.metadata.name);
        assert_eq!(chosen("deployment", "web").as_deref(), Some("waits"));
        assert_eq!(chosen("jobs", "web").as_deref(), Some("done"));
        assert_eq!(chosen("job", "other"), None);
    }

    #[test]
    fn a_reader_gets_the_newest_event_or_else_the_schedulers_word() {
        let status = "status: {conditions: [{type: PodScheduled, status: 'False', message: It is gated.}]}";
        let pod = serde_json::from_value(home_pod(status)).unwrap();
        let event = |reason: &str, second| {
            serde_json::from_value(json!({"reason": reason, "message": "Why.", "lastTimestamp": at(second)})).unwrap()
        };
        let told = last_word(&pod, vec![event("NoPeerFits", 20), event("Reserving", 10)], at(110));
        let message = "Why. (From an Event of 1m 30s ago.) Earlier: Why. (From an Event of 1m 40s ago.)";
        assert_eq!([told.reason, told.message], ["NoPeerFits", message]);
        assert_eq!(last_word(&pod, Vec::new(), at(0)).message, "Spillway has no Event about this pod. It is gated.");
    }

    #[test]
    fn a_name_that_matches_nothing_is_answered_with_the_groups_that_exist() {
        assert_eq!(
            no_such_group("shop", "job/train", &[group("JobSet/train", "state: Waiting")]),
            "there is no pod of \"job/train\" in shop; -n names another namespace. Its groups are JobSet/train"
        );
    }
}
