//! `spillway peer` goes from an invitation, or from the peer's admin's kubeconfig, to a Ready ForeignCluster.
//!
//! An invitation is the peer's address with the token of a scoped account there. Given the admin's kubeconfig, this
//! command makes the account and the invitation itself. A grant is what that account is allowed. The canary is the
//! closing test, with a pod on each cluster.

mod ready;

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ipnet::Ipv4Net;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Secret, Service};
use kube::core::{ApiResource, DynamicObject};
use serde_json::{Value, json};

use super::access::{Access, Connection, PeerAccess};
use super::address::Address;
use super::grant::GrantOptions;
use super::output::{Format, Preview, Tone, say};
use super::tunnel::NetworkOptions;
use super::{doctor, invite, parsers, tunnel};
use crate::account;
use crate::account::credential::{Credential, DEFAULT_KEY, KubeconfigRules, SIZE_LIMIT, secret_value};
use crate::account::dial_out::LISTENER;
use crate::account::invitation::Invitation;
use crate::api::condition::{self, READY};
use crate::api::foreign_cluster::NetworkMode;
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, ForeignClusterSpec, NamespaceOffloading, keys};
use crate::k8s::NotFoundExt;
use crate::k8s::names::{cut, enumerate};
use crate::k8s::object::{MetaExt, StringMap, labelled, manifest, string_map};
use crate::k8s::patch::merge_patch;

/// The name of an account that `peer` makes ends with a dash and this many characters of home's ID.
const ID_LENGTH: usize = 8;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").multiple(true).args(["invitation", "peer_context", "peer_kubeconfig"])))]
#[command(group(clap::ArgGroup::new("purpose").required(true).multiple(true).args(["invitation", "peer_context", "peer_kubeconfig", "priority", "prices"])))]
#[command(mut_args(require_source))]
pub struct Options {
    /// A name for the peer; its node is spillway-NAME
    #[arg(value_parser = parsers::peer_name)]
    name: String,
    /// The file that `spillway invite` printed, or - for standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["peer_context", "peer_kubeconfig", "terms", "home_prefixes", "peer_pull_secret", "dial_out", "dial_out_proxy"])]
    invitation: Option<PathBuf>,
    #[command(flatten)]
    admin: PeerAccess,
    #[command(flatten)]
    address: Address,
    /// Peers of higher priority are used first, whatever they cost [default: 0, or what it already has]
    #[arg(long, allow_negative_numbers = true, value_parser = clap::value_parser!(i32).range(-1_000_000..=1_000_000))]
    priority: Option<i32>,
    /// What a core, a GiB or a device costs there for an hour, such as nvidia.com/gpu=2.50; may be repeated. nvidia.com/gpu- removes it
    #[arg(long = "price", value_name = "RESOURCE=PRICE", value_parser = parsers::price)]
    prices: Vec<parsers::ResourceEntry>,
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
    home_pod_ranges: Vec<Ipv4Net>,
    #[command(flatten)]
    terms: GrantOptions,
}

/// Only a peer's priority and prices can be changed without a way into it. Any other flag would then have no effect.
fn require_source(flag: clap::Arg) -> clap::Arg {
    let needs_none =
        ["name", "priority", "prices", "dry_run", "output", "invitation", "peer_context", "peer_kubeconfig"];
    if needs_none.contains(&flag.get_id().as_str()) { flag } else { flag.requires("source") }
}

impl Options {
    /// Whether the flags give a way into the peer, as opposed to only changing its priority and prices.
    fn has_source(&self) -> bool {
        self.invitation.is_some() || self.admin.is_given()
    }

    /// The fields of the spec that rank the peer, as a merge patch.
    fn rank(&self) -> Value {
        let mut spec = json!({});
        if let Some(priority) = self.priority {
            spec["priority"] = json!(priority);
        }
        for price in &self.prices {
            spec["prices"][&price.resource] = json!(price.value);
        }
        spec
    }

    fn asks_for_tunnel(&self) -> bool {
        self.network.network == Some(NetworkMode::Tunnel)
    }
}

pub fn no_such_peer(name: &str) -> String {
    format!("there is no peer {name}; `spillway status` lists them")
}

/// Names the Secret in which this command stores a peer's credential.
pub fn secret_name(peer: &str) -> String {
    format!("spillway-peer-{peer}")
}

