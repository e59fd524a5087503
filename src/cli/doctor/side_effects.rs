//! Finds the objects at home that a peering affects although they do not use the peer. Kubernetes leaves no way to
//! prevent that.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Node, Pod, PodTemplateSpec, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::{ApiResource, GroupVersionKind};

use super::{Doctor, plan};
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::k8s::names::enumerate;
use crate::k8s::object::{Key, MetaExt};
use crate::model::node::home::owner_of;

/// Whether the object is in a namespace that has one of these NamespaceOffloadings.
fn is_offloaded(object: &ObjectMeta, offloadings: &[ObjectMeta]) -> bool {
    offloadings.iter().any(|offloading| offloading.namespace == object.namespace)
}

impl Doctor<'_> {
    /// These checks are only advice, so a failure to read is only a warning.
    pub(super) async fn check_side_effects(&mut self, peers: &[ForeignCluster]) -> Result<()> {
        if let Err(error) = self.try_check_side_effects(peers).await {
            self.warn("home", format!("What the peering affects is not known: {error:#}"))?;
        }
        Ok(())
    }

    async fn try_check_side_effects(&mut self, peers: &[ForeignCluster]) -> Result<()> {
        let mut nodes = self.api.all::<Node>().labels(keys::PEER).list().await?;
        nodes.retain(|node| peers.iter().any(|peer| owner_of(node) == Some(peer.metadata.name())));
        if nodes.is_empty() {
            return Ok(());
        }
        let offloadings = self.api.all::<NamespaceOffloading>().list_metadata().await?;
        let checks_before = self.checks.len();
        self.check_daemon_sets(&nodes).await?;
        self.check_spread(&nodes, &offloadings).await?;
        self.check_routing_hints().await?;
        self.check_target_groups(&offloadings).await?;
        if self.checks.len() == checks_before {
            self.pass("home", "No DaemonSet, spread rule, routing hint or target group is affected.")?;
        }
        Ok(())
    }

    /// Warns of the effect on these objects, if there are any.
    fn warn_of(&mut self, topic: &str, objects: &[impl std::fmt::Display], effect: &str) -> Result<()> {
        if objects.is_empty() {
            return Ok(());
        }
        self.warn(&format!("home's {topic}"), format!("{} {effect}", enumerate(objects)))
    }

    async fn check_daemon_sets(&mut self, nodes: &[Node]) -> Result<()> {
        let mut sets = BTreeSet::new();
        for node in nodes {
            let on_node = self.api.all::<Pod>().fields(&format!("spec.nodeName={}", node.metadata.name()));
            for pod in on_node.list_metadata().await? {
                if let Some(owner) = pod.controller()
                    && owner.kind == "DaemonSet"
                {
                    sets.insert(Key::new(pod.namespace(), &owner.name));
                }
            }
        }
        for Key { namespace, name } in sets {
            let Some(set) = self.api.namespaced::<DaemonSet>(&namespace).get(&name).await? else { continue };
            // The patch goes between single quotes in a shell command.
            let patch = plan::keep_off_virtual_nodes(&set).to_string().replace('\'', r"'\''");
            let fault = format!(
                "{namespace}/{name} has a pod on a virtual node, which stays Pending and holds up its rollouts."
            );
            // EKS undoes edits to its add-ons, but aws-node already avoids nodes with the label that the fix names.
            let fix = if namespace == "kube-system" && name == "aws-node" {
                "Add eks.amazonaws.com/compute-type: hybrid to the ForeignCluster's spec.node.labels.".to_owned()
            } else {
                format!("Run: kubectl -n {namespace} patch daemonset {name} -p '{patch}'")
            };
            self.warn("home's DaemonSets", format!("{fault} {fix}"))?;
        }
        Ok(())
    }

    async fn check_spread(&mut self, nodes: &[Node], offloadings: &[ObjectMeta]) -> Result<()> {
        let mut affected = Vec::new();
        let mut consider = |workload: &ObjectMeta, template: &PodTemplateSpec| {
            if !is_offloaded(workload, offloadings)
                && let Some(spec) = &template.spec
                && let Some(topology_key) = plan::spread_over(spec, nodes)
            {
                affected.push(format!("{} (over {topology_key})", workload.key()));
            }
        };
        for deployment in self.api.all::<Deployment>().list().await? {
            consider(&deployment.metadata, &deployment.spec.template);
        }
        for set in self.api.all::<StatefulSet>().list().await? {
            consider(&set.metadata, &set.spec.template);
        }
        let effect = "count a virtual node as a domain that they cannot enter, and may stay Pending. Set nodeTaintsPolicy: Honor on that constraint.";
        self.warn_of("spread", &affected, effect)
    }

    async fn check_routing_hints(&mut self) -> Result<()> {
        let services = self.api.all::<Service>().list_metadata().await?;
        let affected: Vec<_> =
            services.iter().filter(|service| plan::routes_by_hints(service)).map(MetaExt::key).collect();
        let effect = "route by topology hints, which any node without a zone turns off. Use spec.trafficDistribution in place of the annotation.";
        self.warn_of("Services", &affected, effect)
    }

    async fn check_target_groups(&mut self, offloadings: &[ObjectMeta]) -> Result<()> {
        // Most clusters have no such kind.
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("elbv2.k8s.aws", "v1beta1", "TargetGroupBinding"));
        let mut groups = self.api.dynamic(&kind, None).list().await.unwrap_or_default();
        groups.retain(|group| {
            is_offloaded(&group.metadata, offloadings) && group.data["spec"]["targetType"] != "instance"
        });
        let affected: Vec<_> = groups.iter().map(|group| group.metadata.key()).collect();
        let effect = "target pods, and one offloaded pod can keep new ones out of the group. Turn on the controller's readiness gates, which keep those pods home, or target nodes.";
        self.warn_of("TargetGroupBindings", &affected, effect)
    }
}
