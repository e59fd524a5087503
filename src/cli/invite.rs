//! `spillway invite`: run by a peer's admin.

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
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
use crate::k8s::names::enumerate;
use crate::k8s::object::{annotation, label, name_of, text};
use crate::k8s::{Cluster, kind};
use crate::operator::options::https_url;

pub const VALIDITY: Duration = Duration::from_secs(86400);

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
    if is_loopback(text(&invitation.cluster["server"])) {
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
    let Some(home) = api.all(kind::NAMESPACES).get(&account::namespace_of(name)).await? else { return Ok(None) };
    ensure!(
        label(&home, keys::ACCOUNT) == Some(name),
        "the namespace {} exists and is not Spillway's. Choose another name",
        name_of(&home)
    );
    Ok(annotation(&home, keys::GRANT).and_then(|grant| serde_json::from_str(grant).ok()))
}

/// Makes or updates the account, and gives its invitation once its limits are seen to hold.
pub async fn issue(peer: &Connected, grant: Grant, valid_for: Duration, timeout: Duration) -> Result<Invitation> {
    let (api, name) = (&peer.api, &grant.terms.account);
    let tenants =
        api.all(kind::NAMESPACES).list_metadata(&[("labelSelector", &format!("{}={name}", keys::TENANT))]).await?;
    check_namespaces(api, &grant, &tenants).await?;
    // An earlier release's account has a token already, and a policy that does not limit all that this role allows.
    let (role, others): (Vec<_>, Vec<_>) =
        grant.objects().into_iter().partition(|object| name_of(object) == grant.terms.workload_role());
    tunnel::apply_all(api, &others).await?;
    retire_earlier_terms(api, &grant, &tenants).await?;

    let token = mint(api, &grant, valid_for, timeout).await?;
    let mut config = peer.config.clone();
    config.auth_info = serde_json::from_value(json!({"token": token}))?;
    await_policies(&Cluster::connect("peer", &config).map_err(|error| anyhow!(error))?, &grant, timeout).await?;
    tunnel::apply_all(api, &role).await?;
    Ok(Invitation {
        account: name.to_owned(),
        cluster: cluster_entry(&peer.config),
        token,
        tunnel: grant.terms.tunnel.is_some(),
        capacity: grant.capacity,
    })
}

async fn check_namespaces(api: &Cluster, grant: &Grant, tenants: &[Value]) -> Result<()> {
    let (name, reserved) = (&grant.terms.account, &grant.terms.reserved);
    let is_listed = |namespace: &Value| reserved.iter().any(|listed| listed == name_of(namespace));
    let fits = |namespace: &&Value| {
        if label(namespace, keys::RESERVED).is_some() { is_listed(namespace) } else { reserved.is_empty() }
    };
    let stranded: Vec<_> = tenants.iter().filter(|namespace| !fits(namespace)).map(name_of).collect();
    ensure!(
        stranded.is_empty(),
        "the account has namespaces that these terms would strand: {}. Delete them, or revoke the account first",
        enumerate(stranded)
    );
    for namespace in reserved {
        if api
            .all(kind::NAMESPACES)
            .metadata(namespace)
            .await?
            .is_some_and(|existing| label(&existing, keys::TENANT) != Some(name))
        {
            bail!("the namespace {namespace} exists and is not this account's. Reserve another name");
        }
    }
    Ok(())
}

async fn retire_earlier_terms(api: &Cluster, grant: &Grant, tenants: &[Value]) -> Result<()> {
    for namespace in tenants {
        api.all(kind::NAMESPACES)
            .merge(name_of(namespace), None, &json!({"metadata": {"labels": grant.terms.namespace_labels()}}))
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
    let quotas = unlimited.map(|namespace| (api.of(kind::QUOTAS, namespace), SERVICE_ACCOUNT));
    for (objects, name) in
        quotas.chain((!grant.durable).then(|| (api.of(kind::SECRETS, &grant.terms.namespace()), DURABLE_SECRET)))
    {
        objects.delete_if(name, |object| label(object, keys::ACCOUNT).is_some()).await?;
    }
    Ok(())
}

async fn mint(api: &Cluster, grant: &Grant, valid_for: Duration, timeout: Duration) -> Result<String> {
    let home = grant.terms.namespace();
    if grant.durable {
        return until(timeout, async || {
            let token = api
                .of(kind::SECRETS, &home)
                .get(DURABLE_SECRET)
                .await?
                .and_then(|secret| String::from_utf8(secret_value(&secret, "token")?).ok());
            Ok(token.map_or(
                Progress::Waiting("The peer's token controller has not filled in the Secret.".to_owned()),
                Progress::Done,
            ))
        })
        .await;
    }
    let request =
        json!({"spec": {"expirationSeconds": grant.terms.token_seconds.min(valid_for.as_secs().cast_signed())}});
    Ok(text(&api.of(kind::SERVICE_ACCOUNTS, &home).post(SERVICE_ACCOUNT, "token", &request).await?["status"]["token"])
        .to_owned())
}

/// A new policy takes a moment to bite. A token that slips through meanwhile is dropped here.
async fn await_policies(as_account: &Cluster, grant: &Grant, timeout: Duration) -> Result<()> {
    let (terms, accounts) = (&grant.terms, as_account.of(kind::SERVICE_ACCOUNTS, &grant.terms.namespace()));
    until(timeout, async || {
        Ok(
            match accounts
                .post(SERVICE_ACCOUNT, "token", &json!({"spec": {"expirationSeconds": terms.token_seconds + 1}}))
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
