//! What the health check of one peer knows and other controllers need.

use std::time::Duration;

use parking_lot::Mutex;

use crate::account::credential::Credential;

/// The health check writes these fields, and other controllers read them.
#[derive(Default)]
pub struct Connection {
    /// How long the latest probe took, unless it failed.
    pub latency: Mutex<Option<Duration>>,
    /// The credential in use. Home's tunnel gateway needs it too, to reach the peer's gateway by a port-forward.
    pub credential: Mutex<Option<Credential>>,
}
