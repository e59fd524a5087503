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

/// What the condition `PodsReachable` or `PoliciesEnforced` says of the peer as it is now.
pub fn test_result(peer: &ForeignCluster, condition_type: &str) -> TestResult {
    let status = peer.status.as_ref().filter(|status| status.tested == Some(setup_digest(peer)));
    match status.and_then(|status| condition::find(&status.conditions, condition_type)) {
        Some(result) if result.status == "True" => TestResult::Passed,
        Some(result) if result.reason == Reason::NotTested => TestResult::Inconclusive(result.message.clone()),
        Some(result) => TestResult::Failed(result.message.clone()),
        None => TestResult::Pending,
    }
}
