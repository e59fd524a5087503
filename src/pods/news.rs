//! Remembers what the peer's Events say about the foreign pods that have not run yet.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::Event;
use parking_lot::Mutex;

use super::plan::news::PodNews;
use crate::k8s::object::Key;
use crate::k8s::signal::Signal;
use crate::model::pod::foreign::ForeignPod;

#[derive(Default)]
pub struct News {
    by_foreign_uid: Mutex<HashMap<Box<str>, PodNews>>,
    /// Names the home pod of whose foreign pod there is news.
    pub changes: Signal<Key>,
}

impl News {
    pub(super) fn of(&self, pod: &ForeignPod) -> PodNews {
        self.by_foreign_uid.lock().get(pod.uid()).cloned().unwrap_or_default()
    }

    pub(super) fn note(&self, home: &Key, pod: &ForeignPod, event: &Event) {
        if pod.has_run {
            return;
        }
        let is_news = self.by_foreign_uid.lock().entry(pod.uid().into()).or_default().note(event, pod);
        if is_news {
            self.changes.emit(home);
        }
    }

    pub(super) fn forget(&self, pod: &ForeignPod) {
        self.by_foreign_uid.lock().remove(pod.uid());
    }
}
