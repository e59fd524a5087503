//! `spillway doctor`: each check says what it found and, if that is a fault, how to fix it.

pub mod canary;
pub mod plan;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use canary::{Canary, DEFAULT_IMAGE};
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Namespace, Node, Pod, ServiceAccount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::access::Access;
use super::output::{self, Tone};
use super::progress::NO_WORD;
use crate::api::condition::{
    self, CONNECTED, KUBELET_API_READY, METRICS_AVAILABLE, NETWORK_READY, NODES_READY, SYNCED,
};
use crate::api::foreign_cluster::NetworkMode;
use crate::api::{ForeignCluster, keys};
use crate::k8s::Cluster;
use crate::k8s::object::{MetaExt, named, string_map};
use crate::k8s::raw::Projection;
use crate::nodes::plan::partition::main_node_name;
use crate::placement::plan::Unbound;

#[derive(Debug, thiserror::Error)]
#[error("{0} of the checks failed")]
pub struct Unhealthy(usize);

#[derive(clap::Args)]
pub struct Options {
    /// Check only this peer [default: all]
    peer: Option<String>,
    /// The image of the canary pods: any busybox
    #[arg(long, default_value = DEFAULT_IMAGE)]
    image: String,
}

struct Doctor<'a> {
    access: &'a Access,
    api: &'a Cluster,
    version: String,
    faults: usize,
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
    let mut doctor = Doctor {
        access,
        api: &home.api,
        version: home.api.read::<k8s_openapi::apimachinery::pkg::version::Info>("/version").await?.git_version,
        faults: 0,
    };
    let is_running = doctor.operator().await?;
    doctor.report("home version", Tone::Warning, plan::version(&doctor.version.clone(), None))?;
    doctor.webhook().await?;
    for peer in peers.iter().filter(|_| is_running) {
        doctor.peer(peer, &options.image).await?;
    }
    if peers.is_empty() {
        doctor.report(
            "peers",
            Tone::Warning,
            Err("There are none. Add one: spillway peer NAME --peer-context CONTEXT".to_owned()),
        )?;
    }
    if doctor.faults > 0 { Err(Unhealthy(doctor.faults).into()) } else { Ok(()) }
}

