//! Sets up and removes the two ends of the tunnel.

use anyhow::{Context, Result};
use ipnet::{IpNet, Ipv4Net};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Namespace, Node, Service};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::DynamicObject;

use super::output::{Tone, say};
use crate::account::Terms;
use crate::api::foreign_cluster::NetworkMode;
use crate::api::{ForeignCluster, keys};
use crate::k8s::Cluster;
use crate::k8s::object::{MetaExt, string_map};
use crate::nodes::plan::partition::NodeSummary;
use crate::tunnel::plan::manifests::{self, TunnelTerms};
use crate::tunnel::plan::{HOME_NAMESPACE, aliases};

const DEFAULT_IMAGE: &str = concat!("spillway:", env!("CARGO_PKG_VERSION"));
/// On home's end if we made it, and not the chart.
const MADE_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "spillway");

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Network")]
pub struct NetworkOptions {
    /// How pods of the two clusters reach each other. tunnel runs pods with NET_ADMIN on both
    #[arg(long, value_enum, ignore_case = true)]
    pub network: Option<NetworkMode>,
    /// The image of the tunnel's pods [default: the operator's; for `invite` and dry runs, spillway:VERSION]
    #[arg(long)]
    pub image: Option<String>,
    /// Home's pod ranges that the peer may route as they are. Others get an alias from 240.0.0.0/4
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pub home_prefixes: Option<Vec<Ipv4Net>>,
    /// The peer's pod ranges, where its nodes have no podCIDR, as on EKS
    #[arg(long, value_name = "CIDRS", value_delimiter = ',')]
    pub peer_pod_ranges: Vec<Ipv4Net>,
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

async fn operator_image(home: &Cluster, namespace: &str) -> Result<Option<String>> {
    let deployment = home.namespaced::<Deployment>(namespace).get("spillway").await?;
    Ok(deployment.and_then(|deployment| deployment.spec.template.spec?.containers.into_iter().next()?.image))
}

impl NetworkOptions {
    pub fn image(&self) -> &str {
        self.image.as_deref().unwrap_or(DEFAULT_IMAGE)
    }

    /// Fills in what home can tell. Its pod ranges are offered only where they would mislead nobody at home.
    pub async fn learn_from(&mut self, home: &Cluster, operator_namespace: &str) -> Result<Vec<Ipv4Net>> {
        if self.network != Some(NetworkMode::Tunnel) {
            return Ok(Vec::new());
        }
        self.image = self.image.take().or(operator_image(home, operator_namespace).await?);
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
            image: self
                .image
                .clone()
                .or(stored.map(|stored| stored.image.clone()))
                .unwrap_or_else(|| DEFAULT_IMAGE.to_owned()),
            pools,
            real_ranges,
        }))
    }

    pub fn home_end(&self, operator_namespace: &str) -> Vec<DynamicObject> {
        let mut objects = manifests::home(self.image(), operator_namespace);
        objects
            .iter_mut()
            .for_each(|object| object.metadata.labels.get_or_insert_default().extend(string_map([MADE_BY])));
        objects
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
