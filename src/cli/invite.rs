//! `spillway invite`: run by a peer's admin.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use k8s_openapi::api::core::v1::{Namespace, ResourceQuota, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::access::{Access, Connected};
use super::grant::{GrantOptions, label_of_at_most, token_life};
use super::output::{self, Preview, Tone, say};
use super::progress::{Progress, until};
use super::revoke;
use super::tunnel::{self, NetworkOptions};
use crate::account::credential::{is_loopback, secret_value};
use crate::account::invitation::Invitation;
use crate::account::{self, DURABLE_SECRET, Grant, SERVICE_ACCOUNT};
use crate::api::keys;
use crate::cli::progress::until_object;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;
use crate::k8s::{Cluster, Side};
use crate::operator::options::https_url;
use crate::tokens;
use crate::tokens::lasting;

pub const VALIDITY: Duration = Duration::from_hours(24);

#[derive(clap::Args)]
pub struct Options {
    /// A name for the invited cluster's account
    #[arg(value_parser = label_of_at_most::<{ account::LONGEST_NAME }>)]
    name: String,
    /// This cluster's address as the other's operator reaches it [default: the kubeconfig's]
    #[arg(long, value_name = "URL", value_parser = https_url)]
    peer_server: Option<String>,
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
        let mut grant = options.terms.grant(&options.name, None)?;
        grant.terms.tunnel = options.network.terms(None, &options.name, None, &[]).await?;
        return format.print_objects(&grant.objects());
    }
    let peer = access.current().await?;
    if options.revoke {
        return revoke::run(&peer.api, &options.name, options.delete_data, access.timeout).await;
    }
    let mut invitation = issue(
        &peer,
        grant_for(&peer.api, &options.name, &options.terms, &options.network, &[]).await?,
        options.valid_for.unwrap_or(VALIDITY),
        access.timeout,
    )
    .await?;
    options.peer_server.iter().for_each(|server| invitation.redirect(server));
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

pub async fn grant_for(
    api: &Cluster,
    name: &str,
    options: &GrantOptions,
    network: &NetworkOptions,
    home_ranges: &[ipnet::Ipv4Net],
) -> Result<Grant> {
    let stored = stored_grant(api, name).await?;
    let mut grant = options.grant(name, stored.as_ref())?;
    grant.terms.tunnel =
        network.terms(Some(api), name, stored.and_then(|stored| stored.terms.tunnel).as_ref(), home_ranges).await?;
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
pub async fn issue(peer: &Connected, grant: Grant, valid_for: Duration, timeout: Duration) -> Result<Invitation> {
    let (api, name) = (&peer.api, &grant.terms.account);
    let tenants = api.all::<Namespace>().labels(&format!("{}={name}", keys::TENANT)).list_metadata().await?;
    check_namespaces(api, &grant, &tenants).await?;
    // An earlier release's account has a token already, and a policy that does not limit all that this role allows.
    let (role, others): (Vec<_>, Vec<_>) =
        grant.objects().into_iter().partition(|object| object.metadata.name() == grant.terms.workload_role());
    tunnel::apply_all(api, &others).await?;
    retire_earlier_terms(api, &grant, &tenants).await?;

    let token = mint(api, &grant, valid_for, timeout).await?;
    let mut config = peer.config.clone();
    config.auth_info = serde_json::from_value(json!({"token": token}))?;
    await_policies(&Cluster::connect(Side::Peer, &config).map_err(|error| anyhow!(error))?, &grant, timeout).await?;
    tunnel::apply_all(api, &role).await?;
    Ok(Invitation {
        account: name.to_owned(),
        cluster: cluster_entry(&peer.config),
        token,
        tunnel: grant.terms.tunnel.is_some(),
        capacity: grant.capacity,
    })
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

async fn mint(api: &Cluster, grant: &Grant, valid_for: Duration, timeout: Duration) -> Result<String> {
    let home = grant.terms.namespace();
    if !grant.durable {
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

/// A new policy takes a moment to bite. A token that slips through meanwhile is dropped here.
async fn await_policies(as_account: &Cluster, grant: &Grant, timeout: Duration) -> Result<()> {
    let terms = &grant.terms;
    until(timeout, async || {
        Ok(
            match tokens::request(as_account, &terms.namespace(), SERVICE_ACCOUNT, lasting(terms.token_seconds + 1))
                .await
            {
                Err(error) if error.to_string().contains(&terms.token_limit()) => Progress::Done(()),
                Err(error) => Progress::Waiting(format!("The account does not work yet: {error}")),
                Ok(_) => Progress::Waiting("The peer does not enforce the account's admission policy yet.".to_owned()),
            },
        )
    })
    .await
}

/// The admin's way to the cluster, without their credential or their own machine's proxy.
fn cluster_entry(config: &kube::Config) -> Value {
    let pem = |der: &Vec<u8>| {
        let body = STANDARD.encode(der);
        let lines: Vec<_> = body.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    };
    let proxy =
        config.proxy_url.as_ref().map(ToString::to_string).filter(|proxy| !proxy.contains('@') && !is_loopback(proxy));
    json!({
        "server": config.cluster_url.to_string().trim_end_matches('/'),
        "certificate-authority-data": config.root_cert.as_ref().map(|roots| STANDARD.encode(roots.iter().map(pem).collect::<String>())),
        "insecure-skip-tls-verify": config.accept_invalid_certs.then_some(true),
        "tls-server-name": config.tls_server_name,
        "proxy-url": proxy,
    })
}
