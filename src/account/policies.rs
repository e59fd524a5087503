//! The two admission policies of a scoped account: one on the account's own calls, and one on all workloads that enter
//! its namespaces, whoever makes them. Their rules are CEL expressions.
//!
//! `Grant` is all that the peer's admin allows, and `Terms` is the part that the operator reads. A namespace is the
//! account's if its label `TENANT` names the account. It is also `RESERVED` if the admin made it, not the account.

use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MatchResources, NamedRuleWithOperations, ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding, ValidatingAdmissionPolicyBindingSpec, ValidatingAdmissionPolicySpec, Validation,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::DynamicObject;
use serde_json::json;

use super::rights::strings;
use super::{Grant, NAMESPACE_PREFIX, POD_SECURITY_LABEL, RBAC, SERVICE_ACCOUNT, Terms};
use crate::api::keys;
use crate::k8s::object::{manifest, string_map};

/// Exempts an object that is being deleted. If the terms have become stricter since it was made, the update that
/// removes its finalizers must still pass.
const IS_BEING_DELETED: &str = "has(object.metadata.deletionTimestamp)";
/// The plugins DefaultTolerationSeconds and PodTolerationRestriction give ordinary pods these tolerations.
const ADDED_BY_ADMISSION: [&str; 3] =
    ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable", "node.kubernetes.io/memory-pressure"];

/// What must hold for each request about one resource.
struct Rule {
    resource: &'static str,
    expression: String,
    /// What the API server says when it refuses a request.
    message: String,
}

impl Rule {
    fn new(resource: &'static str, expression: impl Into<String>, message: impl Into<String>) -> Self {
        Self { resource, expression: expression.into(), message: message.into() }
    }

    fn into_validation(self) -> Validation {
        Validation {
            expression: format!("request.resource.resource != '{}' || ({})", self.resource, self.expression),
            message: Some(self.message),
            reason: Some("Forbidden".to_owned()),
            message_expression: None,
        }
    }
}

/// Writes a value as a CEL literal. JSON strings and lists are valid CEL, so the admin's text cannot become code.
fn literal(value: impl serde::Serialize) -> String {
    json!(value).to_string()
}

/// The value of a label of the CEL variable `object`, or the empty string.
fn label(object: &str, key: &str) -> String {
    format!("{object}.metadata.?labels[?{}].orValue('')", literal(key))
}

/// Holds if the namespace in the CEL variable `object` is one of the account's.
fn is_own(object: &str, terms: &Terms) -> String {
    format!("{} == {}", label(object, keys::TENANT), literal(&terms.account))
}

/// Holds for every other operation, and for this one if `expression` does.
fn on(operation: &str, expression: &str) -> String {
    format!("request.operation != '{operation}' || ({expression})")
}

/// Holds if an update changes none of these fields of the object's `metadata` or `status`.
fn keeps(part: &str, fields: &[&str]) -> String {
    let comparisons: Vec<_> =
        fields.iter().map(|field| format!("object.{part}.?{field} == oldObject.{part}.?{field}")).collect();
    comparisons.join(" && ")
}

/// Holds if a request neither sets nor changes this field of the spec.
fn leaves_alone(field: &str) -> String {
    format!("object.spec.?{field}.orValue('') == (oldObject == null ? '' : oldObject.spec.?{field}.orValue(''))")
}

/// The rules for a namespace that the account creates.
fn new_namespace_rules(terms: &Terms) -> Vec<Rule> {
    let has_pod_security = format!("{} == {}", label("object", POD_SECURITY_LABEL), literal(&terms.pod_security));
    let our_labels =
        [keys::TENANT, POD_SECURITY_LABEL, keys::HOME, keys::PEER, keys::NAMESPACE, "kubernetes.io/metadata.name"];
    let has_only_our_labels = format!("object.metadata.?labels.orValue({{}}).all(k, k in {})", literal(our_labels));
    let has_no_other_metadata = "!has(object.metadata.annotations) && !has(object.metadata.finalizers) && !has(object.metadata.ownerReferences)";
    let has_free_name =
        format!("!object.metadata.name.matches('^(kube-|{NAMESPACE_PREFIX}|spillway-network|spillway-system$)')");
    vec![
        Rule::new(
            "namespaces",
            on("CREATE", &is_own("object", terms)),
            format!("a new namespace must have the label {}={}", keys::TENANT, terms.account),
        ),
        Rule::new(
            "namespaces",
            on("CREATE", &has_pod_security),
            format!("a new namespace must have the label {POD_SECURITY_LABEL}={}", terms.pod_security),
        ),
        Rule::new(
            "namespaces",
            on("CREATE", &format!("{has_no_other_metadata} && {has_only_our_labels}")),
            "a new namespace may have only Spillway's labels, and no other metadata",
        ),
        Rule::new("namespaces", on("CREATE", &has_free_name), "this namespace name is reserved"),
    ]
}

