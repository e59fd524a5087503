//! NetworkPolicies. Apart from the peer's DNS, a copy never admits more than its source.
//!
//! A selector matches only pods on the peer, so a copy names the selected pods that run elsewhere by their addresses.

use ipnet::IpNet;
use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicy, NetworkPolicyPeer};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::names::enumerate;
use crate::k8s::object::{non_empty, string_map};
use crate::k8s::selector::{matcher, selects};
use crate::namespaces::plan::NAME_LABEL;
use crate::network::plan::Addressing;
use crate::reflection::plan::reflector::CommonLabel;
use crate::reflection::plan::{Draft, Reflector, Role, Target};

pub(super) fn reflector() -> Reflector {
    Reflector { role: Role::Required, reads_namespaces, reads_addresses, ..Reflector::of(translate) }
}

/// The ends of all the rules of a policy.
fn ends_of(json: &str) -> impl Iterator<Item = NetworkPolicyPeer> {
    let spec = serde_json::from_str::<NetworkPolicy>(json).ok().and_then(|policy| policy.spec).unwrap_or_default();
    let from = spec.ingress.into_iter().flatten().map(|rule| rule.from);
    from.chain(spec.egress.into_iter().flatten().map(|rule| rule.to)).flatten().flatten()
}

fn reads_namespaces(json: &str) -> Vec<CommonLabel> {
    ends_of(json)
        .filter_map(|end| Some(end.namespace_selector?.match_labels.and_then(|mut labels| labels.pop_first())))
        .collect()
}

fn reads_addresses(json: &str) -> bool {
    ends_of(json).any(|end| end.ip_block.is_none())
}

