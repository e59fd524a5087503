//! Synchronous callbacks, through which a change becomes keys on a queue.

use std::any::Any;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

type Callback<T> = dyn Fn(&T) + Send + Sync;

/// A source of events. It holds its callbacks weakly, so each ends with the `Handlers` that owns it.
pub struct Signal<T> {
    callbacks: Mutex<Vec<Weak<Callback<T>>>>,
}

impl<T> Default for Signal<T> {
    fn default() -> Self {
        Self { callbacks: Mutex::default() }
    }
}

impl<T> Signal<T> {
    /// Runs every callback, before it returns.
    pub fn emit(&self, event: &T) {
        // Callbacks run outside the lock, so that they may emit in turn.
        let callbacks: Vec<_> = self.callbacks.lock().iter().filter_map(Weak::upgrade).collect();
        for callback in callbacks {
            callback(event);
        }
    }
}

/// A controller's event handlers, which run until this is dropped.
/// Each gets the controller, and runs on the task that emits, so it must be brief.
#[must_use]
pub struct Handlers<C> {
    controller: Arc<C>,
    /// The callbacks are only kept alive here, so their types do not matter.
    callbacks: Vec<Box<dyn Any + Send + Sync>>,
}

impl<C: Send + Sync + 'static> Handlers<C> {
    pub fn of(controller: &Arc<C>) -> Self {
        Self { controller: controller.clone(), callbacks: Vec::new() }
    }

    /// Adds a handler for each event of this signal.
    pub fn on<T: 'static>(mut self, signal: &Signal<T>, handler: impl Fn(&C, &T) + Send + Sync + 'static) -> Self {
        let controller = self.controller.clone();
        let callback: Arc<Callback<T>> = Arc::new(move |event| handler(&controller, event));
        let mut callbacks = signal.callbacks.lock();
        callbacks.retain(|callback| callback.strong_count() > 0);
        callbacks.push(Arc::downgrade(&callback));
        self.callbacks.push(Box::new(callback));
        self
    }
}