/// The rules for a namespace that the account changes or deletes.
fn existing_namespace_rules(terms: &Terms) -> Vec<Rule> {
    let made_by_account = format!("{} && {} == ''", is_own("oldObject", terms), label("oldObject", keys::RESERVED));
    let keeps_other_metadata = keeps("metadata", &["annotations", "finalizers", "ownerReferences"]);
    let keeps_other_labels = format!(
        "[object, oldObject].all(o, o.metadata.labels.all(k, k in {} || object.metadata.labels[?k] == oldObject.metadata.labels[?k]))",
        literal([keys::HOME, keys::PEER, keys::NAMESPACE])
    );
    vec![
        Rule::new(
            "namespaces",
            on("UPDATE", &format!("{made_by_account} && {keeps_other_metadata} && {keeps_other_labels}")),
            "this account cannot patch a namespace, except to put Spillway's labels back on one that it made",
        ),
        Rule::new(
            "namespaces",
            on("DELETE", &made_by_account),
            "only namespaces that this account made may be deleted",
        ),
    ]
}

/// The rules for the account's own calls.
fn account_rules(terms: &Terms) -> Vec<Rule> {
    let is_the_account = format!(
        "s.kind == 'ServiceAccount' && s.name == '{SERVICE_ACCOUNT}' && s.?namespace.orValue('') == {}",
        literal(terms.namespace())
    );
    let binds_workload_role = format!(
        "object.roleRef.kind == 'ClusterRole' && object.roleRef.name == {} && object.?subjects.orValue([]).all(s, {is_the_account})",
        literal(terms.workload_role())
    );
    let is_short_lived = format!("object.spec.?expirationSeconds.orValue(3600) <= {}", terms.token_seconds);
    let mut rules = new_namespace_rules(terms);
    rules.extend(existing_namespace_rules(terms));
    rules.extend([
        // The account may write a pod's status, for readiness gates. But a tunnel lets home reach whatever address is
        // in the status of the account's pods, so a forged one would open other pods or nodes to home.
        Rule::new(
            "pods",
            keeps("status", &["podIP", "podIPs", "hostIP", "hostIPs"]),
            "a pod's addresses may not be changed",
        ),
        Rule::new(
            "rolebindings",
            is_own("namespaceObject", terms),
            "roles may be bound only in this account's namespaces",
        ),
        Rule::new("rolebindings", binds_workload_role, "only the workload role may be bound, and only to this account"),
        Rule::new("serviceaccounts", is_short_lived, terms.token_limit()),
    ]);
    rules
}

/// The rules for all that enters the account's namespaces.
fn workload_rules(grant: &Grant) -> Vec<Rule> {
    let Grant { terms, limits, .. } = grant;
    let mut rules = vec![
        Rule::new("pods", leaves_alone("nodeName"), "a pod may not name its node"),
        Rule::new(
            "pods",
            "!object.spec.?priorityClassName.orValue('').startsWith('system-')",
            "system priority classes are not allowed",
        ),
        Rule::new("services", "object.spec.?externalIPs.orValue([]).size() == 0", "externalIPs are not allowed"),
        Rule::new("persistentvolumeclaims", leaves_alone("volumeName"), "a claim may not name its volume"),
    ];
    if !grant.node_ports {
        rules.push(service_type_rule(terms, "NodePort", "--node-ports"));
    }
    if !grant.load_balancers {
        rules.push(service_type_rule(terms, "LoadBalancer", "--load-balancers"));
    }
    if let Some(allowed) = &limits.priority_classes {
        rules.push(PRIORITY_CLASS.rule(terms, allowed));
    }
    if let Some(allowed) = &limits.runtime_classes {
        rules.push(RUNTIME_CLASS.rule(terms, allowed));
    }
    if let Some(allowed) = &limits.storage_classes {
        rules.push(STORAGE_CLASS.rule(terms, allowed));
    }
    if let Some(allowed) = &limits.ingress_classes {
        rules.push(INGRESS_CLASS.rule(terms, allowed));
    }
    if let Some(allowed) = &limits.tolerations {
        rules.push(toleration_rule(grant, allowed));
    }
    rules
}

