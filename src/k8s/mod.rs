//! Machinery for talking to API servers. It imports nothing from the rest of Spillway.

pub mod api;
pub mod budget;
mod call;
pub mod client;
mod connector;
pub mod contention;
pub mod error;
pub mod events;
pub mod fence;
pub mod finalizer;
pub mod informer;
pub mod metrics;
pub mod names;
pub mod object;
pub mod outline;
pub mod patch;
pub mod problems;
mod quantity;
pub mod rate_limiter;
pub mod raw;
pub mod resources;
pub mod selector;
pub mod server;
pub mod signal;
pub mod single_flight;
pub mod store;
mod transport;
pub mod ttl_set;
pub mod websocket;
pub mod workqueue;

pub use api::Api;
pub use client::{Cluster, Side};
pub use error::{Error, Failure, NotFoundExt};
pub use signal::Handlers;
pub use store::Store;
pub use workqueue::{RequeueAfter, WorkQueue};
