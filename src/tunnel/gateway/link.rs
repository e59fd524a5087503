//! One link: a TUN device, a WireGuard session, and the ways to the other gateway.
//!
//! A *link* is the tunnel between home and one peer. A *way* is a UDP address of the other gateway, or the *relay*: a
//! port-forward through the peer's API server. Over the relay the gateways exchange *greetings*, which carry the
//! sender's public key and its *endpoints*, the UDP addresses at which it may be reached.
//!
//! A *probe* is a full-size packet, not IP, that travels inside the tunnel and that the other gateway sends back. A
//! *path* is a way with the results of its probes. The *best* one is one that works, over UDP if possible.
//!
//! Each cluster has two gateway pods. The *active* one carries the traffic, and the *standby* waits to take over.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use futures::FutureExt;
use gotatun::noise::{Tunn, TunnResult};
use gotatun::packet::{Packet, WgKind};
use gotatun::x25519::PublicKey;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tun_rs::{AsyncDevice, DeviceBuilder};

use super::batches::{Inbox, Outbox};
use super::{Gateway, count_drop};
use crate::model::network::layout::Layout;
use crate::tunnel::plan::paths::{OutgoingProbe, PROBE_PERIOD, Paths, Probe, Way};
use crate::tunnel::plan::{Greeting, LinkReport, MTU, device, frames};

/// How often WireGuard's timers are looked at, and how often a link that is down is probed.
const TICK: Duration = Duration::from_millis(250);
/// Each greeting makes us send to addresses that the other end chose, so a flood of greetings is held to this pace.
const SEND_SPACING: Duration = Duration::from_millis(25);

/// What is to be routed over a link.
#[derive(Clone)]
pub(super) struct Settings {
    /// The addresses under which each cluster's pods show in the other.
    pub layout: Layout,
    /// At home, the namespaces whose pods the peer may reach.
    pub namespaces: Vec<String>,
}

/// The WireGuard session with the other gateway, which lasts until that gateway restarts.
struct Session {
    /// The other gateway's public key, which is new each time that it starts.
    other_key: [u8; 32],
    other_active_since: Option<jiff::Timestamp>,
    wireguard: Tunn,
}

/// This gateway's part of the tunnel to one other gateway.
pub(super) struct Link {
    /// The name of the TUN device.
    pub device: String,
    pub tun: AsyncDevice,
    started: Instant,
    session: Mutex<Option<Session>>,
    /// Notified when a handshake or a first probe is due at once, since traffic waits for both.
    session_changed: Notify,
    /// The known ways, and which of them have answered a probe lately.
    paths: Mutex<Paths>,
    /// The queue of the port-forward over which the other gateway last greeted us.
    pub relay: Mutex<Option<mpsc::Sender<Vec<u8>>>>,
    /// A peer's link has no settings until home has greeted it.
    pub settings: Mutex<Option<Settings>>,
    /// At home, why the last port-forward ended, until a new one works.
    pub trouble: Mutex<Option<String>>,
    /// Whether the kernel has the link's routes, without which no packet can be forwarded.
    pub is_routed: AtomicBool,
    sent_bytes: AtomicU64,
    received_bytes: AtomicU64,
}

/// Adds the likely cause to a refusal to open a TUN device.
fn explain_refusal(error: std::io::Error) -> std::io::Error {
    let cause =
        "runc 1.2.0 to 1.2.3, and crun from May 2022 to January 2025, refuse that to a pod; upgrade the node's runtime";
    if error.kind() == std::io::ErrorKind::PermissionDenied {
        std::io::Error::other(format!("cannot open /dev/net/tun: {error}. {cause}"))
    } else {
        error
    }
}

impl Link {
    pub fn open(name: &str) -> std::io::Result<Arc<Self>> {
        // The device is named "spt" and a digest of `name`. `offload` is the kernel's segmentation offload.
        let device = device("spt", name);
        Ok(Arc::new(Self {
            tun: DeviceBuilder::new().name(&device).offload(true).build_async().map_err(explain_refusal)?,
            device,
            started: Instant::now(),
            session: Mutex::default(),
            session_changed: Notify::new(),
            paths: Mutex::default(),
            relay: Mutex::default(),
            settings: Mutex::default(),
            trouble: Mutex::default(),
            is_routed: false.into(),
            sent_bytes: AtomicU64::default(),
            received_bytes: AtomicU64::default(),
        }))
    }

