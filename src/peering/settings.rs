//! Says in a ForeignCluster's status if one of its settings can have no effect, as when a name in it is mistyped.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::networking::v1::IngressClass;
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::api::scheduling::v1::PriorityClass;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::core::ApiResource;

use crate::api::condition::{self, Cause};
use crate::api::reason::Reason;
use crate::cluster::{Config, Home, Peer, PeerNodes};
use crate::k8s::resources::{Resources, mistake_in};
use crate::k8s::{Cluster, Error, RequeueAfter, WorkQueue};
use crate::nodes::plan::partition::{NodeSummary, VirtualNodeSpec};

/// What a setting names may yet come, and no watch of ours shows most of that.
const RECHECK: Duration = Duration::from_secs(10);

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    pub peer_nodes: Arc<PeerNodes>,
}

impl Context {
    pub async fn run(self) {
        self.peer_nodes.nodes.listed("").await;
        let queue = WorkQueue::new(&self.peer.name, "settings");
        let follow = async {
            let mut configs = self.peer.config.subscribe();
            loop {
                queue.add(());
                configs.changed().await.ok();
            }
        };
        tokio::join!(follow, queue.run(1, |()| self.check()));
    }

    async fn check(&self) -> Result<RequeueAfter, Error> {
        let config = self.peer.config();
        let nodes = self.peer_nodes.nodes.values();
        let of_nodes = config.nodes.iter().filter(|node| !node.retired).find_map(|node| node_mistake(node, &nodes));
        let mistake = of_nodes.or(self.missing_class(&config).await?);
        let recheck = mistake.is_some().then_some(RECHECK);
        let cause = mistake.map(|message| Cause::new(Reason::InvalidSetting, message));
        let record = self.home.change_status(&self.home_api, &self.peer, |status| {
            condition::set_valid(&mut status.conditions, cause, config.generation(), Timestamp::now());
        });
        record.await.map(|()| recheck)
    }

    async fn missing_class(&self, config: &Config) -> Result<Option<String>, Error> {
        let classes = &config.spec().classes;
        for (field, kind, names) in [
            ("runtime", ApiResource::erase::<RuntimeClass>(&()), &classes.runtime),
            ("priority", ApiResource::erase::<PriorityClass>(&()), &classes.priority),
            ("storage", ApiResource::erase::<StorageClass>(&()), &classes.storage),
            ("ingress", ApiResource::erase::<IngressClass>(&()), &classes.ingress),
        ] {
            for name in names.keys() {
                let is_a_name = name.split('.').all(crate::k8s::names::is_dns_label);
                if !is_a_name || self.home_api.dynamic(&kind, None).metadata(name).await?.is_none() {
                    let fix = "Each key is a class at home, and its value the class on the peer.";
                    return Ok(Some(format!(
                        "spec.classes.{field} has the key {name:?}, and home has no such {}. {fix}",
                        kind.kind
                    )));
                }
            }
        }
        Ok(None)
    }
}

fn node_mistake(node: &VirtualNodeSpec, real_nodes: &[Arc<NodeSummary>]) -> Option<String> {
    let path = node.pool.as_ref().map_or("spec".to_owned(), |pool| format!("spec.pools[{pool}]"));
    let to_come = node.autoscaling.as_ref().map(|autoscaling| &autoscaling.node_capacity);
    for (field, amounts) in [
        ("capacity.fixed", node.capacity.fixed.as_ref()),
        ("capacity.max", node.capacity.max.as_ref()),
        ("autoscaling.nodeCapacity", to_come),
    ] {
        if let Some(mistake) = amounts.and_then(mistake_in) {
            return Some(format!("{path}.{field} {mistake}"));
        }
    }
    let mut offered = Resources::parse(to_come.into_iter().chain(&node.capacity.fixed));
    for real in real_nodes.iter().filter(|real| node.includes(real)) {
        offered.add(&real.allocatable);
    }
    if offered == Resources::default() {
        let fix = "Check its labels, or state the nodes to come in autoscaling.";
        return node.pool.as_ref().map(|_| format!("{path}.nodeSelector selects no node of the peer. {fix}"));
    }
    let most = Resources::parse(&node.capacity.max);
    let (name, _) = most.devices().find(|(name, _)| !offered.names(name))?;
    Some(format!("{path}.capacity.max names {name}, which none of its nodes has. Check its spelling."))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{real_node, typed};
    use crate::nodes::plan::partition::node_specs;

    #[test]
    fn a_capacity_or_a_pool_without_effect_is_named() {
        let nodes = [Arc::new(real_node("n", "{gpu: a}", "[]", "{cpu: 4, a.test/gpu: 1}"))];
        for (spec, words) in [
            ("capacity: {max: {cpu: 1, a.test/gpu: 1, a.test/tpu: 0}}", None),
            ("pools: [{name: p, nodeSelector: {gpu: b}, autoscaling: {maxNodes: 1, nodeCapacity: {cpu: 1}}}]", None),
            ("capacity: {max: {requests.cpu: 1}}", Some("spec.capacity.max names \"requests.cpu\"")),
            ("capacity: {fixed: {memory: '1e30'}}", Some("too large")),
            ("capacity: {max: {a.test/gpus: 1}}", Some("a.test/gpus")),
            ("pools: [{name: p, nodeSelector: {gpu: b}}]", Some("spec.pools[p].nodeSelector")),
        ] {
            let virtual_nodes = node_specs("farm", &typed(&format!("kubeconfigSecretRef: {{name: s}}\n{spec}")));
            let found = virtual_nodes.iter().find_map(|node| node_mistake(node, &nodes));
            assert_eq!(found.is_some(), words.is_some(), "{spec}: {found:?}");
            assert!(found.unwrap_or_default().contains(words.unwrap_or_default()), "{spec}");
        }
    }
}
