//! Brings one copy into line with its source.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

use super::plan::{self, Context, Demand, Reflected, SERVICE_NAME, Treatment, Use, generated};
use crate::api::condition::Cause;
use crate::api::offloading::{Extent, Reflection};
use crate::api::{NamespaceOffloading, keys};
use crate::cluster::bindings::Binding;
use crate::cluster::sync_status::{Entry, Item, Outcome};
use crate::cluster::{Peer, kind_of};
use crate::k8s::events::Notice;
use crate::k8s::object::{Key, PartialMetadata, annotation, label, version_of};
use crate::k8s::{Error, RequeueAfter, contention};
use crate::namespaces::plan::Admission;
use crate::ownership::plan::Owner;
use crate::ownership::{Hint, Synced, converge, refresh};
use crate::pods::plan::home::{HomePod, Reference};
use crate::pods::plan::record::was_started;

/// We do not watch other people's objects, so a taken name is checked on a timer.
const TAKEN_RECHECK: Duration = Duration::from_secs(10);

struct CopySync<'a> {
    peer: &'a Peer,
    binding: &'a Binding,
    kind: Reflected,
    key: &'a Key,
    home_key: Key,
    source: Option<PartialMetadata>,
    copy: Option<PartialMetadata>,
    known: Option<Entry>,
}

struct Desired {
    source: u64,
    demand: Demand,
    object: Result<Option<Value>, Cause>,
}

impl Desired {
    const NOTHING: Self = Self { source: 0, demand: Demand::None, object: Ok(None) };
}

pub(super) async fn reconcile(peer: &Peer, item: Item) -> Result<RequeueAfter, Error> {
    let (kind, key) = (item.0, &item.1);
    let Some(binding) = peer.binding(&key.namespace).filter(|_| peer.is_up()) else { return Ok(None) };
    let home_key = Key::new(&key.namespace, kind.home_name(&key.name));
    let (source, copy, known) = (
        peer.home.store(kind).meta(&home_key),
        peer.ours.store(kind).meta(key),
        peer.sync_status.get(&item).map(|(entry, _)| entry),
    );
    let copy_sync = CopySync { peer, binding: &binding, kind, key, home_key, source, copy, known };
    if kind.foreign_name(&key.name).is_none() && peer.home.store(kind).meta(key).is_some() {
        copy_sync.warn(&Cause::new(
            "NameReserved",
            "Not copied to peers: Spillway uses this name there. Rename the object.",
        ));
    }
    if kind.is_managed_elsewhere(&key.name) {
        return Ok(None);
    }
    let demand = copy_sync.demand();
    let desired = match plan::treatment(binding.state(), kind, demand, || copy_sync.used()) {
        Treatment::Leave => None,
        Treatment::Remove => Some(Desired::NOTHING),
        Treatment::Send if kind.is_generated(&key.name) => Some(copy_sync.generated()),
        Treatment::Send => copy_sync.copied(demand).await?,
    };
    let Some(Desired { source, demand, object }) = desired else { return Ok(None) };
    let digest = object.iter().flatten().find_map(|object| annotation(object, keys::DIGEST)).map(str::to_owned);
    let record = |outcome| {
        peer.sync_status
            .set(&item, (demand != Demand::None).then(|| Entry { source, demand, digest: digest.clone(), outcome }))
    };
    let outcome = match object {
        Err(cause) => Ok(Some(Outcome::Refused(cause))),
        Ok(None) => copy_sync.remove().await.map(|()| Some(Outcome::Withheld)),
        Ok(Some(_))
            if copy_sync
                .known
                .as_ref()
                .is_some_and(|known| known.digest == digest && copy_sync.is_untouched(known)) =>
        {
            Ok(copy_sync.known.clone().map(|known| known.outcome))
        }
        Ok(Some(wanted)) => {
            // Writing what we have written before means that someone has changed it since.
            let repeat = copy_sync.known.as_ref().filter(|known| known.digest == digest).map(|_| (&item, &digest));
            if let Some(pause) = repeat.and_then(|repeat| peer.contention.pause(repeat)) {
                copy_sync.warn(&contention::undone(&peer.name, "its copy"));
                return Ok(Some(pause));
            }
            let synced = copy_sync.write(&wanted).await;
            repeat
                .filter(|_| matches!(synced, Ok(Some(Synced::Written(_)))))
                .into_iter()
                .for_each(|repeat| peer.contention.wrote(repeat));
            synced.map(|synced| synced.map(|synced| copy_sync.outcome(synced)))
        }
    };
    match outcome {
        Ok(outcome) => {
            let requeue_after = matches!(outcome, Some(Outcome::Taken(_))).then_some(TAKEN_RECHECK);
            outcome.into_iter().for_each(record);
            Ok(requeue_after)
        }
        Err(error) if error.is_refusal() => {
            let cause = Cause::new(
                "ReflectionRefused",
                format!("{} refused {} {}: {error}", peer.name, kind_of(kind).name, key.name),
            );
            copy_sync.warn(&cause);
            record(Outcome::Refused(cause));
            Err(error)
        }
        Err(error) => Err(error),
    }
}

