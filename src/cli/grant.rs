//! Turns the flags that say what a scoped account may do into its grant. Each flag changes only its own term.
//!
//! A term is one thing that the peer's admin allows or limits, and a `Grant` holds all of an account's terms. A
//! reserved namespace is one that the admin makes for the account, which can then make none itself.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::parsers;
use crate::account::{AllowedClasses, Grant, POD_SECURITY_LEVELS, Terms, names};
use crate::k8s::object::StringMap;

const DEFAULT_TOKEN_LIFETIME: Duration = Duration::from_hours(720);
/// In a list of names, this stands for all.
const ANY: &str = "*";

#[derive(clap::Args, Clone, Default)]
#[group(id = "terms", multiple = true)]
#[command(
    next_help_heading = "Terms of the account (each flag changes only its own; the defaults are a new account's)"
)]
pub struct GrantOptions {
    /// The Pod Security level that its pods are held to [default: baseline]
    #[arg(long, value_name = "LEVEL", value_parser = POD_SECURITY_LEVELS)]
    pod_security: Option<String>,
    /// A namespace to make for it, such as shop or shop:requests.cpu=8,pods=20; shop:pods= lifts that limit; may be repeated. It can then use no other
    #[arg(long, value_name = "NAMESPACE[:QUOTA]", value_parser = reservation)]
    reserve: Vec<Reservation>,
    /// Take back a reserved namespace, once you have deleted it; may be repeated
    #[arg(long, value_name = "NAMESPACE", value_parser = parsers::namespace_name)]
    unreserve: Vec<String>,
    /// A fixed capacity for home to show, such as cpu=64,memory=256Gi; "" for none
    #[arg(long, value_name = "RESOURCES", value_parser = capacity)]
    capacity: Option<StringMap>,
    /// Let it read all pods, so that home knows what is free [default: true for `peer` without --capacity, else false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    read_pods: Option<bool>,
    /// How long each renewed token lasts [default: 720h]
    #[arg(long, value_name = "DURATION", value_parser = parsers::token_lifetime)]
    token_lifetime: Option<Duration>,
    /// Issue a token that never expires, for peers that cap tokens too short to outlast an outage
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    durable: Option<bool>,
    /// Allow Services of type NodePort [default: true for `peer`, false for `invite`]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    node_ports: Option<bool>,
    /// Allow Services of type LoadBalancer
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    load_balancers: Option<bool>,
    /// Let home's disruption budgets hold up drains on the peer [default: true for `peer`, false for `invite`]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    disruption_budgets: Option<bool>,
    /// Let it claim devices, and see all devices and claims [default: true for `peer`, false for `invite`]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    devices: Option<bool>,
    /// The further kinds that it may write, as RESOURCE.GROUP; "" for none
    #[arg(long, value_name = "KINDS", value_delimiter = ',', value_parser = further_kind)]
    reflect: Option<Vec<String>>,
    /// The only PriorityClasses that it may use; "" for none, "*" for any [default: any for `peer`; for `invite`, the cluster's default class]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = priority_class)]
    priority_classes: Option<Vec<String>>,
    /// The only RuntimeClasses that it may use; "" for none, "*" for any [default: any]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = class)]
    runtime_classes: Option<Vec<String>>,
    /// The only StorageClasses that it may use; "" for none, "*" for any [default: any]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = class)]
    storage_classes: Option<Vec<String>>,
    /// The only IngressClasses that it may use; "" for no Ingress, "*" for any [default: any for `peer`, none for `invite`]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = class)]
    ingress_classes: Option<Vec<String>>,
    /// The taint keys that any of its pods may tolerate; "" for none, "*" for any [default: any for `peer`, none for `invite`]
    #[arg(long, value_name = "KEYS", value_delimiter = ',', value_parser = taint_key)]
    tolerations: Option<Vec<String>>,
    /// Let a pod also tolerate a taint that is named after a resource that it asks for, such as nvidia.com/gpu [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    resource_taints: Option<bool>,
}

