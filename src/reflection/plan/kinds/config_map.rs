//! ConfigMaps.

use k8s_openapi::api::core::v1::ConfigMap;

use crate::api::keys;
use crate::reflection::plan::{Demand, ROOT_CA, Reflector, Role};

pub(super) fn reflector() -> Reflector {
    Reflector {
        role: Role::Referenced,
        demand: |query| {
            if query.key.name == ROOT_CA { Demand::Specific } else { query.under(query.policy.config_maps) }
        },
        renamed: &crate::reflection::plan::PUBLISHED,
        is_managed_elsewhere: |name| name == keys::NAMESPACE_MARKER,
        is_bulky: true,
        ..Reflector::of::<ConfigMap>(|source, _, _| Some(source))
    }
}
