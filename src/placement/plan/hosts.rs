//! A pod's required rules about hosts. A virtual node is no host, so they are counted over the real nodes behind it.

use std::sync::{Arc, OnceLock};

use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::k8s::object::StringMap;
use crate::k8s::resources::Resources;
use crate::k8s::selector::{self, selects};
use crate::namespaces::plan::{NAME_LABEL, NamespaceInfo};
use crate::nodes::plan::HOSTNAME;
use crate::nodes::plan::partition::NodeSummary;
use crate::pods::plan::home::HomePod;
use crate::pods::plan::scheduling::{covers_namespace, required_pod_terms, required_spread};

/// A real node, what is left on it, and our pods that are on it or on their way.
pub struct Host {
    pub node: Arc<NodeSummary>,
    pub free: Resources,
    pub residents: Vec<Resident>,
}

pub struct Resident {
    namespace: Arc<NamespaceInfo>,
    pod: Arc<HomePod>,
    /// Its labels and its anti-affinity. Most pods have no rules, so these are unpacked only on demand.
    opened: OnceLock<(StringMap, Vec<PodAffinityTerm>)>,
}

fn by_host(terms: &[PodAffinityTerm]) -> impl Iterator<Item = &PodAffinityTerm> + Clone {
    terms.iter().filter(|term| term.topology_key == HOSTNAME)
}

/// Whether the pod must share a host with other pods.
pub fn keeps_company(spec: &PodSpec) -> bool {
    by_host(required_pod_terms(spec)[0]).next().is_some()
}

impl Resident {
    pub fn new(namespace: &Arc<NamespaceInfo>, pod: &Arc<HomePod>) -> Self {
        Self { namespace: namespace.clone(), pod: pod.clone(), opened: OnceLock::new() }
    }

    fn open(&self) -> &(StringMap, Vec<PodAffinityTerm>) {
        self.opened.get_or_init(|| {
            let pod = self.pod.object.open();
            let repelled = by_host(required_pod_terms(&pod.spec.unwrap_or_default())[1]).cloned().collect();
            (pod.metadata.labels.unwrap_or_default(), repelled)
        })
    }

    fn is_beside(&self, other: &Self) -> bool {
        self.namespace.labels.get(NAME_LABEL) == other.namespace.labels.get(NAME_LABEL)
    }

    fn is_selected(&self, selector: Option<&LabelSelector>) -> bool {
        selector.is_some() && selects(selector, &self.open().0)
    }

    /// Whether a term of this pod's is about the other.
    fn means(&self, term: &PodAffinityTerm, other: &Self) -> bool {
        let is_within = covers_namespace(term, &other.namespace.labels).unwrap_or_else(|| self.is_beside(other));
        is_within && other.is_selected(term.label_selector.as_ref())
    }

    /// Whether the other pod satisfies all of this one's affinity by host. `spec` is this one's.
    pub fn must_join(&self, spec: &PodSpec, other: &Self) -> bool {
        by_host(required_pod_terms(spec)[0]).all(|term| self.means(term, other))
    }

    fn repels(&self, other: &Self) -> bool {
        self.pod.has_host_rules && self.open().1.iter().any(|term| self.means(term, other))
    }

    fn counts_in(&self, spread: &TopologySpreadConstraint, other: &Self) -> bool {
        let is_alike = |key: &String| self.open().0.get(key).is_none_or(|own| other.open().0.get(key) == Some(own));
        self.is_beside(other)
            && other.is_selected(spread.label_selector.as_ref())
            && spread.match_label_keys.iter().flatten().all(is_alike)
    }
}

/// Gives the test that the peer's scheduler will put each host to. `abroad` has the pod's constraints there.
pub(super) fn rules<'a>(
    pod: &'a Resident,
    abroad: &'a PodSpec,
    home: &'a PodSpec,
    hosts: &[Host],
) -> impl Fn(&Host) -> bool + use<'a> {
    let count = |spread, host: &Host| host.residents.iter().filter(|other| pod.counts_in(spread, other)).count();
    let most_on_a_host = |spread: &'a TopologySpreadConstraint| {
        let is_domain = |Host { node, .. }: &&Host| {
            let (affinity, taints) = (spread.node_affinity_policy.as_deref(), spread.node_taints_policy.as_deref());
            (affinity == Some("Ignore") || selector::allows_node(abroad, &node.name, &node.labels))
                && (taints != Some("Honor")
                    || (node.schedulable
                        && node.lets_in(abroad.tolerations.as_deref().unwrap_or_default(), &pod.pod.requests)))
        };
        let counts: Vec<_> = hosts.iter().filter(is_domain).map(|host| count(spread, host)).collect();
        let least = counts.iter().min().filter(|_| counts.len() as i32 >= spread.min_domains.unwrap_or(1));
        (spread, least.unwrap_or(&0) + spread.max_skew.max(1) as usize - usize::from(pod.counts_in(spread, pod)))
    };
    let limits: Vec<_> =
        required_spread(home).filter(|spread| spread.topology_key == HOSTNAME).map(most_on_a_host).collect();
    let attracts = move |other: &Resident| pod.must_join(home, other);
    // The first pod of a group that keeps together may go anywhere. The caller checks that it is the first of all sites.
    let needs_company =
        keeps_company(home) && (!attracts(pod) || hosts.iter().flat_map(|host| &host.residents).any(attracts));
    move |host| {
        !host.residents.iter().any(|other| pod.repels(other) || other.repels(pod))
            && (!needs_company || host.residents.iter().any(attracts))
            && limits.iter().all(|(spread, most)| count(spread, host) <= *most)
    }
}

/// Whether home's scheduler refuses the virtual node only because it has no hostname label, so that we must bind.
pub(super) fn needs_hostname(spec: &PodSpec, node: &NodeSummary) -> bool {
    let mut shown = node.labels.clone();
    shown.remove(HOSTNAME);
    keeps_company(spec)
        || required_spread(spec).any(|spread| spread.topology_key == HOSTNAME)
        || (selector::allows_node(spec, &node.name, &node.labels) && !selector::allows_node(spec, &node.name, &shown))
}

/// Whether the pod requires spread or affinity over a label that the virtual node lacks, such as a zone.
pub(super) fn lacks_topology(spec: &PodSpec, node: &NodeSummary) -> bool {
    let attracting = required_pod_terms(spec)[0].iter().map(|term| &term.topology_key);
    attracting.chain(required_spread(spec).map(|spread| &spread.topology_key)).any(|key| !node.labels.contains_key(key))
}

/// Whether we can check all that home's scheduler would. Rules about other topologies need a view of home's pods.
pub(super) fn can_bind(spec: &PodSpec, node: &NodeSummary) -> bool {
    let [attracting, repelling] = required_pod_terms(spec);
    let repelling = repelling.iter().filter(|term| node.labels.contains_key(&term.topology_key));
    let keys = attracting.iter().chain(repelling).map(|term| &term.topology_key);
    spec.scheduler_name.as_deref().is_none_or(|scheduler| scheduler == "default-scheduler")
        && keys.chain(required_spread(spec).map(|spread| &spread.topology_key)).all(|key| key == HOSTNAME)
}
