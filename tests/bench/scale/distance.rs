//! A way to the peer's API that takes time.

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;

use crate::harness::servers::{self, Server};

pub fn relay(round_trip: Duration) -> Server {
    servers::tcp(0, move |mut client| async move {
        let mut server = tokio::net::TcpStream::connect(&*servers::PEER_API).await.unwrap();
        server.set_nodelay(true).unwrap();
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::select! {
            () = delay(from_client, to_server, round_trip / 2) => {}
            () = delay(from_server, to_client, round_trip / 2) => {}
        }
    })
}

/// Holds every byte back equally, and limits no throughput.
async fn delay(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, time: Duration) {
    let (depart, mut under_way) = tokio::sync::mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            depart.send((Instant::now() + time, buffer[..length].to_vec())).ok();
        }
    };
    let write = async {
        while let Some((arrival, bytes)) = under_way.recv().await {
            tokio::time::sleep_until(arrival).await;
            to.write_all(&bytes).await.ok();
        }
    };
    tokio::join!(read, write);
}
