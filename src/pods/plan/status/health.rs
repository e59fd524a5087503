//! The health of a container's devices, as far as home's API server accepts it.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{Container, ResourceClaim, ResourceStatus};

use crate::k8s::object::non_empty;

/// Home would refuse the whole status for a resource that its container does not ask for, or for a malformed entry.
pub(super) fn of_own_devices(
    container: &Container,
    theirs: Option<Vec<ResourceStatus>>,
) -> Option<Vec<ResourceStatus>> {
    let mut statuses = theirs?;
    let resources = container.resources.as_ref()?;
    let requested = resources.requests.iter().flatten().map(|(name, _)| name.clone());
    let mut own: HashSet<_> = requested.chain(resources.claims.iter().flatten().map(status_name)).collect();
    statuses.retain(|status| own.remove(&status.name));
    for devices in statuses.iter_mut().flat_map(|status| &mut status.resources) {
        let mut seen = HashSet::new();
        devices.retain(|device| {
            matches!(device.health.as_deref(), Some("Healthy" | "Unhealthy" | "Unknown"))
                && seen.insert(device.resource_id.clone())
        });
    }
    non_empty(statuses)
}

fn status_name(claim: &ResourceClaim) -> String {
    match &claim.request {
        Some(request) => format!("claim:{}/{request}", claim.name),
        None => format!("claim:{}", claim.name),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::report;
    use crate::fixtures::{at, direct, home_pod, project, yaml};
    use crate::model::pod::holds;
    use crate::model::pod::home::HomePod;
    use crate::pods::plan::lifecycle::Observed;

    #[test]
    fn home_shows_a_failed_device_and_a_restart_of_all_containers() {
        let home: HomePod = project(&home_pod(
            "spec: {containers: [{name: main, resources: {requests: {x/gpu: '1'}, claims: [{name: nic, request: a}]}}]}",
        ));
        let failed = "{resourceID: a, health: Unhealthy}";
        let foreign = project(&home_pod(&format!(
            "status: {{startTime: '2026-01-01T00:00:00Z', conditions: [{{type: AllContainersRestarting, status: 'True'}}],
              containerStatuses: [{{name: main, allocatedResourcesStatus: [{{name: x/injected}}, {{name: 'claim:nic/a'}},
                {{name: x/gpu, resources: [{failed}, {failed}, {{resourceID: b, health: Odd}}]}}]}}]}}"
        )));
        let shown = report(&home.open().outline, &Observed::Live(std::sync::Arc::new(foreign)), None, &direct(), at(0));
        assert!(holds(&shown, "AllContainersRestarting"));
        assert_eq!(
            json!(shown)["status"]["containerStatuses"][0]["allocatedResourcesStatus"],
            yaml(&format!("[{{name: 'claim:nic/a'}}, {{name: x/gpu, resources: [{failed}]}}]"))
        );
    }
}
