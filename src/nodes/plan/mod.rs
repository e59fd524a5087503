//! The Node object of a virtual node, merged with what other writers put on it.

pub mod capacity;
mod home_node;
pub mod partition;
pub mod platform;

use std::collections::BTreeSet;
use std::net::SocketAddr;

use home_node::is_peer_reference;
pub use home_node::{HomeNode, is_cordoned, kubelet_port, peer_of, scheduling};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{DaemonEndpoint, Node, NodeAddress, NodeCondition, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use partition::{NodeSummary, VirtualNodeSpec};
use platform::Platform;

use crate::api::condition::{Cause, ConditionStatus, status_text};
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, keys};
use crate::k8s::object::{MetaExt, StringMap, labelled, owner_reference, string_map};
use crate::k8s::resources::Resources;
use crate::ownership;
use crate::ownership::plan::{Owned, falls_under};

pub const HOSTNAME: &str = "kubernetes.io/hostname";
/// As often as a kubelet writes an unchanged status.
pub const STATUS_PERIOD: SignedDuration = SignedDuration::from_mins(5);

const RUNTIME: &str = "spillway://";

const FIXED_LABELS: [(&str, &str); 7] = [
    keys::NODE_TYPE,
    (keys::VIRTUAL_NODE, "true"),
    ("node-role.kubernetes.io/spillway", ""),
    ("node.kubernetes.io/exclude-from-external-load-balancers", "true"),
    ("node.kubernetes.io/exclude-disruption", "true"),
    ("kubernetes.azure.com/managed", "false"),
    ("components.gke.io/gke-unmanaged-node", "true"),
];
/// `kubectl get nodes` shows this among the roles.
const SUSPENDED_ROLE: &str = "node-role.kubernetes.io/suspended";
/// With these, the node would count in the spread and the routing of workloads that stay home.
const TOPOLOGY: [&str; 3] = ["topology.kubernetes.io/", "failure-domain.beta.kubernetes.io/", "topology.gke.io/"];
/// Our kubelet API relays an upgrade as it comes, so this one is not for the peer's kubelets to declare.
const WEB_SOCKETS: &str = "ExtendWebSocketsToKubelet";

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

/// `earlier` has the virtual node's present labels.
pub fn inherited_labels<'a>(
    node_spec: &VirtualNodeSpec,
    nodes: impl IntoIterator<Item = &'a NodeSummary, IntoIter: Clone>,
    earlier: Option<&StringMap>,
) -> StringMap {
    let nodes = nodes.into_iter();
    let backing = nodes.clone().filter(|node| node_spec.draws_on(node)).map(|node| node.labels.clone());
    let shared = backing.reduce(|mut shared, labels| {
        shared.retain(|key, value| labels.get(key) == Some(value));
        shared
    });
    // A pool that is scaled to zero must still attract the pods that will scale it up.
    let likeliest = |(key, usual): (&str, &str)| {
        let mut counts = std::collections::BTreeMap::<_, usize>::new();
        nodes.clone().filter_map(|node| node.labels.get(key)).for_each(|value| *counts.entry(value).or_default() += 1);
        let commonest = counts.into_iter().max_by_key(|(_, count)| *count).map(|(value, _)| value);
        (
            key.to_owned(),
            earlier.and_then(|labels| labels.get(key)).or(commonest).map_or(usual, String::as_str).to_owned(),
        )
    };
    let mut labels = shared
        .unwrap_or_else(|| [("kubernetes.io/os", "linux"), ("kubernetes.io/arch", "amd64")].map(likeliest).into());
    labels.retain(|key, _| !TOPOLOGY.iter().any(|pattern| falls_under(key, pattern)));
    labels.extend(node_spec.selector.clone());
    labels.retain(|key, _| !NOT_INHERITED.iter().any(|pattern| falls_under(key, pattern)));
    labels
}

/// The features that every real node declares, in order. The scheduler keeps a pod that needs one off other nodes.
pub fn shared_features<'a>(
    node_spec: &VirtualNodeSpec,
    nodes: impl IntoIterator<Item = &'a NodeSummary>,
) -> Vec<String> {
    let each =
        nodes.into_iter().filter(|node| node_spec.draws_on(node)).map(|node| BTreeSet::from_iter(&node.features));
    let shared = each.reduce(|shared, own| &shared & &own).unwrap_or_default();
    shared.into_iter().filter(|feature| *feature != WEB_SOCKETS).cloned().collect()
}

