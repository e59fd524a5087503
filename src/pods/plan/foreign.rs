//! What we keep of a foreign pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec, PodStatus};

use super::Phase;
use super::compressed::CompressedPod;
use crate::api::keys;
use crate::k8s::object::MetaExt;
use crate::k8s::outline::PodOutline;
use crate::k8s::raw::{Projection, Raw, Unreadable};

#[derive(Clone, Debug)]
pub struct ForeignPod {
    /// With only the parts of the spec that can be edited.
    pub object: CompressedPod,
    pub name: Box<str>,
    pub phase: Phase,
    /// Behind our scheduling gate.
    pub gated: bool,
    /// Behind only the gates of others, such as the peer's queue.
    pub is_queued: bool,
    pub node: Option<Box<str>>,
    pub owned: bool,
    /// Its kubelet has rejected or evicted it for a fault of its own, which a replacement would have too.
    pub is_at_fault: bool,
    pub has_deadline: bool,
    pub own_grace: i64,
    pub deletion_grace: Option<i64>,
    /// The second at which its deletion was first asked for.
    pub asked_to_go: Option<i64>,
    /// Since when the peer's scheduler has found no node, and its message.
    pub unschedulable: Option<Box<(Timestamp, String)>>,
}

impl ForeignPod {
    pub fn uid(&self) -> &str {
        &self.object.meta.uid
    }

    pub fn source(&self) -> &str {
        self.object.meta.source()
    }

    pub fn home_name(&self) -> &str {
        self.object.meta.home_name().unwrap_or(&self.name)
    }

    pub fn is_deleting(&self) -> bool {
        self.object.meta.deleting
    }

    /// What a ReplicaSet counts as a replica.
    pub fn is_active(&self) -> bool {
        !self.is_deleting() && !self.phase.is_final()
    }

    /// A ReplicaSet's gated spare comes and goes without our doing.
    pub fn is_spare(&self) -> bool {
        self.gated && self.owned
    }

    pub fn may_be_running(&self) -> bool {
        self.node.is_some() && !self.phase.is_final()
    }
}

/// What the names of a home pod's foreign pods start with; Kubernetes cuts a generated name's base at 58.
pub fn name_prefix(home_name: &str) -> &str {
    crate::k8s::names::cut(home_name, 57)
}

pub fn is_gated(spec: &PodSpec) -> bool {
    spec.scheduling_gates.iter().flatten().any(|gate| gate.name == keys::HOLD_GATE)
}

/// The starts of the reasons for which a kubelet fails a pod that could run on another node.
const NODE_FAULTS: [&str; 9] = [
    "Node",
    "OutOf",
    "InvalidNodeInfo",
    "Preempting",
    "Shutdown",
    "TaintToleration",
    "Terminated",
    "UnexpectedAdmissionError",
    "VolumeAttachmentLimitExceeded",
];

fn is_at_fault(pod: &Pod) -> bool {
    // A pod that is evicted for its own overrun storage, and exits cleanly, ends so with no reason.
    if Phase::of(pod) == Phase::Succeeded {
        return !pod.metadata.is_deleting() && !super::holds(pod, "DisruptionTarget");
    }
    let Some(PodStatus { reason: Some(reason), message, .. }) = &pod.status else { return false };
    // A node under pressure rejects with the reason that it also gives for a pod's overrun storage.
    let is_pressure = reason == "Evicted" && message.as_ref().is_some_and(|text| text.starts_with("Pod was rejected"));
    Phase::of(pod) == Phase::Failed
        && !is_pressure
        && !super::holds(pod, "DisruptionTarget")
        && !NODE_FAULTS.iter().any(|fault| reason.starts_with(fault))
}

impl Projection for ForeignPod {
    fn weight(&self) -> usize {
        self.object.size()
            + self.node.as_deref().map_or(0, str::len)
            + self.unschedulable.as_ref().map_or(0, |refusal| refusal.1.len())
    }

