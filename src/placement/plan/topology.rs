//! Required pod affinity, anti-affinity, spread and host ports, counted over a site's real nodes.
//!
//! A *domain* is a set of hosts that have the same value for a topology key, such as one zone.
//!
//! A site's `nodes` are its virtual nodes, or one entry for all of home, and each has hosts. `shown` is the virtual
//! node itself, and `None` for home. A *promise* is a host that an autoscaler would add. Anti-affinity is *wide* if its
//! key is not the hostname.

use std::collections::{BTreeMap, HashMap, HashSet};

use k8s_openapi::api::core::v1::{PodAffinityTerm, TopologySpreadConstraint};

use super::node_info::{Admission, HostId, NodeInfo};
use super::pod_view::PodView;
use super::site::{PlacedPod, Site};
use super::snapshot::{PeerInfo, Sight, VirtualNodeInfo};
use crate::k8s::selector;
use crate::model::node::partition::NodeSummary;
use crate::model::node::{HOSTNAME, is_virtual_only};
use crate::model::pod::topology::required_spread;
use crate::pods::plan::scheduling::has_real_label;

fn real_nodes(peer: &PeerInfo) -> impl Iterator<Item = &NodeSummary> {
    let nodes = if let Sight::Read { nodes, .. } = &peer.sight { nodes.as_slice() } else { &[] };
    nodes.iter().map(AsRef::as_ref)
}

/// Whether only virtual nodes have this key. Home's scheduler counts a rule over it, and the peer's never sees it.
pub fn is_virtual_key(peer: &PeerInfo, node: &VirtualNodeInfo, key: &str) -> bool {
    key != HOSTNAME && is_virtual_only(key, &node.spec) && !has_real_label(&node.spec, real_nodes(peer), key)
}

/// Whether the virtual node has this label, and all its real nodes have the same value.
pub fn has_true_value(peer: &PeerInfo, node: &VirtualNodeInfo, key: &str) -> bool {
    let Some(value) = node.summary.labels.get(key) else { return false };
    if node.spec.selector.get(key) == Some(value) {
        return true;
    }
    let mut backing = real_nodes(peer).filter(|real| node.spec.draws_on(real)).peekable();
    backing.peek().is_some() && backing.all(|real| real.labels.get(key) == Some(value))
}

/// Where a host lies for one topology key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Domain<'a> {
    /// The key is the hostname.
    Host(HostId),
    Label(&'a str),
    /// An autoscaler has yet to add the host, which may get any value.
    Unknown,
    /// The host lacks the label.
    Missing,
}

impl Domain<'_> {
    fn is_known(self) -> bool {
        matches!(self, Self::Host(_) | Self::Label(_))
    }
}

impl<'a> Site<'a> {
    pub(super) fn domain(&self, id: HostId, key: &str) -> Domain<'a> {
        if key == HOSTNAME {
            return Domain::Host(id);
        }
        let host = self.host(id);
        if host.is_real() {
            return host.node.labels.get(key).map_or(Domain::Missing, |value| Domain::Label(value));
        }
        let selected = self.nodes[id.node].shown.and_then(|shown| shown.spec.selector.get(key));
        selected.map_or(Domain::Unknown, |value| Domain::Label(value))
    }

    /// Whether a rule over this key is about the real nodes behind the node with this index.
    pub(super) fn counts_key(&self, node: usize, key: &str) -> bool {
        match (self.peer, self.nodes[node].shown) {
            (Some(peer), Some(shown)) => !is_virtual_key(peer.info, shown, key),
            _ => true,
        }
    }

    /// Whether a placed pod keeps this one off the host, by anti-affinity or a host port.
    pub(super) fn conflicts(&self, pod: PodView, host: HostId, placed: &PlacedPod) -> bool {
        let Some(theirs) = placed.host else { return false };
        let shares_domain = |key: &str| {
            let domain = self.domain(host, key);
            domain.is_known() && domain == self.domain(theirs, key)
        };
        pod.repels(placed.pod, shares_domain) || (host == theirs && pod.shares_port_with(placed.pod))
    }
}

