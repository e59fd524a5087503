//! The admission policies of a scoped account: one on what it does, one on all that enters its namespaces.

use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MatchResources, NamedRuleWithOperations, ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding, ValidatingAdmissionPolicyBindingSpec, ValidatingAdmissionPolicySpec, Validation,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::DynamicObject;
use serde_json::json;

use super::{ENFORCE, Grant, NAMESPACE_PREFIX, SERVICE_ACCOUNT};
use crate::api::keys;
use crate::k8s::object::{MetaExt, manifest, string_map};

/// What earlier terms admitted must still be able to go.
const IS_LEAVING: &str = "has(object.metadata.deletionTimestamp)";
/// The plugins DefaultTolerationSeconds and PodTolerationRestriction give ordinary pods these tolerations.
const ADDED_BY_ADMISSION: [&str; 3] =
    ["node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable", "node.kubernetes.io/memory-pressure"];

/// A rule holds for one resource: its name, the CEL expression, and what to say when it fails.
type Rule = (&'static str, String, String);

/// JSON strings and lists are CEL literals too, so the admin's text stays text.
fn literal(value: impl serde::Serialize) -> String {
    json!(value).to_string()
}

fn label(object: &str, key: &str) -> String {
    format!("{object}.metadata.?labels[?{}].orValue('')", literal(key))
}

fn account_rules(grant: &Grant) -> Vec<Rule> {
    let terms = &grant.terms;
    let is_own = |object| format!("{} == {}", label(object, keys::TENANT), literal(&terms.account));
    let on_create = |rule: String| format!("request.operation != 'CREATE' || ({rule})");
    let listed = [keys::TENANT, ENFORCE, keys::HOME, keys::PEER, keys::NAMESPACE, "kubernetes.io/metadata.name"];
    let subject = format!(
        "s.kind == 'ServiceAccount' && s.name == '{SERVICE_ACCOUNT}' && s.?namespace.orValue('') == {}",
        literal(terms.namespace())
    );
    let plain = "!has(object.metadata.annotations) && !has(object.metadata.finalizers) && !has(object.metadata.ownerReferences)";
    let was_made = format!("{} && {} == ''", is_own("oldObject"), label("oldObject", keys::RESERVED));
    let kept = ["annotations", "finalizers", "ownerReferences"]
        .map(|field| format!("object.metadata.?{field} == oldObject.metadata.?{field}"))
        .join(" && ");
    let relabelled = format!(
        "[object, oldObject].all(o, o.metadata.labels.all(k, k in {} || object.metadata.labels[?k] == oldObject.metadata.labels[?k]))",
        literal([keys::HOME, keys::PEER, keys::NAMESPACE])
    );
    vec![
        (
            "namespaces",
            on_create(is_own("object")),
            format!("a new namespace must have the label {}={}", keys::TENANT, terms.account),
        ),
        (
            "namespaces",
            on_create(format!("{} == {}", label("object", ENFORCE), literal(&terms.pod_security))),
            format!("a new namespace must have the label {ENFORCE}={}", terms.pod_security),
        ),
        (
            "namespaces",
            on_create(format!("{plain} && object.metadata.?labels.orValue({{}}).all(k, k in {})", literal(listed))),
            "a new namespace may have only Spillway's labels, and no other metadata".to_owned(),
        ),
        (
            "namespaces",
            on_create(format!(
                "!object.metadata.name.matches('^(kube-|{NAMESPACE_PREFIX}|spillway-network|spillway-system$)')"
            )),
            "this namespace name is reserved".to_owned(),
        ),
        (
            "namespaces",
            format!("request.operation != 'UPDATE' || ({was_made} && {kept} && {relabelled})"),
            "this account cannot patch a namespace, except to put Spillway's labels back on one that it made"
                .to_owned(),
        ),
        (
            "namespaces",
            format!("request.operation != 'DELETE' || ({was_made})"),
            "only namespaces that this account made may be deleted".to_owned(),
        ),
        // The account writes the status for readiness gates. A tunnel lets home reach whatever address a pod of its shows.
        (
            "pods",
            ["podIP", "podIPs", "hostIP", "hostIPs"]
                .map(|field| format!("object.status.?{field} == oldObject.status.?{field}"))
                .join(" && "),
            "a pod's addresses may not be changed".to_owned(),
        ),
        ("rolebindings", is_own("namespaceObject"), "roles may be bound only in this account's namespaces".to_owned()),
        (
            "rolebindings",
            format!(
                "object.roleRef.kind == 'ClusterRole' && object.roleRef.name == {} && object.?subjects.orValue([]).all(s, {subject})",
                literal(terms.workload_role())
            ),
            "only the workload role may be bound, and only to this account".to_owned(),
        ),
        (
            "serviceaccounts",
            format!("object.spec.?expirationSeconds.orValue(3600) <= {}", terms.token_seconds),
            terms.token_limit(),
        ),
    ]
}

fn workload_rules(grant: &Grant) -> Vec<Rule> {
    let unchanged = |field: &str| {
        format!("object.spec.?{field}.orValue('') == (oldObject == null ? '' : oldObject.spec.?{field}.orValue(''))")
    };
    let mut rules: Vec<Rule> = vec![
        ("pods", unchanged("nodeName"), "a pod may not name its node".to_owned()),
        (
            "pods",
            "!object.spec.?priorityClassName.orValue('').startsWith('system-')".to_owned(),
            "system priority classes are not allowed".to_owned(),
        ),
        (
            "services",
            "object.spec.?externalIPs.orValue([]).size() == 0".to_owned(),
            "externalIPs are not allowed".to_owned(),
        ),
        ("persistentvolumeclaims", unchanged("volumeName"), "a claim may not name its volume".to_owned()),
    ];
    let grant_it =
        |flag: &str| format!("The cluster's admin allows more with: spillway invite {} {flag}", grant.terms.account);
    for (is_allowed, kind, flag) in
        [(grant.node_ports, "NodePort", "--node-ports"), (grant.load_balancers, "LoadBalancer", "--load-balancers")]
    {
        if !is_allowed {
            rules.push((
                "services",
                format!("{IS_LEAVING} || object.spec.?type.orValue('') != '{kind}'"),
                format!("a Service may not have the type {kind}. {}", grant_it(flag)),
            ));
        }
    }
    let limits = &grant.limits;
    for (field, flag, allowed) in [
        ("priorityClassName", "--priority-classes NAMES", &limits.priority_classes),
        ("runtimeClassName", "--runtime-classes NAMES", &limits.runtime_classes),
    ] {
        let Some(allowed) = allowed.as_ref().map(literal) else { continue };
        // Without a class, a pod gets nothing special. One that earlier terms admitted keeps its own.
        rules.push((
            "pods",
            format!("{} || object.spec.?{field}.orValue('') in {allowed}", unchanged(field)),
            format!("{field} must be one of {allowed}. {}", grant_it(flag)),
        ));
    }
    for (resource, field, legacy, flag, allowed) in [
        (
            "persistentvolumeclaims",
            "storageClassName",
            "volume.beta.kubernetes.io/storage-class",
            "--storage-classes NAMES",
            &limits.storage_classes,
        ),
        (
            "ingresses",
            "ingressClassName",
            "kubernetes.io/ingress.class",
            "--ingress-classes NAMES",
            &limits.ingress_classes,
        ),
    ] {
        let Some(allowed) = allowed.as_ref().map(literal) else { continue };
        // Without a class, a claim or an Ingress gets whatever will have it.
        let listed = format!("object.spec.?{field}.orValue('') in {allowed}");
        rules.push((
            resource,
            format!("{IS_LEAVING} || {listed} && !object.metadata.?annotations[?'{legacy}'].hasValue()"),
            format!("{field} must be one of {allowed}. {}", grant_it(flag)),
        ));
    }
    if let Some(allowed) = &limits.tolerations {
        let beyond = if grant.resource_taints { " and the taints of resources that it asks for" } else { "" };
        rules.push((
            "pods",
            toleration_rule(allowed, grant.resource_taints),
            format!("a pod may tolerate only {}{beyond}. {}", literal(allowed), grant_it("--tolerations KEYS")),
        ));
    }
    rules
}

fn toleration_rule(allowed: &[String], resource_taints: bool) -> String {
    let keys: Vec<_> = allowed.iter().map(String::as_str).chain(ADDED_BY_ADMISSION).collect();
    let key = "t.?key.orValue('')";
    let mut ways = vec![
        format!("{key} in {}", literal(keys)),
        "oldObject != null && t in oldObject.spec.?tolerations.orValue([])".to_owned(),
    ];
    if resource_taints {
        // Any pod can ask for none of a resource, whatever its name.
        let asks =
            format!("quantity(string(c.?resources.?requests[?{key}].orValue('0'))).isGreaterThan(quantity('0'))");
        ways.push(format!(
            "{key}.contains('/') && (object.spec.containers.exists(c, {asks}) || object.spec.?initContainers.orValue([]).exists(c, {asks}))"
        ));
    }
    format!("object.spec.?tolerations.orValue([]).all(t, {})", ways.join(" || "))
}

fn watching(group: &str, resources: &[&str], operations: &[&str]) -> NamedRuleWithOperations {
    let [api_groups, api_versions, resources, operations] =
        [&[group], &["*"], resources, operations].map(|list| Some(super::rights::strings(list)));
    NamedRuleWithOperations { api_groups, api_versions, resources, operations, ..NamedRuleWithOperations::default() }
}

/// A policy and its binding.
fn policy(
    grant: &Grant,
    subject: &str,
    matching: MatchResources,
    only: MatchCondition,
    rules: Vec<Rule>,
) -> [DynamicObject; 2] {
    let metadata = grant.terms.metadata(&format!("{}.{subject}.spillway.dev", grant.terms.account), None);
    // An API server converts the objects for CEL once to match, and three more times to validate. Pods are many and
    // large, so one that keeps every rule does not match.
    let for_pods = rules.iter().filter(|(resource, ..)| *resource == "pods");
    let breaks_a_rule: String = for_pods.map(|(_, rule, _)| format!(" || !({rule})")).collect();
    let expression = format!("({}) && (request.resource.resource != 'pods'{breaks_a_rule})", only.expression);
    let validation = |(resource, rule, message): Rule| Validation {
        expression: format!("request.resource.resource != '{resource}' || ({rule})"),
        message: Some(message),
        reason: Some("Forbidden".to_owned()),
        message_expression: None,
    };
    let spec = ValidatingAdmissionPolicySpec {
        match_conditions: Some(vec![MatchCondition { expression, ..only }]),
        match_constraints: Some(matching),
        validations: Some(rules.into_iter().map(validation).collect()),
        ..ValidatingAdmissionPolicySpec::default()
    };
    let bound = ValidatingAdmissionPolicyBindingSpec {
        policy_name: metadata.name().to_owned(),
        validation_actions: vec!["Deny".to_owned()],
        ..Default::default()
    };
    [
        manifest(&ValidatingAdmissionPolicy { metadata: metadata.clone(), spec: Some(spec), status: None }),
        manifest(&ValidatingAdmissionPolicyBinding { metadata, spec: bound }),
    ]
}

pub(super) fn objects(grant: &Grant) -> Vec<DynamicObject> {
    let terms = &grant.terms;
    let workloads = MatchResources {
        namespace_selector: Some(LabelSelector {
            match_labels: Some(string_map([(keys::TENANT, &terms.account)])),
            match_expressions: None,
        }),
        resource_rules: Some(vec![
            watching("", &["pods", "services", "persistentvolumeclaims"], &["CREATE", "UPDATE"]),
            watching("networking.k8s.io", &["ingresses"], &["CREATE", "UPDATE"]),
        ]),
        ..MatchResources::default()
    };
    let calls = MatchResources {
        resource_rules: Some(vec![
            watching("", &["namespaces"], &["CREATE", "UPDATE", "DELETE"]),
            watching("", &["serviceaccounts/token"], &["CREATE"]),
            watching("", &["pods/status"], &["UPDATE"]),
            watching(super::RBAC, &["rolebindings"], &["CREATE"]),
        ]),
        ..MatchResources::default()
    };
    let by_account = MatchCondition {
        name: "account".to_owned(),
        expression: format!("request.userInfo.username == {}", literal(terms.user())),
    };
    // The peer's controllers bind claims, and its admins prepare data in these namespaces. Whoever could remove the
    // policy is an admin. What a controller makes for the account has an owner, whatever that controller's rights.
    let for_account = MatchCondition {
        name: "for-account".to_owned(),
        expression: format!(
            "{} || !(request.operation == 'UPDATE' && request.resource.resource == 'persistentvolumeclaims') && \
             (has(object.metadata.ownerReferences) || !authorizer.group('admissionregistration.k8s.io')\
             .resource('validatingadmissionpolicybindings').check('delete').allowed())",
            by_account.expression
        ),
    };
    // The account's own policy comes last: once it is seen to bite, the other does too.
    [
        policy(grant, "workloads", workloads, for_account, workload_rules(grant)),
        policy(grant, "account", calls, by_account, account_rules(grant)),
    ]
    .concat()
}
