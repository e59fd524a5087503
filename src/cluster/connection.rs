//! What the health check of one peer knows and other controllers need.

use std::time::Duration;

use parking_lot::Mutex;

use crate::account::credential::Credential;

/// What the health check knows and others need.
#[derive(Default)]
pub struct Connection {
    /// How long the latest probe took, unless it failed.
    pub latency: Mutex<Option<Duration>>,
    /// The credential in use, which home's gateway needs too.
    pub credential: Mutex<Option<Credential>>,
}
