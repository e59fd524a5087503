//! The registry of the kinds that are copied to peers. Each has a file here, with its `Reflector`.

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

use crate::reflection::plan::Reflector;

/// The reflectors, by the name of their kind.
pub static KINDS: LazyLock<BTreeMap<&'static str, Reflector>> = LazyLock::new(|| {
    let reflectors = [
        config_map::reflector(),
        disruption_budget::reflector(),
        endpoint_slice::reflector(),
        ingress::reflector(),
        network_policy::reflector(),
        resource_claim::reflector(),
        secret::reflector(),
        service::reflector(),
    ];
    reflectors.map(|reflector| (reflector.kind, reflector)).into()
});
