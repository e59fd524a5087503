//! The seam for a copied kind: all that the one sync engine must know about it.

use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::Resource;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use kube::core::{ApiResource, DynamicObject};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::ForeignClusterSpec;
use crate::api::condition::Cause;
use crate::api::foreign_cluster::{Classes, HomeApi, SameAsHome};
use crate::api::offloading::{Extent, Reflection};
use crate::k8s::object::{Key, MetaExt, StringMap, manifest};
use crate::k8s::raw::Unreadable;
use crate::namespaces::plan::Namespaces;
use crate::network::plan::Addressing;
use crate::nodes::plan::partition::VirtualNodeSpec;
use crate::ownership::plan::{Filter, Owner, Serialized, seal};
use crate::pods::plan::home::HomePod;
use crate::pods::plan::references::{Reference, VOLUME_ATTRIBUTE};
use crate::reflection::plan::KINDS;

/// A label that all of some namespaces have, if there is one.
pub type CommonLabel = Option<(String, String)>;

/// What pods have to do with a kind's copies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// A pod waits for those that it names, and does not start without them.
    Referenced,
    /// Every pod waits until each has been tried, and starts without those that failed.
    Awaited,
    /// No pod starts without all of them, and they stay for as long as the foreign namespace does.
    Required,
    /// No pod waits for them.
    Independent,
}

/// Why an object is copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    None,
    /// Along with all of its kind.
    Blanket,
    /// A pod refers to it, or its annotation asks.
    Specific,
}

/// What decides whether a home object is copied.
pub struct Query<'a> {
    pub key: &'a Key,
    /// What its annotation spillway.dev/reflect says.
    pub annotation: Option<bool>,
    pub policy: Reflection,
    pub is_referenced: &'a dyn Fn() -> bool,
}

impl Query<'_> {
    /// The annotation overrides the extent.
    pub fn under(&self, extent: Extent) -> Demand {
        match self.annotation {
            Some(true) => Demand::Specific,
            None if extent == Extent::All => Demand::Blanket,
            None if (self.is_referenced)() => Demand::Specific,
            Some(false) | None => Demand::None,
        }
    }
}

/// The parts of a ForeignCluster's spec that shape copies. An edit of anything else makes none anew.
#[derive(Clone, Copy, PartialEq)]
pub struct PeerSettings<'a> {
    pub home_api: &'a HomeApi,
    pub classes: &'a Classes,
    pub has_same_services: bool,
}

impl<'a> PeerSettings<'a> {
    pub fn of(spec: &'a ForeignClusterSpec) -> Self {
        let has_same_services = spec.same_as_home.contains(&SameAsHome::Services);
        Self { home_api: &spec.home_api, classes: &spec.classes, has_same_services }
    }
}

/// Gives the addresses at home of the pods that do not run on this peer, by a selector of namespaces and one of pods.
/// Without the first, it looks in the source's namespace.
pub type PodsElsewhere<'a> = &'a dyn Fn(Option<&LabelSelector>, Option<&LabelSelector>) -> Vec<IpAddr>;

/// Where a copy is going.
pub struct Target<'a> {
    pub owner: &'a Owner,
    pub peer: PeerSettings<'a>,
    pub filter: &'a Filter,
    pub addressing: &'a Addressing,
    pub demand: Demand,
    pub virtual_nodes: &'a [VirtualNodeSpec],
    /// A kind that uses this must say so in `reads_namespaces`.
    pub namespaces: Namespaces<'a>,
    pub has_namespace: &'a dyn Fn(&str) -> bool,
    /// A kind that uses this must say so in `reads_addresses`.
    pub pods_elsewhere: PodsElsewhere<'a>,
    /// The source's parent, for a kind that has one.
    pub parent: Option<&'a Serialized>,
    pub cluster_domain: &'a str,
    /// With `reads_pods`: the namespace's home pods that are bound to this peer.
    pub pods: &'a [Arc<HomePod>],
    /// The scoped account, if one is in use.
    pub tenant: Option<&'a str>,
}

/// The metadata that a copy is about to get, and what its source's owner should be told.
pub struct Draft {
    pub labels: StringMap,
    pub annotations: StringMap,
    pub warnings: Vec<Cause>,
}

pub struct Translation {
    /// `None` if there is nothing to copy after all.
    pub object: Option<DynamicObject>,
    pub warnings: Vec<Cause>,
}

type Translate = dyn Fn(&str, &Target) -> Result<Translation, Unreadable> + Send + Sync;

pub struct Reflector {
    pub kind: &'static str,
    pub resource: ApiResource,
    pub role: Role,
    pub demand: fn(&Query) -> Demand,
    /// Home names, each with the other name that its copy has.
    pub renamed: &'static [(&'static str, &'static str)],
    /// The flag of `spillway invite` without which an account may not write this kind.
    pub term: Option<&'static str>,
    /// A cluster may lack the kind.
    pub is_optional: bool,
    /// Whether another controller of ours keeps the objects of this name on the peer.
    pub is_managed_elsewhere: fn(&str) -> bool,
    /// A kind, and the label that names the object of that kind without whose copy this one is not made.
    pub parent: Option<(&'static str, &'static str)>,
    /// A label that tells our copies from objects to which the peer's controllers pass our other labels on.
    pub marker: Option<(&'static str, &'static str)>,
    /// Its objects may be large, so only their metadata is watched, and each is read when a copy needs it.
    pub is_bulky: bool,
    /// Its copies are kept whole, since what the peer fills in is needed.
    pub reads_copies: bool,
    /// The sets of namespaces that the translation of the object with this JSON looks at. It is made anew when one changes.
    pub reads_namespaces: fn(&str) -> Vec<CommonLabel>,
    /// Whether the translation of the object with this JSON looks at the addresses of pods.
    pub reads_addresses: fn(&str) -> bool,
    /// Its translation looks at the namespace's pods on this peer, and so is made anew when their health changes.
    pub reads_pods: bool,
    pub(super) translate: Box<Translate>,
}

