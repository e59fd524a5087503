//! The projections and stored records that several features share. Nothing here does I/O.

pub mod lease;
pub mod usage;
