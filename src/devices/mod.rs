//! The devices that a cluster offers through resource claims.

pub mod plan;
mod selector;

use std::sync::Arc;

use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaim, ResourceSlice};

use crate::k8s::budget::Budget;
use crate::k8s::informer::Informers;
use crate::k8s::store::WHOLE_STORE;
use crate::k8s::{Handlers, Store};

#[derive(Default)]
pub struct Inventory {
    slices: Store<plan::Slice>,
    classes: Store<plan::Class>,
    pub claims: Store<plan::Claim>,
}

impl Inventory {
    pub fn within(budget: &Arc<Budget>) -> Self {
        Self { slices: Store::within(budget), classes: Store::within(budget), claims: Store::within(budget) }
    }

    /// A cluster without the API has no devices.
    pub async fn watch(&self, informers: &Informers) {
        tokio::join!(
            informers.of::<ResourceSlice>().optional().fill(&self.slices),
            informers.of::<DeviceClass>().optional().fill(&self.classes),
            informers.of::<ResourceClaim>().optional().fill(&self.claims),
        );
    }

    pub async fn listed(&self) {
        tokio::join!(
            self.slices.listed(WHOLE_STORE),
            self.classes.listed(WHOLE_STORE),
            self.claims.listed(WHOLE_STORE)
        );
    }

    pub fn is_listed(&self) -> bool {
        self.slices.is_listed(WHOLE_STORE) && self.classes.is_listed(WHOLE_STORE) && self.claims.is_listed(WHOLE_STORE)
    }

    pub fn on_change<C: Send + Sync + 'static>(&self, handlers: Handlers<C>, handler: fn(&C)) -> Handlers<C> {
        handlers
            .on(&self.slices.changes, move |controller, _| handler(controller))
            .on(&self.classes.changes, move |controller, _| handler(controller))
            .on(&self.claims.changes, move |controller, change| {
                if change.old != change.new {
                    handler(controller);
                }
            })
    }

    pub fn devices(&self) -> plan::Devices {
        let classes = self.classes.select(|key, class| Some((key.name.clone(), class.clone())));
        plan::Devices::new(self.slices.values(), classes.into_iter().collect(), self.claims.values())
    }
}
