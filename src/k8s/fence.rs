//! The moment after which a client may no longer write.
//!
//! The leader moves the fence forward as it renews its Lease. The fence is checked at each write, so that a process
//! that was paused cannot write before its timers tell it to stop.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

/// A deadline for writes, which its clones share.
#[derive(Clone)]
pub struct Fence {
    moment: Arc<Mutex<Instant>>,
    /// A closed fence counts as passed, whatever its moment.
    closed: CancellationToken,
}

impl Fence {
    pub fn at(moment: Instant) -> Self {
        Self { moment: Arc::new(Mutex::new(moment)), closed: CancellationToken::new() }
    }

    /// A fence that moves and closes with this one, and also closes when its guard is dropped. Each session has one.
    pub fn branch(&self) -> (Self, DropGuard) {
        let closed = self.closed.child_token();
        let branch = Self { moment: self.moment.clone(), closed: closed.clone() };
        (branch, closed.drop_guard())
    }

    pub fn move_to(&self, moment: Instant) {
        *self.moment.lock() = moment;
    }

    pub fn moment(&self) -> Instant {
        *self.moment.lock()
    }

    pub fn is_passed(&self) -> bool {
        self.closed.is_cancelled() || Instant::now() >= self.moment()
    }
}
