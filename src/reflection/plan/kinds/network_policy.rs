//! NetworkPolicies. Apart from the peer's DNS, a copy never admits more than its source.

use ipnet::IpNet;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicyPeer};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::names::enumerate;
use crate::k8s::object::{non_empty, string_map};
use crate::k8s::selector::{matcher, selects};
use crate::namespaces::plan::NAME_LABEL;
use crate::reflection::plan::reflector::CommonLabel;
use crate::reflection::plan::{Draft, Reflector, Role, Target};

pub(super) fn reflector() -> Reflector {
    Reflector { role: Role::Required, reads_namespaces, ..Reflector::of(translate) }
}

fn reads_namespaces(json: &str) -> Vec<CommonLabel> {
    let spec = serde_json::from_str::<NetworkPolicy>(json).ok().and_then(|policy| policy.spec).unwrap_or_default();
    let from = spec.ingress.into_iter().flatten().map(|rule| rule.from);
    let ends = from.chain(spec.egress.into_iter().flatten().map(|rule| rule.to)).flatten().flatten();
    ends.filter_map(|end| Some(end.namespace_selector?.match_labels.and_then(|mut labels| labels.pop_first())))
        .collect()
}

fn translate(policy: NetworkPolicy, target: &Target, draft: &mut Draft) -> Option<NetworkPolicy> {
    let (mut spec, mut narrowed) = (policy.spec?, Vec::new());
    // Tells whether the rule stays. With nobody left to name, it would admit everybody.
    let mut translate_rule = |field: String, ends: &mut Option<Vec<NetworkPolicyPeer>>, dns_only: bool| {
        let Some(ends) = ends.as_mut().filter(|ends| !ends.is_empty()) else { return true };
        let translated: Vec<_> = ends.iter().filter_map(|end| translate_end(end, dns_only, target)).collect();
        if translated.len() < ends.len() || (!dns_only && ends.iter().any(|end| end.ip_block.is_none())) {
            narrowed.push(field);
        }
        *ends = translated;
        !ends.is_empty()
    };
    let (mut ingress, mut egress) = (0.., 0..);
    if let Some(rules) = &mut spec.ingress {
        rules.retain_mut(|rule| {
            translate_rule(format!("spec.ingress[{}]", ingress.next().unwrap_or(0)), &mut rule.from, false)
        });
    }
    if let Some(rules) = &mut spec.egress {
        rules.retain_mut(|rule| {
            let ports = rule.ports.as_deref().unwrap_or_default();
            let dns_only = !ports.is_empty() && ports.iter().all(|port| port.port == Some(IntOrString::Int(53)));
            translate_rule(format!("spec.egress[{}]", egress.next().unwrap_or(0)), &mut rule.to, dns_only)
        });
    }
    if !narrowed.is_empty() {
        let fault = format!("On {}, {} admits only pods that run there", target.owner.peer, enumerate(narrowed));
        let fix = "To admit pods at home, add an ipBlock with their addresses as the peer sees them.";
        draft.warnings.push(Cause::new(
            Reason::PolicyNarrowed,
            format!("{fault}: selectors cannot match across clusters. {fix}"),
        ));
    }
    Some(NetworkPolicy { spec: Some(spec), ..NetworkPolicy::default() })
}

fn translate_end(end: &NetworkPolicyPeer, dns_only: bool, target: &Target) -> Option<NetworkPolicyPeer> {
    if let Some(block) = end.ip_block.as_ref().and_then(|block| block.cidr.parse::<IpNet>().ok()) {
        // Where home's addresses are not routed, they may be those of the peer's own pods.
        let means_home_pods = target.addressing.home_ranges.iter().any(|range| range.contains(&block));
        return (!means_home_pods || target.addressing.keeps_addresses()).then(|| end.clone());
    }
    let Some(selector) = &end.namespace_selector else { return Some(end.clone()) };
    let system = string_map([(NAME_LABEL, "kube-system")]);
    let translated = if dns_only && selects(Some(selector), &system) {
        LabelSelector { match_labels: Some(system), match_expressions: None }
    } else {
        // Anyone's namespace may carry our labels. The API server sets the name's label, and admission guards the tenant's.
        let values = Some(non_empty((target.namespaces)(&matcher(selector)))?);
        LabelSelector {
            match_expressions: Some(vec![LabelSelectorRequirement {
                key: NAME_LABEL.to_owned(),
                operator: "In".to_owned(),
                values,
            }]),
            match_labels: target.tenant.map(|tenant| string_map([(keys::TENANT, tenant)])),
        }
    };
    Some(NetworkPolicyPeer { namespace_selector: Some(translated), ..end.clone() })
}

#[cfg(test)]
mod tests {

    use crate::fixtures::{typed, yaml};
    use crate::network;
    use crate::reflection::plan::Demand;
    use crate::reflection::plan::tests::copy_with;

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
            let copy = copy_with("NetworkPolicy", &format!("spec: {{{spec}}}"), "", &overlapping, Demand::Blanket);
            assert_eq!(
                (&copy.object.unwrap().data["spec"], !copy.warnings.is_empty()),
                (&yaml(expected.as_deref().unwrap_or(spec)), warns),
                "{spec}"
            );
        }
    }
}
