//! Tests of the estimate, and the slices and claims that placement's tests use too.

use std::sync::Arc;

use serde_json::json;

use super::*;
use crate::fixtures::{project, real_node, yaml};

/// A slice whose devices, named 0, 1 and so on, are of these models.
pub fn slice(node: &str, generation: i64, models: &str) -> Arc<Slice> {
    let device = |(index, model): (usize, char)| {
        let taints = json!(Vec::from_iter((model == '!').then(|| json!({"effect": "NoSchedule"}))));
        json!({"name": index.to_string(), "attributes": {"model": {"string": model}}, "taints": taints})
    };
    let devices: Vec<_> = models.chars().enumerate().map(device).collect();
    Arc::new(project(
        &json!({"spec": {"nodeName": node, "driver": "gpu.io", "pool": {"name": node, "generation": generation}, "devices": devices}}),
    ))
}

pub fn cluster(slices: Vec<Arc<Slice>>, claims: Vec<Arc<Claim>>) -> Devices {
    let class = yaml(
        r#"spec: {extendedResourceName: gpu.io/gpu, selectors: [{cel: {expression: "device.driver == 'gpu.io'"}}]}"#,
    );
    Devices::new(slices, [("gpu".to_owned(), Arc::new(project(&class)))].into(), claims)
}