/// What the real nodes give a virtual node.
pub struct Backing {
    pub labels: StringMap,
    pub allocatable: Resources,
    pub has_real_room: bool,
    pub features: Vec<String>,
}

pub struct Wanted<'a> {
    pub peer: &'a str,
    /// The ForeignCluster's UID.
    pub peer_uid: &'a str,
    pub node_spec: &'a VirtualNodeSpec,
    pub suspended: bool,
    /// The peer's admin is about to revoke the account.
    pub has_notice: bool,
    /// The peer answers, but refuses the credential or something that it needs.
    pub is_refusing: bool,
    pub health: &'a ConditionStatus,
    /// `None` until the peer has been read.
    pub backing: Option<Backing>,
    pub platform: Platform,
    pub kubelet: SocketAddr,
    /// The peer's, which shows only where home's nodes tell none.
    pub version: Option<&'a str>,
}

/// A peer that says no is alive, and so are its pods. Kubernetes would evict them from a node that is not Ready.
pub fn is_refusal(cause: &Cause) -> bool {
    matches!(cause.reason, Reason::InsufficientRights | Reason::CredentialRejected | Reason::CredentialExpired)
}

fn taint_id(taint: &Taint) -> String {
    format!("{}:{}", taint.key, taint.effect)
}

impl Wanted<'_> {
    fn taints(&self) -> Vec<Taint> {
        let taint = |key: &str, value: Option<&String>, effect: &str| Taint {
            key: key.to_owned(),
            value: value.cloned(),
            effect: effect.to_owned(),
            time_added: None,
        };
        let mut taints = vec![taint(keys::VIRTUAL_NODE, Some(&self.node_spec.name), "NoSchedule")];
        // The pods that fetch a volume tolerate this one.
        if self.suspended || self.has_notice || self.node_spec.retired {
            taints.push(taint(keys::SUSPENDED, None, "NoSchedule"));
        }
        if self.is_refusing {
            taints.push(taint(keys::REFUSING, None, "NoSchedule"));
        }
        for extra in self.node_spec.extras.taints.iter().rev() {
            let extra = taint(&extra.key, extra.value.as_ref(), &extra.effect);
            if !taints.iter().any(|known| taint_id(known) == taint_id(&extra)) {
                taints.push(extra);
            }
        }
        taints
    }

    fn labels(&self, live: &Node, owned: &Owned) -> StringMap {
        let mut labels = self.backing.as_ref().map_or_else(
            || {
                live.metadata
                    .labels
                    .clone()
                    .into_iter()
                    .flatten()
                    .filter(|(key, _)| owned.labels.contains(key))
                    .collect()
            },
            |backing| backing.labels.clone(),
        );
        labels.retain(|key, _| key != SUSPENDED_ROLE);
        labels.extend(self.suspended.then(|| (SUSPENDED_ROLE.to_owned(), String::new())));
        labels.extend(self.node_spec.extras.labels.clone());
        labels.extend(string_map([(keys::PEER, self.peer)]));
        labels.extend(self.node_spec.pool.clone().map(|pool| (keys::POOL.to_owned(), pool)));
        labels.extend(string_map(FIXED_LABELS));
        labels
    }

    /// `live` with our labels, annotations and taints. Pass the default for a node that does not exist yet.
    pub fn with_spec(&self, live: &Node) -> Node {
        let (before, ours) = (Owned::read(&live.metadata), self.taints());
        let (labels, mut annotations) = (self.labels(live, &before), string_map(KEEP_AWAY));
        let has_real_room = self
            .backing
            .as_ref()
            .map_or(live.metadata.annotation(keys::NO_REAL_ROOM).is_none(), |backing| backing.has_real_room);
        annotations.extend((!has_real_room).then(|| (keys::NO_REAL_ROOM.to_owned(), "true".to_owned())));
        // A resource stays on record until it has left the status, which is a write of its own.
        let allocatable = live.status.as_ref().and_then(|status| status.allocatable.as_ref());
        let mut resources = before.resources.clone();
        resources.retain(|name| allocatable.is_some_and(|amounts| amounts.contains_key(name)));
        resources.extend(
            self.backing.iter().flat_map(|backing| backing.allocatable.iter().map(|(name, _)| name.to_owned())),
        );
        resources.sort();
        resources.dedup();
        Owned { taints: ours.iter().map(taint_id).collect(), resources, ..Owned::of(&labels, &annotations) }
            .write(&mut annotations);

        let (mut node, name) = (live.clone(), &self.node_spec.name);
        node.metadata = ownership::plan::overlay(
            &live.metadata,
            &ObjectMeta { annotations: Some(annotations), ..labelled(name, labels) },
        );
        node.metadata.name = Some(name.clone());
        let owners = node.metadata.owner_references.get_or_insert_default();
        owners.retain(|other| !is_peer_reference(other));
        owners.insert(0, owner_reference::<ForeignCluster>(self.peer, self.peer_uid));

        let spec = node.spec.get_or_insert_default();
        if self.platform.needs_provider_id {
            spec.provider_id.get_or_insert_with(|| format!("{RUNTIME}{name}"));
        }
        let taints = spec.taints.get_or_insert_default();
        taints.retain(|taint| match ours.iter().find(|ours| taint_id(ours) == taint_id(taint)) {
            Some(ours) => ours.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default(),
            None => !before.taints.contains(&taint_id(taint)),
        });
        let kept: Vec<_> = taints.iter().map(taint_id).collect();
        taints.extend(ours.into_iter().filter(|ours| !kept.contains(&taint_id(ours))));
        node
    }

    pub fn with_status(&self, live: &Node, now: Timestamp) -> Node {
        let mut node = live.clone();
        let status = node.status.get_or_insert_default();
        if let Some(Backing { allocatable: offer, features, .. }) = &self.backing {
            status.declared_features = crate::k8s::object::non_empty(features.clone());
            let ours = Owned::read(&live.metadata).resources;
            for amounts in [&mut status.capacity, &mut status.allocatable].map(Option::get_or_insert_default) {
                amounts.retain(|name, _| !ours.contains(name));
                amounts.extend(offer.to_quantities());
            }
        }
        status.addresses = Some(vec![NodeAddress {
            type_: format!("{:?}", self.platform.address_type),
            address: self.kubelet.ip().to_string(),
        }]);
        status.daemon_endpoints.get_or_insert_default().kubelet_endpoint =
            Some(DaemonEndpoint { port: self.kubelet.port().into() });
        let (info, platform) =
            (status.node_info.get_or_insert_default(), |key| live.metadata.label(key).unwrap_or_default().to_owned());
        (info.operating_system, info.architecture) = (platform("kubernetes.io/os"), platform("kubernetes.io/arch"));
        info.container_runtime_version = format!("{RUNTIME}{}", env!("CARGO_PKG_VERSION"));
        if let Some(version) = self.platform.kubelet_version.as_deref().or(self.version) {
            version.clone_into(&mut info.kubelet_version);
        }
        let (conditions, Ok(health) | Err(health)) = (status.conditions.get_or_insert_default(), self.health);
        // A cloud's route controller puts its own reason back, so both would write for ever.
        let is_routed = conditions.iter().any(|found| found.type_ == "NetworkUnavailable" && found.status == "False");
        for kind in ["MemoryPressure", "DiskPressure", "PIDPressure"]
            .into_iter()
            .chain((!is_routed).then_some("NetworkUnavailable"))
        {
            set_condition(conditions, kind, false, ("ManagedByPeer", "The peer's own nodes see to this."), now);
        }
        let is_ready = self.health.is_ok() || is_refusal(health);
        set_condition(conditions, "Ready", is_ready, (health.reason.name(), &health.message), now);
        node
    }
}