impl Doctor<'_> {
    /// Tells whether the check passed.
    fn report(&mut self, subject: &str, severity: Tone, outcome: Result<String, String>) -> Result<bool> {
        let (tone, message) = outcome.map_or_else(|fault| (severity, fault), |fine| (Tone::Good, fine));
        self.faults += usize::from(tone == Tone::Bad);
        output::print(&tone.line(&format!("{subject}: {message}"), output::is_coloured(&std::io::stdout())))?;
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
                        "It is not installed, so Anywhere and Remote act as Overflow. Set the chart's webhook.enabled."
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
        let pod =
            canary::restricted_pod(named("canary"), vec![canary::container("main", DEFAULT_IMAGE, "true", "true")]);
        let tried = self.api.namespaced(scratch.name()).dry_run(&pod).await;
        namespaces.delete(scratch.name(), scratch.uid(), "the check is done").await?;
        let outcome = match tried {
            Ok(pod) if Unbound::read(&pod).is_ok_and(|pod| pod.gate.is_some()) => {
                Ok("The API server calls it.".to_owned())
            }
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

    async fn peer(&mut self, peer: &ForeignCluster, image: &str) -> Result<()> {
        let (name, status) =
            (peer.metadata.name.as_deref().unwrap_or_default(), peer.status.clone().unwrap_or_default());
        let stated = |kind| match condition::find(&status.conditions, kind) {
            Some(found) if found.status == "True" => Ok(found.message.clone()),
            found => Err(found.map_or(NO_WORD, |found| &found.message).to_owned()),
        };
        let connected = stated(CONNECTED)
            .map(|_| "The peer accepts the credential, which has the rights that it needs.".to_owned());
        if !self.report(&format!("{name} credential and rights"), Tone::Bad, connected)?
            || !self.report(&format!("{name} nodes"), Tone::Bad, stated(NODES_READY))?
        {
            return Ok(());
        }
        self.report(
            &format!("{name} version"),
            Tone::Warning,
            plan::version(status.version.as_deref().unwrap_or_default(), Some(&self.version.clone())),
        )?;
        self.report(&format!("{name} watches"), Tone::Bad, stated(SYNCED))?;
        self.report(&format!("{name} metrics"), Tone::Warning, stated(METRICS_AVAILABLE))?;
        self.daemon_sets(name).await?;
        let expects_network = self.report(&format!("{name} addresses"), Tone::Bad, stated(NETWORK_READY))?
            && peer.spec.network.mode != NetworkMode::None;

        let lease =
            self.api.namespaced::<Lease>("kube-node-lease").metadata(&main_node_name(name)).await?.unwrap_or_default();
        if let Some(tunnel) =
            super::status::tunnel_report(&lease, &status.conditions).filter(|tunnel| tunnel.transport.is_some())
        {
            self.report(&format!("{name} tunnel"), Tone::Bad, Ok(format!("It runs {tunnel}.")))?;
        }
        let canary = Canary {
            api: self.api,
            peer: name,
            namespace: self.access.namespace.as_deref(),
            image,
            timeout: self.access.timeout,
        };
        let results = match canary.run(expects_network).await {
            Ok(results) => results,
            Err(error) => {
                return self.report(&format!("{name} canary pod"), Tone::Bad, Err(format!("{error:#}"))).map(drop);
            }
        };
        self.report(&format!("{name} canary pod"), Tone::Bad, Ok("It runs on the peer.".to_owned()))?;
        let node = self.api.all::<Node>().get(&main_node_name(name)).await?.unwrap_or_default();
        let port = crate::nodes::plan::kubelet_port(&node).unwrap_or_default();
        let logs = results.logs.map(|()| "Its logs can be read.".to_owned());
        let logs = logs.map_err(|error| {
            plan::kubelet_api(
                &error.failure.to_string(),
                &self.version,
                stated(KUBELET_API_READY).err().as_deref(),
                port,
            )
        });
        self.report(&format!("{name} kubelet API"), Tone::Bad, logs)?;
        let unreachable = || {
            "It does not answer from the peer. Set spec.homeApi.server to an address that the peer's pods can reach."
                .to_owned()
        };
        self.report(
            &format!("{name} home API"),
            Tone::Bad,
            results.home_api.then(|| "It answers from the peer.".to_owned()).ok_or_else(unreachable),
        )?;
        if expects_network {
            self.report(
                &format!("{name} pod network"),
                Tone::Bad,
                plan::pod_network(peer.spec.network.mode, results.home_to_peer, results.peer_to_home),
            )?;
        }
        Ok(())
    }

    async fn daemon_sets(&mut self, peer: &str) -> Result<()> {
        let pods =
            self.api.all::<Pod>().fields(&format!("spec.nodeName={}", main_node_name(peer))).list_metadata().await?;
        let daemon_set = |pod: &ObjectMeta| {
            Some((
                pod.namespace().to_owned(),
                pod.owners().iter().find(|owner| owner.kind == "DaemonSet")?.name.clone(),
            ))
        };
        for (namespace, name) in pods.iter().filter_map(daemon_set).collect::<BTreeSet<_>>() {
            let Some(set) = self.api.namespaced::<DaemonSet>(&namespace).get(&name).await? else { continue };
            let fix = format!(
                "kubectl -n {namespace} patch daemonset {name} -p '{}'",
                plan::keep_off_virtual_nodes(&set).to_string().replace('\'', r"'\''")
            );
            self.report(&format!("{peer} DaemonSets"), Tone::Warning, Err(format!("{namespace}/{name} has a pod on the virtual node, which stays Pending and holds up its rollouts. Run: {fix}")))?;
        }
        Ok(())
    }
}
