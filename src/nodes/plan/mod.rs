//! The Node object of a virtual node, merged with what other writers put on it.

pub mod capacity;
pub mod partition;

use std::net::SocketAddr;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;
use serde_json::{Value, json};

use crate::api::condition::{ConditionStatus, status_text};
use crate::api::{ForeignCluster, StringMap, keys};
use crate::k8s::object::{Projection, Serialized, condition_of, items, label, name_of, string_map, text};
use crate::k8s::resources::Resources;
use crate::ownership;
use crate::ownership::plan::{Owned, falls_under};
use partition::{RealNode, VirtualNodeSpec};

pub const HOSTNAME: &str = "kubernetes.io/hostname";
/// As often as a kubelet writes an unchanged status.
pub const STATUS_PERIOD: SignedDuration = SignedDuration::from_mins(5);

const RUNTIME: &str = "spillway://";

const FIXED_LABELS: [(&str, &str); 6] = [
    keys::NODE_TYPE,
    (keys::VIRTUAL_NODE, "true"),
    ("node-role.kubernetes.io/spillway", ""),
    ("node.kubernetes.io/exclude-from-external-load-balancers", "true"),
    ("node.kubernetes.io/exclude-disruption", "true"),
    ("kubernetes.azure.com/managed", "false"),
];

const KEEP_AWAY: [(&str, &str); 2] =
    [("cluster-autoscaler.kubernetes.io/scale-down-disabled", "true"), ("karpenter.sh/do-not-disrupt", "true")];

/// Labels by which a controller at home would take the node for one of its own, or that admins trust for isolation.
const NOT_INHERITED: &[&str] = &[
    HOSTNAME,
    "agentpool",
    "cloud.google.com/gke-nodepool",
    "cluster.x-k8s.io/",
    "eks.amazonaws.com/",
    "eksctl.io/",
    "karpenter.sh/",
    "kubernetes.azure.com/agentpool",
    "kubernetes.azure.com/cluster",
    "node-restriction.kubernetes.io/",
    "node-role.kubernetes.io/",
    "spillway.dev/",
];

/// Whether a label only tells virtual nodes apart, so that it is not looked for on the peer.
pub fn is_virtual_only(key: &str, node_spec: &VirtualNodeSpec) -> bool {
    FIXED_LABELS.iter().any(|(fixed, _)| *fixed == key)
        || key == HOSTNAME
        || ownership::plan::is_our_key(key)
        || node_spec.extras.labels.contains_key(key)
}

pub fn inherited_labels<'a>(node_spec: &VirtualNodeSpec, nodes: impl IntoIterator<Item = &'a RealNode>) -> StringMap {
    let backing = nodes.into_iter().filter(|node| node_spec.draws_on(node)).map(|node| node.labels.clone());
    let shared = backing.reduce(|mut shared, labels| {
        shared.retain(|key, value| labels.get(key) == Some(value));
        shared
    });
    // A pool that is scaled to zero must still attract the pods that will scale it up.
    let mut labels = shared.unwrap_or_else(|| [("kubernetes.io/os".to_owned(), "linux".to_owned())].into());
    labels.extend(node_spec.selector.clone());
    labels.retain(|key, _| !NOT_INHERITED.iter().any(|pattern| falls_under(key, pattern)));
    labels
}

/// One of home's nodes. Of a real one, only the addresses matter.
pub enum HomeNode {
    Real { pod_ranges: Vec<ipnet::IpNet>, addresses: Vec<std::net::IpAddr> },
    Virtual(Box<VirtualNode>),
}

pub struct VirtualNode {
    pub peer: String,
    pub summary: RealNode,
    pub object: Serialized,
}

impl HomeNode {
    pub fn as_virtual(&self) -> Option<&VirtualNode> {
        if let Self::Virtual(node) = self { Some(node) } else { None }
    }

    /// If it is one of this peer's virtual nodes.
    pub fn of_peer(&self, peer: &str) -> Option<&VirtualNode> {
        self.as_virtual().filter(|node| node.peer == peer)
    }

    /// Home's allocator gives virtual nodes a range too, which no pod uses.
    pub fn pod_ranges(&self) -> &[ipnet::IpNet] {
        if let Self::Real { pod_ranges, .. } = self { pod_ranges } else { &[] }
    }
}

