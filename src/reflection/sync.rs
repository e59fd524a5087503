//! Brings one copy, of any kind, into line with its source.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::DynamicObject;

use super::Context;
use super::plan::generated::{self, Generator, Inputs};
use super::plan::{self, Demand, PeerSettings, Query, Reflector, Role, Target, Treatment, Use};
use super::stores::parent_of;
use super::sync_status::{Entry, Outcome};
use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::offloading::Reflection;
use crate::api::reason::Reason;
use crate::cluster::Config;
use crate::k8s::contention::Contention;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::problems::describe_unreadable;
use crate::k8s::selector::matcher;
use crate::k8s::{Error, RequeueAfter, Store};
use crate::namespaces::bindings::Binding;
use crate::namespaces::plan::Eligibility;
use crate::ownership::plan::{Owner, Serialized};
use crate::ownership::{Hint, Synced, converge, refresh};
use crate::pods::plan::home::HomePod;
use crate::pods::plan::record::was_started;
use crate::pods::plan::references::Reference;

/// We do not watch other people's objects, so a taken name is checked on a timer.
const TAKEN_RECHECK: Duration = Duration::from_secs(10);

/// A kind, and its objects on both sides.
#[derive(Clone, Copy)]
pub(super) struct Kind<'a> {
    pub reflector: &'a Reflector,
    pub sources: &'a Store<Serialized>,
    pub copies: &'a Store<Serialized>,
    /// Why none can be copied to this peer.
    pub fault: Option<&'a Cause>,
}

/// One pass over one copy.
struct Pass<'a> {
    cx: &'a Context,
    config: &'a Config,
    binding: &'a Binding,
    reflector: &'a Reflector,
    copies: &'a Store<Serialized>,
    key: &'a Key,
    home_key: Key,
    generator: Option<Generator>,
    source: Option<Arc<Serialized>>,
    copy: Option<Arc<Serialized>>,
    known: Option<Entry>,
}

struct Desired {
    /// As in `Entry::source`.
    source: u64,
    demand: Demand,
    /// `None` if there should be no copy, and an error if there cannot be one.
    object: Result<Option<DynamicObject>, Cause>,
}

impl Desired {
    const NOTHING: Self = Self { source: 0, demand: Demand::None, object: Ok(None) };
}