/// The rules between one pod and the pods on a site. They are counted once, and each host is then tested against them.
pub struct PodRules<'s, 'a> {
    site: &'s Site<'a>,
    pod: PodView<'a>,
    affinity: Vec<Affinity<'a>>,
    /// By topology key, the domains that anti-affinity closes. Terms by hostname are tested on each host instead.
    closed: BTreeMap<&'a str, HashSet<Domain<'a>>>,
    spread: Vec<Spread<'a>>,
    /// The hosts of the pods that use one of this pod's resource claims.
    claim_hosts: Vec<HostId>,
}

/// One term of a required affinity.
struct Affinity<'a> {
    key: &'a str,
    /// The domains that have a matching pod.
    domains: HashSet<Domain<'a>>,
    allows_any_domain: bool,
}

/// One required spread constraint.
struct Spread<'a> {
    key: &'a str,
    counts: HashMap<Domain<'a>, usize>,
    /// The most matching pods that a domain may have already.
    most: usize,
}

impl<'s, 'a> PodRules<'s, 'a> {
    /// Counts the rules for the hosts of the node with this index.
    pub fn new(site: &'s Site<'a>, node: usize, pod: PodView<'a>) -> Self {
        let spread = required_spread(&pod.info.shape.spec).filter(|spread| site.counts_key(node, &spread.topology_key));
        let spread: Vec<_> = spread.collect();
        let mut claim_hosts = Vec::new();
        if pod.info.shares_devices {
            let sharing = site.pods().iter().filter(|placed| pod.shares_claim_with(placed.pod));
            claim_hosts.extend(sharing.filter_map(|placed| placed.host));
        }
        Self {
            site,
            pod,
            affinity: count_affinity(site, node, pod),
            closed: closed_domains(site, pod),
            spread: spread.iter().map(|own| count_spread(site, node, pod, own, &spread)).collect(),
            claim_hosts,
        }
    }

    pub fn allow(&self, id: HostId) -> bool {
        let domain = |key: &str| self.site.domain(id, key);
        self.affinity.iter().all(|term| term.allows(domain(term.key)))
            && self.spread.iter().all(|spread| spread.allows(domain(spread.key)))
            && !self.closed.iter().any(|(key, closed)| closed.contains(&domain(key)))
            && (self.claim_hosts.is_empty() || self.claim_hosts.contains(&id))
            && !self.conflicts_on_host(id)
    }

    /// A topology key that the pod requires and that the host lacks.
    pub fn missing_key(&self, id: HostId) -> Option<&'a str> {
        let mut keys = self.affinity.iter().map(|term| term.key).chain(self.spread.iter().map(|spread| spread.key));
        keys.find(|key| self.site.domain(id, key) == Domain::Missing)
    }

    fn conflicts_on_host(&self, id: HostId) -> bool {
        let host = self.site.host(id);
        if !self.pod.info.shape.has_pod_rules && !host.has_anti_affinity() {
            return false;
        }
        host.pods().any(|other| self.pod.repels(other, |key| key == HOSTNAME) || self.pod.shares_port_with(other))
    }
}

impl Affinity<'_> {
    fn allows(&self, domain: Domain) -> bool {
        match domain {
            Domain::Missing => false,
            Domain::Unknown => self.allows_any_domain || !self.domains.is_empty(),
            known => self.allows_any_domain || self.domains.contains(&known),
        }
    }
}

impl Spread<'_> {
    fn allows(&self, domain: Domain) -> bool {
        domain != Domain::Missing && self.counts.get(&domain).is_none_or(|count| *count <= self.most)
    }
}

