//! A pod that is being placed, and what keeps one from it.

use std::sync::Arc;

use super::hosts;
use super::hosts::Resident;
use super::snapshot::{Access, NamespaceRules, Snapshot, VirtualNodeInfo};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{ForeignClusterSpec, Strategy};
use crate::k8s::object::Key;
use crate::model::claim::DataSite;
use crate::model::claim::location::{Location, Source};
use crate::model::node::partition::peer_in_name;
use crate::model::pod::info::{PodInfo, Shape};
use crate::storage::plan as storage;
use crate::ties::plan::Certainty;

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
    pub rules: &'a NamespaceRules,
    pub strategy: Strategy,
    pub purpose: Purpose,
    /// Each of its claims, and where its data is.
    pub data: Vec<(&'a str, &'a Location)>,
    resident: Resident<'a>,
    /// A pod that it must share a host with has a place already, so it is not the first of its kind.
    pub has_company: bool,
}

impl<'a> Candidate<'a> {
    pub fn without_claims(snapshot: &'a Snapshot, pod: &'a Arc<PodInfo>, purpose: Purpose) -> Self {
        let rules = snapshot.rules_for(pod);
        let strategy = if pod.places_itself || !rules.selects(pod) { Strategy::Manual } else { rules.spec().strategy };
        Self {
            snapshot,
            pod,
            shape: &pod.shape,
            rules,
            strategy,
            purpose,
            data: Vec::new(),
            resident: snapshot.resident(pod),
            has_company: false,
        }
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
        self.resident
    }

    pub fn access(&self) -> &'a [Access] {
        self.rules.access(self.snapshot)
    }

    /// Why no strategy sends the pod to any peer.
    pub fn tie(&self) -> Option<Cause> {
        let stays = |why: &str| Cause::new(Reason::StaysHome, why);
        let Shape { obstacles, tie, .. } = self.shape;
        let is_let_in = || self.snapshot.peers.iter().any(|peer| obstacles.on(&peer.resource.spec).is_none());
        let obstacle = obstacles.on(&ForeignClusterSpec::default()).filter(|_| !is_let_in());
        let held = self
            .data
            .iter()
            .find(|(_, data)| data.site == DataSite::Home && !data.is_portable())
            .map(|(claim, _)| storage::only_at_home(claim));
        if let Some(obstacle) = obstacle {
            return Some(stays(&obstacle.message));
        }
        let tie = tie.clone().filter(|_| self.strategy != Strategy::Manual);
        tie.or_else(|| held.map(|cause| stays(&cause.message)))
            .or_else(|| self.device_tie().map(|why| stays(&format!("This pod cannot run on a peer: {why}."))))
            .or_else(|| self.tie_on_every_peer())
    }

    /// The first peer's tie, if each peer that the namespace uses has one.
    fn tie_on_every_peer(&self) -> Option<Cause> {
        let mut first = None;
        for (index, access) in self.access().iter().enumerate() {
            if !matches!(access, Access::Unselected(_)) {
                let tie = self.snapshot.tie(self.pod, index).filter(|tie| tie.certainty != Certainty::Pending)?;
                first = first.or(Some((index, tie)));
            }
        }
        first.map(|(index, tie)| tie.cause(self.snapshot.peers[index].name()))
    }

    /// Whether any of the pod's resource claims has yet to be made.
    pub fn lacks_device_claims(&self) -> bool {
        self.pod.has_device_claims() && self.resident.claims.is_empty()
    }

    fn device_tie(&self) -> Option<String> {
        let missing = || {
            "a claim in spec.resourceClaims does not exist, or this cluster does not serve resource.k8s.io/v1"
                .to_owned()
        };
        self.lacks_device_claims().then(missing).or_else(|| {
            self.resident.claims.iter().find_map(|claim| {
                let why = claim
                    .wants_admin_access
                    .then_some("asks for adminAccess")
                    .or(claim.is_allocated().then_some("has devices at home"))?;
                Some(format!("resourceClaim {} {why}", claim.name))
            })
        })
    }

    /// Such a pod can run on only one peer, whose own scheduler enforces its rules.
    pub fn has_data_abroad(&self) -> bool {
        self.data.iter().any(|(_, data)| matches!(data.site, DataSite::Peer(_)) && !data.is_portable())
    }

    /// Whether an offer would not do, since home's scheduler cannot bind the pod to this node.
    pub fn needs_our_binding(&self, node: &VirtualNodeInfo) -> bool {
        let spec = &self.shape.spec;
        let peer = peer_in_name(&node.spec.name).unwrap_or_default();
        self.pod.has_device_claims()
            || self.data.iter().any(|(_, data)| matches!(data.on(peer), Some(Source::SameData(_) | Source::Cache)))
            || (self.shape.has_hostname_rules && !node.is_host && hosts::needs_hostname(spec))
            || (self.has_data_abroad() && hosts::lacks_topology(spec, &node.summary))
    }
}
