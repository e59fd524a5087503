//! The status of a copy, as its source at home shows it.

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
    if copy.metadata.label(keys::SOURCE_UID) != Some(source.metadata.uid())
        || !status.is_object()
        || status.to_string().len() > LIMIT
    {
        return None;
    }
    // The two count their generations apart, so only "the latest" and "an earlier one" carry over.
    let translate = |holder: &mut Value| {
        if let Some(seen) = holder.get_mut("observedGeneration") {
            *seen =
                json!(source.metadata.generation.unwrap_or(1) - i64::from(seen.as_i64() != copy.metadata.generation));
        }
    };
    translate(&mut status);
    status.get_mut("conditions").and_then(Value::as_array_mut).into_iter().flatten().for_each(translate);
    let status = merge_patch(&source.data["status"], &status)?;
    Some(json!({"metadata": {"resourceVersion": source.metadata.resource_version}, "status": status}))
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
