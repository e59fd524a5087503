//! The home pod's status, merged field by field from what was observed abroad.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Container, ContainerState, ContainerStateTerminated, ContainerStateWaiting, ContainerStatus, HostIP, Pod,
    PodCondition, PodIP, PodSpec, PodStatus,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::foreign::ForeignPod;
use super::lifecycle::{Ending, Observed};
use super::record::Record;
use super::{Phase, condition, holds};
use crate::api::condition::{Cause, status_text};
use crate::api::reason::Reason;
use crate::k8s::names::shorten;
use crate::k8s::object::{MetaExt, non_empty};
use crate::network::plan::Addressing;

const RESIZE_PENDING: &str = "PodResizePending";
/// The conditions that a kubelet keeps.
const KUBELETS: [&str; 7] = [
    "PodScheduled",
    "PodReadyToStartContainers",
    "Initialized",
    "ContainersReady",
    "Ready",
    RESIZE_PENDING,
    "PodResizeInProgress",
];

/// The home pod as it should be. It equals `home` when there is nothing to write.
pub fn report(
    home: &Pod,
    observed: &Observed,
    blocker: Option<&Cause>,
    addressing: &Addressing,
    now: Timestamp,
) -> Pod {
    // A phase never moves backwards, and what ended stays as it ended.
    if Phase::of(home).is_final() {
        return home.clone();
    }
    let empty = PodSpec::default();
    let (status, record) = (home.status.clone().unwrap_or_default(), Record::of(home));
    let mut report = Report {
        home,
        spec: home.spec.as_ref().unwrap_or(&empty),
        status,
        record,
        addressing,
        now: Time(Timestamp::from_second(now.as_second()).unwrap_or(now)),
    };
    if blocker.is_some() || !matches!(observed, Observed::Silence) {
        (report.status.reason, report.status.message) =
            blocker.map(|found| (found.reason.name().to_owned(), found.message.clone())).unzip();
    }
    match observed {
        Observed::Silence if holds(home, "Ready") => {
            let unreachable = || ("PeerUnreachable", "The peer's API does not answer.".to_owned());
            let other = blocker.filter(|why| why.reason != Reason::PeerUnavailable);
            report.set("Ready", Err(other.map_or_else(unreachable, |why| (why.reason.name(), why.message.clone()))));
        }
        Observed::Nothing | Observed::Silence => {}
        Observed::Live(foreign) => report.follow(foreign),
        Observed::Between(last) => report.await_replacement(last.as_deref()),
        Observed::Ended(last, ending) => report.end(last.as_deref(), *ending, blocker),
    }
    if let Some(refusal) = blocker.filter(|why| why.reason == Reason::Infeasible) {
        report.refuse_resize(refusal);
    }
    let Report { mut status, record, .. } = report;
    let mut pod = home.clone();
    record.iter().for_each(|record| record.write(&mut pod));
    // Older API servers drop the field, so it alone is a reason to write only where it is stored.
    let is_due = Some(&status) != home.status.as_ref()
        || status.observed_generation.is_some_and(|seen| Some(seen) != home.metadata.generation);
    if is_due {
        if status.observed_generation.is_none() || !matches!(observed, Observed::Live(foreign) if lags(foreign)) {
            status.observed_generation = home.metadata.generation;
        }
        let ours =
            status.conditions.iter_mut().flatten().filter(|condition| KUBELETS.contains(&condition.type_.as_str()));
        ours.for_each(|condition| condition.observed_generation = status.observed_generation);
    }
    pod.status = Some(status);
    pod
}

/// Whether the pod's kubelet has yet to see its last edit.
fn lags(foreign: &ForeignPod) -> bool {
    let Pod { metadata, status, .. } = foreign.object.open();
    status.and_then(|status| status.observed_generation).is_some_and(|seen| Some(seen) < metadata.generation)
}

/// The Warning for a report that counts a replacement of the foreign pod as a restart.
pub fn lost_logs(home: &Pod, reported: &Pod) -> Option<Cause> {
    let (before, after) = (Record::of(home)?, Record::of(reported)?);
    let message = "The pod was replaced on the peer, which counts as a restart. The earlier containers' logs and emptyDir volumes went with it.";
    (before.restarts != after.restarts).then(|| Cause::new(Reason::ForeignPodReplaced, message))
}

