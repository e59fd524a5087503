//! The size that a pod keeps on the peer while its resize is deferred. A *size* is a spec's CPU and memory.

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodSpec, ResourceRequirements};

use super::edits::Sent;
use crate::k8s::resources::Quantities;
use crate::model::pod::containers;

/// The home pod's spec with the size that the pod has on the peer, or `None` if the two sizes are the same. Once the
/// foreign pod is gone, the home pod's status tells the size.
pub fn earlier_size(home: &Pod, foreign: Option<&Pod>) -> Option<PodSpec> {
    let wanted = home.spec.as_ref()?;
    let mut earlier = wanted.clone();
    match foreign {
        // We sent the wanted size, so any difference was made by the peer's admission and is no resize.
        Some(foreign) if Sent::read(foreign).has_size_of(wanted) => return None,
        Some(foreign) => set_size(&mut earlier, foreign.spec.as_ref()?),
        None => set_size(&mut earlier, &reported_size(home)?),
    }
    (earlier != *wanted).then_some(earlier)
}

fn reported_size(home: &Pod) -> Option<PodSpec> {
    let status = home.status.as_ref()?;
    let container = |status: &ContainerStatus| {
        let mut resources = status.resources.clone()?;
        resources.requests = status.allocated_resources.clone().or(resources.requests);
        Some(Container { name: status.name.clone(), resources: Some(resources), ..Container::default() })
    };
    let statuses = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    Some(PodSpec {
        containers: statuses.filter_map(container).collect(),
        resources: status.resources.clone(),
        ..PodSpec::default()
    })
}

/// Gives the pod and its containers the size that they have in `size`. A container that it lacks stays as it is.
pub fn set_size(spec: &mut PodSpec, size: &PodSpec) {
    if spec.resources.is_some() && size.resources.is_some() {
        copy(&mut spec.resources, size.resources.as_ref());
    }
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        if let Some(sized) = containers(size).find(|sized| sized.name == container.name) {
            copy(&mut container.resources, sized.resources.as_ref());
        }
    }
}

fn copy(to: &mut Option<ResourceRequirements>, from: Option<&ResourceRequirements>) {
    let Some(to) = to else { return };
    copy_amounts(&mut to.requests, from.and_then(|from| from.requests.as_ref()));
    copy_amounts(&mut to.limits, from.and_then(|from| from.limits.as_ref()));
}

fn copy_amounts(to: &mut Option<Quantities>, from: Option<&Quantities>) {
    let mut amounts = to.take().unwrap_or_default();
    for name in ["cpu", "memory"] {
        match from.and_then(|from| from.get(name)) {
            Some(amount) => amounts.insert(name.to_owned(), amount.clone()),
            None => amounts.remove(name),
        };
    }
    *to = Some(amounts).filter(|amounts| !amounts.is_empty());
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::keys;
    use crate::fixtures::typed;
    use crate::k8s::object::MetaExt;

    fn spec(cpu: &str) -> String {
        format!("{{containers: [{{name: main, resources: {{requests: {{cpu: {cpu}, x/gpu: '1'}}}}}}]}}")
    }

    fn foreign(sent: &str, live: &str) -> Pod {
        let mut pod: Pod = typed(&format!("spec: {}", spec(live)));
        pod.metadata.annotate(keys::SENT, json!(Sent::of(&typed(&spec(sent)))).to_string());
        pod
    }

    #[test]
    fn the_earlier_size_is_the_foreign_pods_or_else_the_last_one_reported() {
        let reported = "{containerStatuses: [{name: main, resources: {requests: {cpu: 30m}}}]}";
        for (foreign, status, expected) in [
            (Some(foreign("20m", "20m")), reported, Some("20m")),
            (Some(foreign("200m", "200m")), reported, None),
            (Some(foreign("200m", "1m")), reported, None),
            (None, reported, Some("30m")),
            (None, "{containerStatuses: [{name: main}]}", None),
        ] {
            let home = typed(&format!("{{spec: {}, status: {status}}}", spec("200m")));
            assert_eq!(earlier_size(&home, foreign.as_ref()), expected.map(|cpu| typed(&spec(cpu))), "{foreign:?}");
        }
    }
}
