//! NetworkPolicies. Apart from the peer's DNS, a copy never admits more than its source.

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Context, Draft};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::k8s::names::enumerate;
use crate::k8s::object::{items, text};
use crate::k8s::selector::selects;

const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

pub(super) fn policy(source: &Value, context: &Context, draft: &mut Draft) -> Value {
    let (mut spec, mut narrowed) = (source["spec"].clone(), Vec::new());
    for (direction, side) in [("ingress", "from"), ("egress", "to")] {
        let Some(rules) = spec.get_mut(direction).and_then(Value::as_array_mut) else { continue };
        let mut index = 0;
        rules.retain_mut(|rule| {
            index += 1;
            let ends = items(&rule[side]);
            if ends.is_empty() {
                return true;
            }
            let dns_only = direction == "egress"
                && !items(&rule["ports"]).is_empty()
                && items(&rule["ports"]).iter().all(|port| port["port"] == 53);
            let translated: Vec<_> = ends.iter().filter_map(|end| translate(end, dns_only, context)).collect();
            if translated.len() < ends.len() || (!dns_only && ends.iter().any(|end| end["ipBlock"].is_null())) {
                narrowed.push(format!("spec.{direction}[{}]", index - 1));
            }
            rule[side] = translated.into();
            // With nobody left to name, the rule would admit everybody.
            !items(&rule[side]).is_empty()
        });
    }
    if !narrowed.is_empty() {
        draft.warnings.push(Cause::new(
            "PolicyNarrowed",
            format!(
                "On {}, {} admits only pods that run there: selectors cannot match across clusters. To admit pods at home, add an ipBlock with their addresses as the peer sees them.",
                context.owner.peer,
                enumerate(narrowed)
            ),
        ));
    }
    json!({"spec": spec})
}

fn translate(end: &Value, dns_only: bool, context: &Context) -> Option<Value> {
    if let Ok(block) = text(&end["ipBlock"]["cidr"]).parse::<IpNet>() {
        // Where home's addresses are not routed, they may be those of the peer's own pods.
        let means_home_pods = context.addressing.home_ranges.iter().any(|range| range.contains(&block));
        return (!means_home_pods || context.addressing.keeps_addresses()).then(|| end.clone());
    }
    if end["namespaceSelector"].is_null() {
        return Some(end.clone());
    }
    let selector = LabelSelector::deserialize(&end["namespaceSelector"]).ok()?;
    let mut translated = end.clone();
    translated["namespaceSelector"] =
        if dns_only && selects(Some(&selector), &[(NAMESPACE_NAME.to_owned(), "kube-system".to_owned())].into()) {
            json!({"matchLabels": {NAMESPACE_NAME: "kube-system"}})
        } else {
            // Anyone's namespace may carry our labels. The API server sets the name's label, and admission guards the tenant's.
            let names: Vec<_> = context
                .namespaces
                .iter()
                .filter(|(_, labels)| selects(Some(&selector), labels))
                .map(|(name, _)| name)
                .collect();
            names.first()?;
            let mut ours = json!({"matchExpressions": [{"key": NAMESPACE_NAME, "operator": "In", "values": names}]});
            if let Some(tenant) = context.tenant {
                ours["matchLabels"] = json!({keys::TENANT: tenant});
            }
            ours
        };
    Some(translated)
}

#[cfg(test)]
mod tests {
    use crate::fixtures::{typed, yaml};
    use crate::network;
    use crate::reflection::plan::tests::copy_with;
    use crate::reflection::plan::{Demand, Reflected};

    #[test]
    fn policies_fail_closed_and_say_so() {
        let ours = "{matchLabels: {spillway.dev/tenant: acme}, matchExpressions: [{key: kubernetes.io/metadata.name, operator: In, values: [shop-2]}]}";
        let dns = "egress: [{ports: [{port: 53}], to: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}}]}]";
        let (overlapping, _) =
            network::plan::decide(&typed("{}"), &typed::<Vec<_>>("[10.1.0.0/16]"), &typed::<Vec<_>>("[10.1.0.0/16]"));
        for (spec, expected, warns) in [
            ("policyTypes: [Ingress]", None, false),
            ("ingress: [{ports: [{port: 80}]}]", None, false),
            ("egress: [{to: [{ipBlock: {cidr: 192.0.2.0/24}}]}]", None, false),
            (dns, None, false),
            ("ingress: [{from: [{podSelector: {}}]}]", None, true),
            (
                "ingress: [{from: [{namespaceSelector: {}}]}]",
                Some(format!("ingress: [{{from: [{{namespaceSelector: {ours}}}]}}]")),
                true,
            ),
            (
                "ingress: [{from: [{namespaceSelector: {matchLabels: {team: b}}}]}]",
                Some("ingress: []".to_owned()),
                true,
            ),
            ("ingress: [{from: [{ipBlock: {cidr: 10.1.2.0/24}}]}]", Some("ingress: []".to_owned()), true),
        ] {
            let copy = copy_with(Reflected::Policy, &format!("spec: {{{spec}}}"), "", &overlapping, Demand::Blanket);
            assert_eq!(
                (&copy.object.unwrap()["spec"], !copy.warnings.is_empty()),
                (&yaml(expected.as_deref().unwrap_or(spec)), warns),
                "{spec}"
            );
        }
    }
}