/// The end of a refusal, which names the command that lifts the limit.
fn how_to_allow(terms: &Terms, flag: &str) -> String {
    format!("The cluster's admin allows more with: spillway invite {} {flag}", terms.account)
}

fn service_type_rule(terms: &Terms, forbidden_type: &str, flag: &str) -> Rule {
    Rule::new(
        "services",
        format!("{IS_BEING_DELETED} || object.spec.?type.orValue('') != '{forbidden_type}'"),
        format!("a Service may not have the type {forbidden_type}. {}", how_to_allow(terms, flag)),
    )
}

/// A field of a spec that names a class, of which the peer's admin can allow only some.
struct ClassField {
    resource: &'static str,
    field: &'static str,
    /// The flag of `spillway invite` that lists the allowed classes.
    flag: &'static str,
    when_unset: WhenUnset,
}

/// What a request that does not set a class gets.
enum WhenUnset {
    /// A pod without a class gets nothing special. A pod that earlier terms admitted keeps its class.
    Allowed,
    /// A claim or an Ingress without a class could get any class, such as the one that this deprecated annotation
    /// names.
    Refused { annotation: &'static str },
}

const PRIORITY_CLASS: ClassField = ClassField {
    resource: "pods",
    field: "priorityClassName",
    flag: "--priority-classes NAMES",
    when_unset: WhenUnset::Allowed,
};
const RUNTIME_CLASS: ClassField = ClassField {
    resource: "pods",
    field: "runtimeClassName",
    flag: "--runtime-classes NAMES",
    when_unset: WhenUnset::Allowed,
};
const STORAGE_CLASS: ClassField = ClassField {
    resource: "persistentvolumeclaims",
    field: "storageClassName",
    flag: "--storage-classes NAMES",
    when_unset: WhenUnset::Refused { annotation: "volume.beta.kubernetes.io/storage-class" },
};
const INGRESS_CLASS: ClassField = ClassField {
    resource: "ingresses",
    field: "ingressClassName",
    flag: "--ingress-classes NAMES",
    when_unset: WhenUnset::Refused { annotation: "kubernetes.io/ingress.class" },
};

impl ClassField {
    fn rule(&self, terms: &Terms, allowed: &[String]) -> Rule {
        let field = self.field;
        let allowed = literal(allowed);
        let is_listed = format!("object.spec.?{field}.orValue('') in {allowed}");
        let expression = match self.when_unset {
            WhenUnset::Allowed => format!("{} || {is_listed}", leaves_alone(field)),
            WhenUnset::Refused { annotation } => {
                format!(
                    "{IS_BEING_DELETED} || {is_listed} && !object.metadata.?annotations[?'{annotation}'].hasValue()"
                )
            }
        };
        let message = format!("{field} must be one of {allowed}. {}", how_to_allow(terms, self.flag));
        Rule::new(self.resource, expression, message)
    }
}

fn toleration_rule(grant: &Grant, allowed: &[String]) -> Rule {
    let allowed_keys: Vec<_> = allowed.iter().map(String::as_str).chain(ADDED_BY_ADMISSION).collect();
    let key = "t.?key.orValue('')";
    let is_listed = format!("{key} in {}", literal(allowed_keys));
    let was_admitted = "oldObject != null && t in oldObject.spec.?tolerations.orValue([])".to_owned();
    let mut alternatives = vec![is_listed, was_admitted];
    let mut may_tolerate = literal(allowed);
    if grant.resource_taints {
        // The amount must be above zero, since any pod can ask for none of a resource, whatever its name.
        let requests_it =
            format!("quantity(string(c.?resources.?requests[?{key}].orValue('0'))).isGreaterThan(quantity('0'))");
        alternatives.push(format!(
            "{key}.contains('/') && (object.spec.containers.exists(c, {requests_it}) || object.spec.?initContainers.orValue([]).exists(c, {requests_it}))"
        ));
        may_tolerate.push_str(" and the taints of resources that it asks for");
    }
    Rule::new(
        "pods",
        format!("object.spec.?tolerations.orValue([]).all(t, {})", alternatives.join(" || ")),
        format!("a pod may tolerate only {may_tolerate}. {}", how_to_allow(&grant.terms, "--tolerations KEYS")),
    )
}

/// Matches the requests with these operations on these resources of one API group.
fn requests(group: &str, resources: &[&str], operations: &[&str]) -> NamedRuleWithOperations {
    NamedRuleWithOperations {
        api_groups: Some(vec![group.to_owned()]),
        api_versions: Some(vec!["*".to_owned()]),
        resources: Some(strings(resources)),
        operations: Some(strings(operations)),
        ..NamedRuleWithOperations::default()
    }
}

/// A request is held to a policy's rules if it matches both `resources` and `condition`.
struct Policy {
    /// The part of the name that tells an account's two policies apart.
    name: &'static str,
    resources: MatchResources,
    condition: MatchCondition,
    rules: Vec<Rule>,
}

impl Policy {
    /// The ValidatingAdmissionPolicy and its binding.
    fn into_objects(self, terms: &Terms) -> Vec<DynamicObject> {
        let name = format!("{}.{}.spillway.dev", terms.account, self.name);
        let metadata = terms.metadata(&name, None);
        // An API server converts the objects for CEL once to match, and three more times to validate. Pods are many and
        // large, so a pod that obeys every rule is made not to match, and skips validation.
        let pod_rules = self.rules.iter().filter(|rule| rule.resource == "pods");
        let breaks_a_rule: String = pod_rules.map(|rule| format!(" || !({})", rule.expression)).collect();
        let expression =
            format!("({}) && (request.resource.resource != 'pods'{breaks_a_rule})", self.condition.expression);
        let spec = ValidatingAdmissionPolicySpec {
            match_conditions: Some(vec![MatchCondition { name: self.condition.name, expression }]),
            match_constraints: Some(self.resources),
            validations: Some(self.rules.into_iter().map(Rule::into_validation).collect()),
            ..ValidatingAdmissionPolicySpec::default()
        };
        let binding = ValidatingAdmissionPolicyBindingSpec {
            policy_name: name,
            validation_actions: vec!["Deny".to_owned()],
            ..Default::default()
        };
        vec![
            manifest(&ValidatingAdmissionPolicy { metadata: metadata.clone(), spec: Some(spec), status: None }),
            manifest(&ValidatingAdmissionPolicyBinding { metadata, spec: binding }),
        ]
    }
}

fn is_sent_by_account(terms: &Terms) -> String {
    format!("request.userInfo.username == {}", literal(terms.user()))
}

fn account_policy(terms: &Terms) -> Policy {
    let resources = MatchResources {
        resource_rules: Some(vec![
            requests("", &["namespaces"], &["CREATE", "UPDATE", "DELETE"]),
            requests("", &["serviceaccounts/token"], &["CREATE"]),
            requests("", &["pods/status"], &["UPDATE"]),
            requests(RBAC, &["rolebindings"], &["CREATE"]),
        ]),
        ..MatchResources::default()
    };
    let condition = MatchCondition { name: "account".to_owned(), expression: is_sent_by_account(terms) };
    Policy { name: "account", resources, condition, rules: account_rules(terms) }
}

fn workload_policy(grant: &Grant) -> Policy {
    let resources = MatchResources {
        namespace_selector: Some(LabelSelector {
            match_labels: Some(string_map([(keys::TENANT, &grant.terms.account)])),
            match_expressions: None,
        }),
        resource_rules: Some(vec![
            requests("", &["pods", "services", "persistentvolumeclaims"], &["CREATE", "UPDATE"]),
            requests("networking.k8s.io", &["ingresses"], &["CREATE", "UPDATE"]),
        ]),
        ..MatchResources::default()
    };
    let by_account = is_sent_by_account(&grant.terms);
    // The peer's controllers bind claims, so the policy lets them update one.
    let updates_a_claim = "request.operation == 'UPDATE' && request.resource.resource == 'persistentvolumeclaims'";
    // The peer's admins prepare data in these namespaces. Whoever could remove the policy is an admin.
    let by_admin = "authorizer.group('admissionregistration.k8s.io').resource('validatingadmissionpolicybindings').check('delete').allowed()";
    // What a controller makes for the account has an owner, and is held to the rules whatever that controller's rights.
    let has_owner = "has(object.metadata.ownerReferences)";
    let condition = MatchCondition {
        name: "for-account".to_owned(),
        expression: format!("{by_account} || !({updates_a_claim}) && ({has_owner} || !{by_admin})"),
    };
    Policy { name: "workloads", resources, condition, rules: workload_rules(grant) }
}

/// Both policies with their bindings, in the order of creation. The one on the account's own calls comes last, so that
/// once it is seen to refuse a call, the one on workloads is in force too.
pub(super) fn objects(grant: &Grant) -> Vec<DynamicObject> {
    let mut objects = workload_policy(grant).into_objects(&grant.terms);
    objects.extend(account_policy(&grant.terms).into_objects(&grant.terms));
    objects
}
