//! Shows the Events of foreign pods and claims on their home objects.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::plan::events::{self, Names};
use crate::api::condition::shorten;
use crate::cluster::Peer;
use crate::k8s::events::Notice;
use crate::k8s::names::cut;
use crate::k8s::object::{Key, text, uid_of};
use crate::k8s::{WorkQueue, kind};
use crate::ownership::plan::Owner;
use crate::storage;

pub async fn run(peer: Arc<Peer>) {
    let (queue, watches) = (WorkQueue::new(&peer.name, "events"), Mutex::new(HashMap::new()));
    let on_resync = queue.clone();
    let _trigger = peer.resync.subscribe(move |namespace| on_resync.extend(namespace.clone()));
    queue.extend(peer.bindings.all_open());
    let reconcile =
        |namespace: String| {
            // What a namespace that home does not hold says about home's objects is not passed on.
            match peer.binding(&namespace).filter(|binding| binding.state().may_update()) {
                Some(binding) => drop(watches.lock().entry(namespace).or_insert_with(|| {
                    AbortOnDropHandle::new(tokio::spawn(follow(peer.clone(), binding.owner.clone())))
                })),
                None => drop(watches.lock().remove(&namespace)),
            }
            std::future::ready(Ok(None))
        };
    queue.run(1, reconcile).await;
}

async fn follow(peer: Arc<Peer>, owner: Arc<Owner>) {
    let on_event =
        |event: Value| notice(&peer, &owner, &event).into_iter().for_each(|notice| peer.recorder.relay(notice));
    peer.informers
        .of(kind::EVENTS)
        .namespace(&owner.foreign_namespace)
        .filed_under(&owner.namespace)
        .fields("involvedObject.apiVersion=v1")
        .follow(on_event)
        .await;
}

fn notice(peer: &Peer, owner: &Owner, event: &Value) -> Option<Notice> {
    let about = &event["involvedObject"];
    let key = Key::new(&owner.namespace, text(&about["name"]));
    let (kind, name, uid) = match text(&about["kind"]) {
        "Pod" => {
            let foreign = peer.ours.pods.get(&key).filter(|pod| about["uid"] == pod.uid())?;
            peer.home_pods
                .get(&Key::new(&owner.namespace, foreign.home_name()))
                .filter(|home| home.uid() == foreign.source() && home.lasting_obstacle().is_none())?;
            (kind::PODS, foreign.home_name().to_owned(), foreign.source().to_owned())
        }
        "PersistentVolumeClaim" => {
            let name = peer.ours.claims.get(&key)?.home_name()?.to_owned();
            let claim = peer.home.claims.get(&Key::new(&owner.namespace, &name))?.open();
            (storage::plan::volume_name(&claim) == key.name).then(|| (kind::CLAIMS, name, uid_of(&claim).to_owned()))?
        }
        _ => return None,
    };
    let names = Names { owner, foreign: &key.name, foreign_uid: text(&about["uid"]), home: &name, home_uid: &uid };
    let message = events::message(event, &names, Timestamp::now())?;
    Some(Notice {
        kind,
        key: Key::new(&owner.namespace, name),
        uid,
        field: about["fieldPath"].as_str().map(|field| cut(field, 256).to_owned()),
        warning: event["type"] == "Warning",
        reason: cut(text(&event["reason"]), 128).to_owned(),
        message: shorten(message),
        count: events::count(event),
    })
}
