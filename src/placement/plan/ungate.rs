//! The patch that *ungates* a waiting pod at home: it takes our scheduling gate off, with or without an offer.
//!
//! The webhook puts the gate on a new pod, so that home's scheduler waits for placement's decision.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Toleration};
use serde_json::{Value, json};

use crate::api::keys;
use crate::k8s::object::non_empty;
use crate::k8s::selector;
use crate::model::node::partition;
use crate::model::pod::info::PodInfo;
use crate::model::pod::offer::{DELETION_COST, Offer};
use crate::model::pod::tolerations::{have_default_times, is_about_outages};

/// Takes our gate off a pod, and says where it may go.
#[derive(Clone, Debug, PartialEq)]
pub struct Ungate {
    pub pod: Arc<PodInfo>,
    /// The offer names a virtual node, or no node if placement chose home.
    pub offer: Option<Offer>,
    /// Keeps the pod off home's nodes.
    pub is_remote: bool,
    /// The pod chose the node by its own toleration.
    pub is_manual: bool,
    /// Home's scheduler cannot bind the pod, so we bind it at once. Where that scheduler can, we would only race it.
    pub is_bound_by_us: bool,
    /// Keeps the pod off these peers, although it tolerates their taint.
    pub avoided_peers: Vec<String>,
    /// The pod's `pod-deletion-cost`, by which a Deployment that scales down empties the node of lowest priority first.
    pub deletion_cost: Option<i32>,
    /// The patch may set the tolerations with which the pod waits out any outage of its peer. That saves the pods'
    /// controller a write, and is right unless the namespace states a time.
    pub may_outlast_outages: bool,
}

impl Ungate {
    /// Leaves the pod to home's scheduler, and withdraws any reservation.
    pub fn plain(pod: &Arc<PodInfo>) -> Self {
        Self {
            pod: pod.clone(),
            offer: None,
            is_remote: false,
            is_manual: false,
            is_bound_by_us: false,
            avoided_peers: Vec::new(),
            deletion_cost: None,
            may_outlast_outages: false,
        }
    }

    /// A merge patch, which fails if the pod has changed since the decision.
    pub fn patch(&self) -> Value {
        let Self { pod, offer, .. } = self;
        let mut patch = json!({"metadata": {"resourceVersion": pod.version.to_string()}});
        if pod.is_gated() {
            patch["spec"] = self.narrowing();
            patch["spec"]["schedulingGates"] =
                json!(non_empty(pod.other_gates().map(|name| json!({"name": name})).collect()));
        }
        if let Some(cost) = self.deletion_cost {
            patch["metadata"]["annotations"][DELETION_COST] = cost.to_string().into();
        }
        let Some(offer) = offer else {
            if pod.reservation().is_some() {
                patch["metadata"]["annotations"][keys::OFFER] = Value::Null;
            }
            return patch;
        };
        patch["metadata"]["annotations"][keys::OFFER] = json!(offer).to_string().into();
        let tolerations = self.tolerations(offer);
        if tolerations != self.own_tolerations() {
            patch["spec"]["tolerations"] = json!(tolerations);
        }
        if self.outlasts_outages() {
            patch["metadata"]["annotations"][keys::DEFAULT_TOLERATIONS] = "true".into();
        }
        patch
    }

    fn own_tolerations(&self) -> &[Toleration] {
        self.pod.shape.spec.tolerations.as_deref().unwrap_or_default()
    }

    fn tolerations(&self, offer: &Offer) -> Vec<Toleration> {
        let mut tolerations = self.own_tolerations().to_vec();
        if self.outlasts_outages() {
            for toleration in tolerations.iter_mut().filter(|own| is_about_outages(own)) {
                toleration.toleration_seconds = None;
            }
        }
        if let Some(node) = offer.node.as_deref().filter(|_| !self.is_manual) {
            let added = Toleration {
                key: Some(keys::VIRTUAL_NODE.to_owned()),
                operator: Some("Equal".to_owned()),
                value: Some(node.to_owned()),
                effect: Some("NoSchedule".to_owned()),
                toleration_seconds: None,
            };
            if !tolerations.contains(&added) {
                tolerations.push(added);
            }
        }
        tolerations
    }

    /// Whether the patch takes Kubernetes' default time off the pod's tolerations. It does so only for a pod that it
    /// also keeps off home's nodes, and that is plainly no stateless replica.
    pub fn outlasts_outages(&self) -> bool {
        let pod = &self.pod;
        let goes_abroad = pod.is_gated() && (self.is_remote || self.pinned_peer().is_some());
        let is_no_replica = pod.shape.runs_once || pod.controller.is_none();
        self.may_outlast_outages && goes_abroad && is_no_replica && have_default_times(self.own_tolerations())
    }

    /// A group's member is *pinned* to its offer's site, so that the group stays together. So is a pod that we will
    /// bind, since until then home's scheduler could preempt for it.
    fn is_pinned(&self) -> bool {
        self.offer.as_ref().is_some_and(|offer| offer.group.is_some() || offer.bind)
    }

    fn pinned_peer(&self) -> Option<&str> {
        partition::peer_in_name(self.offer.as_ref()?.node.as_deref()?).filter(|_| self.is_pinned())
    }

    /// The selectors that keep the pod on its site. Kubernetes lets only a gated pod gain them.
    fn narrowing(&self) -> Value {
        let mut spec = json!({});
        if self.is_remote {
            spec["nodeSelector"][keys::VIRTUAL_NODE] = "true".into();
        }
        if let Some(peer) = self.pinned_peer() {
            spec["nodeSelector"][keys::PEER] = peer.into();
        } else if self.is_pinned() && self.pod.shape.may_go_abroad() {
            // The offer is for home, but the pod tolerates a virtual node.
            spec["affinity"] = self.also_requiring(&selector::requirement(keys::VIRTUAL_NODE, "DoesNotExist", None));
        } else if !self.avoided_peers.is_empty() {
            let values = Some(self.avoided_peers.clone());
            let rule = NodeSelectorRequirement { values, ..selector::requirement(keys::PEER, "NotIn", None) };
            spec["affinity"] = self.also_requiring(&rule);
        }
        spec
    }

    /// The pod's node affinity, with one more requirement in each of its alternatives.
    fn also_requiring(&self, rule: &NodeSelectorRequirement) -> Value {
        let own = selector::required_terms(&self.pod.shape.spec).cloned();
        let mut node_selector_terms = own.unwrap_or_else(|| vec![NodeSelectorTerm::default()]);
        for term in &mut node_selector_terms {
            term.match_expressions.get_or_insert_default().push(rule.clone());
        }
        json!(selector::affinity(NodeSelector { node_selector_terms }))
    }
}

/// The merge patch that puts an offer on a pod, or takes it off. It fails if the pod has changed since the decision.
pub fn offer_patch(pod: &PodInfo, offer: Option<&Offer>) -> Value {
    let offer = offer.map(|offer| json!(offer).to_string());
    json!({"metadata": {"resourceVersion": pod.version.to_string(), "annotations": {keys::OFFER: offer}}})
}
