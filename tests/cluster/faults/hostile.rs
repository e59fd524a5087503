//! A peer's replies are input too.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::proxy::Treatment;
use super::rig::Rig;
use crate::harness::*;

/// The chart's limit.
const MEMORY_MIB: u64 = 512;

#[test]
fn forged_and_oversized_replies_do_no_harm() {
    let _stopped = stop_operator();
    let rig = Rig::start();
    let (t, controls) = (&rig.t, &rig.peer.controls);
    t.home_pod("victim", "victim");
    t.pod("app", IDLE, "{}");
    t.pod("barred", IDLE, "spec: {volumes: [{name: v, hostPath: {path: /tmp}}]}");
    let (victim, app) = (t.home.ready("victim"), t.home.ready("app"));
    let rewrite = |from: &Value, to: &Value| {
        let (from, to) = (from.to_string(), to.to_string());
        let forge: Arc<dyn Fn(String) -> String + Send + Sync> = Arc::new(move |reply| reply.replace(&from, &to));
        controls.treat(move |call| {
            if call.path.contains("/pods") && !call.is_write {
                Treatment::Rewrite(forge.clone())
            } else {
                Treatment::Pass
            }
        });
        controls.expire_watches();
    };

    rewrite(&app["status"]["podIP"], &victim["status"]["podIP"]);
    // A version that the operator knows is not read again, so the pod is touched until the new watch runs.
    until(
        || {
            (
                t.peer.patch(
                    "pods",
                    "app",
                    &format!("metadata: {{annotations: {{touched: '{}'}}}}", jiff::Timestamp::now()),
                ),
                t.home.get("pods", "app"),
            )
                .1
        },
        |pod| pod["status"]["podIP"].is_null(),
    );
    controls.heal();
    // One of these pods is on a real node, and the other on the virtual node that it may not leave through.
    let barred = t.home.wait("pods", "barred", |pod| pod["status"]["reason"] == "UnsupportedField");
    for target in [&victim, &barred] {
        let mut forged = blank_copy("Pod", name_of(target), &t.foreign_labels(), uid_of(target));
        forged["spec"] =
            yaml("{restartPolicy: Never, containers: [{name: main, image: 'busybox:1', command: ['false']}]}");
        t.peer.create(forged);
    }
    for name in ["victim", "barred"] {
        t.peer.wait("pods", name, |pod| pod.is_null() || pod["status"]["phase"] == "Failed");
    }

    for flood in [
        format!(r#"{{"items": ["{}"]}}"#, "x".repeat(40 << 20)),
        format!(r#"{{"items": [{}0]}}"#, "0,".repeat(4 << 20)),
        "[".repeat(100_000),
    ] {
        let (served, flood) = (Arc::new(AtomicUsize::new(0)), bytes::Bytes::from(flood));
        let count = served.clone();
        controls.treat(move |call| {
            if call.path == "/api/v1/nodes" && count.fetch_add(1, SeqCst) < 2 {
                Treatment::Substitute(flood.clone())
            } else {
                Treatment::Pass
            }
        });
        controls.expire_watches();
        until(|| served.load(SeqCst), |served| *served > 2);
    }
    assert_eq!(["victim", "barred"].map(|name| t.home.get("pods", name)), [victim, barred]);
    t.home.wait("pods", "app", |pod| holds(pod, "Ready") && first_container(pod)["restartCount"] == 0);

    let (pages, padding) = (Arc::new(AtomicUsize::new(0)), "x".repeat(2 << 20));
    let page = pages.clone();
    controls.treat(move |call| {
        let node = |page| json!({"metadata": {"name": format!("n{page}"), "resourceVersion": "1", "labels": {"a": padding}}});
        let endless = || json!({"metadata": {"continue": "more", "resourceVersion": "1"}, "items": [node(page.fetch_add(1, SeqCst))]});
        if call.path == "/api/v1/nodes" && call.is_list { Treatment::Substitute(endless().to_string().into()) } else { Treatment::Pass }
    });
    // The list after the last flood may still be under way, with no watch to end yet.
    until(|| (controls.expire_watches(), pages.load(SeqCst)).1, |pages| *pages > 0);
    t.reason("Ready", "PeerTooLarge");
    assert!(
        rig.operator.peak_memory() < MEMORY_MIB && t.peer.get("pods", "app")["metadata"]["deletionTimestamp"].is_null()
    );
}
