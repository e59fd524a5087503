//! Diffs between objects. They work on JSON, since they must see every field of any kind.

use serde_json::{Map, Value};

/// The RFC 7386 patch that turns `old` into `new`, if they differ.
pub fn merge_patch(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return (old != new).then(|| new.clone());
    };
    let mut patch = Map::new();
    for (key, old_value) in old {
        let is_removed = !old_value.is_null() && !new.contains_key(key);
        if is_removed {
            patch.insert(key.clone(), Value::Null);
        }
    }
    for (key, new_value) in new {
        let old_value = old.get(key).unwrap_or(&Value::Null);
        if let Some(difference) = merge_patch(old_value, new_value) {
            patch.insert(key.clone(), difference);
        }
    }
    (!patch.is_empty()).then_some(Value::Object(patch))
}

/// Whether `live` has all that `wanted` says. It may have more fields, as servers add defaults.
pub fn contains(live: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Null => true,
        Value::Object(fields) => fields.iter().all(|(key, value)| contains(&live[key], value)),
        Value::Array(wanted) => {
            let live = live.as_array().map(Vec::as_slice).unwrap_or_default();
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
