//! Machinery for talking to API servers. Of offloading, it knows only our kinds and labels.

pub mod budget;
pub mod cache;
pub mod client;
mod collection;
mod connector;
pub mod contention;
pub mod error;
pub mod events;
pub mod feed;
pub mod fence;
pub mod fresh;
pub mod kind;
mod lean;
pub mod pace;
pub mod queue;
pub mod recent;
pub mod server;
pub mod signal;
pub mod sync;
mod transport;
pub mod troubles;

pub use cache::Cache;
pub use client::Cluster;
pub use collection::{Collection, Deletes, Updates};
pub use error::Error;
pub use kind::Kind;
pub use queue::{Again, Queue};
