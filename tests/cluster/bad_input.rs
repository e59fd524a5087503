//! Input that is wrong only for an operator in a pod.

use crate::harness::*;

#[test]
fn a_loopback_address_is_refused_and_clears_when_mended() {
    let mut t = Case::plain(Site::Peer);
    t.foreign_cluster.clone_from(&t.name);
    let secrets = t.home.within("spillway-system");
    let sound = std::fs::read_to_string(lab_file("peer/kubeconfig")).unwrap();
    let data = |kubeconfig: &str| format!("data: {{config: {}}}", encode(kubeconfig));
    t.borrow(&secrets, "Secret", "secrets", &t.name, &data(&sound.replace(&api_address("peer"), "127.0.0.1:6443")));
    t.home.make(
        "ForeignCluster",
        &t.name,
        &format!("spec: {{kubeconfigSecretRef: {{name: {}, key: config}}}}", t.name),
    );
    assert_contains(&t.reason("Ready", "LoopbackAddress"), "--peer-server");
    assert!(holds(&t.home.get("foreignclusters", "peer"), "Ready"), "it disturbed another peer");
    secrets.patch("secrets", &t.name, &data(&sound));
    assert_contains(&t.reason("Ready", "Ready"), "Shown as");
}
