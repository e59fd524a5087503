//! Elects the leader, by one Lease. Every write to it is a compare-and-swap.
//!
//! No clock is compared with another's. The Lease has expired when this replica has not seen it change for its duration.
//!
//! The *fence* is the moment after which the leader's clients refuse to write. Each renewal moves it forward, and it
//! passes before another replica may take the Lease.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::k8s::fence::Fence;
use crate::k8s::informer::Informers;
use crate::k8s::object::{Key, labelled, string_map};
use crate::k8s::raw::Projection;
use crate::k8s::store::Change;
use crate::k8s::store::WHOLE_STORE;
use crate::k8s::{Api, Cluster, Error, Failure, Handlers, Store};
use crate::model::lease::{LEASE_DURATION, LeaseInfo, RENEW_DEADLINE, RENEW_PERIOD};

const RETRY: Duration = Duration::from_millis(500);

pub(super) struct Election {
    api: Api<Lease>,
    lease: Key,
    /// This replica's name, as the Lease's holder.
    replica: String,
    store: Store<LeaseInfo>,
    /// When this replica last saw the Lease change.
    changed_at: Mutex<Instant>,
    holder_changed: Notify,
}

/// The Lease while this replica holds it.
struct Held {
    lease: LeaseInfo,
    fence: Fence,
}

enum Renewal {
    /// The renewal was sent at this time, from which the new deadline counts.
    Done { lease: LeaseInfo, sent_at: Instant },
    /// Someone had written the Lease since, which may be our own renewal whose answer was lost.
    Overtaken(Option<LeaseInfo>),
}

impl Election {
    pub fn new(api: &Cluster, lease: Key, replica: String) -> Arc<Self> {
        Arc::new(Self {
            api: api.within(RENEW_PERIOD).namespaced(&lease.namespace),
            lease,
            replica,
            store: Store::default(),
            changed_at: Mutex::new(Instant::now()),
            holder_changed: Notify::new(),
        })
    }

    pub async fn watch(self: Arc<Self>, informers: Informers) {
        let _handlers = Handlers::of(&self).on(&self.store.changes, Self::lease_changed);
        let by_name = format!("metadata.name={}", self.lease.name);
        informers.of::<Lease>().namespace(&self.lease.namespace).fields(&by_name).fill(&self.store).await;
    }

    fn lease_changed(&self, change: &Change<LeaseInfo>) {
        *self.changed_at.lock() = Instant::now();
        let old_holder = change.old.as_ref().map(|old| &old.holder);
        let new_holder = change.new.as_ref().map(|new| &new.holder);
        if old_holder != new_holder {
            self.holder_changed.notify_one();
        }
    }

    /// Runs `lead` whenever this replica holds the Lease. Returns after `stop`, and tells whether it led until then.
    pub async fn run<F: Future<Output = ()>>(&self, stop: &CancellationToken, lead: impl Fn(Fence) -> F) -> bool {
        while let Some(mut held) = self.acquire(stop).await {
            tracing::info!(lease = self.lease.name, "holding the Lease");
            let mut leading = Box::pin(lead(held.fence.clone()));
            tokio::select! {
                () = &mut leading => {}
                () = self.keep(&mut held) => tracing::warn!(lease = self.lease.name, "lost the Lease"),
                () = stop.cancelled() => {}
            }
            // Stopping the watches empties the stores, so writing must end first.
            held.fence.move_to(Instant::now());
            drop(leading);
            self.release().await;
            if stop.is_cancelled() {
                return true;
            }
        }
        false
    }

    /// Whether another replica has the Lease, by the API server's word.
    pub async fn has_successor(&self) -> Result<bool, Error> {
        let lease = self.api.get_as::<LeaseInfo>(&self.lease.name).await?;
        Ok(lease.is_some_and(|lease| lease.is_held_by_another_than(&self.replica)))
    }

    /// Gives `None` after `stop`. A write that is under way is awaited, so that a Lease once taken is released.
    async fn acquire(&self, stop: &CancellationToken) -> Option<Held> {
        stop.run_until_cancelled(self.store.listed(WHOLE_STORE)).await?;
        let mut is_taken = false;
        loop {
            let lease = self.store.get(&self.lease);
            // If the Lease was deleted, `is_taken` keeps its last value, since the last holder may still write.
            if let Some(lease) = &lease {
                is_taken = lease.is_held_by_another_than(&self.replica);
            }
            let unchanged_for = self.changed_at.lock().elapsed();
            let mut wait = if is_taken { LEASE_DURATION.saturating_sub(unchanged_for) } else { Duration::ZERO };
            if wait.is_zero() {
                let sent_at = Instant::now();
                match self.swap(lease.as_deref(), &self.replica).await {
                    Ok(lease) => return Some(Held { lease, fence: Fence::at(sent_at + RENEW_DEADLINE) }),
                    Err(_) => wait = RETRY,
                }
            }
            stop.run_until_cancelled(timeout(wait, self.holder_changed.notified())).await?.ok();
        }
    }

    /// Renews the Lease, and returns once it is lost.
    async fn keep(&self, held: &mut Held) {
        let mut pause = RENEW_PERIOD;
        loop {
            let attempt = async {
                sleep(pause).await;
                self.renew(&held.lease).await
            };
            let Ok(outcome) = timeout_at(held.fence.moment().into(), attempt).await else { return };
            if held.fence.is_passed() {
                return;
            }
            pause = RETRY;
            match outcome {
                Ok(Renewal::Done { lease, sent_at }) => {
                    held.lease = lease;
                    held.fence.move_to(sent_at + RENEW_DEADLINE);
                    pause = RENEW_PERIOD;
                }
                Ok(Renewal::Overtaken(Some(lease))) if lease.holder == self.replica => held.lease = lease,
                Ok(Renewal::Overtaken(_)) => return,
                Err(error) => error.count(""),
            }
        }
    }

    async fn renew(&self, old: &LeaseInfo) -> Result<Renewal, Error> {
        let sent_at = Instant::now();
        match self.swap(Some(old), &self.replica).await {
            Ok(lease) => Ok(Renewal::Done { lease, sent_at }),
            Err(error) if error.is_conflict() || error.is_not_found() => {
                Ok(Renewal::Overtaken(self.api.get_as(&self.lease.name).await?))
            }
            Err(error) => Err(error),
        }
    }

    /// Gives up the Lease. It is read again first, since a renewal that was cut short may still have been written.
    async fn release(&self) {
        if let Ok(Some(lease)) = self.api.get_as::<LeaseInfo>(&self.lease.name).await
            && lease.holder == self.replica
        {
            self.swap(Some(&lease), "").await.ok();
        }
    }

    /// Writes the holder, unless the Lease has changed since `old`.
    async fn swap(&self, old: Option<&LeaseInfo>, holder: &str) -> Result<LeaseInfo, Error> {
        let spec = LeaseSpec {
            holder_identity: Some(holder.to_owned()),
            lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        };
        let labels = string_map([("app.kubernetes.io/managed-by", "spillway")]);
        let mut lease = Lease { metadata: labelled(&self.lease.name, labels), spec: Some(spec) };
        let written = match old {
            Some(old) => {
                lease.metadata.resource_version.clone_from(&old.version);
                lease.metadata.uid = Some(old.uid.clone());
                self.api.replace(None, &lease).await?
            }
            None => self.api.create(&lease).await?,
        };
        self.store.note(WHOLE_STORE, written.clone());
        Ok(LeaseInfo::read(&written).map_err(|_| Failure::Malformed("Lease".into()))?)
    }
}
