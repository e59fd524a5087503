//! The moment after which a client may no longer write.
//!
//! It is checked at each call, so that a process that was paused cannot write before its timers tell it to stop.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

#[derive(Clone)]
pub struct Fence(Arc<Mutex<Instant>>);

impl Fence {
    pub fn at(moment: Instant) -> Self {
        Self(Arc::new(Mutex::new(moment)))
    }

    pub fn move_to(&self, moment: Instant) {
        *self.0.lock() = moment;
    }

    pub fn moment(&self) -> Instant {
        *self.0.lock()
    }

    pub fn is_passed(&self) -> bool {
        Instant::now() >= self.moment()
    }
}
