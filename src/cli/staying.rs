//! Lists the workloads of a namespace that would stay home, by cause, before any pod waits for that reason.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::core::v1::{
    Namespace, Node, Pod, ProjectedVolumeSource, Service, ServiceAccount, ServiceAccountTokenProjection, Volume,
    VolumeProjection,
};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleBinding};

use super::workloads::{self, Workload};
use crate::api::{ForeignCluster, NamespaceOffloading, Strategy, keys};
use crate::k8s::object::MetaExt;
use crate::k8s::raw::Projection;
use crate::k8s::selector::{has_all, selects};
use crate::k8s::{Cluster, Store};
use crate::namespaces::plan::NamespaceInfo;
use crate::nodes::plan::HomeNode;
use crate::pods::plan::Phase;
use crate::pods::plan::home::Obstacles;
use crate::pods::plan::platform::tie_to_home;
use crate::reflection::ReflectedStores;
use crate::ties::configuration::{Configuration, Source};
use crate::ties::plan::traits::Traits;
use crate::ties::plan::{Directory, Trip};
use crate::ties::{Identities, Lookup, Stores};

const MOST_LINES: usize = 20;

/// What the operator watches for ties, as it is now.
pub struct Survey<'a> {
    api: &'a Cluster,
    operator_namespace: &'a str,
    namespaces: Store<NamespaceInfo>,
    offloadings: Store<NamespaceOffloading>,
    nodes: Store<HomeNode>,
    sources: ReflectedStores,
    identities: Identities,
}

async fn fill<K, T>(api: &Cluster, store: &Store<T>) -> Result<()>
where
    K: kube::Resource<DynamicType = ()> + serde::de::DeserializeOwned,
    T: Projection,
{
    store.load(api.all::<K>().list_raw().await?);
    Ok(())
}

impl<'a> Survey<'a> {
    pub async fn take(api: &'a Cluster, operator_namespace: &'a str) -> Result<Self> {
        let this = Self {
            api,
            operator_namespace,
            namespaces: Store::default(),
            offloadings: Store::default(),
            nodes: Store::default(),
            sources: ReflectedStores::of_sources(),
            identities: Identities::default(),
        };
        tokio::try_join!(
            fill::<Namespace, _>(api, &this.namespaces),
            fill::<NamespaceOffloading, _>(api, &this.offloadings),
            fill::<Node, _>(api, &this.nodes),
            fill::<Service, _>(api, this.sources.of::<Service>()),
            fill::<NetworkPolicy, _>(api, this.sources.of::<NetworkPolicy>()),
            fill::<ServiceAccount, _>(api, &this.identities.service_accounts),
            fill::<RoleBinding, _>(api, &this.identities.role_bindings),
            fill::<ClusterRoleBinding, _>(api, &this.identities.cluster_role_bindings),
        )?;
        Ok(this)
    }

    pub fn offloadings(&self) -> Vec<std::sync::Arc<NamespaceOffloading>> {
        self.offloadings.values()
    }

