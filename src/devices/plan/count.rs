//! Counts a cluster's devices, and fits claims on those of one node.
//!
//! A *remote* device is not local to one node, such as one that is attached over a network. Where those are and who
//! holds them is left to the scheduler. So are the counters of partitions, and the capacity of a shared device.
//!
//! A request's *alternatives* are its `firstAvailable` entries, or else the request itself. A selector is *vague* if we
//! did not understand all of it, so it may select too much.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::claim::{Alternative, Claim, Request};
use super::matching::Matching;
use super::selector::Selector;
use super::supply::{Class, Published, Slice};
use crate::account::names::is_qualified;
use crate::model::node::partition::NodeSummary;

/// With this before its name, any class can be requested as an extended resource.
const CLASS_RESOURCE_PREFIX: &str = "deviceclass.resource.kubernetes.io/";
/// The most extended resources that a node gets for DeviceClasses, which leaves room for its own resources.
const MOST_EXTENDED_RESOURCES: usize = 128;
/// If counting the extended resources would take more tests of a device, only drivers are compared.
const MOST_TESTS: usize = 200_000;
/// A node with more devices than this is taken to fit any claim.
const MOST_DEVICES_ON_A_NODE: usize = 2048;

/// One device of a node.
#[derive(Clone, Copy)]
pub struct Device<'a> {
    driver: &'a str,
    published: &'a Published,
    pub is_free: bool,
    /// A pod has the device as an extended resource, and so counts it in its own requests.
    is_extended_resource: bool,
}

impl Device<'_> {
    pub fn take(&mut self) {
        self.is_free = self.published.is_shared;
    }

    fn is_selected(&self, selector: &Selector) -> bool {
        selector.selects(self.driver, &self.published.attributes)
    }

    fn suits(&self, class: &Class, alternative: &Alternative) -> bool {
        self.is_free
            && (!self.published.is_tainted || alternative.has_tolerations)
            && self.is_selected(&class.selector)
            && self.is_selected(&alternative.selector)
    }

    fn is_allocatable(&self) -> bool {
        !self.published.is_tainted && (self.is_free || self.is_extended_resource)
    }
}

/// How many devices each driver has.
#[derive(Default)]
struct Tally<'a> {
    by_driver: HashMap<Cow<'a, str>, usize>,
    total: usize,
}

impl<'a> Tally<'a> {
    fn add(&mut self, driver: impl Into<Cow<'a, str>>, count: usize) {
        *self.by_driver.entry(driver.into()).or_default() += count;
        self.total += count;
    }

    /// The most devices that the selector could select.
    fn most(&self, selector: &Selector) -> usize {
        match selector.driver.as_deref() {
            Some(driver) => self.by_driver.get(driver).copied().unwrap_or(0),
            None => self.total,
        }
    }
}

/// What a request needs of one node, at the least.
struct Need {
    count: usize,
    /// The indexes of the node's devices that would satisfy the request.
    options: Vec<usize>,
    /// The scheduler would choose among the same devices: only one alternative fits, and its selectors are fully
    /// understood.
    is_certain: bool,
}

/// All of one cluster's devices.
#[derive(Default)]
pub struct Devices {
    /// The slices of each pool's newest generation.
    slices: Vec<Arc<Slice>>,
    remote: Tally<'static>,
    classes: BTreeMap<String, Arc<Class>>,
    /// The claims that are allocated.
    claims: Vec<Arc<Claim>>,
    /// The UIDs of those claims, and of their sources.
    allocated: HashSet<Box<str>>,
}

fn newest(slices: &[Arc<Slice>]) -> Vec<Arc<Slice>> {
    let mut generations = HashMap::new();
    for slice in slices {
        let generation = generations.entry((&slice.driver, &slice.pool.name)).or_insert(i64::MIN);
        *generation = slice.pool.generation.max(*generation);
    }
    let is_newest = |slice: &&Arc<Slice>| generations[&(&slice.driver, &slice.pool.name)] == slice.pool.generation;
    slices.iter().filter(is_newest).cloned().collect()
}

impl Devices {
    pub fn new(
        mut slices: Vec<Arc<Slice>>,
        classes: BTreeMap<String, Arc<Class>>,
        mut claims: Vec<Arc<Claim>>,
    ) -> Self {
        slices = newest(&slices);
        let mut remote = Tally::default();
        for slice in &slices {
            remote.add(slice.driver.to_string(), slice.devices.iter().filter(|device| device.node.is_none()).count());
        }
        claims.retain(|claim| claim.is_allocated());
        let allocated = claims.iter().flat_map(|claim| claim.source.iter().chain([&claim.uid])).cloned().collect();
        Self { slices, remote, classes, claims, allocated }
    }

