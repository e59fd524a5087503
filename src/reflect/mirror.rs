//! Brings one copy into line with its source.

use std::time::Duration;

use serde_json::Value;

use crate::api::condition::Finding;
use crate::api::keys;
use crate::engine::events::Notice;
use crate::engine::sync::{Hint, Synced, converge};
use crate::engine::{Again, Error};
use crate::peer::ledger::{Entry, Item, Outcome};
use crate::peer::links::Link;
use crate::peer::{Peer, kind_of};
use crate::plan::object::{Key, Stub, annotation, label, version_of};
use crate::plan::pods::home::Reference;
use crate::plan::reflect::{self, Context, Demand, Reflected, SERVICE_NAME, generated};

/// We do not watch other people's objects, so a taken name is checked on a timer.
const TAKEN_RECHECK: Duration = Duration::from_secs(10);

struct Mirror<'a> {
    peer: &'a Peer,
    link: &'a Link,
    kind: Reflected,
    key: &'a Key,
    home_key: Key,
    source: Option<Stub>,
    copy: Option<Stub>,
    known: Option<Entry>,
}

struct Wish {
    source: u64,
    demand: Demand,
    object: Result<Option<Value>, Finding>,
}

pub(super) async fn reconcile(peer: &Peer, item: Item) -> Result<Again, Error> {
    let (kind, key) = (item.0, &item.1);
    let Some(link) = peer.links.open(&key.namespace).filter(|_| peer.is_up()) else { return Ok(None) };
    let home_key = Key::new(&key.namespace, kind.home_name(&key.name));
    let (source, copy, known) = (
        peer.home.shelf(kind).stub(&home_key),
        peer.ours.shelf(kind).stub(key),
        peer.ledger.get(&item).map(|(entry, _)| entry),
    );
    let mirror = Mirror { peer, link: &link, kind, key, home_key, source, copy, known };
    if kind.foreign_name(&key.name).is_none() && peer.home.shelf(kind).stub(key).is_some() {
        mirror.warn(&Finding::new(
            "NameReserved",
            "Not copied to peers: Spillway uses this name there. Rename the object.",
        ));
    }
    if kind.is_managed_elsewhere(&key.name) {
        return Ok(None);
    }
    let wish = if kind.is_generated(&key.name) { Some(mirror.generated()) } else { mirror.copied().await? };
    let Some(Wish { source, demand, object }) = wish else { return Ok(None) };
    let digest = object.iter().flatten().find_map(|object| annotation(object, keys::DIGEST)).map(str::to_owned);
    let record = |outcome| {
        peer.ledger
            .set(&item, (demand != Demand::None).then(|| Entry { source, demand, digest: digest.clone(), outcome }))
    };
    let outcome = match object {
        Err(finding) => Ok(Some(Outcome::Refused(finding))),
        Ok(None) => mirror.remove().await.map(|()| Some(Outcome::Withheld)),
        Ok(Some(_))
            if mirror.known.as_ref().is_some_and(|known| known.digest == digest && mirror.is_untouched(known)) =>
        {
            Ok(mirror.known.clone().map(|known| known.outcome))
        }
        Ok(Some(wanted)) => mirror.write(&wanted).await,
    };
    match outcome {
        Ok(outcome) => {
            let again = matches!(outcome, Some(Outcome::Taken(_))).then_some(TAKEN_RECHECK);
            outcome.into_iter().for_each(record);
            Ok(again)
        }
        Err(error) if error.is_refusal() => {
            let finding = Finding::new(
                "ReflectionRefused",
                format!("{} refused {} {}: {error}", peer.name, kind_of(kind).name, key.name),
            );
            mirror.warn(&finding);
            record(Outcome::Refused(finding));
            Err(error)
        }
        Err(error) => Err(error),
    }
}

