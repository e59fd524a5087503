//! What becomes of a pod while its peer, or Spillway, is *silent*: it is down or cannot be reached.
//!
//! Kubernetes evicts the pods of a NotReady node after five minutes. The foreign pod runs on meanwhile, so that would
//! run a job twice and then discard the older run. By default, only a stateless replica is left to that eviction.
//!
//! A pod's *tolerance* is how long it waits for a silent peer before it is given up. An *exclusive* pod is a
//! StatefulSet member or has claims, so it must never run twice at once.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Pod, Toleration};
use serde_json::{Value, json};

use crate::api::condition::Cause;
use crate::api::keys;
use crate::api::reason::Reason;
use crate::k8s::object::MetaExt;
use crate::model::pod::home::HomePod;
use crate::model::pod::membership::Membership;
use crate::model::pod::tolerations::{DEFAULT_SECONDS, is_about_outages};

/// Kubernetes converts a toleration to nanoseconds, and a much larger number of seconds would overflow there.
const MOST_SECONDS: i64 = i32::MAX as i64;

/// How long a pod stays bound during an outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tolerance {
    Seconds(i64),
    Unlimited,
}

impl Tolerance {
    fn of(toleration: &Toleration) -> Self {
        toleration.toleration_seconds.map_or(Self::Unlimited, Self::Seconds)
    }

    fn seconds(self) -> Option<i64> {
        match self {
            Self::Seconds(seconds) => Some(seconds.clamp(0, MOST_SECONDS)),
            Self::Unlimited => None,
        }
    }

    /// When the pod is given up, in an outage that began at `since`.
    pub fn deadline(self, since: Timestamp) -> Option<Timestamp> {
        since.checked_add(SignedDuration::from_secs(self.seconds()?)).ok()
    }
}

fn tolerations(pod: &Pod) -> &[Toleration] {
    pod.spec.as_ref().and_then(|spec| spec.tolerations.as_deref()).unwrap_or_default()
}

/// The time that the pod's author chose, or `None` for Kubernetes' default. A pod with no toleration about outages must
/// tolerate every taint, or the API server would have added one.
fn own_tolerance(pod: &Pod) -> Option<Tolerance> {
    // `toleration_patch` sets this annotation when it changes Kubernetes' defaults, so the times are not the author's.
    if pod.metadata.annotation(keys::DEFAULT_TOLERATIONS).is_some() {
        return None;
    }
    let times: Vec<_> = tolerations(pod).iter().filter(|own| is_about_outages(own)).map(Tolerance::of).collect();
    if times.is_empty() {
        return Some(Tolerance::Unlimited);
    }
    times.into_iter().filter(|time| *time != Tolerance::Seconds(DEFAULT_SECONDS)).min()
}

fn is_stateless_replica(home: &HomePod, pod: &Pod) -> bool {
    // Ray, Spark and Dask go on without a lost worker, so their pods are best replaced. Of all members of groups, only
    // theirs are `only_without_network`.
    let is_replaceable = Membership::of(pod).is_none_or(|member| member.only_without_network);
    home.controller.is_some() && !home.runs_once && !home.is_exclusive() && is_replaceable
}

/// `stated` is the namespace's `outageToleranceSeconds`. Where the pod states a time too, the longer one holds.
pub fn tolerance(home: &HomePod, pod: &Pod, stated: Option<i64>) -> Tolerance {
    let default =
        if is_stateless_replica(home, pod) { Tolerance::Seconds(DEFAULT_SECONDS) } else { Tolerance::Unlimited };
    let longer = own_tolerance(pod).max(stated.map(Tolerance::Seconds));
    longer.unwrap_or(default)
}

/// The merge patch for the pod's tolerations, so that Kubernetes does not evict it before `tolerance` is over. `None`
/// if they need no change.
pub fn toleration_patch(pod: &Pod, tolerance: Tolerance) -> Option<Value> {
    let has_defaults = own_tolerance(pod).is_none();
    let mut wanted = tolerations(pod).to_vec();
    for toleration in wanted.iter_mut().filter(|own| is_about_outages(own)) {
        if has_defaults {
            // A tolerance below the default is enforced by failing the pod. As a toleration, so short a time could
            // evict the pod while the operator restarts.
            toleration.toleration_seconds = tolerance.max(Tolerance::Seconds(DEFAULT_SECONDS)).seconds();
        } else if Tolerance::of(toleration) < tolerance {
            toleration.toleration_seconds = tolerance.seconds();
        }
    }
    if wanted == tolerations(pod) {
        return None;
    }
    let mut patch =
        json!({"metadata": {"resourceVersion": pod.metadata.resource_version}, "spec": {"tolerations": wanted}});
    if has_defaults {
        patch["metadata"]["annotations"][keys::DEFAULT_TOLERATIONS] = "true".into();
    }
    Some(patch)
}

/// What a pod that has started says while its peer cannot be seen.
pub fn waiting(peer: &str, tolerance: Tolerance) -> Cause {
    let plan = match tolerance.seconds() {
        Some(seconds) => format!("It is given up once that has lasted {seconds} s."),
        None => format!(
            "It waits for as long as that takes. To give it up, set outageToleranceSeconds on the NamespaceOffloading, or run: spillway unpeer {peer} --force"
        ),
    };
    Cause::new(
        Reason::PeerUnavailable,
        format!("The pod may still run on {peer}, which cannot be seen; `spillway status` says why. {plan}"),
    )
}

