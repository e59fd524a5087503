//! Home's end: one link for each Secret that the operator leaves for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{SinkExt, StreamExt, future};
use k8s_openapi::api::core::v1::{Pod, Secret};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_tungstenite::tungstenite::Message;
use tokio_util::task::AbortOnDropHandle;
use tower::BoxError;

use super::link::Link;
use super::{Gateway, relay};
use crate::account::credential::{Credential, DEFAULT_KEY, Rules, secret_value};
use crate::k8s::informer::Informers;
use crate::k8s::names::shorten;
use crate::k8s::object::Key;
use crate::k8s::{Cluster, Error, Failure, Handlers, Side, Store, WorkQueue};
use crate::ownership::plan::Serialized;
use crate::tunnel::plan::{GATEWAY_POD, Greeting, LINK_KEY, Layout, LinkOrder, RELAY_PORT, frames};

const RETRY: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(5);

/// What takes a new port-forward when it changes.
#[derive(Clone, PartialEq)]
struct Call {
    credential: Credential,
    namespace: String,
    layout: Layout,
}

struct Dialled {
    peer: String,
    call: watch::Sender<Call>,
    task: AbortOnDropHandle<()>,
}

pub(super) async fn run(gateway: Arc<Gateway>) {
    let (secrets, queue, dialled) =
        (Store::<Serialized<Secret>>::default(), Arc::new(WorkQueue::new("", "links")), Mutex::new(HashMap::new()));
    let _handlers = Handlers::of(&queue).on(&secrets.changes, |queue, change| queue.add(change.key.clone()));
    let reconcile = async |key: Key| {
        let order = secrets.get(&key).and_then(|secret| {
            let secret = secret.open();
            let order: LinkOrder = serde_json::from_slice(secret_value(&secret, LINK_KEY)?).ok()?;
            Some((order, Credential::parse(secret_value(&secret, DEFAULT_KEY)?, &Rules::default()).ok()?))
        });
        let earlier = dialled.lock().remove(&key);
        match (order, earlier) {
            (Some((order, credential)), earlier) => {
                drop(dialled.lock().insert(key, follow(&gateway, order, credential, earlier).map_err(BoxError::from)?));
            }
            (None, Some(earlier)) => hang_up(&gateway, earlier).await,
            (None, None) => {}
        }
        gateway.changed.notify_one();
        Ok(None)
    };
    tokio::join!(
        Informers::new(&gateway.api).of::<Secret>().namespace(&gateway.namespace).fill(&secrets),
        queue.run(4, &reconcile)
    );
}

fn follow(
    gateway: &Arc<Gateway>,
    order: LinkOrder,
    credential: Credential,
    earlier: Option<Dialled>,
) -> std::io::Result<Dialled> {
    let call = Call { credential, namespace: order.gateway_namespace, layout: order.layout.clone() };
    let known = gateway.links.read().get(&order.peer).cloned();
    let link = known.map_or_else(|| Link::open(&order.peer), Ok)?;
    *link.terms.lock() = Some((order.layout, order.namespaces));
    gateway.links.write().insert(order.peer.clone(), link.clone());
    if let Some(earlier) = earlier {
        earlier.call.send_if_modified(|old| std::mem::replace(old, call.clone()) != call);
        return Ok(earlier);
    }
    let (gateway, (call, calls)) = (gateway.clone(), watch::channel(call));
    let task = tokio::spawn(async move {
        tokio::join!(link.run(&gateway), keep_calling(&gateway, &link, calls));
    });
    Ok(Dialled { peer: order.peer, call, task: AbortOnDropHandle::new(task) })
}

/// The farewell has the peer's gateway withdraw its routes.
async fn hang_up(gateway: &Gateway, Dialled { peer, call, task }: Dialled) {
    task.abort();
    task.await.ok();
    let (link, call) = (gateway.links.write().remove(&peer), call.borrow().clone());
    if let Some(link) = link {
        converse(gateway, &link, &call, gateway.greeting(), |_| Err("said farewell".to_owned())).await;
    }
}

async fn keep_calling(gateway: &Gateway, link: &Link, mut calls: watch::Receiver<Call>) {
    let mut endpoints = gateway.endpoints.subscribe();
    loop {
        let call = calls.borrow_and_update().clone();
        let meet = |answer: Greeting| {
            answer.refusal.as_ref().map_or(Ok(()), |refusal| Err(format!("the peer's gateway refuses: {refusal}")))?;
            link.meet(gateway, &answer);
            *link.trouble.lock() = None;
            Ok(None)
        };
        tokio::select! {
            why = converse(gateway, link, &call, Greeting { layout: Some(call.layout.clone()), ..gateway.greeting() }, meet) => {
                // The peer chooses some of these words, which go to the log and into a condition.
                let why = shorten(why.replace(char::is_control, " "));
                if link.trouble.lock().replace(why.clone()).as_ref() != Some(&why) {
                    tracing::info!(gateway = call.namespace, "no port-forward: {why}");
                }
                tokio::time::sleep(RETRY).await;
            }
            _ = calls.changed() => {}
            _ = endpoints.changed() => {}
        }
    }
}

async fn converse(
    gateway: &Gateway,
    link: &Link,
    call: &Call,
    greeting: Greeting,
    on_greeting: impl Fn(Greeting) -> Result<Option<Vec<u8>>, String>,
) -> String {
    let (outgoing, incoming) = match port_forward(call).await {
        Ok(socket) => socket.split(),
        Err(error) => return error.to_string(),
    };
    // Each message starts with its channel, 0 for data and 1 for errors. Each channel opens with the port's number.
    let outgoing = outgoing.with(|bytes: Vec<u8>| {
        future::ok::<_, tokio_tungstenite::tungstenite::Error>(Message::binary([&[0][..], &bytes].concat()))
    });
    let mut unread = [2, 2];
    let incoming = incoming.map(move |message| {
        let data = match message.map_err(|error| error.to_string())? {
            Message::Binary(data) => data,
            _ => bytes::Bytes::new(),
        };
        let Some((channel, skip)) =
            data.first().and_then(|channel| Some((*channel, std::mem::take(unread.get_mut(usize::from(*channel))?))))
        else {
            return Ok(bytes::Bytes::new());
        };
        let rest = data.slice((1 + skip).min(data.len())..);
        if channel == 0 || rest.is_empty() {
            Ok(rest)
        } else {
            Err("the peer's gateway does not listen yet".to_owned())
        }
    });
    relay::carry(gateway, link, incoming, outgoing, Some(frames::greeting(&greeting)), on_greeting).await
}

async fn port_forward(call: &Call) -> Result<crate::k8s::websocket::WebSocket, Error> {
    let api = Cluster::connect(
        Side::Peer,
        &crate::k8s::client::config_for(call.credential.to_kubeconfig()).await.ok_or(Failure::Credential)?,
    )
    .map_err(|_| Failure::Credential)?;
    let path = api.namespaced::<Pod>(&call.namespace).path(GATEWAY_POD, "portforward")?;
    api.within(TIMEOUT).websocket(&format!("{path}?ports={RELAY_PORT}"), "v4.channel.k8s.io").await
}
