//! Digests, and names and messages that stay within Kubernetes' limits.

/// The most bytes in a message. Messages may quote a peer, which must not be able to bloat our objects.
const MESSAGE_LIMIT: usize = 1000;

/// The digest of a value's JSON, with the keys in order. Digests are stored, so this must never change.
pub fn digest(value: &impl serde::Serialize) -> String {
    // A `Value` sorts the keys, and can always be written.
    let sorted = serde_json::json!(value);
    digest_bytes(&serde_json::to_vec(&sorted).unwrap_or_default())
}

/// The first 16 hex digits of the SHA-256.
pub fn digest_bytes(bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    let start = hash.as_ref().first_chunk().copied().unwrap_or_default();
    format!("{:016x}", u64::from_be_bytes(start))
}

/// The first `length` bytes of a name at most, without a trailing dash or dot, which no name may have.
pub fn cut(name: &str, length: usize) -> &str {
    name[..name.floor_char_boundary(length)].trim_end_matches(['-', '.'])
}

/// A message fit for an object: short, and with no character that could drive a terminal.
pub fn shorten(mut message: String) -> String {
    let is_unfit = |character: char| character.is_control() && character != '\n';
    if message.contains(is_unfit) {
        message = message.replace(is_unfit, " ");
    }
    if message.len() > MESSAGE_LIMIT {
        message.truncate(message.floor_char_boundary(MESSAGE_LIMIT - 3));
        message.push_str("...");
    }
    message
}

/// The host and the port of a server's URL. An IPv6 address comes without its brackets.
pub fn host_and_port(server: &str) -> Option<(String, u16)> {
    let url: http::Uri = server.parse().ok()?;
    let host = url.host()?.trim_matches(['[', ']']);
    let port = url.port_u16().unwrap_or(443);
    Some((host.to_owned(), port))
}

/// Whether the URL leads to the machine on which it is used.
pub fn is_loopback(url: &str) -> bool {
    let host = host_and_port(url).map(|(host, _)| host.to_lowercase()).unwrap_or_default();
    let address = host.parse::<std::net::IpAddr>().map(|address| address.to_canonical());
    host == "localhost" || address.is_ok_and(|address| address.is_loopback() || address.is_unspecified())
}

pub fn is_dns_label(name: &str) -> bool {
    let fits = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit() || character == '-';
    (1..=63).contains(&name.len()) && name.chars().all(fits) && !name.starts_with('-') && !name.ends_with('-')
}

/// Whether the text is a UID as an API server makes them. A UID that a peer reports must pass this before it goes into
/// a command that a person may paste into a shell.
pub fn is_uuid(text: &str) -> bool {
    let is_hex = |part: &str| part.chars().all(|character| character.is_ascii_hexdigit());
    text.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && text.split('-').all(is_hex)
}

/// Joins the first five names for a message, and says how many more there are.
pub fn enumerate<T: ToString>(names: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 5;
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    if names.len() <= SHOWN {
        return names.join(", ");
    }
    format!("{} and {} more", names[..SHOWN].join(", "), names.len() - SHOWN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_name_ends_well() {
        assert_eq!([cut("web-0", 63), cut("ab-.c", 4), cut("aé", 2)], ["web-0", "ab", "a"]);
    }

    #[test]
    fn long_messages_are_cut_between_characters() {
        let message = shorten("é".repeat(2000));
        assert!(message.len() <= MESSAGE_LIMIT && message.ends_with("é..."));
    }

    #[test]
    fn long_lists_are_summed_up() {
        assert_eq!([enumerate(1..=5), enumerate(1..=7)], ["1, 2, 3, 4, 5", "1, 2, 3, 4, 5 and 2 more"]);
    }

    #[test]
    fn a_digest_is_the_start_of_the_sha_256_of_sorted_json() {
        #[derive(serde::Serialize)]
        struct Unsorted {
            b: u8,
            a: Option<&'static str>,
        }
        assert_eq!(digest(&Unsorted { b: 1, a: Some("é") }), "aa58fba8483623be");
        assert_eq!(digest_bytes(b"286"), "00328ce57bbc14b3");
    }
}
