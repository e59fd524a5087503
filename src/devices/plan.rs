//! Which of a node's devices a claim would get. Devices are counted, never mirrored: each scheduler allocates its own.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodResourceClaim, PodSpec};
use k8s_openapi::api::resource::v1::{DeviceRequest, DeviceSelector, ResourceClaimSpec};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::selector;
use crate::api::keys;
use crate::k8s::object::{MetaExt, non_empty};
use crate::k8s::raw::{Projection, Raw, Unreadable};
use crate::model::node::partition::NodeSummary;
use crate::model::pod::references::claims_of;

/// Kubernetes allows no more selectors in a list, nor devices in a claim.
const MOST: usize = 32;
const MOST_DEVICES_IN_A_SLICE: usize = 128;
const REMEMBERED_SELECTORS: usize = 64;

/// One ResourceSlice.
pub struct Slice {
    node: Option<Box<str>>,
    driver: Box<str>,
    pool: Pool,
    /// Those without a taint, each with its JSON.
    devices: Vec<(DeviceOutline, Box<RawValue>)>,
    /// Evaluating a selector is costly, and a slice does not change.
    selected: Mutex<HashMap<Arc<str>, Vec<bool>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SliceOutline {
    node_name: Option<Box<str>>,
    driver: Box<str>,
    pool: Pool,
    devices: Vec<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pool {
    name: Box<str>,
    generation: i64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeviceOutline {
    name: Box<str>,
    allow_multiple_allocations: bool,
    taints: Vec<TaintOutline>,
}

#[derive(Deserialize)]
struct TaintOutline {
    effect: Box<str>,
}

impl Projection for Slice {
    fn read(slice: &Raw) -> Result<Self, Unreadable> {
        let (SliceOutline { node_name, driver, pool, devices }, IgnoredAny) = slice.spec_and_status()?;
        let outlined =
            devices.into_iter().take(MOST_DEVICES_IN_A_SLICE).map(|json| Ok((serde_json::from_str(json.get())?, json)));
        let mut devices: Vec<(DeviceOutline, _)> = outlined.collect::<Result<_, Unreadable>>()?;
        devices.retain(|(device, _)| device.taints.iter().all(|taint| &*taint.effect == "None"));
        Ok(Self { node: node_name, driver, pool, devices, selected: Mutex::default() })
    }

    fn heap_bytes(&self) -> usize {
        let devices: usize = self.devices.iter().map(|(_, json)| 2 * json.get().len() + 128).sum();
        devices + self.driver.len() + self.pool.name.len() + self.node.as_deref().map_or(0, str::len)
    }
}

fn expressions(selectors: Option<Vec<DeviceSelector>>) -> Vec<Arc<str>> {
    selectors.into_iter().flatten().take(MOST).filter_map(|selector| Some(selector.cel?.expression.into())).collect()
}

/// One DeviceClass.
pub struct Class {
    selectors: Vec<Arc<str>>,
    extended_resource: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClassOutline {
    selectors: Option<Vec<DeviceSelector>>,
    extended_resource_name: Option<String>,
}

impl Projection for Class {
    fn read(class: &Raw) -> Result<Self, Unreadable> {
        let (outline, IgnoredAny): (ClassOutline, _) = class.spec_and_status()?;
        let mut selectors = expressions(outline.selectors);
        selectors.retain(|expression| selector::is_cheap(expression));
        Ok(Self {
            selectors,
            extended_resource: outline.extended_resource_name.filter(|name| name.contains('/') && name.len() <= 317),
        })
    }

    fn heap_bytes(&self) -> usize {
        512 + self.selectors.iter().map(|expression| expression.len()).sum::<usize>()
    }
}

#[derive(Debug, PartialEq)]
struct Request {
    class: String,
    selectors: Vec<Arc<str>>,
    /// `None` asks for all that a node has.
    count: Option<usize>,
}

/// One ResourceClaim.
#[derive(Debug, PartialEq)]
pub struct Claim {
    pub name: Box<str>,
    pub uid: Box<str>,
    /// The UID of the claim at home, if this is a copy.
    source: Option<Box<str>>,
    /// Each request, as its alternatives in order.
    requests: Vec<Vec<Request>>,
    pub wants_admin_access: bool,
    allocation: Option<Vec<Allocated>>,
    /// The scheduler made it for a pod that asks for an extended resource.
    is_for_extended_resource: bool,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Allocated {
    driver: Box<str>,
    pool: Box<str>,
    device: Box<str>,
    #[serde(default)]
    admin_access: bool,
}

#[derive(Default, Deserialize)]
struct ClaimStatusOutline {
    allocation: Option<AllocationOutline>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllocationOutline {
    devices: ResultsOutline,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResultsOutline {
    results: Vec<Allocated>,
}

pub fn wants_admin_access(spec: &ResourceClaimSpec) -> bool {
    let mut requests = spec.devices.iter().flat_map(|devices| &devices.requests).flatten();
    requests.any(|request| request.exactly.as_ref().is_some_and(|exactly| exactly.admin_access == Some(true)))
}

fn alternatives(request: DeviceRequest) -> Vec<Request> {
    let of = |class, selectors, mode: Option<String>, count: Option<i64>| {
        let count =
            (mode.as_deref() != Some("All")).then(|| usize::try_from(count.unwrap_or(1)).unwrap_or(0).min(MOST + 1));
        Request { class, selectors: expressions(selectors), count }
    };
    let exactly = request.exactly.map(|own| of(own.device_class_name, own.selectors, own.allocation_mode, own.count));
    let listed = request
        .first_available
        .into_iter()
        .flatten()
        .map(|own| of(own.device_class_name, own.selectors, own.allocation_mode, own.count));
    exactly.into_iter().chain(listed).collect()
}

impl Projection for Claim {
    fn read(claim: &Raw) -> Result<Self, Unreadable> {
        let (spec, status): (ResourceClaimSpec, ClaimStatusOutline) = claim.spec_and_status()?;
        let metadata = &claim.metadata;
        Ok(Self {
            name: metadata.name().into(),
            uid: metadata.uid().into(),
            source: metadata.label(keys::SOURCE_UID).map(Box::from),
            wants_admin_access: wants_admin_access(&spec),
            requests: spec
                .devices
                .into_iter()
                .filter_map(|devices| devices.requests)
                .flatten()
                .map(alternatives)
                .collect(),
            allocation: status.allocation.map(|allocation| allocation.devices.results),
            is_for_extended_resource: metadata.annotation("resource.kubernetes.io/extended-resource-claim")
                == Some("true"),
        })
    }

    fn heap_bytes(&self) -> usize {
        let requests =
            self.requests.iter().flatten().map(|request| {
                96 + request.class.len() + request.selectors.iter().map(|text| text.len()).sum::<usize>()
            });
        let allocated =
            self.allocation.iter().flatten().map(|one| 96 + one.driver.len() + one.pool.len() + one.device.len());
        self.name.len()
            + self.uid.len()
            + self.source.as_deref().map_or(0, str::len)
            + requests.chain(allocated).sum::<usize>()
    }
}

impl Claim {
    pub fn is_allocated(&self) -> bool {
        self.allocation.is_some()
    }

    /// The fewest devices that would do.
    pub fn least(&self) -> usize {
        self.requests.iter().filter_map(|request| request.iter().map(|one| one.count.unwrap_or(1)).min()).sum()
    }
}

impl std::fmt::Display for Claim {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let words = |request: &Request| {
            format!("{} of class {}", request.count.map_or("all".to_owned(), |count| count.to_string()), request.class)
        };
        let requests: Vec<_> =
            self.requests.iter().map(|request| request.iter().map(words).collect::<Vec<_>>().join(" or ")).collect();
        formatter.write_str(&requests.join(" and "))
    }
}

/// One device of a node.
#[derive(Clone, Copy)]
pub struct Device<'a> {
    slice: &'a Slice,
    index: usize,
    pub is_free: bool,
    /// A pod has it as an extended resource, and so counts it in its own requests.
    is_extended_resource: bool,
}

impl Device<'_> {
    fn is_selected(&self, expression: &Arc<str>) -> bool {
        let Slice { driver, devices, selected, .. } = self.slice;
        let mut selected = selected.lock();
        if selected.len() >= REMEMBERED_SELECTORS && !selected.contains_key(expression) {
            selected.clear();
        }
        let described = devices.iter().map(|(_, json)| serde_json::from_str(json.get()).unwrap_or_default());
        selected
            .entry(expression.clone())
            .or_insert_with(|| selector::evaluate(expression, driver, &described.collect::<Vec<_>>()))[self.index]
    }

    fn has_metadata_of_others(&self) -> bool {
        self.slice.devices[self.index].0.allow_multiple_allocations
    }

    pub fn take(&mut self) {
        self.is_free = self.has_metadata_of_others();
    }
}

/// All of one cluster's.
#[derive(Default)]
pub struct Devices {
    slices: Vec<Arc<Slice>>,
    classes: BTreeMap<String, Arc<Class>>,
    claims: Vec<Arc<Claim>>,
    /// The UIDs of the allocated claims, and of their sources.
    allocated: HashSet<Box<str>>,
}

impl Devices {
    pub fn new(slices: Vec<Arc<Slice>>, classes: BTreeMap<String, Arc<Class>>, mut claims: Vec<Arc<Claim>>) -> Self {
        claims.retain(|claim| claim.is_allocated());
        let allocated = claims.iter().flat_map(|claim| claim.source.iter().chain([&claim.uid])).cloned().collect();
        Self { slices, classes, claims, allocated }
    }

    /// Only devices that are local to one node count, and only those of each pool's newest generation.
    pub fn by_node(&self) -> HashMap<&str, Vec<Device<'_>>> {
        let mut newest = HashMap::new();
        let mut taken = HashMap::new();
        let mut nodes = HashMap::<_, Vec<_>>::new();
        for Slice { driver, pool, .. } in self.slices.iter().map(AsRef::as_ref) {
            newest
                .entry((driver, &pool.name))
                .and_modify(|known| *known = pool.generation.max(*known))
                .or_insert(pool.generation);
        }
        for claim in &self.claims {
            let results = claim.allocation.iter().flatten().filter(|result| !result.admin_access);
            taken.extend(
                results.map(|result| ((&result.driver, &result.pool, &result.device), claim.is_for_extended_resource)),
            );
        }
        for slice in
            self.slices.iter().filter(|slice| newest[&(&slice.driver, &slice.pool.name)] == slice.pool.generation)
        {
            let Some(node) = slice.node.as_deref() else { continue };
            nodes.entry(node).or_default().extend(slice.devices.iter().enumerate().map(|(index, (device, _))| {
                let holder = taken.get(&(&slice.driver, &slice.pool.name, &device.name));
                Device {
                    slice,
                    index,
                    is_free: holder.is_none() || device.allow_multiple_allocations,
                    is_extended_resource: holder == Some(&true),
                }
            }));
        }
        nodes
    }

    /// Whether this claim of home's has its devices here already.
    pub fn has_allocated(&self, claim: &Claim) -> bool {
        self.allocated.contains(&claim.uid)
    }

    /// The class of a request for none of whose alternatives there is one.
    pub fn missing_class<'a>(&self, claim: &'a Claim) -> Option<&'a str> {
        let unknown =
            claim.requests.iter().find(|request| request.iter().all(|one| !self.classes.contains_key(&one.class)))?;
        Some(&unknown.first()?.class)
    }

    /// The devices of one node that would satisfy all of the claims.
    pub fn allocate<'c>(&self, claims: impl Iterator<Item = &'c Claim>, devices: &[Device]) -> Option<Vec<usize>> {
        let mut matching = Matching { options: Vec::new(), holders: vec![None; devices.len()] };
        for request in claims.flat_map(|claim| &claim.requests) {
            matching = request.iter().find_map(|alternative| self.extended(&matching, alternative, devices))?;
        }
        Some((0..devices.len()).filter(|index| matching.holders[*index].is_some()).collect())
    }

