//! Parses the kinds of argument that several commands take.

use std::time::Duration;

use crate::account::{self, TOKEN_SECONDS};
use crate::k8s::names::is_dns_label;

const LONGEST_LABEL: usize = 63;
/// The name of a peer's node has a prefix, and must still be a DNS label.
const LONGEST_PEER_NAME: usize = LONGEST_LABEL - "spillway-".len();

pub fn namespace_name(text: &str) -> Result<String, String> {
    dns_label(text, LONGEST_LABEL)
}

pub fn peer_name(text: &str) -> Result<String, String> {
    dns_label(text, LONGEST_PEER_NAME)
}

pub fn account_name(text: &str) -> Result<String, String> {
    dns_label(text, account::LONGEST_NAME)
}

fn dns_label(text: &str, longest: usize) -> Result<String, String> {
    if let Some((_kind, name)) = text.rsplit_once('/') {
        return Err(format!("give the name alone, as {name}, not as kind/name"));
    }
    if text.is_empty() {
        return Err("the name is empty; is a variable unset?".to_owned());
    }
    if !is_dns_label(text) || text.len() > longest {
        return Err(format!("use at most {longest} lower-case letters, digits and dashes, with no dash at either end"));
    }
    Ok(text.to_owned())
}

pub fn duration(text: &str) -> Result<Duration, String> {
    if text == "0" {
        return Ok(Duration::ZERO);
    }
    let signed = text.parse::<jiff::SignedDuration>().ok();
    let unsigned = signed.and_then(|signed| Duration::try_from(signed).ok());
    unsigned.ok_or_else(|| "use a number with h, m or s, such as 90s or 720h".to_owned())
}

pub fn token_lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = duration(text)?;
    if !TOKEN_SECONDS.contains(&lifetime.as_secs().cast_signed()) {
        return Err("a token lasts at least 10m and at most 87600h".to_owned());
    }
    Ok(lifetime)
}
