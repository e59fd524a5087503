//! `spillway offload` writes a namespace's NamespaceOffloading, and waits until it is in effect.
//!
//! Its *strategy* says where pods go: `Overflow` to a peer once home is full, `Anywhere` where home's scheduler
//! prefers, `Remote` only to peers, and `Manual` where their own tolerations and selectors say.

mod advice;
mod placement_flags;

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use kube::core::DynamicObject;
use serde_json::{Value, json};

use super::access::{Access, Connection};
use super::output::{Preview, Tone, say};
use super::parsers;
use super::peer::no_such_peer;
use super::progress::{Progress, current_readiness, is_transient, until, waiting_on};
use super::unoffload::replace_pinned_pods;
use super::volume::guard::guard_volumes;
use crate::api::offloading::{OffloadingSpec, PeerStatus};
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, Strategy, keys};
use crate::k8s::Cluster;
use crate::k8s::names::{cut, enumerate};
use crate::k8s::object::{MetaExt, labelled, manifest, string_map};
use crate::k8s::patch::merge_patch;
use crate::namespaces;

#[derive(clap::Args)]
pub struct Options {
    /// The namespace to offload [default: the current one]
    #[arg(id = "name", value_name = "NAMESPACE", value_parser = parsers::namespace_name)]
    namespace: Option<String>,
    /// Where its pods go [default: overflow, or what it already has]
    #[arg(long, value_enum, ignore_case = true)]
    strategy: Option<Strategy>,
    /// Use only this peer; may be repeated [default: those that exist now, or what it already has]
    #[arg(long = "peer", value_name = "NAME", value_parser = parsers::peer_name)]
    peers: Vec<String>,
    /// Use every peer, also those that are added later
    #[arg(long, conflicts_with = "peers")]
    all_peers: bool,
    /// The namespace's name on a peer; may be repeated [default: the same, or a free one if that is taken]
    #[arg(long = "foreign-name", value_name = "PEER=NAME", value_parser = foreign_name)]
    foreign_names: Vec<ForeignName>,
    #[command(flatten)]
    preview: Preview,
    #[command(flatten)]
    placement: placement_flags::PlacementFlags,
}

/// A namespace has this name on this peer.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ForeignName {
    peer: String,
    name: String,
}

fn foreign_name(text: &str) -> Result<ForeignName, String> {
    let (peer, name) = text.split_once('=').ok_or("use the form PEER=NAME")?;
    Ok(ForeignName { peer: parsers::peer_name(peer)?, name: parsers::namespace_name(name)? })
}

impl Options {
    /// Whether the flags say which peers to use.
    fn chooses_peers(&self) -> bool {
        self.all_peers || !self.peers.is_empty()
    }

    /// Changes in the existing spec only what the flags name.
    fn spec(&self, found: &Found) -> OffloadingSpec {
        let mut spec = found.existing.clone().unwrap_or_default();
        self.placement.apply(&mut spec, found.existing.is_none());
        spec.strategy = self.strategy.unwrap_or(spec.strategy);
        for ForeignName { peer, name } in &self.foreign_names {
            spec.foreign_names.insert(peer.clone(), name.clone());
        }
        if self.all_peers {
            spec.peer_selector = None;
        } else if !self.peers.is_empty() {
            select(&mut spec, &self.peers);
        } else if found.existing.is_none()
            && let Some(peers) = &found.peers
        {
            // By default a namespace uses the peers that exist now, and none that is added later.
            select(&mut spec, peers);
        }
        spec
    }

    /// Whether the namespace is new, and should use the present peers, but those are not known.
    fn lacks_peers(&self, found: &Found) -> bool {
        found.existing.is_none() && found.peers.is_none() && !self.chooses_peers()
    }
}

/// What home has before the command changes anything.
#[derive(Default)]
struct Found {
    existing: Option<OffloadingSpec>,
    /// The peers' names, or `None` if the user may not list them, as with rights in one namespace only.
    peers: Option<Vec<String>>,
}

impl Found {
    async fn read(api: &Cluster, options: &Options, namespace: &str) -> Result<Self> {
        let existing: Option<NamespaceOffloading> =
            api.namespaced::<NamespaceOffloading>(namespace).get_as(keys::OFFLOADING_NAME).await?;
        if existing.as_ref().is_some_and(|existing| existing.metadata.is_deleting()) {
            bail!("{namespace} is being unoffloaded; `spillway status` says what that waits for");
        }
        let peers: Option<Vec<String>> = match api.all::<ForeignCluster>().list_metadata().await {
            Err(error) if error.code() == Some(403) => None,
            peers => Some(peers?.iter().map(|peer| peer.name().to_owned()).collect()),
        };
        if existing.is_none() && !options.chooses_peers() && peers.as_ref().is_some_and(Vec::is_empty) {
            bail!("there is no peer yet. Add one: spillway peer NAME --peer-context CONTEXT");
        }
        Ok(Self { existing: existing.map(|existing| existing.spec), peers })
    }
}

