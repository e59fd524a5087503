//! What PodDisruptionBudgets let the eviction API do.

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::k8s::selector;
use crate::model::pod::info::PodInfo;

/// A PodDisruptionBudget at home.
#[derive(Clone, Debug, PartialEq)]
pub struct Budget {
    pub namespace: String,
    pub selector: LabelSelector,
    pub disruptions_allowed: i32,
}

impl Budget {
    /// A budget without a selector covers no pod. One whose status is out of date allows no eviction.
    pub fn of(budget: PodDisruptionBudget) -> Option<Self> {
        let status = budget.status.filter(|status| status.observed_generation == budget.metadata.generation);
        Some(Self {
            namespace: budget.metadata.namespace?,
            selector: budget.spec?.selector?,
            disruptions_allowed: status.and_then(|status| status.disruptions_allowed).unwrap_or(0),
        })
    }
}

/// Whether the eviction API would let all these pods go at once.
pub fn allows<'p>(budgets: &[Budget], pods: impl IntoIterator<Item = &'p PodInfo>) -> bool {
    charges(budgets, pods).is_some_and(|charges| Disruptions::new(budgets).take(&charges))
}

/// The index of a budget for each pod that needs one. This is `None` if a pod has two, as the API then refuses.
pub(super) fn charges<'p>(budgets: &[Budget], pods: impl IntoIterator<Item = &'p PodInfo>) -> Option<Vec<usize>> {
    let mut charges = Vec::new();
    // The API asks no budget about a pod that has not started or is ending.
    for pod in pods.into_iter().filter(|pod| !pod.is_deleting && !pod.is_pending) {
        let covers = |budget: &Budget| {
            budget.namespace == pod.key.namespace && selector::selects(Some(&budget.selector), pod.labels())
        };
        let mut covering = (0..budgets.len()).filter(|index| covers(&budgets[*index]));
        charges.extend(covering.next());
        if covering.next().is_some() {
            return None;
        }
    }
    Some(charges)
}

/// How many more disruptions each budget allows.
#[derive(Clone)]
pub(super) struct Disruptions(Vec<i32>);

impl Disruptions {
    pub fn new(budgets: &[Budget]) -> Self {
        Self(budgets.iter().map(|budget| budget.disruptions_allowed).collect())
    }

    /// Takes all these disruptions, or none if a budget has too few.
    pub fn take(&mut self, charges: &[usize]) -> bool {
        for budget in charges {
            self.0[*budget] -= 1;
        }
        let is_allowed = charges.iter().all(|budget| self.0[*budget] >= 0);
        if !is_allowed {
            for budget in charges {
                self.0[*budget] += 1;
            }
        }
        is_allowed
    }
}
