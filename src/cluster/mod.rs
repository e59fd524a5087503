//! What controllers know of the two clusters. Each controller is handed only the parts that it uses.

pub mod bindings;
mod bound_pods;
pub mod connection;
mod foreign_objects;
mod home;
mod home_pods;
mod inventory;
mod peer;
mod peers;

pub use bound_pods::{BoundPods, FollowedNode};
pub use foreign_objects::ForeignObjects;
pub use home::{Home, Settings};
pub use home_pods::{HomePods, PodEntry};
pub use inventory::{PeerNodes, RUNNING_PODS};
pub use peer::{Config, EXCESS_PAUSE, Identity, Peer, PeerState};
pub use peers::{PeerView, Peers};
