//! Shows the Events of foreign pods and claims on their home objects, and notes what the peer's autoscaler says.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, ObjectReference, PersistentVolumeClaim, Pod};
use kube::core::ApiResource;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::plan::events::{self, Names};
use super::plan::hand_back::ScaleUp;
use crate::cluster::{ForeignObjects, Home, Peer};
use crate::k8s::events::{NewEvent, Recorder, reference};
use crate::k8s::informer::Informers;
use crate::k8s::names::{cut, shorten};
use crate::k8s::object::Key;
use crate::k8s::raw::Raw;
use crate::k8s::signal::Signal;
use crate::k8s::{Handlers, Store, WorkQueue};
use crate::namespaces::bindings::Bindings;
use crate::ownership::plan::Owner;
use crate::pods::plan::home::HomePod;
use crate::storage;

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub peer_informers: Informers,
    pub home_pods: Arc<Store<HomePod>>,
    pub foreign: Arc<ForeignObjects>,
    pub bindings: Arc<Bindings>,
    pub recorder: Arc<Recorder>,
    pub scale_ups: Arc<ScaleUps>,
}

/// The autoscaler's last word on each home pod, with that pod's UID.
#[derive(Default)]
pub struct ScaleUps {
    said: Mutex<HashMap<Key, (String, ScaleUp)>>,
    pub changes: Signal<Key>,
}

impl ScaleUps {
    pub fn of(&self, key: &Key, uid: &str) -> Option<ScaleUp> {
        self.said.lock().get(key).filter(|(own, _)| own == uid).map(|(_, scale_up)| *scale_up)
    }

    pub fn forget(&self, key: &Key) {
        self.said.lock().remove(key);
    }

    fn note(&self, pod: &ObjectReference, scale_up: ScaleUp) {
        let [namespace, name, uid] =
            [&pod.namespace, &pod.name, &pod.uid].map(|field| field.clone().unwrap_or_default());
        let key = Key::new(namespace, name);
        self.said.lock().insert(key.clone(), (uid, scale_up));
        self.changes.emit(&key);
    }
}

impl Context {
    pub async fn run(self) {
        let (queue, watches) = (Arc::new(WorkQueue::new(&self.peer.name, "events")), Mutex::new(HashMap::new()));
        let this = Arc::new(self);
        let _handlers = Handlers::of(&queue)
            .on(&this.peer.resync, |queue, namespace| queue.extend(namespace.clone()))
            .on(&this.home_pods.changes, |queue, change| {
                queue.extend(change.old.is_none().then(|| change.key.namespace.clone()));
            });
        queue.extend(this.bindings.all_open());
        let reconcile = |namespace: String| {
            // What a namespace that home does not hold says about home's objects is not passed on.
            if let Some(binding) = this.bindings.get(&namespace).filter(|binding| binding.state().may_update()) {
                let follow = || AbortOnDropHandle::new(tokio::spawn(this.clone().follow(binding.owner)));
                // Events are only about pods and their claims, so an idle namespace needs no watch.
                if this.home_pods.any(&namespace, |_| true) {
                    watches.lock().entry(namespace).or_insert_with(follow);
                }
            } else {
                watches.lock().remove(&namespace);
            }
            std::future::ready(Ok(None))
        };
        queue.run(1, reconcile).await;
    }

    async fn follow(self: Arc<Self>, owner: Arc<Owner>) {
        let relay = |event: &Raw| {
            let Ok(event) = event.parse() else { return };
            let Some(translated) = self.translate(&owner, &event) else { return };
            if let Some(scale_up) = ScaleUp::of(&event).filter(|_| translated.about.kind.as_deref() == Some("Pod")) {
                self.scale_ups.note(&translated.about, scale_up);
            }
            self.recorder.relay(translated);
        };
        let events =
            self.peer_informers.of::<Event>().namespace(&owner.foreign_namespace).filed_under(&owner.namespace);
        events.fields("involvedObject.apiVersion=v1").follow(relay).await;
    }

    fn translate(&self, owner: &Owner, event: &Event) -> Option<NewEvent> {
        let about = &event.involved_object;
        let (key, foreign_uid) =
            (Key::new(&owner.namespace, about.name.clone()?), about.uid.as_deref().unwrap_or_default());
        let mut kubelet = None;
        let (kind, name, uid) = match about.kind.as_deref()? {
            "Pod" => {
                let foreign = self.foreign.pods.get(&key).filter(|pod| pod.uid() == foreign_uid)?;
                let home = self.home_pods.get(&Key::new(&owner.namespace, foreign.home_name()));
                let home = home.filter(|home| home.uid() == foreign.source() && home.lasting_obstacle().is_none())?;
                let component = event
                    .source
                    .as_ref()
                    .and_then(|source| source.component.as_ref())
                    .or(event.reporting_component.as_ref());
                kubelet = component.filter(|component| *component == "kubelet").map(|_| home.node.to_string());
                (ApiResource::erase::<Pod>(&()), foreign.home_name().to_owned(), foreign.source().to_owned())
            }
            "PersistentVolumeClaim" => {
                let name = self.foreign.claims.get(&key)?.meta.home_name()?.to_owned();
                let uid = self.home.claims.get(&Key::new(&owner.namespace, &name))?.meta.uid.to_string();
                [storage::plan::volume_name(&uid), storage::plan::cache_name(&uid), name.clone()]
                    .contains(&key.name)
                    .then(|| (ApiResource::erase::<PersistentVolumeClaim>(&()), name, uid))?
            }
            _ => return None,
        };
        let names = Names { owner, foreign: &key.name, foreign_uid, home: &name, home_uid: &uid };
        let field_path = about.field_path.as_ref().map(|field| cut(field, 256).to_owned());
        Some(NewEvent {
            message: shorten(events::message(event, &names, Timestamp::now())?),
            about: ObjectReference { field_path, ..reference(&kind, &Key::new(&owner.namespace, &name), &uid) },
            is_warning: event.type_.as_deref() == Some("Warning"),
            reason: cut(event.reason.as_deref().unwrap_or_default(), 128).to_owned(),
            count: events::count(event),
            kubelet,
        })
    }
}
