//! What the admission of home's platform put into a pod, and that would be wrong on a peer.
//!
//! A label *travels* if the foreign pod gets it. A pod's *foreign account* is a service account of the peer's that it
//! asks to run as, in place of its account at home.

use k8s_openapi::api::core::v1::{Pod, PodSpec, SELinuxOptions};

use crate::k8s::object::{MetaExt, StringMap, non_empty};
use crate::model::pod::cloud::POD_IDENTITY;
use crate::model::pod::references::containers_mut;
use crate::model::pod::tokens::foreign_account;
use crate::ownership::plan::{falls_under, is_our_key};

/// Every OpenShift node has this label, and so its virtual node does.
pub const OPENSHIFT_NODE: &str = "node.openshift.io/os_id";
/// OpenShift gives each namespace a range of IDs from here up.
const FIRST_ASSIGNED_ID: i64 = 1_000_000_000;
const AZURE_VARIABLES: &[&str] =
    &["AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_AUTHORITY_HOST"];

/// What a cloud's identity webhook adds to a pod.
struct CloudIdentity {
    /// The start of the name of its volume.
    volume_prefix: &'static str,
    variables: &'static [&'static str],
}

const CLOUD_IDENTITIES: [CloudIdentity; 4] = [
    CloudIdentity { volume_prefix: "aws-iam-token", variables: &["AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"] },
    CloudIdentity {
        volume_prefix: POD_IDENTITY,
        variables: &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
    },
    CloudIdentity { volume_prefix: "azure-identity-token", variables: AZURE_VARIABLES },
    CloudIdentity { volume_prefix: "azure-workload-identity-", variables: AZURE_VARIABLES },
];

/// Selectors may use any label, so all travel but those that the peer's own controllers set or act on.
pub fn label_travels(home: &Pod, key: &str) -> bool {
    // The peer's webhook would inject a second time, and the peer would refuse the result.
    let is_injected = key == "azure.workload.identity/use" && foreign_account(home).is_none();
    let is_of_home =
        ["topology.kubernetes.io/", "scheduling.x-k8s.io/pod-group"].iter().any(|prefix| key.starts_with(prefix));
    let is_ours = is_our_key(key) && key != crate::api::keys::GROUP;
    let is_kueues = falls_under(key, super::queue::KUEUE_PREFIX);
    !is_injected && !is_ours && !is_of_home && !is_kueues
}

/// Takes out of the spec what the peer's own admission must fill in anew.
pub fn rewrite(home: &Pod, node_labels: &StringMap, spec: &mut PodSpec) {
    if foreign_account(home).is_some() {
        drop_cloud_identity(spec);
    }
    // The IDs are dropped only for an OpenShift peer, which assigns its own. Any other peer would then run the image's
    // own user, who may be root.
    if node_labels.contains_key(OPENSHIFT_NODE)
        && let Some(constraint) = home.metadata.annotation("openshift.io/scc")
    {
        drop_assigned_ids(constraint, spec);
    }
}

/// Removes what home's cloud identity webhook injected. The peer's webhook keeps variables that are already set, so the
/// pod would otherwise ask for home's role with the peer's token.
fn drop_cloud_identity(spec: &mut PodSpec) {
    for identity in CLOUD_IDENTITIES {
        let is_injected = |volume: &str| volume.starts_with(identity.volume_prefix);
        let Some(volumes) = &mut spec.volumes else { return };
        if !volumes.iter().any(|volume| is_injected(&volume.name)) {
            continue;
        }
        volumes.retain(|volume| !is_injected(&volume.name));
        for container in containers_mut(spec) {
            if let Some(variables) = container.env {
                variables.retain(|variable| !identity.variables.contains(&variable.name.as_str()));
            }
            if let Some(mounts) = container.volume_mounts {
                mounts.retain(|mount| !is_injected(&mount.name));
            }
        }
    }
}

fn has_only_a_level(options: &SELinuxOptions) -> bool {
    *options == SELinuxOptions { level: options.level.clone(), ..SELinuxOptions::default() }
}

