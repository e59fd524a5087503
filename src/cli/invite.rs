//! `spillway invite`: run by a peer's admin.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::{Namespace, ResourceQuota, Secret, ServiceAccount};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::DynamicObject;
use serde_json::json;

use super::access::{Access, Connected, duration};
use super::address::Address;
use super::grant::{GrantOptions, label_of_at_most, token_life};
use super::output::{self, Preview, Tone, say};
use super::progress::{Progress, until};
use super::tunnel::{self, NetworkOptions};
use super::{notice, revoke};
use crate::account::credential::secret_value;
use crate::account::description::changes;
use crate::account::invitation::Invitation;
use crate::account::{self, DURABLE_SECRET, Grant, SERVICE_ACCOUNT, Terms};
use crate::api::keys;
use crate::cli::progress::until_object;
use crate::k8s::names::{enumerate, is_loopback};
use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Error, Side};
use crate::tokens;
use crate::tokens::lasting;

pub const VALIDITY: Duration = Duration::from_hours(24);

/// How long a new token may be refused before the address counts as one that takes none.
const GATEWAY_PATIENCE: Duration = Duration::from_secs(5);
/// An API server goes on accepting a token for 10 s after its account is deleted.
const TOKEN_CACHE: Duration = Duration::from_secs(12);

#[derive(clap::Args)]
pub struct Options {
    /// A name for the invited cluster's account
    #[arg(value_parser = label_of_at_most::<{ account::LONGEST_NAME }>)]
    name: String,
    #[command(flatten)]
    address: Address,
    /// How long the invitation can be used [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = token_life)]
    valid_for: Option<Duration>,
    /// End every credential of the account, keep its work, and print a new invitation
    #[arg(long, conflicts_with = "dry_run")]
    rotate: bool,
    /// Give home notice, and then delete the account and its namespaces
    #[arg(long, conflicts_with_all = ["terms", "rotate", "output", "peer_server", "valid_for", "network", "image", "home_prefixes", "peer_pod_ranges"])]
    revoke: bool,
    /// With --revoke: how long home has to move its work and fetch its data; 0 for no notice [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = duration, requires = "revoke")]
    notice: Option<Duration>,
    /// With --revoke: also delete namespaces that hold volumes
    #[arg(long, requires = "revoke")]
    delete_data: bool,
    #[command(flatten)]
    preview: Preview,
    #[command(flatten)]
    network: NetworkOptions,
    #[command(flatten)]
    terms: GrantOptions,
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let name = &options.name;
    if options.revoke {
        let api = access.current().await?.api;
        if options.preview.format().is_some() {
            return revoke::preview(&api, name, options.delete_data, options.notice).await;
        }
        notice::give(&api, name, options.notice).await?;
        return revoke::run(&api, name, options.delete_data, access.timeout).await;
    }
    if let Some(format) = options.preview.format() {
        let mut grant = options.terms.grant(name, None, false)?;
        grant.terms.tunnel = options.network.terms(None, name, None, &[]).await?;
        options.check_against(&grant)?;
        return format.print_objects(&grant.objects());
    }
    let peer = access.current().await?;
    let stored = stored_grant(&peer.api, name).await?;
    let grant = grant_for(&peer.api, name, &options.terms, &options.network, None).await?;
    options.check_against(&grant)?;
    if options.rotate {
        ensure!(stored.is_some(), "this cluster has no account {name} to rotate; `spillway accounts` lists them");
        end_credentials(&peer.api, &grant, access.timeout).await?;
    }
    let valid_for = options.valid_for.unwrap_or(VALIDITY);
    let invitation = issue(&peer, grant.clone(), &options.address, valid_for, access.timeout).await?;

    let need = match &stored {
        _ if options.rotate => Some("The old credentials have ended. Home's pods run on, unserved until it has this."),
        Some(stored) => need_to_peer_again(stored, &grant),
        None => None,
    };
    let has_changed = stored.is_some_and(|stored| stored.describe() != grant.describe());
    if has_changed && need.is_none() && options.valid_for.is_none() {
        say(Tone::Good, &format!("Home follows these terms by itself. For a new invitation: spillway invite {name}"));
        return Ok(());
    }
    if let Some(need) = need {
        say(Tone::Warning, need);
    }
    print_invitation(&invitation)
}

