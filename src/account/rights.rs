//! The rights that the operator needs on a peer. `invite` grants these, and the operator checks for them.

use serde_json::{Value, json};

/// An API group, its resources, and the verbs on them.
pub type Right = (&'static str, &'static [&'static str], &'static [&'static str]);

const MANAGE: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];
const READ: &[&str] = &["get", "list", "watch"];

/// Within each foreign namespace.
pub const WORKLOAD: &[Right] = &[
    ("", &["pods", "secrets", "configmaps", "services", "persistentvolumeclaims"], MANAGE),
    ("", &["pods/log"], &["get"]),
    ("", &["pods/exec", "pods/attach", "pods/portforward"], &["get", "create"]),
    ("", &["pods/status", "pods/ephemeralcontainers", "pods/resize"], &["patch"]),
    ("", &["events"], READ),
    ("apps", &["replicasets"], MANAGE),
    ("discovery.k8s.io", &["endpointslices"], MANAGE),
    ("networking.k8s.io", &["ingresses", "networkpolicies"], MANAGE),
    ("metrics.k8s.io", &["pods"], &["get", "list"]),
];

/// Bound within a namespace, this reaches that namespace's own object. Accounts of the first release lack it.
pub const RELABEL: Right = ("", &["namespaces"], &["patch"]);

pub fn cluster_wide(reads_all_pods: bool, makes_namespaces: bool) -> Vec<Right> {
    let mut rights: Vec<Right> = vec![("", &["namespaces", "nodes"], READ)];
    rights.extend(reads_all_pods.then_some::<Right>(("", &["pods"], &["list", "watch"])));
    rights.extend(makes_namespaces.then_some::<Right>(("", &["namespaces"], &["create", "delete"])));
    rights
}

pub fn rules(rights: &[Right]) -> Vec<Value> {
    rights
        .iter()
        .map(|(group, resources, verbs)| json!({"apiGroups": [group], "resources": resources, "verbs": verbs}))
        .collect()
}

/// Questions for a SelfSubjectAccessReview, each with its wording. Asking about every verb would take a
/// hundred calls, so each resource is asked about with the last, most telling of its verbs.
pub fn questions(rights: &[Right]) -> Vec<(String, Value)> {
    let each = rights.iter().flat_map(|(group, resources, verbs)| {
        resources.iter().map(move |resource| (group, resource, verbs.last().copied().unwrap_or_default()))
    });
    each.map(|(group, path, verb)| {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        (format!("{verb} {path}"), json!({"spec": {"resourceAttributes": {"group": group, "resource": resource, "subresource": subresource, "verb": verb}}}))
    })
    .collect()
}
