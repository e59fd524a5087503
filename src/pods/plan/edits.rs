//! Changes to a home pod that must reach its running foreign pod.
//!
//! Images and resources are compared with what we last sent, not with what the pod has:
//! the peer's admission may have changed those, and we do not fight it.
//!
//! An *edit* is one patch of the foreign pod. *Live* is that pod as it is, and *wanted* is that pod as the home pod now
//! calls for it, its *translation*. A `NamespacePair` names a home namespace and its foreign namespace, and gives the
//! labels that mark our objects there.

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::spec::Translated;
use crate::api::condition::status_text;
use crate::api::keys;
use crate::k8s::names;
use crate::k8s::object::{MetaExt, StringMap, non_empty, string_map};
use crate::k8s::patch::{contains, merge_patch};
use crate::model::pod::foreign::ForeignPod;
use crate::model::pod::{containers, holds};
use crate::ownership;
use crate::ownership::plan::NamespacePair;

/// What we last sent of a foreign pod's images and resources, which an annotation of that pod records.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sent {
    /// The image of each container.
    images: StringMap,
    /// A digest of the resources of the pod and of its containers.
    resources: String,
}

impl Sent {
    pub fn of(spec: &PodSpec) -> Self {
        let images =
            containers(spec).map(|container| (container.name.clone(), container.image.clone().unwrap_or_default()));
        let of_containers: Vec<_> = containers(spec).map(|container| &container.resources).collect();
        Self { images: images.collect(), resources: names::digest(&json!([spec.resources, of_containers])) }
    }

    pub fn has_size_of(&self, spec: &PodSpec) -> bool {
        self.resources == Self::of(spec).resources
    }

    pub fn read(pod: &Pod) -> Self {
        serde_json::from_str(pod.metadata.annotation(keys::SENT).unwrap_or_default()).unwrap_or_default()
    }
}

/// A strategic merge patch.
#[derive(Debug, PartialEq)]
pub struct Edit {
    pub subresource: Option<&'static str>,
    pub patch: Value,
}

/// The patch that takes our scheduling gate off a foreign pod.
pub fn ungate(uid: &str) -> Value {
    json!({"metadata": {"uid": uid}, "spec": {"schedulingGates": [{"name": keys::FOREIGN_POD_GATE, "$patch": "delete"}]}})
}

/// The patch by which a ReplicaSet adopts a foreign pod. It is the one that the peer's controller sends, so whichever
/// comes second changes nothing.
pub fn adopt(uid: &str, replica_set: OwnerReference) -> Value {
    let owner = OwnerReference { controller: Some(true), block_owner_deletion: Some(true), ..replica_set };
    json!({"metadata": {"uid": uid, "ownerReferences": [owner]}})
}

/// The patch that makes the kubelet end a foreign pod, by a deadline that has passed. Unlike a deletion, it keeps the
/// logs.
pub fn expire(uid: &str) -> Value {
    json!({"metadata": {"uid": uid}, "spec": {"activeDeadlineSeconds": 1}})
}

/// The patch that puts our labels and annotations back on a foreign pod or its ReplicaSet.
pub fn relabel(pair: &NamespacePair, home: &Pod, uid: &str) -> Value {
    let annotations = string_map([(keys::HOME_NAME, home.metadata.name())]);
    let ours = pair.metadata("", home.metadata.uid(), StringMap::new(), annotations);
    json!({"metadata": {"uid": uid, "labels": ours.labels, "annotations": ours.annotations}})
}

/// The patches that make the foreign pod what is wanted, in the order in which they are sent.
pub fn edits(home: &Pod, foreign: &Pod, wanted: &Translated) -> Vec<Edit> {
    let mut edits = Vec::new();
    let Some(live_spec) = &foreign.spec else { return edits };
    let Some(wanted_spec) = &wanted.pod.spec else { return edits };
    let specs = Specs { live: live_spec, wanted: wanted_spec };
    let has_new_size = Sent::read(foreign).resources != Sent::read(&wanted.pod).resources;
    let resize = if has_new_size { resize_patch(specs) } else { None };
    let mut add = |subresource, patch: Option<Value>| {
        if let Some(mut patch) = patch {
            patch["metadata"]["uid"] = foreign.metadata.uid().into();
            edits.push(Edit { subresource, patch });
        }
    };
    // The main patch comes first: it carries the downward API values that a new container reads.
    add(None, main_patch(foreign, &wanted.pod, specs, resize.is_some()));
    add(Some("status"), readiness_gates_patch(home, foreign));
    add(Some("ephemeralcontainers"), ephemeral_containers_patch(home, live_spec, wanted));
    add(Some("resize"), resize);
    edits
}

