//! `spillway unoffload` brings a namespace's pods home, and removes it from its peers.

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Pod;

use super::access::Access;
use super::output::{Tone, say};
use super::progress::{Progress, until, waiting_on};
use super::volume::guard::guard_volumes;
use crate::api::reason::Reason;
use crate::api::{NamespaceOffloading, keys};
use crate::k8s::Cluster;
use crate::k8s::object::MetaExt;
use crate::model::pod::home::HomePod;

pub async fn run(access: &Access, namespace: Option<String>) -> Result<()> {
    let namespace = access.chosen_namespace(namespace).await?;
    let home = access.home().await?;
    let offloadings = home.api.namespaced::<NamespaceOffloading>(&namespace);
    let Some(offloading) = offloadings.get_as::<NamespaceOffloading>(keys::OFFLOADING_NAME).await? else {
        say(Tone::Good, &format!("{namespace} is not offloaded."));
        return Ok(());
    };
    // This fails if a volume of the namespace has its data on a peer.
    guard_volumes(&home.api, &format!("{}={namespace}", keys::NAMESPACE)).await?;
    offloadings.delete(keys::OFFLOADING_NAME, offloading.metadata.uid(), "unoffload").await?;
    until(access.timeout, async || {
        let Some(offloading) = offloadings.get_as::<NamespaceOffloading>(keys::OFFLOADING_NAME).await? else {
            return Ok(Progress::Done(()));
        };
        let peers = offloading.status.unwrap_or_default().peers;
        let Some(unready) = peers.into_iter().find(|peer| !peer.ready) else { return Ok(waiting_on(None)) };
        if unready.reason == Reason::VolumesRemain {
            bail!("{}", unready.message);
        }
        Ok(Progress::Waiting(unready.message))
    })
    .await?;
    replace_pinned_pods(&home.api, &namespace).await?;
    say(Tone::Good, &format!("{namespace} is no longer offloaded."));
    Ok(())
}

/// The strategy Remote pins a pod to peers with a node selector that cannot be removed. So a pod that still waits is
/// deleted, if its controller makes another at no cost.
pub async fn replace_pinned_pods(api: &Cluster, namespace: &str) -> Result<()> {
    let pods = api.namespaced::<Pod>(namespace);
    let waiting = pods.clone().fields("spec.nodeName=").list().await.unwrap_or_default();
    for pod in waiting.iter().filter(|pod| is_pinned_to_peers(pod)) {
        let name = pod.metadata.name();
        if HomePod::of(pod).is_replaceable() {
            pods.delete(name, pod.metadata.uid(), "it is pinned to peers").await?;
        } else {
            let fix = "Make it again to let it run at home.";
            say(Tone::Warning, &format!("The pod {name} was made under Remote and waits for a peer. {fix}"));
        }
    }
    Ok(())
}

fn is_pinned_to_peers(pod: &Pod) -> bool {
    let selector = pod.spec.as_ref().and_then(|spec| spec.node_selector.as_ref());
    selector.is_some_and(|selector| selector.contains_key(keys::VIRTUAL_NODE))
}
