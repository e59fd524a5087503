//! Machinery for talking to API servers. Of offloading, it knows only our kinds and labels.

pub mod budget;
pub mod client;
mod collection;
mod connector;
pub mod contention;
pub mod error;
pub mod events;
pub mod fence;
pub mod informer;
pub mod kind;
pub mod names;
pub mod object;
pub mod patch;
pub mod problems;
mod prune;
pub mod rate_limiter;
pub mod resources;
pub mod selector;
pub mod server;
pub mod signal;
pub mod single_flight;
pub mod store;
mod transport;
pub mod ttl_set;
pub mod workqueue;

pub use client::Cluster;
pub use collection::{Collection, Deletes, MayUpdate, Updates};
pub use error::Error;
pub use kind::Kind;
pub use store::Store;
pub use workqueue::{RequeueAfter, WorkQueue};
