//! Holds this replica's Leases. Every write is a compare-and-swap.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, OwnerReference};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::plan::{LEASE_DURATION, PEER_PREFIX, RENEW_DEADLINE, RENEW_PERIOD, REPLICA_PREFIX, Replicas};
use crate::cluster::Home;
use crate::k8s::fence::Fence;
use crate::k8s::object::{Key, MetaExt, labelled, string_map};
use crate::k8s::raw::Projection;
use crate::k8s::{Api, Error, Failure, Handlers, Store};
use crate::operator::plan::LeaseInfo;

const RETRY: Duration = Duration::from_millis(500);
const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "spillway");

pub(super) struct Leases {
    home: Arc<Home>,
    api: Api<Lease>,
    replica: String,
    store: Store<LeaseInfo>,
    /// When each Lease last changed, and whether it ever has since we first saw it.
    changed: Mutex<HashMap<String, (Instant, bool)>>,
    /// Whether this replica has withdrawn. It is locked during a renewal, so that none lands after that.
    withdrawn: tokio::sync::Mutex<bool>,
    /// Some Lease has changed hands.
    handovers: watch::Sender<()>,
}

struct HeldLease {
    fence: Fence,
    name: String,
    owner: Option<OwnerReference>,
    lease: LeaseInfo,
}

impl Leases {
    pub fn new(home: Arc<Home>, replica: String) -> Arc<Self> {
        let api = home.api.within(RENEW_PERIOD).namespaced(&home.settings.namespace);
        Arc::new(Self {
            home,
            api,
            replica,
            store: Store::default(),
            changed: Mutex::default(),
            withdrawn: tokio::sync::Mutex::new(false),
            handovers: watch::Sender::new(()),
        })
    }

    fn key(&self, name: &str) -> Key {
        Key::new(&self.home.settings.namespace, name)
    }

    /// Watches all Leases, and shows the other replicas that this one lives.
    pub async fn run(self: Arc<Self>) {
        let _handlers = Handlers::of(&self).on(&self.store.changes, |this, change| {
            this.changed.lock().insert(change.key.name.clone(), (Instant::now(), change.old.is_some()));
            if change.old.as_ref().map(|old| &old.holder) != change.new.as_ref().map(|new| &new.holder) {
                this.handovers.send_replace(());
            }
        });
        let show = async {
            let name = format!("{REPLICA_PREFIX}{}", self.replica);
            loop {
                let withdrawn = self.withdrawn.lock().await;
                if !*withdrawn {
                    self.api.apply(&object(&name, &self.replica, None)).await.ok();
                }
                drop(withdrawn);
                self.sweep().await;
                tokio::time::sleep(RENEW_PERIOD).await;
            }
        };
        tokio::join!(
            self.home
                .informers
                .of::<Lease>()
                .namespace(&self.home.settings.namespace)
                .labels(&format!("{}={}", LABEL.0, LABEL.1))
                .fill(&self.store),
            show
        );
    }

    /// Removes what killed replicas left.
    async fn sweep(&self) {
        for (key, lease) in self.store.under(&self.home.settings.namespace, REPLICA_PREFIX) {
            if self.unchanged_for(&key.name) > 4 * LEASE_DURATION {
                self.api.delete(&key.name, &lease.uid, "its replica is gone").await.ok();
            }
        }
        self.changed
            .lock()
            .retain(|name, (at, _)| at.elapsed() < 4 * LEASE_DURATION || self.store.get(&self.key(name)).is_some());
    }

    pub async fn withdraw(&self) {
        *self.withdrawn.lock().await = true;
        let name = format!("{REPLICA_PREFIX}{}", self.replica);
        self.api.delete_if(&name, "this replica is stopping", |_| true).await.ok();
    }

    /// Whether no other replica lives. Of two that withdraw at once and then ask, the later one is told so.
    pub async fn is_last(&self) -> Result<bool, Error> {
        let seen_to_renew = self.replicas().others;
        let lives = |lease: LeaseSpec| {
            let holder = lease.holder_identity.unwrap_or_default();
            // A new replica has yet to renew. If its clock misleads us, it only has to write Ready again.
            let age = lease.renew_time.map(|renewed| Timestamp::now().duration_since(renewed.0).unsigned_abs());
            holder != self.replica && (seen_to_renew.contains(&holder) || age.is_some_and(|age| age < 2 * RENEW_PERIOD))
        };
        let mut leases = self.api.list().await?;
        leases.retain(|lease| lease.metadata.name().starts_with(REPLICA_PREFIX));
        Ok(!leases.into_iter().filter_map(|lease| lease.spec).any(lives))
    }

    fn unchanged_for(&self, name: &str) -> Duration {
        self.changed.lock().entry(name.to_owned()).or_insert((Instant::now(), false)).0.elapsed()
    }

