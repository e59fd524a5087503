//! Which objects are copied to a peer, and each kind's translation.

mod configuration;
pub mod generated;
mod policy;
mod services;

use serde_json::{Value, json};

use crate::api::condition::Cause;
use crate::api::offloading::{Extent, Reflection};
use crate::api::{ForeignClusterSpec, StringMap, keys};
use crate::k8s::object::{PartialMetadata, name_of, string_map, uid_of};
use crate::namespaces::plan::lifecycle::State;
use crate::network::plan::Addressing;
use crate::ownership::plan::{Filter, Owner, seal};

pub const ROOT_CA: &str = "kube-root-ca.crt";
pub const SERVICE_NAME: &str = "kubernetes.io/service-name";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reflected {
    Secret,
    ConfigMap,
    Service,
    Slice,
    Ingress,
    Policy,
}

impl Reflected {
    pub const ALL: [Self; 6] = [Self::Secret, Self::ConfigMap, Self::Service, Self::Slice, Self::Ingress, Self::Policy];

    /// The name of a home object's copy, or `None` if we need that name for an object of our own.
    pub fn foreign_name(self, home_name: &str) -> Option<&str> {
        match (self, home_name) {
            (Self::ConfigMap, ROOT_CA) => Some(keys::HOME_CA),
            (Self::ConfigMap, keys::HOME_CA) => None,
            _ if self.is_generated(home_name) || self.is_managed_elsewhere(home_name) => None,
            _ => Some(home_name),
        }
    }

    pub fn home_name(self, foreign_name: &str) -> &str {
        if (self, foreign_name) == (Self::ConfigMap, keys::HOME_CA) { ROOT_CA } else { foreign_name }
    }

    /// The peer's slice controller puts a Service's labels, ours included, on its own slices.
    pub fn selector(self, owner: &Owner) -> String {
        let manager = (self == Self::Slice).then(|| format!(",{}={}", services::MANAGED_BY, services::MANAGER));
        owner.selector() + &manager.unwrap_or_default()
    }

    pub fn is_generated(self, name: &str) -> bool {
        generated::ALL.contains(&(self, name))
    }

    /// Token Secrets go with their pod, and a claim with its namespace.
    pub fn is_managed_elsewhere(self, name: &str) -> bool {
        (self == Self::Secret && name.starts_with(keys::TOKEN_PREFIX))
            || (self, name) == (Self::ConfigMap, keys::NAMESPACE_CLAIM)
    }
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

pub fn demand(
    kind: Reflected,
    namespace: &str,
    name: &str,
    source: &PartialMetadata,
    policy: Reflection,
    is_referenced: impl FnOnce() -> bool,
) -> Demand {
    let extent = match kind {
        Reflected::ConfigMap if name == ROOT_CA => return Demand::Specific,
        // On the peer, this name would only shadow the way to the home API that we provide.
        Reflected::Service if (namespace, name) == ("default", "kubernetes") => return Demand::None,
        Reflected::Secret => policy.secrets,
        Reflected::ConfigMap => policy.config_maps,
        Reflected::Ingress => Extent::Referenced,
        Reflected::Service | Reflected::Slice | Reflected::Policy => Extent::All,
    };
    match source.reflect {
        Some(false) => Demand::None,
        Some(true) => Demand::Specific,
        None if (kind == Reflected::Secret || extent == Extent::Referenced) && is_referenced() => Demand::Specific,
        None if extent == Extent::All => Demand::Blanket,
        None => Demand::None,
    }
}

/// Whether the home pods on the peer have any use for a copy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    None,
    /// Only pods that are being deleted or have not started.
    Passing,
    Live,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Treatment {
    /// Create or update the copy, as far as the binding allows.
    Send,
    Leave,
    Remove,
}

pub fn treatment(state: &State, kind: Reflected, demand: Demand, used: impl FnOnce() -> Use) -> Treatment {
    let is_configuration = matches!(kind, Reflected::Secret | Reflected::ConfigMap);
    match state {
        // Pods may still be stopping there.
        State::Orphaned(_) if kind == Reflected::Policy => Treatment::Leave,
        // Whether the source exists plays no part, so that a forged copy learns nothing.
        State::Orphaned(_) => Treatment::Remove,
        State::Syncing(_) | State::Lost(_) => Treatment::Leave,
        _ if demand == Demand::None => Treatment::Remove,
        State::Active => Treatment::Send,
        State::Draining(_) | State::Paused(_) => match used() {
            Use::Live => Treatment::Send,
            Use::None if is_configuration && matches!(state, State::Draining(_)) => Treatment::Remove,
            Use::None | Use::Passing => Treatment::Leave,
        },
    }
}

pub struct Context<'a> {
    pub owner: &'a Owner,
    pub peer: &'a ForeignClusterSpec,
    pub filter: &'a Filter,
    pub addressing: &'a Addressing,
    pub demand: Demand,
    /// For slices: the peer's virtual nodes.
    pub virtual_nodes: &'a [&'a str],
    /// For policies: each foreign namespace that home has recorded on this peer, with its labels at home.
    pub namespaces: &'a [(String, StringMap)],
    /// For policies: the scoped account, if one is in use.
    pub tenant: Option<&'a str>,
}

