//! NetworkPolicies on a peer where kube-router enforces them.

use super::offloaded;
use crate::harness::*;

/// Runs kube-router's firewall on each of the peer's nodes, until the lab ends.
fn enforce_policies() {
    let kubeconfig = lab_file("peer/kubeconfig");
    for node in ["peer-1", "peer-2"] {
        let flags = format!(
            "--run-firewall --run-router=false --run-service-proxy=false --enable-cni=false --hostname-override={node}"
        );
        let start = format!(
            "setsid kube-router {flags} --kubeconfig={} >/run/kube-router.log 2>&1 </dev/null &",
            kubeconfig.display()
        );
        lab(&["in", node, "sh", "-c", &start]);
        until(|| lab(&["in", node, "iptables-save"]), |rules| rules.contains("KUBE-ROUTER-FORWARD"));
    }
}

#[test]
fn an_isolated_pod_leaves_once_policies_are_enforced_and_keeps_its_callers_at_home() {
    let t = offloaded("strategy: Remote");
    let rule =
        "{podSelector: {matchLabels: {app: vault}}, ingress: [{from: [{podSelector: {matchLabels: {app: friend}}}]}]}";
    t.home.make("NetworkPolicy", "vault", &format!("spec: {rule}"));
    t.service("vault", "{}");
    t.reason("PoliciesEnforced", "NotEnforced");
    t.pod("vault", SERVE, "{}");
    t.runs_on("vault", &["home-1"]);
    t.home.delete("pods", "vault");
    t.home.gone("pods", "vault");

    enforce_policies();
    spillway("doctor peer").says(0, "A NetworkPolicy stopped one pod");
    t.pod("vault", SERVE, "{}");
    t.runs_on("vault", &["spillway-peer"]);
    let at_home = |app: &str| {
        format!("metadata: {{labels: {{app: {app}}}, annotations: {{spillway.dev/own-placement: 'true'}}}}")
    };
    t.pod("friend-at-home", IDLE, &at_home("friend"));
    t.pod("stranger-at-home", IDLE, &at_home("stranger"));
    t.pod("friend-abroad", IDLE, "metadata: {labels: {app: friend}}");
    t.pod("stranger-abroad", IDLE, "{}");
    for friend in ["friend-at-home", "friend-abroad"] {
        t.home.fetches(friend, "vault", "vault");
    }
    let is_refused =
        |pod: &str| t.home.try_sh(pod, "timeout 3 wget -qO- http://vault || echo refused").out == "refused";
    for stranger in ["stranger-at-home", "stranger-abroad"] {
        t.home.ready(stranger);
        assert!(is_refused(stranger), "{stranger} got through");
    }
    t.home.patch("pods", "friend-at-home", "metadata: {labels: {app: stranger}}");
    until_eq(|| is_refused("friend-at-home"), true);
}
