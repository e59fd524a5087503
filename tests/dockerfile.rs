//! The Dockerfile's build has every file that it needs. This takes no Docker: it lays out what the build would see.

#![allow(clippy::unwrap_used, reason = "all of this crate is tests")]

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

fn ignored() -> Vec<PathBuf> {
    let text = fs::read_to_string(".dockerignore").unwrap();
    assert!(!text.contains(['*', '?', '[', '!']), "this test understands only plain paths in .dockerignore");
    text.lines().map(|line| PathBuf::from(line.trim().trim_matches('/'))).collect()
}

fn copy(source: &Path, destination: &Path, ignored: &[PathBuf]) {
    // CARGO_TARGET_DIR may be inside the checkout, under any name.
    let is_build_output = source.join("CACHEDIR.TAG").exists();
    if is_build_output || ignored.iter().any(|path| path == source.strip_prefix(".").unwrap_or(source)) {
        return;
    }
    if source.is_dir() {
        for entry in fs::read_dir(source).unwrap() {
            let name = entry.unwrap().file_name();
            copy(&source.join(&name), &destination.join(&name), ignored);
        }
    } else {
        fs::create_dir_all(destination.parent().unwrap()).unwrap();
        fs::copy(source, destination).unwrap();
    }
}

/// Follows the COPY lines that read the context.
fn lay_out(root: &Path) {
    let ignored = ignored();
    for line in fs::read_to_string("Dockerfile").unwrap().lines().filter(|line| !line.contains("--from")) {
        let words: Vec<_> = line.split_whitespace().collect();
        let ["COPY", sources @ .., destination] = &words[..] else { continue };
        for source in sources.iter().map(Path::new) {
            let mut target = root.join(destination);
            if source.is_file() && destination.ends_with('/') {
                target.push(source.file_name().unwrap());
            }
            copy(source, &target, &ignored);
        }
    }
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Every file that the code under this folder includes.
fn included(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(included(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let code = fs::read_to_string(&path).unwrap();
            let calls = ["include_str!(", "include_bytes!("].into_iter().flat_map(|call| code.split(call).skip(1));
            found.extend(calls.map(|rest| folder.join(rest.split('"').nth(1).unwrap())));
        }
    }
    found
}

#[test]
fn the_build_finds_its_manifest_targets_includes_and_scripts() {
    let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("docker-context");
    fs::remove_dir_all(&root).ok();
    lay_out(&root);

    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1", "--manifest-path"]);
    let metadata: Value = serde_json::from_str(&output(cargo.arg(root.join("Cargo.toml")))).unwrap();
    let targets = metadata["packages"][0]["targets"].as_array().unwrap();
    let mut needed: Vec<_> = targets.iter().map(|target| PathBuf::from(target["src_path"].as_str().unwrap())).collect();

    let includes = included(Path::new("src"));
    assert!(!includes.is_empty(), "no included file was found");
    needed.extend(includes.iter().map(|path| root.join(path)));

    let recipe = output(Command::new("make").args(["--dry-run", "image"]).current_dir(&root));
    assert!(recipe.contains("scripts/image"), "{recipe}");
    let programs = recipe.lines().filter_map(|line| line.split(' ').next());
    needed.extend(programs.filter(|program| Path::new(program).is_file()).map(|program| root.join(program)));
    needed.extend(fs::read_dir("scripts").unwrap().map(|script| root.join(script.unwrap().path())));
    needed.extend(["Cargo.lock", "Dockerfile"].map(|file| root.join(file)));

    needed.retain(|path| !path.exists());
    assert!(needed.is_empty(), "the Dockerfile's build lacks {needed:?}");
}
