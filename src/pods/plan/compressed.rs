//! A pod as compressed JSON, since there are two for each offloaded one and they are most of our memory.
//!
//! Pods of one workload differ in little, so each is compressed against a sibling. Which one affects only the size.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::{Arc, LazyLock, Weak};

use k8s_openapi::api::core::v1::Pod;
use parking_lot::Mutex;

use crate::k8s::raw::Projection;
use crate::ownership::plan::PartialMetadata;
use crate::pods::plan::Phase;

/// What Kubernetes and we put into most pods, which then costs each next to nothing.
/// It affects only the size, and is written as pods are, so that long stretches match.
static VOCABULARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    // It goes through JSON text, since each further way to parse a Pod adds megabytes to the program.
    let yaml: serde_json::Value = serde_saphyr::from_str(include_str!("vocabulary.yaml")).unwrap_or_default();
    let pod: Pod = serde_json::from_str(&yaml.to_string()).unwrap_or_default();
    serde_json::to_vec(&pod).unwrap_or_default()
});

/// The model of each workload, by its hash. Workloads that share a slot displace each other.
static MODELS: [Mutex<Option<Model>>; 2048] = [const { Mutex::new(None) }; 2048];
/// LZ4 looks back no further than 64 KiB.
const LONGEST_MODEL: usize = 48 << 10;

struct Model {
    workload: u64,
    pod: u64,
    json: Weak<Compressed>,
}

#[derive(Debug)]
struct Compressed {
    bytes: Box<[u8]>,
    length: usize,
    /// It has no model itself.
    model: Option<Arc<Compressed>>,
}

impl Compressed {
    fn new(json: &[u8], model: Option<Arc<Self>>) -> Self {
        // Copied, since shrinking the buffer would leave a hole after each pod.
        let bytes = lz4_flex::block::compress_with_dict(json, &dictionary(model.as_deref())).as_slice().into();
        Self { bytes, length: json.len(), model }
    }

    fn open(&self) -> Vec<u8> {
        lz4_flex::block::decompress_with_dict(&self.bytes, self.length, &dictionary(self.model.as_deref()))
            .unwrap_or_default()
    }
}

fn dictionary(model: Option<&Compressed>) -> Vec<u8> {
    [&VOCABULARY[..], &model.map(Compressed::open).unwrap_or_default()].concat()
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// A hash that is the same for pods that are probably alike.
fn workload(pod: &Pod, meta: &PartialMetadata) -> u64 {
    let container = pod.spec.as_ref().and_then(|spec| spec.containers.first()).map(|first| (&first.name, &first.image));
    hash((&pod.metadata.namespace, container, Phase::of(pod).name(), meta.source().is_empty()))
}

#[derive(Clone, Debug)]
pub struct CompressedPod {
    pub meta: PartialMetadata,
    json: Arc<Compressed>,
}

impl CompressedPod {
    pub fn of(pod: &Pod) -> Self {
        let (meta, json) = (PartialMetadata::of(&pod.metadata), serde_json::to_vec(pod).unwrap_or_default());
        let (workload, pod) = (workload(pod, &meta), hash(&meta.uid));
        let slot = &MODELS[workload as usize % MODELS.len()];
        // A pod without siblings would only keep its own past alive.
        let is_sibling = |model: &&Model| model.workload == workload && model.pod != pod;
        let model = slot.lock().as_ref().filter(is_sibling).and_then(|model| model.json.upgrade());
        let json = Arc::new(Compressed::new(&json, model));
        if json.model.is_none() && json.length <= LONGEST_MODEL {
            *slot.lock() = Some(Model { workload, pod, json: Arc::downgrade(&json) });
        }
        Self { meta, json }
    }

    fn json(&self) -> String {
        String::from_utf8(self.json.open()).unwrap_or_default()
    }

    /// The JSON was made from a pod, so parsing it cannot fail.
    pub fn open(&self) -> Pod {
        serde_json::from_str(&self.json()).unwrap_or_default()
    }

    /// The size before compression, so that a peer gains nothing by repeating itself, and with the model that it keeps alive.
    pub fn size(&self) -> usize {
        self.json.length + self.json.model.as_ref().map_or(0, |model| model.bytes.len()) + self.meta.weight()
    }

    pub fn mentions(&self, json: &str) -> bool {
        self.json().contains(json)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::{seeded, typed};
    use crate::k8s::object::MetaExt;

    fn pod(namespace: &str, uid: usize, note: &str) -> Pod {
        let mut pod: Pod = typed(include_str!("vocabulary.yaml"));
        (pod.metadata.namespace, pod.metadata.uid) = (Some(namespace.to_owned()), Some(uid.to_string()));
        pod.metadata.annotate("note", note);
        pod
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_pod_opens_as_it_was_packed_whatever_its_siblings(notes in prop::collection::vec((".{0,40}", 0..1500_usize), 1..4)) {
            let pods: Vec<_> = notes.iter().zip(0..).map(|((text, repeats), uid)| pod("any", uid, &text.repeat(*repeats))).collect();
            let object: Vec<_> = pods.iter().map(CompressedPod::of).collect();
            for (pod, object) in pods.into_iter().zip(object) {
                prop_assert_eq!(object.open(), pod);
            }
        }
    }

    #[test]
    fn the_vocabulary_and_a_sibling_cost_next_to_nothing() {
        let noise: String = (0..100).map(|seed| format!("{:016x}", hash(seed))).collect();
        let [first, first_again, second] = [1, 1, 2].map(|uid| CompressedPod::of(&pod("siblings", uid, &noise)).json);
        assert!(first.length > 5600 && (1000..2000).contains(&first.bytes.len()), "{first:?}");
        assert!(first_again.model.is_none() && second.bytes.len() < 200, "{second:?}");
    }
}
