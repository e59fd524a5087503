//! Opens a link for each home namespace that may use the peer, and closes it when that ends.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::tenancy::{Holding, Tenancy};
use super::watches;
use crate::api::condition::Finding;
use crate::api::offloading::PeerStanding;
use crate::api::{NamespaceOffloading, keys};
use crate::engine::error::Absence;
use crate::engine::queue::backoff;
use crate::engine::{Again, Error, Queue, kind};
use crate::peer::Peer;
use crate::peer::links::{Link, Reach};
use crate::plan::metadata::{Owner, is_owned_by};
use crate::plan::names::enumerate;
use crate::plan::namespaces;
use crate::plan::object::{Key, name_of, text};
use crate::plan::pods::record::was_started;

const SOON: Duration = Duration::from_secs(1);
const LATER: Duration = Duration::from_secs(5);

struct Linker {
    peer: Arc<Peer>,
    queue: Arc<Queue<String>>,
    tenancy: Tenancy,
    /// The watches of each home namespace, and the UID of the holding that they watch.
    watching: Mutex<HashMap<String, (String, AbortOnDropHandle<()>)>>,
}

/// What one pass found.
#[derive(Default)]
struct Finish {
    /// For the NamespaceOffloading's status: none, ready, or why not.
    standing: Option<Result<(), Finding>>,
    again: Again,
}

fn not_ready(finding: Finding, again: impl Into<Again>) -> Finish {
    Finish { standing: Some(Err(finding)), again: again.into() }
}

pub async fn run(peer: Arc<Peer>) {
    let linker = Linker {
        queue: Queue::new(&peer.name, "namespaces"),
        tenancy: Tenancy::new(&peer),
        watching: Mutex::default(),
        peer: peer.clone(),
    };
    let [on_offloading, on_namespace, on_made] = std::array::from_fn(|_| linker.queue.clone());
    let everything = {
        let (peer, queue) = (peer.clone(), linker.queue.clone());
        move || {
            queue.extend(peer.home.offloadings.keys(None).into_iter().map(|key| key.namespace));
            queue.extend(peer.links.remaining().into_iter().map(|(namespace, _)| namespace));
        }
    };
    let (on_revisit, on_labels, name) = (everything.clone(), everything.clone(), peer.name.clone());
    let _triggers = [
        peer.home.offloadings.subscribe(move |change| on_offloading.add(change.key.namespace.clone())),
        peer.home.namespaces.subscribe(move |change| on_namespace.add(change.key.name.clone())),
        linker.tenancy.made.subscribe(move |change| {
            on_made.extend(
                change.old.iter().chain(&change.new).filter_map(|made| made.labels.get(keys::NAMESPACE).cloned()),
            )
        }),
        peer.revisit.subscribe(move |namespace| {
            if namespace.is_none() {
                on_revisit();
            }
        }),
        peer.home.foreign_clusters.subscribe(move |change| {
            if change.key.name == name {
                on_labels();
            }
        }),
    ];
    let on_listed = peer.home_pods_listed().map(|()| everything());
    let watch = async {
        peer.until(|state| state.is_up()).await;
        tokio::join!(linker.tenancy.watch(&peer), linker.survey());
    };
    tokio::join!(on_listed, watch, linker.queue.run(4, |namespace| linker.reconcile(namespace)));
}

impl Linker {
    async fn survey(&self) {
        let peer = &self.peer;
        peer.until(|state| state.addressing.is_some()).await;
        for failures in 1.. {
            match self.tenancy.survey(peer).await {
                Ok(held) => {
                    held.iter().for_each(|namespace| _ = peer.links.set(namespace, Some(Reach::Unknown(None))));
                    peer.links.mark_complete();
                    return peer.revisit.emit(&None);
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot read the reserved namespaces");
                    tokio::time::sleep(backoff(failures, &error)).await;
                }
            }
        }
    }

    fn publish(&self, namespace: &str, reach: Option<Reach>) {
        let is_open = matches!(reach, Some(Reach::Open(_)));
        let changed = self.peer.links.set(namespace, reach);
        if changed && !is_open {
            self.peer.ledger.forget(namespace);
        }
        if changed {
            self.peer.revisit.emit(&Some(namespace.to_owned()));
        }
    }

