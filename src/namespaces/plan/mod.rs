//! Which namespaces use which peers, and what stands for one there.

pub mod lifecycle;
#[cfg(test)]
mod lifecycle_tests;

use serde_json::{Value, json};

use crate::account::Terms;
use crate::api::condition::{Cause, ConditionStatus};
use crate::api::offloading::{PeerStatus, REPLACED, Reflection};
use crate::api::{ForeignCluster, NamespaceOffloading, Strategy, StringMap, keys};
use crate::k8s::names::enumerate;
use crate::k8s::object::{Detail, PartialMetadata, Projection, string_map};
use crate::k8s::selector::selects;
use crate::ownership::plan::Owner;

/// The reason of a namespace that is being set up.
pub const PENDING: &str = "Pending";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Namespace {
    pub meta: PartialMetadata,
    pub labels: StringMap,
}

impl Namespace {
    pub fn of(namespace: &Value) -> Self {
        Self { meta: PartialMetadata::of(namespace), labels: string_map(&namespace["metadata"]["labels"]) }
    }
}

impl Projection for Namespace {
    const DETAIL: Detail = Detail::Metadata;

    fn weight(&self) -> usize {
        self.meta.weight() + crate::k8s::object::weight_of(&self.labels)
    }

    fn project(namespace: Value) -> Option<Self> {
        Some(Self::of(&namespace))
    }
}

/// Whether home lets a namespace use a peer. Nothing on the peer has any bearing on it.
#[derive(Clone, Debug, PartialEq)]
pub enum Admission {
    Granted(Offloaded),
    Refused(Cause),
    /// An object that decides it cannot be read.
    Unknown(Cause),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offloaded {
    /// The name that the spec asks for on the peer.
    pub foreign_name: String,
    pub reflection: Reflection,
    pub outage_tolerance: Option<i64>,
}

/// `labels` are the namespace's, if its watch has brought it.
pub fn admission(
    offloading: &NamespaceOffloading,
    labels: Option<&StringMap>,
    peer: &ForeignCluster,
    operator_namespace: &str,
) -> Admission {
    let Some(labels) = labels else { return Admission::Unknown(Cause::new(PENDING, "Reading the namespace.")) };
    let renamed = peer.metadata.name.as_ref().and_then(|peer| offloading.spec.foreign_names.get(peer));
    let granted = || {
        Admission::Granted(Offloaded {
            foreign_name: renamed.or(offloading.metadata.namespace.as_ref()).cloned().unwrap_or_default(),
            reflection: offloading.spec.reflection,
            outage_tolerance: offloading.spec.outage_tolerance_seconds,
        })
    };
    refusal(offloading, labels, peer, operator_namespace).map_or_else(granted, Admission::Refused)
}

pub fn not_offloaded(namespace: &str) -> Cause {
    Cause::new(
        "NamespaceNotOffloaded",
        format!(
            "Namespace {namespace} has no NamespaceOffloading, so nothing of it leaves this cluster. Run: spillway offload {namespace}"
        ),
    )
}

/// Why the namespace may not use the peer, if it may not.
pub fn refusal(
    offloading: &NamespaceOffloading,
    labels: &StringMap,
    peer: &ForeignCluster,
    operator_namespace: &str,
) -> Option<Cause> {
    let (namespace, name) = (
        offloading.metadata.namespace.as_deref().unwrap_or_default(),
        peer.metadata.name.as_deref().unwrap_or_default(),
    );
    let mut peer_labels = peer.metadata.labels.clone().unwrap_or_default();
    peer_labels.insert(keys::PEER.to_owned(), name.to_owned());
    if offloading.metadata.deletion_timestamp.is_some() {
        Some(not_offloaded(namespace))
    } else if namespace == operator_namespace {
        Some(Cause::new(
            "OperatorNamespace",
            "The operator's own namespace holds the peers' credentials and cannot be offloaded.",
        ))
    } else if peer.metadata.deletion_timestamp.is_some() {
        Some(Cause::new("Unpeering", format!("ForeignCluster {name} is being deleted.")))
    } else if !selects(offloading.spec.peer_selector.as_ref(), &peer_labels) {
        Some(Cause::new(
            "PeerNotSelected",
            format!("The peerSelector of namespace {namespace}'s NamespaceOffloading does not select {name}."),
        ))
    } else if !selects(peer.spec.namespace_selector.as_ref(), labels) {
        Some(Cause::new(
            "NamespaceNotAllowed",
            format!("The namespaceSelector of ForeignCluster {name} does not select namespace {namespace}."),
        ))
    } else {
        None
    }
}

pub fn foreign_namespace(owner: &Owner, terms: Option<&Terms>) -> Value {
    let mut labels = owner.labels();
    labels.extend(terms.map(Terms::namespace_labels).unwrap_or_default());
    json!({"metadata": {"name": owner.foreign_namespace, "labels": labels}})
}

/// The label that sends a namespace's pods through our webhook.
pub fn placement_label(offloading: &NamespaceOffloading) -> Option<&'static str> {
    match offloading.spec.strategy {
        _ if offloading.metadata.deletion_timestamp.is_some() => None,
        Strategy::Anywhere => Some("Anywhere"),
        Strategy::Remote => Some("Remote"),
        Strategy::Overflow | Strategy::Manual => None,
    }
}

