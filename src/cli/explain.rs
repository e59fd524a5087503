//! `spillway explain`. The replica that places pods answers, through an annotation, since only it sees every peer.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::{Value, json};

use super::access::Access;
use super::output::{self, Format, printable};
use super::progress::{NO_WORD, Progress, until};
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::object::MetaExt;
use crate::k8s::{Api, Cluster};
use crate::placement::plan::Explanation;
use crate::placement::plan::pod_info::QUESTION;
use crate::pods::plan::Phase;

#[derive(clap::Args)]
pub struct Options {
    /// The pod, as NAME or pod/NAME
    pod: String,
    /// Print for a program to read
    #[arg(long, short, value_enum)]
    output: Option<Format>,
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let (namespace, home) = (access.chosen_namespace(None).await?, access.home().await?);
    let name = ["pod/", "pods/"].iter().find_map(|kind| options.pod.strip_prefix(kind)).unwrap_or(&options.pod);
    let (pods, missing) = (home.api.namespaced::<Pod>(&namespace), || {
        format!("there is no pod {name:?} in {namespace}; -n names another namespace")
    });
    let pod = pods.get(name).await?.with_context(missing)?;
    let explanation = if let Some(silence) = unserved(&home.api, &pod).await {
        silence
    } else if let Some(settled) = settled(&pod) {
        settled
    } else {
        annotate(&pods, &pod, QUESTION.into()).await?;
        let answered = until(access.timeout, async || {
            let pod = pods.get(name).await?.with_context(missing)?;
            let answer = pod.metadata.annotation(keys::EXPLAIN);
            // Another run of this command may have taken the answer.
            if answer.is_none() {
                annotate(&pods, &pod, QUESTION.into()).await?;
            }
            let answer = settled(&pod).or_else(|| serde_json::from_str(answer?).ok());
            Ok(answer.map_or_else(|| Progress::Waiting(NO_WORD.to_owned()), Progress::Done))
        });
        let answered = answered.await;
        annotate(&pods, &pod, Value::Null).await.ok();
        answered?
    };
    let Explanation { reason, message, sites } = &explanation;
    let text = format!("{reason}: {message}\n{}", sites.iter().map(|site| format!("  {site}\n")).collect::<String>());
    output::print(&options.output.map_or_else(|| Ok(printable(&text)), |format| format.render(&explanation))?)
}

async fn annotate(pods: &Api<Pod>, pod: &Pod, value: Value) -> Result<()> {
    let patch = json!({"metadata": {"uid": pod.metadata.uid, "annotations": {keys::EXPLAIN: value}}});
    match pods.merge(pod.metadata.name(), None, patch).await {
        Err(error) if error.code() == Some(403) => {
            bail!(
                "asking takes the right to patch the pod: {error}. `kubectl describe pod` shows the last reason as an Event"
            )
        }
        patched => Ok(patched.map(drop)?),
    }
}

/// With no operator, nobody updates an offloaded pod. Only its node shows that, to those who may read it.
async fn unserved(api: &Cluster, pod: &Pod) -> Option<Explanation> {
    let name = pod.spec.as_ref()?.node_name.as_deref().filter(|_| !Phase::of(pod).is_final())?;
    let node = api.all::<Node>().get(name).await.ok()??;
    let peer = crate::nodes::plan::peer_of(&node)?;
    let ready = node.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")?;
    let message =
        format!("The pod may still run on {peer}, but no operator reports on it. `spillway doctor` says why.");
    (ready.status == "Unknown").then(|| Explanation {
        reason: Reason::PeerUnavailable.name().to_owned(),
        message,
        sites: Vec::new(),
    })
}

/// What the pod itself tells, once placement is done with it.
fn settled(pod: &Pod) -> Option<Explanation> {
    let (status, node) = (pod.status.clone().unwrap_or_default(), pod.spec.as_ref()?.node_name.as_deref());
    let (phase, why) = (Phase::of(pod), status.message.map(|message| format!(" {message}")).unwrap_or_default());
    let message = match node {
        Some(node) => format!("The pod is bound to {node}.{why}"),
        None if phase.is_final() || pod.metadata.is_deleting() => {
            format!("The pod has ended, or is being deleted.{why}")
        }
        None => return None,
    };
    Some(Explanation { reason: status.reason.unwrap_or_else(|| phase.name().to_owned()), message, sites: Vec::new() })
}
