//! Turns what `doctor` saw into what to do about it.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, NodeSelector, NodeSelectorTerm, PodSpec, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::api::foreign_cluster::NetworkMode;
use crate::api::keys;
use crate::k8s::object::MetaExt;
use crate::k8s::selector;
use crate::model::node::platform::minor;
use crate::model::pod::topology::required_spread;

const OLDEST_MINOR: u32 = 31;
/// Pod fields that are newer than the API types that we are built with do not reach the peer.
const NEWEST_MINOR: u32 = 37;

/// A check finds one of these, with its message for the user.
pub enum Finding {
    Fine(String),
    Fault(String),
}

impl Finding {
    pub fn is_fine(&self) -> bool {
        matches!(self, Self::Fine(_))
    }
}

/// The directions in which the two test pods, one on each cluster, reached each other's Services.
#[derive(Clone, Copy)]
pub struct Reachability {
    pub home_to_peer: bool,
    pub peer_to_home: bool,
}

/// Judges a cluster's version. `home` is given when `version` is a peer's.
pub fn version(version: &str, home: Option<&str>) -> Finding {
    match minor(version) {
        None => Finding::Fault(format!("{version:?} is not a Kubernetes version that Spillway knows.")),
        Some(..OLDEST_MINOR) => {
            Finding::Fault(format!("{version} is older than 1.{OLDEST_MINOR}. Upgrade the cluster."))
        }
        Some(newer) if newer > NEWEST_MINOR => Finding::Fault(format!(
            "{version} is newer than 1.{NEWEST_MINOR}, so its newest pod fields are not offloaded. Upgrade Spillway."
        )),
        Some(older) if home.and_then(minor).is_some_and(|home| older < home) => Finding::Fault(format!(
            "{version} is older than home, so pods with fields that it does not know are not sent there. Upgrade the peer if you use those."
        )),
        Some(_) => Finding::Fine(format!("{version} is supported.")),
    }
}

/// Guesses from the error and from home's distribution why logs could not be read, and says the fix.
pub fn kubelet_api(error: &str, home_version: &str, certificate_fault: Option<&str>, port: u16) -> String {
    let is_certificate = ["x509", "tls:", "certificate"].iter().any(|word| error.contains(word));
    let fix = if error.contains("502") && (home_version.contains("+k3s") || home_version.contains("+rke2")) {
        "k3s and RKE2 reach kubelets through an agent tunnel, which a virtual node does not have. Leave the chart's kubeletApi.addressType empty or set it to Hostname, and restart the operator. Failing that, set `egress-selector-mode: disabled` in each server's config.yaml, and restart it.".to_owned()
    } else if (is_certificate || certificate_fault.is_some()) && home_version.contains("-eks-") {
        "EKS signs kubelet certificates only for its own nodes. Leave the chart's kubeletApi.signerName empty, or set it to beta.eks.amazonaws.com/app-serving.".to_owned()
    } else if is_certificate {
        certificate_fault.unwrap_or("The API server trusts another CA for kubelets. Put a certificate from that CA in a Secret, and set the chart's kubeletApi.secretName.").to_owned()
    } else if error.contains("credentials") || error.contains("Unauthorized") {
        "Another CA than the cluster's client CA signs the API server's kubelet client certificate. Set the chart's kubeletApi.clientCaConfigMap.".to_owned()
    } else {
        format!(
            "Let the control plane reach the operator's pod on port {port} (on EKS, in the node security group), or set the chart's hostNetwork."
        )
    };
    format!("Logs and exec fail: {error}. {fix}")
}

