//! Every decision, as pure functions: objects and `now` in, wanted objects out.

pub mod account;
pub mod addresses;
pub mod capacity;
pub mod credential;
pub mod diagnosis;
pub mod json;
pub mod kubelet;
pub mod metadata;
pub mod names;
pub mod namespaces;
pub mod node;
pub mod object;
pub mod placement;
pub mod pods;
pub mod reflect;
pub mod resources;
pub mod selector;
pub mod shape;
pub mod sharing;
pub mod storage;
pub mod tunnel;
pub mod usage;

#[cfg(test)]
pub mod fixtures;