    /// The kubelet's own delete, once the pod has stopped, moves the deletion's time to after the stop.
    fn inherit(&mut self, earlier: &Self) {
        if self.uid() == earlier.uid() && self.is_deleting() {
            self.asked_to_go = earlier.asked_to_go.or(self.asked_to_go);
        }
    }

    fn read(object: &Raw) -> Result<Self, Unreadable> {
        let (outline, status): (PodOutline, PodStatus) = object.spec_and_status()?;
        let (mut spec, metadata) = (PodSpec::from(outline), &object.metadata);
        let (gated, node) = (is_gated(&spec), spec.node_name.take().map(Box::from));
        let (own_grace, deletion_grace) =
            (spec.termination_grace_period_seconds, metadata.deletion_grace_period_seconds);
        let is_queued = !gated && spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty());
        let has_deadline = spec.active_deadline_seconds.is_some();
        let pod = Pod { metadata: metadata.clone(), spec: Some(spec), status: Some(status) };
        let refused = super::condition(&pod, "PodScheduled")
            .filter(|found| found.reason.as_deref() == Some("Unschedulable") && node.is_none());
        let since = refused.and_then(|refused| {
            Some((refused.last_transition_time.as_ref()?.0, refused.message.clone().unwrap_or_default()))
        });
        let deadline = metadata.deletion_timestamp.as_ref().map(|deadline| deadline.0.as_second());
        Ok(Self {
            object: CompressedPod::of(&pod),
            name: metadata.name().into(),
            phase: Phase::of(&pod),
            gated,
            is_queued,
            node,
            owned: metadata.controller().is_some(),
            is_at_fault: is_at_fault(&pod),
            has_deadline,
            own_grace: own_grace.unwrap_or(30),
            deletion_grace,
            asked_to_go: deadline.map(|deadline| deadline.saturating_sub(deletion_grace.unwrap_or(0))),
            unschedulable: since.map(Box::new),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, project, raw};

    #[test]
    fn the_bulk_of_the_spec_is_not_kept() {
        let spec =
            "{nodeName: node, volumes: [{name: bulk}], containers: [{name: main, image: app, env: [{name: bulk}]}]}";
        let pod = ForeignPod::read(&raw(&format!("spec: {spec}"))).unwrap();
        assert!(pod.node.is_some() && pod.object.mentions(r#""image":"app""#) && !pod.object.mentions("bulk"));
    }

    #[test]
    fn the_kubelets_delete_does_not_hide_when_a_pod_was_asked_to_go() {
        let deleted = |uid, deadline, grace| {
            let metadata = json!({"uid": uid, "deletionTimestamp": at(deadline), "deletionGracePeriodSeconds": grace});
            project::<ForeignPod>(&json!({"metadata": metadata, "spec": {"containers": []}}))
        };
        for (uid, asked) in [("same", 10), ("successor", 12)] {
            let mut last = deleted(uid, 12, 0);
            last.inherit(&deleted("same", 40, 30));
            assert_eq!(last.asked_to_go, Some(at(asked).as_second()));
        }
    }

    use crate::fixtures::home_pod;

    #[test]
    fn only_a_fault_that_would_follow_the_pod_is_its_own() {
        for (status, is_own) in [
            ("reason: PodOSNotSupported", true),
            ("reason: SysctlForbidden", true),
            ("reason: Evicted, message: Usage of EmptyDir volume exceeds the limit", true),
            ("reason: Evicted, conditions: [{type: DisruptionTarget, status: 'True'}]", false),
            ("reason: Evicted, message: 'Pod was rejected: The node had condition: [DiskPressure]'", false),
            ("reason: OutOfcpu", false),
            ("reason: NodeAffinity", false),
            ("reason: UnexpectedAdmissionError", false),
            ("message: stopped", false),
        ] {
            let pod: ForeignPod = project(&home_pod(&format!("status: {{phase: Failed, {status}}}")));
            assert_eq!(pod.is_at_fault, is_own, "{status}");
        }
        assert!(
            project::<ForeignPod>(&home_pod("status: {phase: Succeeded}")).is_at_fault,
            "a clean exit after an eviction"
        );
    }
}
