//! A pod's claims as a pod dependency: it waits until each has its data on this peer.

use std::sync::Arc;

use k8s_openapi::api::core::v1::PodSpec;

use super::plan::{self, ClaimState, Need, Source};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::cluster::{ForeignObjects, Home};
use crate::k8s::Handlers;
use crate::k8s::object::{Key, MetaExt};
use crate::ownership::plan::Owner;
use crate::pods::Controller;
use crate::pods::dependency::{PodDependency, Subject, Unready};

pub struct Claims {
    pub home: Arc<Home>,
    pub foreign: Arc<ForeignObjects>,
}

/// How the claim of this name on the peer stands, as a holder of the same data.
pub fn state_of(home: &Home, foreign: &ForeignObjects, key: &Key) -> ClaimState {
    foreign.claims.wake(&key.namespace);
    let is_unfinished =
        |name: &str| home.locate_claim(&Key::new(&key.namespace, name)).is_some_and(|(own, _)| own.is_unfinished);
    match foreign.claims.get(key).filter(|claim| !claim.meta.deleting) {
        None => ClaimState::Missing,
        Some(claim) if claim.meta.home_name().is_some_and(is_unfinished) => ClaimState::Unfinished,
        Some(claim) if claim.is_bound => ClaimState::Bound,
        Some(_) => ClaimState::Unbound,
    }
}

impl Claims {
    /// The claim's name on the peer.
    fn resolve(&self, Subject { pod, binding, .. }: Subject, claim: &str) -> Result<String, Option<Cause>> {
        let (Owner { peer, namespace, .. }, key) = (&*binding.owner, Key::new(&binding.owner.namespace, claim));
        let (location, volume) = self.home.locate_claim(&key).ok_or_else(|| plan::missing(claim))?;
        if location.is_unfinished && pod.metadata.label(keys::COPY_HELPER).is_none() {
            let message = format!(
                "persistentVolumeClaim {claim} is a copy that is not finished. Run its `spillway volume copy` again."
            );
            return Err(Some(Cause::new(Reason::CopyUnfinished, message)));
        }
        match (location.on(peer).ok_or_else(|| plan::elsewhere(claim, &location.site))?, volume) {
            (Source::SameData(name), _) => {
                match state_of(&self.home, &self.foreign, &Key::new(namespace, name)).fault(claim, name) {
                    Some(fault) => {
                        Err(Some(Cause::new(Reason::SameDataMissing, format!("This pod waits for {peer}: {fault}."))))
                    }
                    None => Ok(name.to_owned()),
                }
            }
            (Source::Cache, _) => {
                let name = plan::cache_name(&self.home.claims.get(&key).ok_or(None)?.meta.uid);
                self.foreign
                    .claims
                    .get(&Key::new(namespace, &name))
                    .filter(|cache| cache.is_cache && !cache.meta.deleting)
                    .map(|_| name)
                    .ok_or(None)
            }
            (Source::Own, Some(volume)) => {
                let name = plan::foreign_name(&volume);
                let found = self.foreign.claims.get(&Key::new(namespace, name));
                match plan::need(
                    &volume,
                    found.as_ref().map(|claim| &claim.meta).filter(|claim| plan::stands_for(&volume, claim)),
                ) {
                    Need::Nothing if volume.metadata.annotation(keys::FOREIGN_CLAIM).is_some() => Ok(name.to_owned()),
                    Need::Lost(cause) => Err(Some(cause)),
                    _ => Err(None),
                }
            }
            (Source::Own, None) => Err(None),
        }
    }
}

impl PodDependency for Claims {
    fn rewrite(&self, subject: Subject, spec: &mut PodSpec) -> Result<(), Unready> {
        let names = subject.home.claims().map(|claim| Ok((claim.to_owned(), self.resolve(subject, claim)?)));
        plan::rewrite(subject.pod, &names.collect::<Result<_, _>>().map_err(Unready::Waiting)?, spec);
        Ok(())
    }

    fn watch(&self, handlers: Handlers<Controller>) -> Handlers<Controller> {
        handlers
            .on(&self.home.claims.changes, |pods, change| pods.wake_waiting(Some(&change.key.namespace)))
            .on(&self.home.volumes.changes, |pods, _| pods.wake_waiting(None))
            .on(&self.foreign.claims.changes, |pods, change| pods.wake_waiting(Some(&change.key.namespace)))
    }
}
