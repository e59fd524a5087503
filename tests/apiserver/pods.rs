//! Pods on the peer that need not run.

use crate::harness::*;

#[test]
fn orphans_are_swept_and_other_peoples_pods_are_not() {
    let t = Case::new();
    t.pod("app", IDLE, "{}");
    let mut labels = t.peer.exists("pods", "app")["metadata"]["labels"].clone();
    labels["spillway.dev/source-uid"] = "long-gone".into();
    let spec = "{schedulingGates: [{name: test}], containers: [{name: main, image: 'busybox:1'}]}";
    t.peer.make("Pod", "theirs", &format!("spec: {spec}"));
    t.peer.make("Pod", "orphan", &format!("{{metadata: {{labels: {labels}}}, spec: {spec}}}"));
    t.peer.gone("pods", "orphan");
    t.pod("theirs", IDLE, "{}");
    assert_contains(&t.home.event("theirs", "NameTaken"), "not ours");
    t.home.delete("pods", "theirs");
    t.home.gone("pods", "theirs");
    assert!(
        t.peer.get("pods", "theirs")["metadata"]["deletionTimestamp"].is_null()
            && t.peer.get("pods", "theirs").is_object()
    );
}
