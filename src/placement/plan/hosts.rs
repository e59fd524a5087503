//! A pod's required rules about hosts. A virtual node is no host, so they are counted over the real nodes behind it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::node_info::Host;
use crate::k8s::selector::{self, selects};
use crate::model::namespace::NamespaceInfo;
use crate::model::node::HOSTNAME;
use crate::model::node::partition::NodeSummary;
use crate::model::pod::info::PodInfo;
use crate::model::pod::topology::{required_pod_affinity, required_pod_anti_affinity, required_spread};
use crate::pods::plan::scheduling::covers_namespace;

/// A home pod that is on a real node, or on its way there.
#[derive(Clone, Copy)]
pub struct Resident<'a> {
    pub namespace: &'a NamespaceInfo,
    pub pod: &'a Arc<PodInfo>,
    pub claims: &'a [Arc<crate::devices::plan::Claim>],
}

fn by_host(terms: &[PodAffinityTerm]) -> impl Iterator<Item = &PodAffinityTerm> + Clone {
    terms.iter().filter(|term| term.topology_key == HOSTNAME)
}

/// Whether the pod must share a host with other pods.
fn keeps_company(spec: &PodSpec) -> bool {
    by_host(required_pod_affinity(spec)).next().is_some()
}

impl Resident<'_> {
    pub fn wants_devices(&self) -> bool {
        !self.claims.is_empty() || self.pod.shape.requests.devices().next().is_some()
    }

    fn is_beside(&self, other: &Self) -> bool {
        self.pod.key.namespace == other.pod.key.namespace
    }

    fn is_selected(&self, selector: Option<&LabelSelector>) -> bool {
        selector.is_some() && selects(selector, self.pod.labels())
    }

    /// Whether a term of this pod's is about the other.
    fn means(&self, term: &PodAffinityTerm, other: &Self) -> bool {
        let is_within = covers_namespace(term, &other.namespace.labels).unwrap_or_else(|| self.is_beside(other));
        is_within && other.is_selected(term.label_selector.as_ref())
    }

    /// Whether this pod must share a host with pods such as the other.
    pub fn must_join(&self, other: &Self) -> bool {
        let spec = &self.pod.shape.spec;
        let shares = || self.claims.iter().any(|own| other.claims.iter().any(|claim| claim.uid == own.uid));
        (keeps_company(spec) && by_host(required_pod_affinity(spec)).all(|term| self.means(term, other)))
            || (self.pod.shares_devices && shares())
    }

    pub fn may_need_company(&self) -> bool {
        self.pod.shares_devices || keeps_company(&self.pod.shape.spec)
    }

    fn repels(&self, other: &Self) -> bool {
        by_host(required_pod_anti_affinity(&self.pod.shape.spec)).any(|term| self.means(term, other))
    }

    fn counts_in(&self, spread: &TopologySpreadConstraint, other: &Self) -> bool {
        let is_alike =
            |key: &String| self.pod.labels().get(key).is_none_or(|own| other.pod.labels().get(key) == Some(own));
        self.is_beside(other)
            && other.is_selected(spread.label_selector.as_ref())
            && spread.match_label_keys.iter().flatten().all(is_alike)
    }
}

/// Gives the test that a scheduler will put each host to. `abroad` has the pod's constraints where the hosts are.
pub(super) fn rules<'a>(
    pod: Resident<'a>,
    abroad: &PodSpec,
    hosts: &[Host<'a>],
) -> impl Fn(&Host<'a>) -> bool + use<'a> {
    let home = &pod.pod.shape.spec;
    let count =
        move |spread, host: &Host<'a>| host.residents.iter().filter(|other| pod.counts_in(spread, other)).count();
    let most_on_a_host = |spread: &'a TopologySpreadConstraint| {
        let is_domain = |Host { node, .. }: &&Host| {
            let affinity = spread.node_affinity_policy.as_deref();
            let taints = spread.node_taints_policy.as_deref();
            (affinity == Some("Ignore") || selector::allows_node(abroad, &node.name, &node.labels))
                && (taints != Some("Honor")
                    || (node.schedulable
                        && node.lets_in(abroad.tolerations.as_deref().unwrap_or_default(), &pod.pod.shape.requests)))
        };
        let counts: Vec<_> = hosts.iter().filter(is_domain).map(|host| count(spread, host)).collect();
        let least = counts.iter().min().filter(|_| counts.len() as i32 >= spread.min_domains.unwrap_or(1));
        (spread, least.unwrap_or(&0) + spread.max_skew.max(1) as usize - usize::from(pod.counts_in(spread, &pod)))
    };
    let limits: Vec<_> =
        required_spread(home).filter(|spread| spread.topology_key == HOSTNAME).map(most_on_a_host).collect();
    let attracts = move |other: &Resident<'a>| pod.must_join(other);
    // The first pod of a group that keeps together may go anywhere. The caller checks that it is the first of all sites.
    let needs_company =
        pod.may_need_company() && (!attracts(&pod) || hosts.iter().flat_map(|host| &host.residents).any(attracts));
    move |host| {
        let has_rules = pod.pod.shape.has_hostname_rules || host.has_rules;
        !(has_rules && host.residents.iter().any(|other| pod.repels(other) || other.repels(&pod)))
            && (!needs_company || host.residents.iter().any(attracts))
            && limits.iter().all(|(spread, most)| count(spread, host) <= *most)
    }
}

/// Whether home's scheduler refuses the virtual node only because it has no hostname label, so that we must bind.
pub(super) fn needs_hostname(spec: &PodSpec) -> bool {
    keeps_company(spec) || required_spread(spec).any(|spread| spread.topology_key == HOSTNAME)
}

/// Whether the pod requires spread or affinity over a label that the virtual node lacks, such as a zone.
/// Rules by hostname are counted over the real nodes instead.
pub(super) fn lacks_topology(spec: &PodSpec, node: &NodeSummary) -> bool {
    let attracting = required_pod_affinity(spec).iter().map(|term| &term.topology_key);
    attracting
        .chain(required_spread(spec).map(|spread| &spread.topology_key))
        .any(|key| key != HOSTNAME && !node.labels.contains_key(key))
}

/// Whether we can check all that home's scheduler would. Rules about other topologies need a view of home's pods.
pub(super) fn can_bind(spec: &PodSpec, node: &NodeSummary) -> bool {
    let attracting = required_pod_affinity(spec);
    let repelling = required_pod_anti_affinity(spec);
    let repelling = repelling.iter().filter(|term| node.labels.contains_key(&term.topology_key));
    let keys = attracting.iter().chain(repelling).map(|term| &term.topology_key);
    spec.scheduler_name.as_deref().is_none_or(|scheduler| scheduler == "default-scheduler")
        && keys.chain(required_spread(spec).map(|spread| &spread.topology_key)).all(|key| key == HOSTNAME)
}