/// In the requests, `$A` selects the model A.
pub fn claim(name: &str, requests: &str) -> Arc<Claim> {
    let requests = ["A", "B"].iter().fold(requests.replace("class:", "deviceClassName:"), |text, model| {
        text.replace(
            &format!("${model}"),
            &format!(r#"selectors: [{{cel: {{expression: "device.attributes['gpu.io'].model == '{model}'"}}}}]"#),
        )
    });
    Arc::new(project(&yaml(&format!(
        "{{metadata: {{name: {name}, uid: {name}}}, spec: {{devices: {{requests: [{requests}]}}}}}}"
    ))))
}

fn holding(device: &str, metadata: &str) -> Arc<Claim> {
    let results = format!("[{{driver: gpu.io, pool: 'n', device: '{device}'}}]");
    Arc::new(project(&yaml(&format!(
        "{{metadata: {{{metadata}}}, status: {{allocation: {{devices: {{results: {results}}}}}}}}}"
    ))))
}

#[test]
fn a_node_satisfies_counts_selectors_and_several_requests_at_once() {
    let devices = cluster(vec![slice("n", 1, "AAAAAAAA"), slice("n", 2, "ABBB!")], vec![holding("3", "")]);
    let own = &devices.by_node()["n"];
    for (requests, expected) in [
        ("{exactly: {class: gpu, count: 3}}", Some(vec![0, 1, 2])),
        ("{exactly: {class: gpu, count: 4}}", None),
        ("{exactly: {class: gpu, $B}}", Some(vec![1])),
        ("{exactly: {class: gpu, count: 2}}, {exactly: {class: gpu, $A}}", Some(vec![0, 1, 2])),
        ("{exactly: {class: gpu, $A}}, {exactly: {class: gpu, $A}}", None),
        ("{firstAvailable: [{class: gpu, count: 2, $A}, {class: gpu, count: 2, $B}]}", Some(vec![1, 2])),
        ("{exactly: {class: gpu, allocationMode: All, $A}}", Some(vec![0])),
        ("{exactly: {class: gpu, allocationMode: All, $B}}", Some(vec![1])),
        ("{exactly: {class: gpu, count: 4, tolerations: [{operator: Exists}]}}", Some(vec![0, 1, 2, 4])),
        ("{firstAvailable: [{class: gpu, $A}, {class: gpu, $B}]}, {exactly: {class: gpu, $A}}", Some(vec![0])),
        ("{firstAvailable: [{class: other}, {class: gpu, count: 3}]}, {exactly: {class: gpu}}", None),
        ("{exactly: {class: gpu, count: 3, selectors: [{cel: {expression: unknown}}]}}", Some(vec![])),
        ("{exactly: {class: gpu, count: 4, selectors: [{cel: {expression: unknown}}]}}", None),
        ("{exactly: {class: gpu, count: 9000000000}}", None),
        ("{exactly: {class: other}}", None),
    ] {
        assert_eq!(devices.allocate([&*claim("c", requests)].into_iter(), own), expected, "{requests}");
    }
}

#[test]
fn a_class_adds_its_extended_resource_less_what_claims_hold() {
    let extended = "annotations: {resource.kubernetes.io/extended-resource-claim: 'true'}";
    let devices =
        cluster(vec![slice("n", 1, "AAAA"), slice("plugin", 1, "AA")], vec![holding("0", ""), holding("1", extended)]);
    let nodes = [("n", "{}"), ("plugin", "{gpu.io/gpu: 9}"), ("plain", "{}")]
        .map(|(name, room)| Arc::new(real_node(name, "{}", "[]", room)));
    let nodes = devices.with_extended_resources(nodes.into());
    let counts = |name| nodes.iter().map(|node| node.allocatable.get(name) / 1000).collect::<Vec<_>>();
    assert_eq!(counts("gpu.io/gpu"), [3, 9, 0]);
    assert_eq!(counts("deviceclass.resource.kubernetes.io/gpu"), [3, 2, 0]);
}

#[test]
fn shared_partitioned_and_remote_devices_are_not_refused() {
    let one = "{exactly: {class: gpu}}";
    for (spec, wanted, fits) in [
        ("driver: gpu.io, nodeName: 'n', devices: [{name: a}]", 2, false),
        ("driver: gpu.io, nodeName: 'n', devices: [{name: a, allowMultipleAllocations: true}]", 3, true),
        ("driver: gpu.io, nodeName: 'n', devices: [{name: a, consumesCounters: [{counterSet: s}]}]", 1, true),
        ("driver: gpu.io, nodeName: 'n', devices: [{name: a, taints: [{effect: None}]}]", 1, true),
        ("driver: gpu.io, allNodes: true, devices: [{name: a}]", 1, true),
        ("driver: nic.io, allNodes: true, devices: [{name: a}]", 1, false),
        ("driver: gpu.io, perDeviceNodeSelection: true, devices: [{name: a, nodeName: 'n'}]", 1, true),
        ("driver: gpu.io, perDeviceNodeSelection: true, devices: [{name: a, nodeName: other}]", 1, false),
        ("driver: gpu.io, perDeviceNodeSelection: true, devices: [{name: a, nodeSelector: {}}]", 1, true),
    ] {
        let devices = cluster(vec![Arc::new(project(&yaml(&format!("spec: {{{spec}}}"))))], Vec::new());
        let own = devices.by_node().remove("n").unwrap_or_default();
        let claim = claim("c", &vec![one; wanted].join(", "));
        assert_eq!(devices.allocate([&*claim].into_iter(), &own).is_some(), fits, "{spec}");
    }
}

#[test]
fn with_very_many_classes_and_devices_only_drivers_are_compared() {
    let selectors = r#"[{cel: {expression: "device.attributes['gpu.io'].model == 'A'"}}]"#;
    let class = Arc::new(project::<Class>(&yaml(&format!("spec: {{selectors: {selectors}}}"))));
    for (classes, expected) in [(1, 20 * 64), (1000, 20 * 128)] {
        let classes = (0..classes).map(|index| (format!("c{index}"), class.clone())).collect();
        let devices = Devices::new(vec![slice("n", 1, &"AB".repeat(64)); 20], classes, Vec::new());
        let nodes = devices.with_extended_resources(vec![Arc::new(real_node("n", "{}", "[]", "{}"))]);
        assert_eq!(nodes[0].allocatable.get("deviceclass.resource.kubernetes.io/c0") / 1000, expected);
        assert!(nodes[0].allocatable.iter().count() <= 130);
    }
}

#[test]
fn a_template_reads_as_its_claim_and_a_compute_domain_ties_it_to_home() {
    for (driver, is_tied) in [("gpu.nvidia.com", false), ("compute-domain.nvidia.com", true)] {
        let requests = "[{name: r, exactly: {deviceClassName: gpu, count: 2}}]";
        let config = format!("[{{opaque: {{driver: {driver}, parameters: {{domainID: x}}}}}}]");
        let template: Template =
            project(&yaml(&format!("spec: {{spec: {{devices: {{requests: {requests}, config: {config}}}}}}}")));
        assert_eq!(template.claim.to_string(), "2 of class gpu");
        assert_eq!(template.claim.tie_to_home().is_some_and(|why| why.contains("ComputeDomain")), is_tied);
    }
}