fn is_peer_reference(owner: &Value) -> bool {
    owner["kind"] == *ForeignCluster::kind(&()) && text(&owner["apiVersion"]).starts_with(keys::PREFIX)
}

/// The ForeignCluster whose virtual node this is. A kubelet can label its own node, but cannot choose its name.
pub fn peer_of(node: &Value) -> Option<&str> {
    let peer = partition::peer_of(name_of(node))?;
    let is_owned = items(&node["metadata"]["ownerReferences"])
        .iter()
        .any(|owner| is_peer_reference(owner) && owner["name"] == peer);
    // The first release set no owner. Its nodes are adopted, unless a real kubelet reports on them.
    let runtime = text(&node["status"]["nodeInfo"]["containerRuntimeVersion"]);
    let is_adoptable = label(node, keys::PEER) == Some(peer) && (runtime.is_empty() || runtime.starts_with(RUNTIME));
    (is_owned || is_adoptable).then_some(peer)
}

impl Projection for HomeNode {
    fn project(node: Value) -> Option<Self> {
        let ours = peer_of(&node).map(|peer| (peer.to_owned(), Serialized::of(&node)));
        let summary = RealNode::project(node)?;
        Some(match ours {
            Some((peer, object)) => Self::Virtual(Box::new(VirtualNode { peer, summary, object })),
            None => Self::Real { pod_ranges: summary.pod_ranges, addresses: summary.addresses },
        })
    }
}

pub struct Wanted<'a> {
    pub peer: &'a str,
    /// The ForeignCluster's.
    pub peer_uid: &'a str,
    pub node_spec: &'a VirtualNodeSpec,
    pub suspended: bool,
    pub health: &'a ConditionStatus,
    /// Inherited labels and allocatable resources; `None` until the peer has been read.
    pub backing: Option<(StringMap, Resources)>,
    pub kubelet: SocketAddr,
    pub version: Option<&'a str>,
}

fn taint_id(taint: &Value) -> String {
    format!("{}:{}", text(&taint["key"]), text(&taint["effect"]))
}

