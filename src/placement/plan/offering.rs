//! Makes offers, sees them through to the binding, and keeps the deletion costs that go with them.
//!
//! A *deletion cost* is the `pod-deletion-cost` annotation. A ReplicaSet that scales down prefers the pods with the
//! lowest.
//!
//! An offer may `steer` the foreign pod, which then prefers the offer's host. An `untied` pod is taken back from the
//! peer if it later turns out that it would go wrong or leak something there. `is_full` says that this decision may
//! make no more changes.
//!
//! A *host* is a real node, or one that an autoscaler would add. A *candidate* is a pod for which a site is being
//! looked for.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::SignedDuration;

use super::candidate::Candidate;
use super::change::Change;
use super::decider::Decider;
use super::pod_view::PodView;
use super::site::Fit;
use super::snapshot::VirtualNodeInfo;
use super::ungate::Ungate;
use super::{Notice, Verdict};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::api::{Strategy, keys};
use crate::model::pod::info::PodInfo;
use crate::model::pod::offer::{Offer, PlacedGroup, TIMEOUT};

/// A pod that is still unbound this long after its offer is bound by us, if the offer allows that.
const BINDING_TIMEOUT: SignedDuration = SignedDuration::from_secs(2);
/// The deletion cost of a pod on a peer lies at least this far below that of one at home, at the default priority.
const COST_OF_HOME: i32 = 100;
/// Once there are prices, two priorities lie this far apart, so that the order by price fits between them.
const STEPS_PER_PRIORITY: i32 = 1000;

impl<'a> Decider<'a> {
    pub fn offer_for(
        &mut self,
        candidate: &Candidate<'a>,
        site: usize,
        fit: Fit,
        group: Option<&PlacedGroup>,
    ) -> Offer {
        let pod = candidate.pod;
        let at = self.snapshot.now;
        let room = &self.sites()[site].nodes[fit.node];
        // `shown` is the virtual node that stands for this room. Home's own nodes have none.
        let is_abroad = room.shown.is_some();
        let host = fit.host.map(|host| &room.hosts[host]).filter(|host| host.is_real());
        let is_manual = candidate.strategy == Strategy::Manual;
        let has_own_cost = pod.deletion_cost.is_some() && !pod.offer.as_ref().is_some_and(|old| old.owns_cost);
        let selects_peer = pod.shape.spec.node_selector.as_ref().is_some_and(|own| own.contains_key(keys::PEER));
        Offer {
            pod: pod.uid.clone(),
            at,
            node: room.shown.map(|node| node.spec.name.as_str().into()),
            host: host.map(|host| host.node.name.as_str().into()),
            steer: is_abroad && host.is_some() && (group.is_some() || room.hosts.iter().any(|host| host.has_devices)),
            bind: room.shown.is_some_and(|node| candidate.needs_our_binding(node)),
            owns_cost: is_abroad && !is_manual && !has_own_cost,
            untied: is_abroad && !is_manual,
            manual: is_manual,
            selects_peer: selects_peer && group.is_some(),
            group: group.cloned().map(Box::new),
            reservation: None,
        }
    }

    /// The change that lets the pod go where the offer says.
    pub fn ungate(&mut self, candidate: &Candidate<'a>, offer: Offer) -> Change {
        let Candidate { pod, strategy, snapshot, .. } = *candidate;
        self.tell(pod, &on_its_way(&offer));
        let node = offer.node.as_deref().and_then(|node| snapshot.virtual_node(node));
        // Under Anywhere the pod may yet stay home, so its cost is set once it is bound.
        let priced = node.filter(|_| offer.owns_cost && strategy != Strategy::Anywhere);
        let offloading = snapshot.rules_for(pod).offloading.as_ref();
        Change::Ungate(Box::new(Ungate {
            pod: pod.clone(),
            is_remote: node.is_some() && strategy == Strategy::Remote,
            is_manual: offer.manual,
            is_bound_by_us: offer.bind && node.is_some_and(|node| candidate.needs_our_binding(node)),
            avoided_peers: self.avoided_peers(pod),
            deletion_cost: priced.map(|node| self.deletion_cost(candidate.view(), node, strategy)),
            may_outlast_outages: offloading.is_some_and(|found| found.spec.outage_tolerance_seconds.is_none()),
            offer: Some(offer),
        }))
    }

    /// Looks after an unbound pod whose offer has not expired, and binds it if home's scheduler is late and
    /// `offer.bind` is set.
    pub fn await_binding(&mut self, pod: &Arc<PodInfo>, offer: &Offer) {
        let is_free = pod.gates.is_empty() && !self.snapshot.backing_off.contains(&pod.uid);
        if offer.bind && is_free && self.has_passed(offer.at, BINDING_TIMEOUT) {
            self.write(vec![Change::Bind(pod.clone())]);
        }
        // This call only asks for a decision when the offer expires, so that the next node is tried at once.
        self.has_passed(offer.at, TIMEOUT);
        self.decision.watches_room = true;
        self.tell(pod, &on_its_way(offer));
    }

    fn deletion_cost(&self, pod: PodView, node: &VirtualNodeInfo, strategy: Strategy) -> i32 {
        let nodes = || self.snapshot.peers.iter().flat_map(|peer| &peer.nodes);
        let home = if strategy == Strategy::Anywhere {
            0
        } else {
            COST_OF_HOME.max(nodes().map(|node| node.spec.priority).max().unwrap_or(0).saturating_add(1))
        };
        let by_priority = node.spec.priority.saturating_sub(home);
        if nodes().all(|node| node.spec.prices.is_empty()) {
            return by_priority;
        }
        let dearness = |node: &VirtualNodeInfo| {
            let quote = pod.quote(&node.spec.prices);
            (std::cmp::Reverse(quote.certainty()), quote.cost)
        };
        let own = dearness(node);
        let cheaper = nodes().filter(|other| other.spec.priority == node.spec.priority && dearness(other) < own);
        // Home is cheaper than all of them.
        let steps = (cheaper.count() as i32 + 1).min(STEPS_PER_PRIORITY - 1);
        by_priority.saturating_mul(STEPS_PER_PRIORITY).saturating_sub(steps)
    }

    /// Keeps the deletion costs that we set in step with priorities and prices, so that the virtual node of lowest
    /// priority empties first, and among equals the dearest.
    pub fn update_deletion_costs(&mut self) {
        let snapshot = self.snapshot;
        let mut costs = HashMap::new();
        for pod in snapshot.pods.iter().filter(|pod| pod.is_of_replica_set && !pod.is_deleting) {
            let Some(node) = pod.node.as_deref() else { continue };
            if !pod.offer.as_ref().is_some_and(|offer| offer.owns_cost) || snapshot.backing_off.contains(&pod.uid) {
                continue;
            }
            let cost = *costs.entry((node, &pod.key.namespace, Arc::as_ptr(&pod.shape))).or_insert_with(|| {
                let strategy = snapshot.rules_for(pod).offloading.as_ref()?.spec.strategy;
                Some(self.deletion_cost(PodView::new(snapshot, pod), snapshot.virtual_node(node)?, strategy))
            });
            if let Some(cost) = cost
                && cost != pod.deletion_cost.unwrap_or(0)
                && !self.is_full()
            {
                self.write(vec![Change::SetDeletionCost { pod: pod.clone(), cost }]);
            }
        }
    }
}

fn on_its_way(offer: &Offer) -> Arc<Verdict> {
    let place = offer.node.as_deref().unwrap_or("a node at home");
    let message = format!("Room is kept on {place}, and the pod is about to be bound.");
    Verdict::new(Cause::new(Reason::Offered, message), Notice::None)
}
