//! What the peer's scheduler is told about a pod.

use crate::harness::*;

#[test]
fn under_another_scheduler_each_run_once_pod_has_a_controller_of_its_own() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.configure("schedulerName: volcano");
    t.offload("strategy: Manual");
    let [one, two] = ["one", "two"].map(|name| {
        t.pod(name, IDLE, "spec: {restartPolicy: Never}");
        let owner = t.peer.exists("pods", name)["metadata"]["ownerReferences"][0].clone();
        assert_eq!(owner["controller"], true);
        assert_eq!(owner["uid"], uid_of(&t.peer.get("configmaps", text(&owner["name"]))));
        owner
    });
    assert_ne!(one["uid"], two["uid"]);

    // A pod that has finished keeps its logs after its controller is gone.
    t.peer.wait("pods", "one", |pod| pod["spec"]["schedulingGates"].is_null());
    t.peer.patch("pods", "one/status", "status: {phase: Succeeded, startTime: '2026-01-01T00:00:00Z'}");
    t.peer.gone("configmaps", text(&one["name"]));
    let pod = t.peer.wait("pods", "one", |pod| items(&pod["metadata"]["ownerReferences"]).len() == 1);
    assert!(pod["metadata"]["deletionTimestamp"].is_null());

    t.home.delete("pods", "two");
    t.peer.gone("configmaps", text(&two["name"]));
}

#[test]
fn a_pod_that_never_preempts_gets_no_class_that_does() {
    let t = Case::with_own_peer(Site::Peer, "--priority-classes $NAME,$NAME-meek");
    let name = &t.name;
    let never = "{value: 10, preemptionPolicy: Never}";
    t.borrow(&t.home, "PriorityClass", "priorityclasses", name, never);
    t.borrow(&t.peer, "PriorityClass", "priorityclasses", name, "value: 10");
    t.borrow(&t.peer, "PriorityClass", "priorityclasses", &format!("{name}-meek"), never);
    t.configure(&format!("classes: {{priority: {{{name}: {name}}}}}"));
    t.offload("strategy: Manual");
    t.pod("app", IDLE, &format!("spec: {{priorityClassName: {name}}}"));
    assert_contains(&t.home.event("app", "ForeignRefused"), "classes.priority");
    assert_eq!(t.peer.get("pods", "app"), Value::Null);

    t.configure(&format!("classes: {{priority: {{{name}: {name}-meek}}}}"));
    assert_eq!(t.peer.exists("pods", "app")["spec"]["priority"], 10);
}
