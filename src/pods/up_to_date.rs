//! Remembers with which inputs each pod was last found up to date on the peer, so that it is not translated again.
//!
//! To *translate* a home pod is to work out its foreign pod, and the *inputs* are what that reads. A *fingerprint* is a
//! hash of them. The *template* is that of the foreign pod's ReplicaSet.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::k8s::object::Key;
use crate::model::pod::stored::fingerprint;

#[derive(Default)]
pub(super) struct UpToDate {
    /// Pods are filed by the fingerprint of their key, which is far smaller. Each value covers its pod's UID.
    pods: Mutex<HashMap<u64, Checked>>,
    resyncs: AtomicU64,
}

/// The fingerprints of the inputs with which a pod's objects on the peer needed no write.
#[derive(Clone, Copy, Default)]
pub(super) struct Checked {
    pub pod: u64,
    pub template: u64,
}

impl UpToDate {
    pub fn get(&self, key: &Key) -> Checked {
        self.pods.lock().get(&fingerprint(key)).copied().unwrap_or_default()
    }

    pub fn note_pod(&self, key: &Key, inputs: u64) {
        self.pods.lock().entry(fingerprint(key)).or_default().pod = inputs;
    }

    pub fn note_template(&self, key: &Key, inputs: u64) {
        self.pods.lock().entry(fingerprint(key)).or_default().template = inputs;
    }

    pub fn forget(&self, key: &Key) {
        self.pods.lock().remove(&fingerprint(key));
    }

    /// How many resyncs there have been. That is one of each pod's inputs, so a resync has every pod checked again.
    pub fn resyncs(&self) -> u64 {
        self.resyncs.load(Ordering::SeqCst)
    }

    pub fn count_resync(&self) {
        self.resyncs.fetch_add(1, Ordering::SeqCst);
    }
}
