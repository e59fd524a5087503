//! Kubernetes' example DRA driver on the peer's nodes. Home has no driver and no DeviceClass.

use std::sync::Once;

use super::{load_image, node_of, offloaded, tools_file};
use crate::harness::*;
use crate::jobs::group;

const DRIVER: &str = "gpu.example.com";
const CLAIMING: &str =
    "main: {resources: {claims: [{name: gpu}]}}, spec: {resourceClaims: [{name: gpu, resourceClaimTemplateName: gpu}]}";

/// From its own chart, with two devices on each node.
fn install_driver() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let peer = Api::of("peer");
        let image = load_image("dra-example-kubeletplugin", &["peer"]);
        let (repository, tag) = image.split_once(':').unwrap();
        let mut helm = tool("helm");
        helm.env("KUBECONFIG", &peer.kubeconfig);
        helm.args(["upgrade", "--install", "dra", "--namespace=dra", "--create-namespace", "--wait"]);
        helm.arg(tools_file("dra-example-kubeletplugin/source/deployments/helm/dra-example-driver"));
        helm.arg(format!("--set-string=image.repository={repository},image.tag={tag}"));
        helm.arg("--set=kubeletPlugin.numDevices=2");
        // Its devices are only variables, and a sandboxed machine cannot run a privileged container.
        helm.arg("--set=kubeletPlugin.containers.plugin.securityContext.privileged=false");
        run(&mut helm, "").ok();
        until(|| peer.names("resourceslices", ""), |slices| slices.len() == 2);
    });
}

/// An offloaded namespace whose template `gpu` asks for one device whose model passes this test in CEL.
fn wanting_model(test: &str) -> Case {
    install_driver();
    let t = offloaded("{}");
    let selector = json!({"cel": {"expression": format!("device.attributes['{DRIVER}'].model{test}")}});
    let request = json!({"name": "gpu", "exactly": {"deviceClassName": DRIVER, "selectors": [selector]}});
    t.home.make("ResourceClaimTemplate", "gpu", &format!("spec: {{spec: {{devices: {{requests: [{request}]}}}}}}"));
    t
}

#[test]
fn a_pod_and_a_group_each_see_devices_of_their_own() {
    let t = wanting_model(" == 'LATEST-GPU-MODEL'");
    t.pod("single", IDLE, &format!("{{{CLAIMING}}}"));
    t.runs_on("single", &["spillway-peer"]);
    group(&t, "train", 3, CLAIMING, "");
    t.runs_on("train", &["spillway-peer"; 3]);
    let mut seen = Vec::new();
    for pod in t.home.names("pods", "") {
        let devices = t.home.sh(&pod, "env | sed -n 's/^GPU_DEVICE_[0-9]*=//p'");
        seen.push(format!("{} {devices}", node_of(&t.peer.get("pods", &pod))));
    }
    seen.sort();
    assert_eq!(seen, ["peer-1 gpu-0", "peer-1 gpu-1", "peer-2 gpu-0", "peer-2 gpu-1"]);

    t.home.delete("jobs", "train");
    t.home.delete("pods", "single");
    until(|| t.peer.names("resourceclaims", ""), Vec::is_empty);
}

#[test]
fn a_claim_that_no_device_matches_is_refused_in_the_peers_words() {
    // The estimate cannot read this selector, so the peer is asked.
    let t = wanting_model(".startsWith('NO-SUCH')");
    t.pod("picky", IDLE, &format!("{{{CLAIMING}}}"));
    t.explains("picky", "cannot allocate all claims");
    assert_eq!(node_of(&t.home.get("pods", "picky")), "");

    t.home.delete("pods", "picky");
    until(|| t.peer.names("pods", ""), Vec::is_empty);
    until(|| t.peer.names("resourceclaims", ""), Vec::is_empty);
}
