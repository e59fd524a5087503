//! Settings of a NamespaceOffloading that can have no effect, as when a name in them is mistyped.

use crate::api::condition::Cause;
use crate::api::offloading::OffloadingSpec;
use crate::api::reason::Reason;
use crate::k8s::resources::Resources;
use crate::model::usage::{ineffective_limit, no_such_peer};

/// The first setting without effect. `offered` gives what a peer's virtual nodes offer, and `None` if there is no such peer.
pub fn mistake(spec: &OffloadingSpec, offered: &dyn Fn(&str) -> Option<Resources>) -> Option<Cause> {
    for (peer, limits) in &spec.limits {
        let Some(offered) = offered(peer) else { return Some(no_such_peer("limits", peer)) };
        // `no_such_peer` is reported above, so this check may take every peer to exist.
        if let Some(mistake) = ineffective_limit(spec, peer, &|_| true) {
            return Some(mistake);
        }
        // A limit of zero may well be about a device that the peer lacks today.
        let limits = Resources::parse([limits]);
        // Every node offers `pods`, so without that resource nothing is known yet of what the peer offers.
        let is_offer_known = offered.contains("pods");
        if is_offer_known && let Some((name, _)) = limits.devices().find(|(name, _)| !offered.contains(name)) {
            let message = format!("spec.limits.{peer} names {name}, which {peer} does not offer. Check its spelling.");
            return Some(Cause::new(Reason::InvalidSetting, message));
        }
    }
    let unknown = spec.foreign_names.keys().find(|peer| offered(peer).is_none())?;
    Some(no_such_peer("foreignNames", unknown))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{resources, typed};

    #[test]
    fn a_setting_without_effect_is_named_and_a_void_limit_closes_the_peer() {
        let offered = |peer: &str| ["farm", "cloud"].contains(&peer).then(|| resources("{pods: 9, a.test/gpu: 0}"));
        for (spec, words, closes) in [
            ("limits: {farm: {cpu: 1, a.test/gpu: 1, a.test/tpu: 0, hugepages-2Mi: 2Mi}}", None, false),
            ("{limits: {cloud: {cpu: 1}}, foreignNames: {farm: x}}", None, false),
            ("limits: {pear: {cpu: 1}}", Some("\"pear\""), true),
            ("limits: {spillway-farm: {cpu: 1}}", Some("\"spillway-farm\""), true),
            ("limits: {pear: {cpu: 1}, farm: {cpu: 1}}", Some("\"pear\""), false),
            ("limits: {farm: {requests.cpu: 1}}", Some("requests.cpu"), true),
            ("limits: {farm: {requests.a.test/gpu: 1}}", Some("requests.a.test/gpu"), true),
            ("limits: {farm: {gpu: 1}}", Some("gpu"), true),
            ("limits: {farm: {cpu: '1e30'}}", Some("too large"), true),
            ("limits: {farm: {a.test/gpus: 1}}", Some("a.test/gpus"), false),
            ("foreignNames: {pear: x}", Some("foreignNames"), false),
        ] {
            let parsed = typed(spec);
            let found = mistake(&parsed, &offered).map(|cause| cause.message);
            assert_eq!(found.is_some(), words.is_some(), "{spec}: {found:?}");
            assert!(found.unwrap_or_default().contains(words.unwrap_or_default()), "{spec}");
            assert_eq!(ineffective_limit(&parsed, "farm", &|peer| offered(peer).is_some()).is_some(), closes, "{spec}");
        }
    }
}