    /// The time since the link's start, which is the clock of `Paths`.
    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Whether the greeting is from a gateway that was active before the one that we talk to. Such a one was cut off from
    /// its API server, and has yet to learn that it is replaced. Clocks may be wrong, so a link that is down takes any.
    pub fn is_from_replaced_gateway(&self, greeting: &Greeting) -> bool {
        let is_earlier =
            |session: &Session| session.other_key != greeting.key && greeting.active_since < session.other_active_since;
        let is_earlier = self.session.lock().as_ref().is_some_and(is_earlier);
        let is_replaced = is_earlier && self.is_up();
        if is_replaced {
            count_drop("GatewayReplaced");
        }
        is_replaced
    }

    /// Takes the key and the endpoints from the other gateway's greeting. A gateway that we already know keeps its
    /// session, so a new port-forward interrupts nothing.
    pub fn meet(&self, gateway: &Gateway, other: &Greeting) {
        let mut session = self.session.lock();
        let mut paths = self.paths.lock();
        if session.as_ref().is_none_or(|session| session.other_key != other.key) {
            // There is no preshared key, and no persistent keepalive. All links share `indices`, which keeps the numbers
            // of their sessions apart, and `limiter`, which limits the rate of handshakes.
            let wireguard = Tunn::new(
                gateway.key.clone(),
                PublicKey::from(other.key),
                None,
                None,
                gateway.indices.clone(),
                gateway.limiter.clone(),
            );
            *session = Some(Session { other_key: other.key, other_active_since: other.active_since, wireguard });
            *paths = Paths::default();
        }
        paths.advertise(&other.endpoints, self.now());
        self.session_changed.notify_one();
    }

    /// Forgets the other gateway, the ways to it, and the link's settings.
    pub fn forget(&self) {
        self.end_session();
        *self.settings.lock() = None;
    }

    /// Ends the session. The settings stay, and so do the routes.
    pub fn end_session(&self) {
        *self.session.lock() = None;
        *self.paths.lock() = Paths::default();
    }

    pub fn is_up(&self) -> bool {
        self.paths.lock().best(self.now()).is_some()
    }

    pub fn report(&self) -> LinkReport {
        let best = if self.is_routed.load(Relaxed) { self.paths.lock().best(self.now()) } else { None };
        let handshake_age =
            self.session.lock().as_ref().and_then(|session| session.wireguard.time_since_last_handshake());
        LinkReport {
            transport: best.map(|path| path.way.transport()),
            trouble: self.trouble.lock().clone(),
            round_trip_ms: best.map(|path| path.round_trip.as_secs_f64() * 1000.0),
            handshake_age_seconds: handshake_age.map(|age| age.as_secs()),
            sent_bytes: self.sent_bytes.load(Relaxed),
            received_bytes: self.received_bytes.load(Relaxed),
        }
    }

    pub async fn run(&self, gateway: &Gateway) {
        tokio::join!(self.forward(gateway), self.keep_alive(gateway));
    }

    /// Sends all that the kernel routes into the TUN device to the other gateway. What is already waiting in the device
    /// leaves together, which spares small packets a pass through the kernel each.
    async fn forward(&self, gateway: &Gateway) {
        let mut outbox = Outbox::default();
        loop {
            self.read_into(&mut outbox).await;
            while !outbox.is_full() && self.read_into(&mut outbox).now_or_never().is_some() {}
            let best = self.paths.lock().best(self.now());
            match best {
                Some(path) => {
                    self.sent_bytes.fetch_add(outbox.plain_bytes as u64, Relaxed);
                    self.send(gateway, path.way, &outbox.encrypted).await;
                }
                None => count_drop("NoPath"),
            }
            outbox.clear();
        }
    }

