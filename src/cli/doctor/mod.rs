//! `spillway doctor`: each check says what it found and, if that is a fault, how to fix it.

mod canary;
mod namespaces;
mod neighbours;
mod peer;
mod plan;

use anyhow::{Result, ensure};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Namespace, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::access::Access;
use super::grant::label_of_at_most;
use super::output::{self, Format, Tone};
use crate::api::{ForeignCluster, keys};
use crate::canary::plan::{DEFAULT_IMAGE, container, restricted_pod};
use crate::k8s::Cluster;
use crate::k8s::object::{MetaExt, named, string_map};
use crate::k8s::raw::Projection;
use crate::placement::plan::pod_info::PodInfo;

#[derive(Debug, thiserror::Error)]
#[error("{0} of the checks failed")]
pub struct Unhealthy(usize);

#[derive(clap::Args)]
pub struct Options {
    /// Check only this peer [default: all]
    #[arg(value_parser = label_of_at_most::<54>)]
    peer: Option<String>,
    /// The image of the canary pods: any busybox [default: the peer's canaryImage, or busybox:1]
    #[arg(long)]
    image: Option<String>,
    /// Print for a program to read
    #[arg(long, short, value_enum)]
    output: Option<Format>,
}

#[derive(serde::Serialize)]
struct Check {
    name: String,
    status: &'static str,
    message: String,
}

struct Doctor<'a> {
    access: &'a Access,
    api: &'a Cluster,
    version: String,
    /// Shows each check as it ends.
    show: fn(Tone, &str) -> Result<()>,
    checks: Vec<Check>,
}

pub async fn run(access: &Access, options: Options) -> Result<()> {
    let home = access.home().await?;
    let mut peers = home.api.all::<ForeignCluster>().list_as::<ForeignCluster>().await?;
    peers.retain(|peer| options.peer.is_none() || peer.metadata.name == options.peer);
    ensure!(
        !peers.is_empty() || options.peer.is_none(),
        "there is no peer {}; `spillway status` lists them",
        options.peer.unwrap_or_default()
    );
    let print = |tone: Tone, message: &str| output::print(&tone.line(message, output::is_coloured(&std::io::stdout())));
    let mut doctor =
        Doctor::new(access, &home.api, if options.output.is_some() { |_, _| Ok(()) } else { print }).await?;
    let is_running = doctor.operator().await?;
    doctor.report("home version", Tone::Warning, plan::version(&doctor.version.clone(), None))?;
    doctor.webhook().await?;
    for peer in peers.iter_mut().filter(|_| is_running) {
        *peer = doctor.retest(peer).await?;
        let image = options.image.as_deref().or(peer.spec.canary_image.as_deref()).unwrap_or(DEFAULT_IMAGE);
        doctor.peer(peer, Some(image)).await?;
    }
    doctor.namespaces(&peers).await?;
    doctor.neighbours(&peers).await?;
    if peers.is_empty() {
        doctor.report(
            "peers",
            Tone::Warning,
            Err("There are none. Add one: spillway peer NAME --peer-context CONTEXT".to_owned()),
        )?;
    }
    if let Some(format) = options.output {
        output::print(
            &format.render(&serde_json::json!({"healthy": doctor.outcome().is_ok(), "checks": doctor.checks}))?,
        )?;
    }
    doctor.outcome()
}

/// The checks with which `spillway peer` ends.
pub async fn after_peering(access: &Access, api: &Cluster, peer: &ForeignCluster, image: Option<&str>) -> Result<()> {
    let mut doctor = Doctor::new(access, api, |tone, message| {
        output::say(tone, message);
        Ok(())
    })
    .await?;
    doctor.peer(peer, image).await?;
    doctor.neighbours(std::slice::from_ref(peer)).await?;
    doctor.outcome()
}

impl<'a> Doctor<'a> {
    async fn new(access: &'a Access, api: &'a Cluster, show: fn(Tone, &str) -> Result<()>) -> Result<Self> {
        let version = api.read::<k8s_openapi::apimachinery::pkg::version::Info>("/version").await?.git_version;
        Ok(Self { access, api, version, show, checks: Vec::new() })
    }

