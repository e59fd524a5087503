//! The objects of one end of the tunnel, from the same file that the chart uses.

use ipnet::Ipv4Net;
use k8s_openapi::api::rbac::v1::{PolicyRule, Subject};
use kube::core::DynamicObject;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{HOME_NAMESPACE, peer_namespace};
use crate::account::{Terms, rights};
use crate::api::keys;
use crate::k8s::object::MetaExt;

const TEMPLATE: &str = include_str!("../../../charts/spillway/files/tunnel.yaml");

/// The peer's admin's terms for the tunnel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TunnelTerms {
    pub image: String,
    /// The peer's own Secrets that pull the image, each as NAMESPACE/NAME.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pull_secrets: Vec<String>,
    /// Where home's aliases come from.
    pub pools: Vec<Ipv4Net>,
    /// Home's real ranges that may be routed as they are.
    pub real_ranges: Vec<Ipv4Net>,
}

impl TunnelTerms {
    pub fn claimable(&self) -> Vec<Ipv4Net> {
        [&self.pools[..], &self.real_ranges].concat()
    }
}

/// How the pods of one end are run.
pub struct PodSettings<'a> {
    pub image: &'a str,
    /// Secrets of the same cluster, each as NAMESPACE/NAME.
    pub pull_secrets: &'a [String],
    /// Empty for none.
    pub priority_class: &'a str,
}

/// The name of the copy that an end has of a Secret. The chart names its copies the same way.
pub fn pull_secret_copy(source: &str) -> String {
    format!("spillway-pull-{}", source.rsplit('/').next().unwrap_or_default())
}

/// Each placeholder is replaced by JSON, so no value can change the structure.
fn render(
    namespace: &str,
    pods: &PodSettings,
    arguments: &[String],
    user: &Subject,
    rule: &PolicyRule,
) -> Vec<DynamicObject> {
    let pull_secrets: Vec<_> =
        pods.pull_secrets.iter().map(|source| json!({"name": pull_secret_copy(source)})).collect();
    let values = [
        ("NAMESPACE", json!(namespace)),
        ("IMAGE", json!(pods.image)),
        ("PULL_SECRETS", json!(pull_secrets)),
        ("PRIORITY_CLASS", json!(Some(pods.priority_class).filter(|class| !class.is_empty()))),
        ("GATEWAY_ARGUMENTS", json!(arguments)),
        ("USER_RULES", json!([rule])),
        ("USER", json!(user)),
    ];
    let text = values.iter().fold(TEMPLATE.to_owned(), |text, (name, value)| {
        text.replace(&format!("${name}"), &value.to_string().replace('$', "\\u0024"))
    });
    let documents: Vec<serde_json::Value> = serde_saphyr::from_multiple(&text).unwrap_or_default();
    let mut objects: Vec<DynamicObject> = serde_json::from_str(&json!(documents).to_string()).unwrap_or_default();
    // Manifests are printed, so the Namespace, which comes first, only names the Secrets that are to be copied into it.
    if let Some(namespace) = objects.first_mut().filter(|_| !pods.pull_secrets.is_empty()) {
        namespace.metadata.annotate(keys::PULL_SECRETS, pods.pull_secrets.join(","));
    }
    objects
}

pub fn home(pods: &PodSettings, operator_namespace: &str) -> Vec<DynamicObject> {
    let rule = rights::rule(("", &["secrets"], &["create", "update", "delete"]));
    render(
        HOME_NAMESPACE,
        pods,
        &["gateway".to_owned()],
        &Subject { namespace: Some(operator_namespace.to_owned()), ..Terms::subject("") },
        &rule,
    )
}

pub fn peer(account: &str, terms: &TunnelTerms) -> Vec<DynamicObject> {
    let arguments: Vec<_> = ["gateway".to_owned(), format!("--account={account}")]
        .into_iter()
        .chain(terms.claimable().iter().map(|prefix| format!("--claimable={prefix}")))
        .collect();
    let rule = rights::rule_for(super::GATEWAY_POD, ("", &["pods/portforward"], &["get", "create"]));
    // A borrower's pods must not preempt the lender's, so this end has no priority.
    let pods = PodSettings { image: &terms.image, pull_secrets: &terms.pull_secrets, priority_class: "" };
    render(&peer_namespace(account), &pods, &arguments, &Terms::subject(account), &rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_reads_and_an_image_name_stays_text() {
        let image = "x\", $USER: {a}\n---";
        let objects = home(&PodSettings { image, pull_secrets: &[], priority_class: "" }, "system");
        let images: Vec<_> = objects
            .iter()
            .filter_map(|object| object.data["spec"]["template"]["spec"]["containers"][0]["image"].as_str())
            .collect();
        assert_eq!((images, objects.len()), (vec![image; 2], 15));
    }
}
