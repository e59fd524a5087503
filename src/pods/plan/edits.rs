//! Changes to a home pod that must reach its running foreign pod.
//!
//! Images and resources are compared with what we last sent, not with what the pod has:
//! the peer's admission may have changed those, and we do not fight it.

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::spec::Translated;
use crate::api::keys;
use crate::k8s::names;
use crate::k8s::object::{MetaExt, StringMap, non_empty, string_map};
use crate::k8s::patch::{contains, merge_patch};
use crate::ownership;
use crate::ownership::plan::Owner;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sent {
    images: StringMap,
    resources: String,
}

impl Sent {
    pub fn of(spec: &PodSpec) -> Self {
        let containers = || spec.init_containers.iter().flatten().chain(&spec.containers);
        Self {
            images: containers()
                .map(|container| (container.name.clone(), container.image.clone().unwrap_or_default()))
                .collect(),
            resources: names::digest(&json!([
                spec.resources,
                containers().map(|container| &container.resources).collect::<Vec<_>>()
            ])),
        }
    }

    fn read(pod: &Pod) -> Self {
        serde_json::from_str(pod.metadata.annotation(keys::SENT).unwrap_or_default()).unwrap_or_default()
    }
}

/// A strategic merge patch.
#[derive(Debug, PartialEq)]
pub struct Edit {
    pub subresource: Option<&'static str>,
    pub patch: Value,
}

pub fn release(uid: &str) -> Value {
    json!({"metadata": {"uid": uid}, "spec": {"schedulingGates": [{"name": keys::HOLD_GATE, "$patch": "delete"}]}})
}

pub fn expire(uid: &str) -> Value {
    json!({"metadata": {"uid": uid}, "spec": {"activeDeadlineSeconds": 1}})
}

/// Makes a foreign pod or its ReplicaSet known as ours again.
pub fn relabel(owner: &Owner, home: &Pod, uid: &str) -> Value {
    let ours = owner.metadata(
        "",
        home.metadata.uid(),
        StringMap::new(),
        string_map([(keys::HOME_NAME, home.metadata.name())]),
    );
    json!({"metadata": {"uid": uid, "labels": ours.labels, "annotations": ours.annotations}})
}

pub fn edits(home: &Pod, foreign: &Pod, wanted: &Translated) -> Vec<Edit> {
    let Some(specs) = foreign.spec.as_ref().zip(wanted.pod.spec.as_ref()) else { return Vec::new() };
    let resize = resize(specs).filter(|_| Sent::read(foreign).resources != Sent::read(&wanted.pod).resources);
    let main = main_patch(foreign, &wanted.pod, specs, resize.is_some());
    // The main patch comes first: it carries the downward API values that a new container reads.
    let patches = [
        (None, main),
        (Some("status"), gate_conditions(home, foreign)),
        (Some("ephemeralcontainers"), ephemeral(home, specs.0, wanted)),
        (Some("resize"), resize),
    ];
    let guarded = |(subresource, patch): (_, Option<Value>)| {
        let mut patch = patch?;
        patch["metadata"]["uid"] = foreign.metadata.uid().into();
        Some(Edit { subresource, patch })
    };
    patches.into_iter().filter_map(guarded).collect()
}

/// A patch with what `change` gives for each pair of a live and a wanted container.
fn container_patch(
    (live, wanted): (&PodSpec, &PodSpec),
    change: impl Fn(&Container, &Container) -> Option<Value>,
) -> Value {
    let mut patch = Value::Null;
    let init = [live, wanted].map(|spec| spec.init_containers.as_deref().unwrap_or_default());
    for (list, [live, wanted]) in [("initContainers", init), ("containers", [&live.containers, &wanted.containers])] {
        let changed =
            wanted.iter().filter_map(|wanted| change(live.iter().find(|live| live.name == wanted.name)?, wanted));
        if let Some(changed) = non_empty(changed.collect()) {
            patch["spec"][list] = changed.into();
        }
    }
    patch
}

fn resize(specs @ (live, wanted): (&PodSpec, &PodSpec)) -> Option<Value> {
    let mut patch = container_patch(specs, |live, wanted| {
        (!contains(&json!(live.resources), &json!(wanted.resources)))
            .then(|| json!({"name": wanted.name, "resources": wanted.resources}))
    });
    if !contains(&json!(live.resources), &json!(wanted.resources)) {
        patch["spec"]["resources"] = json!(wanted.resources);
    }
    Some(patch).filter(Value::is_object)
}

fn main_patch(live: &Pod, wanted: &Pod, specs: (&PodSpec, &PodSpec), resizing: bool) -> Option<Value> {
    let sent = Sent::read(live);
    let mut patch = container_patch(specs, |_, wanted| {
        let is_new = sent.images.get(&wanted.name) != wanted.image.as_ref();
        is_new.then(|| json!({"name": wanted.name, "image": wanted.image}))
    });
    let mut merged = ownership::plan::overlay(&live.metadata, &super::queue::without_keys(&wanted.metadata));
    if resizing {
        merged.annotate(keys::SENT, json!(Sent { resources: sent.resources, ..Sent::read(wanted) }).to_string());
    }
    if merged != live.metadata {
        patch["metadata"] = merge_patch(&json!(live.metadata), &json!(merged)).unwrap_or_default();
    }
    let is_sooner = |wanted: &i64| specs.0.active_deadline_seconds.is_none_or(|live| *wanted < live);
    if let Some(deadline) = specs.1.active_deadline_seconds.filter(is_sooner) {
        patch["spec"]["activeDeadlineSeconds"] = deadline.into();
    }
    Some(patch).filter(Value::is_object)
}

fn ephemeral(home: &Pod, live: &PodSpec, wanted: &Translated) -> Option<Value> {
    // An ephemeral container that has a status at home ran in an earlier foreign pod, and does not run again.
    let has_run = |name: &str| {
        home.status
            .iter()
            .flat_map(|status| status.ephemeral_container_statuses.iter().flatten())
            .any(|status| status.name == name)
    };
    let new: Vec<_> = wanted
        .ephemeral
        .iter()
        .filter(|container| {
            !has_run(&container.name)
                && live.ephemeral_containers.iter().flatten().all(|live| live.name != container.name)
        })
        .collect();
    (!new.is_empty()).then(|| json!({"spec": {"ephemeralContainers": new}}))
}

/// Readiness gates are decided at home, and the peer's Services must heed them too.
fn gate_conditions(home: &Pod, foreign: &Pod) -> Option<Value> {
    let gates = home.spec.as_ref()?.readiness_gates.as_ref()?.iter().map(|gate| gate.condition_type.as_str());
    let stale = gates.filter(|gate| super::holds(home, gate) != super::holds(foreign, gate));
    let conditions: Vec<_> = stale
        .map(|gate| json!({"type": gate, "status": crate::api::condition::status_text(super::holds(home, gate))}))
        .collect();
    (!conditions.is_empty()).then(|| json!({"status": {"conditions": conditions}}))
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
