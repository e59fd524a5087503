//! The kinds that are copied to peers: how each is translated, and the stores of its objects on either side.

pub mod plan;
pub mod stores;
