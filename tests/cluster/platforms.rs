//! Imitations of platforms that need running pods, or the lab's addresses.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::harness::*;

#[test]
fn the_canary_names_no_user_on_a_peer_that_assigns_them_as_openshift_does() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.configure("node: {labels: {node.openshift.io/os_id: rhcos}}");
    t.offload("strategy: Manual");
    let doctor = || spillway(&format!("doctor {0} -n {0} --timeout 15s -o json", t.name));
    std::thread::scope(|scope| {
        let checks = scope.spawn(doctor);
        let canary = until(|| t.peer.list("pods", "canary"), |pods| !pods.is_empty()).remove(0);
        assert_eq!(
            canary["spec"]["securityContext"],
            yaml("{runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}")
        );
        // Nothing assigns a user here, so the check fails, and says so.
        let outcome = checks.join().unwrap();
        assert_eq!((outcome.code, &yaml(&outcome.out)["healthy"]), (4, &json!(false)));
    });
}

#[test]
fn the_environments_proxy_obeys_no_proxy_and_is_never_stored() {
    let (t, calls) = (Case::plain(Site::Peer), Arc::new(AtomicUsize::new(0)));
    let counted = calls.clone();
    let proxy = servers::tcp(0, move |client| {
        counted.fetch_add(1, Ordering::SeqCst);
        servers::connect_proxy(client)
    });
    let invite = |exempt: &str| {
        let mut command = tool("spillway");
        command.env("HTTPS_PROXY", format!("{}:{}", servers::ADDRESS, proxy.port)).env("NO_PROXY", exempt);
        run(command.args(["invite", &t.name, "--kubeconfig"]).arg(lab_file("peer/kubeconfig")), "").ok()
    };
    invite("198.18.0.0/16");
    assert_eq!(calls.load(Ordering::SeqCst), 0);
    let invitation = t.file("invitation", invite("example.com"));
    assert!(calls.load(Ordering::SeqCst) > 0);
    let objects = yaml(&spillway(&format!("peer x --invitation {invitation} --dry-run -o json")).ok());
    assert!(!decode(&objects["items"][0]["data"]["kubeconfig"]).contains("proxy-url"));
    spillway(&format!("invite {} --revoke --kubeconfig @peer", t.name)).ok();
}
