//! A peer's end: waits for home's port-forward, and holds it to the admin's terms.

use std::sync::Arc;

use futures::{TryStreamExt, sink};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::ReaderStream;

use super::link::Link;
use super::{Gateway, relay};
use crate::k8s::server;
use crate::tunnel::plan::{Greeting, frames};

pub(super) async fn run(gateway: Arc<Gateway>, listener: TcpListener) {
    let Ok(link) = Link::open("home").inspect_err(|error| tracing::error!(%error, "cannot make a TUN device")) else {
        return;
    };
    gateway.links.write().insert("home".to_owned(), link.clone());
    tokio::join!(
        link.run(&gateway),
        server::serve(listener, |stream| connection(gateway.clone(), link.clone(), stream))
    );
}

async fn connection(gateway: Arc<Gateway>, link: Arc<Link>, stream: TcpStream) {
    let (reader, writer) = stream.into_split();
    let outgoing =
        sink::unfold(writer, async |mut writer, bytes: Vec<u8>| writer.write_all(&bytes).await.map(|()| writer));
    let answer = |greeting: Greeting| {
        let refusal = greeting.layout.as_ref().and_then(|layout| layout.objection(&gateway.options.claimable));
        match greeting.layout.clone().filter(|_| refusal.is_none()) {
            Some(layout) => {
                link.meet(&gateway, &greeting);
                *link.terms.lock() = Some((layout, Vec::new()));
            }
            None => link.forget(),
        }
        gateway.changed.notify_one();
        Ok(Some(frames::greeting(&Greeting { refusal, ..gateway.greeting() })))
    };
    // Home greets again when the stream ends, and so learns our new endpoints.
    let mut endpoints = gateway.endpoints.subscribe();
    tokio::select! {
        why = relay::carry(&gateway, &link, ReaderStream::with_capacity(reader, 128 << 10).into_stream(), outgoing, None, answer) => tracing::debug!("home's port-forward ended: {why}"),
        _ = endpoints.changed() => {}
    }
}
