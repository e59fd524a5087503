//! What one peer has made of each reserved pod. The peer's session writes this, and placement reads it.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::k8s::object::Key;
use crate::k8s::signal::Signal;
use crate::model::pod::reservation::Answer;

/// All of this is found again from the peer's objects after a restart.
#[derive(Default)]
pub struct Answers {
    by_pod: Mutex<HashMap<Key, Answer>>,
    pub changes: Signal<()>,
}

impl Answers {
    /// The answers by the keys of the home pods.
    pub fn all(&self) -> HashMap<Key, Answer> {
        self.by_pod.lock().clone()
    }

    /// Stores a pod's answer. It keeps the earlier `since` while the reservation and the progress are the same.
    pub fn set(&self, pod: &Key, mut answer: Answer) {
        let mut by_pod = self.by_pod.lock();
        if let Some(earlier) = by_pod.get(pod) {
            if earlier.reservation == answer.reservation && earlier.progress == answer.progress {
                answer.since = earlier.since;
            }
            if *earlier == answer {
                return;
            }
        }
        by_pod.insert(pod.clone(), answer);
        drop(by_pod);
        self.changes.emit(&());
    }

    pub fn remove(&self, pod: &Key) {
        let removed = self.by_pod.lock().remove(pod);
        if removed.is_some() {
            self.changes.emit(&());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::fixtures::at;
    use crate::k8s::Handlers;
    use crate::model::pod::reservation::{Outlook, Progress};

    #[test]
    fn an_answer_is_as_old_as_its_progress_and_only_a_change_is_announced() {
        let answers = Answers::default();
        let key = Key::new("shop", "web");
        let announced = Arc::new(Mutex::new(0));
        let _handlers = Handlers::of(&announced).on(&answers.changes, |announced, ()| *announced.lock() += 1);
        for (now, id, progress, message, since, changes) in [
            (1, "a", Progress::NoRoom, "full", 1, 1),
            (2, "a", Progress::NoRoom, "full", 1, 1),
            (3, "a", Progress::NoRoom, "still full", 1, 2),
            (4, "b", Progress::NoRoom, "still full", 4, 3),
            (5, "b", Progress::Held, "", 5, 4),
        ] {
            let message = message.to_owned();
            answers.set(
                &key,
                Answer { reservation: id.into(), progress, message, since: at(now), outlook: Outlook::Unknown },
            );
            assert_eq!((answers.all()[&key].since, *announced.lock()), (at(since), changes), "at {now}");
        }
        answers.remove(&key);
        answers.remove(&key);
        assert_eq!((answers.all().len(), *announced.lock()), (0, 5));
    }
}