/// A foreign pod's spec as it is, and as it should be.
#[derive(Clone, Copy)]
struct Specs<'a> {
    live: &'a PodSpec,
    wanted: &'a PodSpec,
}

/// A patch with what `change` gives for each pair of a live and a wanted container. It is null if that is nothing.
fn container_patch(specs: Specs, change: impl Fn(&Container, &Container) -> Option<Value>) -> Value {
    let mut patch = Value::Null;
    let mut add = |field: &str, live: &[Container], wanted: &[Container]| {
        let changes = wanted.iter().filter_map(|wanted| {
            let live = live.iter().find(|live| live.name == wanted.name)?;
            change(live, wanted)
        });
        if let Some(changes) = non_empty(changes.collect()) {
            patch["spec"][field] = changes.into();
        }
    };
    let live_init = specs.live.init_containers.as_deref().unwrap_or_default();
    let wanted_init = specs.wanted.init_containers.as_deref().unwrap_or_default();
    add("initContainers", live_init, wanted_init);
    add("containers", &specs.live.containers, &specs.wanted.containers);
    patch
}

fn resize_patch(specs: Specs) -> Option<Value> {
    let mut patch = container_patch(specs, |live, wanted| {
        let differs = !contains(&json!(live.resources), &json!(wanted.resources));
        differs.then(|| json!({"name": wanted.name, "resources": wanted.resources}))
    });
    if !contains(&json!(specs.live.resources), &json!(specs.wanted.resources)) {
        patch["spec"]["resources"] = json!(specs.wanted.resources);
    }
    patch.is_object().then_some(patch)
}

/// The patch of the images, labels, annotations and deadline.
fn main_patch(live: &Pod, wanted: &Pod, specs: Specs, is_resizing: bool) -> Option<Value> {
    let sent = Sent::read(live);
    let mut patch = container_patch(specs, |_, wanted| {
        let is_new = sent.images.get(&wanted.name) != wanted.image.as_ref();
        is_new.then(|| json!({"name": wanted.name, "image": wanted.image}))
    });
    // `without_keys` leaves out Kueue's labels and annotations.
    let mut merged = ownership::plan::overlay(&live.metadata, &super::queue::without_keys(&wanted.metadata));
    // The annotations of a held pod are not in its translation, so they are carried over from the live pod.
    for key in [keys::HELD_BY, keys::HELD_FOR] {
        if let Some(value) = live.metadata.annotation(key) {
            merged.annotate(key, value);
        }
    }
    // The new size counts as sent only once the peer has taken it.
    if is_resizing {
        merged.annotate(keys::SENT, json!(Sent { resources: sent.resources, ..Sent::read(wanted) }).to_string());
    }
    if merged != live.metadata {
        patch["metadata"] = merge_patch(&json!(live.metadata), &json!(merged)).unwrap_or_default();
    }
    if let Some(seconds) = specs.wanted.active_deadline_seconds
        && let Some(deadline) = super::hold::deadline_of(live, seconds)
        && specs.live.active_deadline_seconds.is_none_or(|live| deadline < live)
    {
        patch["spec"]["activeDeadlineSeconds"] = deadline.into();
    }
    patch.is_object().then_some(patch)
}