impl Wanted<'_> {
    fn taints(&self) -> Vec<Value> {
        let mut taints = vec![json!({"key": keys::VIRTUAL_NODE, "value": self.node_spec.name, "effect": "NoSchedule"})];
        taints.extend(
            (self.suspended || self.node_spec.retired).then(|| json!({"key": keys::SUSPENDED, "effect": "NoSchedule"})),
        );
        for extra in self.node_spec.extras.taints.iter().rev().map(|taint| json!(taint)) {
            if !taints.iter().any(|known| taint_id(known) == taint_id(&extra)) {
                taints.push(extra);
            }
        }
        taints
    }

    fn labels(&self, live: &Value, owned: &Owned) -> StringMap {
        let mut labels = self.backing.as_ref().map(|(labels, _)| labels.clone()).unwrap_or_else(|| {
            let mut earlier = string_map(&live["metadata"]["labels"]);
            earlier.retain(|key, _| owned.labels.contains(key));
            earlier
        });
        labels.extend(self.node_spec.extras.labels.clone());
        let identity = [(keys::PEER, self.peer), (HOSTNAME, &self.node_spec.name)]
            .into_iter()
            .chain(self.node_spec.pool.as_deref().map(|pool| (keys::POOL, pool)));
        labels.extend(identity.chain(FIXED_LABELS).map(|(key, value)| (key.to_owned(), value.to_owned())));
        labels
    }

    /// `live` with our labels, annotations and taints. Pass `Null` for a node that does not exist yet.
    pub fn with_spec(&self, live: &Value) -> Value {
        let (before, taints) = (Owned::read(&live["metadata"]), self.taints());
        let labels = self.labels(live, &before);
        let mut annotations: StringMap = KEEP_AWAY.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        // A resource stays on record until it has left the status, which is a write of its own.
        let mut resources = before.resources.clone();
        resources.retain(|name| !live["status"]["allocatable"][name].is_null());
        resources.extend(self.backing.iter().flat_map(|(_, offer)| offer.iter().map(|(name, _)| name.to_owned())));
        resources.sort();
        resources.dedup();
        Owned { taints: taints.iter().map(taint_id).collect(), resources, ..Owned::of(&labels, &annotations) }
            .write(&mut annotations);

        let mut node = live.clone();
        node["metadata"] =
            ownership::plan::overlay(&live["metadata"], &json!({"labels": labels, "annotations": annotations}));
        node["metadata"]["name"] = self.node_spec.name.as_str().into();
        let owner = json!({"apiVersion": ForeignCluster::api_version(&()), "kind": ForeignCluster::kind(&()), "name": self.peer, "uid": self.peer_uid});
        let others = items(&live["metadata"]["ownerReferences"]).iter().filter(|other| !is_peer_reference(other));
        node["metadata"]["ownerReferences"] = std::iter::once(owner).chain(others.cloned()).collect();
        let is_ours = |taint: &Value| {
            before.taints.contains(&taint_id(taint)) || taints.iter().any(|ours| taint_id(ours) == taint_id(taint))
        };
        let is_wanted = |taint: &Value| {
            taints.iter().any(|ours| taint_id(ours) == taint_id(taint) && text(&ours["value"]) == text(&taint["value"]))
        };
        let mut merged: Vec<_> = items(&live["spec"]["taints"])
            .iter()
            .filter(|taint| !is_ours(taint) || is_wanted(taint))
            .cloned()
            .collect();
        let missing: Vec<_> = taints
            .iter()
            .filter(|ours| !merged.iter().any(|taint| taint_id(taint) == taint_id(ours)))
            .cloned()
            .collect();
        merged.extend(missing);
        node["spec"]["taints"] = merged.into();
        node
    }

    pub fn with_status(&self, live: &Value, now: Timestamp) -> Value {
        let mut node = live.clone();
        let status = &mut node["status"];
        if let Some((_, offer)) = &self.backing {
            let ours = Owned::read(&live["metadata"]).resources;
            for field in ["capacity", "allocatable"] {
                let mut amounts = string_map(&status[field]);
                amounts.retain(|name, _| !ours.contains(name));
                amounts.extend(offer.to_quantities());
                status[field] = json!(amounts);
            }
        }
        status["addresses"] = json!([{"type": "InternalIP", "address": self.kubelet.ip()}]);
        status["daemonEndpoints"]["kubeletEndpoint"]["Port"] = self.kubelet.port().into();
        let platform = |key: &str| text(&live["metadata"]["labels"][key]).to_owned();
        status["nodeInfo"]["operatingSystem"] = platform("kubernetes.io/os").into();
        status["nodeInfo"]["architecture"] = platform("kubernetes.io/arch").into();
        status["nodeInfo"]["containerRuntimeVersion"] = format!("{RUNTIME}{}", env!("CARGO_PKG_VERSION")).into();
        if let Some(version) = self.version {
            status["nodeInfo"]["kubeletVersion"] = version.into();
        }
        status["conditions"] = self.conditions(live, now).into();
        node
    }

    fn conditions(&self, live: &Value, now: Timestamp) -> Vec<Value> {
        let (Ok(health) | Err(health)) = self.health;
        let calm = |kind| (kind, false, "ManagedByPeer", "The peer's own nodes see to this.");
        let ours = [
            calm("MemoryPressure"),
            calm("DiskPressure"),
            calm("PIDPressure"),
            calm("NetworkUnavailable"),
            ("Ready", self.health.is_ok(), health.reason, &health.message),
        ];
        let mut conditions = items(&live["status"]["conditions"]).to_vec();
        for (kind, holds, reason, message) in ours {
            let old = condition_of(live, kind).cloned().unwrap_or_default();
            let same_status = old["status"] == status_text(holds);
            let beat = text(&old["lastHeartbeatTime"]).parse::<Timestamp>();
            if same_status
                && old["reason"] == reason
                && old["message"] == message
                && beat.is_ok_and(|beat| now.duration_since(beat) < STATUS_PERIOD)
            {
                continue;
            }
            let since = if same_status { old["lastTransitionTime"].clone() } else { json!(Time(now)) };
            let new = json!({"type": kind, "status": status_text(holds), "reason": reason, "message": message, "lastHeartbeatTime": Time(now), "lastTransitionTime": since});
            match conditions.iter_mut().find(|condition| condition["type"] == kind) {
                Some(condition) => *condition = new,
                None => conditions.push(new),
            }
        }
        conditions
    }
}

#[cfg(test)]
mod tests {
    use super::partition::node_specs;
    use super::*;
    use crate::api::condition::Cause;
    use crate::fixtures::{at, real_node, typed, yaml};

