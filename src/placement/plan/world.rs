//! A model of home, its scheduler and its peers, in which decisions are carried out.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::returning::Returns;
use super::snapshot::{NamespaceRules, PeerInfo, Sight, Snapshot, VirtualNodeInfo};
use super::{Decision, PodChange, decide, needs_gate};
use crate::api::{ForeignCluster, NamespaceOffloading, keys};
use crate::devices::plan::Claim;
use crate::devices::plan::tests::{cluster, slice};
use crate::fixtures::{at, items, patched, project, real_node, text, typed, yaml};
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::resources::Resources;
use crate::k8s::selector;
use crate::model::claim::DataSite;
use crate::model::claim::location::Location;
use crate::model::namespace::NamespaceInfo;
use crate::model::node::capacity::{self, Usage};
use crate::model::node::partition::{NodeSummary, node_specs};
use crate::model::pod::info::PodInfo;
use crate::model::pod::offer::DELETION_COST;
use crate::ties::plan::{Certainty, Tie};

pub const GPU: &str = "a.test/gpu";

#[derive(Clone)]
pub struct World {
    pub now: i64,
    pub pods: BTreeMap<String, Value>,
    pub home: Vec<Arc<NodeSummary>>,
    pub peers: Vec<(Arc<ForeignCluster>, Vec<Arc<NodeSummary>>)>,
    /// The real node of each pod that runs on a peer.
    pub hosts: BTreeMap<String, String>,
    pub offloading: Option<Arc<NamespaceOffloading>>,
    pub claims: BTreeMap<Key, Location>,
    /// The models of each real node's devices, and the resource claims by name.
    pub slices: Vec<(&'static str, &'static str)>,
    pub device_claims: Vec<Arc<Claim>>,
    pub evicted: Vec<String>,
    /// By the first letter of pods' names, how sure their tie on each peer is.
    pub ties: BTreeMap<char, Vec<Option<Certainty>>>,
    returns: Returns,
}

/// Nodes with 8 CPUs and so many GPUs each.
pub fn nodes(site: &str, gpus: &[u32]) -> Vec<Arc<NodeSummary>> {
    let node = |(index, gpus)| {
        let name = format!("{site}{index}");
        let room = format!("{{cpu: 8, pods: 99, {GPU}: {gpus}}}");
        Arc::new(real_node(&name, &format!("{{kubernetes.io/hostname: {name}}}"), "[]", &room))
    };
    gpus.iter().enumerate().map(node).collect()
}

pub fn member(group: &str, size: impl std::fmt::Display) -> String {
    format!("metadata: {{labels: {{spillway.dev/group: {group}}}, annotations: {{spillway.dev/group-size: '{size}'}}}}")
}

impl World {
    /// The peers are named a, b and so on. Each has the fields of its spec, and the GPUs of its nodes.
    pub fn new(offloading: &str, home: &[u32], peers: &[(&str, &[u32])]) -> Self {
        let peers = peers.iter().zip('a'..).map(|((spec, gpus), name)| {
            let spec = typed(&format!("{{kubeconfigSecretRef: {{name: s}}, {spec}}}"));
            (Arc::new(ForeignCluster::new(&name.to_string(), spec)), nodes(&name.to_string(), gpus))
        });
        let peers: Vec<_> = peers.collect();
        let ready: Vec<_> = peers
            .iter()
            .map(|(peer, _)| json!({"name": peer.metadata.name, "ready": true, "reason": "Ready"}))
            .collect();
        let offloading = json!({"metadata": {"namespace": "shop"}, "spec": yaml(&format!("{{{offloading}}}")), "status": {"peers": ready}});
        Self {
            now: 1000,
            pods: BTreeMap::new(),
            home: nodes("home", home),
            peers,
            hosts: BTreeMap::new(),
            offloading: Some(Arc::new(project(&offloading))),
            claims: BTreeMap::new(),
            slices: Vec::new(),
            device_claims: Vec::new(),
            evicted: Vec::new(),
            ties: BTreeMap::new(),
            returns: Returns::new(),
        }
    }

