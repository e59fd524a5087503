//! What is left on a virtual node and on each real node behind it. Home's real nodes are counted in the same way.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1::PodSpec;

use super::candidate::Candidate;
use super::hosts;
use super::hosts::Resident;
use super::snapshot::VirtualNodeInfo;
use crate::devices::plan::{Claim, Device, Devices};
use crate::k8s::resources::{Resources, format_quantity};
use crate::k8s::selector;
use crate::model::node::partition::NodeSummary;
use crate::pods::plan::scheduling;

/// A real node, or one that an autoscaler would add.
#[derive(Clone)]
pub struct Host<'a> {
    pub node: &'a NodeSummary,
    /// Below zero where room is held that others have yet to leave.
    pub free: Resources,
    /// The part of `free` that pods would have to leave first.
    pub displaced: Option<Resources>,
    pub residents: Vec<Resident<'a>>,
    /// Whether any resident has a rule about hosts.
    pub has_rules: bool,
    pub has_devices: bool,
    /// Those that it offers through resource claims.
    pub devices: Vec<Device<'a>>,
}

impl<'a> Host<'a> {
    pub fn new(node: &'a NodeSummary, free: Resources, devices: Vec<Device<'a>>) -> Self {
        let has_devices = !devices.is_empty() || node.allocatable.devices().next().is_some();
        Self { node, free, displaced: None, residents: Vec::new(), has_rules: false, has_devices, devices }
    }

    pub fn is_real(&self) -> bool {
        !self.node.name.is_empty()
    }

    /// What would be left here of the devices that a pod asks for.
    pub fn spare_devices(&self, pod: Resident) -> i128 {
        let extended: i128 = pod.pod.shape.requests.devices().map(|(name, amount)| self.free.get(name) - amount).sum();
        let claimed =
            || self.free_devices() as i128 - pod.claims.iter().map(|claim| claim.least() as i128).sum::<i128>();
        extended + if pod.claims.is_empty() { 0 } else { 1000 * claimed() }
    }

    fn free_devices(&self) -> usize {
        self.devices.iter().filter(|device| device.is_free).count()
    }

    fn displaces(&self, requests: &Resources) -> bool {
        let taken = self.displaced.as_ref();
        taken.is_some_and(|taken| {
            requests.iter().any(|(name, amount)| amount > 0 && amount > self.free.get(name) - taken.get(name))
        })
    }

    /// Devices are packed tightly. Other pods take the emptiest node, as a scheduler would have them.
    fn rank(&self, pod: Resident, spec: &PodSpec, wants_devices: bool) -> HostRank {
        let fit = if wants_devices {
            Fit::WithDevices { spare_devices: Reverse(self.spare_devices(pod)) }
        } else {
            Fit::WithoutDevices { has_no_devices: !self.has_devices, free_cpu: self.free.get("cpu") }
        };
        HostRank {
            displaces_nobody: !self.displaces(&pod.pod.shape.requests),
            is_real: self.is_real(),
            preference: selector::preference(spec, &self.node.name, &self.node.labels),
            fit,
        }
    }
}

/// How good a host is for one pod. Higher is better, and a later field only breaks the ties of those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HostRank {
    displaces_nobody: bool,
    is_real: bool,
    /// The weights of the pod's preferred node affinity that the host satisfies.
    preference: i128,
    fit: Fit,
}

/// How well a pod uses a host's room. The variant depends on the pod, so only like ones are compared.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    WithDevices { spare_devices: Reverse<i128> },
    WithoutDevices { has_no_devices: bool, free_cpu: i128 },
}

#[derive(Clone, Default)]
pub struct NodeInfo<'a> {
    /// `None` for home.
    pub shown: Option<&'a VirtualNodeInfo>,
    /// What home's scheduler counts as free on the virtual node.
    pub free: Resources,
    pub hosts: Vec<Host<'a>>,
    /// The site's, if they may be seen.
    pub devices: Option<&'a Devices>,
    /// How many nodes the autoscaler could add beyond those in `hosts`.
    pub spare_hosts: usize,
    /// Home's pods that are here or on their way, each with its host.
    pub pods: Vec<(Resident<'a>, Option<usize>)>,
}

impl<'a> NodeInfo<'a> {
    /// Runs with the test of a host's labels and taints, and the pod's constraints as its scheduler sees them.
    fn with_admission<T>(&self, pod: Resident, run: impl FnOnce(&dyn Fn(&NodeSummary) -> bool, &PodSpec) -> T) -> T {
        let shape = &pod.pod.shape;
        // The nodes of other pools are not among the hosts, so no terms are needed to keep off them.
        let abroad = self.shown.map(|node| {
            scheduling::constraints_on_peer(&shape.spec, &node.spec, &node.summary.labels, &|_| Vec::new(), &[])
        });
        let spec = abroad.as_ref().unwrap_or(&shape.spec);
        let none = Resources::default();
        // Only a foreign pod is given tolerations for the taints that are named after its resources.
        let tolerated = if abroad.is_some() { &shape.requests } else { &none };
        let admits = |node: &NodeSummary| {
            node.schedulable
                && node.lets_in(spec.tolerations.as_deref().unwrap_or_default(), tolerated)
                && selector::allows_node(spec, &node.name, &node.labels)
        };
        run(&admits, spec)
    }