/// What a pod says once its tolerance has run out.
pub fn given_up(peer: &str) -> Cause {
    let message = format!(
        "{peer} could not be seen for longer than the pod tolerates. It may still run there, and is stopped once {peer} is back."
    );
    Cause::new(Reason::OutageOutlasted, message)
}

#[cfg(test)]
mod tests {
    use super::Tolerance::{Seconds, Unlimited};
    use super::*;
    use crate::fixtures::{home_pod, patched, yaml};
    use crate::model::pod::info::PodInfo;
    use crate::model::pod::offer::Offer;
    use crate::placement::plan::ungate::Ungate;

    const REPLICA: &str =
        "metadata: {ownerReferences: [{kind: ReplicaSet, controller: true, name: web, uid: r, apiVersion: apps/v1}]}";
    const ONCE: &str = "spec: {restartPolicy: Never}";

    fn pod(patches: &[&str], seconds: Option<i64>) -> Value {
        let toleration = |state: &str, seconds: Option<i64>| json!({"key": format!("node.kubernetes.io/{state}"), "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
        let base = home_pod(
            &json!({"spec": {"tolerations": [toleration("not-ready", seconds), toleration("unreachable", Some(300))]}})
                .to_string(),
        );
        patches.iter().fold(base, |pod, patch| patched(pod, &yaml(patch)))
    }

    /// The tolerance, and the pod once its tolerations are set for that.
    fn settle(pod: &Value, stated: Option<i64>) -> (Tolerance, Value) {
        let typed: Pod = serde_json::from_value(pod.clone()).unwrap();
        let found = tolerance(&HomePod::of(&typed), &typed, stated);
        (found, patched(pod.clone(), &toleration_patch(&typed, found).unwrap_or(json!({}))))
    }

    #[test]
    fn only_stateless_replicas_and_stated_times_end_in_an_outage() {
        let claim = "spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: c}}]}";
        let member = "metadata: {labels: {spillway.dev/group: g}}";
        let stateful = REPLICA.replace("ReplicaSet", "StatefulSet");
        for (patches, own, stated, expected, evicted_after) in [
            (&[REPLICA][..], Some(300), None, Seconds(300), Some(300)),
            (&[REPLICA, ONCE], Some(300), None, Unlimited, None),
            (&[REPLICA, claim], Some(300), None, Unlimited, None),
            (&[REPLICA, member], Some(300), None, Unlimited, None),
            (&[REPLICA, "metadata: {labels: {dask.org/cluster-name: d}}"], Some(300), None, Seconds(300), Some(300)),
            (&[&stateful], Some(300), None, Unlimited, None),
            (&[], Some(300), None, Unlimited, None),
            (&[ONCE], Some(20), None, Seconds(20), Some(20)),
            (&[ONCE], Some(900), None, Seconds(900), Some(900)),
            (&[ONCE], Some(300), Some(60), Seconds(60), Some(300)),
            (&[ONCE], Some(20), Some(3600), Seconds(3600), Some(3600)),
            (&[REPLICA], Some(300), Some(3600), Seconds(3600), Some(3600)),
            (&[REPLICA], None, Some(60), Unlimited, None),
            (&[REPLICA], Some(300), Some(i64::MAX), Seconds(i64::MAX), Some(MOST_SECONDS)),
        ] {
            let (found, settled) = settle(&pod(patches, own), stated);
            assert_eq!(found, expected, "{patches:?} {own:?} {stated:?}");
            let times = [0, 1].map(|index| settled["spec"]["tolerations"][index]["tolerationSeconds"].as_i64());
            assert_eq!(times.into_iter().flatten().min(), evicted_after, "{patches:?} {own:?} {stated:?}");
            assert_eq!(settle(&settled, stated), (expected, settled.clone()), "a second pass writes nothing");
        }
    }

    #[test]
    fn the_tolerations_that_come_with_an_offer_need_no_second_write() {
        let gated = format!("spec: {{schedulingGates: [{{name: {}}}]}}", keys::REMOTE_GATE);
        let offer = Offer { node: Some("spillway-farm".into()), ..Offer::default() };
        for (patches, own, is_remote, evicted_after) in [
            (&[ONCE, REPLICA][..], Some(300), true, None),
            (&[], Some(300), true, None),
            (&[REPLICA], Some(300), true, Some(300)),
            (&[ONCE], Some(20), true, Some(20)),
            // This pod may yet be bound at home, where Kubernetes' default must hold.
            (&[ONCE], Some(300), false, Some(300)),
        ] {
            let waiting = patched(pod(patches, own), &yaml(&gated));
            let info = PodInfo::of(&serde_json::from_value(waiting.clone()).unwrap());
            let ungate = Ungate {
                offer: Some(offer.clone()),
                is_remote,
                may_outlast_outages: true,
                ..Ungate::plain(&info.into())
            };
            let offered = patched(waiting, &ungate.patch());
            assert_eq!(offered["spec"]["tolerations"][0]["tolerationSeconds"].as_i64(), evicted_after, "{patches:?}");
            assert_eq!(settle(&offered, None).1 == offered, is_remote, "{patches:?}");
        }
    }

    #[test]
    fn a_time_that_we_set_is_not_taken_for_the_pods_own() {
        let (_, unlimited) = settle(&pod(&[ONCE], Some(300)), None);
        let (found, limited) = settle(&unlimited, Some(600));
        assert_eq!(found, Seconds(600));
        assert_eq!(settle(&limited, None), (Unlimited, unlimited));
    }
}
