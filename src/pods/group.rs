//! What is done for all the members of a group on one peer: they are released together, and handed back together.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::{Job, PodFailurePolicy};
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Controller;
use super::plan::assembly::{Assembly, Progress};
use super::plan::hand_back;
use super::plan::home::{HomePod, group_terms};
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Absence, Error};
use crate::telemetry::metrics::METRICS;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct JobOutline {
    pod_failure_policy: Option<PodFailurePolicy>,
}

impl Controller {
    /// The pods of its group on this peer, itself among them. Without a group it has none.
    fn group_of(&self, key: &Key, home: &HomePod) -> Vec<(Key, Arc<HomePod>)> {
        group_terms(key, home).into_iter().flat_map(|term| self.cx.home_pods.lookup(&term)).collect()
    }

    /// Those of its group that are not ending.
    pub(super) fn members(&self, key: &Key, home: &HomePod) -> Vec<(Key, Arc<HomePod>)> {
        self.group_of(key, home).into_iter().filter(|(_, member)| !member.is_ending()).collect()
    }

    pub(super) fn assembly(&self, key: &Key, home: &HomePod) -> Option<Assembly> {
        let progress = |key: &Key, member: &HomePod| {
            let pods = self.cx.foreign.pods_of(key).into_iter().filter(|pod| pod.source() == member.uid());
            pods.map(|pod| if pod.gated { Progress::Gated } else { Progress::Released })
                .max()
                .unwrap_or(Progress::Absent)
        };
        Assembly::of(home, self.group_of(key, home).iter().map(|(key, member)| (&**member, progress(key, member))))
    }

    /// Hands the pod back, with its group. Tells whether it did.
    pub(super) async fn hand_back(&self, key: &Key, home: &HomePod, pod: &Pod) -> Result<bool, Error> {
        let (peer, marked_at) = (&self.cx.peer.name, hand_back::marked_at(pod));
        let mut members: Vec<_> = self
            .members(key, home)
            .into_iter()
            .filter(|(own, _)| own != key)
            .map(|(_, member)| member.object.open())
            .collect();
        // Those that came after the mark are the successors.
        members.retain(|member| {
            marked_at
                .is_none_or(|marked| member.metadata.creation_timestamp.as_ref().is_none_or(|time| time.0 < marked))
        });
        // This pod is marked first and deleted last, so that it brings a restart back here.
        members.insert(0, pod.clone());
        if marked_at.is_none()
            && let Some(member) = self.irreplaceable(&members).await?
        {
            self.cx.recorder.record(hand_back::blocked(peer, member).about::<Pod>(key, home.uid()));
            return Ok(false);
        }
        let whom = if members.len() > 1 { format!("{}, of this pod's group,", key.name) } else { "the pod".to_owned() };
        let why = Cause::new(
            Reason::HandedBack,
            format!("{peer} has not taken {whom} in time. It is deleted, so that its successor can go elsewhere."),
        );
        let pods = self.cx.home_api.namespaced::<Pod>(&key.namespace);
        for Pod { metadata, .. } in members.iter().filter(|member| !hand_back::is_marked(member)) {
            let marked = pods.merge_strategically(
                metadata.name(),
                Some("status"),
                hand_back::mark(metadata.uid(), &why, Timestamp::now()),
            );
            marked.await.found()?;
            self.cx.recorder.record(why.about::<Pod>(&metadata.key(), metadata.uid()));
            METRICS.placements.with_label_values(&[peer.as_str(), "handed_back"]).inc();
        }
        for Pod { metadata, .. } in members.iter().rev() {
            pods.delete(metadata.name(), metadata.uid(), "handed back: the peer has not taken it in time").await?;
        }
        Ok(true)
    }

    /// The first of the pods that would not be made again at no cost.
    async fn irreplaceable<'a>(&self, members: &'a [Pod]) -> Result<Option<&'a str>, Error> {
        let mut willing = Vec::new();
        for member in members {
            let is_free = match member.metadata.controller() {
                Some(job) if job.kind == "Job" && !self.unwilling_jobs.has(job.uid.as_str()) => {
                    if !willing.contains(&&job.uid)
                        && self.is_willing(member.metadata.namespace(), &job.name, &job.uid).await?
                    {
                        willing.push(&job.uid);
                    }
                    willing.contains(&&job.uid)
                }
                _ => HomePod::of(member).is_replaceable(),
            };
            if !is_free {
                return Ok(Some(member.metadata.name()));
            }
        }
        Ok(None)
    }

    async fn is_willing(&self, namespace: &str, name: &str, uid: &str) -> Result<bool, Error> {
        let job =
            self.cx.home_api.namespaced::<Job>(namespace).get_raw(name).await?.filter(|job| job.metadata.uid() == uid);
        let (outline, _) = job.and_then(|job| job.spec_and_status::<JobOutline, IgnoredAny>().ok()).unwrap_or_default();
        let is_willing = hand_back::is_free_for(outline.pod_failure_policy.as_ref());
        if !is_willing {
            // A Job's policy cannot be changed.
            self.unwilling_jobs.note(uid.into());
        }
        Ok(is_willing)
    }
}