    fn replicas(&self) -> Replicas<'_> {
        let (namespace, changed) = (&self.home.settings.namespace, self.changed.lock().clone());
        let lives =
            |name: &str| changed.get(name).is_some_and(|(at, renewed)| *renewed && at.elapsed() < 2 * RENEW_PERIOD);
        let replicas = self
            .store
            .under(namespace, REPLICA_PREFIX)
            .into_iter()
            .filter(|(key, lease)| lives(&key.name) && lease.holder != self.replica);
        let peers =
            self.store.under(namespace, PEER_PREFIX).into_iter().filter(|(key, _)| {
                self.home.foreign_clusters.get(&Key::global(&key.name[PEER_PREFIX.len()..])).is_some()
            });
        Replicas {
            me: &self.replica,
            others: replicas.map(|(_, lease)| lease.holder.clone()).collect(),
            holders: peers.map(|(key, lease)| (key.name, lease.holder.clone())).collect(),
        }
    }

    async fn swap(
        &self,
        name: &str,
        old: Option<&LeaseInfo>,
        holder: &str,
        owner: Option<&OwnerReference>,
    ) -> Result<LeaseInfo, Error> {
        let mut lease = object(name, holder, owner);
        let written = match old {
            Some(old) => {
                (lease.metadata.resource_version, lease.metadata.uid) = (old.version.clone(), Some(old.uid.clone()));
                self.api.replace(None, &lease).await?
            }
            None => self.api.create(&lease).await?,
        };
        self.store.note("", written.clone());
        Ok(LeaseInfo::read(&written).map_err(|_| Failure::Malformed("Lease".into()))?)
    }

    /// Runs `work` whenever this replica holds the Lease. Returns after `stop`, once the Lease is released.
    pub async fn hold<F: Future<Output = ()>>(
        &self,
        name: &str,
        owner: Option<OwnerReference>,
        stop: &CancellationToken,
        work: impl Fn(Fence) -> F,
    ) {
        while let Some(mut lease) = stop.run_until_cancelled(self.acquire(name.to_owned(), owner.clone())).await {
            tracing::info!(lease = name, "holding the Lease");
            tokio::select! {
                () = work(lease.fence.clone()) => {}
                () = self.keep(&mut lease) => {}
                () = stop.cancelled() => {}
            }
            name.strip_prefix(PEER_PREFIX).into_iter().for_each(crate::k8s::metrics::forget_peer);
            self.release(lease).await;
        }
    }

    async fn acquire(&self, name: String, owner: Option<OwnerReference>) -> HeldLease {
        self.store.listed("").await;
        let (mut handovers, mut had_holder) = (self.handovers.subscribe(), false);
        loop {
            let lease = self.store.get(&self.key(&name));
            // Someone may delete a Lease under a holder that still writes.
            let holder = lease.as_ref().map_or(if had_holder { "unknown" } else { "" }, |lease| &lease.holder);
            had_holder = !holder.is_empty() && holder != self.replica;
            let mut wait = self.replicas().timeout(holder).saturating_sub(self.unchanged_for(&name));
            if wait.is_zero() {
                let asked = Instant::now();
                match self.swap(&name, lease.as_deref(), &self.replica, owner.as_ref()).await {
                    Ok(lease) => return HeldLease { fence: Fence::at(asked + RENEW_DEADLINE), name, owner, lease },
                    Err(_) => wait = RETRY,
                }
            }
            tokio::time::timeout(wait, handovers.changed()).await.ok();
        }
    }

    /// Renews until the Lease is lost, or another replica should have it.
    async fn keep(&self, held: &mut HeldLease) {
        let mut pause = RENEW_PERIOD;
        loop {
            let (deadline, wait) = (held.fence.moment().into(), std::mem::replace(&mut pause, RETRY));
            let renewal = async {
                tokio::time::sleep(wait).await;
                let asked = Instant::now();
                match self.swap(&held.name, Some(&held.lease), &self.replica, held.owner.as_ref()).await {
                    // A renewal whose answer was lost has moved the version on.
                    Err(error) if error.is_conflict() || error.is_not_found() => {
                        Ok((self.api.get_as(&held.name).await?, None))
                    }
                    renewed => Ok::<_, Error>((Some(renewed?), Some(asked))),
                }
            };
            match tokio::time::timeout_at(deadline, renewal).await {
                Ok(Ok((Some(lease), asked))) if lease.holder == self.replica && !held.fence.is_passed() => {
                    held.lease = lease;
                    let Some(asked) = asked else { continue };
                    held.fence.move_to(asked + RENEW_DEADLINE);
                    pause = RENEW_PERIOD;
                    if self.replicas().should_hand_over(&held.name) {
                        return tracing::info!("handing this peer to an idler replica");
                    }
                }
                Ok(Err(error)) => error.count(held.name.strip_prefix(PEER_PREFIX).unwrap_or_default()),
                _ => return tracing::warn!(lease = held.name, "lost the Lease"),
            }
        }
    }

    /// The caller has stopped writing.
    async fn release(&self, held: HeldLease) {
        held.fence.move_to(Instant::now());
        // A renewal that was cut short may have landed.
        if let Ok(Some(lease)) = self.api.get_as::<LeaseInfo>(&held.name).await
            && lease.holder == self.replica
        {
            self.swap(&held.name, Some(&lease), "", held.owner.as_ref()).await.ok();
        }
    }
}

fn object(name: &str, holder: &str, owner: Option<&OwnerReference>) -> Lease {
    let spec = LeaseSpec {
        holder_identity: Some(holder.to_owned()),
        lease_duration_seconds: Some(LEASE_DURATION.as_secs() as i32),
        renew_time: Some(MicroTime(Timestamp::now())),
        ..LeaseSpec::default()
    };
    let owner_references = owner.map(|owner| vec![owner.clone()]);
    Lease { metadata: ObjectMeta { owner_references, ..labelled(name, string_map([LABEL])) }, spec: Some(spec) }
}
