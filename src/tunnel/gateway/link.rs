//! One tunnel: a TUN device, a WireGuard session, and the ways to the other gateway.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gotatun::noise::{Tunn, TunnResult};
use gotatun::packet::{Packet, WgKind};
use gotatun::x25519::PublicKey;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tun_rs::{AsyncDevice, DeviceBuilder, GROTable, IDEAL_BATCH_SIZE, VIRTIO_NET_HDR_LEN};

use super::Gateway;
use crate::telemetry::metrics::METRICS;
use crate::tunnel::plan::paths::{PROBE_PERIOD, Paths, Probe, Way};
use crate::tunnel::plan::{Greeting, Layout, LinkReport, MTU, device, frames};

const TICK: Duration = Duration::from_millis(250);
const LARGEST_READ: usize = VIRTIO_NET_HDR_LEN + 65_535;

pub(super) struct Link {
    pub device: String,
    tun: AsyncDevice,
    started: Instant,
    session: Mutex<Option<([u8; 32], Tunn)>>,
    paths: Mutex<Paths>,
    pub relay: Mutex<Option<mpsc::Sender<Vec<u8>>>>,
    /// The layout, and at home the namespaces that the peer may reach.
    pub terms: Mutex<Option<(Layout, Vec<String>)>>,
    pub trouble: Mutex<Option<String>>,
    /// Packets can only be forwarded once the kernel has the link's routes.
    pub is_routed: std::sync::atomic::AtomicBool,
    sent: AtomicU64,
    received: AtomicU64,
}

pub(super) fn count_drop(reason: &'static str) {
    METRICS.tunnel_dropped.with_label_values(&[reason]).inc();
}

fn explain_refusal(error: std::io::Error) -> std::io::Error {
    let cause =
        "runc 1.2.0 to 1.2.3, and crun from May 2022 to January 2025, refuse that to a pod; upgrade the node's runtime";
    if error.kind() == std::io::ErrorKind::PermissionDenied {
        std::io::Error::other(format!("cannot open /dev/net/tun: {error}. {cause}"))
    } else {
        error
    }
}

/// Decrypted packets on their way into a TUN device, which takes one flow's packets in a single write.
#[derive(Default)]
pub(super) struct Inbox {
    buffers: Vec<Vec<u8>>,
    filled: usize,
    table: GROTable,
}

impl Inbox {
    fn push(&mut self, packet: &[u8]) {
        if self.filled == self.buffers.len() {
            // Room for the packets that are merged into it. Pages that are never written cost nothing.
            self.buffers.push(Vec::with_capacity(2 * VIRTIO_NET_HDR_LEN + 65_535));
        }
        let buffer = &mut self.buffers[self.filled];
        buffer.resize(VIRTIO_NET_HDR_LEN, 0);
        buffer.extend_from_slice(packet);
        self.filled += 1;
    }

    pub async fn deliver(&mut self, link: &Link) {
        let filled = std::mem::take(&mut self.filled);
        if filled > 0
            && link.tun.send_multiple(&mut self.table, &mut self.buffers[..filled], VIRTIO_NET_HDR_LEN).await.is_err()
        {
            count_drop("Undeliverable");
        }
    }

    pub fn is_full(&self) -> bool {
        self.filled >= IDEAL_BATCH_SIZE / 2
    }
}

impl Link {
    pub fn open(name: &str) -> std::io::Result<Arc<Self>> {
        let device = device("spt", name);
        Ok(Arc::new(Self {
            tun: DeviceBuilder::new().name(&device).offload(true).build_async().map_err(explain_refusal)?,
            device,
            started: Instant::now(),
            session: Mutex::default(),
            paths: Mutex::default(),
            relay: Mutex::default(),
            terms: Mutex::default(),
            trouble: Mutex::default(),
            is_routed: false.into(),
            sent: AtomicU64::default(),
            received: AtomicU64::default(),
        }))
    }

    /// A gateway that we already know keeps its session, so a new port-forward interrupts nothing.
    pub fn meet(&self, gateway: &Gateway, other: &Greeting) {
        let (mut session, mut paths) = (self.session.lock(), self.paths.lock());
        if session.as_ref().is_none_or(|(key, _)| *key != other.key) {
            *session = Some((
                other.key,
                Tunn::new(
                    gateway.key.clone(),
                    PublicKey::from(other.key),
                    None,
                    None,
                    gateway.indices.clone(),
                    gateway.limiter.clone(),
                ),
            ));
            *paths = Paths::default();
        }
        paths.advertise(&other.endpoints, self.started.elapsed());
    }

    pub fn forget(&self) {
        (*self.session.lock(), *self.terms.lock()) = (None, None);
        *self.paths.lock() = Paths::default();
    }

    pub fn report(&self) -> LinkReport {
        let best = self.paths.lock().best(self.started.elapsed()).filter(|_| self.is_routed.load(Relaxed));
        LinkReport {
            transport: best.map(|(way, _)| way.transport()),
            trouble: self.trouble.lock().clone(),
            round_trip_ms: best.map(|(_, round_trip)| round_trip.as_secs_f64() * 1000.0),
            handshake_age_seconds: self
                .session
                .lock()
                .as_ref()
                .and_then(|(_, tunn)| tunn.time_since_last_handshake())
                .map(|age| age.as_secs()),
            sent_bytes: self.sent.load(Relaxed),
            received_bytes: self.received.load(Relaxed),
        }
    }

    pub async fn run(&self, gateway: &Gateway) {
        tokio::join!(self.forward(gateway), self.keep_alive(gateway));
    }