fn select(spec: &mut OffloadingSpec, peers: &[String]) {
    let by_name = LabelSelectorRequirement {
        key: keys::PEER.to_owned(),
        operator: "In".to_owned(),
        values: Some(peers.to_vec()),
    };
    spec.peer_selector.get_or_insert_default().match_expressions = Some(vec![by_name]);
}

/// Gives the objects that a dry run prints. It also works with no cluster, to write manifests for one that is to come.
async fn preview(access: &Access, options: &Options, namespace: &str) -> Result<Vec<DynamicObject>> {
    let found = match access.home().await {
        Ok(home) => match Found::read(&home.api, options, namespace).await {
            // A second try would print something else, so a guess must not stand in for it.
            Err(error) if is_transient(&error) => return Err(error),
            found => found,
        },
        Err(error) => Err(error),
    };
    let found = found.unwrap_or_else(|error| {
        say(Tone::Note, &format!("This is made from the flags alone: {error:#}"));
        Found::default()
    });
    if options.lacks_peers(&found) {
        say(Tone::Note, "Your peers are not known, so this selects all, also later ones. Name them with --peer.");
    }
    let offloading = NamespaceOffloading::new(keys::OFFLOADING_NAME, options.spec(&found));
    let mut manifests = Vec::new();
    // The label `PLACEMENT` sends the namespace's pods through our webhook. The operator sets it too, but pods that are
    // applied with these manifests could come first. Under `Overflow` few pods need the webhook, so no Namespace is
    // printed, which `kubectl delete -f` would delete along with the NamespaceOffloading.
    if offloading.spec.strategy != Strategy::Overflow
        && let Some(label) = namespaces::plan::placement_label(&offloading)
    {
        let metadata = labelled(namespace, string_map([(keys::PLACEMENT, label)]));
        manifests.push(manifest(&Namespace { metadata, ..Namespace::default() }));
    }
    manifests.push(manifest(&offloading).within(namespace));
    Ok(manifests)
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let namespace = access.chosen_namespace(options.namespace.clone()).await?;
    if let Some(format) = options.preview.format() {
        return format.print_objects(&preview(access, &options, &namespace).await?);
    }
    let home = access.home().await?;
    check_peers(&home.api, &options, &namespace).await?;
    let offloading = put_into_effect(access, &options, &home, &namespace).await?;

    advice::note_foreign_names(&offloading);
    let strategy = offloading.spec.strategy;
    if strategy != Strategy::Remote {
        // Remote *pins* a pod to peers with a node selector that cannot be removed. Such a pod that still waits can
        // never run at home, so it is deleted if its controller will make another.
        replace_pinned_pods(&home.api, &namespace).await?;
    }
    if strategy == Strategy::Overflow {
        advice::warn_of_missing_requests(&home.api, &namespace).await;
    }
    if strategy != Strategy::Manual
        && let Err(error) = Box::pin(advice::warn_of_ties(access, &home.api, &offloading)).await
    {
        say(Tone::Note, &format!("Which workloads would stay home is not known: {error:#}"));
    }
    let peers = enumerate(offloading.status.unwrap_or_default().peers.iter().map(|peer| &peer.name));
    say(Tone::Good, &format!("{namespace} is offloaded to {peers} with the strategy {strategy:?}."));
    Ok(())
}

/// Dropping a peer evicts its pods and strands its volumes, which a mistyped name must not bring about.
async fn check_peers(api: &Cluster, options: &Options, namespace: &str) -> Result<()> {
    let with_names = options.foreign_names.iter().map(|foreign| &foreign.peer);
    for peer in options.peers.iter().chain(with_names).chain(options.placement.peers()) {
        let found = api.all::<ForeignCluster>().metadata(peer).await?;
        ensure!(found.is_some(), no_such_peer(peer));
    }
    if !options.peers.is_empty() {
        // This selects the namespace's PersistentVolumes on every peer that --peer does not name.
        let on_other_peers =
            format!("{}={namespace},{} notin ({})", keys::NAMESPACE, keys::PEER, options.peers.join(","));
        // This fails if a volume of the namespace has its data on a peer that would be dropped.
        guard_volumes(api, &on_other_peers).await?;
    }
    Ok(())
}

