//! What to do next about one home namespace on one peer.
//!
//! Only home's objects allow anything to be sent: the eligibility, and the record of the foreign namespace's name and
//! UID. Labels on the peer let a namespace be adopted under the name that home asked for, or be cleaned up.

use std::time::Duration;

use super::Eligibility;
use crate::api::condition::{Cause, ConditionStatus};
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::names::{enumerate, is_uuid};
use crate::ownership::plan::Owner;

const SOON: Duration = Duration::from_secs(1);
pub const LATER: Duration = Duration::from_secs(5);
const AT_REST: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    /// There may be objects on the peer that we cannot see. With a reason, that is not about to end.
    Syncing(Option<Cause>),
    Active,
    /// Home's own objects cannot be read, so nothing is created and nothing is taken away.
    Paused(Cause),
    /// Home no longer wants the namespace there, but still has pods in it.
    Draining(Cause),
    /// Home no longer wants it, and has no pods in it or no record of it.
    Orphaned(Cause),
    /// There is no foreign namespace, for this reason.
    Lost(Cause),
}

impl State {
    /// Whether there is a foreign namespace, and our caches of it are full.
    pub fn is_open(&self) -> bool {
        !matches!(self, Self::Syncing(_) | Self::Lost(_))
    }

    pub fn may_create(&self) -> bool {
        *self == Self::Active
    }

    /// Whether what live pods use may be kept current.
    pub fn may_update(&self) -> bool {
        matches!(self, Self::Active | Self::Paused(_) | Self::Draining(_))
    }

    /// Why no new pod can start.
    pub fn why_inactive(&self) -> Option<&Cause> {
        match self {
            Self::Active => None,
            Self::Syncing(why) => why.as_ref(),
            Self::Paused(why) | Self::Draining(why) | Self::Orphaned(why) | Self::Lost(why) => Some(why),
        }
    }

    /// A peer can stall the next decision, so what home has withdrawn since the last one counts at once.
    pub fn within(self, eligibility: &Eligibility) -> Self {
        match (self, eligibility) {
            (Self::Active | Self::Paused(_), Eligibility::Refused(why)) => Self::Draining(why.clone()),
            (Self::Active, Eligibility::Unknown(why)) => Self::Paused(why.clone()),
            (state, _) => state,
        }
    }
}

/// What home has stored of the foreign namespace. The first release stored no UID.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub name: String,
    pub uid: Option<String>,
}

/// The namespace that has the name on the peer.
#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub uid: String,
    pub deleting: bool,
    /// It, or the claim in it if it is reserved, has this home namespace's labels.
    pub has_our_labels: bool,
    /// Its tenant label, which no other account can forge, is this account's.
    pub has_our_tenant: bool,
    /// It is reserved for this account and nobody has claimed it, or this home namespace has left it for its data.
    pub is_unmarked: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Watches {
    /// The namespace that they were started on.
    pub uid: String,
    pub listed: bool,
    /// Why one of them keeps failing.
    pub stale: Option<Cause>,
    pub pods_are_stale: bool,
}

/// What keeps a namespace on the peer once home no longer wants it there.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    pub home_pods: Vec<String>,
    pub foreign_pods: Vec<String>,
    pub volumes: Vec<String>,
    /// Claims of the peer's own, beside which the account has no right to leave the namespace.
    pub peers_claims: Vec<String>,
}

#[derive(Clone)]
pub struct View<'a> {
    /// Its foreign namespace is the name that was looked up.
    pub owner: &'a Owner,
    pub eligibility: &'a Eligibility,
    pub record: Option<&'a Record>,
    /// What the status says at present.
    pub was_ready: bool,
    /// An absence, or a UID other than the recorded one, is the API server's word and not a cache's.
    pub found: Option<&'a Found>,
    /// The UID that someone at home has accepted in place of the recorded one.
    pub accepted: Option<&'a str>,
    /// Home has recorded the name for another of its namespaces, or cannot rule that out.
    pub is_anothers: bool,
    /// Another home namespace has the name, so its DNS names would lead here on the peer.
    pub shadows: bool,
    /// The only names that the account may use, if there are any.
    pub reserved: &'a [String],
    pub watches: Option<&'a Watches>,
    pub contents: &'a Contents,
    /// One of home's volumes there has the reclaim policy Retain.
    pub retains_data: bool,
    pub is_unpeering: bool,
    pub is_deleted_at_home: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Make the namespace, or claim the reserved one, and record its UID.
    Acquire,
    RestoreLabels,
    Release,
}

