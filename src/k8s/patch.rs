//! Diffs between objects. They work on JSON, since they must see every field of any kind.

use serde_json::{Map, Value};

/// The RFC 7386 patch that turns `old` into `new`, if they differ.
pub fn merge_patch(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return (old != new).then(|| new.clone());
    };
    let removed = old
        .iter()
        .filter(|(key, value)| !value.is_null() && !new.contains_key(*key))
        .map(|(key, _)| (key.clone(), Value::Null));
    let changed = new
        .iter()
        .filter_map(|(key, value)| Some((key.clone(), merge_patch(old.get(key).unwrap_or(&Value::Null), value)?)));
    let patch: Map<_, _> = removed.chain(changed).collect();
    (!patch.is_empty()).then_some(Value::Object(patch))
}

/// Whether `live` has all that `wanted` says. It may have more fields, as servers add defaults.
pub fn contains(live: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Null => true,
        Value::Object(fields) => fields.iter().all(|(key, value)| contains(&live[key], value)),
        Value::Array(wanted) => {
            let live = live.as_array().map_or(&[][..], Vec::as_slice);
            live.len() == wanted.len() && live.iter().zip(wanted).all(|(live, wanted)| contains(live, wanted))
        }
        scalar => live == scalar,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn patches_hold_only_differences() {
        let old = json!({"a": {"kept": 1, "changed": 1, "gone": 1}, "list": [1, 2]});
        assert_eq!(merge_patch(&old, &old), None);
        let new = json!({"a": {"kept": 1, "changed": 2, "null": null}, "list": [1], "new": {"x": 1}});
        assert_eq!(
            merge_patch(&old, &new),
            Some(json!({"a": {"changed": 2, "gone": null}, "list": [1], "new": {"x": 1}}))
        );
    }

    #[test]
    fn defaults_are_no_drift_but_edits_are() {
        let wanted = json!({"ports": [{"port": 80}], "empty": [], "none": null});
        assert!(contains(&json!({"ports": [{"port": 80, "nodePort": 1}], "clusterIP": "x"}), &wanted));
        assert!(!contains(&json!({"ports": [{"port": 81}]}), &wanted));
        assert!(!contains(&json!({"ports": [{"port": 80}, {"port": 81}]}), &wanted));
    }
}
