//! `spillway offload` and `spillway unoffload`.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::{CronJob, Job};
use k8s_openapi::api::core::v1::{Namespace, Pod, PodTemplateSpec};
use kube::core::{ApiResource, DynamicObject};
use serde_json::json;

use super::access::{Access, Connected};
use super::grant::label_of_at_most;
use super::output::{Preview, Tone, say};
use super::progress::{NO_WORD, Progress, current_readiness, until};
use super::unpeer::guard_volumes;
use crate::api::offloading::OffloadingSpec;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, Strategy, keys};
use crate::k8s::names::{cut, enumerate};
use crate::k8s::object::{MetaExt, labelled, manifest, string_map};
use crate::k8s::resources::Resources;
use crate::namespaces;
use crate::pods::plan::home::HomePod;

#[derive(clap::Args)]
pub struct Options {
    /// The namespace to offload [default: the current one]
    #[arg(id = "name", value_name = "NAMESPACE", value_parser = label_of_at_most::<63>)]
    namespace: Option<String>,
    /// Where its pods go [default: overflow, or what it already has]
    #[arg(long, value_enum, ignore_case = true)]
    strategy: Option<Strategy>,
    /// Use only this peer; may be repeated [default: all]
    #[arg(long = "peer", value_name = "NAME", value_parser = label_of_at_most::<54>)]
    peers: Vec<String>,
    /// The namespace's name on a peer; may be repeated [default: the same, or a free one if that is taken]
    #[arg(long = "foreign-name", value_name = "PEER=NAME", value_parser = foreign_name)]
    foreign_names: Vec<(String, String)>,
    #[command(flatten)]
    preview: Preview,
}

fn foreign_name(text: &str) -> Result<(String, String), String> {
    let (peer, name) = text.split_once('=').ok_or("use the form PEER=NAME")?;
    Ok((peer.to_owned(), label_of_at_most::<63>(name)?))
}

impl Options {
    /// The spec has only what was asked for, so that as a merge patch it leaves the rest alone.
    fn offloading(&self, namespace: &str) -> DynamicObject {
        let mut spec = json!({});
        self.strategy.iter().for_each(|strategy| spec["strategy"] = json!(strategy));
        self.foreign_names.iter().for_each(|(peer, name)| spec["foreignNames"][peer] = name.as_str().into());
        if !self.peers.is_empty() {
            spec["peerSelector"] =
                json!({"matchExpressions": [{"key": keys::PEER, "operator": "In", "values": self.peers}]});
        }
        let kind = ApiResource::erase::<NamespaceOffloading>(&());
        DynamicObject::new(keys::OFFLOADING_NAME, &kind).within(namespace).data(json!({"spec": spec}))
    }
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let namespace = access.chosen_namespace(options.namespace.clone()).await?;
    let mut wanted = options.offloading(&namespace);
    if let Some(format) = options.preview.format() {
        let strategy = options.strategy.unwrap_or_default();
        wanted.data["spec"]["strategy"] = json!(strategy);
        let label = namespaces::plan::placement_label(&NamespaceOffloading::new(
            "",
            OffloadingSpec { strategy, ..OffloadingSpec::default() },
        ));
        // Under Overflow only groups and urgent pods need the label, and the file would take over the namespace for it.
        let labelled = label.filter(|_| strategy != Strategy::Overflow).map(|label| {
            manifest(&Namespace {
                metadata: labelled(&namespace, string_map([(keys::PLACEMENT, label)])),
                ..Namespace::default()
            })
        });
        return format.print_objects(&labelled.into_iter().chain([wanted]).collect::<Vec<_>>());
    }
    let home = access.home().await?;
    let offloadings = home.api.api_for(&wanted)?;
    // Dropping a peer evicts its pods, which a mistyped name must not bring about.
    for peer in &options.peers {
        home.api
            .all::<ForeignCluster>()
            .metadata(peer)
            .await?
            .with_context(|| format!("there is no peer {peer}; `spillway status` lists them"))?;
    }
    if !options.peers.is_empty() {
        guard_volumes(
            &home.api,
            &format!("{}={namespace},{} notin ({})", keys::NAMESPACE, keys::PEER, options.peers.join(",")),
        )
        .await?;
    }
    let written = match offloadings.metadata(keys::OFFLOADING_NAME).await? {
        Some(leaving) if leaving.is_deleting() => {
            bail!("{namespace} is being unoffloaded; `spillway status` says what that waits for")
        }
        Some(_) => offloadings.merge(keys::OFFLOADING_NAME, None, json!(wanted)).await,
        None => offloadings.create(&wanted).await,
    };
    match written {
        Err(error) if error.is_not_found() => {
            bail!("there is no namespace {namespace}. Create it: kubectl create namespace {namespace}")
        }
        other => other?,
    };

