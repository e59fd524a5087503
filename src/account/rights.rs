//! The rights that the operator needs on a peer. `invite` grants these, and the operator checks for them.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use k8s_openapi::api::rbac::v1::PolicyRule;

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

/// A borrower's budget can hold up the lender's drains, so this is a term of its own.
pub const BUDGETS: Right = ("policy", &["poddisruptionbudgets"], MANAGE);
pub const BUDGETS_FLAG: &str = "--disruption-budgets";
/// Within each foreign namespace.
pub const DEVICE_CLAIMS: Right = ("resource.k8s.io", &["resourceclaims"], MANAGE);
/// Across the cluster. The claims tell which devices other tenants hold.
pub const DEVICE_VIEW: Right =
    ("resource.k8s.io", &["deviceclasses", "resourceclaims", "resourceslices"], &["list", "watch"]);
pub const DEVICES_FLAG: &str = "--devices";
/// Across the cluster. Without it, home takes the peer's nodes to hold only its own pods.
pub const POD_VIEW: Right = ("", &["pods"], &["list", "watch"]);
pub const READ_PODS_FLAG: &str = "--read-pods";
pub const REFLECT_FLAG: &str = "--reflect";
/// Rancher's webhook demands this of whoever sets a Pod Security label. It means nothing elsewhere.
pub const RANCHER_POD_SECURITY: Right = ("management.cattle.io", &["projects"], &["updatepsa"]);

pub fn cluster_wide(makes_namespaces: bool) -> Vec<Right> {
    let mut rights: Vec<Right> = vec![("", &["namespaces", "nodes"], READ)];
    rights.extend(makes_namespaces.then_some::<Right>(("", &["namespaces"], &["create", "delete"])));
    rights
}

/// The plural and the group of each built-in kind that some account may create in its namespaces.
pub fn managed_kinds<'a>() -> Vec<(&'a str, &'a str)> {
    let managed = WORKLOAD.iter().chain([&BUDGETS, &DEVICE_CLAIMS]).filter(|(.., verbs)| *verbs == MANAGE);
    managed.flat_map(|(group, resources, _)| resources.iter().map(|resource| (*resource, *group))).collect()
}

pub fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| (*text).to_owned()).collect()
}

pub fn rule((group, resources, verbs): Right) -> PolicyRule {
    PolicyRule {
        api_groups: Some(strings(&[group])),
        resources: Some(strings(resources)),
        verbs: strings(verbs),
        ..PolicyRule::default()
    }
}

/// Whether `resource.group` can be a further kind. Those that are left out would get round the account's own limits.
pub fn may_reflect(kind: &str) -> bool {
    let Some((resource, group)) = kind.split_once('.') else { return false };
    let is_named_well =
        group.contains('.') && [resource].into_iter().chain(group.split('.')).all(crate::k8s::names::is_dns_label);
    is_named_well && !["rbac.authorization.k8s.io", "resource.k8s.io", "spillway.dev"].contains(&group)
}

pub fn rule_for_kind(kind: &str) -> PolicyRule {
    let (resource, group) = kind.split_once('.').unwrap_or_default();
    PolicyRule {
        api_groups: Some(strings(&[group])),
        resources: Some(strings(&[resource])),
        verbs: strings(MANAGE),
        ..PolicyRule::default()
    }
}

/// The right on the one object of this name.
pub fn rule_for(name: &str, right: Right) -> PolicyRule {
    PolicyRule { resource_names: Some(strings(&[name])), ..rule(right) }
}

/// Questions for a SelfSubjectAccessReview, each with its wording. Asking about every verb would take a
/// hundred calls, so each resource is asked about with the last, most telling of its verbs.
pub fn questions(rights: &[Right]) -> Vec<(String, SelfSubjectAccessReview)> {
    let each = rights.iter().flat_map(|(group, resources, verbs)| {
        resources.iter().map(move |resource| (group, resource, verbs.last().copied().unwrap_or_default()))
    });
    each.map(|(group, path, verb)| {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let wording = format!("{verb} {path}");
        let [group, resource, subresource, verb] =
            [group, resource, subresource, verb].map(|text| Some(text.to_owned()));
        let resource_attributes =
            Some(ResourceAttributes { group, resource, subresource, verb, ..ResourceAttributes::default() });
        let spec = SelfSubjectAccessReviewSpec { resource_attributes, non_resource_attributes: None };
        (wording, SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() })
    })
    .collect()
}
