//! Reads an object without building what is large and that no decision reads.

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::object::{LAST_APPLIED, MANAGED_FIELDS};

/// All that an outline keeps of a container.
const CONTAINER_OUTLINE: [&str; 4] = ["name", "image", "resources", "restartPolicy"];

/// Which part of the object is being read.
#[derive(Clone, Copy)]
pub(super) enum Prune {
    Object,
    /// See `Detail::Outline`.
    Outline,
    Metadata,
    Annotations,
    Spec,
    Template,
    Containers,
}

impl<'de> DeserializeSeed<'de> for Prune {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl Prune {
    fn drops(self, field: &str) -> bool {
        match self {
            Self::Object | Self::Outline => false,
            Self::Metadata => field == MANAGED_FIELDS,
            Self::Annotations => field == LAST_APPLIED,
            Self::Spec => matches!(field, "volumes" | "affinity" | "tolerations" | "securityContext"),
            Self::Template => field == "metadata",
            Self::Containers => !CONTAINER_OUTLINE.contains(&field),
        }
    }

    fn within(self, field: &str) -> Option<Self> {
        match (self, field) {
            (Self::Object | Self::Outline, "metadata") => Some(Self::Metadata),
            (Self::Metadata, "annotations") => Some(Self::Annotations),
            (Self::Outline | Self::Template, "spec") => Some(Self::Spec),
            (Self::Spec, "template") => Some(Self::Template),
            (Self::Spec, "containers" | "initContainers") => Some(Self::Containers),
            _ => None,
        }
    }
}

impl<'de> Visitor<'de> for Prune {
    type Value = Value;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(key) = fields.next_key::<String>()? {
            if self.drops(&key) {
                fields.next_value::<IgnoredAny>()?;
                continue;
            }
            let value = match self.within(&key) {
                Some(part) => fields.next_value_seed(part)?,
                None => fields.next_value()?,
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
    use crate::fixtures::yaml;
    use crate::k8s::object::{Projection, strip_bulk};
    use crate::nodes::plan::capacity::OtherPod;
    use crate::pods::plan::foreign::ForeignPod;
    use crate::pods::plan::replica_set::ReplicaSet;

    fn read(lean: Prune, object: &Value) -> Value {
        lean.deserialize(&mut serde_json::Deserializer::from_str(&object.to_string())).unwrap()
    }

    #[test]
    fn it_drops_what_strip_bulk_does_and_nothing_else() {
        let metadata = json!({"name": "a", MANAGED_FIELDS: [{}], "annotations": {LAST_APPLIED: "x", "kept": "y"}});
        for mut object in [
            json!({"metadata": metadata, "spec": {"template": {"metadata": metadata}}}),
            json!({"metadata": {"annotations": null}}),
            json!({MANAGED_FIELDS: 1}),
        ] {
            let read = read(Prune::Object, &object);
            strip_bulk(&mut object);
            assert_eq!(read, object);
        }
    }

    #[test]
    fn an_outline_has_all_that_its_readers_keep() {
        let pod = yaml(
            "
            metadata: {name: web, labels: {app: web}}
            spec:
              nodeName: n
              overhead: {cpu: 1}
              schedulingGates: [{name: spillway.dev/hold}]
              terminationGracePeriodSeconds: 5
              volumes: [{name: bulk}]
              initContainers: [{name: side, image: i, restartPolicy: Always, resources: {requests: {cpu: 2}}, args: [bulk]}]
              containers: [{name: main, image: j, resources: {requests: {cpu: 4}}, env: [{name: bulk}]}]
            status: {phase: Running}",
        );
        let set = json!({"spec": {"replicas": 1, "template": {"metadata": {"name": "bulk"}, "spec": pod["spec"]}}});
        let [pod_outline, set_outline] = [&pod, &set].map(|object| read(Prune::Outline, object));
        assert!(!json!([pod_outline, set_outline]).to_string().contains("bulk"));
        let kept = |pod: Value| {
            let foreign = ForeignPod::project(pod.clone()).unwrap();
            (OtherPod::project(pod), foreign.object.open(), foreign.gated, foreign.node, foreign.own_grace)
        };
        assert_eq!(kept(pod_outline), kept(pod));
        assert!(ReplicaSet::project(set.clone()).is_some_and(|replica_set| replica_set.gated && !replica_set.scaled));
        assert_eq!(ReplicaSet::project(set_outline), ReplicaSet::project(set));
    }
}
