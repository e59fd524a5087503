//! The relationship with one peer: its spec, our credential, its health and status, and its end.

pub mod credentials;
pub mod health;
mod probe;
pub mod settings;
pub mod spec;
pub mod status;
pub mod teardown;
mod usage;
