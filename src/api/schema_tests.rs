//! Whatever the definitions' schemas accept must parse. Objects are generated from the schemas themselves.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::{ForeignCluster, NamespaceOffloading};
use crate::fixtures::{items, seeded, text};
use crate::k8s::raw::{Projection, Raw};

/// The API server checks only the shape of a time.
const TIMES: [&str; 5] = [
    "2026-01-01T00:00:00Z",
    "0000-01-01T00:00:00Z",
    "9999-12-31T23:59:59Z",
    "2026-01-01t00:00:00.123456789012z",
    "2026-01-01T00:00:00+99:99",
];

/// Each keyword either narrows the generator, or can only refuse some of what it makes.
const KEYWORDS: &str = "additionalProperties default description enum format items maxItems maxLength maxProperties \
    maximum minLength minProperties minimum nullable pattern properties required title type x-kubernetes-int-or-string \
    x-kubernetes-list-map-keys x-kubernetes-list-type x-kubernetes-map-type x-kubernetes-validations";

/// A format such as int32 is not taken for a bound, since not every API server enforces it.
fn integers(schema: &Value) -> BoxedStrategy<Value> {
    let bound = |name: &str, default| schema[name].as_f64().map_or(default, |bound| bound as i64);
    let (least, most) = (bound("minimum", i64::MIN), bound("maximum", i64::MAX));
    let edges = [least, most, 0, 1 << 31, 1 << 32].map(|edge| edge.clamp(least, most));
    prop_oneof![select(edges.to_vec()), least..=most].prop_map(Value::from).boxed()
}

fn strings(schema: &Value) -> BoxedStrategy<Value> {
    if schema["format"] == "date-time" {
        return select(&TIMES[..]).prop_map(Value::from).boxed();
    }
    let pattern = schema["pattern"].as_str().map_or(".{0,8}", |pattern| pattern.trim_matches(['^', '$']));
    prop::string::string_regex(pattern).unwrap().prop_map(Value::from).boxed()
}

fn objects(schema: &Value) -> BoxedStrategy<Value> {
    if let Some(values) = schema.get("additionalProperties") {
        return prop::collection::btree_map(".{0,8}", accepted_by(values), 0..3).prop_map(|map| json!(map)).boxed();
    }
    let field = |(name, field): (&String, &Value)| {
        // The API server fills in defaults.
        let is_present = items(&schema["required"]).contains(&json!(name)) || !field["default"].is_null();
        let (name, value) = (name.clone(), accepted_by(field));
        let value = if is_present { value.prop_map(Some).boxed() } else { prop::option::weighted(0.7, value).boxed() };
        value.prop_map(move |value| Some((name.clone(), value?)))
    };
    let fields: Vec<_> = schema["properties"].as_object().into_iter().flatten().map(field).collect();
    fields.prop_map(|fields| fields.into_iter().flatten().collect()).boxed()
}

fn accepted_by(schema: &Value) -> BoxedStrategy<Value> {
    for keyword in schema.as_object().unwrap().keys() {
        assert!(KEYWORDS.split(' ').any(|known| known == keyword), "teach the generator {keyword}");
    }
    let values = match text(&schema["type"]) {
        _ if schema["enum"].is_array() => select(items(&schema["enum"]).to_vec()).boxed(),
        _ if schema["x-kubernetes-int-or-string"] == true => prop_oneof![integers(schema), strings(schema)].boxed(),
        "boolean" => any::<bool>().prop_map(Value::from).boxed(),
        "integer" => integers(schema),
        "string" => strings(schema),
        "array" => prop::collection::vec(accepted_by(&schema["items"]), 0..3).prop_map(Value::from).boxed(),
        "object" => objects(schema),
        other => panic!("teach the generator the type {other}"),
    };
    if schema["nullable"] == true { prop_oneof![1 => Just(Value::Null), 4 => values].boxed() } else { values }
}

fn resources<T: kube::CustomResourceExt>() -> impl Strategy<Value = Value> {
    let definition = json!(T::crd());
    accepted_by(&definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]).prop_map(|mut object| {
        object["metadata"] = json!({"name": "any"});
        object
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_foreign_cluster_parses(object in resources::<ForeignCluster>()) {
        prop_assert_eq!(ForeignCluster::read(&Raw::of(&object).unwrap()).err().map(|why| why.0), None);
    }

    #[test]
    fn every_namespace_offloading_parses(object in resources::<NamespaceOffloading>()) {
        prop_assert_eq!(NamespaceOffloading::read(&Raw::of(&object).unwrap()).err().map(|why| why.0), None);
    }
}