    async fn reconcile(&self, namespace: String) -> Result<Again, Error> {
        let (peer, offloading) = (&self.peer, self.peer.home.offloading(&namespace));
        let refusal = match (&offloading, peer.home.namespaces.get(&Key::global(&namespace))) {
            (None, _) => Some(namespaces::not_offloaded(&namespace)),
            (Some(offloading), Some(home)) => {
                namespaces::refusal(offloading, &home.labels, &peer.latest(), &peer.home.settings.namespace)
            }
            // That watch lags, and will bring us back.
            (Some(_), None) => return Ok(None),
        };
        if peer.home_pods_listed().now_or_never().is_none() {
            return self.get_ahead(&namespace).await.map(|()| None);
        }
        let Some(health) = peer.health() else { return Ok(None) };
        // If the ForeignCluster were deleted before it names the cluster, nobody would clean up there.
        let recorded = peer.latest().status.as_ref().and_then(|status| status.cluster_id.clone());
        let is_recorded = peer
            .state
            .borrow()
            .identity
            .as_ref()
            .is_some_and(|identity| Some(&identity.cluster_id) == recorded.as_ref());
        let finish = match health {
            Err(down) if refusal.is_none() => not_ready(Finding::new("PeerUnavailable", down.message), None),
            Err(_) => {
                self.blocker(&namespace, Vec::new()).map_or(Finish::default(), |blocker| not_ready(blocker, LATER))
            }
            Ok(_) if !peer.links.is_complete() || !is_recorded => return Ok(None),
            Ok(_) => match self.link(&namespace, offloading.as_deref(), refusal).await {
                Err(error) if error.is_refusal() => {
                    let finding = Finding::new("NamespaceRefused", format!("{} refused: {error}", peer.name));
                    if self.tenancy.holding(&namespace).is_none() {
                        self.publish(&namespace, Some(Reach::Absent(finding.clone())));
                    }
                    not_ready(finding, LATER)
                }
                other => other?,
            },
        };
        if let Some(offloading) = offloading {
            self.record(&offloading, &namespace, finish.standing).await?;
        }
        Ok(finish.again)
    }

    /// Nothing can be decided until home's pods are listed, but the peer's objects can be listed meanwhile.
    async fn get_ahead(&self, namespace: &str) -> Result<(), Error> {
        let is_due =
            self.peer.is_up() && self.peer.links.is_complete() && !self.watching.lock().contains_key(namespace);
        if let Some(holding) = self.tenancy.holding(namespace).filter(|holding| is_due && !holding.deleting) {
            self.tenancy.authorise(&self.peer, &holding).await?;
            self.start_watching(&self.peer.owner(namespace, &holding.name), &holding);
        }
        Ok(())
    }