/// Removes the user, groups and SELinux level that home's OpenShift assigned. `constraint` names the
/// SecurityContextConstraints that admitted the pod. The foreign namespace has other ranges, so the peer would refuse
/// home's.
fn drop_assigned_ids(constraint: &str, spec: &mut PodSpec) {
    let is_assigned = |id: &mut i64| constraint.starts_with("restricted") || *id >= FIRST_ASSIGNED_ID;
    let clear = |user: &mut Option<i64>, selinux: &mut Option<SELinuxOptions>| {
        user.take_if(is_assigned);
        selinux.take_if(|options| has_only_a_level(options));
    };
    if let Some(context) = &mut spec.security_context {
        clear(&mut context.run_as_user, &mut context.se_linux_options);
        context.fs_group.take_if(is_assigned);
        let groups = context.supplemental_groups.take().into_iter().flatten();
        context.supplemental_groups = non_empty(groups.filter(|group| *group < FIRST_ASSIGNED_ID).collect());
    }
    let regular =
        spec.init_containers.iter_mut().flatten().chain(&mut spec.containers).map(|own| &mut own.security_context);
    let ephemeral = spec.ephemeral_containers.iter_mut().flatten().map(|own| &mut own.security_context);
    for context in regular.chain(ephemeral).flatten() {
        clear(&mut context.run_as_user, &mut context.se_linux_options);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{typed, yaml};
    use crate::model::pod::cloud::tie_to_home;

    const FOREIGN: &str = "{annotations: {spillway.dev/foreign-service-account: cloud}}";

    fn rewritten(metadata: &str, node_labels: &str, spec: &str) -> Value {
        let mut spec = typed(spec);
        rewrite(&typed(&format!("metadata: {metadata}")), &typed(node_labels), &mut spec);
        json!(spec)
    }

    #[test]
    fn assigned_ids_are_dropped_only_between_two_openshifts() {
        let spec = "{securityContext: {fsGroup: 1000630000, supplementalGroups: [5], seLinuxOptions: {level: 's0:c25,c15'}},
            containers: [{name: a, securityContext: {runAsUser: 1000630000}}, {name: b, securityContext: {runAsUser: 999}}]}";
        let dropped = "{securityContext: {supplementalGroups: [5]},
            containers: [{name: a, securityContext: {}}, {name: b, securityContext: {runAsUser: 999}}]}";
        let (admitted, openshift) =
            ("{annotations: {openshift.io/scc: nonroot-v2}}", "{node.openshift.io/os_id: rhcos}");
        for (metadata, labels, expected) in
            [(admitted, openshift, dropped), (admitted, "{}", spec), ("{}", openshift, spec)]
        {
            assert_eq!(rewritten(metadata, labels, spec), yaml(expected), "{metadata} {labels}");
        }
    }

    #[test]
    fn homes_cloud_identity_gives_way_to_an_account_of_the_peers() {
        let spec = "{volumes: [{name: aws-iam-token}], containers: [{name: a, volumeMounts: [{name: aws-iam-token, mountPath: /t}],
            env: [{name: AWS_ROLE_ARN}, {name: AZURE_CLIENT_ID}]}]}";
        let dropped = "{volumes: [], containers: [{name: a, volumeMounts: [], env: [{name: AZURE_CLIENT_ID}]}]}";
        assert_eq!([FOREIGN, "{}"].map(|metadata| rewritten(metadata, "{}", spec)), [dropped, spec].map(yaml));
        let travels = |metadata| label_travels(&typed(&format!("metadata: {metadata}")), "azure.workload.identity/use");
        assert_eq!([FOREIGN, "{}"].map(travels), [true, false]);
    }

    #[test]
    fn load_balancers_and_pod_identity_tie_a_pod_to_home() {
        for (metadata, spec, is_tied) in [
            ("{}", "readinessGates: [{conditionType: target-health.elbv2.k8s.aws/web}]", true),
            (FOREIGN, "readinessGates: [{conditionType: cloud.google.com/load-balancer-neg-ready}]", true),
            ("{}", "readinessGates: [{conditionType: example.com/own}]", false),
            ("{}", "volumes: [{name: eks-pod-identity-token}]", true),
            (FOREIGN, "volumes: [{name: eks-pod-identity-token}]", false),
        ] {
            assert_eq!(
                tie_to_home(&typed(&format!("{{metadata: {metadata}, spec: {{{spec}}}}}"))).is_some(),
                is_tied,
                "{spec}"
            );
        }
    }
}