pub async fn run(access: &Access, mut options: Options) -> Result<()> {
    if !options.has_source() {
        return change_rank(access, &options).await;
    }
    let given = given_invitation(&options)?;
    if let Some(format) = options.preview.format() {
        return preview(access, &options, given.as_ref(), format);
    }
    let home = access.home().await?;
    let existing: Option<ForeignCluster> = home.api.all::<ForeignCluster>().get_as(&options.name).await?;
    match &existing {
        Some(existing) => ensure!(
            !existing.metadata.is_deleting() || needs_repair(existing),
            "{} is being unpeered; `spillway status` says what that waits for",
            options.name
        ),
        None => list_namespaces(access, &home, &options.name).await?,
    }
    // For a tunnel, these are the pod ranges of home that the peer may be able to route unchanged.
    let home_ranges = options.network.learn_from(&home.api, &access.operator_namespace).await?;
    let invitation = if let Some(invitation) = given {
        check_account(&home, existing.as_ref(), &invitation.account).await?;
        if invitation.dials_out() {
            check_listener(access, &home).await?;
        }
        invitation
    } else {
        if !options.address.is_given() && existing.as_ref().is_some_and(is_connected) {
            // The stored address and CA are known to work, and an earlier run's flags may have set them.
            options.address.known = stored_cluster(access, &home, &options.name).await?;
        }
        invite_ourselves(access, &options, &home, existing.as_ref(), &home_ranges).await?
    };
    if options.asks_for_tunnel() {
        tunnel::set_up_home(&home.api, &options.network.home_end(&access.operator_namespace)?).await?;
    }
    let secret = secret(access, &options, &invitation)?;
    store_secret(&home, &access.operator_namespace, &secret).await?;
    store_foreign_cluster(&home, &options, existing.as_ref(), invitation.capacity.as_ref()).await?;

    let name = &options.name;
    let peer = ready::await_ready(access, &home.api, name, &secret).await?;
    if !peer.metadata.is_deleting() {
        let image = peer.spec.canary_image.as_deref().unwrap_or(crate::canary::plan::DEFAULT_IMAGE);
        let canary_image = if options.no_canary { None } else { Some(image) };
        let checked = doctor::after_peering(access, &home.api, &peer, canary_image).await;
        checked.with_context(|| {
            format!("{name} is peered, but not all of it works; `spillway doctor {name}` tries again")
        })?;
    }
    say(Tone::Good, &format!("{name} is peered, as the node spillway-{name}. Next: spillway offload NAMESPACE"));
    Ok(())
}

/// Changes the priority and prices of a peer that exists, which needs no rights on the peer.
async fn change_rank(access: &Access, options: &Options) -> Result<()> {
    let name = &options.name;
    let patch =
        DynamicObject::new(name, &ApiResource::erase::<ForeignCluster>(&())).data(json!({"spec": options.rank()}));
    if let Some(format) = options.preview.format() {
        return format.print_objects(&[patch]);
    }
    let home = access.home().await?;
    let patched = home.api.all::<ForeignCluster>().merge(name, None, json!(patch)).await.found()?;
    ensure!(patched.is_some(), "there is no peer {name}. To add it, also pass --invitation or --peer-context");
    say(Tone::Good, &format!("{name} is changed."));
    Ok(())
}

