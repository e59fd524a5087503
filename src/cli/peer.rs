//! `spillway peer`: from an invitation, or from the peer's admin's kubeconfig, to a Ready ForeignCluster.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::core::{ApiResource, DynamicObject};
use serde_json::json;

use super::access::{Access, Connected, PeerAccess};
use super::address::Address;
use super::grant::{GrantOptions, label_of_at_most};
use super::output::{Preview, Tone, say};
use super::progress::{NO_WORD, Progress, current_readiness, until};
use super::tunnel::{self, NetworkOptions};
use super::{doctor, invite};
use crate::account;
use crate::account::credential::{Credential, DEFAULT_KEY, Rules, SIZE_LIMIT, kept_secret, secret_value};
use crate::account::invitation::Invitation;
use crate::api::condition::{self, READY};
use crate::api::foreign_cluster::NetworkMode;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, ForeignClusterSpec, NamespaceOffloading, keys};
use crate::k8s::names::{cut, enumerate};
use crate::k8s::object::{MetaExt, StringMap, labelled, manifest, string_map};
use crate::k8s::patch::merge_patch;

/// How long a fault must stand to count, since it may be that of the credential that we just replaced.
const SETTLING: std::time::Duration = std::time::Duration::from_secs(15);

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").required(true).multiple(true).args(["invitation", "peer_context", "peer_kubeconfig"])))]
pub struct Options {
    /// A name for the peer; its node is spillway-NAME
    #[arg(value_parser = label_of_at_most::<54>)]
    name: String,
    /// The file that `spillway invite` printed, or - for standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["peer_context", "peer_kubeconfig", "terms", "home_prefixes", "peer_pull_secret"])]
    invitation: Option<PathBuf>,
    #[command(flatten)]
    admin: PeerAccess,
    #[command(flatten)]
    address: Address,
    /// Do not start a pod on each side to try logs, the network and home's API
    #[arg(long)]
    no_canary: bool,
    /// The image of those pods, and of the operator's own test pods: any busybox [default: busybox:1]
    #[arg(long, value_name = "IMAGE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    canary_image: Option<String>,
    #[command(flatten)]
    preview: Preview,
    #[command(flatten)]
    network: NetworkOptions,
    /// Home's pod ranges, where its nodes have no podCIDR, as on EKS
    #[arg(long, value_name = "CIDRS", value_delimiter = ',', help_heading = "Network")]
    home_pod_ranges: Vec<ipnet::Ipv4Net>,
    #[command(flatten)]
    terms: GrantOptions,
}

pub fn secret_name(peer: &str) -> String {
    format!("spillway-peer-{peer}")
}

