//! What controllers know of the two clusters. Each controller is handed only the parts that it uses.

mod foreign_objects;
mod home;
mod peer;
mod peer_nodes;

pub use foreign_objects::ForeignObjects;
pub use home::{Home, Settings};
pub use peer::{CACHE_LIMIT, Config, EXCESS_PAUSE, Identity, Peer, PeerState};
pub use peer_nodes::{PeerNodes, RUNNING_PODS};
