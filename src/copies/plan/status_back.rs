//! The status of a copy, as its source at home shows it.
//!
//! This serves the kinds in a ForeignCluster's `spec.reflect` that have `statusBack` set.

use kube::core::DynamicObject;
use serde_json::{Value, json};

use crate::api::keys;
use crate::k8s::object::MetaExt;
use crate::k8s::patch::merge_patch;

/// The peer writes the status, and must not be able to bloat home's storage.
const LIMIT: usize = 64 << 10;

/// The patch of the source's status, if one is due. The copy is taken to be current.
pub fn patch(source: &DynamicObject, copy: &DynamicObject) -> Option<Value> {
    let mut status = copy.data["status"].clone();
    let is_of_this_source = copy.metadata.label(keys::SOURCE_UID) == Some(source.metadata.uid());
    if !is_of_this_source || !status.is_object() || status.to_string().len() > LIMIT {
        return None;
    }
    translate_generation(&mut status, source, copy);
    if let Some(conditions) = status.get_mut("conditions").and_then(Value::as_array_mut) {
        for condition in conditions {
            translate_generation(condition, source, copy);
        }
    }
    let status = merge_patch(&source.data["status"], &status)?;
    Some(json!({"metadata": {"resourceVersion": source.metadata.resource_version}, "status": status}))
}

/// A source and its copy count their generations apart, so only "the latest" and "an earlier one" carry over.
fn translate_generation(status_or_condition: &mut Value, source: &DynamicObject, copy: &DynamicObject) {
    let Some(observed) = status_or_condition.get_mut("observedGeneration") else { return };
    let latest = source.metadata.generation.unwrap_or(1);
    let is_latest = observed.as_i64() == copy.metadata.generation;
    *observed = json!(if is_latest { latest } else { latest - 1 });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{typed, yaml};

    #[test]
    fn only_a_copy_of_this_very_source_is_heard_and_its_generations_are_translated() {
        let source = typed("{metadata: {uid: u, generation: 7, resourceVersion: '1'}, status: {old: x}}");
        let of = |uid: &str, status: &str| {
            let copy = typed(&format!(
                "{{metadata: {{generation: 2, labels: {{spillway.dev/source-uid: {uid}}}}}, status: {status}}}"
            ));
            patch(&source, &copy).map(|patch| patch["status"].clone())
        };
        let shown = of("u", "{observedGeneration: 2, conditions: [{observedGeneration: 1}]}");
        assert_eq!(shown, Some(yaml("{old: null, observedGeneration: 7, conditions: [{observedGeneration: 6}]}")));
        let bloated = format!("{{a: {}}}", "x".repeat(LIMIT));
        assert_eq!(
            [of("other", "{a: b}"), of("u", "{old: x}"), of("u", "null"), of("u", &bloated)],
            [const { None }; 4]
        );
    }
}
