//! Home's service account tokens for foreign pods.

pub mod plan;