impl Options {
    /// Refuses the flags that would do nothing under these terms.
    fn check_against(&self, grant: &Grant) -> Result<()> {
        let NetworkOptions { image, home_prefixes, peer_pod_ranges, .. } = &self.network;
        ensure!(
            grant.terms.tunnel.is_some() || (image.is_none() && home_prefixes.is_none() && peer_pod_ranges.is_empty()),
            "--image, --home-prefixes and --peer-pod-ranges are for a tunnel. Add --network tunnel, or leave them out"
        );
        ensure!(
            !grant.durable || self.valid_for.is_none(),
            "a durable account's invitation never expires. Leave out --valid-for, or add --durable=false"
        );
        Ok(())
    }
}

/// Why home cannot follow this change of terms by itself, if it cannot.
fn need_to_peer_again(old: &Grant, new: &Grant) -> Option<&'static str> {
    if old.durable && !new.durable {
        Some("The durable token has ended. Home's pods run on, unserved until it has this invitation.")
    } else if new.durable && !old.durable {
        Some("Home gets the durable token only from this invitation.")
    } else if new.capacity.is_some() && new.capacity != old.capacity {
        Some("Home shows the new capacity only once it has used this invitation.")
    } else if new.terms.tunnel.is_some() && old.terms.tunnel.is_none() {
        Some("Home uses the tunnel only once it has used this invitation with --network tunnel.")
    } else {
        None
    }
}

fn print_invitation(invitation: &Invitation) -> Result<()> {
    if is_loopback(invitation.credential().server()) {
        say(
            Tone::Warning,
            "This cluster's address is a loopback address. Pass --peer-server here or to `spillway peer`.",
        );
    }
    output::print(&invitation.encode())?;
    let life = invitation.expires().map_or("never expires".to_owned(), |end| format!("expires at {end:.0}"));
    say(
        Tone::Good,
        &format!("The invitation is a credential, and {life}. At home, run: spillway peer NAME --invitation FILE"),
    );
    say(Tone::Note, &format!("To see its terms, run here: spillway accounts {}", invitation.account));
    say(Tone::Note, &format!("To end it all, run here: spillway invite {} --revoke", invitation.account));
    Ok(())
}

/// Every token names the UID of its ServiceAccount, while the account's rights go by name.
async fn end_credentials(api: &Cluster, grant: &Grant, timeout: Duration) -> Result<()> {
    check_namespaces(api, grant, &tenants_of(api, &grant.terms.account).await?).await?;
    let namespace = grant.terms.namespace();
    api.namespaced::<ServiceAccount>(&namespace).delete_if(SERVICE_ACCOUNT, "it is rotated", |_| true).await?;
    // If the token controller saw the deletion late, it would take the new durable token for the old one.
    let waiting = "The peer's token controller has not removed the durable token.";
    let secrets = kube::Api::namespaced(api.kube(), &namespace);
    until_object(timeout, secrets, DURABLE_SECRET, waiting, |secret: Option<&Secret>| secret.is_none()).await?;
    // Any sooner, an old token could ask for one of the new ServiceAccount.
    say(Tone::Waiting, "The API servers are forgetting the old tokens.");
    tokio::time::sleep(TOKEN_CACHE).await;
    Ok(())
}

async fn tenants_of(api: &Cluster, account: &str) -> Result<Vec<ObjectMeta>, Error> {
    api.all::<Namespace>().labels(&format!("{}={account}", keys::TENANT)).list_metadata().await
}

/// `home_ranges` is given when home's admin runs this.
pub async fn grant_for(
    api: &Cluster,
    name: &str,
    options: &GrantOptions,
    network: &NetworkOptions,
    home_ranges: Option<&[ipnet::Ipv4Net]>,
) -> Result<Grant> {
    let stored = stored_grant(api, name).await?;
    let mut grant = options.grant(name, stored.as_ref(), home_ranges.is_some())?;
    admit_default_priority(api, &mut grant, stored.is_none() && !options.names_priority_classes()).await?;
    grant.terms.tunnel = network
        .terms(Some(api), name, stored.and_then(|stored| stored.terms.tunnel).as_ref(), home_ranges.unwrap_or_default())
        .await?;
    Ok(grant)
}