fn count_affinity<'a>(site: &Site<'a>, node: usize, pod: PodView<'a>) -> Vec<Affinity<'a>> {
    let terms: Vec<_> = pod.affinity().iter().filter(|term| site.counts_key(node, &term.topology_key)).collect();
    if terms.is_empty() {
        return Vec::new();
    }
    let matches = |other: PodView<'a>| terms.iter().all(|term| pod.term_selects(term, other));
    let hosts: Vec<_> =
        site.pods().iter().filter(|placed| matches(placed.pod)).filter_map(|placed| placed.host).collect();
    let count = |term: &&'a PodAffinityTerm| {
        let key = term.topology_key.as_str();
        let mut domains: HashSet<_> = hosts.iter().map(|host| site.domain(*host, key)).collect();
        domains.remove(&Domain::Missing);
        // The first of the pods with an affinity to each other may go anywhere. `NodeFilter` checks that no other site
        // has one.
        let is_first = domains.is_empty() && matches(pod);
        let is_undecided = domains.len() == 1 && domains.contains(&Domain::Unknown);
        Affinity { key, domains, allows_any_domain: is_first || is_undecided }
    };
    terms.iter().map(count).collect()
}

fn closed_domains<'a>(site: &Site<'a>, pod: PodView<'a>) -> BTreeMap<&'a str, HashSet<Domain<'a>>> {
    let mut closed = BTreeMap::<_, HashSet<_>>::new();
    let mut close = |term: &'a PodAffinityTerm, placed: &PlacedPod| {
        let key = term.topology_key.as_str();
        if let Some(domain) = placed.host.map(|host| site.domain(host, key)).filter(|domain| domain.is_known()) {
            closed.entry(key).or_default().insert(domain);
        }
    };
    for term in pod.wide_anti_affinity() {
        for placed in site.pods().iter().filter(|placed| pod.term_selects(term, placed.pod)) {
            close(term, placed);
        }
    }
    for placed in site.pods_with_wide_anti_affinity() {
        for term in placed.pod.wide_anti_affinity().filter(|term| placed.pod.term_selects(term, pod)) {
            close(term, placed);
        }
    }
    closed
}

/// As in kube-scheduler, a host counts only if it has the keys of `all` the pod's constraints.
fn count_spread<'a>(
    site: &Site<'a>,
    node: usize,
    pod: PodView<'a>,
    spread: &'a TopologySpreadConstraint,
    all: &[&TopologySpreadConstraint],
) -> Spread<'a> {
    let key = spread.topology_key.as_str();
    let honors_affinity = spread.node_affinity_policy.as_deref() != Some("Ignore");
    let honors_taints = spread.node_taints_policy.as_deref() == Some("Honor");
    let mut counts = HashMap::new();
    for (index, pool) in site.nodes.iter().enumerate() {
        if index != node && honors_affinity && !spreads_over_pools(pod, key, &site.nodes[node], pool) {
            continue;
        }
        let admission = Admission::new(pool, pod);
        for (position, host) in pool.hosts.iter().enumerate() {
            let id = HostId { node: index, host: position };
            let domain = site.domain(id, key);
            let is_counted = domain.is_known()
                && !host.is_unused_promise()
                && all.iter().all(|other| site.domain(id, &other.topology_key) != Domain::Missing)
                && (!honors_affinity || admission.selects(host.node))
                && (!honors_taints || admission.tolerates(host.node));
            if is_counted {
                *counts.entry(domain).or_default() +=
                    host.pods().filter(|other| pod.spread_counts(spread, *other)).count();
            }
        }
    }
    let has_enough_domains = counts.len() >= usize::try_from(spread.min_domains.unwrap_or(1)).unwrap_or(1);
    let least = if has_enough_domains { counts.values().copied().min().unwrap_or(0) } else { 0 };
    let max_skew = usize::try_from(spread.max_skew).unwrap_or(1).max(1);
    Spread { key, counts, most: least + max_skew - usize::from(pod.spread_counts(spread, pod)) }
}

/// Whether the hosts of the `other` pool count for the pod's spread. The peer's scheduler spreads a pod only within its
/// pool, so where pools are the domains, as with one for each zone, our choice of the pool must spread it.
fn spreads_over_pools(pod: PodView, key: &str, own: &NodeInfo, other: &NodeInfo) -> bool {
    let (Some(own), Some(other)) = (own.shown, other.shown) else { return false };
    own.summary.labels.contains_key(key)
        && other.summary.labels.contains_key(key)
        && selector::allows_node(&pod.info.shape.spec, &other.summary.name, &other.summary.labels)
}
