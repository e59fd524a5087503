//! Which namespaces use which peers, and what stands for one there.

pub mod lifecycle;
#[cfg(test)]
mod lifecycle_tests;
mod messages;
pub mod settings;
mod state;

use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::account::Terms;
use crate::api::condition::{Cause, ConditionStatus};
use crate::api::offloading::{PeerStatus, Reflection};
use crate::api::reason::Reason;
use crate::api::{ForeignCluster, NamespaceOffloading, Strategy, keys};
use crate::k8s::names::enumerate;
use crate::k8s::object::{MetaExt, StringMap, labelled, weight_of};
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::k8s::selector::selects;
use crate::ownership::plan::{Owner, PartialMetadata};

/// What a store keeps of a Namespace, at home or on a peer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NamespaceInfo {
    pub meta: PartialMetadata,
    pub labels: StringMap,
}

impl NamespaceInfo {
    pub fn of(metadata: &ObjectMeta) -> Self {
        Self { meta: PartialMetadata::of(metadata), labels: metadata.labels.clone().unwrap_or_default() }
    }
}

impl Projection for NamespaceInfo {
    const METADATA_ONLY: bool = true;

    fn read(namespace: &Raw) -> Result<Self, Unreadable> {
        Ok(Self::of(&namespace.metadata))
    }

    fn weight(&self) -> usize {
        self.meta.weight() + weight_of(&self.labels)
    }
}

/// Whether home lets a namespace use a peer. Nothing on the peer has any bearing on it.
#[derive(Clone, Debug, PartialEq)]
pub enum Eligibility {
    Granted(Offloaded),
    Refused(Cause),
    /// An object that decides it cannot be read.
    Unknown(Cause),
}

/// The settings of a namespace that may use a peer. A change in any of them wakes the peer's controllers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offloaded {
    /// The name that the spec asks for on the peer.
    pub foreign_name: String,
    pub reflection: Reflection,
    /// How many seconds the namespace's pods wait for a silent peer.
    pub outage_tolerance: Option<i64>,
}

/// `labels` are the namespace's, if its watch has brought it.
pub fn eligibility(
    offloading: &NamespaceOffloading,
    labels: Option<&StringMap>,
    peer: &ForeignCluster,
    operator_namespace: &str,
) -> Eligibility {
    let Some(labels) = labels else {
        return Eligibility::Unknown(Cause::new(Reason::Pending, "Reading the namespace."));
    };
    if let Some(why) = refusal(offloading, labels, peer, operator_namespace) {
        return Eligibility::Refused(why);
    }
    let renamed = offloading.spec.foreign_names.get(peer.metadata.name());
    Eligibility::Granted(Offloaded {
        foreign_name: renamed.map_or(offloading.metadata.namespace(), String::as_str).to_owned(),
        reflection: offloading.spec.reflection,
        outage_tolerance: offloading.spec.outage_tolerance_seconds,
    })
}

