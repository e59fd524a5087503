//! Pod fields behind feature gates. An API server whose gate is off removes such a field without an error.

use k8s_openapi::api::core::v1::PodSpec;

use super::{containers, is_sidecar};

/// A field of a pod's spec that only some API servers keep.
#[derive(Debug)]
pub struct Field {
    pub path: &'static str,
    /// The minor version from which the field's gate is on by default, if there is one yet.
    pub since: Option<u32>,
    is_set: fn(&PodSpec) -> bool,
}

impl PartialEq for Field {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path
    }
}

/// The versions are those of `test/compatibility_lifecycle/reference/feature_list.md` in Kubernetes.
static FIELDS: [Field; 10] = [
    Field { path: "hostUsers", since: Some(33), is_set: |spec| spec.host_users == Some(false) },
    Field {
        path: "securityContext.procMount",
        since: Some(33),
        is_set: |spec| {
            let mut contexts = containers(spec).flat_map(|container| &container.security_context);
            contexts.any(|context| context.proc_mount.as_deref() == Some("Unmasked"))
        },
    },
    Field {
        path: "securityContext.seLinuxChangePolicy",
        since: Some(33),
        is_set: |spec| spec.security_context.iter().any(|context| context.se_linux_change_policy.is_some()),
    },
    Field {
        path: "securityContext.supplementalGroupsPolicy",
        since: Some(33),
        is_set: |spec| {
            spec.security_context.iter().any(|context| context.supplemental_groups_policy.as_deref() == Some("Strict"))
        },
    },
    Field {
        path: "resources",
        since: Some(34),
        is_set: |spec| spec.resources.iter().any(|stated| stated.limits.is_some() || stated.requests.is_some()),
    },
    Field {
        path: "containers.restartPolicy",
        since: Some(35),
        is_set: |spec| {
            let others = spec.init_containers.iter().flatten().filter(|container| !is_sidecar(container));
            others.chain(&spec.containers).any(|container| container.restart_policy.is_some())
                || containers(spec).any(|container| container.restart_policy_rules.is_some())
        },
    },
    Field {
        path: "env.valueFrom.fileKeyRef",
        since: Some(35),
        is_set: |spec| {
            let variables = containers(spec).flat_map(|container| &container.env).flatten();
            variables.flat_map(|variable| &variable.value_from).any(|source| source.file_key_ref.is_some())
        },
    },
    Field { path: "hostnameOverride", since: Some(35), is_set: |spec| spec.hostname_override.is_some() },
    Field {
        path: "volumes.image",
        since: Some(35),
        is_set: |spec| spec.volumes.iter().flatten().any(|volume| volume.image.is_some()),
    },
    Field {
        path: "lifecycle.stopSignal",
        since: None,
        is_set: |spec| containers(spec).flat_map(|container| &container.lifecycle).any(|own| own.stop_signal.is_some()),
    },
];

/// The versioned fields that the spec sets.
pub fn used_by(spec: &PodSpec) -> impl Iterator<Item = &'static Field> {
    FIELDS.iter().filter(|field| (field.is_set)(spec))
}

/// The first field that was sent, and that the server's answer lacks.
pub fn dropped(sent: &PodSpec, answer: &PodSpec) -> Option<&'static Field> {
    used_by(sent).find(|field| !(field.is_set)(answer))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;

    #[test]
    fn each_field_is_missed_when_the_answer_lacks_it() {
        let plain: PodSpec =
            typed("{hostUsers: true, containers: [{name: c}], initContainers: [{name: i, restartPolicy: Always}]}");
        assert_eq!(used_by(&plain).next(), None);
        let specs = [
            "hostUsers: false",
            "containers: [{name: c, securityContext: {procMount: Unmasked}}]",
            "securityContext: {seLinuxChangePolicy: Recursive}",
            "securityContext: {supplementalGroupsPolicy: Strict}",
            "resources: {limits: {cpu: '1'}}",
            "initContainers: [{name: i, restartPolicy: Never}]",
            "containers: [{name: c, env: [{name: A, valueFrom: {fileKeyRef: {key: k, path: p, volumeName: v}}}]}]",
            "hostnameOverride: h",
            "volumes: [{name: v, image: {reference: model}}]",
            "containers: [{name: c, lifecycle: {stopSignal: SIGINT}}]",
        ];
        assert_eq!(specs.len(), FIELDS.len());
        for (spec, field) in specs.into_iter().zip(&FIELDS) {
            let sent = typed(spec);
            assert_eq!((dropped(&sent, &plain), dropped(&sent, &sent)), (Some(field), None), "{spec}");
        }
    }
}
