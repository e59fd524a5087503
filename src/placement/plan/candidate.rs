//! A pod that is being placed, and what keeps one from it.

use std::sync::Arc;

use super::hosts::{self, Resident};
use super::pod_info::{PodInfo, Shape};
use super::snapshot::{Access, Snapshot, Tenant, VirtualNodeInfo};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{ForeignClusterSpec, Strategy};
use crate::k8s::object::Key;
use crate::storage::plan::{self as storage, Site};

/// Why a site is looked for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Single,
    Member,
    /// The pod runs, and its replacement might do better.
    Move,
}

#[derive(Clone)]
pub struct Candidate<'a> {
    pub snapshot: &'a Snapshot,
    pub pod: &'a Arc<PodInfo>,
    pub shape: &'a Shape,
    pub tenant: &'a Tenant,
    pub strategy: Strategy,
    pub purpose: Purpose,
    /// Each of its claims, and where its data is.
    pub data: Vec<(&'a str, &'a Site)>,
    /// A pod that it must share a host with has a place already, so it is not the first of its kind.
    pub has_company: bool,
}

impl<'a> Candidate<'a> {
    pub fn without_claims(snapshot: &'a Snapshot, pod: &'a Arc<PodInfo>, purpose: Purpose) -> Self {
        let tenant = snapshot.tenant(pod);
        let strategy =
            if pod.places_itself || !tenant.selects(pod) { Strategy::Manual } else { tenant.spec().strategy };
        Self { snapshot, pod, shape: &pod.shape, tenant, strategy, purpose, data: Vec::new(), has_company: false }
    }

    /// Until all of its claims exist, nobody can tell where a pod belongs.
    pub fn new(snapshot: &'a Snapshot, pod: &'a Arc<PodInfo>, purpose: Purpose) -> Result<Self, Cause> {
        let locate = |claim: &'a str| {
            let site = snapshot.claims.get(&Key::new(&pod.key.namespace, claim));
            site.map(|site| (claim, site)).ok_or_else(|| storage::missing(claim))
        };
        let data = pod.claims.iter().map(|claim| locate(claim)).collect::<Result<_, _>>()?;
        Ok(Self { data, ..Self::without_claims(snapshot, pod, purpose) })
    }

    pub fn resident(&self) -> Resident<'a> {
        Resident { namespace: &self.tenant.namespace, pod: self.pod }
    }

    pub fn access(&self) -> &'a [Access] {
        self.tenant.access(self.snapshot)
    }

    /// Why no strategy sends the pod to any peer.
    pub fn tie(&self) -> Option<Cause> {
        let stays = |why: &str| Cause::new(Reason::StaysHome, why);
        let Shape { obstacles, tie, .. } = self.shape;
        let is_let_in = || self.snapshot.peers.iter().any(|peer| obstacles.on(&peer.resource.spec).is_none());
        let obstacle = obstacles.on(&ForeignClusterSpec::default()).filter(|_| !is_let_in());
        let held =
            self.data.iter().find(|(_, site)| **site == Site::Home).map(|(claim, _)| storage::only_at_home(claim));
        let tie = tie.clone().filter(|_| self.strategy != Strategy::Manual);
        obstacle.or(tie).or(held).map(|cause| stays(&cause.message))
    }

    /// Such a pod can run on only one peer, whose own scheduler enforces its rules.
    pub fn has_data_abroad(&self) -> bool {
        self.data.iter().any(|(_, site)| matches!(site, Site::Peer(_)))
    }

    /// Whether an offer would not do, since home's scheduler cannot bind the pod to this node.
    pub fn needs_our_binding(&self, node: &VirtualNodeInfo) -> bool {
        let spec = &self.shape.spec;
        (self.shape.has_host_rules && !node.is_host && hosts::needs_hostname(spec, &node.summary))
            || (self.has_data_abroad() && hosts::lacks_topology(spec, &node.summary))
    }
}
