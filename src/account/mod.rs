//! The scoped account: all that a home may do on a peer, held in by RBAC and admission policies alone.

pub mod credential;
pub mod description;
pub mod invitation;
pub mod names;
mod policies;
pub mod rights;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, ResourceQuota, ResourceQuotaSpec, Secret, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::core::DynamicObject;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::keys;
use crate::k8s::names::is_dns_label;
use crate::k8s::object::{MetaExt, StringMap, labelled, manifest, string_map};
use crate::tunnel::plan::manifests::{self, TunnelTerms};

pub const NAMESPACE_PREFIX: &str = "spillway-account-";
pub const LONGEST_NAME: usize = 63 - NAMESPACE_PREFIX.len();
pub const SERVICE_ACCOUNT: &str = "spillway";
pub const DURABLE_SECRET: &str = "spillway-token";
pub const POD_SECURITY_LEVELS: [&str; 3] = ["restricted", "baseline", "privileged"];
/// From ten minutes to ten years.
pub const TOKEN_SECONDS: std::ops::RangeInclusive<i64> = 600..=87_600 * 3600;
const ENFORCE: &str = "pod-security.kubernetes.io/enforce";

/// What the operator must know to stay within the account. It reads them from the account's namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Terms {
    pub account: String,
    pub pod_security: String,
    /// Namespaces that the peer's admin made. If there are any, the account can make none.
    pub reserved: Vec<String>,
    pub token_seconds: i64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub disruption_budgets: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub devices: bool,
    /// Further kinds, each as `resource.group`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reflect: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<TunnelTerms>,
}

pub fn namespace_of(account: &str) -> String {
    format!("{NAMESPACE_PREFIX}{account}")
}

/// The account behind a user name, if it is one of ours.
pub fn account_of(user: &str) -> Option<&str> {
    user.strip_prefix("system:serviceaccount:")?
        .strip_prefix(NAMESPACE_PREFIX)?
        .strip_suffix(SERVICE_ACCOUNT)?
        .strip_suffix(':')
        .filter(|account| names::is_account(account))
}

/// When the account will be revoked, if its namespace says that notice is given.
pub fn notice_in(namespace: &ObjectMeta) -> Option<Timestamp> {
    namespace.annotation(keys::NOTICE)?.parse().ok()
}

impl Terms {
    /// A field that `spillway invite` cannot have written for this account. Home puts these into commands and labels.
    pub fn invalid_field(&self, account: &str) -> Option<&'static str> {
        if self.account != account {
            Some("account")
        } else if !POD_SECURITY_LEVELS.contains(&self.pod_security.as_str()) {
            Some("podSecurity")
        } else if !self.reserved.iter().all(|namespace| is_dns_label(namespace)) {
            Some("reserved")
        } else if !TOKEN_SECONDS.contains(&self.token_seconds) {
            Some("tokenSeconds")
        } else if !self.reflect.iter().all(|kind| rights::may_reflect(kind)) {
            Some("reflect")
        } else {
            None
        }
    }

    pub fn namespace(&self) -> String {
        namespace_of(&self.account)
    }

    pub fn user(&self) -> String {
        format!("system:serviceaccount:{}:{SERVICE_ACCOUNT}", self.namespace())
    }

    pub fn role(&self) -> String {
        format!("spillway:{}", self.account)
    }

    /// The account's policy refuses a longer token with these words, which no earlier release's policy uses.
    pub fn token_limit(&self) -> String {
        format!("a token of this account may last at most {} seconds", self.token_seconds)
    }

    /// These terms, with only those of the optional ones that the earlier terms had too.
    pub fn within(mut self, earlier: &Self) -> Self {
        self.disruption_budgets &= earlier.disruption_budgets;
        self.devices &= earlier.devices;
        self.reflect.retain(|kind| earlier.reflect.contains(kind));
        self
    }

    pub fn workload_role(&self) -> String {
        format!("{}:workload", self.role())
    }

    pub fn namespace_labels(&self) -> StringMap {
        [(keys::TENANT.to_owned(), self.account.clone()), (ENFORCE.to_owned(), self.pod_security.clone())].into()
    }

    pub fn subject(account: &str) -> Subject {
        Subject {
            kind: "ServiceAccount".to_owned(),
            name: SERVICE_ACCOUNT.to_owned(),
            namespace: Some(namespace_of(account)),
            api_group: None,
        }
    }

    fn binding(&self, namespace: Option<&str>, role_kind: &str, role: &str) -> RoleBinding {
        RoleBinding {
            metadata: self.metadata(SERVICE_ACCOUNT, namespace),
            role_ref: RoleRef { api_group: Some(RBAC.to_owned()), kind: role_kind.to_owned(), name: role.to_owned() },
            subjects: Some(vec![Self::subject(&self.account)]),
        }
    }

    pub fn workload_binding(&self, namespace: &str) -> RoleBinding {
        self.binding(Some(namespace), "ClusterRole", &self.workload_role())
    }

    fn metadata(&self, name: &str, namespace: Option<&str>) -> ObjectMeta {
        ObjectMeta {
            namespace: namespace.map(str::to_owned),
            ..labelled(name, string_map([(keys::ACCOUNT, &self.account)]))
        }
    }
}

