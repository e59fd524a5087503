//! Lists the workloads of a namespace that would stay home, by cause, before any pod waits for that reason.
//!
//! An obstacle is something in a pod's spec with which it cannot run on a peer, such as a `hostPath` volume. With a tie
//! it would run there, but fail or leak, as when it calls a Service that the peer lacks. A pod's facts are the parts of
//! its spec from which ties are found. This file asks the operator's own code for both kinds of cause.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;
use k8s_openapi::api::core::v1::{
    Namespace, Node, Pod, ProjectedVolumeSource, Service, ServiceAccount, ServiceAccountTokenProjection, Volume,
    VolumeProjection,
};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, RoleBinding};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::access::in_namespace_or_all;
use super::workloads;
use super::workloads::Workload;
use crate::api::{ForeignCluster, NamespaceOffloading, Strategy, keys};
use crate::copies::stores::ReflectedStores;
use crate::k8s::object::MetaExt;
use crate::k8s::raw::{Projection, Raw};
use crate::k8s::selector::{has_all, selects};
use crate::k8s::{Cluster, Store};
use crate::model::namespace::NamespaceInfo;
use crate::model::node::home::HomeNode;
use crate::model::pod::cloud::tie_to_home;
use crate::model::pod::facts::PodFacts;
use crate::model::pod::home::Obstacles;
use crate::ties::configuration::{Configuration, Source};
use crate::ties::plan::{Directory, PodAndPeer};
use crate::ties::{Identities, Lookup, Stores};

/// A paragraph names at most this many workloads.
const MOST_LINES: usize = 20;

/// One listing of the objects that the operator watches to find ties.
pub struct HomeSnapshot<'a> {
    api: &'a Cluster,
    operator_namespace: &'a str,
    namespaces: Store<NamespaceInfo>,
    offloadings: Store<NamespaceOffloading>,
    nodes: Store<HomeNode>,
    /// Home's objects of the kinds that are copied to peers.
    sources: ReflectedStores,
    /// Home's ServiceAccounts and role bindings.
    identities: Identities,
    /// The workloads with their templates, by namespace.
    templates: HashMap<String, Vec<Workload>>,
    /// The pods that have not ended, by namespace. Only those that stand for a workload are parsed.
    pods: HashMap<String, Vec<Raw>>,
}

/// A candidate is a workload that Spillway would place, with the facts about its pod that ties depend on.
struct Candidate {
    workload: Workload,
    facts: PodFacts,
}

async fn fill<K, T>(api: &Cluster, store: &Store<T>) -> Result<()>
where
    K: kube::Resource<DynamicType = ()> + serde::de::DeserializeOwned,
    T: Projection,
{
    store.load(api.all::<K>().list_raw().await?);
    Ok(())
}

fn by_namespace<T>(objects: Vec<T>, metadata: fn(&T) -> &ObjectMeta) -> HashMap<String, Vec<T>> {
    let mut grouped = HashMap::<_, Vec<_>>::new();
    for object in objects {
        grouped.entry(metadata(&object).namespace().to_owned()).or_default().push(object);
    }
    grouped
}

impl<'a> HomeSnapshot<'a> {
    /// The snapshot has the workloads of `namespace`, or of all namespaces if none is named.
    pub async fn take(api: &'a Cluster, operator_namespace: &'a str, namespace: Option<&str>) -> Result<Self> {
        let unfinished =
            in_namespace_or_all::<Pod>(api, namespace).fields("status.phase!=Succeeded,status.phase!=Failed");
        let (templates, pods) = tokio::join!(workloads::list(api, namespace), unfinished.list_raw());
        let this = Self {
            templates: by_namespace(templates, |workload| &workload.pod.metadata),
            pods: by_namespace(pods?, |pod| &pod.metadata),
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

    /// Gives one paragraph for each cause, with the workloads that it keeps home and the fix.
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
        workloads.retain(|workload| is_placed_by(offloading, &workload.pod));
        if workloads.is_empty() {
            return Ok(Vec::new());
        }
        let mut candidates = Vec::new();
        for workload in workloads {
            let facts = PodFacts::of(&workload.pod, &workload.pod.spec.clone().unwrap_or_default());
            candidates.push(Candidate { workload, facts });
        }
        // The ConfigMaps and Secrets that the pods use are read too, since an address in one can be a tie.
        let used = candidates.iter().flat_map(|candidate| &candidate.facts.configuration);
        let used = used.map(|used| Source::new(namespace, used)).collect();
        let configuration = Configuration::default();
        configuration.refresh(self.api, &self.sources, used).await?;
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
            for (fix, lines) in causes_by_fix(&candidates, offloading, peer, home) {
                paragraphs.push(paragraph(peer.metadata.name(), &lines, &fix));
            }
        }
        Ok(paragraphs)
    }

