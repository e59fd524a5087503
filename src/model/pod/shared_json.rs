//! JSON text in two parts: what the pods of a workload have in common, which is held once, and one pod's own values.
//!
//! Which values count as a pod's own affects only how much is shared. The parts always join to the text that was split.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

/// This character stands for each value that was taken out. JSON text cannot contain it.
const BLANK: char = '\0';
/// Admission names each pod's token volume with this prefix and a random suffix.
const TOKEN_VOLUME_PREFIX: &str = "kube-api-access-";

/// One pod's JSON text, most of which may be shared with other pods.
#[derive(Clone, Debug, Hash)]
pub(super) struct SharedJson {
    /// The text with a blank in place of each of the pod's own values.
    common: Arc<String>,
    /// The pod's own values in order, each followed by a blank.
    own: Box<str>,
}

impl SharedJson {
    /// Takes out the name of the token volume, and the string value of each field that `is_own_field` picks.
    pub fn split(json: &str, is_own_field: fn(&str) -> bool) -> Self {
        let mut common = String::with_capacity(json.len());
        let mut own = String::new();
        let mut copied = 0;
        let mut position = 0;
        let mut field = "";
        while let Some(string) = next_string(json, position) {
            position = string.end + 1;
            let text = &json[string.clone()];
            let is_field_name = json[position..].starts_with(':');
            if is_field_name {
                field = text;
            } else if is_own_field(field) || text.starts_with(TOKEN_VOLUME_PREFIX) {
                common.push_str(&json[copied..string.start]);
                common.push(BLANK);
                own.push_str(text);
                own.push(BLANK);
                copied = string.end;
            }
        }
        common.push_str(&json[copied..]);
        // Both are copied at their exact size, since shrinking a buffer would leave a gap in the heap after each pod.
        Self { common: Arc::new(common.as_str().to_owned()), own: own.as_str().into() }
    }

    /// The pieces of the whole text, in order.
    fn pieces(&self) -> impl Iterator<Item = &str> {
        let pairs = self.common.split(BLANK).zip(self.own.split(BLANK));
        pairs.flat_map(|(common, own)| [common, own])
    }

    pub fn text(&self) -> String {
        let mut text = String::with_capacity(self.size());
        text.extend(self.pieces());
        text
    }

    /// The text was parsed as a `T` before it was stored, so this cannot fail.
    pub fn parse<T: DeserializeOwned + Default>(&self) -> T {
        parse(&self.text()).unwrap_or_default()
    }

    /// The bytes of both parts, whether or not the common one is shared.
    pub fn size(&self) -> usize {
        self.common.len() + self.own.len()
    }

    /// Whether the two differ only in their own values.
    pub fn is_like(&self, other: &Self) -> bool {
        self.common == other.common
    }

    /// Shares the memory of `other`'s common part, if the two are alike.
    pub fn shared_with(self, other: &Self) -> Self {
        if self.is_like(other) { Self { common: other.common.clone(), own: self.own } } else { self }
    }

    #[cfg(test)]
    pub fn common(&self) -> &str {
        &self.common
    }

    /// The bytes that no other pod holds.
    #[cfg(test)]
    pub fn unshared_size(&self) -> usize {
        if Arc::strong_count(&self.common) > 1 { self.own.len() } else { self.size() }
    }
}

/// Parses JSON text, with the default for null.
pub(super) fn parse<T: DeserializeOwned + Default>(json: &str) -> serde_json::Result<T> {
    let value: Option<T> = serde_json::from_str(json)?;
    Ok(value.unwrap_or_default())
}

/// Where the next string at or after `position` is, without its quotes.
fn next_string(json: &str, position: usize) -> Option<Range<usize>> {
    let bytes = json.as_bytes();
    let quote = bytes[position..].iter().position(|byte| *byte == b'"')?;
    let start = position + quote + 1;
    let mut end = start;
    loop {
        match bytes.get(end)? {
            b'"' => return Some(start..end),
            b'\\' => end += 2,
            _ => end += 1,
        }
    }
}

/// The common texts that the pods of one workload used last. Pods start in any order, so a pod's neighbours in the
/// store often lack the status that other siblings have already.
#[derive(Debug)]
pub(super) struct WorkloadTexts {
    /// A hash of the UID of the first pod's controller, if it had one.
    pub controller: Option<u64>,
    /// The latest comes first. A text is freed with the last pod that uses it.
    recent: Mutex<Vec<Weak<String>>>,
}

impl WorkloadTexts {
    const CAPACITY: usize = 16;
    /// The most bytes that the list holds, apart from the texts.
    pub const LARGEST_SIZE: usize = 64 + Self::CAPACITY * 48;

    pub fn of(controller: Option<u64>) -> Self {
        Self { controller, recent: Mutex::default() }
    }

    /// Makes `json` use the workload's copy of its common text, or makes its own the workload's copy.
    pub fn share(&self, json: SharedJson) -> SharedJson {
        let mut recent = self.recent.lock();
        recent.retain(|text| text.strong_count() > 0);
        let is_equal = |text: &Weak<String>| text.upgrade().is_some_and(|text| text == json.common);
        let known = recent.iter().position(is_equal).and_then(|index| recent.remove(index).upgrade());
        let common = known.unwrap_or(json.common);
        recent.truncate(Self::CAPACITY - 1);
        recent.insert(0, Arc::downgrade(&common));
        SharedJson { common, own: json.own }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::fixtures::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_parts_join_to_the_text_whatever_it_holds(
            fields in prop::collection::btree_map("own|[a\"\\\\:]{0,3}", "(kube-api-access-)?[a\"\\\\:é\\x00]{0,6}", 0..6),
        ) {
            let object = json!({"fields": fields, "list": fields.values().collect::<Vec<_>>()});
            for text in [object.to_string(), format!("{object:#}")] {
                let split = SharedJson::split(&text, |field| field == "own");
                prop_assert_eq!(&split.text(), &text);
            }
        }
    }
}
