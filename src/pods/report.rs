//! Writes a home pod's status, and deletes the pod once nothing of it is left on the peer.
//!
//! A *blocker* is what holds the pod up, and shows in its status and in an Event. The *record* is the home pod's
//! annotation that names its foreign pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::Controller;
use super::plan::lifecycle::Observed;
use super::plan::status;
use crate::api::condition::Cause;
use crate::k8s::Error;
use crate::k8s::object::Key;
use crate::model::network::Addressing;
use crate::model::pod::addresses;
use crate::model::pod::outline::OpenPod;

impl Controller {
    /// Makes the home pod's status show what was observed, if it does not yet.
    pub(super) async fn report(
        &self,
        key: &Key,
        home: &OpenPod<'_>,
        observed: &Observed,
        blocker: Option<&Cause>,
    ) -> Result<(), Error> {
        let pod = &home.outline;
        let mut reported = status::report(pod, observed, blocker, &self.cx.peer.addressing(), Timestamp::now());
        // A peer must not point home's Services at home's own nodes or Services.
        if self.gains_an_address_of_homes(pod, &reported) {
            reported = status::report(pod, observed, blocker, &Addressing::default(), Timestamp::now());
        }
        if reported == *pod {
            return Ok(());
        }
        if let Some(cause) = blocker {
            self.cx.recorder.record(cause.about::<Pod>(key, home.uid()));
        }
        if let Some(loss) = status::lost_logs(pod, &reported) {
            self.cx.recorder.record(loss.about::<Pod>(key, home.uid()));
        }
        let old = Pod { metadata: reported_metadata(&pod.metadata), spec: None, status: pod.status.clone() };
        let new = Pod { metadata: reported_metadata(&reported.metadata), spec: None, status: reported.status };
        let written = self.cx.home_api.namespaced::<Pod>(&key.namespace).change(Some("status"), &old, &new).await?;
        self.cx.home_pods.note(written);
        Ok(())
    }

    fn gains_an_address_of_homes(&self, old: &Pod, new: &Pod) -> bool {
        let known = addresses(old);
        addresses(new).into_iter().any(|address| !known.contains(&address) && self.cx.home.has_address(address))
    }

    pub(super) async fn delete_at_home(&self, key: &Key, home: &OpenPod<'_>) -> Result<(), Error> {
        // With no grace left, only someone's finalizer keeps the pod.
        if home.outline.metadata.deletion_grace_period_seconds != Some(0) {
            let pods = self.cx.home_api.namespaced::<Pod>(&key.namespace);
            pods.delete_with_grace(&key.name, home.uid(), Some(0), "nothing of it is left on the peer").await?;
        }
        Ok(())
    }
}

/// The metadata that a patch of the status needs. A report changes nothing else but the record, which is an annotation.
fn reported_metadata(metadata: &ObjectMeta) -> ObjectMeta {
    ObjectMeta {
        name: metadata.name.clone(),
        resource_version: metadata.resource_version.clone(),
        annotations: metadata.annotations.clone(),
        ..ObjectMeta::default()
    }
}
