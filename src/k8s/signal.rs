//! Synchronous callbacks, through which a change becomes keys on a queue.

use std::any::Any;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

type Callback<T> = dyn Fn(&T) + Send + Sync;

pub struct Signal<T> {
    callbacks: Mutex<Vec<Weak<Callback<T>>>>,
}

/// The callback runs until this is dropped.
#[must_use]
pub struct Subscription {
    _callback: Box<dyn Any + Send + Sync>,
}

impl<T> Default for Signal<T> {
    fn default() -> Self {
        Self { callbacks: Mutex::default() }
    }
}

impl<T: 'static> Signal<T> {
    pub fn subscribe(&self, callback: impl Fn(&T) + Send + Sync + 'static) -> Subscription {
        let callback: Arc<Callback<T>> = Arc::new(callback);
        let mut callbacks = self.callbacks.lock();
        callbacks.retain(|callback| callback.strong_count() > 0);
        callbacks.push(Arc::downgrade(&callback));
        Subscription { _callback: Box::new(callback) }
    }

    pub fn emit(&self, event: &T) {
        // Callbacks run outside the lock, so that they may emit in turn.
        let callbacks: Vec<_> = self.callbacks.lock().iter().filter_map(Weak::upgrade).collect();
        callbacks.iter().for_each(|callback| callback(event));
    }
}
