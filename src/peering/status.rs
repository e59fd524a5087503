//! Writes a ForeignCluster's status, and keeps its gauges.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::unattended;
use crate::account::Grant;
use crate::account::description::summary;
use crate::api::condition;
use crate::api::condition::{Cause, ConditionStatus};
use crate::api::foreign_cluster::{ForeignClusterStatus, NetworkMode};
use crate::api::reason::Reason;
use crate::cluster::{ForeignObjects, Home, Peer, PeerState};
use crate::k8s::events::{NewEvent, Recorder};
use crate::k8s::names::digest;
use crate::k8s::object::{Key, MetaExt};
use crate::k8s::problems::{Problem, Problems};
use crate::k8s::{Cluster, Error, Handlers, RequeueAfter, Store, WorkQueue};
use crate::pods::plan::Phase;
use crate::pods::plan::home::HomePod;
use crate::reflection::plan::KINDS;
use crate::telemetry::metrics::METRICS;
use crate::tunnel::plan::Layout;

const GAUGE_PERIOD: Duration = Duration::from_secs(5);

pub struct Context {
    pub home: Arc<Home>,
    pub peer: Arc<Peer>,
    pub home_api: Cluster,
    /// Those of every watch that serving this peer depends on.
    pub all_problems: [Arc<Problems>; 3],
    pub home_pods: Arc<Store<HomePod>>,
    pub foreign: Arc<ForeignObjects>,
    pub recorder: Arc<Recorder>,
}

impl Context {
    /// `started` is when this process did.
    pub async fn run(self, started: Timestamp) {
        let Self { home, peer, .. } = &self;
        let (queue, name) = (Arc::new(WorkQueue::new(&peer.name, "status")), peer.name.clone());
        let mut handlers = Handlers::of(&queue).on(&home.foreign_clusters.changes, move |queue, change| {
            queue.extend((change.key.name == name).then_some(()));
        });
        handlers = handlers.on(&home.nodes.changes, |queue, change| {
            queue.extend(change.versions().any(|node| node.as_virtual().is_some()).then_some(()));
        });
        for problems in &self.all_problems {
            handlers = handlers.on(&problems.changes, |queue, _| queue.add(()));
        }
        let follow = async {
            let (mut state, mut certificate) = (peer.state.subscribe(), home.kubelet_api.subscribe());
            loop {
                if let Some(status) = certificate.borrow_and_update().clone() {
                    peer.set_condition(condition::KUBELET_API_READY, status, &peer.config());
                }
                queue.add(());
                tokio::select! {
                    _ = state.changed() => {}
                    _ = certificate.changed() => {}
                }
            }
        };
        let gauges = async {
            let mut meter = super::usage::Meter::new();
            loop {
                self.count();
                meter.sample(home, &peer.name, &self.home_pods);
                tokio::time::sleep(GAUGE_PERIOD).await;
            }
        };
        tokio::join!(follow, gauges, queue.run(1, |()| self.write(started)));
    }

    /// Ready means that pods can be offloaded; the other conditions say what else works.
    /// `None` until the controllers have seen this generation, so that the status never claims an edit too early.
    fn readiness(&self, state: &PeerState, generation: Option<i64>) -> Option<ConditionStatus> {
        let current =
            |kind| state.conditions.get(kind).filter(|(_, seen)| *seen == generation).map(|(status, _)| status.clone());
        if let Some(teardown) = state.condition(condition::READY) {
            return Some(teardown.clone());
        }
        let schedulable = current(condition::SCHEDULABLE)?;
        Some(match current(condition::CONNECTED)?.and(schedulable) {
            Ok(_) if let Some(stale) = self.all_problems.iter().find_map(|problems| problems.stale_everywhere()) => {
                Err(stale)
            }
            Ok(_) => {
                let (_, nodes) = current(condition::NETWORK_READY).zip(current(condition::NODES_READY))?;
                nodes.map(|nodes| Cause::new(Reason::Ready, nodes.message))
            }
            down => down,
        })
    }

    fn synced(&self) -> ConditionStatus {
        // An unreadable resource of ours has a condition of its own.
        let matters = |problem: &Problem| !Home::concerns_our_resources(problem) || problem.is_stale();
        let problem = self.all_problems.iter().find_map(|problems| problems.find(matters));
        problem.map_or_else(|| Ok(Cause::new(Reason::Synced, "Every watch works, and every object can be read.")), Err)
    }