/// Reads the invitation that `--invitation` names, if any, and applies the flags for its address.
fn given_invitation(options: &Options) -> Result<Option<Invitation>> {
    let Some(file) = &options.invitation else { return Ok(None) };
    let mut invitation = read_invitation(file)?;
    ensure!(
        !invitation.dials_out() || !options.address.is_given(),
        "this peer dials out, so it has no address for --peer-server. Leave that out"
    );
    options.address.apply(&mut invitation);
    ensure!(
        invitation.tunnel || !options.asks_for_tunnel(),
        "this invitation comes with no gateway. Ask the peer's admin for one made with --network tunnel"
    );
    Ok(Some(invitation))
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

fn preview(access: &Access, options: &Options, given: Option<&Invitation>, format: Format) -> Result<()> {
    if options.asks_for_tunnel() {
        format.print_objects(&options.network.home_end(&access.operator_namespace)?)?;
    }
    if let Some(invitation) = given {
        let secret = secret(access, options, invitation)?;
        return format.print_objects(&[manifest(&secret), foreign_cluster(options, invitation.capacity.as_ref())]);
    }
    say(
        Tone::Note,
        "A credential cannot be made in a dry run. `spillway invite --dry-run` prints the peer's objects, and `spillway peer --invitation FILE --dry-run` the Secret.",
    );
    let grant = options.terms.grant("", None, true)?;
    format.print_objects(&[foreign_cluster(options, grant.capacity.as_ref())])
}

async fn store_secret(home: &Connection, namespace: &str, secret: &Secret) -> Result<()> {
    let secrets = home.api.namespaced::<Secret>(namespace);
    let name = secret.metadata.name();
    let existing = secrets.metadata(name).await?;
    ensure!(
        existing.is_none_or(|existing| existing.label(keys::PEER).is_some()),
        "the Secret {name} exists and is not Spillway's. Choose another name for the peer"
    );
    secrets.apply(secret).await.with_context(|| {
        format!("cannot store the credential in {namespace}; if the operator is elsewhere, pass --operator-namespace")
    })?;
    Ok(())
}

/// An existing ForeignCluster is patched, so that what people have added to it stays.
async fn store_foreign_cluster(
    home: &Connection,
    options: &Options,
    existing: Option<&ForeignCluster>,
    capacity: Option<&StringMap>,
) -> Result<()> {
    let mut wanted = foreign_cluster(options, capacity);
    let peers = home.api.api_for(&wanted)?;
    let Some(existing) = existing else {
        peers.create(&wanted).await?;
        return Ok(());
    };
    if capacity.is_some() {
        // A new capacity replaces the old one whole, so the patch must also remove what only the old one has.
        let old = json!(existing.spec.capacity);
        let patch = merge_patch(&old, &wanted.data["spec"]["capacity"]);
        wanted.data["spec"]["capacity"] = patch.unwrap_or(old);
    }
    peers.merge(&options.name, None, json!(wanted)).await?;
    Ok(())
}

/// Says which offloaded namespaces will use a new peer, since their pods may take their Secrets there.
async fn list_namespaces(access: &Access, home: &Connection, name: &str) -> Result<()> {
    let peer = ForeignCluster::new(name, ForeignClusterSpec::default());
    let offloadings = home.api.all::<NamespaceOffloading>().list_as::<NamespaceOffloading>().await?;
    let (using, others): (Vec<_>, Vec<_>) = offloadings.iter().partition(|offloading| {
        crate::model::namespace::refusal(offloading, &StringMap::new(), &peer, &access.operator_namespace).is_none()
    });
    if !using.is_empty() {
        let names: Vec<_> = using.iter().map(|offloading| offloading.metadata.namespace()).collect();
        let fix = "To keep one off it, name its peers (spillway offload NAMESPACE --peer OTHER), or unoffload it.";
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

async fn check_listener(access: &Access, home: &Connection) -> Result<()> {
    let namespace = &access.operator_namespace;
    let listener = home.api.namespaced::<Service>(namespace).metadata(LISTENER).await?;
    ensure!(
        listener.is_some(),
        "this peer dials out, and home has no listener for it. Run `helm upgrade` in {namespace} with --reset-then-reuse-values --set listener.enabled=true"
    );
    Ok(())
}

/// A peer whose credential has lapsed needs a new one before it can be unpeered cleanly.
fn needs_repair(peer: &ForeignCluster) -> bool {
    let ready = peer.status.as_ref().and_then(|status| condition::find(&status.conditions, READY));
    ready.is_some_and(|ready| ready.reason == Reason::PeerUnavailable)
}

fn is_connected(peer: &ForeignCluster) -> bool {
    peer.status.as_ref().is_some_and(|status| condition::holds(&status.conditions, condition::CONNECTED))
}

/// Gives the `cluster` part of the kubeconfig that an earlier run stored.
async fn stored_cluster(access: &Access, home: &Connection, name: &str) -> Result<Option<Value>> {
    let secret = home.api.namespaced::<Secret>(&access.operator_namespace).get(&secret_name(name)).await?;
    let Some(kubeconfig) = secret.as_ref().and_then(|secret| secret_value(secret, DEFAULT_KEY)) else {
        return Ok(None);
    };
    let rules = KubeconfigRules { allow_loopback: true, ..KubeconfigRules::default() };
    Ok(Credential::parse(kubeconfig, &rules).ok().map(|credential| credential.cluster))
}

/// Refuses to change the account of a peer in use, since a new account has no rights in the old one's namespaces.
async fn check_account(home: &Connection, existing: Option<&ForeignCluster>, account: &str) -> Result<()> {
    let Some(existing) = existing else { return Ok(()) };
    let present_account = existing.status.as_ref().and_then(|status| status.account.as_deref());
    if !is_connected(existing) || present_account == Some(account) {
        return Ok(());
    }
    let mut offloadings = home.api.all::<NamespaceOffloading>().list_as::<NamespaceOffloading>().await?;
    offloadings.retain(|offloading| {
        let on_peer = offloading.peer_status(existing.metadata.name());
        on_peer.is_some_and(|on_peer| on_peer.foreign_namespace.is_some())
    });
    let namespaces = enumerate(offloadings.iter().filter_map(|offloading| offloading.metadata.namespace.as_ref()));
    ensure!(
        offloadings.is_empty(),
        "this would change the account under which {namespaces} are offloaded, and the new one could not reach their pods. Unoffload them first"
    );
    Ok(())
}

/// Does what `spillway invite` would on the peer, with its admin's credential.
async fn invite_ourselves(
    access: &Access,
    options: &Options,
    home: &Connection,
    existing: Option<&ForeignCluster>,
    home_ranges: &[Ipv4Net],
) -> Result<Invitation> {
    let peer = access.peer(&options.admin).await?;
    ensure!(
        peer.id != home.id,
        "the peer's context leads to the home cluster itself. Give home as --context and the other cluster as --peer-context"
    );
    // The address is checked before anything is made on the peer.
    let server = peer.config.cluster_url.to_string();
    ensure!(
        options.address.is_given() || options.network.dial_out.is_some() || !crate::k8s::names::is_loopback(&server),
        "the peer's address {server} is a loopback address, which the operator cannot reach. Pass --peer-server; for kind, https://NAME-control-plane:6443"
    );
    let status = existing.and_then(|existing| existing.status.as_ref());
    let status_of_same_cluster = status.filter(|status| status.cluster_id.as_ref() == Some(&peer.id));
    ensure!(
        status_of_same_cluster.is_some() || !existing.is_some_and(is_connected),
        "{} is connected to another cluster than this one. Unpeer it first, or choose another name",
        options.name
    );
    let present_account = status_of_same_cluster.and_then(|status| status.account.clone());
    let account = present_account.unwrap_or_else(|| new_account_name(&options.name, &home.id));
    check_account(home, existing, &account).await?;
    let mut grant = invite::grant_for(&peer.api, &account, &options.terms, &options.network, Some(home_ranges)).await?;
    if grant.dial_out.is_some() {
        check_listener(access, home).await?;
    }
    let dialler = invite::plan_dialler(&peer.api, &mut grant, &options.network, false).await?;
    let invitation =
        invite::issue(&peer, &grant, dialler.as_ref(), &options.address, invite::VALIDITY, access.timeout).await?;
    say(Tone::Good, &format!("The peer has the scoped account {account}."));
    Ok(invitation)
}

/// With home's ID in the account's name, two homes can use the same name for one peer.
fn new_account_name(peer: &str, home_id: &str) -> String {
    let room = account::LONGEST_NAME - "-".len() - ID_LENGTH;
    format!("{}-{}", cut(peer, room), cut(home_id, ID_LENGTH))
}

fn secret(access: &Access, options: &Options, invitation: &Invitation) -> Result<Secret> {
    let rules = KubeconfigRules { allow_loopback: options.address.is_given(), ..KubeconfigRules::default() };
    let mut credential = invitation.credential().checked(&rules)?;
    if let Some(keys) = credential.dial_out_keys() {
        credential.cluster["proxy-url"] = keys.proxy_url(&access.operator_namespace).into();
    }
    let mut metadata = labelled(&secret_name(&options.name), string_map([(keys::PEER, &options.name)]));
    metadata.namespace = Some(access.operator_namespace.clone());
    metadata.annotate(keys::ACCOUNT, &invitation.account);
    let kubeconfig = serde_saphyr::to_string(&credential.to_kubeconfig())?;
    Ok(account::credential::secret(metadata, [(DEFAULT_KEY, kubeconfig)]))
}

/// The spec has only what was asked for, since it also serves as a merge patch.
fn foreign_cluster(options: &Options, capacity: Option<&StringMap>) -> DynamicObject {
    let mut spec = options.rank();
    spec["kubeconfigSecretRef"] = json!({"name": secret_name(&options.name), "key": DEFAULT_KEY});
    if let Some(mode) = options.network.network {
        spec["network"]["mode"] = json!(mode);
    }
    if !options.home_pod_ranges.is_empty() {
        spec["network"]["homePodRanges"] = without_host_bits(&options.home_pod_ranges);
    }
    if !options.network.peer_pod_ranges.is_empty() {
        spec["network"]["foreignPodRanges"] = without_host_bits(&options.network.peer_pod_ranges);
    }
    if let Some(image) = &options.canary_image {
        spec["canaryImage"] = json!(image);
    }
    if let Some(fixed) = capacity {
        spec["capacity"]["fixed"] = json!(fixed);
    }
    let mut object =
        DynamicObject::new(&options.name, &ApiResource::erase::<ForeignCluster>(&())).data(json!({"spec": spec}));
    if let Some(context) = &options.admin.peer_context {
        object.metadata.annotate(keys::PEER_CONTEXT, context);
    }
    object
}

fn without_host_bits(ranges: &[Ipv4Net]) -> Value {
    ranges.iter().map(|range| json!(range.trunc())).collect()
}
