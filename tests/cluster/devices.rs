//! Resource claims, against the peer's real scheduler. The test writes the slices, so no pod gets as far as running.

use crate::harness::*;

/// Gives the peer's nodes devices of a class that only this test knows. Each letter is the model of one.
fn offer(t: &Case, nodes: &[(&str, &str)]) {
    let driver = format!("{}.lab.test", t.name);
    let class = format!(
        r#"spec: {{selectors: [{{cel: {{expression: "device.driver == '{driver}'"}}}}], extendedResourceName: {driver}/gpu}}"#
    );
    t.borrow(&t.peer, "DeviceClass", "deviceclasses", &t.name, &class);
    for (node, models) in nodes {
        let device = |(index, model)| json!({"name": format!("d{index}"), "attributes": {"model": {"string": model}}});
        let devices: Vec<_> = models.chars().enumerate().map(device).collect();
        let spec = json!({"driver": driver, "nodeName": node, "pool": {"name": node, "generation": 1, "resourceSliceCount": 1}, "devices": devices});
        t.borrow(&t.peer, "ResourceSlice", "resourceslices", &format!("{}-{node}", t.name), &format!("spec: {spec}"));
    }
}

/// Each request has a count, and a model unless that is empty.
fn requests(t: &Case, wanted: &[(u32, &str)]) -> Value {
    let request = |(index, (count, model)): (usize, &(u32, &str))| {
        let selector =
            json!({"cel": {"expression": format!("device.attributes['{}.lab.test'].model == '{model}'", t.name)}});
        let selectors = Vec::from_iter((!model.is_empty()).then_some(selector));
        json!({"name": format!("r{index}"), "exactly": {"deviceClassName": t.name, "count": count, "selectors": selectors}})
    };
    json!({"devices": {"requests": wanted.iter().enumerate().map(request).collect::<Vec<_>>()}})
}

fn claiming(field: &str, name: &str) -> String {
    format!(
        "main: {{resources: {{claims: [{{name: gpu}}]}}}}, spec: {{resourceClaims: [{{name: gpu, {field}: {name}}}]}}"
    )
}

#[track_caller]
fn lands_on(t: &Case, app: &str, expected: &[&str]) {
    let nodes = || {
        let mut nodes: Vec<_> = t
            .peer
            .list("pods", &format!("app={app}"))
            .iter()
            .map(|pod| text(&pod["spec"]["nodeName"]).to_owned())
            .collect();
        nodes.sort();
        nodes
    };
    until_eq(nodes, expected);
}

#[test]
fn claims_are_fitted_on_real_nodes_and_allocated_by_the_peer() {
    let t = Case::plain(Site::Unstated);
    t.offload("{}");
    offer(&t, &[("peer-1", "AAB"), ("peer-2", "AAAA")]);
    t.home.make("ResourceClaim", "shared", &format!("spec: {}", requests(&t, &[(1, ""), (1, "B")])));
    for name in ["one", "two"] {
        t.pod(
            name,
            IDLE,
            &format!("{{metadata: {{labels: {{app: sharer}}}}, {}}}", claiming("resourceClaimName", "shared")),
        );
    }
    lands_on(&t, "sharer", &["peer-1"; 2]);
    assert_eq!(items(&t.peer.get("resourceclaims", "shared")["status"]["allocation"]["devices"]["results"]).len(), 2);

    t.home.make("ResourceClaimTemplate", "pair", &format!("spec: {{spec: {}}}", requests(&t, &[(2, "A")])));
    super::jobs::group(&t, "large", 3, &claiming("resourceClaimTemplateName", "pair"), "");
    t.explains(
        "large",
        &format!(
            "wants 2 of class {} as it selects them, and the most devices that one node has free is 1, once 2 of the 3",
            t.name
        ),
    );
    super::jobs::group(&t, "train", 2, &claiming("resourceClaimTemplateName", "pair"), "");
    lands_on(&t, "train", &["peer-2"; 2]);
    assert!(t.home.list("resourceclaims", "").iter().all(|claim| claim["status"]["allocation"].is_null()));
    assert_eq!(t.home.get("deviceclasses", &t.name), Value::Null);

    for (plural, name) in [("jobs", "large"), ("jobs", "train"), ("pods", "one"), ("pods", "two")] {
        t.home.delete(plural, name);
    }
    until(|| t.peer.names("resourceclaims", ""), Vec::is_empty);
}

#[test]
fn a_class_that_stands_for_an_extended_resource_shows_on_the_virtual_node() {
    let t = Case::plain(Site::Unstated);
    t.offload("{}");
    offer(&t, &[("peer-1", "A"), ("peer-2", "AA")]);
    let resource = format!("{}.lab.test/gpu", t.name);
    t.home.wait("nodes", "spillway-peer", |node| node["status"]["allocatable"][&resource] == "3");
    t.pod("plain", IDLE, &format!("main: {{resources: {{limits: {{{resource}: 2}}}}}}"));
    lands_on(&t, "plain", &["peer-2"]);
}

#[test]
fn an_account_without_the_term_is_told_the_command_that_grants_it() {
    let t = Case::with_own_peer(Site::Unstated, "--devices=false");
    t.offload("{}");
    offer(&t, &[("peer-1", "A")]);
    t.home.make("ResourceClaim", "gpu", &format!("spec: {}", requests(&t, &[(1, "")])));
    t.pod("app", IDLE, &format!("{{{}}}", claiming("resourceClaimName", "gpu")));
    let said = t.explains("app", "--devices");
    spillway(&format!("{} --kubeconfig @peer", said.split_once("run: spillway ").unwrap().1.lines().next().unwrap()))
        .ok();
    lands_on(&t, "app", &["peer-1"]);
}
