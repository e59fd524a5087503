//! The flags that say what a scoped account may do.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::access::duration;
use crate::account::{Grant, Limits, Terms};
use crate::k8s::names::is_dns_label;
use crate::k8s::object::StringMap;
use crate::k8s::resources::parse_quantity;

const SHORTEST_TOKEN: Duration = Duration::from_mins(10);
const LONGEST_TOKEN: Duration = Duration::from_hours(87600);
const DEFAULT_TOKEN: Duration = Duration::from_hours(720);

#[derive(clap::Args, Clone, Default, PartialEq)]
#[group(id = "terms", multiple = true)]
#[command(next_help_heading = "Terms of the account (with none of these, an existing account keeps its own)")]
pub struct GrantOptions {
    /// The Pod Security level that its pods are held to [default: baseline]
    #[arg(long, value_name = "LEVEL", value_parser = ["restricted", "baseline", "privileged"])]
    pod_security: Option<String>,
    /// A namespace to make for it, such as shop or shop:requests.cpu=8,pods=20; may be repeated. It can then use no other
    #[arg(long, value_name = "NAMESPACE[:QUOTA]", value_parser = reservation)]
    reserve: Vec<(String, StringMap)>,
    /// A fixed capacity, such as cpu=64,memory=256Gi. It then cannot read the peer's other pods
    #[arg(long, value_name = "RESOURCES", value_parser = amounts)]
    capacity: Option<StringMap>,
    /// How long each renewed token lasts [default: 720h]
    #[arg(long, value_name = "DURATION", value_parser = token_life)]
    token_lifetime: Option<Duration>,
    /// Issue a token that never expires, for peers that cap tokens too short to outlast an outage
    #[arg(long)]
    durable: bool,
    /// Allow Services of type LoadBalancer
    #[arg(long)]
    load_balancers: bool,
    /// Let home's disruption budgets hold up drains on the peer; alone, it keeps the other terms [default: true for `peer`, false for `invite`]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    disruption_budgets: Option<bool>,
    /// Let it claim devices, and see all devices and claims; alone, it keeps the other terms [default: true for `peer`, false for `invite`]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    devices: Option<bool>,
    /// The further kinds that it may write, as RESOURCE.GROUP; "" for none; alone, it keeps the other terms
    #[arg(long, value_name = "KINDS", value_delimiter = ',', value_parser = further_kind)]
    reflect: Option<Vec<String>>,
    /// The only PriorityClasses that it may use; "" for none
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    priority_classes: Option<Vec<String>>,
    /// The only RuntimeClasses that it may use; "" for none
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    runtime_classes: Option<Vec<String>>,
    /// The only StorageClasses that it may use; "" for none
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    storage_classes: Option<Vec<String>>,
    /// The only IngressClasses that it may use; "" for none
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    ingress_classes: Option<Vec<String>>,
    /// The only taint keys that its pods may tolerate; "" for none
    #[arg(long, value_name = "KEYS", value_delimiter = ',')]
    tolerations: Option<Vec<String>>,
}

fn amounts(text: &str) -> Result<StringMap, String> {
    let amount = |pair: &str| match pair.split_once('=').map(|(name, amount)| (name.trim(), amount.trim())) {
        Some((name, amount)) if !name.is_empty() && parse_quantity(amount).is_some() => {
            Ok((name.to_owned(), amount.to_owned()))
        }
        _ => Err(format!("{pair:?} is not NAME=QUANTITY, such as cpu=4 or memory=8Gi")),
    };
    text.split(',').map(amount).collect()
}

fn further_kind(text: &str) -> Result<String, String> {
    let fault = "name a custom resource as RESOURCE.GROUP, such as secretproviderclasses.secrets-store.csi.x-k8s.io";
    Some(text.trim().to_owned())
        .filter(|kind| kind.is_empty() || crate::account::rights::may_reflect(kind))
        .ok_or_else(|| fault.to_owned())
}

fn reservation(text: &str) -> Result<(String, StringMap), String> {
    let (name, quota) = text.split_once(':').map_or((text, None), |(name, quota)| (name, Some(quota)));
    Ok((label_of_at_most::<63>(name)?, quota.map(amounts).transpose()?.unwrap_or_default()))
}

pub fn token_life(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|life| (SHORTEST_TOKEN..=LONGEST_TOKEN).contains(life))
        .ok_or_else(|| "a token lasts at least 10m and at most 87600h".to_owned())
}

pub fn label_of_at_most<const LENGTH: usize>(text: &str) -> Result<String, String> {
    match text.rsplit_once('/') {
        Some((_, name)) => return Err(format!("give the name alone, as {name}, not as kind/name")),
        None if text.is_empty() => return Err("the name is empty; is a variable unset?".to_owned()),
        None => {}
    }
    let is_valid = is_dns_label(text) && text.len() <= LENGTH;
    is_valid.then(|| text.to_owned()).ok_or_else(|| {
        format!("use at most {LENGTH} lower-case letters, digits and dashes, with no dash at either end")
    })
}

impl GrantOptions {
    /// Running a command again to get a fresh token must not quietly lift the limits.
    /// `is_own` means that one person administers both clusters.
    pub fn grant(&self, account: &str, stored: Option<&Grant>, is_own: bool) -> Result<Grant> {
        let disruption_budgets =
            self.disruption_budgets.unwrap_or(stored.map_or(is_own, |stored| stored.terms.disruption_budgets));
        let devices = self.devices.unwrap_or(stored.map_or(is_own, |stored| stored.terms.devices));
        let mut reflect =
            self.reflect.clone().or(stored.map(|stored| stored.terms.reflect.clone())).unwrap_or_default();
        reflect.retain(|kind| !kind.is_empty());
        if let Some(stored) = stored.filter(|_| {
            Self { disruption_budgets: None, devices: None, reflect: None, ..self.clone() } == Self::default()
        }) {
            return Ok(Grant {
                terms: Terms { disruption_budgets, devices, reflect, ..stored.terms.clone() },
                ..stored.clone()
            });
        }
        let mut reserved: Vec<_> = self.reserve.iter().map(|(name, _)| name.clone()).collect();
        reserved.sort();
        ensure!(reserved.windows(2).all(|pair| pair[0] != pair[1]), "--reserve names a namespace twice");
        let listed = |names: &Option<Vec<String>>| {
            names
                .as_ref()
                .map(|names| names.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect())
        };
        Ok(Grant {
            terms: Terms {
                account: account.to_owned(),
                pod_security: self.pod_security.clone().unwrap_or_else(|| "baseline".to_owned()),
                reserved,
                tunnel: None,
                disruption_budgets,
                devices,
                reflect,
                token_seconds: self.token_lifetime.unwrap_or(DEFAULT_TOKEN).as_secs().cast_signed(),
            },
            quotas: self.reserve.iter().filter(|(_, quota)| !quota.is_empty()).cloned().collect(),
            capacity: self.capacity.clone(),
            durable: self.durable,
            load_balancers: self.load_balancers,
            limits: Limits {
                priority_classes: listed(&self.priority_classes),
                runtime_classes: listed(&self.runtime_classes),
                storage_classes: listed(&self.storage_classes),
                ingress_classes: listed(&self.ingress_classes),
                tolerations: listed(&self.tolerations),
            },
        })
    }
}