    async fn link(
        &self,
        namespace: &str,
        offloading: Option<&NamespaceOffloading>,
        refusal: Option<Finding>,
    ) -> Result<Finish, Error> {
        let (peer, holding) = (&self.peer, self.tenancy.holding(namespace));
        let is_watched = holding
            .as_ref()
            .is_some_and(|holding| self.watching.lock().get(namespace).is_some_and(|(uid, _)| *uid == holding.uid));
        let holding = holding.filter(|holding| !(holding.deleting && refusal.is_some()));
        if !is_watched || holding.is_none() {
            self.stop_watching(namespace).await;
        }
        let holding = match (holding, &refusal) {
            (Some(holding), _) => holding,
            (None, Some(refusal)) => {
                // Pods may still run in a terminating namespace. Once none does, only unpeering waits for it.
                let has_pods = self.blocker(namespace, Vec::new()).is_some_and(|blocker| blocker.reason == "Draining");
                let lingers = (peer.is_leaving() || has_pods) && self.tenancy.holding(namespace).is_some();
                let lingering = lingers.then(|| {
                    Reach::Unknown(Some(Finding::new(
                        "NamespaceTerminating",
                        format!("Namespace {namespace} is being deleted on the peer."),
                    )))
                });
                self.publish(namespace, lingering.or(offloading.map(|_| Reach::Absent(refusal.clone()))));
                return Ok(Finish::default());
            }
            (None, None) => {
                let name = offloading
                    .and_then(|offloading| offloading.spec.foreign_names.get(&peer.name))
                    .map_or(namespace, String::as_str);
                return Ok(match self.tenancy.acquire(peer, &peer.owner(namespace, name)).await? {
                    Ok(()) => Finish { standing: None, again: Some(Duration::ZERO) },
                    Err(finding) => {
                        self.publish(namespace, Some(Reach::Absent(finding.clone())));
                        not_ready(finding, LATER)
                    }
                });
            }
        };
        let (owner, trouble) =
            (peer.owner(namespace, &holding.name), watches::trouble(peer, namespace).filter(Error::is_refusal));
        let terminating = Finding::new(
            "NamespaceTerminating",
            format!("Namespace {} is being deleted on {}; it is made again afterwards.", holding.name, peer.name),
        );
        if !is_watched && holding.deleting {
            self.publish(namespace, Some(Reach::Unknown(Some(terminating.clone()))));
            return Ok(not_ready(terminating, None));
        }
        if !is_watched || trouble.is_some() {
            self.tenancy.authorise(peer, &holding).await?;
        }
        if !is_watched {
            self.start_watching(&owner, &holding);
        }
        if watches::listed(peer, namespace).now_or_never().is_none() {
            let why =
                trouble.map(|error| Finding::new("NamespaceUnreadable", format!("{} refused: {error}", peer.name)));
            self.publish(namespace, Some(Reach::Unknown(why.clone())));
            // After a restart, what the status says most likely still holds.
            let standing = why.map(Err).or_else(|| offloading.and_then(|offloading| self.stored(offloading)));
            return Ok(Finish { standing, again: Some(SOON) });
        }
        let reflection = offloading
            .map(|offloading| offloading.spec.reflection)
            .or(peer.links.open(namespace).map(|link| link.reflection))
            .unwrap_or_default();
        self.publish(
            namespace,
            Some(Reach::Open(Arc::new(Link {
                owner: owner.clone(),
                reflection,
                outage_tolerance: offloading.and_then(|offloading| offloading.spec.outage_tolerance_seconds),
                closing: refusal.clone(),
            }))),
        );
        match refusal {
            Some(_) => self.close(&owner, &holding).await,
            None if holding.deleting => Ok(not_ready(terminating, None)),
            None => Ok(Finish { standing: Some(Ok(())), again: Some(LATER * 6) }),
        }
    }

    fn start_watching(&self, owner: &Owner, holding: &Holding) {
        let (peer, queue, watched) = (self.peer.clone(), self.queue.clone(), owner.clone());
        let task = tokio::spawn(async move {
            let announce = watches::listed(&peer, &watched.namespace).map(|()| queue.add(watched.namespace.clone()));
            tokio::join!(watches::fill(&peer, &watched), announce);
        });
        self.watching.lock().insert(owner.namespace.clone(), (holding.uid.clone(), AbortOnDropHandle::new(task)));
    }

    /// The link closes first, so that nobody takes the emptied caches for the truth.
    async fn stop_watching(&self, namespace: &str) {
        let Some((_, task)) = self.watching.lock().remove(namespace) else { return };
        self.publish(namespace, Some(Reach::Unknown(None)));
        task.abort();
        task.await.ok();
    }

    async fn close(&self, owner: &Owner, holding: &Holding) -> Result<Finish, Error> {
        let peer = &self.peer;
        let blocker = match self.blocker(&owner.namespace, Vec::new()) {
            None => self.blocker(&owner.namespace, self.tenancy.volumes_in(peer, owner, holding).await?),
            blocker => blocker,
        };
        let Some(blocker) = blocker else {
            self.stop_watching(&owner.namespace).await;
            self.tenancy.release(peer, owner, holding).await?;
            return Ok(Finish { standing: None, again: Some(SOON) });
        };
        peer.links.set_blocker(&owner.namespace, blocker.clone());
        // Retained data stays on the peer, and is no reason to keep a deleted namespace at home.
        let is_gone = peer.home.namespaces.get(&Key::global(&owner.namespace)).is_none_or(|home| home.stub.deleting);
        Ok(if blocker.reason == "Draining" {
            not_ready(blocker, SOON)
        } else {
            Finish { standing: (!is_gone).then_some(Err(blocker)), again: Some(LATER) }
        })
    }

