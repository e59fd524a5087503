//! Which way a link's packets go. Every way is probed at full size, and UDP wins whenever it works.

use std::net::SocketAddr;
use std::time::Duration;

use super::{MOST_ENDPOINTS, MTU, Transport};

pub const PROBE_PERIOD: Duration = Duration::from_secs(1);
const LIFETIME: Duration = Duration::from_millis(3500);
/// A source that we merely heard from is forgotten when it has been of no use for this long.
const MEMORY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Udp(SocketAddr),
    Relay,
}

impl Way {
    pub fn transport(self) -> Transport {
        if self == Self::Relay { Transport::ApiServer } else { Transport::Udp }
    }
}

/// Times count from the link's start.
struct Path {
    id: u32,
    way: Way,
    advertised: bool,
    heard: Duration,
    answered: Option<Duration>,
    round_trip: Duration,
}

#[derive(Default)]
pub struct Paths {
    paths: Vec<Path>,
    last_id: u32,
}

/// Travels inside the tunnel. Its first byte is zero, which starts no IP packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    pub is_answer: bool,
    path: u32,
    sent: Duration,
}

impl Probe {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [
            &[0, u8::from(self.is_answer)][..],
            &self.path.to_be_bytes(),
            &(self.sent.as_micros() as u64).to_be_bytes(),
        ]
        .concat();
        bytes.resize(MTU, 0);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let [0, kind @ (0 | 1), rest @ ..] = bytes else { return None };
        let (path, rest) = rest.split_first_chunk().filter(|_| bytes.len() == MTU)?;
        Some(Self {
            is_answer: *kind == 1,
            path: u32::from_be_bytes(*path),
            sent: Duration::from_micros(u64::from_be_bytes(*rest.first_chunk()?)),
        })
    }

    pub fn answer(self) -> Self {
        Self { is_answer: true, ..self }
    }
}

impl Paths {
    fn entry(&mut self, way: Way, now: Duration) -> Option<&mut Path> {
        if self.paths.iter().all(|path| path.way != way)
            && (way == Way::Relay || self.paths.len() <= 3 * MOST_ENDPOINTS)
        {
            self.last_id = self.last_id.wrapping_add(1);
            self.paths.push(Path {
                id: self.last_id,
                way,
                advertised: false,
                heard: now,
                answered: None,
                round_trip: Duration::ZERO,
            });
        }
        self.paths.iter_mut().find(|path| path.way == way)
    }

    pub fn advertise(&mut self, endpoints: &[SocketAddr], now: Duration) {
        self.paths.iter_mut().for_each(|path| path.advertised = false);
        let usable = endpoints
            .iter()
            .filter(|endpoint| endpoint.is_ipv4() && crate::network::plan::is_ordinary(endpoint.ip()))
            .take(MOST_ENDPOINTS);
        for way in usable.map(|endpoint| Way::Udp(*endpoint)).chain([Way::Relay]) {
            self.entry(way, now).into_iter().for_each(|path| path.advertised = true);
        }
    }

    /// An authentic packet came this way. Behind NAT, that is how the other side's address is learnt.
    pub fn heard(&mut self, way: Way, now: Duration) {
        if let Some(path) = self.entry(way, now) {
            path.heard = now;
            // On a busy stream probes queue behind data, which proves just as much.
            if way == Way::Relay && path.answered.is_some_and(|answered| now.saturating_sub(answered) < LIFETIME) {
                path.answered = Some(now);
            }
        }
    }

    pub fn answered(&mut self, probe: Probe, now: Duration) {
        if let Some(path) = self.paths.iter_mut().find(|path| path.id == probe.path) {
            (path.answered, path.round_trip) = (Some(now), now.saturating_sub(probe.sent));
        }
    }

    pub fn probes(&mut self, now: Duration) -> Vec<(Way, Probe)> {
        self.paths.retain(|path| {
            path.advertised || now.saturating_sub(path.answered.unwrap_or_default().max(path.heard)) < MEMORY
        });
        self.paths.iter().map(|path| (path.way, Probe { is_answer: false, path: path.id, sent: now })).collect()
    }

    pub fn all(&self) -> Vec<Way> {
        self.paths.iter().map(|path| path.way).collect()
    }

    /// The way to use, and its round trip. Among equals the oldest stays, so that packets are not reordered.
    pub fn best(&self, now: Duration) -> Option<(Way, Duration)> {
        let alive = self
            .paths
            .iter()
            .filter(|path| path.answered.is_some_and(|answered| now.saturating_sub(answered) < LIFETIME));
        alive.min_by_key(|path| path.way == Way::Relay).map(|path| (path.way, path.round_trip))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn udp_is_used_while_it_answers_and_the_relay_otherwise() {
        let (direct, behind_nat) = (Way::Udp(([192, 0, 2, 1], 1).into()), Way::Udp(([192, 0, 2, 2], 2).into()));
        let mut paths = Paths::default();
        paths.advertise(&[([192, 0, 2, 1], 1).into(), ([127, 0, 0, 1], 1).into()], Duration::ZERO);
        assert_eq!(paths.all(), [direct, Way::Relay]);
        let rounds: [(&[Way], _); 5] = [
            (&[], None),
            (&[Way::Relay], Some(Way::Relay)),
            (&[Way::Relay, direct], Some(direct)),
            (&[Way::Relay, behind_nat], Some(behind_nat)),
            (&[], None),
        ];
        for (round, (working, expected)) in rounds.into_iter().enumerate() {
            let now = LIFETIME * round as u32;
            working.iter().for_each(|way| paths.heard(*way, now));
            for (_, probe) in paths.probes(now).into_iter().filter(|(way, _)| working.contains(way)) {
                paths.answered(Probe::decode(&probe.answer().encode()).unwrap(), now);
            }
            assert_eq!(paths.best(now).map(|(way, _)| way), expected, "round {round}");
        }
        assert_eq!(Probe::decode(&[0; 100]), None);
    }
}
