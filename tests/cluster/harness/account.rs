//! Acting as a scoped account on the peer.

use super::{Api, Case, Value, decode, spillway};

/// A client with the credential in an invitation.
pub fn invite(t: &Case, account: &str, flags: &str) -> Api {
    let invitation = t.file(account, spillway(&format!("invite {account} --kubeconfig @peer {flags}")).ok());
    let objects: Value =
        serde_json::from_str(&spillway(&format!("peer x --invitation {invitation} --dry-run -o json")).ok()).unwrap();
    Api::from_file(
        t.file(&format!("{account}-kubeconfig"), decode(&objects["items"][0]["data"]["kubeconfig"])).as_ref(),
    )
}

pub fn labels(account: &str) -> String {
    format!("spillway.dev/tenant: {account}, pod-security.kubernetes.io/enforce: baseline")
}

#[track_caller]
pub fn assert_refused(attempts: Vec<(Result<Value, String>, &str)>) {
    for (index, (attempt, words)) in attempts.into_iter().enumerate() {
        assert!(
            attempt.as_ref().is_err_and(|error| error.starts_with("403") && error.contains(words)),
            "attempt {index}: wanted {words:?}, got {attempt:?}"
        );
    }
}
