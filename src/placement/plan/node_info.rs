//! What is left on a virtual node, and on each real node behind it.

use k8s_openapi::api::core::v1::PodSpec;

use super::Candidate;
use super::hosts::{self, Host, Resident};
use crate::api::keys;
use crate::k8s::resources::Resources;
use crate::k8s::selector;
use crate::nodes::plan::partition::{NodeSummary, VirtualNodeSpec};
use crate::pods::plan::scheduling;

pub struct NodeInfo {
    pub spec: VirtualNodeSpec,
    /// The virtual node's labels, taints and state at home.
    pub summary: NodeSummary,
    /// Someone has given it a hostname label, so home's scheduler takes it for one host.
    pub is_host: bool,
    pub free: Resources,
    pub hosts: Vec<Host>,
}

impl NodeInfo {
    /// Among the real nodes that fit, the emptiest, which the peer's scheduler would choose too.
    pub(super) fn host_for(&self, Candidate { pod, spec, namespace, .. }: &Candidate) -> Option<usize> {
        // The nodes of other pools are not among `hosts`.
        let abroad = scheduling::abroad(spec, &self.spec, &self.summary.labels, &Vec::new, &[]);
        let newcomer = Resident::new(namespace, pod);
        let keeps_rules = hosts::rules(&newcomer, &abroad, spec, &self.hosts);
        let fits = |Host { node, free, .. }: &Host| {
            node.schedulable
                && free.covers(&pod.requests)
                && node.lets_in(abroad.tolerations.as_deref().unwrap_or_default(), &pod.requests)
                && selector::allows_node(&abroad, &node.name, &node.labels)
        };
        let mut fitting: Vec<_> = self.hosts.iter().enumerate().filter(|(_, host)| fits(host)).collect();
        fitting.sort_by_cached_key(|(_, Host { free, .. })| (free.get("cpu"), free.get("memory"), free.get("pods")));
        fitting.into_iter().rfind(|(_, host)| keeps_rules(host)).map(|(index, _)| index)
    }

    /// Counts a pod that is on its way to the peer.
    pub fn reserve(&mut self, candidate: &Candidate) {
        self.free.subtract(&candidate.pod.requests);
        if let Some(index) = self.host_for(candidate) {
            self.hosts[index].free.subtract(&candidate.pod.requests);
            self.hosts[index].residents.push(Resident::new(candidate.namespace, candidate.pod));
        }
    }

    /// Whether the pod tolerates the node already.
    pub fn is_offered(&self, spec: &PodSpec) -> bool {
        let mut ours = self.summary.taints.iter().filter(|taint| taint.key == keys::VIRTUAL_NODE);
        ours.all(|taint| selector::lets_in(taint, spec.tolerations.as_deref().unwrap_or_default()))
    }

    /// Whether an offer would not do, since home's scheduler cannot bind the pod here.
    pub fn needs_our_binding(&self, candidate: &Candidate) -> bool {
        (candidate.pod.has_host_rules && !self.is_host && hosts::needs_hostname(candidate.spec, &self.summary))
            || (candidate.has_data_abroad() && hosts::lacks_topology(candidate.spec, &self.summary))
    }

    /// Whether a pod is here that this one must share a host with.
    pub fn has_company_for(&self, Candidate { pod, spec, namespace, .. }: &Candidate) -> bool {
        let (newcomer, mut residents) =
            (Resident::new(namespace, pod), self.hosts.iter().flat_map(|host| &host.residents));
        hosts::keeps_company(spec) && residents.any(|other| newcomer.must_join(spec, other))
    }
}