    fn outcome(&self) -> Result<()> {
        let faults = self.checks.iter().filter(|check| check.status == Tone::Bad.word()).count();
        if faults > 0 { Err(Unhealthy(faults).into()) } else { Ok(()) }
    }

    /// Tells whether the check passed.
    fn report(&mut self, name: &str, severity: Tone, outcome: Result<String, String>) -> Result<bool> {
        let (tone, message) = outcome.map_or_else(|fault| (severity, fault), |fine| (Tone::Good, fine));
        (self.show)(tone, &format!("{name}: {message}"))?;
        self.checks.push(Check { name: name.to_owned(), status: tone.word(), message });
        Ok(tone == Tone::Good)
    }

    async fn operator(&mut self) -> Result<bool> {
        let namespace = &self.access.operator_namespace;
        let Some(deployment) = self.api.namespaced::<Deployment>(namespace).get("spillway").await? else {
            let message = format!(
                "There is no Deployment spillway in {namespace}. Unless it runs outside the cluster, install the chart or pass --operator-namespace."
            );
            return self.report("operator", Tone::Warning, Err(message)).map(|_| true);
        };
        let version = deployment.metadata.label("app.kubernetes.io/version").unwrap_or("unknown");
        if version != env!("CARGO_PKG_VERSION") {
            self.report(
                "operator version",
                Tone::Warning,
                Err(format!("It is {version}, and this command {}. Upgrade the older one.", env!("CARGO_PKG_VERSION"))),
            )?;
        }
        let is_running = deployment.status.as_ref().and_then(|status| status.available_replicas).unwrap_or(0) > 0;
        let fault = || {
            format!(
                "No replica is ready. See: kubectl -n {namespace} describe pods; kubectl -n {namespace} logs deploy/spillway"
            )
        };
        self.report(
            "operator",
            Tone::Bad,
            is_running.then(|| format!("Version {version} is running.")).ok_or_else(fault),
        )
    }

    /// The webhook is called for real, by a dry run in a namespace that uses it.
    async fn webhook(&mut self) -> Result<()> {
        if self.api.all::<MutatingWebhookConfiguration>().metadata("spillway-webhook").await?.is_none() {
            return self
                .report(
                    "webhook",
                    Tone::Warning,
                    Err(
                        "It is not installed, so Anywhere and Remote act as Overflow, and a group may start in part at home. Set the chart's webhook.enabled."
                            .to_owned(),
                    ),
                )
                .map(drop);
        }
        let namespaces = self.api.all::<Namespace>();
        let (generate_name, labels) =
            (Some("spillway-canary-".to_owned()), Some(string_map([(keys::PLACEMENT, "Remote")])));
        let metadata = ObjectMeta { generate_name, labels, ..ObjectMeta::default() };
        let scratch = namespaces.create(&Namespace { metadata, ..Namespace::default() }).await?.metadata;
        let account = ServiceAccount { metadata: named("default"), ..ServiceAccount::default() };
        self.api.namespaced(scratch.name()).create(&account).await.ok();
        let pod = restricted_pod(named("canary"), vec![container("main", DEFAULT_IMAGE, "true", "true")], None);
        let tried = self.api.namespaced(scratch.name()).dry_run(&pod).await;
        namespaces.delete(scratch.name(), scratch.uid(), "the check is done").await?;
        let outcome = match tried {
            Ok(pod) if PodInfo::read(&pod).is_ok_and(|pod| pod.is_gated()) => Ok("The API server calls it.".to_owned()),
            Ok(_) => {
                Err("The API server does not call it. Reinstall the chart, which restores its configuration."
                    .to_owned())
            }
            Err(error) => Err(format!(
                "{error}. Let the control plane reach the operator's webhook port (9443), or set the chart's hostNetwork."
            )),
        };
        self.report("webhook", Tone::Bad, outcome).map(drop)
    }
}
