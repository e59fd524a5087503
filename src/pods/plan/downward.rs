//! The downward API shows the home pod: each field is kept in an annotation of the foreign pod,
//! where variables and volumes read it and where it can follow later edits.

use std::fmt::Write;

use k8s_openapi::api::core::v1::{DownwardAPIVolumeFile, ObjectFieldSelector, Pod, PodSpec};

use crate::api::condition::Cause;
use crate::api::foreign_cluster::{NetworkMode, SameAsHome};
use crate::api::reason::Reason;
use crate::api::{ForeignClusterSpec, keys};
use crate::k8s::names;
use crate::k8s::object::{MetaExt, StringMap};
use crate::ownership::plan::is_our_key;
use crate::pods::plan::references::{containers_mut, projections_mut};

/// An API server allows 256 KiB of annotations. The rest is for our own, and for those of the peer's CNI.
const ROOM: usize = 252 << 10;

fn size(annotations: &StringMap) -> usize {
    annotations.iter().map(|(key, value)| key.len() + value.len()).sum()
}

/// Redirects the spec's downward API, and gives the foreign pod's annotations: the values, and what fits of `own`.
pub fn annotations(
    home: &Pod,
    peer: &ForeignClusterSpec,
    own: StringMap,
    spec: &mut PodSpec,
) -> (StringMap, Option<Cause>) {
    let hides_node = peer.network.mode == NetworkMode::Tunnel && !peer.same_as_home.contains(&SameAsHome::NodeAgents);
    let redirect = |spec: &mut PodSpec, shows_annotations| {
        let mut downward = Downward { home, hides_node, shows_annotations, annotations: StringMap::new() };
        downward.redirect_all(spec);
        downward.annotations
    };
    let is_large = home.metadata.annotations.as_ref().is_some_and(|all| size(all) > ROOM / 16);
    let overflows = is_large && size(&redirect(&mut spec.clone(), true)) > ROOM;
    let mut annotations = redirect(spec, !overflows);
    // The pod reads only the values, so the largest originals can stay home.
    let mut room =
        if overflows || annotations.is_empty() { usize::MAX } else { ROOM.saturating_sub(size(&annotations)) };
    let mut own: Vec<_> = own.into_iter().collect();
    own.sort_by_key(|(key, value)| key.len() + value.len());
    for (key, value) in own {
        let Some(left) = room.checked_sub(key.len() + value.len()) else { break };
        room = left;
        annotations.insert(key, value);
    }
    let message = "The pod's annotations are too large to be repeated for the downward API, so it shows those of the foreign pod, with Spillway's and the peer's among them.";
    (annotations, overflows.then(|| Cause::new(Reason::DownwardAPIDiffers, message)))
}

struct Downward<'a> {
    home: &'a Pod,
    /// The tunnel does not lead to the peer's nodes, so the pod's own address stands for its host's, as in its status.
    hides_node: bool,
    shows_annotations: bool,
    annotations: StringMap,
}

impl Downward<'_> {
    fn redirect_all(&mut self, spec: &mut PodSpec) {
        for (variables, _, _) in containers_mut(spec) {
            let sources = variables.iter_mut().flatten().filter_map(|variable| variable.value_from.as_mut());
            sources.for_each(|source| self.redirect(source.field_ref.as_mut()));
        }
        for volume in spec.volumes.iter_mut().flatten() {
            self.redirect_files(volume.downward_api.as_mut().and_then(|source| source.items.as_mut()));
            for source in projections_mut(volume) {
                self.redirect_files(source.downward_api.as_mut().and_then(|source| source.items.as_mut()));
            }
        }
    }

    fn redirect_files(&mut self, files: Option<&mut Vec<DownwardAPIVolumeFile>>) {
        files.into_iter().flatten().for_each(|file| self.redirect(file.field_ref.as_mut()));
    }

    fn redirect(&mut self, selector: Option<&mut ObjectFieldSelector>) {
        let Some(selector) = selector else { return };
        if self.hides_node && selector.field_path.starts_with("status.hostIP") {
            selector.field_path = selector.field_path.replace("hostIP", "podIP");
        }
        let Some(value) = self.value(&selector.field_path) else { return };
        let key = format!("{}{}", keys::DOWNWARD_PREFIX, names::digest_bytes(selector.field_path.as_bytes()));
        selector.field_path = format!("metadata.annotations['{key}']");
        self.annotations.insert(key, value);
    }

    /// `None` for what is the foreign pod's own, such as its addresses.
    fn value(&self, path: &str) -> Option<String> {
        let metadata = &self.home.metadata;
        let (field, subscript) = path
            .strip_suffix("']")
            .and_then(|path| path.split_once("['"))
            .map_or((path, None), |(field, key)| (field, Some(key)));
        let from_map = |map: &Option<StringMap>| match subscript {
            Some(key) => map.as_ref().and_then(|map| map.get(key).cloned()).unwrap_or_default(),
            None => map
                .iter()
                .flatten()
                .filter(|(key, _)| !is_our_key(key) || [keys::GROUP, keys::GROUP_SIZE].contains(&key.as_str()))
                .map(|(key, value)| format!("{key}={}", quote(value)))
                .collect::<Vec<_>>()
                .join("\n"),
        };
        match field {
            "metadata.name" => metadata.name.clone(),
            "metadata.namespace" => metadata.namespace.clone(),
            "metadata.uid" => metadata.uid.clone(),
            // The peer's API server labels the foreign pod with its real node's zone and region.
            "metadata.labels" if subscript.is_some_and(|key| is_topology(key) && metadata.label(key).is_none()) => None,
            "metadata.labels" => Some(from_map(&metadata.labels)),
            "metadata.annotations" => self.shows_annotations.then(|| from_map(&metadata.annotations)),
            "spec.nodeName" => self.home.spec.as_ref()?.node_name.clone(),
            "spec.serviceAccountName" => Some(crate::tokens::plan::account(self.home).to_owned()),
            _ => None,
        }
    }
}

fn is_topology(label: &str) -> bool {
    matches!(label, "topology.kubernetes.io/zone" | "topology.kubernetes.io/region")
}

/// Go's `%q`, which the kubelet uses.
fn quote(value: &str) -> String {
    let mut quoted = String::from('"');
    for character in value.chars() {
        let code = u32::from(character);
        let _ = match "\x07\x08\x0c\n\r\t\x0b\\\"".find(character) {
            Some(index) => write!(quoted, "\\{}", &"abfnrtv\\\""[index..=index]),
            None if character.is_ascii_control() => write!(quoted, "\\x{code:02x}"),
            None if character != ' ' && (character.is_control() || character.is_whitespace()) => {
                write!(quoted, "\\u{code:04x}")
            }
            None => write!(quoted, "{character}"),
        };
    }
    quoted + "\""
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_are_quoted_as_a_kubelet_does() {
        assert_eq!(super::quote("a \"b\"\\\n\x01é\u{a0}"), r#""a \"b\"\\\n\x01é\u00a0""#);
    }
}
