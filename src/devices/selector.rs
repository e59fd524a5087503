//! Evaluates the CEL selectors of device classes and requests.
//!
//! The peer's scheduler has the last word, so a selector that cannot be evaluated here selects every device.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};

use cel::extractors::This;
use cel::objects::Opaque;
use cel::{Context, Env, ExecutionError, RuntimeOptions, Value};
use serde::Deserialize;

use crate::k8s::resources::parse_quantity;

/// The parser recurses with large frames, so it gets a limit and a stack that holds it.
const DEEPEST: u16 = 32;
const STACK_BYTES: usize = 64 << 20;
const MOST_ITERATIONS: u64 = 256;
const LONGEST_FROM_A_PEER: usize = 1024;
/// With these, a short expression can take much time or memory. Home's API server refuses such ones, and a peer may not.
const COSTLY: [&str; 7] = ["+", "bind", "format", "join", "map", "matches", "replace"];

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib().with_optional_support(true);
    environment.add_extension(cel::extensions::strings).ok();
    environment.add_extension(cel::extensions::bindings).ok();
    environment.set_options(RuntimeOptions::default().with_max_iterations(MOST_ITERATIONS));
    Arc::new(environment)
});

/// What a selector can see of a device.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Description {
    attributes: BTreeMap<String, Attribute>,
    capacity: BTreeMap<String, Capacity>,
}

#[derive(Deserialize)]
struct Attribute {
    int: Option<i64>,
    bool: Option<bool>,
    string: Option<String>,
    version: Option<String>,
}

#[derive(Deserialize)]
struct Capacity {
    value: k8s_openapi::apimachinery::pkg::api::resource::Quantity,
}

/// The types that Kubernetes adds to CEL.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ordered {
    Quantity(i128),
    Version(semver::Version),
}

impl Opaque for Ordered {
    fn runtime_type_name(&self) -> &'static str {
        "ordered"
    }
}

fn quantity(text: &str) -> Value {
    parse_quantity(text).map_or(Value::Null, |amount| Value::Opaque(Arc::new(Ordered::Quantity(amount))))
}

fn version(text: &str) -> Value {
    let version =
        semver::Version::parse(text).map(|version| semver::Version { build: semver::BuildMetadata::EMPTY, ..version });
    version.map_or(Value::Null, |version| Value::Opaque(Arc::new(Ordered::Version(version))))
}

fn compare(one: &Value, other: &Value) -> Result<Ordering, ExecutionError> {
    fn ordered(value: &Value) -> Option<&Ordered> {
        if let Value::Opaque(opaque) = value { opaque.downcast_ref() } else { None }
    }
    ordered(one)
        .zip(ordered(other))
        .map(|(one, other)| one.cmp(other))
        .ok_or_else(|| ExecutionError::function_error("compareTo", "not comparable"))
}

fn context() -> Option<Context<'static, 'static>> {
    let mut context = Context::with_env(ENVIRONMENT.clone());
    context.add_function("quantity", |text: Arc<String>| Ok::<_, ExecutionError>(quantity(&text))).ok()?;
    context.add_function("semver", |text: Arc<String>| Ok::<_, ExecutionError>(version(&text))).ok()?;
    context
        .add_function("compareTo", |This(one): This<Value>, other: Value| {
            compare(&one, &other).map(|order| order as i64)
        })
        .ok()?;
    context
        .add_function("isGreaterThan", |This(one): This<Value>, other: Value| {
            compare(&one, &other).map(Ordering::is_gt)
        })
        .ok()?;
    context
        .add_function("isLessThan", |This(one): This<Value>, other: Value| compare(&one, &other).map(Ordering::is_lt))
        .ok()?;
    Some(context)
}

/// A name without a domain is in the driver's.
fn by_domain<'a>(driver: &str, values: impl Iterator<Item = (&'a String, Value)>) -> Value {
    let mut domains = HashMap::from([(driver.to_owned(), HashMap::new())]);
    for (name, value) in values {
        let (domain, name) = name.split_once('/').unwrap_or((driver, name));
        domains.entry(domain.to_owned()).or_default().insert(name.to_owned(), value);
    }
    domains.into()
}

