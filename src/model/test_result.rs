//! What the operator's tests of a peer have shown, as the ForeignCluster's status records it.

use crate::api::reason::Reason;
use crate::api::{ForeignCluster, condition};
use crate::k8s::names;

/// What is known from one test of a peer.
#[derive(Clone, Debug, PartialEq)]
pub enum TestResult {
    Passed,
    /// The test has yet to run, or is running.
    Pending,
    /// The test could not be run, for this reason.
    Inconclusive(String),
    /// The test failed, and this says what to do.
    Failed(String),
}

/// Identifies the cluster and the network settings for which a result holds. With others, the tests run again.
pub fn setup_digest(peer: &ForeignCluster) -> String {
    let cluster_id = peer.status.as_ref().and_then(|status| status.cluster_id.as_ref());
    names::digest(&(cluster_id, &peer.spec.network))
}

/// Whether a test's condition with this reason says that the test could not be run.
pub fn is_inconclusive(reason: &str) -> bool {
    [Reason::NotTested, Reason::TunnelDown].iter().any(|known| known.name() == reason)
}

/// What the condition `PodsReachable` or `PoliciesEnforced` says of the peer as it is now.
pub fn test_result(peer: &ForeignCluster, condition_type: &str) -> TestResult {
    let status = peer.status.as_ref().filter(|status| status.tested == Some(setup_digest(peer)));
    let has_network = status.is_some_and(|status| condition::holds(&status.conditions, condition::NETWORK_READY));
    match status.and_then(|status| condition::find(&status.conditions, condition_type)) {
        Some(result) if result.status == "True" => TestResult::Passed,
        // The tunnel has come up since, which starts the test.
        Some(result) if result.reason == Reason::TunnelDown && has_network => TestResult::Pending,
        Some(result) if is_inconclusive(&result.reason) => TestResult::Inconclusive(result.message.clone()),
        Some(result) => TestResult::Failed(result.message.clone()),
        None => TestResult::Pending,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;

    #[test]
    fn a_test_that_waited_for_the_tunnel_is_under_way_once_that_is_up() {
        let time = "lastTransitionTime: '2026-01-01T00:00:00Z'";
        for (network, expected) in [("False", TestResult::Inconclusive("Down.".into())), ("True", TestResult::Pending)]
        {
            let mut peer: ForeignCluster = typed(&format!(
                "{{metadata: {{}}, spec: {{kubeconfigSecretRef: {{name: s}}}}, status: {{conditions: [
                    {{type: PodsReachable, status: 'False', reason: TunnelDown, message: Down., {time}}},
                    {{type: NetworkReady, status: '{network}', reason: Any, message: '', {time}}}]}}}}"
            ));
            peer.status.as_mut().unwrap().tested = Some(setup_digest(&peer));
            assert_eq!(test_result(&peer, condition::PODS_REACHABLE), expected);
        }
    }
}