    /// Makes a pod that wants a CPU and so many GPUs, through the webhook.
    pub fn add(&mut self, name: &str, gpus: u32, patch: &str) {
        let requests = json!({"cpu": "1", GPU: gpus.to_string()});
        let metadata = json!({"name": name, "namespace": "shop", "uid": name, "creationTimestamp": at(self.now), "labels": {"app": &name[..1]}});
        let spec =
            json!({"restartPolicy": "Never", "containers": [{"name": "main", "resources": {"requests": requests}}]});
        let mut pod = patched(json!({"metadata": metadata, "spec": spec}), &yaml(&format!("{{{patch}}}")));
        let label = self.offloading.as_deref().and_then(crate::namespaces::plan::placement_label);
        if let Some(gate) = label.map(|label| format!("spillway.dev/{}", label.to_lowercase()))
            && needs_gate(&project(&pod), &gate, self.offloading.clone())
        {
            pod["spec"]["schedulingGates"] =
                json!([items(&pod["spec"]["schedulingGates"]), &[json!({"name": gate})]].concat());
        }
        self.pods.insert(name.to_owned(), pod);
    }

    /// Makes pods named PREFIX0, PREFIX1 and so on.
    pub fn add_many(&mut self, prefix: &str, count: u32, gpus: u32, patch: &str) {
        for index in 0..count {
            self.add(&format!("{prefix}{index}"), gpus, patch);
        }
    }

    pub fn add_claim(&mut self, name: &str, site: DataSite, annotations: &str) {
        let location = Location::of(&typed(&format!("metadata: {{annotations: {{{annotations}}}}}")), None, None);
        self.claims.insert(Key::new("shop", name), Location { site, ..location });
    }

    pub fn end(&mut self, name: &str) {
        self.pods.remove(name);
        self.hosts.remove(name);
    }

    pub fn snapshot(&self) -> Snapshot {
        let pods: Vec<Arc<PodInfo>> = self.pods.values().map(|pod| Arc::new(project(pod))).collect();
        let devices = || cluster(self.slices.iter().map(|(node, models)| slice(node, 1, models)).collect(), Vec::new());
        let named = |pod: &Arc<PodInfo>| {
            let find = |name: &str| self.device_claims.iter().find(|claim| *claim.name == *name).cloned();
            Some((pod.uid.clone(), pod.device_claims.as_ref()?.iter().map(|name| find(name)).collect::<Option<_>>()?))
        };
        let peer = |(resource, real): &(Arc<ForeignCluster>, Vec<Arc<NodeSummary>>)| {
            let name = resource.metadata.name();
            let nodes = node_specs(name, &resource.spec).into_iter().map(|spec| {
                let labels = format!("{{{}: {name}, {}: 'true'}}", keys::PEER, keys::VIRTUAL_NODE);
                let taints = format!("[{{key: {}, value: {}, effect: NoSchedule}}]", keys::VIRTUAL_NODE, spec.name);
                let allocatable = capacity::allocatable(&spec, real.iter().map(AsRef::as_ref), &Usage::default());
                let summary = NodeSummary { allocatable, ..real_node(&spec.name, &labels, &taints, "{}") };
                VirtualNodeInfo::new(spec, summary, false)
            });
            let ours = self.hosts.iter().filter(|(_, host)| host.starts_with(name)).map(|(pod, host)| {
                let labels = json!({keys::HOME: "h", keys::PEER: name, keys::NAMESPACE: "n", keys::SOURCE_UID: pod});
                Arc::new(crate::fixtures::project(&json!({"metadata": {"labels": labels}, "spec": {"nodeName": host}})))
            });
            let sight = Sight::Read {
                nodes: real.clone(),
                others: Arc::default(),
                ours: ours.collect(),
                devices: Some(Box::new(devices())),
            };
            PeerInfo { resource: resource.clone(), nodes: nodes.collect(), sight }
        };
        let namespace =
            NamespaceInfo { labels: typed("{kubernetes.io/metadata.name: shop}"), ..NamespaceInfo::default() };
        let ties_of = |pod: &Arc<PodInfo>| {
            let tie = |certainty| Tie { fact: "is tied".to_owned(), fix: "Untie it.".to_owned(), certainty };
            let ties = self.ties.get(&pod.key.name.chars().next()?)?;
            Some((pod.uid.clone(), ties.iter().map(|certainty| certainty.map(tie)).collect()))
        };
        Snapshot {
            ties: pods.iter().filter_map(ties_of).collect(),
            now: at(self.now),
            device_claims: pods.iter().filter_map(named).collect(),
            home_devices: devices(),
            pods,
            home_nodes: self.home.clone(),
            peers: self.peers.iter().map(peer).collect(),
            namespaces: [("shop".to_owned(), NamespaceRules::new(Arc::new(namespace), self.offloading.clone()))].into(),
            claims: self.claims.clone(),
            returns: self.returns.clone(),
            most_changes: 100,
            operator_namespace: "spillway-system".to_owned(),
            ..Snapshot::default()
        }
    }

