//! Claims on the peer: whose they are, and when their data may go.

use crate::harness::*;

const CLAIMS: &str = "persistentvolumeclaims";
const VOLUMES: &str = "persistentvolumes";

/// Makes a claim that is provisioned on the peer under its own name, as a copy is, and gives its volume's name.
fn claim_on_peer(t: &Case, name: &str) -> String {
    let annotations =
        format!("{{volume.kubernetes.io/selected-node: {}, spillway.dev/foreign-name: {name}}}", t.node());
    t.home.make(
        "PersistentVolumeClaim",
        name,
        &format!("{{metadata: {{annotations: {annotations}}}, spec: {}}}", t.claim_spec()),
    );
    let claim = t.home.wait(CLAIMS, name, |claim| claim["status"]["phase"] == "Bound");
    let volume = text(&claim["spec"]["volumeName"]).to_owned();
    t.home.wait(VOLUMES, &volume, |volume| {
        volume["metadata"]["annotations"]["spillway.dev/foreign-claim-uid"].is_string()
    });
    volume
}

fn set_policy(t: &Case, volume: &str, policy: &str) {
    t.home.patch(VOLUMES, volume, &format!("spec: {{persistentVolumeReclaimPolicy: {policy}}}"));
}

fn retained_claim(t: &Case, name: &str) -> String {
    let volume = claim_on_peer(t, name);
    set_policy(t, &volume, "Retain");
    t.peer.wait(CLAIMS, name, |claim| claim["metadata"]["finalizers"].to_string().contains("spillway.dev/retain"));
    volume
}

/// Waits until the claim is being deleted, and only our finalizer keeps it.
fn waits_for_a_person(t: &Case, name: &str) {
    t.peer.wait(CLAIMS, name, |claim| claim["metadata"]["finalizers"] == json!(["spillway.dev/retain"]));
}

#[test]
fn unoffload_leaves_the_namespace_to_a_claim_that_the_peers_admin_made() {
    let t = Case::new();
    let mirror = t.peer.make("PersistentVolumeClaim", "mirror", UNBOUND_CLAIM);
    spillway(&format!("unoffload {}", t.name)).ok();
    assert_eq!(uid_of(&t.peer.get(CLAIMS, "mirror")), uid_of(&mirror));
    assert_eq!(t.peer.get("namespaces", &t.name)["status"]["phase"], "Active");
    t.peer.delete("namespaces", &t.name);
}

#[test]
fn a_copy_that_is_named_like_a_volume_is_reclaimed() {
    let t = Case::new();
    let volume = claim_on_peer(&t, "pvc-results");
    t.home.delete(CLAIMS, "pvc-results");
    t.peer.gone(CLAIMS, "pvc-results");
    t.home.gone(VOLUMES, &volume);
}

#[test]
fn retained_data_outlasts_a_deletion_on_the_peer_until_its_policy_is_delete() {
    let t = Case::new();
    let volume = retained_claim(&t, "results");
    t.peer.delete(CLAIMS, "results");
    waits_for_a_person(&t, "results");
    assert_contains(&t.home.event("results", "ForeignVolumeLost"), "keeps the data");
    set_policy(&t, &volume, "Delete");
    t.peer.gone(CLAIMS, "results");
}

#[test]
fn retained_data_outlasts_its_namespace_until_the_peers_admin_deletes_the_data() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.offload("strategy: Manual");
    retained_claim(&t, "results");
    let account = t.home.get("foreignclusters", &t.name)["status"]["account"].take();
    t.peer.delete("namespaces", &t.name);
    waits_for_a_person(&t, "results");
    t.home.wait("namespaceoffloadings", "offloading", |offloading| {
        offloading["status"].to_string().contains("removed their finalizer spillway.dev/retain")
    });
    spillway(&format!("invite {} --kubeconfig @peer --revoke --delete-data", text(&account))).ok();
    assert_eq!(t.peer.get("namespaces", &t.name), Value::Null);
}

#[test]
fn same_data_on_a_peer_that_does_not_exist_is_a_mistake() {
    let t = Case::new();
    let annotated =
        format!("{{metadata: {{annotations: {{spillway.dev/same-data: 'pear=a,peer=b'}}}}, {UNBOUND_CLAIM}}}");
    t.home.make("PersistentVolumeClaim", "images", &annotated);
    assert_contains(&t.home.event("images", "InvalidAnnotation"), "names pear, but there is no such peer");
    assert_contains(&spillway(&format!("volume list -n {}", t.name)).ok(), "pear=a (no such peer), peer=b (missing)");
}
