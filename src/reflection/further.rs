//! Runs the sync engine for each further kind that a ForeignCluster names.
//!
//! These kinds have watches of their own, so that one which is missing or refused holds up no other.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use kube::core::{ApiResource, DynamicObject, GroupVersionKind};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::leftovers::Sweeper;
use super::plan::{KINDS, Reflector, status_back};
use super::sync;
use super::sync_status::Outcome;
use crate::account::rights::{self, REFLECT_FLAG};
use crate::api::condition::{Cause, KINDS_REFLECTED};
use crate::api::foreign_cluster::FurtherKind;
use crate::api::reason::Reason;
use crate::cluster::PeerState;
use crate::k8s::contention::Contention;
use crate::k8s::informer::Informers;
use crate::k8s::names::{self, enumerate};
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::problems::Problem;
use crate::k8s::{Absence, Cluster, Error, Failure, Handlers, RequeueAfter, Store, WorkQueue};
use crate::ownership::plan::Serialized;

/// CRDs are not watched, so that one which is installed later is found within this time.
const RECHECK: Duration = Duration::from_secs(5);
const WORKERS: usize = 4;

pub struct Reflected {
    pub reflector: Reflector,
    pub sources: Store<Serialized>,
    copies: Store<Serialized>,
    /// Why none can be copied to this peer.
    fault: Option<Cause>,
}

#[derive(Clone)]
pub enum Standing {
    /// With why discovery fails, if it does.
    Starting(Option<Cause>),
    /// Home has no such objects, or they are not ours to copy.
    Absent(Cause),
    /// With why home's objects cannot be read, if they cannot.
    Running(Arc<Reflected>, Option<Cause>),
}

/// By the name of each kind.
#[derive(Default)]
pub struct FurtherKinds(Mutex<BTreeMap<String, Standing>>);

impl FurtherKinds {
    pub fn get(&self, kind: &FurtherKind) -> Standing {
        self.0.lock().get(&kind.name()).cloned().unwrap_or(Standing::Starting(None))
    }
}

/// Whether RESOURCE.GROUP may be a further kind.
pub(super) fn is_further(name: &str) -> bool {
    let is_built_in = |own: &Reflector| name.split_once('.') == Some((&own.resource.plural, &own.resource.group));
    rights::may_reflect(name) && !KINDS.values().any(is_built_in)
}

/// The engine names kinds by static text. Each name is kept once, however often it is asked for.
fn lasting_name(name: String) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock();
    let name = names.get(name.as_str()).copied().unwrap_or_else(|| name.leak());
    names.insert(name);
    name
}

pub struct Context {
    pub reflection: super::Context,
    /// For discovery and watches. Writes go through bindings.
    pub peer_api: Cluster,
}

/// A namespaced resource of this version, and whether it has the status subresource.
pub(super) async fn served(
    api: &Cluster,
    kind: &FurtherKind,
    version: &str,
) -> Result<Option<(ApiResource, bool)>, Error> {
    let list = match api.read::<APIResourceList>(&format!("/apis/{}/{version}", kind.group)).await {
        Err(error) if error.code() == Some(404) => return Ok(None),
        list => list?.resources,
    };
    let found = list.iter().find(|resource| resource.name == kind.resource && resource.namespaced);
    let resource = found.map(|found| {
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(&kind.group, version, &found.kind), &kind.resource)
    });
    Ok(resource.map(|resource| (resource, list.iter().any(|other| other.name == format!("{}/status", kind.resource)))))
}

