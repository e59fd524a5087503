//! The checks of offloaded namespaces: settings without effect, and workloads that would stay home.

use anyhow::Result;
use kube::core::{ApiResource, GroupVersionKind};

use super::Doctor;
use crate::api::{ForeignCluster, condition};
use crate::cli::output::Tone;
use crate::cli::staying::Survey;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;

/// Network policies that Spillway neither reads nor copies.
const OTHER_POLICIES: [[&str; 3]; 5] = [
    ["cilium.io", "v2", "CiliumNetworkPolicy"],
    ["cilium.io", "v2", "CiliumClusterwideNetworkPolicy"],
    ["crd.projectcalico.org", "v1", "NetworkPolicy"],
    ["crd.projectcalico.org", "v1", "GlobalNetworkPolicy"],
    ["policy.networking.k8s.io", "v1alpha1", "AdminNetworkPolicy"],
];

impl Doctor<'_> {
    /// Someone who may not read all of home can still check a peer, so a failure to read is no fault.
    pub(super) async fn namespaces(&mut self, peers: &[ForeignCluster]) -> Result<()> {
        let Err(error) = self.check_namespaces(peers).await else { return Ok(()) };
        self.report("namespaces", Tone::Warning, Err(format!("What would stay home is not known: {error:#}"))).map(drop)
    }

    async fn check_namespaces(&mut self, peers: &[ForeignCluster]) -> Result<()> {
        let survey = Survey::take(self.api, &self.access.operator_namespace).await?;
        let mut offloadings = survey.offloadings();
        offloadings.retain(|offloading| {
            let is_chosen = self.access.namespace.is_none() || offloading.metadata.namespace == self.access.namespace;
            is_chosen && peers.iter().any(|peer| offloading.peer_status(peer.metadata.name()).is_some())
        });
        for offloading in &offloadings {
            let name = format!("namespace {}", offloading.metadata.namespace());
            if let Some(mistake) =
                offloading.status.as_ref().and_then(|own| condition::find(&own.conditions, condition::VALID))
            {
                self.report(&name, Tone::Bad, Err(mistake.message.clone()))?;
            }
            for paragraph in survey.staying_home(offloading, peers).await? {
                self.report(&name, Tone::Warning, Err(paragraph))?;
            }
        }
        for [group, version, kind] in OTHER_POLICIES.into_iter().filter(|_| !offloadings.is_empty()) {
            // Most clusters have no such kind.
            let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind));
            let mut policies = self.api.dynamic(&resource, None).list_metadata().await.unwrap_or_default();
            policies.retain(|policy| {
                policy.namespace.is_none()
                    || offloadings.iter().any(|offloading| offloading.metadata.namespace == policy.namespace)
            });
            if !policies.is_empty() {
                let fix = "State the same rules as NetworkPolicies, or keep their pods home with the NamespaceOffloading's podSelector.";
                let fault = format!("{} do not apply on peers. {fix}", enumerate(policies.iter().map(MetaExt::key)));
                self.report(&format!("home's {}.{group}", resource.plural), Tone::Warning, Err(fault))?;
            }
        }
        Ok(())
    }
}
