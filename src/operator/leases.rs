//! Holds this replica's Leases. Every write is a compare-and-swap.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::plan::{LEASE_DURATION, Lease, PEER_PREFIX, RENEW_DEADLINE, RENEW_PERIOD, REPLICA_PREFIX, Replicas};
use crate::api::ForeignCluster;
use crate::cluster::Home;
use crate::k8s::fence::Fence;
use crate::k8s::object::{Key, Projection};
use crate::k8s::{Collection, Error, Store, kind};
use crate::telemetry::metrics::METRICS;

const RETRY: Duration = Duration::from_millis(500);
const LABEL: (&str, &str) = ("app.kubernetes.io/managed-by", "spillway");

pub(super) struct Leases {
    home: Arc<Home>,
    api: Collection,
    replica: String,
    cache: Store<Lease>,
    /// When each Lease last changed, and whether it ever has since we first saw it.
    changed: Mutex<HashMap<String, (Instant, bool)>>,
    /// Some Lease has changed hands.
    handovers: watch::Sender<()>,
}

pub(super) struct Term {
    pub fence: Fence,
    name: String,
    owner: Value,
    lease: Lease,
}

impl Leases {
    pub fn new(home: Arc<Home>, replica: String) -> Arc<Self> {
        let api = home.api.within(RENEW_PERIOD).of(kind::LEASES, &home.settings.namespace);
        Arc::new(Self {
            home,
            api,
            replica,
            cache: Store::default(),
            changed: Mutex::default(),
            handovers: watch::Sender::new(()),
        })
    }

    fn key(&self, name: &str) -> Key {
        Key::new(&self.home.settings.namespace, name)
    }

    /// Watches all Leases, and shows the other replicas that this one lives.
    pub async fn run(self: Arc<Self>) {
        let watching = self.clone();
        let _trigger = self.cache.subscribe(move |change| {
            watching.changed.lock().insert(change.key.name.clone(), (Instant::now(), change.old.is_some()));
            if change.old.as_ref().map(|old| &old.holder) != change.new.as_ref().map(|new| &new.holder) {
                watching.handovers.send_replace(());
            }
        });
        let show = async {
            let name = format!("{REPLICA_PREFIX}{}", self.replica);
            loop {
                self.api.apply(&name, &self.object(&name, &self.replica, &Value::Null)).await.ok();
                self.sweep().await;
                tokio::time::sleep(RENEW_PERIOD).await;
            }
        };
        tokio::join!(
            self.home
                .informers
                .of(kind::LEASES)
                .namespace(&self.home.settings.namespace)
                .labels(&format!("{}={}", LABEL.0, LABEL.1))
                .fill(&self.cache),
            show
        );
    }

    /// Removes what killed replicas left.
    async fn sweep(&self) {
        for (key, lease) in self.cache.under(&self.home.settings.namespace, REPLICA_PREFIX) {
            if self.unchanged_for(&key.name) > 4 * LEASE_DURATION {
                self.api.delete(&key.name, &lease.uid, None).await.ok();
            }
        }
        self.changed
            .lock()
            .retain(|name, (at, _)| at.elapsed() < 4 * LEASE_DURATION || self.cache.get(&self.key(name)).is_some());
    }

    pub async fn withdraw(&self) {
        let name = format!("{REPLICA_PREFIX}{}", self.replica);
        if let Some(lease) = self.cache.get(&self.key(&name)) {
            self.api.delete(&name, &lease.uid, None).await.ok();
        }
    }

    fn unchanged_for(&self, name: &str) -> Duration {
        self.changed.lock().entry(name.to_owned()).or_insert((Instant::now(), false)).0.elapsed()
    }

