//! Carries a link's frames over a byte stream through the peer's API server.

use std::pin::pin;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::{Sink, SinkExt, Stream, StreamExt};
use tokio::sync::mpsc;

use super::Gateway;
use super::link::{Inbox, Link, count_drop};
use crate::tunnel::plan::Greeting;
use crate::tunnel::plan::frames::{self, Fault, Frame};
use crate::tunnel::plan::paths::Way;

/// Probes come every second, so a stream that is silent for this long is dead.
const SILENCE: Duration = Duration::from_secs(5);
const QUEUE: usize = 32;
const LARGEST_WRITE: usize = 128 << 10;

/// Runs until the stream ends, and says why. `on_greeting` may give bytes to send back.
pub(super) async fn carry<E: ToString>(
    gateway: &Gateway,
    link: &Link,
    incoming: impl Stream<Item = Result<Bytes, E>>,
    outgoing: impl Sink<Vec<u8>>,
    opening: Option<Vec<u8>>,
    on_greeting: impl Fn(Greeting) -> Result<Option<Vec<u8>>, String>,
) -> String {
    let (sender, mut queue) = mpsc::channel::<Vec<u8>>(QUEUE);
    opening.into_iter().for_each(|opening| drop(sender.try_send(opening)));
    let write = async {
        let mut outgoing = pin!(outgoing);
        while let Some(mut bytes) = queue.recv().await {
            while bytes.len() < LARGEST_WRITE
                && let Ok(more) = queue.try_recv()
            {
                bytes.extend_from_slice(&more);
            }
            if outgoing.send(bytes).await.is_err() {
                break;
            }
        }
        "the stream broke".to_owned()
    };
    let read = async {
        let (mut incoming, mut buffer, mut inbox) = (pin!(incoming), BytesMut::new(), Inbox::default());
        loop {
            match tokio::time::timeout(SILENCE, incoming.next()).await {
                Ok(Some(Ok(bytes))) => buffer.extend_from_slice(&bytes),
                Ok(Some(Err(error))) => return error.to_string(),
                Ok(None) => return "the stream ended".to_owned(),
                Err(_) => return "the stream fell silent".to_owned(),
            }
            while let Some(frame) = frames::take(&mut buffer) {
                match frame {
                    // A handshake that came by UDP first is a replay here, so a rejection is not counted.
                    Frame::Packet(packet)
                        if !link.receive(gateway, Way::Relay, &packet, &mut inbox) && packet[0] == 4 =>
                    {
                        count_drop("Unauthentic");
                    }
                    Frame::Packet(_) if inbox.is_full() => inbox.deliver(link).await,
                    Frame::Packet(_) => {}
                    Frame::Dropped(Fault::Malformed) => count_drop("Malformed"),
                    Frame::Dropped(Fault::Oversized) => count_drop("Oversized"),
                    Frame::Greeting(greeting) => match on_greeting(greeting) {
                        Ok(answer) => {
                            answer.into_iter().for_each(|answer| drop(sender.try_send(answer)));
                            *link.relay.lock() = Some(sender.clone());
                        }
                        Err(refusal) => return refusal,
                    },
                }
            }
            inbox.deliver(link).await;
        }
    };
    tokio::select! {
        why = write => why,
        why = read => why,
    }
}
