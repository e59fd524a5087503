//! A peer's part in making its link: it waits for home's port-forward, and holds home to the admin's terms.
//!
//! The *link* is the tunnel to home. Home opens each port-forward with a *greeting*: its public key, its *endpoints*
//! (UDP addresses), and the *layout* (the addresses under which each cluster's pods show in the other). A greeting
//! without a layout is a *farewell*.

use std::sync::Arc;

use futures::sink;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::io::ReaderStream;

use super::Gateway;
use super::link::{Link, Settings};
use super::relay::{self, Reaction};
use crate::k8s::server;
use crate::tunnel::plan::Greeting;

const LINK_NAME: &str = "home";
const LARGEST_READ: usize = 128 << 10;

pub(super) async fn run(gateway: Arc<Gateway>, listener: TcpListener) {
    let link = match Link::open(LINK_NAME) {
        Ok(link) => link,
        Err(error) => {
            tracing::error!(%error, "cannot make a TUN device");
            return;
        }
    };
    gateway.links.write().insert(LINK_NAME.to_owned(), link.clone());
    tokio::join!(
        link.run(&gateway),
        server::serve(listener, |stream| connection(gateway.clone(), link.clone(), stream))
    );
}

async fn connection(gateway: Arc<Gateway>, link: Arc<Link>, stream: TcpStream) {
    let (reader, writer) = stream.into_split();
    let incoming = ReaderStream::with_capacity(reader, LARGEST_READ);
    let outgoing =
        sink::unfold(writer, async |mut writer, bytes: Vec<u8>| writer.write_all(&bytes).await.map(|()| writer));
    let on_greeting = |greeting: Greeting| Reaction::Answer(answer(&gateway, &link, &greeting));
    let mut endpoints = gateway.endpoints.subscribe();
    tokio::select! {
        why = relay::carry(&gateway, &link, incoming, outgoing, None, on_greeting) => {
            tracing::debug!("home's port-forward ended: {why}");
        }
        // Home greets again when the stream ends, and so learns our new endpoints.
        _ = endpoints.changed() => {}
    }
}

/// Sets the link up as home's greeting asks, or takes it down after a farewell or a greeting that we refuse.
fn answer(gateway: &Gateway, link: &Link, greeting: &Greeting) -> Greeting {
    let account = gateway.options.account.as_deref().unwrap_or_default();
    // `claimable` has the prefixes that the peer's admin allows home's pods to show under.
    let refusal = greeting.objection_on_peer(account, &gateway.options.claimable);
    if refusal.is_none()
        && let Some(layout) = &greeting.layout
    {
        // The link takes home's key and endpoints, and starts a WireGuard session if the key is new.
        link.meet(gateway, greeting);
        *link.settings.lock() = Some(Settings { layout: layout.clone(), namespaces: Vec::new() });
    } else {
        link.forget();
    }
    gateway.changed.notify_one();
    Greeting { refusal, ..gateway.greeting() }
}