    async fn write(&self, started: Timestamp) -> Result<RequeueAfter, Error> {
        let Self { home, peer, .. } = self;
        let (synced, config, state) = (self.synced(), peer.config(), peer.state.borrow().clone());
        let stored =
            home.foreign_clusters.get(&Key::global(&peer.name)).filter(|stored| stored.metadata.uid() == peer.uid);
        let readable = stored.filter(|_| home.unreadable_peer(&peer.name).is_none());
        let Some((old, ready)) = readable.zip(self.readiness(&state, config.generation())) else { return Ok(None) };
        let mut new = (*old).clone();
        let status = new.status.get_or_insert_default();
        if let Some(rest) = unattended::hold(&status.conditions, started, Timestamp::now()) {
            return Ok(Some(rest));
        }
        status.observed_generation = config.generation();
        let nodes = home.nodes.lookup(&peer.name);
        let cordoned = nodes
            .iter()
            .filter_map(|(_, node)| Some(crate::nodes::plan::is_cordoned(&node.as_virtual()?.object.open())));
        let scheduling = match state.condition(condition::SCHEDULABLE) {
            Some(Err(_)) if !config.spec().suspend => "Disabled",
            _ => crate::nodes::plan::scheduling(config.spec().suspend, &cordoned.collect::<Vec<_>>()),
        };
        status.scheduling = Some(scheduling.to_owned());
        if let Some(identity) = &state.identity {
            (status.cluster_id, status.version) = (Some(identity.cluster_id.clone()), Some(identity.version.clone()));
            status.reserved_namespaces = identity.terms.iter().flat_map(|terms| terms.reserved.clone()).collect();
            status.granted_terms = identity.granted.iter().map(|flag| (*flag).to_owned()).collect();
            status.account = identity.terms.as_ref().map(|terms| terms.account.clone());
            self.show_terms(status, state.grant.as_deref());
        }
        if let Some(addressing) = &state.addressing
            && (addressing.layout.is_some() || config.spec().network.mode != NetworkMode::Tunnel)
        {
            status.tunnel = addressing.layout.as_ref().map(Layout::to_status);
        }
        if let Err(cause) = &ready
            && condition::find(&status.conditions, condition::READY).is_none_or(|old| old.reason != cause.reason)
        {
            self.recorder.record(peer.warning(cause));
        }
        let known = state.conditions.iter().map(|(kind, (known, _))| (*kind, known));
        for (kind, known) in known.chain([(condition::READY, &ready), (condition::SYNCED, &synced)]) {
            condition::set(&mut status.conditions, kind, known, config.generation(), Timestamp::now());
            METRICS.peer_condition.with_label_values(&[peer.name.as_str(), kind]).set(known.is_ok().into());
        }
        home.foreign_clusters.note("", self.home_api.all().change(Some("status"), &*old, &new).await?);
        Ok(None)
    }

    /// The condition is also our record of the terms, so a change that was made while no operator ran gets its Event.
    fn show_terms(&self, status: &mut ForeignClusterStatus, grant: Option<&Grant>) {
        let Some(description) = grant.map(Grant::describe) else {
            return status.conditions.retain(|condition| condition.type_ != condition::TERMS_KNOWN);
        };
        // A long message is cut, so the digest comes first.
        let terms = summary(&description);
        let known = Cause::new(Reason::TermsKnown, format!("Revision {}; {terms}", digest(&description)));
        if let Some(old) = condition::find(&status.conditions, condition::TERMS_KNOWN)
            && old.message != known.message
        {
            let changed: Vec<_> =
                terms.split("; ").filter(|term| old.message.split("; ").all(|old| old != *term)).collect();
            let message = if changed.is_empty() {
                "The peer's admin has lifted a quota.".to_owned()
            } else {
                format!("The peer's admin has changed the account's terms to {}", changed.join("; "))
            };
            let event = self.peer.warning(&Cause::new(Reason::TermsChanged, message));
            self.recorder.record(NewEvent { is_warning: false, ..event });
        }
        let generation = status.observed_generation;
        condition::set(&mut status.conditions, condition::TERMS_KNOWN, &Ok(known), generation, Timestamp::now());
    }

    fn count(&self) {
        let (peer, phases) = (self.peer.name.as_str(), self.home_pods.select(|_, pod| Some(pod.phase)));
        for phase in Phase::ALL {
            let count = phases.iter().filter(|found| **found == phase).count();
            METRICS.pods.with_label_values(&[peer, phase.name()]).set(count as i64);
        }
        for kind in KINDS.keys() {
            METRICS.reflected.with_label_values(&[peer, kind]).set(self.foreign.copies[kind].len() as i64);
        }
    }
}
