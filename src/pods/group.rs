//! What is done for all the members of a group on one peer: they are released together, and handed back together.
//!
//! Each member's foreign pod is created behind our scheduling gate, and is *released* when that gate is removed. A pod
//! is *marked* with a `DisruptionTarget` condition before it is handed back. A Job is *willing* if its
//! `podFailurePolicy` ignores that condition.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::batch::v1::{Job, PodFailurePolicy};
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Controller;
use super::plan::assembly::{Assembly, Progress};
use super::plan::hand_back;
use crate::api::condition::Cause;
use crate::api::reason::Reason;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::{Error, NotFoundExt};
use crate::model::pod::handed_back::is_handed_back;
use crate::model::pod::home::HomePod;
use crate::model::pod::outline::OpenPod;
use crate::telemetry::metrics::METRICS;

/// The part of a Job's spec that decides whether its pods are handed back.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct JobOutline {
    pod_failure_policy: Option<PodFailurePolicy>,
}

impl Controller {
    /// The pods of the pod's group on this peer, itself among them. Without a group there are none.
    fn group_of(&self, key: &Key, home: &HomePod) -> Vec<(Key, Arc<HomePod>)> {
        self.cx.home_pods.group_members(key, home)
    }

    /// The pods of the pod's group that are not ending.
    pub(super) fn members(&self, key: &Key, home: &HomePod) -> Vec<(Key, Arc<HomePod>)> {
        self.group_of(key, home).into_iter().filter(|(_, member)| !member.is_ending()).collect()
    }

    /// What the pod still waits for from the rest of its group.
    pub(super) fn assembly(&self, key: &Key, home: &HomePod) -> Option<Assembly> {
        let group = self.group_of(key, home);
        Assembly::of(home, group.iter().map(|(key, member)| (&**member, self.progress(key, member))))
    }

    fn progress(&self, key: &Key, member: &HomePod) -> Progress {
        let pods = self.cx.foreign.pods_of(key).into_iter().filter(|pod| pod.source() == member.uid());
        let furthest = pods.map(|pod| if pod.gated { Progress::Gated } else { Progress::Released }).max();
        furthest.unwrap_or(Progress::Absent)
    }

    /// Hands the pod back, with its group. Tells whether it did.
    pub(super) async fn hand_back(&self, key: &Key, home: &OpenPod<'_>) -> Result<bool, Error> {
        let peer = &self.cx.peer.name;
        let marked_at = crate::model::pod::handed_back::marked_at(&home.outline);
        let others = self.other_members(key, home.stored);
        let others: Vec<_> =
            others.iter().map(|other| other.open()).filter(|other| !is_successor(&other.outline, marked_at)).collect();
        // This pod is marked first and deleted last, so that after a restart its mark makes the operator finish the
        // rest.
        let members: Vec<_> = std::iter::once(home).chain(&others).collect();
        if marked_at.is_none()
            && let Some(member) = self.first_irreplaceable(&members).await?
        {
            self.cx.recorder.record(hand_back::blocked(peer, member).about::<Pod>(key, home.uid()));
            return Ok(false);
        }
        let whom = if others.is_empty() { "the pod".to_owned() } else { format!("{}, of this pod's group,", key.name) };
        let message =
            format!("{peer} has not taken {whom} in time. It is deleted, so that its successor can go elsewhere.");
        let why = Cause::new(Reason::HandedBack, message);
        let pods = self.cx.home_api.namespaced::<Pod>(&key.namespace);
        for member in &members {
            if is_handed_back(&member.outline) {
                continue;
            }
            let metadata = &member.outline.metadata;
            let mark = hand_back::mark(member.uid(), &why, Timestamp::now());
            pods.merge_strategically(metadata.name(), Some("status"), mark).await.found()?;
            self.cx.recorder.record(why.about::<Pod>(&metadata.key(), member.uid()));
            METRICS.placements.with_label_values(&[peer.as_str(), "handed_back"]).inc();
        }
        for member in members.iter().rev() {
            let name = member.outline.metadata.name();
            pods.delete(name, member.uid(), "handed back: the peer has not taken it in time").await?;
        }
        Ok(true)
    }

    fn other_members(&self, key: &Key, home: &HomePod) -> Vec<Arc<HomePod>> {
        let others = self.members(key, home).into_iter().filter(|(other, _)| other != key);
        others.map(|(_, member)| member).collect()
    }

    /// The name of the first of the pods that would not be made again at no cost.
    async fn first_irreplaceable<'a>(&self, members: &[&'a OpenPod<'_>]) -> Result<Option<&'a str>, Error> {
        let mut willing_jobs = Vec::new();
        for member in members {
            let metadata = &member.outline.metadata;
            let is_replaceable = match metadata.controller().filter(|owner| owner.kind == "Job") {
                None => member.stored.is_replaceable(),
                Some(job) if self.unwilling_jobs.has(job.uid.as_str()) => false,
                Some(job) if willing_jobs.contains(&&job.uid) => true,
                Some(job) => {
                    let is_willing = self.is_job_willing(metadata.namespace(), &job.name, &job.uid).await?;
                    if is_willing {
                        willing_jobs.push(&job.uid);
                    }
                    is_willing
                }
            };
            if !is_replaceable {
                return Ok(Some(metadata.name()));
            }
        }
        Ok(None)
    }

    /// Whether the Job makes a pod that is handed back again, without counting a failure.
    async fn is_job_willing(&self, namespace: &str, name: &str, uid: &str) -> Result<bool, Error> {
        let job = self.cx.home_api.namespaced::<Job>(namespace).get_raw(name).await?;
        let job = job.filter(|job| job.metadata.uid() == uid);
        let (outline, _) = job.and_then(|job| job.spec_and_status::<JobOutline, IgnoredAny>().ok()).unwrap_or_default();
        let is_willing = hand_back::is_free_for(outline.pod_failure_policy.as_ref());
        if !is_willing {
            // A Job's policy cannot be changed.
            self.unwilling_jobs.note(uid.into());
        }
        Ok(is_willing)
    }
}

/// Whether the member came after its group was marked to be handed back, and so replaces one that was.
fn is_successor(member: &Pod, marked_at: Option<Timestamp>) -> bool {
    let Some(marked_at) = marked_at else { return false };
    member.metadata.creation_timestamp.as_ref().is_some_and(|created| created.0 >= marked_at)
}