pub async fn run(access: &Access, mut options: Options) -> Result<()> {
    let mut given = options.invitation.as_deref().map(read_invitation).transpose()?;
    given.iter_mut().for_each(|given| options.address.apply(given));
    let is_tunnel = options.network.network == Some(NetworkMode::Tunnel);
    ensure!(
        !is_tunnel || given.as_ref().is_none_or(|given| given.tunnel),
        "this invitation comes with no gateway. Ask the peer's admin for one made with --network tunnel"
    );
    if let Some(format) = options.preview.format() {
        if is_tunnel {
            format.print_objects(&options.network.home_end(&access.operator_namespace)?)?;
        }
        let Some(invitation) = given else {
            say(
                Tone::Note,
                "A credential cannot be made in a dry run. `spillway invite --dry-run` prints the peer's objects, and `spillway peer --invitation FILE --dry-run` the Secret.",
            );
            return format
                .print_objects(&[foreign_cluster(&options, options.terms.grant("", None, true)?.capacity.as_ref())]);
        };
        return format.print_objects(&[
            manifest(&secret(access, &options, &invitation)?),
            foreign_cluster(&options, invitation.capacity.as_ref()),
        ]);
    }
    let home = access.home().await?;
    let existing: Option<ForeignCluster> = home.api.all::<ForeignCluster>().get_as(&options.name).await?;
    ensure!(
        existing.as_ref().is_none_or(|existing| existing.metadata.deletion_timestamp.is_none())
            || needs_repair(existing.as_ref()),
        "{} is being unpeered; `spillway status` says what that waits for",
        options.name
    );
    if existing.is_none() {
        list_namespaces(access, &home, &options.name).await?;
    }
    let home_ranges = options.network.learn_from(&home.api, &access.operator_namespace).await?;
    if given.is_none() && !options.address.is_given() && existing.as_ref().is_some_and(is_connected) {
        options.address.known = stored_cluster(access, &home, &options.name).await?;
    }
    let invitation = match given {
        Some(invitation) => {
            check_account(&home, existing.as_ref(), &invitation.account).await?;
            invitation
        }
        None => invite_ourselves(access, &options, &home, existing.as_ref(), &home_ranges).await?,
    };
    if is_tunnel {
        tunnel::set_up_home(&home.api, &options.network.home_end(&access.operator_namespace)?).await?;
    }
    let (secret, mut wanted) =
        (secret(access, &options, &invitation)?, foreign_cluster(&options, invitation.capacity.as_ref()));
    let secrets = home.api.namespaced::<Secret>(&access.operator_namespace);
    let is_foreign =
        secrets.metadata(secret.metadata.name()).await?.is_some_and(|existing| existing.label(keys::PEER).is_none());
    ensure!(
        !is_foreign,
        "the Secret {} exists and is not Spillway's. Choose another name for the peer",
        secret.metadata.name()
    );
    secrets.apply(&secret).await.with_context(|| {
        format!(
            "cannot store the credential in {}; if the operator is elsewhere, pass --operator-namespace",
            access.operator_namespace
        )
    })?;
    // A merge, so that what people have added to the ForeignCluster since stays.
    let peers = home.api.api_for(&wanted)?;
    if let Some(old) =
        existing.as_ref().map(|existing| json!(existing.spec.capacity)).filter(|_| invitation.capacity.is_some())
    {
        wanted.data["spec"]["capacity"] = merge_patch(&old, &wanted.data["spec"]["capacity"]).unwrap_or(old);
    }

    match existing {
        Some(_) => peers.merge(&options.name, None, json!(wanted)).await?,
        None => peers.create(&wanted).await?,
    };
    let (name, peer) = (&options.name, await_ready(access, &home, &options.name, &secret).await?);
    if !peer.metadata.is_deleting() {
        let image = peer.spec.canary_image.as_deref().unwrap_or(crate::canary::plan::DEFAULT_IMAGE);
        let checked = doctor::after_peering(access, &home.api, &peer, (!options.no_canary).then_some(image)).await;
        checked.with_context(|| {
            format!("{name} is peered, but not all of it works; `spillway doctor {name}` tries again")
        })?;
    }
    say(Tone::Good, &format!("{name} is peered, as the node spillway-{name}. Next: spillway offload NAMESPACE"));
    Ok(())
}

/// Says which offloaded namespaces will use a new peer, since their pods may take their Secrets there.
async fn list_namespaces(access: &Access, home: &Connected, name: &str) -> Result<()> {
    let peer = ForeignCluster::new(name, ForeignClusterSpec::default());
    let offloadings = home.api.all::<NamespaceOffloading>().list_as::<NamespaceOffloading>().await?;
    let (using, others): (Vec<_>, Vec<_>) = offloadings.iter().partition(|offloading| {
        crate::namespaces::plan::refusal(offloading, &StringMap::new(), &peer, &access.operator_namespace).is_none()
    });
    if !using.is_empty() {
        let names: Vec<_> = using.iter().map(|offloading| offloading.metadata.namespace()).collect();
        let fix = "To keep one off it, name its peers: spillway offload NAMESPACE --peer OTHER";
        say(Tone::Warning, &format!("These namespaces select {name}, and will use it: {}. {fix}", names.join(", ")));
    }
    if !others.is_empty() {
        let names = enumerate(others.iter().map(|offloading| offloading.metadata.namespace()));
        let fix = format!(
            "To add it, name all of a namespace's peers: spillway offload NAMESPACE --peer OTHER --peer {name}"
        );
        say(Tone::Note, &format!("These offloaded namespaces will not use {name}: {names}. {fix}"));
    }
    Ok(())
}

