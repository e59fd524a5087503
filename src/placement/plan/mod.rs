//! Which virtual node to offer a pod that is not bound yet: filter, score, reserve, and the change that commits it.
//!
//! An offer is a toleration for that node's taint; home's scheduler still does the binding, unless the pod has a rule
//! about hosts that it cannot check there.

mod filter;
pub mod hosts;
mod node_info;
mod score;

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, PodSchedulingGate, PodSpec, Toleration};
pub use node_info::NodeInfo;

use crate::api::{ForeignClusterSpec, Strategy, keys};
use crate::k8s::object::{MetaExt, string_map};
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::namespaces::plan::NamespaceInfo;
use crate::ownership::plan::Owner;
use crate::pods::plan::home::{HomePod, read_pod};

/// How long home's scheduler gets to take up an offer before the next node is tried.
pub const OFFER_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

pub struct Unbound {
    pub pod: Arc<HomePod>,
    pub created: Timestamp,
    pub priority: i64,
    /// Our webhook has gated it under this strategy.
    pub gate: Option<Strategy>,
    pub other_gates: bool,
    /// The scheduler found no room, and is not making any by preemption.
    pub unschedulable: bool,
    pub places_itself: bool,
    pub offered_at: Option<Timestamp>,
}

fn strategy_of(gate: &PodSchedulingGate) -> Option<Strategy> {
    match gate.name.as_str() {
        keys::ANYWHERE_GATE => Some(Strategy::Anywhere),
        keys::REMOTE_GATE => Some(Strategy::Remote),
        _ => None,
    }
}

fn gates(pod: &Pod) -> impl Iterator<Item = &PodSchedulingGate> {
    pod.spec.iter().flat_map(|spec| &spec.scheduling_gates).flatten()
}

/// A pod can opt out of its namespace's strategy.
fn places_itself(pod: &Pod) -> bool {
    pod.metadata.annotation(keys::OWN_PLACEMENT).is_some_and(keys::is_yes)
}

impl Projection for Unbound {
    fn read(object: &Raw) -> Result<Self, Unreadable> {
        let pod = read_pod(object)?;
        let reason =
            crate::pods::plan::condition(&pod, "PodScheduled").and_then(|scheduled| scheduled.reason.as_deref());
        let is_nominated = pod.status.as_ref().is_some_and(|status| status.nominated_node_name.is_some());
        let (gate, other_gates) =
            (gates(&pod).find_map(strategy_of), gates(&pod).any(|gate| strategy_of(gate).is_none()));
        Ok(Self {
            created: pod.metadata.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0),
            priority: pod.spec.as_ref().and_then(|spec| spec.priority).unwrap_or(0).into(),
            gate,
            other_gates,
            unschedulable: reason == Some("Unschedulable") && !is_nominated,
            places_itself: places_itself(&pod),
            offered_at: pod.metadata.annotation(keys::OFFERED_AT).and_then(|time| time.parse().ok()),
            pod: Arc::new(HomePod::of(&pod)),
        })
    }
}

/// The gates with which the webhook holds a new pod until placement has seen it. `None` if the pod stays home.
pub fn gates_at_admission(pod: &Pod, gate: &str) -> Option<Vec<PodSchedulingGate>> {
    let summary = HomePod::of(pod);
    let stays = places_itself(pod) || !summary.node.is_empty() || summary.lasting_obstacle().is_some();
    let others = gates(pod).filter(|gate| strategy_of(gate).is_none()).cloned();
    (!stays).then(|| others.chain([PodSchedulingGate { name: gate.to_owned() }]).collect())
}

/// A pod that is being placed.
pub struct Candidate<'a> {
    pub pod: &'a Arc<HomePod>,
    pub spec: &'a PodSpec,
    pub namespace: &'a Arc<NamespaceInfo>,
    /// Where the data of each of its claims is.
    pub data: &'a [crate::storage::plan::Site],
}

