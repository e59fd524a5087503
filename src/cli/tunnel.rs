//! Sets up and removes the two ends of the tunnel.

use anyhow::{Context, Result, ensure};
use ipnet::{IpNet, Ipv4Net};
use k8s_openapi::api::core::v1::{Namespace, Node, Service};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::DynamicObject;

use super::installed::Installed;
use super::output::{Tone, say};
use super::pull_secrets;
use crate::account::Terms;
use crate::api::foreign_cluster::NetworkMode;
use crate::api::{ForeignCluster, keys};
use crate::k8s::Cluster;
use crate::k8s::object::{MetaExt, string_map};
use crate::nodes::plan::partition::NodeSummary;
use crate::tunnel::plan::manifests::{self, PodSettings, TunnelTerms};
use crate::tunnel::plan::{HOME_NAMESPACE, aliases};

/// Where this build's image is published. A release sets it.
const REPOSITORY: Option<&str> = option_env!("SPILLWAY_IMAGE_REPOSITORY");
/// On home's end if we made it, and not the chart.
const MADE_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "spillway");

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Network")]
pub struct NetworkOptions {
    /// How pods of the two clusters reach each other. tunnel runs pods with NET_ADMIN on both
    #[arg(long, value_enum, ignore_case = true)]
    pub network: Option<NetworkMode>,
    /// The image of the tunnel's pods [default: the operator's; for `invite` and dry runs, a release's own]
    #[arg(long)]
    pub image: Option<String>,
    /// A Secret on the peer with which its end pulls that image; "" for none. Home's end uses the operator's
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = pull_secrets::reference)]
    pub peer_pull_secret: Option<String>,
    /// Home's pod ranges that the peer may route as they are. Others get an alias from 240.0.0.0/4
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pub home_prefixes: Option<Vec<Ipv4Net>>,
    /// The peer's pod ranges, where its nodes have no podCIDR, as on EKS
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pub peer_pod_ranges: Vec<Ipv4Net>,
    #[arg(skip)]
    operator: Installed,
}

/// A cluster's pod ranges, and those together with its other addresses.
async fn ranges_of(api: &Cluster) -> Result<(Vec<Ipv4Net>, Vec<Ipv4Net>)> {
    let mut nodes = api.all::<Node>().list_as::<NodeSummary>().await?;
    nodes.retain(|node| !node.is_virtual);
    let pods = aliases::ranges(&[], &nodes.iter().flat_map(|node| node.pod_ranges.clone()).collect::<Vec<_>>());
    let addresses = aliases::only_v4(
        &nodes.iter().flat_map(|node| &node.addresses).map(|address| IpNet::from(*address)).collect::<Vec<_>>(),
    );
    let service = api.namespaced::<Service>("default").get("kubernetes").await?.unwrap_or_default();
    Ok((pods.clone(), [pods, addresses, aliases::service_range(&service).into_iter().collect()].concat()))
}

impl NetworkOptions {
    fn image(&self, stored: Option<&TunnelTerms>) -> Result<String> {
        let known = self.image.as_ref().or(self.operator.image.as_ref()).or(stored.map(|stored| &stored.image));
        let published = REPOSITORY.map(|repository| format!("{repository}:{}", env!("CARGO_PKG_VERSION")));
        known.cloned().or(published).context(
            "the tunnel's pods need Spillway's image, and this build does not know where it is. Pass --image REGISTRY/spillway:VERSION",
        )
    }

    async fn peer_pull_secrets(&self, peer: Option<&Cluster>, stored: Option<&TunnelTerms>) -> Result<Vec<String>> {
        let source = match self.peer_pull_secret.as_deref() {
            None => return Ok(stored.map(|stored| stored.pull_secrets.clone()).unwrap_or_default()),
            Some("") => return Ok(Vec::new()),
            Some(source) => source,
        };
        if let Some(peer) = peer {
            ensure!(
                pull_secrets::read(peer, source).await?.is_some(),
                "the peer has no Secret {source}. Make it there with `kubectl create secret docker-registry`"
            );
        }
        Ok(vec![source.to_owned()])
    }

    /// Fills in what home can tell. Its pod ranges are offered only where they would mislead nobody at home.
    pub async fn learn_from(&mut self, home: &Cluster, operator_namespace: &str) -> Result<Vec<Ipv4Net>> {
        if self.network != Some(NetworkMode::Tunnel) {
            return Ok(Vec::new());
        }
        self.operator = Installed::read(home, operator_namespace).await?;
        let (mut pods, all) = ranges_of(home).await?;
        let others = all[pods.len()..].to_vec();
        pods.retain(|range| aliases::is_private(*range) && !aliases::collides(*range, &others));
        Ok(pods)
    }