fn ephemeral_containers_patch(home: &Pod, live: &PodSpec, wanted: &Translated) -> Option<Value> {
    // An ephemeral container that has a status at home ran in an earlier foreign pod, and does not run again.
    let statuses = home.status.as_ref().and_then(|status| status.ephemeral_container_statuses.as_ref());
    let has_run = |name: &str| statuses.into_iter().flatten().any(|status| status.name == name);
    let exists = |name: &str| live.ephemeral_containers.iter().flatten().any(|live| live.name == name);
    let new = wanted.ephemeral.iter().filter(|container| !has_run(&container.name) && !exists(&container.name));
    let new = non_empty(new.collect())?;
    Some(json!({"spec": {"ephemeralContainers": new}}))
}

/// Whether the two pods disagree on a readiness gate. Nothing else that is edited depends on their conditions.
pub fn has_stale_readiness_gates(home: &Pod, foreign: &ForeignPod) -> bool {
    let has_gates = home.spec.as_ref().is_some_and(|spec| spec.readiness_gates.is_some());
    has_gates && readiness_gates_patch(home, &foreign.with_only_status()).is_some()
}

/// Readiness gates are decided at home, and the peer's Services must heed them too.
fn readiness_gates_patch(home: &Pod, foreign: &Pod) -> Option<Value> {
    let gates = home.spec.as_ref()?.readiness_gates.as_ref()?.iter().map(|gate| gate.condition_type.as_str());
    let stale = gates.filter(|gate| holds(home, gate) != holds(foreign, gate));
    let conditions = stale.map(|gate| json!({"type": gate, "status": status_text(holds(home, gate))}));
    let conditions = non_empty(conditions.collect())?;
    Some(json!({"status": {"conditions": conditions}}))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{home_pod, patched, yaml};
    use crate::pods::plan::spec::tests::translated;

    /// The edits that follow from a change at home, on a pod that the peer's admission has changed.
    fn after(change: &str) -> Vec<(Option<&'static str>, Value)> {
        let admitted = "{metadata: {uid: f, labels: {mesh: joined}}, spec: {containers: [{name: main, image: mirror/app, resources: {requests: {cpu: 1m}}}, {name: proxy}]}}";
        let foreign = serde_json::from_value(patched(json!(translated("{}", "").pod), &yaml(admitted))).unwrap();
        let home = serde_json::from_value(home_pod(change)).unwrap();
        edits(&home, &foreign, &translated(change, "")).into_iter().map(|edit| (edit.subresource, edit.patch)).collect()
    }

    #[test]
    fn the_peers_admission_starts_no_fight() {
        assert_eq!(after("{}"), []);
    }

    #[test]
    fn each_change_goes_where_the_api_takes_it() {
        for (change, subresource, expected) in [
            ("metadata: {labels: {tier: gold}}", None, "metadata: {labels: {tier: gold}}"),
            (
                "spec: {containers: [{name: main, image: next}]}",
                None,
                "spec: {containers: [{name: main, image: next}]}",
            ),
            ("spec: {restartPolicy: Never, activeDeadlineSeconds: 5}", None, "spec: {activeDeadlineSeconds: 5}"),
            (
                "spec: {containers: [{name: main, image: app, resources: {requests: {cpu: 2m}}}]}",
                Some("resize"),
                "spec: {containers: [{name: main, resources: {requests: {cpu: 2m}}}]}",
            ),
            (
                "spec: {ephemeralContainers: [{name: debug}]}",
                Some("ephemeralcontainers"),
                "spec: {ephemeralContainers: [{name: debug}]}",
            ),
            (
                "{spec: {readinessGates: [{conditionType: g}]}, status: {conditions: [{type: g, status: 'True'}]}}",
                Some("status"),
                "status: {conditions: [{type: g, status: 'True'}]}",
            ),
        ] {
            let edits = after(change);
            assert!(
                edits.len() == 1
                    && edits[0].0 == subresource
                    && contains(&edits[0].1, &yaml(expected))
                    && edits[0].1["metadata"]["uid"] == "f",
                "{change}: {edits:?}"
            );
        }
    }

    #[test]
    fn a_debug_container_does_not_run_again_in_a_replacement() {
        assert_eq!(
            after(
                "{spec: {ephemeralContainers: [{name: debug}]}, status: {ephemeralContainerStatuses: [{name: debug}]}}"
            ),
            []
        );
    }
}