    /// The devices that are local to each node.
    pub fn by_node(&self) -> HashMap<&str, Vec<Device<'_>>> {
        let mut holders = HashMap::new();
        for claim in &self.claims {
            for result in claim.allocation.iter().flatten().filter(|result| !result.admin_access) {
                holders.insert((&result.driver, &result.pool, &result.device), claim);
            }
        }
        let mut nodes = HashMap::<_, Vec<_>>::new();
        for slice in &self.slices {
            for published in &slice.devices {
                let Some(node) = published.node.as_deref() else { continue };
                let holder = holders.get(&(&slice.driver, &slice.pool.name, &published.name));
                nodes.entry(node).or_default().push(Device {
                    driver: &slice.driver,
                    published,
                    is_free: holder.is_none() || published.is_shared,
                    is_extended_resource: holder.is_some_and(|claim| claim.is_for_extended_resource),
                });
            }
        }
        nodes
    }

    /// Whether this claim of home's has its devices here already.
    pub fn has_allocated(&self, claim: &Claim) -> bool {
        self.allocated.contains(&claim.uid)
    }

    /// The name of a missing DeviceClass, if the claim has a request whose alternatives all name missing classes.
    pub fn missing_class<'a>(&self, claim: &'a Claim) -> Option<&'a str> {
        let has_class = |alternative: &Alternative| self.classes.contains_key(&alternative.class);
        let request = claim.requests.iter().find(|request| !request.alternatives.iter().any(has_class))?;
        Some(&request.alternatives.first()?.class)
    }

    /// The indexes of the devices to count as taken, or `None` if the claims cannot all fit on a node with these
    /// devices. A request whose `Need` is not certain takes none, since a wrong guess could shut a later pod out.
    pub fn allocate<'c>(&self, claims: impl Iterator<Item = &'c Claim>, devices: &[Device]) -> Option<Vec<usize>> {
        if devices.len() > MOST_DEVICES_ON_A_NODE {
            return Some(Vec::new());
        }
        let mut matching = Matching::new(devices.len());
        let mut certain = Vec::new();
        for request in claims.flat_map(|claim| &claim.requests) {
            let need = self.need(request, devices)?;
            let index = matching.add(need.count, need.options)?;
            if need.is_certain {
                certain.push(index);
            }
        }
        let is_taken = |device: &usize| matching.holders[*device].is_some_and(|holder| certain.contains(&holder));
        Some((0..devices.len()).filter(is_taken).collect())
    }

    /// Joins the alternatives that could each fit alone: the smallest count, out of the devices of any of them.
    fn need(&self, request: &Request, devices: &[Device]) -> Option<Need> {
        let mut needs = request.alternatives.iter().filter_map(|alternative| self.need_of(alternative, devices));
        let mut joined = needs.next()?;
        for need in needs {
            joined.count = joined.count.min(need.count);
            joined.options.extend(need.options);
            joined.is_certain = false;
        }
        Some(joined)
    }

    fn need_of(&self, alternative: &Alternative, devices: &[Device]) -> Option<Need> {
        let class = self.classes.get(&alternative.class)?;
        // Remote and shared devices are never counted as taken, so each that may suit lowers the count to be found.
        let mut uncontested = self.remote.most(&class.selector).min(self.remote.most(&alternative.selector));
        let mut options = Vec::new();
        for (index, device) in devices.iter().enumerate().filter(|(_, device)| device.suits(class, alternative)) {
            if device.published.is_shared {
                uncontested += 1;
            } else {
                options.push(index);
            }
        }
        let count = alternative.least().saturating_sub(uncontested);
        let is_certain = !class.selector.is_vague && !alternative.selector.is_vague;
        (count <= options.len()).then_some(Need { count, options, is_certain })
    }

    /// The names under which a container can request a device of a class. Those that a class states come first.
    fn extended_resources(&self) -> Vec<(String, &Selector)> {
        let stated =
            self.classes.values().filter_map(|class| Some((class.extended_resource.clone()?, &class.selector)));
        let implied =
            self.classes.iter().map(|(name, class)| (format!("{CLASS_RESOURCE_PREFIX}{name}"), &class.selector));
        stated.chain(implied).filter(|(name, _)| is_qualified(name)).take(MOST_EXTENDED_RESOURCES).collect()
    }

    /// The nodes, each with its devices as those extended resources that it does not list itself.
    pub fn with_extended_resources(&self, mut nodes: Vec<Arc<NodeSummary>>) -> Vec<Arc<NodeSummary>> {
        let resources = self.extended_resources();
        if resources.is_empty() {
            return nodes;
        }
        let mut by_node = self.by_node();
        let compares_attributes = resources.len() * by_node.values().map(Vec::len).sum::<usize>() <= MOST_TESTS;
        for node in &mut nodes {
            let own = by_node.remove(node.name.as_str()).unwrap_or_default();
            let mut present = Tally::default();
            let mut allocatable = Tally::default();
            for device in &own {
                present.add(device.driver, 1);
                allocatable.add(device.driver, device.is_allocatable().into());
            }
            for (name, selector) in &resources {
                let remote = self.remote.most(selector);
                if present.most(selector) + remote == 0 || node.allocatable.get(name) > 0 {
                    continue;
                }
                let local = if compares_attributes {
                    own.iter().filter(|device| device.is_allocatable() && device.is_selected(selector)).count()
                } else {
                    allocatable.most(selector)
                };
                Arc::make_mut(node).allocatable.set(name, (local + remote) as i128 * 1000);
            }
        }
        nodes
    }
}
