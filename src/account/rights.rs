//! The rights that the operator needs on a peer. `invite` grants these, and the operator checks for them.
//!
//! The lender is the peer's admin, and the borrower is home. An optional right is a term, which the lender grants with
//! the flag in the `_FLAG` constant beside it. To reflect a kind is to copy its objects to the peer.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec};
use k8s_openapi::api::rbac::v1::PolicyRule;

use crate::k8s::names::is_dns_label;

/// The verbs that may be used on some resources of one API group.
#[derive(Clone, Copy)]
pub struct Right {
    group: &'static str,
    resources: &'static [&'static str],
    verbs: &'static [&'static str],
}

impl Right {
    pub const fn new(group: &'static str, resources: &'static [&'static str], verbs: &'static [&'static str]) -> Self {
        Self { group, resources, verbs }
    }

    pub fn rule(self) -> PolicyRule {
        rule(self.group, self.resources, self.verbs)
    }

    /// The rule that grants this right only on the object of this name.
    pub fn rule_for(self, name: &str) -> PolicyRule {
        PolicyRule { resource_names: Some(vec![name.to_owned()]), ..self.rule() }
    }
}

const MANAGE: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];
const READ: &[&str] = &["get", "list", "watch"];

/// The rights that every account has within each of its foreign namespaces.
pub const WORKLOAD: &[Right] = &[
    Right::new("", &["pods", "secrets", "configmaps", "services", "persistentvolumeclaims"], MANAGE),
    Right::new("", &["pods/log"], &["get"]),
    Right::new("", &["pods/exec", "pods/attach", "pods/portforward"], &["get", "create"]),
    Right::new("", &["pods/status", "pods/ephemeralcontainers", "pods/resize"], &["patch"]),
    Right::new("", &["events"], READ),
    Right::new("apps", &["replicasets"], MANAGE),
    Right::new("discovery.k8s.io", &["endpointslices"], MANAGE),
    Right::new("networking.k8s.io", &["ingresses", "networkpolicies"], MANAGE),
    Right::new("metrics.k8s.io", &["pods"], &["get", "list"]),
    // Bound within a namespace, this right reaches only that namespace's own object, to restore our labels on it.
    Right::new("", &["namespaces"], &["patch"]),
];

/// A borrower's disruption budget can hold up the lender's drains, so this right is a term of its own.
pub const BUDGETS: Right = Right::new("policy", &["poddisruptionbudgets"], MANAGE);
pub const BUDGETS_FLAG: &str = "--disruption-budgets";

/// The right to claim devices, within each foreign namespace.
pub const DEVICE_CLAIMS: Right = Right::new("resource.k8s.io", &["resourceclaims"], MANAGE);
/// The right to count devices, across the cluster. The claims tell which devices the peer's other users hold.
pub const DEVICE_VIEW: Right =
    Right::new("resource.k8s.io", &["deviceclasses", "resourceclaims", "resourceslices"], &["list", "watch"]);
pub const DEVICES_FLAG: &str = "--devices";

/// The right to see all pods of the cluster. Without it, home takes the peer's nodes to hold only home's pods.
pub const POD_VIEW: Right = Right::new("", &["pods"], &["list", "watch"]);
pub const READ_PODS_FLAG: &str = "--read-pods";

pub const REFLECT_FLAG: &str = "--reflect";

/// Rancher's webhook demands this right of whoever sets a Pod Security label. Other clusters ignore it.
pub const RANCHER_POD_SECURITY: Right = Right::new("management.cattle.io", &["projects"], &["updatepsa"]);

/// With a kind of one of these API groups, an account could get round its own limits.
const NEVER_REFLECTED: [&str; 3] = ["rbac.authorization.k8s.io", "resource.k8s.io", "spillway.dev"];

/// The rights that the operator needs outside any namespace.
pub fn cluster_wide(makes_namespaces: bool) -> Vec<Right> {
    let mut rights = vec![Right::new("", &["namespaces", "nodes"], READ)];
    if makes_namespaces {
        rights.push(Right::new("", &["namespaces"], &["create", "delete"]));
    }
    rights
}

/// A kind of object, as RBAC names it.
pub struct GroupResource<'a> {
    pub group: &'a str,
    /// The kind's plural name, such as `pods`.
    pub resource: &'a str,
}

impl<'a> GroupResource<'a> {
    /// Reads a kind that is written as `resource.group`.
    pub fn parse(kind: &'a str) -> Option<Self> {
        let (resource, group) = kind.split_once('.')?;
        Some(Self { group, resource })
    }
}

/// The built-in kinds that some account may create in its namespaces.
pub fn managed_kinds<'a>() -> Vec<GroupResource<'a>> {
    let mut kinds = Vec::new();
    for right in WORKLOAD.iter().chain([&BUDGETS, &DEVICE_CLAIMS]) {
        if right.verbs == MANAGE {
            kinds.extend(right.resources.iter().map(|resource| GroupResource { group: right.group, resource }));
        }
    }
    kinds
}

pub(super) fn strings(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| (*text).to_owned()).collect()
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    PolicyRule {
        api_groups: Some(vec![group.to_owned()]),
        resources: Some(strings(resources)),
        verbs: strings(verbs),
        ..PolicyRule::default()
    }
}

/// Whether an account can be allowed to copy this kind, written as `resource.group`, besides the built-in ones.
pub fn may_reflect(kind: &str) -> bool {
    let Some(GroupResource { group, resource }) = GroupResource::parse(kind) else { return false };
    let is_domain = group.contains('.') && group.split('.').all(is_dns_label);
    is_dns_label(resource) && is_domain && !NEVER_REFLECTED.contains(&group)
}

/// The rule that lets an account manage the objects of a kind that is written as `resource.group`.
pub(super) fn rule_for_kind(kind: &str) -> PolicyRule {
    let (resource, group) = kind.split_once('.').unwrap_or_default();
    rule(group, &[resource], MANAGE)
}

/// A question to the peer's API server: may we use one verb on one resource?
pub struct Question {
    /// The verb and the resource, for a message.
    pub wording: String,
    pub review: SelfSubjectAccessReview,
}

impl Question {
    /// `path` is a resource, or a resource and its subresource with a slash between them.
    fn new(group: &str, path: &str, verb: &str) -> Self {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let attributes = ResourceAttributes {
            group: Some(group.to_owned()),
            resource: Some(resource.to_owned()),
            subresource: Some(subresource.to_owned()),
            verb: Some(verb.to_owned()),
            ..ResourceAttributes::default()
        };
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), non_resource_attributes: None };
        Self {
            wording: format!("{verb} {path}"),
            review: SelfSubjectAccessReview { spec, ..SelfSubjectAccessReview::default() },
        }
    }
}

/// The questions that tell whether we have these rights. Asking about every verb would take a hundred calls, so each
/// resource is asked about only with the last of its verbs, which is the most powerful.
pub fn questions(rights: &[Right]) -> Vec<Question> {
    let mut questions = Vec::new();
    for right in rights {
        let verb = right.verbs.last().copied().unwrap_or_default();
        for path in right.resources {
            questions.push(Question::new(right.group, path, verb));
        }
    }
    questions
}