#[derive(Debug)]
pub struct Decision {
    pub state: State,
    pub step: Option<Step>,
    /// Whether the namespace that was found is to be watched.
    pub watch: bool,
    /// To be stored, once the step is done.
    pub record: Option<Record>,
    /// For the NamespaceOffloading's status. With none, the record goes too.
    pub peer_status: Option<ConditionStatus>,
    /// What keeps an unwanted namespace there.
    pub blocker: Option<Cause>,
    pub requeue_after: Option<Duration>,
}

pub fn ready() -> Cause {
    Cause::new(Reason::Ready, "")
}

fn pending() -> Cause {
    Cause::new(Reason::Pending, "Reading the foreign namespace.")
}

/// The name to look up. `stored` is the one in home's volumes; `labelled` one that has our labels on the peer.
pub fn foreign_name(
    eligibility: &Eligibility,
    record: Option<&Record>,
    stored: impl FnOnce() -> Option<String>,
    labelled: impl FnOnce() -> Option<String>,
) -> Option<String> {
    record.map(|record| record.name.clone()).or_else(|| match eligibility {
        Eligibility::Granted(offloaded) => stored().or_else(|| Some(offloaded.foreign_name.clone())),
        Eligibility::Refused(_) => labelled(),
        Eligibility::Unknown(_) => None,
    })
}

pub fn decide(view: &View) -> Decision {
    let recorded_uid = view.record.and_then(|record| record.uid.as_deref());
    let is_adoptable = |found: &Found| {
        let is_vacant = recorded_uid.is_none() || view.accepted == Some(&found.uid);
        is_vacant && found.has_our_labels && found.has_our_tenant && !view.is_anothers
    };
    let may_hold_pods = view.record.is_some() && recorded_uid.is_none() && !view.contents.home_pods.is_empty();
    match (view.eligibility, view.found) {
        (_, Some(found)) if recorded_uid == Some(&found.uid) => view.hold(found, true),
        (Eligibility::Unknown(why), _) if view.record.is_none() && view.contents.home_pods.is_empty() => {
            Decision { peer_status: None, ..view.unusable(State::Lost(why.clone())) }
        }
        (Eligibility::Unknown(why), _) => view.unusable(State::Syncing(Some(why.clone()))),
        (Eligibility::Refused(_), Some(found)) if is_adoptable(found) && view.record.is_none() => {
            view.hold(found, false)
        }
        (_, Some(found)) if is_adoptable(found) && !found.deleting => view.adopt(found),
        (Eligibility::Granted(_), Some(found)) if is_adoptable(found) => {
            view.unusable(State::Syncing(Some(view.terminating())))
        }
        (Eligibility::Refused(_), Some(found)) if may_hold_pods => view.meet_stranger(found, None),
        (Eligibility::Refused(why), _) => view.let_go(State::Lost(why.clone())),
        (Eligibility::Granted(_), Some(found))
            if !found.is_unmarked || (view.reserved.is_empty() && recorded_uid.is_some()) =>
        {
            view.meet_stranger(found, recorded_uid)
        }
        // The record goes first, so that a restart after the next step adopts what that step made.
        (Eligibility::Granted(_), _) if view.record.is_some() => Decision { record: None, ..view.in_passing() },
        (Eligibility::Granted(_), _) => match view.obstacle() {
            Some(obstacle) => view.unusable(State::Lost(obstacle)),
            None => Decision { step: Some(Step::Acquire), ..view.in_passing() },
        },
    }
}

/// The status while the foreign namespace cannot be seen. A namespace that home is done with does not wait to see it.
pub fn status_while_unseen(
    owner: &Owner,
    eligibility: &Eligibility,
    contents: &Contents,
    why: Cause,
) -> Option<ConditionStatus> {
    match eligibility {
        // What we last saw of the foreign pods would never change, so they do not count.
        Eligibility::Refused(_) => Contents { foreign_pods: Vec::new(), ..contents.clone() }.blocker(owner).map(Err),
        _ => Some(Err(why)),
    }
}

impl Contents {
    fn draining(owner: &Owner, pods: &[String]) -> Option<Cause> {
        let message =
            || format!("Waiting for pods of {} to leave {}: {}.", owner.namespace, owner.peer, enumerate(pods));
        (!pods.is_empty()).then(|| Cause::new(Reason::Draining, message()))
    }

