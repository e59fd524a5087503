//! In-place resizes against the namespace's limits and a virtual node's capacity.

use crate::harness::*;

fn cpu(spec: &Value) -> String {
    text(&spec["containers"][0]["resources"]["requests"]["cpu"]).to_owned()
}

fn start(t: &Case, name: &str) {
    t.pod(name, IDLE, "main: {resources: {requests: {cpu: 20m}}}");
    t.peer.exists("replicasets", name);
}

fn resize(t: &Case, name: &str, cpu: &str) {
    let patch = format!("spec: {{containers: [{{name: main, resources: {{requests: {{cpu: {cpu}}}}}}}]}}");
    t.home.patch("pods", &format!("{name}/resize"), &patch);
}

fn is_deferred(pod: &Value) -> bool {
    condition(pod, "PodResizePending")["reason"] == "Deferred"
}

/// Waits until the foreign pod and the template of its replacements both have this size.
#[track_caller]
fn has_size(t: &Case, name: &str, expected: &str) {
    let of_pods =
        || t.peer.list("pods", &format!("app={name}")).iter().map(|pod| cpu(&pod["spec"])).collect::<Vec<_>>();
    until_eq(of_pods, [expected]);
    until_eq(|| cpu(&t.peer.get("replicasets", name)["spec"]["template"]["spec"]), expected);
}

#[test]
fn of_two_resizes_only_one_fits_the_limits_and_the_other_follows_when_there_is_room() {
    let t = Case::plain(Site::Peer);
    t.offload("{strategy: Manual, limits: {peer: {cpu: 60m}}}");
    let names = ["one", "two"];
    for name in names {
        start(&t, name);
    }
    for name in names {
        resize(&t, name, "40m");
    }
    let sizes = || names.map(|name| cpu(&t.peer.get("pods", name)["spec"]));
    let sizes = until(sizes, |sizes| sizes.iter().any(|size| size == "40m"));
    let held = names[sizes.iter().position(|size| size == "20m").unwrap()];
    let pod = t.home.wait("pods", held, is_deferred);
    assert_contains(text(&condition(&pod, "PodResizePending")["message"]), "limits.peer");
    has_size(&t, held, "20m");

    // Other changes still reach the template, and a replacement has the earlier size.
    t.home.patch("pods", held, "spec: {containers: [{name: main, image: 'busybox:next'}]}");
    t.peer.wait("replicasets", held, |set| set["spec"]["template"]["spec"]["containers"][0]["image"] == "busybox:next");
    t.peer.wait("replicasets", held, |set| set["spec"]["template"]["spec"]["schedulingGates"].is_null());
    t.peer.delete("pods", held);
    t.peer.gone("pods", held);
    has_size(&t, held, "20m");

    t.home.patch("namespaceoffloadings", "offloading", "spec: {limits: {peer: {cpu: 80m}}}");
    has_size(&t, held, "40m");
    t.home.wait("pods", held, |pod| !is_deferred(pod));
}

#[test]
fn a_resize_stays_within_the_nodes_capacity() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.configure("capacity: {max: {cpu: 50m}}");
    t.offload("strategy: Manual");
    start(&t, "app");
    resize(&t, "app", "200m");
    let pod = t.home.wait("pods", "app", is_deferred);
    assert_contains(text(&condition(&pod, "PodResizePending")["message"]), "capacity.max");
    has_size(&t, "app", "20m");
    resize(&t, "app", "50m");
    has_size(&t, "app", "50m");
}
