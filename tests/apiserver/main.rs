//! Black-box tests of the operator against real control planes with no kubelets. `make apiserver` sets those up.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "all of this crate is tests")]
#![allow(clippy::needless_pass_by_value, reason = "tests pass literals")]
#![allow(clippy::float_cmp, reason = "metrics give whole counts as floats")]

#[allow(dead_code, unused_imports, unused_macros, reason = "shared with the cluster tests, which use all of it")]
#[path = "../cluster/harness/mod.rs"]
mod harness;

mod account;
mod bad_input;
mod chart;
mod cli;
mod further_kinds;
mod guests;
mod images;
mod kubeconfigs;
mod lender;
mod live_spec;
mod monitoring;
mod neighbours;
mod nodes;
mod platforms;
mod pods;
mod reflection;
mod resize;
mod scheduling;
mod silence;
mod storage;
mod ties;
mod trust;