fn translate(policy: NetworkPolicy, target: &Target, draft: &mut Draft) -> Option<NetworkPolicy> {
    let (mut spec, mut narrowed) = (policy.spec?, Vec::new());
    // Tells whether the rule stays. With nobody left to name, it would admit everybody.
    let mut translate_rule = |field: String, ends: &mut Option<Vec<NetworkPolicyPeer>>, dns_only: bool| {
        let Some(ends) = ends.as_mut().filter(|ends| !ends.is_empty()) else { return true };
        let mut translated = Vec::new();
        for end in ends.iter() {
            if let Some(block) = &end.ip_block {
                let blocks = translate_block(block, target.addressing);
                if blocks.is_empty() {
                    narrowed.push(field.clone());
                }
                translated.extend(blocks);
            } else {
                translated.extend(translate_selectors(end, dns_only, target));
                if !dns_only {
                    translated.extend(addresses_of_selected(end, target));
                }
            }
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
        let fault = format!("On {}, {} lacks an ipBlock of home's pods", target.owner.peer, enumerate(narrowed));
        let why = "no network leads from there to them, and their addresses may be those of other pods.";
        draft.warnings.push(Cause::new(Reason::PolicyNarrowed, format!("{fault}: {why}")));
    }
    Some(NetworkPolicy { spec: Some(spec), ..NetworkPolicy::default() })
}

fn block(range: IpNet, except: Vec<String>) -> NetworkPolicyPeer {
    let ip_block = Some(IPBlock { cidr: range.to_string(), except: non_empty(except) });
    NetworkPolicyPeer { ip_block, ..NetworkPolicyPeer::default() }
}

fn addresses_of_selected(end: &NetworkPolicyPeer, target: &Target) -> Vec<NetworkPolicyPeer> {
    let at_home = (target.pods_elsewhere)(end.namespace_selector.as_ref(), end.pod_selector.as_ref());
    let on_peer = at_home.iter().filter_map(|address| target.addressing.on_peer(&address.to_string()));
    IpNet::aggregate(&on_peer.map(IpNet::from).collect()).into_iter().map(|range| block(range, Vec::new())).collect()
}

/// The blocks that admit, on the peer, what this one does at home.
fn translate_block(source: &IPBlock, addressing: &Addressing) -> Vec<NetworkPolicyPeer> {
    let Ok(range) = source.cidr.parse::<IpNet>() else {
        return vec![NetworkPolicyPeer { ip_block: Some(source.clone()), ..NetworkPolicyPeer::default() }];
    };
    let mut except = source.except.clone().unwrap_or_default();
    let excepted = crate::network::plan::stated(&except);
    let aliases = addressing.layout.iter().flat_map(|layout| &layout.home.ranges).filter(|own| own.range != own.alias);
    let mut blocks = Vec::new();
    for alias in aliases {
        let real = IpNet::V4(alias.range);
        let shown = IpNet::V4(alias.alias);
        // A block such as 0.0.0.0/0 would otherwise admit home's pods although it excepts them.
        if range.contains(&shown) && range != shown {
            except.push(shown.to_string());
        }
        let shared = if real.contains(&range) { range } else { real };
        if !range.contains(&shared) || excepted.iter().any(|excepted| excepted.contains(&shared)) {
            continue;
        }
        let shift = |part: &IpNet| IpNet::new(addressing.on_peer(&part.network().to_string())?, part.prefix_len()).ok();
        let inner = excepted.iter().filter(|excepted| shared.contains(*excepted)).filter_map(shift);
        blocks.extend(shift(&shared).map(|shifted| block(shifted, inner.map(|part| part.to_string()).collect())));
    }
    // Where home's addresses are not routed, they may be those of the peer's own pods.
    let means_home_pods = addressing.home_ranges.iter().any(|home| home.contains(&range));
    if !means_home_pods || addressing.keeps_addresses() {
        blocks.insert(0, block(range, except));
    }
    blocks
}

fn translate_selectors(end: &NetworkPolicyPeer, dns_only: bool, target: &Target) -> Option<NetworkPolicyPeer> {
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
        let (overlapping, _) = network::plan::decide(
            &typed("{}"),
            &typed::<Vec<_>>("[10.1.0.0/16]"),
            &typed::<Vec<_>>("[10.1.0.0/16]"),
            network::plan::Record::default(),
        );
        for (spec, expected, warns) in [
            ("policyTypes: [Ingress]", None, false),
            ("ingress: [{ports: [{port: 80}]}]", None, false),
            ("egress: [{to: [{ipBlock: {cidr: 192.0.2.0/24}}]}]", None, false),
            (dns, None, false),
            ("ingress: [{from: [{podSelector: {}}]}]", None, false),
            (
                "ingress: [{from: [{namespaceSelector: {}}]}]",
                Some(format!("ingress: [{{from: [{{namespaceSelector: {ours}}}]}}]")),
                false,
            ),
            (
                "ingress: [{from: [{namespaceSelector: {matchLabels: {team: b}}}]}]",
                Some("ingress: []".to_owned()),
                false,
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

    #[test]
    fn pods_at_home_are_admitted_under_the_addresses_that_the_peer_sees() {
        let side = |alias: &str| format!("{{transit: 241.0.0.1, ranges: [{{range: 10.1.0.0/16, alias: {alias}}}]}}");
        let layout = typed(&format!("{{home: {}, peer: {}}}", side("240.1.0.0/16"), side("240.2.0.0/16")));
        let aliased = network::plan::Addressing::through_tunnel(typed("[10.1.0.0/16]"), Some(layout), true);
        let direct = crate::fixtures::direct();
        let block = |cidr: &str| format!("{{ipBlock: {{cidr: {cidr}}}}}");
        let client = "{podSelector: {matchLabels: {app: client}}}";
        let other = "{podSelector: {matchLabels: {app: other}}}";
        for (addressing, from, expected) in [
            (&direct, client.to_owned(), format!("{client}, {}, {}", block("10.1.0.8/31"), block("10.1.3.3/32"))),
            (&direct, other.to_owned(), other.to_owned()),
            (&direct, block("10.1.2.0/24"), block("10.1.2.0/24")),
            (
                &aliased,
                "{namespaceSelector: {matchLabels: {team: b}}}".to_owned(),
                format!("{}, {}", block("240.1.0.8/31"), block("240.1.3.3/32")),
            ),
            (&aliased, block("10.1.2.0/24"), block("240.1.2.0/24")),
            (&aliased, block("192.0.2.0/24"), block("192.0.2.0/24")),
            (
                &aliased,
                block("0.0.0.0/0, except: [10.0.0.0/8]"),
                block("0.0.0.0/0, except: [10.0.0.0/8, 240.1.0.0/16]"),
            ),
            (
                &aliased,
                block("10.0.0.0/8, except: [10.1.7.0/24]"),
                format!(
                    "{}, {}",
                    block("10.0.0.0/8, except: [10.1.7.0/24]"),
                    block("240.1.0.0/16, except: [240.1.7.0/24]")
                ),
            ),
        ] {
            let copy = copy_with(
                "NetworkPolicy",
                &format!("spec: {{ingress: [{{from: [{from}]}}]}}"),
                "",
                addressing,
                Demand::Blanket,
            );
            assert_eq!(
                copy.object.unwrap().data["spec"]["ingress"][0]["from"],
                yaml(&format!("[{expected}]")),
                "{from}"
            );
            assert_eq!(copy.warnings, []);
        }
    }
}
