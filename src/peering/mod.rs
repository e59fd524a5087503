//! The relationship with one peer: our credential, its health, and our namespaces there.

pub mod credentials;
pub mod health;
pub mod namespaces;
mod probe;
mod record;
mod tenancy;
mod watches;
