//! Programs that others wrote, unchanged, through a tunnel between clusters with the same pod range.

mod argo;
mod compute;
mod jupyterhub;
mod kueue;
mod policies;
mod usage;

use crate::harness::*;

/// Built by tests/ecosystem/image, with all the programs that run in pods.
const IMAGE: &str = "lab.test/programs:1";

fn apply(api: &Api, manifest: &str) {
    run(&mut api.command(&["apply", "--server-side", "-f", "-"]), manifest).ok();
}

fn install_definitions(api: &Api, folder: &str) {
    api.kubectl(&["apply", "--server-side", "-f", &tools_file(folder)]);
    api.kubectl(&["wait", "--for=condition=Established", "-f", &tools_file(folder)]);
}

/// One of the project's examples, with our image in place of the published one.
fn example(name: &str, image: &str) -> String {
    let manifest = std::fs::read_to_string(project_file(&format!("examples/{name}/{name}.yaml"))).unwrap();
    assert_contains(&manifest, image);
    manifest.replace(image, IMAGE)
}

/// A file or folder that `tests/lab/tools ecosystem` has made.
fn tools_file(name: &str) -> String {
    format!("{}/../{name}", std::env::var("LAB_BIN").unwrap())
}

/// Offloads a new namespace, once the pods of earlier tests have left their room.
fn offloaded(spec: &str) -> Case {
    let is_of_a_test = |name: &String| name.len() == 8 && name.starts_with('t');
    for cluster in ["home", "peer"].map(Api::of) {
        let namespaces = || {
            cluster
                .list("pods", "")
                .iter()
                .map(|pod| text(&pod["metadata"]["namespace"]).to_owned())
                .collect::<Vec<_>>()
        };
        until(namespaces, |namespaces| !namespaces.iter().any(is_of_a_test));
    }
    let t = Case::plain(Site::Unstated);
    t.offload(spec);
    t
}

fn node_of(pod: &Value) -> &str {
    text(&pod["spec"]["nodeName"])
}