fn variable(driver: &str, Description { attributes, capacity }: &Description) -> Value {
    let value = |attribute: &Attribute| {
        let plain = attribute
            .int
            .map(Value::Int)
            .or(attribute.bool.map(Value::Bool))
            .or(attribute.string.as_deref().map(Value::from));
        plain.or(attribute.version.as_deref().map(version)).unwrap_or(Value::Null)
    };
    let attributes = by_domain(driver, attributes.iter().map(|(name, attribute)| (name, value(attribute))));
    let capacity = by_domain(driver, capacity.iter().map(|(name, capacity)| (name, quantity(&capacity.value.0))));
    HashMap::from([("driver", Value::from(driver)), ("attributes", attributes), ("capacity", capacity)]).into()
}

/// Whether an expression that a peer wrote may be evaluated.
pub fn is_cheap(expression: &str) -> bool {
    expression.len() <= LONGEST_FROM_A_PEER && !COSTLY.iter().any(|word| expression.contains(word))
}

/// Whether the expression selects each of one driver's devices.
pub fn evaluate(expression: &str, driver: &str, devices: &[Description]) -> Vec<bool> {
    let selected = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        thread.spawn_scoped(scope, || evaluate_on_this_stack(expression, driver, devices)).ok()?.join().ok()
    });
    selected.unwrap_or_else(|| vec![true; devices.len()])
}

fn evaluate_on_this_stack(expression: &str, driver: &str, devices: &[Description]) -> Vec<bool> {
    let parsed = ENVIRONMENT.parser().max_recursion_depth(DEEPEST).parse(expression).ok().zip(context());
    let selects = |device| {
        let Some((expression, context)) = &parsed else { return true };
        let mut scope = context.new_inner_scope();
        scope.add_variable_from_value("device", variable(driver, device));
        match scope.resolve(expression) {
            Ok(selected) => selected == Value::Bool(true),
            Err(error) => !matches!(error, ExecutionError::NoSuchKey(_)),
        }
    };
    devices.iter().map(selects).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::typed;

    #[test]
    fn selectors_see_attributes_capacities_and_versions() {
        let devices = || {
            let small = "{attributes: {model: {string: T4}, cc: {version: 7.5.0}, pci.io/numa: {int: 0}}, capacity: {memory: {value: 16Gi}}}";
            let large = "{attributes: {model: {string: A100}, cc: {version: 8.0.0}, mig: {bool: true}}, capacity: {memory: {value: 80Gi}}}";
            [small, large].map(typed)
        };
        let deep = format!("{}true{}", "(".repeat(400), ")".repeat(400));
        for (expression, expected) in [
            ("device.driver == 'gpu.io'", [true, true]),
            ("device.driver == 'nic.io'", [false, false]),
            ("device.attributes['gpu.io'].model.lowerAscii().matches('^a1')", [false, true]),
            ("device.attributes['pci.io'].numa == 0", [true, false]),
            ("device.attributes['gpu.io'].?mig.orValue(false)", [false, true]),
            ("device.capacity['gpu.io'].memory.compareTo(quantity('40Gi')) >= 0", [false, true]),
            ("device.capacity['gpu.io'].memory == quantity('16384Mi')", [true, false]),
            ("cel.bind(a, device.attributes['gpu.io'], a.cc.isLessThan(semver('8.0.0')))", [true, false]),
            ("unknownFunction(device)", [true, true]),
            ("device.driver == ", [true, true]),
            ("\u{0}'\\u", [true, true]),
            (&deep, [true, true]),
            (&format!("{}false{}", "(".repeat(30), ")".repeat(30)), [false, false]),
            (&"[{1:".repeat(250), [true, true]),
            (&format!("device{}", ".a[0]".repeat(200)), [true, true]),
        ] {
            assert_eq!(evaluate(expression, "gpu.io", &devices()), expected, "{expression}");
        }
        assert!(is_cheap("device.driver == 'gpu.io'") && !is_cheap("cel.bind(a, 'x', a + a) == ''"));
    }
}
