//! What a pod's own spec shows of its ties to home.
//!
//! A *tie* is a reason why a pod would go wrong on a peer, or leak something to it. *Facts* are what the pod uses that
//! may turn out to be one. `ties` judges them against each peer.

use std::collections::BTreeSet;

use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{ConfigMap, NodeSelectorTerm, Pod, PodSpec, Secret, Toleration, Volume};

use super::containers;
use super::references::{ROOT_CA, Reference, references};
use super::versioned;
use super::versioned::Field;
use crate::api::keys;
use crate::k8s::object::MetaExt;
use crate::k8s::selector;
use crate::model::hosts::{Host, hosts_in};
use crate::model::pod::tokens::asked_for;
use crate::model::pod::tokens::foreign_account;

/// The sidecars of Istio, Linkerd, Kuma and Consul.
const SIDECARS: [&str; 4] = ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane"];
const GKE_METADATA_SERVER: &str = "iam.gke.io/gke-metadata-server-enabled";

/// The facts about a pod from which its ties are found.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodFacts {
    /// The pod's author asked for a peer: the pod selects a peer or a pool, or tolerates the virtual nodes' taint by name.
    pub asks_for_a_peer: bool,
    /// The pod's service account at home, or `None` if it runs as an account of the peer's.
    pub account: Option<String>,
    pub mounts_token: bool,
    /// The audience of a token that is not for home's API.
    pub audience: Option<String>,
    pub inline_volumes: Vec<InlineVolume>,
    /// A variable of the pod reads `status.hostIP`, as one does to call an agent on its node.
    pub reads_host_address: bool,
    /// The name of a service mesh's container.
    pub sidecar: Option<&'static str>,
    pub wants_gke_metadata: bool,
    /// The DNS names and IP addresses in the pod's commands and variables.
    pub hosts: BTreeSet<Host>,
    /// The ConfigMaps and Secrets that the pod uses.
    pub configuration: Vec<Reference>,
    /// The pod's fields that older versions of Kubernetes drop.
    pub versioned_fields: Vec<&'static Field>,
}

/// A volume whose storage the pod's spec names by an address or a driver.
#[derive(Clone, Debug, PartialEq)]
pub struct InlineVolume {
    pub name: String,
    /// The volume's type, as its field is named.
    pub source: &'static str,
    /// The keys of a CSI volume's attributes, one of which may name an object of a copied kind.
    pub attributes: Vec<String>,
}

fn inline_volume(volume: &Volume) -> Option<InlineVolume> {
    let sources = [
        ("nfs", volume.nfs.is_some()),
        ("iscsi", volume.iscsi.is_some()),
        ("csi", volume.csi.is_some()),
        ("awsElasticBlockStore", volume.aws_elastic_block_store.is_some()),
        ("azureDisk", volume.azure_disk.is_some()),
        ("cephfs", volume.cephfs.is_some()),
        ("cinder", volume.cinder.is_some()),
        ("fc", volume.fc.is_some()),
        ("flexVolume", volume.flex_volume.is_some()),
        ("gcePersistentDisk", volume.gce_persistent_disk.is_some()),
        ("glusterfs", volume.glusterfs.is_some()),
        ("portworxVolume", volume.portworx_volume.is_some()),
        ("rbd", volume.rbd.is_some()),
        ("vsphereVolume", volume.vsphere_volume.is_some()),
    ];
    let (source, _) = sources.into_iter().find(|(_, is_used)| *is_used)?;
    let attributes = match volume.csi.as_ref().and_then(|csi| csi.volume_attributes.as_ref()) {
        Some(attributes) => attributes.keys().cloned().collect(),
        None => Vec::new(),
    };
    Some(InlineVolume { name: volume.name.clone(), source, attributes })
}

fn asks_for_a_peer(spec: &PodSpec) -> bool {
    let names_a_peer = |key: &String| [keys::PEER, keys::POOL].contains(&key.as_str());
    let requires_a_peer = |term: &NodeSelectorTerm| {
        term.match_expressions.iter().flatten().any(|rule| rule.operator == "In" && names_a_peer(&rule.key))
    };
    let tolerates_virtual_nodes = |toleration: &Toleration| {
        toleration.key.as_deref() == Some(keys::VIRTUAL_NODE) && toleration.operator.as_deref() == Some("Exists")
    };
    let by_selector = spec.node_selector.iter().any(|selector| selector.keys().any(names_a_peer));
    let by_affinity =
        selector::required_terms(spec).is_some_and(|terms| !terms.is_empty() && terms.iter().all(requires_a_peer));
    let by_toleration = spec.tolerations.iter().flatten().any(tolerates_virtual_nodes);
    by_selector || by_affinity || by_toleration
}

fn mentioned_hosts(spec: &PodSpec) -> BTreeSet<Host> {
    let arguments = containers(spec).flat_map(|container| container.command.iter().chain(&container.args).flatten());
    let variables = containers(spec).flat_map(|container| &container.env).flatten();
    let values = variables
        .filter(|variable| !variable.name.eq_ignore_ascii_case("no_proxy"))
        .flat_map(|variable| &variable.value);
    arguments.chain(values).flat_map(|text| hosts_in(text)).collect()
}

fn reads_host_address(spec: &PodSpec) -> bool {
    let variables = containers(spec).flat_map(|container| &container.env).flatten();
    let mut fields = variables.filter_map(|variable| variable.value_from.as_ref()?.field_ref.as_ref());
    fields.any(|field| field.field_path.starts_with("status.hostIP"))
}

impl PodFacts {
    pub fn of(pod: &Pod, spec: &PodSpec) -> Self {
        let tokens = asked_for(pod);
        let is_configuration = |reference: &Reference| {
            reference.kind == Secret::KIND || (reference.kind == ConfigMap::KIND && &*reference.name != ROOT_CA)
        };
        Self {
            asks_for_a_peer: asks_for_a_peer(spec),
            account: foreign_account(pod).is_none().then(|| crate::model::pod::tokens::account(pod).to_owned()),
            mounts_token: !tokens.is_empty(),
            audience: tokens.into_iter().find_map(|token| token.audience),
            inline_volumes: spec.volumes.iter().flatten().filter_map(inline_volume).collect(),
            reads_host_address: reads_host_address(spec),
            sidecar: SIDECARS.into_iter().find(|name| containers(spec).any(|container| container.name == *name)),
            wants_gke_metadata: spec.node_selector.iter().any(|selector| selector.contains_key(GKE_METADATA_SERVER)),
            hosts: mentioned_hosts(spec),
            configuration: references(pod.metadata.name(), spec).into_iter().filter(is_configuration).collect(),
            versioned_fields: versioned::used_by(spec).collect(),
        }
    }
}