    let offloading = await_ready(access, &options, &home, &namespace).await?;
    let peer_statuses = offloading.status.unwrap_or_default().peers;
    for (peer, foreign) in peer_statuses.iter().filter_map(|peer_status| {
        Some((&peer_status.name, peer_status.foreign_namespace.as_ref().filter(|foreign| **foreign != namespace)?))
    }) {
        say(
            Tone::Note,
            &format!(
                "On {peer} this namespace is {foreign}. Pods there find its Services as NAME or NAME.{foreign}; NAME.{namespace} means the peer's own namespace in DNS."
            ),
        );
    }
    if offloading.spec.strategy != Strategy::Remote {
        unpin(&home, &namespace).await?;
    }
    if offloading.spec.strategy == Strategy::Overflow {
        warn_of_unrequested(&home, &namespace).await;
    }
    say(
        Tone::Good,
        &format!(
            "{namespace} is offloaded to {} with the strategy {:?}.",
            enumerate(peer_statuses.iter().map(|peer_status| &peer_status.name)),
            offloading.spec.strategy
        ),
    );
    Ok(())
}

async fn await_ready(
    access: &Access,
    options: &Options,
    home: &Connected,
    namespace: &str,
) -> Result<NamespaceOffloading> {
    let (offloadings, mut tried) = (home.api.namespaced::<NamespaceOffloading>(namespace), Vec::new());
    until(access.timeout, async || {
        let offloading: NamespaceOffloading = offloadings
            .get_as(keys::OFFLOADING_NAME)
            .await?
            .context("the NamespaceOffloading was deleted meanwhile")?;
        let status = offloading.status.clone().unwrap_or_default();
        let is_current = |peer_status: &&crate::api::offloading::PeerStatus| {
            peer_status.observed_generation == offloading.metadata.generation
        };
        if let Some(peer_status) = status.peers.iter().filter(is_current).find(|peer_status| {
            peer_status.reason == Reason::NamespaceTaken || peer_status.reason == Reason::NamespaceNotReserved
        }) {
            tried.push((
                peer_status.name.clone(),
                offloading.spec.foreign_names.get(&peer_status.name).map_or(namespace, String::as_str).to_owned(),
            ));
            let was_chosen = options.foreign_names.iter().any(|(peer, _)| *peer == peer_status.name);
            let is_new = |name: &String| !was_chosen && !tried.contains(&(peer_status.name.clone(), name.clone()));
            let name = candidates(home, &peer_status.name, namespace)
                .await?
                .into_iter()
                .find(is_new)
                .with_context(|| peer_status.message.clone())?;
            offloadings
                .merge(keys::OFFLOADING_NAME, None, json!({"spec": {"foreignNames": {&peer_status.name: name}}}))
                .await?;
            return Ok(Progress::Waiting(format!("Trying the name {name} on {}.", peer_status.name)));
        }
        Ok(match current_readiness(&status.conditions, offloading.metadata.generation) {
            Some(ready) if ready.status == "True" => Progress::Done(offloading),
            Some(ready) if ready.reason == Reason::NoPeer => {
                bail!("{} The NamespaceOffloading stays, and takes effect once a peer fits", ready.message)
            }
            ready => Progress::Waiting(ready.map_or(NO_WORD, |ready| &ready.message).to_owned()),
        })
    })
    .await
}

async fn candidates(home: &Connected, peer: &str, namespace: &str) -> Result<Vec<String>> {
    let peer: Option<ForeignCluster> = home.api.all::<ForeignCluster>().get_as(peer).await?;
    let reserved = peer.and_then(|peer| peer.status).unwrap_or_default().reserved_namespaces;
    let base = format!("{}-{}", cut(namespace.trim_start_matches("kube-"), 50), cut(&home.id, 6))
        .trim_end_matches('-')
        .to_owned();
    Ok(if reserved.is_empty() {
        std::iter::once(base.clone()).chain((2..10).map(|number| format!("{base}-{number}"))).collect()
    } else {
        reserved
    })
}