    /// The devices of this host that the pod's claims would get. One that has its devices already needs none.
    fn allocation(&self, pod: Resident, host: &Host) -> Option<Vec<usize>> {
        if pod.claims.is_empty() {
            return Some(Vec::new());
        }
        let devices = self.devices?;
        let claims = pod.claims.iter().map(AsRef::as_ref);
        let is_held = |claim: &Claim| {
            pod.pod.shares_devices
                && host.residents.iter().flat_map(|other| other.claims).any(|held| held.uid == claim.uid)
        };
        devices.allocate(claims.filter(|claim| !devices.has_allocated(claim) && !is_held(claim)), &host.devices)
    }

    /// The best host that fits the pod, among those that pass the test.
    pub fn host_for(&self, pod: Resident<'a>, is_allowed: impl Fn(&NodeSummary) -> bool) -> Option<usize> {
        let requests = &pod.pod.shape.requests;
        let mut roomy = self.hosts.iter().enumerate().filter(|(_, host)| host.free.covers(requests)).peekable();
        roomy.peek()?;
        self.with_admission(pod, |admits, spec| {
            let keeps_rules = hosts::rules(pod, spec, &self.hosts);
            let wants_devices = pod.wants_devices();
            let mut best = None;
            for (index, host) in roomy {
                let rank = host.rank(pod, spec, wants_devices);
                if best.is_none_or(|(best, _)| rank > best)
                    && admits(host.node)
                    && is_allowed(host.node)
                    && keeps_rules(host)
                    && self.allocation(pod, host).is_some()
                {
                    best = Some((rank, index));
                }
            }
            best.map(|(_, index)| index)
        })
    }

    /// Why no host fits the pod.
    pub fn lack(&self, candidate: &Candidate) -> String {
        let requests = &candidate.shape.requests;
        let open: Vec<_> = self.with_admission(candidate.resident(), |admits, _| {
            self.hosts.iter().filter(|host| admits(host.node)).collect()
        });
        let most = |name: &str| open.iter().map(|host| host.free.get(name)).max().unwrap_or(0).max(0);
        let short = requests.iter().filter(|(name, amount)| *amount > most(name)).map(|(name, amount)| {
            let wanted = format_quantity(name, amount);
            let most = format_quantity(name, most(name));
            format!("wants {wanted} {name}, and the most that one node has free is {most}")
        });
        let short: Vec<_> = short.collect();
        if open.is_empty() {
            "has no ready node that the pod's node selector, affinity and tolerations allow".to_owned()
        } else if !short.is_empty() {
            format!("the pod {}", short.join(", and "))
        } else if open.iter().all(|host| self.allocation(candidate.resident(), host).is_none()) {
            let wanted: Vec<_> = candidate.resident().claims.iter().map(ToString::to_string).collect();
            let most = open.iter().map(|host| host.free_devices()).max().unwrap_or(0);
            format!(
                "the pod wants {} as it selects them, and the most devices that one node has free is {most}",
                wanted.join(" and ")
            )
        } else if open.iter().any(|host| host.free.covers(requests)) {
            "no node with room keeps the rules of spread, affinity, volumes and shared claims".to_owned()
        } else {
            format!("no single node has {requests} free at once")
        }
    }

    /// Keeps one empty host at the end, for as long as the autoscaler could add one.
    pub fn promise_host(&mut self) {
        let is_used_up = self.hosts.last().is_none_or(|last| last.is_real() || !last.residents.is_empty());
        if let Some(promised) =
            self.shown.and_then(|node| node.promised.as_ref()).filter(|_| is_used_up && self.spare_hosts > 0)
        {
            self.hosts.push(Host::new(promised, promised.allocatable.clone(), Vec::new()));
            self.spare_hosts -= 1;
        }
    }

    pub fn add(&mut self, pod: Resident<'a>, host: Option<usize>) {
        self.free.deduct(&pod.pod.shape.requests);
        self.pods.push((pod, host));
        if let Some(host) = host {
            self.settle(pod, host);
        }
    }

    /// Counts a pod on a host alone.
    pub fn settle(&mut self, pod: Resident<'a>, host: usize) {
        let allocation = self.allocation(pod, &self.hosts[host]).unwrap_or_default();
        let host = &mut self.hosts[host];
        for device in allocation {
            host.devices[device].take();
        }
        host.free.deduct(&pod.pod.shape.requests);
        host.has_rules |= pod.pod.shape.has_hostname_rules;
        host.residents.push(pod);
        self.promise_host();
    }

    /// Whether a pod is here that this one must share a host with.
    pub fn has_company_for(&self, pod: Resident<'a>) -> bool {
        self.pods.iter().any(|(other, _)| other.pod.uid != pod.pod.uid && pod.must_join(other))
    }
}