    /// One read brings up to 64 KiB of a TCP flow, which leaves again in one write.
    async fn forward(&self, gateway: &Gateway) {
        let (mut raw, mut packets, mut sizes) =
            (vec![0; LARGEST_READ], vec![vec![0; MTU]; IDEAL_BATCH_SIZE], [0; IDEAL_BATCH_SIZE]);
        let mut sealed = Vec::new();
        loop {
            let Ok(count) = self.tun.recv_multiple(&mut raw, &mut packets, &mut sizes, 0).await else {
                count_drop("Unreadable");
                tokio::time::sleep(Duration::from_millis(1)).await;
                continue;
            };
            let Some((way, _)) = self.paths.lock().best(self.started.elapsed()) else {
                count_drop("NoPath");
                continue;
            };
            sealed.extend(packets.iter().zip(&sizes[..count]).filter_map(|(packet, size)| self.seal(&packet[..*size])));
            self.sent.fetch_add(sizes[..count].iter().sum::<usize>() as u64, Relaxed);
            match way {
                Way::Udp(address) => gateway.socket.send(address, &sealed).await,
                Way::Relay => {
                    let relay = self.relay.lock().clone();
                    if let Some(relay) = relay {
                        // Waiting here makes the senders slow down, where dropping would make them resend.
                        tokio::time::timeout(PROBE_PERIOD, relay.send(framed(&sealed))).await.ok();
                    }
                }
            }
            sealed.clear();
        }
    }

    fn seal(&self, plain: &[u8]) -> Option<Packet> {
        let sealed = self.session.lock().as_mut()?.1.encapsulate_with_session(Packet::from_bytes(plain.into()));
        sealed.ok().map(Packet::into_bytes)
    }

    /// For probes and handshakes, which must never wait.
    fn post(&self, gateway: &Gateway, way: Way, packet: Packet) {
        match way {
            Way::Udp(address) => gateway.socket.try_send(address, &packet),
            Way::Relay => drop(self.relay.lock().as_ref().map(|relay| relay.try_send(framed(&[packet])))),
        }
    }

    /// Nobody knows yet which way works, so a handshake takes them all.
    fn broadcast(&self, gateway: &Gateway, message: WgKind) {
        let (packet, ways) = (Packet::from(message), self.paths.lock().all());
        ways.into_iter().for_each(|way| self.post(gateway, way, Packet::from_bytes(packet[..].into())));
    }

    async fn keep_alive(&self, gateway: &Gateway) {
        let (mut ticks, mut last_round) = (tokio::time::interval(TICK), Instant::now());
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            gateway.limiter.try_reset_count();
            let is_down = self.paths.lock().best(self.started.elapsed()).is_none();
            let is_due = last_round.elapsed() >= PROBE_PERIOD;
            let message = self.session.lock().as_mut().and_then(|(_, tunn)| {
                let timed = tunn.update_timers().ok().flatten();
                // Only home starts a first handshake, so that two do not cancel each other.
                let starts = gateway.options.account.is_none() && !tunn.has_active_session();
                timed.or_else(|| starts.then(|| tunn.format_handshake_initiation(is_due)).flatten().map(WgKind::from))
            });
            message.into_iter().for_each(|message| self.broadcast(gateway, message));
            if is_due || is_down {
                last_round = if is_due { Instant::now() } else { last_round };
                let probes = self.paths.lock().probes(self.started.elapsed());
                probes
                    .into_iter()
                    .filter_map(|(way, probe)| Some((way, self.seal(&probe.encode())?)))
                    .for_each(|(way, packet)| self.post(gateway, way, packet));
            }
        }
    }

    /// Tells whether the packet was this link's.
    pub fn receive(&self, gateway: &Gateway, way: Way, bytes: &[u8], inbox: &mut Inbox) -> bool {
        let source = if let Way::Udp(address) = way { address } else { ([127, 0, 0, 1], 0).into() };
        let outcome = match gateway.limiter.verify_packet(source, Packet::from_bytes(bytes.into())) {
            Ok(message) => self.session.lock().as_mut().map(|(_, tunn)| tunn.handle_incoming_packet(message)),
            Err(TunnResult::WriteToNetwork(cookie)) => {
                self.post(gateway, way, cookie.into());
                return true;
            }
            Err(_) => None,
        };
        let now = self.started.elapsed();
        match outcome {
            None | Some(TunnResult::Err(_)) => return false,
            Some(TunnResult::Done) => return true,
            Some(TunnResult::WriteToNetwork(answer)) => {
                self.paths.lock().heard(way, now);
                self.broadcast(gateway, answer);
            }
            Some(TunnResult::WriteToTunnel(plain)) => {
                self.paths.lock().heard(way, now);
                self.take_in(gateway, way, &plain, inbox);
            }
        }
        true
    }

    fn take_in(&self, gateway: &Gateway, way: Way, plain: &[u8], inbox: &mut Inbox) {
        match (plain.first().map(|first| first >> 4), Probe::decode(plain)) {
            (None, _) => {}
            (Some(4), _) if plain.len() <= MTU => {
                self.received.fetch_add(plain.len() as u64, Relaxed);
                inbox.push(plain);
            }
            (_, Some(probe)) if probe.is_answer => self.paths.lock().answered(probe, self.started.elapsed()),
            // An end that cannot forward yet does not answer, so a probe speaks for both.
            (_, Some(probe)) => self
                .seal(&probe.answer().encode())
                .filter(|_| self.is_routed.load(Relaxed))
                .into_iter()
                .for_each(|answer| self.post(gateway, way, answer)),
            _ => count_drop("Malformed"),
        }
    }
}

fn framed(packets: &[Packet]) -> Vec<u8> {
    let mut stream = Vec::with_capacity(packets.iter().map(|packet| packet.len() + 2).sum());
    packets.iter().for_each(|packet| frames::put(&mut stream, packet));
    stream
}
