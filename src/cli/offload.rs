//! `spillway offload` and `spillway unoffload`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::core::{ApiResource, DynamicObject};
use serde_json::{Value, json};

use super::access::{Access, Connected};
use super::grant::label_of_at_most;
use super::output::{Preview, Tone, say};
use super::progress::{NO_WORD, Progress, current_readiness, until};
use super::staying::Survey;
use super::unpeer::guard_volumes;
use super::workloads;
use crate::api::condition::{PODS_REACHABLE, POLICIES_ENFORCED};
use crate::api::offloading::OffloadingSpec;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, Strategy, keys};
use crate::canary::plan::{Proof, proof};
use crate::k8s::names::{cut, enumerate};
use crate::k8s::object::{MetaExt, labelled, manifest, string_map};
use crate::k8s::resources::Resources;
use crate::namespaces;
use crate::pods::plan::home::HomePod;

/// A test that fails takes some 20 s.
const TEST_PATIENCE: Duration = Duration::from_secs(30);

/// A timeout of zero means no limit.
fn patience(timeout: Duration) -> Duration {
    if timeout.is_zero() { TEST_PATIENCE } else { TEST_PATIENCE.min(timeout) }
}

#[derive(clap::Args)]
pub struct Options {
    /// The namespace to offload [default: the current one]
    #[arg(id = "name", value_name = "NAMESPACE", value_parser = label_of_at_most::<63>)]
    namespace: Option<String>,
    /// Where its pods go [default: overflow, or what it already has]
    #[arg(long, value_enum, ignore_case = true)]
    strategy: Option<Strategy>,
    /// Use only this peer; may be repeated [default: those that exist now, or what it already has]
    #[arg(long = "peer", value_name = "NAME", value_parser = label_of_at_most::<54>)]
    peers: Vec<String>,
    /// Use every peer, also those that are added later
    #[arg(long, conflicts_with = "peers")]
    all_peers: bool,
    /// The namespace's name on a peer; may be repeated [default: the same, or a free one if that is taken]
    #[arg(long = "foreign-name", value_name = "PEER=NAME", value_parser = foreign_name)]
    foreign_names: Vec<(String, String)>,
    #[command(flatten)]
    preview: Preview,
}

fn foreign_name(text: &str) -> Result<(String, String), String> {
    let (peer, name) = text.split_once('=').ok_or("use the form PEER=NAME")?;
    Ok((label_of_at_most::<54>(peer)?, label_of_at_most::<63>(name)?))
}

impl Options {
    /// The spec has only what was asked for, so that as a merge patch it leaves the rest alone.
    fn offloading(&self, namespace: &str) -> DynamicObject {
        let mut spec = json!({});
        self.strategy.iter().for_each(|strategy| spec["strategy"] = json!(strategy));
        self.foreign_names.iter().for_each(|(peer, name)| spec["foreignNames"][peer] = name.as_str().into());
        if !self.peers.is_empty() {
            spec["peerSelector"] = selecting(&self.peers);
        }
        let kind = ApiResource::erase::<NamespaceOffloading>(&());
        DynamicObject::new(keys::OFFLOADING_NAME, &kind).within(namespace).data(json!({"spec": spec}))
    }
}

fn selecting(peers: &[String]) -> Value {
    json!({"matchExpressions": [{"key": keys::PEER, "operator": "In", "values": peers}]})
}

