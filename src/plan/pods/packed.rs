//! A pod as compressed JSON, since there are two for each offloaded one and they are most of our memory.

use std::sync::LazyLock;

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use crate::plan::object::{Slim, Stub};

/// What Kubernetes and we put into most pods, which then costs each next to nothing.
/// It affects only the size, and is written as pods are, so that long stretches match.
static VOCABULARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let pod: Value = serde_saphyr::from_str(include_str!("vocabulary.yaml")).unwrap_or_default();
    pod.to_string().into_bytes()
});

#[derive(Clone, Debug)]
pub struct PackedPod {
    pub stub: Stub,
    compressed: Box<[u8]>,
    length: usize,
}

impl PackedPod {
    pub fn of(pod: &Value) -> Self {
        let json = serde_json::to_vec(pod).unwrap_or_default();
        // Copied, since shrinking the buffer would leave a hole after each pod.
        let compressed = lz4_flex::block::compress_with_dict(&json, &VOCABULARY).as_slice().into();
        Self { stub: Stub::of(pod), compressed, length: json.len() }
    }

    fn json(&self) -> String {
        let json = lz4_flex::block::decompress_with_dict(&self.compressed, self.length, &VOCABULARY);
        String::from_utf8(json.unwrap_or_default()).unwrap_or_default()
    }

    /// Home's API server has validated its pods; a peer's are tried with `parse` before they are cached.
    pub fn open(&self) -> Pod {
        self.parse().unwrap_or_default()
    }

    pub fn parse(&self) -> Option<Pod> {
        serde_json::from_str(&self.json()).ok()
    }

    /// Before compression, so that a peer gains nothing by repeating itself.
    pub fn size(&self) -> usize {
        self.length + self.stub.weight()
    }

    pub fn mentions(&self, json: &str) -> bool {
        self.json().contains(json)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::plan::fixtures::{seeded, yaml};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_pod_opens_as_it_was_packed(text in ".{0,40}", repeats in 0..3000_usize) {
            let mut pod = yaml(include_str!("vocabulary.yaml"));
            pod["metadata"]["annotations"]["note"] = json!(text.repeat(repeats));
            prop_assert_eq!(PackedPod::of(&pod).parse(), Some(serde_json::from_value(pod).unwrap()));
        }
    }

    #[test]
    fn the_vocabulary_is_in_use() {
        let packed = PackedPod::of(&yaml(include_str!("vocabulary.yaml")));
        assert!(packed.length > 4000 && packed.compressed.len() < 200, "{packed:?}");
    }
}