    fn extended(&self, matching: &Matching, request: &Request, devices: &[Device]) -> Option<Matching> {
        let selectors = self.classes.get(&request.class)?.selectors.iter().chain(&request.selectors);
        let selected: Vec<_> = (0..devices.len())
            .filter(|index| selectors.clone().all(|expression| devices[*index].is_selected(expression)))
            .collect();
        let count = Some(request.count.unwrap_or(selected.len().max(1))).filter(|count| *count <= MOST)?;
        let mut matching = matching.clone();
        let free: Vec<_> = selected.into_iter().filter(|index| devices[*index].is_free).collect();
        for _ in 0..count {
            matching.options.push(free.clone());
            matching.assign(matching.options.len() - 1, &mut vec![false; devices.len()]).then_some(())?;
        }
        Some(matching)
    }

    /// The nodes, each with its devices of the classes that stand for an extended resource which it does not list itself.
    pub fn with_extended_resources(&self, mut nodes: Vec<Arc<NodeSummary>>) -> Vec<Arc<NodeSummary>> {
        let classes: Vec<_> = self
            .classes
            .values()
            .filter_map(|class| Some((class.extended_resource.as_ref()?, class)))
            .take(MOST)
            .collect();
        let devices = if classes.is_empty() { HashMap::new() } else { self.by_node() };
        for node in &mut nodes {
            let Some(own) = devices.get(node.name.as_str()) else { continue };
            for (name, class) in &classes {
                let of_class =
                    own.iter().filter(|device| class.selectors.iter().all(|expression| device.is_selected(expression)));
                if node.allocatable.get(name) == 0 && of_class.clone().next().is_some() {
                    let count = of_class.filter(|device| device.is_free || device.is_extended_resource).count();
                    Arc::make_mut(node).allocatable.set(name, count as i128 * 1000);
                }
            }
        }
        nodes
    }
}

