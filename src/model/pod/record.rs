//! The one thing that we store on a home pod: which foreign pod stands for it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::api::keys;
use crate::k8s::object::MetaExt;

/// The value of the annotation that names a home pod's foreign pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The home pod's UID, since `kubectl debug --copy-to` and backups copy annotations.
    pub home: String,
    /// The foreign pod's UID.
    pub uid: String,
    /// The foreign pod's name, where it is not the home pod's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Per container, the restarts that happened in earlier foreign pods.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub restarts: BTreeMap<String, i32>,
}

impl Record {
    pub fn of(pod: &Pod) -> Option<Self> {
        Self::of_metadata(&pod.metadata)
    }

    pub fn of_metadata(metadata: &ObjectMeta) -> Option<Self> {
        let record: Self = serde_json::from_str(metadata.annotation(keys::FOREIGN_POD)?).ok()?;
        (record.home == metadata.uid()).then_some(record)
    }

    pub fn write(&self, pod: &mut Pod) {
        pod.metadata.annotate(keys::FOREIGN_POD, serde_json::json!(self).to_string());
    }
}

/// Whether a foreign pod may have run. The status still tells if someone has removed the record.
pub fn was_started(pod: &Pod) -> bool {
    Record::of(pod).is_some() || pod.status.as_ref().is_some_and(|status| status.start_time.is_some())
}

/// Whether home still expects the pod to run on the peer. Once a deleted pod's grace is over, it does not, whatever the
/// peer says.
pub fn may_run(pod: &Pod, now: jiff::Timestamp) -> bool {
    was_started(pod) && pod.metadata.deletion_timestamp.as_ref().is_none_or(|deadline| now < deadline.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{at, typed};

    #[test]
    fn a_peer_cannot_keep_a_pod_past_its_grace() {
        let pod = typed(
            "{metadata: {deletionTimestamp: '1970-01-01T00:00:30Z'}, status: {startTime: '1970-01-01T00:00:00Z'}}",
        );
        assert_eq!([29, 30].map(|second| may_run(&pod, at(second))), [true, false]);
    }

    #[test]
    fn the_stored_form_reads_and_belongs_to_one_pod() {
        let pod = |uid| {
            typed(&format!(
                r#"metadata: {{uid: {uid}, annotations: {{spillway.dev/foreign-pod: '{{"home":"h","uid":"f","restarts":{{"main":2}}}}'}}}}"#
            ))
        };
        assert_eq!(
            Record::of(&pod("h")),
            Some(Record { home: "h".into(), uid: "f".into(), name: None, restarts: [("main".into(), 2)].into() })
        );
        assert_eq!(Record::of(&pod("copy")), None);
    }
}