/// Admission gives the cluster's default class to every pod that names none, so terms without it refuse them all.
async fn admit_default_priority(api: &Cluster, grant: &mut Grant, is_unstated: bool) -> Result<()> {
    let Some(allowed) = &mut grant.limits.priority_classes else { return Ok(()) };
    let classes = api.all::<PriorityClass>().list().await?;
    let defaults = classes.iter().filter(|class| class.global_default == Some(true));
    let Some(default) = defaults.min_by_key(|class| class.value).map(|class| class.metadata.name()) else {
        return Ok(());
    };
    if is_unstated {
        allowed.push(default.to_owned());
    } else if !allowed.iter().any(|class| class == default) {
        let fault = format!("A pod that names no PriorityClass gets {default} here, and is refused.");
        say(Tone::Warning, &format!("{fault} To admit it, list {default} in --priority-classes."));
    }
    Ok(())
}

async fn stored_grant(api: &Cluster, name: &str) -> Result<Option<Grant>> {
    let Some(home) = api.all::<Namespace>().metadata(&account::namespace_of(name)).await? else { return Ok(None) };
    ensure!(
        home.label(keys::ACCOUNT) == Some(name),
        "the namespace {} exists and is not Spillway's. Choose another name",
        home.name()
    );
    if home.annotation(keys::GRANT).is_none() {
        return Ok(None);
    }
    let grant = Grant::stored_in(&home).with_context(|| {
        format!(
            "the annotation {} of the namespace {} cannot be read. Remove it, and give all terms again",
            keys::GRANT,
            home.name()
        )
    })?;
    Ok(Some(grant))
}

/// Makes or updates the account, and gives its invitation once its limits are seen to hold.
pub async fn issue(
    peer: &Connected,
    grant: Grant,
    address: &Address,
    valid_for: Duration,
    timeout: Duration,
) -> Result<Invitation> {
    let (api, name) = (&peer.api, &grant.terms.account);
    let tenants = tenants_of(api, name).await?;
    check_namespaces(api, &grant, &tenants).await?;
    // An earlier release's account has a token already, and a policy that does not limit all that this role allows.
    let is_role = |object: &DynamicObject| object.metadata.name() == grant.terms.workload_role();
    // The operator watches all that the terms allow, so a term is stated only once the role has its right.
    let stored = stored_grant(api, name).await?;
    let earlier = stored.clone().unwrap_or_default();
    let interim = Grant {
        terms: grant.terms.clone().within(&earlier.terms),
        read_pods: grant.read_pods && earlier.read_pods,
        ..grant.clone()
    };
    tunnel::apply_all(api, &interim.objects().into_iter().filter(|object| !is_role(object)).collect::<Vec<_>>())
        .await?;
    retire_earlier_terms(api, &grant, &tenants).await?;

    let token = mint(api, &grant, valid_for, timeout).await?;
    let (account, tunnel) = (name.to_owned(), grant.terms.tunnel.is_some());
    let invitation = Invitation { account, token, tunnel, capacity: grant.capacity.clone(), ..Invitation::default() };
    let invitation = prove(peer, &grant.terms, address, invitation, timeout).await?;
    let (role, others): (Vec<_>, Vec<_>) = grant
        .objects()
        .into_iter()
        .partition(|object| object.types.as_ref().is_some_and(|types| types.kind == "ClusterRole"));
    let terms = others.into_iter().filter(|object| object.metadata.annotation(keys::TERMS).is_some());
    tunnel::apply_all(api, &role.into_iter().chain(terms).collect::<Vec<_>>()).await?;
    if !grant.terms.disruption_budgets {
        remove_budgets(api, &tenants).await?;
    }
    notice::withdraw(api, name).await?;
    if let Some(stored) = &stored {
        report_changes(stored, &grant);
    }
    Ok(invitation)
}

