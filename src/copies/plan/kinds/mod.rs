//! Lists the built-in kinds that are copied to peers. Each has a file here, with its `Reflector`.
//!
//! A `Reflector` says which objects of a kind are copied, how each is translated, and whether pods wait for the copies.

mod config_map;
mod disruption_budget;
pub(super) mod endpoint_slice;
mod ingress;
mod network_policy;
mod resource_claim;
mod secret;
mod service;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::{Ingress, NetworkPolicy};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::resource::v1::ResourceClaim;

use super::Reflector;

/// The reflectors, by the name of their kind.
pub static KINDS: LazyLock<BTreeMap<&'static str, Reflector>> = LazyLock::new(|| {
    BTreeMap::from([
        (ConfigMap::KIND, config_map::reflector()),
        (EndpointSlice::KIND, endpoint_slice::reflector()),
        (Ingress::KIND, ingress::reflector()),
        (NetworkPolicy::KIND, network_policy::reflector()),
        (PodDisruptionBudget::KIND, disruption_budget::reflector()),
        (ResourceClaim::KIND, resource_claim::reflector()),
        (Secret::KIND, secret::reflector()),
        (Service::KIND, service::reflector()),
    ])
});