const RBAC: &str = "rbac.authorization.k8s.io";

/// What the peer's admin grants.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Grant {
    pub terms: Terms,
    /// The ResourceQuota of each reserved namespace that has one.
    pub quotas: Vec<(String, StringMap)>,
    pub capacity: Option<StringMap>,
    /// Other tenants' too.
    pub read_pods: bool,
    pub durable: bool,
    pub node_ports: bool,
    /// Beyond `limits.tolerations`, a pod may tolerate a taint that is named after a resource that it asks for.
    pub resource_taints: bool,
    pub load_balancers: bool,
    pub limits: Limits,
}

/// Each list is all that may be used. `None` allows any.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Limits {
    pub priority_classes: Option<Vec<String>>,
    pub runtime_classes: Option<Vec<String>>,
    pub storage_classes: Option<Vec<String>>,
    pub ingress_classes: Option<Vec<String>>,
    pub tolerations: Option<Vec<String>>,
}

impl Grant {
    /// Reads the annotation of the account's namespace.
    pub fn stored_in(namespace: &ObjectMeta) -> Option<Self> {
        let mut stored: Value = serde_json::from_str(namespace.annotation(keys::GRANT)?).ok()?;
        // An account that was made before these were terms has what it always had.
        for (term, had) in [
            ("readPods", stored["capacity"].is_null()),
            ("nodePorts", true),
            ("resourceTaints", stored["limits"]["tolerations"].is_null()),
        ] {
            stored.as_object_mut()?.entry(term).or_insert(had.into());
        }
        serde_json::from_value(stored).ok()
    }

    /// In the order of creation: what holds the account in comes before what lets it act.
    pub fn objects(&self) -> Vec<DynamicObject> {
        let (terms, home) = (&self.terms, self.terms.namespace());
        let in_home = |name| terms.metadata(name, Some(&home));
        let cluster_role = |name: &str, rules| ClusterRole {
            metadata: terms.metadata(name, None),
            rules: Some(rules),
            aggregation_rule: None,
        };
        let annotations =
            Some(string_map([(keys::TERMS, &json!(terms).to_string()), (keys::GRANT, &json!(self).to_string())]));
        let own_tokens = rights::rule_for(SERVICE_ACCOUNT, ("", &["serviceaccounts/token"], &["create"]));
        let RoleBinding { role_ref, subjects, .. } = terms.binding(None, "ClusterRole", &terms.role());
        let mut objects = policies::objects(self);
        objects.extend([
            manifest(&Namespace {
                metadata: ObjectMeta { annotations, ..terms.metadata(&home, None) },
                ..Namespace::default()
            }),
            manifest(&ServiceAccount {
                metadata: in_home(SERVICE_ACCOUNT),
                automount_service_account_token: Some(false),
                ..ServiceAccount::default()
            }),
            manifest(&cluster_role(
                &terms.workload_role(),
                rights::WORKLOAD
                    .iter()
                    .copied()
                    .chain([rights::RELABEL])
                    .chain(terms.disruption_budgets.then_some(rights::BUDGETS))
                    .chain(terms.devices.then_some(rights::DEVICE_CLAIMS))
                    .map(rights::rule)
                    .chain(terms.reflect.iter().map(|kind| rights::rule_for_kind(kind)))
                    .collect(),
            )),
            manifest(&cluster_role(&terms.role(), self.cluster_rules())),
            manifest(&Role { metadata: in_home(SERVICE_ACCOUNT), rules: Some(vec![own_tokens]) }),
            manifest(&terms.binding(Some(&home), "Role", SERVICE_ACCOUNT)),
            manifest(&ClusterRoleBinding { metadata: terms.metadata(&terms.role(), None), role_ref, subjects }),
        ]);
        objects.extend(terms.reserved.iter().flat_map(|namespace| self.reservation(namespace)));
        for mut object in terms.tunnel.iter().flat_map(|tunnel| manifests::peer(&terms.account, tunnel)) {
            object.metadata.labels.get_or_insert_default().insert(keys::ACCOUNT.to_owned(), terms.account.clone());
            objects.push(object);
        }
        if self.durable {
            let (mut metadata, type_) =
                (in_home(DURABLE_SECRET), Some("kubernetes.io/service-account-token".to_owned()));
            metadata.annotate("kubernetes.io/service-account.name", SERVICE_ACCOUNT);
            objects.push(manifest(&Secret { metadata, type_, ..Secret::default() }));
        }
        objects
    }