/// The workloads of a kind whose pods request nothing. This is only advice, so a list that we may not read is passed over.
async fn without_requests<K>(
    home: &Connected,
    namespace: &str,
    template: fn(K) -> Option<PodTemplateSpec>,
) -> Vec<String>
where
    K: kube::Resource<DynamicType = ()> + serde::de::DeserializeOwned,
{
    let workloads = home.api.namespaced::<K>(namespace).list().await.unwrap_or_default().into_iter();
    let name_if_unstated = |workload: K| {
        let name = format!("{}/{}", K::kind(&()).to_lowercase(), workload.meta().name());
        Resources::are_unstated_in(&template(workload)?.spec?).then_some(name)
    };
    workloads.filter(|workload| workload.meta().owners().is_empty()).filter_map(name_if_unstated).collect()
}

async fn warn_of_unrequested(home: &Connected, namespace: &str) {
    let unrequested = [
        without_requests::<Deployment>(home, namespace, |workload| Some(workload.spec.template)).await,
        without_requests::<StatefulSet>(home, namespace, |workload| Some(workload.spec.template)).await,
        without_requests::<Job>(home, namespace, |workload| Some(workload.spec?.template)).await,
        without_requests::<CronJob>(home, namespace, |workload| Some(workload.spec.job_template.spec?.template)).await,
    ]
    .concat();
    if !unrequested.is_empty() {
        say(
            Tone::Warning,
            &format!(
                "These have no resource requests, so home always seems to have room and they never overflow: {}. Set requests, or use --strategy anywhere.",
                enumerate(unrequested)
            ),
        );
    }
}

/// Remote keeps a pod off home's nodes with a selector that cannot be taken back, so one that still waits must be replaced.
async fn unpin(home: &Connected, namespace: &str) -> Result<()> {
    let pods = home.api.namespaced::<Pod>(namespace);
    let waiting = pods.clone().fields("spec.nodeName=").list().await.unwrap_or_default();
    for pod in waiting.iter().filter(|pod| {
        pod.spec.iter().flat_map(|spec| &spec.node_selector).any(|selector| selector.contains_key(keys::VIRTUAL_NODE))
    }) {
        if HomePod::of(pod).is_replaceable() {
            pods.delete(pod.metadata.name(), pod.metadata.uid(), "it is pinned to peers").await?;
        } else {
            say(
                Tone::Warning,
                &format!(
                    "The pod {} was made under Remote and waits for a peer. Make it again to let it run at home.",
                    pod.metadata.name()
                ),
            );
        }
    }
    Ok(())
}

pub async fn undo(access: &Access, namespace: Option<String>) -> Result<()> {
    let (namespace, home) = (access.chosen_namespace(namespace).await?, access.home().await?);
    let offloadings = home.api.namespaced::<NamespaceOffloading>(&namespace);
    let Some(offloading) = offloadings.get_as::<NamespaceOffloading>(keys::OFFLOADING_NAME).await? else {
        say(Tone::Good, &format!("{namespace} is not offloaded."));
        return Ok(());
    };
    guard_volumes(&home.api, &format!("{}={namespace}", keys::NAMESPACE)).await?;
    offloadings.delete(keys::OFFLOADING_NAME, offloading.metadata.uid(), "unoffload").await?;
    until(access.timeout, async || {
        let Some(offloading) = offloadings.get_as::<NamespaceOffloading>(keys::OFFLOADING_NAME).await? else {
            return Ok(Progress::Done(()));
        };
        match offloading.status.unwrap_or_default().peers.into_iter().find(|peer_status| !peer_status.ready) {
            Some(peer_status) if peer_status.reason == Reason::VolumesRemain => bail!("{}", peer_status.message),
            peer_status => {
                Ok(Progress::Waiting(peer_status.map_or(NO_WORD.to_owned(), |peer_status| peer_status.message)))
            }
        }
    })
    .await?;
    unpin(&home, &namespace).await?;
    say(Tone::Good, &format!("{namespace} is no longer offloaded."));
    Ok(())
}
