//! Keys, certificates and server-side TLS.

mod clients;
mod identity;

pub use clients::{Caller, ClientAuthority};
pub use identity::{CurrentIdentity, Identity, SelfSigned, SigningRequest, expiry_of, self_signed};

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but is far lighter to build than aws-lc")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Why a certificate cannot be made or used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a key or certificate: {0}")]
    Generate(#[from] rcgen::Error),
    #[error("{0}")]
    Rustls(#[from] rustls::Error),
    #[error("no valid PEM {0} found")]
    Pem(&'static str),
}
