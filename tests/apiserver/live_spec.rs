//! Edits to a ForeignCluster while its peer is in use.

use crate::harness::*;

/// How many watches the operator has started for this case's peer: on the peer, and at home.
fn watches(t: &Case) -> [f64; 2] {
    ["peer", "home"].map(|side| {
        let labels = [format!(r#"peer="{}""#, t.name), format!(r#"side="{side}""#), r#"verb="watch""#.to_owned()];
        operator_metric_where(|line| {
            line.starts_with("spillway_api_requests_total{") && labels.iter().all(|label| line.contains(label))
        })
    })
}

/// Ready says that the watches have listed, not that they have started, so this waits for a heartbeat with no new one.
fn settled_watches(t: &Case) -> [f64; 2] {
    let leases = t.home.within("kube-node-lease");
    let at_next_heartbeat = || {
        let last = leases.exists("leases", &t.node())["spec"]["renewTime"].take();
        leases.wait("leases", &t.node(), |lease| lease["spec"]["renewTime"] != last);
        watches(t)
    };
    until(|| [at_next_heartbeat(), at_next_heartbeat()], |[first, second]| first == second)[1]
}

#[test]
fn editing_a_foreign_cluster_lists_nothing_again() {
    let t = Case::with_own_peer(Site::Peer, "");
    let (main, pool, label) = (t.node(), format!("{}.gpu", t.node()), format!("lab.test/{}", t.name));
    t.peer.patch("nodes", "peer-2", &format!("metadata: {{labels: {{{label}: a100}}}}"));
    // Other tests' namespaces would bring watches of their own.
    t.configure(&format!("namespaceSelector: {{matchLabels: {{{label}: admitted}}}}"));
    let tenants = [(); 3].map(|()| {
        let mut tenant = Case::plain(Site::Peer);
        tenant.foreign_cluster.clone_from(&t.name);
        t.home.patch("namespaces", &tenant.name, &format!("metadata: {{labels: {{{label}: admitted}}}}"));
        tenant.home.make(
            "ConfigMap",
            "settings",
            "{metadata: {annotations: {spillway.dev/reflect: 'true'}}, data: {K: before}}",
        );
        tenant.offload("strategy: Manual");
        tenant.peer.exists("configmaps", "settings");
        tenant
    });
    let port_of = |node: &Value| node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"].as_u64().unwrap();
    let is_suspended = |node: &Value| node["spec"]["taints"].to_string().contains("spillway.dev/suspended");
    let offers = |cpu: &'static str| move |node: &Value| node["status"]["allocatable"]["cpu"] == cpu;
    // Each of the peer's two nodes has two CPUs.
    let port = port_of(&t.home.wait("nodes", &main, offers("4")));
    let before = settled_watches(&t);
    assert!(before[0] > 0.0, "the metric counts no watches: {before:?}");

    let edit = |spec: &str, shows: &dyn Fn(&Value) -> bool| {
        t.configure(spec);
        assert_eq!(port_of(&t.home.wait("nodes", &main, shows)), port, "{spec} moved the kubelet port");
    };
    edit("suspend: true", &is_suspended);
    edit("node: {labels: {tier: cheap}}", &|node| node["metadata"]["labels"]["tier"] == "cheap");
    edit(&format!("pools: [{{name: gpu, nodeSelector: {{{label}: a100}}}}]"), &offers("2"));
    t.home.wait("nodes", &pool, |node| holds(node, "Ready") && offers("2")(node));
    edit("capacity: {percent: 50}", &offers("1"));
    edit("pools: null", &offers("2"));
    t.home.gone("nodes", &pool);
    edit("suspend: false", &|node| holds(node, "Ready") && !is_suspended(node));
    for tenant in &tenants {
        tenant.home.patch("configmaps", "settings", "data: {K: after}");
        tenant.peer.wait("configmaps", "settings", |copy| copy["data"]["K"] == "after");
    }

    let after = watches(&t);
    let [on_peer, at_home] = [0, 1].map(|side| after[side] - before[side]);
    assert!(
        on_peer == 0.0 && at_home == 0.0,
        "the edits started {on_peer} watches on the peer and {at_home} at home, after {before:?}"
    );
}
