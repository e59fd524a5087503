//! The downward API shows the home pod: each field is kept in an annotation of the foreign pod,
//! where variables and volumes read it and where it can follow later edits.

use std::fmt::Write;

use k8s_openapi::api::core::v1::{DownwardAPIVolumeFile, ObjectFieldSelector, Pod, PodSpec};

use crate::api::keys;
use crate::k8s::names;
use crate::k8s::object::StringMap;
use crate::ownership::plan::is_our_key;
use crate::pods::plan::references::{containers_mut, projections_mut};

pub struct Downward<'a> {
    pub home: &'a Pod,
    pub annotations: StringMap,
}

impl Downward<'_> {
    pub fn redirect_all(&mut self, spec: &mut PodSpec) {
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
        let Some(value) = self.value(&selector.field_path) else { return };
        let key = format!("{}{}", keys::DOWNWARD_PREFIX, names::digest_bytes(selector.field_path.as_bytes()));
        selector.field_path = format!("metadata.annotations['{key}']");
        self.annotations.insert(key, value);
    }

    /// `None` for addresses, which are the foreign pod's own.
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
                .filter(|(key, _)| !is_our_key(key))
                .map(|(key, value)| format!("{key}={}", quote(value)))
                .collect::<Vec<_>>()
                .join("\n"),
        };
        match field {
            "metadata.name" => metadata.name.clone(),
            "metadata.namespace" => metadata.namespace.clone(),
            "metadata.uid" => metadata.uid.clone(),
            "metadata.labels" => Some(from_map(&metadata.labels)),
            "metadata.annotations" => Some(from_map(&metadata.annotations)),
            "spec.nodeName" => self.home.spec.as_ref()?.node_name.clone(),
            "spec.serviceAccountName" => Some(crate::tokens::plan::account(self.home).to_owned()),
            _ => None,
        }
    }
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