impl Context {
    pub async fn run(self) {
        let super::Context { peer, home_pods, foreign, .. } = self.reflection.clone();
        let (this, mut configs, mut tasks) =
            (Arc::new(self), peer.config.subscribe(), HashMap::<_, AbortOnDropHandle<()>>::new());
        home_pods.listed("").await;
        peer.until(PeerState::is_up).await;
        let mut sweeper = Sweeper::new(&this.reflection, &this.peer_api);
        loop {
            let wanted = configs.borrow_and_update().spec().reflect.clone();
            for (kind, task) in tasks.extract_if(|kind, _| !wanted.contains(kind)).collect::<Vec<_>>() {
                task.abort();
                task.await.ok();
                foreign.further.0.lock().remove(&kind.name());
            }
            for kind in wanted {
                tasks
                    .entry(kind.clone())
                    .or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(this.clone().follow(kind))));
            }
            this.report();
            tokio::select! {
                () = sweeper.run().then(|()| std::future::pending()) => {}
                _ = configs.changed() => {}
            }
        }
    }

    fn publish(&self, kind: &FurtherKind, standing: Standing) {
        self.reflection.foreign.further.0.lock().insert(kind.name(), standing);
        self.report();
    }

    fn report(&self) {
        let (super::Context { peer, foreign, .. }, config) = (&self.reflection, self.reflection.peer.config());
        let kinds = &config.spec().reflect;
        let fault = kinds.iter().find_map(|kind| match foreign.further.get(kind) {
            Standing::Starting(None) => Some(Cause::new(Reason::Pending, format!("Looking for {}.", kind.name()))),
            Standing::Starting(Some(why)) | Standing::Absent(why) => Some(why),
            Standing::Running(running, problem) => running.fault.clone().or(problem),
        });
        let fine = if kinds.is_empty() {
            "No further kind is named.".to_owned()
        } else {
            format!("Copying {}.", enumerate(kinds.iter().map(FurtherKind::name)))
        };
        peer.set_condition(
            KINDS_REFLECTED,
            fault.map_or_else(|| Ok(Cause::new(Reason::KindsReflected, fine)), Err),
            &config,
        );
    }

    /// The version to copy, and why the peer cannot have it, if it cannot. The inner error says why home has none.
    async fn discover(&self, kind: &FurtherKind) -> Result<Result<(ApiResource, Option<Cause>), Cause>, Error> {
        let (super::Context { peer, home_api, .. }, name) = (&self.reflection, kind.name());
        let missing = |message: String| Cause::new(Reason::KindMissing, message);
        if !is_further(&name) {
            return Ok(Err(missing(format!("{name} cannot be a further kind. Remove it from spec.reflect."))));
        }
        let group = match home_api.read::<APIGroup>(&format!("/apis/{}", kind.group)).await {
            Err(error) if error.code() == Some(404) => APIGroup::default(),
            group => group?,
        };
        let mut at_home = None;
        // An API server lists the versions in the order of its preference.
        for version in group.versions.iter().map(|version| &version.version) {
            let Some((resource, has_status)) = served(home_api, kind, version).await? else { continue };
            if kind.status_back && !has_status {
                return Ok(Err(missing(format!("{name} has no status subresource. Turn statusBack off."))));
            }
            if served(&self.peer_api, kind, version).await?.is_some() {
                let lacking = peer.terms().map(|terms| terms.reflect).filter(|granted| !granted.contains(&name));
                let flags = lacking.map(|mut kinds| {
                    // The peer wrote this list, and a person pastes the command into a shell.
                    kinds.retain(|kind| rights::may_reflect(kind));
                    kinds.push(name.clone());
                    format!("{REFLECT_FLAG} {}", kinds.join(","))
                });
                return Ok(Ok((resource, flags.map(|flags| peer.lacking_term(&name, &flags)))));
            }
            at_home.get_or_insert(resource);
        }
        let on_peer = missing(format!(
            "Not copied to {}: it serves no version of {name} that home does. Install that CRD there.",
            peer.name
        ));
        let nowhere =
            || missing(format!("This cluster has no namespaced {name}. Install that CRD, or correct spec.reflect."));
        Ok(at_home.map(|resource| (resource, Some(on_peer))).ok_or_else(nowhere))
    }

    /// Starts over whenever discovery gives another answer.
    async fn follow(self: Arc<Self>, kind: FurtherKind) {
        let differing = async |known: Option<&_>| loop {
            match self.discover(&kind).await {
                Ok(found) if Some(&found) != known => break found,
                Ok(_) => {}
                Err(error) => {
                    error.count(&self.reflection.peer.name);
                    if known.is_none() {
                        let why = Cause::new(Reason::KindMissing, format!("Cannot look up {}: {error}", kind.name()));
                        self.publish(&kind, Standing::Starting(Some(why)));
                    }
                }
            }
            // A kind that works is seldom removed, and its watches would say so.
            tokio::time::sleep(if matches!(known, Some(Ok((_, None)))) { 12 * RECHECK } else { RECHECK }).await;
        };
        let mut known = None;
        loop {
            let serve = async {
                match known.clone() {
                    Some(Ok((resource, fault))) => self.serve(&kind, resource, fault).await,
                    Some(Err(why)) => self.publish(&kind, Standing::Absent(why)),
                    None => {}
                }
                std::future::pending().await
            };
            let found = tokio::select! {
                found = differing(known.as_ref()) => found,
                found = serve => found,
            };
            known = Some(found);
        }
    }

    async fn serve(&self, kind: &FurtherKind, resource: ApiResource, fault: Option<Cause>) {
        let cx @ super::Context { peer, home_api, home_pods, bindings, .. } = &self.reflection;
        let reflector = Reflector::further(lasting_name(format!("{}.{}", resource.kind, resource.group)), resource);
        let running =
            Arc::new(Reflected { reflector, sources: Store::default(), copies: Store::within(&peer.budget), fault });
        let (at_home, on_peer) = (Informers::new(home_api), Informers::new(&self.peer_api));
        let [keys, namespaces] =
            ["further", "further-namespaces"].map(|name| Arc::new(WorkQueue::<Key>::new(&peer.name, name)));
        let (reflected, open) = (running.clone(), bindings.clone());
        let _on_objects = Handlers::of(&keys)
            .on(&running.sources.changes, |keys, change| keys.add(change.key.clone()))
            .on(&running.copies.changes, |keys, change| keys.add(change.key.clone()))
            .on(&home_pods.changes, move |keys, change| {
                let names = change
                    .versions()
                    .flat_map(|pod| &pod.references)
                    .filter_map(|reference| reflected.reflector.named_by(reference));
                keys.extend(names.map(|name| Key::new(&change.key.namespace, name)));
            });
        let _on_namespaces = Handlers::of(&namespaces).on(&peer.resync, move |namespaces, only| {
            namespaces
                .extend(only.clone().map_or_else(|| open.all_open(), |only| vec![only]).into_iter().map(Key::global));
        });
        namespaces.extend(bindings.all_open().into_iter().map(Key::global));
        let (watches, contention) = (Mutex::new(HashMap::new()), Contention::default());
        let open = |Key { name, .. }| {
            let binding = bindings.get(&name).filter(|_| running.fault.is_none());
            let (running, keys, informer) =
                (running.clone(), keys.clone(), on_peer.dynamic(&running.reflector.resource));
            keys.extend(running.sources.keys(Some(&name)).into_iter().chain(running.copies.keys(Some(&name))));
            if let Some(owner) = binding.map(|binding| binding.owner) {
                let watch = async move {
                    let informer = informer
                        .namespace(&owner.foreign_namespace)
                        .filed_under(&owner.namespace)
                        .labels(&owner.selector());
                    let announce = running
                        .copies
                        .listed(&owner.namespace)
                        .map(|()| keys.extend(running.sources.keys(Some(&owner.namespace))));
                    tokio::join!(informer.lazy().fill(&running.copies), announce);
                };
                watches.lock().entry(name).or_insert_with(|| AbortOnDropHandle::new(tokio::spawn(watch)));
            } else {
                watches.lock().remove(&name);
            }
            std::future::ready(Ok(None))
        };
        let sync = async {
            running.sources.listed("").await;
            keys.run(WORKERS, |key| reconcile(cx, &contention, &running, kind.status_back, key)).await;
        };
        let report = async {
            loop {
                let is_forbidden =
                    at_home.problems.any(|problem| problem.failure().and_then(Failure::code) == Some(403));
                let forbidden =
                    format!("The operator may not watch {} here. Add it to the chart's value reflect.", kind.name());
                let problem = is_forbidden.then(|| Cause::new(Reason::InsufficientRights, forbidden));
                let lasting =
                    || [&at_home, &on_peer].iter().find_map(|informers| informers.problems.find(|_: &Problem| true));
                self.publish(kind, Standing::Running(running.clone(), problem.or_else(lasting)));
                tokio::time::sleep(RECHECK).await;
            }
        };
        tokio::join!(
            at_home.dynamic(&running.reflector.resource).fill(&running.sources),
            namespaces.run(1, open),
            sync,
            report
        );
    }
}