    fn replicas(&self) -> Replicas<'_> {
        let (namespace, changed) = (&self.home.settings.namespace, self.changed.lock().clone());
        let lives =
            |name: &str| changed.get(name).is_some_and(|(at, renewed)| *renewed && at.elapsed() < 2 * RENEW_PERIOD);
        let replicas = self
            .cache
            .under(namespace, REPLICA_PREFIX)
            .into_iter()
            .filter(|(key, lease)| lives(&key.name) && lease.holder != self.replica);
        let peers =
            self.cache.under(namespace, PEER_PREFIX).into_iter().filter(|(key, _)| {
                self.home.foreign_clusters.get(&Key::global(&key.name[PEER_PREFIX.len()..])).is_some()
            });
        Replicas {
            me: &self.replica,
            others: replicas.map(|(_, lease)| lease.holder.clone()).collect(),
            holders: peers.map(|(key, lease)| (key.name, lease.holder.clone())).collect(),
        }
    }

    fn object(&self, name: &str, holder: &str, owner: &Value) -> Value {
        json!({
            "apiVersion": kind::LEASES.api_version,
            "kind": kind::LEASES.name,
            "metadata": {"name": name, "labels": {LABEL.0: LABEL.1}, "ownerReferences": owner.as_object().map(|owner| [owner])},
            "spec": {"holderIdentity": holder, "leaseDurationSeconds": LEASE_DURATION.as_secs(), "renewTime": MicroTime(Timestamp::now())},
        })
    }

    async fn swap(&self, name: &str, old: Option<&Lease>, holder: &str, owner: &Value) -> Result<Lease, Error> {
        let mut object = self.object(name, holder, owner);
        let written = match old {
            Some(old) => {
                (object["metadata"]["resourceVersion"], object["metadata"]["uid"]) =
                    (old.version.as_str().into(), old.uid.as_str().into());
                self.api.replace(name, None, &object).await?
            }
            None => self.api.create(&object).await?,
        };
        self.cache.note("", self.key(name), written.clone());
        Lease::project(written).ok_or(Error::Malformed("Lease"))
    }

    pub async fn acquire(&self, peer: &ForeignCluster) -> Term {
        let name = format!("{PEER_PREFIX}{}", peer.metadata.name.as_deref().unwrap_or_default());
        let owner = json!({"apiVersion": kind::FOREIGN_CLUSTERS.api_version, "kind": kind::FOREIGN_CLUSTERS.name, "name": peer.metadata.name, "uid": peer.metadata.uid});
        self.cache.listed("").await;
        let (mut handovers, mut was_held) = (self.handovers.subscribe(), false);
        loop {
            let lease = self.cache.get(&self.key(&name));
            // Someone may delete a Lease under a holder that still writes.
            let holder = lease.as_ref().map_or(if was_held { "unknown" } else { "" }, |lease| &lease.holder);
            was_held = !holder.is_empty() && holder != self.replica;
            let mut wait = self.replicas().timeout(holder).saturating_sub(self.unchanged_for(&name));
            if wait.is_zero() {
                let asked = Instant::now();
                match self.swap(&name, lease.as_deref(), &self.replica, &owner).await {
                    Ok(lease) => return Term { fence: Fence::at(asked + RENEW_DEADLINE), name, owner, lease },
                    Err(_) => wait = RETRY,
                }
            }
            tokio::time::timeout(wait, handovers.changed()).await.ok();
        }
    }

    /// Renews until the Lease is lost, or another replica should have it.
    pub async fn keep(&self, term: &mut Term) {
        let mut pause = RENEW_PERIOD;
        loop {
            let (deadline, wait) = (term.fence.moment().into(), std::mem::replace(&mut pause, RETRY));
            let renewal = async {
                tokio::time::sleep(wait).await;
                let asked = Instant::now();
                match self.swap(&term.name, Some(&term.lease), &self.replica, &term.owner).await {
                    // A renewal whose answer was lost has moved the version on.
                    Err(error) if error.is_conflict() || error.is_not_found() => {
                        Ok((self.api.get(&term.name).await?.and_then(Lease::project), None))
                    }
                    renewed => Ok::<_, Error>((Some(renewed?), Some(asked))),
                }
            };
            match tokio::time::timeout_at(deadline, renewal).await {
                Ok(Ok((Some(lease), asked))) if lease.holder == self.replica && !term.fence.is_passed() => {
                    term.lease = lease;
                    let Some(asked) = asked else { continue };
                    term.fence.move_to(asked + RENEW_DEADLINE);
                    pause = RENEW_PERIOD;
                    if self.replicas().should_hand_over(&term.name) {
                        return tracing::info!("handing this peer to an idler replica");
                    }
                }
                Ok(Err(error)) => METRICS.count_error(&term.name[PEER_PREFIX.len()..], error.reason()),
                _ => return tracing::warn!("lost the Lease; no longer serving this peer"),
            }
        }
    }

    /// The caller has stopped writing.
    pub async fn release(&self, term: Term) {
        term.fence.move_to(Instant::now());
        // A renewal that was cut short may have landed.
        if let Ok(Some(lease)) = self.api.get(&term.name).await.map(|lease| lease.and_then(Lease::project))
            && lease.holder == self.replica
        {
            self.swap(&term.name, Some(&lease), "", &term.owner).await.ok();
        }
    }
}