    fn blocker(&self, owner: &Owner) -> Option<Cause> {
        let fix = "Delete their claims; to drop a retained volume, set its reclaim policy to Delete.";
        let data =
            || format!("{} still holds data of {}: {}. {fix}", owner.peer, owner.namespace, enumerate(&self.volumes));
        let cannot_leave = || {
            format!(
                "{} has claims of its own in namespace {}, which are to stay: {}. The account may not leave the namespace to them until the peer's admin runs `spillway invite` for it again.",
                owner.peer,
                owner.foreign_namespace,
                enumerate(&self.peers_claims)
            )
        };
        Self::draining(owner, &self.home_pods)
            .or_else(|| Self::draining(owner, &self.foreign_pods))
            .or_else(|| (!self.volumes.is_empty()).then(|| Cause::new(Reason::VolumesRemain, data())))
            .or_else(|| (!self.peers_claims.is_empty()).then(|| Cause::new(Reason::VolumesRemain, cannot_leave())))
    }
}

impl View<'_> {
    /// Nothing can be done but to say why, and to look again.
    fn unusable(&self, state: State) -> Decision {
        Decision {
            peer_status: state.why_inactive().cloned().map(Err),
            state,
            step: None,
            watch: false,
            record: self.record.cloned(),
            blocker: None,
            requeue_after: Some(LATER),
        }
    }

    fn in_passing(&self) -> Decision {
        Decision {
            peer_status: Some(Err(pending())),
            requeue_after: Some(Duration::ZERO),
            ..self.unusable(State::Syncing(None))
        }
    }

    /// After a restart or an upgrade, what the status says most likely still holds.
    fn while_listing(&self) -> Decision {
        let peer_status = if self.was_ready { Ok(ready()) } else { Err(pending()) };
        Decision { peer_status: Some(peer_status), watch: true, requeue_after: Some(SOON), ..self.in_passing() }
    }

    /// Nothing is sent until home has stored the UID.
    fn adopt(&self, found: &Found) -> Decision {
        let record = Record { name: self.owner.foreign_namespace.clone(), uid: Some(found.uid.clone()) };
        Decision { record: Some(record), ..self.while_listing() }
    }

    /// Home is done with the namespace once its own pods have left.
    fn let_go(&self, state: State) -> Decision {
        let peer_status = Contents::draining(self.owner, &self.contents.home_pods).map(Err);
        let requeue_after = (peer_status.is_some() || self.found.is_some()).then_some(SOON);
        Decision { peer_status, requeue_after, ..self.unusable(state) }
    }

    fn hold(&self, found: &Found, is_recorded: bool) -> Decision {
        let watches = self.watches.filter(|watches| watches.uid == found.uid);
        let stale = watches.and_then(|watches| watches.stale.as_ref());
        let stale = stale.map(|stale| Cause::new(Reason::NamespaceUnreadable, stale.message.clone()));
        let is_visible = watches.is_some_and(|watches| watches.listed && !watches.pods_are_stale);
        let mut decision = match self.eligibility {
            // Pods may still run in a terminating namespace. Once none does, only unpeering waits for it.
            Eligibility::Refused(why) if found.deleting => {
                let lingers = self.is_unpeering || !self.contents.home_pods.is_empty();
                self.let_go(if lingers { State::Syncing(Some(self.terminating())) } else { State::Lost(why.clone()) })
            }
            _ if found.deleting && !is_visible => self.unusable(State::Syncing(Some(self.terminating()))),
            _ if !is_visible => match stale {
                Some(stale) => Decision {
                    peer_status: status_while_unseen(self.owner, self.eligibility, self.contents, stale.clone()),
                    watch: true,
                    ..self.unusable(State::Syncing(Some(stale)))
                },
                None => self.while_listing(),
            },
            Eligibility::Unknown(why) => Decision { watch: true, ..self.unusable(State::Paused(why.clone())) },
            Eligibility::Refused(why) => self.close(why, is_recorded),
            Eligibility::Granted(_) => {
                let problem = found.deleting.then(|| self.terminating()).or(stale);
                let requeue_after = Some(if problem.is_some() || !found.has_our_labels { LATER } else { AT_REST });
                let peer_status = problem.map_or_else(|| Ok(self.shadowing().unwrap_or_else(ready)), Err);
                Decision { peer_status: Some(peer_status), watch: true, requeue_after, ..self.unusable(State::Active) }
            }
        };
        if decision.state.may_update() && !found.has_our_labels && !found.deleting {
            decision.step = Some(Step::RestoreLabels);
        }
        // A namespace that only its labels vouch for has no say in the NamespaceOffloading's status.
        decision.peer_status = decision.peer_status.filter(|_| is_recorded);
        decision
    }

    fn close(&self, why: &Cause, is_recorded: bool) -> Decision {
        let has_pods = is_recorded && !self.contents.home_pods.is_empty();
        let state = if has_pods { State::Draining(why.clone()) } else { State::Orphaned(why.clone()) };
        let blocker = self.contents.blocker(self.owner);
        let keeps_data = blocker.as_ref().is_some_and(|blocker| blocker.reason == Reason::VolumesRemain);
        Decision {
            step: blocker.is_none().then_some(Step::Release),
            watch: true,
            // Retained data stays on the peer, and is no reason to keep a deleted namespace at home.
            peer_status: blocker.clone().filter(|_| !(keeps_data && self.is_deleted_at_home)).map(Err),
            blocker,
            requeue_after: Some(if keeps_data { LATER } else { SOON }),
            ..self.unusable(state)
        }
    }

    fn meet_stranger(&self, found: &Found, recorded_uid: Option<&str>) -> Decision {
        let Owner { peer, namespace, foreign_namespace: name, .. } = self.owner;
        let state = if recorded_uid.is_some() {
            // The peer chooses the UID, and a person pastes this command into a shell.
            let fix = if found.has_our_labels && found.has_our_tenant && is_uuid(&found.uid) {
                let annotate = format!("kubectl -n {namespace} annotate --overwrite namespaceoffloading offloading");
                format!(
                    "Delete it there or, if it was restored, run: {annotate} {}={}",
                    keys::ACCEPT_NAMESPACE,
                    found.uid
                )
            } else {
                "Delete it there, or unoffload the namespace and offload it under another name.".to_owned()
            };
            State::Lost(Cause::new(
                Reason::NamespaceReplaced,
                format!("Namespace {name} on {peer} is not the one that held our pods. {fix}"),
            ))
        } else if self.record.is_some() {
            // With no UID to go by, this may well be the namespace in which our pods run.
            let fix = format!(
                "If it is ours, give it the labels {} there, and this account's {}.",
                self.owner.selector(),
                keys::TENANT
            );
            State::Syncing(Some(Cause::new(
                Reason::LabelsLost,
                format!("Namespace {name} on {peer} lacks our labels. {fix}"),
            )))
        } else {
            State::Lost(self.obstacle().unwrap_or_else(|| self.taken("")))
        };
        self.unusable(state)
    }

    /// Why the name may not be taken, even if it is free on the peer.
    fn obstacle(&self) -> Option<Cause> {
        let Owner { peer, foreign_namespace: name, .. } = self.owner;
        if !self.reserved.is_empty() && (!self.reserved.contains(name) || self.found.is_none()) {
            let allowed = format!("{peer} has reserved only the namespaces [{}]", enumerate(self.reserved));
            let fault =
                if self.reserved.contains(name) { format!("and {name} is gone") } else { format!("not {name}") };
            Some(Cause::new(Reason::NamespaceNotReserved, format!("{allowed}, {fault}. {}", self.rename())))
        } else {
            (self.is_anothers || self.shadows).then(|| self.taken(" by another namespace of this cluster"))
        }
    }

    fn taken(&self, by: &str) -> Cause {
        let Owner { peer, foreign_namespace: name, .. } = self.owner;
        Cause::new(
            Reason::NamespaceTaken,
            format!("The namespace name {name} is taken on {peer}{by}. {}", self.rename()),
        )
    }

    fn rename(&self) -> String {
        format!(
            "Set another in spec.foreignNames.{} of the NamespaceOffloading; `spillway offload` picks one.",
            self.owner.peer
        )
    }

    fn shadowing(&self) -> Option<Cause> {
        let Owner { peer, namespace, foreign_namespace: name, .. } = self.owner;
        let message = format!(
            "On {peer}, NAME.{name} leads to the Services of {namespace}, not to those of this cluster's namespace {name}. Unoffload {namespace}, and offload it under another foreign name."
        );
        self.shadows.then(|| Cause::new(Reason::NamespaceShadowed, message))
    }

    fn terminating(&self) -> Cause {
        let Owner { peer, foreign_namespace: name, .. } = self.owner;
        let sequel =
            if matches!(self.eligibility, Eligibility::Granted(_)) { "; it is made again afterwards" } else { "" };
        let deletion = format!("Namespace {name} is being deleted on {peer}{sequel}.");
        if !self.retains_data {
            return Cause::new(Reason::NamespaceTerminating, deletion);
        }
        // The account's rights have gone with the namespace's role binding, so home cannot release the claims.
        let wait = format!(
            "Its retained claims wait until the peer's admin has saved their data and removed their finalizer {}.",
            keys::RETAIN_FINALIZER
        );
        Cause::new(Reason::NamespaceTerminating, format!("{deletion} {wait}"))
    }
}