    fn reservation(&self, namespace: &str) -> Vec<DynamicObject> {
        let (terms, mut metadata) = (&self.terms, self.terms.metadata(namespace, None));
        metadata
            .labels
            .get_or_insert_default()
            .extend(terms.namespace_labels().into_iter().chain(string_map([(keys::RESERVED, "true")])));
        let quota = self.quotas.iter().find(|(name, _)| name == namespace).map(|(_, hard)| {
            let hard = Some(hard.iter().map(|(name, amount)| (name.clone(), Quantity(amount.clone()))).collect());
            let spec = Some(ResourceQuotaSpec { hard, ..ResourceQuotaSpec::default() });
            manifest(&ResourceQuota { metadata: terms.metadata(SERVICE_ACCOUNT, Some(namespace)), spec, status: None })
        });
        let made = manifest(&Namespace { metadata, ..Namespace::default() });
        [Some(made), quota, Some(manifest(&terms.workload_binding(namespace)))].into_iter().flatten().collect()
    }

    fn cluster_rules(&self) -> Vec<PolicyRule> {
        let makes_namespaces = self.terms.reserved.is_empty();
        let mut rules: Vec<_> = rights::cluster_wide(makes_namespaces).into_iter().map(rights::rule).collect();
        rules.extend(self.read_pods.then_some(rights::POD_VIEW).map(rights::rule));
        rules.extend(self.terms.devices.then_some(rights::DEVICE_VIEW).map(rights::rule));
        if makes_namespaces {
            rules.push(rights::rule(rights::RANCHER_POD_SECURITY));
            rules.push(rights::rule((RBAC, &["rolebindings"], &["create"])));
            rules.push(rights::rule_for(&self.terms.workload_role(), (RBAC, &["clusterroles"], &["bind"])));
        }
        rules
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{items, typed, yaml};

    #[test]
    fn only_our_own_accounts_are_recognised() {
        let terms = Terms { account: "acme".into(), ..Terms::default() };
        assert_eq!(account_of(&terms.user()), Some("acme"));
        assert_eq!(account_of("system:serviceaccount:spillway-account-acme:not-spillway"), None);
        assert_eq!(account_of("system:serviceaccount:spillway-account-a;b:spillway"), None);
    }

    #[test]
    fn terms_that_invite_cannot_have_written_are_invalid() {
        for (field, value) in [
            ("account", "'a; b'"),
            ("podSecurity", "x"),
            ("reserved", "['$(x)']"),
            ("tokenSeconds", "-1"),
            ("reflect", "['a.b.c d']"),
        ] {
            let mut terms = yaml("{account: a, podSecurity: baseline, tokenSeconds: 600}");
            assert_eq!(Terms::deserialize(&terms).unwrap().invalid_field("a"), None);
            terms[field] = yaml(value);
            assert_eq!(Terms::deserialize(&terms).unwrap().invalid_field("a"), Some(field));
        }
    }

    #[test]
    fn a_released_account_keeps_what_it_had() {
        for (stored, expected) in [
            ("{capacity: null, limits: {}}", "{readPods: true, nodePorts: true, resourceTaints: true}"),
            (
                "{capacity: {cpu: '1'}, limits: {tolerations: [a]}}",
                "{capacity: {cpu: '1'}, limits: {tolerations: [a]}, nodePorts: true}",
            ),
            ("{readPods: false, nodePorts: false, resourceTaints: false}", "{}"),
        ] {
            let mut namespace = ObjectMeta::default();
            namespace.annotate(keys::GRANT, yaml(stored).to_string());
            assert_eq!(Grant::stored_in(&namespace), Some(typed(expected)), "{stored}");
        }
    }

    #[test]
    fn no_grant_reaches_node_proxies_accounts_or_quotas() {
        let grant = Grant::default();
        let roles = json!(
            items(&json!(grant.objects())).iter().filter(|object| object["kind"] == "ClusterRole").collect::<Vec<_>>()
        )
        .to_string();
        assert!(roles.contains("pods/exec"));
        for forbidden in ["/proxy", "serviceaccounts", "resourcequotas", "\"roles\"", "pods/binding", "*"] {
            assert!(!roles.contains(forbidden), "{forbidden}");
        }
    }
}