struct Report<'a> {
    home: &'a Pod,
    spec: &'a PodSpec,
    status: PodStatus,
    record: Option<Record>,
    addressing: &'a Addressing,
    now: Time,
}

/// A reason and a message, which for a pod's conditions are a kubelet's.
type Why<'a> = (&'a str, String);

impl Report<'_> {
    fn follow(&mut self, foreign: &ForeignPod) {
        let pod = foreign.object.open();
        let theirs = pod.status.clone().unwrap_or_default();
        let is_first = self.status.start_time.is_none();
        if is_first && theirs.start_time.is_none() && !foreign.gated && self.record.is_none() {
            // Until a kubelet has the pod there is nothing worth a write.
            return;
        }
        if self.record.as_ref().is_none_or(|record| record.uid != foreign.uid()) {
            self.switch_to(foreign);
        }
        if is_first && theirs.start_time.is_none() {
            return;
        }
        self.status.start_time = self.status.start_time.take().or(theirs.start_time.clone());
        if foreign.phase == Phase::Running {
            self.status.phase = Some(Phase::Running.name().to_owned());
        }
        // A kubelet says nothing more of a pod that it has rejected.
        if foreign.phase.is_final() && theirs.container_statuses.is_none() && self.status.container_statuses.is_none() {
            return;
        }
        self.copy_addresses(&theirs);
        self.copy_containers(&theirs);
        (self.status.resources, self.status.allocated_resources) = (theirs.resources, theirs.allocated_resources);
        self.copy_conditions(&pod, foreign);
    }

    /// A replacement counts as a restart of each container that had started.
    fn switch_to(&mut self, foreign: &ForeignPod) {
        let mut record = Record {
            home: self.home.metadata.uid().to_owned(),
            uid: foreign.uid().to_owned(),
            name: Some(foreign.name.to_string()).filter(|name| name != self.home.metadata.name()),
            ..Record::default()
        };
        if self.record.is_some() {
            self.stop_containers();
            for status in
                self.status.init_container_statuses.iter_mut().chain(&mut self.status.container_statuses).flatten()
            {
                let ran = status.state.take_if(|state| state.terminated.is_some());
                let was_due = status.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_deref())
                    == Some("CrashLoopBackOff");
                let restarts = status.restart_count.saturating_add(i32::from(ran.is_some() || was_due));
                record.restarts.extend((restarts > 0).then(|| (status.name.clone(), restarts)));
                status.last_state = ran.or(status.last_state.take());
            }
        }
        self.record = Some(record);
    }

    fn copy_addresses(&mut self, theirs: &PodStatus) {
        let at_home = |address: &PodIP| match self.spec.host_network {
            Some(true) => self.addressing.node_at_home(&address.ip),
            _ => self.addressing.at_home(&address.ip),
        };
        let mut addresses: Vec<_> = theirs.pod_ips.iter().flatten().filter_map(at_home).take(2).collect();
        addresses.dedup_by_key(|address| address.is_ipv4());
        self.status.pod_ip = addresses.first().map(ToString::to_string);
        self.status.pod_ips = non_empty(addresses.iter().map(|address| PodIP { ip: address.to_string() }).collect());
        // Where the peer's nodes cannot be reached, the pod's own address is the one that works.
        let host = theirs.host_ip.as_deref().and_then(|address| self.addressing.node_at_home(address));
        self.status.host_ip = host.map(|address| address.to_string()).or(self.status.pod_ip.clone());
        self.status.host_ips = self.status.host_ip.clone().map(|ip| vec![HostIP { ip }]);
    }

    /// Only home's own containers show, whatever the peer has injected.
    fn copy_containers(&mut self, theirs: &PodStatus) {
        let merge = |containers: &[Container], old: &Option<Vec<_>>, new: &Option<Vec<_>>| {
            let statuses = containers.iter().map(|container| {
                let mut status = find(new.as_ref(), &container.name)
                    .cloned()
                    .unwrap_or_else(|| waiting(&container.name, container.image.as_deref()));
                let earlier = self.record.as_ref().and_then(|record| record.restarts.get(&container.name));
                status.restart_count = status.restart_count.saturating_add(earlier.copied().unwrap_or(0));
                if status.last_state.as_ref().is_none_or(|state| state.terminated.is_none()) {
                    status.last_state = find(old.as_ref(), &container.name)
                        .and_then(|old| old.last_state.clone())
                        .or(Some(ContainerState::default()));
                }
                let is_ours = |name: &str| container.volume_mounts.iter().flatten().any(|mount| mount.name == name);
                status.volume_mounts = status
                    .volume_mounts
                    .and_then(|mounts| non_empty(mounts.into_iter().filter(|mount| is_ours(&mount.name)).collect()));
                status.allocated_resources_status = None;
                status
            });
            non_empty(statuses.collect())
        };
        let init = merge(
            self.spec.init_containers.as_deref().unwrap_or_default(),
            &self.status.init_container_statuses,
            &theirs.init_container_statuses,
        );
        let mut regular = merge(&self.spec.containers, &self.status.container_statuses, &theirs.container_statuses);
        regular.iter_mut().for_each(|statuses| statuses.sort_by(|one, other| one.name.cmp(&other.name)));
        let debug = self.spec.ephemeral_containers.iter().flatten().filter_map(|container| {
            find(theirs.ephemeral_container_statuses.as_ref(), &container.name)
                .or(find(self.status.ephemeral_container_statuses.as_ref(), &container.name))
                .cloned()
        });
        self.status.ephemeral_container_statuses = non_empty(debug.collect());
        (self.status.init_container_statuses, self.status.container_statuses) = (init, regular);
    }

    fn copy_conditions(&mut self, pod: &Pod, foreign: &ForeignPod) {
        let because = |fine: bool, reason, message: &str| if fine { Ok(()) } else { Err((reason, message.to_owned())) };
        self.set("PodReadyToStartContainers", because(holds(pod, "PodReadyToStartContainers"), "", ""));
        self.set("PodScheduled", Ok(()));
        let init = || self.spec.init_containers.iter().flatten();
        let is_sidecar = |container: &&Container| container.restart_policy.as_deref() == Some("Always");
        let status_of = |name| {
            find(self.status.init_container_statuses.as_ref(), name)
                .or(find(self.status.container_statuses.as_ref(), name))
        };
        let list = |containers: Vec<&Container>| {
            containers.iter().map(|container| container.name.as_str()).collect::<Vec<_>>().join(" ")
        };
        let is_complete = |container: &&Container| {
            let status = find(self.status.init_container_statuses.as_ref(), &container.name);
            status.is_some_and(|status| if is_sidecar(container) { status.started == Some(true) } else { status.ready })
        };
        let incomplete = list(init().filter(|container| !is_complete(container)).collect());
        let serving = init().filter(is_sidecar).chain(&self.spec.containers);
        let unready =
            list(serving.filter(|container| !status_of(&container.name).is_some_and(|status| status.ready)).collect());
        let is_initialized = holds(pod, "Initialized") || holds(self.home, "Initialized");
        self.set(
            "Initialized",
            because(
                is_initialized,
                "ContainersNotInitialized",
                &format!("containers with incomplete status: [{incomplete}]"),
            ),
        );
        let containers = because(
            holds(pod, "ContainersReady"),
            "ContainersNotReady",
            &format!("containers with unready status: [{unready}]"),
        );
        self.set("ContainersReady", containers.clone());
        let fault = |gate: &String| match condition(self.home, gate).map(|found| found.status.as_str()) {
            Some("True") => None,
            Some(status) => Some(format!("the status of pod readiness gate \"{gate}\" is not \"True\", but {status}")),
            None => Some(format!("corresponding condition of pod readiness gate \"{gate}\" does not exist.")),
        };
        let closed: Vec<_> =
            self.spec.readiness_gates.iter().flatten().filter_map(|gate| fault(&gate.condition_type)).collect();
        // When its node is lost, only the pod's Ready condition changes.
        let node_is_fine = holds(pod, "Ready")
            || condition(pod, "Ready").and_then(|ready| ready.reason.as_deref()) == Some("ReadinessGatesNotReady");
        let staying = !foreign.is_deleting() || self.home.metadata.deletion_timestamp.is_some();
        let ready = containers
            .and(because(staying, "ForeignPodLeaving", "the peer is removing the pod"))
            .and(because(node_is_fine, "ForeignNodeNotReady", "the pod's node on the peer is not ready"))
            .and(because(closed.is_empty(), "ReadinessGatesNotReady", &closed.join(", ")));
        self.set("Ready", ready);

        for kind in [RESIZE_PENDING, "PodResizeInProgress"] {
            self.put(kind, condition(pod, kind).cloned());
        }
    }

    fn await_replacement(&mut self, last: Option<&ForeignPod>) {
        last.into_iter().for_each(|last| self.follow(last));
        if last.is_none_or(|last| !last.is_deleting() || last.phase.is_final() || last.deletion_grace == Some(0)) {
            self.stop_containers();
            // The peer may give the address to another pod.
            self.copy_addresses(&PodStatus::default());
        }
        self.set_unready(("ForeignPodReplaced", "the pod is being replaced on the peer".to_owned()));
    }

    /// Says as a kubelet does that the pod keeps its size. That is no reason of the pod as a whole.
    fn refuse_resize(&mut self, refusal: &Cause) {
        let earlier = condition(self.home, RESIZE_PENDING).and_then(|old| old.last_transition_time.clone());
        self.put(RESIZE_PENDING, Some(holding(RESIZE_PENDING, refusal, earlier.unwrap_or(self.now.clone()))));
        self.status.reason = None;
        self.status.message = None;
    }

    fn end(&mut self, last: Option<&ForeignPod>, ending: Ending, blocker: Option<&Cause>) {
        last.into_iter().for_each(|last| self.follow(last));
        self.stop_containers();
        let pod = last.map(|last| last.object.open()).unwrap_or_default();
        let theirs = pod.status.clone().unwrap_or_default();
        let succeeded = ending == Ending::Natural && last.is_some_and(|last| last.phase == Phase::Succeeded);
        self.status.phase = Some(if succeeded { Phase::Succeeded } else { Phase::Failed }.name().to_owned());
        (self.status.reason, self.status.message) = (theirs.reason.map(shorten), theirs.message.map(shorten));
        if self.status.container_statuses.is_some() {
            self.set_unready((if succeeded { "PodCompleted" } else { "PodFailed" }, String::new()));
            self.set("PodReadyToStartContainers", Err(Why::default()));
        }
        if let Some(initialized) =
            condition(self.home, "Initialized").or(condition(&pod, "Initialized")).filter(|_| succeeded)
        {
            let reason = Some("PodCompleted".to_owned());
            self.put(
                "Initialized",
                Some(PodCondition { status: status_text(true), reason, message: None, ..initialized.clone() }),
            );
        }
        match ending {
            Ending::Natural => {}
            Ending::Evicted => {
                self.status.reason = Some("Evicted".to_owned());
                self.status.message = Some("The pod's local storage exceeded its limit.".to_owned());
            }
            Ending::Deadline => {
                self.status.reason = Some("DeadlineExceeded".to_owned());
                self.status.message = Some("Pod was active on the node longer than the specified deadline".to_owned());
            }
            Ending::GivenUp => {
                self.status.reason = blocker.map(|why| why.reason.name().to_owned());
                self.status.message = blocker.map(|why| why.message.clone());
                self.put("DisruptionTarget", blocker.map(|why| holding("DisruptionTarget", why, self.now.clone())));
            }
            Ending::Disrupted => {
                let disruption = condition(self.home, "DisruptionTarget")
                    .filter(|_| super::hand_back::is_marked(self.home))
                    .or(condition(&pod, "DisruptionTarget"))
                    .filter(|theirs| theirs.status == "True")
                    .cloned()
                    .unwrap_or_else(|| PodCondition {
                        type_: "DisruptionTarget".to_owned(),
                        status: status_text(true),
                        reason: Some("ForeignPodLost".to_owned()),
                        message: Some("The pod was removed on the peer before it finished.".to_owned()),
                        last_transition_time: Some(self.now.clone()),
                        ..PodCondition::default()
                    });

                self.status.reason = self.status.reason.take().or(disruption.reason.clone());
                self.status.message = self.status.message.take().or(disruption.message.clone());
                self.put("DisruptionTarget", Some(disruption));
            }
        }
    }

    /// Reports running containers as a kubelet reports those that it cannot find.
    fn stop_containers(&mut self) {
        let (home, status) = (self.home.status.as_ref(), &mut self.status);
        let stored = [
            home.map(|home| &home.init_container_statuses),
            home.map(|home| &home.container_statuses),
            home.map(|home| &home.ephemeral_container_statuses),
        ];
        for (statuses, stored) in [
            &mut status.init_container_statuses,
            &mut status.container_statuses,
            &mut status.ephemeral_container_statuses,
        ]
        .into_iter()
        .zip(stored)
        {
            for status in statuses
                .iter_mut()
                .flatten()
                .filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()))
            {
                let known =
                    stored.and_then(|stored| find(stored.as_ref(), &status.name)?.state.as_ref()?.terminated.clone());
                let terminated = known.unwrap_or_else(|| ContainerStateTerminated {
                    exit_code: 137,
                    reason: Some("ContainerStatusUnknown".to_owned()),
                    message: Some("The container's pod is gone from the peer".to_owned()),
                    started_at: status.state.as_ref().and_then(|state| state.running.as_ref()?.started_at.clone()),
                    finished_at: Some(self.now.clone()),
                    ..ContainerStateTerminated::default()
                });
                (status.state, status.ready, status.started) = (
                    Some(ContainerState { terminated: Some(terminated), ..ContainerState::default() }),
                    false,
                    Some(false),
                );
            }
        }
    }

    fn set_unready(&mut self, reason: Why) {
        self.set("ContainersReady", Err(reason.clone()));
        self.set("Ready", Err(reason));
    }

    fn set(&mut self, kind: &str, condition_status: Result<(), Why>) {
        let status = status_text(condition_status.is_ok());
        let since = condition(self.home, kind)
            .filter(|old| old.status == status)
            .and_then(|old| old.last_transition_time.clone());
        let (reason, message) = condition_status.err().unwrap_or_default();
        let said = |text: String| Some(text).filter(|text| !text.is_empty());
        let new = PodCondition {
            type_: kind.to_owned(),
            status,
            reason: said(reason.to_owned()),
            message: said(message),
            last_transition_time: since.or(Some(self.now.clone())),
            ..PodCondition::default()
        };
        self.put(kind, Some(new));
    }

    /// Other writers' conditions stay, and so does the order.
    fn put(&mut self, kind: &str, new: Option<PodCondition>) {
        let observed_generation = condition(self.home, kind).and_then(|old| old.observed_generation);
        let new = new.map(|new| PodCondition { observed_generation, ..new });
        let conditions = self.status.conditions.get_or_insert_default();
        match (conditions.iter().position(|condition| condition.type_ == kind), new) {
            (Some(index), Some(new)) => conditions[index] = new,
            (Some(index), None) => drop(conditions.remove(index)),
            (None, new) => conditions.extend(new),
        }
    }
}

fn holding(kind: &str, why: &Cause, since: Time) -> PodCondition {
    PodCondition {
        type_: kind.to_owned(),
        status: status_text(true),
        reason: Some(why.reason.name().to_owned()),
        message: Some(why.message.clone()),
        last_transition_time: Some(since),
        ..PodCondition::default()
    }
}

fn find<'a>(statuses: Option<&'a Vec<ContainerStatus>>, name: &str) -> Option<&'a ContainerStatus> {
    statuses?.iter().find(|status| status.name == name)
}

fn waiting(name: &str, image: Option<&str>) -> ContainerStatus {
    let waiting = ContainerStateWaiting { reason: Some("ContainerCreating".to_owned()), message: None };
    let state = Some(ContainerState { waiting: Some(waiting), ..ContainerState::default() });
    ContainerStatus {
        name: name.to_owned(),
        image: image.unwrap_or_default().to_owned(),
        state,
        started: Some(false),
        ..ContainerStatus::default()
    }
}