    fn blocker(&self, namespace: &str, foreign_claims: Vec<String>) -> Option<Finding> {
        let (peer, labels) = (&self.peer, self.peer.owner(namespace, "").labels());
        let at_home = peer
            .home_pods
            .under(namespace, "")
            .into_iter()
            .filter(|(_, pod)| !pod.phase.is_final() && was_started(&pod.packed.open()));
        let mut pods: Vec<_> = at_home.map(|(key, _)| key.name).collect();
        if pods.is_empty() && peer.is_up() {
            pods.extend(
                peer.ours
                    .pods
                    .under(namespace, "")
                    .into_iter()
                    .filter(|(_, pod)| !pod.phase.is_final())
                    .map(|(key, _)| key.name),
            );
        }
        let ours = peer
            .home
            .volumes
            .select(|_, volume| volume.stub.marks.is_some().then(|| volume.open()))
            .into_iter()
            .filter(|volume| is_owned_by(volume, &labels));
        let volumes: Vec<_> = ours
            .map(|volume| format!("{} (claim {})", name_of(&volume), text(&volume["spec"]["claimRef"]["name"])))
            .collect();
        let volumes = if volumes.is_empty() { foreign_claims } else { volumes };
        if !pods.is_empty() {
            Some(Finding::new(
                "Draining",
                format!("Waiting for pods of {namespace} to leave {}: {}.", peer.name, enumerate(pods)),
            ))
        } else if !volumes.is_empty() {
            let fix = "Delete their claims; to drop a retained volume, set its reclaim policy to Delete.";
            Some(Finding::new(
                "VolumesRemain",
                format!("{} still holds data of {namespace}: {}. {fix}", peer.name, enumerate(volumes)),
            ))
        } else {
            None
        }
    }

    fn stored(&self, offloading: &NamespaceOffloading) -> Option<Result<(), Finding>> {
        let standing = offloading.status.as_ref()?.peers.iter().find(|standing| standing.name == self.peer.name)?;
        Some(if standing.ready { Ok(()) } else { Err(Finding::new("Pending", "Reading the foreign namespace.")) })
    }

    async fn record(
        &self,
        offloading: &NamespaceOffloading,
        namespace: &str,
        standing: Option<Result<(), Finding>>,
    ) -> Result<(), Error> {
        let mut updated = offloading.clone();
        let peers = &mut updated.status.get_or_insert_default().peers;
        let earlier = peers.extract_if(.., |standing| standing.name == self.peer.name).last();
        let unsurveyed = earlier
            .as_ref()
            .and_then(|earlier| earlier.foreign_namespace.clone())
            .filter(|_| !self.peer.links.is_complete());
        let new = standing.map(|standing| {
            let Finding { reason, message } = standing.clone().err().unwrap_or(Finding::new("Ready", ""));
            let foreign_namespace = self.tenancy.holding(namespace).map(|holding| holding.name).or(unsurveyed);
            PeerStanding {
                name: self.peer.name.clone(),
                foreign_namespace,
                observed_generation: offloading.metadata.generation,
                ready: standing.is_ok(),
                reason: reason.to_owned(),
                message,
            }
        });
        if new == earlier {
            return Ok(());
        }
        peers.extend(new);
        peers.sort_by(|one, other| one.name.cmp(&other.name));
        let written = self
            .peer
            .home_api
            .of(kind::OFFLOADINGS, namespace)
            .change(Some("status"), &json!(offloading), &json!(updated))
            .await
            .found()?;
        written
            .flatten()
            .into_iter()
            .for_each(|written| self.peer.home.offloadings.note("", Key::of(&written), written));
        Ok(())
    }
}
