//! The gateway's one UDP socket. A run of equal packets is one system call, in both directions.

use std::collections::HashMap;
use std::io::IoSliceMut;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Weak};

use gotatun::packet::Packet;
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::Gateway;
use super::link::{Inbox, Link, count_drop};
use crate::tunnel::plan::WIREGUARD_PORT;
use crate::tunnel::plan::frames::LARGEST_PACKET;
use crate::tunnel::plan::paths::Way;

const BUFFER: usize = 8 << 20;
const LARGEST_DATAGRAM: usize = 65_000;
const READS: usize = 8;

pub(super) struct Socket {
    socket: UdpSocket,
    state: UdpSocketState,
}

fn transmit(destination: SocketAddr, contents: &[u8], segment_size: Option<usize>) -> Transmit<'_> {
    Transmit { destination, ecn: None, contents, segment_size, src_ip: None }
}

impl Socket {
    pub async fn bind() -> std::io::Result<Self> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, WIREGUARD_PORT)).await?;
        let state = UdpSocketState::new((&socket).into())?;
        // NET_ADMIN lets us pass the system's limit, which holds only three bursts.
        if rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER).is_err() {
            state.set_recv_buffer_size((&socket).into(), BUFFER)?;
        }
        state.set_send_buffer_size((&socket).into(), BUFFER)?;
        Ok(Self { socket, state })
    }

    pub fn try_send(&self, destination: SocketAddr, packet: &[u8]) {
        self.state.try_send((&self.socket).into(), &transmit(destination, packet, None)).ok();
    }

    /// All packets but the last must be of one size, as the segments of one read are.
    pub async fn send(&self, destination: SocketAddr, packets: &[Packet]) {
        let Some(size) = packets.first().map(|packet| packet.len()) else { return };
        for run in packets.chunks(self.state.max_gso_segments().min(LARGEST_DATAGRAM / size).max(1)) {
            let mut contents = Vec::with_capacity(size * run.len());
            run.iter().for_each(|packet| contents.extend_from_slice(packet));
            let datagram = transmit(destination, &contents, (run.len() > 1).then_some(size));
            if self
                .socket
                .async_io(Interest::WRITABLE, || self.state.try_send((&self.socket).into(), &datagram))
                .await
                .is_err()
            {
                count_drop("Unsendable");
            }
        }
    }
}

pub(super) async fn receive(gateway: Arc<Gateway>) {
    let Socket { socket, state } = &gateway.socket;
    let (mut buffers, mut metas, mut inbox) =
        (vec![vec![0; 1 << 16]; READS], [RecvMeta::default(); READS], Inbox::default());
    let mut sources = HashMap::<SocketAddr, Weak<Link>>::new();
    loop {
        let read = || {
            state.recv(
                socket.into(),
                &mut buffers.iter_mut().map(|buffer| IoSliceMut::new(buffer)).collect::<Vec<_>>(),
                &mut metas,
            )
        };
        let Ok(count) = socket.async_io(Interest::READABLE, read).await else { continue };
        for (buffer, meta) in buffers.iter().zip(&metas[..count]) {
            let (way, mut link) = (Way::Udp(meta.addr), sources.get(&meta.addr).and_then(Weak::upgrade));
            for packet in buffer[..meta.len].chunks(meta.stride.max(1)) {
                if packet.len() > LARGEST_PACKET {
                    count_drop("Oversized");
                } else if !link.as_ref().is_some_and(|link| link.receive(&gateway, way, packet, &mut inbox)) {
                    // What is in the inbox is the earlier link's, and must not enter another's device.
                    if let Some(link) = &link {
                        inbox.deliver(link).await;
                    }
                    let Some(owner) =
                        gateway.all_links().into_iter().find(|link| link.receive(&gateway, way, packet, &mut inbox))
                    else {
                        count_drop("Unauthentic");
                        continue;
                    };
                    if sources.len() >= 4096 {
                        sources.clear();
                    }
                    sources.insert(meta.addr, Arc::downgrade(&owner));
                    link = Some(owner);
                }
            }
            if let Some(link) = &link {
                inbox.deliver(link).await;
            }
        }
    }
}
