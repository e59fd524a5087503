//! Remembers what sites have refused, so that they are not asked again until time has passed or room has come free.
//!
//! A refusal holds for one workload on one virtual node. It is kept only in memory, so a new leader asks again.
//! A pod's *workload* is its group, or else its controller, or else the pod itself.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};

use crate::k8s::resources::Resources;
use crate::model::pod::info::PodInfo;

/// How long the first refusal stands. Each further one in a row stands twice as long.
const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(5);
/// When room comes free on the node, the pause is divided by this. It does not end at once, since a peer can lie about
/// its room.
const SHORTENING: i32 = 10;
/// How long a site is avoided that took a pod and then did not run it.
const AVOIDANCE: SignedDuration = SignedDuration::from_mins(10);
/// A refusal that ended this long ago no longer lengthens the next.
const MEMORY: SignedDuration = SignedDuration::from_mins(10);

/// What stands for home where a virtual node's name is expected.
pub const HOME_NODE: &str = "home";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Refusals(BTreeMap<Subject, Refusal>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    namespace: String,
    workload: Box<str>,
    node: Box<str>,
}

impl Subject {
    pub fn new(pod: &PodInfo, node: &str) -> Self {
        Self { namespace: pod.key.namespace.clone(), workload: pod.workload().into(), node: node.into() }
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Refusal {
    words: String,
    at: Timestamp,
    pause: SignedDuration,
    until: Timestamp,
    /// The least that has been free on the node since the refusal, of the resources that were lacking.
    least_free: Resources,
    /// How many of the workload's pods may be reserved there at once. It grows with each pod that the peer accepts, so
    /// that a thousand pods do not all ask for the one place that a quota has left.
    window: usize,
}

impl Refusals {
    /// The reason that the site gave, while its refusal of this pod's workload lasts.
    pub fn standing(&self, pod: &PodInfo, node: &str, now: Timestamp) -> Option<&str> {
        if self.0.is_empty() {
            return None;
        }
        self.0.get(&Subject::new(pod, node)).filter(|refusal| now < refusal.until).map(|refusal| &*refusal.words)
    }

    /// Whether any site has lately refused this pod's workload.
    pub fn concern(&self, pod: &PodInfo) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let first = Subject::new(pod, "");
        let next = self.0.range(&first..).next();
        next.is_some_and(|(next, _)| next.namespace == first.namespace && next.workload == first.workload)
    }

    /// `free` is what the node has free of the resources whose lack is the cause. It is empty for any other cause.
    pub fn note(&mut self, subject: Subject, words: String, free: Resources, now: Timestamp) {
        let pause = match self.0.get(&subject) {
            // Pods of one workload that were reserved together are refused together.
            Some(earlier) if now < earlier.until => return,
            Some(earlier) => (earlier.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE),
            None => FIRST_PAUSE,
        };
        self.0.insert(subject, Refusal { words, at: now, pause, until: now + pause, least_free: free, window: 1 });
    }

    /// Keeps the workload off a node for `AVOIDANCE`. This is for a site that cannot be asked in advance: home, or a
    /// peer for a pod that is not reserved.
    pub fn avoid(&mut self, subject: Subject, words: &str, now: Timestamp) {
        let refusal = Refusal {
            words: words.to_owned(),
            at: now,
            pause: AVOIDANCE,
            until: now + AVOIDANCE,
            least_free: Resources::default(),
            window: 1,
        };
        self.0.insert(subject, refusal);
    }

    pub fn note_acceptance(&mut self, subject: &Subject) {
        if let Some(refusal) = self.0.get_mut(subject) {
            refusal.window += 1;
            refusal.pause = SignedDuration::ZERO;
        }
    }

    /// How many reservations the workload may have on the node at once, if it was refused there lately.
    pub fn window(&self, subject: &Subject) -> Option<usize> {
        self.0.get(subject).map(|refusal| refusal.window)
    }

    /// Forgets old refusals, and shortens those whose node has gained room.
    pub fn review(&mut self, now: Timestamp, mut free_on: impl FnMut(&str) -> Resources) {
        self.0.retain(|_, refusal| now < refusal.until + MEMORY);
        for (subject, refusal) in self.0.iter_mut().filter(|(_, refusal)| now < refusal.until) {
            let free = free_on(&subject.node);
            for (name, least) in refusal.least_free.clone().iter() {
                if free.get(name) > least {
                    refusal.until = refusal.at + refusal.pause / SHORTENING;
                } else {
                    refusal.least_free.set(name, free.get(name));
                }
            }
        }
    }

    /// When the next standing refusal ends.
    pub fn next_end(&self, now: Timestamp) -> Option<Timestamp> {
        self.0.values().map(|refusal| refusal.until).filter(|until| *until > now).min()
    }
}
