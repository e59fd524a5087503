//! What an unbound pod is told, in an Event or by `spillway explain`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::api::condition::Cause;
use crate::api::reason::Reason;

/// The type of Event that a verdict makes, if any.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Notice {
    None,
    Normal,
    Warning,
}

/// What was decided about a pod or a group, and why.
#[derive(Debug, PartialEq)]
pub struct Verdict {
    pub cause: Cause,
    /// What each site has against the pod.
    pub sites: Vec<String>,
    pub notice: Notice,
}

impl Verdict {
    pub(super) fn new(cause: Cause, notice: Notice) -> Arc<Self> {
        Arc::new(Self { cause, sites: Vec::new(), notice })
    }

    /// For a wait that is routine.
    pub(super) fn pending(message: impl Into<String>) -> Arc<Self> {
        Self::new(Cause::new(Reason::Pending, message), Notice::None)
    }

    pub(super) fn no_site_fits(message: String, sites: Vec<String>) -> Arc<Self> {
        Arc::new(Self { cause: Cause::new(Reason::NoPeerFits, message), sites, notice: Notice::Warning })
    }

    /// All of it in one line, for an Event.
    pub fn in_full(&self) -> Cause {
        let sites = if self.sites.is_empty() { String::new() } else { format!(" {}.", self.sites.join("; ")) };
        Cause::new(self.cause.reason, format!("{}{sites}", self.cause.message))
    }

    pub fn explanation(&self) -> Explanation {
        Explanation {
            reason: self.cause.reason.name().to_owned(),
            message: self.cause.message.clone(),
            sites: self.sites.clone(),
        }
    }
}

/// The answer to `spillway explain`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Explanation {
    pub reason: String,
    pub message: String,
    pub sites: Vec<String>,
}
