//! What a peering affects at home although it does not use the peer. Kubernetes leaves no way to prevent these.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::{ApiResource, GroupVersionKind};

use super::{Doctor, plan};
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::cli::output::Tone;
use crate::k8s::names::enumerate;
use crate::k8s::object::{Key, MetaExt};
use crate::nodes::plan::peer_of;

impl Doctor<'_> {
    /// This is only advice, so what cannot be read is no fault.
    pub(super) async fn neighbours(&mut self, peers: &[ForeignCluster]) -> Result<()> {
        let Err(error) = self.find_neighbours(peers).await else { return Ok(()) };
        self.report("home", Tone::Warning, Err(format!("What the peering affects is not known: {error:#}"))).map(drop)
    }

    async fn find_neighbours(&mut self, peers: &[ForeignCluster]) -> Result<()> {
        let mut nodes = self.api.all::<Node>().labels(keys::PEER).list().await?;
        nodes.retain(|node| peers.iter().any(|peer| peer_of(node) == Some(peer.metadata.name())));
        if nodes.is_empty() {
            return Ok(());
        }
        let offloadings = self.api.all::<NamespaceOffloading>().list_metadata().await?;
        let is_offloaded =
            |object: &ObjectMeta| offloadings.iter().any(|offloading| offloading.namespace == object.namespace);
        let before = self.checks.len();
        self.daemon_sets(&nodes).await?;

        let deployments =
            self.api.all::<Deployment>().list().await?.into_iter().map(|one| (one.metadata, one.spec.template));
        let members =
            self.api.all::<StatefulSet>().list().await?.into_iter().map(|one| (one.metadata, one.spec.template));
        let spread = deployments.chain(members).filter(|(metadata, _)| !is_offloaded(metadata)).filter_map(
            |(metadata, template)| {
                Some(format!("{} (over {})", metadata.key(), plan::spread_over(template.spec.as_ref()?, &nodes)?))
            },
        );
        self.affected("spread", spread, "count a virtual node as a domain that they cannot enter, and may stay Pending. Set nodeTaintsPolicy: Honor on that constraint.")?;

        let services = self.api.all::<Service>().list_metadata().await?;
        let hinted = services.iter().filter(|service| plan::routes_by_hints(service)).map(MetaExt::key);
        self.affected("Services", hinted, "route by topology hints, which any node without a zone turns off. Use spec.trafficDistribution in place of the annotation.")?;

        // Most clusters have no such kind.
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("elbv2.k8s.aws", "v1beta1", "TargetGroupBinding"));
        let mut groups = self.api.dynamic(&kind, None).list().await.unwrap_or_default();
        groups.retain(|group| is_offloaded(&group.metadata) && group.data["spec"]["targetType"] != "instance");
        let groups = groups.iter().map(|group| group.metadata.key());
        self.affected("TargetGroupBindings", groups, "target pods, and one offloaded pod can keep new ones out of the group. Turn on the controller's readiness gates, which keep those pods home, or target nodes.")?;

        if self.checks.len() == before {
            self.report(
                "home",
                Tone::Good,
                Ok("No DaemonSet, spread rule, routing hint or target group is affected.".to_owned()),
            )?;
        }
        Ok(())
    }

    fn affected(&mut self, subject: &str, objects: impl Iterator<Item = impl ToString>, effect: &str) -> Result<()> {
        let objects = enumerate(objects);
        if objects.is_empty() {
            Ok(())
        } else {
            self.report(&format!("home's {subject}"), Tone::Warning, Err(format!("{objects} {effect}"))).map(drop)
        }
    }

    async fn daemon_sets(&mut self, nodes: &[Node]) -> Result<()> {
        let mut sets = BTreeSet::new();
        for node in nodes {
            for pod in
                self.api.all::<Pod>().fields(&format!("spec.nodeName={}", node.metadata.name())).list_metadata().await?
            {
                sets.extend(
                    pod.controller()
                        .filter(|owner| owner.kind == "DaemonSet")
                        .map(|set| Key::new(pod.namespace(), &set.name)),
                );
            }
        }
        for Key { namespace, name } in sets {
            let Some(set) = self.api.namespaced::<DaemonSet>(&namespace).get(&name).await? else { continue };
            let patch = plan::keep_off_virtual_nodes(&set).to_string().replace('\'', r"'\''");
            let fault = format!(
                "{namespace}/{name} has a pod on a virtual node, which stays Pending and holds up its rollouts."
            );
            // EKS undoes edits to its add-ons, and this one passes over nodes with that label.
            let fix = if (&*namespace, &*name) == ("kube-system", "aws-node") {
                "Add eks.amazonaws.com/compute-type: hybrid to the ForeignCluster's spec.node.labels.".to_owned()
            } else {
                format!("Run: kubectl -n {namespace} patch daemonset {name} -p '{patch}'")
            };
            self.report("home's DaemonSets", Tone::Warning, Err(format!("{fault} {fix}")))?;
        }
        Ok(())
    }
}
