//! What a namespace uses on one peer, and what its limits leave.

use std::collections::BTreeMap;

use crate::api::offloading::OffloadingSpec;
use crate::k8s::resources::Resources;
use crate::pods::plan::Phase;

/// The sums of the requests of one namespace's pods.
#[derive(Default)]
pub struct NamespaceUsage {
    /// Of the pods that have not finished. This is what limits apply to.
    pub requested: Resources,
    pub running: Resources,
}

impl NamespaceUsage {
    pub fn add(&mut self, phase: Phase, requests: &Resources) {
        if !phase.is_final() {
            self.requested.add(requests);
        }
        if phase == Phase::Running {
            self.running.add(requests);
        }
    }
}

#[derive(Default)]
pub struct UsageByNamespace(pub BTreeMap<String, NamespaceUsage>);

impl UsageByNamespace {
    pub fn add(&mut self, namespace: &str, phase: Phase, requests: &Resources) {
        if let Some(usage) = self.0.get_mut(namespace) {
            usage.add(phase, requests);
        } else {
            self.0.entry(namespace.to_owned()).or_default().add(phase, requests);
        }
    }
}

/// `None` if the namespace has no limits on this peer.
pub fn limits_on(offloading: &OffloadingSpec, peer: &str) -> Option<Resources> {
    offloading.limits.get(peer).map(|limits| Resources::parse([limits]))
}

/// Takes the requests from what is left of the limits. A resource without a limit is not counted.
pub fn charge(left: &mut Resources, requests: &Resources) {
    left.adjust_named(requests, -1);
}
