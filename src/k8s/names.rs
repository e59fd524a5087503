//! Digests, and names that stay within Kubernetes' limits.

use serde_json::Value;

pub fn digest(value: &Value) -> String {
    digest_bytes(value.to_string().as_bytes())
}

pub fn digest_bytes(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    hash.as_ref().iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

/// The start of a name, ending as a name must.
pub fn cut(name: &str, length: usize) -> &str {
    name[..name.floor_char_boundary(length)].trim_end_matches(['-', '.'])
}

pub fn is_dns_label(name: &str) -> bool {
    let fits = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit() || character == '-';
    (1..=63).contains(&name.len()) && name.chars().all(fits) && !name.starts_with('-') && !name.ends_with('-')
}

/// Names the first few of many.
pub fn enumerate<T: ToString>(names: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 5;
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_name_ends_well() {
        assert_eq!([cut("web-0", 63), cut("ab-.c", 4), cut("aé", 2)], ["web-0", "ab", "a"]);
    }

    #[test]
    fn long_lists_are_summed_up() {
        assert_eq!([enumerate(1..=5), enumerate(1..=7)], ["1, 2, 3, 4, 5", "1, 2, 3, 4, 5 and 2 more"]);
    }
}