    /// `peer` is `None` in a dry run. `offered` are home's ranges, taken if the peer has no use for them.
    pub async fn terms(
        &self,
        peer: Option<&Cluster>,
        account: &str,
        stored: Option<&TunnelTerms>,
        offered: &[Ipv4Net],
    ) -> Result<Option<TunnelTerms>> {
        if !self.network.map_or(stored.is_some(), |mode| mode == NetworkMode::Tunnel) {
            ensure!(
                self.peer_pull_secret.is_none(),
                "--peer-pull-secret is for the tunnel's pods; add --network tunnel"
            );
            return Ok(None);
        }
        let mut taken = Vec::new();
        if let Some(peer) = peer {
            taken = [ranges_of(peer).await?.1, self.peer_pod_ranges.clone()].concat();
            for namespace in
                peer.all::<Namespace>().labels(&format!("{0},{0}!={account}", keys::ACCOUNT)).list_metadata().await?
            {
                let other = namespace
                    .annotation(keys::TERMS)
                    .and_then(|terms| serde_json::from_str::<Terms>(terms).ok()?.tunnel);
                taken.extend(other.iter().flat_map(TunnelTerms::claimable));
            }
        }
        let stated =
            self.home_prefixes.as_ref().map(|prefixes| prefixes.iter().map(Ipv4Net::trunc).collect::<Vec<_>>());
        if let Some(clash) = stated.iter().flatten().find(|prefix| aliases::collides(**prefix, &taken)) {
            anyhow::bail!(
                "--home-prefixes {clash} overlaps the peer's pods, Services or nodes, or another home's prefixes. Leave it out, and home gets an alias for it"
            );
        }
        let real_ranges = stated
            .or(stored.map(|stored| stored.real_ranges.clone()))
            .unwrap_or_else(|| offered.iter().filter(|range| !aliases::collides(**range, &taken)).copied().collect());
        let pools = stored
            .map(|stored| stored.pools.clone())
            .or_else(|| Some(vec![aliases::free_block(&taken, account)?]))
            .context("the peer has no block of aliases left. Revoke an account that has a tunnel")?;
        Ok(Some(TunnelTerms {
            image: self.image(stored)?,
            pull_secrets: self.peer_pull_secrets(peer, stored).await?,
            pools,
            real_ranges,
        }))
    }

    pub fn home_end(&self, operator_namespace: &str) -> Result<Vec<DynamicObject>> {
        let pull_secrets: Vec<_> =
            self.operator.pull_secrets.iter().map(|name| format!("{operator_namespace}/{name}")).collect();
        let pods = PodSettings {
            image: &self.image(None)?,
            pull_secrets: &pull_secrets,
            priority_class: &self.operator.priority_class,
        };
        let mut objects = manifests::home(&pods, operator_namespace);
        objects
            .iter_mut()
            .for_each(|object| object.metadata.labels.get_or_insert_default().extend(string_map([MADE_BY])));
        Ok(objects)
    }
}

/// Leaves alone an end that the chart or a person made.
pub async fn set_up_home(api: &Cluster, objects: &[DynamicObject]) -> Result<()> {
    if api
        .all::<Namespace>()
        .metadata(HOME_NAMESPACE)
        .await?
        .is_some_and(|existing| existing.label(MADE_BY.0) != Some(MADE_BY.1))
    {
        return Ok(());
    }
    apply_all(api, objects).await
}

/// A Service that exists is left as it is, since its admin may have made it a load balancer.
pub async fn apply_all(api: &Cluster, objects: &[DynamicObject]) -> Result<()> {
    for object in objects {
        let (objects, is_service) =
            (api.api_for(object)?, object.types.as_ref().is_some_and(|types| types.kind == "Service"));
        if !is_service || objects.metadata(object.metadata.name()).await?.is_none() {
            objects.apply(object).await.context("this takes a cluster admin, on Kubernetes 1.31 or later")?;
        }
        for source in object.metadata.annotation(keys::PULL_SECRETS).into_iter().flat_map(|list| list.split(',')) {
            pull_secrets::copy(api, source, object.metadata.name()).await?;
        }
    }
    Ok(())
}

pub async fn remove_home_if_unused(api: &Cluster) -> Result<()> {
    let peers = api.all::<ForeignCluster>().list_as::<ForeignCluster>().await?;
    if peers.iter().all(|peer| peer.spec.network.mode != NetworkMode::Tunnel)
        && remove_end(api, HOME_NAMESPACE, MADE_BY).await?
    {
        say(Tone::Note, "No peer uses the tunnel now, so home's end is being removed.");
    }
    Ok(())
}

/// Each agent clears its node as it stops. Tells whether there was such an end.
pub async fn remove_end(api: &Cluster, namespace: &str, (key, value): (&str, &str)) -> Result<bool> {
    let (is_ours, why) = (|object: &ObjectMeta| object.label(key) == Some(value), "the tunnel is no longer used");
    Ok(api.all::<Namespace>().delete_if(namespace, why, is_ours).await?
        | api.all::<ClusterRoleBinding>().delete_if(namespace, why, is_ours).await?
        | api.all::<ClusterRole>().delete_if(namespace, why, is_ours).await?)
}
