//! The scoped account: all that a home may do on a peer, held in by RBAC and admission policies alone.

pub mod credential;
pub mod invitation;
mod policies;
pub mod rights;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{StringMap, keys};
use crate::tunnel::plan::manifests::{self, TunnelTerms};

pub const NAMESPACE_PREFIX: &str = "spillway-account-";
pub const LONGEST_NAME: usize = 63 - NAMESPACE_PREFIX.len();
pub const SERVICE_ACCOUNT: &str = "spillway";
pub const DURABLE_SECRET: &str = "spillway-token";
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
}

impl Terms {
    pub fn namespace(&self) -> String {
        namespace_of(&self.account)
    }

    fn user(&self) -> String {
        format!("system:serviceaccount:{}:{SERVICE_ACCOUNT}", self.namespace())
    }

    pub fn role(&self) -> String {
        format!("spillway:{}", self.account)
    }

    /// The account's policy refuses a longer token with these words, which no earlier release's policy uses.
    pub fn token_limit(&self) -> String {
        format!("a token of this account may last at most {} seconds", self.token_seconds)
    }

    pub fn workload_role(&self) -> String {
        format!("{}:workload", self.role())
    }

    pub fn namespace_labels(&self) -> StringMap {
        [(keys::TENANT.to_owned(), self.account.clone()), (ENFORCE.to_owned(), self.pod_security.clone())].into()
    }

    fn binding(&self, kind: &str, name: &str, namespace: Option<&str>, role: (&str, &str)) -> Value {
        let body = json!({
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": role.0, "name": role.1},
            "subjects": [{"kind": "ServiceAccount", "namespace": self.namespace(), "name": SERVICE_ACCOUNT}],
        });
        self.object(RBAC, kind, name, namespace, body)
    }

    pub fn workload_binding(&self, namespace: &str) -> Value {
        self.binding("RoleBinding", SERVICE_ACCOUNT, Some(namespace), ("ClusterRole", &self.workload_role()))
    }

    fn object(&self, api_version: &str, kind: &str, name: &str, namespace: Option<&str>, mut body: Value) -> Value {
        (body["apiVersion"], body["kind"]) = (api_version.into(), kind.into());
        body["metadata"]["name"] = name.into();
        body["metadata"]["labels"][keys::ACCOUNT] = self.account.as_str().into();
        namespace.into_iter().for_each(|namespace| body["metadata"]["namespace"] = namespace.into());
        body
    }
}

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// What the peer's admin grants.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Grant {
    pub terms: Terms,
    /// The ResourceQuota of each reserved namespace that has one.
    pub quotas: Vec<(String, StringMap)>,
    /// With a fixed capacity, the account has no need to read other tenants' pods.
    pub capacity: Option<StringMap>,
    pub durable: bool,
    pub load_balancers: bool,
    pub limits: Limits,
}

/// Each list is all that may be used. `None` allows any.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Limits {
    pub priority_classes: Option<Vec<String>>,
    pub runtime_classes: Option<Vec<String>>,
    pub storage_classes: Option<Vec<String>>,
    pub ingress_classes: Option<Vec<String>>,
    pub tolerations: Option<Vec<String>>,
}

impl Grant {
    /// In the order of creation: what holds the account in comes before what lets it act.
    pub fn objects(&self) -> Vec<Value> {
        let terms = &self.terms;
        let home = terms.namespace();
        let mut objects = policies::objects(self);
        objects.extend([
            terms.object("v1", "Namespace", &home, None, json!({"metadata": {"annotations": {keys::TERMS: json!(terms).to_string(), keys::GRANT: json!(self).to_string()}}})),
            terms.object("v1", "ServiceAccount", SERVICE_ACCOUNT, Some(&home), json!({"automountServiceAccountToken": false})),
            terms.object(RBAC, "ClusterRole", &terms.workload_role(), None, json!({"rules": rights::rules(&[rights::WORKLOAD, &[rights::RELABEL]].concat())})),
            terms.object(RBAC, "ClusterRole", &terms.role(), None, json!({"rules": self.cluster_rules()})),
            terms.object(RBAC, "Role", SERVICE_ACCOUNT, Some(&home), json!({"rules": [{"apiGroups": [""], "resources": ["serviceaccounts/token"], "resourceNames": [SERVICE_ACCOUNT], "verbs": ["create"]}]})),
            terms.binding("RoleBinding", SERVICE_ACCOUNT, Some(&home), ("Role", SERVICE_ACCOUNT)),
            terms.binding("ClusterRoleBinding", &terms.role(), None, ("ClusterRole", &terms.role())),
        ]);
        for namespace in &terms.reserved {
            let mut labels = terms.namespace_labels();
            labels.insert(keys::RESERVED.to_owned(), "true".to_owned());
            objects.push(terms.object("v1", "Namespace", namespace, None, json!({"metadata": {"labels": labels}})));
            let quota = self.quotas.iter().find(|(name, _)| name == namespace);
            objects.extend(quota.map(|(_, hard)| {
                terms.object("v1", "ResourceQuota", SERVICE_ACCOUNT, Some(namespace), json!({"spec": {"hard": hard}}))
            }));
            objects.push(terms.workload_binding(namespace));
        }
        for mut object in terms.tunnel.iter().flat_map(|tunnel| manifests::peer(&terms.account, tunnel)) {
            object["metadata"]["labels"][keys::ACCOUNT] = terms.account.as_str().into();
            objects.push(object);
        }
        let secret = json!({"type": "kubernetes.io/service-account-token", "metadata": {"annotations": {"kubernetes.io/service-account.name": SERVICE_ACCOUNT}}});
        objects.extend(self.durable.then(|| terms.object("v1", "Secret", DURABLE_SECRET, Some(&home), secret)));
        objects
    }

    fn cluster_rules(&self) -> Vec<Value> {
        let mut rules = rights::rules(&rights::cluster_wide(self.capacity.is_none(), self.terms.reserved.is_empty()));
        if self.terms.reserved.is_empty() {
            rules.push(
                json!({"apiGroups": ["rbac.authorization.k8s.io"], "resources": ["rolebindings"], "verbs": ["create"]}),
            );
            rules.push(json!({"apiGroups": ["rbac.authorization.k8s.io"], "resources": ["clusterroles"], "resourceNames": [self.terms.workload_role()], "verbs": ["bind"]}));
        }
        rules
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_accounts_are_recognised() {
        let terms = Terms { account: "acme".into(), ..Terms::default() };
        assert_eq!(account_of(&terms.user()), Some("acme"));
        assert_eq!(account_of("system:serviceaccount:spillway-account-acme:not-spillway"), None);
    }

    #[test]
    fn no_grant_reaches_node_proxies_accounts_or_quotas() {
        let grant = Grant::default();
        let roles = json!(grant.objects().iter().filter(|object| object["kind"] == "ClusterRole").collect::<Vec<_>>())
            .to_string();
        assert!(roles.contains("pods/exec"));
        for forbidden in ["/proxy", "serviceaccounts", "resourcequotas", "\"roles\"", "pods/binding", "*"] {
            assert!(!roles.contains(forbidden), "{forbidden}");
        }
    }
}
