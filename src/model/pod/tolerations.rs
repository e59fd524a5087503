//! The tolerations that say how long a pod stays on a node that is NotReady or unreachable.

use k8s_openapi::api::core::v1::Toleration;

/// The API server gives tolerations of this length to every pod that states none.
pub const DEFAULT_SECONDS: i64 = 300;

pub fn is_about_outages(toleration: &Toleration) -> bool {
    matches!(toleration.key.as_deref(), Some("node.kubernetes.io/not-ready" | "node.kubernetes.io/unreachable"))
        && matches!(toleration.effect.as_deref(), None | Some("" | "NoExecute"))
}

/// Whether the tolerations about outages are those that the API server adds.
pub fn have_default_times(tolerations: &[Toleration]) -> bool {
    let mut about_outages = tolerations.iter().filter(|own| is_about_outages(own)).peekable();
    about_outages.peek().is_some() && about_outages.all(|own| own.toleration_seconds == Some(DEFAULT_SECONDS))
}
