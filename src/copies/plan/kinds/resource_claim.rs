//! Copies ResourceClaims. Only the spec travels, and the peer's scheduler allocates its own devices.
//!
//! A claim is copied while a pod on the peer names it. The `term` is the flag of `spillway invite` that lets our
//! account write claims. An *optional* kind may be missing from a cluster, and a *bulky* one is watched as metadata
//! only.

use k8s_openapi::api::resource::v1::ResourceClaim;

use crate::account::rights::DEVICES_FLAG;
use crate::api::condition::Cause;
use crate::api::offloading::Extent;
use crate::api::reason::Reason;
use crate::copies::plan::{Draft, Reflector, Role, Target};

pub(super) fn reflector() -> Reflector {
    Reflector {
        role: Role::Referenced,
        demand: |query| query.under(Extent::Referenced),
        term: Some(DEVICES_FLAG),
        is_optional: true,
        is_bulky: true,
        ..Reflector::of(translate)
    }
}

fn translate(claim: ResourceClaim, _: &Target, draft: &mut Draft) -> Option<ResourceClaim> {
    if claim.spec.as_ref().is_some_and(crate::devices::plan::wants_admin_access) {
        let message =
            "Not copied to peers: adminAccess would reach the devices of the peer's other tenants. Remove it.";
        draft.warnings.push(Cause::new(Reason::NotReflected, message));
        return None;
    }
    Some(ResourceClaim { status: None, ..claim })
}