    /// Lists the namespace's workloads, each with one pod to judge it by. Its newest pod is preferred to its template,
    /// since a real pod has what admission adds, such as a sidecar.
    async fn workloads(&self, namespace: &str) -> Result<Vec<Workload>> {
        let mut pods: Vec<_> = self.pods.get(namespace).into_iter().flatten().collect();
        pods.retain(|pod| !pod.metadata.is_deleting());
        let parse = |pod: &Raw| self.api.all::<Pod>().parse::<Pod>(pod);
        let mut found = Vec::new();
        for Workload { name, pod: template } in self.templates.get(namespace).cloned().unwrap_or_default() {
            let own_pods = pods.extract_if(.., |pod| has_labels_of(&template, &pod.metadata));
            let newest = own_pods.max_by_key(|pod| pod.metadata.creation_timestamp.clone());
            let pod = match newest {
                Some(pod) => parse(pod)?,
                None => self.with_token(namespace, template).await?,
            };
            found.push(Workload { name, pod });
        }
        // The pods that are left belong to none of those workloads.
        for pod in pods {
            let name = match pod.metadata.controller() {
                Some(owner) if owner.kind == "DaemonSet" => continue,
                Some(owner) => format!("{}/{}", owner.kind.to_lowercase(), owner.name),
                None => format!("pod/{}", pod.metadata.name()),
            };
            found.push(Workload { name, pod: parse(pod)? });
        }
        Ok(found)
    }

    /// Adds the service account token volume that admission would add to a real pod.
    async fn with_token(&self, namespace: &str, mut pod: Pod) -> Result<Pod> {
        let account =
            self.api.namespaced::<ServiceAccount>(namespace).get(crate::model::pod::tokens::account(&pod)).await?;
        let spec = pod.spec.get_or_insert_default();
        let account_default = account.and_then(|account| account.automount_service_account_token);
        let mounts_token = spec.automount_service_account_token.or(account_default).unwrap_or(true);
        if mounts_token {
            let token = Some(ServiceAccountTokenProjection::default());
            let sources = Some(vec![VolumeProjection { service_account_token: token, ..VolumeProjection::default() }]);
            let projected = Some(ProjectedVolumeSource { sources, ..ProjectedVolumeSource::default() });
            spec.volumes.get_or_insert_default().push(Volume { projected, ..Volume::default() });
        }
        Ok(pod)
    }
}

fn is_placed_by(offloading: &NamespaceOffloading, pod: &Pod) -> bool {
    let labels = pod.metadata.labels.clone().unwrap_or_default();
    let places_itself = pod.metadata.annotation(keys::OWN_PLACEMENT).is_some_and(keys::is_yes);
    selects(offloading.spec.pod_selector.as_ref(), &labels) && !places_itself
}

/// A template without labels matches no pod.
fn has_labels_of(template: &Pod, pod: &ObjectMeta) -> bool {
    let Some(wanted) = &template.metadata.labels else { return false };
    let Some(labels) = &pod.labels else { return false };
    !wanted.is_empty() && has_all(wanted, labels)
}

/// Maps each fix to a line for each workload that needs it before it can go to this peer.
fn causes_by_fix(
    candidates: &[Candidate],
    offloading: &NamespaceOffloading,
    peer: &ForeignCluster,
    home: &dyn Directory,
) -> BTreeMap<String, BTreeSet<String>> {
    let namespace = offloading.metadata.namespace();
    let mut by_fix = BTreeMap::<String, BTreeSet<String>>::new();
    for Candidate { workload, facts } in candidates {
        let Workload { name, pod } = workload;
        let obstacle = Obstacles::of(&pod.metadata, &pod.spec.clone().unwrap_or_default()).on(&peer.spec);
        for cause in obstacle.into_iter().chain(tie_to_home(pod)) {
            by_fix.entry(cause.message).or_default().insert(name.clone());
        }
        let labels = &pod.metadata.labels.clone().unwrap_or_default();
        let trip = PodAndPeer { namespace, labels, facts, strategy: offloading.spec.strategy, peer, home };
        for tie in trip.ties() {
            by_fix.entry(tie.fix).or_default().insert(format!("{name} {}", tie.fact));
        }
    }
    by_fix
}

fn paragraph(peer: &str, workloads: &BTreeSet<String>, fix: &str) -> String {
    let mut lines = vec![format!("These would not be sent to {peer}:")];
    lines.extend(workloads.iter().take(MOST_LINES).cloned());
    if workloads.len() > MOST_LINES {
        lines.push(format!("and {} more", workloads.len() - MOST_LINES));
    }
    lines.push(fix.to_owned());
    lines.join("\n  ")
}
