//! One peer's entry in a NamespaceOffloading's status, which is home's record of the foreign namespace.

use std::sync::Arc;

use kube::core::ApiResource;
use serde::Deserialize;

use super::Context;
use super::plan::lifecycle::Record;
use crate::api::condition::ConditionStatus;
use crate::api::offloading::{OffloadingStatus, PeerStatus};
use crate::api::reason::Reason;
use crate::api::{NamespaceOffloading, keys};
use crate::k8s::Error;
use crate::k8s::object::{Key, MetaExt, StringMap};

/// The entry as a pass found it.
pub(super) struct Stored {
    /// `None` if there is none, or if it cannot be read and so must not be written.
    pub offloading: Option<Arc<NamespaceOffloading>>,
    peer_status: Option<PeerStatus>,
}

impl Stored {
    pub async fn read(Context { home, peer, home_api, .. }: &Context, namespace: &str) -> Result<Self, Error> {
        if home.unreadable_offloading(namespace).is_none() {
            let offloading = home.offloading(namespace);
            return Ok(Self {
                peer_status: offloading.as_ref().and_then(|found| found.peer_status(&peer.name).cloned()),
                offloading,
            });
        }
        // Running pods depend on the record, which most likely is not the part that cannot be read.
        let offloadings = home_api.dynamic(&ApiResource::erase::<NamespaceOffloading>(&()), Some(namespace));
        let body = offloadings.get(keys::OFFLOADING_NAME).await?.map(|offloading| offloading.data).unwrap_or_default();
        let entry = body["status"]["peers"].as_array().into_iter().flatten().find(|entry| entry["name"] == *peer.name);
        Ok(Self { offloading: None, peer_status: entry.and_then(|entry| PeerStatus::deserialize(entry).ok()) })
    }

    pub fn record(&self) -> Option<Record> {
        let peer_status = self.peer_status.as_ref()?;
        Some(Record { name: peer_status.foreign_namespace.clone()?, uid: peer_status.foreign_namespace_uid.clone() })
    }

    pub fn was_ready(&self) -> bool {
        self.peer_status.as_ref().is_some_and(|peer_status| peer_status.ready)
    }

    pub fn accepted_uid(&self) -> Option<&str> {
        self.offloading.as_ref()?.metadata.annotation(keys::ACCEPT_NAMESPACE)
    }

    /// Placement may run in another replica, and learns here which claims the peer has.
    fn claims(&self, Context { home, peer, foreign, .. }: &Context, namespace: &str) -> StringMap {
        if !foreign.claims.is_listed(namespace) {
            return self.peer_status.as_ref().map(|old| old.claims.clone()).unwrap_or_default();
        }
        let state = |name: &str| crate::storage::state_of(home, foreign, &Key::new(namespace, name)).name().to_owned();
        home.same_data(&peer.name, namespace).into_iter().map(|name| (name.clone(), state(&name))).collect()
    }

    pub async fn write(
        &self,
        cx: &Context,
        record: Option<Record>,
        condition_status: Option<ConditionStatus>,
    ) -> Result<(), Error> {
        let Context { home, peer, home_api, recorder, .. } = cx;
        let Some(old) = self.offloading.as_deref() else { return Ok(()) };
        let key = old.metadata.key();
        let peer_status = condition_status.as_ref().map(|condition_status| {
            let (Ok(cause) | Err(cause)) = condition_status;
            let (name, uid) = record.map(|record| (record.name, record.uid)).unzip();
            PeerStatus {
                name: peer.name.clone(),
                foreign_namespace: name,
                foreign_namespace_uid: uid.flatten(),
                observed_generation: old.metadata.generation,
                ready: condition_status.is_ok(),
                reason: cause.reason.name().to_owned(),
                message: cause.message.clone(),
                claims: self.claims(cx, &key.namespace),
            }
        });
        // The reason is all that says that the recorded namespace is gone, so no other fault may take its place.
        let hides_replacement = self.peer_status.as_ref().zip(peer_status.as_ref()).is_some_and(|(old, new)| {
            let is_fault = !new.ready && new.reason != Reason::NamespaceReplaced && new.reason != Reason::Pending;
            old.reason == Reason::NamespaceReplaced
                && is_fault
                && new.foreign_namespace_uid == old.foreign_namespace_uid
        });
        if peer_status == self.peer_status || hides_replacement {
            return Ok(());
        }
        // The Ready condition would not show a remark on a namespace that works.
        if let Some(Ok(remark)) = condition_status
            .as_ref()
            .filter(|condition_status| condition_status.as_ref().is_ok_and(|remark| !remark.message.is_empty()))
        {
            let uid = old.metadata.uid();
            recorder.record(remark.about::<NamespaceOffloading>(&key, uid));
        }
        let mut new = old.clone();
        let OffloadingStatus { peers, .. } = new.status.get_or_insert_default();
        peers.retain(|other| other.name != peer.name);
        peers.extend(peer_status);
        peers.sort_by(|one, other| one.name.cmp(&other.name));
        home.offloadings.note("", home_api.namespaced(&key.namespace).change(Some("status"), old, &new).await?);
        Ok(())
    }
}
