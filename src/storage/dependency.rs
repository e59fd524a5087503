//! A pod's claims as a pod dependency: it waits until each has its data on this peer.

use std::sync::Arc;

use k8s_openapi::api::core::v1::PodSpec;

use super::plan::{self, Need, Site};
use crate::api::condition::Cause;
use crate::api::keys;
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

impl Claims {
    /// The claim's name on the peer.
    fn resolve(&self, owner: &Owner, claim: &str) -> Result<String, Option<Cause>> {
        match self.home.locate_claim(&Key::new(&owner.namespace, claim)) {
            None => Err(Some(plan::missing(claim))),
            Some((Site::Peer(holder), Some(volume))) if holder == owner.peer => {
                let name = volume.metadata.name();
                match plan::need(&volume, self.foreign.claims.get(&Key::new(&owner.namespace, name)).as_deref()) {
                    Need::Nothing if volume.metadata.annotation(keys::FOREIGN_CLAIM).is_some() => Ok(name.to_owned()),
                    Need::Lost(cause) => Err(Some(cause)),
                    _ => Err(None),
                }
            }
            Some((Site::AnyPeer, _)) => Err(None),
            Some((site, _)) => Err(Some(plan::elsewhere(claim, &site))),
        }
    }
}

impl PodDependency for Claims {
    fn rewrite(&self, Subject { home, pod, binding, .. }: Subject, spec: &mut PodSpec) -> Result<(), Unready> {
        let names = home.claims().map(|claim| Ok((claim.to_owned(), self.resolve(&binding.owner, claim)?)));
        plan::rewrite(pod, &names.collect::<Result<_, _>>().map_err(Unready::Waiting)?, spec);
        Ok(())
    }

    fn watch(&self, handlers: Handlers<Controller>) -> Handlers<Controller> {
        handlers
            .on(&self.home.claims.changes, |pods, change| pods.wake_waiting(Some(&change.key.namespace)))
            .on(&self.home.volumes.changes, |pods, _| pods.wake_waiting(None))
    }
}
