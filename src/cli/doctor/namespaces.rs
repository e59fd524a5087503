//! Checks offloaded namespaces for settings without effect, and for workloads that would stay home.

use std::sync::Arc;

use anyhow::Result;
use kube::core::{ApiResource, GroupVersionKind};

use super::Doctor;
use crate::api::{ForeignCluster, NamespaceOffloading, condition};
use crate::cli::staying::HomeSnapshot;
use crate::k8s::names::enumerate;
use crate::k8s::object::MetaExt;

/// Spillway neither reads nor copies these kinds of network policy.
fn other_policy_kinds() -> Vec<GroupVersionKind> {
    vec![
        GroupVersionKind::gvk("cilium.io", "v2", "CiliumNetworkPolicy"),
        GroupVersionKind::gvk("cilium.io", "v2", "CiliumClusterwideNetworkPolicy"),
        GroupVersionKind::gvk("crd.projectcalico.org", "v1", "NetworkPolicy"),
        GroupVersionKind::gvk("crd.projectcalico.org", "v1", "GlobalNetworkPolicy"),
        GroupVersionKind::gvk("policy.networking.k8s.io", "v1alpha1", "AdminNetworkPolicy"),
    ]
}

impl Doctor<'_> {
    /// Someone who may not read all of home can still check a peer, so a failure to read is only a warning.
    pub(super) async fn check_namespaces(&mut self, peers: &[ForeignCluster]) -> Result<()> {
        if let Err(error) = self.try_check_namespaces(peers).await {
            self.warn("namespaces", format!("What would stay home is not known: {error:#}"))?;
        }
        Ok(())
    }

    async fn try_check_namespaces(&mut self, peers: &[ForeignCluster]) -> Result<()> {
        let namespace = self.access.namespace.as_deref();
        let snapshot = HomeSnapshot::take(self.api, &self.access.operator_namespace, namespace).await?;
        let mut offloadings = snapshot.offloadings();
        if let Some(namespace) = namespace {
            offloadings.retain(|offloading| offloading.metadata.namespace() == namespace);
        }
        offloadings
            .retain(|offloading| peers.iter().any(|peer| offloading.peer_status(peer.metadata.name()).is_some()));
        if offloadings.is_empty() {
            return Ok(());
        }
        let check = |offloading: &NamespaceOffloading| format!("namespace {}", offloading.metadata.namespace());
        for offloading in &offloadings {
            // The condition `Valid` is present only while a setting is mistaken.
            if let Some(status) = &offloading.status
                && let Some(mistake) = condition::find(&status.conditions, condition::VALID)
            {
                self.fail(&check(offloading), &mistake.message)?;
            }
        }
        for offloading in &offloadings {
            // One namespace that cannot be read must not hide what is known of the others.
            let staying = snapshot.staying_home(offloading, peers).await;
            for paragraph in
                staying.unwrap_or_else(|error| vec![format!("What would stay home is not known: {error:#}")])
            {
                self.warn(&check(offloading), paragraph)?;
            }
        }
        self.check_other_policies(&offloadings).await
    }

    async fn check_other_policies(&mut self, offloadings: &[Arc<NamespaceOffloading>]) -> Result<()> {
        for kind in other_policy_kinds() {
            let resource = ApiResource::from_gvk(&kind);
            // Most clusters have no such kind.
            let mut policies = self.api.dynamic(&resource, None).list_metadata().await.unwrap_or_default();
            policies.retain(|policy| {
                policy.namespace.is_none()
                    || offloadings.iter().any(|offloading| offloading.metadata.namespace == policy.namespace)
            });
            if !policies.is_empty() {
                let fix = "State the same rules as NetworkPolicies, or keep their pods home with the NamespaceOffloading's podSelector.";
                let fault = format!("{} do not apply on peers. {fix}", enumerate(policies.iter().map(MetaExt::key)));
                self.warn(&format!("home's {}.{}", resource.plural, resource.group), fault)?;
            }
        }
        Ok(())
    }
}