    /// Decides, and is killed after this many writes.
    pub fn write(&mut self, budget: usize) -> Decision {
        let decision = decide(&self.snapshot());
        self.returns = decision.returns.clone();
        for change in decision.changes.iter().flatten().take(budget) {
            let name = &change.pod().key.name;
            let patch = match change {
                PodChange::Release(release) => release.patch(),
                PodChange::SetDeletionCost(_, cost) => {
                    json!({"metadata": {"annotations": {DELETION_COST: cost.to_string()}}})
                }
                PodChange::Bind(_) => continue,
                PodChange::Evict(..) => {
                    self.evicted.push(name.clone());
                    self.end(name);
                    continue;
                }
            };
            self.pods.insert(name.clone(), patched(self.pods[name].clone(), &patch));
        }
        decision
    }

    /// The sum of what the pods on a real node request.
    pub fn load(&self, host: &str) -> Resources {
        let mut sum = Resources::default();
        let here = self.pods.iter().filter(|(name, pod)| {
            pod["spec"]["nodeName"] == host || self.hosts.get(*name).is_some_and(|own| own == host)
        });
        for (_, pod) in here {
            sum.add(&project::<PodInfo>(pod).shape.requests);
        }
        sum
    }

    /// Home's scheduler takes up offers, and each peer's does as it is steered, without looking.
    pub fn schedule(&mut self) {
        let mut waiting: Vec<PodInfo> =
            self.pods.values().map(project).filter(|pod: &PodInfo| pod.is_unbound() && pod.gates.is_empty()).collect();
        waiting.sort_by_key(|pod| pod.offer.is_none());
        for pod in waiting {
            let offer = pod.offer.clone().unwrap_or_default();
            let spec = &pod.shape.spec;
            let fits = |node: &&Arc<NodeSummary>| {
                let mut wanted = self.load(&node.name);
                wanted.add(&pod.shape.requests);
                node.allocatable.covers(&wanted)
                    && (!pod.has_device_claims() || offer.host.is_some())
                    && selector::allows_node(spec, &node.name, &node.labels)
            };
            let at_home = self.home.iter().filter(fits).min_by_key(|node| Some(&*node.name) != offer.host.as_deref());
            let patch = match offer.node.as_deref().or(at_home.map(|node| node.name.as_str())) {
                Some(node) => {
                    json!({"spec": {"nodeName": node}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}})
                }
                None => {
                    json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}})
                }
            };
            self.hosts.extend(offer.node.and(offer.host).map(|host| (pod.key.name.clone(), host.into())));
            self.pods.insert(pod.key.name.clone(), patched(self.pods[&pod.key.name].clone(), &patch));
        }
    }

    /// Runs until nothing changes, without time passing. Gives the last decision.
    pub fn settle(&mut self) -> Decision {
        for _ in 0..20 {
            self.schedule();
            let decision = self.write(usize::MAX);
            if decision.changes.is_empty() {
                return decision;
            }
        }
        panic!("the decisions never end: {:?}", self.write(0).changes);
    }

    pub fn after(&mut self, seconds: i64) -> Decision {
        self.now += seconds;
        self.settle()
    }

    /// For each pod in the order of their names: its real node, else its virtual one, else `gated` or `-`.
    pub fn places(&self) -> String {
        let place = |(name, pod): (&String, &Value)| match (self.hosts.get(name), text(&pod["spec"]["nodeName"])) {
            (Some(host), _) => host.clone(),
            (None, "") if pod["spec"]["schedulingGates"].is_array() => "gated".to_owned(),
            (None, "") => "-".to_owned(),
            (None, node) => node.to_owned(),
        };
        self.pods.iter().map(place).collect::<Vec<_>>().join(" ")
    }
}

/// What a decision says about a pod.
pub fn told(decision: &Decision, name: &str) -> String {
    let verdicts =
        decision.verdicts.iter().filter(|(pod, _)| pod.key.name == name).map(|(_, verdict)| verdict.in_full());
    verdicts.map(|cause| format!("{}: {cause}", cause.reason.name())).collect()
}
