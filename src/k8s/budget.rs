//! Bounds the memory that one server can make us spend on caches.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

pub struct Budget {
    limit: usize,
    spent: AtomicUsize,
    exceeded: AtomicBool,
}

/// Paid back when dropped.
pub struct Charge(Arc<Budget>, usize);

pub struct Exceeded;

impl Budget {
    pub fn of(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, spent: AtomicUsize::new(0), exceeded: AtomicBool::new(false) })
    }

    pub(super) fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge, Exceeded> {
        let (spent, charge) = (self.spent.fetch_add(bytes, Relaxed) + bytes, Charge(self.clone(), bytes));
        self.exceeded.fetch_or(spent > self.limit, Relaxed);
        if spent > self.limit { Err(Exceeded) } else { Ok(charge) }
    }

    /// Once true, the caches lack something, and must not be acted on.
    pub fn was_exceeded(&self) -> bool {
        self.exceeded.load(Relaxed)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.spent.fetch_sub(self.1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_paid_back_can_be_spent_again_but_a_refusal_is_remembered() {
        let budget = Budget::of(10);
        assert!(budget.charge(8).is_ok() && !budget.was_exceeded());
        let _held = budget.charge(8);
        assert!(budget.charge(3).is_err() && budget.charge(2).is_ok() && budget.was_exceeded());
    }
}
