//! Reads kubeconfigs with kube's loader, and bridges where that is stricter than kubectl.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use kube::config::{Kubeconfig, KubeconfigError};

use crate::account::credential::parse_document;
use crate::k8s::names::enumerate;

/// The given file or else the usual ones, with the given context as the current one. `None` if there is no file.
pub fn read(file: Option<&Path>, context: Option<&str>) -> Result<Option<Kubeconfig>> {
    let default = || std::env::home_dir().unwrap_or_default().join(".kube/config").into_os_string();
    let list = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()).unwrap_or_else(default);
    // kubectl passes over the files of a list that do not exist, where kube's `Kubeconfig::read` fails.
    let listed = || std::env::split_paths(&list).filter(|file| file.exists()).collect();
    let files: Vec<_> = file.map_or_else(listed, |file| vec![file.to_owned()]);
    if files.is_empty() {
        return Ok(None);
    }
    let current_context = context.filter(|name| !name.is_empty()).map(str::to_owned);
    let mut merged = Kubeconfig { current_context, ..Kubeconfig::default() };
    for file in files {
        let mut next = read_file(&file)?;
        // kubectl leaves an empty name in a file whose contexts are all deleted.
        next.current_context.take_if(|name| name.is_empty());
        merged = merged.merge(Kubeconfig { kind: None, api_version: None, ..next })?;
    }
    let names: Vec<_> = merged.contexts.iter().map(|context| &context.name).collect();
    match &merged.current_context {
        _ if names.is_empty() => bail!("the kubeconfig has no contexts. Is it the right file?"),
        None => bail!("the kubeconfig has no current context. Name one of: {}", enumerate(names)),
        Some(name) if !names.contains(&name) => {
            bail!("the kubeconfig has no context {name:?}. It has: {}", enumerate(names))
        }
        Some(_) => Ok(Some(merged)),
    }
}

fn read_file(file: &Path) -> Result<Kubeconfig> {
    match Kubeconfig::read_from(file) {
        Err(KubeconfigError::ReadConfig(cause, _)) => bail!("cannot read {}: {cause}", file.display()),
        // The parser's own message quotes the file, credentials and all.
        Err(KubeconfigError::Parse(error)) => without_leftovers(file).ok_or_else(|| {
            let line = error.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
            anyhow!("{} is not a valid kubeconfig{line}. `kubectl config view` says why", file.display())
        }),
        other => Ok(other?),
    }
}

/// kube refuses a whole file over one context without a name or a cluster, which kubectl passes over.
fn without_leftovers(file: &Path) -> Option<Kubeconfig> {
    let mut document = parse_document(&std::fs::read(file).ok()?).ok()?;
    document["contexts"]
        .as_array_mut()?
        .retain(|entry| !entry["name"].is_null() && !entry["context"]["cluster"].is_null());
    let mut read = Kubeconfig::from_yaml(&document.to_string()).ok()?;
    let authorities = read
        .clusters
        .iter_mut()
        .flat_map(|named| &mut named.cluster)
        .flat_map(|cluster| &mut cluster.certificate_authority);
    let credentials = read.auth_infos.iter_mut().flat_map(|named| &mut named.auth_info).flat_map(|user| {
        let command = user.exec.as_mut().and_then(|exec| exec.command.as_mut()).filter(|command| command.contains('/'));
        [user.client_certificate.as_mut(), user.client_key.as_mut(), user.token_file.as_mut(), command]
    });
    for path in authorities.chain(credentials.flatten()) {
        *path = file.parent()?.join(&path).display().to_string();
    }
    Some(read)
}
