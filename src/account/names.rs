//! The names and amounts that a term can hold, by Kubernetes' rules.
//!
//! A term is one thing that a peer's admin allows or limits for an account, such as a quota or a list of classes.

use super::LONGEST_NAME;
use crate::k8s::names::is_dns_label;
use crate::k8s::resources::parse_quantity;

const COMPUTE: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];
/// The core resources whose objects a quota can count.
const COUNTED: [&str; 7] =
    ["configmaps", "persistentvolumeclaims", "pods", "replicationcontrollers", "resourcequotas", "secrets", "services"];
/// What a quota can limit for one storage class.
const STORAGE: [&str; 2] = ["requests.storage", "persistentvolumeclaims"];

pub fn is_account(name: &str) -> bool {
    is_dns_label(name) && name.len() <= LONGEST_NAME
}

/// Whether this is a DNS subdomain, as the name of a class, such as a StorageClass, must be.
pub fn is_subdomain(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_dns_label)
}

/// Whether this is a qualified name, as the key of a label or a taint and the name of a resource must be.
pub fn is_qualified(key: &str) -> bool {
    let name = match key.split_once('/') {
        Some((domain, name)) if is_subdomain(domain) => name,
        Some(_) => return false,
        None => key,
    };
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    name.len() <= 63
        && name.starts_with(is_alphanumeric)
        && name.ends_with(is_alphanumeric)
        && name.chars().all(|character| is_alphanumeric(character) || "-_.".contains(character))
}

fn is_huge_pages(name: &str) -> bool {
    name.strip_prefix("hugepages-").and_then(parse_quantity).is_some()
}

/// Whether this names an extended resource, such as `nvidia.com/gpu`.
fn is_extended(name: &str) -> bool {
    let has_quota_prefix = ["requests.", "limits.", "count/"].iter().any(|prefix| name.starts_with(prefix));
    name.contains('/') && is_qualified(name) && !has_quota_prefix
}

fn is_compute(name: &str) -> bool {
    COMPUTE.contains(&name) || is_huge_pages(name)
}

fn is_node_resource(name: &str) -> bool {
    name == "pods" || is_compute(name) || is_extended(name)
}

/// Whether a quota counts this resource. An API server accepts any name with a slash, even one that nothing counts.
fn is_quota_resource(name: &str) -> bool {
    if let Some((class, counted)) = name.split_once(".storageclass.storage.k8s.io/") {
        is_subdomain(class) && STORAGE.contains(&counted)
    } else if let Some(class) = name.strip_suffix(".deviceclass.resource.k8s.io/devices") {
        is_subdomain(class)
    } else if let Some(kind) = name.strip_prefix("count/") {
        COUNTED.contains(&kind) || (kind.contains('.') && is_subdomain(kind))
    } else if let Some(requested) = name.strip_prefix("requests.") {
        requested == "storage" || is_compute(requested) || is_extended(requested)
    } else if let Some(limited) = name.strip_prefix("limits.") {
        COMPUTE.contains(&limited)
    } else {
        is_compute(name) || COUNTED.contains(&name) || matches!(name, "services.nodeports" | "services.loadbalancers")
    }
}

pub fn check_node_resource(name: &str) -> Result<(), String> {
    if is_node_resource(name) {
        return Ok(());
    }
    let fix = match name.strip_prefix("requests.").or(name.strip_prefix("limits.")) {
        Some(unprefixed) if is_node_resource(unprefixed) => unprefixed,
        _ => "one such as cpu, memory, pods or nvidia.com/gpu",
    };
    Err(format!("{name:?} is not a resource of a node. Use {fix}"))
}

pub fn check_quota_resource(name: &str) -> Result<(), String> {
    if is_quota_resource(name) {
        return Ok(());
    }
    let requested = format!("requests.{}", name.strip_prefix("limits.").unwrap_or(name));
    let examples = "one such as requests.cpu, pods or requests.nvidia.com/gpu";
    let fix = if is_quota_resource(&requested) { &requested } else { examples };
    Err(format!("{name:?} is not a resource that a quota counts. Use {fix}"))
}

/// Checks that Kubernetes can count this amount of the named resource.
pub fn check_amount(name: &str, amount: &str) -> Result<(), String> {
    let Some(millis) = parse_quantity(amount).filter(|millis| millis / 1000 <= i64::MAX.into()) else {
        return Err(format!("{amount:?} is not a quantity below 8Ei, such as 4, 500m or 8Gi"));
    };
    let is_divisible = ["cpu", "memory", "storage"].iter().any(|divisible| name.ends_with(divisible));
    if millis % 1000 != 0 && !is_divisible {
        return Err(format!("{name} is counted in whole numbers, which {amount} is not"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resource_is_known_where_it_counts() {
        for (name, on_a_node, in_a_quota) in [
            ("cpu", true, true),
            ("pods", true, true),
            ("hugepages-2Mi", true, true),
            ("nvidia.com/gpu", true, false),
            ("requests.cpu", false, true),
            ("requests.nvidia.com/gpu", false, true),
            ("limits.nvidia.com/gpu", false, false),
            ("limits.memory", false, true),
            ("count/replicasets.apps", false, true),
            ("count/pod", false, false),
            ("services.nodeports", false, true),
            ("gpu", false, false),
            ("a b/c", false, false),
        ] {
            assert_eq!((is_node_resource(name), is_quota_resource(name)), (on_a_node, in_a_quota), "{name}");
        }
        assert!(is_quota_resource("fast.storageclass.storage.k8s.io/requests.storage"));
        assert!(check_quota_resource("nvidia.com/gpu").unwrap_err().ends_with("Use requests.nvidia.com/gpu"));
        assert!(check_node_resource("requests.cpu").unwrap_err().ends_with("Use cpu"));
    }

    #[test]
    fn an_amount_must_be_one_that_kubernetes_can_count() {
        for (name, amount, is_valid) in [
            ("cpu", "500m", true),
            ("memory", "7Ei", true),
            ("memory", "8Ei", false),
            ("cpu", "1e30", false),
            ("pods", "0.5", false),
            ("cpu", "-1", false),
        ] {
            assert_eq!(check_amount(name, amount).is_ok(), is_valid, "{name}={amount}");
        }
    }
}
