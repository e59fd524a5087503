//! Carries a link's frames over a byte stream through the peer's API server.
//!
//! A *link* is the tunnel between home and one peer, and this stream, a port-forward, is its *relay*. A *frame* holds a
//! WireGuard packet or a *greeting*, in which a gateway states its public key and its UDP addresses. Of a
//! cluster's two gateways, one is *active* and carries the traffic, and the other stands by.

use std::pin::pin;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::{Sink, SinkExt, Stream, StreamExt};
use tokio::sync::mpsc;

use super::batches::Inbox;
use super::link::Link;
use super::{Gateway, count_drop};
use crate::tunnel::plan::Greeting;
use crate::tunnel::plan::frames::{self, Fault, Frame, WIREGUARD_DATA};
use crate::tunnel::plan::paths::Way;

/// The other gateway sends a probe (a test packet) or a keepalive every second or two, so a stream that is silent for
/// this long is dead.
const SILENCE: Duration = Duration::from_secs(5);
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(2);
/// How many writes may wait for the stream.
const QUEUE: usize = 32;
/// Waiting writes are joined until they reach this size.
const LARGEST_WRITE: usize = 128 << 10;

/// What a gateway does about the other's greeting.
pub(super) enum Reaction {
    /// Uses the stream for packets from now on.
    Continue,
    /// Sends this greeting back, and then uses the stream for packets.
    Answer(Greeting),
    /// Does the same with our own greeting, but only once this gateway is active.
    AnswerOnceActive,
    /// Ends the stream, for this reason.
    HangUp(String),
}

/// Sends the `opening` greeting, if there is one, and carries frames until the stream ends. Returns why it ended.
pub(super) async fn carry<E: ToString>(
    gateway: &Gateway,
    link: &Link,
    incoming: impl Stream<Item = Result<Bytes, E>>,
    outgoing: impl Sink<Vec<u8>>,
    opening: Option<Greeting>,
    on_greeting: impl Fn(Greeting) -> Reaction,
) -> String {
    let (sender, queue) = mpsc::channel(QUEUE);
    if let Some(greeting) = opening {
        sender.try_send(frames::greeting(&greeting)).ok();
    }
    tokio::select! {
        () = write(queue, outgoing) => "the stream broke".to_owned(),
        why = read(gateway, link, incoming, &sender, on_greeting) => why,
    }
}

/// Writes all that is queued, until a write fails.
async fn write(mut queue: mpsc::Receiver<Vec<u8>>, outgoing: impl Sink<Vec<u8>>) {
    let mut outgoing = pin!(outgoing);
    let keepalive = |_| Some(frames::keepalive());
    while let Some(mut bytes) = tokio::time::timeout(KEEPALIVE_PERIOD, queue.recv()).await.unwrap_or_else(keepalive) {
        while bytes.len() < LARGEST_WRITE
            && let Ok(more) = queue.try_recv()
        {
            bytes.extend_from_slice(&more);
        }
        if outgoing.send(bytes).await.is_err() {
            return;
        }
    }
}

/// Acts on each frame that arrives, and returns why no more do. `sender` leads back over the same stream.
async fn read<E: ToString>(
    gateway: &Gateway,
    link: &Link,
    incoming: impl Stream<Item = Result<Bytes, E>>,
    sender: &mpsc::Sender<Vec<u8>>,
    on_greeting: impl Fn(Greeting) -> Reaction,
) -> String {
    let mut incoming = pin!(incoming);
    let mut buffer = BytesMut::new();
    // The inbox collects decrypted packets, so that many enter the TUN device in one write.
    let mut inbox = Inbox::default();
    let mut owes_answer = false;
    loop {
        let next = tokio::select! {
            biased;
            () = gateway.becomes_active(true), if owes_answer => {
                owes_answer = false;
                sender.try_send(frames::greeting(&gateway.greeting())).ok();
                *link.relay.lock() = Some(sender.clone());
                continue;
            }
            next = tokio::time::timeout(SILENCE, incoming.next()) => next,
        };
        match next {
            Ok(Some(Ok(bytes))) => buffer.extend_from_slice(&bytes),
            Ok(Some(Err(error))) => return error.to_string(),
            Ok(None) => return "the stream ended".to_owned(),
            Err(_) => return "the stream fell silent".to_owned(),
        }
        while let Some(frame) = frames::take(&mut buffer) {
            match frame {
                Frame::Packet(packet) => {
                    let is_authentic = link.receive(gateway, Way::Relay, &packet, &mut inbox);
                    // A handshake that came by UDP first is rejected here as a replay, so only data is counted.
                    if !is_authentic && packet.first() == Some(&WIREGUARD_DATA) {
                        count_drop("Unauthentic");
                    } else if inbox.is_full() {
                        inbox.deliver(link).await;
                    }
                }
                Frame::Dropped(Fault::Malformed) => count_drop("Malformed"),
                Frame::Dropped(Fault::Oversized) => count_drop("Oversized"),
                Frame::Greeting(greeting) => {
                    match on_greeting(greeting) {
                        Reaction::Continue => {}
                        Reaction::Answer(answer) => {
                            sender.try_send(frames::greeting(&answer)).ok();
                        }
                        Reaction::AnswerOnceActive => {
                            owes_answer = true;
                            continue;
                        }
                        Reaction::HangUp(why) => return why,
                    }
                    // The greeting is accepted, so the link may now send its packets over this stream.
                    *link.relay.lock() = Some(sender.clone());
                }
            }
        }
        inbox.deliver(link).await;
    }
}