    /// One paragraph for each cause, with the workloads that it keeps home and the fix.
    pub async fn staying_home(
        &self,
        offloading: &NamespaceOffloading,
        peers: &[ForeignCluster],
    ) -> Result<Vec<String>> {
        let namespace = offloading.metadata.namespace();
        if offloading.spec.strategy == Strategy::Manual {
            return Ok(Vec::new());
        }
        let mut workloads = self.workloads(namespace).await?;
        workloads.retain(|Workload { pod, .. }| {
            selects(offloading.spec.pod_selector.as_ref(), &pod.metadata.labels.clone().unwrap_or_default())
                && !pod.metadata.annotation(keys::OWN_PLACEMENT).is_some_and(keys::is_yes)
        });
        let traits_of = |Workload { pod, .. }: &Workload| Traits::of(pod, &pod.spec.clone().unwrap_or_default());
        let traits: Vec<_> = workloads.iter().map(traits_of).collect();
        let configuration = Configuration::default();
        let used = traits.iter().flat_map(|traits| &traits.configuration).map(|used| Source::new(namespace, used));
        configuration.refresh(self.api, &self.sources, used.collect()).await?;
        let home = &Lookup::new(Stores {
            namespaces: &self.namespaces,
            offloadings: &self.offloadings,
            nodes: &self.nodes,
            sources: &self.sources,
            identities: &self.identities,
            configuration: &configuration,
            operator_namespace: self.operator_namespace,
        });
        let mut paragraphs = Vec::new();
        for peer in peers.iter().filter(|peer| home.foreign_name(namespace, peer).is_some()) {
            let mut by_fix = BTreeMap::<String, BTreeSet<String>>::new();
            for (Workload { name, pod }, traits) in workloads.iter().zip(&traits) {
                let labels = &pod.metadata.labels.clone().unwrap_or_default();
                let obstacle = Obstacles::of(&pod.metadata, &pod.spec.clone().unwrap_or_default()).on(&peer.spec);
                for cause in obstacle.into_iter().chain(tie_to_home(pod)) {
                    by_fix.entry(cause.message).or_default().insert(name.clone());
                }
                for tie in (Trip { namespace, labels, traits, strategy: offloading.spec.strategy, peer, home }).ties() {
                    by_fix.entry(tie.fix).or_default().insert(format!("{name} {}", tie.fact));
                }
            }
            for (fix, workloads) in by_fix {
                let lines: Vec<_> = workloads.into_iter().collect();
                let more = Some(lines.len().saturating_sub(MOST_LINES)).filter(|more| *more > 0);
                let shown = lines.into_iter().take(MOST_LINES).chain(more.map(|more| format!("and {more} more")));
                let shown: String = shown.map(|line| format!("\n  {line}")).collect();
                paragraphs.push(format!("These would not be sent to {}:{shown}\n  {fix}", peer.metadata.name()));
            }
        }
        Ok(paragraphs)
    }

    /// A pod that exists stands for its workload, since it has what admission adds, such as a sidecar.
    async fn workloads(&self, namespace: &str) -> Result<Vec<Workload>> {
        let mut pods = self.api.namespaced::<Pod>(namespace).list().await?;
        pods.retain(|pod| !Phase::of(pod).is_final() && !pod.metadata.is_deleting());
        let mut found = Vec::new();
        for Workload { name, pod: template } in workloads::list(self.api, namespace).await {
            let labels = template.metadata.labels.clone().filter(|labels| !labels.is_empty());
            let is_own =
                |pod: &mut Pod| labels.iter().zip(&pod.metadata.labels).any(|(wanted, own)| has_all(wanted, own));
            let newest = pods.extract_if(.., is_own).max_by_key(|pod| pod.metadata.creation_timestamp.clone());
            let pod = match newest {
                Some(pod) => pod,
                None => self.with_token(namespace, template).await?,
            };
            found.push(Workload { name, pod });
        }
        for pod in pods {
            let name = match pod.metadata.controller() {
                Some(owner) if owner.kind == "DaemonSet" => continue,
                Some(owner) => format!("{}/{}", owner.kind.to_lowercase(), owner.name),
                None => format!("pod/{}", pod.metadata.name()),
            };
            found.push(Workload { name, pod });
        }
        Ok(found)
    }

    /// Adds the token volume that admission would.
    async fn with_token(&self, namespace: &str, mut pod: Pod) -> Result<Pod> {
        let account = self.api.namespaced::<ServiceAccount>(namespace).get(crate::tokens::plan::account(&pod)).await?;
        let spec = pod.spec.get_or_insert_default();
        if spec.automount_service_account_token.or(account.and_then(|own| own.automount_service_account_token))
            != Some(false)
        {
            let token = Some(ServiceAccountTokenProjection::default());
            let sources = Some(vec![VolumeProjection { service_account_token: token, ..VolumeProjection::default() }]);
            let projected = Some(ProjectedVolumeSource { sources, ..ProjectedVolumeSource::default() });
            spec.volumes.get_or_insert_default().push(Volume { projected, ..Volume::default() });
        }
        Ok(pod)
    }
}
