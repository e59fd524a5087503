//! Keeps a foreign pod and its ReplicaSet up to date. One that was found up to date is not checked again until its
//! inputs change.
//!
//! The *inputs* are a hash of what the home pod's translation into a foreign pod reads. `wanted` makes that
//! translation, `must_pause` holds back a write that the peer keeps undoing, and `note` puts a write's answer into its
//! store. A *gated* ReplicaSet has our scheduling gate in its template, so its new pods wait until we ungate them.
//!
//! `handle.pair` names the home and foreign namespaces, and gives the labels that mark our objects there.

use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;

use super::translate::Translation;
use super::{Executor, LABELS, POD, RECHECK, REPLICA_SET};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::object::{MetaExt, owner_reference};
use crate::k8s::patch::contains;
use crate::k8s::{Error, NotFoundExt, names};
use crate::model::pod::replica_set::{self, ForeignReplicaSet};
use crate::model::pod::stored::fingerprint;
use crate::pods::adoption::Turn;
use crate::pods::plan::edits;
use crate::pods::sooner;

/// A hash that records that a translation with these inputs gives a template with this digest.
fn template_fingerprint(inputs: u64, digest: Option<&str>) -> u64 {
    fingerprint((inputs, digest))
}

impl<'a> Executor<'a> {
    /// Brings the home pod's changes to its foreign pod.
    pub(super) async fn edit(&mut self, translation: &mut Translation<'a>) -> Result<(), Error> {
        let home = translation.home;
        let foreign = self.cx.foreign.current_pod(self.key, home.stored);
        let Some(foreign) = foreign.filter(|foreign| foreign.is_active()) else { return Ok(()) };
        let inputs = fingerprint((translation.inputs, foreign.fingerprint));
        let was_checked = self.controller.up_to_date.get(self.key).pod == inputs;
        if was_checked && !edits::has_stale_readiness_gates(&home.outline, &foreign) {
            return Ok(());
        }
        let Some(pods) = translation.handle.of::<Pod>().updater() else { return Ok(()) };
        let Some(wanted) = self.wanted(translation) else { return Ok(()) };
        let edits = edits::edits(&home.outline, &foreign.object.open(), wanted);
        // `deferred_resize` says why the translation keeps an earlier size than the home pod now has.
        if wanted.deferred_resize.is_some() {
            self.refused_resize.clone_from(&wanted.deferred_resize);
            self.requeue_after = sooner(self.requeue_after, Some(RECHECK));
        }
        if edits.is_empty() {
            if wanted.deferred_resize.is_none() {
                self.controller.up_to_date.note_pod(self.key, inputs);
            }
            return Ok(());
        }
        if self.must_pause(home.stored, POD) {
            return Ok(());
        }
        for edit in edits {
            match pods.merge_strategically(&foreign.name, edit.subresource, edit.patch).await {
                // A peer before 1.33 has no such subresource.
                Err(error) if edit.subresource == Some("resize") && (error.is_refusal() || error.is_not_found()) => {
                    let message = format!("{} refused the new size: {}", self.cx.peer.name, error.failure);
                    self.refused_resize = Some(Cause::new(Reason::Infeasible, message));
                    return Ok(());
                }
                written => self.note(&self.cx.foreign.pods, written.found()?),
            }
        }
        self.count_write(home.stored, POD);
        Ok(())
    }

    /// Creates the ReplicaSet that adopts the foreign pod. `adoption` may make the pod wait for its turn.
    pub(super) async fn create_replica_set(&mut self, translation: &mut Translation<'a>) -> Result<(), Error> {
        let Translation { home, handle, inputs, .. } = *translation;
        let is_ready_replica = home.stored.ready && home.stored.is_replaceable() && !home.stored.is_exclusive();
        let Some(turn) = self.controller.adoption.take_turn(self.key, is_ready_replica) else { return Ok(()) };
        let Some(wanted) = self.wanted(translation) else { return Ok(()) };
        let Some(replica_sets) = handle.of::<ReplicaSet>().writer() else { return Ok(()) };
        if self.cx.foreign.replica_sets.get(self.key).is_some() || self.must_pause(home.stored, REPLICA_SET) {
            return Ok(());
        }
        let new = replica_set::build(&handle.pair, &wanted.pod, turn == Turn::Gated);
        self.note_template(inputs, new.metadata.annotation(keys::DIGEST));
        let name = &self.key.name;
        let written = match replica_sets.create(&new).await {
            // Our ReplicaSet may exist already, and have lost the labels that our watch selects.
            Err(error) if error.is_conflict() => {
                let live = replica_sets.get_as::<ForeignReplicaSet>(name).await?;
                let ours = live.filter(|live| live.meta.source() == home.uid()).ok_or(error)?;
                replica_sets.merge(name, None, edits::relabel(&handle.pair, &home.outline, &ours.meta.uid)).await?
            }
            created => created?,
        };
        let owner = owner_reference::<ReplicaSet>(name, written.metadata.uid());
        self.note(&self.cx.foreign.replica_sets, written);
        self.count_write(home.stored, REPLICA_SET);
        if turn == Turn::UngatedAndAdoptedByUs
            && let Some(pod) = self.cx.foreign.current_pod(self.key, home.stored).filter(|pod| !pod.owned)
        {
            // If this fails, as where only controllers may set an owner, the peer's controller adopts the pod.
            self.patch_pod(handle, &pod.name, edits::adopt(pod.uid(), owner)).await.ok();
        }
        Ok(())
    }

