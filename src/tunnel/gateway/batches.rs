//! Packets cross a link's TUN device in batches, since a pass through the kernel costs more than encrypting a packet.

use gotatun::packet::Packet;
use tun_rs::{AsyncDevice, GROTable, IDEAL_BATCH_SIZE, VIRTIO_NET_HDR_LEN};

use super::count_drop;
use super::link::Link;
use crate::tunnel::plan::MTU;

const LARGEST_IP_PACKET: usize = 65_535;
/// A batch with this many packets waits for no more.
const FULL: usize = IDEAL_BATCH_SIZE / 2;

/// Encrypted packets on their way from a TUN device to the other gateway.
pub(super) struct Outbox {
    pub encrypted: Vec<Packet>,
    /// Their size before encryption.
    pub plain_bytes: usize,
    /// One read brings up to 64 KiB of a TCP flow here, which tun-rs cuts into `packets` of at most the MTU.
    raw: Vec<u8>,
    packets: Vec<Vec<u8>>,
    sizes: [usize; IDEAL_BATCH_SIZE],
}

impl Default for Outbox {
    fn default() -> Self {
        Self {
            encrypted: Vec::new(),
            plain_bytes: 0,
            raw: vec![0; VIRTIO_NET_HDR_LEN + LARGEST_IP_PACKET],
            packets: vec![vec![0; MTU]; IDEAL_BATCH_SIZE],
            sizes: [0; IDEAL_BATCH_SIZE],
        }
    }
}

impl Outbox {
    /// Adds the packets of one read.
    pub async fn read(&mut self, tun: &AsyncDevice, encrypt: impl Fn(&[u8]) -> Option<Packet>) -> std::io::Result<()> {
        let count = tun.recv_multiple(&mut self.raw, &mut self.packets, &mut self.sizes, 0).await?;
        for (packet, &size) in self.packets.iter().zip(&self.sizes[..count]) {
            self.encrypted.extend(encrypt(&packet[..size]));
            self.plain_bytes += size;
        }
        Ok(())
    }

    pub fn is_full(&self) -> bool {
        self.encrypted.len() >= FULL
    }

    pub fn clear(&mut self) {
        self.encrypted.clear();
        self.plain_bytes = 0;
    }
}

/// Decrypted packets on their way into a TUN device, which takes one flow's packets in a single write.
#[derive(Default)]
pub(super) struct Inbox {
    buffers: Vec<Vec<u8>>,
    /// How many of the buffers hold a packet. The others are kept to be used again.
    filled: usize,
    /// This is tun-rs's working space for merging one flow's packets into one large packet (generic receive offload).
    table: GROTable,
}

impl Inbox {
    pub fn push(&mut self, packet: &[u8]) {
        if self.filled == self.buffers.len() {
            // tun-rs merges packets into a buffer only if its capacity covers them and twice the virtio header, which
            // precedes each packet on this device. Pages that are never written cost nothing.
            self.buffers.push(Vec::with_capacity(2 * VIRTIO_NET_HDR_LEN + LARGEST_IP_PACKET));
        }
        let buffer = &mut self.buffers[self.filled];
        buffer.resize(VIRTIO_NET_HDR_LEN, 0);
        buffer.extend_from_slice(packet);
        self.filled += 1;
    }

    pub async fn deliver(&mut self, link: &Link) {
        let filled = std::mem::take(&mut self.filled);
        if filled == 0 {
            return;
        }
        let written = link.tun.send_multiple(&mut self.table, &mut self.buffers[..filled], VIRTIO_NET_HDR_LEN).await;
        if written.is_err() {
            count_drop("Undeliverable");
        }
    }

    pub fn is_full(&self) -> bool {
        self.filled >= FULL
    }
}