pub fn not_offloaded(namespace: &str) -> Cause {
    Cause::new(
        Reason::NamespaceNotOffloaded,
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
    let namespace = offloading.metadata.namespace();
    let name = peer.metadata.name();
    let mut peer_labels = peer.metadata.labels.clone().unwrap_or_default();
    peer_labels.insert(keys::PEER.to_owned(), name.to_owned());
    if offloading.metadata.is_deleting() {
        Some(not_offloaded(namespace))
    } else if namespace == operator_namespace {
        Some(Cause::new(
            Reason::OperatorNamespace,
            "The operator's own namespace holds the peers' credentials and cannot be offloaded.",
        ))
    } else if peer.metadata.is_deleting() {
        Some(Cause::new(Reason::Unpeering, format!("ForeignCluster {name} is being deleted.")))
    } else if !selects(offloading.spec.peer_selector.as_ref(), &peer_labels) {
        Some(Cause::new(
            Reason::PeerNotSelected,
            format!("The peerSelector of namespace {namespace}'s NamespaceOffloading does not select {name}."),
        ))
    } else if !selects(peer.spec.namespace_selector.as_ref(), labels) {
        Some(Cause::new(
            Reason::NamespaceNotAllowed,
            format!("The namespaceSelector of ForeignCluster {name} does not select namespace {namespace}."),
        ))
    } else {
        None
    }
}

/// The Namespace that we create on a peer.
pub fn foreign_namespace(owner: &Owner, terms: Option<&Terms>) -> Namespace {
    let mut labels = owner.labels();
    if let Some(terms) = terms {
        labels.extend(terms.namespace_labels());
    }
    Namespace { metadata: labelled(&owner.foreign_namespace, labels), ..Namespace::default() }
}

/// The label that sends a namespace's pods through our webhook.
pub fn placement_label(offloading: &NamespaceOffloading) -> Option<&'static str> {
    if offloading.metadata.is_deleting() {
        return None;
    }
    match offloading.spec.strategy {
        Strategy::Anywhere => Some("Anywhere"),
        Strategy::Remote => Some("Remote"),
        Strategy::Overflow => Some("Overflow"),
        Strategy::Manual => None,
    }
}

/// `selected` names the peers that the namespace may use; `refusals` says why not the others.
pub fn readiness(selected: &[&str], refusals: &[Cause], peer_statuses: &[PeerStatus]) -> ConditionStatus {
    let settled: Vec<_> = peer_statuses.iter().filter(|entry| entry.reason != Reason::Pending).collect();
    let not_ready = settled.iter().filter(|entry| !entry.ready);
    let problems: Vec<_> = not_ready.map(|entry| format!("{}: {}", entry.name, entry.message)).collect();
    if !problems.is_empty() {
        return Err(Cause::new(Reason::PeerNotReady, problems.join(" ")));
    }
    if selected.is_empty() {
        return Err(no_peer(refusals));
    }
    let is_pending = |peer: &str| settled.iter().all(|entry| entry.name != peer);
    let pending: Vec<_> = selected.iter().filter(|peer| is_pending(peer)).collect();
    if !pending.is_empty() {
        return Err(Cause::new(Reason::Pending, format!("Waiting for {}.", enumerate(pending))));
    }
    Ok(Cause::new(Reason::Offloaded, format!("Set up on {}.", enumerate(selected))))
}

fn no_peer(refusals: &[Cause]) -> Cause {
    if refusals.is_empty() {
        let message = "There is no ForeignCluster. Add one: spillway peer NAME --peer-context CONTEXT";
        return Cause::new(Reason::NoPeer, message);
    }
    let first_few: Vec<_> = refusals.iter().take(3).map(|refusal| refusal.message.as_str()).collect();
    Cause::new(Reason::NoPeer, first_few.join(" "))
}

/// The API server gives every namespace this label.
pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// Gives the names on a peer of the namespaces that home has recorded there, and whose labels at home pass a test.
pub type Namespaces<'a> = &'a dyn Fn(&dyn Fn(&StringMap) -> bool) -> Vec<String>;

/// What the owner of a namespace with another name on the peer should know.
pub fn renaming(owner: &Owner) -> Option<Cause> {
    let Owner { peer, namespace, foreign_namespace: name, .. } = owner;
    let message = format!(
        "On {peer} this namespace is named {name}. DNS names with {namespace} in them work there only for the Services with a cluster IP that exist when a pod starts. Elsewhere use plain SERVICE, or SERVICE.{name}."
    );
    (name != namespace).then(|| Cause::new(Reason::NamespaceRenamed, message))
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
                refusal(&offloading, &typed("{team: a}"), &peer, "spillway-system").map(|found| found.reason.name()),
                reason
            );
            assert_eq!(
                refusal(&offloading, &typed("{team: a}"), &peer, "shop").unwrap().reason,
                Reason::OperatorNamespace
            );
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
            assert_eq!(found.reason.name(), reason);
        }
    }
}