    pub(super) async fn update_replica_set(
        &mut self,
        translation: &mut Translation<'a>,
        gated: bool,
    ) -> Result<(), Error> {
        let Some(live) = self.cx.foreign.replica_sets.get(self.key) else { return Ok(()) };
        // If the peer has refused the pod's new size, a replacement of that size could not run either. So the template
        // keeps the old size.
        let is_infeasible = self.refused_resize.as_ref().is_some_and(|why| why.reason == Reason::Infeasible);
        // `scaled` means that someone has changed the number of replicas.
        let is_current =
            !live.scaled && live.gated == gated && (is_infeasible || self.has_current_template(translation, &live));
        if is_current {
            return Ok(());
        }
        let Translation { home, handle, inputs, .. } = *translation;
        let Some(wanted) = self.wanted(translation) else { return Ok(()) };
        let Some(replica_sets) = handle.of::<ReplicaSet>().updater() else { return Ok(()) };
        if self.must_pause(home.stored, REPLICA_SET) {
            return Ok(());
        }
        let mut update = replica_set::build(&handle.pair, &wanted.pod, gated);
        update.metadata.uid = Some(live.meta.uid.to_string());
        self.note_template(inputs, update.metadata.annotation(keys::DIGEST));
        let written = replica_sets.replace(None, &update).await.found()?;
        self.note(&self.cx.foreign.replica_sets, written);
        self.count_write(home.stored, REPLICA_SET);
        Ok(())
    }

    /// Whether the ReplicaSet's template is the translated pod. A translation that this pass has made anyway is
    /// always compared, since it also reads stores that its inputs do not cover.
    fn has_current_template(&self, translation: &mut Translation<'a>, live: &ForeignReplicaSet) -> bool {
        let inputs = translation.inputs;
        let checked = self.controller.up_to_date.get(self.key);
        if !translation.is_made() && checked.template == template_fingerprint(inputs, live.meta.digest()) {
            return true;
        }
        let Some(wanted) = self.wanted(translation) else { return false };
        let digest = names::digest(&wanted.pod);
        self.note_template(inputs, Some(&digest));
        live.meta.digest() == Some(&digest)
    }

    fn note_template(&self, inputs: u64, digest: Option<&str>) {
        self.controller.up_to_date.note_template(self.key, template_fingerprint(inputs, digest));
    }

    /// Puts our labels back on a foreign pod that our watch does not show. The watch may only be lagging.
    pub async fn restore_labels(&mut self, live: &ObjectMeta) -> Result<(), Error> {
        let Some(home) = self.home else { return Ok(()) };
        let Some(handle) = self.handle else { return Ok(()) };
        let Some(pods) = handle.of::<Pod>().updater() else { return Ok(()) };
        let patch = edits::relabel(&handle.pair, &home.outline, live.uid());
        let is_labelled = |metadata: &ObjectMeta| contains(&json!({"metadata": metadata}), &patch);
        if is_labelled(live) {
            return Ok(());
        }
        let undone = Cause::write_undone(&self.cx.peer.name, LABELS);
        if self.must_pause(home.stored, LABELS) {
            self.blocker = Some(undone);
            return Ok(());
        }
        let restored = pods.merge(live.name(), None, patch.clone()).await.found();
        self.blocker = match &restored {
            Ok(Some(answer)) if !is_labelled(&answer.metadata) => Some(undone),
            Ok(_) => None,
            Err(error) => self.warn_of_refusal(error),
        };
        self.note(&self.cx.foreign.pods, restored?);
        self.count_write(home.stored, LABELS);
        Ok(())
    }
}