/// A copy in the making. A kind's translation fills in the body.
struct Draft {
    labels: StringMap,
    annotations: StringMap,
    warnings: Vec<Cause>,
}

pub struct Copy {
    /// `None` if there is nothing to copy after all.
    pub object: Option<Value>,
    pub warnings: Vec<Cause>,
}

pub fn translate(kind: Reflected, source: &Value, context: &Context) -> Copy {
    let travelling = |field: &str| context.filter.apply(string_map(&source["metadata"][field]));
    let mut draft =
        Draft { labels: travelling("labels"), annotations: travelling("annotations"), warnings: Vec::new() };
    let body = match kind {
        Reflected::Secret => configuration::secret(source, context, &mut draft),
        Reflected::ConfigMap => Some(configuration::config_map(source)),
        Reflected::Service => Some(services::service(source, &mut draft)),
        Reflected::Slice => services::slice(source, context, &mut draft),
        Reflected::Ingress => Some(services::ingress(source, context, &mut draft)),
        Reflected::Policy => Some(policy::policy(source, context, &mut draft)),
    };
    let object = body.zip(kind.foreign_name(name_of(source))).map(|(mut body, name)| {
        body["metadata"] = context.owner.metadata(name, uid_of(source), draft.labels, draft.annotations);
        seal(body)
    });
    Copy { object, warnings: draft.warnings }
}

/// The named fields of an object, where it has them.
fn pick(object: &Value, fields: &[&str]) -> Value {
    let mut picked = json!({});
    fields.iter().filter(|field| !object[field].is_null()).for_each(|field| picked[field] = object[field].clone());
    picked
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{direct, owner, typed, yaml};

    pub fn copy_with(kind: Reflected, source: &str, peer: &str, addressing: &Addressing, demand: Demand) -> Copy {
        let namespaces = [("shop-2".to_owned(), typed("{kubernetes.io/metadata.name: shop, team: a}"))];
        let peer = typed(&format!("kubeconfigSecretRef: {{name: s}}\n{peer}"));
        let context = Context {
            owner: &owner(),
            peer: &peer,
            filter: &Filter::default(),
            addressing,
            demand,
            virtual_nodes: &["spillway-farm"],
            namespaces: &namespaces,
            tenant: Some("acme"),
        };
        translate(kind, &yaml(source), &context)
    }

    pub fn copy(kind: Reflected, source: &str) -> Value {
        copy_with(kind, source, "", &direct(), Demand::Specific).object.unwrap_or_default()
    }

    #[test]
    fn the_annotation_overrides_the_policy() {
        use Reflected::*;
        for (kind, reflect, referenced, expected) in [
            (Secret, None, false, Demand::None),
            (Secret, None, true, Demand::Specific),
            (Secret, Some(false), true, Demand::None),
            (Secret, Some(true), false, Demand::Specific),
            (ConfigMap, None, false, Demand::Blanket),
            (Service, Some(false), false, Demand::None),
            (Ingress, None, false, Demand::None),
            (Ingress, Some(true), false, Demand::Specific),
            (Policy, None, false, Demand::Blanket),
        ] {
            assert_eq!(
                demand(
                    kind,
                    "shop",
                    "x",
                    &PartialMetadata { reflect, ..PartialMetadata::default() },
                    Reflection::default(),
                    || referenced
                ),
                expected,
                "{kind:?} {reflect:?}"
            );
        }
    }

    #[test]
    fn a_copy_names_its_owner_and_brings_no_ties_to_home() {
        let source = "{metadata: {name: kube-root-ca.crt, uid: u, finalizers: [f], ownerReferences: [{}], labels: {a: b, app.kubernetes.io/managed-by: Helm}}, data: {k: v}}";
        insta::assert_yaml_snapshot!(copy(Reflected::ConfigMap, source));
    }
}
