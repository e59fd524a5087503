//! The objects of one end of the tunnel, from the same file that the chart uses.

use ipnet::Ipv4Net;
use k8s_openapi::api::rbac::v1::{PolicyRule, Subject};
use kube::core::DynamicObject;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{HOME_NAMESPACE, peer_namespace};
use crate::account::{Terms, rights};

const TEMPLATE: &str = include_str!("../../../charts/spillway/files/tunnel.yaml");

/// The peer's admin's terms for the tunnel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct TunnelTerms {
    pub image: String,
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

/// Each placeholder is replaced by JSON, so no value can change the structure.
fn render(namespace: &str, image: &str, arguments: &[String], user: &Subject, rule: &PolicyRule) -> Vec<DynamicObject> {
    let values = [
        ("NAMESPACE", json!(namespace)),
        ("IMAGE", json!(image)),
        ("PULL_SECRETS", json!([])),
        ("GATEWAY_ARGUMENTS", json!(arguments)),
        ("USER_RULES", json!([rule])),
        ("USER", json!(user)),
    ];
    let text = values.iter().fold(TEMPLATE.to_owned(), |text, (name, value)| {
        text.replace(&format!("${name}"), &value.to_string().replace('$', "\\u0024"))
    });
    let documents: Vec<serde_json::Value> = serde_saphyr::from_multiple(&text).unwrap_or_default();
    serde_json::from_str(&json!(documents).to_string()).unwrap_or_default()
}

pub fn home(image: &str, operator_namespace: &str) -> Vec<DynamicObject> {
    let rule = rights::rule(("", &["secrets"], &["create", "update", "delete"]));
    render(
        HOME_NAMESPACE,
        image,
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
    render(&peer_namespace(account), &terms.image, &arguments, &Terms::subject(account), &rule)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_reads_and_an_image_name_stays_text() {
        let image = "x\", $USER: {a}\n---";
        let objects = home(image, "system");
        let images: Vec<_> = objects
            .iter()
            .filter_map(|object| object.data["spec"]["template"]["spec"]["containers"][0]["image"].as_str())
            .collect();
        assert_eq!((images, objects.len()), (vec![image; 2], 15));
    }
}
