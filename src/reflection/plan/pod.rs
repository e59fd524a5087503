//! Points a foreign pod at the objects that reflection generates or renames.

use k8s_openapi::api::core::v1::{
    ConfigMapEnvSource, ConfigMapProjection, EnvFromSource, HostAlias, KeyToPath, Pod, PodSpec,
};

use super::ROOT_CA;
use crate::api::keys;
use crate::k8s::object::non_empty;
use crate::pods::plan::references::{containers_mut, is_api_server_ca, projections_mut};

pub fn has_service_links(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| spec.enable_service_links != Some(false))
}

/// `home_api` is the address, on the peer, of the Service that leads to the home API.
pub fn rewrite(home: &Pod, home_api: &str, cluster_domain: &str, spec: &mut PodSpec) {
    let uses_home_api = crate::tokens::plan::foreign_account(home).is_none();
    let generated = [(keys::HOME_API, uses_home_api), (keys::SERVICE_VARIABLES, has_service_links(home))];
    let from_map = |(name, _): &(&str, bool)| EnvFromSource {
        config_map_ref: Some(ConfigMapEnvSource { name: (*name).to_owned(), optional: None }),
        ..EnvFromSource::default()
    };
    spec.enable_service_links = Some(false);
    for (variables, sources, _) in containers_mut(spec) {
        let by_key = variables
            .iter_mut()
            .flatten()
            .filter_map(|variable| variable.value_from.as_mut()?.config_map_key_ref.as_mut());
        by_key.for_each(|reference| rename_published(&mut reference.name));
        // At home the API's address is exempt from a proxy, and here its name must be.
        let exemptions = variables
            .iter_mut()
            .flatten()
            .filter(|variable| uses_home_api && variable.name.eq_ignore_ascii_case("no_proxy"));
        for hosts in
            exemptions.flat_map(|variable| &mut variable.value).filter(|hosts| !matches!(hosts.as_str(), "" | "*"))
        {
            *hosts = format!("{hosts},{}", keys::API_NAME);
        }
        let mut own = sources.take().unwrap_or_default();
        own.iter_mut()
            .filter_map(|source| source.config_map_ref.as_mut())
            .for_each(|reference| rename_published(&mut reference.name));
        // As the first sources, generated variables yield to the user's own, as a kubelet's do.
        *sources = non_empty(generated.iter().filter(|(_, is_used)| *is_used).map(from_map).chain(own).collect());
    }
    for volume in spec.volumes.iter_mut().flatten() {
        for source in projections_mut(volume) {
            if let Some(bundle) = source.cluster_trust_bundle.take_if(|bundle| is_api_server_ca(bundle)) {
                let items =
                    Some(vec![KeyToPath { key: "ca.crt".to_owned(), path: bundle.path, ..KeyToPath::default() }]);
                source.config_map = Some(ConfigMapProjection { name: ROOT_CA.to_owned(), items, optional: None });
            }
        }
        volume.config_map.iter_mut().for_each(|source| rename_published(&mut source.name));
        projections_mut(volume)
            .filter_map(|source| source.config_map.as_mut())
            .for_each(|source| rename_published(&mut source.name));
    }
    if uses_home_api {
        // Every API server's certificate covers these names, and clients hard-code them.
        let full = format!("kubernetes.default.svc.{cluster_domain}");

        let names =
            [keys::API_NAME, "kubernetes.default", "kubernetes.default.svc", &full].into_iter().map(str::to_owned);
        spec.host_aliases
            .get_or_insert_default()
            .insert(0, HostAlias { ip: home_api.to_owned(), hostnames: Some(names.collect()) });
    }
}

fn rename_published(name: &mut String) {
    if let Some((_, renamed)) = super::PUBLISHED.iter().find(|(published, _)| published == name) {
        *name = (*renamed).to_owned();
    }
}
