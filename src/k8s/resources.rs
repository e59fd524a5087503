//! Quantities, and what a pod asks of a node.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

pub type Quantities = BTreeMap<String, Quantity>;

/// A peer could otherwise name enough resources to stall every sum.
const MOST_NAMES: usize = 256;

/// In thousandths of a unit.
const LARGEST: i128 = 10_i128.pow(27);

/// Thousandths of a unit, rounded up. Whatever is not a quantity of at most 10^24 gives `None`.
pub fn parse_quantity(text: &str) -> Option<i128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text
        .split_at(text.find(|character: char| !character.is_ascii_digit() && character != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: i128 = format!("{whole}{fraction}").parse().ok()?;
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|index| index as i32);
    let (binary, decimal) = match (
        position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]),
        position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]),
    ) {
        (Some(index), _) => (1_i128 << (10 * (index + 1)), 0),
        (_, Some(index)) => (1, 3 * (index - 3)),
        _ => (1, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
    };
    let exponent = decimal + 3 - i32::try_from(fraction.len()).ok()?;
    let (scaled, power) = (digits.checked_mul(binary)?, 10_i128.checked_pow(exponent.unsigned_abs())?);
    let millis = if exponent >= 0 { scaled.checked_mul(power)? } else { scaled.checked_add(power - 1)? / power };
    (millis <= LARGEST).then_some(millis)
}

/// What makes an entry of these amounts one that no pod's request could ever meet, in words that follow a field's name.
pub fn mistake_in(amounts: &Quantities) -> Option<String> {
    amounts.iter().find_map(|(name, amount)| {
        let is_of_a_quota = name.starts_with("requests.") || name.starts_with("limits.");
        let is_built_in = matches!(name.as_str(), "cpu" | "memory" | "ephemeral-storage" | "pods");
        if is_of_a_quota || !(is_built_in || name.starts_with("hugepages-") || name.contains('/')) {
            return Some(format!("names {name:?}. Name each resource as a pod does, such as cpu or nvidia.com/gpu."));
        }
        let too_large = || format!("gives {name} as {}, which is too large. State at most 1e24.", amount.0);
        parse_quantity(&amount.0).is_none().then(too_large)
    })
}

