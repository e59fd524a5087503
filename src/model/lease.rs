//! The Lease that the leading replica of the operator holds.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::LeaseSpec;
use serde::de::IgnoredAny;

use crate::k8s::object::MetaExt;
use crate::k8s::raw::{Projection, Raw, Unreadable};

pub const LEASE_DURATION: Duration = Duration::from_secs(15);
/// A leader that has not renewed for this long stops writing, well before another may start.
pub const RENEW_DEADLINE: Duration = Duration::from_secs(10);
pub const RENEW_PERIOD: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LeaseInfo {
    pub uid: String,
    /// The Lease's resourceVersion.
    pub version: Option<String>,
    /// The holder is empty once the Lease is released.
    pub holder: String,
}

impl LeaseInfo {
    /// A holder with this replica's own name was an earlier process in the same pod, which has ended.
    pub fn is_held_by_another_than(&self, replica: &str) -> bool {
        !self.holder.is_empty() && self.holder != replica
    }
}

impl Projection for LeaseInfo {
    fn read(lease: &Raw) -> Result<Self, Unreadable> {
        let (spec, _) = lease.spec_and_status::<LeaseSpec, IgnoredAny>()?;
        Ok(Self {
            uid: lease.metadata.uid().to_owned(),
            version: lease.metadata.resource_version.clone(),
            holder: spec.holder_identity.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_held_lease_is_taken_only_after_its_holder_has_stopped() {
        let is_taken =
            |holder: &str| LeaseInfo { holder: holder.into(), ..LeaseInfo::default() }.is_held_by_another_than("a");
        assert_eq!(["a", "", "b"].map(is_taken), [false, false, true]);
        assert!(RENEW_DEADLINE < LEASE_DURATION);
    }
}