/// Creates or patches the NamespaceOffloading, and gives it once it is Ready.
async fn put_into_effect(
    access: &Access,
    options: &Options,
    home: &Connection,
    namespace: &str,
) -> Result<NamespaceOffloading> {
    let found = Found::read(&home.api, options, namespace).await?;
    let wanted = NamespaceOffloading::new(keys::OFFLOADING_NAME, options.spec(&found));
    let offloadings = home.api.namespaced::<NamespaceOffloading>(namespace);
    let written = match &found.existing {
        Some(existing) => offloadings.merge(keys::OFFLOADING_NAME, None, spec_patch(existing, &wanted.spec)).await,
        None => offloadings.create(&wanted).await,
    };
    match written {
        Err(error) if error.is_not_found() => {
            bail!("there is no namespace {namespace}. Create it: kubectl create namespace {namespace}")
        }
        other => other?,
    };

    let offloading = await_ready(access, options, home, namespace, &wanted.spec).await?;
    // For someone who may not list the peers, the object was made without a selector, and so selects later peers too.
    // Its status now names the present ones, so it is narrowed to those.
    if options.lacks_peers(&found) {
        let mut narrowed = offloading.spec.clone();
        select(&mut narrowed, &offloading.peers().map(str::to_owned).collect::<Vec<_>>());
        offloadings.merge(keys::OFFLOADING_NAME, None, spec_patch(&offloading.spec, &narrowed)).await?;
    }
    Ok(offloading)
}

fn spec_patch(old: &OffloadingSpec, new: &OffloadingSpec) -> Value {
    json!({"spec": merge_patch(&json!(old), &json!(new)).unwrap_or_else(|| json!({}))})
}

/// Waits until the NamespaceOffloading is Ready. If a peer refuses the foreign namespace's name, this tries other
/// names, unless the user chose that one.
async fn await_ready(
    access: &Access,
    options: &Options,
    home: &Connection,
    namespace: &str,
    written: &OffloadingSpec,
) -> Result<NamespaceOffloading> {
    let offloadings = home.api.namespaced::<NamespaceOffloading>(namespace);
    let mut refused = HashSet::new();
    until(access.timeout, async || {
        let offloading = offloadings.get_as::<NamespaceOffloading>(keys::OFFLOADING_NAME).await?;
        let offloading = offloading.context("the NamespaceOffloading was deleted meanwhile")?;
        let status = offloading.status.clone().unwrap_or_default();
        let generation = offloading.metadata.generation;
        if let Some(refusal) = status.peers.iter().find(|peer| refuses_name(peer, generation)) {
            let peer = &refusal.name;
            let present_name = offloading.spec.foreign_names.get(peer).map_or(namespace, String::as_str);
            refused.insert(ForeignName { peer: peer.clone(), name: present_name.to_owned() });
            let mut names = candidate_names(home, peer, namespace).await?;
            names.retain(|name| !refused.contains(&ForeignName { peer: peer.clone(), name: name.clone() }));
            let was_chosen = options.foreign_names.iter().any(|chosen| chosen.peer == *peer);
            ensure!(!was_chosen, "{}", refusal.message);
            let Some(name) = names.first() else {
                // None of the names that were tried may stay in the spec, as if it had been chosen.
                let restored = json!({"spec": {"foreignNames": {peer: written.foreign_names.get(peer)}}});
                offloadings.merge(keys::OFFLOADING_NAME, None, restored).await?;
                bail!(
                    "{peer} has no free namespace for {namespace}: each name that its account may use is taken or gone. \
                     Ask its admin for another, with `spillway invite --reserve`, or choose other peers with --peer"
                );
            };
            offloadings.merge(keys::OFFLOADING_NAME, None, json!({"spec": {"foreignNames": {peer: name}}})).await?;
            return Ok(Progress::Waiting(format!("Trying the name {name} on {peer}.")));
        }
        Ok(match current_readiness(&status.conditions, generation) {
            Some(ready) if ready.status == "True" => Progress::Done(offloading),
            Some(ready) if ready.reason == Reason::InvalidSetting => bail!("{}", ready.message),
            Some(ready) if ready.reason == Reason::NoPeer => {
                bail!("{} The NamespaceOffloading stays, and takes effect once a peer fits", ready.message)
            }
            ready => waiting_on(ready),
        })
    })
    .await
}

/// Whether the peer has refused the name that this generation of the spec gives the namespace.
fn refuses_name(peer: &PeerStatus, generation: Option<i64>) -> bool {
    peer.observed_generation == generation
        && (peer.reason == Reason::NamespaceTaken || peer.reason == Reason::NamespaceNotReserved)
}

/// Lists the names to try on a peer: the namespaces that its admin made for the account, or else variants with home's
/// ID.
async fn candidate_names(home: &Connection, peer: &str, namespace: &str) -> Result<Vec<String>> {
    let peer: Option<ForeignCluster> = home.api.all::<ForeignCluster>().get_as(peer).await?;
    let reserved = peer.and_then(|peer| peer.status).unwrap_or_default().reserved_namespaces;
    if !reserved.is_empty() {
        return Ok(reserved);
    }
    // The account may not make a name that starts with "kube-". 50 + "-" + 6 + "-9" stays within a name's 63 bytes.
    // The ID is the UID of home's kube-system. It is empty for someone who may not read that, which leaves a last dash.
    let with_id = format!("{}-{}", cut(namespace.trim_start_matches("kube-"), 50), cut(&home.id, 6));
    let base = with_id.trim_end_matches('-');
    let mut names = vec![base.to_owned()];
    names.extend((2..10).map(|number| format!("{base}-{number}")));
    Ok(names)
}
