//! Objects that a newer release wrote, and that this one cannot read.

use crate::harness::*;

/// Stores a value that the definition does not allow, as a newer release with a wider definition would have.
fn store_as_newer(t: &Case, plural: &str, name: &str, field: &str, spec: &str) {
    let definition = format!("{plural}.spillway.dev");
    let path = format!("/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/{field}/enum");
    let values = yaml(&t.home.kubectl(&["get", "crd", &definition, "-o", "json"])).pointer(&path).unwrap().clone();
    let edit = |operation: Value| {
        t.home.kubectl(&["patch", "crd", &definition, "--type=json", "-p", &json!([operation]).to_string()])
    };
    edit(json!({"op": "remove", "path": path}));
    until(|| t.home.try_patch(plural, name, &format!("spec: {{{spec}}}")), Result::is_ok).unwrap();
    edit(json!({"op": "add", "path": path, "value": values}));
}

#[test]
fn an_unreadable_resource_says_so_and_loses_nothing() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.offload("strategy: Manual");
    t.pod("work", IDLE, "spec: {restartPolicy: Never}");
    t.home.ready("work");
    let (namespace, record) = (t.peer.get("namespaces", &t.name), || {
        t.home.get("namespaceoffloadings", "offloading")["status"]["peers"][0]["foreignNamespaceUID"].take()
    });

    for (plural, name, field, newer, known) in [
        ("namespaceoffloadings", "offloading", "strategy", "strategy: Nearest", "strategy: Manual"),
        ("foreignclusters", &t.name, "network/properties/mode", "network: {mode: Nearest}", "network: {mode: Direct}"),
    ] {
        let stopped = stop_operator();
        store_as_newer(&t, plural, name, field, newer);
        drop(stopped);
        let marked = t.home.wait(plural, name, |object| condition(object, "Ready")["reason"] == "ObjectUnreadable");
        assert!(!holds(&marked, "Ready"));
        spillway("status").says(0, "unknown variant `Nearest`");
        until(|| operator_metric("spillway_unreadable_objects"), |count| *count > 0.0);
        if plural == "namespaceoffloadings" {
            t.home.sees("work", "hostname", "work");
        }
        assert_eq!(record(), uid_of(&namespace));

        t.home.patch(plural, name, &format!("spec: {{{known}}}"));
        t.home.wait(plural, name, |object| holds(object, "Ready"));
        until_eq(|| operator_metric("spillway_unreadable_objects"), 0.0);
        t.home.sees("work", "hostname", "work");
        assert_eq!(t.peer.get("namespaces", &t.name), namespace);
    }
}
