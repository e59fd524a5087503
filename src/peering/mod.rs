//! The relationship with one peer: our credential, its health, and our namespaces there.

pub mod credentials;
pub mod health;
mod probe;
pub mod status;
pub mod teardown;
