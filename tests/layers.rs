//! The rules between the layers of src/, which docs/architecture.md explains.

#![allow(clippy::unwrap_used, reason = "all of this crate is tests")]

use std::path::{Path, PathBuf};

/// Each Rust file under a folder, and its words without comments and without its own tests.
fn sources(folder: &Path) -> Vec<(PathBuf, String)> {
    let read = |path: PathBuf| {
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text.split("mod tests {").next().unwrap().lines().filter(|line| !line.trim().starts_with("//"));
        vec![(path, code.collect::<Vec<_>>().join("\n"))]
    };
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let entries = entries.filter(|path| path.is_dir() || path.extension().is_some_and(|extension| extension == "rs"));
    entries.flat_map(|path| if path.is_dir() { sources(&path) } else { read(path) }).collect()
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|character: char| !character.is_alphanumeric() && character != '_')
}

#[test]
fn plan_files_do_no_io() {
    let io =
        ["async", "tokio", "hyper", "futures", "tracing", "println", "eprintln", "Api", "Cluster", "Store", "METRICS"];
    let paths = ["std::fs", "std::env", "std::process", "std::io", "std::thread", "Socket::", "TcpStream", "::now("];
    let mut plans = sources(Path::new("src"));
    plans.retain(|(path, _)| path.iter().any(|part| part == "plan" || part == "plan.rs"));
    assert!(plans.len() > 40, "only {} plan files were found", plans.len());
    for (path, code) in plans {
        let used = words(&code).find(|word| io.contains(word)).or(paths.into_iter().find(|path| code.contains(path)));
        assert_eq!(used, None, "{} must take what it needs as arguments", path.display());
    }
}

#[test]
fn the_kubernetes_layer_imports_nothing_of_spillways() {
    let layer = sources(Path::new("src/k8s"));
    assert!(layer.len() > 10, "only {} files were found", layer.len());
    for (path, code) in layer {
        let outside =
            code.split("crate::").skip(1).filter_map(|rest| words(rest).next()).find(|module| *module != "k8s");
        let climbs = code.contains("super::super") || (path.ends_with("mod.rs") && code.contains("super::"));
        assert!(outside.is_none() && !climbs, "{} imports {outside:?}, or from above its folder", path.display());
    }
}
