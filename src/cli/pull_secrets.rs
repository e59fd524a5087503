//! Copies image pull secrets into the namespace of a tunnel's end. A Secret never leaves its cluster.
//!
//! An end is one cluster's half of the tunnel, whose pods run Spillway's image.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Secret;

use crate::k8s::Cluster;
use crate::k8s::names::is_dns_label;
use crate::k8s::object::named;
use crate::tunnel::plan::manifests::pull_secret_copy;

const TYPES: [&str; 2] = ["kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg"];

/// Parses a flag's NAMESPACE/NAME. The empty text stands for none.
pub fn reference(text: &str) -> Result<String, &'static str> {
    let is_valid = |(namespace, name): (&str, &str)| is_dns_label(namespace) && name.split('.').all(is_dns_label);
    if text.is_empty() || text.split_once('/').is_some_and(is_valid) {
        Ok(text.to_owned())
    } else {
        Err("name a Secret on the peer as NAMESPACE/NAME")
    }
}

/// Reads the Secret NAMESPACE/NAME. Gives `None` if there is no such Secret.
pub async fn read(api: &Cluster, source: &str) -> Result<Option<Secret>> {
    let (namespace, name) = source.split_once('/').with_context(|| format!("{source:?} is not NAMESPACE/NAME"))?;
    let Some(secret) = api.namespaced::<Secret>(namespace).get(name).await? else { return Ok(None) };
    ensure!(
        TYPES.contains(&secret.type_.as_deref().unwrap_or_default()),
        "the Secret {source} is no pull secret. Make one with `kubectl create secret docker-registry`"
    );
    Ok(Some(secret))
}

/// Copies the Secret `source` into `namespace`. If the source is gone, an earlier copy stays as it is.
pub async fn copy(api: &Cluster, source: &str, namespace: &str) -> Result<()> {
    if let Some(Secret { type_, data, .. }) = read(api, source).await? {
        let copy = Secret { metadata: named(&pull_secret_copy(source)), type_, data, ..Secret::default() };
        api.namespaced(namespace).apply(&copy).await?;
    }
    Ok(())
}