pub fn pod_network(mode: NetworkMode, reached: Reachability) -> Finding {
    let broken = match (reached.home_to_peer, reached.peer_to_home) {
        (true, true) => return Finding::Fine("Pods reach each other's Services in both directions.".to_owned()),
        (false, false) => "between the clusters",
        (false, true) => "from home to the peer",
        (true, false) => "from the peer to home",
    };
    let fix = match mode {
        NetworkMode::Tunnel => {
            "The tunnel itself is up, so look between the nodes and the gateways: let UDP port 51822 pass there, and see the docs' page on the network for your CNI."
        }
        NetworkMode::Direct | NetworkMode::None => {
            "Route the pod ranges to each other, or run `spillway peer` again with --network tunnel. If pods need not talk across, pass --network none, so that Services do not send traffic where it cannot go."
        }
    };
    Finding::Fault(format!("Pod traffic does not get through {broken}. {fix}"))
}

/// Gives the topology key of a required spread constraint that counts a virtual node as a domain, although the pod
/// cannot go there.
pub fn spread_over<'a>(spec: &'a PodSpec, virtual_nodes: &[Node]) -> Option<&'a str> {
    for spread in required_spread(spec) {
        let honours_taints = spread.node_taints_policy.as_deref() == Some("Honor");
        if !honours_taints && virtual_nodes.iter().any(|node| counts_as_domain(node, spread, spec)) {
            return Some(&spread.topology_key);
        }
    }
    None
}

fn counts_as_domain(node: &Node, spread: &TopologySpreadConstraint, spec: &PodSpec) -> bool {
    let labels = node.metadata.labels.clone().unwrap_or_default();
    let ignores_affinity = spread.node_affinity_policy.as_deref() == Some("Ignore");
    labels.contains_key(&spread.topology_key)
        && (ignores_affinity || selector::allows_node(spec, node.metadata.name(), &labels))
}

pub fn routes_by_hints(service: &ObjectMeta) -> bool {
    let modes = ["service.kubernetes.io/topology-aware-hints", "service.kubernetes.io/topology-mode"];
    modes.into_iter().find_map(|key| service.annotation(key)).is_some_and(|mode| mode.eq_ignore_ascii_case("auto"))
}

/// Gives a patch that adds the exclusion of virtual nodes to each term of a DaemonSet's node affinity.
pub fn keep_off_virtual_nodes(daemon_set: &DaemonSet) -> Value {
    let required = daemon_set.spec.template.spec.as_ref().and_then(selector::required_terms);
    let mut terms = required.cloned().unwrap_or_default();
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }
    let exclusion = selector::requirement(keys::NODE_TYPE, "NotIn", Some(keys::VIRTUAL_KUBELET));
    for term in &mut terms {
        term.match_expressions.get_or_insert_default().push(exclusion.clone());
    }
    json!({"spec": {"template": {"spec": {"affinity": selector::affinity(NodeSelector { node_selector_terms: terms })}}}})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_failures_get_their_own_fix() {
        for (error, home, fix) in [
            (
                "proxy error while dialing 10.42.0.9:10250, code 502: 502 Bad Gateway",
                "v1.33.1+k3s1",
                "egress-selector-mode: disabled",
            ),
            (
                "x509: certificate signed by unknown authority",
                "v1.33.1-eks-4096722",
                "beta.eks.amazonaws.com/app-serving",
            ),
            ("x509: certificate signed by unknown authority", "v1.34.3", "kubeletApi.secretName"),
            ("the server has asked for the client to provide credentials", "v1.34.3", "clientCaConfigMap"),
            ("dial tcp: i/o timeout", "v1.34.3", "port 10251"),
        ] {
            assert!(kubelet_api(error, home, None, 10251).contains(fix), "{error}");
        }
    }

    #[test]
    fn versions_are_judged_by_their_minor() {
        for (peer, home, fine) in [
            ("v1.31.0", None, true),
            ("v1.30.9", None, false),
            ("v1.38.0", None, false),
            ("v1.33.1-gke.1", Some("v1.34.0"), false),
            ("v1.34+x", Some("v1.33.0"), true),
            ("", None, false),
        ] {
            assert_eq!(version(peer, home).is_fine(), fine, "{peer}");
        }
    }
}