/// A peer whose credential has lapsed needs a new one before it can be unpeered cleanly.
fn needs_repair(existing: Option<&ForeignCluster>) -> bool {
    existing
        .and_then(|existing| condition::find(&existing.status.as_ref()?.conditions, READY))
        .is_some_and(|ready| ready.reason == Reason::PeerUnavailable)
}

fn is_connected(peer: &ForeignCluster) -> bool {
    peer.status.as_ref().is_some_and(|status| condition::holds(&status.conditions, condition::CONNECTED))
}

async fn stored_cluster(access: &Access, home: &Connected, name: &str) -> Result<Option<serde_json::Value>> {
    let secret = home.api.namespaced::<Secret>(&access.operator_namespace).get(&secret_name(name)).await?;
    let rules = Rules { allow_loopback: true, ..Rules::default() };
    Ok(secret.and_then(|secret| Some(Credential::parse(secret_value(&secret, DEFAULT_KEY)?, &rules).ok()?.cluster)))
}

/// Another account would have no rights in the namespaces that the present one made.
async fn check_account(home: &Connected, existing: Option<&ForeignCluster>, account: &str) -> Result<()> {
    let Some(existing) = existing.filter(|existing| {
        is_connected(existing) && existing.status.as_ref().and_then(|status| status.account.as_deref()) != Some(account)
    }) else {
        return Ok(());
    };
    let mut offloadings = home.api.all::<NamespaceOffloading>().list_as::<NamespaceOffloading>().await?;
    offloadings.retain(|offloading| {
        offloading.status.iter().flat_map(|status| &status.peers).any(|peer_status| {
            Some(&peer_status.name) == existing.metadata.name.as_ref() && peer_status.foreign_namespace.is_some()
        })
    });
    let namespaces = enumerate(offloadings.iter().filter_map(|offloading| offloading.metadata.namespace.as_ref()));
    ensure!(
        offloadings.is_empty(),
        "this would change the account under which {namespaces} are offloaded, and the new one could not reach their pods. Unoffload them first"
    );
    Ok(())
}

fn read_invitation(file: &Path) -> Result<Invitation> {
    let source: Box<dyn Read> = if file == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(file).with_context(|| format!("cannot open {}", file.display()))?)
    };
    let mut bytes = Vec::new();
    source
        .take(SIZE_LIMIT as u64 + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", file.display()))?;
    let invitation = Invitation::decode(&bytes)?;
    invitation.check_expiry(Timestamp::now())?;
    Ok(invitation)
}

async fn invite_ourselves(
    access: &Access,
    options: &Options,
    home: &Connected,
    existing: Option<&ForeignCluster>,
    home_ranges: &[ipnet::Ipv4Net],
) -> Result<Invitation> {
    let peer = access.peer(&options.admin).await?;
    ensure!(
        peer.id != home.id,
        "the peer's context leads to the home cluster itself. Give home as --context and the other cluster as --peer-context"
    );
    // Checked before anything is made on the peer.
    let server = peer.config.cluster_url.to_string();
    ensure!(
        options.address.is_given() || !crate::k8s::names::is_loopback(&server),
        "the peer's address {server} is a loopback address, which the operator cannot reach. Pass --peer-server; for kind, https://NAME-control-plane:6443"
    );
    // With home's ID in it, two homes can use the same name for one peer.
    let fresh = || format!("{}-{}", cut(&options.name, account::LONGEST_NAME - 9), cut(&home.id, 8));
    let status = existing
        .and_then(|existing| existing.status.as_ref())
        .filter(|status| status.cluster_id.as_ref() == Some(&peer.id));
    let account = status.and_then(|status| status.account.clone()).unwrap_or_else(fresh);
    ensure!(
        status.is_some() || !existing.is_some_and(is_connected),
        "{} is connected to another cluster than this one. Unpeer it first, or choose another name",
        options.name
    );
    check_account(home, existing, &account).await?;
    let grant = invite::grant_for(&peer.api, &account, &options.terms, &options.network, Some(home_ranges)).await?;
    let invitation = invite::issue(&peer, grant, &options.address, invite::VALIDITY, access.timeout).await?;
    say(Tone::Good, &format!("The peer has the scoped account {account}."));
    Ok(invitation)
}

