//! Ending a peering or an offloading.

use crate::harness::*;

/// All that either cluster has with this test's name in its own.
fn traces(t: &Case) -> Vec<String> {
    let at_home = ["nodes", "leases", "secrets", "foreignclusters"].map(|plural| (&t.home, plural));
    let on_peer = [
        "namespaces",
        "clusterroles",
        "clusterrolebindings",
        "validatingadmissionpolicies",
        "validatingadmissionpolicybindings",
    ]
    .map(|plural| (&t.peer, plural));
    at_home
        .into_iter()
        .chain(on_peer)
        .flat_map(|(cluster, plural)| cluster.within("").names(plural, ""))
        .filter(|name| name.contains(&t.name))
        .collect()
}

#[test]
fn unpeering_respects_budgets_and_leaves_both_clusters_as_they_were() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.offload("strategy: Manual");
    t.workload("Deployment", "web", t.template("web", IDLE, "{}"), "replicas: 1");
    t.home.make("PodDisruptionBudget", "web", "spec: {minAvailable: 1, selector: {matchLabels: {app: web}}}");
    let pod = t.home.replicas("web", 1).remove(0);
    spillway(&format!("unpeer {} --timeout 3s", t.name)).says(3, "timed out");
    assert_contains(&t.home.event(name_of(&pod), "DrainBlocked"), "disruption budget");
    assert!(t.peer.get("pods", name_of(&pod))["metadata"]["deletionTimestamp"].is_null());

    t.home.delete("poddisruptionbudgets", "web");
    t.home.gone("foreignclusters", &t.name);
    spillway(&format!("unpeer {} --peer-kubeconfig @peer", t.name)).says(0, "stay offloaded, and have no peer");
    until(|| traces(&t), Vec::is_empty);
    spillway(&format!("peer {} --peer-kubeconfig @peer --network direct --no-canary", t.name)).ok();
    t.home.replicas("web", 1);
}

#[test]
fn a_foreign_cluster_cleans_up_even_after_its_secret_is_gone() {
    let t = Case::with_own_peer(Site::Peer, "");
    t.offload("strategy: Manual");
    t.pod("app", IDLE, "{}");
    t.home.ready("app");
    t.home.within("spillway-system").delete("secrets", &format!("spillway-peer-{}", t.name));
    t.reason("Ready", "SecretMissing");
    t.home.delete("foreignclusters", &t.name);
    t.home.gone("foreignclusters", &t.name);
    assert!(
        t.peer.get("namespaces", &t.name).is_null()
            && t.home.get("nodes", &t.node()).is_null()
            && t.home.list("pods", "").is_empty()
    );
    assert!(t.home.within("spillway-system").list("secrets", &format!("spillway.dev/peer={}", t.name)).is_empty());
}

#[test]
fn unoffloading_brings_pods_home() {
    let t = Case::plain(Site::Unstated);
    spillway(&format!("offload {} --peer peer --strategy remote", t.name)).ok();
    t.workload("Deployment", "web", t.template("web", IDLE, "{}"), "replicas: 1");
    assert_eq!(t.home.replicas("web", 1)[0]["spec"]["nodeName"], "spillway-peer");
    spillway(&format!("offload {} --peer mistyped", t.name)).says(1, "no peer mistyped");
    t.workload(
        "Deployment",
        "pinned",
        t.template("pinned", IDLE, "spec: {nodeSelector: {kubernetes.io/hostname: home-1}}"),
        "replicas: 1",
    );
    t.home.event(&until(|| t.home.names("pods", "app=pinned"), |pods| pods.len() == 1)[0], "NoPeerFits");
    spillway(&format!("unoffload -n {}", t.name)).ok();
    t.home.replicas("pinned", 1);
    assert_eq!(t.home.replicas("web", 1)[0]["spec"]["nodeName"], "home-1");
    t.peer.gone("namespaces", &t.name);
}

#[test]
fn unoffloading_brings_home_the_pods_that_never_started() {
    for (strategy, site) in [("Remote", Site::Unstated), ("Manual", Site::Peer)] {
        let t = Case::plain(site);
        t.offload(&format!("strategy: {strategy}"));
        t.quota("pods: '0'");
        t.workload("Deployment", "web", t.template("web", IDLE, "{}"), "replicas: 2");
        let refused = until(
            || t.home.list("pods", ""),
            |pods| pods.len() == 2 && pods.iter().all(|pod| pod["status"]["reason"] == "ForeignRefused"),
        );
        t.home.delete("namespaceoffloadings", "offloading");
        for pod in &refused {
            t.home.gone("pods", name_of(pod));
        }
        t.home.gone("namespaceoffloadings", "offloading");
        if site == Site::Unstated {
            assert!(t.home.replicas("web", 2).iter().all(|pod| pod["spec"]["nodeName"] == "home-1"));
        }
    }
}
