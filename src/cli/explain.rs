//! `spillway explain` says why a pod waits. The operator answers, through an annotation, since only it sees every peer.
//!
//! A site is a place where the pod could run: home, or a virtual node.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};

use super::access::Access;
use super::output;
use super::output::{Format, printable};
use super::progress::{NO_ANSWER, Progress, until};
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::object::MetaExt;
use crate::k8s::{Api, Cluster};
use crate::model::node::home::owner_of;
use crate::model::pod::Phase;
use crate::model::pod::info::QUESTION;
use crate::placement::plan::Explanation;

#[derive(clap::Args)]
pub struct Options {
    /// The pod, as NAME or pod/NAME
    pod: String,
    /// Print for a program to read
    #[arg(long, short, value_enum)]
    output: Option<Format>,
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let namespace = access.chosen_namespace(None).await?;
    let home = access.home().await?;
    let name = ["pod/", "pods/"].iter().find_map(|kind| options.pod.strip_prefix(kind)).unwrap_or(&options.pod);
    let pods = home.api.namespaced::<Pod>(&namespace);
    let pod = get_pod(&pods, &namespace, name).await?;
    let explanation = if let Some(explanation) = from_stale_node(&home.api, &pod).await {
        explanation
    } else if let Some(explanation) = from_own_status(&pod) {
        explanation
    } else {
        ask_operator(&pods, &pod, access.timeout).await?
    };
    let text = match options.output {
        Some(format) => format.render(&explanation)?,
        None => render(&explanation),
    };
    output::print(&text)
}

fn render(Explanation { reason, message, sites }: &Explanation) -> String {
    let sites: String = sites.iter().map(|site| format!("  {site}\n")).collect();
    printable(&format!("{reason}: {message}\n{sites}"))
}

async fn get_pod(pods: &Api<Pod>, namespace: &str, name: &str) -> Result<Pod> {
    let pod = pods.get(name).await?;
    pod.with_context(|| format!("there is no pod {name:?} in {namespace}; -n names another namespace"))
}

/// Puts the question on the pod, waits for the operator to replace it with the answer, and removes that.
async fn ask_operator(pods: &Api<Pod>, pod: &Pod, timeout: Duration) -> Result<Explanation> {
    annotate(pods, pod, QUESTION.into()).await?;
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

async fn annotate(pods: &Api<Pod>, pod: &Pod, value: Value) -> Result<()> {
    let patch = json!({"metadata": {"uid": pod.metadata.uid, "annotations": {keys::EXPLAIN: value}}});
    match pods.merge(pod.metadata.name(), None, patch).await {
        Err(error) if error.code() == Some(403) => {
            bail!(
                "asking takes the right to patch the pod: {error}. `kubectl describe pod` shows the last reason as an Event"
            )
        }
        Err(error) => Err(error.into()),
        Ok(_) => Ok(()),
    }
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

/// Once placement is done with a pod, the pod itself tells all there is.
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