fn report_changes(old: &Grant, new: &Grant) {
    let changes = changes(&old.describe(), &new.describe());
    if changes.is_empty() {
        say(Tone::Note, "The account's terms are unchanged.");
    }
    for change in changes {
        say(Tone::Note, &format!("Changed {change}"));
    }
    if new.terms.reserved.is_empty() && !old.terms.reserved.is_empty() {
        say(Tone::Warning, "With no namespace reserved, the account can make its own, and they have no quota.");
    }
    if new.capacity.is_none() && old.capacity.is_some() {
        say(Tone::Note, "Home shows the old capacity until its admin removes spec.capacity.fixed.");
    }
}

async fn check_namespaces(api: &Cluster, grant: &Grant, tenants: &[ObjectMeta]) -> Result<()> {
    let (name, reserved) = (&grant.terms.account, &grant.terms.reserved);
    let is_listed = |namespace: &ObjectMeta| reserved.iter().any(|listed| listed == namespace.name());
    let fits = |namespace: &&ObjectMeta| {
        if namespace.label(keys::RESERVED).is_some() { is_listed(namespace) } else { reserved.is_empty() }
    };
    let stranded: Vec<_> = tenants.iter().filter(|namespace| !fits(namespace)).map(MetaExt::name).collect();
    ensure!(
        stranded.is_empty(),
        "the account has namespaces that these terms would strand: {}. Delete them, or revoke the account first",
        enumerate(stranded)
    );
    for namespace in reserved {
        if api
            .all::<Namespace>()
            .metadata(namespace)
            .await?
            .is_some_and(|existing| existing.label(keys::TENANT) != Some(name))
        {
            bail!("the namespace {namespace} exists and is not this account's. Reserve another name");
        }
    }
    Ok(())
}

async fn retire_earlier_terms(api: &Cluster, grant: &Grant, tenants: &[ObjectMeta]) -> Result<()> {
    for namespace in tenants {
        api.all::<Namespace>()
            .merge(namespace.name(), None, json!({"metadata": {"labels": grant.terms.namespace_labels()}}))
            .await?;
    }
    if grant.terms.tunnel.is_none() {
        tunnel::remove_end(
            api,
            &crate::tunnel::plan::peer_namespace(&grant.terms.account),
            (keys::ACCOUNT, &grant.terms.account),
        )
        .await?;
    }
    let unlimited =
        grant.terms.reserved.iter().filter(|namespace| grant.quotas.iter().all(|(limited, _)| limited != *namespace));
    let (is_ours, why) = (|object: &ObjectMeta| object.label(keys::ACCOUNT).is_some(), "the terms no longer have it");
    for namespace in unlimited {
        api.namespaced::<ResourceQuota>(namespace).delete_if(SERVICE_ACCOUNT, why, is_ours).await?;
    }
    if !grant.durable {
        api.namespaced::<Secret>(&grant.terms.namespace()).delete_if(DURABLE_SECRET, why, is_ours).await?;
    }
    Ok(())
}

/// The account can no longer do this itself. A reserved namespace may also hold the admin's own budgets.
async fn remove_budgets(api: &Cluster, tenants: &[ObjectMeta]) -> Result<()> {
    for namespace in tenants {
        let selector = namespace.label(keys::RESERVED).map_or("", |_| keys::HOME);
        let budgets = api.namespaced::<PodDisruptionBudget>(namespace.name()).labels(selector);
        for budget in budgets.list_metadata().await? {
            budgets.delete(budget.name(), budget.uid(), "the terms no longer have it").await?;
        }
    }
    Ok(())
}