pub(super) async fn reconcile(
    cx: &Context,
    contention: &Contention,
    of: Kind<'_>,
    key: Key,
) -> Result<RequeueAfter, Error> {
    let (Kind { reflector, sources, copies, fault }, item) = (of, (of.reflector.kind, key));
    let ((kind, key), peer) = (&item, &cx.peer);
    let Some(binding) = cx.bindings.get(&key.namespace).filter(|_| peer.is_up()) else { return Ok(None) };
    let home_key = Key::new(&key.namespace, reflector.home_name(&key.name));
    let pass = Pass {
        cx,
        config: &peer.config(),
        binding: &binding,
        reflector,
        copies,
        key,
        generator: generated::find(kind, &key.name),
        source: sources.get(&home_key),
        copy: copies.get(key),
        known: cx.sync_status.get(&item).map(|(entry, _)| entry),
        home_key,
    };
    let is_api = *key == Key::new("default", keys::API_NAME);
    if reflector.foreign_name(&key.name).is_none() && !is_api && sources.get(key).is_some() {
        pass.warn(&Cause::new(
            Reason::NameReserved,
            "Not copied to peers: Spillway uses this name there. Rename the object.",
        ));
    }
    let Some(Desired { source, demand, object }) = pass.desired().await? else { return Ok(None) };
    let digest = object.iter().flatten().find_map(|object| object.metadata.annotation(keys::DIGEST)).map(str::to_owned);
    let record = |outcome| {
        let entry = Entry {
            source,
            translation_generation: pass.config.translation_generation,
            demand,
            digest: digest.clone(),
            outcome,
        };
        cx.sync_status.set(&item, Some(entry).filter(|_| demand != Demand::None));
    };
    let written_before = pass.known.as_ref().filter(|known| known.digest == digest);
    let outcome = match object {
        Err(cause) => Ok(Some(Outcome::Refused(cause))),
        Ok(None) => pass.remove().await.map(|()| Some(Outcome::Withheld)),
        Ok(Some(_)) if let Some(known) = written_before.filter(|known| pass.is_untouched(known)) => {
            Ok(Some(known.outcome.clone()))
        }
        Ok(Some(_)) if let Some(fault) = fault => {
            pass.warn(fault);
            Ok(Some(Outcome::Refused(fault.clone())))
        }
        Ok(Some(wanted)) => {
            // Writing what we have written before means that someone has changed it since.
            let repeat = written_before.map(|_| (&item, &digest));
            if let Some(pause) = repeat.and_then(|repeat| contention.pause(repeat)) {
                pass.warn(&Cause::write_undone(&peer.name, "its copy"));
                return Ok(Some(pause));
            }
            let synced = pass.write(&wanted).await;
            if let (Some(repeat), Ok(Some(Synced::Written(_)))) = (repeat, &synced) {
                contention.wrote(repeat);
            }
            synced.map(|synced| synced.map(|synced| pass.outcome(synced)))
        }
    };
    let outcome = outcome.inspect_err(|error| {
        if error.is_refusal() {
            let cause = Cause::new(
                Reason::ReflectionRefused,
                format!("{} refused {kind} {}: {}", peer.name, key.name, error.failure),
            );
            pass.warn(&cause);
            record(Outcome::Refused(cause));
        }
    })?;
    let requeue_after = matches!(outcome, Some(Outcome::Taken(_))).then_some(TAKEN_RECHECK);
    outcome.into_iter().for_each(record);
    Ok(requeue_after)
}

