//! Which labels and annotations travel, who owns an object, and how ours are merged with other writers'.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api::{StringMap, keys};
use crate::k8s::names;
use crate::k8s::object::{PartialMetadata, annotation, items, label, string_map, text};

/// Keys that would wake a controller on the peer, or that describe the object's life at home.
const STAY_HOME: &[&str] = &[
    "app.kubernetes.io/instance",
    "app.kubernetes.io/managed-by",
    "applyset.kubernetes.io/",
    "argocd.argoproj.io/",
    "cert-manager.io/",
    "cni.projectcalico.org/containerID",
    "cni.projectcalico.org/podIP",
    "controller.kubernetes.io/",
    "control-plane.alpha.kubernetes.io/",
    "endpoints.kubernetes.io/",
    "external-dns.alpha.kubernetes.io/",
    "external-secrets.io/",
    "fluxcd.io/",
    "helm.sh/",
    "k8s.ovn.org/",
    "k8s.v1.cni.cncf.io/network-status",
    "kapp.k14s.io/",
    "kubectl.kubernetes.io/last-applied-configuration",
    "kubernetes.io/config.",
    "kubernetes.io/service-account.",
    "kubernetes.io/tls-acme",
    "spillway.dev/",
];

#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub extra: Vec<String>,
}

/// Whether the key starts with the pattern, which also covers subdomains of its domain.
pub fn falls_under(key: &str, pattern: &str) -> bool {
    let domain = key.find('/').unwrap_or(0);
    key.starts_with(pattern) || key[..domain].match_indices('.').any(|(dot, _)| key[dot + 1..].starts_with(pattern))
}

impl Filter {
    pub fn apply(&self, mut map: StringMap) -> StringMap {
        let patterns = || STAY_HOME.iter().copied().chain(self.extra.iter().map(String::as_str));
        map.retain(|key, _| !patterns().any(|pattern| falls_under(key, pattern)));
        map
    }
}

/// One home namespace on one peer.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub home: String,
    pub peer: String,
    pub namespace: String,
    pub foreign_namespace: String,
}

impl Owner {
    pub fn labels(&self) -> StringMap {
        [(keys::HOME, &self.home), (keys::PEER, &self.peer), (keys::NAMESPACE, &self.namespace)]
            .map(|(key, value)| (key.to_owned(), value.clone()))
            .into()
    }

    pub fn selector(&self) -> String {
        format!("{},{}={}", peer_selector(&self.home, &self.peer), keys::NAMESPACE, self.namespace)
    }

    /// The metadata of an object of ours, with a record of the keys that we set.
    pub fn metadata(&self, name: &str, source_uid: &str, mut labels: StringMap, mut annotations: StringMap) -> Value {
        Owned::of(&labels, &annotations).write(&mut annotations);
        labels.extend(self.labels());
        labels.insert(keys::SOURCE_UID.to_owned(), source_uid.to_owned());
        json!({"name": name, "labels": labels, "annotations": annotations})
    }
}

pub fn peer_selector(home: &str, peer: &str) -> String {
    format!("{}={home},{}={peer}", keys::HOME, keys::PEER)
}

pub fn is_owned_by(object: &Value, owner: &StringMap) -> bool {
    owner.iter().all(|(key, value)| label(object, key) == Some(value))
}

pub fn is_our_key(key: &str) -> bool {
    falls_under(key, keys::PREFIX)
}

/// Stamps an object with a digest of itself, which shows later whether it is what we would write.
pub fn seal(mut object: Value) -> Value {
    object["metadata"]["annotations"][keys::DIGEST] = names::digest(&object).into();
    object
}

/// What we set on an object that others write too. Keys under our own prefix go without saying.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Owned {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub annotations: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
}

impl Owned {
    pub fn of(labels: &StringMap, annotations: &StringMap) -> Self {
        let listed = |map: &StringMap| map.keys().filter(|key| !is_our_key(key)).cloned().collect();
        Self { labels: listed(labels), annotations: listed(annotations), ..Self::default() }
    }

    pub fn read(metadata: &Value) -> Self {
        serde_json::from_str(text(&metadata["annotations"][keys::OWNED])).unwrap_or_default()
    }

    pub fn write(&self, annotations: &mut StringMap) {
        if *self != Self::default() {
            annotations.insert(keys::OWNED.to_owned(), json!(self).to_string());
        }
    }
}

/// `live` with our labels and annotations brought up to `wanted`, and everyone else's left as they are.
pub fn overlay(live: &Value, wanted: &Value) -> Value {
    let owned = Owned::read(live);
    let mut merged = live.clone();
    for (field, ours) in [("labels", &owned.labels), ("annotations", &owned.annotations)] {
        let mut map = string_map(&live[field]);
        map.retain(|key, _| !is_our_key(key) && !ours.contains(key));
        map.extend(string_map(&wanted[field]));
        if !map.is_empty() || !live[field].is_null() {
            merged[field] = json!(map);
        }
    }
    merged
}