/// One `--reserve` flag: a namespace, and the changes to its quota. It is unrelated to a reservation of room for pods.
#[derive(Clone)]
struct Reservation {
    namespace: String,
    /// An empty amount lifts that limit.
    quota: StringMap,
}

/// Parses a list such as `cpu=4,memory=8Gi`.
fn pairs(text: &str) -> Result<StringMap, String> {
    let mut pairs = StringMap::new();
    if text.is_empty() {
        return Ok(pairs);
    }
    for pair in text.split(',') {
        let (name, amount) = pair
            .split_once('=')
            .ok_or_else(|| format!("{pair:?} is not NAME=QUANTITY, such as cpu=4 or memory=8Gi"))?;
        if pairs.insert(name.trim().to_owned(), amount.trim().to_owned()).is_some() {
            return Err(format!("{name:?} is given twice"));
        }
    }
    Ok(pairs)
}

fn capacity(text: &str) -> Result<StringMap, String> {
    let amounts = pairs(text)?;
    for (name, amount) in &amounts {
        names::check_node_resource(name)?;
        names::check_amount(name, amount)?;
    }
    Ok(amounts)
}

fn reservation(text: &str) -> Result<Reservation, String> {
    let (namespace, quota) = text.split_once(':').unwrap_or((text, ""));
    let quota = pairs(quota)?;
    for (name, amount) in quota.iter().filter(|(_, amount)| !amount.is_empty()) {
        names::check_quota_resource(name)?;
        names::check_amount(name, amount)?;
    }
    Ok(Reservation { namespace: parsers::namespace_name(namespace)?, quota })
}

fn further_kind(text: &str) -> Result<String, String> {
    let fault = "name a custom resource as RESOURCE.GROUP, such as secretproviderclasses.secrets-store.csi.x-k8s.io";
    let kind = text.trim();
    if kind.is_empty() || crate::account::rights::may_reflect(kind) {
        Ok(kind.to_owned())
    } else {
        Err(fault.to_owned())
    }
}

fn list_item(text: &str, is_valid: fn(&str) -> bool, fault: &str) -> Result<String, String> {
    let item = text.trim();
    if item.is_empty() || item == ANY || is_valid(item) { Ok(item.to_owned()) } else { Err(fault.to_owned()) }
}

fn class(text: &str) -> Result<String, String> {
    list_item(text, names::is_subdomain, "a class's name has only lower-case letters, digits, dashes and dots")
}

fn priority_class(text: &str) -> Result<String, String> {
    if text.trim().starts_with("system-") {
        return Err("no account may use a system priority class".to_owned());
    }
    class(text)
}

fn taint_key(text: &str) -> Result<String, String> {
    list_item(text, names::is_qualified, "give a taint's key alone, such as dedicated or example.com/spot")
}

fn without_blanks(names: &[String]) -> Vec<String> {
    names.iter().filter(|name| !name.is_empty()).cloned().collect()
}

fn set_switch(term: &mut bool, flag: Option<bool>) {
    if let Some(value) = flag {
        *term = value;
    }
}

/// A term of `None` allows any name.
fn set_allowed_names(term: &mut Option<Vec<String>>, flag: Option<&[String]>) -> Result<()> {
    let Some(names) = flag else { return Ok(()) };
    if names.iter().any(|name| name == ANY) {
        ensure!(names.len() == 1, "\"*\" allows any name, so give it alone or leave it out");
        *term = None;
    } else {
        *term = Some(without_blanks(names));
    }
    Ok(())
}