    /// Reads from the TUN device once, and encrypts what came. Nothing is lost if this is cancelled.
    async fn read_into(&self, outbox: &mut Outbox) {
        if outbox.read(&self.tun, |packet| self.encrypt(packet)).await.is_err() {
            count_drop("Unreadable");
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Returns `None` while no handshake has succeeded.
    fn encrypt(&self, plain: &[u8]) -> Option<Packet> {
        let encrypted =
            self.session.lock().as_mut()?.wireguard.encapsulate_with_session(Packet::from_bytes(plain.into()));
        encrypted.ok().map(Packet::into_bytes)
    }

    async fn send(&self, gateway: &Gateway, way: Way, packets: &[Packet]) {
        match way {
            Way::Udp(address) => gateway.socket.send(address, packets).await,
            Way::Relay => {
                let Some(relay) = self.relay.lock().clone() else { return };
                // Waiting here makes the senders slow down, where dropping would make them resend.
                tokio::time::timeout(PROBE_PERIOD, relay.send(frames::packets(packets))).await.ok();
            }
        }
    }

    /// Sends a probe or a handshake, which is dropped if it would have to wait.
    fn try_send(&self, gateway: &Gateway, way: Way, packet: &[u8]) {
        match way {
            Way::Udp(address) => gateway.socket.try_send(address, packet),
            Way::Relay => {
                if let Some(relay) = self.relay.lock().as_ref() {
                    relay.try_send(frames::packets(&[packet])).ok();
                }
            }
        }
    }

    /// Sends a handshake on every way, since nobody knows yet which one works.
    fn broadcast(&self, gateway: &Gateway, message: WgKind) {
        let packet = Packet::from(message);
        let ways = self.paths.lock().all();
        for way in ways {
            self.try_send(gateway, way, &packet);
        }
    }

    /// Runs WireGuard's timers, and probes every way.
    async fn keep_alive(&self, gateway: &Gateway) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut period_start = Instant::now();
        loop {
            tokio::select! {
                _ = ticks.tick() => {}
                () = self.session_changed.notified() => {}
            }
            gateway.limiter.try_reset_count();
            let is_down = !self.is_up();
            let is_new_period = period_start.elapsed() >= PROBE_PERIOD;
            if let Some(message) = self.due_message(gateway, is_new_period) {
                self.broadcast(gateway, message);
            }
            if is_new_period {
                period_start = Instant::now();
            }
            if is_new_period || is_down {
                self.send_probes(gateway);
            }
            tokio::time::sleep(SEND_SPACING).await;
        }
    }

    /// The message that WireGuard's timers ask for, or else a first handshake. `resend` repeats one that is under way.
    fn due_message(&self, gateway: &Gateway, resend: bool) -> Option<WgKind> {
        let mut session = self.session.lock();
        let wireguard = &mut session.as_mut()?.wireguard;
        if let Ok(Some(message)) = wireguard.update_timers() {
            return Some(message);
        }
        // Only home starts a first handshake, since two that cross would cancel each other.
        if gateway.is_at_home() && !wireguard.has_active_session() {
            return wireguard.format_handshake_initiation(resend).map(WgKind::from);
        }
        None
    }

    fn send_probes(&self, gateway: &Gateway) {
        let probes = self.paths.lock().probes(self.now());
        for OutgoingProbe { way, probe } in probes {
            if let Some(packet) = self.encrypt(&probe.encode()) {
                self.try_send(gateway, way, &packet);
            }
        }
    }

    /// Acts on a WireGuard message that came this way, and tells whether the message was this link's.
    /// A packet that the message carries goes into the inbox.
    pub fn receive(&self, gateway: &Gateway, way: Way, bytes: &[u8], inbox: &mut Inbox) -> bool {
        let source = match way {
            Way::Udp(address) => address,
            // The limiter needs a sender's address, and the relay has none, so this one stands in.
            Way::Relay => SocketAddr::from((Ipv4Addr::LOCALHOST, 0)),
        };
        let message = match gateway.limiter.verify_packet(source, Packet::from_bytes(bytes.into())) {
            Ok(message) => message,
            // Under load, WireGuard has the sender of a handshake prove its address first.
            Err(TunnResult::WriteToNetwork(cookie)) => {
                self.try_send(gateway, way, &Packet::from(cookie));
                return true;
            }
            Err(_) => return false,
        };
        let outcome = self.session.lock().as_mut().map(|session| session.wireguard.handle_incoming_packet(message));
        let now = self.now();
        match outcome {
            None | Some(TunnResult::Err(_)) => return false,
            Some(TunnResult::Done) => {}
            Some(TunnResult::WriteToNetwork(answer)) => {
                self.paths.lock().heard(way, now);
                self.broadcast(gateway, answer);
                self.session_changed.notify_one();
            }
            Some(TunnResult::WriteToTunnel(plain)) => {
                self.paths.lock().heard(way, now);
                self.receive_decrypted(gateway, way, &plain, inbox);
            }
        }
        true
    }

    fn receive_decrypted(&self, gateway: &Gateway, way: Way, plain: &[u8], inbox: &mut Inbox) {
        // An empty packet is WireGuard's keepalive.
        let Some(first_byte) = plain.first() else { return };
        let ip_version = first_byte >> 4;
        if ip_version == 4 && plain.len() <= MTU {
            self.received_bytes.fetch_add(plain.len() as u64, Relaxed);
            inbox.push(plain);
        } else if let Some(probe) = Probe::decode(plain) {
            self.receive_probe(gateway, way, probe);
        } else {
            count_drop("Malformed");
        }
    }

    fn receive_probe(&self, gateway: &Gateway, way: Way, probe: Probe) {
        if probe.is_answer {
            self.paths.lock().answered(probe, self.now());
            return;
        }
        // A gateway that cannot forward, or is not active, does not answer, so an answer shows that both gateways work.
        if let Some(answer) = self.encrypt(&probe.answer().encode())
            && self.is_routed.load(Relaxed)
            && *gateway.is_active.borrow()
        {
            self.try_send(gateway, way, &answer);
        }
    }
}
