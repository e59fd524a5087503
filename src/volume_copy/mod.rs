//! The helpers of `spillway volume copy`, which run in pods, and what they tell the command.
//!
//! The sender turns a volume into a tar of pieces in a fixed order, compressed with LZ4. The receiver applies them in a
//! staging folder and counts them, so that a copy can go on after an interruption. It then reads all of it back, and
//! moves it into place only if the checksum is the sender's.

#[cfg(target_os = "linux")]
mod pieces;
#[cfg(target_os = "linux")]
pub mod receive;
#[cfg(target_os = "linux")]
pub mod send;
#[cfg(target_os = "linux")]
mod staging;
#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;

use serde::{Deserialize, Serialize};

/// One line of a helper's standard error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// The receiver has this many pieces already.
    Ready {
        pieces: u64,
    },
    /// So many bytes have been read, out of a total that is zero while it is unknown.
    Progress {
        done: u64,
        total: u64,
    },
    /// The sender has left out this many sockets and device files.
    Sent {
        skipped: u64,
    },
    Verified {
        entries: u64,
        bytes: u64,
        checksum: String,
    },
    /// What the receiver had differs from the source, and was discarded.
    Mismatch,
}