/// In the API server's canonical form, so that what we read back equals what we wrote.
pub fn format_quantity(name: &str, millis: i128) -> String {
    if name == "cpu" && millis % 1000 != 0 {
        return format!("{millis}m");
    }
    let mut amount = millis / 1000;
    let in_bytes = matches!(name, "memory" | "ephemeral-storage") || name.starts_with("hugepages-");
    let (base, suffixes) = if in_bytes && amount % 1024 == 0 {
        (1024, ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"])
    } else {
        (1000, ["k", "M", "G", "T", "P", "E"])
    };
    let mut suffix = "";
    for larger in suffixes {
        if amount == 0 || amount % base != 0 {
            break;
        }
        (amount, suffix) = (amount / base, larger);
    }
    format!("{amount}{suffix}")
}

/// Amounts in thousandths, sorted by name.
#[derive(Clone, Debug, Default, Hash, PartialEq)]
pub struct Resources(Vec<(Cow<'static, str>, i128)>);

impl Resources {
    pub fn parse<'a>(quantities: impl IntoIterator<Item = &'a Quantities>) -> Self {
        let mut resources = Self::default();
        for (name, amount) in quantities.into_iter().flatten().take(MOST_NAMES) {
            // Only a quantity that is too large passes an API server and not this parser. It must not count as none.
            let unparsed = if amount.0.starts_with(|first: char| first.is_ascii_digit()) { LARGEST } else { 0 };
            resources.set(name, parse_quantity(&amount.0).unwrap_or(unparsed));
        }
        resources
    }

    pub fn get(&self, name: &str) -> i128 {
        self.0.iter().find(|(known, _)| known == name).map_or(0, |(_, amount)| *amount)
    }

    pub fn set(&mut self, name: &str, amount: i128) {
        match self.0.binary_search_by(|(known, _)| known.as_ref().cmp(name)) {
            Ok(index) => self.0[index].1 = amount,
            Err(_) if self.0.len() >= MOST_NAMES => {}
            Err(index) => {
                let common = ["cpu", "memory", "pods"].into_iter().find(|common| *common == name);
                self.0.insert(index, (common.map_or_else(|| name.to_owned().into(), Cow::Borrowed), amount));
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, i128)> {
        self.0.iter().map(|(name, amount)| (name.as_ref(), *amount))
    }

    pub fn weight(&self) -> usize {
        self.iter().map(|(name, _)| 48 + name.len()).sum()
    }

    fn combine(&mut self, other: &Self, operation: impl Fn(i128, i128) -> i128) {
        other.iter().for_each(|(name, amount)| self.set(name, operation(self.get(name), amount)));
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, i128::saturating_add);
    }

    /// Never goes below zero, and gains no name.
    pub fn subtract(&mut self, other: &Self) {
        self.0.iter_mut().for_each(|(name, amount)| *amount = (*amount - other.get(name)).max(0));
    }

    /// Adds a multiple of the other, and may go below zero.
    pub fn adjust(&mut self, other: &Self, times: i128) {
        self.combine(other, |own, amount| own.saturating_add(amount.saturating_mul(times)));
    }

    pub fn deduct(&mut self, other: &Self) {
        self.adjust(other, -1);
    }

    /// Like `adjust`, for limits: a resource that they do not name is not counted.
    pub fn adjust_named(&mut self, other: &Self, times: i128) {
        self.0.iter_mut().for_each(|(name, own)| *own = own.saturating_add(other.get(name).saturating_mul(times)));
    }

    pub fn names(&self, name: &str) -> bool {
        self.iter().any(|(known, _)| known == name)
    }

    /// The first of these limits that a request would pass: its name, the amount wanted, and the amount left.
    pub fn shortfall<'a>(&self, request: &'a Self) -> Option<(&'a str, i128, i128)> {
        let limited = request.iter().filter(|(name, amount)| *amount > 0 && self.names(name));
        limited.map(|(name, amount)| (name, amount, self.get(name))).find(|(_, wanted, left)| wanted > left)
    }

    /// No more of each resource than the limits name.
    pub fn capped(mut self, limits: &Self) -> Self {
        self.0
            .iter_mut()
            .filter(|(name, _)| limits.names(name))
            .for_each(|(name, amount)| *amount = limits.get(name).min(*amount));
        self
    }

    /// The extended resources, such as GPUs, of which there are any.
    pub fn devices(&self) -> impl Iterator<Item = (&str, i128)> {
        self.iter().filter(|(name, amount)| *amount > 0 && name.contains('/'))
    }

    /// For ordering requests by how hard they are to fit.
    pub fn size(&self) -> [i128; 3] {
        [self.devices().map(|(_, amount)| amount).sum(), self.get("cpu"), self.get("memory")]
    }

    pub fn percent(mut self, percent: i32) -> Self {
        self.0.iter_mut().for_each(|(_, amount)| *amount = amount.saturating_mul(percent.into()) / 100);
        self
    }

    pub fn covers(&self, request: &Self) -> bool {
        request.iter().all(|(name, amount)| amount == 0 || amount <= self.get(name))
    }

    pub fn to_quantities(&self) -> Quantities {
        self.iter().map(|(name, amount)| (name.to_owned(), Quantity(format_quantity(name, amount)))).collect()
    }

    /// Whether a pod of this spec asks for nothing. A limit counts, as it becomes the request.
    pub fn are_unstated_in(spec: &PodSpec) -> bool {
        let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
        let stated = containers.flat_map(|container| &container.resources).chain(&spec.resources);
        stated
            .flat_map(|stated| [Self::parse(&stated.requests), Self::parse(&stated.limits)])
            .all(|amounts| amounts.iter().all(|(_, amount)| amount == 0))
    }

    /// What the scheduler counts for a pod with this spec, its slot included.
    pub fn requested_by(spec: &PodSpec) -> Self {
        let of = |stated: &Option<ResourceRequirements>| Self::parse(stated.iter().flat_map(|stated| &stated.requests));
        let (mut total, mut start_up) = (Self::default(), Self::default());
        for container in spec.init_containers.iter().flatten() {
            let mut running = total.clone();
            running.add(&of(&container.resources));
            start_up.combine(&running, i128::max);
            if container.restart_policy.as_deref() == Some("Always") {
                total = running;
            }
        }
        spec.containers.iter().for_each(|container| total.add(&of(&container.resources)));
        total.combine(&start_up, i128::max);
        total.combine(&of(&spec.resources), |_, pod_level| pod_level);
        total.add(&Self::parse(&spec.overhead));
        total.set("pods", 1000);
        total.0.shrink_to_fit();
        total
    }
}

impl std::fmt::Display for Resources {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let amounts: Vec<_> =
            self.iter().map(|(name, amount)| format!("{} {name}", format_quantity(name, amount))).collect();
        formatter.write_str(&amounts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::{resources, seeded, typed};

    #[test]
    fn quantities_parse() {
        let valid = [
            ("1", 1000),
            ("250m", 250),
            ("0.5", 500),
            (".5", 500),
            ("1.5Ki", 1_536_000),
            ("2k", 2_000_000),
            ("1e3", 1_000_000),
            ("1E", 10_i128.pow(21)),
            ("100n", 1),
        ];
        for (text, millis) in valid {
            assert_eq!(parse_quantity(text), Some(millis), "{text}");
        }
        for text in ["", "-1", "1.2.3", "Gi", "1GB", "1e99", "9".repeat(60).as_str()] {
            assert_eq!(parse_quantity(text), None, "{text}");
        }
    }

    #[test]
    fn a_quantity_that_overflows_is_more_than_any_node_has() {
        for amount in ["1e30", "1e99", "1e300", &"9".repeat(60)] {
            assert!(!resources("{memory: 8Ei}").covers(&resources(&format!("{{memory: '{amount}'}}"))), "{amount}");
        }
    }

    #[test]
    fn quantities_are_written_canonically() {
        for (name, given, written) in [
            ("cpu", "1.5", "1500m"),
            ("cpu", "2000m", "2"),
            ("memory", "2048Mi", "2Gi"),
            ("memory", "1M", "1M"),
            ("pods", "3000", "3k"),
            ("x/gpu", "2.5", "2"),
            ("memory", "0", "0"),
        ] {
            assert_eq!(format_quantity(name, parse_quantity(given).unwrap()), written);
        }
    }

    #[test]
    fn requests_follow_the_schedulers_sum() {
        let spec: crate::k8s::outline::PodOutline = typed(
            "
            overhead: {cpu: 10m}
            initContainers:
            - {restartPolicy: Always, resources: {requests: {cpu: 100m, memory: 1Mi}}}
            - {resources: {requests: {cpu: '2'}}}
            containers: [{resources: {requests: {cpu: 500m, memory: 2Mi, x/gpu: '1'}}}, {}]",
        );
        assert_eq!(Resources::requested_by(&spec.into()), resources("{cpu: 2110m, memory: 3Mi, x/gpu: 1, pods: 1}"));
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn written_quantities_read_back(units in 0_i128..1 << 40, shift in 0_u32..30, name in "cpu|memory|pods") {
            let millis = if name == "cpu" { units } else { (units << shift) * 1000 };
            prop_assert_eq!(parse_quantity(&format_quantity(&name, millis)), Some(millis));
        }
    }
}