/// `selected` names the peers that the namespace may use; `refusals` says why not the others.
pub fn readiness(selected: &[&str], refusals: &[Cause], peer_statuses: &[PeerStatus]) -> ConditionStatus {
    let settled = || peer_statuses.iter().filter(|peer_status| peer_status.reason != PENDING);
    let peer_status = |name: &str| settled().find(|peer_status| peer_status.name == name);
    let problems: Vec<_> = settled()
        .filter(|peer_status| !peer_status.ready)
        .map(|peer_status| format!("{}: {}", peer_status.name, peer_status.message))
        .collect();
    let pending: Vec<_> = selected.iter().filter(|name| peer_status(name).is_none()).collect();
    if !problems.is_empty() {
        Err(Cause::new("PeerNotReady", problems.join(" ")))
    } else if selected.is_empty() {
        let why = refusals.iter().map(|refusal| refusal.message.as_str()).take(3).collect::<Vec<_>>().join(" ");
        Err(Cause::new(
            "NoPeer",
            if why.is_empty() {
                "There is no ForeignCluster. Add one: spillway peer NAME --peer-context CONTEXT".to_owned()
            } else {
                why
            },
        ))
    } else if !pending.is_empty() {
        Err(Cause::new("Pending", format!("Waiting for {}.", enumerate(pending))))
    } else {
        Ok(Cause::new("Offloaded", format!("Set up on {}.", enumerate(selected))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;

    #[test]
    fn both_sides_must_agree() {
        for (offloading, peer, reason) in [
            ("", "", None),
            (
                "peerSelector: {matchLabels: {spillway.dev/peer: farm, gpu: 'yes'}}",
                "namespaceSelector: {matchLabels: {team: a}}",
                None,
            ),
            ("peerSelector: {matchLabels: {gpu: 'no'}}", "", Some("PeerNotSelected")),
            ("", "namespaceSelector: {matchLabels: {team: b}}", Some("NamespaceNotAllowed")),
        ] {
            let offloading = typed(&format!("{{metadata: {{namespace: shop}}, spec: {{{offloading}}}}}"));
            let peer = typed(&format!(
                "{{metadata: {{name: farm, labels: {{gpu: 'yes'}}}}, spec: {{kubeconfigSecretRef: {{name: s}}, {peer}}}}}"
            ));
            assert_eq!(
                refusal(&offloading, &typed("{team: a}"), &peer, "spillway-system").map(|found| found.reason),
                reason
            );
            assert_eq!(refusal(&offloading, &typed("{team: a}"), &peer, "shop").unwrap().reason, "OperatorNamespace");
        }
    }

    #[test]
    fn ready_means_ready_on_every_selected_peer() {
        let cases: [(&[&str], _, _); 4] = [
            (&[], "[]", "NoPeer"),
            (&["a", "b"], "[{name: a, ready: true, reason: x}]", "Pending"),
            (&["a"], "[{name: a, ready: false, reason: x}]", "PeerNotReady"),
            (&["a"], "[{name: a, ready: true, reason: x}]", "Offloaded"),
        ];
        for (selected, peer_statuses, reason) in cases {
            let (Ok(found) | Err(found)) = readiness(selected, &[], &typed::<Vec<_>>(peer_statuses));
            assert_eq!(found.reason, reason);
        }
    }
}