/// What a dry run prints.
fn manifests(options: &Options, namespace: &str) -> Vec<DynamicObject> {
    let mut wanted = options.offloading(namespace);
    let strategy = options.strategy.unwrap_or_default();
    wanted.data["spec"]["strategy"] = json!(strategy);
    let label = namespaces::plan::placement_label(&NamespaceOffloading::new(
        "",
        OffloadingSpec { strategy, ..OffloadingSpec::default() },
    ));
    // Under Overflow only groups and urgent pods need the label, and the file would take over the namespace for it.
    let labelled = label.filter(|_| strategy != Strategy::Overflow).map(|label| {
        manifest(&Namespace {
            metadata: labelled(namespace, string_map([(keys::PLACEMENT, label)])),
            ..Namespace::default()
        })
    });
    if options.peers.is_empty() && !options.all_peers {
        say(
            Tone::Note,
            "A dry run does not know your peers, so this selects all, also later ones. Name them with --peer.",
        );
    }
    labelled.into_iter().chain([wanted]).collect()
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let namespace = access.chosen_namespace(options.namespace.clone()).await?;
    if let Some(format) = options.preview.format() {
        return format.print_objects(&manifests(&options, &namespace));
    }
    let mut wanted = options.offloading(&namespace);
    let home = access.home().await?;
    let offloadings = home.api.api_for(&wanted)?;
    // Dropping a peer evicts its pods, which a mistyped name must not bring about.
    for peer in options.peers.iter().chain(options.foreign_names.iter().map(|(peer, _)| peer)) {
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
    let existing = offloadings.metadata(keys::OFFLOADING_NAME).await?;
    let is_open_ended = existing.is_none() && options.peers.is_empty() && !options.all_peers;
    let known_peers = list_peers(&home).await?;
    if let Some(known) = known_peers.as_ref().filter(|_| is_open_ended) {
        ensure!(!known.is_empty(), "there is no peer yet. Add one: spillway peer NAME --peer-context CONTEXT");
        let names: Vec<_> = known.iter().map(|peer| peer.metadata.name().to_owned()).collect();
        wanted.data["spec"]["peerSelector"] = selecting(&names);
    }
    if options.all_peers && existing.is_some() {
        wanted.data["spec"]["peerSelector"] = Value::Null;
    }
    let written = match existing {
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
    let peer_statuses = offloading.status.clone().unwrap_or_default().peers;
    // Someone who may not list the peers has now learnt them from the status.
    if is_open_ended && known_peers.is_none() {
        let names: Vec<_> = offloading.peers().map(str::to_owned).collect();
        offloadings.merge(keys::OFFLOADING_NAME, None, json!({"spec": {"peerSelector": selecting(&names)}})).await?;
    }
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
    if offloading.spec.strategy != Strategy::Manual
        && let Err(error) = Box::pin(warn_of_ties(access, &home, &offloading)).await
    {
        say(Tone::Note, &format!("Which workloads would stay home is not known: {error:#}"));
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
            Some(ready) if ready.reason == Reason::InvalidSetting => bail!("{}", ready.message),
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

/// `None` for someone who has rights in one namespace only.
async fn list_peers(home: &Connected) -> Result<Option<Vec<ForeignCluster>>> {
    match home.api.all::<ForeignCluster>().list_as().await {
        Err(error) if error.code() == Some(403) => Ok(None),
        peers => Ok(Some(peers?)),
    }
}

/// Waits a moment for the operator's tests, and says what would stay home and why.
async fn warn_of_ties(access: &Access, home: &Connected, offloading: &NamespaceOffloading) -> Result<()> {
    let policies = home.api.namespaced::<NetworkPolicy>(offloading.metadata.namespace()).list_metadata().await?;
    let awaited = if policies.is_empty() { &[PODS_REACHABLE][..] } else { &[PODS_REACHABLE, POLICIES_ENFORCED] };
    let started = Instant::now();
    let peers = until(Duration::ZERO, async || {
        let mut peers: Vec<ForeignCluster> = home.api.all::<ForeignCluster>().list_as().await?;
        peers.retain(|peer| offloading.foreign_namespace(peer.metadata.name()).is_some());
        let untested = peers.iter().find(|peer| awaited.iter().any(|kind| proof(peer, kind) == Proof::Pending));
        Ok(match untested.filter(|_| started.elapsed() < patience(access.timeout)) {
            Some(peer) => {
                Progress::Waiting(format!("The operator is testing the network of {}.", peer.metadata.name()))
            }
            None => Progress::Done(peers),
        })
    })
    .await?;
    for peer in &peers {
        let why = match proof(peer, PODS_REACHABLE) {
            Proof::Passed => continue,
            Proof::Pending => "Its test is still running; `spillway doctor` says how it ends.".to_owned(),
            Proof::Inconclusive(why) | Proof::Failed(why) => why,
        };
        say(
            Tone::Warning,
            &format!("No pod behind a Service is sent to {} until home reaches its pods. {why}", peer.metadata.name()),
        );
    }
    for paragraph in Survey::take(&home.api, &access.operator_namespace).await?.staying_home(offloading, &peers).await?
    {
        say(Tone::Warning, &paragraph);
    }
    Ok(())
}

async fn warn_of_unrequested(home: &Connected, namespace: &str) {
    let mut workloads = workloads::list(&home.api, namespace).await;
    workloads.retain(|workload| workload.pod.spec.as_ref().is_some_and(Resources::are_unstated_in));
    let unrequested: Vec<_> = workloads.into_iter().map(|workload| workload.name).collect();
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
