//! Reads an object without building what is large and that no decision reads.

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use crate::plan::object::{LAST_APPLIED, MANAGED_FIELDS};

/// Which map of the object is being read.
#[derive(Clone, Copy)]
pub(super) enum Lean {
    Object,
    Metadata,
    Annotations,
}

impl<'de> DeserializeSeed<'de> for Lean {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Lean {
    type Value = Value;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(key) = fields.next_key::<String>()? {
            let value = match (self, key.as_str()) {
                (Self::Object, "metadata") => fields.next_value_seed(Self::Metadata)?,
                (Self::Metadata, "annotations") => fields.next_value_seed(Self::Annotations)?,
                (Self::Metadata, MANAGED_FIELDS) | (Self::Annotations, LAST_APPLIED) => {
                    fields.next_value::<IgnoredAny>()?;
                    continue;
                }
                _ => fields.next_value()?,
            };
            kept.insert(key, value);
        }
        Ok(kept.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::plan::object::strip_bulk;

    #[test]
    fn it_drops_what_strip_bulk_does_and_nothing_else() {
        let metadata = json!({"name": "a", MANAGED_FIELDS: [{}], "annotations": {LAST_APPLIED: "x", "kept": "y"}});
        for mut object in [
            json!({"metadata": metadata, "spec": {"template": {"metadata": metadata}}}),
            json!({"metadata": {"annotations": null}}),
            json!({MANAGED_FIELDS: 1}),
        ] {
            let read = Lean::Object.deserialize(&mut serde_json::Deserializer::from_str(&object.to_string())).unwrap();
            strip_bulk(&mut object);
            assert_eq!(read, object);
        }
    }
}