/// Whether others have put metadata on the object, which an update must keep.
pub fn is_shared(metadata: &Value) -> bool {
    let owned = Owned::read(metadata);
    let has_theirs = |field: &str, ours: &[String]| {
        metadata[field].as_object().into_iter().flatten().any(|(key, _)| !is_our_key(key) && !ours.contains(key))
    };
    ["finalizers", "ownerReferences"].iter().any(|field| !items(&metadata[field]).is_empty())
        || has_theirs("labels", &owned.labels)
        || has_theirs("annotations", &owned.annotations)
}

/// An update that needs no read first, if the cached object is outdated and wholly ours.
/// The server refuses it if the object has changed since.
pub fn blind_update(cached: &PartialMetadata, wanted: &Value) -> Option<Value> {
    let ownership = cached
        .ownership
        .as_ref()
        .filter(|ownership| ownership.wholly_ours && !cached.deleting && cached.version > 0)?;
    let is_outdated = Some(&**ownership.digest.as_ref()?) != annotation(wanted, keys::DIGEST);
    (is_outdated && label(wanted, keys::SOURCE_UID) == Some(&ownership.source)).then(|| {
        let mut update = wanted.clone();
        update["metadata"]["uid"] = json!(cached.uid);
        update["metadata"]["resourceVersion"] = cached.version.to_string().into();
        update
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::{owner, seeded};

    #[test]
    fn tracking_metadata_stays_home() {
        let filter = Filter { extra: vec!["example.com/".into()] };
        for (key, travels) in [
            ("argocd.argoproj.io/tracking-id", false),
            ("kustomize.toolkit.fluxcd.io/name", false),
            ("meta.helm.sh/release-name", false),
            ("controller.cert-manager.io/fao", false),
            ("app.kubernetes.io/instance", false),
            ("team.example.com/owner", false),
            ("app.kubernetes.io/name", true),
            ("nothelm.sh/x", true),
            ("app", true),
        ] {
            assert_eq!(filter.apply([(key.to_owned(), String::new())].into()).len(), usize::from(travels), "{key}");
        }
    }

    #[test]
    fn only_an_outdated_object_that_is_wholly_ours_is_updated_unread() {
        let copy = |source, data| {
            let labels = [("app".to_owned(), "web".to_owned())].into();
            seal(json!({"metadata": owner().metadata("n", source, labels, StringMap::new()), "data": data}))
        };
        let wanted = copy("u", 2);
        for (live, field, value, is_blind) in [
            (copy("u", 1), "/generation", json!(3), true),
            (copy("u", 2), "/generation", json!(3), false),
            (copy("earlier", 1), "/generation", json!(3), false),
            (copy("u", 1), "labels/theirs", json!("x"), false),
            (copy("u", 1), "annotations/theirs", json!("x"), false),
            (copy("u", 1), "/finalizers", json!(["f"]), false),
            (copy("u", 1), "/ownerReferences", json!([{}]), false),
            (copy("u", 1), "/deletionTimestamp", json!("2026-01-01T00:00:00Z"), false),
            (copy("u", 1), "annotations/spillway.dev/digest", Value::Null, false),
        ] {
            let (mut live, (map, key)) = (live, field.split_once('/').unwrap());
            let metadata = &mut live["metadata"];
            (metadata["uid"], metadata["resourceVersion"]) = (json!("id"), json!("7"));
            (if map.is_empty() { metadata } else { &mut metadata[map] })[key] = value;
            let preconditions = blind_update(&PartialMetadata::of_copy(&live), &wanted).map(|update| {
                json!([update["metadata"]["uid"], update["metadata"]["resourceVersion"], update["data"]])
            });
            assert_eq!(preconditions, is_blind.then(|| json!(["id", "7", 2])), "{live}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn overlay_follows_us_and_keeps_others(history in prop::collection::vec(prop::collection::btree_map("[a-d]", "[xy]", 0..4), 1..5)) {
            let mut live = json!({"labels": {"theirs": "kept"}, "finalizers": ["f"]});
            for labels in history {
                let wanted = owner().metadata("n", "u", labels, StringMap::new());
                live = overlay(&live, &wanted);
                let mut expected = string_map(&wanted["labels"]);
                expected.insert("theirs".into(), "kept".into());
                prop_assert_eq!(string_map(&live["labels"]), expected);
                prop_assert_eq!(&overlay(&live, &wanted), &live);
                prop_assert_eq!(&live["finalizers"][0], "f");
            }
        }
    }
}