fn secret(access: &Access, options: &Options, invitation: &Invitation) -> Result<Secret> {
    let credential =
        invitation.credential().checked(&Rules { allow_loopback: options.address.is_given(), ..Rules::default() })?;
    let mut metadata = labelled(&secret_name(&options.name), string_map([(keys::PEER, &options.name)]));
    metadata.namespace = Some(access.operator_namespace.clone());
    metadata.annotate(keys::ACCOUNT, &invitation.account);
    Ok(account::credential::secret(metadata, [(DEFAULT_KEY, serde_saphyr::to_string(&credential.to_kubeconfig())?)]))
}

/// The spec has only what was asked for, since it also serves as a merge patch.
fn foreign_cluster(options: &Options, capacity: Option<&StringMap>) -> DynamicObject {
    let mut spec = json!({"kubeconfigSecretRef": {"name": secret_name(&options.name), "key": DEFAULT_KEY}});
    options.network.network.iter().for_each(|mode| spec["network"]["mode"] = json!(mode));
    for (field, ranges) in
        [("homePodRanges", &options.home_pod_ranges), ("foreignPodRanges", &options.network.peer_pod_ranges)]
    {
        if !ranges.is_empty() {
            spec["network"][field] = json!(ranges.iter().map(ipnet::Ipv4Net::trunc).collect::<Vec<_>>());
        }
    }
    if let Some(image) = &options.canary_image {
        spec["canaryImage"] = json!(image);
    }
    capacity.iter().for_each(|fixed| spec["capacity"]["fixed"] = json!(fixed));
    let mut object =
        DynamicObject::new(&options.name, &ApiResource::erase::<ForeignCluster>(&())).data(json!({"spec": spec}));
    options.admin.peer_context.iter().for_each(|context| object.metadata.annotate(keys::PEER_CONTEXT, context));
    object
}

async fn await_ready(access: &Access, home: &Connected, name: &str, secret: &Secret) -> Result<ForeignCluster> {
    let origin = Credential::parse(
        secret_value(secret, DEFAULT_KEY).unwrap_or_default(),
        &Rules { allow_loopback: true, ..Rules::default() },
    )?
    .digest();
    let mut failing_since = None;
    until(access.timeout, async || {
        let peer: ForeignCluster =
            home.api.all::<ForeignCluster>().get_as(name).await?.context("the ForeignCluster was deleted meanwhile")?;
        // The operator keeps a credential once it has seen it work. Until then, the status may be about an earlier one.
        let kept = home
            .api
            .namespaced::<Secret>(&access.operator_namespace)
            .metadata(&kept_secret(name))
            .await?
            .unwrap_or_default();
        let is_proven = kept.label(keys::SOURCE_UID) == Some(&origin);
        let conditions = peer.status.clone().unwrap_or_default().conditions;
        let is_connected = condition::holds(&conditions, condition::CONNECTED);
        if is_connected && !is_proven {
            return Ok(Progress::Waiting("The operator is trying the new credential.".to_owned()));
        }
        let network = condition::find(&conditions, condition::NETWORK_READY);
        let is_coming = |network: &&k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition| {
            network.status != "True" || network.observed_generation != peer.metadata.generation
        };
        if let Some(network) =
            network.filter(is_coming).filter(|_| is_connected && peer.spec.network.mode == NetworkMode::Tunnel)
        {
            let is_hopeless =
                network.reason == Reason::RangesUnknown && network.observed_generation == peer.metadata.generation;
            ensure!(!is_hopeless, "{}", network.message);
            return Ok(Progress::Waiting(network.message.clone()));
        }
        Ok(match current_readiness(&conditions, peer.metadata.generation) {
            Some(ready) if ready.status == "True" || (is_connected && peer.metadata.is_deleting()) => {
                Progress::Done(peer)
            }
            Some(ready)
                if !is_connected && failing_since.get_or_insert_with(std::time::Instant::now).elapsed() > SETTLING =>
            {
                bail!("{} The ForeignCluster stays, and connects by itself once that is mended", ready.message)
            }
            ready => Progress::Waiting(ready.map_or(NO_WORD, |ready| &ready.message).to_owned()),
        })
    })
    .await
}