impl GrantOptions {
    /// Gives the stored terms, or a new account's, with these flags applied.
    /// `is_own` means that one person administers both clusters.
    pub fn grant(&self, account: &str, stored: Option<&Grant>, is_own: bool) -> Result<Grant> {
        let mut grant = stored.cloned().unwrap_or_else(|| self.defaults(account, is_own));
        set_switch(&mut grant.read_pods, self.read_pods);
        set_switch(&mut grant.durable, self.durable);
        set_switch(&mut grant.node_ports, self.node_ports);
        set_switch(&mut grant.load_balancers, self.load_balancers);
        set_switch(&mut grant.resource_taints, self.resource_taints);
        set_switch(&mut grant.terms.disruption_budgets, self.disruption_budgets);
        set_switch(&mut grant.terms.devices, self.devices);
        set_allowed_names(&mut grant.limits.priority_classes, self.priority_classes.as_deref())?;
        set_allowed_names(&mut grant.limits.runtime_classes, self.runtime_classes.as_deref())?;
        set_allowed_names(&mut grant.limits.storage_classes, self.storage_classes.as_deref())?;
        set_allowed_names(&mut grant.limits.ingress_classes, self.ingress_classes.as_deref())?;
        set_allowed_names(&mut grant.limits.tolerations, self.tolerations.as_deref())?;
        if let Some(level) = &self.pod_security {
            grant.terms.pod_security.clone_from(level);
        }
        if let Some(lifetime) = self.token_lifetime {
            grant.terms.token_seconds = lifetime.as_secs().cast_signed();
        }
        if let Some(kinds) = &self.reflect {
            grant.terms.reflect = without_blanks(kinds);
        }
        if let Some(capacity) = &self.capacity {
            grant.capacity = if capacity.is_empty() { None } else { Some(capacity.clone()) };
        }
        self.change_reservations(&mut grant)?;
        Ok(grant)
    }

    pub fn names_priority_classes(&self) -> bool {
        self.priority_classes.is_some()
    }

    fn defaults(&self, account: &str, is_own: bool) -> Grant {
        let any_if_own = if is_own { None } else { Some(Vec::new()) };
        Grant {
            terms: Terms {
                account: account.to_owned(),
                pod_security: "baseline".to_owned(),
                token_seconds: DEFAULT_TOKEN_LIFETIME.as_secs().cast_signed(),
                disruption_budgets: is_own,
                devices: is_own,
                ..Terms::default()
            },
            read_pods: is_own && self.capacity.as_ref().is_none_or(StringMap::is_empty),
            node_ports: is_own,
            resource_taints: true,
            limits: AllowedClasses {
                priority_classes: any_if_own.clone(),
                ingress_classes: any_if_own.clone(),
                tolerations: any_if_own,
                ..AllowedClasses::default()
            },
            ..Grant::default()
        }
    }

    fn change_reservations(&self, grant: &mut Grant) -> Result<()> {
        let mut seen = BTreeSet::new();
        for namespace in self.reserve.iter().map(|given| &given.namespace).chain(&self.unreserve) {
            let is_new = seen.insert(namespace);
            ensure!(is_new, "--reserve or --unreserve names a namespace twice");
        }

        // This maps each reserved namespace to its quota, which may be empty.
        let mut reserved: BTreeMap<_, _> =
            grant.terms.reserved.iter().map(|namespace| (namespace.clone(), StringMap::new())).collect();
        reserved.extend(grant.quotas.clone());
        for namespace in &self.unreserve {
            ensure!(
                reserved.remove(namespace).is_some(),
                "{namespace} is not reserved for this account; `spillway accounts` shows what is"
            );
        }
        for Reservation { namespace, quota } in &self.reserve {
            let hard = reserved.entry(namespace.clone()).or_default();
            for (name, amount) in quota {
                if amount.is_empty() {
                    ensure!(hard.remove(name).is_some(), "{namespace} has no quota of {name} to lift. Give an amount");
                } else {
                    hard.insert(name.clone(), amount.clone());
                }
            }
        }
        grant.terms.reserved = reserved.keys().cloned().collect();
        grant.quotas = reserved.into_iter().filter(|(_, hard)| !hard.is_empty()).collect();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::account::description::changes;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        terms: GrantOptions,
    }