impl Reflector {
    /// Copies every object of a kind that does not opt out. `translate` gives a copy without its metadata.
    pub fn of<K>(translate: fn(K, &Target, &mut Draft) -> Option<K>) -> Self
    where
        K: Resource + kube::Resource<DynamicType = ()> + Serialize + DeserializeOwned + 'static,
    {
        let erased = move |json: &str, target: &Target| {
            let source: K = serde_json::from_str(json)?;
            let (home, travelling) =
                (source.meta().clone(), |map: Option<_>| target.filter.apply(map.unwrap_or_default()));
            let mut draft = Draft {
                labels: travelling(home.labels.clone()),
                annotations: travelling(home.annotations.clone()),
                warnings: Vec::new(),
            };
            let copy = translate(source, target, &mut draft).zip(KINDS[K::KIND].foreign_name(home.name()));
            let object = copy.map(|(copy, name)| {
                sealed(&copy, target.owner.metadata(name, home.uid(), draft.labels, draft.annotations))
            });
            Ok(Translation { object, warnings: draft.warnings })
        };
        Self::with(K::KIND, ApiResource::erase::<K>(&()), Box::new(erased))
    }

    /// For a kind that a ForeignCluster names. All of an object travels but its status.
    pub fn further(kind: &'static str, resource: ApiResource) -> Self {
        let types = kube::core::TypeMeta { api_version: resource.api_version.clone(), kind: resource.kind.clone() };
        let translate = move |json: &str, Target { owner, filter, .. }: &Target| {
            let DynamicObject { metadata: home, mut data, .. } = serde_json::from_str(json)?;
            data.as_object_mut()
                .into_iter()
                .for_each(|fields| fields.retain(|field, _| !matches!(&**field, "apiVersion" | "kind" | "status")));
            let [labels, annotations] =
                [&home.labels, &home.annotations].map(|map| filter.apply(map.clone().unwrap_or_default()));
            let metadata = owner.metadata(home.name(), home.uid(), labels, annotations);
            Ok(Translation {
                object: Some(seal(DynamicObject { types: Some(types.clone()), metadata, data })),
                warnings: Vec::new(),
            })
        };
        let demand = |query: &Query| query.under(Extent::Referenced);
        Self { role: Role::Referenced, demand, ..Self::with(kind, resource, Box::new(translate)) }
    }

    fn with(kind: &'static str, resource: ApiResource, translate: Box<Translate>) -> Self {
        Self {
            kind,
            resource,
            is_optional: false,
            role: Role::Independent,
            demand: |query| query.under(Extent::All),
            renamed: &[],
            term: None,
            reads_pods: false,
            is_managed_elsewhere: |_| false,
            parent: None,
            marker: None,
            is_bulky: false,
            reads_copies: false,
            reads_namespaces: |_| Vec::new(),
            reads_addresses: |_| false,
            translate,
        }
    }

    /// The name of the object of this kind that a pod refers to, if it is of this kind.
    pub fn named_by<'a>(&self, reference: &'a Reference) -> Option<&'a str> {
        let is_further = self.kind != self.resource.kind;
        match reference.name.split_once('=') {
            Some((key, name)) if is_further && reference.kind == VOLUME_ATTRIBUTE => {
                key.eq_ignore_ascii_case(&self.resource.kind).then_some(name)
            }
            _ => (reference.kind == self.kind).then_some(&reference.name),
        }
    }

    pub fn translate(&self, source_json: &str, target: &Target) -> Result<Translation, Unreadable> {
        (self.translate)(source_json, target)
    }

    /// The name of a home object's copy, or `None` if we need that name for an object of our own.
    pub fn foreign_name<'a>(&self, home_name: &'a str) -> Option<&'a str> {
        match self.renamed.iter().find(|(from, to)| [*from, *to].contains(&home_name)) {
            Some((from, to)) => (home_name == *from).then_some(to),
            _ if super::generated::find(self.kind, home_name).is_some() || (self.is_managed_elsewhere)(home_name) => {
                None
            }
            _ => Some(home_name),
        }
    }

    pub fn home_name<'a>(&self, foreign_name: &'a str) -> &'a str {
        self.renamed.iter().find(|(_, to)| *to == foreign_name).map_or(foreign_name, |(from, _)| from)
    }

    /// Selects our copies in a foreign namespace.
    pub fn selector(&self, owner: &Owner) -> String {
        owner.selector() + &self.marker.map(|(key, value)| format!(",{key}={value}")).unwrap_or_default()
    }
}

/// The object as the engine takes it: of any kind, with this metadata and its digest.
pub(super) fn sealed(
    object: &(impl kube::Resource<DynamicType = ()> + Serialize),
    metadata: ObjectMeta,
) -> DynamicObject {
    seal(DynamicObject { types: None, metadata, ..manifest(object) })
}