impl Mirror<'_> {
    fn warn(&self, finding: &Finding) {
        if let Some(source) = &self.source {
            self.peer.recorder.record(Notice::warning(kind_of(self.kind), &self.home_key, &source.uid, finding));
        }
    }

    /// Whether the peer still has what we left there.
    fn is_untouched(&self, known: &Entry) -> bool {
        known.outcome == self.copy.as_ref().map_or(Outcome::Withheld, |copy| Outcome::Copied(copy.version))
    }

    fn is_referenced(&self) -> bool {
        let reference = match self.kind {
            Reflected::Secret => Reference::Secret(self.home_key.name.as_str().into()),
            Reflected::ConfigMap => Reference::ConfigMap(self.home_key.name.as_str().into()),
            _ => return false,
        };
        self.peer
            .home_pods
            .any(&self.key.namespace, |pod| pod.needs_copies(self.peer.spec()) && pod.references.contains(&reference))
    }

    /// `None` if nothing has changed on either side, so that the source need not be read.
    async fn copied(&self) -> Result<Option<Wish>, Error> {
        let (peer, namespace) = (self.peer, &self.key.namespace);
        let nothing = || Ok(Some(Wish { source: 0, demand: Demand::None, object: Ok(None) }));
        let Some(stub) = &self.source else { return nothing() };
        let demand = reflect::demand(self.kind, namespace, &self.home_key.name, stub, self.link.reflection, || {
            self.is_referenced()
        });
        // Nothing new leaves a namespace that is being unoffloaded, but its last pods keep what they have.
        if demand == Demand::None || (self.link.closing.is_some() && self.copy.is_none()) {
            return nothing();
        }
        let source = match peer.home.shelf(self.kind).whole(&self.home_key) {
            Some(source) => source,
            None if self.known.as_ref().is_some_and(|known| {
                known.source == stub.version && known.demand == demand && self.is_untouched(known)
            }) =>
            {
                return Ok(None);
            }
            None => match peer.home_api.of(kind_of(self.kind), namespace).get(&self.home_key.name).await? {
                // The annotation was judged on the cached version; the watch will bring this one.
                Some(source) if Stub::of(&source).reflect == stub.reflect => source,
                _ => return Ok(None),
            },
        };
        // Where the Service's name is someone else's, our slices would add backends to their Service.
        if self.kind == Reflected::Slice
            && !label(&source, SERVICE_NAME).is_some_and(|name| name != keys::HOME_API && self.has_service(name))
        {
            return nothing();
        }
        let labels_of = |key: Key| {
            Some((key.namespace.clone(), peer.home.namespaces.get(&Key::global(key.namespace))?.labels.clone()))
        };
        let namespaces: Vec<_> = if self.kind == Reflected::Policy {
            peer.home.offloadings.keys(None).into_iter().filter_map(labels_of).collect()
        } else {
            Vec::new()
        };
        let context = Context {
            owner: &self.link.owner,
            peer: peer.spec(),
            filter: &peer.home.settings.filter,
            addressing: &peer.addressing(),
            demand,
            virtual_nodes: &peer.shapes.iter().map(|shape| shape.name.as_str()).collect::<Vec<_>>(),
            namespaces: &namespaces,
        };
        let copy = reflect::translate(self.kind, &source, &context);
        copy.warnings.iter().for_each(|warning| self.warn(warning));
        Ok(Some(Wish { source: version_of(&source), demand, object: Ok(copy.object) }))
    }

    fn has_service(&self, name: &str) -> bool {
        self.peer.ours.services.get(&Key::new(&self.key.namespace, name)).is_some()
    }

    fn generated(&self) -> Wish {
        let (peer, owner) = (self.peer, &self.link.owner);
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
                source = peer.ledger.time();
                generated::service_variables(
                    owner,
                    peer.ours.services.under(&owner.namespace, "").iter().map(|(_, copy)| copy.open()),
                )
                .map(Some)
            }
        };
        Wish { source, demand: Demand::Specific, object }
    }

    async fn remove(&self) -> Result<(), Error> {
        if let Some(copy) = self.copy.as_ref().filter(|copy| !copy.deleting && copy.digest().is_some()) {
            self.peer
                .api
                .of(kind_of(self.kind), &self.link.owner.foreign_namespace)
                .delete(&self.key.name, &copy.uid, None)
                .await?;
        }
        Ok(())
    }

    /// `None` while an earlier copy is still going; its end brings us back.
    async fn write(&self, wanted: &Value) -> Result<Option<Outcome>, Error> {
        let (owner, kind) = (&self.link.owner, kind_of(self.kind));
        let was_taken = self.known.as_ref().is_some_and(|known| matches!(known.outcome, Outcome::Taken(_)));
        Ok(
            match converge(
                &self.peer.api.of(kind, &owner.foreign_namespace),
                &owner.labels(),
                wanted,
                if was_taken { Hint::Unknown } else { self.copy.as_ref().into() },
            )
            .await?
            {
                Synced::Current(copy) => {
                    let version = version_of(&copy);
                    self.peer.ours.shelf(self.kind).note(self.key.clone(), copy);
                    Some(Outcome::Copied(version))
                }
                Synced::Taken => {
                    let message = format!(
                        "{} {} is not copied to {}: an object that is not ours has that name in namespace {} there. Rename or remove one of them.",
                        kind.name, self.key.name, owner.peer, owner.foreign_namespace
                    );
                    let finding = Finding::new("NameTaken", message);
                    self.warn(&finding);
                    Some(Outcome::Taken(finding))
                }
                Synced::Leaving => None,
            },
        )
    }
}
