//! What we keep of a foreign pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde_json::Value;

use super::Phase;
use super::compressed::CompressedPod;
use crate::api::keys;
use crate::k8s::object::{Detail, Projection, condition_of, items, name_of, text};

const SPEC_FIELDS: [&str; 6] = [
    "containers",
    "initContainers",
    "ephemeralContainers",
    "resources",
    "activeDeadlineSeconds",
    "terminationGracePeriodSeconds",
];
const CONTAINER_FIELDS: [&str; 3] = ["name", "image", "resources"];

#[derive(Clone, Debug)]
pub struct ForeignPod {
    /// With only the parts of the spec that can be edited.
    pub object: CompressedPod,
    pub name: Box<str>,
    pub phase: Phase,
    /// Behind our scheduling gate.
    pub gated: bool,
    pub node: Option<Box<str>>,
    pub owned: bool,
    pub own_grace: i64,
    pub deletion_grace: Option<i64>,
    /// The second at which its deletion was first asked for.
    pub asked_to_go: Option<i64>,
    /// Since when, and the scheduler's words.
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

    pub fn may_be_running(&self) -> bool {
        self.node.is_some() && !self.phase.is_final()
    }
}

/// What the names of a home pod's foreign pods start with; Kubernetes cuts a generated name's base at 58.
pub fn name_prefix(home_name: &str) -> &str {
    crate::k8s::names::cut(home_name, 57)
}

pub fn is_gated(spec: &Value) -> bool {
    items(&spec["schedulingGates"]).iter().any(|gate| gate["name"] == keys::HOLD_GATE)
}

impl Projection for ForeignPod {
    const DETAIL: Detail = Detail::Outline;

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

    fn project(mut pod: Value) -> Option<Self> {
        let (gated, node) = (is_gated(&pod["spec"]), pod["spec"]["nodeName"].as_str().map(Box::from));
        let spec = pod.get_mut("spec")?.as_object_mut()?;
        spec.retain(|field, _| SPEC_FIELDS.contains(&field.as_str()));
        for (_, containers) in spec.iter_mut().filter(|(field, _)| field.ends_with("ontainers")) {
            for container in containers.as_array_mut()? {
                container.as_object_mut()?.retain(|field, _| CONTAINER_FIELDS.contains(&field.as_str()));
            }
        }
        let refused = condition_of(&pod, "PodScheduled")
            .filter(|condition| condition["reason"] == "Unschedulable" && node.is_none());
        let deletion_grace = pod["metadata"]["deletionGracePeriodSeconds"].as_i64();
        let deadline = text(&pod["metadata"]["deletionTimestamp"]).parse::<Timestamp>().ok();
        Pod::deserialize(&pod).ok()?;
        Some(Self {
            object: CompressedPod::of(&pod),
            name: name_of(&pod).into(),
            phase: Phase::parse(text(&pod["status"]["phase"])),
            gated,
            node,
            owned: items(&pod["metadata"]["ownerReferences"]).iter().any(|owner| owner["controller"] == true),
            own_grace: pod["spec"]["terminationGracePeriodSeconds"].as_i64().unwrap_or(30),
            deletion_grace,
            asked_to_go: deadline.map(|deadline| deadline.as_second().saturating_sub(deletion_grace.unwrap_or(0))),
            unschedulable: refused.and_then(|refused| {
                Some(Box::new((
                    text(&refused["lastTransitionTime"]).parse().ok()?,
                    text(&refused["message"]).to_owned(),
                )))
            }),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::at;

    #[test]
    fn the_kubelets_delete_does_not_hide_when_a_pod_was_asked_to_go() {
        let deleted = |uid, deadline, grace| {
            let metadata = json!({"uid": uid, "deletionTimestamp": at(deadline), "deletionGracePeriodSeconds": grace});
            ForeignPod::project(json!({"metadata": metadata, "spec": {"containers": []}})).unwrap()
        };
        for (uid, asked) in [("same", 10), ("successor", 12)] {
            let mut last = deleted(uid, 12, 0);
            last.inherit(&deleted("same", 40, 30));
            assert_eq!(last.asked_to_go, Some(at(asked).as_second()));
        }
    }
}