impl Candidate<'_> {
    /// Such a pod can run on only one peer, whose own scheduler enforces its rules.
    fn has_data_abroad(&self) -> bool {
        self.data.iter().any(|site| matches!(site, crate::storage::plan::Site::Peer(_)))
    }
}

/// One virtual node that the pod's namespace may use, and all that a rule may know about the two.
pub struct Trial<'a> {
    pub candidate: &'a Candidate<'a>,
    pub node: &'a NodeInfo,
    pub peer: &'a ForeignClusterSpec,
    pub owner: &'a Owner,
    /// The node has lately handed back a pod of the same controller.
    pub has_handed_back: bool,
}

/// The index of the best node that passes every filter, or else what rules out each.
pub fn choose(trials: &[Trial]) -> Result<usize, Vec<String>> {
    let objections: Vec<_> = trials.iter().map(filter::objection).collect();
    let fitting = (0..trials.len()).filter(|index| objections[*index].is_none());
    fitting.max_by_key(|index| score::SCORES.map(|score| score(&trials[*index]))).ok_or_else(|| {
        let explained = trials.iter().zip(objections.iter().flatten());
        explained.map(|(trial, objection)| format!("{}: {objection}", trial.node.summary.name)).collect()
    })
}

/// The pod without our gate, offered to `node` if there is one, and kept off home's nodes if `pinned`.
pub fn placed(pod: &Pod, strategy: Strategy, node: Option<&str>, pinned: bool, now: Timestamp) -> Pod {
    let mut placed = pod.clone();
    let spec = placed.spec.get_or_insert_default();
    spec.scheduling_gates.iter_mut().for_each(|gates| gates.retain(|gate| strategy_of(gate).is_none()));
    if pinned {
        spec.node_selector.get_or_insert_default().extend(string_map([(keys::VIRTUAL_NODE, "true")]));
    }
    if let Some(node) = node {
        let [key, operator, value, effect] =
            [keys::VIRTUAL_NODE, "Equal", node, "NoSchedule"].map(|text| Some(text.to_owned()));
        let (tolerations, offer) = (
            spec.tolerations.get_or_insert_default(),
            Toleration { key, operator, value, effect, toleration_seconds: None },
        );
        if !tolerations.contains(&offer) {
            tolerations.push(offer);
        }
        placed.metadata.annotate(keys::OFFERED_AT, format!("{now:.0}"));
        if strategy == Strategy::Overflow && placed.metadata.annotation(DELETION_COST).is_none() {
            placed.metadata.annotate(DELETION_COST, "-100");
        }
    }
    placed
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, home_pod, owner, project, real_node, resources, typed, yaml};
    use crate::nodes::plan::partition::VirtualNodeSpec;

    fn node_info() -> NodeInfo {
        let real = (0..4).map(|number| real_node(&number.to_string(), "{}", "[]", "{cpu: 4, pods: 9}"));
        let hosts = real.map(|node| hosts::Host {
            free: node.allocatable.clone(),
            node: Arc::new(node),
            residents: Vec::new(),
        });
        let taints = "[{key: spillway.dev/virtual-node, value: spillway-farm, effect: NoSchedule}]";
        let summary = real_node(
            "spillway-farm",
            "{tier: a, kubernetes.io/hostname: spillway-farm}",
            taints,
            "{cpu: 16, pods: 36}",
        );
        NodeInfo {
            spec: VirtualNodeSpec::default(),
            free: summary.allocatable.clone(),
            summary,
            is_host: false,
            hosts: hosts.collect(),
        }
    }

    /// Runs on a pod of this app that asks for this many CPUs.
    fn with_pod<T>(app: &str, spec: &str, cpus: u8, run: impl FnOnce(&Candidate) -> T) -> T {
        let asking = format!(
            "{{metadata: {{labels: {{app: {app}}}}}, spec: {{containers: [{{resources: {{requests: {{cpu: {cpus}}}}}}}]}}}}"
        );
        let pod = crate::fixtures::patched(home_pod(&asking), &json!({"spec": yaml(spec)}));
        run(&Candidate { pod: &Arc::new(project(&pod)), spec: &typed(spec), namespace: &Arc::default(), data: &[] })
    }

    fn choice_for(nodes: &[&NodeInfo], candidate: &Candidate) -> Result<usize, Vec<String>> {
        let (peer, owner) = (&ForeignClusterSpec::default(), &owner());
        choose(
            &nodes
                .iter()
                .map(|node| Trial { candidate, node, peer, owner, has_handed_back: false })
                .collect::<Vec<_>>(),
        )
    }

    fn choice(nodes: &[&NodeInfo], spec: &str, cpus: u8) -> Result<usize, Vec<String>> {
        with_pod("web", spec, cpus, |candidate| choice_for(nodes, candidate))
    }

    /// Places such pods until one does not fit, and gives how many each host then has.
    fn fill(node: &mut NodeInfo, app: &str, spec: &str, cpus: u8) -> Vec<usize> {
        with_pod(app, spec, cpus, |pod| {
            while choice_for(&[node], pod).is_ok() {
                node.reserve(pod);
            }
        });
        node.hosts.iter().map(|host| host.residents.len()).collect()
    }

    const WEB_BY_HOST: &str = "topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: web}}";

    fn affinity(kind: &str, more: &str) -> String {
        format!("affinity: {{{kind}: {{requiredDuringSchedulingIgnoredDuringExecution: [{{{WEB_BY_HOST}{more}}}]}}}}")
    }

    fn spread(more: &str) -> String {
        format!("topologySpreadConstraints: [{{{WEB_BY_HOST}, maxSkew: 1, whenUnsatisfiable: DoNotSchedule{more}}}]")
    }

    #[test]
    fn rules_about_hosts_count_the_real_nodes() {
        for (app, spec, expected) in [
            ("web", "{}".to_owned(), [1, 4, 4, 4]),
            ("web", affinity("podAntiAffinity", ""), [1, 1, 1, 1]),
            ("web", affinity("podAntiAffinity", ", namespaces: [other]"), [1, 4, 4, 4]),
            ("web", affinity("podAffinity", ""), [0, 0, 0, 4]),
            ("db", affinity("podAffinity", ""), [0, 0, 0, 0]),
            ("web", spread(""), [1, 2, 2, 2]),
            ("web", spread(", minDomains: 5"), [1, 1, 1, 1]),
            ("db", spread(""), [1, 4, 4, 4]),
        ] {
            let mut node = node_info();
            node.hosts[0].free = resources("{cpu: 1, pods: 9}");
            assert_eq!(fill(&mut node, app, &spec, 1), expected, "{app} {spec}");
        }
        let mut node = node_info();
        with_pod("db", &affinity("podAntiAffinity", ""), 0, |pod| node.reserve(pod));
        assert_eq!(fill(&mut node, "web", "{}", 1), [4, 4, 4, 1], "a resident's own rule");
    }

    #[test]
    fn a_cordoned_host_is_still_a_domain() {
        let mut node = node_info();
        Arc::make_mut(&mut node.hosts[0].node).schedulable = false;
        assert_eq!(fill(&mut node, "web", &spread(""), 1), [0, 1, 1, 1]);
    }

    #[test]
    fn a_spread_over_zones_that_the_node_lacks_is_explained_unless_the_data_is_there() {
        with_pod("web", &spread("").replace("kubernetes.io/hostname", "zone"), 1, |pod| {
            assert!(choice_for(&[&node_info()], pod).unwrap_err()[0].contains("lacks a label"));
            let pod = Candidate { data: &[crate::storage::plan::Site::Peer("farm".to_owned())], ..*pod };
            assert!(choice_for(&[&node_info()], &pod).is_ok() && node_info().needs_our_binding(&pod));
        });
    }

    #[test]
    fn we_bind_only_where_homes_scheduler_cannot_and_we_can_check_the_rest() {
        let zones = "topologyKey: zone, maxSkew: 1, whenUnsatisfiable: DoNotSchedule";
        for (spec, expected) in [
            ("{}".to_owned(), (false, true)),
            (affinity("podAntiAffinity", ""), (false, true)),
            (affinity("podAffinity", ""), (true, true)),
            (spread(""), (true, true)),
            (spread("").replace("DoNotSchedule", "ScheduleAnyway"), (false, true)),
            (spread(&format!("}}, {{{zones}")), (true, false)),
            (format!("{{{}, schedulerName: gang}}", spread("")), (true, false)),
            ("nodeSelector: {kubernetes.io/hostname: spillway-farm}".to_owned(), (true, true)),
            ("nodeSelector: {kubernetes.io/hostname: home-1}".to_owned(), (false, false)),
        ] {
            let node = node_info();
            assert_eq!(
                with_pod("web", &spec, 1, |pod| (node.needs_our_binding(pod), choice_for(&[&node], pod).is_ok())),
                expected,
                "{spec}"
            );
        }
    }

    #[test]
    fn summed_capacity_does_not_count_unless_it_is_fixed() {
        let (mut node, refused) = (node_info(), |why| Err(vec![format!("spillway-farm: {why}")]));
        assert_eq!(choice(&[&node], "{}", 7), refused("no single node behind it fits the pod"));
        assert_eq!(fill(&mut node, "web", "{}", 3), [1; 4]);
        node.spec.capacity = typed("fixed: {cpu: 16}");
        assert_eq!([3, 5].map(|cpus| choice(&[&node], "{}", cpus)), [Ok(0), refused("too little is free")]);
    }

    #[test]
    fn the_pods_preference_comes_first_then_sparing_pools_then_room() {
        let [mut pool, mut small, large] = [(); 3].map(|()| node_info());
        (pool.spec.pool, pool.summary.labels) = (Some("gpu".into()), typed("{tier: b}"));
        (pool.free, small.free) = (resources("{cpu: 99, pods: 9}"), resources("{cpu: 2, pods: 9}"));
        let prefers = "affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {matchExpressions: [{key: tier, operator: In, values: [b]}]}}]}}";
        assert_eq!([prefers, "{}"].map(|spec| choice(&[&pool, &large, &small], spec, 1)), [Ok(0), Ok(1)]);
    }

    #[test]
    fn an_offer_keeps_the_pods_own_constraints() {
        assert!(choice(&[&node_info()], "nodeSelector: {tier: b}", 1).is_err());
        let pod = typed(
            "spec: {containers: [], nodeSelector: {tier: a}, tolerations: [{key: own}], schedulingGates: [{name: own}, {name: spillway.dev/remote}]}",
        );
        let Pod { metadata, spec, .. } = placed(&pod, Strategy::Overflow, Some("spillway-farm"), true, at(0));
        let spec = spec.unwrap();
        assert_eq!(
            json!([spec.scheduling_gates, spec.node_selector]),
            yaml("[[{name: own}], {tier: a, spillway.dev/virtual-node: 'true'}]")
        );
        assert_eq!((spec.tolerations.as_ref().unwrap().len(), metadata.annotation(DELETION_COST)), (2, Some("-100")));
        assert!(node_info().is_offered(&spec));
    }

    #[test]
    fn the_webhook_passes_over_pods_that_stay() {
        for (patch, gated) in [
            ("spec: {nodeName: null}", true),
            ("{}", false),
            ("spec: {nodeName: null, volumes: [{hostPath: {}}]}", false),
        ] {
            let pod = serde_json::from_value(home_pod(patch)).unwrap();
            assert_eq!(gates_at_admission(&pod, keys::REMOTE_GATE).is_some(), gated, "{patch}");
        }
    }
}
