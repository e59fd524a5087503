//! The gateway's one UDP socket. A *run* is several packets of equal size to or from one address, which segmentation
//! offload sends or receives in one system call.
//!
//! A *link* is the tunnel to one other gateway, and all links share this socket. An *inbox* collects decrypted packets,
//! so that many enter a link's TUN device in one write.

use std::collections::HashMap;
use std::io::IoSliceMut;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};

use gotatun::packet::Packet;
use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::batches::Inbox;
use super::link::Link;
use super::{Gateway, count_drop};
use crate::tunnel::plan::WIREGUARD_PORT;
use crate::tunnel::plan::frames::LARGEST_PACKET;
use crate::tunnel::plan::paths::Way;

/// The size of each of the socket's two buffers in the kernel.
const BUFFER: usize = 8 << 20;
/// A run of packets that is sent in one call is at most this long.
const LARGEST_SEND: usize = 65_000;
const LARGEST_READ: usize = 1 << 16;
/// One call receives up to this many runs.
const RUNS_PER_READ: usize = 8;
/// The table of which link each source address belongs to is emptied when it reaches this size.
const MOST_SOURCES: usize = 4096;

/// A UDP socket with segmentation offload.
pub(super) struct Socket {
    udp: UdpSocket,
    state: UdpSocketState,
    is_ipv6: bool,
}

impl Socket {
    pub async fn bind() -> std::io::Result<Self> {
        // An IPv6 socket serves both families. A kernel that is built or booted without IPv6 has none.
        let socket = match UdpSocket::bind((Ipv6Addr::UNSPECIFIED, WIREGUARD_PORT)).await {
            Ok(socket) => socket,
            Err(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, WIREGUARD_PORT)).await?,
        };
        let state = UdpSocketState::new((&socket).into())?;
        // `NET_ADMIN` lets us exceed the system's limit on the buffer's size, under which bursts would overflow it.
        if rustix::net::sockopt::set_socket_recv_buffer_size_force(&socket, BUFFER).is_err() {
            state.set_recv_buffer_size((&socket).into(), BUFFER)?;
        }
        state.set_send_buffer_size((&socket).into(), BUFFER)?;
        Ok(Self { is_ipv6: socket.local_addr()?.is_ipv6(), udp: socket, state })
    }

    fn transmit<'a>(
        &self,
        mut destination: SocketAddr,
        contents: &'a [u8],
        segment_size: Option<usize>,
    ) -> Transmit<'a> {
        if let IpAddr::V4(address) = destination.ip()
            && self.is_ipv6
        {
            destination.set_ip(address.to_ipv6_mapped().into());
        }
        Transmit { destination, ecn: None, contents, segment_size, src_ip: None }
    }

    /// Sends one packet, or drops it if it would have to wait.
    pub fn try_send(&self, destination: SocketAddr, packet: &[u8]) {
        self.state.try_send((&self.udp).into(), &self.transmit(destination, packet, None)).ok();
    }

    /// Sends packets in order, in as few runs as their sizes allow.
    pub async fn send(&self, destination: SocketAddr, mut packets: &[Packet]) {
        while let Some(size) = packets.first().map(|packet| packet.len()) {
            let sizes = packets.iter().map(|packet| packet.len());
            let (run, rest) = packets.split_at(run_length(sizes.take(self.state.max_gso_segments())));
            packets = rest;
            let mut contents = Vec::with_capacity(size * run.len());
            for packet in run {
                contents.extend_from_slice(packet);
            }
            let segment_size = if run.len() > 1 { Some(size) } else { None };
            let datagram = self.transmit(destination, &contents, segment_size);
            let send = || self.state.try_send((&self.udp).into(), &datagram);
            if self.udp.async_io(Interest::WRITABLE, send).await.is_err() {
                count_drop("Unsendable");
            }
        }
    }

    /// Fills some buffers, each with a run of packets from one source, and returns how many.
    async fn receive(&self, buffers: &mut [Vec<u8>], runs: &mut [RecvMeta]) -> std::io::Result<usize> {
        let read = || {
            let mut slices: Vec<_> = buffers.iter_mut().map(|buffer| IoSliceMut::new(buffer)).collect();
            self.state.recv((&self.udp).into(), &mut slices, runs)
        };
        self.udp.async_io(Interest::READABLE, read).await
    }
}

/// How many packets of these sizes form the first run. The kernel lets only a run's last packet be shorter.
fn run_length(sizes: impl Iterator<Item = usize>) -> usize {
    let mut sizes = sizes.peekable();
    let Some(&first) = sizes.peek() else { return 0 };
    let mut length = 0;
    for size in sizes.take(LARGEST_SEND / first).take_while(|size| *size <= first) {
        length += 1;
        if size < first {
            break;
        }
    }
    length
}

/// Hands each packet that arrives to its link, for ever.
pub(super) async fn receive(gateway: Arc<Gateway>) {
    let mut buffers = vec![vec![0; LARGEST_READ]; RUNS_PER_READ];
    let mut runs = [RecvMeta::default(); RUNS_PER_READ];
    let mut dispatcher = Dispatcher::default();
    loop {
        let Ok(count) = gateway.socket.receive(&mut buffers, &mut runs).await else { continue };
        for (buffer, run) in buffers.iter().zip(&runs[..count]) {
            let packets = buffer[..run.len].chunks(run.stride.max(1));
            dispatcher
                .dispatch(&gateway, SocketAddr::new(run.addr.ip().to_canonical(), run.addr.port()), packets)
                .await;
        }
    }
}

/// Finds the link that a packet belongs to, which is the one whose WireGuard session accepts it.
#[derive(Default)]
struct Dispatcher {
    /// The link that last accepted a packet from each address is tried first.
    sources: HashMap<SocketAddr, Weak<Link>>,
    inbox: Inbox,
}

impl Dispatcher {
    async fn dispatch(&mut self, gateway: &Gateway, source: SocketAddr, packets: std::slice::Chunks<'_, u8>) {
        let way = Way::Udp(source);
        let mut current = self.sources.get(&source).and_then(Weak::upgrade);
        for packet in packets {
            if packet.len() > LARGEST_PACKET {
                count_drop("Oversized");
                continue;
            }
            if let Some(link) = &current {
                if link.receive(gateway, way, packet, &mut self.inbox) {
                    continue;
                }
                // What is in the inbox is this link's, and must not enter another's device.
                self.inbox.deliver(link).await;
            }
            match self.offer_to_all(gateway, source, packet) {
                Some(link) => current = Some(link),
                None => count_drop("Unauthentic"),
            }
        }
        if let Some(link) = &current {
            self.inbox.deliver(link).await;
        }
    }

    /// Has each link try the packet, and remembers the one that accepts it.
    fn offer_to_all(&mut self, gateway: &Gateway, source: SocketAddr, packet: &[u8]) -> Option<Arc<Link>> {
        for link in gateway.all_links() {
            if link.receive(gateway, Way::Udp(source), packet, &mut self.inbox) {
                if self.sources.len() >= MOST_SOURCES {
                    self.sources.clear();
                }
                self.sources.insert(source, Arc::downgrade(&link));
                return Some(link);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_has_packets_of_one_size_and_may_end_with_a_shorter_one() {
        for (sizes, length) in [
            (&[100][..], 1),
            (&[100, 100, 100], 3),
            (&[100, 100, 60, 60], 3),
            (&[100, 100, 1312, 100], 2),
            (&[1312; 64], 49),
        ] {
            assert_eq!(run_length(sizes.iter().copied()), length, "{sizes:?}");
        }
    }
}