/// Gives each wanted device one of its options, and none twice.
#[derive(Clone)]
struct Matching {
    options: Vec<Vec<usize>>,
    holders: Vec<Option<usize>>,
}

impl Matching {
    /// An earlier request gives up its device if it can take another.
    fn assign(&mut self, wanted: usize, tried: &mut [bool]) -> bool {
        let options = self.options[wanted].clone();
        let unheld = options.iter().copied().find(|device| self.holders[*device].is_none());
        let found = unheld.or_else(|| {
            let mut yields = |device: &usize| {
                !std::mem::replace(&mut tried[*device], true)
                    && self.holders[*device].is_some_and(|holder| self.assign(holder, tried))
            };
            options.into_iter().find(|device| yields(device))
        });
        found.inspect(|device| self.holders[*device] = Some(wanted)).is_some()
    }
}

/// Has the foreign pod name the copy of each claim, also of those that home made from a template.
pub fn rewrite(home: &Pod, spec: &mut PodSpec) -> Option<()> {
    let named = |(name, claim): (&str, &str)| PodResourceClaim {
        name: name.to_owned(),
        resource_claim_name: Some(claim.to_owned()),
        resource_claim_template_name: None,
    };
    spec.resource_claims = non_empty(claims_of(home)?.into_iter().map(named).collect());
    Some(())
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{project, real_node, yaml};

    /// A slice whose devices, named 0, 1 and so on, are of these models.
    pub fn slice(node: &str, generation: i64, models: &str) -> Arc<Slice> {
        let device = |(index, model): (usize, char)| {
            let taints = json!(Vec::from_iter((model == '!').then(|| json!({"effect": "NoSchedule"}))));
            json!({"name": index.to_string(), "attributes": {"model": {"string": model}}, "taints": taints})
        };
        let devices: Vec<_> = models.chars().enumerate().map(device).collect();
        Arc::new(project(
            &json!({"spec": {"nodeName": node, "driver": "gpu.io", "pool": {"name": node, "generation": generation}, "devices": devices}}),
        ))
    }

    pub fn cluster(slices: Vec<Arc<Slice>>, claims: Vec<Arc<Claim>>) -> Devices {
        let class = yaml(
            r#"spec: {extendedResourceName: gpu.io/gpu, selectors: [{cel: {expression: "device.driver == 'gpu.io'"}}]}"#,
        );
        Devices::new(slices, [("gpu".to_owned(), Arc::new(project(&class)))].into(), claims)
    }

    /// In the requests, `$A` selects the model A.
    pub fn claim(name: &str, requests: &str) -> Arc<Claim> {
        let requests = ["A", "B"].iter().fold(requests.replace("class:", "deviceClassName:"), |text, model| {
            text.replace(
                &format!("${model}"),
                &format!(r#"selectors: [{{cel: {{expression: "device.attributes['gpu.io'].model == '{model}'"}}}}]"#),
            )
        });
        Arc::new(project(&yaml(&format!(
            "{{metadata: {{name: {name}, uid: {name}}}, spec: {{devices: {{requests: [{requests}]}}}}}}"
        ))))
    }

    fn holding(device: &str, metadata: &str) -> Arc<Claim> {
        let results = format!("[{{driver: gpu.io, pool: 'n', device: '{device}'}}]");
        Arc::new(project(&yaml(&format!(
            "{{metadata: {{{metadata}}}, status: {{allocation: {{devices: {{results: {results}}}}}}}}}"
        ))))
    }

    #[test]
    fn a_node_satisfies_counts_selectors_and_several_requests_at_once() {
        let devices = cluster(vec![slice("n", 1, "AAAAAAAA"), slice("n", 2, "ABBB!")], vec![holding("3", "")]);
        let own = &devices.by_node()["n"];
        for (requests, expected) in [
            ("{exactly: {class: gpu, count: 3}}", Some(vec![0, 1, 2])),
            ("{exactly: {class: gpu, count: 4}}", None),
            ("{exactly: {class: gpu, $B}}", Some(vec![1])),
            ("{exactly: {class: gpu, count: 2}}, {exactly: {class: gpu, $A}}", Some(vec![0, 1, 2])),
            ("{exactly: {class: gpu, $A}}, {exactly: {class: gpu, $A}}", None),
            ("{firstAvailable: [{class: gpu, count: 2, $A}, {class: gpu, count: 2, $B}]}", Some(vec![1, 2])),
            ("{exactly: {class: gpu, allocationMode: All, $A}}", Some(vec![0])),
            ("{exactly: {class: gpu, allocationMode: All, $B}}", None),
            ("{exactly: {class: other}}", None),
        ] {
            assert_eq!(devices.allocate([&*claim("c", requests)].into_iter(), own), expected, "{requests}");
        }
    }

    #[test]
    fn a_class_adds_its_extended_resource_less_what_claims_hold() {
        let extended = "annotations: {resource.kubernetes.io/extended-resource-claim: 'true'}";
        let devices = cluster(
            vec![slice("n", 1, "AAAA"), slice("plugin", 1, "AA")],
            vec![holding("0", ""), holding("1", extended)],
        );
        let nodes = [("n", "{}"), ("plugin", "{gpu.io/gpu: 9}"), ("plain", "{}")]
            .map(|(name, room)| Arc::new(real_node(name, "{}", "[]", room)));
        let counts: Vec<_> = devices
            .with_extended_resources(nodes.into())
            .iter()
            .map(|node| node.allocatable.get("gpu.io/gpu") / 1000)
            .collect();
        assert_eq!(counts, [3, 9, 0]);
    }
}
