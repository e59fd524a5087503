//! What ties a pod to home's cloud.
//!
//! A *tie* is a reason why a pod would start on a peer but go wrong there, so placement keeps it home.

use k8s_openapi::api::core::v1::Pod;

use super::tokens::foreign_account;
use crate::api::condition::Cause;
use crate::api::reason::Reason;

const LOAD_BALANCER_GATES: [&str; 3] =
    ["target-health.elbv2.k8s.aws/", "target-health.alb.ingress.k8s.aws", "cloud.google.com/load-balancer-neg-ready"];

pub const POD_IDENTITY: &str = "eks-pod-identity-token";

/// Why the pod would run on a peer, but not work there. Placement never sends such a pod, but it can still go by a
/// toleration of its own.
pub fn tie_to_home(pod: &Pod) -> Option<Cause> {
    let spec = pod.spec.as_ref()?;
    let mut gates = spec.readiness_gates.iter().flatten().map(|gate| &gate.condition_type);
    let has_pod_identity = spec.volumes.iter().flatten().any(|volume| volume.name == POD_IDENTITY);
    let why = match gates.find(|gate| LOAD_BALANCER_GATES.iter().any(|prefix| gate.starts_with(prefix))) {
        Some(gate) => format!(
            "Its readiness gate {gate} is for a cloud load balancer that targets pods, and that reaches none on a peer. Have it target nodes, or an ingress controller at home."
        ),
        None if has_pod_identity && foreign_account(pod).is_none() => {
            format!(
                "Its volume {POD_IDENTITY} is for EKS Pod Identity, whose agent runs only on home's nodes. Use IAM roles for service accounts, or an account of the peer's."
            )
        }
        None => return None,
    };
    Some(Cause::new(Reason::TiedToHome, format!("This pod would not work on a peer. {why}")))
}
