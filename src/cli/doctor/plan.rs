//! From what `doctor` saw to what to do about it.

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, NodeSelector, NodeSelectorTerm, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use crate::api::foreign_cluster::NetworkMode;
use crate::api::keys;
use crate::k8s::object::MetaExt;
use crate::k8s::selector;
use crate::nodes::plan::platform::minor;

const OLDEST_MINOR: u32 = 31;
/// Pod fields that are newer than the API types that we are built with do not reach the peer.
const NEWEST_MINOR: u32 = 37;

/// `home` is given when `version` is a peer's.
pub fn version(version: &str, home: Option<&str>) -> Result<String, String> {
    match minor(version) {
        None => Err(format!("{version:?} is not a Kubernetes version that Spillway knows.")),
        Some(..OLDEST_MINOR) => Err(format!("{version} is older than 1.{OLDEST_MINOR}. Upgrade the cluster.")),
        Some(newer) if newer > NEWEST_MINOR => Err(format!(
            "{version} is newer than 1.{NEWEST_MINOR}, so its newest pod fields are not offloaded. Upgrade Spillway."
        )),
        Some(older) if home.and_then(minor).is_some_and(|home| older < home) => Err(format!(
            "{version} is older than home, so pods with fields that it does not know are not sent there. Upgrade the peer if you use those."
        )),
        Some(_) => Ok(format!("{version} is supported.")),
    }
}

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

pub fn pod_network(mode: NetworkMode, home_to_peer: bool, peer_to_home: bool) -> Result<String, String> {
    let broken = match (home_to_peer, peer_to_home) {
        (true, true) => return Ok("Pods reach each other's Services in both directions.".to_owned()),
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
    Err(format!("Pod traffic does not get through {broken}. {fix}"))
}

/// The key of a required spread constraint for which one of these nodes counts, although the pod cannot go there.
pub fn spread_over<'a>(spec: &'a PodSpec, virtual_nodes: &[Node]) -> Option<&'a str> {
    let counts = |node: &Node, key: &str, affinity_policy: Option<&str>| {
        let labels = node.metadata.labels.clone().unwrap_or_default();
        labels.contains_key(key)
            && (affinity_policy == Some("Ignore") || selector::allows_node(spec, node.metadata.name(), &labels))
    };
    let mut constraints = crate::pods::plan::scheduling::required_spread(spec)
        .filter(|spread| spread.node_taints_policy.as_deref() != Some("Honor"));
    let found = constraints.find(|spread| {
        virtual_nodes.iter().any(|node| counts(node, &spread.topology_key, spread.node_affinity_policy.as_deref()))
    });
    found.map(|spread| spread.topology_key.as_str())
}

pub fn routes_by_hints(service: &ObjectMeta) -> bool {
    let modes = ["service.kubernetes.io/topology-aware-hints", "service.kubernetes.io/topology-mode"];
    modes.into_iter().find_map(|key| service.annotation(key)).is_some_and(|mode| mode.eq_ignore_ascii_case("auto"))
}

/// The patch that adds the exclusion to each of a DaemonSet's alternatives, keeping its own.
pub fn keep_off_virtual_nodes(daemon_set: &DaemonSet) -> Value {
    let own =
        daemon_set.spec.template.spec.as_ref().and_then(selector::required_terms).filter(|terms| !terms.is_empty());
    let mut terms = own.cloned().unwrap_or_else(|| vec![NodeSelectorTerm::default()]);
    let exclusion = selector::requirement(keys::NODE_TYPE.0, "NotIn", Some(keys::NODE_TYPE.1));
    terms.iter_mut().for_each(|term| term.match_expressions.get_or_insert_default().push(exclusion.clone()));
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
            assert_eq!(version(peer, home).is_ok(), fine, "{peer}");
        }
    }
}