async fn mint(api: &Cluster, grant: &Grant, valid_for: Duration, timeout: Duration) -> Result<String> {
    let home = grant.terms.namespace();
    if !grant.durable {
        let (_, expires) = tokens::request(api, &home, SERVICE_ACCOUNT, lasting(grant.terms.token_seconds)).await?;
        let hours = (expires.duration_since(jiff::Timestamp::now()).as_secs() + 1800) / 3600;
        if hours + 1 < grant.terms.token_seconds / 3600 {
            let risk = format!("a home that is off for {} h may need a new invitation", hours / 2);
            say(
                Tone::Warning,
                &format!("The peer caps tokens at {hours} h, so {risk}. To outlast that, pass --durable."),
            );
        }
        let seconds = grant.terms.token_seconds.min(valid_for.as_secs().cast_signed());
        return Ok(tokens::request(api, &home, SERVICE_ACCOUNT, lasting(seconds)).await?.0);
    }
    let token = |secret: Option<&Secret>| String::from_utf8(secret_value(secret?, "token")?.to_vec()).ok();
    let (secrets, waiting) =
        (kube::Api::namespaced(api.kube(), &home), "The peer's token controller has not filled in the Secret.");
    let secret =
        until_object(timeout, secrets, DURABLE_SECRET, waiting, |secret: Option<&Secret>| token(secret).is_some())
            .await?;
    Ok(token(secret.as_ref()).unwrap_or_default())
}

/// Asks for a token that the account's policy must refuse. One that slips through is dropped here.
async fn try_policy(as_account: &Cluster, terms: &Terms) -> Result<Progress<()>, Error> {
    match tokens::request(as_account, &terms.namespace(), SERVICE_ACCOUNT, lasting(terms.token_seconds + 1)).await {
        Err(error) if error.to_string().contains(&terms.token_limit()) => Ok(Progress::Done(())),
        Err(error) => Err(error),
        Ok(_) => Ok(Progress::Waiting("The peer does not enforce the account's admission policy yet.".to_owned())),
    }
}

/// A new policy takes a moment to bite. Gives false if every one of these clients goes on being turned away at the door.
async fn await_policy(configs: &[kube::Config], terms: &Terms, timeout: Duration) -> Result<bool> {
    let connect =
        |config| Ok(Cluster::connect(Side::Peer, config).map_err(|error| anyhow!(error))?.within(GATEWAY_PATIENCE));
    let (clients, started) = (configs.iter().map(connect).collect::<Result<Vec<_>>>()?, std::time::Instant::now());
    until(timeout, async || {
        let mut errors = Vec::new();
        for client in &clients {
            match try_policy(client, terms).await {
                Ok(Progress::Done(())) => return Ok(Progress::Done(true)),
                Ok(Progress::Waiting(why)) => return Ok(Progress::Waiting(why)),
                Err(error) => errors.push(error),
            }
        }
        Ok(
            if started.elapsed() > GATEWAY_PATIENCE
                && errors.iter().all(|error| matches!(error.reason(), "Unauthorized" | "Forbidden"))
            {
                Progress::Done(false)
            } else {
                Progress::Waiting(format!("The account does not work yet: {}", enumerate(errors)))
            },
        )
    })
    .await
}

/// Gives the way to the peer on which the account's token works, once its limits are seen to hold.
async fn prove(
    peer: &Connected,
    terms: &Terms,
    address: &Address,
    mut invitation: Invitation,
    timeout: Duration,
) -> Result<Invitation> {
    let mut with_token = peer.config.clone();
    with_token.auth_info = serde_json::from_value(json!({"token": invitation.token}))?;
    let is_gateway = !await_policy(&[with_token], terms, timeout).await?;
    let refusal = format!(
        "{} takes no service account tokens, as with Rancher, Teleport or GKE's DNS endpoint. Run this again with the API server's own address as --peer-server, or remove the account: spillway invite {} --revoke",
        peer.config.cluster_url, terms.account
    );
    ensure!(!is_gateway || address.is_given(), refusal);
    invitation.cluster = address.of_admin(peer, is_gateway).await?;
    address.apply(&mut invitation);
    if is_gateway {
        // This machine may not reach the API server itself, and a gateway may not allow impersonation.
        let mut impersonating = peer.config.clone();
        impersonating.auth_info.impersonate = Some(terms.user());
        let direct = crate::k8s::client::config_for(invitation.credential().to_kubeconfig()).await;
        ensure!(
            await_policy(&direct.into_iter().chain([impersonating]).collect::<Vec<_>>(), terms, timeout).await?,
            refusal
        );
    }
    Ok(invitation)
}
