//! What a store keeps of ResourceSlices and DeviceClasses. An `…Outline` is the part of the JSON that is parsed.

use std::collections::BTreeMap;

use k8s_openapi::api::resource::v1::DeviceSelector;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::selector::{Attribute, Selector, Value};
use crate::account::names::is_qualified;
use crate::k8s::raw::{Projection, Raw, Unreadable};

/// Kubernetes allows no more devices in a slice, nor attributes on a device.
const MOST_DEVICES: usize = 128;
const MOST_ATTRIBUTES: usize = 32;

/// One ResourceSlice.
pub struct Slice {
    pub(super) driver: Box<str>,
    pub(super) pool: Pool,
    pub(super) devices: Vec<Published>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pool {
    pub name: Box<str>,
    pub generation: i64,
}

/// A device as its driver publishes it.
pub(super) struct Published {
    pub name: Box<str>,
    /// `None` if several nodes may reach the device.
    pub node: Option<Box<str>>,
    pub attributes: Vec<Attribute>,
    /// Several requests can have the device at once.
    pub is_shared: bool,
    pub is_tainted: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SliceOutline {
    node_name: Option<Box<str>>,
    driver: Box<str>,
    pool: Pool,
    devices: Vec<DeviceOutline>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DeviceOutline {
    name: Box<str>,
    /// Only a slice with `perDeviceNodeSelection` sets this.
    node_name: Option<Box<str>>,
    attributes: BTreeMap<String, ValueOutline>,
    allow_multiple_allocations: bool,
    taints: Vec<TaintOutline>,
}

#[derive(Deserialize)]
struct ValueOutline {
    int: Option<i64>,
    bool: Option<bool>,
    string: Option<Box<str>>,
}

#[derive(Deserialize)]
struct TaintOutline {
    effect: Box<str>,
}

fn attribute(full_name: &str, value: ValueOutline) -> Attribute {
    let value = value.int.map(Value::Int).or(value.bool.map(Value::Bool)).or(value.string.map(Value::String));
    let value = value.unwrap_or(Value::Other);
    match full_name.split_once('/') {
        Some((domain, name)) => Attribute { domain: Some(domain.into()), name: name.into(), value },
        None => Attribute { domain: None, name: full_name.into(), value },
    }
}

impl Published {
    fn new(device: DeviceOutline, slice_node: Option<&str>) -> Self {
        let attributes = device.attributes.into_iter().take(MOST_ATTRIBUTES);
        Self {
            name: device.name,
            node: slice_node.map(Box::from).or(device.node_name),
            attributes: attributes.map(|(name, value)| attribute(&name, value)).collect(),
            is_shared: device.allow_multiple_allocations,
            // The scheduler ignores an effect that it does not know.
            is_tainted: device.taints.iter().any(|taint| matches!(&*taint.effect, "NoSchedule" | "NoExecute")),
        }
    }

    fn bytes(&self) -> usize {
        let attributes: usize = self.attributes.iter().map(Attribute::bytes).sum();
        size_of::<Self>() + self.name.len() + self.node.as_deref().map_or(0, str::len) + attributes
    }
}

impl Projection for Slice {
    fn read(slice: &Raw) -> Result<Self, Unreadable> {
        let (spec, IgnoredAny): (SliceOutline, _) = slice.spec_and_status()?;
        // Each device keeps a copy of the node's name, so a name longer than Kubernetes allows is dropped.
        let node = spec.node_name.as_deref().filter(|name| name.len() <= 253);
        let mut devices: Vec<_> =
            spec.devices.into_iter().take(MOST_DEVICES).map(|device| Published::new(device, node)).collect();
        devices.shrink_to_fit();
        Ok(Self { driver: spec.driver, pool: spec.pool, devices })
    }

    fn heap_bytes(&self) -> usize {
        self.driver.len() + self.pool.name.len() + self.devices.iter().map(Published::bytes).sum::<usize>()
    }
}

/// One DeviceClass.
pub struct Class {
    pub(super) selector: Selector,
    /// The class's `extendedResourceName`.
    pub(super) extended_resource: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClassOutline {
    selectors: Option<Vec<DeviceSelector>>,
    extended_resource_name: Option<String>,
}

impl Projection for Class {
    fn read(class: &Raw) -> Result<Self, Unreadable> {
        let (spec, IgnoredAny): (ClassOutline, _) = class.spec_and_status()?;
        Ok(Self {
            selector: Selector::of(spec.selectors.as_ref()),
            extended_resource: spec.extended_resource_name.filter(|name| name.contains('/') && is_qualified(name)),
        })
    }

    fn heap_bytes(&self) -> usize {
        self.selector.heap_bytes() + self.extended_resource.as_deref().map_or(0, str::len)
    }
}