    fn converge(live: &Value, spec: &str, offer: Option<&str>, second: i64) -> Value {
        let node_spec = &node_specs("p", &typed(&format!("kubeconfigSecretRef: {{name: s}}\n{spec}")))[0];
        let backing = offer.map(|offer| (typed("{arch: arm}"), Resources::parse(&yaml(offer))));
        let wanted = Wanted {
            peer: "p",
            peer_uid: "u",
            node_spec,
            suspended: false,
            health: &Ok(Cause::new("Up", "up")),
            backing,
            kubelet: ([10, 0, 0, 1], 10250).into(),
            version: None,
        };
        (0..2).fold(live.clone(), |node, _| wanted.with_status(&wanted.with_spec(&node), at(second)))
    }

    #[test]
    fn ours_come_and_go_and_an_admins_stay() {
        let mut node = converge(
            &Value::Null,
            "node: {labels: {tier: a}, taints: [{key: t, effect: NoSchedule}]}",
            Some("{cpu: 1, x/gpu: 1}"),
            0,
        );
        node["metadata"]["labels"]["admin"] = "yes".into();
        node["spec"]["taints"].as_array_mut().unwrap().push(yaml("{key: admin, effect: NoExecute}"));
        node["status"]["allocatable"]["x/dongle"] = "3".into();
        node["status"]["conditions"].as_array_mut().unwrap().push(yaml("{type: Theirs}"));
        let node = converge(&node, "", Some("{cpu: 2}"), 1);
        assert_eq!(
            (&node["metadata"]["labels"]["admin"], &node["metadata"]["labels"]["tier"]),
            (&json!("yes"), &Value::Null)
        );
        assert_eq!(
            items(&node["spec"]["taints"]).iter().map(taint_id).collect::<Vec<_>>(),
            ["spillway.dev/virtual-node:NoSchedule", "admin:NoExecute"]
        );
        assert_eq!(node["status"]["allocatable"], yaml("{cpu: '2', x/dongle: '3'}"));
        assert!(condition_of(&node, "Theirs").is_some());
    }

    #[test]
    fn nothing_changes_between_heartbeats_even_if_the_peer_is_unread() {
        let node = converge(&Value::Null, "", Some("{cpu: 1}"), 0);
        assert_eq!(converge(&node, "", None, 299), node);
        assert_ne!(converge(&node, "", None, 300), node);
    }

    #[test]
    fn a_node_is_ours_by_its_owner_or_once_by_its_name_but_never_by_a_label_alone() {
        let owned = "ownerReferences: [{apiVersion: spillway.dev/v1alpha1, kind: ForeignCluster, name: farm}]";
        let labelled = "labels: {spillway.dev/peer: farm}";
        for (name, metadata, runtime, is_ours) in [
            ("spillway-farm", owned, "", true),
            ("spillway-farm.gpu", labelled, "spillway://0.1.0", true),
            ("spillway-farm.gpu", labelled, "containerd://2", false),
            ("spillway-farm", "labels: {}", "", false),
            ("spillway-farmer", labelled, "", false),
            ("worker", labelled, "spillway://0.1.0", false),
            ("worker", owned, "", false),
        ] {
            let node = yaml(&format!(
                "{{metadata: {{name: {name}, {metadata}}}, status: {{nodeInfo: {{containerRuntimeVersion: '{runtime}'}}}}}}"
            ));
            assert_eq!(peer_of(&node), is_ours.then_some("farm"), "{node}");
        }
        let mut made = converge(&Value::Null, "", Some("{cpu: 1}"), 0);
        made["metadata"]["labels"] = json!({});
        assert_eq!(peer_of(&made), Some("p"));
    }

    #[test]
    fn only_shared_and_harmless_labels_are_inherited() {
        let nodes = [
            real_node(
                "a",
                "{arch: arm, zone: a, karpenter.sh/nodepool: x, node-restriction.kubernetes.io/pci: x, a.node-restriction.kubernetes.io/b: x}",
                "[]",
                "{}",
            ),
            real_node(
                "b",
                "{arch: arm, zone: b, karpenter.sh/nodepool: x, node-restriction.kubernetes.io/pci: x, a.node-restriction.kubernetes.io/b: x}",
                "[]",
                "{}",
            ),
            real_node("control", "{arch: x86}", "[{key: control, effect: NoSchedule}]", "{}"),
        ];
        assert_eq!(inherited_labels(&VirtualNodeSpec::default(), &nodes), typed("{arch: arm}"));
    }
}