async fn reconcile(
    cx: &super::Context,
    contention: &Contention,
    running: &Reflected,
    brings_status: bool,
    key: Key,
) -> Result<RequeueAfter, Error> {
    let Reflected { reflector, sources, copies, fault } = running;
    if fault.is_none() && !copies.is_listed(&key.namespace) {
        return Ok(None);
    }
    let requeue_after =
        sync::reconcile(cx, contention, sync::Kind { reflector, sources, copies, fault: fault.as_ref() }, key.clone())
            .await?;
    let is_copied = cx
        .sync_status
        .get(&(reflector.kind, key.clone()))
        .is_some_and(|(entry, _)| matches!(entry.outcome, Outcome::Copied(_)));
    let [source, copy] = [sources, copies]
        .map(|store| store.get(&key).filter(|_| brings_status && is_copied)?.open_as::<DynamicObject>());
    let Some((patch, copy)) =
        source.zip(copy).and_then(|(source, copy)| Some((status_back::patch(&source, &copy)?, copy)))
    else {
        return Ok(requeue_after);
    };
    // A controller at home, or another peer, may write the same status.
    let intent = (copy.metadata.uid().to_owned(), names::digest(&copy.data["status"]));
    if let Some(pause) = contention.pause(&intent) {
        return Ok(Some(pause));
    }
    let written = cx
        .home_api
        .dynamic(&reflector.resource, Some(&key.namespace))
        .merge(&key.name, Some("status"), patch)
        .await
        .found()?;
    contention.wrote(&intent);
    sources.note("", written);
    Ok(requeue_after)
}
