//! Points a foreign pod at the objects that Spillway generates or renames in its foreign namespace.
//!
//! The generated objects lead to home's API server, and hold the *service variables*, such as `DB_SERVICE_HOST`. The
//! *published* ConfigMaps are the CA bundles that a cluster writes into every namespace, so the copies of home's
//! bundles have other names on the peer.

use k8s_openapi::api::core::v1::{
    ConfigMapEnvSource, ConfigMapProjection, EnvFromSource, EnvVar, HostAlias, KeyToPath, Pod, PodSpec, Volume,
};

use super::PUBLISHED;
use crate::api::keys;
use crate::k8s::object::non_empty;
use crate::model::pod::references::{ContainerParts, ROOT_CA, containers_mut, is_api_server_ca, projections_mut};
use crate::model::pod::tokens::foreign_account;

pub fn has_service_links(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.enable_service_links != Some(false))
}

/// Rewrites `spec`, which is the foreign pod's. `home_api` is the address, on the peer, of the Service that leads to
/// the home API.
pub fn rewrite(home: &Pod, home_api: &str, cluster_domain: &str, spec: &mut PodSpec) {
    // A pod that runs as a service account of the peer's talks to the peer's API instead.
    let uses_home_api = foreign_account(home).is_none();
    spec.enable_service_links = Some(false);
    for ContainerParts { env, env_from, .. } in containers_mut(spec) {
        for variable in env.iter_mut().flatten() {
            rewrite_variable(variable, uses_home_api);
        }
        // Later `envFrom` sources win. Ours come first, so that the user's variables override them as they do a
        // kubelet's.
        let mut sources = Vec::new();
        if uses_home_api {
            sources.push(variables_from(keys::HOME_API));
        }
        if has_service_links(home) {
            sources.push(variables_from(keys::SERVICE_VARIABLES));
        }
        for mut source in env_from.take().unwrap_or_default() {
            if let Some(reference) = &mut source.config_map_ref {
                rename_published(&mut reference.name);
            }
            sources.push(source);
        }
        *env_from = non_empty(sources);
    }
    for volume in spec.volumes.iter_mut().flatten() {
        rewrite_volume(volume);
    }
    if uses_home_api {
        spec.host_aliases.get_or_insert_default().insert(0, api_alias(home_api, cluster_domain));
    }
}

fn variables_from(config_map: &str) -> EnvFromSource {
    let reference = ConfigMapEnvSource { name: config_map.to_owned(), optional: None };
    EnvFromSource { config_map_ref: Some(reference), ..EnvFromSource::default() }
}

fn rewrite_variable(variable: &mut EnvVar, uses_home_api: bool) {
    if let Some(reference) = variable.value_from.as_mut().and_then(|source| source.config_map_key_ref.as_mut()) {
        rename_published(&mut reference.name);
    }
    // A `NO_PROXY` list is taken to exempt the API's address at home. On the peer the pod calls the API by name, so
    // that name is added.
    if uses_home_api
        && variable.name.eq_ignore_ascii_case("no_proxy")
        && let Some(hosts) = &mut variable.value
        && !matches!(hosts.as_str(), "" | "*")
    {
        *hosts = format!("{hosts},{}", keys::API_NAME);
    }
}

fn rewrite_volume(volume: &mut Volume) {
    if let Some(source) = &mut volume.config_map {
        rename_published(&mut source.name);
    }
    for projection in projections_mut(volume) {
        // The peer would fill this bundle with its own CA.
        if let Some(bundle) = projection.cluster_trust_bundle.take_if(|bundle| is_api_server_ca(bundle)) {
            let file = KeyToPath { key: "ca.crt".to_owned(), path: bundle.path, ..KeyToPath::default() };
            projection.config_map =
                Some(ConfigMapProjection { name: ROOT_CA.to_owned(), items: Some(vec![file]), optional: None });
        }
        if let Some(source) = &mut projection.config_map {
            rename_published(&mut source.name);
        }
    }
}

/// Points the API's usual DNS names at `address`. Clients hard-code these names, and every API server's certificate
/// covers them.
fn api_alias(address: &str, cluster_domain: &str) -> HostAlias {
    let hostnames = vec![
        keys::API_NAME.to_owned(),
        "kubernetes.default".to_owned(),
        "kubernetes.default.svc".to_owned(),
        format!("kubernetes.default.svc.{cluster_domain}"),
    ];
    HostAlias { ip: address.to_owned(), hostnames: Some(hostnames) }
}

fn rename_published(name: &mut String) {
    if let Some(rename) = PUBLISHED.iter().find(|rename| rename.at_home == name) {
        rename.on_peer.clone_into(name);
    }
}