/// A condition that says the same as before is left alone until its heartbeat is due.
fn set_condition(
    conditions: &mut Vec<NodeCondition>,
    kind: &str,
    holds: bool,
    (reason, message): (&str, &str),
    now: Timestamp,
) {
    let mut new = NodeCondition {
        type_: kind.to_owned(),
        status: status_text(holds),
        reason: Some(reason.to_owned()),
        message: Some(message.to_owned()),
        last_heartbeat_time: Some(Time(now)),
        last_transition_time: Some(Time(now)),
    };
    let Some(old) = conditions.iter_mut().find(|old| old.type_ == kind) else { return conditions.push(new) };
    if old.status == new.status {
        let is_recent = old.last_heartbeat_time.as_ref().is_some_and(|beat| now.duration_since(beat.0) < STATUS_PERIOD);
        if is_recent && old.reason == new.reason && old.message == new.message {
            return;
        }
        new.last_transition_time.clone_from(&old.last_transition_time);
    }
    *old = new;
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::partition::node_specs;
    use super::*;
    use crate::fixtures::{at, items, real_node, resources, typed, yaml};

    fn converge(live: &Value, spec: &str, offer: Option<&str>, second: i64) -> Value {
        let node_spec = &node_specs("p", &typed(&format!("kubeconfigSecretRef: {{name: s}}\n{spec}")))[0];
        let backing = offer.map(|offer| Backing {
            labels: typed("{arch: arm}"),
            allocatable: resources(offer),
            has_real_room: true,
            features: Vec::new(),
        });
        let wanted = Wanted {
            peer: "p",
            peer_uid: "u",
            node_spec,
            suspended: false,
            has_notice: false,
            is_refusing: false,
            health: &Ok(Cause::new(Reason::Connected, "up")),
            backing,
            kubelet: ([10, 0, 0, 1], 10250).into(),
            version: None,
            platform: Platform::of([]),
        };
        let live = Option::deserialize(live).unwrap().unwrap_or_default();
        json!((0..2).fold(live, |node, _| wanted.with_status(&wanted.with_spec(&node), at(second))))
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
            items(&node["spec"]["taints"])
                .iter()
                .map(|taint| taint_id(&Taint::deserialize(taint).unwrap()))
                .collect::<Vec<_>>(),
            ["spillway.dev/virtual-node:NoSchedule", "admin:NoExecute"]
        );
        assert_eq!(node["status"]["allocatable"], yaml("{cpu: '2', x/dongle: '3'}"));
        assert!(items(&node["status"]["conditions"]).iter().any(|condition| condition["type"] == "Theirs"));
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
            let node = typed(&format!(
                "{{metadata: {{name: {name}, {metadata}}}, status: {{nodeInfo: {{containerRuntimeVersion: '{runtime}'}}}}}}"
            ));
            assert_eq!(peer_of(&node), is_ours.then_some("farm"), "{node:?}");
        }
        let mut made = converge(&Value::Null, "", Some("{cpu: 1}"), 0);
        made["metadata"]["labels"] = json!({});
        assert_eq!(peer_of(&Node::deserialize(made).unwrap()), Some("p"));
    }

    #[test]
    fn a_route_controllers_reason_is_left_alone() {
        let mut node = converge(&Value::Null, "", Some("{cpu: 1}"), 0);
        node["status"]["conditions"][3] = yaml("{type: NetworkUnavailable, status: 'False', reason: RouteCreated}");
        assert_eq!(converge(&node, "", Some("{cpu: 1}"), 1), node);
    }

    #[test]
    fn only_a_pool_that_selects_a_zone_shows_it() {
        let (zone, node) =
            ("{topology.kubernetes.io/zone: a}", "{topology.kubernetes.io/zone: a, topology.kubernetes.io/region: r}");
        let pool = VirtualNodeSpec { selector: typed(zone), ..VirtualNodeSpec::default() };
        let inherited = [VirtualNodeSpec::default(), pool]
            .map(|spec| inherited_labels(&spec, [&real_node("a", node, "[]", "{}")], None));
        assert_eq!(inherited, [StringMap::new(), typed(zone)]);
    }

    #[test]
    fn features_are_those_of_every_real_node() {
        let nodes = ["[C, B, A, ExtendWebSocketsToKubelet]", "[A, C, ExtendWebSocketsToKubelet]"]
            .map(|features| crate::fixtures::project(&json!({"status": {"declaredFeatures": yaml(features)}})));
        assert_eq!(shared_features(&VirtualNodeSpec::default(), &nodes), ["A", "C"]);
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
        assert_eq!(inherited_labels(&VirtualNodeSpec::default(), &nodes, None), typed("{arch: arm}"));
    }

    #[test]
    fn a_pool_at_zero_has_the_system_that_it_had_or_else_the_peers() {
        let pool = VirtualNodeSpec { selector: typed("{gpu: a}"), ..VirtualNodeSpec::default() };
        let arm = [real_node("a", "{kubernetes.io/arch: arm64}", "[]", "{}")];
        let earlier = typed("{kubernetes.io/arch: s390x, other: x}");
        for (nodes, earlier, arch) in [(&arm[..], None, "arm64"), (&arm, Some(&earlier), "s390x"), (&[], None, "amd64")]
        {
            assert_eq!(
                inherited_labels(&pool, nodes, earlier),
                typed(&format!("{{gpu: a, kubernetes.io/os: linux, kubernetes.io/arch: {arch}}}"))
            );
        }
    }
}
