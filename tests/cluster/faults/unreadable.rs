//! What the operator cannot read shows, and is never taken for an absence.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use super::proxy::Treatment;
use super::rig::Rig;
use crate::harness::*;

/// A pod on one of the peer's nodes that counts as this many JSON values, and never starts.
fn bulky_pod(theirs: &Api, name: &str, values: usize) {
    let container =
        json!({"name": "main", "image": "absent:1", "imagePullPolicy": "Never", "args": [",".repeat(values)]});
    let spec = json!({"nodeName": "peer-1", "terminationGracePeriodSeconds": 0, "containers": [container]});
    let pod = json!({"kind": "Pod", "metadata": {"name": name}, "spec": spec});
    until(|| theirs.try_create(pod.clone()).map(drop), Result::is_ok).unwrap();
}

#[test]
fn a_large_page_is_split_and_only_one_large_object_is_refused() {
    let _stopped = stop_operator();
    let rig = Rig::start();
    let (t, name) = (&rig.t, format!("{}-theirs", rig.t.name));
    let theirs = t.peer.within(&name);
    t.borrow(&t.peer, "Namespace", "namespaces", &name, "{}");
    for name in ["a", "b", "c"] {
        bulky_pod(&theirs, name, 200_000);
    }
    rig.operator.restart();
    let resource = t.stock(&[("peer-2", 1)]);
    t.home.patch("namespaceoffloadings", "offloading", "spec: {strategy: Overflow}");
    t.pod("app", IDLE, &format!("{{main: {{resources: {{limits: {{{resource}: 1}}}}}}, spec: {{tolerations: null}}}}"));
    t.home.ready("app");

    bulky_pod(&theirs, "d", 600_000);
    assert_contains(&t.reason("Ready", "WatchFailing"), "500,000 values");
    theirs.kubectl(&["delete", "pods", "--all"]);
    t.reason("Ready", "Ready");
}

#[test]
fn pods_are_not_ready_while_their_watch_keeps_failing() {
    let _stopped = stop_operator();
    let rig = Rig::start();
    let (t, controls) = (&rig.t, &rig.peer.controls);
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    let failing = format!(r#"spillway_failing_watches{{kind="Pod",peer="{}"}}"#, t.name);
    for lists_work in [false, true] {
        let path = format!("/api/v1/namespaces/{}/pods", t.name);
        controls.treat(move |call| {
            let is_denied = call.path == path && (call.is_watch || (call.is_list && !lists_work));
            if is_denied { Treatment::Fail(403) } else { Treatment::Pass }
        });
        controls.expire_watches();
        t.home.wait("pods", "app", |pod| condition(pod, "Ready")["reason"] == "NamespaceUnreadable");
        t.home.wait("namespaceoffloadings", "offloading", |offloading| !holds(offloading, "Ready"));
        spillway("status").says(0, &t.reason("Synced", "WatchFailing"));
        assert_eq!(rig.operator.metric(&failing), Some(1.0));

        controls.heal();
        assert_eq!(first_container(&t.home.ready("app"))["restartCount"], 0);
        t.reason("Synced", "Synced");
        assert_eq!(rig.operator.metric(&failing), Some(0.0));
    }
}

#[test]
fn a_deleted_services_variables_go_although_the_watch_lags() {
    let _stopped = stop_operator();
    let rig = Rig::start();
    let has_variable = |map: &Value| map["data"]["WEB_SERVICE_HOST"].is_string();
    rig.t.service("web", "{}");
    rig.t.peer.wait("configmaps", "spillway-services", has_variable);
    *rig.peer.controls.lag.lock() = Some(("/services", Duration::from_secs(1)));
    rig.t.home.delete("services", "web");
    rig.t.peer.wait("configmaps", "spillway-services", |map| !has_variable(map));
}

#[test]
fn a_member_that_comes_while_pods_cannot_be_watched_starts_with_its_group() {
    let _stopped = stop_operator();
    let rig = Rig::start();
    let (t, controls) = (&rig.t, &rig.home.controls);
    let member = "{metadata: {labels: {spillway.dev/group: pair}, annotations: {spillway.dev/group-size: '2'}}, \
        spec: {schedulingGates: [{name: spillway.dev/overflow}], tolerations: null}}";
    t.configure("suspend: true");
    t.pod("first", IDLE, member);
    t.home.event("first", "GroupIncomplete");

    let refusals = Arc::new(AtomicUsize::new(0));
    let counted = refusals.clone();
    controls.treat(move |call| {
        if call.path != "/api/v1/pods" {
            return Treatment::Pass;
        }
        counted.fetch_add(1, SeqCst);
        Treatment::Fail(503)
    });
    controls.expire_watches();
    until(|| refusals.load(SeqCst), |count| *count >= 2);
    t.pod("second", IDLE, member);
    t.configure("suspend: false");
    let so_far = refusals.load(SeqCst);
    until(|| refusals.load(SeqCst), |count| *count >= so_far + 4);
    controls.heal();

    for name in ["first", "second"] {
        let offer = yaml(text(&t.home.ready(name)["metadata"]["annotations"]["spillway.dev/offer"]));
        assert_eq!(offer["reservation"]["size"], 2, "{name}");
    }
}
