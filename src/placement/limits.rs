//! Keeps a bound pod from starting on a peer while it would exceed its NamespaceOffloading's limits there.
//!
//! Placement already keeps within the limits. This check also covers pods that reach a virtual node without an offer.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;

use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::cluster::{BoundPods, ForeignObjects, Home};
use crate::k8s::resources::{Shortfall, format_quantity};
use crate::k8s::ttl_set::TtlSet;
use crate::model::pod::record::was_started;
use crate::model::usage::{self, NamespaceUsage, ineffective_limit};
use crate::pods::dependency::{BoundPod, Pending, PodDependency, Ready, Unready};

pub struct Limits {
    home: Arc<Home>,
    home_pods: Arc<BoundPods>,
    foreign: Arc<ForeignObjects>,
    /// The UIDs of the pods that were let through, and whose foreign pods may not show yet.
    admitted: Mutex<TtlSet<Box<str>>>,
}

impl Limits {
    pub fn new(home: &Arc<Home>, home_pods: &Arc<BoundPods>, foreign: &Arc<ForeignObjects>) -> Self {
        let admitted = Mutex::new(TtlSet::new(Duration::from_mins(1)));
        Self { home: home.clone(), home_pods: home_pods.clone(), foreign: foreign.clone(), admitted }
    }

    /// Why the limits hold the pod back, if they do. Otherwise a new pod is noted as admitted. The `home` in the
    /// argument is the home pod.
    fn excess(&self, BoundPod { home, pod, binding, .. }: BoundPod) -> Option<Cause> {
        let namespace = &binding.owner.namespace;
        let peer = &binding.owner.peer;
        // A limit that was lowered stops no pod that has run.
        let offloading = self.home.offloading(namespace).filter(|_| !was_started(pod))?;
        if let Some(mistake) = ineffective_limit(&offloading.spec, peer, &|name| self.home.has_peer(name)) {
            return Some(mistake);
        }
        let mut left = usage::limits_on(&offloading.spec, peer)?;
        let mut used = NamespaceUsage::default();
        let admitted = self.admitted.lock();
        for (key, other) in self.home_pods.under(namespace, "") {
            let is_there = || admitted.has(other.uid()) || !self.foreign.pods_of(&key).is_empty();
            if other.uid() != home.uid() && is_there() {
                used.add(other.phase, &other.requests);
            }
        }
        usage::charge(&mut left, &used.requested);
        let Some(Shortfall { name, wanted, left }) = left.shortfall(&home.requests) else {
            admitted.note(home.uid().into());
            return None;
        };
        let wanted = format_quantity(name, wanted);
        let left = format_quantity(name, left.max(0));
        let fix = format!("It starts once others have ended, or the NamespaceOffloading's limits.{peer} is raised.");
        Some(Cause::new(
            Reason::LimitReached,
            format!("The pod wants {wanted} {name}, and the namespace's limits leave {left}. {fix}"),
        ))
    }
}

impl PodDependency for Limits {
    fn ensure<'a>(&'a self, bound: BoundPod<'a>) -> Pending<'a, Ready<'a>> {
        std::future::ready(
            self.excess(bound).map_or_else(|| Ok(Ready::default()), |why| Err(Unready::Waiting(Some(why)))),
        )
        .boxed()
    }
}
