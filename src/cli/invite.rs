//! `spillway invite`: run by a peer's admin.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::{Namespace, ResourceQuota, Secret};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::DynamicObject;
use serde_json::json;

use super::access::{Access, Connected};
use super::address::Address;
use super::grant::{GrantOptions, label_of_at_most, token_life};
use super::output::{self, Preview, Tone, say};
use super::progress::{Progress, until};
use super::revoke;
use super::tunnel::{self, NetworkOptions};
use crate::account::credential::secret_value;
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
    /// Delete the account and its namespaces instead
    #[arg(long, conflicts_with_all = ["terms", "dry_run", "peer_server", "valid_for"])]
    revoke: bool,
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
    if let Some(format) = options.preview.format() {
        let mut grant = options.terms.grant(&options.name, None, false)?;
        grant.terms.tunnel = options.network.terms(None, &options.name, None, &[]).await?;
        return format.print_objects(&grant.objects());
    }
    let peer = access.current().await?;
    if options.revoke {
        return revoke::run(&peer.api, &options.name, options.delete_data, access.timeout).await;
    }
    let grant = grant_for(&peer.api, &options.name, &options.terms, &options.network, None).await?;
    let invitation =
        issue(&peer, grant, &options.address, options.valid_for.unwrap_or(VALIDITY), access.timeout).await?;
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
    say(Tone::Note, &format!("To end it all, run here: spillway invite {} --revoke", options.name));
    Ok(())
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
    grant.terms.tunnel = network
        .terms(Some(api), name, stored.and_then(|stored| stored.terms.tunnel).as_ref(), home_ranges.unwrap_or_default())
        .await?;
    Ok(grant)
}

async fn stored_grant(api: &Cluster, name: &str) -> Result<Option<Grant>> {
    let Some(home) = api.all::<Namespace>().metadata(&account::namespace_of(name)).await? else { return Ok(None) };
    ensure!(
        home.label(keys::ACCOUNT) == Some(name),
        "the namespace {} exists and is not Spillway's. Choose another name",
        home.name()
    );
    Ok(home.annotation(keys::GRANT).and_then(|grant| serde_json::from_str(grant).ok()))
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
    let tenants = api.all::<Namespace>().labels(&format!("{}={name}", keys::TENANT)).list_metadata().await?;
    check_namespaces(api, &grant, &tenants).await?;
    // An earlier release's account has a token already, and a policy that does not limit all that this role allows.
    let is_role = |object: &DynamicObject| object.metadata.name() == grant.terms.workload_role();
    // The operator watches all that the terms allow, so a term is stated only once the role has its right.
    let earlier = stored_grant(api, name).await?.unwrap_or_default().terms;
    let interim = Grant { terms: grant.terms.clone().within(&earlier), ..grant.clone() };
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
    Ok(invitation)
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