impl CopySync<'_> {
    fn warn(&self, cause: &Cause) {
        if let Some(source) = &self.source {
            self.peer.recorder.record(Notice::warning(kind_of(self.kind), &self.home_key, &source.uid, cause));
        }
    }

    /// Whether the peer still has what we left there.
    fn is_untouched(&self, known: &Entry) -> bool {
        known.outcome == self.copy.as_ref().map_or(Outcome::Withheld, |copy| Outcome::Copied(copy.version))
    }

    /// Whether one of the pods that pass the test refers to the object. Every pod relies on the kinds that none names.
    fn is_used_by(&self, test: impl Fn(&HomePod) -> bool) -> bool {
        let reference = match self.kind {
            Reflected::Secret => Some(Reference::Secret(self.home_key.name.as_str().into())),
            Reflected::ConfigMap if !self.kind.is_generated(&self.key.name) => {
                Some(Reference::ConfigMap(self.home_key.name.as_str().into()))
            }
            _ => None,
        };
        self.peer.home_pods.any(&self.key.namespace, |pod| {
            pod.needs_copies(self.peer.spec())
                && reference.as_ref().is_none_or(|named| pod.references.contains(named))
                && test(pod)
        })
    }

    fn used(&self) -> Use {
        if self.is_used_by(|pod| !pod.is_deleting() && was_started(&pod.object.open())) {
            Use::Live
        } else if self.is_used_by(|_| true) {
            Use::Passing
        } else {
            Use::None
        }
    }

    /// Without an admission there is no policy, and `plan::treatment` narrows the widest one.
    fn demand(&self) -> Demand {
        let policy = match &self.binding.admission {
            Admission::Granted(offloaded) => offloaded.reflection,
            _ => Reflection { secrets: Extent::All, config_maps: Extent::All },
        };
        let is_referenced = || self.kind != Reflected::Ingress && self.is_used_by(|_| true);
        match &self.source {
            _ if self.kind.is_generated(&self.key.name) => Demand::Specific,
            Some(source) => {
                plan::demand(self.kind, &self.key.namespace, &self.home_key.name, source, policy, is_referenced)
            }
            None => Demand::None,
        }
    }

    /// `None` if nothing has changed on either side, so that the source need not be read.
    async fn copied(&self, demand: Demand) -> Result<Option<Desired>, Error> {
        let (peer, namespace) = (self.peer, &self.key.namespace);
        let Some(meta) = &self.source else { return Ok(None) };
        let source = match peer.home.store(self.kind).whole(&self.home_key) {
            Some(source) => source,
            None if self.known.as_ref().is_some_and(|known| {
                known.source == meta.version && known.demand == demand && self.is_untouched(known)
            }) =>
            {
                return Ok(None);
            }
            None => match peer.home_api.of(kind_of(self.kind), namespace).get(&self.home_key.name).await? {
                // The annotation was judged on the cached version; the watch will bring this one.
                Some(source) if PartialMetadata::of(&source).reflect == meta.reflect => source,
                _ => return Ok(None),
            },
        };
        // Where the Service's name is someone else's, our slices would add backends to their Service.
        if self.kind == Reflected::Slice
            && !label(&source, SERVICE_NAME).is_some_and(|name| name != keys::HOME_API && self.has_service(name))
        {
            return Ok(Some(Desired::NOTHING));
        }
        let recorded = |key: &Key, offloading: &Arc<NamespaceOffloading>| {
            let labels = peer.home.namespaces.get(&Key::global(&key.namespace))?.labels.clone();
            Some((offloading.foreign_namespace(&peer.name)?.to_owned(), labels))
        };
        let namespaces =
            if self.kind == Reflected::Policy { peer.home.offloadings.select(recorded) } else { Vec::new() };
        let tenant = peer.tenant();
        let context = Context {
            owner: &self.binding.owner,
            peer: peer.spec(),
            filter: &peer.home.settings.filter,
            addressing: &peer.addressing(),
            demand,
            virtual_nodes: &peer.node_specs.iter().map(|node_spec| node_spec.name.as_str()).collect::<Vec<_>>(),
            namespaces: &namespaces,
            tenant: tenant.as_deref(),
        };
        let copy = plan::translate(self.kind, &source, &context);
        copy.warnings.iter().for_each(|warning| self.warn(warning));
        Ok(Some(Desired { source: version_of(&source), demand, object: Ok(copy.object) }))
    }

    fn has_service(&self, name: &str) -> bool {
        self.peer.ours.services.get(&Key::new(&self.key.namespace, name)).is_some()
    }

    fn generated(&self) -> Desired {
        let (peer, owner) = (self.peer, &self.binding.owner);
        let server = peer.spec().home_api.server.as_deref().or(peer.home.settings.api_server.as_deref());
        let mut source = 0;
        let object = match (self.kind, self.key.name.as_str()) {
            (Reflected::Service, _) => Ok(Some(generated::api_service(owner))),
            (Reflected::Slice, _)
                if let Some(layout) = &peer.addressing().layout
                    && server.is_none() =>
            {
                Ok(generated::api_slice(owner, &[layout.home.transit.into()], 443))
            }
            (Reflected::Slice, _) => {
                let discovered = peer
                    .home
                    .slices
                    .get(&Key::new("default", "kubernetes"))
                    .map(|slice| slice.open())
                    .unwrap_or_default();
                Ok(generated::api_endpoints(server, &discovered)
                    .and_then(|(addresses, port)| generated::api_slice(owner, &addresses, port)))
            }
            (_, keys::HOME_API) => Ok(Some(generated::api_variables(owner, server))),
            _ => {
                source = peer.sync_status.time();
                let copies = peer.ours.services.under(&owner.namespace, "").into_iter();
                let current = copies.filter(|(key, _)| peer.home.services.get(key).is_some());
                generated::service_variables(owner, current.map(|(_, copy)| copy.open())).map(Some)
            }
        };
        Desired { source, demand: Demand::Specific, object }
    }

    async fn remove(&self) -> Result<(), Error> {
        if let Some(copy) = self.copy.as_ref().filter(|copy| !copy.deleting && copy.digest().is_some()) {
            self.binding.cleaner(kind_of(self.kind)).delete(&self.key.name, &copy.uid, None).await?;
        }
        Ok(())
    }

    /// `None` if the binding allows no such write.
    async fn write(&self, wanted: &Value) -> Result<Option<Synced>, Error> {
        let (kind, owner) = (kind_of(self.kind), self.binding.owner.labels());
        let was_taken = self.known.as_ref().is_some_and(|known| matches!(known.outcome, Outcome::Taken(_)));
        if let Some(objects) = self.binding.writer(kind) {
            let hint = if was_taken { Hint::Unknown } else { self.copy.as_ref().into() };
            converge(&objects, &owner, wanted, hint).await.map(Some)
        } else if let Some(objects) = self.binding.keeper(kind).filter(|_| self.copy.is_some()) {
            refresh(&objects, &owner, wanted).await
        } else {
            Ok(None)
        }
    }

    fn outcome(&self, synced: Synced) -> Outcome {
        let Owner { peer, foreign_namespace: namespace, .. } = &*self.binding.owner;
        let not_copied = format!("{} {} is not copied to {peer}", kind_of(self.kind).name, self.key.name);
        match synced {
            Synced::Written(copy) | Synced::Unchanged(copy) => {
                let version = version_of(&copy);
                self.peer.ours.store(self.kind).note(self.key.clone(), copy);
                Outcome::Copied(version)
            }
            Synced::Taken => {
                let message = format!(
                    "{not_copied}: an object that is not ours has that name in namespace {namespace} there. Rename or remove one of them."
                );
                let cause = Cause::new("NameTaken", message);
                self.warn(&cause);
                Outcome::Taken(cause)
            }
            // The end of the earlier copy brings this key back.
            Synced::Leaving => Outcome::Refused(Cause::new(
                "PredecessorLingers",
                format!(
                    "{not_copied}: its earlier copy is still being deleted. If this lasts, remove its finalizers there."
                ),
            )),
        }
    }
}