    fn grant(flags: &str, stored: Option<&Grant>, is_own: bool) -> Result<Grant> {
        Flags::try_parse_from(["invite"].into_iter().chain(flags.split_whitespace()))?.terms.grant("a", stored, is_own)
    }

    #[test]
    fn each_flag_changes_only_its_own_term_and_can_be_taken_back() {
        let stored =
            "--durable --pod-security restricted --tolerations gpu --reserve a:pods=1,cpu=2 --token-lifetime 1h";
        let stored = grant(stored, None, false).unwrap();
        for (flag, change, undo) in [
            ("--load-balancers", "--load-balancers: false -> true", "--load-balancers=false"),
            ("--node-ports", "--node-ports: false -> true", "--node-ports=false"),
            ("--read-pods", "--read-pods: false -> true", "--read-pods=false"),
            ("--devices", "--devices: false -> true", "--devices=false"),
            ("--disruption-budgets", "--disruption-budgets: false -> true", "--disruption-budgets=false"),
            ("--resource-taints=false", "--resource-taints: true -> false", "--resource-taints"),
            ("--durable=false", "--durable: true -> false", "--durable"),
            ("--pod-security baseline", "--pod-security: restricted -> baseline", "--pod-security restricted"),
            ("--token-lifetime 2h", "--token-lifetime: 1h -> 2h", "--token-lifetime 1h"),
            ("--capacity cpu=1", "--capacity: none -> cpu=1", "--capacity="),
            ("--reflect a.b.c", "--reflect: none -> a.b.c", "--reflect="),
            ("--tolerations *", "--tolerations: gpu -> any", "--tolerations gpu"),
            ("--priority-classes low", "--priority-classes: none -> low", "--priority-classes="),
            ("--ingress-classes *", "--ingress-classes: none -> any", "--ingress-classes="),
            ("--runtime-classes=", "--runtime-classes: any -> none", "--runtime-classes *"),
            ("--storage-classes b,a", "--storage-classes: any -> a,b", "--storage-classes *"),
            ("--reserve b", "--reserve: a -> a,b", "--unreserve b"),
            ("--reserve a:pods=", "--reserve a: cpu=2,pods=1 -> cpu=2", "--reserve a:pods=1"),
        ] {
            let changed = grant(flag, Some(&stored), true).unwrap();
            assert_eq!(changes(&stored.describe(), &changed.describe()), [change]);
            assert_eq!(grant(undo, Some(&changed), true).unwrap(), stored, "{undo}");
        }
    }

    #[test]
    fn ones_own_cluster_gets_wider_defaults() {
        let [invited, own] = [false, true].map(|is_own| grant("", None, is_own).unwrap().describe());
        assert_eq!(
            changes(&invited, &own),
            [
                "--devices: false -> true",
                "--disruption-budgets: false -> true",
                "--ingress-classes: none -> any",
                "--node-ports: false -> true",
                "--priority-classes: none -> any",
                "--read-pods: false -> true",
                "--tolerations: none -> any",
            ]
        );
        assert!(!grant("--capacity cpu=1", None, true).unwrap().read_pods);
    }

    #[test]
    fn a_flag_that_cannot_take_effect_is_an_error() {
        for (flags, words) in [
            ("--reserve a:nvidia.com/gpu=1", "Use requests.nvidia.com/gpu"),
            ("--reserve a:pods=1e30", "below 8Ei"),
            ("--reserve a:pods=", "Give an amount"),
            ("--reserve a --reserve a", "twice"),
            ("--unreserve a", "is not reserved"),
            ("--capacity requests.cpu=1", "Use cpu"),
            ("--capacity cpu=1,cpu=2", "twice"),
            ("--storage-classes Fast", "lower-case"),
            ("--priority-classes system-node-critical", "system priority"),
            ("--tolerations gpu=true:NoSchedule", "key alone"),
            ("--tolerations gpu,*", "give it alone"),
        ] {
            let error = grant(flags, None, false).unwrap_err().to_string();
            assert!(error.contains(words), "{flags}: {error}");
        }
    }
}