impl Pass<'_> {
    fn warn(&self, cause: &Cause) {
        if let Some(source) = &self.source {
            self.cx.recorder.record(cause.about_any(&self.reflector.resource, &self.home_key, &source.meta.uid));
        }
    }

    /// Whether the peer still has what we left there.
    fn is_untouched(&self, known: &Entry) -> bool {
        known.outcome == self.copy.as_ref().map_or(Outcome::Withheld, |copy| Outcome::Copied(copy.meta.version))
    }

    /// Whether one of the pods that pass the test refers to the object. Every pod relies on the kinds that none names.
    fn is_used_by(&self, test: impl Fn(&HomePod) -> bool) -> bool {
        let must_be_named = self.reflector.role == Role::Referenced && self.generator.is_none();
        let names_it = |reference: &Reference| self.reflector.named_by(reference) == Some(&self.home_key.name);
        self.cx.home_pods.any(&self.key.namespace, |pod| {
            pod.needs_copies(self.config.spec()) && (!must_be_named || pod.references.iter().any(names_it)) && test(pod)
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

    /// Without an eligibility there is no policy, and `plan::treatment` narrows the widest one.
    fn demand(&self) -> Demand {
        let policy = if let Eligibility::Granted(offloaded) = &self.binding.eligibility {
            offloaded.reflection
        } else {
            Reflection::ALL
        };
        let is_referenced = &|| self.reflector.role == Role::Referenced && self.is_used_by(|_| true);
        match &self.source {
            _ if self.generator.is_some() => Demand::Specific,
            Some(source) => (self.reflector.demand)(&Query {
                key: &self.home_key,
                annotation: source.meta.reflect,
                policy,
                is_referenced,
            }),
            None => Demand::None,
        }
    }

    /// `None` if the copy is to be left as it is.
    async fn desired(&self) -> Result<Option<Desired>, Error> {
        // An earlier release copied some objects under their own name, and its pods may still mount those.
        let is_superseded = self.source.is_some()
            && self.reflector.foreign_name(&self.home_key.name).is_some_and(|name| name != self.key.name);
        if (self.reflector.is_managed_elsewhere)(&self.key.name) || (is_superseded && self.binding.state().may_update())
        {
            return Ok(None);
        }
        let demand = self.demand();
        match (
            plan::treatment(self.binding.state(), self.reflector.role, demand, || self.used()),
            self.generator,
            &self.source,
        ) {
            (Treatment::Remove, ..) => Ok(Some(Desired::NOTHING)),
            (Treatment::Send, Some(generator), _) => Ok(Some(self.generate(generator))),
            (Treatment::Send, None, Some(source)) => self.translate(source, demand).await,
            _ => Ok(None),
        }
    }

    async fn translate(&self, cached: &Serialized, demand: Demand) -> Result<Option<Desired>, Error> {
        let (Context { home, peer, home_api, foreign, .. }, namespace) = (self.cx, &self.key.namespace);
        let mut read = None;
        if self.reflector.is_bulky {
            let inputs = (cached.meta.version, demand, self.config.translation_generation);
            // If nothing has changed on either side, the source need not be read.
            if self.known.as_ref().is_some_and(|known| {
                (known.source, known.demand, known.translation_generation) == inputs && self.is_untouched(known)
            }) {
                return Ok(None);
            }
            read = home_api
                .dynamic(&self.reflector.resource, Some(namespace))
                .get_as::<Serialized>(&self.home_key.name)
                .await?;
            // The annotation was judged on the cached version; the watch will bring this one.
            if read.as_ref().is_none_or(|read| read.meta.reflect != cached.meta.reflect) {
                return Ok(None);
            }
        }
        let source = read.as_ref().unwrap_or(cached);
        let mut parent = None;
        if let Some((kind, _)) = self.reflector.parent {
            let is_copied =
                |key: &Key| generated::find(kind, &key.name).is_none() && foreign.copies[kind].get(key).is_some();
            let key = parent_of(self.reflector, source).map(|name| Key::new(namespace, name));
            let Some(key) = key.filter(is_copied) else { return Ok(Some(Desired::NOTHING)) };
            parent = home.sources[kind].get(&key);
        }
        if (self.reflector.reads_addresses)(source.json()) {
            home.pod_addresses_listed().await?;
        }
        let tenant = peer.tenant();
        let pods = self.reflector.reads_pods.then(|| self.cx.home_pods.under(namespace, ""));
        let target = Target {
            pods: &pods.into_iter().flatten().map(|(_, pod)| pod).collect::<Vec<_>>(),
            owner: &self.binding.owner,
            peer: PeerSettings::of(self.config.spec()),
            filter: &home.settings.filter,
            addressing: &peer.addressing(),
            demand,
            virtual_nodes: &self.config.nodes,
            namespaces: &|test| home.foreign_namespaces(&peer.name, test),
            has_namespace: &|name| home.namespaces.get(&Key::global(name)).is_some(),
            pods_elsewhere: &|namespaces, pods| self.pods_elsewhere(namespaces, pods),
            tenant: tenant.as_deref(),
            parent: parent.as_deref(),
            cluster_domain: &home.settings.cluster_domain,
        };
        let object = self.reflector.translate(source.json(), &target).map(|translation| {
            translation.warnings.iter().for_each(|warning| self.warn(warning));
            translation.object
        });
        let unreadable =
            |why| Cause::new(Reason::ObjectUnreadable, describe_unreadable(self.reflector.kind, &self.home_key, &why));
        Ok(Some(Desired {
            source: source.meta.version,
            demand,
            object: object.map_err(unreadable).inspect_err(|why| self.warn(why)),
        }))
    }

    fn pods_elsewhere(&self, namespaces: Option<&LabelSelector>, pods: Option<&LabelSelector>) -> Vec<IpAddr> {
        let home = &self.cx.home;
        let namespaces = match namespaces.map(matcher) {
            Some(selects) => {
                home.namespaces.select(|key, namespace| selects(&namespace.labels).then(|| key.name.clone()))
            }
            None => vec![self.key.namespace.clone()],
        };
        let selects = matcher(&pods.cloned().unwrap_or_default());
        let all = namespaces.iter().flat_map(|namespace| home.pod_addresses.under(namespace, ""));
        let selected = all.filter(|(_, pod)| selects(&pod.labels) && self.config.node(&pod.node).is_none());
        selected.flat_map(|(_, pod)| pod.addresses.clone()).collect()
    }

    fn generate(&self, generator: Generator) -> Desired {
        let Context { home, peer, foreign, sync_status, .. } = self.cx;
        let source = if self.key.name == keys::SERVICE_VARIABLES { sync_status.time() } else { 0 };
        let services = || {
            let copies = foreign.copies.of::<Service>().under(&self.key.namespace, "").into_iter();
            copies
                .filter(|(key, _)| home.sources.of::<Service>().get(key).is_some())
                .filter_map(|(_, copy)| copy.open_as())
                .collect()
        };
        let inputs = Inputs {
            owner: &self.binding.owner,
            server: self.config.spec().home_api.server.as_deref().or(home.settings.api_server.as_deref()),
            transit: peer.addressing().layout.as_ref().map(|layout| layout.home.transit.into()),
            api_slice: &|| home.api_service(),
            services: &services,
        };
        Desired { source, demand: Demand::Specific, object: generator(&inputs) }
    }

    async fn remove(&self) -> Result<(), Error> {
        let Some(copy) = self.copy.as_ref().filter(|copy| !copy.meta.deleting && copy.meta.digest().is_some()) else {
            return Ok(());
        };
        let unwanted = if self.source.is_some() {
            "nothing there needs it, or it may not leave home"
        } else {
            "its source is gone"
        };
        let why = self.binding.state().why_inactive().map_or(unwanted, |why| why.reason.name());
        self.binding
            .dynamic(&self.reflector.resource)
            .cleaner()
            .delete(&self.key.name, &copy.meta.uid, why)
            .await
            .map(drop)
    }

    /// `None` if the binding allows no such write.
    async fn write(&self, wanted: &DynamicObject) -> Result<Option<Synced>, Error> {
        let (objects, owner) = (|| self.binding.dynamic(&self.reflector.resource), self.binding.owner.labels());
        self.copies.wake(&self.key.namespace);
        let was_taken = self.known.as_ref().is_some_and(|known| matches!(known.outcome, Outcome::Taken(_)));
        if let Some(objects) = objects().writer() {
            let hint = if was_taken { Hint::Unknown } else { self.copy.as_deref().into() };
            converge(&objects, &owner, wanted, hint).await.map(Some)
        } else if let Some(objects) = objects().updater().filter(|_| self.copy.is_some()) {
            refresh(&objects, &owner, wanted).await
        } else {
            Ok(None)
        }
    }

    fn outcome(&self, synced: Synced) -> Outcome {
        let Owner { peer, foreign_namespace: namespace, .. } = &*self.binding.owner;
        let not_copied = format!("{} {} is not copied to {peer}", self.reflector.kind, self.key.name);
        match synced {
            Synced::Written(copy) | Synced::Unchanged(copy) => {
                let version = copy.metadata.version();
                self.copies.note(&self.key.namespace, copy);
                Outcome::Copied(version)
            }
            Synced::Taken => {
                let fault = format!("an object that is not ours has that name in namespace {namespace} there");
                let cause =
                    Cause::new(Reason::NameTaken, format!("{not_copied}: {fault}. Rename or remove one of them."));
                self.warn(&cause);
                Outcome::Taken(cause)
            }
            // The end of the earlier copy brings this key back.
            Synced::Leaving => {
                let fault = "its earlier copy is still being deleted. If this lasts, remove its finalizers there.";
                Outcome::Refused(Cause::new(Reason::PredecessorLingers, format!("{not_copied}: {fault}")))
            }
        }
    }
}
